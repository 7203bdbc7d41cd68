"""The layouts of statistics files, each known by its content."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gymbal.core.errors import UsageError
from gymbal.stats.entries import Entry, Stats, check_entry
from gymbal.stats.moments import merge

_STATISTIC = re.compile(r"mean|std|min|max|count|mask|[pq]\d\d")


def group_tensors(tensors: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Entries by key, from LeRobot's `key/mean` (v1 datasets) or `key.mean` (processors)."""
    grouped: dict[str, dict[str, Any]] = {}
    for label, tensor in tensors.items():
        key, _, name = label.rpartition("/" if "/" in label.rpartition(".")[2] else ".")
        if key and _STATISTIC.fullmatch(name):
            grouped.setdefault(key, {})[name] = tensor
    return grouped


def datasets_in(document: Any) -> Mapping[str | None, Any]:
    """The datasets by name. A file of one that has no name gives it under None."""
    if not isinstance(document, dict):
        return {}
    document = document.get("norm_stats", document)  # openpi's, and that of an OpenVLA model's config
    if not isinstance(document, dict):
        return {}
    if any(map(_is_entry, document.values())):  # LeRobot, GR00T, Octo and openpi
        return {None: document}
    named = {name: part.get("statistics", part) for name, part in document.items() if isinstance(part, dict)}
    return {name: part for name, part in named.items() if any(_entries(part))}


def read_dataset(tree: Any) -> Stats:
    """The checked entries of one dataset. Octo's p01 and p99 become q01 and q99."""
    return {
        key: check_entry({re.sub("^p", "q", n): v for n, v in entry.items() if _STATISTIC.fullmatch(n)}, key)
        for key, entry in _entries(tree)
    }


def is_episode(document: Any) -> bool:
    return isinstance(document, dict) and document.keys() >= {"episode_index", "stats"}


def aggregate(documents: list[Any]) -> Stats:
    """The statistics of all episodes, from LeRobot v2.1's line for each. Quantiles cannot be joined."""
    by_key: dict[str, dict[str, Entry]] = {}
    episodes = set()
    for number, document in enumerate(documents, 1):
        if not is_episode(document):
            raise UsageError(f"entry {number} is not the statistics of an episode")
        if (episode := str(document["episode_index"])) in episodes:
            raise UsageError(f"episode {episode} is there twice")
        episodes.add(episode)
        try:
            for key, entry in read_dataset(document["stats"]).items():
                by_key.setdefault(key, {})[episode] = entry
        except UsageError as error:
            raise UsageError(f"episode {episode}: {error}") from None
    return {key: join_entries(key, entries) for key, entries in by_key.items()}


def in_lerobot_layout(stats: Mapping[str, Entry]) -> dict[str, Any]:
    """The content of a `stats.json`. There a single number is a list of one, and a count is whole."""
    return {
        key: {
            name: np.atleast_1d(x.astype(int) if name == "count" else x).tolist() for name, x in entry.items()
        }
        for key, entry in stats.items()
    }


def join_entries(key: str, entries: Mapping[str, Entry]) -> Entry:
    """The statistics of a key over several episodes, from each one's. Quantiles are left out."""
    names, shape = ("count", "mean", "std", "min", "max"), None
    for episode, entry in entries.items():
        if missing := [name for name in names if name not in entry]:
            raise UsageError(f"episode {episode}: the statistics of {key} lack {missing}")
        shape = entry["mean"].shape if shape is None else shape
        if entry["mean"].shape != shape:
            raise UsageError(f"episode {episode}: {key} has the width {entry['mean'].shape}, not {shape}")
        if entry["count"].size != 1 or entry["count"] < 0:
            raise UsageError(f"episode {episode}: the count of {key} is {entry['count']}")
    means, stds, lows, highs = (np.array([entry[name] for entry in entries.values()]) for name in names[1:])
    counts = np.array([np.full(shape or (), entry["count"].item()) for entry in entries.values()])
    count, mean, squares = merge(np.stack([counts, means, counts * stds**2], axis=1))
    std = np.sqrt(squares / np.maximum(count, 1))
    return {
        "mean": mean,
        "std": std,
        "min": lows.min(axis=0),
        "max": highs.max(axis=0),
        "count": count.ravel()[:1],
    }


def _is_entry(part: Any) -> bool:
    return isinstance(part, dict) and any(
        _STATISTIC.fullmatch(name) and name != "count" and not isinstance(value, dict)
        for name, value in part.items()
    )


def _entries(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, part in tree.items() if isinstance(tree, dict) else ():
        if _is_entry(part):
            yield prefix + name, part
        else:
            yield from _entries(part, f"{prefix}{name}.")
