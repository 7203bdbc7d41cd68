"""How each library turns statistics into coefficients. Their quirks stay: trained policies depend on them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from gymbal.arrays.coefficients import FLOAT32, NEUTRAL, Affine, table_of
from gymbal.stats.faults import is_constant

Terms: TypeAlias = dict[str, Any]
Rule: TypeAlias = Callable[[Any, Any, Any, float], tuple[Terms, Terms]]
"""`(mean, std, is_fixed, eps)` or `(low, high, is_fixed, eps)` -> the terms forward and back.

`is_fixed` is where the minimum equals the maximum.
"""


def _standard(mean: Any, divisor: Any, gain: Any) -> tuple[Terms, Terms]:
    return {"centre": mean, "divisor": divisor}, {"gain": gain, "offset": mean}


def _ranged(low: Any, divisor: Any, gain: Any) -> tuple[Terms, Terms]:
    forward = {"centre": low, "divisor": divisor / 2, "offset": -1}
    return forward, {"centre": -1, "gain": gain / 2, "offset": low}


def _safe_std(mean: Any, std: Any, is_fixed: Any, eps: float) -> tuple[Terms, Terms]:
    std = np.where(is_fixed | is_constant(mean, std), 1, std)
    return _standard(mean, std, std)


def _safe_range(low: Any, high: Any, is_fixed: Any, eps: float) -> tuple[Terms, Terms]:
    middle = (low + high) / 2
    is_flat = is_fixed | is_constant(middle, high - low)
    width = np.where(is_flat, 2, high - low)
    start, shift = np.where(is_flat, middle, low), np.where(is_flat, 0, -1)
    forward = {"centre": start, "divisor": width / 2, "offset": shift}
    return forward, {"centre": shift, "gain": width / 2, "offset": start}


def _padded_std(mean: Any, std: Any, is_fixed: Any, eps: float) -> tuple[Terms, Terms]:
    return _standard(mean, std + eps, std)


def _lerobot_range(low: Any, high: Any, is_fixed: Any, eps: float) -> tuple[Terms, Terms]:
    width = np.where(high == low, eps, high - low)
    return _ranged(low, width, width)


def _openpi_std(mean: Any, std: Any, is_fixed: Any, eps: float) -> tuple[Terms, Terms]:
    return _standard(mean, std + eps, std + eps)


def _openpi_range(low: Any, high: Any, is_fixed: Any, eps: float) -> tuple[Terms, Terms]:
    return _ranged(low, high - low + eps, high - low + eps)


def _clipped_range(low: Any, high: Any, is_fixed: Any, eps: float) -> tuple[Terms, Terms]:
    forward, back = _ranged(low, high - low + eps, high - low)
    return forward | {"low": -1, "high": 1}, back


def _gr00t_std(mean: Any, std: Any, is_fixed: Any, eps: float) -> tuple[Terms, Terms]:
    divisor = np.where(std == 0, 1, std)
    return _standard(np.where(std == 0, 0, mean), divisor, divisor)


def _gr00t_range(low: Any, high: Any, is_fixed: Any, eps: float) -> tuple[Terms, Terms]:
    is_flat = np.isclose(high, low)
    forward, back = _ranged(low, np.where(is_flat, 2, high - low), high - low)
    reach = np.where(is_flat, 0, 1)
    return forward | {"low": -reach, "high": reach}, back | {"low": low, "high": high}


@dataclass(frozen=True)
class Convention:
    """One library's formulas, for a mean and std and for a range."""

    std: Rule
    range: Rule
    eps: float = 1e-8
    rounds_statistics: bool = False
    """Whether it casts them to float32 first, which matters where a dimension is nearly constant."""
    zeroes_fixed: bool = False
    """In the modes with a range, a dimension with min == max becomes 0, even if it is masked out."""
    clips_actions: bool = False
    """Whether a normalised action is clipped to [-1, 1] under mean and std too."""


CONVENTIONS = {
    "safe": Convention(_safe_std, _safe_range),
    "lerobot": Convention(_padded_std, _lerobot_range, rounds_statistics=True),
    "openpi": Convention(_openpi_std, _openpi_range, eps=1e-6),
    "openvla": Convention(_padded_std, _clipped_range, rounds_statistics=True, zeroes_fixed=True),
    "octo": Convention(_padded_std, _clipped_range, rounds_statistics=True),
    "gr00t": Convention(_gr00t_std, _gr00t_range, clips_actions=True),
}


def resolve(
    convention: Convention, entry: Mapping[str, Any], names: tuple[str, str], eps: float, is_action: bool
) -> list[Affine]:
    """The maps forward and back, from the two statistics `names` of one key."""
    is_range = names[0] != "mean"
    is_fixed = entry["min"] == entry["max"] if "min" in entry and "max" in entry else False

    def terms(dtype: Any) -> list[Terms]:
        rule = convention.range if is_range else convention.std
        one, other = (entry[name].astype(dtype).astype(float) for name in names)
        sides = rule(one, other, is_fixed, eps)
        if is_action and convention.clips_actions and not is_range:
            sides[0].update(low=-1, high=1)
        forward, back = (
            {
                name: np.where(entry.get("mask", True), side.get(name, idle), idle)
                for name, idle in NEUTRAL.items()
            }
            for side in sides
        )
        if is_range and convention.zeroes_fixed:
            forward |= {side: np.where(is_fixed, 0, forward[side]) for side in ("low", "high")}
        return [forward, back]

    if not convention.rounds_statistics:
        return [Affine.of(**side) for side in terms(float)]
    pairs = zip(terms(float), terms(FLOAT32), strict=True)
    return [Affine(table_of(**double), table_of(**single).astype(FLOAT32)) for double, single in pairs]


def is_reversible(forward: Affine, back: Affine) -> bool:
    """Whether nothing is clipped, and the two scales agree to within float32's rounding."""
    (_, _, divisor, _, *limits), (_, gain, _, _, *others) = forward.tables[FLOAT32], back.tables[FLOAT32]
    return bool(np.isinf([*limits, *others]).all() and np.allclose(gain, divisor, rtol=1e-6, atol=0))
