"""Lower a jaxpr into a module of its own, which can be stored, and call such a module."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir
from jaxfuse._base.compat.jaxprs import Jaxpr, all_eqns
from jaxfuse._base.compat.lowering import lower_in_place, lowering_targets

ir: Any = mlir.ir


class Module(NamedTuple):
    code: Any
    # The Python functions that it calls by their numbers, which go on from the outer module's.
    callbacks: list[Any]
    # Whether it needs nothing else of this process, such as an object that it points at.
    stands_alone: bool = True

    def write(self, file: Any) -> None:
        self.code.operation.write_bytecode(file=file)


def parsed(bytecode: bytes, callbacks: list[Any]) -> Module:
    return Module(ir.Module.parse(bytecode), callbacks)


class Site:
    """The place in the outer module where `source`, or a rewritten form of it, is to go."""

    def __init__(self, context: Any, source: Jaxpr, args: Sequence[Any]) -> None:
        self._context, self._count = context, len(args)
        held = {id(x): x for x in _constants_in(source)} if context.const_lowering else {}
        # JAX may pass a body's constants as arguments, and then no module shows their values.
        self._hoisted = [key for key in context.const_lowering if _address(key) in held]
        self.hoisted_constants = [held[_address(key)] for key in self._hoisted]
        self._operands = [*args, *map(context.const_lowering.__getitem__, self._hoisted)]

    @property
    def is_simple(self) -> bool:
        """Whether it is for one CPU device, and takes only arrays from the code around it."""
        context = self._context
        is_exported = context.module_context.lowering_parameters.for_export
        return (
            lowering_targets(context) == (1, ("cpu",))
            and not (len(context.tokens_in) or context.dim_var_values or is_exported)
            and all(isinstance(x, ir.Value) for x in self._operands)
        )

    def lowered_apart(self, jaxpr: Jaxpr) -> Module:
        outer = self._context.module_context
        fresh = dict.fromkeys(["module", "ip", "symbol_table", "lowering_cache"])
        fresh |= {"cached_primitive_lowerings": None, "keepalives": []}
        own = dataclasses.replace(outer, host_callbacks=[*outer.host_callbacks], **fresh)
        types = [x.type for x in self._operands]
        main = func.FuncOp("main", ir.FunctionType.get(types, []), ip=own.ip)
        own.symbol_table.insert(main)
        with ir.InsertionPoint(block := main.add_entry_block()):
            values = list(block.arguments)
            hoisted = dict(zip(self._hoisted, values[self._count :]))
            inner = self._context.replace(module_context=own, const_lowering=hoisted)
            inner.tokens_out = None
            func.return_(results := lower_in_place(inner, jaxpr, values[: self._count]))
        kind = ir.FunctionType.get(types, [x.type for x in results])
        main.attributes["function_type"] = ir.TypeAttr.get(kind)
        has_only_functions = all(isinstance(x, func.FuncOp) for x in own.module.body.operations)
        has_ties = own.keepalives or len(own.module.operation.attributes)
        callbacks = own.host_callbacks[len(outer.host_callbacks) :]
        return Module(own.module, callbacks, has_only_functions and not has_ties)

    def call(self, module: Module) -> list[Any]:
        """The results of the module, which is used up."""
        outer = self._context.module_context
        types = ir.SymbolTable(module.code.operation)["main"].type.results
        name = mlir.merge_mlir_modules(outer.module, "jaxfuse", module.code, outer.symbol_table)
        outer.host_callbacks.extend(module.callbacks)
        self._context.set_tokens_out(self._context.tokens_in)
        return list(func.CallOp(types, ir.FlatSymbolRefAttr.get(name), self._operands).results)


def _constants_in(jaxpr: Jaxpr) -> list[Any]:
    eqns = list(all_eqns(jaxpr))
    params = [x for eqn in eqns for x in (*eqn.params.values(), *eqn.params.get("branches", ()))]
    literals = [x.val for eqn in eqns for x in eqn.invars if isinstance(x, Literal)]
    return literals + [x for body in (jaxpr, *params) for x in getattr(body, "consts", ())]


def _address(key: Any) -> int:
    """Before JAX 0.12, a constant's key also has its type."""
    return key[0] if isinstance(key, tuple) else key
