"""Old Gym's envs and ids, from 0.21 to 0.26. An env's API is read from the env, not from the version."""

from __future__ import annotations

import copy
import inspect
import sys
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal._utils.copying import copy_containers
from gymbal.core.errors import UsageError, import_extra, require_known, unknown
from gymbal.core.spec import Spec
from gymbal.sources._common.adapter import World
from gymbal.sources._common.introspection import layers_of, offers_pictures, wrappers_of
from gymbal.sources._common.options import Maker, Options
from gymbal.sources._common.seeding import report_lost_seed
from gymbal.sources._common.signatures import declares, import_registrar, require_no_options, takes
from gymbal.sources._common.timing import step_limit, steps_per_second

_PICTURE_MODES = ("rgb_array", "single_rgb_array", "rgb_array_list")


def find(name: str, kwargs: Mapping[str, Any]) -> Maker:
    gym = _gym()
    module, _, env_id = name.rpartition(":")
    if module:
        import_registrar(module, f"gym:{name}")
    registry = gym.envs.registry
    known = dict(registry) if isinstance(registry, dict) else {spec.id: spec for spec in registry.all()}
    versions = [each for each in known if each.rpartition("-v")[0] == env_id]
    newest = max(versions, key=lambda each: (len(each), each), default=None)
    if (registered := known.get(env_id, known.get(newest))) is None:
        hint = "if another package registers it, write gym:module:id"
        if module:
            hint = f"the module {module!r} does not register it"
        raise unknown("id", f"gym:{env_id}", [f"gym:{each}" for each in known], hint)
    # The maker carries the registration, so a worker knows ids that the caller added.
    registered = copy.copy(registered)
    if isinstance(entry := registered.entry_point, str) and entry.startswith("__main__:"):
        registered.entry_point = getattr(sys.modules["__main__"], entry.partition(":")[2])
    return partial(_make, module, registered, kwargs)


def adapt(simulator: Any, options: Options) -> _GymWorld:
    return _GymWorld(simulator)


def _gym() -> Any:
    return import_extra("gym", "gym")


def _make(module: str, registered: Any, kwargs: Mapping[str, Any]) -> Any:
    gym = _gym()
    if module:
        import_registrar(module, f"gym:{module}:{registered.id}")
    arguments = copy_containers(dict(kwargs))
    try:
        entry = registered.entry_point
        creator = gym.envs.registration.load(entry) if isinstance(entry, str) else entry
        of_make = [name for name in inspect.signature(gym.make).parameters if name not in ("id", "kwargs")]
        known = [*inspect.signature(creator).parameters, *of_make]
        require_known(f"argument of {registered.id}", [x for x in kwargs if not takes(creator, x)], known)
        if "disable_env_checker" in of_make:
            arguments.setdefault("disable_env_checker", True)
        # Up to 0.25 the mode is an argument of `render`. There, one given now would draw at every step.
        needs_mode = hasattr(creator, "render") and not _takes_mode(creator)
        is_free = takes(creator, "render_mode") and "render_mode" not in getattr(registered, "kwargs", ())
        if needs_mode and is_free and offers_pictures(creator):
            arguments.setdefault("render_mode", "rgb_array")
        # 0.25's TimeLimit writes its limit into the registration, which is every world's.
        return copy.copy(registered).make(**arguments)
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise UsageError(f"cannot make {registered.id}: {error}") from error


class GymLayers(World):
    """The base of the adapters for simulators that are built of Gym's envs and wrappers."""

    unsaved = (*World.unsaved, "_frame")

    def __init__(self, env: Any) -> None:
        layers = layers_of(env)
        spec = Spec(
            num_envs=1,
            observation_space=_space(env.observation_space, "observation"),
            action_space=_space(env.action_space, "action"),
            max_episode_steps=step_limit(layers),
            render_fps=steps_per_second(layers),
        )
        super().__init__(env, spec)
        self._frame: Any = None

    @property
    def unwrapped(self) -> Any:
        return layers_of(self.env)[-1]  # DI-engine's envs are their own `unwrapped`, whatever they wrap

    def render(self) -> Any:
        if (env := next(filter(offers_pictures, layers_of(self.env)), None)) is None:
            raise UsageError("cannot render a simulator that does not offer 'rgb_array'")
        mode = getattr(env, "render_mode", None)
        try:
            if mode in _PICTURE_MODES:
                frame = env.render()
            elif mode is None and _takes_mode(env.unwrapped):
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", DeprecationWarning)  # 0.25 objects to `mode`
                    frame = env.render(mode="rgb_array")
            else:
                raise UsageError(
                    f"cannot render a simulator whose render_mode is {mode!r}: "
                    "make it with render_mode='rgb_array'"
                )
        except _gym().error.DependencyNotInstalled as error:
            raise UsageError(f"cannot render: {error}") from error
        if isinstance(frame, list):  # the frames since the last call, which may be none
            frame = self._frame = frame[-1] if frame else self._frame
        return frame


