"""The check that a vector wrapper which changes observations changes `final_obs` too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from gymbal._utils.copying import copy_containers
from gymbal.core.errors import SimulatorError
from gymbal.sources.gymnasium.vector_quirks import OTHER_MODE


class FinalObsCheck:
    """Compares what one wrapper of a SAME_STEP vector env gets in a step with what it gives.

    It stands in for the `step` of the wrapper and of the env inside it, until `remove`.
    """

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._changes_observations, self._changes_finals = wrapper, False, False
        self._outer_step, self._inner_step = wrapper.step, wrapper.env.step
        self._replaced = [(layer, vars(layer).get("step")) for layer in (wrapper, wrapper.env)]
        wrapper.step, wrapper.env.step = self._step, self._note_input
        self._input: Any = None

    def remove(self) -> None:
        for layer, step in self._replaced:
            vars(layer).pop("step", None)
            if step is not None:
                layer.step = step

    def _note_input(self, actions: Any) -> Any:
        result = self._inner_step(actions)
        if not self._changes_finals:  # copies, since the wrapper may work in place
            finals = _finals(result[-1])
            self._input = copy_containers(result[0]), finals, copy_containers(finals)
        return result

    def _step(self, actions: Any) -> Any:
        result = self._outer_step(actions)
        if self._changes_finals or self._input is None:
            return result
        (observation, objects, values), finals = self._input, _finals(result[-1])
        self._changes_observations = self._changes_observations or not _is_equal(observation, result[0])
        self._changes_finals = bool(finals) and not _is_equal(values, finals)
        # A wrapper that clips may leave the values as they were, but it then puts new arrays in their place.
        is_untouched = (
            bool(finals) and not self._changes_finals and list(map(id, objects)) == list(map(id, finals))
        )
        if is_untouched and self._changes_observations:
            raise SimulatorError(
                f"{type(self._wrapper).__name__} changes observations but not info['final_obs']: "
                f"change that too, or {OTHER_MODE}"
            )
        return result


def is_one_for_each_world(final_obs: Any) -> bool:
    """Whether `final_obs` has an object or None for each world, and is not one dense batch as in ALE."""
    return isinstance(final_obs, list) or getattr(final_obs, "dtype", None) == np.dtype(object)


def _finals(info: Any) -> list[Any]:
    """The last observations in `info`: an object for each world that has one, or one dense batch."""
    given: Any = info.get("final_obs") if isinstance(info, Mapping) else None
    return [each for each in (given if is_one_for_each_world(given) else [given]) if each is not None]


def _is_equal(one: Any, other: Any) -> bool:
    """Whether the values are the same. A wrapper that only casts is harmless, since gymbal casts too."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return all(key in one and _is_equal(one[key], other[key]) for key in other)
    if isinstance(one, tuple | list) and isinstance(other, tuple | list):
        return len(one) == len(other) and all(map(_is_equal, one, other))
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return np.array_equal(one.astype(other.dtype, copy=False), other)
    return bool(data_equivalence(one, other, exact=True))
