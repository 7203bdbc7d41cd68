"""`BatchState`: what a batch knows of its worlds between two calls, and the snapshot of it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.branching import choose_worlds
from gymbal.arrays.masks import has_all
from gymbal.batch.backlog import Backlog, Owed, add_backlog, read_backlog
from gymbal.batch.faults import WorkerLostError
from gymbal.batch.replay import ReplayInfo
from gymbal.batch.settings import Settings
from gymbal.core.arguments import Seeds
from gymbal.core.env import Env
from gymbal.core.errors import SnapshotError, UsageError
from gymbal.core.layers import Restore
from gymbal.core.snapshot import Layer
from gymbal.core.spec import Spec
from gymbal.core.status import BROKEN, CLOSED, NEW, Status
from gymbal.core.world_state import WorldState, without_blanks


class BatchState(Env):
    """The half of `BatchEnv` that saves and restores. A subclass writes the hooks at the end."""

    tolerates_faults = False
    """Whether a step or a reset goes on past a failure, and adds it to `faults`. `rebuild` must follow."""
    holds_simulators = True
    """False for a batch that passes its calls on to other batches, as an engine does."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._replay = ReplayInfo(spec.num_envs)
        self._refusal: str | None = NEW
        self._call_status = Status(validates=True)
        self._call_status.latest.copy_all()
        self._acting = np.zeros(spec.rows, bool)
        self._legal: Array | None = None
        self._all_act = False
        """Every row owes an action."""
        self._done = np.ones(spec.num_envs, bool)
        self._ready = np.zeros(spec.num_envs, bool)
        """Without `spec.can_reset`, only these worlds can restart while others go on."""
        self._settings_log = Settings(spec.num_envs)
        self._backlog: Backlog | None = None

    def identify(self) -> tuple[str, dict[str, str]]:
        self._require_open()
        return self._identify()

    def get_state_validated(self, episodes: bool) -> WorldState:
        """The state of each world: that of `_get_state`, and what the next call is checked against."""
        state = self._get_state(episodes) | self._replay.get_state()
        if self._backlog and episodes:
            state = add_backlog(state, self._backlog.owed, self.spec.num_envs)
        own: WorldState = {"batch.acting": self._acting, "batch.done": self._done, "batch.ready": self._ready}
        if self.spec.masked:  # a shard that was never reset has no masks yet
            shape = self.spec.rows, self.spec.action_size
            own["batch.legal"] = np.ones(shape, bool) if self._legal is None else self._legal
        return state | {key: x.copy() for key, x in own.items()}

    def prepare_state_validated(
        self, state: WorldState, where: Array, seeds: Seeds, episodes: bool
    ) -> Callable[[], None]:
        """Check a state from `get_state_validated`, with an entry for each world here. It changes nothing.

        Returns the function that writes it into the worlds of `where`. So all shards agree before any writes.
        """
        owed = {}
        if self.holds_simulators:
            state, owed = without_blanks(state, where), read_backlog(state, where, seeds)
        write_settings = self._settings_log.prepare_state(state, where, self._rpc)
        write_worlds = self._prepare_state(state, where, seeds, episodes)

        def write() -> None:
            before, self._refusal = self._refusal, BROKEN
            try:
                write_worlds()
                write_settings()
            except (UsageError, WorkerLostError) as error:
                if isinstance(error, UsageError) or self.tolerates_faults:  # `Restarts` tries again
                    self._refusal = before
                raise
            self._replay.set_state(state, where, seeds)
            self.replace_backlog(where, owed)
            if episodes:
                self._load_masks(state, where)
                self._refusal = self._call_status.refusal = None
            else:  # a reset follows
                self._refusal = before

        return write

    def replace_backlog(self, where: Array, owed: dict[int, Owed]) -> None:
        """Replace the pending results of the worlds in `where` with `owed`.

        These are the steps and resets that were in flight at a snapshot, and that a restore gives out first.
        """
        if self._backlog:
            owed = {world: own for world, own in self._backlog.owed.items() if not where[world]} | owed
        self._backlog = Backlog(self.spec, owed) if owed else None

    def _load_masks(self, state: WorldState, where: Array) -> None:
        saved = {name: state.get(f"batch.{name}") for name in ("acting", "legal", "done", "ready")}
        own = {"acting": self._acting, "legal": self._legal, "done": self._done, "ready": self._ready}
        masks: WorldState = saved if has_all(where) else choose_worlds(where, saved, own)
        self._acting, self._done, self._ready = (masks[name].copy() for name in ("acting", "done", "ready"))
        self._legal = None if masks["legal"] is None else masks["legal"].copy()
        self._all_act = self._backlog is None and has_all(self._acting)

    def _require_in_step(self) -> None:
        if self._refusal not in (None, NEW):
            raise UsageError(self._refusal)
        super()._require_in_step()

    def _settings(self) -> dict[str, str]:
        return self.spec.settings

    def _save_layer(self, episodes: bool) -> Layer:
        return Layer(self.identify()[0], self.get_state_validated(episodes) | self._settings_log.get_state())

    def _prepare_layer(self, layer: Layer, request: Restore) -> Callable[[], None]:
        state, index = layer.by_world, request.index
        if self._refusal == BROKEN and not request.where.all():
            raise UsageError(BROKEN)
        if index is not None:
            state = {key: index.view(entries) for key, entries in state.items()}
            state["batch.is_branch"] = np.ones(self.spec.num_envs, bool)
        return self.prepare_state_validated(state, request.where, request.seeds, request.episodes)

    def _require_open(self) -> None:
        if self._refusal == CLOSED:
            raise UsageError(CLOSED)

    def _identify(self) -> tuple[str, dict[str, str]]:
        return type(self).__name__, {}

    def _get_state(self, episodes: bool) -> WorldState:
        """A copy of all that decides each world's future, its latest observation included."""
        if episodes:
            raise SnapshotError(
                f"{type(self).__name__} cannot save its worlds: write its `_get_state` and `_set_state`, or "
                "pass episodes=False"
            )
        return {}

    def _prepare_state(
        self, state: WorldState, where: Array, seeds: Seeds, episodes: bool
    ) -> Callable[[], None]:
        """The function that does `_set_state`. A batch that may refuse a state does so here, in its place."""
        return partial(self._set_state, state, where, seeds, episodes)

    def _set_state(self, state: WorldState, where: Array, seeds: Seeds, episodes: bool) -> None:
        """Write `state` into the worlds of `where`, even new or broken ones, and reseed those with a seed.

        It leaves `state` as it is, and keeps no array of it. Without `episodes`, a reset follows.
        """

    @abstractmethod
    def _rpc(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        """Do `call` (name, args, kwargs), `get_attr` (name,) or `set_attr` (name, value, create)."""
