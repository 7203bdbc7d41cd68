"""An Env for learners that cannot skip a row."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from gymbal.arrays.backend import Array, Tensor, detach, has_float64, namespace
from gymbal.arrays.convert import to_device, to_numpy
from gymbal.arrays.masks import any_agent, false_like, for_agents, has_all, has_any
from gymbal.arrays.tree import Tree, copy_tree
from gymbal.batch.layout import Layout
from gymbal.batch.specs import require_every_row
from gymbal.core.arguments import Seeds
from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError, require_known
from gymbal.core.pending_reward import PendingReward
from gymbal.core.step import Step
from gymbal.core.text import holds_text, require_no_text
from gymbal.core.wrapper import Wrapper
from gymbal.trainers._common.infos import is_reward_changed
from gymbal.trainers._common.skipping import SkipEmptyEpisodes
from gymbal.wrappers.convert import on_host

Dead: TypeAlias = Literal["refuse", "pad"]

_WAY_OUT = 'pass dead="pad" to fill its row with zeros meanwhile, or use to_rllib or to_pettingzoo'


class Episodes(NamedTuple):
    """The episodes that a step has ended, as `[rows]` arrays. Only the rows in `counted` say anything."""

    counted: Tensor
    returns: Tensor
    """The sums of raw rewards."""
    lengths: Tensor
    """The numbers of each agent's own actions."""


