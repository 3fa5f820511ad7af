"""Find out how a program's inputs are sharded: from arguments, or while lowering."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jaxfuse._base import compat
from jaxfuse._base.compat import Spec
from jaxfuse._base.options import Options
from jaxfuse._engine.program import Program
from jaxfuse._engine.rewrite import Setting
from jaxfuse._graph.graph import Fact, explicit_spec, spec_of


def from_arguments(program: Program, options: Options, values: Sequence[Any]) -> Setting:
    shardings = [
        getattr(value, "sharding", None) if _is_placed(value) else None for value in values
    ]
    named = [s for s in shardings if isinstance(s, jax.NamedSharding)]
    devices = max((s.mesh.size for s in named), default=1)
    sizes = next((dict(s.mesh.shape) for s in named if s.mesh.auto_axes and s.mesh.size > 1), None)
    specs = [
        spec_of(s.spec, var.aval.ndim) if isinstance(s, jax.NamedSharding) else explicit_spec(var)
        for s, var in zip(shardings, program.source.invars)
    ]
    placed = (s for s in shardings if isinstance(s, jax.sharding.Sharding) and _has_devices(s))
    device = next((device for s in placed for device in s.device_set), None)
    platform = jax.default_backend() if device is None else device.platform
    where = {"platforms": (platform,), "compiler": device if devices == 1 else None}
    return _setting(program, options, sizes, specs, devices=devices, **where)


def from_lowering(
    program: Program, options: Options, context: Any, values: Sequence[Any]
) -> Setting:
    devices, platforms = compat.lowering_targets(context)
    meshes = _meshes(program)
    all_in_types = meshes and not any(mesh.auto_axes for mesh in meshes)
    if compat.lowering_device_count(context) == 1 or all_in_types:
        where = {"platforms": platforms, "compiler": compat.lowering_device(context)}
        return _setting(program, options, None, [], devices=devices, **where)
    sizes = _auto_mesh(program)
    inputs, results = compat.lowered_shardings(values)

    def read(text: str | None, var: Any) -> Spec | None:
        if text is not None and (parsed := compat.parse_sharding(text)):
            sizes.update(parsed[0])
            # A key's words are one more axis here.
            is_key = jnp.issubdtype(var.aval.dtype, jax.dtypes.prng_key)
            spec = parsed[1][:-1] if is_key else parsed[1]
            return spec if len(spec) == len(explicit_spec(var)) else None
        return None if text is None or "sharding" in text else explicit_spec(var)

    specs = [read(text, var) for text, var in zip(inputs, program.source.invars)]
    # Which result of the whole program is which of ours is not known yet: go by shape.
    asked: dict[Any, str] = {shape: text for shape, text in results if '{"' in text}
    outputs = tuple(read(asked.get(var.aval.shape), var) for var in program.source.outvars)
    return _setting(
        program, options, sizes, specs, output_specs=outputs, devices=devices, platforms=platforms
    )


def _setting(
    program: Program,
    options: Options,
    sizes: Mapping[str, int] | None,
    specs: Sequence[Spec | None],
    **rest: Any,
) -> Setting:
    if sizes is None:
        return Setting(tuple(Fact(path) for path in program.paths), **rest)
    if options.forced:
        specs = [spec or explicit_spec(var) for spec, var in zip(specs, program.source.invars)]
    facts = tuple(Fact(path, spec=spec) for path, spec in zip(program.paths, specs))
    return Setting(facts, tuple(sizes.items()), **rest)


def _meshes(program: Program) -> list[Any]:
    shardings = (getattr(var.aval, "sharding", None) for var in program.source.invars)
    return list({s.mesh: None for s in shardings if s is not None and not s.mesh.empty})


def _auto_mesh(program: Program) -> dict[str, int]:
    for mesh in _meshes(program):
        if math.prod(mesh.shape[name] for name in mesh.auto_axes) > 1:
            return dict(mesh.shape)
    return {}


def _has_devices(sharding: jax.sharding.Sharding) -> bool:
    return not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)


def _is_placed(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer)
