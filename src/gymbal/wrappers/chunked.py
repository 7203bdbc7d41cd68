"""`Chunked`: several actions for one observation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Tensor, cast, dtype_of, jit_on_jax, namespace
from gymbal.arrays.masks import any_agent, for_agents, select
from gymbal.arrays.tree import Tree
from gymbal.batch.actions import action_check
from gymbal.batch.specs import on_device, require_every_row
from gymbal.core.arguments import ResetOptions, Seed, Seeds, check_int, device_where
from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.transforms.base import Transform
from gymbal.transforms.samples import Sample, as_sample, as_tree
from gymbal.transforms.spaces import require_small
from gymbal.wrappers.limits import Limits, MaxChange
from gymbal.wrappers.multi_step import MultiStep
from gymbal.wrappers.schedule import Newest, Schedule, advance
from gymbal.wrappers.transformed import Transformed


class Chunked(MultiStep):
    """A wrapper that takes chunks `[rows, n, ...]`, plays their actions one by one, and adds up the rewards.

    It plays them as a `Controller` does on a robot. One `step` lasts until that would ask the policy again.
    A world drops the rest of its chunk when it ends or an agent joins.

    Args:
        env: The env that takes the single actions.
        n: The number of actions in a chunk.
        pipeline: A Pipeline, a transform or a list of them, kept as `.pipeline`. Every frame goes forward
            through it. A chunk goes back once, so `Relative` anchors all of it on the frame that it answers.
        execute: The number of actions after which the policy is asked again. By default that is `n`, but 1
            with `ensemble` or `delay`.
        ensemble: `m`, to average the chunks that cover a step with the weights `exp(-m * i)`, oldest first.
        delay: The steps by which each chunk but an episode's first arrives late. The old one plays on.
        max_change: The most by which two raw commands differ, as in `Controller`. With it, even if it is
            infinite, commands also keep to the action's bounds. It needs an env of NumPy arrays.
        newest: The dimensions that `ensemble` leaves to the newest chunk, or a dict of them by key.

    >>> import gymbal
    >>> with Chunked(gymbal.make("MountainCar-v0"), 3) as env:
    ...     _ = env.reset(seed=0)
    ...     env.spec.action_space, env.step([[0, 2, 2]]).reward.tolist()
    (MultiDiscrete([3 3 3]), [-3.0])
    """

    fixed_attributes = ("_chunk", "_execute", "_delay", "_averaging", "_max_change")
    # `_frames` is a layer, and saves the pipeline.
    unsaved_attributes = ("pipeline", "_raw_check", "_check", "_schedule", "_merge", "_limits")

    def __init__(
        self,
        env: Env,
        n: int,
        pipeline: Transform | Sequence[Transform] | None = None,
        execute: int | None = None,
        ensemble: float | None = None,
        delay: int = 0,
        *,
        max_change: MaxChange | None = None,
        newest: Newest = (),
    ) -> None:
        require_env(env, "Chunked")
        self._chunk, self._delay, spec = check_int("n", n, 1), check_int("delay", delay, 0), env.spec
        _require_playable(spec)
        self._raw_check = action_check(_in_chunks(spec, self._chunk))
        self._frames = _Frames(env, [] if pipeline is None else pipeline)
        self.pipeline, self._averaging = self._frames.pipeline, (ensemble, newest)
        rotations = [] if ensemble is None and max_change is None else self.pipeline.rotations()
        self._schedule = Schedule(execute, ensemble, newest, delay > 0, self.pipeline.spaces or {}, rotations)
        self._execute = self._schedule.interval(self._chunk)
        # A policy that is still at work cannot be asked, so a long delay makes a call longer.
        super().__init__(env, self._frames, max(self._execute, self._delay))
        if self._n + delay > n:
            raise UsageError(
                f"a chunk would run out: with delay={delay}, n must be at least {self._n + delay}"
            )
        if delay > self._execute and not spec.can_pause:
            raise UsageError(
                f"these worlds cannot pause, so all must ask at once: pass execute={delay} or more"
            )
        limit = spec.max_episode_steps
        calls = limit and 1 + -(-max(limit - self._execute, 0) // self._n)
        self.spec = _in_chunks(replace(self.spec, max_episode_steps=calls), self._chunk)
        self._check = action_check(self.spec)
        if self._schedule.overlaps:
            self._begin_queues()
        self._max_change, self._limits = max_change, Limits(self.pipeline.spaces or {}, rotations, max_change)
        if max_change is not None:
            self._begin_limits()

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        step = super().reset(seed=seed, where=where, options=options)
        if self._max_change is not None:
            self.row_state["has_last"] &= ~step.first
        return step

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        chosen, layout = device_where(where, self.spec), self._raw_check.layout
        read = self.row_state["acting"] & for_agents(chosen, self._agents)
        # Were a later action refused, the worlds would have moved already.
        leaves = self._raw_check(self._frames.raw_chunk(self._check, actions, read), read, None)
        if not self._schedule.overlaps:
            return self._play_leaves(leaves, chosen)
        chunk = {leaf.key: cast(x, leaf.dtype) for leaf, x in zip(layout.leaves, leaves, strict=True)}
        return self._play_overlapping(chunk, chosen, read)

    def _move(self, actions: Tree, going: Tensor) -> Step:
        if self._max_change is None:
            return super()._move(actions, going)
        state, layout = self.row_state, self._raw_check.layout
        read = state["acting"] & for_agents(going, self._agents)
        commands = {leaf.key: np.array(leaf.pick(actions), leaf.dtype) for leaf in layout.leaves}
        for row in np.flatnonzero(read).tolist():
            self._limit(commands, row)
        last = {key: select(read, x, state["last"][key]) for key, x in commands.items()}
        step = super()._move(as_tree(layout, commands), going)
        state["last"], state["has_last"] = last, (state["has_last"] | read) & ~step.first
        return step

    def _limit(self, commands: Sample, row: int) -> None:
        """Replace one row's commands by those that a `Controller` would send."""
        limits, state = self._limits, self.row_state
        limits.last = {key: x[row, ...] for key, x in state["last"].items()} if state["has_last"][row] else {}
        chunk = limits.admit({key: x[row, None] for key, x in commands.items()})
        for key, x in limits.command(chunk, 0).items():
            commands[key][row] = x

    def _play_leaves(self, leaves: list[Tensor], chosen: Tensor) -> Step:
        build = self._raw_check.layout.build
        return self._play((build([leaf[:, time] for leaf in leaves]) for time in range(self._n)), chosen)

    def _play_overlapping(self, chunk: Sample, chosen: Tensor, read: Tensor) -> Step:
        clock = self._frames.world_state
        earlier = dict(clock)
        length, queue, moves = self._merge(chosen, read, chunk, self.row_state["queue"], earlier)
        clock |= {name: select(chosen, length, x) for name, x in earlier.items()}
        try:
            step = self._play_leaves([moves[key] for key in chunk], chosen)
        except UsageError:  # a refused call leaves no trace
            clock |= earlier
            raise
        self.row_state["queue"] = queue
        has_joined = any_agent(step.first | (step.acting & ~read), self._agents)
        self._frames.interrupt(chosen & has_joined)
        return step

    def _merge_chunk(
        self, chosen: Tensor, read: Tensor, chunk: Sample, before: Sample, clock: Sample
    ) -> tuple[Tensor, Sample, Sample]:
        """The length of each world's call, the new queue, and the commands to play. It changes nothing."""
        xp, delay = namespace(chosen), self._delay
        # A world whose last call was cut short has dropped its chunks, and waits for this one.
        goes_on = clock["left"] == 0
        elapsed = for_agents(xp.where(goes_on, clock["length"], self._chunk), self._agents)
        queue = self._schedule.add(before, chunk, elapsed, read)
        moves = {key: queue[key] for key in chunk}
        for key, new in moves.items() if delay else ():
            old = advance(before[key], elapsed, delay)
            waiting = select(for_agents(goes_on, self._agents), old, new[:, :delay])
            moves[key] = xp.concat([waiting, new[:, delay:]], axis=1)
        length = cast(xp.where(goes_on, self._n, self._execute), dtype_of(clock["length"]))
        rows = for_agents(chosen, self._agents)
        return length, {name: select(rows, x, before[name]) for name, x in queue.items()}, moves

    def _must_choose(self, step: Step, actions: Tree) -> Tensor:
        rows = super()._must_choose(step, actions)
        if self._delay <= self._execute:
            return rows
        return rows | for_agents(self._frames.world_state["left"] == 0, self._agents)

    def _begin_queues(self) -> None:
        spec, layout = self.spec, self._raw_check.layout
        left = on_device(np.full(spec.num_envs, -1, np.int32), spec)
        self._frames.world_state |= {"left": left, "length": left * 0}
        # The queue has its final form from the start, as a trace needs. NumPy finds that form soonest.
        chunk = {leaf.key: x for leaf, x in zip(layout.leaves, layout.zeros(spec.rows), strict=True)}
        queue = self._schedule.add({}, chunk, None, np.zeros(spec.rows, bool))
        self.row_state["queue"] = {name: on_device(np.zeros_like(x), spec) for name, x in queue.items()}
        self._merge = jit_on_jax(self._merge_chunk)

    def _begin_limits(self) -> None:
        spec, layout = self.spec, self._raw_check.layout
        if spec.device is not None:
            raise UsageError("max_change needs NumPy arrays: put gymbal.ToNumpy inside Chunked")
        last = {leaf.key: np.zeros((spec.rows, *leaf.shape[1:]), leaf.dtype) for leaf in layout.leaves}
        self._limits.admit(last)  # refuses a `max_change` that does not fit the action
        self.row_state |= {"last": last, "has_last": np.zeros(spec.rows, bool)}


