"""`world` in compiled code: a pointer into the table, whose attributes are plain loads and stores."""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.imputils import lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import models, register_model

from gymbal.batch.layout import Leaf
from gymbal.compiled.layouts import layout_digest

WORD, WIDE, BYTE_POINTER = ir.IntType(64), ir.IntType(128), ir.IntType(8).as_pointer()


class RecordType(types.Type):
    """The Numba type of a pointer to the fields of a structured dtype. `title` is what errors call it.

    With several `lanes`, its fields lie that many times as far apart: see `Table`.
    """

    def __init__(self, title: str, dtype: np.dtype[Any], lanes: int = 1) -> None:
        self.title, self.dtype, self.lanes = title, dtype, lanes
        super().__init__(f"{title}({', '.join(name for name in dtype.names or () if name[0] != '_')})")

    @property
    def key(self) -> tuple[Any, ...]:
        return self.title, self.dtype, self.lanes

    @property
    def mangling_args(self) -> tuple[str, tuple[Any, ...]]:
        # Cached code finds its functions by name, so two layouts must never share one.
        return f"{type(self).__name__}{layout_digest(self.dtype)}x{self.lanes}", ()

    def type_of(self, name: str) -> Any:
        """The type in which a field is read. A number is read as wide as Python's, so that it cannot wrap."""
        field = self.dtype[name]
        if field.names is not None:
            return RecordType("out" if name == "observation" else f"{self.title}.{name}", field)
        if field.shape:
            return types.Array(numba.from_dtype(field.base), len(field.shape), "C")
        if field.kind == "b" or field == np.uint64:
            return numba.from_dtype(field)
        return types.float64 if field.kind == "f" else types.int64

    def cell(self, builder: Any, record: Any, name: str) -> Any:
        """The address of a field's first byte."""
        fields: Any = self.dtype.fields
        return builder.gep(record, [WORD(fields[name][1] * self.lanes)], inbounds=True)

    def store(self, context: Any, builder: Any, record: Any, name: str, value: Any, given: Any) -> None:
        """Store a value of the type `given` in a field. An array has been changed in place already."""
        field = self.dtype[name]
        if not field.shape and field.names is None:
            cell = self.cell(builder, record, name)
            put_number(context, builder, cell, field, value, given, f"{self.title}.{name}")


class WorldType(RecordType):
    """The Numba type of a world, which also has the methods of a generator."""

    def __init__(self, dtype: np.dtype[Any], lanes: int = 1) -> None:
        super().__init__("world", dtype, lanes)


@register_model(RecordType)
@register_model(WorldType)
class RecordModel(models.PrimitiveModel):
    """A record's representation: a pointer to its first byte."""

    def __init__(self, manager: Any, kind: RecordType) -> None:
        super().__init__(manager, kind, BYTE_POINTER)


@infer_getattr
class _Attributes(AttributeTemplate):
    """The types of a record's attributes."""

    key: type = RecordType

    def generic_resolve(self, kind: RecordType, name: str) -> Any:
        return kind.type_of(name) if name in (kind.dtype.names or ()) else None


@infer_getattr
class _WorldAttributes(_Attributes):
    """The same for a world, ahead of the generator's methods, since a field may be called `shuffle`."""

    key = WorldType


@lower_getattr_generic(RecordType)
def _load(context: Any, builder: Any, kind: RecordType, record: Any, name: str) -> Any:
    field, cell = kind.dtype[name], kind.cell(builder, record, name)
    if field.names is not None:
        return cell
    number = numba.from_dtype(field.base)
    cell = builder.bitcast(cell, context.get_data_type(number).as_pointer())
    if not field.shape:
        return context.cast(builder, context.unpack_value(builder, number, cell), number, kind.type_of(name))
    # With a constant shape and no owner, LLVM drops many checks of indices and all counts of references.
    shape, size = field.shape, field.base.itemsize
    strides = [WORD(size * math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    array = context.make_array(kind.type_of(name))(context, builder)
    context.populate_array(
        array, data=cell, shape=list(map(WORD, shape)), strides=strides, itemsize=size, meminfo=None
    )
    return array._getvalue()


@lower_setattr_generic(RecordType)
def _store(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    kind, given = signature.args
    kind.store(context, builder, args[0], name, args[1], given)


def is_number(kind: Any) -> bool:
    """Whether a value of this Numba type is one real number."""
    return isinstance(_number_in(kind), types.Float | types.Integer | types.Boolean)


def put_number(context: Any, builder: Any, cell: Any, dtype: Any, value: Any, given: Any, name: str) -> None:
    """Store a number at `cell`, or raise if `dtype` cannot hold it. Floats may be rounded."""
    wanted = numba.from_dtype(dtype)
    number = _number_in(given) if is_number(given) else wanted
    value = context.cast(builder, value, given, number)
    if not isinstance(number, types.Boolean) and number != wanted and wanted != types.float64:
        with builder.if_then(builder.not_(fits(context, builder, value, number, dtype)), likely=False):
            context.call_conv.return_user_exc(builder, ValueError, (cannot_hold(name, dtype),))
    cell = builder.bitcast(cell, context.get_data_type(wanted).as_pointer())
    context.pack_value(builder, wanted, context.cast(builder, value, number, wanted), cell)


def cannot_hold(name: str, dtype: np.dtype[Any]) -> str:
    return f"{name} was given a number that its {dtype} cannot hold"


def cannot_replace(name: str) -> str:
    return f"{name} is an array, which cannot be replaced: write into it, as in {name}[...] = values"


def fits(context: Any, builder: Any, value: Any, number: Any, dtype: np.dtype[Any]) -> Any:
    """Whether `dtype` can hold a value of the type `number`."""
    low, high = Leaf("", (), None, (), dtype).limits
    if isinstance(number, types.Integer) and dtype.kind != "f":
        wide = (builder.sext if number.signed else builder.zext)(value, WIDE)
        return builder.icmp_unsigned("<=", builder.sub(wide, WIDE(low)), WIDE(high - low))
    real = context.cast(builder, value, number, types.float64)
    if dtype.kind == "f":
        size = builder.call(builder.module.declare_intrinsic("llvm.fabs", [real.type]), [real])
        is_finite = builder.fcmp_ordered("!=", size, real.type(math.inf))
        return builder.not_(builder.and_(is_finite, builder.fcmp_ordered(">", size, real.type(high))))
    whole = builder.call(builder.module.declare_intrinsic("llvm.floor", [real.type]), [real])
    is_above, is_below = (
        builder.fcmp_ordered(sign, real, real.type(float(bound)))
        for sign, bound in ((">=", low), ("<", high + 1))
    )
    return builder.and_(builder.fcmp_ordered("==", whole, real), builder.and_(is_above, is_below))


def _number_in(kind: Any) -> Any:
    """The type of the number that a value of this type stands for, if any."""
    if isinstance(kind, types.Optional):  # a cast of None raises
        return _number_in(kind.type)
    is_boxed = isinstance(kind, types.Array) and kind.ndim == 0  # as `np.where` gives for numbers
    return types.unliteral(kind.dtype if is_boxed or isinstance(kind, types.IntEnumMember) else kind)
