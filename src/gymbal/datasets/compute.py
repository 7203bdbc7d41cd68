"""`compute_stats`: the statistics of a whole dataset."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

import numpy as np

from gymbal.core.errors import FormatError, UsageError
from gymbal.datasets.dataset import Dataset
from gymbal.datasets.read import IS_PAD, is_action, name_place, numbered_episodes, open_dataset
from gymbal.stats.entries import Stats
from gymbal.stats.summary import Summary
from gymbal.transforms.base import Keys, Transform
from gymbal.transforms.pipeline import Pipeline
from gymbal.transforms.spaces import under


def compute_stats(
    path: str | os.PathLike[str],
    pipeline: Transform | Sequence[Transform] | None = None,
    *,
    chunk: int | None = None,
    keys: Keys | None = None,
) -> Stats:
    """`{key: {"mean": array, ...}}` in float64, over all episodes, after `pipeline`, in bounded memory.

    Each key gets mean, std, min, max, count, q01, q10, q50, q90 and q99. With `chunk`, the pipeline sees
    the windows of `read_episodes`, and an action's statistics are over all their steps but the padding.
    """
    summaries = summarise(open_dataset(path), pipeline, chunk, keys)
    return {key: summary.entry() for key, summary in summaries.items()}


def summarise(
    dataset: Dataset,
    pipeline: Transform | Sequence[Transform] | None,
    chunk: int | None,
    keys: Keys | None,
    advance: Callable[[], object] = lambda: None,
) -> dict[str, Summary]:
    stages = pipeline if isinstance(pipeline, Pipeline) else Pipeline(() if pipeline is None else pipeline)
    _require_keys(stages, [*dataset.columns, *dataset.unread])
    summaries: dict[str, Summary] = {}
    unchunked: set[str] | None = None
    for number, raw in numbered_episodes(dataset, chunk, keys):
        is_pad = None if chunk is None else raw.pop(IS_PAD)
        if unchunked is None and is_pad is not None and len(is_pad):
            # A stage may rename an action, so the windows are what does not come out without one.
            unchunked = set(stages.stream()({key: x[0] for key, x in raw.items() if not is_action(key)}))
        for key, x in (stages.replay(raw) if stages.transforms else raw).items():
            if x.dtype.kind == "f" and not np.isfinite(x).all():
                after = "" if x is raw.get(key) else " after the pipeline"
                raise FormatError(
                    f"{dataset.folder}: episode {number} has {x[~np.isfinite(x)][0]} in {key}{after}, "
                    f"{name_place(~np.isfinite(x))}"
                )
            if is_pad is not None and key not in (unchunked or ()):
                x = x[~is_pad]
            if x.size:
                if key not in summaries:
                    summaries[key] = Summary(x.shape[1:], x.dtype)
                summaries[key].add(x)
        advance()
    if not summaries:
        raise FormatError(f"{dataset.folder} has no episodes")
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
