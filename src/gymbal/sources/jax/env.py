"""`JaxEnv`: a batch of worlds from a pair of pure JAX functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from gymbal._utils.attributes import resolve_attribute
from gymbal._utils.resources import available_memory
from gymbal.arrays.backend import Array, Tensor
from gymbal.arrays.convert import to_device, to_numpy
from gymbal.arrays.masks import mark_as_zero
from gymbal.arrays.tracing import forget_traces, is_tracer
from gymbal.arrays.tree import Tree
from gymbal.batch.actions import check_nesting
from gymbal.batch.layout import Layout, Leaf
from gymbal.batch.memory import require_memory
from gymbal.batch.results import picture
from gymbal.core.arguments import (
    ResetOptions,
    Seed,
    Seeds,
    check_where,
    check_world,
    device_where,
    world_seeds,
)
from gymbal.core.env import Env
from gymbal.core.errors import UsageError, unknown
from gymbal.core.spec import Spec
from gymbal.core.status import CLOSED, NEW, Status
from gymbal.core.step import Step
from gymbal.sources._common.introspection import versions_of
from gymbal.sources.jax.batch import Request, advance, choose
from gymbal.sources.jax.world import KEY_STRIDE, Arrays, Move, PureWorld, Reset, zero_actions


class JaxEnv(Env):
    """A batch of worlds from two pure functions of one world, each of which returns an `Outcome`.

    They are `reset(key, params)` and `step(key, state, action, params)`, and neither restarts by itself.
    With several agents, `action` has their axis first. All state is JAX arrays in `world_state`, and no call
    reads a value, so `reset`, `step` and `step_and_reset` can be traced.

    Args:
        spec: The number of worlds, the spaces and the other facts. Its device is by default JAX's.
        reset: Starts an episode of one world. `key` is a `jax.random.PRNGKey`, and new in each call.
        step: Moves one world on, from the `state` of its latest `Outcome`.
        params: A pytree, of which each world gets a copy. `get_attr` and `set_attr` reach its leaves.
        has_cheap_reset: Compute a reset for all worlds at each step, which is quicker than to gather those
            that need one if a reset is no more than a few random numbers.
        reseed: `reseed(key, state)` returns the state with `key` in it, if the simulator keeps one there.
        render: `render(state)` returns a picture of one world. It is not traced.
        name: The simulator's name in a snapshot.
        simulator: The object behind the functions, whose attributes `get_attr` and `call` reach too.
    """

    fixed_attributes: Sequence[str] = ("_state_shapes",)
    unsaved_attributes: Sequence[str] = (
        *("simulator", "_name", "_reseed", "_render", "_world", "_advance"),
        *("_actions", "_dtypes", "_no_actions", "_advance_here", "_observations", "_everywhere"),
        *("_no_request", "_fused_request", "_nobody", "_no_reward"),
    )

    def __init__(
        self,
        spec: Spec,
        reset: Reset,
        step: Move,
        params: Any = None,
        *,
        has_cheap_reset: bool = False,
        reseed: Callable[[jax.Array, Any], Any] | None = None,
        render: Callable[[Any], Array] | None = None,
        name: str = "JaxEnv",
        simulator: Any = None,
    ) -> None:
        self.simulator, self._name, self._reseed, self._render = simulator, name, reseed, render
        self._world = world = PureWorld(spec, reset, step, params)
        device, num_envs = spec.device or jax.devices()[0], spec.num_envs
        self.spec = replace(spec, device=device, holds_departed=world.has_departures)
        self._call_status = Status(validates=True)
        self._call_status.refusal = NEW
        self._advance = jax.jit(partial(advance, world, has_cheap_reset))
        # Or else JAX would compile again for an array whose device has been named, as in a loaded policy's.
        self._advance_here = jax.jit(self._advance, in_shardings=jax.sharding.SingleDeviceSharding(device))
        self._observations = Layout("observation", spec.observation_space)
        self._actions = Layout("action", spec.action_space)
        self._dtypes = [jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in self._actions.leaves]

        one = {"worlds": world.zeros(), "params": jax.device_get(world.params)}
        self._state_shapes = {name: f"{x.dtype}{list(x.shape)}" for name, x in one["worlds"]["state"].items()}
        require_memory(num_envs, sum(x.nbytes for x in jax.tree.leaves(one)), available_memory())
        state = jax.tree.map(lambda x: np.repeat(x[None], num_envs, axis=0), one)
        keys = np.random.default_rng().integers(2**32, size=(num_envs, 2), dtype=np.uint32)
        state["worlds"]["key"] = keys
        state["worlds"]["observation"] = tuple(map(np.concatenate, state["worlds"]["observation"]))
        self.world_state.update(self._put(state))
        nowhere = np.zeros(num_envs, bool)
        self._everywhere, self._no_actions = self._put((~nowhere, zero_actions(spec, spec.rows)))
        self._no_request = self._put(Request(nowhere, nowhere, np.False_, np.zeros_like(keys), nowhere))
        self._fused_request = self._no_request._replace(moves=self._everywhere, restarts=self._put(np.True_))
        self._nobody, self._no_reward = (
            mark_as_zero(self._put(np.zeros(num_envs, x))) for x in (bool, np.float32)
        )

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        self._require_open()
        request = self._seeded(self._no_request._replace(starts=self._mask(where)), seed, options)
        return Step(**self._run(self._no_actions, request)[1])

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        return Step(**self._run(self._take(actions), self._no_request._replace(moves=self._mask(where)))[0])

    def step_and_reset(
        self, actions: Tree, *, seed: Seed = None, options: ResetOptions = None
    ) -> tuple[Step, Step]:
        stepped, started = self._run(self._take(actions), self._seeded(self._fused_request, seed, options))
        return Step(**stepped), Step(**started)

    def render(self, world: int = 0) -> Array:
        if self._call_status.refusal or self._render is None:
            raise UsageError(self._call_status.refusal or f"{self._name} cannot render")
        return picture(self._render(self.simulator_state(world)), world)

    def get_attr(self, name: str, *, where: ArrayLike | None = None) -> list[Any]:
        """List a parameter of each world. Any other name gives one entry: the attribute of `simulator`."""
        chosen, params = check_where(where, self.spec.num_envs), self.world_state["params"]
        if name in params:
            values = np.asarray(params[name])[chosen]
            return list(values) if values.ndim > 1 else values.tolist()
        if not hasattr(self.simulator, name.partition(".")[0]):
            raise unknown("parameter", name, params)
        return [getattr(*resolve_attribute(self.simulator, name))] if chosen.any() else []

    def set_attr(
        self,
        name: str,
        value: Any,
        *,
        where: ArrayLike | None = None,
        create: bool = False,
        each: bool = False,
    ) -> None:
        """Set a parameter of the worlds in `where`: to `value`, or with `each` to each world's entry of it.

        `name` is the dotted path of a leaf of `params`, and no new one can be created. The step is not
        compiled again. Only a jitted function that holds a reset of `to_jax` is.
        """
        params = self.world_state["params"]
        if name not in params:
            raise unknown("parameter", name, params)
        if each:  # the worlds outside `where` may have None
            value = [np.zeros(params[name].shape[1:]) if x is None else x for x in value]
        old, mask = params[name], self._mask(where)
        new = _numbers(name, value, old.dtype)
        if new.shape != (shape := old.shape if each else old.shape[1:]):
            raise UsageError(f"{name} needs a value of shape {shape}, not {new.shape}")
        forget_traces([self.world_state])
        self.world_state["params"] = params | {name: choose(mask, new, old)}

    def simulator_state(self, world: int) -> Any:
        """The simulator's own state of one world, as its functions have it."""
        index, arrays = check_world(world, self.spec.num_envs), self.world_state["worlds"]["state"]
        return self._world.state.unpack({name: np.asarray(x)[index] for name, x in arrays.items()})

    def on_restore(self, where: Array, seeds: Seeds) -> None:
        self.world_state.update(self._put(self.world_state))
        if seeds is not None:
            worlds, (keys, is_seeded) = self.world_state["worlds"], _keys(seeds)
            seeded = {"key": keys}
            if self._reseed:
                seeded["state"] = jax.vmap(self._reseed_state)(keys, worlds["state"])
            self.world_state["worlds"] = worlds | choose(is_seeded, seeded, {x: worlds[x] for x in seeded})

    def identify(self) -> tuple[str, dict[str, str]]:
        self._require_open()
        return self._name, {"jax": jax.__version__} | versions_of(self.simulator)

    def close(self) -> None:
        self._call_status.refusal = CLOSED

    def _note_restore(self) -> None:
        if self._call_status.refusal is NEW:
            self._call_status.refusal = None

    def _run(self, actions: Tree, request: Request) -> tuple[Arrays, Arrays]:
        state = self.world_state
        run = self._advance if is_tracer(state["worlds"]["key"]) else self._advance_here
        state["worlds"], stepped, started = run(state["worlds"], state["params"], actions, request)
        stepped["observation"] = self._observations.build(stepped["observation"])
        started["observation"] = self._observations.build(state["worlds"]["observation"])
        if self._world.starts_plainly:  # AutoReset then needs no compiled call of its own
            stepped["first"] = started["terminated"] = started["truncated"] = self._nobody
            started["reward"] = self._no_reward
        return stepped, started

    def _reseed_state(self, key: jax.Array, state: Arrays) -> Arrays:
        assert self._reseed is not None
        packing = self._world.state
        return packing.pack(self._reseed(key - KEY_STRIDE, packing.unpack(state)))

    def _require_open(self) -> None:
        if self._call_status.refusal is CLOSED:
            raise UsageError(CLOSED)

    def _put(self, tree: Any) -> Any:
        return jax.tree.map(partial(to_device, device=self.spec.device), tree)

    def _mask(self, where: ArrayLike | None) -> Tensor:
        return self._everywhere if where is None else device_where(where, self.spec)

    def _seeded(self, request: Request, seed: Seed, options: ResetOptions) -> Request:
        if any(options) if isinstance(options, list) else options:
            raise UsageError("a JAX simulator takes no options: set its parameters with set_attr")
        if (seeds := world_seeds(seed, self.spec.num_envs)) is None:
            return request
        keys, is_seeded = self._put(_keys(seeds))
        return request._replace(keys=keys, is_seeded=is_seeded)

    def _take(self, actions: Tree) -> Tree:
        """The actions in the dtypes for which the step is compiled."""
        if refusal := self._call_status.refusal:
            raise UsageError(refusal)
        layout = self._actions
        if layout.is_flat:
            return self._take_leaf(layout.leaves[0], self._dtypes[0], actions)
        check_nesting("action", layout.space, actions)
        return layout.build(list(map(self._take_leaf, layout.leaves, self._dtypes, layout.flatten(actions))))

    def _take_leaf(self, leaf: Leaf, dtype: np.dtype[Any], given: Any) -> Tensor:
        x = _numbers(leaf.key, given, dtype)
        if x.shape != (shape := (self.spec.rows, *leaf.shape)):
            raise UsageError(
                f"{leaf.key} has shape {x.shape}, but {self.spec.rows} rows of {leaf.space} need {shape}"
            )
        return x


