"""How many matmuls TVM's Relax pass CombineParallelMatmul leaves in a step.

The step is translated for counting, not for running: dots become matmuls and every other
primitive becomes an opaque call. The pass can also pull a bias or an activation into a
combined matmul, but it needs neither in order to combine.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import jax
import tvm
from jax.extend import core
from tvm import relax

from benchmarks.workloads import Workload

LOOPS = {"scan", "while"}
# Primitives that only wrap a jaxpr, with the parameter that holds it.
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def dots_left(name: str, work: Workload) -> tuple[int, int] | None:
    """Count matmuls before and after the pass, or return None for training and for loops."""
    if "_train" in name:
        return None
    jaxpr = jax.make_jaxpr(work.step)(*work.args).jaxpr
    if has_loop(jaxpr):
        return None
    module = Translator().module(jaxpr)
    combined = relax.transform.CombineParallelMatmul()(module)
    return count_matmuls(module), count_matmuls(relax.transform.DeadCodeElimination()(combined))


def has_loop(jaxpr: core.Jaxpr) -> bool:
    return any(
        eqn.primitive.name in LOOPS or any(map(has_loop, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def count_matmuls(module: tvm.IRModule) -> int:
    matmul = tvm.ir.Op.get("relax.matmul")
    return sum(
        isinstance(binding.value, relax.Call) and binding.value.op.same_as(matmul)
        for block in module["main"].body.blocks
        for binding in block.bindings
    )


def tensor_type(var: Any) -> relax.TensorType:
    return relax.TensorType(var.aval.shape, str(var.aval.dtype))


class Translator:
    """Turns a jaxpr into one dataflow block, since the pass does not look across blocks."""

    def __init__(self) -> None:
        self.builder = relax.BlockBuilder()
        self.matrices: dict[tuple[Any, ...], relax.Var] = {}

    def module(self, jaxpr: core.Jaxpr) -> tvm.IRModule:
        inputs = [relax.Var(f"input{i}", tensor_type(var)) for i, var in enumerate(jaxpr.invars)]
        with self.builder.function("main", inputs):
            with self.builder.dataflow():
                result = self.builder.emit_output(relax.Tuple(self.inline(jaxpr, inputs)))
            self.builder.emit_func_output(result)
        return self.builder.get()

    def inline(self, jaxpr: core.Jaxpr, inputs: Sequence[relax.Var]) -> list[relax.Var]:
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values |= {var: self.opaque("constant", [], var) for var in jaxpr.constvars}

        def read(var: Any) -> relax.Var:
            return self.opaque("literal", [], var) if isinstance(var, core.Literal) else values[var]

        for eqn in jaxpr.eqns:
            primitive, operands = eqn.primitive.name, [read(var) for var in eqn.invars]
            if primitive in CALLS:
                results = self.inline(eqn.params[CALLS[primitive]].jaxpr, operands)
            elif primitive == "dot_general":
                results = [self.dot(eqn, *operands)]
            else:
                results = [self.opaque(primitive, operands, var) for var in eqn.outvars]
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def opaque(self, name: str, operands: Sequence[relax.Var], result: Any) -> relax.Var:
        return self.builder.emit(
            relax.call_pure_packed(name, *operands, ty_args=tensor_type(result))
        )

    def dot(self, eqn: core.JaxprEqn, lhs: relax.Var, rhs: relax.Var) -> relax.Var:
        (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = eqn.params["dimension_numbers"]
        lhs_shape, rhs_shape = (var.aval.shape for var in eqn.invars)
        lhs_free = tuple(i for i in range(len(lhs_shape)) if i not in (*lhs_batch, *lhs_summed))
        rhs_free = tuple(i for i in range(len(rhs_shape)) if i not in (*rhs_batch, *rhs_summed))
        product = relax.op.matmul(
            self.matrix(lhs, lhs_shape, lhs_batch, lhs_free, lhs_summed),
            self.matrix(rhs, rhs_shape, rhs_batch, rhs_summed, rhs_free),
        )
        return self.builder.emit(relax.op.reshape(product, eqn.outvars[0].aval.shape))

    def matrix(
        self,
        value: relax.Var,
        shape: tuple[int, ...],
        batch: tuple[int, ...],
        rows: tuple[int, ...],
        columns: tuple[int, ...],
    ) -> relax.Var:
        """Lay a value out for matmul, once: the pass finds siblings by their shared variable."""
        key = (value, batch, rows, columns)
        if key not in self.matrices:
            sizes = [shape[axis] for axis in batch]
            sizes += [prod(shape[axis] for axis in axes) for axes in (rows, columns)]
            permuted = relax.op.permute_dims(value, [*batch, *rows, *columns])
            self.matrices[key] = self.builder.emit(relax.op.reshape(permuted, sizes))
        return self.matrices[key]
