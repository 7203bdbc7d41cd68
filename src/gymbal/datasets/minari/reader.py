"""The reader of Minari's datasets. Minari's own loader may build the simulator that a file names."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gymbal._utils.files import parse_json
from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError, import_extra
from gymbal.datasets.arrow import Table, pyarrow
from gymbal.datasets.dataset import Dataset
from gymbal.datasets.decoding import decode_pictures
from gymbal.datasets.files import read_object, reading, require_file, whole_number
from gymbal.datasets.parquet import to_array
from gymbal.transforms.samples import Sample

_OUTCOMES = {"reward": "rewards", "terminated": "terminations", "truncated": "truncations"}
_STORAGES = ("hdf5", "arrow", "parquet")
_SHAPE_ENTRIES = {"Box": "shape", "MultiBinary": "n"}


@dataclass(frozen=True)
class _Place:
    """The location of one key in a stored episode, and its shape."""

    path: tuple[str | int, ...]
    """A number is a place in a Tuple."""
    shape: tuple[int, ...] = ()

    @property
    def has_last(self) -> bool:
        """Whether it has an entry for the episode's last observation too."""
        return self.path[0] in ("observations", "infos")


class Minari(Dataset):
    """A Minari dataset of any version that has `metadata.json`, stored as HDF5, Arrow or Parquet."""

    def __init__(self, data: Path) -> None:
        self.folder, self._data = data.parent if data.name == "data" else data, data
        self.stats_file = self.folder / "stats.json"
        path = data / "metadata.json"
        metadata = read_object(path)
        self._storage = metadata.get("data_format", "hdf5")
        if self._storage not in _STORAGES:
            raise FormatError(f"{path}: data_format is {reprlib.repr(self._storage)}, not one of {_STORAGES}")
        self.total = whole_number(metadata, "total_episodes", path)
        self._places = _find_places(metadata, path)
        self.columns = {key: key for key in self._places}
        if self._storage == "hdf5":
            require_file(data / "main_data.hdf5")
        else:
            for number in range(self.total):
                require_file(self._file(number))

    def episodes(self, keys: Collection[str]) -> Iterator[tuple[int, Sample]]:
        places = {key: self._places[key] for key in keys}
        return enumerate(self._from_hdf5(places) if self._storage == "hdf5" else self._from_arrow(places))

    def _file(self, number: int) -> Path:
        return self._data / str(number) / f"part-0.{self._storage}"

    def _from_arrow(self, places: dict[str, _Place]) -> Iterator[Sample]:
        pa = pyarrow()
        for path in map(self._file, range(self.total)):
            with reading(path, pa.ArrowException), path.open("rb") as file:
                is_parquet = self._storage == "parquet"
                table = (
                    pa.parquet.ParquetFile(file).read() if is_parquet else pa.ipc.open_file(file).read_all()
                )
                table.validate(full=True)
                sample = {key: _from_table(table, place, f"{path}: {key}") for key, place in places.items()}
            yield sample

    def _from_hdf5(self, places: dict[str, _Place]) -> Iterator[Sample]:
        path = self._data / "main_data.hdf5"
        with reading(path, KeyError, RuntimeError), import_extra("h5py", "minari").File(path, "r") as file:
            for number in range(self.total):
                episode = _enter(file, f"episode_{number}", str(path))
                steps, sample = _enter(episode, "rewards", f"{path}: episode {number}").size, {}
                for key, place in places.items():
                    what = f"{path}: {key} of episode {number}"
                    sample[key] = _from_group(episode, place, steps + 1 if place.has_last else steps, what)
                yield sample


def _find_places(metadata: dict[str, Any], path: Path) -> dict[str, _Place]:
    places: dict[str, _Place] = {}
    for root in ("observation", "action"):
        try:
            (space,) = parse_json(metadata[f"{root}_space"], f"the {root}_space in {path}")
            places.update(_leaves(root, (f"{root}s",), space))
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise FormatError(f"{path} lacks the {root}_space, or it is unknown: {error!r:.200}") from error
    places |= {key: _Place((name,)) for key, name in _OUTCOMES.items()}
    try:  # what Record adds
        for key, shape in metadata.get("gymbal_infos", {}).items():
            places.setdefault(key, _Place(("infos", key), tuple(map(int, shape))))
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise FormatError(f"{path}: gymbal_infos must give the shape of each name") from error
    return places


def _leaves(key: str, path: tuple[str | int, ...], space: Any) -> Iterator[tuple[str, _Place]]:
    kind = space["type"]
    if kind in ("Dict", "Tuple"):
        for name, part in space["subspaces"].items() if kind == "Dict" else enumerate(space["subspaces"]):
            yield from _leaves(f"{key}.{name}", (*path, name), part)
    elif kind == "Discrete":
        yield key, _Place(path)
    elif kind == "MultiDiscrete":
        yield key, _Place(path, np.shape(space["nvec"]))
    elif kind != "Text":
        sides = np.atleast_1d(space[_SHAPE_ENTRIES[kind]])
        yield key, _Place(path, tuple(map(int, sides)))


def _from_table(table: Table, place: _Place, what: str) -> Array:
    pa = pyarrow()
    try:
        column = table[place.path[0]].combine_chunks()
        for name in place.path[1:]:
            column = column.field(str(name))
    except (KeyError, AttributeError) as error:
        raise FormatError(f"{what} is missing") from error
    column = column if place.has_last else column[:-1]  # that entry is padding
    if column.type in (pa.binary(), pa.large_binary()):
        return decode_pictures(column.to_pylist(), place.shape)
    return to_array(column, place.shape, what).copy()


def _from_group(node: Any, place: _Place, length: int, what: str) -> Array:
    for name in place.path:
        node = _enter(node, name if isinstance(name, str) else f"_index_{name}", what)
    if not hasattr(node, "dtype") or node.shape[:1] != (length,):
        raise FormatError(f"{what} must be an array of {length} entries")
    if node.shape[1:] != place.shape and node.ndim <= 2 and len(place.shape) >= 2:
        return decode_pictures(node[()], place.shape)
    # Minari 0.4 gives single numbers an axis of their own.
    if node.dtype.kind not in "biuf" or node.shape[1:] not in (place.shape, (*place.shape, 1)):
        raise FormatError(f"{what} is {node.dtype} of shape {node.shape[1:]}, not numbers of {place.shape}")
    array: Array = node[()].reshape(length, *place.shape)
    return array


def _enter(group: Any, name: str, what: str) -> Any:
    """A member of a group. HDF5 has three ways to name another file, and none is followed."""
    h5py, node = import_extra("h5py", "minari"), group
    for part in name.split("/"):
        link = node.get(part, getlink=True) if isinstance(node, h5py.Group) else None
        if link is None:
            raise FormatError(f"{what}: {name} is missing")
        if not isinstance(link, h5py.HardLink) or (
            isinstance(node := node[part], h5py.Dataset) and (node.external or node.is_virtual)
        ):
            raise FormatError(f"{what}: {name} is a link, which may lead outside the dataset's folder")
    return node
