"""ManiSkill: one simulator for each world on a CPU, or one for all on a GPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from gymbal._utils.copying import copy_containers
from gymbal.arrays.convert import to_numpy
from gymbal.arrays.info import Info
from gymbal.arrays.tree import map_tree
from gymbal.core.env import Env
from gymbal.core.errors import UsageError, import_extra, unknown
from gymbal.sources._common.introspection import layers_of
from gymbal.sources._common.options import BatchedFactory, Maker, Options
from gymbal.sources._common.seeding import fit_seed
from gymbal.sources._common.timing import step_limit
from gymbal.sources.gymnasium.single import GymnasiumWorld
from gymbal.sources.maniskill.batch import ManiSkillBatch
from gymbal.sources.maniskill.facts import describe, frames, refuse_env_idx


def find(name: str, kwargs: Mapping[str, Any]) -> Maker | BatchedFactory:
    if "num_envs" in kwargs:
        raise UsageError("give num_envs to make, not in env_kwargs")
    has_gpu = import_extra("torch", "maniskill").cuda.is_available()
    backend = str(kwargs.get("sim_backend", "auto"))
    single = partial(_make, name, kwargs, 1)
    if "cpu" in backend or (backend == "auto" and not has_gpu):
        return single
    # ManiSkill would put one world on the CPU, after which SAPIEN refuses the GPU in this process.
    on_gpu = {**kwargs, "sim_backend": "physx_cuda" if backend == "auto" else backend}
    return BatchedFactory(partial(_make, name, on_gpu))


def adapt(simulator: Any, options: Options) -> GymnasiumWorld | Env:
    from mani_skill.utils.wrappers.gymnasium import CPUGymWrapper
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    if any(isinstance(layer, CPUGymWrapper) for layer in layers_of(simulator)):
        return _Plain(simulator)
    options.require_only()
    env, ignores_terminations = simulator, False
    if isinstance(simulator, gymnasium.vector.VectorEnv):
        # ManiSkillVectorEnv only adds autoreset and metrics, which gymbal has itself. So it is bypassed.
        if (type(env).step, type(env).reset) != (ManiSkillVectorEnv.step, ManiSkillVectorEnv.reset):
            raise UsageError(
                f"{type(env).__name__} changes the steps of a ManiSkillVectorEnv, which gymbal would bypass: "
                "wrap the raw env instead, or use a pipeline"
            )
        env, ignores_terminations = env._env, env.ignore_terminations
    is_single = env.unwrapped.num_envs == 1 and env.unwrapped.device.type == "cpu"
    return (_World if is_single else ManiSkillBatch)(env, ignores_terminations)


def _make(name: str, kwargs: Mapping[str, Any], num_envs: int) -> Any:
    import_extra("mani_skill.envs", "maniskill", "mani-skill")
    from mani_skill.utils.registration import REGISTERED_ENVS
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    if name not in REGISTERED_ENVS:
        raise unknown("id", f"maniskill:{name}", [f"maniskill:{known}" for known in REGISTERED_ENVS])
    arguments = {"render_mode": "rgb_array", **copy_containers(dict(kwargs))}
    ignores_terminations = arguments.pop("ignore_terminations", False)
    try:
        env = gymnasium.make(name, num_envs=num_envs, **arguments)
    except (TypeError, NotImplementedError) as error:
        raise UsageError(f"cannot make {name}: {error}") from error
    except RuntimeError as error:
        if "vk::" not in str(error) and "rendering device" not in str(error):
            raise
        raise UsageError(
            f"ManiSkill needs a Vulkan driver ({error}): without a GPU, install Mesa's lavapipe, "
            "and name it in VK_ICD_FILENAMES"
        ) from error
    return ManiSkillVectorEnv(env, ignore_terminations=True) if ignores_terminations else env


class _Plain(GymnasiumWorld):
    """The adapter of one world that gives NumPy arrays without a batch axis."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.spec, self._is_seeded = replace(self.spec, max_episode_steps=step_limit(layers_of(env))), False
        # Without this, only a seeded reset is repeatable, and the others draw from torch's global generator.
        env.unwrapped._enhanced_determinism = True

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        refuse_env_idx(options)
        if seed is None and not self._is_seeded:  # every simulator starts from the same seed
            seed = int(np.random.default_rng().integers(2**31))
        self._is_seeded = True
        return self.env.reset(seed=None if seed is None else fit_seed(seed), options=options)


class _World(_Plain):
    """The adapter of one world of tensors. It gives NumPy, so that it can be one of many and in a worker.

    `make` turns the batch into tensors again.
    """

    def __init__(self, env: Any, ignores_terminations: bool) -> None:
        super().__init__(env)
        self.spec = describe(env, device="cpu")
        self._ignores_terminations = ignores_terminations

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        observation, info = super().reset(seed, options)
        return map_tree(_only_row, observation), _plain(info)

    def render(self) -> Any:
        return frames(self.env)[0]

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        ends = bool(terminated) and not self._ignores_terminations, bool(truncated)
        return map_tree(_only_row, observation), float(reward), *ends, _plain(info)


def _only_row(x: Any) -> Any:
    return to_numpy(x)[0] if getattr(x, "ndim", 0) else to_numpy(x)


def _plain(info: Info) -> Info:
    """One world's info, with Python's own numbers, which are the quickest to batch."""
    return {
        k: x.item() if getattr(x, "shape", 0) == (1,) else map_tree(_only_row, x) for k, x in info.items()
    }
