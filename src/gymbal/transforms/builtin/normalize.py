"""`Normalize`: fixed scaling by a dataset's statistics."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array, Tensor, dtype_of
from gymbal.arrays.coefficients import FLOAT32, FLOAT64, NEUTRAL, Affine
from gymbal.arrays.portable import ArrayFunction
from gymbal.core.errors import UsageError, unknown
from gymbal.core.spec import Spec
from gymbal.stats.entries import check_entry
from gymbal.stats.faults import constant_dimensions, name_dimensions
from gymbal.transforms.base import Keys, Transform, bound_spaces, check_keys
from gymbal.transforms.builtin.conventions import CONVENTIONS, is_reversible, resolve
from gymbal.transforms.builtin.scaling import affine_space, prepare_way_back, require_fit
from gymbal.transforms.context import Context
from gymbal.transforms.numbers import DtypeRestorer, check_real, float_for, survives_float32
from gymbal.transforms.samples import Sample, as_array
from gymbal.transforms.spaces import Spaces, bounds, root_of, under

_MODES = {"mean_std": ("mean", "std"), "min_max": ("min", "max"), "quantile": ("q01", "q99")}
_FORWARD, _BACKWARD = 0, 1


class Normalize(Transform):
    """Scales arrays by fixed statistics, such as a dataset's. The inverse scales them back.

    It keeps float64, and gives float32 for any other input. `.statistics` has the statistics that it uses.

    Args:
        keys: The arrays to scale. A key without statistics of its own names a nest.
        stats: `{key: {"mean": array, ...}}`, as `load_stats` and `compute_stats` give it. Each statistic
            matches the last axes of its array.
        mode: "mean_std", or "min_max" or "quantile", which map their range to [-1, 1].
        convention: "safe", where a constant dimension is only centred; or the formulas of "lerobot",
            "openpi", "openvla", "octo" or "gr00t". Choose the one that the policy was trained with.
        out_keys: Where the results go. The input keys then stay too.
        inverse_keys: What the inverse reads, by default `out_keys`. It takes the statistics under this
            key, or else under its output key.
        inverse_out_keys: Where the inverse's results go, by default `keys`.
        mask: False for a dimension that stays raw. It is by default each key's statistic "mask".
        quantiles: The names of the two statistics for "quantile".
        eps: The epsilon to use in place of the convention's own.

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
        self._offered, self.out_keys = list(stats), tuple(dict.fromkeys(outs + ins))
        self._routes = [
            _pair("keys", self.keys, "out_keys", outs),
            _pair("inverse_keys", ins, "inverse_out_keys", ends),
        ]
        if not outs == ins == ends == self.keys:  # only then is it more than a function of each key
            self.apply, self.invert = self._apply_across_keys, self._invert_across_keys  # type: ignore[method-assign]
        self.statistics = {
            name: _take(stats[name], name, names, mask)
            for choices in (*([key] for key in self.keys), *self._routes[_BACKWARD])
            for name in _find(choices, stats)
        }
        if type(self).__init__ is Normalize.__init__:  # a file holds only the statistics that it uses
            self.arguments = self.arguments | {"stats": self.statistics}
        rule = CONVENTIONS[convention]
        epsilon = rule.eps if eps is None else check_real("eps", eps, 1e-30, 1)
        self._fits_width = convention == "openpi"
        self._restorers: dict[str, DtypeRestorer] = {}
        self._fitted: dict[object, Affine] = {}
        self._set_maps(
            {
                name: resolve(rule, entry, names, epsilon, "action" in root_of(name))
                for name, entry in self.statistics.items()
            }
        )
        if convention == "safe":
            _warn_of_constants(self.statistics, names)

    def keys_in(self, sample: Sample) -> list[str]:
        return list(self._sources(sample, _FORWARD).values())

    def prepare(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        affine, restore = self._fitted_map(like, key, key, _FORWARD)
        return context.primitives(like).prepare_affine(like, affine, restore.float_dtype)

    def prepare_inverse(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        return prepare_way_back(like, key, context, *self._fitted_map(like, key, key, _BACKWARD))

    def map_spaces(self, spaces: Spaces) -> Spaces:
        read = bound_spaces(self)
        self._restorers = {key: DtypeRestorer(space.dtype, space) for key, space in read.items()}
        if not all(map(survives_float32, read.values())):
            self.inverse_kind = "lossy"
        self._fitted, examples = {}, {key: np.zeros(space.shape, space.dtype) for key, space in read.items()}
        written = {}
        for out, key in self._sources(examples, _FORWARD).items():
            affine, restore = self._fitted_map(examples[key], key, out, _FORWARD)
            written[out] = affine_space(spaces[key], affine, restore.float_dtype)
        return spaces | written

    def check_env(self, spec: Spec | None) -> None:
        for key, out in self._routes[_FORWARD]:
            if root_of(key) == "action" and (key != out or (key, key) not in self._routes[_BACKWARD]):
                raise UsageError(f"{self!r} must map {key} to itself both ways, since an Env has one action")

    def get_state(self) -> dict[str, list[list[Array]]]:
        return {name: [[*way.tables.values()] for way in pair] for name, pair in self._maps.items()}

    def set_state(self, state: dict[str, list[list[Array]]]) -> None:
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
        self._set_maps(maps)

    def _set_maps(self, maps: dict[str, list[Affine]]) -> None:
        self._maps = maps
        self._fitted = {}
        self.inverse_kind = "exact" if all(is_reversible(*pair) for pair in maps.values()) else "lossy"

    def _apply_across_keys(self, sample: Sample, context: Context) -> None:
        results = {}
        for out, key in self._sources(sample, _FORWARD).items():
            results[out] = self.prepare(sample[key], key, context)(sample[key])
        sample |= results

    def _invert_across_keys(self, sample: Sample, context: Context) -> None:
        results = {}
        for out, key in self._sources(sample, _BACKWARD).items():
            y = sample[key]
            results[out] = prepare_way_back(y, key, context, *self._fitted_map(y, key, out, _BACKWARD))(y)
        sample |= results

    def _sources(self, sample: Sample, way: int) -> dict[str, str]:
        """A map from each key written in one direction to the key of `sample` that it reads, now an array."""
        sources: dict[str, str] = {}
        for source, target in self._routes[way]:
            # As in LeRobot, a key with statistics of its own names one array, and any other its nest.
            is_one_array = source in self._maps and (self.spaces is None or source in self.spaces)
            if is_one_array and source not in sample:
                for key in under(source, sample):
                    if key not in (*self._maps, *self.out_keys, *(self.spaces or ())):
                        raise _no_statistics([key], self._offered)
            for key in sample.keys() & {source} if is_one_array else under(source, sample):
                sample[key] = as_array(sample[key], key)
                if sources.setdefault(out := target + key[len(source) :], key) != key:
                    raise UsageError(f"{self!r} would give two keys the name {out!r}")
        return sources

    def _fitted_map(self, x: Tensor, key: str, out: str, way: int) -> tuple[Affine, DtypeRestorer]:
        """The map from `key` to `out` for arrays like `x`, and the way to the raw dtype."""
        name = self._name([key] if way == _FORWARD else [key, out])
        axes = max(len(self._maps[name][way].shape), 1)
        form = name, key, way, tuple(x.shape)[-axes:], x.ndim > 1, dtype_of(x) == np.uint8
        if form not in self._fitted:
            self._fitted[form] = self._fit(name, way, key, x)
        restore = self._restorers.get(key if way == _FORWARD else out)
        return self._fitted[form], restore or DtypeRestorer(float_for(dtype_of(x)))

    def _name(self, choices: list[str]) -> str:
        """The first of `choices` that has statistics."""
        for name in choices:
            if name in self._maps:
                return name
        raise _no_statistics(choices, self._offered)

    def _fit(self, name: str, way: int, key: str, x: Tensor) -> Affine:
        """The map, laid out for the last axes of `x`."""
        affine = self._maps[name][way]
        shape, space = tuple(x.shape)[-max(len(affine.shape), 1) :], (self.spaces or {}).get(key)
        is_picture = len(affine.shape) == 3 and affine.shape[1:] == (1, 1)
        is_bytes = dtype_of(x) == np.uint8 or (space is not None and bool((bounds(space)[1] == 255).all()))
        if is_picture and is_bytes and way == _FORWARD and (np.abs(affine.tables[FLOAT64][:3]) <= 1).all():
            raise UsageError(
                f"{key} is from 0 to 255, but its statistics are for 0 to 1: Scale it by 1 / 255 first"
            )
        tables = [affine.tables[dtype] for dtype in (FLOAT64, FLOAT32)]
        if is_picture and shape[-3:-2] != affine.shape[:1] and shape[-1:] == affine.shape[:1]:
            tables = [table[:, :, 0, 0] for table in tables]  # the channels are last
        elif affine.shape == (1,) and (not shape or (space is not None and not space.shape)):
            tables = [table[:, 0] for table in tables]  # LeRobot gives a single number this shape
        elif self._fits_width and len(affine.shape) == 1 and shape:
            tables = [_cut_or_pad(table, shape[-1], way == _BACKWARD) for table in tables]
        # One axis without a space may be a batch of single numbers.
        may_spread = is_picture or (space is None and x.ndim == 1)
        if tables[0].shape[1:][-1:] == (1,) and shape[-1:] != (1,) and not may_spread:
            raise UsageError(
                f"{key} has shape {tuple(x.shape)}, but its statistics have shape {affine.shape}"
            )
        require_fit("its statistics", tables[0].shape[1:], key, x.shape)
        return Affine(*tables)


def _pair(name: str, keys: Sequence[str], other: str, others: Sequence[str]) -> list[tuple[str, str]]:
    if len(keys) != len(others):
        raise UsageError(f"{name} and {other} must pair up, but are {list(keys)} and {list(others)}")
    return list(zip(keys, others, strict=True))


def _find(choices: Sequence[str], stats: Mapping[str, Any]) -> list[str]:
    """The names of the statistics for the first of `choices` that has any, itself or in its nest."""
    for key in choices:
        if names := [key] if key in stats else under(key, stats):
            return names
    raise _no_statistics(choices, stats)


def _no_statistics(choices: Sequence[str], known: Iterable[str]) -> UsageError:
    wanted = " or ".join(map(repr, dict.fromkeys(choices)))
    return UsageError(f"there are no statistics for {wanted}, only for {list(known)}")


def _take(given: Any, key: str, names: tuple[str, str], mask: Any) -> dict[str, Any]:
    """The checked statistics of one key that the mode needs, with its min, max and mask."""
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


def _warn_of_constants(statistics: Mapping[str, Any], names: tuple[str, str]) -> None:
    for key, entry in statistics.items():
        if (flat := constant_dimensions(entry, names) & entry.get("mask", True)).any():
            warnings.warn(
                f"{key} is constant in {name_dimensions(flat)}, and only centred there", stacklevel=3
            )


def _cut_or_pad(table: Any, width: int, may_pad: bool) -> Any:
    """openpi cuts statistics that are too wide, and on the way back passes extra dimensions through."""
    idle = np.array([*NEUTRAL.values()], table.dtype)[:, None].repeat(width if may_pad else 0, axis=1)
    return np.hstack([table, idle])[:, :width]
