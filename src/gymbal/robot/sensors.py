"""`SensorCheck`: the check of a robot's readings."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray

from gymbal.arrays.backend import Array
from gymbal.arrays.convert import to_numpy
from gymbal.arrays.masks import has_all
from gymbal.core.errors import ControlError, UsageError
from gymbal.transforms.samples import Sample, as_array
from gymbal.transforms.spaces import Spaces, root_of, under

Times: TypeAlias = float | Mapping[str, float] | None
"""When the sensors were read: one time for all, or one for each key or nest."""

_TEXT = (str, bytes)


class SensorCheck:
    """Refuses a frame with a sensor that is missing, of the wrong shape, not finite or too old."""

    def __init__(self, spaces: Spaces, max_age: float | None, clock: Callable[[], float]) -> None:
        self._spaces, self._max_age, self._clock = spaces, max_age, clock
        self._shapes = {
            key: space.shape or () for key, space in spaces.items() if root_of(key) == "observation"
        }

    def check(self, sensors: Mapping[str, Any], times: Times) -> Sample:
        """The frame as NumPy arrays and text. The arrays may still be the caller's."""
        if type(sensors) is not dict and not isinstance(sensors, Mapping):
            raise UsageError(
                f"sensors are a dict of arrays, such as {{'observation': x}}, not {type(sensors).__name__}"
            )
        frame, shapes = dict(sensors), self._shapes
        for key, x in sensors.items():
            if type(x) is ndarray and x.dtype.kind != "O":
                shape = x.shape
            elif isinstance(x, _TEXT):
                shape, x = (), None
            else:
                frame[key] = x = self._as_array(x, key)
                shape = x.shape
            if shape != shapes.get(key, shape):
                raise ControlError(f"the sensor {key} has shape {shape}, but it should be {shapes[key]}")
            if x is not None and x.dtype.kind == "f" and not has_all(np.isfinite(x)):
                raise ControlError(f"the sensor {key} holds {'NaN' if np.isnan(x).any() else 'infinity'}")
        for key in shapes:
            if key not in frame:
                raise missing_sensor(key, frame)
        if self._max_age is not None:
            self._check_ages(frame, times, self._max_age)
        return frame

    def expect(self, frame: Sample) -> None:
        """Require the sensors of this frame, with their shapes, in every later one."""
        self._shapes |= {key: np.shape(x) for key, x in frame.items()}

    def _as_array(self, value: Any, key: str) -> Array:
        if value is None:
            raise ControlError(f"the sensor {key} is missing: it is None")
        try:
            return np.asarray(as_array(to_numpy(value), key, self._spaces.get(key)))
        except UsageError as error:
            raise ControlError(str(error)) from None

    def _check_ages(self, frame: Sample, times: Times, max_age: float) -> None:
        now = self._clock()
        for key in [key for key, x in frame.items() if not isinstance(x, _TEXT)]:
            time: Any = times
            if isinstance(times, Mapping):
                time = times.get(max((nest for nest in times if under(nest, [key])), key=len, default=key))
            if not isinstance(time, Real):
                raise ControlError(f"max_age needs the time of the sensor {key} in times=, not {time!r}")
            age = now - float(time)
            if age > max_age:
                raise ControlError(f"the sensor {key} is {age:.3g} s old, and max_age is {max_age:g} s")
            if not age >= -max_age:
                raise ControlError(
                    f"the sensor {key} was read at {time}, but the controller's clock says {now}: "
                    "give times by that clock, or pass yours as clock="
                )


def missing_sensor(key: str, frame: Sample) -> ControlError:
    """The error for a frame that lacks `key`."""
    return ControlError(f"the sensor {key} is missing: the sample has {reprlib.repr(list(frame))}")
