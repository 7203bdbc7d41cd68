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
from gymbal.sources._common.introspection import Layered, wrappers_of
from gymbal.sources._common.options import Maker, Options
from gymbal.sources._common.signatures import declares, import_registrar, require_no_options, takes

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
        raise unknown("id", f"gym:{env_id}", [f"gym:{each}" for each in known], hint)
    # The maker carries the registration, so a worker knows ids that the caller added.
    registered = copy.copy(registered)
    if isinstance(entry := registered.entry_point, str) and entry.startswith("__main__:"):
        registered.entry_point = getattr(sys.modules["__main__"], entry.partition(":")[2])
    return partial(_make, module, registered, kwargs)


def adapt(simulator: Any, options: Options) -> _GymWorld:
    options.require_only("legal_key")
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
        strange = [name for name in kwargs if not takes(creator, name)]
        require_known(
            f"argument of {registered.id}", strange, [*inspect.signature(creator).parameters, *of_make]
        )
        if "disable_env_checker" in of_make:
            arguments.setdefault("disable_env_checker", True)
        # Up to 0.25 the mode is an argument of `render`. There, one given now would draw at every step.
        needs_mode = hasattr(creator, "render") and not _takes_mode(creator)
        is_free = takes(creator, "render_mode") and "render_mode" not in getattr(registered, "kwargs", ())
        if needs_mode and is_free and _offers_pictures(creator):
            arguments.setdefault("render_mode", "rgb_array")
        # 0.25's TimeLimit writes its limit into the registration, which is every world's.
        return copy.copy(registered).make(**arguments)
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise UsageError(f"cannot make {registered.id}: {error}") from error


class GymLayers(Layered):
    """What holds for any simulator that is built of Gym's envs and wrappers."""

    _frame: Any = None

    def describe(self) -> Spec:
        layers = self.layers()
        limits = [vars(layer).get("_max_episode_steps") for layer in layers]
        painter = getattr(self._painter(), "metadata", {})
        return Spec(
            num_envs=1,
            observation_space=_space(self.env.observation_space, "observation"),
            action_space=_space(self.env.action_space, "action"),
            max_episode_steps=min(filter(None, limits), default=None),
            render_fps=painter.get("render_fps", painter.get("video.frames_per_second")),
        )

    def silence_checkers(self) -> None:
        """Gym's checker uses `np.bool8`, which NumPy 2 lacks. gymbal checks the data itself."""
        checker = getattr(_gym().wrappers, "env_checker", None)
        for layer in self.layers():
            if checker and isinstance(layer, checker.PassiveEnvChecker):
                layer.checked_reset = layer.checked_step = layer.checked_render = True

    def render(self) -> Any:
        if (env := self._painter()) is None:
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

    def _painter(self) -> Any:
        return next(filter(_offers_pictures, self.layers()), None)


class _GymWorld(GymLayers):
    def __init__(self, env: Any) -> None:
        gym, self.env = _gym(), env
        if getattr(env, "is_vector_env", False) or isinstance(env.unwrapped, gym.vector.VectorEnv):
            raise UsageError("old Gym's vector envs are not supported: pass one env's id, and num_envs")
        chain = [env, *(wrapper.env for wrapper in wrappers_of(env, gym.Wrapper))]
        if any(isinstance(layer, getattr(gym.wrappers, "AutoResetWrapper", ())) for layer in chain):
            raise UsageError(
                "Gym's autoreset hides the last observation: leave it out, and use gymbal.AutoReset"
            )
        self.silence_checkers()
        self.spec = self.describe()
        resets = [layer.reset for layer in chain]
        self._takes_options = all(takes(reset, "options") for reset in resets)
        # An old env may take `**kwargs` and ignore them. It then has a `seed` of its own.
        has_own_seed = getattr(type(chain[-1]), "seed", None) is not getattr(gym.Env, "seed", None)
        self._takes_seed = all(takes(reset, "seed") for reset in resets) and (
            declares(resets[-1], "seed") or not has_own_seed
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
        if seed is not None:
            if self._takes_seed:
                kwargs["seed"] = seed
            elif hasattr(self.env, "seed"):
                self.env.seed(seed)
            else:  # 0.26 has no `seed`, and this is what its `reset` would do
                self.env.unwrapped.np_random = _gym().utils.seeding.np_random(seed)[0]
        result = self.env.reset(**kwargs)
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        return result if is_pair and not _nests_like(self.spec.observation_space, result) else (result, {})

    def step(self, action: Any) -> Any:
        return five_values(self.env.step(action))


def five_values(result: Any) -> Any:
    """Split the `done` of a step of four values. Anything else is for the batch to judge."""
    if not isinstance(result, tuple | list) or len(result) != 4:
        return result
    observation, reward, done, info = result
    # The key is also there, and false, when the env ends by itself.
    if isinstance(info, Mapping) and info.get("TimeLimit.truncated"):
        return observation, reward, False, done, info
    return observation, reward, done, False, info


def _offers_pictures(env: Any) -> bool:
    metadata = getattr(env, "metadata", None)
    return isinstance(metadata, Mapping) and any(
        "rgb_array" in metadata.get(key, ()) for key in ("render_modes", "render.modes")
    )


def _takes_mode(env: Any) -> bool:
    return takes(env.render, "mode")  # 0.25 hides every signature behind `**kwargs`


def _nests_like(space: spaces.Space[Any], value: Any) -> bool:
    """It tells an observation that is a pair from a pair of observation and info."""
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
    if isinstance(space, old.Dict):  # as pairs, which Gymnasium does not sort
        return spaces.Dict([(name, _space(part, f"{key}.{name}")) for name, part in space.spaces.items()])
    if isinstance(space, old.Tuple):
        return spaces.Tuple([_space(part, f"{key}.{index}") for index, part in enumerate(space.spaces)])
    raise UsageError(
        f"{key} has the space {space!r}, but only Box, Discrete, MultiDiscrete, MultiBinary, and a Dict or "
        "Tuple of them can be batched"
    )
