"""`compute_stats`: the statistics of a whole dataset."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gymbal.core.errors import FormatError, UsageError
from gymbal.datasets.read import IS_PAD, check_chunk, each_episode, is_action
from gymbal.datasets.selection import Episodes, Paths, Selection, name_place
from gymbal.stats.entries import Stats
from gymbal.stats.summary import Summary
from gymbal.transforms.base import Keys, Transform
from gymbal.transforms.pipeline import Pipeline
from gymbal.transforms.spaces import under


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
    return {key: summary.entry() for key, summary in summaries.items()}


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
    for index, raw in enumerate(each_episode(selection, chunk, None)):
        is_pad = None if chunk is None else raw.pop(IS_PAD)
        if unchunked is None and is_pad is not None and len(is_pad):
            # A stage may rename an action, so the windows are what does not come out without one.
            unchunked = set(stages.stream()({key: x[0] for key, x in raw.items() if not is_action(key)}))
        for key, x in (stages.replay(raw) if stages.transforms else raw).items():
            if x.dtype.kind == "f" and not np.isfinite(x).all():
                after = "" if x is raw.get(key) else " after the pipeline"
                source, position = selection.locate(index)
                raise FormatError(
                    f"{source.path}: episode {source.numbers[position]} has {x[~np.isfinite(x)][0]} in "
                    f"{key}{after}, {name_place(~np.isfinite(x))}"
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
