"""Conversions between an Env's arrays and the tensors of TorchRL and rsl-rl."""

from __future__ import annotations

from typing import Any

from gymbal.arrays.backend import Tensor, is_jax_device
from gymbal.arrays.convert import to_device, to_numpy, to_tensor
from gymbal.arrays.tree import Tree, map_tree
from gymbal.core.env import Env, require_env
from gymbal.wrappers.convert import ToTorch


def learner_device(env: Env, device: Any) -> Any:
    """The torch device of a learner's tensors: by default the env's own, or the CPU."""
    own = env.spec.device or "cpu"
    if is_jax_device(own):
        own = f"cuda:{env.spec.device.local_hardware_id}" if env.spec.device.platform == "gpu" else "cpu"
    return ToTorch(env, own if device is None else device).spec.device


def without_jax(env: Env, device: Any, user: str) -> Env:
    """`env`, with tensors on the learner's device in place of any JAX arrays."""
    require_env(env, user)
    return ToTorch(env, learner_device(env, device)) if is_jax_device(env.spec.device) else env


def to_float32(x: Tensor, device: Any) -> Tensor:
    """`x` as a float32 tensor on `device`. It is cast first, since the device may have no float64."""
    return to_device(to_tensor(x).float(), device)


def to_actions(actions: Tree, env: Env) -> Tree:
    """A learner's tensors, as `env` takes them."""
    if env.spec.device is None:
        return map_tree(to_numpy, actions)
    return map_tree(lambda x: to_device(x, env.spec.device).detach(), actions)
