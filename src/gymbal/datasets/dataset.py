"""`Dataset`, the base class of the formats' readers, and the checks of files that they share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from pathlib import Path

from gymbal.transforms.samples import Sample


class Dataset(ABC):
    """A folder whose metadata have been read, and whose files are all there."""

    folder: Path
    stats_file: Path
    """The file in which its statistics belong."""
    columns: dict[str, str]
    """Each key of its samples, with the name under which it is stored."""
    unread: tuple[str, ...] = ()
    """The columns that are not numbers, such as videos."""
    total: int
    """The number of its episodes."""

    @abstractmethod
    def episodes(self, keys: Collection[str]) -> Iterator[tuple[int, Sample]]:
        """The number and the arrays of each episode."""
