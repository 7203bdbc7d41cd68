"""`compute_stats`: the statistics of a whole dataset."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from copy import deepcopy

import numpy as np

from gymbal.core.errors import FormatError, UsageError
from gymbal.datasets.binding import bind_pipeline
from gymbal.datasets.read import IS_PAD, check_chunk, in_windows, is_action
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
    """`{key: {"mean": array, ...}}` in float64, over all episodes, after `pipeline`, in bounded memory.

    Each key gets mean, std, min, max, count, q01, q10, q50, q90 and q99. With `chunk`, the pipeline sees
    the windows of `read_episodes`, and an action's statistics are over all their steps but the padding.
    The keys are those of `read_episodes`, and any camera that the pipeline names.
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
            # `replay` takes a span's first frame for an episode's, so no result that counts may depend on it.
            for raw, first, counted in _read_spans(selection, index, chunk, stages.history + 1):
                is_pad = None if chunk is None else raw.pop(IS_PAD)
                if unchunked is None and is_pad is not None and len(is_pad):
                    # A stage may rename an action, so the windows are what does not come out without one.
                    unchunked = set(stages.stream()({k: x[0] for k, x in raw.items() if not is_action(k)}))
                for key, x in (stages.replay(raw) if stages.transforms else raw).items():
                    if x.dtype.kind == "f" and not np.isfinite(x).all():
                        source, position = selection.locate(index)
                        after = "" if x is raw.get(key) else " after the pipeline"
                        raise FormatError(
                            f"{source.path}: episode {source.numbers[position]} has {x[~np.isfinite(x)][0]} "
                            f"in {key}{after}, {name_place(~np.isfinite(x), first)}"
                        )
                    x = x[counted:]
                    if is_pad is not None and key not in (unchunked or ()):
                        x = x[~is_pad[counted:]]
                    if x.size and x.dtype != object:
                        if key not in summaries:
                            summaries[key] = Summary(x.shape[1:], x.dtype)
                        summaries[key].add(x)
            advance()
    if not summaries:
        raise FormatError(f"{selection.sources[0].path} has no episodes")
    return summaries


def _read_spans(
    selection: Selection, index: int, chunk: int | None, history: int
) -> Iterator[tuple[Sample, int, int]]:
    """An episode in spans whose pictures fit in memory. Each begins with the `history` of its new frames.

    A span comes with the number of its first frame, and the count of frames that the span before had too.
    """
    features, length = selection.features, int(selection.lengths[index])
    cameras = [key for key, feature in features.items() if feature.is_camera]
    size = max(_SPAN_NUMBERS // max(sum(math.prod(features[key].shape) for key in cameras), 1), history, 1)
    if not cameras or length <= size:
        yield in_windows(selection.read_episode(index, features, None), chunk), 0, 0
        return
    rest = in_windows(
        selection.read_episode(index, [key for key in features if key not in cameras], None), chunk
    )
    before: list[Sample] = []
    for start in range(0, length, size):
        first, is_last = max(start - history, 0), start + size >= length
        parts = [*before, selection.read_frames(index, cameras, start, min(start + size, length))]
        parts += [selection.read_final(index, cameras)] if is_last and selection.gives_final(index) else []
        span = {key: np.concatenate([part[key] for part in parts if key in part]) for key in cameras}
        before = [{key: x[len(x) - history :] for key, x in span.items()}]
        span |= {key: x[first : None if is_last else start + size] for key, x in rest.items()}
        yield {key: span[key] for key in [*features, IS_PAD] if key in span}, first, start - first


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
