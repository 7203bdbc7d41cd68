"""One world of a JAX simulator: from what its two functions return to the rows of a Step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gymbal.arrays.backend import Tensor, by_row, is_jax
from gymbal.arrays.tree import Tree
from gymbal.batch.layout import Layout
from gymbal.core.errors import SimulatorError
from gymbal.core.spec import Spec
from gymbal.core.step import MOVE_REWARD
from gymbal.sources.jax.trees import Packing

Arrays: TypeAlias = dict[str, Any]
"""JAX arrays by name. Dicts and tuples may nest in it."""

KEY_STRIDE = np.array([0x9E3779B9, 0x7F4A7C15], np.uint32)
"""What each call adds to a world's key. JAX's generator is a cipher, so any two keys give unrelated numbers,
and a split would take longer than a small simulator's step."""

_EPISODE = ("steps", "has_begun", "has_left", "owed")
"""The arrays of a world that are 0 when an episode begins."""


class Outcome(NamedTuple):
    """What a reset or a step of one world gives. With several agents, their axis comes first."""

    state: Any
    """Any pytree. The next step gets it."""
    observation: Tree
    """Nested as the observation space is. It is cast to the space's dtype."""
    reward: Tensor = 0.0
    """The reward of this call: one number for all agents, or one for each."""
    terminated: Tensor = False
    """One flag, or one for each agent. An agent that leaves early has its last step when the world ends."""
    truncated: Tensor = None
    """One flag for the world. Left out, the world is truncated at `spec.max_episode_steps`."""
    legal: Tensor = None
    """Where `spec.masked`: one mask for whoever acts, or one for each agent."""
    acting: Tensor = True
    """In turns: a flag for each agent, true for those who move next."""
    info: Mapping[str, Any] | None = None
    """Arrays. All agents get the whole of each, unless its first axis has an entry for each agent."""


Reset: TypeAlias = Callable[[jax.Array, Any], Outcome]
Move: TypeAlias = Callable[[jax.Array, Any, Any, Any], Outcome]