class _GymWorld(GymLayers):
    """The adapter of one old Gym env. It reads from the env's signatures how to seed and reset it."""

    def __init__(self, env: Any) -> None:
        gym = _gym()
        if getattr(env, "is_vector_env", False) or isinstance(env.unwrapped, gym.vector.VectorEnv):
            raise UsageError("old Gym's vector envs are not supported: pass one env's id, and num_envs")
        chain = [env, *(wrapper.env for wrapper in wrappers_of(env, gym.Wrapper))]
        if any(isinstance(layer, getattr(gym.wrappers, "AutoResetWrapper", ())) for layer in chain):
            raise UsageError(
                "Gym's autoreset hides the last observation: leave it out, and use gymbal.AutoReset"
            )
        # Gym's checker uses `np.bool8`, which NumPy 2 lacks. gymbal checks the data itself.
        checker = getattr(gym.wrappers, "env_checker", None)
        for layer in layers_of(env):
            if checker and isinstance(layer, checker.PassiveEnvChecker):
                layer.checked_reset = layer.checked_step = layer.checked_render = True
        super().__init__(env)
        resets = [layer.reset for layer in chain]
        self._takes_options = all(takes(reset, "options") for reset in resets)
        # An old env may take `**kwargs` and ignore them. It then has a `seed` of its own.
        has_own_seed = getattr(type(chain[-1]), "seed", None) is not getattr(gym.Env, "seed", None)
        self._takes_seed = all(takes(reset, "seed") for reset in resets) and (
            declares(resets[-1], "seed") or not has_own_seed
        )
        inherited = None, getattr(gym.Env, "seed", None), getattr(gym.Wrapper, "seed", None)
        self._knows_seeds = declares(resets[-1], "seed") or any(
            getattr(type(layer), "seed", None) not in inherited or "seed" in vars(layer) for layer in chain
        )
        # A wrapper that passes `**kwargs` on may not expect a pair to come back, unless it is Gym's.
        gives_info = declares(resets[-1], "return_info") and all(
            declares(reset, "return_info")
            or (reset.__module__.startswith("gym.") and takes(reset, "return_info"))
            for reset in resets
        )
        self._always = {"return_info": True} if gives_info else {}

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        kwargs: dict[str, Any] = dict(self._always)
        if not self._takes_options:
            require_no_options(options)
        elif options is not None:
            kwargs["options"] = options
        if seed is not None and self._takes_seed:
            kwargs["seed"] = seed
        elif seed is not None and hasattr(self.env, "seed"):
            self.env.seed(seed)
        elif seed is not None:  # 0.26 has no `seed`, and this is what its `reset` would do
            self.env.unwrapped.np_random = _gym().utils.seeding.np_random(seed)[0]
        before = self._random_state() if seed is not None and not self._knows_seeds else None
        result = self.env.reset(**kwargs)
        if before is not None and self._random_state() == before:
            report_lost_seed(self.env.unwrapped, "its reset takes none, and draws nothing from `np_random`")
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        return result if is_pair and not _nests_like(self.spec.observation_space, result) else (result, {})

    def step(self, action: Any) -> Any:
        return five_values(self.env.step(action))

    def _random_state(self) -> str:
        """The state of the generator that Gym gives an env, as text that can be compared."""
        generator = vars(self.env.unwrapped).get("_np_random")
        return str(getattr(getattr(generator, "bit_generator", None), "state", None))


def five_values(result: Any) -> Any:
    """Split the `done` of a step of four values. Anything else is for the batch to judge."""
    if not isinstance(result, tuple | list) or len(result) != 4:
        return result
    observation, reward, done, info = result
    # The key is also there, and false, when the env ends by itself.
    if isinstance(info, Mapping) and info.get("TimeLimit.truncated"):
        return observation, reward, False, done, info
    return observation, reward, done, False, info


def _takes_mode(env: Any) -> bool:
    return takes(env.render, "mode")  # 0.25 hides every signature behind `**kwargs`


def _nests_like(space: spaces.Space[Any], value: Any) -> bool:
    """Whether `value` nests as `space` does. That tells an observation that is a pair from one with info."""
    if isinstance(space, spaces.Dict):
        return isinstance(value, Mapping) and all(
            name in value and _nests_like(part, value[name]) for name, part in space.items()
        )
    if isinstance(space, spaces.Tuple):
        is_sized = isinstance(value, tuple | list) and len(value) == len(space)
        return is_sized and all(map(_nests_like, space, value))
    parts = value if isinstance(value, tuple) else [value]
    return not any(isinstance(part, Mapping) for part in parts)


def _space(space: Any, key: str) -> spaces.Space[Any]:
    old = _gym().spaces
    if isinstance(space, spaces.Space):
        return space
    if isinstance(space, old.Box):
        low, high = (np.asarray(bound, space.dtype) for bound in (space.low, space.high))
        return spaces.Box(low, high, space.shape, space.dtype)
    if isinstance(space, old.Discrete):
        return spaces.Discrete(int(space.n), start=int(getattr(space, "start", 0)))
    if isinstance(space, old.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec, space.dtype)
    if isinstance(space, old.MultiBinary):
        return spaces.MultiBinary(space.n)
    if hasattr(old, "Text") and isinstance(space, old.Text):  # new in 0.25
        return spaces.Text(space.max_length, min_length=space.min_length, charset=space.characters)
    if isinstance(space, old.Dict):  # as pairs, which Gymnasium does not sort
        return spaces.Dict([(name, _space(part, f"{key}.{name}")) for name, part in space.spaces.items()])
    if isinstance(space, old.Tuple):
        return spaces.Tuple([_space(part, f"{key}.{index}") for index, part in enumerate(space.spaces)])
    raise UsageError(
        f"{key} has the space {space!r}, but only Box, Discrete, MultiDiscrete, MultiBinary, Text, and a "
        "Dict or Tuple of them can be batched"
    )
