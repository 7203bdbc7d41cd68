"""An Env of torch tensors or JAX arrays, with its calls and shapes checked."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array, Tensor, cast, dtype_of, is_jax, is_jax_device, to_host
from gymbal.arrays.branching import choose_worlds
from gymbal.arrays.convert import to_device, to_numpy
from gymbal.arrays.tree import Tree, map_tree
from gymbal.batch.actions import ActionCheck, check_nesting
from gymbal.batch.layout import Layout, Leaf
from gymbal.batch.replay import ReplayInfo
from gymbal.batch.results import REWARD, SCALAR_REWARD, flag, stack
from gymbal.core.arguments import ResetOptions, Seed, check_where, check_world, device_where, world_seeds
from gymbal.core.env import Env
from gymbal.core.errors import SimulatorError, UsageError, as_simulator_error
from gymbal.core.layers import Restore
from gymbal.core.restoring import identify_stack, prepare_layers, save_layers
from gymbal.core.snapshot import Layer, Snapshot
from gymbal.core.status import BROKEN, CLOSED, NEW, Status
from gymbal.core.step import Step, map_result
from gymbal.core.wrapper import Wrapper
from gymbal.sources._common.calls import guard, outside_inference_mode


class DeviceEnv(Wrapper):
    """An Env of torch tensors or JAX arrays, whose calls and shapes are checked.

    To look at values would wait for the device, so that is done only with `check_values`. A user's Env may
    reuse its tensors, so they are copied unless it `is_ours`. Otherwise a call on JAX arrays can be traced,
    so its masks stay where they are, and its errors name no seed or step.
    """

    unsaved_attributes = ("_refusal", "_replay")

    def __init__(self, env: Env, check_values: bool, is_ours: bool = False) -> None:
        super().__init__(env)
        self._call_status = Status(validates=True)
        env._call_status.latest.copy_least()  # this layer keeps the copy
        self._is_ours, self._replay = is_ours, ReplayInfo(env.spec.num_envs)
        self._may_be_traced = is_jax_device(env.spec.device) and not check_values
        self._checks_values, self._check = check_values, ActionCheck(env.spec)
        self._observations = Layout("observation", env.spec.observation_space)
        self._flags = [
            flag(name) for name in ("valid", "first", "terminated", "truncated", "acting", "world_done")
        ]
        self._refusal: str | None = NEW
        self._acting = np.zeros(env.spec.rows, bool)
        self._legal: Array | None = None

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        mask, seeds = self._mask(where), world_seeds(seed, self.spec.num_envs)
        if self._refusal == CLOSED or (self._refusal == BROKEN and not (mask is None or mask.all())):
            raise UsageError(self._refusal)
        if where is None:  # each wrapper that is still in use will raise it again
            self._call_status.latest.depth = 0
        if not self._may_be_traced:
            self._replay.seed(seeds, chosen := check_where(mask, self.spec.num_envs))
            mask = None if chosen.all() else chosen
        return self._run("reset", lambda: self.env.reset(seed=seeds, where=mask, options=options))

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        taken = self._take_all(actions, chosen := self._mask(where))
        step = self._run("step", lambda: self.env.step(taken, where=chosen))
        if not self._may_be_traced:
            self._replay.count(check_where(chosen, self.spec.num_envs))
        return step

    def step_and_reset(
        self, actions: Tree, *, seed: Seed = None, options: ResetOptions = None
    ) -> tuple[Step, Step | None]:
        if not self._may_be_traced:
            return super().step_and_reset(actions, seed=seed, options=options)
        taken, seeds = self._take_all(actions, None), world_seeds(seed, self.spec.num_envs)
        step, start = self.env.step_and_reset(taken, seed=seeds, options=options)
        return self._inspect(step), start and self._inspect(start)

    def render(self, world: int = 0) -> Array:
        if self._refusal == CLOSED:
            raise UsageError(CLOSED)
        with outside_inference_mode():
            return self.env.render(check_world(world, self.spec.num_envs))

    def close(self) -> None:
        if self._refusal != CLOSED:
            self._refusal = CLOSED
            self.env.close()

    def identify(self) -> tuple[str, dict[str, str]]:
        if self._refusal == CLOSED:
            raise UsageError(CLOSED)
        return identify_stack(self.env)

    def _stack(self) -> list[Env]:
        return [self]  # as a source, it holds the whole of `env` in one layer

    def _require_in_step(self) -> None:
        if self._refusal not in (None, NEW):
            raise UsageError(self._refusal)
        super()._require_in_step()

    def _save_layer(self, episodes: bool) -> Layer:
        name = self.identify()[0]
        saved = guard("snapshot", save_layers, self.env, episodes, passes=(UsageError,))
        own = {"acting": self._acting.copy()} | ({} if self._legal is None else {"legal": self._legal.copy()})
        return Layer(name, self._replay.get_state() | own, shared=saved.to_tree())

    def _prepare_layer(self, layer: Layer, request: Restore) -> Callable[[], None]:
        saved, index = Snapshot.from_tree(layer.shared), request.index
        write_env = guard("restore", prepare_layers, self.env, saved, request, passes=(UsageError,))
        state = {key: index.take(x) for key, x in layer.by_world.items()} if index else layer.by_world

        def write() -> None:
            self._refusal = BROKEN
            guard("restore", write_env)
            self._replay.set_state(state, request.where, request.seeds)
            self._acting = choose_worlds(request.where, state["acting"], self._acting)
            self._legal = choose_worlds(request.where, state.get("legal"), self._legal)
            self._refusal = None

        return write

    def _note_restore(self) -> None:
        super()._note_restore()
        if self._refusal == NEW:
            self._refusal = None

    def _mask(self, where: ArrayLike | None) -> Tensor | None:
        if where is None:
            return None
        return (
            device_where(where, self.spec) if self._may_be_traced else check_where(where, self.spec.num_envs)
        )

    def _take_all(self, actions: Tree, where: Tensor | None) -> Tree:
        if self._refusal:
            raise UsageError(self._refusal)
        if self._checks_values:
            read = self._acting & (True if where is None else where.repeat(len(self.spec.agents)))
            self._check(map_tree(to_numpy, actions), read, self._legal)
        layout = self._check.layout
        check_nesting("action", layout.space, actions)
        with outside_inference_mode():  # the simulator may keep its actions
            return layout.build(list(map(self._take, layout.leaves, layout.flatten(actions))))

    def _take(self, leaf: Leaf, given: Any) -> Any:
        try:
            x = to_device(given, self.spec.device)
        except ValueError as error:
            raise UsageError(f"{leaf.key} is not an array of numbers: {error}") from error
        if isinstance(x, np.ndarray) or x.shape != (self.spec.rows, *leaf.shape):
            wanted = (self.spec.rows, *leaf.shape)
            raise UsageError(
                f"{leaf.key} is {x.dtype} of shape {tuple(x.shape)}, not numbers of shape {wanted}"
            )
        if leaf.dtype.kind != "f" and dtype_of(x).kind == "f" and not self._checks_values:
            raise UsageError(f"{leaf.key} is {x.dtype}, but {leaf.space} takes whole numbers")
        return self._own(cast(x, leaf.dtype))

    def _own(self, x: Any) -> Any:
        return x if self._is_ours or not hasattr(x, "clone") else x.clone()

    def _run(self, doing: str, do: Callable[[], Step]) -> Step:
        before, self._refusal = self._refusal, BROKEN
        try:
            with outside_inference_mode():
                step = self._inspect(do())
        except UsageError:
            self._refusal = before
            raise
        except Exception as error:
            failure = as_simulator_error(error, 0, doing)
            raise (
                failure if self._may_be_traced else self._replay.label(failure, doing == "step")
            ) from error
        self._refusal = None
        return step

    def _inspect(self, given: Step) -> Step:
        if not isinstance(given, Step):
            raise SimulatorError(f"{type(self.env).__name__} returned {type(given).__name__}, not a Step")
        rows, step = self.spec.rows, map_result(self._own, given)
        arrays = [(leaf, _fit(leaf, leaf.pick(step.observation), rows)) for leaf in self._observations.leaves]
        step.observation = self._observations.build([x for _, x in arrays])
        step.reward, step.raw_reward = _fit(REWARD, step.reward, rows), _fit(REWARD, step.raw_reward, rows)
        arrays.append((REWARD, step.reward))
        for leaf in self._flags:
            _fit(leaf, getattr(step, leaf.key), self.spec.num_envs if leaf.key == "world_done" else rows)
        if self._checks_values:
            for leaf, x in arrays:
                stack(leaf, to_numpy(x), np.arange(rows) // len(self.spec.agents))
            self._acting = to_host(step.acting)
            self._legal = None if step.legal is None else to_host(step.legal)
        return step


def _fit(leaf: Leaf, x: Any, rows: int) -> Any:
    """`x` in the leaf's dtype. Only a cast to a float may lose digits, since no value is looked at."""
    if leaf.is_text and np.shape(x) == (rows,):
        return stack(leaf, x, np.zeros(rows, int))
    if not (hasattr(x, "detach") or is_jax(x)) or x.shape != (rows, *leaf.shape):
        came = f"{type(x).__name__} of shape {tuple(getattr(x, 'shape', ()))}"
        way_out = f": {SCALAR_REWARD}" if leaf is REWARD and getattr(x, "ndim", 0) > 1 else ""
        raise SimulatorError(f"{leaf.key} is {came}, not a tensor of shape {(rows, *leaf.shape)}{way_out}")
    if leaf.dtype.kind != "f" and not np.can_cast(dtype_of(x), leaf.dtype):
        raise SimulatorError(f"{leaf.key} is {x.dtype}, not {leaf.dtype}")
    return cast(x, leaf.dtype)
