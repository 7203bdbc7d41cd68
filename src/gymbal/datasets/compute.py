"""`compute_stats`: the statistics of a whole dataset."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from copy import deepcopy
from typing import NamedTuple

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError, UsageError
from gymbal.datasets.binding import bind_pipeline
from gymbal.datasets.episode import IS_PAD
from gymbal.datasets.read import check_chunk, in_windows, is_action
from gymbal.datasets.selection import Episodes, Paths, Selection, name_place
from gymbal.stats.entries import Stats
from gymbal.stats.summary import Summary
from gymbal.transforms.base import Keys, Transform
from gymbal.transforms.pipeline import Pipeline
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import all_under, under

_SPAN_NUMBERS = 2**23


def compute_stats(
    path: Paths,
    pipeline: Transform | Sequence[Transform] | None = None,
    *,
    chunk: int | None = None,
    keys: Keys | None = None,
    episodes: Episodes = None,
) -> Stats:
    """Compute the statistics of a dataset's frames, in bounded memory, for `transforms.Normalize`.

    Args:
        path: A dataset's folder or HDF5 file, or a list of them, as for `Dataset`.
        pipeline: A pipeline, or its transforms. The statistics are of what comes out of it.
        chunk: Gives the pipeline windows of so many actions, as `read_episodes` does. An action's statistics
            are then over all steps of all windows but the padding.
        keys: The keys or nests to read. By default they are those of `read_episodes`, and any camera that
            the pipeline names.
        episodes: The episodes to count: a list of their numbers, a slice, or the name of a split.

    Returns:
        `{key: {"mean": array, ...}}` in float64, with mean, std, min, max, count, q01, q10, q50, q90 and q99.
        A picture's have the shape `(3, 1, 1)`, and count uint8 from 0 to 1. Any other key of more than 1,024
        numbers has no quantiles.
    """
    summaries = summarise(Selection(path, episodes), pipeline, chunk, keys)
    return {key: summaries.pop(key).entry() for key in list(summaries)}  # a camera's summary is large


def summarise(
    selection: Selection,
    pipeline: Transform | Sequence[Transform] | None,
    chunk: int | None,
    keys: Keys | None,
    advance: Callable[[], object] = lambda: None,
) -> dict[str, Summary]:
    """The summaries from which `compute_stats` takes its result. `advance` is called after each episode."""
    stages = pipeline if isinstance(pipeline, Pipeline) else Pipeline(() if pipeline is None else pipeline)
    _require_keys(stages, list(selection.available))
    selection.choose_keys(keys, selection.list_defaults(lambda feature: feature.in_episodes, stages.keys))
    check_chunk(chunk, selection.features)
    summaries: dict[str, Summary] = {}
    unchunked: set[str] | None = None
    with closing(selection.files):
        needy = [key for stage in stages.transforms if stage.needs_space for key in stage.keys]
        if stages.spaces is None and (needy if keys is None else all_under(needy, selection.features)):
            bind_pipeline(stages := deepcopy(stages), selection, is_whole=False)  # the user's stays unbound
        for index in range(len(selection.numbers)):
            for first, raw, result, is_pad in _transform_episode(selection, index, chunk, stages):
                if unchunked is None and is_pad is not None and len(is_pad):
                    # A stage may rename an action, so the windows are what does not come out without one.
                    unchunked = set(stages.stream()({k: x[0] for k, x in raw.items() if not is_action(k)}))
                for key, x in result.items():
                    if x.dtype.kind == "f" and not np.isfinite(x).all():
                        source, position = selection.locate(index)
                        after = "" if np.array_equal(x, raw.get(key, ())) else " after the pipeline"
                        raise FormatError(
                            f"{source.path}: episode {source.numbers[position]} has {x[~np.isfinite(x)][0]} "
                            f"in {key}{after}, {name_place(~np.isfinite(x), first)}"
                        )
                    if is_pad is not None and key not in (unchunked or ()):
                        x = x[~is_pad]
                    if x.size and x.dtype != object:
                        if key not in summaries:
                            summaries[key] = Summary(x.shape[1:], x.dtype)
                        summaries[key].add(x)
            advance()
    if not summaries:
        raise FormatError(f"{selection.sources[0].path} has no episodes")
    return summaries


class _Part(NamedTuple):
    """Some frames of an episode from `first` on, as arrays `[time, ...]` before and after the pipeline."""

    first: int
    raw: Sample
    result: Sample
    is_pad: Array | None


def _transform_episode(
    selection: Selection, index: int, chunk: int | None, stages: Pipeline
) -> Iterator[_Part]:
    """An episode through the pipeline: at once if its pictures are few, and else a frame at a time."""
    features = selection.features
    cameras = [key for key, feature in features.items() if feature.is_camera]
    size = max(_SPAN_NUMBERS // max(sum(math.prod(features[key].shape) for key in cameras), 1), 1)
    if not cameras or selection.lengths[index] <= size:
        raw = in_windows(selection.read_episode(index, features, None), chunk)
        is_pad = None if chunk is None else raw.pop(IS_PAD)
        yield _Part(0, raw, stages.replay(raw) if stages.transforms else raw, is_pad)
        return
    stream = stages.stream()
    for first, span in _read_spans(selection, index, chunk, cameras, size):
        is_pad = None if chunk is None else span.pop(IS_PAD)
        if not stages.transforms:
            yield _Part(first, span, span, is_pad)
            continue
        for time in range(max(map(len, span.values()))):
            now = slice(time, time + 1)
            raw = {
                key: x[now] for key, x in span.items() if time < len(x)
            }  # the last observation has no action
            result = stream({key: x[0, ...] for key, x in raw.items()})
            result = {key: np.asarray(x)[None] for key, x in result.items()}
            yield _Part(first + time, raw, result, None if is_pad is None else is_pad[now])


def _read_spans(
    selection: Selection, index: int, chunk: int | None, cameras: list[str], size: int
) -> Iterator[tuple[int, Sample]]:
    """An episode in spans of `size` frames, each with the number of its first. Its numbers are read whole."""
    features, length = selection.features, int(selection.lengths[index])
    others = [key for key in features if key not in cameras]
    numbers = in_windows(selection.read_episode(index, others, None), chunk)
    for start in range(0, length, size):
        is_last = start + size >= length
        span = selection.read_frames(index, cameras, start, min(start + size, length))
        if is_last and selection.gives_final(index):
            span |= {
                key: np.concatenate([span[key], x]) for key, x in selection.read_final(index, cameras).items()
            }
        span |= {key: x[start : None if is_last else start + size] for key, x in numbers.items()}
        yield start, {key: span[key] for key in [*features, IS_PAD] if key in span}


def _require_keys(pipeline: Pipeline, known: list[str]) -> None:
    """A stage passes over a key that is not there. Binding has checked the names of a bound one."""
    if pipeline.keys and not any(under(key, known) for key in pipeline.keys):
        raise UsageError(f"the pipeline reads {list(pipeline.keys)}, but the dataset has {known}")
    made = ["reward"]
    for stage in pipeline.transforms:
        for key in stage.keys + stage.extra_keys if stage.spaces is None else ():
            if not (under(key, known + made) or any(under(nest, [key]) for nest in made)):
                raise UsageError(f"{stage!r} reads {key!r}, but the dataset has {known}")
        made += stage.out_keys or stage.keys
