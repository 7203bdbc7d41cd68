"""`Folder`: a dataset's folder, which one writer holds and changes in whole steps."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from gymbal.core.errors import UsageError

if sys.platform != "win32":
    import fcntl

_DRAFT, _WINDOWS_LOCK = ".draft", ".lock"
_LATER = {"data": 1, "meta": 2, "episodes": 1, "info.json": 2, "metadata.json": 2}
"""What lists or counts other files is moved after them."""
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Folder:
    """A locked folder. Files are written under `draft`, where no reader looks, and `publish` adds them."""

    def __init__(self, path: Path, append: bool) -> None:
        self.path, self.draft = path, path / _DRAFT
        refusal = f"{path} exists and is not an empty folder: a recording never overwrites one"
        if os.path.lexists(path) and not path.is_dir():
            raise UsageError(refusal)
        self._is_made = not path.exists()
        path.mkdir(parents=True, exist_ok=True)
        self._lock: int | None = _lock(path)
        self.was_empty = set(os.listdir(path)) <= {_DRAFT, _WINDOWS_LOCK}
        if not self.was_empty and not append:
            self._unlock()
            raise UsageError(f"{refusal}. To add to a dataset, pass append=True")

    def begin(self) -> None:
        """Make `draft` an empty folder."""
        shutil.rmtree(self.draft, ignore_errors=True)
        self.draft.mkdir()

    def place(self, name: str) -> Path:
        """The path at which to write the file that is to have this name in the dataset."""
        (self.draft / name).parent.mkdir(parents=True, exist_ok=True)
        return self.draft / name

    def publish(self) -> None:
        """Move the drafts into place. The frames go first, and count only once the lists have followed."""
        _move(self.draft, self.path)

    def close(self) -> None:
        shutil.rmtree(self.draft, ignore_errors=True)
        self._unlock()
        if self._is_made:
            with suppress(OSError):  # it has a dataset
                self.path.rmdir()

    def _unlock(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            if sys.platform != "win32":
                with suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_UN)  # a forked child has the descriptor too
            os.close(lock)


def remove_dataset(path: Path) -> None:
    """Remove a dataset that got no episode, so that the command which began it can be run again."""
    for part in ("data", "meta"):
        shutil.rmtree(path / part, ignore_errors=True)


def _lock(path: Path) -> int:
    """A descriptor that holds the folder's lock. The system frees it however the process ends."""
    try:
        if sys.platform == "win32":
            return os.open(path / _WINDOWS_LOCK, os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
        descriptor = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise
        except OSError:
            pass  # some clusters' file systems have no locks
        return descriptor
    except (BlockingIOError, FileExistsError):
        raise UsageError(
            f"another writer has {path} open: close it first, or choose another folder"
        ) from None


def _move(source: Path, target: Path) -> None:
    if not (source.is_dir() and target.is_dir()):
        source.replace(target)
    elif source.name != "meta" or not _exchange(source, target):
        for name in sorted(os.listdir(source), key=lambda name: _LATER.get(name, 0)):
            _move(source / name, target / name)


def _exchange(source: Path, target: Path) -> bool:
    """Complete `source` with links to the other files of `target`, and swap the two folders in one step.

    LeRobot keeps its episodes' list and their count in two files, and its `resume` numbers an episode twice
    if they disagree. Returns False where the system cannot swap folders: only Linux can, on a local disk.
    """
    if sys.platform != "linux" or target.is_symlink():
        return False

    def link(old: str, new: str) -> None:
        if not os.path.lexists(new):
            os.link(old, new, follow_symlinks=False)

    try:
        shutil.copytree(target, source, copy_function=link, dirs_exist_ok=True)
        rename = ctypes.CDLL(None).renameat2
    except (OSError, AttributeError):
        return False
    return not rename(_AT_FDCWD, bytes(source), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE)
