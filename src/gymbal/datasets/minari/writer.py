"""`MinariWriter`: a recording in Minari's Arrow storage. Its HDF5 is one file, which a kill can ruin."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.batch.layout import Layout
from gymbal.core.spec import Spec
from gymbal.datasets.arrow import Column, Table, pyarrow, to_column
from gymbal.datasets.files import write_object
from gymbal.datasets.pictures import encode_png, has_byte_range, pillow
from gymbal.datasets.spool import Episode, Spool
from gymbal.stats.summary import LEAST_SIDE

_MOST_STEPS = 2**17 - 1
"""Minari 0.5.3 splits a longer episode, since it takes each batch of PyArrow's scanner for one."""
_SPACE_FIELDS = {
    spaces.Box: ("shape", "low", "high"),
    spaces.Discrete: ("n", "start"),
    spaces.MultiDiscrete: ("nvec", "start"),
    spaces.MultiBinary: ("n",),
}


class MinariWriter:
    """A `Writer` with a folder for each episode, which is in the dataset once `metadata.json` counts it."""

    def __init__(self, folder: Path, spec: Spec, marks_unfinished: bool) -> None:
        self._pa = pyarrow()
        self._data, self._spec = folder / "data", spec
        self.episodes = self._steps = self._bytes = 0
        roots = {"observation": spec.observation_space, "action": spec.action_space}
        leaves = [leaf for root, space in roots.items() for leaf in Layout(root, space).leaves]
        images = [leaf for leaf in leaves if _is_image(leaf.space)]
        # Minari gives all its images to Pillow or none. It writes JPEG, but also reads exact PNG.
        # Its versions differ on whether an array of other than 3 channels is an image.
        is_encoded = all(leaf.shape[2:] in ((), (3,)) for leaf in images)
        self._encoded = {leaf.key for leaf in images if is_encoded}
        if self._encoded:
            pillow()
        self._infos: dict[str, list[int]] = {"legal": [spec.action_size]} if spec.masked else {}
        self._infos |= {"agent": []} if len(spec.agents) > 1 else {}
        self._infos |= {"unfinished": []} if marks_unfinished else {}
        name = re.sub(r"[^-\w]", "_", folder.name)
        self._metadata = {
            "dataset_id": name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0",
            "minari_version": "0.5.3" if is_encoded else "0.5.4",  # it refuses a version after its own
            "data_format": "arrow",
            "jpeg_encoding": is_encoded,
            **{f"{root}_space": json.dumps(_describe(space)) for root, space in roots.items()},
            "gymbal_agents": list(map(str, spec.agents)),
            "gymbal_infos": self._infos,
        }

    def begin(self) -> None:
        self._commit(0, 0, 0)

    def add(self, episodes: Sequence[Episode], spool: Spool) -> None:
        steps, size = self._steps, self._bytes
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
            if episode.length > _MOST_STEPS:
                self._metadata["minari_version"] = "0.6.0"
        self._commit(self.episodes + len(episodes), steps, size)

    def end(self) -> None:
        """Nothing is left to write."""

    def _commit(self, episodes: int, steps: int, size: int) -> None:
        totals = {"total_episodes": episodes, "total_steps": steps, "dataset_size": round(size / 1e6, 1)}
        write_object(self._data / "metadata.json", totals | self._metadata)
        self.episodes, self._steps, self._bytes = episodes, steps, size

    def _batch(self, episode: Episode, spool: Spool) -> Table:
        """An episode's columns. Each has an entry for the last observation, which in most is padding."""
        pa, spec = self._pa, self._spec
        parts: dict[str, list[Any]] = {key: [] for key in spool.frame.names or ()}
        for index, page in enumerate(spool.read(episode, with_last=True)):
            frames = np.frombuffer(page, spool.frame)
            for key, pieces in parts.items():
                values = frames[key].copy()
                if index == len(episode.pages) and key != "legal" and not key.startswith("observation"):
                    values[-1] = 0
                pieces += map(encode_png, values) if key in self._encoded else [values]
        is_last = np.arange(episode.length + 1) == episode.length - 1
        columns = {
            "observations": self._nest("observation", spec.observation_space, parts, len(is_last)),
            "actions": self._nest("action", spec.action_space, parts, len(is_last)),
            "rewards": np.concatenate(parts["reward"]),
            "terminations": is_last & episode.terminated,
            "truncations": is_last & episode.truncated,
        }
        infos = {
            "legal": np.concatenate(parts.get("legal", [[]])),
            "agent": np.full(len(is_last), episode.row % len(spec.agents), np.int64),
            "unfinished": is_last & episode.unfinished,
        }
        if names := list(self._infos):
            columns["infos"] = pa.StructArray.from_arrays([to_column(infos[name]) for name in names], names)
        return pa.RecordBatch.from_pydict(columns)

    def _nest(self, key: str, space: spaces.Space[Any], parts: dict[str, list[Any]], length: int) -> Column:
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
        return to_column(values if isinstance(space, spaces.Discrete) else values.reshape(length, -1))


def _is_image(space: spaces.Space[Any]) -> bool:
    """Whether any version of Minari takes this space for a picture's."""
    shape = space.shape or ()
    return has_byte_range(space) and len(shape) in (2, 3) and min(shape[:2]) >= LEAST_SIDE


def _describe(space: spaces.Space[Any]) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "subspaces": {str(name): _describe(part) for name, part in space.items()}}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "subspaces": [*map(_describe, space)]}
    kind = next(kind for kind in _SPACE_FIELDS if isinstance(space, kind))
    facts = {name: np.asarray(getattr(space, name)).tolist() for name in _SPACE_FIELDS[kind]}
    return {"type": kind.__name__, "dtype": str(space.dtype), **facts}
