"""Any `dm_env.Environment`, and the ids of dm_control's suite."""

from __future__ import annotations

import copy
import inspect
import math
import random
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from gymbal.core.errors import UsageError, import_extra, require_known, unknown
from gymbal.core.spec import Spec
from gymbal.sources._common.adapter import World
from gymbal.sources._common.attributes import find_attribute
from gymbal.sources._common.introspection import layers_of
from gymbal.sources._common.options import Maker, Options
from gymbal.sources._common.seeding import IsolatedGenerators, fit_seed, report_lost_seed
from gymbal.sources._common.signatures import require_no_options
from gymbal.sources._common.timing import steps_per_second
from gymbal.state import note_built

_GENERATORS = (np.random.RandomState, np.random.Generator, random.Random)
_SEARCH_DEPTH = 3
_HEIGHT, _WIDTH = 240, 320


def find(name: str, kwargs: Mapping[str, Any]) -> Maker:
    suite, source = _suite(), f"dm_control:{name}"
    domain, _, task = name.partition("/")
    if (domain, task) not in suite.ALL_TASKS:
        known = [f"dm_control:{'/'.join(pair)}" for pair in suite.ALL_TASKS]
        raise unknown("id", source, known)
    require_known(f"argument of {source}", kwargs, list(inspect.signature(suite.load).parameters)[2:])
    from dm_control.rl.control import Environment

    of_task = inspect.signature(getattr(suite, domain).SUITE[task]).parameters
    of_environment = list(inspect.signature(Environment).parameters)[3:]  # the task sets the first three
    for group, choices in (("task_kwargs", of_task), ("environment_kwargs", of_environment)):
        if not isinstance(given := kwargs.get(group) or {}, Mapping):
            raise UsageError(f"{group} must be a dict of names and values, not {given!r}")
        require_known(f"entry of {group}", given, choices)
    return partial(_load, domain, task, kwargs)


def adapt(simulator: Any, options: Options) -> _DmWorld:
    return _DmWorld(simulator)


def _suite() -> Any:
    return import_extra("dm_control.suite", "dm-control", "dm-control")


def _load(domain: str, task: str, kwargs: Mapping[str, Any]) -> Any:
    return _suite().load(domain, task, **copy.deepcopy(dict(kwargs)))  # worlds must not share a generator


class _DmWorld(World):
    """The adapter of one `dm_env.Environment`."""

    def __init__(self, env: Any) -> None:
        layers = layers_of(env)
        self._action_spec = env.action_spec()
        spec = Spec(
            num_envs=1,
            observation_space=_space(env.observation_spec(), "observation"),
            action_space=_space(self._action_spec, "action"),
            max_episode_steps=_step_limit(layers),
            render_fps=steps_per_second(layers),
        )
        super().__init__(env, spec)
        # dm_env has no way to seed. One with no generator of its own can only draw from the global ones.
        is_seedable = self._seed_method() or _generators(layers)
        self._globals = None if is_seedable else IsolatedGenerators()
        self._seeded_start: Any = None

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        require_no_options(options)
        if seed is not None:
            self._seed(fit_seed(seed))
        if self._globals is None:
            return self.env.reset().observation, {}
        observation = self._globals.run(self.env.reset).observation
        self._warn_of_lost_seed(observation, seed, self._globals)
        return observation, {}

    def step(self, action: Any) -> Any:
        action = _as_in_spec(self._action_spec, action)
        now = self.env.step(action) if self._globals is None else self._globals.run(self.env.step, action)
        is_last = bool(now.last())
        terminated = is_last and not np.any(now.discount)
        return now.observation, now.reward, terminated, is_last and not terminated, {"discount": now.discount}

    def render(self) -> Any:
        if not hasattr(physics := find_attribute(self.env, "physics"), "render"):
            raise UsageError("cannot render a dm_env that has no `physics` with a `render` method")
        has_camera = getattr(getattr(physics, "model", None), "ncam", 0)
        return physics.render(_HEIGHT, _WIDTH, camera_id=0 if has_camera else -1)

    def _seed_method(self) -> Any:
        return method if callable(method := find_attribute(self.env, "seed")) else None

    def _seed(self, seed: int) -> None:
        if self._globals is not None:
            self._globals.seed(seed)
        if method := self._seed_method():
            method(seed)
            return
        layers = layers_of(self.env)
        for index, generator in enumerate(_generators(layers)):
            own = int(np.random.SeedSequence([seed, index]).generate_state(1)[0]) if index else seed
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            else:
                generator.seed(own)
        lqr, core = sys.modules.get("dm_control.suite.lqr"), layers[-1]
        if lqr and isinstance(getattr(core, "task", None), lqr.LQRLevel):  # its springs come from the seed
            model = core.physics.model
            core.physics.reload_from_xml_string(
                *lqr.get_model_and_assets(model.nq, model.nu, core.task.random)
            )
            note_built(core.physics)

    def _warn_of_lost_seed(self, start: Any, seed: int | None, own: IsolatedGenerators) -> None:
        """Report a seed that reached nothing, once the episodes vary. Until then it is harmless."""
        if self._seeded_start is not None and not data_equivalence(start, self._seeded_start, exact=True):
            self._seeded_start = None
            if not (own.were_used() or _generators(layers_of(self.env))):
                report_lost_seed(self.env, "its episodes start differently, and it shows no generator")
        if seed is not None:
            self._seeded_start = copy.deepcopy(start)


