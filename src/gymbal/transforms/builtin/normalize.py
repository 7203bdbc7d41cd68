"""`Normalize`: fixed scaling by a dataset's statistics."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Tensor, dtype_of
from gymbal.arrays.coefficients import FLOAT32, FLOAT64, NEUTRAL, Affine
from gymbal.core.errors import UsageError, unknown
from gymbal.stats.entries import check_entry
from gymbal.stats.faults import constant_dimensions, name_dimensions
from gymbal.transforms.base import Keys, Transform, check_keys
from gymbal.transforms.builtin.conventions import CONVENTIONS, is_reversible, resolve
from gymbal.transforms.builtin.scaling import affine_space, require_fit
from gymbal.transforms.context import Context
from gymbal.transforms.numbers import DtypeRestorer, check_real, float_for, survives_float32
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import Spaces, bounds, root_of, under

_MODES = {"mean_std": ("mean", "std"), "min_max": ("min", "max"), "quantile": ("q01", "q99")}
_THERE, _BACK = 0, 1


class Normalize(Transform):
    """Scales by `stats`, which is `{key: {"mean": array, ...}}`, as `load_stats` gives it.

    Args:
        mode: "mean_std", or "min_max" or "quantile", which map their range to [-1, 1].
        convention: "safe", where a constant dimension is only centred; or the formulas of "lerobot",
            "openpi", "openvla", "octo" or "gr00t".
        out_keys: Where the results go. The input keys then stay too.
        inverse_keys: What the inverse reads, by default `out_keys`. It takes the statistics under this
            key, or else under its output key.
        inverse_out_keys: Where the inverse's results go, by default `keys`.
        mask: False for a dimension that stays raw. It is by default each key's statistic "mask".
        quantiles: The names of the two statistics for "quantile".
        eps: In place of the convention's own.

    >>> normalize = Normalize("action", {"action": {"min": [0, 10], "max": [4, 20]}}, "min_max")
    >>> normalize({"action": [1, 20]})
    {'action': array([-0.5,  1. ], dtype=float32)}
    """

    def __init__(
        self,
        keys: Keys,
        stats: Mapping[str, Mapping[str, Any]],
        mode: str = "mean_std",
        convention: str = "safe",
        out_keys: Keys | None = None,
        inverse_keys: Keys | None = None,
        inverse_out_keys: Keys | None = None,
        *,
        mask: ArrayLike | None = None,
        quantiles: Sequence[str] = ("q01", "q99"),
        eps: float | None = None,
    ) -> None:
        super().__init__(keys)
        for kind, name, known in (("mode", mode, _MODES), ("convention", convention, CONVENTIONS)):
            if not isinstance(name, str) or name not in known:
                raise unknown(kind, str(name), known)
        if not isinstance(stats, Mapping):
            raise UsageError(f"stats must be a dict, as load_stats gives it, not {type(stats).__name__}")
        names: Any = check_keys(quantiles, "quantiles") if mode == "quantile" else _MODES[mode]
        if len(names) != 2:
            raise UsageError(f"quantiles must name two statistics, not {quantiles!r}")
        outs = self.keys if out_keys is None else check_keys(out_keys, "out_keys")
        ins = outs if inverse_keys is None else check_keys(inverse_keys, "inverse_keys")
        if inverse_out_keys is not None:
            ends = check_keys(inverse_out_keys, "inverse_out_keys")
        else:  # inverse keys that are some of the out_keys go back to where those came from
            origins = dict(zip(outs, self.keys, strict=False))
            ends = tuple(origins[key] for key in ins) if origins.keys() >= {*ins} else self.keys
        self._offered = list(stats)
        self._routes = [
            _pair("keys", self.keys, "out_keys", outs),
            _pair("inverse_keys", ins, "inverse_out_keys", ends),
        ]
        self._stats = {
            name: _take(stats[name], name, names, mask)
            for choices in (*([key] for key in self.keys), *self._routes[_BACK])
            for name in _find(choices, stats)
        }
        rule = CONVENTIONS[convention]
        epsilon = rule.eps if eps is None else check_real("eps", eps, 1e-30, 1)
        self._fits_width = convention == "openpi"
        self._maps = {name: resolve(rule, entry, names, epsilon) for name, entry in self._stats.items()}
        self.inverse_kind = "exact" if all(is_reversible(*pair) for pair in self._maps.values()) else "lossy"
        self._fitted: dict[Any, Affine] = {}
        self._raws: dict[str, DtypeRestorer] = {}
        for name, entry in self._stats.items() if convention == "safe" else ():
            if (flat := constant_dimensions(entry, names) & entry.get("mask", True)).any():
                warnings.warn(
                    f"{name} is constant in {name_dimensions(flat)}, and only centred there", stacklevel=2
                )

    def _forward(self, sample: Sample, call: Context) -> None:
        results = {}
        for key, out, name in self._matches(sample, _THERE):
            x = sample[key]
            dtype = self._raws[key].dtype if key in self._raws else dtype_of(x)
            results[out] = call.body(x).affine(x, self._fit(name, _THERE, key, x), float_for(dtype))
        sample |= results

    def _inverse(self, sample: Sample, call: Context) -> None:
        results = {}
        for key, out, name in self._matches(sample, _BACK):
            y = sample[key]
            raw = self._raws.get(out) or DtypeRestorer(float_for(dtype_of(y)))
            results[out] = raw(
                call.body(y).affine(y, self._fit(name, _BACK, key, y), float_for(raw.dtype)), key
            )
        sample |= results

    def _matches(self, sample: Sample, way: int) -> Iterator[tuple[str, str, str]]:
        """Each key to read, the key to write, and the name of its statistics."""
        for source, target in self._routes[way]:
            for key in self._unbound(sample, [source]):
                is_exact = source in self._maps and (self.spaces is None or source in self.spaces)
                if key != source and is_exact:  # as LeRobot's keys do, it names one array
                    continue
                yield key, (out := target + key[len(source) :]), self._name([key, out][: 1 + way])

    def _reads(self, spaces: Spaces) -> Spaces:
        read = super()._reads(spaces)
        nests = [key for key in self.keys if not (key in spaces and key in self._maps)]
        wanted = {*self.keys, *(name for key in nests for name in under(key, read))}
        return {key: space for key, space in read.items() if key in wanted}

    def _name(self, choices: list[str]) -> str:
        for name in choices:
            if name in self._maps:
                return name
        raise _no_statistics(choices, self._offered)

    def _fit(self, name: str, way: int, key: str, x: Tensor) -> Affine:
        """The map, laid out for the last axes of `x`."""
        affine = self._maps[name][way]
        shape, space = tuple(x.shape)[-max(len(affine.shape), 1) :], (self.spaces or {}).get(key)
        form = name, key, way, shape, x.ndim > 1, dtype_of(x) == np.uint8
        if form not in self._fitted:
            is_picture = len(affine.shape) == 3 and affine.shape[1:] == (1, 1)
            is_bytes = form[-1] or (space is not None and bool((bounds(space)[1] == 255).all()))
            if is_picture and is_bytes and way == _THERE and (np.abs(affine.tables[FLOAT64][:3]) <= 1).all():
                raise UsageError(
                    f"{key} is from 0 to 255, but its statistics are for 0 to 1: Scale it by 1 / 255 first"
                )
            tables = [affine.tables[dtype] for dtype in (FLOAT64, FLOAT32)]
            if is_picture and shape[-3:-2] != affine.shape[:1] and shape[-1:] == affine.shape[:1]:
                tables = [table[:, :, 0, 0] for table in tables]  # the channels are last
            elif affine.shape == (1,) and (not shape or (space is not None and not space.shape)):
                tables = [table[:, 0] for table in tables]  # LeRobot gives a single number this shape
            elif self._fits_width and len(affine.shape) == 1 and shape:
                tables = [_cut_or_pad(table, shape[-1], way == _BACK) for table in tables]
            # One axis without a space may be a batch of single numbers.
            may_spread = is_picture or (space is None and x.ndim == 1)
            if tables[0].shape[1:][-1:] == (1,) and shape[-1:] != (1,) and not may_spread:
                raise UsageError(
                    f"{key} has shape {tuple(x.shape)}, but its statistics have shape {affine.shape}"
                )
            require_fit("its statistics", tables[0].shape[1:], key, x.shape)
            self._fitted[form] = Affine(*tables)
        return self._fitted[form]

    def _image(self, spaces: Spaces) -> Spaces:
        self._raws = {key: DtypeRestorer(space.dtype, space) for key, space in self._bound.items()}
        if not all(map(survives_float32, self._bound.values())):
            self.inverse_kind = "lossy"
        examples = {key: np.zeros(space.shape, space.dtype) for key, space in self._bound.items()}
        self._written, self._fitted = {}, {}
        for key, out, name in self._matches(examples, _THERE):
            affine = self._fit(name, _THERE, key, examples[key])
            self._written[out] = affine_space(spaces[key], affine, float_for(spaces[key].dtype))
        return spaces | self._written

    def _writes(self) -> list[str]:
        return [out for _, out in self._routes[_THERE]] if self.spaces is None else list(self._written)

    def _require_live(self) -> None:
        for route in self._routes[_THERE]:
            if root_of(route[0]) == "action" and not (route[0] == route[1] and route in self._routes[_BACK]):
                raise UsageError(
                    f"{self!r} must map {route[0]} to itself both ways, since an Env has one action"
                )

    def _recipe(self) -> dict[str, Any]:
        recipe = super()._recipe()
        return recipe | {"stats": self._stats} if type(self).__init__ is Normalize.__init__ else recipe

    def _state(self) -> Any:
        return {name: [[*way.tables.values()] for way in pair] for name, pair in self._maps.items()}

    def _restore(self, state: Any) -> None:
        maps = {name: [Affine(*tables) for tables in state[name]] for name in self._maps}
        for name, pair in maps.items():
            for ours, theirs in zip(self._maps[name], pair, strict=True):
                for dtype, table in theirs.tables.items():
                    is_sound = (
                        np.isfinite(table[:4]).all() and table[2].all() and (table[4] <= table[5]).all()
                    )
                    if not is_sound or (table.dtype, table.shape) != (dtype, ours.tables[dtype].shape):
                        raise UsageError(
                            f"the coefficients of {name} are not finite, or have the wrong shape"
                        )
        self._maps, self._fitted = maps, {}


def _pair(name: str, keys: Sequence[str], other: str, others: Sequence[str]) -> list[tuple[str, str]]:
    if len(keys) != len(others):
        raise UsageError(f"{name} and {other} must pair up, but are {list(keys)} and {list(others)}")
    return list(zip(keys, others, strict=True))


def _find(choices: Sequence[str], stats: Mapping[str, Any]) -> list[str]:
    for key in choices:
        if names := [key] if key in stats else under(key, stats):
            return names
    raise _no_statistics(choices, stats)


def _no_statistics(choices: Sequence[str], known: Iterable[str]) -> UsageError:
    wanted = " or ".join(map(repr, dict.fromkeys(choices)))
    return UsageError(f"there are no statistics for {wanted}, only for {list(known)}")


def _take(given: Any, key: str, names: tuple[str, str], mask: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise UsageError(f"the statistics of {key} must be a dict, not {type(given).__name__}")
    has = {name: value for name, value in given.items() if value is not None}
    has = {name.replace("p", "q"): has[name] for name in ("p01", "p99") if name in has} | has
    if missing := [name for name in names if name not in has]:
        raise UsageError(f"the statistics of {key} lack {' and '.join(missing)}: they have {list(given)}")
    has |= {} if mask is None else {"mask": mask}
    entry = check_entry({name: has[name] for name in (*names, "min", "max", "mask") if name in has}, key)
    if np.any(entry[names[1]] < (0 if names[1] == "std" else entry[names[0]])):
        raise UsageError(f"{key} has a {names[1]} below {'0' if names[1] == 'std' else f'its {names[0]}'}")
    return entry


def _cut_or_pad(table: Any, width: int, may_pad: bool) -> Any:
    """openpi cuts statistics that are too wide, and on the way back passes extra dimensions through."""
    idle = np.array([*NEUTRAL.values()], table.dtype)[:, None].repeat(width if may_pad else 0, axis=1)
    return np.hstack([table, idle])[:, :width]
