"""Stable-Baselines3's VecEnv around an Env."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any, NoReturn, TypeAlias

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from gymbal.arrays.backend import Array, as_numbers
from gymbal.arrays.info import Info, split_info
from gymbal.arrays.masks import has_all, has_any
from gymbal.arrays.tree import Tree, copy_tree, map_tree
from gymbal.batch.actions import ActionCheck
from gymbal.core.arguments import Seed
from gymbal.core.env import Env
from gymbal.core.errors import ActionError, SnapshotError, UsageError
from gymbal.core.restoring import Worlds
from gymbal.core.snapshot import Snapshot
from gymbal.core.step import Step
from gymbal.state import decode, encode
from gymbal.trainers._common.attributes import MissingAttribute, ask_rows, worlds_of
from gymbal.trainers._common.choices import from_zero, start_of
from gymbal.trainers._common.dense_rows import Dead, DenseRows
from gymbal.trainers._common.guard import Guard
from gymbal.trainers._common.infos import set_aside
from gymbal.trainers._common.refusals import with_advice
from gymbal.trainers._common.snapshots import Snapshots
from gymbal.trainers.sb3.resets import group_options

Indices: TypeAlias = int | Iterable[int] | None

_MASKS = "action_masks"
_HINDSIGHT = ("reward", ".achieved_goal", ".desired_goal")
_RESERVED = ("episode", "terminal_observation", "TimeLimit.truncated")
_USE_MASKS = (
    "This env has a `legal` mask, which SB3's own algorithms cannot receive: use sb3-contrib's MaskablePPO, "
    "with its own `evaluate_policy` and `MaskableEvalCallback`, and give `predict` the env's `action_masks()`"
)


class GymbalVecEnv(VecEnv):  # type: ignore[misc]
    """A `VecEnv` with an env for each row. It has no `spec`, which SB3 would take for Gymnasium's."""

    def __init__(self, env: Env, dead: Dead) -> None:
        self._env = DenseRows(env, "to_sb3", dead)
        self._given, self._guard, self._check = env, Guard(env), ActionCheck(env.spec)
        self._snapshots = Snapshots(self._env, self._guard, "to_sb3")
        self._restored: Tree = None
        """The observation of a restore, until a reset or a step has taken it up."""
        self._legal: Array | None = None
        self._actions: Tree = None
        self._began = time.time()
        self._may_have_own_masks = not env.spec.masked
        self.render_mode = "rgb_array"  # a world without a mode is rendered on demand
        with suppress(UsageError):
            self.render_mode = env.get_attr("render_mode")[0] or self.render_mode
        self._start = start_of(env.spec.action_space)
        super().__init__(env.spec.rows, env.spec.observation_space, from_zero(env.spec.action_space))
        if env.spec.render_fps is not None:
            self.metadata["render_fps"] = env.spec.render_fps

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        if seed is None:  # SB3 draws 32 bits, and some simulators take only 31
            seed = super().seed()[0] % (2**31 - self.num_envs)
        return list(super().seed(seed))

    def set_options(self, options: list[Info] | Info | None = None) -> None:
        super().set_options(options)
        self._restored = None  # options ask for new episodes

    def reset(self) -> Tree:
        """Start new episodes. Straight after `restore`, it gives the restored ones, since `learn` resets."""
        restored, self._restored = self._restored, None
        if restored is not None and self._guard.is_current():
            return restored
        agents = len(self._env.spec.agents)
        with self._guard.call(resets_all=True):
            for options, where in group_options(self._env.spec, self._options, self._seeds):
                step = self._env.reset(seed=self._seeds[::agents], where=where, options=options or None)
                self._note_starts(step.info, np.flatnonzero(where.repeat(agents)).tolist())
            self._reset_seeds()
            self._reset_options()
            self._legal, self._actions = step.legal, None
            return step.observation

    def step_async(self, actions: Tree) -> None:
        self._actions = actions if self._start is None else actions + self._start

    def step_wait(self) -> tuple[Tree, Array, Array, list[Info]]:
        actions, self._actions = self._actions, None
        if actions is None:
            raise UsageError("step_wait has no actions: give them to step_async, or call step")
        with self._guard.call():
            try:
                if self._legal is not None and not has_all(self._legal):
                    self._check(actions, None, self._legal)  # an Env that is not from `make` may not
                step, start = self._env.step_and_reset(actions)
            except ActionError as error:
                raise with_advice(error, _USE_MASKS) from None
            latest, done, self._restored = start or step, step.terminated | step.truncated, None
            self._legal, infos = latest.legal, _sb3_infos(step.info, self.num_envs)
            if has_any(done):
                rows = done.nonzero()[0].tolist()
                self._note_ends(step, rows, infos)
                self._note_starts(latest.info, rows)
            return latest.observation, step.reward, done, infos

    def snapshot(self, *, episodes: bool = True) -> Snapshot:
        """Save the Env, with the returns so far, and the seeds and options that wait for a reset."""
        by_row = {"reset_infos": self._encoded_infos() if episodes else []}
        return self._snapshots.take(episodes, by_row, seeds=self._seeds, options=self._options)

    def restore(self, saved: Snapshot, *, worlds: Worlds = None, seed: Seed = None) -> Tree:
        """Restore the Env, and return the observation, as a `reset` before any step then does too."""
        blank = {"reset_infos": [None] * self.num_envs}
        step, where, by_row, shared = self._snapshots.restore(saved, worlds, seed, blank)
        rows = np.flatnonzero(where.repeat(len(self._env.spec.agents))).tolist()
        self._note_starts({} if saved.episodes else step.info, rows)
        for row in rows:
            if (info := by_row["reset_infos"][row]) is not None:
                self.reset_infos[row] = decode(info)
        if shared:
            self._seeds, self._options = shared["seeds"], shared["options"]
        self._legal, self._actions, self._restored = step.legal, None, copy_tree(step.observation)
        return step.observation

    def getattr_recursive(self, name: str) -> Any:
        """An attribute that a VecEnvWrapper around this env lacks. SB3 asks for it by this method."""
        return _refuse_wrapper if name in ("snapshot", "restore") else getattr(self, name)

    def action_masks(self) -> Array:
        """The `[rows, choices]` mask to act on: `legal`, or else the simulator's own, or else all true."""
        if self._legal is not None:
            return self._legal.copy()
        if not (choices := _count_choices(self.action_space)):
            raise MissingAttribute(f"action masks need discrete actions, not {self.action_space}")
        if self._may_have_own_masks:
            with suppress(MissingAttribute):
                return self._own_masks(choices)
            self._may_have_own_masks = False
        return np.ones((self.num_envs, choices), bool)

    def get_images(self) -> list[Array]:
        spec = self._env.spec
        return [frame for frame in map(self._env.render, range(spec.num_envs)) for _ in spec.agents]

    def has_attr(self, attr_name: str) -> bool:
        try:
            self.get_attr(attr_name)
        except UsageError as error:
            return not isinstance(error, MissingAttribute)
        return True

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        rows = self._rows(indices)
        if attr_name == "render_mode":
            return [self.render_mode] * len(rows)
        if attr_name == _MASKS and _count_choices(self.action_space):
            return [lambda row=row: self.action_masks()[row] for row in rows]
        return ask_rows(self._env, rows, partial(self._env.get_attr, attr_name))

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        if rows := self._rows(indices):
            self._env.set_attr(attr_name, value, where=worlds_of(self._env.spec, rows), create=True)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        rows = self._rows(indices)
        if method_name == _MASKS and not (method_args or method_kwargs):
            return list(self.action_masks()[rows])
        if method_name == "compute_reward":
            self._require_raw_goals()
        return ask_rows(self._env, rows, partial(self._env.call, method_name, method_args, method_kwargs))

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        """Whether a wrapper is there. SB3's Monitor counts, or `evaluate_policy` would not read `episode`."""
        layer: object = self._given
        while isinstance(layer, Env) and not isinstance(layer, wrapper_class):
            layer = getattr(layer, "env", None)
        return [isinstance(layer, wrapper_class) or wrapper_class is Monitor] * len(self._rows(indices))

    def close(self) -> None:
        self._env.close()

    def _rows(self, indices: Indices) -> list[int]:
        rows = np.arange(self.num_envs)
        if indices is not None:
            rows = rows[list(indices) if isinstance(indices, Iterable) else [indices]]
        return list(rows.tolist())

    def _encoded_infos(self) -> list[Any]:
        return [encode(info, "reset_infos") if info else None for info in self.reset_infos]

    def _own_masks(self, choices: int) -> Array:
        rows = np.arange(self.num_envs)
        masks = np.array(ask_rows(self._env, rows.tolist(), partial(self._env.call, _MASKS)), bool)
        masks = masks.reshape(len(rows), -1, choices)  # a simulator of several rows gives a mask for each
        own: Array = masks[rows, rows % masks.shape[1]]
        return own

    def _require_raw_goals(self) -> None:
        changed = [key for key in self._env.spec.changed_keys if key.endswith(_HINDSIGHT)]
        if changed or self._env.changes_rewards:
            raise UsageError(
                "HER asks the simulator's compute_reward, which works in raw units, but a wrapper "
                f"changes {changed[0] if changed else 'reward'}: leave the goals and the reward as they are"
            )

    def _note_starts(self, info: Info, rows: list[int]) -> None:
        infos = split_info(info, self.num_envs) if info else None
        for row in rows:
            self.reset_infos[row] = infos[row] if infos else {}

    def _note_ends(self, step: Step, rows: list[int], infos: list[Info]) -> None:
        episodes = self._env.episodes
        # Copied out, so that a kept info does not keep the whole batch's observations.
        finals = map_tree(itemgetter(rows), step.observation)
        seconds = round(time.time() - self._began, 6)
        for place, row in enumerate(rows):
            info = infos[row]
            info["TimeLimit.truncated"] = not step.terminated[row]
            info["terminal_observation"] = map_tree(itemgetter(place), finals)
            if episodes.counted[row]:
                total, length = float(episodes.returns[row]), int(episodes.lengths[row])
                info["episode"] = {"r": round(total, 6), "l": length, "t": seconds}


