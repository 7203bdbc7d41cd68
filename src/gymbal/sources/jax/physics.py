"""The adapter that Brax and MuJoCo Playground share, whose states have the same form."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from gymbal._utils.attributes import resolve_attribute
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.sources._common.introspection import layers_of
from gymbal.sources.jax.env import JaxEnv
from gymbal.sources.jax.trees import space_of
from gymbal.sources.jax.world import Outcome

MJX_PARAMETERS = (
    *("body_mass", "body_inertia", "body_ipos", "geom_friction", "dof_damping", "dof_armature"),
    *("actuator_gainprm", "actuator_biasprm", "actuator_gear", "opt.gravity"),
)
"""The fields of the model that each world has for itself. Meshes and the rest are shared."""

_TRAINING_WRAPPERS = ("brax.envs.wrappers.training", "mujoco_playground._src.wrapper")


class Physics:
    """The pure functions of a simulator that keeps its model in the attribute `model_name`.

    A step is `repeats` steps of the simulator, or fewer if the episode ends.
    """

    def __init__(self, simulator: Any, model_name: str, parameters: Sequence[str], repeats: int = 1) -> None:
        for layer in layers_of(simulator):
            if any(
                x.__module__ in _TRAINING_WRAPPERS and x.__name__ != "Wrapper" for x in type(layer).__mro__
            ):
                raise UsageError(
                    f"{type(layer).__name__} batches, limits or restarts episodes, which gymbal does itself: "
                    "give the raw env, from `brax.envs.get_environment` or Playground's `registry.load`"
                )
        self._simulator, self._model_name, self._repeats = simulator, model_name, repeats
        self._model: Any = getattr(simulator.unwrapped, model_name, None)
        self._params = {} if self._model is None else {name: self._field(name) for name in parameters}

    def batch(self, name: str, num_envs: int, episode_length: int | None, **more: Any) -> JaxEnv:
        """`more` are further arguments of JaxEnv."""
        reset = jax.jit(self._reset)  # it keeps this trace for the batch
        example = reset.eval_shape(np.zeros(2, np.uint32), self._params)
        spec = Spec(
            num_envs=num_envs,
            observation_space=space_of(example.observation),
            action_space=spaces.Box(-1, 1, (self._simulator.action_size,)),
            max_episode_steps=episode_length and -(-episode_length // self._repeats),
            render_fps=None if self._model is None else 1 / float(self._simulator.dt * self._repeats),
        )
        return JaxEnv(
            spec,
            reset,
            self._step,
            self._params,
            reseed=_reseed,
            name=name,
            simulator=self._simulator,
            **more,
        )

    def _field(self, name: str) -> jax.Array:
        value = getattr(*resolve_attribute(self._model, name))
        if not isinstance(value, jax.Array):
            raise UsageError(f"the model's {name} is fixed when it is compiled, so it cannot be a parameter")
        return value

    def _reset(self, key: jax.Array, params: dict[str, jax.Array]) -> Outcome:
        with self._using(params):
            state = self._simulator.reset(key)
        return Outcome(state, state.obs, info=state.metrics)

    def _step(self, key: jax.Array, state: Any, action: jax.Array, params: dict[str, jax.Array]) -> Outcome:
        def again(_: int, before: Any) -> Any:
            after = self._simulator.step(jax.tree.map(lambda x: x, before), action)  # it writes into dicts
            after = after.replace(reward=before.reward + after.reward)
            return jax.tree.map(partial(jnp.where, before.done != 0), before, after)

        with self._using(params):
            state = self._simulator.step(state, action)
            if self._repeats > 1:
                state = jax.lax.fori_loop(1, self._repeats, again, state)
        return Outcome(state, state.obs, state.reward, state.done, info=state.metrics)

    @contextmanager
    def _using(self, params: dict[str, jax.Array]) -> Iterator[None]:
        """Give the simulator one world's model while it is traced, as its own randomisers do."""
        if not params:
            yield
            return
        setattr(self._simulator.unwrapped, self._model_name, self._model.tree_replace(params))
        try:
            yield
        finally:
            setattr(self._simulator.unwrapped, self._model_name, self._model)


def _reseed(key: jax.Array, state: Any) -> Any:
    """`step` takes no key, so a task that needs one keeps it in its info."""
    return state.replace(info=state.info | {"rng": key}) if "rng" in state.info else state
