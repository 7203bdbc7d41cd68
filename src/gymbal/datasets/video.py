"""Frames of video files by their time, through PyAV."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError, import_extra
from gymbal.datasets.files import reading, require_file

_CONTAINERS = {"format_whitelist": "mov,matroska,avi"}
"""A playlist could name other files, or an address."""
_NO_PROBING = {"skip_frame": "all", "pixel_format": "yuv420p"}
"""Else FFmpeg decodes a frame on opening a file, for its pixel format. The decoder finds the real one."""


class VideoFile:
    """An open video file. It holds no decoder, and so takes little memory."""

    def __init__(self, path: Path) -> None:
        self.path, self.av = path, import_extra("av", "video")
        require_file(path)
        with reading(path, self.av.FFmpegError):
            self._container = self.av.open(
                str(path), options=_NO_PROBING, container_options=_CONTAINERS, metadata_errors="replace"
            )
        self._stream = stream = next(iter(self._container.streams.video), None)
        if stream is None or stream.codec_context is None:
            self.close()
            raise FormatError(f"{path} is truncated or damaged, or has no video that PyAV can decode")
        self.codec: tuple[str, bytes | None] = stream.codec_context.name, stream.codec_context.extradata
        self.tick = float(stream.time_base)
        """The seconds in one unit of a frame's `pts`."""
        self.frames: int = stream.frames
        """The number of its frames by its header, or 0 if that does not say."""
        self.start = (stream.start_time or 0) * self.tick
        self.end = self.start + stream.duration * self.tick if stream.duration else math.inf

    def read_packets(self, time: float) -> Iterator[Any]:
        """The packets from the last key frame before `time`. An empty one ends them."""
        self._container.seek(math.floor(time / self.tick), stream=self._stream)
        for packet in self._container.demux(self._stream):
            if packet.is_corrupt:
                raise FormatError(f"{self.path} is truncated or damaged")
            yield packet

    def count_frames(self, begin: float, end: float) -> int:
        count = 0
        with reading(self.path, self.av.FFmpegError):
            for packet in self.read_packets(max(begin, 0)):
                if packet.pts is None or (packet.dts or 0) * self.tick > end:
                    break
                count += begin <= packet.pts * self.tick < end
        return count

    def close(self) -> None:
        self._container.close()


class VideoDecoder:
    """The decoder of one camera, for all of its files that have the same codec."""

    def __init__(self, file: VideoFile) -> None:
        name, extradata = file.codec
        self._context = file.av.CodecContext.create(name, "r")
        self._context.extradata, self._context.thread_count = extradata, 1
        self._context.options = {"err_detect": "explode"}  # else it paints over damage
        self._reformatter = file.av.video.reformatter.VideoReformatter()
        self.close()

    def decode(self, file: VideoFile, times: Array, period: float, tolerance: float, format: str) -> Array:
        """The pictures `[time, height, width, ...]` at `times`, each of which must have a frame near it."""
        pictures = np.empty(0)
        try:
            with reading(file.path, file.av.FFmpegError):
                for index, time in enumerate(times.tolist()):
                    frame = self._find(file, time, period, tolerance)
                    converted = self._reformatter.reformat(frame, format=format)
                    picture = converted.to_ndarray()
                    if len(times) == 1 and converted is not frame:  # nothing else holds it: spare a copy
                        return np.require(np.asarray(picture)[None], requirements=["C", "W"])
                    if not index:
                        pictures = np.empty((len(times), *picture.shape), picture.dtype)
                    pictures[index] = picture
        except BaseException:
            self.close()
            raise
        return pictures

    def close(self) -> None:
        self._file: VideoFile | None = None
        self._frames: Iterator[Any] = iter(())
        self._frame: Any = None
        self._time = math.inf

    def _find(self, file: VideoFile, time: float, period: float, tolerance: float) -> Any:
        if file is self._file and self._time - tolerance <= time < self._time + 2.5 * period:
            self._advance(file, time - tolerance)
        # Where frames are stored out of order, a seek may land after its time.
        for start in (time + tolerance, max(time - 1, 0)):
            if file is not self._file or abs(self._time - time) > tolerance:
                self._context.flush_buffers()
                self._frames = _decode_packets(self._context, file.read_packets(start))
                self._file, self._time = file, -math.inf
                self._advance(file, time - tolerance)
        if abs(self._time - time) > tolerance:
            after = "it ends before" if self._frame is None else f"the next is at {self._time:.4f} s"
            raise FormatError(f"{file.path} has no frame within {tolerance:.2g} s of {time:.4f} s: {after}")
        if self._frame.is_corrupt:
            raise FormatError(f"{file.path} is damaged at {time:.4f} s")
        return self._frame

    def _advance(self, file: VideoFile, time: float) -> None:
        while self._time < time:
            self._frame = next(self._frames, None)
            self._time = math.inf if self._frame is None else self._frame.pts * file.tick


def _decode_packets(context: Any, packets: Iterator[Any]) -> Iterator[Any]:
    return (frame for packet in packets for frame in context.decode(packet) if frame.pts is not None)
