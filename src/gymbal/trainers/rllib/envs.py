"""What RLlib's env runners step: Gymnasium's envs for one agent, and a MultiAgentEnv for several."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from gymbal.arrays.backend import Array
from gymbal.arrays.tree import Tree
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.step import Info, Step
from gymbal.core.wrapper import Wrapper
from gymbal.trainers._common.agent_dict import AgentDictEnv, Turn
from gymbal.trainers._common.attributes import describe_rendering
from gymbal.trainers._common.refusals import declares_mask, require_all_legal
from gymbal.trainers.gymnasium.single import GymbalEnv
from gymbal.trainers.gymnasium.vector import GymbalVectorEnv, can_sit_out
from gymbal.wrappers.convert import on_host

_USER = "to_rllib"


def adapt(env: Env, is_vector: bool, masked: bool) -> Any:
    spec = env.spec
    if masked and not spec.masked:
        raise UsageError("masked=True needs an env with a `legal` mask, and this one has none")
    masked = masked or declares_mask(spec)
    if len(spec.agents) > 1:
        if is_vector:
            raise UsageError(
                "RLlib has no vector env of several agents: leave gym_env_vectorize_mode as it is"
            )
        return GymbalMultiAgentEnv(env, masked)
    if not can_sit_out(env):
        raise UsageError(
            "RLlib lets a finished world sit out one step, but these worlds cannot pause: leave "
            "gym_env_vectorize_mode as it is, or give gymbal.make the id of the single env"
        )
    if spec.masked:
        env = _Masked(on_host(env), masked)
    # RLlib assumes next-step mode without a check. A lone agent ends with its world, so nothing is padded.
    mode = AutoresetMode.NEXT_STEP if is_vector else AutoresetMode.DISABLED
    vector = GymbalVectorEnv(env, mode, _USER, "pad", always_raw=True)
    return vector if is_vector else GymbalEnv(vector)


class GymbalMultiAgentEnv(MultiAgentEnv):  # type: ignore[misc]
    """An agent is in the dicts of the steps at which it has a turn."""

    def __init__(self, env: Env, masked: bool) -> None:
        self._world = world = AgentDictEnv(env, _USER, always_raw=True)
        self._is_masked = masked
        self.possible_agents, self.agents = list(env.spec.agents), list(env.spec.agents)
        self.action_spaces = world.action_spaces
        self.observation_spaces = {
            agent: _masked_space(own, self.action_spaces[agent]) if masked else own
            for agent, own in world.observation_spaces.items()
        }
        self.observation_space = spaces.Dict(self.observation_spaces)
        self.action_space = spaces.Dict(self.action_spaces)
        self.render_mode, self.metadata = describe_rendering(env)
        super().__init__()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Tree], dict[str, Info]]:
        turns = self._world.reset(seed, options)
        super().reset(seed=seed)
        self._playing: set[str] = set()
        self._owed: dict[str, float] = {}
        """What first steps paid. RLlib would learn nothing from it there."""
        self._held: dict[str, Turn] = {}
        self._has_terminated = False
        observations, *_, infos = self._report(turns)
        return observations, infos

    def step(self, action_dict: Mapping[str, Tree]) -> tuple[dict[str, Any], ...]:
        turns = self._world.step(action_dict)
        turns, self._held = self._held | turns, {}
        leaving = {agent for agent, turn in turns.items() if turn.is_last}
        if self._playing <= leaving and not self._world.is_over:
            # RLlib would end the episode with the last agent that it knows, though a new one has come.
            self._held = {agent: turns.pop(agent) for agent in sorted(self._playing)}
        return self._report(turns)

    def render(self) -> Array:
        return self._world.env.render()

    def close(self) -> None:
        self._world.env.close()

    def _report(self, given: dict[str, Turn]) -> tuple[dict[str, Any], ...]:
        # An episode without an action has nothing to learn from.
        turns = {agent: turn for agent, turn in given.items() if not (turn.first and turn.is_last)}
        rewards = {}
        for agent, turn in turns.items():
            rewards[agent] = 0.0 if turn.first else turn.reward + self._owed.pop(agent, 0.0)
            if turn.first:
                self._owed[agent] = turn.reward
        self._playing.update(turns)
        # RLlib's checker wants an agent listed at its last step too.
        self.agents = [agent for agent in self.possible_agents if agent in self._playing]
        self._playing -= {agent for agent, turn in turns.items() if turn.is_last}
        observations = {agent: self._observe(agent) for agent in turns}
        return observations, rewards, *self._flags(turns), {agent: turn.info for agent, turn in turns.items()}

    def _flags(self, turns: dict[str, Turn]) -> tuple[dict[str, bool], dict[str, bool]]:
        terminated = {agent: turn.terminated for agent, turn in turns.items()}
        truncated = {agent: turn.truncated for agent, turn in turns.items()}
        self._has_terminated |= any(terminated.values())
        is_over = self._world.is_over
        is_cut = is_over and not all(terminated.values())
        if is_cut and self._has_terminated:
            # Once every agent has a flag of its own, and one has terminated, RLlib terminates them all, and
            # bootstraps none. So here `__all__` alone truncates the others.
            truncated = {agent: flag for agent, flag in truncated.items() if terminated[agent]}
        return terminated | {"__all__": is_over and not is_cut}, truncated | {"__all__": is_cut}

    def _observe(self, agent: str) -> Tree:
        return _show(self._world.observe(agent), self._world.legal(agent), self._is_masked)


class _Masked(Wrapper):
    """With `shows`, the mask goes into the observation. Without, it must rule nothing out."""

    def __init__(self, env: Env, shows: bool) -> None:
        super().__init__(env)
        self._shows = shows
        if shows:
            space = _masked_space(env.spec.observation_space, env.spec.action_space)
            self.spec = replace(env.spec, observation_space=space, agent_observation_spaces=None)

    def reset(self, **arguments: Any) -> Step:
        return self._show(self.env.reset(**arguments))

    def step(self, actions: Tree, **arguments: Any) -> Step:
        return self._show(self.env.step(actions, **arguments))

    def _show(self, step: Step) -> Step:
        return replace(step, observation=_show(step.observation, step.legal, self._shows))


def _masked_space(seen: spaces.Space[Any], taken: Any) -> spaces.Dict:
    return spaces.Dict({"action_mask": spaces.Box(0, 1, (taken.n,), np.float32), "observations": seen})


def _show(observation: Tree, legal: Array | None, masked: bool) -> Tree:
    if masked and legal is not None:
        return {"action_mask": legal.astype(np.float32), "observations": observation}
    require_all_legal(legal, _USER, "pass masked=True, and use an RLModule that reads `action_mask`")
    return observation