def _keys(seeds: Sequence[int | None] | jax.Array) -> tuple[Tensor, Array]:
    """Each world's `PRNGKey(seed)`, and the mask of those that have a seed. JAX would drop the high bits."""
    if isinstance(seeds, jax.Array):
        return jax.vmap(jax.random.PRNGKey)(seeds), np.ones(len(seeds), bool)
    words = [divmod(_in_64_bits(seed or 0), 2**32) for seed in seeds]
    return np.array(words, np.uint32), np.array([seed is not None for seed in seeds])


def _in_64_bits(seed: int) -> int:
    return seed if seed < 2**64 else int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])


def _numbers(name: str, given: Any, dtype: np.dtype[Any]) -> Tensor:
    """`given` as a JAX or NumPy array of `dtype`. A JAX array is judged by its dtype alone."""
    if isinstance(given, jax.Array):
        if given.dtype == dtype and not given.weak_type:
            return given
        if jnp.issubdtype(given.dtype, jnp.floating) and not jnp.issubdtype(dtype, jnp.floating):
            raise UsageError(f"{name} is {given.dtype}, but must be whole numbers")
        return given.astype(dtype)
    try:
        x = np.asarray(to_numpy(given))
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} is not an array of numbers: {error}") from error
    if x.dtype.kind not in "biuf":
        raise UsageError(f"{name} must be numbers, not {type(given).__name__} of {x.dtype}")
    with np.errstate(all="ignore"):
        cast = x.astype(dtype)
    if dtype.kind in "biu" and (cast != x).any():
        raise UsageError(f"{name} must be whole numbers that fit {dtype}, not {x[cast != x].flat[0]}")
    return cast
