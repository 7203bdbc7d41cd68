"""A compiled simulator as an Env."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.buffer_pool import LEAST_BYTES, Arrays, block_recycler, recycler
from gymbal.arrays.tree import Tree
from gymbal.batch.base import BatchEnv
from gymbal.batch.memory import array_bytes
from gymbal.batch.results import REWARD, one_row_each, picture, stack
from gymbal.compiled.simulator import Simulator, check_number
from gymbal.compiled.table import Table, columns, observation_columns
from gymbal.compiled.threads import threaded
from gymbal.core.arguments import ResetOptions, Seed, Seeds, check_int
from gymbal.core.errors import SimulatorError, UsageError, as_simulator_error, require_known, unknown
from gymbal.core.spec import Spec
from gymbal.core.status import BROKEN
from gymbal.core.step import Step

_FLOAT32, _BOOL = np.dtype(np.float32), np.dtype(bool)
_new_step = object.__new__


def bytes_per_world(simulator: Simulator) -> int:
    seeds_and_masks = 64
    return 8 * len(columns(simulator)) + array_bytes(_spec(simulator, 1, None)) + seeds_and_masks


class CompiledBatch(BatchEnv):
    """The worlds of a `Simulator`. `settings` are the `env_kwargs`: one dict for all, or one for each."""

    def __init__(self, simulator: Simulator, num_envs: int, settings: Sequence[Mapping[str, Any]]) -> None:
        limits = [_check_settings(simulator, each) for each in settings]
        super().__init__(_spec(simulator, num_envs, None if math.inf in limits else int(max(limits))))
        self._simulator = simulator
        self._table = Table(columns(simulator), num_envs)
        self._table.write("_limit", limits)
        for name, default in simulator.parameters.items():
            self._table.write(name, [check_number(name, each.get(name, default)) for each in settings])
        self._write_options(simulator.options)
        self._proven_options: dict[str, float] = {}
        self._live = np.zeros(num_envs, bool)
        (obs,), (action,) = self.observations.leaves, self.check_actions.layout.leaves
        self._obs_shape = (num_envs, *obs.shape)
        self._action_shape, self._action_dtype = (num_envs, *action.shape), action.dtype
        self._new_observation = recycler(self._obs_shape, obs.dtype)
        self._new_pair = _pair_allocator(self._obs_shape, obs.dtype)

        from gymbal.compiled.codegen.kernels import kernels_for  # Numba is slow to import

        self._kernels = kernels_for(simulator)
        self._step_some = threaded(self._kernels.step_some, len(self._table.array))

    @cached_property
    def _pair_kernel(self) -> Callable[..., int]:
        return threaded(self._kernels.step_and_reset, len(self._table.array))

    def _reset(self, seeds: Seeds, where: Array, options: dict[str, Any] | None) -> Step:
        defaults = self._simulator.options
        require_known("option", options or {}, defaults)
        chosen = {name: check_number(name, value) for name, value in (options or {}).items()}
        before = self._table.array.copy() if chosen and chosen != self._proven_options else None
        for world, seed in enumerate(seeds or ()):
            if seed is not None and where[world]:
                self._table.seed(world, seed)
        observation = self._new_observation()
        try:
            self._write_options(chosen)
            self._run("reset", self._kernels.reset_some, where, observation)
        except SimulatorError as error:
            if before is None:
                raise
            self._table.array[...] = before
            problem = (
                f"the simulator cannot reset with the options {dict(defaults) | chosen}: {error.problem}"
            )
            raise UsageError(problem) from error
        finally:
            self._write_options({name: defaults[name] for name in chosen})
        if chosen and where.any():
            self._proven_options = chosen
        self._live |= where
        reward, flags = np.zeros(len(where), _FLOAT32), np.zeros((2, len(where)), bool)
        return one_row_each(observation, reward, where, where.copy(), flags, self._live)

    def _step(self, actions: list[Array], where: Array) -> Step:
        moving, rows = where & self._live, len(where)
        observation = self._new_observation()
        reward, flags = np.zeros(rows, _FLOAT32), np.zeros((2, rows), bool)
        self._run("step", self._step_some, actions[0], moving, observation, reward, flags)
        self._live &= ~(flags[0] | flags[1])
        return one_row_each(observation, reward, moving, np.zeros(rows, bool), flags, self._live)

    def step_and_reset(
        self, actions: Tree, *, seed: Seed = None, options: ResetOptions = None
    ) -> tuple[Step, Step | None]:
        # At 64 worlds the kernel takes half a microsecond, so each line here counts. It checks the actions'
        # values itself, and afterwards every row acts, as before.
        status = self._call_status
        if (
            type(actions) is np.ndarray
            and actions.dtype is self._action_dtype
            and actions.shape == self._action_shape
            and actions.flags.carray
            and self._all_act
            and seed is None
            and options is None
            and not (self._refusal or status.refusal or self.tolerates_faults)
        ):
            self._refusal = BROKEN
            try:
                pair = self._run_pair(actions)
            except UsageError:
                self._refusal = None
                raise
            except SimulatorError as error:
                self._replay.label(error, is_step=True)
                raise
            self._replay.ticks += 1
            status.moves += 1
            self._refusal = None
            return pair
        return super().step_and_reset(actions, seed=seed, options=options)

    def _step_and_reset(
        self, actions: list[Array], seeds: Seeds, options: ResetOptions
    ) -> tuple[Step, Step | None] | None:
        is_plain = self._all_act and seeds is None and options is None and not self.tolerates_faults
        return self._run_pair(np.require(actions[0], requirements=["C", "W"])) if is_plain else None

    def _run_pair(self, actions: Array) -> tuple[Step, Step | None]:
        kernel = self._pair_kernel
        step, start = _new_step(Step), _new_step(Step)  # keyword arguments would triple their cost
        (final, first, rewards, flags), views = self._new_pair()
        try:
            outcome = kernel(self._table.array, actions, final, first, rewards, flags)
        except Exception as error:
            self._raise_for(error, "step or reset")
        if outcome > 0:
            self.check_actions(actions, None, None)  # if they are at fault, the kernel moved nothing
            self._raise_for_results()
        # fmt: off
        (
            step.observation, start.observation,
            step.reward, step.raw_reward, start.reward, start.raw_reward,
            step.valid, step.first, step.terminated, step.truncated, step.acting, step.world_done,
            step.crashed,
            start.valid, start.first, start.terminated, start.truncated, start.acting, start.world_done,
            start.crashed,
        ) = views
        # fmt: on
        step.legal, step.info, start.legal, start.info = None, {}, None, {}
        return step, None if outcome else start  # below 0, no world has ended

    def warm_up(self) -> None:
        if not self.tolerates_faults:  # else it never takes the shortcut
            _ = self._pair_kernel

    def _run(self, doing: str, kernel: Callable[..., int], *arrays: Array) -> None:
        try:
            failed = kernel(self._table.array, *arrays)
        except Exception as error:
            self._raise_for(error, doing)
        if failed:
            self._raise_for_results()

    def _raise_for(self, error: Exception, doing: str) -> NoReturn:
        self._refusal = BROKEN
        world = int(self._table.read("_is_running").argmax())
        self._table.write("_is_running", 0.0)
        raise as_simulator_error(error, world, doing) from error

    def _raise_for_results(self) -> NoReturn:
        self._refusal = BROKEN
        worlds = np.arange(self.spec.num_envs)
        obs = np.stack([self._table.read(name) for name in observation_columns(self._simulator)], axis=1)
        rewards = self._table.read("_reward")
        self._table.write("_reward", 0.0)
        stack(self.observations.leaves[0], obs.reshape(self._obs_shape), worlds)
        stack(REWARD, rewards, worlds)
        raise SimulatorError("an observation is too large for a compiled simulator")

    def _write_options(self, options: Mapping[str, float]) -> None:
        for name, value in options.items():
            self._table.write(name, value)

    def _render(self, world: int) -> Array:
        if self._simulator.render is None:
            raise UsageError("this compiled simulator has no render function")
        try:
            frame = self._simulator.render(SimpleNamespace(**self._table.read_world(world)))
        except Exception as error:
            raise as_simulator_error(error, world, "render") from error
        return picture(frame, world)

    def _rpc(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        name, state = args[0], self._simulator.state
        known = ["state", *state, *self._simulator.parameters]
        if method == "call":
            raise UsageError(f"a compiled simulator has no methods, only the attributes {', '.join(known)}")
        if name not in known:
            raise unknown("attribute", name, known)
        if method == "get_attr" and name == "state":
            return list(np.stack([self._table.read(part)[where] for part in state], axis=1))
        if method == "get_attr":
            return list(self._table.read(name)[where].tolist())
        if name == "state" and np.shape(args[1]) != (len(state),):
            raise UsageError(f"state is ({', '.join(state)}), not {args[1]!r}")
        given = zip(state, args[1], strict=True) if name == "state" else [(name, args[1])]
        for part, value in [(part, check_number(part, value)) for part, value in given]:
            self._table.write(part, value, where)
        return []

    def _close(self) -> None:
        del self._table


def _pair_allocator(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], tuple[Arrays, Arrays]]:
    """A function that gives the blocks that `loops.step_and_reset` fills, and their rows for the Steps."""
    outcome = ((4, shape[0]), _FLOAT32), ((14, shape[0]), _BOOL)
    if math.prod(shape) * dtype.itemsize < LEAST_BYTES:
        return block_recycler(((1, *shape), dtype), ((1, *shape), dtype), *outcome)
    # Large observations are recycled apart, so that a caller who keeps rewards does not pay for new ones.
    new_obs, new_outcome = [recycler((1, *shape), dtype) for _ in range(2)], block_recycler(*outcome)

    def new() -> tuple[Arrays, Arrays]:
        (blocks, views), (final, first) = new_outcome(), [each() for each in new_obs]
        return (final, first, *blocks), (final[0], first[0], *views)

    return new


def _spec(simulator: Simulator, num_envs: int, max_episode_steps: int | None) -> Spec:
    return Spec(
        num_envs=num_envs,
        observation_space=simulator.observation_space,
        action_space=simulator.action_space,
        reward_space=simulator.reward_space,
        max_episode_steps=max_episode_steps,
        render_fps=simulator.render_fps,
    )


def _check_settings(simulator: Simulator, settings: Mapping[str, Any]) -> float:
    """The limit on an episode's steps. As in `gymnasium.make`, None keeps it and -1 lifts it."""
    known = [*simulator.parameters, "max_episode_steps", "render_mode"]
    require_known("argument of a compiled simulator", settings, known)
    if settings.get("render_mode") not in (None, "rgb_array"):
        raise UsageError(f"a compiled simulator renders only 'rgb_array', not {settings['render_mode']!r}")
    limit = settings.get("max_episode_steps")
    limit = simulator.max_episode_steps if limit is None else limit
    return math.inf if limit in (None, -1) else check_int("max_episode_steps", limit, 1)