class PureWorld:
    """The pure functions of one world, with the bookkeeping of the contract.

    `start` and `step` take the world's arrays, and return the next ones and the events: those fields of a
    Step that last only for one call. What belongs to an agent has that axis first, also for a lone agent.
    """

    def __init__(self, spec: Spec, reset: Reset, step: Move, params: Any) -> None:
        self._spec, self._agents = spec, len(spec.agents)
        self._reset, self._step = reset, step
        self._observations = Layout("observation", spec.observation_space)
        self._params = Packing(params)
        self.params = self._params.pack(params)
        self.state: Packing
        self.starts_plainly = False
        """Whether only a reset begins an episode, and it surely pays nothing and ends none."""
        # These keep their traces, so a large simulator is traced once for its shapes and its batch alike.
        self._traced_reset, self._traced_step = jax.jit(self._call_reset), jax.jit(self._call_step)
        self._state_shapes = self._find_state_shapes()
        waiting = self.zeros() | {"key": KEY_STRIDE}  # a wrong shape is refused now, and not at a reset
        jax.eval_shape(self.start, waiting, self.params)
        jax.eval_shape(self.step, waiting, zero_actions(spec, self._agents), self.params)

    def zeros(self) -> Arrays:
        """The arrays of a world that waits for its first reset, in NumPy."""
        agents, spec = self._agents, self._spec
        observation = [
            x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in self._observations.zeros(agents)
        ]
        world = {
            "state": {name: np.zeros(x.shape, x.dtype) for name, x in self._state_shapes.items()},
            "observation": tuple(observation),
            "steps": np.zeros((), np.int32),
            "done": np.ones((), bool),
        }
        if spec.masked:
            world["legal"] = np.ones((agents, spec.action_size), bool)
        if agents > 1:
            world |= {name: np.zeros(agents, bool) for name in ("acting", "has_begun", "has_left")}
            world["owed"] = np.zeros(agents, np.float32)
        return world

    def start(self, world: Arrays, params: Arrays) -> tuple[Arrays, Arrays]:
        cleared = {name: jnp.zeros_like(world[name]) for name in _EPISODE if name in world}
        return self._settle(world | cleared, self._traced_reset(world["key"], params), True)

    def step(self, world: Arrays, actions: Tree, params: Arrays) -> tuple[Arrays, Arrays]:
        outcome = self._traced_step(world["key"], world["state"], actions, params)
        return self._settle(world | {"steps": world["steps"] + 1}, outcome, False)

    def _call_reset(self, key: jax.Array, params: Arrays) -> Outcome:
        outcome = _require_outcome("reset", self._reset(key, self._params.unpack(params)))
        self.state = Packing(outcome.state)
        events = outcome.reward, outcome.terminated, outcome.truncated
        self.starts_plainly = self._agents == 1 and not any(is_jax(x) or np.any(x) for x in events)
        return outcome._replace(state=self.state.pack(outcome.state))

    def _call_step(self, key: jax.Array, state: Arrays, actions: Tree, params: Arrays) -> Outcome:
        actions = actions if self._agents > 1 else jax.tree.map(lambda x: x[0], actions)
        given = self._step(key, self.state.unpack(state), actions, self._params.unpack(params))
        outcome = _require_outcome("step", given)
        return outcome._replace(state=self.state.pack(outcome.state))

    def _find_state_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes of the state, in dtypes that hold what either function gives, such as 0 and 0.5."""
        key, actions = np.zeros(2, np.uint32), zero_actions(self._spec, self._agents)
        shapes = self._traced_reset.eval_shape(key, self.params).state
        while True:
            outcome, wide = self._traced_step.eval_shape(key, shapes, actions, self.params), {}
            for name, x in outcome.state.items():
                if x.shape != shapes[name].shape:
                    raise SimulatorError(
                        f"state.{name} has shape {shapes[name].shape} after reset, but {x.shape} after step"
                    )
                wide[name] = jax.ShapeDtypeStruct(x.shape, jnp.result_type(x.dtype, shapes[name].dtype))
            if all(x.dtype == shapes[name].dtype for name, x in wide.items()):
                self.has_departures = self._agents > 1 and outcome.terminated.shape != ()
                return wide
            shapes = wide

    def _settle(self, world: Arrays, outcome: Outcome, is_reset: bool) -> tuple[Arrays, Arrays]:
        """The world's arrays after `outcome`, and the events."""
        agents, limit = self._agents, self._spec.max_episode_steps
        events: Arrays
        reward = self._by_agent("reward", outcome.reward, np.float32)
        terminated = self._by_agent("terminated", outcome.terminated, bool)
        if outcome.truncated is None:
            is_cut = jnp.asarray(limit is not None and world["steps"] >= limit)
        else:
            is_cut = _shaped("truncated", outcome.truncated, (), (1,)).reshape(()).astype(bool)
        if agents == 1:
            done, valid = terminated[0] | is_cut, jnp.ones(1, bool)
            acting, changes = ~done[None], {}
            events = {"reward": reward, "first": valid & is_reset, "truncated": is_cut[None]}
        else:
            terminated |= world["has_left"]
            done, owed = terminated.all() | is_cut, world["owed"] + reward
            acting = self._by_agent("acting", outcome.acting, bool) & ~terminated & ~done
            valid = acting | done
            changes = {"acting": acting, "has_left": terminated, "has_begun": world["has_begun"] | valid}
            changes["owed"] = jnp.where(valid, 0, owed)
            events = {"reward": jnp.where(valid, owed, 0), "first": valid & ~world["has_begun"]}
            events |= {"truncated": is_cut & ~world["has_left"], MOVE_REWARD: reward}
        events |= {"valid": valid, "terminated": terminated & done, "info": self._info(outcome.info, valid)}
        if self._spec.masked != (outcome.legal is not None):
            raise SimulatorError("an Outcome must have `legal` exactly where the spec has masked=True")
        if self._spec.masked:
            legal = _shaped("legal", outcome.legal, world["legal"].shape, world["legal"].shape[1:])
            changes["legal"] = legal.astype(bool) | ~acting[:, None]
        changes["observation"] = self._observe(outcome.observation, world["observation"], valid)
        changes["state"] = {
            name: x.astype(self._state_shapes[name].dtype) for name, x in outcome.state.items()
        }
        return world | changes | {"done": done, "key": world["key"] + KEY_STRIDE}, events

    def _by_agent(self, name: str, value: Tensor, dtype: type) -> jax.Array:
        return jnp.broadcast_to(_shaped(name, value, (self._agents,), ()).astype(dtype), (self._agents,))

    def _observe(self, observation: Tree, latest: tuple[jax.Array, ...], valid: jax.Array) -> Tree:
        """The leaves of `observation` for the valid agents, and the latest ones for the others."""
        axis, leaves = (self._agents,) if self._agents > 1 else (), []
        for leaf, old in zip(self._observations.leaves, latest, strict=True):
            try:
                new = _shaped(leaf.key, leaf.pick(observation), (*axis, *leaf.shape))
            except LookupError as error:
                raise SimulatorError(str(error)) from None
            leaves.append(jnp.where(by_row(valid, old), new.astype(old.dtype), old))
        return tuple(leaves)

    def _info(self, info: Mapping[str, Any] | None, valid: jax.Array) -> Arrays:
        """Info with an entry for each agent, which is 0 unless it is valid."""
        rows: Arrays = {}
        for name, value in (info or {}).items():
            if isinstance(value, Mapping):
                rows[name] = self._info(value, valid)
            else:
                x = jnp.asarray(value)
                if self._agents == 1 or x.shape[:1] != (self._agents,):
                    x = jnp.broadcast_to(x, (self._agents, *x.shape))
                rows[name] = jnp.where(by_row(valid, x), x, jnp.zeros_like(x)).astype(x.dtype)
            rows[f"_{name}"] = valid
        return rows


def zero_actions(spec: Spec, rows: int) -> Tree:
    layout = Layout("action", spec.action_space)
    return layout.build([x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in layout.zeros(rows)])


def _require_outcome(function: str, given: object) -> Outcome:
    if not isinstance(given, Outcome):
        raise SimulatorError(f"{function} returned {type(given).__name__}, not an Outcome")
    return given


def _shaped(name: str, value: Tensor, *shapes: tuple[int, ...]) -> jax.Array:
    x = jnp.asarray(value)
    if x.shape not in shapes:
        raise SimulatorError(f"{name} has shape {x.shape}, not {' or '.join(map(str, shapes))}")
    return x
