"""`CallbackFunctions`: an Env on the host, which jitted code steps by an ordered callback."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector.utils import create_empty_array
from jax.custom_batching import custom_vmap
from jax.experimental import io_callback
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array, Tensor, is_jax
from gymbal.arrays.info import Info
from gymbal.arrays.jax import narrowed
from gymbal.arrays.tracing import is_jitting
from gymbal.arrays.tree import Tree, map_tree
from gymbal.core.arguments import Seed
from gymbal.core.autoreset import AutoReset
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.core.step import Transition
from gymbal.trainers.jax.pure import as_seed
from gymbal.wrappers.convert import ToJax, on_host

_CALLS = itertools.count()


class CallbackFunctions:
    """The result of `to_jax` for any other Env. The worlds stay in `env`, and `state` only numbers a call."""

    is_pure = False

    def __init__(self, env: Env, info: Mapping[str, ArrayLike], reason: str) -> None:
        self.env, self.spec = env, ToJax(env).spec
        self._loop, self._latest = AutoReset(on_host(env)), -1
        self._blank = _blank_transition(self.spec, info)
        for path, x in jax.tree_util.tree_leaves_with_path(self._blank):
            if np.asarray(x).dtype.kind not in "biuf":
                name = jax.tree_util.keystr(path)[1:]
                raise UsageError(
                    f"JAX holds only numbers: drop {name}, or turn it into numbers in a pipeline"
                )

        def refuse(*_: object) -> NoReturn:
            raise UsageError(f"vmap needs pure functions, but {reason}: use more worlds, or a loop of runs")

        self._refuse_vmap = custom_vmap(lambda tree: tree)
        self._refuse_vmap.def_vmap(refuse)

    def reset(self, seed: Seed | Tensor) -> tuple[Tensor, Transition]:
        """Start every world from an int or a key. Earlier states can no longer be used."""
        seeds = as_seed(seed, self.spec.num_envs)
        return self._call(self._reset, seeds) if is_jax(seeds) else self._call(partial(self._reset, seeds))

    def step(self, state: Tensor, actions: Tree) -> tuple[Tensor, Transition]:
        """Act, and restart the worlds that end. `state` must be the latest."""
        if getattr(state, "dtype", None) != np.int32:
            raise UsageError(f"state must be the first result of reset or step, not {type(state).__name__}")
        return self._call(self._step, state, map_tree(jnp.asarray, actions))

    def read_back(self, state: Tensor) -> None:
        """Wait for the calls under way. `env` itself has then learned and counted all."""
        jax.effects_barrier()

    def _call(self, function: Callable[..., Transition], *arrays: Tree) -> tuple[Tensor, Transition]:
        def run(*given: Tree) -> tuple[Array, Transition]:
            now = function(*jax.tree.map(np.array, given))
            self._latest = next(_CALLS) % 2**31
            now.info, now.reset_info = (_declared(self._blank.info, x) for x in (now.info, now.reset_info))
            return np.array(self._latest, np.int32), jax.tree_util.tree_map_with_path(_fit, self._blank, now)

        arrays = self._refuse_vmap(jax.lax.stop_gradient(arrays)) if arrays else ()
        if is_jitting():
            return io_callback(run, (np.int32(0), self._blank), *arrays, ordered=True)  # type: ignore[no-any-return]
        jax.effects_barrier()  # a direct call keeps the class of an error
        return jax.device_put(run(*arrays))  # type: ignore[no-any-return]

    def _reset(self, seeds: Seed) -> Transition:
        return self._loop.reset(seed=seeds)

    def _step(self, state: Array, actions: Tree) -> Transition:
        if state != self._latest:
            raise UsageError(
                "this state has been used already, and a callback cannot go back to it: "
                "pass each step the state that the call before gave"
            )
        return self._loop.step(actions)


def _blank_transition(spec: Spec, examples: Mapping[str, ArrayLike]) -> Transition:
    """A Transition of zeros, in JAX's dtypes."""
    nobody, reward = np.zeros(spec.rows, bool), np.zeros(spec.rows, np.float32)
    obs, info = create_empty_array(spec.observation_space, spec.rows), dict[str, Any]()
    for name, example in examples.items():
        info |= {name: np.zeros_like(example, shape=(spec.rows, *np.shape(example))), f"_{name}": nobody}
    obs, info = jax.tree.map(lambda x: narrowed(np.asarray(x)), (obs, info))
    flags: dict[str, Any] = dict.fromkeys(["acting", "first", "valid", "terminated", "truncated"], nobody)
    return Transition(
        observation=obs,
        final_observation=obs,
        legal=np.zeros((spec.rows, spec.action_size), bool) if spec.masked else None,
        reward=reward,
        raw_reward=reward,
        world_done=np.zeros(spec.num_envs, bool),
        info=info,
        reset_info=info,
        **flags,
    )


def _declared(blank: Info, info: Info) -> Info:
    """The entries of `info` that `blank` has, and zeros for those that it lacks."""
    present = {f"_{name}": np.ones(len(blank[name]), bool) for name in blank if name in info}
    return {name: info.get(name, present.get(name, zeros)) for name, zeros in blank.items()}


def _fit(path: Any, blank: Array, given: ArrayLike) -> Array:
    """`given` in the dtype of `blank`. Only a float may lose digits."""
    x = np.asarray(given)
    if x.shape == blank.shape and x.dtype.kind in "biuf":
        fitted = x.astype(blank.dtype)
        if blank.dtype.kind == "f" or np.array_equal(fitted, x):
            return fitted
    raise UsageError(
        f"{jax.tree_util.keystr(path)[1:]} is {x.dtype} of shape {x.shape}, and does not fit the "
        f"{blank.dtype} of shape {blank.shape} that JAX expects"
    )
