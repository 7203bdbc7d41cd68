"""ManiSkill without a Vulkan driver, and a batch of many worlds that follows its source."""

import gymnasium
import mani_skill.envs  # noqa: F401
import numpy as np
import sapien
import torch
from gymnasium.spaces import Box, Dict
from mani_skill.envs.sapien_env import BaseEnv
from mani_skill.utils.registration import TimeLimitWrapper
from sapien.wrapper.actor_builder import ActorBuilder

NO_RENDERER = {"render_backend": "none"}


def disable_visuals():
    """Tasks make materials and visuals even with no renderer."""
    sapien.render.RenderMaterial = lambda *_, **__: None
    for name in dir(ActorBuilder):
        if name.startswith("add_") and "visual" in name:
            setattr(ActorBuilder, name, lambda self, *_, **__: self)


def pick_cube(**kwargs):
    disable_visuals()
    return gymnasium.make("PickCube-v1", **NO_RENDERER, **kwargs)


def stand_still(step):
    return torch.zeros(len(step.acting), 8)


class Sliders(BaseEnv):
    """Each starts between 0 and 1, and succeeds while it is past 2. It is paid its place.

    As in BaseEnv, all worlds move at each step, a partial reset goes by `env_idx` and draws from torch's
    global generator, and its tensors are reused.
    """

    single_observation_space = Dict(place=Box(-np.inf, np.inf, (1,)), rgb=Box(0, 255, (2, 2, 3), np.uint8))
    single_action_space = action_space = Box(-1, 1, (1,))
    observation_space, control_freq, reconfiguration_freq = single_observation_space, 20, 0

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.device, self.render_mode = num_envs, torch.device(device), None
        self._elapsed_steps = torch.zeros(num_envs, dtype=torch.int32, device=device)
        self.place, self.resets = torch.zeros(num_envs, 1, device=device), []

    def reset(self, seed=None, options=None):
        env_idx = (options or {}).get("env_idx", torch.arange(self.num_envs, device=self.device))
        self.resets.append(env_idx)
        with torch.random.fork_rng(enabled=seed is not None):
            if seed is not None:
                torch.manual_seed(seed[0])
            self.place[env_idx] = torch.rand(len(env_idx), 1, device=self.device)
        self._elapsed_steps.index_fill_(0, env_idx, 0)
        observation, info = self._observe()
        return observation, info | {"reconfigure": False}

    def step(self, action):
        self.place += action
        self._elapsed_steps += 1
        observation, info = self._observe()
        return observation, self.place[:, 0], info["success"].clone(), torch.zeros_like(info["success"]), info

    def render_rgb_array(self):
        return (10 * self._elapsed_steps).to(torch.uint8).reshape(-1, 1, 1, 1).expand(-1, 16, 16, 3)

    def close(self):
        pass

    def _observe(self):
        observation = {"place": self.place, "rgb": self.render_rgb_array()[:, :2, :2]}
        return observation, {"elapsed_steps": self._elapsed_steps, "success": self.place[:, 0] > 2}


def sliders(num_envs=3, device="cpu", limit=4):
    return TimeLimitWrapper(Sliders(num_envs, device), limit)
