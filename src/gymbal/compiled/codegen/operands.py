"""Type inference in which small unsigned numbers count as ints, and a tuple of numbers as an array."""

from __future__ import annotations

import operator
from typing import Any

from numba import types
from numba.core import cgutils, ir, typed_passes
from numba.core.compiler_machinery import register_pass
from numba.core.errors import TypingError
from numba.core.imputils import lower_cast
from numba.core.ir_utils import build_definitions
from numba.core.utils import BINOPS_TO_OPERATORS, INPLACE_BINOPS_TO_OPERATORS

IN_PLACE = tuple(INPLACE_BINOPS_TO_OPERATORS.values())
_UNARY = (operator.neg, operator.invert)
_BINARY = tuple(each for sign, each in BINOPS_TO_OPERATORS.items() if sign not in ("is", "is not", "in"))
_WHOLE = types.Integer | types.Boolean
_NUMBER = _WHOLE | types.Float


@register_pass(mutates_CFG=True, analysis_only=False)
class ConvertOperands(typed_passes.NopythonTypeInference):
    """Infers types with `_Typing`, and then puts each conversion into a statement of its own."""

    _name = "gymbal_type_inference"

    def run_pass(self, state: Any) -> bool:
        context, state.typingctx = state.typingctx, _Typing(state.typingctx)
        try:
            super().run_pass(state)
        finally:
            state.typingctx = context
        for block in state.func_ir.blocks.values():
            statements, block.body = block.body, []
            for statement in statements:
                _convert(state, block, getattr(statement, "value", None))
                block.append(statement)
        state.func_ir._definitions = build_definitions(state.func_ir.blocks)
        return True


def _convert(state: Any, block: Any, expression: Any) -> None:
    if isinstance(expression, ir.Expr) and expression.op in ("binop", "inplace_binop"):
        given = [state.typemap[each.name] for each in (expression.lhs, expression.rhs)]
        for side, old, new in zip(("lhs", "rhs"), given, _operands(expression.fn, given), strict=True):
            if new != old:
                converted = block.scope.redefine("operand", expression.loc)
                state.typemap[converted.name] = new
                block.append(ir.Assign(getattr(expression, side), converted, expression.loc))
                setattr(expression, side, converted)


class _Typing:
    """Numba's typing context, which looks up a function for the types that `_operands` gives."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, args: Any, kwargs: Any) -> Any:
        key = getattr(function, "typing_key", None)
        kinds = _operands(key, list(args))
        if key in IN_PLACE and _loses_fractions(key, *kinds):
            raise TypingError(f"an array of {kinds[0].dtype} cannot take the floats of this operation")
        try:
            return self._context.resolve_function_type(function, tuple(kinds), kwargs)
        except (AttributeError, AssertionError, IndexError, KeyError, TypeError) as error:
            # Numba adds the user's line only to errors of its own class.
            raise TypingError(f"it fails on {getattr(key, '__name__', function)}{args}: {error}") from error


def _operands(function: Any, kinds: list[Any]) -> list[Any]:
    """The types in which a function gets its arguments."""
    is_whole = all(isinstance(kind, _WHOLE) for kind in kinds)
    if function is int or function is float:
        is_exact = is_whole and (function is int or types.uint64 not in kinds)
        return [types.int64] if is_exact and len(kinds) == 1 else kinds
    if not any(function is each for each in (*_UNARY, *_BINARY, *IN_PLACE)):
        return kinds
    if is_whole and types.uint64 not in kinds:
        return [kind if getattr(kind, "signed", True) else types.int64 for kind in kinds]
    if function is operator.neg:
        return [_as_array(kinds[0])]
    if len(kinds) == 2:
        left, right = kinds
        if _spreads_over_tuple(function, left):
            return [left, _as_array(right)]
        if _spreads_over_tuple(function, right) and function not in IN_PLACE:
            return [_as_array(left), right]
    return kinds


def _loses_fractions(function: Any, target: Any, operand: Any) -> bool:
    is_real = function is operator.itruediv or isinstance(getattr(operand, "dtype", operand), types.Float)
    return is_real and isinstance(target, types.Array) and isinstance(target.dtype, _WHOLE)


def _spreads_over_tuple(function: Any, kind: Any) -> bool:
    """Whether this operand makes a tuple an array. In Python, an int repeats it, and a number is unequal."""
    if isinstance(kind, types.Array):
        return True
    if function in (operator.mul, operator.imul):
        return isinstance(kind, types.Float)
    return isinstance(kind, _NUMBER) and function in (
        operator.add,
        operator.sub,
        operator.truediv,
        operator.pow,
    )


def _as_array(kind: Any) -> Any:
    if not (isinstance(kind, types.BaseTuple) and len(kind) and all(isinstance(x, _NUMBER) for x in kind)):
        return kind
    has_floats = any(isinstance(part, types.Float) for part in kind)
    is_flags = all(isinstance(part, types.Boolean) for part in kind)
    return types.Array(types.float64 if has_floats else types.boolean if is_flags else types.int64, 1, "C")


@lower_cast(types.BaseTuple, types.Array)
def _tuple_to_array(context: Any, builder: Any, given: Any, wanted: Any, values: Any) -> Any:
    """An array on the stack. It is only ever an operand, so it does not outlive its function."""
    cell = context.get_data_type(wanted.dtype)
    data, size = cgutils.alloca_once(builder, cell, size=len(given)), context.get_abi_sizeof(cell)
    for index, kind in enumerate(given):
        value = context.cast(builder, builder.extract_value(values, index), kind, wanted.dtype)
        context.pack_value(builder, wanted.dtype, value, cgutils.gep_inbounds(builder, data, index))
    array = context.make_array(wanted)(context, builder)
    shape, strides = ([context.get_constant(types.intp, each)] for each in (len(given), size))
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
    return array._getvalue()
