"""Brax's raw envs. Its training wrappers would restart from one cached state for ever."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError, import_extra, unknown
from gymbal.sources._common.options import BatchedFactory, Options

if TYPE_CHECKING:
    from gymbal.sources.jax import JaxEnv

_EPISODE_LENGTH = 1000
"""The default of `brax.envs.create`. A raw env has no time limit."""
_OWN_PARAMETERS = (
    *("link.inertia.mass", "link.inertia.i", "geom_friction", "dof.damping", "dof.armature"),
    *("dof.stiffness", "actuator.gain", "actuator.gear", "gravity"),
)
"""What each world has for itself in Brax's own physics, which ignores MuJoCo's fields for the same."""


def find(name: str, kwargs: Mapping[str, Any]) -> BatchedFactory:
    envs = import_extra("brax.envs", "brax")
    if name not in envs._envs:
        raise unknown("id", f"brax:{name}", [f"brax:{known}" for known in envs._envs])
    arguments = dict(kwargs)
    episode_length = check_int("episode_length", arguments.pop("episode_length", _EPISODE_LENGTH), 1)
    parameters = arguments.pop("parameters", ())
    try:
        simulator = envs.get_environment(name, **arguments)
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot make {name}: {error}") from error
    return BatchedFactory(
        lambda num_envs: _batch(simulator, num_envs, episode_length, parameters), is_on_device=True
    )


def adapt(simulator: Any, options: Options) -> JaxEnv:
    return _batch(simulator, options.num_envs, _EPISODE_LENGTH, ())


def _batch(simulator: Any, num_envs: int, episode_length: int, parameters: Sequence[str]) -> JaxEnv:
    import mujoco

    from gymbal.sources.jax.physics import MJX_PARAMETERS, Physics

    base = simulator.unwrapped
    backend = base.backend if hasattr(base, "sys") else None
    if backend not in ("mjx", None) and int(mujoco.__version__.partition(".")[0]) >= 4:
        raise UsageError(
            f"Brax's backend {backend!r} fails on MuJoCo {mujoco.__version__}: `pip install 'mujoco<4' "
            """'mujoco-mjx<4'`, or pass env_kwargs={"backend": "mjx"}"""
        )

    def render(state: Any) -> Any:
        return simulator.render([state.pipeline_state])[0]

    physics = Physics(
        simulator, "sys", [*(MJX_PARAMETERS if backend == "mjx" else _OWN_PARAMETERS), *parameters]
    )
    name = f"brax:{type(base).__name__} on {backend}"
    return physics.batch(name, num_envs, episode_length, render=render if backend else None)
