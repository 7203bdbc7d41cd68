"""Finding and reading a file of statistics."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gymbal._utils.files import (
    MOST_TENSOR_BYTES,
    as_path,
    holds_tensors,
    is_hdf5,
    read_json,
    read_start,
    read_tensors,
)
from gymbal.core.errors import FormatError, UsageError, unknown
from gymbal.stats import layouts
from gymbal.stats.entries import Stats

_EPISODES = "episodes_stats.jsonl"
_PATTERNS = (
    "stats.json",
    _EPISODES,
    "stats.safetensors",
    "norm_stats.json",
    "*statistics*.json",
    "stats.pth",
)


def load_stats(path: str | os.PathLike[str], name: str | None = None) -> Stats:
    """Read stored statistics as `{key: {"mean": array, ...}}` in float64, for `transforms.Normalize`.

    Args:
        path: A dataset, or a file of statistics in the layout of LeRobot (v1 to v3.0), openpi, OpenVLA, Octo
            or GR00T.
        name: The dataset to take from a file that has several.

    Raises:
        FormatError: If there are no statistics, or they are damaged or not finite.
    """
    file = as_path(path)
    if os.path.isdir(file):
        file = _find(file)
    elif is_hdf5(file):
        dataset, file = file, file.with_suffix(".stats.json")
        if not os.path.lexists(file):
            raise FormatError(f"{dataset} has no statistics: there is no {file.name} beside it")
    if holds_tensors(read_start(file, MOST_TENSOR_BYTES)):
        documents = [layouts.group_tensors(read_tensors(file)[0])]
    else:
        documents = read_json(file)
    is_by_episode = bool(documents) and layouts.is_episode(documents[0])
    datasets: Mapping[str | None, Any] = {None: documents}
    if not is_by_episode:
        datasets = layouts.datasets_in(documents[0]) if len(documents) == 1 else {}
    if not datasets:
        raise FormatError(f"{file} holds no statistics in a layout that gymbal knows")
    names = [each for each in datasets if each is not None]
    if name is not None and name not in names:
        raise unknown("dataset", str(name), names, "" if names else f"{file} names none")
    if name is None and len(names) > 1:
        raise UsageError(f"{file} has {len(names)} datasets, so give the name of one: {', '.join(names)}")
    try:
        if is_by_episode:
            total = _fact(file.with_name("info.json"), "total_episodes")
            if isinstance(total, int) and len(documents) < total:
                raise UsageError(
                    f"it is truncated: it has {len(documents)} of the {total} episodes in info.json"
                )
            return layouts.aggregate(documents)
        return layouts.read_dataset(datasets[name or next(iter(datasets))])
    except UsageError as error:
        raise FormatError(f"{file}: {error}") from None


def _find(folder: Path) -> Path:
    for place in (folder / "meta", folder / "meta_data", folder):
        # LeRobot v2.1 ignores a stats.json, which may be left from before its conversion.
        if (place / _EPISODES).exists() and _fact(place / "info.json", "codebase_version") == "v2.1":
            return place / _EPISODES
        for pattern in _PATTERNS:
            found = sorted(place.glob(pattern))
            if len(found) > 1:
                raise UsageError(
                    f"{folder} has several files of statistics, so give one: {[f.name for f in found]}"
                )
            if found:
                return found[0]
    raise FormatError(
        f"{folder} has no statistics: it, meta/ and meta_data/ hold none of {', '.join(_PATTERNS)}"
    )


def _fact(info: Path, name: str) -> object:
    documents = read_json(info) if info.exists() else []
    return documents[0].get(name) if documents and isinstance(documents[0], dict) else None
