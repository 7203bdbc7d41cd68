"""MuJoCo Playground's raw envs, on MJX's JAX implementation.

In Warp's, all worlds share their contact buffers, so one cannot be paused, reset or restored exactly.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gymbal.core.errors import UsageError, import_extra, unknown
from gymbal.sources._common.options import BatchedFactory, Options

if TYPE_CHECKING:
    from gymbal.sources.jax import JaxEnv

_NO_WARP = (
    "on Warp, Playground's worlds share their contact buffers, so they cannot pause or restart exactly: "
    """load the task with config_overrides={"impl": "jax"}, or use mjlab"""
)


def find(name: str, kwargs: Mapping[str, Any]) -> BatchedFactory:
    """`kwargs` override the task's config, by dotted name."""
    registry = import_extra("mujoco_playground", "playground", "playground").registry
    if name not in registry.ALL_ENVS:
        raise unknown("id", f"playground:{name}", [f"playground:{known}" for known in registry.ALL_ENVS])
    overrides = ({"impl": "jax"} if "impl" in registry.get_default_config(name) else {}) | dict(kwargs)
    parameters = overrides.pop("parameters", ())
    if overrides.get("impl", "jax") != "jax" or overrides.get("vision"):
        raise UsageError(_NO_WARP)
    try:
        simulator = registry.load(name, config_overrides=overrides)
    except (KeyError, TypeError) as error:
        raise UsageError(f"cannot make {name}: {error}") from error
    return BatchedFactory(lambda num_envs: _batch(simulator, name, num_envs, parameters), is_on_device=True)


def adapt(simulator: Any, options: Options) -> JaxEnv:
    return _batch(simulator, type(simulator.unwrapped).__name__, options.num_envs, ())


def _batch(simulator: Any, name: str, num_envs: int, parameters: Sequence[str]) -> JaxEnv:
    from gymbal.sources.jax.physics import MJX_PARAMETERS, Physics

    config = simulator.unwrapped._config
    if simulator.mjx_model.impl.value != "jax":
        raise UsageError(_NO_WARP)
    physics = Physics(simulator, "_mjx_model", [*MJX_PARAMETERS, *parameters], config.get("action_repeat", 1))
    return physics.batch(
        f"playground:{name}",
        num_envs,
        config.get("episode_length"),
        render=lambda x: simulator.render([x])[0],
    )