class _Frames(Transformed):
    """The pipeline's forward half. `Chunked` has inverted the actions, but for `inverts_each_step`.

    Where chunks overlap, `world_state` has the `length` of the latest call, and the steps `left` of it.
    """

    unsaved_attributes = ("_step_plan",)

    def __init__(self, env: Env, pipeline: Transform | Sequence[Transform]) -> None:
        super().__init__(env, pipeline)
        self._plan, self._step_plan = self._plan.for_chunks()

    def on_actions(self, actions: Tree, where: Tensor) -> Tree:
        if "left" in (clock := self.world_state):
            clock["left"] = select(where, clock["left"] - 1, clock["left"])
        if self._step_plan is None:
            return actions
        sample, context = as_sample(self._raw_actions, actions), self._context
        context.index = context.first = None
        context.valid, context.learns = self._rows_read(where), False
        self._step_plan.inverse(sample, context)
        return as_tree(self._raw_actions, sample)

    def on_reset(self, step: Step, where: Tensor, seeds: Seeds) -> Step:
        if "left" in self.world_state:
            self.interrupt(where)
        return super().on_reset(step, where, seeds)

    def interrupt(self, worlds: Tensor) -> None:
        """Count the latest call of these worlds as cut short."""
        self.world_state["left"] = namespace(worlds).where(worlds, -1, self.world_state["left"])

    def raw_chunk(self, check: Any, actions: Tree, read: Tensor) -> Tree:
        """The chunk in raw units. Only the rows in `read` count."""
        if self.spec.device is None:
            return self._raw_actions_of(check, actions, read)
        leaves = zip(check.layout.leaves, check(actions, read, None), strict=True)
        sample = {leaf.key: x for leaf, x in leaves}
        self._invert(sample, read)
        return as_tree(self._raw_actions, sample)