def _generators(layers: list[Any]) -> list[Any]:
    """The random generators that the simulator holds, the nearest to its innermost layer first."""
    for layer in reversed(layers):
        if type(layer).__module__.startswith("dm_control."):  # there is one, and thousands of other objects
            for place in (getattr(layer, "task", None), layer):
                for name in ("random", "random_state"):
                    if isinstance(generator := getattr(place, name, None), np.random.RandomState):
                        return [generator]
    found, level = [], layers[::-1]
    visited = {id(np.random.mtrand._rand), *map(id, layers)}
    for _ in range(_SEARCH_DEPTH):
        held = {id(x): x for holder in level for x in _held(holder) if id(x) not in visited}
        visited.update(held)
        found += [x for x in held.values() if isinstance(x, _GENERATORS)]
        level = list(held.values())
    return found


def _held(holder: Any) -> list[Any]:
    if isinstance(holder, list | tuple | dict):
        return list(holder.values() if isinstance(holder, dict) else holder)
    if inspect.ismodule(holder) or inspect.isclass(holder):  # what they hold is not one world's
        return []
    return list(getattr(holder, "__dict__", {}).values())


def _step_limit(layers: list[Any]) -> int | None:
    """The suite's step limit, behind dm_control's own wrappers only: another may repeat actions."""
    *wrappers, core = layers
    control = sys.modules.get("dm_control.rl.control")
    is_plain = all(type(wrapper).__module__.startswith("dm_control.") for wrapper in wrappers)
    if control and isinstance(core, control.Environment) and is_plain and math.isfinite(core._step_limit):
        return max(1, math.ceil(float(core._step_limit)))
    return None


def _space(spec: Any, key: str) -> spaces.Space[Any]:
    from dm_env import specs

    if isinstance(spec, Mapping):  # as pairs, which Gymnasium does not sort
        return spaces.Dict([(name, _space(part, f"{key}.{name}")) for name, part in spec.items()])
    if isinstance(spec, list | tuple):
        return spaces.Tuple([_space(part, f"{key}.{index}") for index, part in enumerate(spec)])
    if not isinstance(spec, specs.Array) or spec.dtype.kind not in "biuf":
        raise UsageError(f"{key} has the spec {spec!r}, but only arrays of numbers can be batched")
    if isinstance(spec, specs.DiscreteArray):
        return spaces.Discrete(spec.num_values)
    low: Any
    high: Any
    if isinstance(spec, specs.BoundedArray):
        low, high = spec.minimum, spec.maximum
    elif spec.dtype.kind in "iu":
        low, high = np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max
    else:
        low, high = (0, 1) if spec.dtype.kind == "b" else (-np.inf, np.inf)
    low, high = (np.full(spec.shape, bound, spec.dtype) for bound in (low, high))
    return spaces.Box(low, high, spec.shape, spec.dtype.type)


def _as_in_spec(spec: Any, action: Any) -> Any:
    """The action with the spec's own containers and dtypes, on which `spec.validate` insists."""
    if isinstance(spec, Mapping):
        return {name: _as_in_spec(part, action[name]) for name, part in spec.items()}
    if isinstance(spec, list | tuple):
        return getattr(spec, "_make", type(spec))(map(_as_in_spec, spec, action))
    return np.asarray(action, spec.dtype)[()]
