"""What the learners that take torch tensors share: rows abreast, which stay on their device."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array, Tensor
from gymbal.arrays.convert import to_device, to_numpy
from gymbal.arrays.tree import Tree, map_tree
from gymbal.core.arguments import Seed, check_where
from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError, import_extra
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper
from gymbal.trainers._common.dense_rows import Dead, DenseRows, Episodes, require_no_turns
from gymbal.wrappers.convert import ToTorch
from gymbal.wrappers.monitor import Monitor


def as_dense(env: Env, user: str, dead: Dead, device: Any) -> tuple[DenseRows | DeviceAbreast, Any]:
    """`env` with its rows abreast, and the device of the learner's tensors: by default the env's own."""
    require_env(env, user)
    require_no_turns(env.spec, user, dead)
    place = ToTorch(env, (env.spec.device or "cpu") if device is None else device).spec.device
    if type(env) is ToTorch and env.env.spec.device is None:  # its numbers are on the host to begin with
        env = env.env
    if env.spec.device is None or len(env.spec.agents) > 1:
        return DenseRows(env, user, dead), place
    return DeviceAbreast(env, user), place


def to_actions(actions: Tree, env: Env) -> Tree:
    """A learner's tensors, as `env` takes them."""
    if env.spec.device is None:
        return map_tree(to_numpy, actions)
    return map_tree(lambda x: to_device(x, env.spec.device).detach(), actions)


class DeviceAbreast(Wrapper):
    """`DenseRows` for worlds of one agent on a device. Only `read` waits for it.

    To pass over an episode without an action would take a wait after each reset. So `read` refuses it.
    """

    def __init__(self, env: Env, user: str) -> None:
        self._torch = torch = import_extra("torch", "torch")
        self._monitor = Monitor(env)
        super().__init__(self._monitor)
        self._user, self._send = user, partial(to_device, device=env.spec.device)
        self._owed = torch.zeros(2, env.spec.rows, device=env.spec.device)
        """What first steps paid, as reward and raw reward."""
        self._counted = torch.zeros(env.spec.rows, dtype=torch.bool, device=env.spec.device)
        self._idled = self._counted
        """The rows that have been without an action to take."""

    @property
    def episodes(self) -> Episodes:
        """Those that ended in the latest step, as tensors."""
        last = self._monitor.last
        return Episodes(self._counted, last["return"], last["length"])

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: dict[str, Any] | None = None
    ) -> Step:
        chosen = check_where(where, self.spec.num_envs)
        step, begun = self.env.reset(seed=seed, where=chosen, options=options), self._send(chosen)
        paid = self._torch.stack([step.reward, step.raw_reward])
        self._owed = paid.where(begun, self._owed)
        self._idled = begun & ~step.acting if chosen.all() else self._idled | (begun & ~step.acting)
        reward, raw_reward = self._torch.zeros_like(paid)
        return replace(step, reward=reward, raw_reward=raw_reward)

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        step = self.env.step(actions, where=where)
        reward, raw_reward = self._owed * step.valid + self._torch.stack([step.reward, step.raw_reward])
        self._owed = self._owed * ~step.valid
        self._idled = self._idled | ~(step.acting | step.world_done)
        self._counted = (step.terminated | step.truncated) & ~step.crashed
        return replace(step, reward=reward, raw_reward=raw_reward)

    def read(self, *masks: Tensor) -> list[Array]:
        """`[rows]` masks on the host, for one wait."""
        idled, *arrays = to_numpy(self._torch.stack([self._idled, *map(self._send, masks)]))
        if idled.any():
            raise UsageError(
                f"world {idled.argmax()} had no action to take, and on a device {self._user} cannot skip "
                "a row: put gymbal.ToNumpy around the env"
            )
        return list(arrays)
