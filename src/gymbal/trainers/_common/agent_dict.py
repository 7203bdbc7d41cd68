"""One world as dicts keyed by agent, each in its own spaces."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.tree import Tree
from gymbal.batch.actions import ActionCheck
from gymbal.batch.faults import CRASH_REASON
from gymbal.batch.layout import Layout
from gymbal.core.autoreset import require_progress
from gymbal.core.env import Env, require_env
from gymbal.core.errors import SimulatorError, UsageError, unknown
from gymbal.core.spec import Spec
from gymbal.core.step import MOVE_REWARD, Info, Step
from gymbal.trainers._common.choices import LegalDiscrete
from gymbal.trainers._common.indexing import as_one_row, plain_infos, take_row
from gymbal.trainers._common.pipelines import RAW_EPISODE, changes_rewards
from gymbal.trainers._common.refusals import require_one_world
from gymbal.wrappers.convert import on_host
from gymbal.wrappers.monitor import Monitor


class Turn(NamedTuple):
    """One agent's valid step."""

    reward: float
    first: bool
    terminated: bool
    truncated: bool
    info: Info

    @property
    def is_last(self) -> bool:
        return self.terminated or self.truncated


class AgentDictEnv:
    """`user` names the adapter in errors. Last steps get `RAW_EPISODE` if rewards are transformed."""

    def __init__(self, env: Env, user: str, always_raw: bool = False) -> None:
        require_env(env, user)
        require_one_world(env.spec, user)
        self.env = Monitor(on_host(env))
        self.spec = spec = self.env.spec
        # Copies, since seeding a space changes it.
        self.observation_spaces = {agent: deepcopy(spec.observation_space_of(agent)) for agent in spec.agents}
        self.action_spaces = {agent: _own_actions(spec, agent) for agent in spec.agents}
        self.acting: list[str] = []
        self.is_over = True
        self.paid: dict[str, float] = {}
        """What the latest call paid, ahead of the agents' own turns. It is empty where that is not known."""
        self._rows = {agent: row for row, agent in enumerate(spec.agents)}
        self._seen = {agent: Layout("observation", own) for agent, own in self.observation_spaces.items()}
        self._checks = {
            agent: ActionCheck(Spec(num_envs=1, observation_space=own, action_space=own))
            for agent, own in self.action_spaces.items()
        }
        self._taken = Layout("action", spec.action_space)
        self._always_raw, self._is_transformed = always_raw, changes_rewards(env)
        self._latest: Step | None = None

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> dict[str, Turn]:
        """An episode that is over before anyone can act is passed over."""
        turns, rounds = self._play_on(self.env.reset(seed=seed, options=options)), 0
        while self.is_over:
            require_progress(rounds := rounds + 1, np.ones(1, bool))
            turns = self._play_on(self.env.reset(options=options))
        return turns

    def step(self, actions: Mapping[str, Tree]) -> dict[str, Turn]:
        """Only the actions of the acting agents are read."""
        self.require_live()
        if not isinstance(actions, Mapping):
            raise UsageError(f"actions must be a dict keyed by agent, not {type(actions).__name__}")
        for agent in actions.keys() - self._rows.keys():
            raise unknown("agent", str(agent), self.spec.agents)
        batch = self._taken.build(self._taken.zeros(self.spec.rows))
        for agent in self.acting:
            if agent not in actions:
                raise UsageError(f"{agent} is to act, but there are actions only for {list(actions)}")
            own = self.check(agent, actions[agent])
            for leaf in self._checks[agent].layout.leaves:
                leaf.pick(batch)[(self._rows[agent], *map(slice, leaf.shape))] = leaf.pick(own)
        return self._play_on(self.env.step(batch))

    def check(self, agent: str, action: Tree) -> Tree:
        """A copy of an acting agent's action, if it is in its own space and legal."""
        check, legal = self._checks[agent], self.legal(agent)
        try:
            arrays = check(as_one_row(check.layout, action), None, None if legal is None else legal[None])
        except UsageError as error:
            raise UsageError(f"{agent}: {str(error).removeprefix('world 0: ')}") from None
        return check.layout.build([array[0] for array in arrays])

    def observe(self, agent: str) -> Tree:
        """A new copy of what the agent saw at its latest turn, or zeros before one."""
        row = self._row(agent)
        return take_row(self._seen[agent], self._require_reset().observation, row)

    def legal(self, agent: str) -> Array | None:
        """Its own mask, where there is one. It is all true unless the agent is acting."""
        row, legal = self._row(agent), self._require_reset().legal
        if legal is None:
            return None
        own, wide = self.action_spaces[agent], self._taken.leaves[0].space
        mask: Array = legal[row, own.start - wide.start :][: own.n].copy()
        return mask

    def require_live(self) -> None:
        self._require_reset()
        if self.is_over:
            raise UsageError("the episode is over: call reset() first")

    def _require_reset(self) -> Step:
        if self._latest is None:
            raise UsageError("no episode has begun: call reset() first")
        return self._latest

    def _row(self, agent: str) -> int:
        if agent not in self._rows:
            raise unknown("agent", str(agent), self.spec.agents)
        return self._rows[agent]

    def _play_on(self, step: Step) -> dict[str, Turn]:
        """Until someone is to act, or the world is over. To these learners, a world without agents is."""
        turns = self._take(step)
        while not (self.acting or self.is_over):
            later = self._take(self.env.step(self._taken.build(self._taken.zeros(self.spec.rows))))
            for agent in later.keys() & turns.keys():
                old, new = turns[agent], later[agent]
                if old.is_last:
                    raise SimulatorError(f"{agent} left and came back before anyone had acted")
                later[agent] = new._replace(reward=old.reward + new.reward, first=old.first)
            turns |= later
        return turns

    def _take(self, step: Step) -> dict[str, Turn]:
        agents, info = self.spec.agents, dict(step.info)
        self._latest, self.is_over = step, bool(step.world_done[0])
        self.acting = [agents[row] for row in np.flatnonzero(step.acting)]
        self._is_transformed = self._is_transformed or not np.array_equal(step.reward, step.raw_reward)
        paid, _ = info.pop(MOVE_REWARD, None), info.pop(f"_{MOVE_REWARD}", None)
        self.paid = (
            {} if paid is None or self._is_transformed else dict(zip(agents, paid.tolist(), strict=True))
        )
        for agent in agents if self.spec.masked else ():
            self.action_spaces[agent].legal = self.legal(agent)
        parts = (part.tolist() for part in (step.reward, step.first, step.terminated, step.truncated))
        rows = list(map(Turn, *parts, plain_infos(info, len(agents))))
        turns = {agents[row]: rows[row] for row in np.flatnonzero(step.valid)}
        ended = np.flatnonzero(step.terminated | step.truncated)
        if len(ended) and (self._always_raw or self._is_transformed):
            last = self.env.last
            for row in ended:
                if not rows[row].info.get(CRASH_REASON):
                    rows[row].info[RAW_EPISODE] = {
                        "r": float(last["return"][row]),
                        "l": int(last["length"][row]),
                    }
        return turns


def _own_actions(spec: Spec, agent: str) -> Any:
    own: Any = spec.action_space_of(agent)
    return LegalDiscrete(own.n, start=own.start, dtype=own.dtype) if spec.masked else deepcopy(own)
