"""Lower a jaxpr into a module of its own, which can be stored, and call such a module."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.mlir.dialects import func
from jax.interpreters import mlir
from jaxfuse._base.compat.jaxprs import Jaxpr
from jaxfuse._base.compat.lowering import lower_in_place, lowering_targets

ir: Any = mlir.ir


class Module(NamedTuple):
    code: Any
    # The Python functions that it calls by their numbers, which go on from the outer module's.
    callbacks: list[Any]
    # Whether it needs nothing else of this process, such as an object that it points at.
    stands_alone: bool = True


def can_be_lowered_apart(context: Any, args: Sequence[Any]) -> bool:
    """Whether it is for one CPU device, and has nothing but `args` from the code around it."""
    outer = context.module_context
    is_tied = len(context.tokens_in) or context.dim_var_values or context.const_lowering
    return (
        lowering_targets(context) == (1, ("cpu",))
        and not (is_tied or outer.lowering_parameters.for_export)
        and all(isinstance(x, ir.Value) for x in args)
    )


def lower_apart(context: Any, jaxpr: Jaxpr, args: Sequence[Any]) -> Module:
    outer = context.module_context
    fresh = dict.fromkeys(["module", "ip", "symbol_table", "lowering_cache"])
    fresh |= {"cached_primitive_lowerings": None, "keepalives": []}
    own = dataclasses.replace(outer, host_callbacks=[*outer.host_callbacks], **fresh)
    types = [x.type for x in args]
    main = func.FuncOp("main", ir.FunctionType.get(types, []), ip=own.ip)
    own.symbol_table.insert(main)
    with ir.InsertionPoint(block := main.add_entry_block()):
        inner = context.replace(module_context=own, tokens_out=None)
        results = lower_in_place(inner, jaxpr, list(block.arguments))
        func.return_(results)
    kind = ir.FunctionType.get(types, [x.type for x in results])
    main.attributes["function_type"] = ir.TypeAttr.get(kind)
    has_only_functions = all(isinstance(x, func.FuncOp) for x in own.module.body.operations)
    has_ties = own.keepalives or len(own.module.operation.attributes)
    stands_alone = has_only_functions and not has_ties
    return Module(own.module, own.host_callbacks[len(outer.host_callbacks) :], stands_alone)


def write(module: Module, file: Any) -> None:
    module.code.operation.write_bytecode(file=file)


def parsed(bytecode: bytes, callbacks: list[Any]) -> Module:
    return Module(ir.Module.parse(bytecode), callbacks)


def call(context: Any, module: Module, args: Sequence[Any]) -> list[Any]:
    """This uses the module up."""
    outer = context.module_context
    types = ir.SymbolTable(module.code.operation)["main"].type.results
    name = mlir.merge_mlir_modules(outer.module, "jaxfuse", module.code, outer.symbol_table)
    outer.host_callbacks.extend(module.callbacks)
    context.set_tokens_out(context.tokens_in)
    return list(func.CallOp(types, ir.FlatSymbolRefAttr.get(name), list(args)).results)
