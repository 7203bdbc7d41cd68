"""Pictures and texts that are stored one by one, as bytes."""

from __future__ import annotations

import io
from collections.abc import Sequence

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError
from gymbal.datasets.pictures import pillow


def as_objects(items: Sequence[object]) -> Array:
    """An array `[time]` of bytes or of strings."""
    return np.fromiter(items, object, len(items))


def decode_pictures(files: Sequence[bytes] | Array, shape: tuple[int, ...], what: str) -> Array:
    """The pictures `[time, *shape]` in the contents of PNG, JPEG or TIFF files."""
    image, pictures = pillow(), []
    for file in files:
        try:
            picture = image.open(io.BytesIO(file), formats=("PNG", "JPEG", "TIFF"))
            if picture.size[::-1] != shape[:2]:
                raise FormatError(f"{what} has a picture of {picture.size[::-1]}, but its shape is {shape}")
            is_other_colour = shape[2:] == (3,) and picture.mode != "RGB"
            pictures.append(np.asarray(picture.convert("RGB") if is_other_colour else picture).reshape(shape))
        except (OSError, ValueError, SyntaxError, image.DecompressionBombError) as error:
            raise FormatError(f"{what} has a picture that is missing or damaged: {error}") from error
    return np.stack(pictures)


def decode_texts(texts: Sequence[bytes] | Array, what: str) -> Array:
    try:
        return as_objects([text.decode() for text in texts])
    except UnicodeDecodeError as error:
        raise FormatError(f"{what} is not UTF-8 text: {error}") from error
