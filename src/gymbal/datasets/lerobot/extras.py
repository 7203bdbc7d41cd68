"""The seeds and last observations of a LeRobot dataset, for which the format itself has no place.

They lie in `meta/gymbal/`, which LeRobot neither reads nor copies. It may yet leave them behind beside other
episodes, as when a changed dataset is pushed over an old one. So each has the checksum of its episode.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.datasets.arrow import Table, pyarrow
from gymbal.datasets.episode import COUNTERS
from gymbal.datasets.files import reading
from gymbal.datasets.lerobot.listing import list_parquet_files
from gymbal.transforms.samples import Sample

FOLDER = "meta/gymbal"
_MIX = 6364136223846793005
"""An odd multiplier, which spreads a change over all higher bits."""


class Extras:
    """A reader of the seeds and last observations, by `episode_index`. What is not known is None."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._latest: tuple[Path, Table] | None = None

    def seed(self, number: int) -> int | None:
        seed = self._places[number][2] if number in self._places else None
        return None if seed is None else int(seed)

    def last(self, number: int) -> Sample | None:
        """The value of each key after the episode's last action, without a time axis."""
        if number not in self._places:
            return None
        path, row, _ = self._places[number]
        with reading(path, KeyError, TypeError, AttributeError):
            if self._latest is None or self._latest[0] != path:
                self._latest = path, pyarrow().parquet.read_table(path, columns=["keys", "arrays"])
            (entry,) = self._latest[1].slice(row, 1).to_pylist()
            arrays = iter(entry["arrays"])
            return {
                key: form
                if isinstance(form, str)
                else np.frombuffer(next(arrays), form[0]).reshape(form[1]).copy()
                for key, form in json.loads(entry["keys"]).items()
            } or None

    @cached_property
    def _places(self) -> dict[int, tuple[Path, int, str | None]]:
        """The file, the row and the seed of each episode that is still the one that they were written for."""
        parquet, checksums, places = pyarrow().parquet, dict[int, int](), {}
        paths = sorted((self._folder / FOLDER).glob("[!.]*.parquet"))
        for path in list_parquet_files(self._folder / "meta/episodes") if paths else ():
            with reading(path, KeyError), parquet.ParquetFile(path) as file:
                listing = file.read(["episode_index", *_checked(file.schema_arrow.names)])
                checksums.update(
                    zip(listing["episode_index"].to_pylist(), _checksums(listing).tolist(), strict=True)
                )
        for path in paths:
            with reading(path, KeyError), parquet.ParquetFile(path) as file:
                for row, entry in enumerate(file.read(["episode_index", "checksum", "seed"]).to_pylist()):
                    if checksums.get(entry["episode_index"]) == entry["checksum"]:
                        places[entry["episode_index"]] = path, row, entry["seed"]
        return places


def extras_table(listing: Table, seeds: Sequence[int | None], lasts: Sequence[Sample]) -> Table:
    """The rows to store for the episodes in `listing`, which is their part of LeRobot's list of episodes."""
    pa = pyarrow()
    forms = [
        tuple((key, x if isinstance(x, str) else (x.dtype, x.shape)) for key, x in last.items())
        for last in lasts
    ]
    keys = {form: json.dumps(dict(form), default=lambda dtype: dtype.str) for form in set(forms)}
    arrays = [[x.tobytes() for x in last.values() if not isinstance(x, str)] for last in lasts]
    return pa.table(
        {
            "episode_index": listing["episode_index"],
            "checksum": _checksums(listing),
            "seed": pa.array([None if seed is None else str(seed) for seed in seeds], pa.string()),
            "keys": [keys[form] for form in forms],
            "arrays": pa.array(arrays, pa.list_(pa.large_binary())),
        }
    )


def _checked(names: Sequence[str]) -> list[str]:
    """The columns of the list of episodes that tell one episode from another, whatever its number."""
    means = {name for name in names if name.startswith("stats/") and name.endswith("/mean")}
    return ["length", *sorted(means - {f"stats/{name}/mean" for name in COUNTERS})]


def _checksums(listing: Table) -> Array:
    """A number for each episode, from the bits of its checked values."""
    checksums = np.zeros(len(listing), np.int64)
    for name in _checked(listing.column_names):
        values, rows = listing[name].combine_chunks(), np.arange(len(listing))
        while hasattr(values, "value_parent_indices"):  # a list
            values, rows = values.flatten(), rows[values.value_parent_indices().to_numpy()]
        numbers = np.nan_to_num(values.to_numpy(zero_copy_only=False).astype(np.float64))
        np.add.at(checksums, rows, numbers.view(np.int64))
        checksums = (checksums ^ checksums >> 32) * _MIX
    return checksums
