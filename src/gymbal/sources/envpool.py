"""EnvPool's pools, and their ids."""

from __future__ import annotations

import re
import secrets
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info, merge_info
from gymbal.arrays.masks import has_all, has_any
from gymbal.batch.base import close_all
from gymbal.batch.results import picture
from gymbal.core.arguments import ResetOptions, Seeds
from gymbal.core.errors import SnapshotError, UsageError, import_extra, unknown
from gymbal.core.spec import Spec
from gymbal.core.world_state import WorldState
from gymbal.sources._common.calls import guard
from gymbal.sources._common.options import BatchedFactory, Options
from gymbal.sources._common.seeding import fit_seed
from gymbal.sources._common.timing import ATARI_FPS
from gymbal.sources._common.vectorized import BatchResult, VectorizedEnv, validate_outcome, with_masks

_RESERVED = {
    "num_envs": "give num_envs to gymbal.make",
    "batch_size": "all worlds step together",
    "seed": "give the seed to reset",
    "env_seed": "give the seeds to reset",
}
_RENDER_SETTINGS = ("from_pixels", "render_mode", "render_width", "render_height", "render_camera_id")
_NO_LIMIT = 2**31 - 1
# EnvPool hides a termination on the last allowed step. In these families nothing else reads the limit,
# so their pools get one step more, and the truncation is ours.
_PLAIN_LIMITS = ("classic_control", "toy_text", "box2d", "mujoco_gym")


def find(name: str, kwargs: Mapping[str, Any]) -> BatchedFactory:
    envpool = import_extra("envpool", "envpool")
    if name not in (names := envpool.list_all_envs()):
        known = [f"envpool:{each}" for each in names]
        raise unknown("id", f"envpool:{name}", known, "envpool.list_all_envs() has the names")
    render_settings = {key: kwargs[key] for key in _RENDER_SETTINGS if key in kwargs}
    settings = [*envpool.make_spec(name, **render_settings).config._fields, *_RENDER_SETTINGS]
    for key in kwargs:
        if key in _RESERVED:
            raise UsageError(f"env_kwargs of an EnvPool id may not hold {key!r}: {_RESERVED[key]}")
        if key not in settings:
            raise unknown(f"argument of envpool:{name}", key, settings)
    return BatchedFactory(partial(_make, name, kwargs))


def _make(name: str, kwargs: Mapping[str, Any], num_envs: int) -> Any:
    # With EnvPool's fixed default seed, every worker of an unseeded run would play the same worlds.
    seeds = [secrets.randbits(31) for _ in range(num_envs)]
    make = import_extra("envpool", "envpool").make_gymnasium
    return make(name, num_envs=num_envs, env_seed=seeds, **copy_containers(dict(kwargs)))


def adapt(simulator: Any, options: Options) -> EnvPoolEnv:
    if gymnasium.Env not in type(simulator).__mro__:
        raise UsageError("this pool has the dm_env API: make it with envpool.make_gymnasium")
    if simulator.is_async:
        raise UsageError("this pool steps only some worlds at a time: make it without batch_size")
    if simulator.config["max_num_players"] > 1:
        raise UsageError("this pool has several players in a world: make it with max_num_players=1")
    return EnvPoolEnv(simulator)


@dataclass
class _PoolPart:
    """The worlds that run in one pool, ascending, and their ids there."""

    pool: Any
    worlds: Array
    ids: Array

    def within(self, where: Array) -> _PoolPart:
        chosen = where[self.worlds]
        return _PoolPart(self.pool, self.worlds[chosen], self.ids[chosen])


