"""What happens when jaxfuse itself fails: the function runs as written, with one warning."""

import contextlib
import warnings
from collections.abc import Iterator

import jax
from jaxfuse._base.options import Options, is_switched_on

AS_WRITTEN = "the function runs as written"
_USERS = "_raised_by_the_users_code"


@contextlib.contextmanager
def survivable(options: Options, consequence: str = AS_WRITTEN) -> Iterator[None]:
    """A failure in the block is dropped, so the code after the block is its fallback."""
    try:
        yield
    except Exception as error:
        if is_switched_on("JAXFUSE_STRICT") or hasattr(error, _USERS):
            raise
        is_first = not options.failures
        options.failures.append(f"{type(error).__name__}: {error}")
        if is_first:
            advice = "Set JAXFUSE_STRICT=1 to see where, and try a newer jaxfuse or an older JAX."
            warnings.warn(f"{note(options, consequence)} {advice}", RuntimeWarning, stacklevel=3)


@contextlib.contextmanager
def users_code() -> Iterator[None]:
    """An error in the block is not ours, and reaches the caller."""
    try:
        yield
    except Exception as error:
        vars(error)[_USERS] = True
        raise


def left_out(rule: str) -> str:
    return f'that rewrite by "{rule}" is left out'


def note(options: Options, consequence: str = AS_WRITTEN) -> str:
    cause = f"on JAX {jax.__version__} ({options.failures[-1]})"
    return f"jaxfuse failed {cause}, so {consequence}."
