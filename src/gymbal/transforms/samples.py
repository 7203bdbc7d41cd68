"""Samples: flat dicts of arrays, with dotted keys."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from array_api_compat import is_array_api_obj

from gymbal.arrays.backend import Tensor, is_numpy
from gymbal.core.errors import UsageError
from gymbal.transforms.spaces import Spaces, root_of, under

Sample: TypeAlias = dict[str, Any]


def as_array(value: Any, key: str, space: Any = None) -> Tensor:
    """Plain numbers become a NumPy array, of the space's dtype if that holds them."""
    if not is_numpy(value) and is_array_api_obj(value):
        return value
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        array = None
    if array is None or array.dtype.kind not in "biuf":
        raise _not_numbers(value, key)
    if space is None or is_numpy(value):
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(space.dtype)
    return cast if space.dtype.kind == "f" or (cast == array).all() else array


def checked(
    sample: Mapping[str, Any], spaces: Spaces | None, leading: tuple[int, ...] | None = None
) -> Sample:
    """A dict of our own. Its arrays end in the shapes of their spaces, and begin with any `leading`.

    Where that is empty, an action may still be a window `[n, ...]`.
    """
    if not isinstance(sample, Mapping):
        raise UsageError(
            f"a sample is a dict of arrays, such as {{'action': x}}, not {type(sample).__name__}"
        )
    result = dict(sample)
    for key, value in result.items() if spaces else ():
        assert spaces is not None
        if key not in spaces:
            if key == "reward":  # NormalizeReward takes it without a space
                result[key] = as_array(value, key)
            if isinstance(key, str) and under(key, spaces):
                raise UsageError(f"a sample is flat: in place of {key!r}, give {under(key, spaces)}")
            continue
        result[key] = array = as_array(value, key, spaces[key])
        shape, wanted = tuple(array.shape), spaces[key].shape
        is_window = leading == () and root_of(key) == "action" and shape[1:] == wanted
        if shape[max(len(shape) - len(wanted), 0) :] != wanted or (
            leading is not None and shape != (*leading, *wanted) and not is_window
        ):
            expected = (
                f"it should be {(*leading, *wanted)}" if leading is not None else f"its space says {wanted}"
            )
            raise UsageError(f"{key} has shape {shape}, but {expected}")
    return result


def _not_numbers(value: Any, key: str) -> UsageError:
    if isinstance(value, Mapping):
        return UsageError(
            f"a sample is flat: in place of {key!r}, give {[f'{key}.{name}' for name in value]}"
        )
    return UsageError(f"{key} must be an array of numbers, not {reprlib.repr(value)}")
