"""What all engines share: splitting a call among shards, and joining their answers."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_any
from gymbal.batch.base import Advance, BatchEnv
from gymbal.batch.faults import fault_info
from gymbal.batch.packed_info import Sheet
from gymbal.batch.specs import join_specs
from gymbal.core.arguments import Seeds
from gymbal.core.errors import SimulatorError, UsageError, as_simulator_error
from gymbal.core.spec import Spec
from gymbal.core.step import Info, Step
from gymbal.engines.buffers import StepBuffers
from gymbal.engines.info_codec import join_infos, join_sheets, pack_info

Requests: TypeAlias = dict[int, tuple[Any, ...]]
"""shard -> (the name of a method of `Host`, *its arguments)"""

_INTERRUPTED = "AutoReset was stopped between a step and its restart: reset all worlds"


class Engine(BatchEnv):
    """A subclass says how requests reach the shards."""

    def __init__(
        self, specs: Sequence[Spec], lockstep: bool, allocate: Callable[[int], Any], start: int = 0
    ) -> None:
        super().__init__(join_specs(specs, start))
        self.lockstep = lockstep
        self._board = StepBuffers.lay_out(self.spec, allocate)
        self._second, agents = self._board.second(), len(self.spec.agents)
        edges = list(pairwise(accumulate((spec.num_envs for spec in specs), initial=0)))
        self._worlds = [slice(begin, end) for begin, end in edges]
        self._rows = [slice(begin * agents, end * agents) for begin, end in edges]
        self._advance_all: Requests = dict.fromkeys(range(len(specs)), ("advance",))
        self._ahead: tuple[bytes, list[Any]] | None = None
        """A reset that the shards did along with the last step, to save a trip: its `where` and infos."""
        self._rebuilt = np.zeros(self.spec.num_envs, bool)
        """What `rebuild` has yet to report. It may fail part of the way."""

    @abstractmethod
    def _exchange(self, requests: Requests, keeps_errors: bool = False) -> list[Any]:
        """The answers, in order. A UsageError is one, and with `keeps_errors` so is a SimulatorError."""

    @abstractmethod
    def _give_up(self, shard: int) -> None:
        """It has failed as a whole, and is missing from now on."""

    @abstractmethod
    def _missing(self) -> list[int]: ...

    @abstractmethod
    def _replace(self, shards: Sequence[int]) -> None: ...

    def rebuild(self, where: Array) -> Array:
        missing = self._missing()
        for shard in missing:
            self._rebuilt[self._worlds[shard]] = True
        self._replace(missing)
        rest = where & ~self._rebuilt
        asked = {shard: ("mend", rest[at]) for shard, at in enumerate(self._worlds) if has_any(rest[at])}
        for shard, mended in zip(asked, accepted(self._exchange(asked)), strict=True):
            self._rebuilt[self._worlds[shard]] |= mended
        rebuilt, self._rebuilt = self._rebuilt, np.zeros_like(where)
        return rebuilt

    def _reset(self, seeds: Seeds, where: Array, options: dict[str, Any] | None) -> Step:
        ahead, self._ahead = self._ahead, None
        if ahead is not None and seeds is None and options is None and where.tobytes() == ahead[0]:
            return self._read_step(ahead[1], self._second)
        if ahead is not None and not where.all():
            raise SimulatorError(_INTERRUPTED)
        self._board.where[...] = where
        requests = {shard: ("reset", seeds and seeds[at], options) for shard, at in enumerate(self._worlds)}
        return self._read_step(self._move_all(requests, where), self._board)

    def _step(self, actions: list[Array], where: Array) -> Step:
        if self._ahead is not None:
            raise SimulatorError(_INTERRUPTED)
        self._board.where[...] = where
        self._post(actions)
        looks_ahead = self.restart_follows and self.spec.can_reset and not self.lockstep
        requests: Requests = dict.fromkeys(self._advance_all, ("step_and_reset" if looks_ahead else "step",))
        infos = self._move_all(requests, where if self.spec.can_pause else None)
        if not looks_ahead:
            return self._read_step(infos, self._board)
        step = self._read_step([info for info, _ in infos], self._board)
        if has_any(step.world_done):
            self._ahead = step.world_done.tobytes(), [info for _, info in infos]
        return step

    def _advance(self, actions: list[Array]) -> Advance:
        board = self._board
        self._post(actions)
        answers = self._exchange(self._advance_all)
        info: Info | Sheet = {}
        reset_info: Info = {}
        if any(answers):
            infos = [answer and answer[0] for answer in answers]
            reset_infos = [answer and answer[1] for answer in answers]
            info = join_sheets(infos) or join_infos(infos, self._rows, len(board.reward))
            reset_info = join_infos(reset_infos, self._rows, len(board.reward))
        final = [leaf.copy() for leaf in board.final_observation]
        return (
            board.observation,
            final,
            board.reward.copy(),
            board.flags.copy(),
            board.legal,
            info,
            reset_info,
        )

    def _render(self, world: int) -> Array:
        shard, at = next((shard, at) for shard, at in enumerate(self._worlds) if world < at.stop)
        frame: Array = accepted(self._exchange({shard: ("render", world - at.start)}))[0]
        return frame

    def _rpc(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        asked = {s: ("ask", method, args, where[at]) for s, at in enumerate(self._worlds) if where[at].any()}
        return [value for values in accepted(self._exchange(asked)) for value in values]

    def _post(self, actions: list[Array]) -> None:
        for target, leaf in zip(self._board.actions, actions, strict=True):
            target[...] = leaf

    def _move_all(self, requests: Requests, where: Array | None) -> list[Any]:
        """`where` are the worlds that the call may change, or None for all."""
        answers = self._exchange(requests, self.tolerates_faults)
        if self.tolerates_faults:
            answers = list(map(self._forgive, requests, answers))
        if not any(isinstance(answer, UsageError) for answer in answers):
            return answers
        refused = {s: each for s, each in zip(requests, answers, strict=True) if isinstance(each, UsageError)}
        first = min(refused)
        if any(where is None or where[at].any() for s, at in enumerate(self._worlds) if s not in refused):
            problem = f"it refused a call that other worlds took: {refused[first]}"
            raise SimulatorError(problem, self._worlds[first].start)
        raise refused[first]

    def _forgive(self, shard: int, answer: Any) -> Any:
        if not isinstance(answer, SimulatorError):
            return answer
        self._give_up(shard)
        at = self._worlds[shard]
        self._board.part(at).blank()
        fault = as_simulator_error(answer, -at.start, ""), np.arange(at.stop - at.start)
        return pack_info(fault_info([fault], at.stop - at.start, len(self.spec.agents)))

    def _read_step(self, infos: list[Any], board: StepBuffers) -> Step:
        terminated, truncated, first, world_done, valid, acting = board.flags.copy()
        return Step(
            observation=self.observations.build_copy(board.observation),
            reward=board.reward.copy(),
            raw_reward=board.raw_reward.copy(),
            valid=valid,
            first=first,
            terminated=terminated,
            truncated=truncated,
            acting=acting,
            world_done=world_done[:: len(self.spec.agents)].copy(),
            legal=None if board.legal is None else board.legal.copy(),
            info=join_infos(infos, self._rows, len(board.reward)),
        )


def accepted(answers: list[Any]) -> list[Any]:
    """The answers, unless one is a refusal."""
    for answer in answers:
        if isinstance(answer, UsageError):
            raise answer
    return answers
