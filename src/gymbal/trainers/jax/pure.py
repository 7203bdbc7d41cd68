"""`PureFunctions`: an ordinary stack around a JAX simulator, traced with its state as an argument."""

from __future__ import annotations

import traceback
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector.utils import create_empty_array

from gymbal.arrays.backend import Tensor, is_jax
from gymbal.arrays.tracing import JITTED, forget_traces, is_jitting, is_tracer
from gymbal.arrays.tree import Tree, map_tree
from gymbal.core.arguments import Seed, world_seeds
from gymbal.core.autoreset import AutoReset
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.jax import ImpureError, StackState, layers_of, read_state, swapped, watch, write_state
from gymbal.core.step import Transition


class State(NamedTuple):
    """All that changes in a stack and in its AutoReset."""

    layers: StackState
    owed: dict[str, Tensor]
    """The rewards of first steps, which join the next transitions."""
    start: StackState
    """The state after the reset, of each layer in which the first step makes new entries."""
    is_new: Tensor
    """No step has come yet, so `start` holds in place of those layers' entries in `layers`."""
    seed: Tensor
    """The seed of world 0, which names the run."""


class PureFunctions:
    """The result of `to_jax` for a JAX simulator. It raises ImpureError if a layer cannot be traced."""

    is_pure = True

    def __init__(self, env: Env) -> None:
        self.env, self.spec = env, env.spec
        self._jit_anew()

    def reset(self, seed: Seed | Tensor) -> tuple[State, Transition]:
        """Start every world from an int or a key. Moments, totals and parameters begin as `env` has them."""
        self._follow_changes()
        seed, layers = as_seed(seed, self.spec.num_envs), read_state(self.env)
        if is_jitting():  # the caller's function holds `layers` as constants
            JITTED.update([id(self), *(id(layer.world_state) for layer in layers_of(self.env).values())])
        elif is_jax(seed):
            return self._reset(layers, seed)  # type: ignore[no-any-return]
        return jax.jit(partial(self._trace_reset, seed=seed))(layers)  # type: ignore[no-any-return]

    def step(self, state: State, actions: Tree) -> tuple[State, Transition]:
        """Act, and restart the worlds that end."""
        _require_state(state)
        self._follow_changes()
        # A trace of the caller's must see what the wrappers' closures hold by now.
        step = jax.jit(partial(self._trace_step)) if is_jitting() else self._step
        return step(state, map_tree(jnp.asarray, actions))  # type: ignore[no-any-return]

    def read_back(self, state: State) -> None:
        """Give `env` what all worlds share in `state`: its pipeline's moments, and its Monitor's totals."""
        _require_state(state)
        if is_tracer(state.is_new):
            raise UsageError("read_back changes the env: call it outside jit and vmap")
        if state.layers.keys() != self._form.layers.keys():
            raise UsageError(f"this state is of {list(state.layers)}, not of {list(self._form.layers)}")
        if np.ndim(state.is_new):
            raise UsageError("these are several states: choose one with jax.tree.map(lambda x: x[i], states)")
        layers = state.layers | state.start if state.is_new else state.layers
        shared = {name: {"shared_state": own["shared_state"]} for name, own in layers.items()}
        self._follow_changes()
        if jax.tree.leaves(shared):
            forget_traces([self])
        write_state(self.env, shared, run=str(state.seed))
        self._constants = watch(self.env, {})

    def _jit_anew(self) -> None:
        """JAX keeps a function's traces, so these are new functions."""
        self._reset, self._step = jax.jit(partial(self._trace_reset)), jax.jit(partial(self._trace_step))
        layers, seed = read_state(self.env), as_seed(0, self.spec.num_envs)
        try:
            self._form = jax.eval_shape(self._reset, layers, seed)[0]
        except UsageError:
            raise
        except Exception as error:  # NumPy, and Python's own `if`, fail in many ways on a tracer
            raise ImpureError(_describe(error, self.env)) from error
        self._constants = watch(self.env, {})

    def _follow_changes(self) -> None:
        """Trace again if a layer has changed an attribute, since the compiled functions hold the old one."""
        if any(self._constants.changes()):
            self._jit_anew()

    def _trace_reset(self, layers: StackState, seed: Any) -> tuple[State, Transition]:
        """The results have the form of a step's, since `scan` must carry both alike."""
        loop = AutoReset(self.env)
        with swapped(self.env, layers):
            now = loop.reset(seed=seed)
            nothing = dict.fromkeys(("reward", "raw_reward"), jnp.zeros_like(now.reward))
            owed, run = nothing | loop._pending.row_state, seed[0] if is_jax(seed) else (seed[0] or 0) % 2**31
            state = State(read_state(self.env), owed, {}, jnp.array(True), jnp.asarray(run, np.int32))
        actions = create_empty_array(self.spec.action_space, self.spec.rows)
        stepped, later = jax.eval_shape(self._step, state, actions)
        if grown := _differing(state.layers, stepped.layers):
            for name in _differing(stepped.layers, jax.eval_shape(self._step, stepped, actions)[0].layers):
                raise ImpureError(f"the state of {name.split()[1]} changes its form from step to step")
            blanks = {name: _fill(stepped.layers[name], {}) for name in grown}
            start = {name: state.layers[name] for name in grown}
            state = state._replace(layers=state.layers | blanks, start=start)
        now.info, now.reset_info = _fill(later.info, {}), _fill(later.reset_info, now.reset_info)
        return state, now

    def _trace_step(self, state: State, actions: Tree) -> tuple[State, Transition]:
        def advance(layers: StackState) -> tuple[StackState, dict[str, Tensor], Transition]:
            loop = AutoReset(self.env)
            loop._pending.row_state = state.owed
            with swapped(self.env, layers):
                now = loop.step(actions)
                return read_state(self.env), loop._pending.row_state, now

        first, later = partial(advance, state.layers | state.start), partial(advance, state.layers)
        layers, owed, now = jax.lax.cond(state.is_new, first, later) if state.start else later()
        return state._replace(layers=layers, owed=owed, is_new=jnp.array(False)), now


