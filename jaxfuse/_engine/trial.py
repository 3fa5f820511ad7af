"""What it takes to run a program on made-up inputs without anyone noticing."""

import json
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.extend.core import JaxprEqn
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr, Spec
from jaxfuse._base.options import Options
from jaxfuse._engine.program import Program
from jaxfuse._engine.rewrite import Setting
from jaxfuse._graph.graph import explicit_spec, partition_spec

FOREIGN_CODE = (
    "callback",
    "ffi_call",
    "pallas_call",
    "call_exported",
    "call_tf",
    "custom_partition",
)


def obstacle(program: Program, options: Options, setting: Setting) -> str | None:
    """Why the program must not, or cannot, be run for a trial."""
    source, backend = program.source, jax.default_backend()
    types = [var.aval for var in (*source.invars, *source.outvars)]
    if program.has_state or compat.observable(source.effects):
        return "it has effects"
    if compat.contains(source, lambda eqn: compat.name_of(eqn) == "while"):
        return "a while loop might not end on made-up inputs"
    if compat.contains(source, _is_foreign):
        return "it calls code outside JAX"
    if any(jax.export.is_symbolic_dim(dim) for value in types for dim in value.shape):
        return "it has symbolic sizes"
    if source.effects or any(value.sharding.mesh.manual_axes for value in types):
        return "it is inside a shard_map or a named vmap"
    if {options.platform or backend, *setting.platforms} != {backend}:
        return "it is built for a platform other than this one"
    if setting.mesh is not None and any(fact.spec is None for fact in setting.facts):
        return "the sharding of its inputs is not visible"
    whole_job = setting.devices == jax.device_count()
    if (
        setting.devices > 1
        and not whole_job
        and (jax.process_count() > 1 or setting.devices > jax.device_count())
    ):
        return "it does not run on exactly the devices of this job"
    return None


def agreement(setting: Setting) -> Callable[[Any], Any]:
    """A function that gives every process of the program the first one's JSON value."""
    if jax.process_count() == 1 or setting.devices == 1:
        return lambda value: value

    def agree(value: Any) -> Any:
        text = json.dumps(value).encode()
        length = int(multihost_utils.broadcast_one_to_all(np.int32(len(text))))
        padded = np.frombuffer(text.ljust(length)[:length], np.uint8)
        return json.loads(
            np.asarray(multihost_utils.broadcast_one_to_all(padded), np.uint8).tobytes()
        )

    return agree


def made_up_inputs(jaxpr: Jaxpr, setting: Setting) -> list[jax.Array]:
    """Small random floats, and zeros, which are safe as indices, for every other type."""
    noise = np.random.default_rng(0).uniform(-0.05, 0.05, 4099).astype(np.float32)
    inputs = []
    for var, fact in zip(jaxpr.invars, setting.facts):
        value = var.aval
        if jnp.issubdtype(value.dtype, jnp.inexact):
            array = np.resize(noise.astype(value.dtype), value.shape)
        else:
            array = jnp.zeros(value.shape, value.dtype)
        sharding = _sharding(value, fact.spec or explicit_spec(var), setting)
        if sharding is None:
            inputs.append(jax.device_put(array))
        else:
            inputs.append(jax.make_array_from_callback(value.shape, sharding, array.__getitem__))
    return inputs


def _sharding(value: Any, spec: Spec, setting: Setting) -> jax.NamedSharding | None:
    typed = value.sharding.mesh
    sizes = dict(setting.mesh or ()) if typed.empty else dict(typed.shape)
    if not sizes or (typed.empty and not any(spec)):
        return None
    devices = np.reshape(jax.devices()[: math.prod(sizes.values())], tuple(sizes.values()))
    mesh = jax.sharding.Mesh(devices, tuple(sizes), None if typed.empty else typed.axis_types)
    return jax.NamedSharding(mesh, partition_spec(spec))


def _is_foreign(eqn: JaxprEqn) -> bool:
    return any(word in eqn.primitive.name for word in FOREIGN_CODE)
