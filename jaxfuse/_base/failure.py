"""What happens when jaxfuse itself fails: the function runs as written, with one warning."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jaxfuse._base.options import Failure, Options, is_switched_on
from jaxfuse._base.reports.report import FailureNote

AS_WRITTEN = "the function runs as written"
_USERS = "_raised_by_the_users_code"


@contextlib.contextmanager
def survivable(
    options: Options, consequence: str = AS_WRITTEN, inputs: Sequence[Any] = ()
) -> Iterator[None]:
    """A failure in the block is dropped, so the code after the block is its fallback.

    `inputs` are the variables of the program at hand, if the failure may be of that one alone.
    """
    try:
        yield
    except Exception as error:
        if is_switched_on("JAXFUSE_STRICT") or hasattr(error, _USERS):
            raise
        is_first = not options.failures
        cause = f"{type(error).__name__}: {error}"
        options.failures.append(Failure(cause, consequence, _types(inputs)))
        if is_first:
            advice = "Set JAXFUSE_STRICT=1 to see where, and try a newer jaxfuse or an older JAX."
            warnings.warn(f"{note(options.failures[-1])} {advice}", RuntimeWarning, stacklevel=3)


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


def note(failure: Failure) -> FailureNote:
    where = f"jaxfuse failed on JAX {jax.__version__}"
    return FailureNote(f"{where} ({failure.cause}), so {failure.consequence}.")


def earlier(options: Options, inputs: Sequence[Any]) -> tuple[Failure | None, bool]:
    """One that may have befallen the program that reads these inputs, and whether it surely has.

    It may be of a part, such as a backward pass, or of another call that has fewer inputs.
    """
    types, fatal = _types(inputs), (x for x in options.failures if x.consequence == AS_WRITTEN)
    found = [(each, each.types in (types, Counter())) for each in fatal if each.types <= types]
    return max(found, key=lambda pair: pair[1], default=(None, False))


def _types(inputs: Sequence[Any]) -> Counter[str]:
    """Without scalars, which one trace of a call has as literals and another as inputs."""
    arrays = (var.aval for var in inputs if getattr(var.aval, "shape", ()))
    return Counter(f"{value.dtype}{value.shape}" for value in arrays)
