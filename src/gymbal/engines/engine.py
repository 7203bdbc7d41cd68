"""The engine: one batch over several shards. It splits each call among them, and joins their answers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info
from gymbal.arrays.masks import has_all, has_any
from gymbal.batch.base import BatchEnv
from gymbal.batch.faults import Fault
from gymbal.batch.specs import join_specs, require_fit
from gymbal.core.arguments import ResetOptions, Seeds
from gymbal.core.errors import SimulatorError, TransferError, UsageError
from gymbal.core.step import Step
from gymbal.core.world_state import WorldState, join_worlds, take_worlds
from gymbal.engines.buffers import StepBuffers
from gymbal.engines.info_codec import PackedInfo, join_infos
from gymbal.engines.pool import Pool
from gymbal.engines.shard_server import STEP, STEP_AND_RESET, Request


class Engine(BatchEnv):
    """A batch whose shards are in the workers of `pool`, wherever those run.

    Worker `i` builds `copies[i]`, each copy with `copy_size` worlds. Arrays cross in `StepBuffers`, and all
    else in the requests and their answers.
    """

    holds_simulators = False
    takes_options_list = True

    def __init__(self, pool: Pool, copies: Sequence[range], copy_size: int, tolerates_faults: bool) -> None:
        self._pool, self._copies, self._copy_size = pool, copies, copy_size
        self._shards = range(len(copies))
        first = copies[0].start * copy_size
        self._ranges = [range(at.start * copy_size - first, at.stop * copy_size - first) for at in copies]
        pool.assign(self._ranges)
        self._specs, self._is_tolerant, self._identities = zip(*self._build(self._shards), strict=True)
        super().__init__(join_specs(self._specs, first))
        spec, agents, self.tolerates_faults = self.spec, len(self.spec.agents), tolerates_faults
        self._worlds = [slice(at.start, at.stop) for at in self._ranges]
        self._rows = [slice(at.start * agents, at.stop * agents) for at in self._ranges]
        pool.holds_files = spec.counts_episodes
        memory = pool.backend.allocate(StepBuffers.size(spec))
        texts: dict[int, Array] = {}
        self._buffers = StepBuffers.view(spec, memory, range(spec.num_envs), texts)
        self._parts = [StepBuffers.view(spec, memory, worlds, texts) for worlds in self._ranges]
        self._attach(self._shards)
        self._usual_requests = dict.fromkeys(self._shards, STEP_AND_RESET)
        self._step_requests = dict.fromkeys(self._shards, STEP)
        # Inline shards may share a pipeline, which must learn from all steps before any start. And a shard
        # that fails as a whole in its reset would lose the step before it.
        self._needs_plain_calls = spec.learns or (tolerates_faults and not all(self._is_tolerant))
        self._settings_log.copies_objects = not tolerates_faults  # else `Restarts` sets them again
        self._known_names: dict[str, Array] = {}
        """For each attribute that has been set, the worlds that are known to have it."""
        self._unready: set[int] = set()
        """The shards whose replacement has begun and not ended."""
        self._rebuilt = np.zeros(spec.num_envs, bool)
        """The worlds that `rebuild` has yet to report, since it may fail part of the way."""

    def rebuild(self, where: Array) -> Array:
        for shard in self._shards_of(where):
            if not self._is_tolerant[shard]:
                self._pool.retire(shard)
        self._rebuilt |= self._worlds_of(self._missing())
        self._replace(self._missing())
        rest = where & ~self._rebuilt
        requests = {shard: ("rebuild", rest[self._worlds[shard]]) for shard in self._shards_of(rest)}
        for shard, request in requests.items():  # one by one, since an error would drop the others' answers
            self._rebuilt[self._worlds[shard]] |= self._call({shard: request})[0]
        rebuilt, self._rebuilt = self._rebuilt, np.zeros_like(where)
        return rebuilt

    def _step_and_reset(
        self, actions: list[Array], seeds: Seeds, options: ResetOptions
    ) -> tuple[Step, Step | None] | None:
        if self._needs_plain_calls:
            return None
        for target, leaf in zip(self._buffers.actions, actions, strict=False):
            target[...] = leaf
        requests = self._usual_requests
        if seeds is not None or options is not None:
            requests = self._seeded("step_and_reset", self._shards, seeds, options)
        info, start_info = self._move(requests, None)
        step = self._buffers.step.read(info)
        if not has_any(step.world_done):
            return step, None
        for part in self._parts:
            if not has_any(part.step.world_done):
                part.start.write_idle(part.step)
        return step, self._buffers.start.read(start_info)

    def _step(self, actions: list[Array], where: Array) -> Step:
        self._buffers.where[...] = where
        for target, leaf in zip(self._buffers.actions, actions, strict=True):
            target[...] = leaf
        moving = where if self.spec.can_pause and not has_all(where) else None
        info, _ = self._move(self._step_requests, moving)
        return self._buffers.step.read(info)

    def _reset(self, seeds: Seeds, where: Array, options: ResetOptions) -> Step:
        if self.tolerates_faults or not has_all(where):
            return self._reset_shards(seeds, where, options)
        self._replace_lost_workers()
        step = self._reset_shards(seeds, where, options)
        if has_any(self._settings_log.restore_late(self._rpc_shards, where)):
            step = self._reset_shards(seeds, where, options)  # so that the episode begins with the setting
        return step

    def _reset_shards(self, seeds: Seeds, where: Array, options: ResetOptions) -> Step:
        self._buffers.where[...] = where
        shards: Iterable[int] = self._shards
        if self.faults:  # a shard that has just failed already shows that it is done
            failed = set(self._missing()).difference(self._shards_of(where))
            shards = [shard for shard in shards if shard not in failed]
        info, _ = self._move(self._seeded("reset", shards, seeds, options), where)
        return self._buffers.step.read(info)

    def _render(self, world: int) -> Array:
        shard = next(shard for shard, worlds in enumerate(self._ranges) if world in worlds)
        frame: Array = self._call({shard: ("render", world - self._ranges[shard].start)})[0]
        return frame

    def _rpc(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        if method == "set_attr":
            self._require_settable(args[0], args[2], where)
        return self._rpc_shards(method, args, where)

    def _set_each(self, args: tuple[Any, ...], where: Array) -> list[Any]:
        self._require_settable(args[0], args[2], where)
        return self._rpc_shards("set_each", args, where)

    def _require_settable(self, name: str, create: bool, where: Array) -> None:
        """Refuse a name that one shard lacks, before another has set it."""
        known = self._known_names.get(name, np.False_)
        if not create and has_any(where & ~known) and len(self._shards_of(where)) > 1:
            with suppress(TransferError):  # it is there, but cannot be pickled
                self._rpc_shards("get_attr", (name,), where)
            self._known_names[name] = where | known

    def _rpc_shards(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        requests = {}
        for shard in self._shards_of(where):
            worlds = self._worlds[shard]
            own = (args[0], args[1][worlds], args[2]) if method == "set_each" else args
            requests[shard] = "rpc", method, own, where[worlds]
        return [value for values in self._call(requests) for value in values]

    def _identify(self) -> tuple[str, dict[str, str]]:
        name, versions = self._identities[0]  # each shard checks its own worlds too
        return name, versions

    def _get_state(self, episodes: bool) -> WorldState:
        states = self._call(dict.fromkeys(self._shards, ("get_state", episodes)))
        return join_worlds(states, [len(worlds) for worlds in self._ranges])

    def _prepare_state(
        self, state: WorldState, where: Array, seeds: Seeds, episodes: bool
    ) -> Callable[[], None]:
        if has_all(where) and not self.tolerates_faults:
            self._replace_lost_workers()
        requests = {}
        for shard in self._shards_of(where):
            worlds, own = self._worlds[shard], take_worlds(state, len(where), self._ranges[shard])
            requests[shard] = "prepare_state", own, where[worlds], seeds and seeds[worlds], episodes
        self._call(requests)

        def write() -> None:
            self._known_names.clear()
            try:
                self._call(dict.fromkeys(requests, ("write_state", episodes)))
            except UsageError as error:
                problem = f"it refused a restore that other worlds may have taken: {error}"
                raise SimulatorError(problem, int(where.argmax())) from error

        return write

    def _close(self) -> None:
        error = self._pool.close()
        del self._buffers, self._parts
        if error:
            raise error

    # Requests and their answers

    def _call(self, requests: Mapping[int, Request]) -> list[Any]:
        """The answers to requests that move no world."""
        return self._pool.call(requests)

    def _seeded(
        self, method: str, shards: Iterable[int], seeds: Seeds, options: ResetOptions
    ) -> dict[int, Request]:
        """A request for each of these shards, with its own worlds' seeds and options."""
        requests: dict[int, Request] = {}
        for shard in shards:
            worlds = self._worlds[shard]
            own = options[worlds] if isinstance(options, list) else options
            requests[shard] = method, seeds and seeds[worlds], own
        return requests

    def _move(self, requests: Mapping[int, Request], where: Array | None) -> tuple[Info, Info]:
        """Step or reset the worlds in `where` (None for all), and return the info of both Steps."""
        replies = self._pool.exchange(requests, self.tolerates_faults)
        if not any(replies.values()):
            return {}, {}
        if refused := [shard for shard, reply in replies.items() if isinstance(reply, UsageError)]:
            refusal = replies[min(refused)]
            if any(shard not in refused for shard in (requests if where is None else self._shards_of(where))):
                problem = f"it refused a call that other worlds took: {refusal}"
                raise SimulatorError(problem, self._ranges[min(refused)].start)
            raise refusal
        if where is not None and has_any(where):  # as in `step_and_reset`, an idle shard adds no info
            for shard in replies.keys() - self._shards_of(where):
                if requests[shard][0] == "reset" and type(replies[shard]) is tuple:
                    _, _, faults, texts = replies[shard]
                    replies[shard] = None, None, faults, texts
        return self._read_replies(replies, requests)

    def _read_replies(self, replies: Mapping[int, Any], requests: Mapping[int, Request]) -> tuple[Info, Info]:
        """Note the faults in these replies, and return the info of both Steps."""
        infos: list[PackedInfo | None] = [None] * len(self._shards)
        start_infos = infos.copy()
        for shard, reply in replies.items():
            if type(reply) is tuple:
                infos[shard], start_infos[shard], faults, texts = reply
                if texts:
                    self._parts[shard].write_texts(texts)
                for fault in faults:
                    self.faults.append(fault.shifted(self._ranges[shard].start))
            elif reply is not None:  # the shard has failed as a whole
                self.faults.append(Fault(reply, self._ranges[shard], requests[shard][0] == "reset"))
                self._pool.retire(shard)
                self._parts[shard].step.write_done()
                self._parts[shard].start.write_done()
        rows = self._rows[-1].stop
        start_info = join_infos(start_infos, self._rows, rows) if any(start_infos) else {}
        return join_infos(infos, self._rows, rows), start_info

    def _shards_of(self, worlds: Array) -> list[int]:
        """The shards that hold any of these worlds."""
        flags = worlds.tobytes()
        return [shard for shard, at in enumerate(self._worlds) if 1 in flags[at]]

    def _worlds_of(self, shards: Iterable[int]) -> Array:
        worlds = np.zeros(self.spec.num_envs, bool)
        for shard in shards:
            worlds[self._worlds[shard]] = True
        return worlds

    # Building and replacing shards

    def _missing(self) -> list[int]:
        return sorted({*self._pool.missing(), *self._unready})

    def _replace_lost_workers(self) -> None:
        self._pool.reap()
        self._settings_log.mark_new(self._worlds_of(self._missing()))
        self._replace(self._missing())
        self._settings_log.restore_early(self._rpc_shards)

    def _replace(self, shards: Sequence[int]) -> None:
        self._unready.update(shards)
        try:
            for shard in shards:
                self._pool.kill(shard)
            self._pool.launch(shards)
            for shard, (spec, *_) in zip(shards, self._build(shards), strict=True):
                require_fit(spec, self._specs[shard], self.spec)
            self._attach(shards)
        except BaseException:
            for shard in shards:
                self._pool.kill(shard)
            raise
        self._unready.clear()

    def _build(self, shards: Iterable[int]) -> list[Any]:
        return self._pool.call({shard: ("build", self._copies[shard], self._copy_size) for shard in shards})

    def _attach(self, shards: Iterable[int]) -> None:
        requests = {}
        for shard in shards:
            map_buffers = self._pool.backend.connect(
                shard, self.spec, self._ranges[shard], self._parts[shard]
            )
            requests[shard] = "attach", map_buffers, self.spec, len(self._shards)
        self._pool.call(requests)
