"""`world` in compiled code: a pointer into the table, whose attributes are plain loads and stores."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.imputils import lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, models, register_model

from gymbal.compiled.codegen.safety import is_number
from gymbal.compiled.table import LANES
from gymbal.core.errors import UsageError

_WORD = ir.IntType(64)


class WorldType(types.Type):
    """The Numba type of a world whose table has these columns."""

    def __init__(self, columns: tuple[str, ...]) -> None:
        self.columns = columns
        super().__init__(f"World({', '.join(name for name in columns if name[0] != '_')})")

    @property
    def key(self) -> tuple[str, ...]:
        return self.columns

    def cell(self, builder: Any, world: Any, name: str) -> Any:
        return builder.gep(world, [_WORD(self.columns.index(name) * LANES)], inbounds=True)


@register_model(WorldType)
class _Model(models.PrimitiveModel):
    """A world's representation: a pointer to its first column."""

    def __init__(self, manager: Any, kind: WorldType) -> None:
        super().__init__(manager, kind, ir.DoubleType().as_pointer())


@infer_getattr
class _Attributes(AttributeTemplate):
    """The types of a world's attributes."""

    key = WorldType

    def generic_resolve(self, kind: WorldType, name: str) -> Any:
        return types.float64 if name in kind.columns else None


@lower_getattr_generic(WorldType)
def _load(context: Any, builder: Any, kind: WorldType, world: Any, name: str) -> Any:
    return builder.load(kind.cell(builder, world, name))


@lower_setattr_generic(WorldType)
def _store(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    kind, given = signature.args
    builder.store(context.cast(builder, args[1], given, types.float64), kind.cell(builder, args[0], name))


@intrinsic
def pointer(_: Any, array: Any) -> Any:
    """A pointer to the numbers of a contiguous array, or the bytes of its bools."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(types.uint8 if array.dtype == types.boolean else array.dtype)(array), generate


@intrinsic
def world_at(_: Any, kind: Any, table: Any, tile: Any, lane: Any) -> Any:
    """The world in one lane of a tile."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # The calling loop gets the widest vectors. On Intel, LLVM would keep to half their width.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')  # its own `add` has a closed list
        tile_start = builder.mul(args[2], _WORD(len(kind.instance_type.columns) * LANES))
        return builder.gep(builder.gep(args[1], [tile_start], inbounds=True), [args[3]], inbounds=True)

    return kind.instance_type(kind, table, types.int64, types.int64), generate


@intrinsic
def obs_at(_: Any, world: Any, index: Any) -> Any:
    """One number of the world's latest observation."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = world.cell(builder, args[0], "_obs_0")
        return builder.load(builder.gep(first, [builder.mul(args[1], _WORD(LANES))], inbounds=True))

    return types.float64(world, types.int64), generate


@intrinsic
def put_obs(_: Any, world: Any, observation: Any) -> Any:
    """Store what `observe` returned in the world."""
    names = [name for name in world.columns if name.startswith("_obs_")]
    wanted = f"a tuple of {len(names)} numbers" if len(names) > 1 else "one number"
    return _put(world, observation, names, f"observe must return {wanted}")


@intrinsic
def put_outcome(_: Any, world: Any, outcome: Any) -> Any:
    """Store what `step` returned in the world."""
    demand = "step must return (reward, terminated), a number and a bool"
    parts = [types.unliteral(part) for part in outcome] if isinstance(outcome, types.BaseTuple) else []
    if len(parts) == 2 and parts[0] == types.boolean and isinstance(parts[1], types.Float):
        raise UsageError(f"{demand}, not (bool, {parts[1]}): swap them")
    return _put(world, outcome, ["_reward", "_terminated"], demand)


def _put(world: Any, given: Any, names: list[str], demand: str) -> Any:
    is_tuple = isinstance(given, types.BaseTuple)
    kinds = list(given) if is_tuple else [given]
    if len(kinds) != len(names) or not all(map(is_number, kinds)):
        # Numba would bury an error of its own class under every call that led here.
        listed = ", ".join(str(types.unliteral(kind)) for kind in kinds)
        raise UsageError(f"{demand}, not {f'({listed})' if is_tuple else listed}")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        for index, (kind, name) in enumerate(zip(kinds, names, strict=True)):
            value = builder.extract_value(args[1], index) if is_tuple else args[1]
            value = context.cast(builder, value, kind, types.float64)
            builder.store(value, world.cell(builder, args[0], name))
        return context.get_dummy_value()

    return types.none(world, given), generate


@intrinsic
def action_at(_: Any, kind: Any, actions: Any, row: Any) -> Any:
    """One row of `actions` as `kind`: a number, or a tuple of numbers."""
    wanted = kind.instance_type
    is_tuple = isinstance(wanted, types.UniTuple)
    size, number = (wanted.count, wanted.dtype) if is_tuple else (1, wanted)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start = builder.gep(args[1], [builder.mul(args[2], _WORD(size))], inbounds=True)
        cells = [builder.gep(start, [_WORD(index)], inbounds=True) for index in range(size)]
        values = [context.unpack_value(builder, actions.dtype, cell) for cell in cells]
        values = [context.cast(builder, value, actions.dtype, number) for value in values]
        return context.make_tuple(builder, wanted, values) if is_tuple else values[0]

    return wanted(kind, actions, types.int64), generate


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fma(*args)

    return types.float64(types.float64, types.float64, types.float64), generate


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The place of the lowest bit that is set."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(True))

    return types.int64(types.int64), generate
