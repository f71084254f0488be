"""Keeping donation safe beside an offloaded average.

JAX pairs each donated argument with the next result of its shape and dtype. It minds their kinds
of memory only if it knows that of every argument and result, which takes committed arguments and
full `out_shardings`. A pair of a host and a device buffer aborts the process. See `_set_up_aliases`
in https://github.com/jax-ml/jax/blob/jax-v0.10.2/jax/_src/interpreters/mlir.py.

The jit is the user's, so the only place to mend its pairs is the lowering of an operation inside
it. This module defines that operation: an identity, applied wherever a leaf changes memory.
"""

import collections
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

# The attributes that JAX gives the arguments and results of a program's main function.
_DONATED_TO = "tf.aliasing_output"  # The index of the result that takes this argument's buffer.
_MEMORY_KIND = "mhlo.memory_kind"
_SHARDING = "sdy.sharding"


class _BufferKind(NamedTuple):
    """What a donated argument and its result must have in common."""

    tensor_type: str
    is_on_host: bool


class _Value(NamedTuple):
    """An argument or a result of the main function."""

    attributes: dict[str, Any]
    kind: _BufferKind


def with_safe_donation(leaf: jax.Array) -> jax.Array:
    """`leaf` itself. A program that uses it donates only within each kind of memory."""
    return _identity.bind(leaf)


def _lower(context: mlir.LoweringRuleContext, leaf: Any) -> Any:
    functions = ir.SymbolTable(context.module_context.module.operation)
    if "main" in functions:
        _mend_donations(functions["main"])
    return [leaf]


def _mend_donations(main: Any) -> None:
    """If any donation crosses between memories, pairs all donated arguments anew."""
    arguments = _values(main, "arg_attrs", main.type.inputs)
    if all(map(_lacks_memory_kind, arguments)):
        return  # JAX is compiling for a GPU that the machine does not have.
    results = _values(main, "res_attrs", main.type.results)
    donated = [argument for argument in arguments if _DONATED_TO in argument.attributes]
    if all(results[each.attributes[_DONATED_TO].value].kind == each.kind for each in donated):
        return

    free_results = collections.defaultdict(collections.deque)
    for index, result in enumerate(results):
        free_results[result.kind].append(index)
    for argument in donated:
        integer_type = argument.attributes.pop(_DONATED_TO).type
        if free_results[argument.kind]:
            index = free_results[argument.kind].popleft()
            argument.attributes[_DONATED_TO] = ir.IntegerAttr.get(integer_type, index)
    main.arg_attrs = ir.ArrayAttr.get([ir.DictAttr.get(each.attributes) for each in arguments])


def _values(main: Any, list_name: str, types: Any) -> list[_Value]:
    """The arguments or the results. MLIR omits their list of attributes if all are empty."""
    attribute_lists: Any = [()] * len(types)
    if list_name in main.attributes:
        attribute_lists = main.attributes[list_name]
    values = []
    for tensor_type, attribute_list in zip(types, attribute_lists, strict=True):
        attributes = {each.name: each.attr for each in attribute_list}
        is_on_host = "host" in str(attributes.get(_MEMORY_KIND))
        values.append(_Value(attributes, _BufferKind(str(tensor_type), is_on_host)))
    return values


def _lacks_memory_kind(argument: _Value) -> bool:
    """Whether the argument has a sharding, but no kind of memory."""
    return _SHARDING in argument.attributes and _MEMORY_KIND not in argument.attributes


_identity = Primitive("safe_donation")
_identity.def_impl(lambda leaf: leaf)
_identity.def_abstract_eval(lambda leaf: leaf)
ad.deflinear2(_identity, lambda cotangent, _: [cotangent])
batching.defvectorized(_identity)
mlir.register_lowering(_identity, _lower)
