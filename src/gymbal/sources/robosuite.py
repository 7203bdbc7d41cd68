"""robosuite's envs and their ids, and LIBERO's envs, which are built on it."""

from __future__ import annotations

import inspect
import math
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
from gymbal.sources._common.timing import step_limit, steps_per_second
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
    return IsolatedGenerators(0).run(partial(tasks[name], **copy_containers(arguments)))


class _RobosuiteWorld(World):
    """The adapter of one env. It has global generators of its own, since robosuite draws from those."""

    unsaved = (*World.unsaved, "env", "_core", "_flipped")

    def __init__(self, env: Any) -> None:
        core = layers_of(env)[-1]
        self.env, self._core, self._generators = env, core, IsolatedGenerators()
        self._seeds = np.random.default_rng()
        observation_space, action_space = self._find_spaces()
        spec = Spec(
            num_envs=1,
            observation_space=observation_space,
            action_space=action_space,
            max_episode_steps=step_limit(
                layers_of(env), limit=math.inf if core.ignore_done else core.horizon
            ),
            render_fps=steps_per_second(layers_of(env)),
        )
        super().__init__(env, spec)

    def _find_spaces(self) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
        from robosuite import macros

        self._prepare_reset(None)
        start, core = self._generators.run(self.env.reset), self._core  # only a reset shows all the shapes
        pictures = {name for name, each in core._observables.items() if each.modality == "image"}
        self._flipped = pictures | {"image-state"} if macros.IMAGE_CONVENTION == "opengl" else set()
        parts: dict[str, spaces.Space[Any]] = {name: _space_of(np.asarray(x)) for name, x in start.items()}
        if self._instruction() is not None:
            parts[_INSTRUCTION] = ANY_TEXT
        low, high = (np.asarray(side, np.float32) for side in core.action_spec)
        return spaces.Dict(list(parts.items())), spaces.Box(low, high)

    @property
    def unwrapped(self) -> Any:
        return self._core

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        options = options or {}
        require_known("reset option", options, ["init_state"] if hasattr(self.env, "set_init_state") else [])
        self._require_lasting_model()
        self._prepare_reset(seed)
        observation = self._generators.run(self.env.reset)
        if "init_state" in options:
            observation = self._generators.run(self.env.set_init_state, np.asarray(options["init_state"]))
        return self._observe(observation), self._with_success({})

    def step(self, action: Any) -> Any:
        observation, reward, done, info = self._step_without_horizon(action.astype(float))
        return self._observe(observation), reward, bool(done), self._is_at_horizon(), self._with_success(info)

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

    def _step_without_horizon(self, action: Any) -> Any:
        """The env's step, in which `done` is only the task's own ending."""
        core = self._core
        self._use_own_context()
        ignores_horizon, core.ignore_done = core.ignore_done, True
        try:
            return self._generators.run(self.env.step, action)
        finally:
            core.ignore_done = ignores_horizon

    def _is_at_horizon(self) -> bool:
        return bool(not self._core.ignore_done and self._core.timestep >= self._core.horizon)

    def _with_success(self, info: Mapping[str, Any]) -> dict[str, Any]:
        return {"success": bool(self._core._check_success()), **info}

    def _require_lasting_model(self) -> None:
        for name, *_ in self.set_attr_log.get_state() if self._core.hard_reset else ():
            if name.startswith("sim.model."):
                raise UsageError(f"{name} would be lost in a new model: make the env with hard_reset=False")

    def _prepare_reset(self, seed: int | None) -> None:
        core = self._core
        if seed is not None:
            self._generators.seed(fit_seed(seed))
            self._seeds = np.random.default_rng(seed)
        self._use_own_context()
        if core.hard_reset and not core.deterministic_reset:
            self._free_context()
        if hasattr(core, "rng"):  # its samplers may hold it, so it is seeded in place
            core.rng.bit_generator.state = np.random.PCG64(self._seeds.integers(2**63)).state

    def _observe(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        parts: Any = self.spec.observation_space
        arrays: dict[str, Any] = {name: np.asarray(x, parts[name].dtype) for name, x in observation.items()}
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


class GymWrapperWorld(_RobosuiteWorld):
    """The adapter of an env inside robosuite's `GymWrapper`, whose observations stay as they are."""

    def _find_spaces(self) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
        return self.env.observation_space, self.env.action_space

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        self._require_lasting_model()
        self._prepare_reset(seed)
        reset = partial(self.env.reset, seed=seed and fit_seed(seed), options=options)
        observation, info = self._generators.run(reset)
        return observation, self._with_success(info)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self._step_without_horizon(action)
        return observation, reward, terminated, truncated or self._is_at_horizon(), self._with_success(info)


def _space_of(value: Array) -> spaces.Box:
    if value.dtype == np.uint8:
        return spaces.Box(0, 255, value.shape, np.uint8)
    if value.ndim == 3 and value.dtype.kind == "i":  # a segmentation
        return spaces.Box(-1, np.iinfo(np.int32).max, value.shape, np.int32)
    return spaces.Box(-np.inf, np.inf, value.shape, np.float32 if value.dtype == np.float32 else np.float64)
