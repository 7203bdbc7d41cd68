"""Pictures that are stored one by one, through Pillow."""

from __future__ import annotations

import io
from collections.abc import Iterable

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.datasets.pictures import pillow


def decode_pictures(files: Iterable[bytes], shape: tuple[int, ...]) -> Array:
    """The pictures `[time, *shape]` in the contents of PNG or JPEG files."""
    pictures = [np.asarray(pillow().open(io.BytesIO(file), formats=("JPEG", "PNG"))) for file in files]
    return np.array(pictures).reshape(len(pictures), *shape)
