"""The reader of the HDF5 files of robomimic, LIBERO and ManiSkill."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from gymbal._utils.files import parse_json
from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError
from gymbal.datasets.decoding import as_objects
from gymbal.datasets.files import Stamps, read_object
from gymbal.datasets.hdf5 import Hdf5File
from gymbal.datasets.open_files import OpenFiles
from gymbal.datasets.source import INTEGERS, TASK, Feature, Source, as_fps, read_in_pieces
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import root_of

_ROOTS = {"obs": "observation", "actions": "action", "rewards": "reward", "dones": "done"}
_SIMULATOR_STATES = ("states", "env_states")
"""They differ in shape from scene to scene, and a policy does not see them. They are read only by name."""


class Demos(Source):
    """A file with a group for each episode: `data/demo_N` (robomimic, LIBERO) or `traj_N` (ManiSkill)."""

    def __init__(self, path: Path, files: OpenFiles) -> None:
        super().__init__(path, files)
        self._stamps = Stamps()
        self.stats_file, file = path.with_suffix(".stats.json"), self._file
        self._is_maniskill = not file.has("data")
        self._prefix = "traj_" if self._is_maniskill else "data/demo_"
        parent, _, prefix = self._prefix.rpartition("/")
        found = (re.fullmatch(prefix + r"(0|[1-9]\d{0,17})", name) for name in file.list_members(parent))
        self.numbers = np.array(sorted(int(each[1]) for each in found if each), np.int64)
        if not len(self.numbers):
            raise FormatError(f"{path} has neither robomimic's data/demo_0 nor ManiSkill's traj_0")
        first = self._group(0)
        actions = [name for name, _ in file.list_arrays(f"{first}/actions")] or [f"{first}/actions"]
        groups = (f"{self._prefix}{number}" for number in self.numbers.tolist())
        self.lengths = file.count_rows(groups, actions[0].removeprefix(f"{first}/"))
        self._longer: set[str] = set()
        """The keys with an entry for the last observation."""
        self.features = dict(self._find_features(first, int(self.lengths[0])))
        observed = [key for key in self.features if root_of(key) == "observation"]
        self._has_final = bool(observed) and all(
            key in self._longer or file.has(f"{first}/next_{self.features[key].name}") for key in observed
        )
        self.features[TASK] = Feature.text(TASK, INTEGERS)
        settings = _dig(self._settings, "env_kwargs")
        self.fps = as_fps(_dig(settings, "control_freq") or _dig(settings, "sim_config", "control_freq"))

    def read(self, position: int, keys: Collection[str], first: int = 0) -> Iterator[Sample]:
        features = {key: self.features[key] for key in keys}
        return read_in_pieces(features, first, int(self.lengths[position]), partial(self._read, position))

    def decode(self, position: int, key: str, encoded: Array) -> Array:
        if key == TASK:
            return as_objects([self._tasks[position]] * len(encoded))
        return self._read(position, key, int(encoded[0]), int(encoded[-1]) + 1)

    def has_final(self, position: int) -> bool:
        return self._has_final

    def read_final(self, position: int, keys: Collection[str]) -> Sample:
        length = int(self.lengths[position])
        return {
            key: self._read(position, key, length, length + 1)
            if key in self._longer
            else self._read(position, key, length - 1, length, "next_")
            for key in keys
            if root_of(key) == "observation"
        }

    def list_tasks(self) -> Mapping[int, str]:
        return dict(enumerate(dict.fromkeys(self._tasks)))

    def read_seed(self, position: int) -> int | None:
        return self._seeds.get(int(self.numbers[position]))

    def list_splits(self) -> Mapping[str, Sequence[int]]:
        file = self._file
        with file.reading():
            return {
                name: sorted(
                    int(demo.removeprefix(b"demo_")) for demo in file.get(f"mask/{name}")[()].tolist()
                )
                for name in (file.list_members("mask") if file.has("mask") else ())
            }

    @property
    def _file(self) -> Hdf5File:
        self._stamps.require(self.path)
        return self.files.get(self.path, lambda: Hdf5File(self.path))

    @cached_property
    def _sidecar(self) -> dict[str, Any]:
        """ManiSkill's JSON file of the same name."""
        path = self.path.with_suffix(".json")
        return read_object(path) if self._is_maniskill and path.exists() else {}

    @cached_property
    def _settings(self) -> object:
        return self._sidecar.get("env_info") if self._is_maniskill else self._attribute("data", "env_args")

    @cached_property
    def _seeds(self) -> dict[object, int]:
        episodes = listed if isinstance(listed := self._sidecar.get("episodes"), list) else []
        pairs = ((_dig(each, "episode_id"), _dig(each, "episode_seed")) for each in episodes)
        return {number: seed for number, seed in pairs if type(number) is type(seed) is int}

    @cached_property
    def _tasks(self) -> list[str]:
        """The instruction of each episode, or else of the file, or else the name of the simulator."""
        shared = _dig(self._settings, "env_id") or _dig(self._settings, "env_name") or ""
        if not self._is_maniskill:
            words = _dig(self._attribute("data", "problem_info"), "language_instruction")
            shared = "".join(map(str, words)).strip('"') if isinstance(words, str | list) else shared
        groups = map(self._group, range(len(self.numbers)))
        if self._attribute(self._group(0), "ep_meta") is None:
            return [str(shared)] * len(self.numbers)
        return [str(_dig(self._attribute(group, "ep_meta"), "lang") or shared) for group in groups]

    def _group(self, position: int) -> str:
        return f"{self._prefix}{self.numbers[position]}"

    def _attribute(self, group: str, name: str) -> object:
        """The JSON in an attribute, or None if there is none."""
        with self._file.reading():
            text = self._file.get(group).attrs.get(name)
            text = text.decode() if isinstance(text, bytes) else text
        documents = parse_json(text, f"{self.path}: {name} of {group}") if isinstance(text, str) else []
        return documents[0] if documents else None

    def _find_features(self, group: str, length: int) -> Iterator[tuple[str, Feature]]:
        for path, node in self._file.list_arrays(group):
            name = path.removeprefix(f"{group}/")
            root, *rest = name.split("/")
            key, shape = ".".join([_ROOTS.get(root, root), *rest]), node.shape[1:]
            is_timed = node.shape[:1] in ((length,), (length + 1,)) or root == "obs"
            if root == "next_obs" or not is_timed or node.dtype.kind not in "biuf" or 0 in shape:
                continue
            if node.shape[:1] == (length + 1,):
                self._longer.add(key)
            # One episode's rewards may be whole numbers though another's are not.
            dtype = np.result_type(node.dtype, np.float32 if key == "reward" else node.dtype)
            if root == "obs" and len(shape) == 3 and shape[2] <= 4 < min(shape[:2]):
                yield key, Feature(name, shape, dtype, "picture", INTEGERS, in_episodes=False)
            else:
                is_given = root not in _SIMULATOR_STATES
                yield key, Feature(name, shape, dtype, in_episodes=is_given, in_dataset=is_given)

    def _read(self, position: int, key: str, start: int, stop: int, prefix: str = "") -> Array:
        feature, length = self.features[key], int(self.lengths[position]) + (key in self._longer)
        return self._file.read(
            f"{self._group(position)}/{prefix}{feature.name}", feature, length, start, stop
        )


def _dig(document: object, *names: str) -> Any:
    """The value under these names in nested JSON objects, or None."""
    for name in names:
        document = document.get(name) if isinstance(document, dict) else None
    return document
