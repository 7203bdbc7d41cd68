"""`Columns`: the features that a LeRobot writer fills, and which pictures among them become video."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gymbal._utils.video import CODECS, pixel_format
from gymbal.arrays.backend import Array
from gymbal.core.errors import UsageError, import_extra
from gymbal.datasets.arrow import Column, pyarrow, to_column
from gymbal.datasets.episode import ACTIONS, BOOKKEEPING, COUNTERS, OUTCOMES, Episode, plain_key
from gymbal.datasets.files import reading
from gymbal.datasets.lerobot.features import camera_facts, depth_dtype
from gymbal.datasets.pictures import encode_picture, has_byte_range, pillow
from gymbal.datasets.schema import Schema, Settings, default_space, form_of, is_default
from gymbal.datasets.space_json import build_space, describe_space
from gymbal.stats.summary import colour_axis
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import Space, root_of, under

Feature = dict[str, Any]
_NOT_IN_FILE_NAMES = re.compile(r'[/\\:*?"<>|\0-\x1f]|^\.\.$')
_VECTOR_ROOTS = ("observation", *ACTIONS)
"""Under these, the shape [1] is a vector of one, and elsewhere a number, unless `scalar` says otherwise."""
_DEPTH_UNITS = {"uint16": "mm", "float32": "m"}
"""The dtypes of LeRobot's depth pictures, and the unit that it takes each to be in."""
_LEAST_VIDEO_SIDE = 64
_LEAST_VIDEO_PEAK = 64
"""A picture that is smaller, or never has such a value, may be a grid of symbols, which video would ruin."""


class Columns:
    """The `features` of `info.json`, by name, and the way from an episode's keys to them."""

    def __init__(self, features: dict[str, Feature]) -> None:
        self.features = features
        stored = {name: each for name, each in features.items() if name not in BOOKKEEPING}
        self.names = {plain_key(each.get("key", name)): name for name, each in stored.items()}
        """The name of each key's feature."""
        self.pictures = {
            name: 1 if depth_dtype(each) else 255
            for name, each in stored.items()
            if each["dtype"] in ("image", "video")
        }
        """The number by which LeRobot divides the statistics of each picture."""
        self.videos = [name for name in stored if stored[name]["dtype"] == "video"]
        self.numbers = [
            name for name in features if features[name]["dtype"] not in ("image", "video", "string")
        ]
        self.has_narrow_integers = any(
            re.fullmatch(r"u?int(8|16)", each["dtype"]) for each in stored.values()
        )
        """Parquet widens them to 32 bits, so they gain by its dictionaries. Other numbers only lose time."""
        if self.videos:
            import_extra("av", "video")
        if self.pictures:
            pillow()

    @classmethod
    def create(cls, schema: Schema, settings: Settings, fps: float) -> Columns:
        """The features of a new dataset."""
        named = () if isinstance(settings.video, bool) else settings.video
        features: dict[str, Feature] = {}
        for key, space in schema.spaces.items():
            # A camera's name is that of a folder, and LeRobot nests its statistics at each slash.
            name = f"next.{key}" if key in OUTCOMES else _NOT_IN_FILE_NAMES.sub("_", key)
            if name in features:
                raise UsageError(f"two keys would get the name {name} in LeRobot: rename {key}")
            is_named = any(under(each, [key]) for each in named)
            feature = _describe_picture(key, space, is_named, settings.video is True, fps)
            features[name] = feature = feature or _describe_values(key, space, settings.names.get(key))
            feature |= {} if is_default(space) else {"space": describe_space(space, is_short=True)}
            feature |= {} if plain_key(name) == key else {"key": key}
            feature |= {"agents": settings.agents} if key == "agent" and settings.agents else {}
        for name in BOOKKEEPING:
            features[name] = {
                "dtype": "int64" if name in COUNTERS else "float32",
                "shape": [1],
                "names": None,
            }
        columns = cls(features)
        for each in named:
            if not any(columns.names[key] in columns.videos for key in under(each, columns.names)):
                raise UsageError(
                    f"video has {each!r}, but the pictures (uint8, 3 colours) are {list(columns.pictures)}"
                )
        return columns

    def schema(self, path: Path) -> Schema:
        """The keys of a dataset to append to, whose features are from the file `path`."""
        if twice := self.features.keys() - {*self.names.values(), *BOOKKEEPING}:
            raise UsageError(f"cannot append to {path}, in which {min(twice)} has another feature's key")
        with reading(path, KeyError, TypeError, AssertionError, AttributeError):
            return Schema({key: _find_space(name, self.features[name]) for key, name in self.names.items()})

    def without_dim_videos(self, episodes: Sequence[Episode]) -> Columns:
        """The same features, but exact for the pictures that have only small values in `episodes`."""
        features = dict(self.features)
        for key, name in self.names.items():
            frames = (x.columns[key][time : time + 1] for x in episodes for time in range(x.length))
            if name in self.videos and not any(frame.max() >= _LEAST_VIDEO_PEAK for frame in frames):
                features[name] = {"colour_axis": 2} | features[name] | {"dtype": "image"}
                del features[name]["info"]
        return Columns(features)

    def rename(self, frames: Sample) -> Sample:
        """Some frames by their features' names, with a picture's colours last."""
        named = {name: frames[key] for key, name in self.names.items()}
        turned = [name for name in self.pictures if self.features[name].get("colour_axis") == 0]
        return named | {name: np.moveaxis(named[name], 1, -1) for name in turned}

    def to_arrow(self, name: str, x: Array) -> Column:
        pa = pyarrow()
        if name in self.pictures:  # as Hugging Face's `datasets` stores an image
            image = pa.struct({"bytes": pa.binary(), "path": pa.string()})
            return pa.array([{"bytes": encode_picture(picture)} for picture in x], image)
        x = x if x.dtype == object else x.astype(self.features[name]["dtype"], copy=False)
        return to_column(x[:, 0] if x.shape[1:] == (1,) else x)


