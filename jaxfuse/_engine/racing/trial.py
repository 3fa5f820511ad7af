"""What it takes to run a program on made-up inputs without anyone noticing."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.extend.core import JaxprEqn, jaxprs_in_params
from jax.extend.core.primitives import jit_p
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr, Shape, Spec
from jaxfuse._base.jitted import jit
from jaxfuse._base.options import Options
from jaxfuse._base.timing import Clock
from jaxfuse._engine.program import Program
from jaxfuse._engine.rewrite import Setting
from jaxfuse._graph.bodies import Body, bodies_of
from jaxfuse._graph.graph import explicit_spec, partition_spec
from jaxfuse._graph.loop import ASSUMED_STEPS
from jaxfuse._graph.mapping import with_each_eqn

# The steps that a while loop takes on made-up inputs.
LEAST_STEPS, MOST_STEPS = ASSUMED_STEPS, 32
FOREIGN = "it calls code outside JAX"
ELSEWHERE = "it is built for a platform other than this one"
_BOUNDED_SCOPE = "jaxfuse_bounded"
# Words in the names of JAX's own ways to reach other code.
_WAYS_OUT = "callback", "ffi_call", "pallas_call", "call_exported", "call_tf", "custom_partition"
# A call of any kernel but those of XLA itself and of JAX's linear algebra.
_FOREIGN_KERNEL = re.compile(
    r'custom_call @(?!"?(?:Sharding|(?:mhlo|xla|sdy)\.|lapack_|(?:cu|hip)(?:solver|sparse|_)))'
)


def obstacle(program: Program, options: Options, setting: Setting) -> str | None:
    """Why the program must not, or cannot, be run for a trial."""
    source = program.source
    if program.has_state or compat.observable(source.effects):
        return "it has effects"
    if has_while(source) and compat.contains(sure_to_end(source), _is_unbounded):
        return "a while loop in a solver might not end on made-up inputs"
    if is_foreign(source):
        return FOREIGN
    return compiling_obstacle(program, setting) if is_at_hand(options, setting) else ELSEWHERE


def obstacle_to_a_second_run(jaxpr: Jaxpr) -> str | None:
    """Why a call must not run twice, even on its own arguments."""
    return "it has effects" if jaxpr.effects else FOREIGN if is_foreign(jaxpr) else None


def needs_real_inputs(jaxpr: Jaxpr) -> bool:
    """Whether a trial cannot run it, or would only guess at the length of a loop."""
    return bool(jaxpr.effects) or has_while(jaxpr) or is_foreign(jaxpr)


def is_foreign(jaxpr: Jaxpr) -> bool:
    """Whether it runs code that JAX did not make, which may have effects or distrust no input."""
    return compat.contains(jaxpr, _is_foreign)


def is_at_hand(options: Options, setting: Setting) -> bool:
    timed = (options.clock or Clock()).platform
    return setting.platforms == (jax.default_backend(),) and (options.platform or timed) == timed


def compiling_obstacle(program: Program, setting: Setting) -> str | None:
    """Why the program cannot be compiled on its own, as it will be compiled within its caller."""
    source = program.source
    types = [var.aval for var in (*source.invars, *source.outvars)]
    if any(jax.export.is_symbolic_dim(dim) for value in types for dim in value.shape):
        return "it has symbolic sizes"
    if any(map(compat.is_ref, (*source.invars, *source.outvars))):
        return "it takes refs"
    names_an_axis = not all(compat.observable([effect]) for effect in source.effects)
    if names_an_axis or any(value.sharding.mesh.manual_axes for value in types):
        return "it is inside a shard_map or a named vmap"
    if setting.platforms != (jax.default_backend(),) and setting.compiler is None:
        return ELSEWHERE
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


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """Nothing in the block belongs to the trace or the lowering that is under way."""
    with (
        jax.core.eval_context(),
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
        jax.no_tracing(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.debug_key_reuse(False),
    ):
        yield


def has_while(jaxpr: Jaxpr) -> bool:
    return compat.contains(jaxpr, lambda eqn: compat.name_of(eqn) == "while")


def sure_to_end(jaxpr: Jaxpr) -> Jaxpr:
    """The same program, with a bound on the steps of each while loop."""

    def bounded(eqn: JaxprEqn) -> JaxprEqn:
        if not _is_unbounded(eqn):
            return eqn
        loop = functools.partial(_counting_loop, bodies_of(eqn))
        params = compat.jit_params(compat.trace_closed(loop, [x.aval for x in eqn.invars]))
        return eqn.replace(primitive=jit_p, params=params)

    return with_each_eqn(jaxpr, bounded) if has_while(jaxpr) else jaxpr


def _counting_loop(bodies: Sequence[Body], *operands: Any) -> list[Any]:
    start = len(operands) - bodies[1].passing.count("carried")

    def run(body: Body, carry: list[Any]) -> list[Any]:
        consts = (operands[i] for i in body.operands if i < start)
        return compat.evaluate(compat.with_constants_held(body.jaxpr), *consts, *carry)

    def goes_on(state: Any) -> Any:
        return (state[0] < LEAST_STEPS) | (state[0] < MOST_STEPS) & jnp.any(
            *run(bodies[0], state[1])
        )

    with jax.named_scope(_BOUNDED_SCOPE):
        first = 0, list(operands[start:])
        return lax.while_loop(goes_on, lambda s: (s[0] + 1, run(bodies[1], s[1])), first)[1]


def _is_unbounded(eqn: JaxprEqn) -> bool:
    return compat.name_of(eqn) == "while" and _BOUNDED_SCOPE not in str(eqn.source_info.name_stack)


def noise(shape: Shape, dtype: Any, seed: int = 0, middle: float = 0, reach: float = 0.05) -> Any:
    """Random floats near `middle`, and zeros, which are safe as indices, for every other type."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return jnp.zeros(shape, dtype)
    drawn = middle + np.random.default_rng(seed).uniform(-reach, reach, 4099)
    return np.resize(drawn.astype(dtype), shape)


