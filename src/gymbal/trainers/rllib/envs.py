"""The envs that RLlib's runners step: Gymnasium's envs for one agent, and a MultiAgentEnv for several."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info
from gymbal.arrays.tree import Tree
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper
from gymbal.trainers._common.agent_dict import AgentDictEnv, AgentStep
from gymbal.trainers._common.attributes import describe_rendering
from gymbal.trainers._common.infos import free_name
from gymbal.trainers._common.refusals import declares_mask, require_all_legal
from gymbal.trainers.gymnasium.single import GymbalEnv
from gymbal.trainers.gymnasium.vector import GymbalVectorEnv, can_sit_out
from gymbal.wrappers.convert import on_host

_USER = "to_rllib"


def adapt(
    env: Env, is_vector: bool, masked: bool, is_dict: dict[tuple[str, ...], bool]
) -> gymnasium.Env[Any, Any] | GymbalVectorEnv:
    """The env that an env runner steps. Its envs share `is_dict`, the kind of each entry of info."""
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
    if not can_sit_out(spec):
        raise UsageError(
            "RLlib lets a finished world sit out one step, but these worlds cannot pause: leave "
            "gym_env_vectorize_mode as it is, or give gymbal.make the id of the single env"
        )
    if spec.masked:
        env = _Masked(on_host(env), masked)
    # RLlib assumes next-step mode without a check. A lone agent ends with its world, so nothing is padded.
    mode = AutoresetMode.NEXT_STEP if is_vector else AutoresetMode.DISABLED
    vector = GymbalVectorEnv(env, mode, _USER, "pad", always_raw=True)
    return vector if is_vector else _StackableEnv(vector, is_dict)


class GymbalMultiAgentEnv(MultiAgentEnv):  # type: ignore[misc]
    """A `MultiAgentEnv` of one world. An agent is in the dicts of only those steps at which it is valid."""

    def __init__(self, env: Env, masked: bool) -> None:
        self._world = world = AgentDictEnv(env, _USER, first_reward="held", always_raw=True)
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
        with self._world.guard.call(resets_all=True):
            steps = self._world.reset(seed, options)
            super().reset(seed=seed)
            self._playing: set[str] = set()
            self._held: dict[str, AgentStep] = {}
            self._has_terminated = False
            observations, *_, infos = self._report(steps)
            return observations, infos

    def step(self, action_dict: Mapping[str, Tree]) -> tuple[dict[str, Any], ...]:
        with self._world.guard.call():
            steps = self._held | self._world.step(action_dict)
            self._held = {}
            leaving = {agent for agent, step in steps.items() if step.is_last}
            if self._playing <= leaving and not self._world.is_over:
                # RLlib would end the episode with the last agent that it knows, though a new one has come.
                self._held = {agent: steps.pop(agent) for agent in sorted(self._playing)}
            return self._report(steps)

    def render(self) -> Array:
        return self._world.env.render()

    def close(self) -> None:
        self._world.env.close()

    def _report(self, given: dict[str, AgentStep]) -> tuple[dict[str, Any], ...]:
        # An episode without an action has nothing to learn from.
        steps = {agent: step for agent, step in given.items() if not (step.first and step.is_last)}
        rewards = {agent: step.reward for agent, step in steps.items()}
        self._playing.update(steps)
        # RLlib's checker wants an agent listed at its last step too.
        self.agents = [agent for agent in self.possible_agents if agent in self._playing]
        self._playing -= {agent for agent, step in steps.items() if step.is_last}
        observations = {agent: self._observe(agent) for agent in steps}
        return observations, rewards, *self._flags(steps), {agent: step.info for agent, step in steps.items()}

    def _flags(self, steps: dict[str, AgentStep]) -> tuple[dict[str, bool], dict[str, bool]]:
        terminated = {agent: step.terminated for agent, step in steps.items()}
        truncated = {agent: step.truncated for agent, step in steps.items()}
        self._has_terminated |= any(terminated.values())
        is_over = self._world.is_over
        is_cut = is_over and not all(terminated.values())
        if is_cut and self._has_terminated:
            # Once every agent has a flag of its own, and one has terminated, RLlib terminates them all, and
            # bootstraps none. So here `__all__` alone truncates the others.
            truncated = {agent: flag for agent, flag in truncated.items() if terminated[agent]}
        return terminated | {"__all__": is_over and not is_cut}, truncated | {"__all__": is_cut}

    def _observe(self, agent: str) -> Tree:
        return _with_mask(self._world.observe(agent), self._world.legal(agent), self._is_masked)


class _StackableEnv(GymbalEnv):
    """A single env whose info passes unharmed through the `SyncVectorEnv` that RLlib puts around it."""

    def __init__(self, vector: GymbalVectorEnv, is_dict: dict[tuple[str, ...], bool]) -> None:
        super().__init__(vector)
        self._is_dict = is_dict

    def _own_info(self, info: Info) -> Info:
        return self._stackable(super()._own_info(info), ())

    def _stackable(self, info: Info, path: tuple[str, ...]) -> Info:
        """One entry cannot be a dict in some envs only, so the kind that came second is set aside."""
        stackable = _ObjectColumns()
        for name, value in info.items():
            is_dict = isinstance(value, dict)
            new = (
                name if self._is_dict.setdefault((*path, name), is_dict) == is_dict else free_name(name, info)
            )
            stackable[new] = self._stackable(value, (*path, new)) if is_dict else value
        return stackable


class _ObjectColumns(dict[str, Any]):
    """An info that lists None before each value, so that `SyncVectorEnv` stacks the values as objects.

    It would stack them in the dtype and shape of the first env's, and so round some and fail on others.
    """

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        for name, value in super().items():
            if not isinstance(value, dict):
                yield name, None
            yield name, value


class _Masked(Wrapper):
    """A wrapper that puts the mask into the observation if `shows`, and else refuses one that binds."""

    def __init__(self, env: Env, shows: bool) -> None:
        super().__init__(env)
        self._shows = shows
        if shows:
            space = _masked_space(env.spec.observation_space, env.spec.action_space)
            self.spec = replace(env.spec, observation_space=space, agent_observation_spaces=None)

    def on_step(self, step: Step) -> Step:
        return replace(step, observation=_with_mask(step.observation, step.legal, self._shows))


def _masked_space(observations: spaces.Space[Any], actions: spaces.Space[Any]) -> spaces.Dict:
    mask = spaces.Box(0, 1, (spaces.flatdim(actions),), np.float32)
    return spaces.Dict({"action_mask": mask, "observations": observations})


def _with_mask(observation: Tree, legal: Array | None, masked: bool) -> Tree:
    if masked and legal is not None:
        return {"action_mask": legal.astype(np.float32), "observations": observation}
    require_all_legal(legal, _USER, "pass masked=True, and use an RLModule that reads `action_mask`")
    return observation
