"""`StepChecker`, which checks each Step of an Env against the contract."""

from __future__ import annotations

import copy

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.batch.actions import split_mask
from gymbal.batch.layout import Layout
from gymbal.checks.compare import arrays
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.testing.compare import require


class StepChecker:
    """A checker that sees every Step of one Env, and raises AssertionError at the first broken rule."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._layout = Layout("observation", spec.observation_space)
        self._obs = self._layout.zeros(spec.rows)
        self._open = np.zeros(spec.rows, bool)
        self._before: Step | None = None

    def check(self, step: Step, where: Array, is_reset: bool) -> None:
        """Check what `reset` or `step` has returned for the worlds in `where`."""
        self._check_form(step)
        inside = self._rows(where)
        if is_reset:
            self._open &= ~inside
        elif not self._spec.can_pause:
            self._open &= inside
        self._check_rows(step, inside)
        self._check_worlds(step, where, is_reset)
        self._before = copy.deepcopy(step)
        self._obs = self._layout.flatten(self._before.observation)

    def _rows(self, worlds: Array) -> Array:
        return worlds.repeat(len(self._spec.agents))

    def _check_form(self, step: Step) -> None:
        spec = self._spec
        require(isinstance(step, Step), f"reset and step return a Step, not {type(step).__name__}")
        require((step.legal is not None) == spec.masked, "a Step has `legal` exactly where spec.masked")
        wanted: dict[str, tuple[object, tuple[int, ...]]] = {
            **{leaf.key: (leaf.dtype, (spec.rows, *leaf.shape)) for leaf in self._layout.leaves},
            **dict.fromkeys(
                ("reward", "raw_reward"),
                (np.dtype(np.float32), (spec.rows, *(spec.reward_space.shape or ()))),
            ),
            **dict.fromkeys(
                ("valid", "first", "terminated", "truncated", "crashed", "acting"),
                (np.dtype(bool), (spec.rows,)),
            ),
            "world_done": (np.dtype(bool), (spec.num_envs,)),
            **({"legal": (np.dtype(bool), (spec.rows, spec.action_size))} if spec.masked else {}),
        }
        for key, array in arrays(step):
            require(isinstance(array, np.ndarray), f"{key} is an array, not {type(array).__name__}")
            if key.startswith("info."):
                require(
                    array.shape[:1] == (spec.rows,), f"{key} has an entry for each row, not {array.shape}"
                )
            else:
                form, came = wanted.pop(key, None), (array.dtype, array.shape)
                require(form == came, f"{key} should be {form}, but is {came}")
                require(array == array, f"{key} holds no NaN")
        require(not wanted, f"the Step lacks {list(wanted)}")

    def _check_rows(self, step: Step, inside: Array) -> None:
        idle, last = ~step.valid, step.terminated | step.truncated
        require(inside | idle, "a row outside `where` is invalid")
        require(~(idle & (step.first | last)), "an invalid row has no flag")
        require(step.truncated | ~step.crashed, "a crashed row is truncated")
        require((step.reward[idle] == 0) & (step.raw_reward[idle] == 0), "an invalid row has reward 0")
        for now, before in zip(self._layout.flatten(step.observation), self._obs, strict=True):
            require(
                now[idle] == before[idle], "an invalid row shows its latest observation, or zeros before one"
            )
        require(~(step.first & self._open), "`first` comes only after an episode's last step, or a reset")
        require(idle | step.first | self._open, "an episode's first valid step has `first`")
        self._open = (self._open | step.valid) & ~last
        require(self._open | ~step.acting, "only a row in an open episode acts")
        if step.legal is not None:
            for mask in split_mask(self._spec.action_space, step.legal):
                require(mask.any(axis=1), "an acting row has a legal action")
            require(step.acting | step.legal.all(axis=1), "`legal` is all true for a row that is not acting")

    def _check_worlds(self, step: Step, where: Array, is_reset: bool) -> None:
        require(
            ~(self._rows(step.world_done) & self._open), "when a world is done, its rows have had a last step"
        )
        before = self._before
        if before is None:
            return
        still = ~where if is_reset else before.world_done | (~where & self._spec.can_pause)
        rows = self._rows(still)
        require(~(rows & step.valid), "a finished world waits, its rows invalid, until it is reset")
        require(~still | (step.world_done == before.world_done), "`world_done` holds until its world moves")
        require(~rows | (step.acting == before.acting), "`acting` holds until its world moves")
        if step.legal is not None and before.legal is not None:
            require(step.legal[rows] == before.legal[rows], "`legal` holds until its world moves")
        if not is_reset:
            require(
                ~(before.acting & self._rows(where) & step.acting) | step.valid,
                "a row that acts again is valid",
            )
