"""One world as dicts keyed by agent, each in its own spaces."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info
from gymbal.arrays.masks import false_like
from gymbal.arrays.tree import Tree
from gymbal.batch.actions import ActionCheck
from gymbal.batch.layout import Layout
from gymbal.core.arguments import ResetOptions
from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError, require_known, unknown
from gymbal.core.pending_reward import PendingReward
from gymbal.core.spec import Spec
from gymbal.core.step import MOVE_REWARD, Step
from gymbal.trainers._common.choices import choice_counts, legal_space
from gymbal.trainers._common.guard import Guard
from gymbal.trainers._common.indexing import as_one_row, take_row
from gymbal.trainers._common.infos import RAW_EPISODE, is_reward_changed, plain_infos, set_aside
from gymbal.trainers._common.refusals import require_one_world
from gymbal.trainers._common.skipping import SkipEmptyEpisodes, SkipIdleSteps
from gymbal.wrappers.convert import on_host


class AgentStep(NamedTuple):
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
    """One world, whose steps and actions are dicts by agent. RLlib's and PettingZoo's adapters build on it.

    `user` names the adapter in errors. Last steps get `RAW_EPISODE` if rewards are changed, or `always_raw`.
    `first_reward` says which first steps' rewards are held, to join the agent's next step.
    """

    def __init__(
        self,
        env: Env,
        user: str,
        first_reward: Literal["shown", "held at reset", "held"],
        always_raw: bool = False,
    ) -> None:
        require_env(env, user)
        require_one_world(env.spec, user)
        self.env = SkipEmptyEpisodes(SkipIdleSteps(on_host(env)))
        self.spec = spec = self.env.spec
        self.guard = Guard(env)
        # Copies, since seeding a space changes it.
        self.observation_spaces = {agent: deepcopy(spec.observation_space_of(agent)) for agent in spec.agents}
        copy_space: Callable[[Any], Any] = legal_space if spec.masked else deepcopy
        self.action_spaces = {agent: copy_space(spec.action_space_of(agent)) for agent in spec.agents}
        self.acting: list[str] = []
        self.is_over = True
        self.move_rewards: dict[str, float] = {}
        """What the latest call paid, ahead of the agents' own turns. It is empty where that is not known."""
        self._rows = {agent: row for row, agent in enumerate(spec.agents)}
        self._observations = {
            agent: Layout("observation", own) for agent, own in self.observation_spaces.items()
        }
        self._checks = {
            agent: ActionCheck(Spec(num_envs=1, observation_space=own, action_space=own))
            for agent, own in self.action_spaces.items()
        }
        self._actions = Layout("action", spec.action_space)
        self._always_raw, self._is_transformed = always_raw, "reward" in spec.changed_keys
        self._first_reward, self._pending = first_reward, PendingReward(spec.rows)
        self._latest: Step | None = None
        self._returns, self._lengths = np.zeros(spec.rows), np.zeros(spec.rows, int)

    def reset(self, seed: int | None, options: ResetOptions) -> dict[str, AgentStep]:
        """Start an episode. One that is over before anyone can act is passed over."""
        return self._split(self.env.reset(seed=seed, options=options), self._first_reward != "shown")

    def step(self, actions: Mapping[str, Tree]) -> dict[str, AgentStep]:
        """Move the world. Only the actions of the acting agents are read."""
        self.require_live()
        if not isinstance(actions, Mapping):
            raise UsageError(f"actions must be a dict keyed by agent, not {type(actions).__name__}")
        require_known("agent", actions.keys() - self._rows.keys(), self.spec.agents)
        batch = self._actions.build(self._actions.zeros(self.spec.rows))
        for agent in self.acting:
            if agent not in actions:
                raise UsageError(f"{agent} is to act, but there are actions only for {list(actions)}")
            own = self.check(agent, actions[agent])
            for leaf in self._checks[agent].layout.leaves:
                leaf.pick(batch)[(self._rows[agent], *map(slice, leaf.shape))] = leaf.pick(own)
        return self._split(self.env.step(batch), self._first_reward == "held")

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
        row = self.row(agent)
        return take_row(self._observations[agent], self._require_reset().observation, row)

    def legal(self, agent: str) -> Array | None:
        """The agent's mask without padding, if the env has masks. It is all true unless the agent acts."""
        row, legal = self.row(agent), self._require_reset().legal
        if legal is None or self.spec.agent_action_spaces is None:
            return None if legal is None else legal[row].copy()
        mask: Array = legal[row, _own_columns(self.action_spaces[agent], self.spec.action_space)]
        return mask

    def require_live(self) -> None:
        self._require_reset()
        if self.is_over:
            raise UsageError("the episode is over: call reset() first")

    def _require_reset(self) -> Step:
        if self._latest is None:
            raise UsageError("no episode has begun: call reset() first")
        return self._latest

    def row(self, agent: str) -> int:
        if agent not in self._rows:
            raise unknown("agent", str(agent), self.spec.agents)
        return self._rows[agent]

    def _split(self, step: Step, holds_first_reward: bool) -> dict[str, AgentStep]:
        """Take note of a Step, and give its valid rows by agent."""
        agents, info = self.spec.agents, dict(step.info)
        self._latest, self.is_over = step, bool(step.world_done[0])
        self.acting = [agents[row] for row in np.flatnonzero(step.acting)]
        self._is_transformed = self._is_transformed or is_reward_changed(step)
        self.move_rewards = {}
        if len(agents) > 1 and step.move_reward is not None:
            del info[MOVE_REWARD]
            info.pop(f"_{MOVE_REWARD}", None)
            if not self._is_transformed:
                self.move_rewards = dict(zip(agents, step.move_reward.tolist(), strict=True))
        if self.spec.masked:
            for agent in agents:
                self.action_spaces[agent].legal = self.legal(agent)
        self._returns = np.where(step.first, 0, self._returns) + step.raw_reward
        self._lengths = np.where(step.first, 0, self._lengths + step.valid)
        infos = plain_infos(set_aside(info, [RAW_EPISODE]), len(agents))
        if self._always_raw or self._is_transformed:
            for row in np.flatnonzero((step.terminated | step.truncated) & ~step.crashed):
                infos[row][RAW_EPISODE] = {"r": float(self._returns[row]), "l": int(self._lengths[row])}
        reward, _ = self._pending.settle(
            step if holds_first_reward else replace(step, first=false_like(step.first))
        )
        parts = (part.tolist() for part in (reward, step.first, step.terminated, step.truncated))
        rows = list(map(AgentStep, *parts, infos))
        return {agents[row]: rows[row] for row in np.flatnonzero(step.valid)}


def _own_columns(own: Any, padded: Any) -> Array:
    """The columns of the padded action space's mask that are the choices of an agent's own space."""
    counts = choice_counts(padded)
    column_of_zero = counts.cumsum().reshape(counts.shape) - counts - padded.start
    firsts = np.asarray(column_of_zero)[tuple(map(slice, own.shape))] + own.start
    pairs = zip(np.ravel(firsts), choice_counts(own).flat, strict=True)
    return np.concatenate([first + np.arange(count) for first, count in pairs])