class EnvPoolEnv(VectorizedEnv):
    """A batch over pools. A pool takes seeds only when it is built, so seeded worlds move to a new one."""

    def __init__(self, pool: Any) -> None:
        self._config = config = pool.config
        limit = config["max_episode_steps"]
        modules = " ".join(base.__module__ for base in type(pool).__mro__)
        with _ignoring_precision_warning():
            super().__init__(
                Spec(
                    num_envs=len(pool),
                    observation_space=pool.observation_space,
                    action_space=pool.action_space,
                    max_episode_steps=limit if 0 < limit < _NO_LIMIT else None,
                    render_fps=_steps_per_second(config, modules),
                )
            )
        # The copy of the latest Step is for snapshots, which hold no episode here.
        self._call_status.latest.copy_least()
        self._classes = type(pool), type(pool.spec)
        self._render_settings = {name: x for name, x in vars(pool).items() if name.startswith("_render_")}
        self._has_begun = np.zeros(len(pool), bool)
        self._is_over = np.zeros(len(pool), bool)
        """The pool knows that these worlds have ended, and would restart them at their next step."""
        self._needs_opengl = "envpool.mujoco" in modules
        is_plain = any(family in modules for family in _PLAIN_LIMITS)
        self._own_limit = self.spec.max_episode_steps if is_plain else None
        self._parts = [_PoolPart(pool, self._all, self._all.astype(np.int32))]
        self._is_one_pool = True
        """One pool holds all worlds, and no others."""
        if self._own_limit:
            config["max_episode_steps"] += 1
            seeds = config["env_seed"] or [config["seed"] + world for world in range(len(pool))]
            self._move_to_new_pool(self._all, seeds)

    def _step_batch(self, actions: list[Array], moving: Array) -> BatchResult:
        if self._is_one_pool and has_all(moving):
            action = self.check_actions.layout.build(actions)
            return self._read(guard("step", self._parts[0].pool.step, action), self._all)
        parts = self._within(moving)
        for part in parts:  # all are sent before any is awaited, so that the pools work side by side
            action = self.check_actions.layout.build([leaf[part.worlds] for leaf in actions])
            guard("step", part.pool.send, action, part.ids)
        results = [guard("step", part.pool.recv) for part in parts]
        (final, reward, ends, _), infos = self._zeros(), []
        for part, result in zip(parts, results, strict=True):
            leaves, reward[part.worlds], ends[:, part.worlds], info = self._read(result, part.worlds)
            for leaf, values in zip(final, leaves, strict=True):
                leaf[part.worlds] = values
            infos.append((info, np.arange(len(part.worlds)), part.worlds))
        return BatchResult(final, reward, ends, merge_info(infos, len(moving)))

    def _read(self, result: Any, worlds: Array) -> BatchResult:
        observation, reward, terminated, truncated, info = result
        reward, ends = validate_outcome(reward, terminated, truncated, worlds)
        if has_any(ends):  # a world that is stepped was not over
            self._is_over[worlds] = ends[0] | ends[1]
        if self._own_limit:
            ends[1] |= info["elapsed_step"] >= self._own_limit
        elif has_any(ends) and "terminated" in info:  # in Atari it tells a game that is over
            ends[0] |= ends[1] & (info["terminated"] != 0)
        leaves = self._validate_observation(observation, worlds, is_fresh=True)
        return BatchResult(leaves, reward, ends, _read_info(info, len(worlds)))

    def _reset_batch(self, seeds: Seeds, where: Array, options: ResetOptions) -> Info:
        if options:
            raise UsageError("EnvPool takes no reset options: give settings in env_kwargs")
        seeded = {world: fit_seed(seed, 31) for world, seed in enumerate(seeds or ()) if seed is not None}
        if seeded:
            self._move_to_new_pool(np.array(list(seeded)), list(seeded.values()))
        forced = self._within(where & ~self._is_over)
        results = [(part.worlds, guard("reset", part.pool.reset, part.ids)) for part in forced]
        # With episodic_life, the pool's own restart goes on with the game, while `reset` begins a new one.
        for part in self._within(where & self._is_over):
            idle = [np.repeat(leaf[None], len(part.ids), 0) for leaf in self._idle_action]
            action = self.check_actions.layout.build(idle)
            results.append((part.worlds, guard("reset", part.pool.step, action, part.ids)))
        self._is_over &= ~where
        self._has_begun |= where
        infos = []
        for worlds, (observation, *_, info) in results:
            self._rows.put_batch(worlds, self._validate_observation(observation, worlds, is_fresh=True))
            infos.append((_read_info(info, len(worlds)), np.arange(len(worlds)), worlds))
        return merge_info(infos, len(where))

    def _move_to_new_pool(self, worlds: Array, seeds: list[int]) -> None:
        pool_class, spec_class = self._classes
        config = {**self._config, "num_envs": len(worlds), "batch_size": len(worlds), "env_seed": seeds}
        pool = guard("seeding", lambda: pool_class(spec_class(spec_class.gen_config(**config))))
        vars(pool).update(self._render_settings)
        with _ignoring_precision_warning():
            _ = pool.observation_space
        parts = [part.within(~np.isin(self._all, worlds)) for part in self._parts]
        self._parts = [part for part in parts if len(part.worlds)]
        self._parts.append(_PoolPart(pool, worlds, np.arange(len(worlds), dtype=np.int32)))
        self._is_over[worlds], self._is_one_pool = False, len(worlds) == len(self._all)
        close_all((0, part.pool.close) for part in parts if not len(part.worlds))

    def _within(self, where: Array) -> list[_PoolPart]:
        return [chosen for part in self._parts if len((chosen := part.within(where)).worlds)]

    def _render(self, world: int) -> Array:
        (part,) = self._within(self._all == world)
        if not self._has_begun[world]:
            raise UsageError(f"render came before the first reset of world {world}")
        if self._needs_opengl and part.pool.render_mode != "rgb_array":
            raise UsageError(
                "EnvPool's MuJoCo ends the process if it cannot load OpenGL, so it renders only "
                "when asked to: give render_mode='rgb_array' in env_kwargs"
            )
        part.pool._render_mode = "rgb_array"  # only `render` reads it, so it can be set late
        try:
            return picture(part.pool.render(part.ids)[0], world)
        except RuntimeError as error:
            raise UsageError(f"cannot render: {error}") from error

    def _rpc(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        name, settings = args[0], {**self._config, "max_episode_steps": self.spec.max_episode_steps}
        if method != "get_attr":
            raise UsageError(f"EnvPool's worlds are closed to {method}: give settings in env_kwargs")
        if name not in settings or name in _RESERVED:
            raise unknown("setting", name, [each for each in settings if each not in _RESERVED])
        return [copy_containers(settings[name]) for _ in np.flatnonzero(where)]

    def _identify(self) -> tuple[str, dict[str, str]]:
        task = next(
            (self._config[key] for key in ("task", "task_name", "xml_file") if key in self._config), ""
        )
        name = self._classes[0].__name__ + (f" {task!r}" if task else "")
        return name, {"envpool": import_extra("envpool", "envpool").__version__}

    def _get_state(self, episodes: bool) -> WorldState:
        if episodes:
            raise SnapshotError(
                "EnvPool has no call that gives the state of its worlds: make the simulator from its "
                "Gymnasium, atari: or compiled: id, or pass episodes=False"
            )
        return {}

    def _set_state(self, state: WorldState, where: Array, seeds: Seeds, episodes: bool) -> None:
        self._seed_next_resets(state, where, seeds)

    def _close(self) -> None:
        parts, self._parts = self._parts, []  # a pool's threads end only when it is freed
        close_all((int(part.worlds[0]), part.pool.close) for part in parts)


def _steps_per_second(config: Mapping[str, Any], modules: str) -> float | None:
    """The rate in Atari and in Gym's MuJoCo tasks. The other families do not tell how long a frame is."""
    skip: int = config.get("frame_skip", 1)
    model = Path(config["base_path"], "mujoco", "assets_gym", config.get("xml_file", ""))
    if "mujoco_gym" in modules and model.is_file():
        timestep = re.search(r'timestep="([^"]+)"', model.read_text())
        return 1 / (skip * float(timestep[1])) if timestep else None
    return ATARI_FPS / skip if "envpool.atari" in modules else None


def _read_info(info: Info, rows: int) -> Info:
    """A pool's info with presence masks, and without its ids, which count only within one pool."""
    del info["env_id"], info["players"]["env_id"]
    if not info["players"]:
        del info["players"]
    return with_masks(info, rows)


@contextmanager
def _ignoring_precision_warning() -> Iterator[None]:
    """Hide a pool's warning about its own float64 bounds, when it builds its spaces on first use."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*precision lowered")
        yield
