"""What a lowering rule can see of the whole program."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.interpreters import mlir
from jaxfuse._base.compat.jaxprs import Jaxpr, Shape, Spec


def lowering_rule(primitive: Any, platform: str | None = None) -> Any:
    rules = mlir._platform_specific_lowerings[platform] if platform else mlir._lowerings
    return rules[primitive].rule


def program_name(context: Any) -> str:
    """Such as "jit_step". A part that is lowered apart has none."""
    attributes = context.module_context.module.operation.attributes
    return attributes["sym_name"].value if "sym_name" in attributes else ""


def lowering_device_count(context: Any) -> int:
    """How many devices the compiler will partition this code over. Manual axes do not count."""
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.ShardingContext):
        return axes.num_devices
    sizes = axes.mesh.shape if isinstance(axes, mlir.SPMDAxisContext) else {}
    return int(np.prod([size for name, size in sizes.items() if name not in axes.manual_axes]))


def lowering_targets(context: Any) -> tuple[int, tuple[str, ...]]:
    """How many devices the whole program spans, and the platforms that it is lowered for."""
    axes = context.module_context.axis_context
    count = axes.num_devices if isinstance(axes, mlir.ShardingContext) else axes.mesh.size
    names = context.platforms or context.module_context.platforms
    return count, tuple(map(_family, names))


def lowering_device(context: Any) -> Any:
    """A device that can compile for the platform, even if it only stands in for one; or None."""
    backend, (count, platforms) = context.module_context.backend, lowering_targets(context)
    devices = backend.local_devices() or backend.devices() if backend and count == 1 else []
    return next((x for x in devices if (_family(x.platform),) == platforms), None)


def _family(platform: str) -> str:
    return "gpu" if platform in ("cuda", "rocm", "oneapi") else platform


def lowered_shardings(values: Sequence[Any]) -> tuple[list[str | None], list[tuple[Shape, str]]]:
    """Sharding annotations of the module's `main`, as text.

    One for each value ("" if it has none, None if it is no argument of `main`), and the shape and
    annotation of each of `main`'s results. Only here can an inner function see an outer `jit`'s.
    """
    ir: Any = mlir.ir
    main: Any = None

    def annotation(attributes: str, index: int) -> str:
        return str(main.attributes[attributes][index]) if attributes in main.attributes else ""

    inputs: list[str | None] = []
    for value in values:
        parent = value.owner.owner if isinstance(value, ir.BlockArgument) else None
        if parent is not None and str(getattr(parent, "name", "")) == '"main"':
            main = parent
            inputs.append(annotation("arg_attrs", value.arg_number))
        else:
            inputs.append(None)
    results = main.type.results if main is not None else []
    shapes = [tuple(getattr(result, "shape", ())) for result in results]
    return inputs, [(shape, annotation("res_attrs", i)) for i, shape in enumerate(shapes)]


def parse_sharding(text: str) -> tuple[dict[str, int], Spec] | None:
    """The mesh and the spec in a Shardy annotation, such as `<mesh<["d"=4]>, [{"d"}, {}]>`."""
    found = re.search(r"#sdy\.sharding<mesh<\[(.*?)\].*?>, \[(.*?)\]", text)
    if found is None:
        return None
    mesh = {name: int(size) for name, size in re.findall(r'"([^"]*)"=(\d+)', found[1])}
    axes = re.findall(r"\{(.*?)\}", found[2])
    return mesh, tuple(tuple(re.findall(r'"([^"]*)"', axis)) for axis in axes)


@contextlib.contextmanager
def undone_on_failure(context: Any) -> Iterator[None]:
    """Half a program must not stay in the module, where its effects would still run."""
    ir: Any = mlir.ir
    operations = ir.InsertionPoint.current.block.operations
    before = len(operations)
    try:
        yield
    except Exception:
        for operation in list(operations)[before:][::-1]:
            operation.erase()
        context.tokens_out = None
        raise


def lower_in_place(context: Any, jaxpr: Jaxpr, args: Sequence[Any]) -> Any:
    """Lower a jaxpr where its equation stands, with no call and no second trace."""
    results, tokens = mlir.jaxpr_subcomp(
        context.module_context,
        jaxpr,
        context.name_stack,
        context.tokens_in,
        (),
        *args,
        dim_var_values=context.dim_var_values,
        const_lowering=context.const_lowering,
        outer_traceback=None,
    )
    context.set_tokens_out(tokens)
    return results
