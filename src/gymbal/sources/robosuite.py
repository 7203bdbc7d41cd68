"""robosuite's envs and their ids, and LIBERO's envs, which are built on it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array
from gymbal.core.errors import SnapshotError, UsageError, import_extra, require_known, unknown
from gymbal.core.spec import Spec
from gymbal.core.text import ANY_TEXT
from gymbal.sources._common.adapter import World
from gymbal.sources._common.introspection import layers_of
from gymbal.sources._common.options import Maker, Options
from gymbal.sources._common.seeding import IsolatedGenerators, fit_seed
from gymbal.state import Encoded
from gymbal.state.saving import Common

_INSTRUCTION = "instruction"
_PICTURE_SIZE = 480


def find(name: str, kwargs: Mapping[str, Any]) -> Maker:
    return partial(_make, name, kwargs)


def adapt(simulator: Any, options: Options) -> World:
    return _RobosuiteWorld(simulator)


def _make(name: str, kwargs: Mapping[str, Any]) -> Any:
    robosuite = import_extra("robosuite", "robosuite")
    tasks = robosuite.environments.REGISTERED_ENVS
    if name not in tasks:
        raise unknown("id", f"robosuite:{name}", [f"robosuite:{each}" for each in tasks])
    parameters = inspect.signature(tasks[name].__init__).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        require_known(f"argument of {name}", kwargs, list(parameters)[1:])
    arguments = {"robots": ["Panda"] * (2 if name.startswith("TwoArm") else 1)} | dict(kwargs)
    # The constructor draws the sizes of objects. Without `hard_reset` they stay, so all copies get the same.
    generators = IsolatedGenerators()
    generators.seed(0)
    return generators.run(partial(tasks[name], **copy_containers(arguments)))


class _RobosuiteWorld(World):
    """The adapter of one env. It has global generators of its own, since robosuite draws from those."""

    unsaved = (*World.unsaved, "env", "_core", "_flipped")

    def __init__(self, env: Any) -> None:
        from robosuite import macros

        self.env, self._core, self._generators = env, layers_of(env)[-1], IsolatedGenerators()
        self._seeds = np.random.default_rng()
        seen, core = self._restart(), self._core  # only a reset shows the shapes of all observations
        pictures = {name for name, each in core._observables.items() if each.modality == "image"}
        self._flipped = pictures | {"image-state"} if macros.IMAGE_CONVENTION == "opengl" else set()
        parts: dict[str, spaces.Space[Any]] = {name: _space_of(np.asarray(x)) for name, x in seen.items()}
        if self._instruction() is not None:
            parts[_INSTRUCTION] = ANY_TEXT
        low, high = (np.asarray(side, np.float32) for side in core.action_spec)
        spec = Spec(
            num_envs=1,
            observation_space=spaces.Dict(list(parts.items())),
            action_space=spaces.Box(low, high),
            max_episode_steps=None if core.ignore_done else core.horizon,
            render_fps=core.control_freq,
        )
        super().__init__(env, spec)

    @property
    def unwrapped(self) -> Any:
        return self._core

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        options = options or {}
        require_known("reset option", options, ["init_state"] if hasattr(self.env, "set_init_state") else [])
        for name, *_ in self.set_attr_log.get_state() if self._core.hard_reset else ():
            if name.startswith("sim.model."):
                raise UsageError(f"{name} would be lost in a new model: make the env with hard_reset=False")
        if seed is not None:
            self._generators.seed(fit_seed(seed))
            self._seeds = np.random.default_rng(seed)
        seen = self._restart()
        if "init_state" in options:
            seen = self._generators.run(self.env.set_init_state, np.asarray(options["init_state"]))
        return self._observe(seen), {"success": bool(self._core._check_success())}

    def step(self, action: Any) -> Any:
        core = self._core
        self._use_own_context()
        ignores_horizon, core.ignore_done = core.ignore_done, True  # so `done` is only the task's own ending
        try:
            seen, reward, done, info = self._generators.run(self.env.step, action.astype(float))
        finally:
            core.ignore_done = ignores_horizon
        truncated = not ignores_horizon and core.timestep >= core.horizon
        info = info | {"success": bool(core._check_success())}
        return self._observe(seen), reward, bool(done), truncated, info

    def render(self) -> Any:
        if not self._use_own_context():
            raise UsageError("cannot render this env: make it with has_offscreen_renderer=True")
        core, size = self._core, _PICTURE_SIZE
        return np.flipud(core.sim.render(size, size, camera_name=core.render_camera))

    def save_world(self, episodes: bool, common: Common | None = None) -> Encoded:
        if episodes:
            raise SnapshotError(
                "cannot save an episode of robosuite, which builds its model and controllers anew for each: "
                "call `snapshot(episodes=False)`"
            )
        return super().save_world(episodes, common)

    def close(self) -> None:
        self._free_context()
        self.env.close()

    def _restart(self) -> Any:
        core = self._core
        self._use_own_context()
        if core.hard_reset and not core.deterministic_reset:
            self._free_context()
        if hasattr(core, "rng"):  # its samplers may hold it, so it is seeded in place
            core.rng.bit_generator.state = np.random.PCG64(self._seeds.integers(2**63)).state
        return self._generators.run(self.env.reset)

    def _observe(self, seen: Mapping[str, Any]) -> dict[str, Any]:
        parts: Any = self.spec.observation_space
        arrays: dict[str, Any] = {name: np.asarray(x, parts[name].dtype) for name, x in seen.items()}
        arrays |= {name: arrays[name][::-1] for name in self._flipped & arrays.keys()}
        return arrays | {_INSTRUCTION: self._instruction()}

    def _instruction(self) -> Any:
        """LIBERO's instruction, or that in the episode's metadata, where RoboCasa puts it. Else None."""
        in_metadata = self._core.get_ep_meta().get("lang") if hasattr(self._core, "get_ep_meta") else None
        return vars(self.env).get("language_instruction", in_metadata)

    def _use_own_context(self) -> Any:
        """Make its OpenGL context current, if it has one. robosuite would draw in another world's."""
        if context := getattr(self._core.sim, "_render_context_offscreen", None):
            context.gl_ctx.make_current()
        return context

    def _free_context(self) -> None:
        """Free it now. The garbage collector would delete the buffers of whichever is current then."""
        if context := self._use_own_context():
            context.con.free()
            context.gl_ctx.free()


def _space_of(value: Array) -> spaces.Box:
    if value.dtype == np.uint8:
        return spaces.Box(0, 255, value.shape, np.uint8)
    if value.ndim == 3 and value.dtype.kind == "i":  # a segmentation
        return spaces.Box(-1, np.iinfo(np.int32).max, value.shape, np.int32)
    return spaces.Box(-np.inf, np.inf, value.shape, np.float32 if value.dtype == np.float32 else np.float64)
