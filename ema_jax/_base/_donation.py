"""Keeping donation safe beside an offloaded average.

JAX pairs each donated argument with the next result of its shape and dtype, whatever memory the
two are in. A pair of a host and a device buffer aborts the process. The jit is the user's, so the
only place to mend its pairs is the lowering of an operation inside it.
"""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

_PAIRED, _MEMORY = "tf.aliasing_output", "mhlo.memory_kind"


def with_safe_donation(leaf: jax.Array) -> jax.Array:
    """`leaf` itself. A program that uses it donates only within each kind of memory."""
    return _identity.bind(leaf)


def _lower(context: mlir.LoweringRuleContext, leaf: Any) -> Any:
    functions = ir.SymbolTable(context.module_context.module.operation)
    if "main" in functions:
        _mend(functions["main"])
    return [leaf]


def _mend(main: Any) -> None:
    def described(name: str, types: Any) -> list[tuple[dict[str, Any], tuple[str, bool]]]:
        """Each value's attributes, and what it must share with a partner."""
        listed = main.attributes[name] if name in main.attributes else [()] * len(types)
        tables = [{each.name: each.attr for each in entry} for entry in listed]
        kinds = ["host" in str(table.get(_MEMORY)) for table in tables]
        return list(zip(tables, zip(map(str, types), kinds, strict=True), strict=True))

    arguments = described("arg_attrs", main.type.inputs)
    if all("sdy.sharding" in table and _MEMORY not in table for table, _ in arguments):
        return  # Compiled for an absent GPU, whose shardings name no memory.
    results = [kind for _, kind in described("res_attrs", main.type.results)]
    pairs = [(table, kind) for table, kind in arguments if _PAIRED in table]
    if all(results[table[_PAIRED].value] == kind for table, kind in pairs):
        return
    free: dict[Any, list[int]] = {}
    for index, kind in enumerate(results):
        free.setdefault(kind, []).append(index)
    for table, kind in pairs:
        number = table.pop(_PAIRED).type
        if free.get(kind):
            table[_PAIRED] = ir.IntegerAttr.get(number, free[kind].pop(0))
    main.arg_attrs = ir.ArrayAttr.get([ir.DictAttr.get(table) for table, _ in arguments])


_identity = Primitive("safe_donation")
_identity.def_impl(lambda leaf: leaf)
_identity.def_abstract_eval(lambda leaf: leaf)
ad.deflinear2(_identity, lambda cotangent, _: [cotangent])
batching.defvectorized(_identity)
mlir.register_lowering(_identity, _lower)