class DenseRows(Wrapper):
    """An Env in which all rows of a world begin together, act at every step and end together.

    A first step pays nothing and is not the last: its reward joins the next, and an episode without an action
    is passed over. `user` names the adapter in errors.

    With `dead="pad"`, the row of an agent who is not there shows zeros, and its actions are not read. Its
    last observation and its flags come when the world ends.

    It gives NumPy arrays, but with `keep_device` the tensors of worlds of one agent stay on their device.
    Only `read` waits for that. So there a row without an action is not passed over, but refused by `read`.
    """

    fixed_attributes = ("_dead",)
    unsaved_attributes = ("_user", "_agents", "_pads", "_layout", "_pending", "_stepped", "_xp", "episodes")

    def __init__(
        self, env: Env, user: str, dead: Dead = "refuse", keep_device: bool = False, takes_text: bool = False
    ) -> None:
        require_env(env, user)
        if not takes_text:
            require_no_text(env.spec.observation_space, user)
        check_dead(dead)
        require_every_row(env.spec, user)
        if env.spec.turn_based:
            raise UsageError(
                f"{user} cannot skip the rows of a turn-based env that are not to move: "
                "seat the learner with gymbal.Versus(env, opponent)"
            )
        if env.spec.holds_departed and dead != "pad":
            raise UsageError(f"an agent may leave this env early, and {user} cannot skip a row: {_WAY_OUT}")
        self._user, self._agents, rows = user, len(env.spec.agents), env.spec.rows
        device = env.spec.device if keep_device and self._agents == 1 else None
        super().__init__(SkipEmptyEpisodes(on_host(env)) if device is None else env)
        self._dead, self._pads = dead, dead == "pad" and device is None
        self._layout, self._pending = Layout("observation", env.spec.observation_space), PendingReward(rows)
        self.changes_rewards = "reward" in env.spec.changed_keys
        """The spec says so, or a step on the host has had another `reward` than `raw_reward`."""
        sums = np.float64 if device is None or has_float64(device) else np.float32
        # `terminated` and `truncated` are a padded row's until its world ends, and `missing` awaits `read`.
        dtypes = {"returns": sums, "lengths": int, "terminated": bool, "truncated": bool, "missing": bool}
        for name, dtype in dtypes.items():
            zeros = np.zeros(rows, dtype)
            self.row_state[name] = zeros if device is None else to_device(zeros, device)
        self._stepped: Tensor = None
        """The worlds that the present step was asked to move."""
        self._xp = namespace(self.row_state["returns"])
        self.episodes = Episodes(*(self.row_state[name] for name in ("missing", "returns", "lengths")))
        """The episodes that the latest step has ended."""

    def on_actions(self, actions: Tree, where: Tensor) -> Tree:
        self._stepped = where
        return actions

    def on_reset(self, step: Step, where: Tensor, seeds: Seeds) -> Step:
        state, begun = self.row_state, self._rows_of(where)
        for name in ("returns", "lengths"):
            state[name] = self._xp.where(begun, 0, state[name])
        if self._pads:
            step = self._pad(step, begun, starts=begun)
        else:
            self._require_present(step, begun, begun & ~step.acting)
        step.reward, step.raw_reward = self._pending.settle(step)
        state["owed"] = self._pending.row_state
        return step

    def on_step(self, step: Step) -> Step:
        state, moved = self.row_state, step.valid
        if self.spec.device is not None or not has_all(moved):
            # A world may move on without a valid row, if all its agents are between two steps of their own.
            moved = self._whole_worlds(moved | (step.acting & self._rows_of(self._stepped)))
        if not self.changes_rewards and self.spec.device is None:
            self.changes_rewards = is_reward_changed(step)
        if self._pads:
            state["lengths"] = state["lengths"] + (step.valid & ~step.first)
            step = self._pad(step, moved, starts=step.first & step.acting)
            ended = (step.terminated | step.truncated) & (state["terminated"] | state["truncated"])
        else:
            state["lengths"] = state["lengths"] + step.valid
            ended = (step.terminated | step.truncated) & self._rows_of(step.world_done)
            self._require_present(step, None, moved & ~(step.acting | ended))
            step.valid = moved
        step.reward, step.raw_reward = self._pending.settle(step)
        state["owed"] = self._pending.row_state
        if self._pads:  # to the learner, an agent who joins late has been there all along
            step.first = false_like(moved)
        state["returns"] = state["returns"] + detach(step.raw_reward)
        self.episodes = Episodes(ended & ~step.crashed, state["returns"], state["lengths"])
        return step

    def on_restore(self, where: Array, seeds: Seeds) -> None:
        self._pending.row_state = self.row_state["owed"]

    def read(self, *masks: Tensor) -> list[Array]:
        """These `[rows]` masks as NumPy arrays, for one wait."""
        if (device := self.spec.device) is None:
            return [to_numpy(mask) for mask in masks]
        stacked = self._xp.stack([self.row_state["missing"], *(to_device(mask, device) for mask in masks)])
        missing, *arrays = to_numpy(stacked)
        if has_any(missing):
            raise UsageError(
                f"world {missing.argmax()} had no action to take, and on a device {self._user} cannot skip "
                "a row: put gymbal.ToNumpy around the env"
            )
        return list(arrays)

    def _require_present(self, step: Step, begun: Tensor | None, missing: Tensor) -> None:
        """Refuse the `missing` rows: at once on the host, and otherwise at the next `read`."""
        if self.spec.device is not None:
            earlier = self.row_state["missing"]
            self.row_state["missing"] = missing | (earlier if begun is None else earlier & ~begun)
        elif has_any(missing):
            world, agent = divmod(int(missing.argmax()), self._agents)
            is_over = step.world_done[world]
            problem = (
                "got no step when its world ended" if is_over else "is not acting, while its world goes on"
            )
            raise UsageError(
                f"world {world}: {self.spec.agents[agent]} {problem}, and {self._user} cannot skip a row: "
                f"{_WAY_OUT}"
            )

    def _pad(self, step: Step, moved: Array, starts: Array) -> Step:
        """A step in which the rows in `moved` are valid, those in `starts` first, and absent ones zero."""
        state, is_over, observation = self.row_state, self._rows_of(step.world_done), step.observation
        for name in ("terminated", "truncated"):
            state[name] = np.where(step.valid | starts, getattr(step, name), state[name])
        if not has_all(is_there := step.acting | is_over):
            observation = copy_tree(observation)
            for leaf in self._layout.flatten(observation):
                leaf[~is_there] = "" if holds_text(leaf) else 0
        truncated = state["truncated"] & moved & is_over
        return replace(
            step,
            observation=observation,
            valid=moved.copy(),
            first=starts.copy(),
            terminated=(state["terminated"] | ~truncated) & moved & is_over,  # so is an agent who never came
            truncated=truncated,
            acting=self._whole_worlds(step.acting),
        )

    def _rows_of(self, worlds: Tensor) -> Tensor:
        return for_agents(worlds, self._agents)

    def _whole_worlds(self, rows: Tensor) -> Tensor:
        """The mask of all rows of the worlds that have one in `rows`."""
        return self._rows_of(any_agent(rows, self._agents))


def check_dead(dead: object) -> None:
    require_known("value of dead", [dead], ["refuse", "pad"])
