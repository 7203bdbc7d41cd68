"""A factory of Envs, registered with RLlib."""

from __future__ import annotations

import itertools
import os
import uuid
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError, import_extra
from gymbal.core.text import require_no_text
from gymbal.core.wrapper import Wrapper
from gymbal.trainers._common.refusals import check_name

Factory = Callable[[int], Env]

_NUMBERS = itertools.count()
_ORIGINALS: dict[tuple[int, str], Factory] = {}
"""The factories by process and token. RLlib keeps a pickle, whose pipeline is only a copy of the caller's."""
_LEARNING: weakref.WeakValueDictionary[str, Env] = weakref.WeakValueDictionary()
"""The open Env that learns, by token."""


def to_rllib(factory: Factory, *, name: str | None = None, masked: bool = False) -> str:
    """Register `factory` with RLlib, and return the name to give to `config.environment`.

    Each env runner calls `factory(num_envs)`: once for all its worlds if `gym_env_vectorize_mode` is
    "vector_entry_point", and otherwise with 1 for each. Several agents make a `MultiAgentEnv`. An episode's
    raw return and its length are `r` and `l` in `raw_episode` of its last info. Ray is not started.

    Learned pipeline state is not shared, so only one Env may learn, and only in this process.

    Args:
        factory: A function from a number of worlds to a new Env. Ray pickles it.
        name: By default `gymbal-0`, `gymbal-1` and so on. A checkpoint finds its env by this name.
        masked: Show observations as `{"action_mask", "observations"}` also if the simulator does not declare
            its mask. A declared one is always shown.
    """
    if not callable(factory):
        raise UsageError(
            f"RLlib builds its own envs, so to_rllib takes a function and not a {type(factory).__name__}: "
            "write `lambda num_envs: gymbal.make(source, num_envs)`"
        )
    check_name(name)
    registry = import_extra("ray.tune.registry", "rllib", "ray[rllib]")
    name, token = name or f"gymbal-{next(_NUMBERS)}", uuid.uuid4().hex
    registry.register_env(name, partial(_create, factory, token, bool(masked), {}))
    _ORIGINALS[os.getpid(), token] = factory
    return name


def _create(
    factory: Factory,
    token: str,
    masked: bool,
    is_dict: dict[tuple[str, ...], bool],
    context: Mapping[str, Any],
) -> Any:
    from gymbal.trainers.rllib.envs import adapt

    wanted = context.get("num_envs", 1)  # only the vector entry point adds it
    env = _ORIGINALS.get((os.getpid(), token), factory)(wanted)
    require_env(env, "to_rllib, from its factory,")
    try:
        require_no_text(env.spec.observation_space, "to_rllib")
        if env.spec.num_envs != wanted:
            raise UsageError(
                f"factory({wanted}) gave {env.spec.num_envs} worlds: pass the number to gymbal.make"
            )
        if env.spec.learns:
            env = _SoleLearner(env, token)
        return adapt(env, "num_envs" in context, masked, is_dict)
    except BaseException:
        env.close()
        raise


class _SoleLearner(Wrapper):
    """The one open Env of a registration whose pipeline learns. A second one is refused."""

    def __init__(self, env: Env, token: str) -> None:
        # A refusal fails the whole algorithm, whose first copy must not stand in the way of the next one.
        if _LEARNING.pop(token, None) is not None or (os.getpid(), token) not in _ORIGINALS:
            raise UsageError(
                "each of RLlib's copies of this env would learn a pipeline of its own, which nothing joins: "
                "fit the pipeline first and leave out learn=True, or use RLlib's MeanStdFilter, or keep to "
                "one copy in this process (num_env_runners=0, no evaluation runner, and for several worlds "
                'gym_env_vectorize_mode="vector_entry_point")'
            )
        super().__init__(env)
        self._token, _LEARNING[token] = token, self

    def close(self) -> None:
        if _LEARNING.get(self._token) is self:
            del _LEARNING[self._token]
        super().close()
