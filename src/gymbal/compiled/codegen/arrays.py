"""The lowering of writes into arrays and of masks, with NumPy's rules for shapes, ranges and overlap.

The checks are written in LLVM, where they take no time to compile, and fold away for a world's fixed shapes.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils, lowering
from numba.np.numpy_support import as_dtype

from gymbal.compiled.codegen.operands import IN_PLACE
from gymbal.compiled.codegen.world import BYTE_POINTER, WORD, cannot_hold, fits, is_number

_MISFIT = "the values cannot be broadcast to the shape of the array that they are written into"


class _View:
    """An array in LLVM: its Numba type, its value, and the parts of that."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self._context, self._builder, self.kind = context, builder, kind
        self.struct = context.make_array(kind)(context, builder, value)
        self.shape = cgutils.unpack_tuple(builder, self.struct.shape)
        self.strides = cgutils.unpack_tuple(builder, self.struct.strides)

    def cell(self, indices: Sequence[Any]) -> Any:
        """The address of an element. The array is broadcast to as many axes as there are indices."""
        builder, places = self._builder, [*[WORD(0)] * self.kind.ndim, *indices][len(indices) :]
        places = [
            builder.select(builder.icmp_signed("==", size, WORD(1)), WORD(0), place)
            for size, place in zip(self.shape, places, strict=True)
        ]
        return cgutils.get_item_pointer(self._context, builder, self.kind, self.struct, places)

    def load(self, indices: Sequence[Any]) -> Any:
        return self._context.unpack_value(self._builder, self.kind.dtype, self.cell(indices))

    def extent(self) -> tuple[Any, Any]:
        """The address of the lowest byte, and that after the highest."""
        builder = self._builder
        low = builder.ptrtoint(self.struct.data, WORD)
        high = builder.add(low, self.struct.itemsize)
        for size, stride in zip(self.shape, self.strides, strict=True):
            span = builder.mul(builder.sub(size, WORD(1)), stride)
            is_reversed = builder.icmp_signed("<", span, WORD(0))
            low = builder.add(low, builder.select(is_reversed, span, WORD(0)))
            high = builder.add(high, builder.select(is_reversed, WORD(0), span))
        return low, high

    def clashes_with(self, other: _View) -> Any:
        """Whether the two may share memory, other than element for element."""
        builder, (low, high), (start, end) = self._builder, self.extent(), other.extent()
        facts = [builder.icmp_unsigned("<", *pair) for pair in ((low, end), (start, high))]
        facts.append(builder.icmp_signed(">", self.struct.nitems, WORD(0)))
        if (self.kind.ndim, self.kind.dtype) == (other.kind.ndim, other.kind.dtype):
            pairs = zip([low, *self.shape, *self.strides], [start, *other.shape, *other.strides], strict=True)
            facts.append(reduce(builder.or_, [builder.icmp_signed("!=", *pair) for pair in pairs]))
        return reduce(builder.and_, facts)


