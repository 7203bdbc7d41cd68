"""Writing a Minari dataset in its Arrow storage. Its HDF5 storage is one file, which a kill can ruin."""

from __future__ import annotations

import io
import json
import math
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.batch.layout import Layout
from gymbal.core.errors import import_extra
from gymbal.core.spec import Spec
from gymbal.datasets.arrow import pyarrow, to_column
from gymbal.datasets.dataset import has_byte_range, write_object
from gymbal.datasets.spool import Episode, Spool
from gymbal.stats.summary import LEAST_SIDE

_MOST_STEPS = 2**17 - 1
"""Minari's loader takes each batch of PyArrow's scanner for an episode."""


class MinariWriter:
    """Each episode is a folder, which counts once `metadata.json` does."""

    def __init__(self, folder: Path, spec: Spec) -> None:
        self._pa = pyarrow()
        self._data, self._spec = folder / "data", spec
        self._totals = 0, 0, 0
        """Episodes, steps and bytes."""
        roots = {"observation": spec.observation_space, "action": spec.action_space}
        leaves = [leaf for root, space in roots.items() for leaf in Layout(root, space).leaves]
        images = [leaf for leaf in leaves if _is_image(leaf.space)]
        # Minari gives all its images to Pillow or none. It writes JPEG, but also reads exact PNG.
        is_encoded = all(leaf.shape[2:] in ((), (2,), (3,), (4,)) for leaf in images)
        self._encoded = {leaf.key for leaf in images if is_encoded}
        self._image = import_extra("PIL.Image", "minari", "pillow") if self._encoded else None
        name = re.sub(r"[^-\w]", "_", folder.name)
        self._metadata = {
            "dataset_id": name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0",
            "minari_version": "0.5.3",
            "data_format": "arrow",
            "jpeg_encoding": is_encoded,
            **{f"{root}_space": json.dumps(_describe(space)) for root, space in roots.items()},
            "gymbal_agents": list(map(str, spec.agents)),
            "gymbal_infos": ({"agent": []} if len(spec.agents) > 1 else {})
            | ({"legal": [spec.action_size]} if spec.masked else {}),
        }

    @property
    def episodes(self) -> int:
        return self._totals[0]

    def begin(self) -> None:
        self._commit(0, 0, 0)

    def add(self, episodes: Sequence[Episode], spool: Spool) -> None:
        count, steps, size = self._totals
        options = self._pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        for episode in episodes:
            batch, folder = self._batch(episode, spool), self._data / str(episode.number)
            folder.mkdir(exist_ok=True)
            with (folder / "part-0.arrow").open("wb") as file:
                with self._pa.ipc.new_file(file, batch.schema, options=options) as writer:
                    writer.write_batch(batch)
                size += file.tell()
            (folder / "metadata.json").write_text(
                json.dumps({"id": episode.number, "total_steps": episode.length})
            )
            steps += episode.length
        self._commit(count + len(episodes), steps, size)
        if (longest := max(episode.length for episode in episodes)) > _MOST_STEPS:
            warnings.warn(
                f"an episode has {longest:,} steps, but Minari's loader splits those past {_MOST_STEPS:,}: "
                "read this dataset with gymbal.read_episodes",
                stacklevel=1,
            )

    def end(self) -> None:
        """Nothing is left to write."""

    def _commit(self, episodes: int, steps: int, size: int) -> None:
        totals = {"total_episodes": episodes, "total_steps": steps, "dataset_size": round(size / 1e6, 1)}
        write_object(self._data / "metadata.json", totals | self._metadata)
        self._totals = episodes, steps, size

    def _batch(self, episode: Episode, spool: Spool) -> Any:
        """Every column has an entry for the last observation. In the others, that is padding."""
        pa, spec = self._pa, self._spec
        parts: dict[str, list[Any]] = {key: [] for key in spool.frame.names or ()}
        for index, page in enumerate(spool.read(episode, with_last=True)):
            frames = np.frombuffer(page, spool.frame)
            for key, pieces in parts.items():
                values = frames[key].copy()
                if index == len(episode.pages) and key != "legal" and not key.startswith("observation"):
                    values[-1] = 0
                pieces += map(self._png, values) if key in self._encoded else [values]
        is_last = np.arange(episode.length + 1) == episode.length - 1
        columns = {
            "observations": self._nest("observation", spec.observation_space, parts, len(is_last)),
            "actions": self._nest("action", spec.action_space, parts, len(is_last)),
            "rewards": np.concatenate(parts["reward"]),
            "terminations": is_last & episode.terminated,
            "truncations": is_last & episode.truncated,
        }
        infos = {"legal": np.concatenate(parts["legal"])} if spec.masked else {}
        if len(spec.agents) > 1:
            infos["agent"] = np.full(len(is_last), episode.row % len(spec.agents), np.int64)
        if infos:
            columns["infos"] = pa.StructArray.from_arrays([*map(to_column, infos.values())], list(infos))
        return pa.RecordBatch.from_pydict(columns)

    def _nest(self, key: str, space: Any, parts: dict[str, list[Any]], length: int) -> Any:
        pa = self._pa
        if isinstance(space, spaces.Dict | spaces.Tuple):
            named = dict(space.spaces if isinstance(space, spaces.Dict) else enumerate(space))
            fields = [self._nest(f"{key}.{name}", part, parts, length) for name, part in named.items()]
            return (
                pa.StructArray.from_arrays(fields, list(map(str, named)))
                if named
                else pa.array([{}] * length)
            )
        if key in self._encoded:
            return pa.array(parts[key], pa.large_binary())
        values = np.concatenate(parts.pop(key))
        return to_column(
            values if isinstance(space, spaces.Discrete) else values.reshape(length, math.prod(space.shape))
        )

    def _png(self, picture: Array) -> bytes:
        assert self._image is not None
        self._image.fromarray(picture).save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()


def _is_image(space: Any) -> bool:
    """By Minari's rule."""
    return has_byte_range(space) and len(space.shape) in (2, 3) and min(space.shape[:2]) >= LEAST_SIDE


def _describe(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "subspaces": {str(name): _describe(part) for name, part in space.items()}}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "subspaces": [*map(_describe, space)]}
    kind, names = next(
        (kind, names)
        for kind, names in (
            (spaces.Box, ("shape", "low", "high")),
            (spaces.Discrete, ("n", "start")),
            (spaces.MultiDiscrete, ("nvec", "start")),
            (spaces.MultiBinary, ("n",)),
        )
        if isinstance(space, kind)
    )
    facts = {name: np.asarray(getattr(space, name)).tolist() for name in names}
    return {"type": kind.__name__, "dtype": str(space.dtype), **facts}