def _refuse_wrapper(*_: Any, **__: Any) -> NoReturn:
    raise SnapshotError(
        "a snapshot would leave out the state of the VecEnvWrapper around this env. Use gymbal's own inside "
        "to_sb3, such as T.RunningNormalize and T.Stack. Or call this on `.unwrapped`, if the wrapper has no "
        "state or you save that yourself"
    )


def _sb3_infos(info: Info, rows: int) -> list[Info]:
    """A dict for each row, without the entries that SB3 would misread."""
    if not info:
        return [{"TimeLimit.truncated": False} for _ in range(rows)]
    infos = split_info(set_aside(info, _RESERVED), rows)
    successes = info.get("is_success")
    if successes is not None and not (np.shape(successes) == (rows,) and successes.dtype.kind in "biuf"):
        # SB3 takes the mean of these.
        infos = [
            each if _is_number(each.get("is_success")) else set_aside(each, ["is_success"]) for each in infos
        ]
    for each in infos:
        each["TimeLimit.truncated"] = False
    return infos


def _is_number(value: object) -> bool:
    number = as_numbers(value)
    return number is not None and number.size == 1


def _count_choices(space: spaces.Space[Any]) -> int:
    """The width of MaskablePPO's mask, or 0 for a space that takes none."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return spaces.flatdim(space)
    return 2 * spaces.flatdim(space) if isinstance(space, spaces.MultiBinary) else 0
