"""gymnax, through its raw `reset_env` and `step_env`, since `step` restarts by itself."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from gymbal.core.errors import UsageError, import_extra, unknown
from gymbal.core.spec import Spec
from gymbal.sources._common.introspection import is_a
from gymbal.sources._common.options import BatchedFactory, Options

if TYPE_CHECKING:
    from gymbal.sources.jax import JaxEnv

CLASSES = "gymnax.environments.environment:Environment", "gymnax.wrappers.purerl:GymnaxWrapper"


def is_pair(source: object) -> bool:
    """Whether `source` is an env with its parameters, as `gymnax.make` returns them."""
    return type(source) is tuple and len(source) == 2 and [is_a(x, *CLASSES) for x in source] == [True, False]


def find(name: str, kwargs: Mapping[str, Any]) -> BatchedFactory:
    """An entry of `kwargs` sets the parameter of its name. The others go to the simulator's constructor."""
    gymnax = import_extra("gymnax", "gymnax")
    _require_true_flags(gymnax.environments.environment.Environment)
    if name not in gymnax.registered_envs:
        raise unknown("id", f"gymnax:{name}", [f"gymnax:{known}" for known in gymnax.registered_envs])
    _, defaults = gymnax.make(name)
    values = {key: value for key, value in kwargs.items() if hasattr(defaults, key)}
    try:
        simulator, params = gymnax.make(name, **{key: kwargs[key] for key in kwargs.keys() - values.keys()})
    except TypeError as error:
        raise UsageError(f"cannot make {name}: {error}. Its parameters are {list(vars(defaults))}") from error
    return BatchedFactory(partial(_batch, simulator, params.replace(**values)), is_on_device=True)


def adapt(live: Any, options: Options) -> JaxEnv:
    simulator, params = live if is_pair(live) else (live, live.default_params)
    methods = (getattr(type(simulator), name, None) for name in ("reset", "step"))
    if not all(getattr(method, "__module__", "").startswith("gymnax.environments") for method in methods):
        raise UsageError(
            f"{type(simulator).__name__} changes gymnax's `reset` or `step`, which gymbal would bypass: "
            "give the raw env, and use gymbal's wrappers or a pipeline"
        )
    _require_true_flags(simulator)
    return _batch(simulator, params, options.num_envs)


def _require_true_flags(simulator: Any) -> None:
    if not hasattr(simulator, "is_truncated"):
        raise UsageError(
            "this gymnax reports a time limit as a termination: `pip install 'gymnax>=1'`, which needs "
            "Gymnasium below 1.4"
        )


def _batch(simulator: Any, params: Any, num_envs: int) -> JaxEnv:
    from gymnax.environments.spaces import gymnax_space_to_gym_space

    from gymbal.sources.jax import JaxEnv, Outcome

    def reset(key: Any, params: Any) -> Outcome:
        obs, state = simulator.reset_env(key, params)
        return Outcome(state, obs, truncated=False)

    def step(key: Any, state: Any, action: Any, params: Any) -> Outcome:
        obs, state, reward, terminated, info = simulator.step_env(key, state, action, params)
        return Outcome(state, obs, reward, terminated, simulator.is_truncated(state, params), info=info)

    # An int for a float, as in `g=2`, would make a parameter of whole numbers.
    for name, value in getattr(params, "__dict__", {}).items():
        if type(value) is int and type(getattr(type(params), name, None)) is float:
            params = params.replace(**{name: float(value)})
    limit = getattr(params, "max_steps_in_episode", None)
    spec = Spec(
        num_envs=num_envs,
        observation_space=gymnax_space_to_gym_space(simulator.observation_space(params)),
        action_space=gymnax_space_to_gym_space(simulator.action_space(params)),
        max_episode_steps=None if limit is None else int(limit),
    )
    name = f"gymnax:{simulator.name}"
    return JaxEnv(spec, reset, step, params, name=name, simulator=simulator)
