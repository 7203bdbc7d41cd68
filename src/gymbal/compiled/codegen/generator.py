"""A world's random generator: `world.uniform` and `world.normal`, which this module registers with Numba."""

from __future__ import annotations

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload_method

from gymbal.compiled.codegen.world import WorldType
from gymbal.compiled.table import GENERATOR
from gymbal.core.errors import UsageError

_PCG64_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_WORD, _WIDE = ir.IntType(64), ir.IntType(128)


@intrinsic
def _draw(_: Any, world: Any) -> Any:
    """The next number in [0, 1) from the world's PCG64, bit for bit as NumPy's `Generator.random`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cells = [
            builder.bitcast(world.cell(builder, args[0], name), _WORD.as_pointer()) for name in GENERATOR
        ]
        words = [builder.zext(builder.load(cell), _WIDE) for cell in cells]
        state, increment = (builder.or_(builder.shl(words[i], _WIDE(64)), words[i + 1]) for i in (0, 2))
        state = builder.add(builder.mul(state, _WIDE(_PCG64_MULTIPLIER)), increment)
        high, low = builder.trunc(builder.lshr(state, _WIDE(64)), _WORD), builder.trunc(state, _WORD)
        builder.store(high, cells[0])
        builder.store(low, cells[1])
        folded, turn = builder.xor(high, low), builder.lshr(high, _WORD(58))
        back = builder.and_(builder.neg(turn), _WORD(63))
        rotated = builder.or_(builder.lshr(folded, turn), builder.shl(folded, back))
        fraction = builder.uitofp(builder.lshr(rotated, _WORD(11)), ir.DoubleType())
        return builder.fmul(fraction, ir.DoubleType()(2.0**-53))

    return types.float64(world), generate


@overload_method(WorldType, "uniform")
def _uniform(world: Any, low: Any = 0.0, high: Any = 1.0) -> Any:
    def uniform(world: Any, low: Any = 0.0, high: Any = 1.0) -> Any:
        if not low <= high:
            raise ValueError("uniform needs low <= high")
        return low + (high - low) * _draw(world)

    _require_numbers("uniform", low, high)
    return uniform


@overload_method(WorldType, "normal")
def _normal(world: Any, mean: Any = 0.0, deviation: Any = 1.0) -> Any:
    def normal(world: Any, mean: Any = 0.0, deviation: Any = 1.0) -> Any:
        if not deviation >= 0:
            raise ValueError("normal needs deviation >= 0")
        radius = math.sqrt(-2.0 * math.log(1.0 - _draw(world)))  # Box and Muller's method
        return mean + deviation * radius * math.cos(2.0 * math.pi * _draw(world))

    _require_numbers("normal", mean, deviation)
    return normal


def _require_numbers(method: str, *kinds: Any) -> None:
    """Refuse arrays, since one draw would serve all of their numbers."""
    if any(isinstance(kind, types.Array) and kind.ndim for kind in kinds):
        raise UsageError(f"world.{method} takes numbers, not arrays: call it once for each draw")