def inputs_for(jaxpr: Jaxpr, setting: Setting) -> list[jax.Array]:
    inputs, devices = [], _devices(jaxpr, setting)
    for index, (var, fact) in enumerate(zip(jaxpr.invars, setting.facts)):
        value = var.aval
        array = noise(value.shape, value.dtype, index)
        sharding = _sharding(value, fact.spec or explicit_spec(var), setting, devices)
        if sharding is None:
            inputs.append(jax.device_put(array))
        else:
            inputs.append(jax.make_array_from_callback(value.shape, sharding, array.__getitem__))
    return inputs


def stand_ins_for(jaxpr: Jaxpr, setting: Setting) -> list[jax.ShapeDtypeStruct]:
    specs = (fact.spec or explicit_spec(var) for var, fact in zip(jaxpr.invars, setting.facts))
    types, devices, elsewhere = [var.aval for var in jaxpr.invars], _devices(jaxpr, setting), None
    default = jax.config.values["jax_default_device"] or jax.default_backend()
    if setting.compiler and setting.compiler.platform != getattr(default, "platform", default):
        devices = [setting.compiler]
        elsewhere = jax.sharding.make_single_device_sharding(setting.compiler)
    places = (_sharding(x, spec, setting, devices) or elsewhere for x, spec in zip(types, specs))
    return [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place, weak_type=x.weak_type)
        for x, place in zip(types, places)
    ]


def _devices(jaxpr: Jaxpr, setting: Setting) -> list[Any]:
    """The devices in the order of the mesh that is set or named. JAX allows no other."""
    params = (x for eqn in compat.all_eqns(jaxpr) for x in eqn.params.values())
    values = jax.tree.leaves([x for x in params if not isinstance(x, dict)])
    meshes = [jax.sharding.get_mesh(), *(getattr(x, "mesh", x) for x in values)]
    concrete = (x for x in meshes if isinstance(x, jax.sharding.Mesh) and not x.empty)
    return next(
        (list(x.devices.flat) for x in concrete if x.size >= setting.devices), jax.devices()
    )


def _sharding(
    value: Any, spec: Spec, setting: Setting, devices: Sequence[Any]
) -> jax.NamedSharding | None:
    typed = value.sharding.mesh
    sizes = dict(setting.mesh or ()) if typed.empty else dict(typed.shape)
    if not sizes or (typed.empty and not any(spec)):
        return None
    grid = np.reshape(devices[: math.prod(sizes.values())], tuple(sizes.values()))
    mesh = jax.sharding.Mesh(grid, tuple(sizes), None if typed.empty else typed.axis_types)
    return jax.NamedSharding(mesh, partition_spec(spec))


def _is_foreign(eqn: JaxprEqn) -> bool:
    """A library's own primitive may be plain JAX, or a kernel. Only its lowering tells."""
    if any(word in eqn.primitive.name for word in _WAYS_OUT):
        return True
    if compat.name_of(eqn) or any(True for _ in jaxprs_in_params(eqn.params)):
        return False
    with contextlib.suppress(Exception), unnoticed():
        alone = jit(functools.partial(eqn.primitive.bind, **eqn.params))
        return bool(_FOREIGN_KERNEL.search(alone.lower(*map(compat.aval, eqn.invars)).as_text()))
    return True
