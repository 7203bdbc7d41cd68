"""`SampleSeeds`: the seed of each sample's random draws, in any worker and epoch."""

from __future__ import annotations

import hashlib
import os
import secrets
import sys

from gymbal.core.arguments import check_int
from gymbal.datasets.scratch import IS_SHARED, Scratch

_LATEST, _EPOCHS = 0, 1


class SampleSeeds:
    """The seeds of a dataset's samples: a new one at each read in training, and else one for each frame.

    Workers that are started anew for each epoch begin as equal copies. So each set of workers takes the next
    number from a shared file, and a seed comes from that number, the worker's id, and its count of samples.
    """

    def __init__(self, seed: int | None, training: bool) -> None:
        self._seed = secrets.randbits(64) if seed is None else check_int("seed", seed, 0)
        self._shared = Scratch(2) if training else None
        self._process, self._worker, self._count = os.getpid(), (0, 0), 0

    def take(self, index: int) -> int:
        if self._shared is not None:
            if self._process != os.getpid():
                self._process, self._worker, self._count = os.getpid(), _join(self._shared), 0
            self._count += 1
        name = repr((self._seed, self._worker, self._count, index))
        return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest())


def _join(shared: Scratch) -> tuple[int, int]:
    """The number of this process's set of workers, and its id among them."""
    loading = sys.modules.get("torch.utils.data")
    worker = loading.get_worker_info() if loading else None
    # A DataLoader draws one seed for each set of workers, and gives each worker that plus its id.
    mark, id = (worker.seed - worker.id, worker.id) if worker else (os.getpid(), 0)
    if not IS_SHARED:
        return mark, id
    with shared.locked(_LATEST):
        if shared[_LATEST] != mark:
            shared[_LATEST], shared[_EPOCHS] = mark, shared[_EPOCHS] + 1
        return shared[_EPOCHS], id
