"""A world's draws in compiled code, bit for bit as NumPy's. Importing this module registers them with Numba.

Numba has NumPy's normal distribution, written over `next_uint64` and `next_double`. Here those take a world.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, overload, overload_method, register_jitable
from numba.np.random import distributions
from numba.np.random.generator_core import next_double, next_uint64

from gymbal.compiled.codegen.linking import LinkingCompiler
from gymbal.compiled.codegen.world import WIDE, WORD, WorldType
from gymbal.compiled.generator import GENERATOR, HAS_SPARE, normal
from gymbal.core.errors import UsageError

_PCG64_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_INNER = {"pipeline_class": LinkingCompiler}


def _cells(builder: Any, kind: WorldType, world: Any) -> list[Any]:
    return [builder.bitcast(kind.cell(builder, world, name), WORD.as_pointer()) for name in GENERATOR]


@intrinsic
def _advance(_: Any, world: Any) -> Any:
    """The next 64 bits from the world's PCG64."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cells = _cells(builder, world, args[0])
        words = [builder.zext(builder.load(cell), WIDE) for cell in cells[:4]]
        state, increment = (builder.or_(builder.shl(words[i], WIDE(64)), words[i + 1]) for i in (0, 2))
        state = builder.add(builder.mul(state, WIDE(_PCG64_MULTIPLIER)), increment)
        high, low = builder.trunc(builder.lshr(state, WIDE(64)), WORD), builder.trunc(state, WORD)
        builder.store(high, cells[0])
        builder.store(low, cells[1])
        folded, turn = builder.xor(high, low), builder.lshr(high, WORD(58))
        back = builder.and_(builder.neg(turn), WORD(63))
        return builder.or_(builder.lshr(folded, turn), builder.shl(folded, back))

    return types.uint64(world), generate


@intrinsic
def _swap_spare(_: Any, world: Any, spare: Any) -> Any:
    """Store the world's spare half word, and return the previous one."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cell = _cells(builder, world, args[0])[-1]
        previous = builder.load(cell)
        builder.store(args[1], cell)
        return previous

    return types.uint64(world, types.uint64), generate


@intrinsic
def _high_product(_: Any, a: Any, b: Any) -> Any:
    """The upper 64 bits of `a * b`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        product = builder.mul(*(builder.zext(each, WIDE) for each in args))
        return builder.trunc(builder.lshr(product, WIDE(64)), WORD)

    return types.uint64(types.uint64, types.uint64), generate


@overload(next_uint64, strict=False, jit_options=_INNER)
def _next_uint64(bitgen: Any) -> Any:
    return (lambda bitgen: _advance(bitgen)) if isinstance(bitgen, WorldType) else None


@overload(next_double, strict=False, jit_options=_INNER)
def _next_double(bitgen: Any) -> Any:
    return (lambda bitgen: bitgen.uniform()) if isinstance(bitgen, WorldType) else None