def _require_playable(spec: Spec) -> None:
    require_every_row(spec, "Chunked")
    if spec.turn_based:
        raise UsageError("Chunked cannot take turns: to move again would be illegal")
    if spec.masked and (spec.agent_action_spaces or not spec.mask_is_optional):
        raise UsageError("Chunked cannot take an action mask, which says nothing of later steps")
    if len(spec.agents) > 1 and not spec.can_pause:
        raise UsageError("Chunked needs worlds that can pause, for an agent who joins")


def _in_chunks(spec: Spec, n: int) -> Spec:
    own = spec.agent_action_spaces
    return replace(
        spec,
        action_space=_repeated(spec.action_space, n),
        agent_action_spaces=own and tuple(_repeated(space, n) for space in own),
        masked=False,
        mask_is_optional=False,
    )


def _repeated(space: Any, n: int) -> Any:
    """The space of `n` actions. `batch_space` would make choices a Box, whose bounds go unchecked."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(name, _repeated(part, n)) for name, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(_repeated(part, n) for part in space)
    require_small(shape := (n, *space.shape))
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(
            np.full(shape, space.nvec), space.dtype, start=np.full(shape, space.start)
        )
    return spaces.MultiBinary(shape) if isinstance(space, spaces.MultiBinary) else batch_space(space, n)
