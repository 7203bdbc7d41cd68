"""An array library that writes each operation into a graph. This module is its array API namespace.

Each symbol carries a NumPy array of `ROWS` rows, from which it has its shape and dtype. The first axis is
always the batch, and no node holds its size.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial, partialmethod
from typing import Any, NoReturn

import numpy as np

from gymbal.arrays.backend import Array, namespace
from gymbal.export.functions import FUNCTIONS
from gymbal.export.graph import Graph

ROWS = 2

_ARITHMETIC = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "negative": "Neg",
    "absolute": "Abs",
    "rint": "Round",
    **{name: name.title() for name in ("ceil", "cos", "exp", "floor", "log", "sign", "sin", "sqrt", "tanh")},
}
_COMPARISONS = {
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "equal": "Equal",
}
_LOGIC = {"logical_and": "And", "logical_or": "Or", "logical_not": "Not"}
_ALIASES = {
    "abs": "absolute",
    "acos": "arccos",
    "asin": "arcsin",
    "atan": "arctan",
    "atan2": "arctan2",
    "concatenate": "concat",
    "permute_dims": "transpose",
    "pow": "power",
    "round": "rint",
    "vector_norm": "norm",
}
_CONSTANTS = {"arange", "eye", "full", "ones", "zeros", "finfo", "inf", "nan", "newaxis", "pi"}
"""Names whose results depend on no input, and so are NumPy's."""


def _elementwise(name: str, *operands: Any) -> Symbol:
    """The node for NumPy's ufunc `name`."""
    result = getattr(np, name)(*map(_example, operands))
    if name in _LOGIC:
        return _apply(_LOGIC[name], operands, result.dtype, result)
    if name in _COMPARISONS:
        return _apply(_COMPARISONS[name], operands, _wide(np.result_type(*map(_example, operands))), result)
    return _apply(_ARITHMETIC[name], operands, _wide(result.dtype), result)


def _bitwise(name: str, *operands: Any) -> Symbol:
    if np.result_type(*map(_example, operands)).kind != "b":
        raise TypeError("&, | and ~ are exported only for bools")
    return _elementwise(name, *operands)


def _operator(name: str, is_reflected: bool = False, apply: Any = _elementwise) -> Any:
    """A method of `Symbol` that calls `apply(name, ...)`. A reflected one swaps its operands."""
    return lambda *operands: apply(name, *(operands[::-1] if is_reflected else operands))


class Symbol:
    """A value in a graph, which acts as an array."""

    device = "cpu"

    def __init__(self, graph: Graph, name: str, example: Array) -> None:
        self.graph, self.name, self.example = graph, name, example
        self.shape, self.dtype, self.ndim = example.shape, example.dtype, example.ndim

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __neg__, __abs__ = _operator("equal"), _operator("negative"), _operator("absolute")
    __and__, __or__, __invert__ = (_operator(name, apply=_bitwise) for name in _LOGIC)

    __mod__, __floordiv__, __matmul__, __xor__ = (
        _operator(name, apply=lambda name, *operands: _function(name)(*operands))
        for name in ("remainder", "floor_divide", "matmul", "bitwise_xor")
    )

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("it reads the numbers of an array, which a graph has only when it runs")

    __array__ = __bool__ = __float__ = __int__ = __iter__ = _refuse

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return sys.modules[__name__]

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return _function(ufunc.__name__ if method == "__call__" else method)(*args, **kwargs)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return _function(function.__name__)(*args, **kwargs)

    def _method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return _function(name)(self, *args, **kwargs)

    astype, clip = partialmethod(_method, "astype"), partialmethod(_method, "clip")
    max, min = partialmethod(_method, "max"), partialmethod(_method, "min")
    sum, mean = partialmethod(_method, "sum"), partialmethod(_method, "mean")

    swapaxes, mT = partialmethod(_method, "swapaxes"), property(FUNCTIONS["matrix_transpose"])

    def copy(self) -> Symbol:
        return self

    def reshape(self, *shape: Any) -> Symbol:
        result = self.example.reshape(*shape)
        return self.then("Reshape", result, self.graph.constant([-1, *result.shape[1:]]))

    def __getitem__(self, index: Any) -> Symbol:
        parts, x, axis = list(index) if isinstance(index, tuple) else [index], self, 0
        spare = self.ndim - len([part for part in parts if part is not None and part is not ...])
        for part in parts:
            if part is None:
                x = x.reshape(*x.shape[:axis], 1, *x.shape[axis:])
            elif part is not ... and not (isinstance(part, slice) and part == slice(None)):
                if not axis:
                    raise TypeError("it picks among the rows of a batch")
                x = take(x, np.arange(x.shape[axis])[part], axis=axis)
            if part is ...:
                axis += spare
            else:
                axis += 1 if part is None or isinstance(part, slice) else np.ndim(part)
        if x.shape != self.example[index].shape:
            raise TypeError("it indexes with several arrays at once")
        return x

    def then(self, operator: str, result: Array, *inputs: str, **attributes: Any) -> Symbol:
        """The result of an ONNX operator on this symbol and further `inputs`."""
        return Symbol(self.graph, self.graph.add(operator, self.name, *inputs, **attributes), result)