@overload_method(WorldType, "uniform", jit_options=_INNER | {"forceinline": True})
def _uniform(world: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    def one(world: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        span = np.float64(high) - np.float64(low)
        if not 0 <= span < math.inf:
            raise ValueError("uniform needs low <= high, both finite")
        return np.float64(low) + span * ((_advance(world) >> np.uint64(11)) * 2.0**-53)

    def many(world: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        out = np.empty(size)
        for index in range(out.size):
            out.flat[index] = world.uniform(low, high)
        return out

    _require_numbers("uniform", low, high)
    return one if _is_none(size) else many


@overload_method(WorldType, "integers", jit_options=_INNER)
def _integers(world: Any, low: Any, high: Any = None, size: Any = None) -> Any:
    def from_zero(world: Any, low: Any, high: Any = None, size: Any = None) -> Any:
        return world.integers(0, low)

    def of_floats(world: Any, low: Any, high: Any = None, size: Any = None) -> Any:
        if not (abs(low) < 2.0**63 and abs(high) < 2.0**63):  # parameters are floats, and NumPy takes those
            raise ValueError("integers needs bounds that an int64 holds")
        return world.integers(np.int64(low), np.int64(high))

    def one(world: Any, low: Any, high: Any = None, size: Any = None) -> Any:
        if not low < high <= 2**63:
            raise ValueError("integers needs low < high <= 2**63")
        return np.int64(np.uint64(low) + _below(world, np.uint64(high) - np.uint64(low)))

    def many(world: Any, low: Any, high: Any = None, size: Any = None) -> Any:
        out = np.empty(size, np.int64)
        for index in range(out.size):
            out.flat[index] = world.integers(low, high)
        return out

    _require_numbers("integers", low, high)
    if not _is_none(size):
        return many
    if _is_none(high):
        return from_zero
    return of_floats if isinstance(low, types.Float) or isinstance(high, types.Float) else one


@overload_method(WorldType, "standard_normal", jit_options=_INNER)
def _standard_normal(world: Any, size: Any = None) -> Any:
    def one(world: Any, size: Any = None) -> Any:
        return distributions.random_standard_normal(world)

    def many(world: Any, size: Any = None) -> Any:
        out = np.empty(size)
        for index in range(out.size):
            out.flat[index] = world.standard_normal()
        return out

    return one if _is_none(size) else many


@overload_method(WorldType, "normal", strict=False, jit_options=_INNER)
def _normal(world: Any, mean: Any = 0.0, deviation: Any = 1.0) -> Any:
    _require_numbers("normal", mean, deviation)
    return normal


@overload_method(WorldType, "shuffle", jit_options=_INNER)
def _shuffle(world: Any, values: Any) -> Any:
    def shuffle_items(world: Any, values: Any) -> None:
        for i in range(len(values) - 1, 0, -1):
            j = _place_up_to(world, i)
            values[i], values[j] = values[j], values[i]

    def shuffle_rows(world: Any, values: Any) -> None:
        for i in range(len(values) - 1 if values.size else 0, 0, -1):
            one, other = values[i], values[_place_up_to(world, i)]
            for at in np.ndindex(one.shape):  # assigning a whole row would take seconds to compile
                one[at], other[at] = other[at], one[at]

    if not (isinstance(values, types.Array | types.List) and values.mutable):
        raise UsageError(f"world.shuffle takes an array that it may change, or a list, not {values}")
    return shuffle_rows if getattr(values, "ndim", 1) > 1 else shuffle_items


@register_jitable(**_INNER)
def _next_half(world: Any) -> Any:
    """The next 32 bits, as a uint64."""
    bits = _swap_spare(world, 0)
    if not bits:
        bits = _advance(world)
        _swap_spare(world, bits >> np.uint64(32) | np.uint64(HAS_SPARE))
    return np.uint64(np.uint32(bits))


@register_jitable(**_INNER)
def _below(world: Any, span: Any) -> Any:
    """A uint64 below `span`, as NumPy's `integers` draws it. A `span` of 0 stands for 2**64."""
    if span <= 1:
        return np.uint64(0) if span else _advance(world)
    # Lemire's method, on 32 bits where they suffice. They are shifted up, so that one product serves both.
    shift = np.uint64(32 if span <= 2**32 else 0)
    while True:
        bits = _next_half(world) << shift if shift else _advance(world)
        rest = bits * span >> shift
        if rest >= span or rest >= ((~np.uint64(0) >> shift) - span + np.uint64(1)) % span:
            return _high_product(bits, span)


@register_jitable(**_INNER)
def _place_up_to(world: Any, last: int) -> Any:
    """A number from 0 to `last`, as NumPy's `shuffle` draws it: it takes the fewest bits until they fit."""
    mask = 1
    while mask < last:
        mask = 2 * mask + 1
    while True:
        place = np.int64(_next_half(world)) & mask
        if place <= last:
            return place


def _is_none(kind: Any) -> bool:
    return kind is None or isinstance(kind, types.Omitted | types.NoneType)


def _require_numbers(method: str, *kinds: Any) -> None:
    """Refuse arrays, since one draw would serve all of their numbers."""
    if any(isinstance(kind, types.Array) and kind.ndim for kind in kinds):
        raise UsageError(f"world.{method} takes numbers, not arrays: call it once for each draw")