def as_seed(seed: Seed | Tensor, num_envs: int) -> Any:
    """The seed as a JAX array, so that one compiled reset serves all. One that does not fit stays a list."""
    if seed is None:
        raise UsageError("reset needs a seed: an int or a JAX key")
    seeds: Any = world_seeds(seed, num_envs)
    if is_jax(seeds) or not all(each is not None and each < 2**31 for each in seeds):
        return seeds
    return jnp.asarray(np.array(seeds, np.int32))


def _require_state(state: object) -> None:
    if not isinstance(state, State):
        raise UsageError(f"state must be the first result of reset or step, not {type(state).__name__}")


def _differing(one: StackState, other: StackState) -> list[str]:
    """The layers whose states differ in nesting, shapes or dtypes."""
    forms = jax.tree.map(lambda x: str((x.shape, x.dtype)), (one, other))
    return [name for name in one if forms[0][name] != forms[1][name]]


def _fill(form: Tree, known: Tree) -> Tree:
    """A tree like `form`, of the arrays that `known` has in the same places, and of zeros in the others."""
    found = dict(jax.tree_util.tree_leaves_with_path(known))
    return jax.tree_util.tree_map_with_path(
        lambda path, x: found[path] if path in found else jnp.zeros(x.shape, x.dtype), form
    )


def _describe(error: BaseException, env: Env) -> str:
    """The first cause of a failed trace, and the innermost layer in whose code it came."""
    failure: BaseException | None = error
    while failure is not None:
        for frame, _ in traceback.walk_tb(failure.__traceback__):
            if isinstance(owner := frame.f_locals.get("self"), Env):
                env, error = owner, failure
        failure = failure.__cause__
    problem = str(error).partition("\n")[0]
    return f"{type(env).__name__} cannot be traced ({type(error).__name__}: {problem})"