def astype(x: Symbol, dtype: Any, copy: bool = True) -> Symbol:
    return x if x.dtype == dtype else x.then("Cast", x.example.astype(dtype), to=np.dtype(dtype))


def asarray(x: Any, dtype: Any = None, **options: Any) -> Any:
    if isinstance(x, Symbol):
        return x if dtype is None else astype(x, dtype)
    return namespace(np.zeros(())).asarray(x, dtype=dtype, **options)


def arctan(x: Symbol) -> Symbol:
    result = np.arctan(x.example)
    return _apply("Atan", [x], np.dtype(np.float32), result)  # ONNX Runtime has no other


def where(condition: Any, one: Any, other: Any) -> Symbol:
    dtype = np.result_type(_example(one), _example(other))
    result = np.where(*map(_example, (condition, one, other))).astype(dtype)
    graph = _graph_of([condition, one, other])
    names = [
        _name(graph, _for_any_rows(condition, result), np.dtype(np.bool_)),
        *(_name(graph, _for_any_rows(x, result), _wide(dtype)) for x in (one, other)),
    ]
    return astype(Symbol(graph, graph.add("Where", *names), result.astype(_wide(dtype))), dtype)


def remainder(x: Any, divisor: Any) -> Symbol:
    """NumPy's remainder, which has the sign of the divisor. ONNX's has that of `x`."""
    result = np.remainder(_example(x), _example(divisor))
    rest = _apply("Mod", [x, divisor], _wide(result.dtype), result, fmod=int(result.dtype.kind == "f"))
    return where(rest * np.sign(divisor) < 0, rest + divisor, rest)


def matmul(x: Any, matrix: Any) -> Symbol:
    result = np.matmul(_example(x), _example(matrix))
    return _apply("MatMul", [x, matrix], _wide(result.dtype), result)


def concat(arrays: Sequence[Any], axis: int = 0) -> Symbol:
    result = np.concatenate(list(map(_example, arrays)), axis=axis)
    some = next(x for x in arrays if isinstance(x, Symbol))
    whole = [x if isinstance(x, Symbol) else in_each_row(x[0], some) for x in arrays]
    return _apply("Concat", whole, result.dtype, result, axis=axis)


def transpose(x: Symbol, axes: Sequence[int]) -> Symbol:
    return x.then("Transpose", x.example.transpose(axes), perm=[axis % x.ndim for axis in axes])


def broadcast_to(x: Any, shape: tuple[int, ...]) -> Any:
    result = np.broadcast_to(_example(x), shape)
    return x.then("Expand", result, x.graph.constant([1, *shape[1:]])) if isinstance(x, Symbol) else result


def ones_like(x: Symbol, dtype: Any = None) -> Symbol:
    return in_each_row(np.ones(x.shape[1:], dtype or x.dtype), x)


def zeros_like(x: Symbol, dtype: Any = None) -> Symbol:
    return in_each_row(np.zeros(x.shape[1:], dtype or x.dtype), x)


def take(x: Any, indices: Any, axis: int) -> Symbol:
    result, graph = np.take(_example(x), _example(indices), axis=axis), _graph_of([x, indices])
    names = _name(graph, x, result.dtype), _name(graph, indices, np.dtype(np.int64))
    return Symbol(graph, graph.add("Gather", *names, axis=axis), result)


