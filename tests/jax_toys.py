"""A small Env in JAX, as a user would write one. Import this inside a test, since it loads JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import gymbal
from gymbal.core.arguments import device_where, world_seeds


class Walk(gymbal.Env):
    """Each world starts at a random place in [0, 1), and an action `a` moves it by `a` and pays `a + 1`.

    It sees its place and its number of steps. It terminates at `goal`, and is truncated after `limit` steps.
    """

    fixed_attributes = ("goal", "limit")

    def __init__(self, num_envs=3, goal=3, limit=5):
        self.goal, self.limit = goal, limit
        self.spec = gymbal.Spec(
            num_envs=num_envs,
            observation_space=spaces.Box(0, np.inf, (2,)),
            action_space=spaces.Discrete(3),
            max_episode_steps=limit,
            device=jax.devices()[0],
        )
        self.world_state.update(
            key=jax.random.split(jax.random.key(0), num_envs),
            seen=jnp.zeros((num_envs, 2)),
            done=jnp.ones(num_envs, bool),
        )

    def reset(self, *, seed=None, where=None, options=None):
        seeds, where = world_seeds(seed, self.spec.num_envs), device_where(where, self.spec)
        if seeds is None or isinstance(seeds, list):
            seeds = np.array([-1 if s is None else s for s in seeds or [None] * len(where)], np.int32)
        state, step = _reset(self.world_state, seeds, where)
        self.world_state.update(state)
        return step

    def step(self, actions, *, where=None):
        where = device_where(where, self.spec)
        state, step = _step(self.world_state, jnp.asarray(actions), where, self.goal, self.limit)
        self.world_state.update(state)
        return step


@jax.jit
def _reset(state, seeds, where):
    def start(key, seen, seed, is_chosen):
        following, own = jax.random.split(jnp.where(seed < 0, key, jax.random.key(seed)))
        fresh = jnp.array([jax.random.uniform(own), 0])
        return jnp.where(is_chosen, following, key), jnp.where(is_chosen, fresh, seen)

    key, seen = jax.vmap(start)(state["key"], state["seen"], seeds, where)
    state, nobody = {"key": key, "seen": seen, "done": state["done"] & ~where}, jnp.zeros_like(where)
    return state, _result(state, jnp.zeros(len(where)), where, where, nobody, nobody, {})


@jax.jit
def _step(state, actions, where, goal, limit):
    valid = where & ~state["done"]
    seen = state["seen"] + jnp.stack([actions * valid, valid], axis=1)
    terminated, truncated = valid & (seen[:, 0] >= goal), valid & (seen[:, 1] >= limit)
    state = state | {"seen": seen, "done": state["done"] | terminated | truncated}
    reward, info = jnp.where(valid, actions + 1.0, 0), {"success": terminated, "_success": valid}
    reward = reward.astype(jnp.float32)
    return state, _result(state, reward, valid, jnp.zeros_like(valid), terminated, truncated, info)


def _result(state, reward, valid, first, terminated, truncated, info):
    return gymbal.Step(
        observation=state["seen"],
        reward=reward,
        valid=valid,
        first=first,
        terminated=terminated,
        truncated=truncated,
        acting=~state["done"],
        world_done=state["done"],
        info=info,
    )
