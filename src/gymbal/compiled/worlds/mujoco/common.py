"""What the MuJoCo tasks share: their model files and spaces, and the parts of their functions."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.compiled.simulator import Simulator
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError

Action = tuple[float, ...]
PLACE = ("x_position", "y_position", "distance_from_origin")
"""The info that `locate` writes."""
_ASSETS = Path(gymnasium.__file__).parent / "envs" / "mujoco" / "assets"


def load(xml_file: str | os.PathLike[str]) -> Any:
    """The `MjModel` of a file. As in Gymnasium, a bare name is that of one of its own files."""
    from gymbal.compiled.mujoco.library import load_model  # it imports MuJoCo

    if not isinstance(xml_file, str | os.PathLike):
        raise UsageError(f"xml_file must be a path, not {xml_file!r}")
    is_bare = isinstance(xml_file, str) and not xml_file.startswith((".", "~"))
    return load_model(_ASSETS / xml_file if is_bare else os.path.expanduser(xml_file))


def body_id(model: Any, body: int | str) -> int:
    try:
        return int(model.body(body).id)
    except (KeyError, IndexError, TypeError) as error:
        raise UsageError(f"the model has no body {body!r}: {error}") from None


def task(
    model: Any,
    frame_skip: int,
    observation_size: int,
    *,
    parameters: dict[str, Any],
    step_info: Sequence[str],
    reset_info: Sequence[str] = (),
    max_episode_steps: int = 1000,
    **more: Any,
) -> Simulator:
    """A task's `Simulator`. Its state is its info: steps give both lists of it, and resets only one."""
    low, high = model.actuator_ctrlrange.astype(np.float32).T
    kinds: dict[str, Any] = {"tendon_length": (float, (model.ntendon,))}
    kinds["tendon_velocity"] = kinds["tendon_length"]
    state = {name: kinds.get(name, float) for name in (*reset_info, *step_info)}
    return Simulator(
        model=model,
        observation_space=spaces.Box(-np.inf, np.inf, (observation_size,), np.float64),
        action_space=spaces.Box(low, high),
        state=state,
        info=list(state),
        reset_info=reset_info,
        parameters={"frame_skip": check_int("frame_skip", frame_skip, 1), **parameters},
        max_episode_steps=max_episode_steps,
        render_fps=round(1 / (model.opt.timestep * frame_skip)),
        **more,
    )


def add_noise(world: Any, values: Array, scale: float) -> None:
    for index in range(len(values)):
        values[index] += world.uniform(-scale, scale)


def start_uniform(world: Any) -> None:
    """Disturb the positions and the velocities uniformly."""
    add_noise(world, world.data.qpos, world.reset_noise_scale)
    add_noise(world, world.data.qvel, world.reset_noise_scale)


def start_normal(world: Any) -> None:
    """Disturb the positions uniformly, and the velocities normally."""
    add_noise(world, world.data.qpos, world.reset_noise_scale)
    for index in range(len(world.data.qvel)):
        world.data.qvel[index] += world.reset_noise_scale * world.standard_normal()


def act(world: Any, action: Action) -> float:
    """Simulate one step under the action, and return the sum of the action's squares."""
    effort = 0.0
    for index in range(len(action)):
        world.data.ctrl[index] = action[index]
        effort += action[index] * action[index]
    world.simulate(world.frame_skip)
    return effort


def locate(world: Any) -> None:
    world.x_position, world.y_position = world.data.qpos[0], world.data.qpos[1]
    world.distance_from_origin = math.hypot(world.x_position, world.y_position)


def speed(world: Any, before: float, after: float) -> float:
    seconds: float = world.model.opt.timestep * world.frame_skip
    return (after - before) / seconds


def squares(values: Array, low: float = -math.inf, high: float = math.inf) -> float:
    """The sum of the squares of the clipped values."""
    total = 0.0
    for value in values.flat:
        clipped = min(max(value, low), high)
        total += clipped * clipped
    return total


def put(out: Array, at: int, values: Array, low: float = -math.inf, high: float = math.inf) -> int:
    """Write the clipped values into `out` from index `at` on, and return the index after them."""
    for value in values.flat:
        out[at] = min(max(value, low), high)
        at += 1
    return at
