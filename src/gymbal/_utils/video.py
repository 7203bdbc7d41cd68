"""The encoder of videos and datasets, and the choice of their frame rate."""

from __future__ import annotations

from fractions import Fraction
from numbers import Real
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gymbal.core.errors import UsageError, import_extra

CODECS = {
    # One thread and no look-ahead: the encoder holds a few frames, and leaves the cores to the worlds.
    "h264": ("libx264", {"preset": "veryfast", "tune": "zerolatency", "threads": "1"}),
    "av1": ("libsvtav1", {"preset": "12"}),  # only to continue a dataset of LeRobot's own
}


class VideoEncoder:
    """An MP4 file that is written frame by frame. It plays once it is closed. `options` are the encoder's."""

    def __init__(
        self, path: Path, height: int, width: int, fps: Fraction, codec: str = "h264", **options: str
    ) -> None:
        self._av = import_extra("av", "video")
        # An absolute path, since FFmpeg would read `name:` at the start of another as a protocol.
        self._container = self._av.open(str(path.absolute()), "w", format="mp4")
        encoder, defaults = CODECS[codec]
        self._stream = stream = self._container.add_stream(encoder, fps, defaults | options)
        stream.height, stream.width, stream.pix_fmt = height, width, pixel_format(height, width)

    def add(self, picture: NDArray[np.uint8]) -> None:
        """Encode one picture `[height, width, 3]`."""
        frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode(None))


def pixel_format(height: int, width: int) -> str:
    """The format that every player shows, unless a side is odd, which that format cannot hold."""
    return "yuv444p" if height % 2 or width % 2 else "yuv420p"


def choose_fps(fps: float | None, render_fps: float | None) -> Fraction:
    """The user's `fps`, else the simulator's if that is usable, else 30."""
    if fps is not None and not _is_rate(fps):
        raise UsageError(f"fps must be a number from 0.01 to 10,000, not {fps!r}")
    rate = next(filter(_is_rate, (fps, render_fps)), None) or 30
    return Fraction(float(rate)).limit_denominator(1001)


def _is_rate(fps: object) -> bool:
    return isinstance(fps, Real) and 0.01 <= float(fps) <= 10_000
