"""Pgx's board and card games. A player's row is that of its id, and the key decides which id begins."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from gymbal.core.errors import UsageError, import_extra, unknown
from gymbal.core.spec import Spec
from gymbal.sources._common.options import BatchedFactory, Options

if TYPE_CHECKING:
    from gymbal.sources.jax import JaxEnv


def find(name: str, kwargs: Mapping[str, Any]) -> BatchedFactory:
    pgx = import_extra("pgx", "pgx")
    if name not in pgx.available_envs():
        raise unknown("id", f"pgx:{name}", [f"pgx:{known}" for known in pgx.available_envs()])
    if kwargs:
        raise UsageError("Pgx's ids take no env_kwargs: build the game's own class, and give that to make")
    return BatchedFactory(
        lambda num_envs: adapt(pgx.make(name), Options(num_envs=num_envs)), is_on_device=True
    )


def adapt(game: Any, options: Options) -> JaxEnv:
    import jax

    from gymbal.sources.jax import JaxEnv, Outcome
    from gymbal.sources.jax.trees import space_of

    players = jax.numpy.arange(game.num_players)

    def outcome(state: Any) -> Outcome:
        obs = state.observation
        if len(players) > 1:
            # The deprecated argument is the only way to the last mover's view.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                obs = jax.vmap(game.observe, (None, 0))(state, players)
        flags, acting = (state.terminated, state.truncated), players == state.current_player
        kept = state.replace(observation=None)  # a second copy would be chosen and written at each step
        return Outcome(kept, obs, state.rewards, *flags, state.legal_action_mask, acting)

    def reset(key: Any, params: None) -> Outcome:
        return outcome(game.init(key))

    def step(key: Any, state: Any, actions: Any, params: None) -> Outcome:
        state = state.replace(observation=game.observe(state))
        return outcome(game.step(state, actions[state.current_player] if len(players) > 1 else actions, key))

    example = jax.eval_shape(game.init, np.zeros(2, np.uint32))
    names = tuple(f"player_{player}" for player in range(len(players)))
    spec = Spec(
        num_envs=options.num_envs,
        agents=names if len(players) > 1 else ("agent",),
        observation_space=space_of(example.observation),
        action_space=spaces.Discrete(len(example.legal_action_mask)),
        masked=True,
        turn_based=len(players) > 1,
    )
    return JaxEnv(spec, reset, step, name=f"pgx:{game.id}", simulator=game)
