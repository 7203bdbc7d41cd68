"""`Videos`: the frames of a LeRobot dataset's cameras that are stored as video, depth among them."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError
from gymbal.datasets.lerobot.features import camera_facts
from gymbal.datasets.lerobot.listing import Listing
from gymbal.datasets.open_files import OpenFiles
from gymbal.datasets.source import Feature
from gymbal.datasets.video import VideoDecoder, VideoFile

_TOLERANCE = 0.1
"""The share of a frame's period by which a timestamp may miss its frame, unless the user gives one."""
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5}
_TOP_CODE = 2**12 - 1


class Videos:
    """Finds and decodes the frames of an episode by their timestamps."""

    def __init__(
        self, listing: Listing, entries: dict[str, Any], fps: float, tolerance: float | None, files: OpenFiles
    ) -> None:
        self._listing, self._files, self._period = listing, files, 1 / fps
        self._tolerance = _TOLERANCE / fps if tolerance is None else min(tolerance, 0.5 / fps)
        self._facts = {name: camera_facts(entry) for name, entry in entries.items()}
        self._aligned: set[Path] = set()

    def decode(self, position: int, feature: Feature, shape: tuple[int, ...], times: Array) -> Array:
        """The pictures `[time, *shape]` at these times from the episode's start."""
        file, begin, end = self._open(position, feature.name)
        span = min(end, self._end_of(file)) - begin
        length = int(self._listing.lengths[position])
        # It is not known which frames a short video has lost, so any of the rest may be a neighbour's.
        if span < (length - 0.5) * self._period:
            frames = max(round(span / self._period), 0)
            raise FormatError(f"{file.path} is too short: it has {frames} of the episode's {length} frames")
        if file.path not in self._aligned:
            self._require_aligned(file, *self._listing.list_video_parts(position, feature.name))
        for time in times.tolist():
            if not -self._tolerance <= time < span - self._period / 2:
                raise FormatError(f"{file.path} has no frame of the episode near the timestamp {time:.4f} s")
        facts = self._facts[feature.name]
        format = "gray12le" if facts.get("is_depth_map") else "gray" if shape[2] == 1 else "rgb24"
        decoder = self._files.get(file.codec, lambda: VideoDecoder(file), slot=("decoder", feature.name))
        pictures = decoder.decode(file, begin + times, self._period, self._tolerance, format)
        pictures = pictures if pictures.ndim == 4 else pictures[..., None]
        if pictures.shape[1:] != shape:
            raise FormatError(f"{file.path} has pictures of {pictures.shape[1:]}, but info.json says {shape}")
        return _depths(facts, feature.dtype, file.path)[pictures] if facts.get("is_depth_map") else pictures

    def count_frames(self, position: int, name: str) -> int:
        self._files.close()  # a decoder may be part of the way through this file
        file, begin, end = self._open(position, name)
        return file.count_frames(begin - self._period / 2, end - self._period / 2)

    def _end_of(self, file: VideoFile) -> float:
        """Some encoders leave the last frame out of a file's duration."""
        return max(file.end, file.frames * self._period)

    def _require_aligned(self, file: VideoFile, begins: Array, ends: Array, lengths: Array) -> None:
        """Refuse a file that begins late or ends early, since any of its episodes may have moved."""
        first, last = np.nanmin(begins), np.nanmax(np.minimum(ends, begins + lengths * self._period))
        if file.start > first + self._period / 2 or self._end_of(file) < last - self._period / 2:
            raise FormatError(
                f"{file.path} is too short or shifted: it goes from {file.start:.4f} to "
                f"{self._end_of(file):.4f} s, but its episodes from {first:.4f} to {last:.4f} s"
            )
        self._aligned.add(file.path)

    def _open(self, position: int, name: str) -> tuple[VideoFile, float, float]:
        path, begin, end = self._listing.locate_video(position, name)

        def open_video() -> VideoFile:
            self._listing.require_unchanged(position)
            self._listing.stamps.require(path)
            return VideoFile(path)

        return self._files.get((path, name), open_video), begin, end


def _depths(facts: dict[str, Any], dtype: np.dtype[Any], path: Path) -> Array:
    """The depth that each 12-bit code stands for: in metres as floats, or in millimetres as integers."""
    try:
        low, high, shift = (float(facts.get(name, default)) for name, default in _DEPTH_DEFAULTS.items())
        is_log = facts.get("use_log", True)
        first, last = (math.log(low + shift), math.log(high + shift)) if is_log else (low, high)
    except (TypeError, ValueError) as error:
        raise FormatError(
            f"{path}: info.json gives a range of depths that cannot be used: {error}"
        ) from error
    steps = np.linspace(first, last, _TOP_CODE + 1)
    metres = np.clip(np.exp(steps) - shift if is_log else steps, low, high)
    depths: Array = metres if dtype.kind == "f" else np.rint(1000 * metres).clip(0, 2**16 - 1)
    return depths.astype(dtype)
