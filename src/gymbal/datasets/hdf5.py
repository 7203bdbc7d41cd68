"""`Hdf5File`: the arrays in an HDF5 file, through h5py."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError, import_extra
from gymbal.datasets.decoding import as_objects, decode_pictures
from gymbal.datasets.files import reading, require_file
from gymbal.datasets.source import Feature


class Hdf5File:
    """An open HDF5 file. The format has three ways to name another file, and none is followed."""

    def __init__(self, path: Path) -> None:
        self.path, self._h5py = path, import_extra("h5py", "minari")
        require_file(path)
        with self.reading():
            self._file = self._h5py.File(path, "r", locking=False)

    def reading(self) -> AbstractContextManager[None]:
        return reading(self.path, KeyError, RuntimeError)

    def has(self, name: str) -> bool:
        """Whether it has a member with this path."""
        links, path = self._file.id.links, b""
        with self.reading():
            for part in name.encode().split(b"/"):
                if not links.exists(path := path + b"/" + part):
                    return False
                if links.get_info(path).type != self._h5py.h5l.TYPE_HARD:
                    raise self._leads_outside(name)
        return True

    def get(self, name: str) -> Any:
        """A group or an array."""
        with self.reading():
            if not self.has(name):
                raise FormatError(f"{self.path}: {name} is missing")
            node = self._file[name]
            if isinstance(node, self._h5py.Dataset) and (node.external or node.is_virtual):
                raise self._leads_outside(name)
        return node

    def list_members(self, name: str = "") -> list[str]:
        with self.reading():
            node = self.get(name) if name else self._file
            return list(node) if isinstance(node, self._h5py.Group) else []

    def list_arrays(self, name: str) -> Iterator[tuple[str, Any]]:
        """The path and the handle of each array at or below `name`."""
        if isinstance(node := self.get(name), self._h5py.Dataset):
            yield name, node
        elif name.count("/") < 32:  # a group may hold itself
            for member in self.list_members(name):
                yield from self.list_arrays(f"{name}/{member}")

    def count_rows(self, groups: Iterable[str], member: str) -> Array:
        """The length of one array in each group. h5py's usual calls would take four times as long."""
        file, h5py, lengths = self._file.id, self._h5py, []
        tails = ["", *accumulate(f"/{part}" for part in member.split("/"))]
        get_link, name = file.links.get_info, member
        try:
            for group in groups:
                for name in (group + tail for tail in tails):
                    if get_link(name.encode()).type != h5py.h5l.TYPE_HARD:
                        raise self._leads_outside(name)
                lengths.append(h5py.h5d.open(file, name.encode()).shape[0])
        except (KeyError, IndexError, OSError, RuntimeError, ValueError) as error:
            raise FormatError(f"{self.path}: {name} is missing or damaged: {error}") from error
        return np.array(lengths, np.int64)

    def read(self, name: str, feature: Feature, length: int, start: int, stop: int) -> Array:
        """Some frames of an array that has `length`. Pictures are decoded, and texts come as bytes."""
        node, shape, what = self.get(name), feature.shape, f"{self.path}: {name}"
        if not hasattr(node, "dtype") or node.shape[:1] != (length,):
            raise FormatError(f"{what} must be an array of {length} entries")
        with self.reading():
            if feature.kind == "text" and node.dtype.kind in "OS":
                return as_objects(list(map(bytes, node[start:stop])))
            if node.shape[1:] != shape and node.ndim <= 2 and len(shape) >= 2:
                return decode_pictures(node[start:stop], shape, what)
            # Minari 0.4 gives single numbers an axis of their own.
            if node.dtype.kind not in "biuf" or node.shape[1:] not in (shape, (*shape, 1)):
                raise FormatError(f"{what} is {node.dtype} of shape {node.shape[1:]}, not numbers of {shape}")
            array: Array = node[start:stop].reshape(stop - start, *shape)
        return array

    def close(self) -> None:
        self._file.close()

    def _leads_outside(self, name: str) -> FormatError:
        return FormatError(f"{self.path}: {name} is a link, which may lead outside the dataset's file")
