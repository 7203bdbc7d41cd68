"""`Cameras`: the pictures of a LeRobot recording, and which of them are compressed as video."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import numpy as np

from gymbal._utils.video import VideoEncoder, pixel_format
from gymbal.arrays.backend import Array
from gymbal.batch.layout import Layout
from gymbal.core.errors import UsageError, import_extra
from gymbal.core.spec import Spec
from gymbal.datasets.pictures import has_byte_range, pillow
from gymbal.datasets.spool import Episode, Spool
from gymbal.stats.summary import colour_axis
from gymbal.transforms.base import check_keys
from gymbal.transforms.spaces import under

_LEAST_VIDEO_SIDE = 64
_LEAST_VIDEO_PEAK = 64
"""A picture that is smaller, or never has such a value, may be a grid of symbols, which video would ruin."""


class Cameras:
    """The pictures in an observation, by key. Those that are not in `videos` are stored exactly, as PNG."""

    def __init__(self, spec: Spec, video: bool | Sequence[str], fps: Fraction) -> None:
        self._fps = fps
        self._is_auto = not isinstance(video, Collection) and bool(video)
        named = check_keys(video, "video") if isinstance(video, Collection) and len(video) else ()
        self.axes: dict[str, int] = {}
        """The axis of each picture's colours."""
        self._sizes: dict[str, tuple[int, ...]] = {}
        self.videos: list[str] = []
        for leaf in Layout("observation", spec.observation_space).leaves:
            key, shape = leaf.key, leaf.shape
            is_camera = has_byte_range(leaf.space) and colour_axis(shape) is not None
            is_named = any(under(name, [key]) for name in named)
            has_colours = leaf.space.dtype == np.uint8 and len(shape) == 3 and 3 in (shape[0], shape[2])
            # LeRobot takes statistics for a picture's if their name has "image".
            if is_camera or (has_colours and (is_named or "image" in key)):
                self.axes[key], self._sizes[key] = (2, shape[:2]) if shape[2] == 3 else (0, shape[1:])
                if is_named or (self._is_auto and is_camera and min(self._sizes[key]) >= _LEAST_VIDEO_SIDE):
                    self.videos.append(key)
        for name in named:
            if not under(name, self.videos):
                raise UsageError(
                    f"video has {name!r}, but the pictures (uint8, 3 colours) are {list(self.axes)}"
                )
        if self.videos:
            import_extra("av", "video")
        if self.axes:
            pillow()

    def look_at(self, episodes: Sequence[Episode], spool: Spool) -> None:
        """Unless the user has chosen, keep exact the pictures that have only small values in `episodes`."""
        for key in list(self.videos) if self._is_auto else ():
            pages = (np.frombuffer(page, spool.frame) for episode in episodes for page in spool.read(episode))
            if not any((page[key] >= _LEAST_VIDEO_PEAK).any() for page in pages):
                self.videos.remove(key)

    def pick(self, key: str, frames: Array) -> Array:
        """A key of some frames, with a picture's colours last."""
        return np.moveaxis(frames[key], 1 + self.axes[key], -1) if key in self.axes else frames[key]

    def write_video(self, key: str, episode: Episode, spool: Spool, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        height, width = self._sizes[key]
        # A key frame every second frame, as LeRobot has it, since training reads frames at random.
        with closing(VideoEncoder(path, height, width, self._fps, crf="18", g="2")) as encoder:
            for page in spool.read(episode):
                for picture in self.pick(key, np.frombuffer(page, spool.frame)):
                    encoder.add(picture)

    def describe(self, key: str, fps: float) -> dict[str, object]:
        """A picture's entry among the features of `info.json`."""
        height, width = self._sizes[key]
        feature = {"shape": [height, width, 3], "names": ["height", "width", "channels"]}
        if key not in self.videos:
            return {"dtype": "image", **feature, "colour_axis": self.axes[key]}
        facts = {"height": height, "width": width, "codec": "h264", "pix_fmt": pixel_format(height, width)}
        facts |= {"is_depth_map": False, "fps": fps, "channels": 3}
        info = {f"video.{name}": value for name, value in facts.items()} | {"has_audio": False}
        return {"dtype": "video", **feature, "info": info}