def codec_of(feature: Feature) -> str:
    """A camera's codec. LeRobot joins videos without decoding them, so an append must keep it."""
    return str(camera_facts(feature).get("codec", "h264"))


def _describe_picture(key: str, space: Space, is_named: bool, is_auto: bool, fps: float) -> Feature | None:
    shape, dtype = form_of(space)
    sides = ["height", "width", "channels"]
    if "image" in key and shape[2:] == (1,) and dtype.name in _DEPTH_UNITS:
        depth = {"is_depth_map": True, "depth_unit": _DEPTH_UNITS[dtype.name]}
        return {"dtype": "image", "shape": list(shape), "names": sides, "info": depth, "colour_axis": 2}
    is_camera = has_byte_range(space) and colour_axis(shape) is not None
    has_colours = dtype == np.uint8 and len(shape) == 3 and 3 in (shape[0], shape[2])
    # LeRobot takes statistics for a picture's if their name has "image".
    if root_of(key) == "action" or not (is_camera or (has_colours and (is_named or "image" in key))):
        return None
    axis, (height, width) = (2, shape[:2]) if shape[2] == 3 else (0, shape[1:])
    feature = {"shape": [height, width, 3], "names": sides}
    if not (is_named or (is_auto and is_camera and min(height, width) >= _LEAST_VIDEO_SIDE)):
        return {"dtype": "image", **feature, "colour_axis": axis}
    facts = {"height": height, "width": width, "codec": "h264", "pix_fmt": pixel_format(height, width)}
    facts |= {"is_depth_map": False, "fps": fps, "channels": 3}
    info = {f"video.{name}": value for name, value in facts.items()} | {"has_audio": False}
    return {"dtype": "video", **feature, "info": info} | ({} if axis else {"colour_axis": 0})


def _describe_values(key: str, space: Space, names: object) -> Feature:
    shape, dtype = form_of(space)
    if dtype.kind == "O":
        return {"dtype": "string", "shape": [1], "names": None}
    feature = {"dtype": dtype.name, "shape": list(shape or [1]), "names": names}
    # LeRobot merges only equal features, so an entry of gymbal's own is there only if it says something.
    is_unusual = shape == (() if root_of(key) in _VECTOR_ROOTS else (1,))
    return feature | ({"scalar": not shape} if is_unusual else {})


def _find_space(name: str, feature: Feature) -> Space:
    shape, kind = tuple(feature["shape"]), feature["dtype"]
    if kind == "image" and (depth := depth_dtype(feature)):
        kind = depth
    elif kind in ("image", "video"):
        if 3 not in shape[::2] or _NOT_IN_FILE_NAMES.search(name) or codec_of(feature) not in CODECS:
            raise UsageError(f"cannot append to {name}, which is no video of colours in H.264 or AV1")
        if shape[2] != 3:  # some datasets give the shape of LeRobot's tensor
            shape = (*shape[1:], 3)
        shape, kind = (3, *shape[:2]) if feature.get("colour_axis") == 0 else shape, "uint8"
    elif not re.fullmatch(r"string|bool|(u?int|float)\d+", kind):
        raise UsageError(f"cannot append to {name}, which has the dtype {kind}")
    if "space" in feature:
        return build_space(feature["space"])
    is_scalar = shape == (1,) and feature.get("scalar", root_of(name) not in _VECTOR_ROOTS)
    return default_space(() if is_scalar else shape, np.dtype(object if kind == "string" else kind))