class ArrayLower(lowering.Lower):
    """The translation of typed code to LLVM, with those rules."""

    def init(self) -> None:
        super().init()
        self._copies: dict[str, Any] = {}

    def loadvar(self, name: str) -> Any:
        return self._copies[name] if name in self._copies else super().loadvar(name)

    def lower_binop(self, result: Any, expression: Any, op: Any) -> Any:
        target = self._view(expression.lhs) if op in IN_PLACE else None
        if target is None:
            return super().lower_binop(result, expression, op)
        with self._writing(target, [expression.rhs]):
            return super().lower_binop(result, expression, op)

    def lower_call(self, result: Any, expression: Any) -> Any:
        function, args = getattr(self.typeof(expression.func.name), "typing_key", None), expression.args
        has_output = isinstance(function, np.ufunc) and len(args) > function.nin
        if not (target := self._view(args[-1]) if has_output else None):
            return super().lower_call(result, expression)
        with self._writing(target, args[:-1]):
            return super().lower_call(result, expression)

    def lower_getitem(self, result: Any, expression: Any, value: Any, index: Any, signature: Any) -> Any:
        self._check_masks(value, index)
        return super().lower_getitem(result, expression, value, index, signature)

    def lower_setitem(self, target: Any, index: Any, value: Any, signature: Any) -> Any:
        self._check_masks(target, index)
        kind = self.typeof(target.name)
        if isinstance(array := getattr(kind, "array_type", kind), types.Array):
            self._check_range(value, array.dtype)
        given, chosen = self.typeof(value.name), self.typeof(index.name)
        if _is_mask(chosen) and chosen.ndim == getattr(kind, "ndim", 0) and is_number(given):
            return self._fill(target, index, value)
        if not (isinstance(given, types.Array | types.Sequence) and (part := self._slice(target, index))):
            return super().lower_setitem(target, index, value, signature)
        if isinstance(given, types.Array):
            return self._assign(part, value)
        size = self.context.get_function(len, types.intp(given))(self.builder, [self.loadvar(value.name)])
        self._require(self.builder.icmp_signed("==", size, part.shape[-1]), ValueError, _MISFIT)
        return super().lower_setitem(target, index, value, signature)

    def _require(self, condition: Any, error: type[Exception], message: str) -> None:
        with self.builder.if_then(self.builder.not_(condition), likely=False):
            self.context.call_conv.return_user_exc(self.builder, error, (message,))

    def _view(self, variable: Any) -> _View | None:
        kind = self.typeof(variable.name)
        if not isinstance(kind, types.Array):
            return None
        return _View(self.context, self.builder, kind, self.loadvar(variable.name))

    def _slice(self, variable: Any, index: Any) -> _View | None:
        """`variable[index]`, if that is a view of an array of numbers."""
        kind, given = self.typeof(variable.name), self.typeof(index.name)
        parts = given if isinstance(given, types.BaseTuple) else [given]
        is_basic = all(isinstance(x, types.Integer | types.SliceType | types.EllipsisType) for x in parts)
        if not (is_basic and isinstance(getattr(kind, "dtype", None), types.Number | types.Boolean)):
            return None
        signature = self.context.typing_context.resolve_function_type(operator.getitem, (kind, given), {})
        if not (isinstance(kind, types.Array) and getattr(signature.return_type, "ndim", None)):
            return None
        values = self.loadvar(variable.name), self._cast_var(index, signature.args[1])
        view = self.context.get_function(operator.getitem, signature)(self.builder, values)
        self.decref(signature.return_type, view)  # the variable keeps the memory alive
        return _View(self.context, self.builder, signature.return_type, view)

    def _assign(self, target: _View, variable: Any) -> None:
        """Copy an array into another. Numba's own way takes seconds to compile."""
        with self._writing(target, [variable]):
            source = self._view(variable)
            assert source
            with cgutils.loop_nest(self.builder, target.shape, WORD) as indices:
                value = self.context.cast(
                    self.builder, source.load(indices), source.kind.dtype, target.kind.dtype
                )
                self.context.pack_value(self.builder, target.kind.dtype, value, target.cell(indices))

    def _fill(self, variable: Any, index: Any, number: Any) -> None:
        """Set the elements that a mask chooses. Numba takes only masks of one axis."""
        target = self._view(variable)
        assert target
        value = self._cast_var(number, target.kind.dtype)
        with self._writing(target, [index]):
            mask = self._view(index)
            assert mask
            with (
                cgutils.loop_nest(self.builder, target.shape, WORD) as indices,
                self.builder.if_then(mask.load(indices)),
            ):
                self.context.pack_value(self.builder, target.kind.dtype, value, target.cell(indices))

    @contextmanager
    def _writing(self, target: _View, variables: Sequence[Any]) -> Iterator[None]:
        """Check that these operands broadcast to `target`, and meanwhile keep its writes from them."""
        builder, sources = self.builder, {x.name: view for x in variables if (view := self._view(x))}
        for source in sources.values():
            wanted = [*[WORD(1)] * source.kind.ndim, *target.shape][target.kind.ndim :]
            for size, other in zip(source.shape, wanted, strict=True):
                suits = builder.or_(*(builder.icmp_signed("==", size, each) for each in (other, WORD(1))))
                self._require(suits, ValueError, _MISFIT)
        with ExitStack() as stack:
            self._copies = {name: stack.enter_context(self._apart(x, target)) for name, x in sources.items()}
            yield
            self._copies = {}

    @contextmanager
    def _apart(self, source: _View, target: _View) -> Iterator[Any]:
        """The value of `source`, over a copy of its memory if that clashes with `target`."""
        builder, clashes = self.builder, source.clashes_with(target)
        memory = cgutils.alloca_once(builder, BYTE_POINTER)
        with builder.if_then(clashes, likely=False):
            (low, high), data = source.extent(), source.struct.data
            copy = self.context.nrt.allocate(builder, builder.sub(high, low))
            cgutils.raw_memcpy(builder, copy, builder.inttoptr(low, BYTE_POINTER), builder.sub(high, low), 1)
            first = builder.gep(copy, [builder.sub(builder.ptrtoint(data, WORD), low)])
            source.struct.data = builder.bitcast(first, data.type)
            builder.store(copy, memory)
        yield source.struct._getvalue()
        with builder.if_then(clashes, likely=False):
            self.context.nrt.free(builder, builder.load(memory))

    def _check_masks(self, variable: Any, index: Any) -> None:
        """Require of each mask in an index the shape of the axes that it stands for."""
        given = self.typeof(index.name)
        is_tuple = isinstance(given, types.BaseTuple)
        kinds = list(given) if is_tuple else [given]
        if not (any(map(_is_mask, kinds)) and (array := self._view(variable))):
            return
        whole, axis = self.loadvar(index.name), 0
        values = cgutils.unpack_tuple(self.builder, whole, len(kinds)) if is_tuple else [whole]
        widths = [x.ndim if _is_mask(x) else int(x not in (types.none, types.ellipsis)) for x in kinds]
        for kind, value, width in zip(kinds, values, widths, strict=True):
            if _is_mask(kind):
                mask = _View(self.context, self.builder, kind, value)
                for size, other in zip(mask.shape, array.shape[axis:], strict=False):
                    is_equal = self.builder.icmp_signed("==", size, other)
                    self._require(is_equal, IndexError, "a mask must be as long as the axis that it indexes")
            axis += array.kind.ndim - sum(widths) if kind == types.ellipsis else width

    def _check_range(self, variable: Any, wanted: Any) -> None:
        """Require that an array of integers can hold a number, or each float of an array or a tuple."""
        given, builder = types.unliteral(self.typeof(variable.name)), self.builder
        if not isinstance(wanted, types.Integer):
            return
        if isinstance(given, types.Array) and isinstance(given.dtype, types.Float):
            source = _View(self.context, builder, given, self.loadvar(variable.name))
            with cgutils.loop_nest(builder, source.shape, WORD) as indices:
                self._check_number(source.load(indices), given.dtype, wanted)
        elif isinstance(given, types.UniTuple):
            for value in cgutils.unpack_tuple(builder, self.loadvar(variable.name), len(given)):
                self._check_number(value, given.dtype, wanted)
        else:
            self._check_number(self.loadvar(variable.name), given, wanted)

    def _check_number(self, value: Any, given: Any, wanted: Any) -> None:
        if isinstance(given, types.Float):  # NumPy drops the fraction
            truncate = self.builder.module.declare_intrinsic("llvm.trunc", [value.type])
            value = self.builder.call(truncate, [value])
        elif not isinstance(given, types.Integer) or given == wanted or wanted.bitwidth == 64:
            return
        dtype = as_dtype(wanted)
        is_held = fits(self.context, self.builder, value, given, dtype)
        self._require(is_held, ValueError, cannot_hold("an array", dtype))


def _is_mask(kind: Any) -> bool:
    return isinstance(kind, types.Array) and kind.dtype == types.boolean
