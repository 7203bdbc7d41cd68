"""Pictures that are stored one by one, through Pillow."""

from __future__ import annotations

import io
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.core.errors import import_extra


def pillow() -> ModuleType:
    return import_extra("PIL.Image", "datasets", "pillow")


def has_byte_range(space: spaces.Space[Any]) -> bool:
    """Whether a space is uint8 from 0 to 255, as a picture's is."""
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def encode_picture(picture: Array) -> bytes:
    """The file that holds a picture exactly: PNG, or for floats TIFF."""
    file, image = io.BytesIO(), pillow().fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
    image.save(file, "TIFF" if picture.dtype.kind == "f" else "PNG", compress_level=1)
    return file.getvalue()
