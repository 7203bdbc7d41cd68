"""The adapter for each Gymnasium env, with those of the packages that depart from Gymnasium's rules."""

from __future__ import annotations

from typing import Any

import numpy as np

from gymbal.sources._common.adapter import World
from gymbal.sources._common.game import Game
from gymbal.sources._common.introspection import is_a
from gymbal.sources._common.options import Options
from gymbal.sources._common.seeding import IsolatedGenerators, fit_seed
from gymbal.sources.gymnasium.single import GymnasiumWorld
from gymbal.sources.robosuite import GymWrapperWorld


def adapt(simulator: Any, options: Options) -> World | Game:
    if is_a(simulator, "highway_env.envs.common.abstract:MultiAgentWrapper"):
        options.require_only()
        return _HighwayGame(simulator)
    return adapt_world(simulator)


def adapt_world(env: Any) -> World:
    """The adapter of an env of one agent, under any wrappers."""
    if is_a(env.unwrapped, "metaworld.sawyer_xyz_env:SawyerXYZEnv"):
        return _MetaWorld(env)
    if is_a(env.unwrapped, "gym_aloha.env:AlohaEnv"):
        return _AlohaWorld(env)
    if is_a(env.unwrapped, "robosuite.environments.base:MujocoEnv"):
        return GymWrapperWorld(env)
    return GymnasiumWorld(env)


class _MetaWorld(GymnasiumWorld):
    """The adapter of a Meta-World task, whose reset ignores its seed and may draw from `np.random`."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._generators = IsolatedGenerators()

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        if seed is not None:
            self.unwrapped.seed(seed)
            self._generators.seed(fit_seed(seed))
        return self._generators.run(super().reset, seed, options)


class _AlohaWorld(GymnasiumWorld):
    """The adapter of a gym-aloha task. It seeds every episode, which would otherwise take new entropy."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._seeds = np.random.default_rng()

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        if seed is None:
            return super().reset(int(self._seeds.integers(2**32)), options)
        self._seeds = np.random.default_rng(seed)
        return super().reset(fit_seed(seed), options)


class _HighwayGame(Game):
    """The adapter of highway-env's `MultiAgentWrapper`, whose tuples have an entry for each vehicle."""

    unsaved = (*Game.unsaved, "render")

    def __init__(self, env: Any) -> None:
        world, names = GymnasiumWorld(env), {n: f"vehicle_{n}" for n in range(len(env.action_space))}
        facts: dict[str, Any] = {
            "max_episode_steps": world.spec.max_episode_steps,
            "render_fps": world.spec.render_fps,
        }
        super().__init__(env, names, env.observation_space, env.action_space, **facts)
        vars(self)["render"] = world.render
        self._latest: dict[int, Any] = {}
        """Each vehicle's latest action. The env wants one also for a vehicle that has left."""

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> None:
        observations, info = self.env.reset(seed=seed, options=options)
        for vehicle, observation in enumerate(observations):
            self.emit(vehicle, observation, info=info)

    def _step(self, actions: dict[Any, Any]) -> None:
        self._latest |= actions
        observations, rewards, terminated, truncated, info = self.env.step(tuple(self._latest.values()))
        self.add_rewards({vehicle: rewards[vehicle] for vehicle in actions})
        for vehicle in actions:
            self.emit(vehicle, observations[vehicle], terminated[vehicle], truncated, info=info)
