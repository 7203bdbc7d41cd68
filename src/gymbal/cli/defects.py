"""The defects that `gymbal show` looks for in a dataset's episodes."""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError
from gymbal.datasets.lazy import read_lazily
from gymbal.datasets.pictures import pillow
from gymbal.datasets.read import is_action
from gymbal.datasets.selection import Selection, name_place
from gymbal.datasets.source import Feature
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import root_of

_SENSED = ("observation", "state")
_LEAST_FROZEN = 4
_LONG_SECONDS, _LONG_SHARE = 2.0, 1 / 3
"""A key is frozen if it stands still for either of these, or for the whole episode."""
_MOVED = 0.25
"""Meanwhile another key must cover this share of its range, or else the robot only waits."""
_USUAL = 0.75
"""A sensor that stands still in more than this share of the episodes is more likely a goal or a gripper."""
_PATCH, _CODEC_NOISE = 8, 2
"""Lossy video changes the mean of a patch of this side by so many levels, though its source stood still."""
_FRAMES_AT_ONCE = 8


@dataclass(frozen=True)
class Defect:
    """One thing that is wrong with an episode."""

    episode: int
    text: str
    sensor: str | None = None
    """The key, if the defect is a frozen sensor."""


def find_defects(selection: Selection, index: int) -> tuple[list[Defect], Sample]:
    """An episode's defects, and those of its keys that are no cameras, as far as they can be read."""
    number, features = int(selection.numbers[index]), selection.features
    if not selection.lengths[index]:
        return [Defect(number, "it has no frames")], {}
    try:
        values = read_lazily(selection, index, [key for key in features if not features[key].is_camera], {})
    except FormatError as error:
        return [Defect(number, str(error))], {}
    floats = {key: x for key, x in values.items() if x.dtype.kind == "f"}
    texts = [*_not_finite(floats), *_gaps(values.get("timestamp"), selection.fps)]
    # A discrete action has no range to cover, and may well do nothing.
    moving = {key: x for key, x in values.items() if root_of(key) in _SENSED and x.dtype != object}
    moving |= {key: x for key, x in floats.items() if is_action(key)}
    long = min(_LONG_SHARE * selection.lengths[index], _LONG_SECONDS * (selection.fps or np.inf))
    for key in (key for key in features if features[key].is_camera):
        try:
            texts += _check_camera(selection, index, key, moving, long)
        except FormatError as error:
            texts.append(f"{key} cannot be read: {error}")
    defects = [Defect(number, text) for text in texts]
    for key in (key for key in moving if key in floats and root_of(key) in _SENSED):
        x = floats[key].reshape(len(floats[key]), -1)
        changes = np.flatnonzero((x[1:] != x[:-1]).any(axis=1)) + 1
        defects += [Defect(number, text, key) for text in _frozen(key, changes, len(x), moving, long)]
    return defects, values


class FrozenDimensions:
    """A search for sensor dimensions that are constant in one episode, but keep changing in most."""

    def __init__(self) -> None:
        self._episodes = 0
        self._changing: dict[str, Array] = {}
        """For each dimension, the number of episodes in which it changes in most frames."""
        self._constant: list[tuple[int, str, Array]] = []

    def add(self, episode: int, values: Sample) -> None:
        self._episodes += 1
        for key, x in values.items():
            if root_of(key) in _SENSED and x.dtype.kind == "f" and x.ndim == 2 and len(x) >= _LEAST_FROZEN:
                shares = (x[1:] != x[:-1]).mean(axis=0)
                self._changing[key] = self._changing.get(key, 0) + (shares > _USUAL)
                if shares.any() and not shares.all():
                    self._constant.append((episode, key, np.packbits(shares == 0)))

    def find_defects(self) -> Iterator[Defect]:
        for episode, key, bits in self._constant:
            is_changing = self._changing[key] > max(_USUAL * (self._episodes - 1), 1)
            if len(stuck := np.flatnonzero(np.unpackbits(bits, count=len(is_changing)) & is_changing)):
                yield Defect(episode, f"{key} is frozen throughout at index {reprlib.repr(stuck.tolist())}")


def split_usual(defects: list[Defect], episodes: int) -> tuple[list[Defect], dict[str, int]]:
    """The other defects, and the sensors that usually stand still, each with its number of episodes."""
    counts = Counter(defect.sensor for defect in defects if defect.sensor)
    usual = {key: found for key, found in counts.items() if found > max(_USUAL * episodes, 1)}
    return [defect for defect in defects if defect.sensor not in usual], usual


def _not_finite(floats: Sample) -> Iterator[str]:
    for key, x in floats.items():
        for name, is_wrong in (("NaN", np.isnan(x)), ("an infinity", np.isinf(x))):
            if is_wrong.any():
                yield f"{key} has {name} {name_place(is_wrong)}"


def _gaps(times: Array | None, fps: float | None) -> Iterator[str]:
    if times is not None and fps:
        steps = np.diff(times.ravel().astype(np.float64))
        if len(wrong := np.flatnonzero(np.abs(steps * fps - 1) > 0.5)):
            more = f", and {len(wrong) - 1:,} more" if len(wrong) > 1 else ""
            yield f"a gap in time after frame {wrong[0]}: {steps[wrong[0]]:.4g} s, not {1 / fps:.4g} s{more}"


def _check_camera(selection: Selection, index: int, key: str, moving: Sample, long: float) -> Iterator[str]:
    (source, position), length = selection.locate(index), int(selection.lengths[index])
    feature = source.features[key]
    if feature.kind == "video" and (found := source.count_video_frames(position, key)) != length:
        yield f"the video of {key} has the wrong length: {found:,} frames, not {length:,}"
        return
    camera, changes, anchor = read_lazily(selection, index, [key], {})[key], [], None
    is_lossy = feature.kind == "video" and feature.dtype == np.uint8
    for start in range(0, length, _FRAMES_AT_ONCE):
        for time, picture in enumerate(camera[start : start + _FRAMES_AT_ONCE], start):
            seen = _patches(picture, feature) if is_lossy else picture
            # Compare with the first frame of the run, not the one before, so that a slow change counts too.
            if anchor is None or (
                np.abs(seen - anchor).max() > _CODEC_NOISE if is_lossy else (seen != anchor).any()
            ):
                changes.append(time)
                anchor = seen
    yield from _frozen(key, np.array(changes[1:], int), length, moving, long)


def _patches(picture: Array, feature: Feature) -> Array:
    pixels: Any = picture if feature.shape[2] <= 4 else np.moveaxis(picture, 0, -1)
    return np.asarray(pillow().fromarray(pixels.squeeze()).reduce(_PATCH), np.int16)


def _frozen(key: str, changes: Array, length: int, moving: Sample, long: float) -> Iterator[str]:
    """The first long run of frames in which `key` stands still. `changes` has the first frame of each run."""
    edges = np.array([0, *changes, length])
    for run in np.flatnonzero(np.diff(edges) >= max(long, _LEAST_FROZEN)):
        others = [x.reshape(length, -1).astype(np.float64) for name, x in moving.items() if name != key]
        start, stop = edges[run : run + 2]
        has_moved = (np.ptp(x[start:stop], axis=0).max() > _MOVED * np.ptp(x, axis=0).max() for x in others)
        if stop - start == length or not others or any(has_moved):
            yield f"{key} is frozen from frame {start} to {stop - 1}"
            return
