"""One MP4 file, written frame by frame."""

from __future__ import annotations

import os
from fractions import Fraction
from itertools import count
from pathlib import Path

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import GymbalError, UsageError, import_extra


class VideoWriter:
    """It is `STEM-unfinished.mp4` until `finish`. No file is ever replaced: a taken name gets a number."""

    def __init__(self, folder: Path, stem: str, fps: float, first_frame: Array) -> None:
        self._av = import_extra("av", "video")
        self._stem, self._shape = stem, first_frame.shape
        self._path = _claim(folder, f"{stem}-unfinished")
        # An absolute path, since FFmpeg would read `name:` at the start of another as a protocol.
        self._container = self._av.open(str(self._path.absolute()), "w", format="mp4")
        # One thread and no look-ahead: the encoder holds a few frames, and leaves the cores to the worlds.
        options = {"preset": "veryfast", "tune": "zerolatency", "threads": "1"}
        self._stream = self._container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        self._stream.pix_fmt = "yuv420p"  # what every player shows; it needs even sides
        self._stream.height, self._stream.width = (side + side % 2 for side in self._shape[:2])
        self.add(first_frame)

    def add(self, frame: Array) -> None:
        if frame.shape != self._shape:
            raise UsageError(
                f"a video's frames must keep their shape, but {self._shape} became {frame.shape}"
            )
        even = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], mode="edge")
        self._container.mux(self._stream.encode(self._av.VideoFrame.from_ndarray(even, format="rgb24")))

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode(None))

    def finish(self) -> None:
        self.close()
        if self._path.exists():  # else it was deleted while it was written
            self._path.replace(_claim(self._path.parent, self._stem))


def _claim(folder: Path, stem: str) -> Path:
    for attempt in count(1):
        path = folder / (f"{stem}.mp4" if attempt == 1 else f"{stem}.{attempt}.mp4")
        try:
            folder.mkdir(parents=True, exist_ok=True)  # it may be removed during a long run
            path.touch(exist_ok=False)
        except OSError as error:
            if os.path.lexists(path):
                continue
            raise GymbalError(f"cannot write a video: {error}") from error
        break
    return path
