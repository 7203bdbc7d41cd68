"""One camera's video of one episode."""

from __future__ import annotations

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import import_extra


def describe_video(height: int, width: int, fps: float) -> dict[str, Any]:
    """In LeRobot's words."""
    import_extra("av", "video")
    facts = {"height": height, "width": width, "codec": "h264", "pix_fmt": _pixel_format(height, width)}
    facts |= {"is_depth_map": False, "fps": fps, "channels": 3}
    return {f"video.{name}": value for name, value in facts.items()} | {"has_audio": False}


def write_video(path: Path, frames: Iterable[Array], height: int, width: int, fps: Fraction) -> None:
    av = import_extra("av", "video")
    path.parent.mkdir(parents=True, exist_ok=True)
    # A key frame every second frame, as LeRobot has it, since training reads frames at random.
    options = {"preset": "veryfast", "tune": "zerolatency", "threads": "1", "crf": "18", "g": "2"}
    with av.open(str(path), "w", format="mp4") as container:
        stream = container.add_stream("libx264", fps, options)
        stream.height, stream.width, stream.pix_fmt = height, width, _pixel_format(height, width)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        container.mux(stream.encode(None))


def _pixel_format(height: int, width: int) -> str:
    """The usual one needs even sides, and padding would change the picture's shape."""
    return "yuv444p" if height % 2 or width % 2 else "yuv420p"