def argmax(x: Symbol, axis: int) -> Symbol:
    return astype(x, _wide(x.dtype)).then("ArgMax", x.example.argmax(axis), axis=axis, keepdims=0)


def _reduce(name: str, x: Symbol, axis: int | tuple[int, ...], keepdims: bool = False) -> Symbol:
    result, axes = getattr(np, name)(x.example, axis, keepdims=keepdims), np.ravel(axis).tolist()
    x, operator = astype(x, _wide(result.dtype)), f"Reduce{name.title()}"
    if name == "sum" or x.graph.opset >= 18:  # from there on, the axes are an input
        y = x.then(operator, result.astype(x.dtype), x.graph.constant(axes), keepdims=int(keepdims))
    else:
        y = x.then(operator, result.astype(x.dtype), axes=axes, keepdims=int(keepdims))
    return astype(y, result.dtype)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_elementwise, name) for name in _ARITHMETIC | _COMPARISONS | _LOGIC},
    **{name: partial(_reduce, name) for name in ("max", "min", "sum", "mean")},
    **{each.__name__: each for each in (astype, where, concat, take, argmax, asarray, arctan, transpose)},
    **{each.__name__: each for each in (remainder, matmul, broadcast_to, ones_like, zeros_like)},
    **{f"bitwise_{name}": partial(_bitwise, f"logical_{name}") for name in ("and", "or")},
    **FUNCTIONS,
    "reshape": Symbol.reshape,
    "result_type": np.dtype,
}


def _function(name: str) -> Callable[..., Any]:
    if (known := _ALIASES.get(name, name)) not in _FUNCTIONS:
        raise AttributeError(f"it calls {name}, which gymbal cannot write as ONNX")
    return _FUNCTIONS[known]


def __getattr__(name: str) -> Any:
    if name == "linalg":
        return sys.modules[__name__]
    if name in _CONSTANTS:
        return getattr(namespace(np.zeros(())), name)
    return np.dtype(name) if name in np.sctypeDict else _function(name)


def _apply(
    operator: str, operands: Sequence[Any], work: np.dtype[Any], result: Array, **attributes: Any
) -> Symbol:
    """A node whose operands are cast to the dtype `work`, since ONNX takes only one."""
    graph = _graph_of(operands)
    if operator not in ("Concat", "MatMul"):
        operands = [_for_any_rows(x, result) for x in operands]
    name = graph.add(operator, *(_name(graph, x, work) for x in operands), **attributes)
    is_narrow = operator not in _COMPARISONS.values() and work != result.dtype
    return Symbol(graph, graph.add("Cast", name, to=result.dtype) if is_narrow else name, result)


def in_each_row(row: Array, like: Symbol) -> Symbol:
    """A constant `row`, once for each row of `like`."""
    graph = like.graph
    count = graph.add("Gather", graph.add("Shape", like.name), graph.constant([0]))
    shape = graph.add("Concat", count, graph.constant(row.shape), axis=0)
    name = graph.add("Expand", graph.constant(row, row.dtype), shape)
    return Symbol(graph, name, np.broadcast_to(row, (ROWS, *row.shape)))


def _for_any_rows(x: Any, result: Array) -> Any:
    """An operand. A constant in the shape of a symbol is cut to one row, which broadcasts to any number."""
    has_rows = isinstance(x, np.ndarray) and x.ndim == result.ndim and x.shape[:1] == (ROWS,)
    return x[:1] if has_rows else x


def _wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype to compute in. ONNX Runtime has few kernels for narrow or unsigned numbers."""
    if dtype.kind == "f":
        return np.promote_types(dtype, np.float32)
    return np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)


def _name(graph: Graph, x: Any, dtype: np.dtype[Any]) -> str:
    """The name of an operand in `dtype`. Anything but a symbol is added as a constant."""
    return astype(x, dtype).name if isinstance(x, Symbol) else graph.constant(x, dtype)


def _graph_of(operands: Sequence[Any]) -> Graph:
    return next(x.graph for x in operands if isinstance(x, Symbol))


def _example(x: Any) -> Any:
    return x.example if isinstance(x, Symbol) else x
