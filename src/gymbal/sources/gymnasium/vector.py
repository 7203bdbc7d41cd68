"""Gymnasium's vector envs, in all three autoreset modes."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array
from gymbal.batch.base import BatchEnv, close_all
from gymbal.batch.results import picture, stack
from gymbal.core.arguments import Seeds, world_seeds
from gymbal.core.errors import SimulatorError, UsageError
from gymbal.core.info import batch_info, merge_info
from gymbal.core.spec import Spec
from gymbal.core.step import Info
from gymbal.sources._common.options import Options
from gymbal.sources._common.serial import Serial
from gymbal.sources._common.serial_base import pick
from gymbal.sources._common.vectorized import Batch, Played, guard, require_int32
from gymbal.sources.gymnasium import vector_quirks as quirks
from gymbal.sources.gymnasium.single import GymnasiumWorld
from gymbal.sources.gymnasium.vector_quirks import IGNORES_MASK, OTHER_MODE
from gymbal.sources.user_env import take_info

_FINAL = ("final_obs", "_final_obs", "final_info", "_final_info")


def adapt(simulator: Any, options: Options) -> BatchEnv:
    if type(simulator) is SyncVectorEnv and simulator.observation_mode == "same":
        options.require_only("legal_key")
        return SyncVectorSource(simulator, options.legal_key)
    options.require_only()
    return Vector(simulator)


class SyncVectorSource(Serial):
    """A bare SyncVectorEnv only loops over single envs. Stepping those switches its autoreset off."""

    def __init__(self, env: SyncVectorEnv, legal_key: str | None) -> None:
        super().__init__([GymnasiumWorld(each) for each in env.envs], legal_key, 0, None)
        self.simulator = env

    def _close(self) -> None:
        close_all([(0, self.simulator.close)])


class Vector(Batch):
    """All of its worlds move in every step, so one that is left out or finished idles unseen."""

    def __init__(self, env: Any) -> None:
        self.simulator, self._core = env, env.unwrapped
        self._mode = quirks.mode_of(env)
        quirks.require_exact(env, self._mode)
        self._has_copies = isinstance(self._core, SyncVectorEnv | AsyncVectorEnv)
        self._is_ale = quirks.is_ale(self._core)
        # In SAME_STEP a stranger can do without a reset mask, so nothing is promised that needs one.
        is_stranger = not (self._has_copies or self._is_ale or env.num_envs == 1)
        super().__init__(
            Spec(
                num_envs=env.num_envs,
                observation_space=env.single_observation_space,
                action_space=env.single_action_space,
                max_episode_steps=quirks.limit_of(self._core),
                render_fps=env.metadata.get("render_fps"),
                can_pause=False,
                can_reset=not (is_stranger and self._mode is AutoresetMode.SAME_STEP),
            )
        )
        self._shown: list[Array] | None = None
        """What the simulator last showed, idle worlds included."""
        self._ended = np.zeros(env.num_envs, bool)
        """Its last step ended these worlds. In SAME_STEP `_shown` has their new start, held back."""
        self._is_ahead = np.zeros(env.num_envs, bool)
        """These worlds have moved on from what the caller saw."""
        self._held_info: Info = {}
        self._keeps_finals = not self._has_copies

    def _play(self, actions: list[Array], moving: Array) -> Played:
        if self._mode is AutoresetMode.DISABLED and self._ended.any():  # it may not step a finished world
            self._restart(None, self._ended.copy(), None)
        if not moving.all():
            actions = [leaf.copy() for leaf in actions]
            for leaf, unread in zip(actions, self._unread, strict=True):
                leaf[~moving] = unread
        result = guard("step", self.simulator.step, self.check_actions.layout.build(actions))
        seen, *outcome, info = _parts(result, "observation", "reward", "terminated", "truncated", "info")
        reward, ends = self._take_outcome(outcome, self._all)
        before, self._shown = self._shown, self._take_seen(seen, self._all)
        final, self._ended = [leaf.copy() for leaf in self._shown], ends[0] | ends[1]
        self._is_ahead = ~moving
        if self._mode is not AutoresetMode.SAME_STEP or not self._ended.any():
            return final, reward, ends, self._rows_of(self._take_info(info), moving)
        self._is_ahead |= self._ended
        self._held_info = self._take_info(info)
        last, going = np.flatnonzero(self._ended & moving), np.flatnonzero(~self._ended & moving)
        if len(last):
            for leaf, values in zip(final, self._take_finals(info, last), strict=True):
                leaf[last] = values
            self._require_kept_finals(before or final, final, self._shown, last)
        parts = [(self._held_info, going, going), (self._final_info(info), last, last)]
        return final, reward, ends, merge_info(parts, len(moving))

    def _start(self, seeds: Seeds, where: Array, options: dict[str, Any] | None) -> Info:
        if options and "reset_mask" in options:
            raise UsageError("options may not hold 'reset_mask': choose worlds with reset(where=...)")
        if self._is_ale:
            require_int32(seeds, "ALE")
            if options:
                raise UsageError("ALE's vector env ignores reset options: leave them out")
        # A start that is held back is the next in its world's random stream, and a reset would skip it.
        held = where & self._ended & (self._mode is AutoresetMode.SAME_STEP and not options)
        if seeds:
            held &= [seed is None for seed in seeds]
        if not self.spec.can_reset and (where & ~held).any():
            if not where.all():
                raise UsageError(
                    "this vector env restarts a world by itself, so only a reset of all worlds "
                    "takes a seed or options: use autoreset_mode DISABLED for more"
                )
            held[:] = False
        rest = where & ~held
        parts = [(self._held_info, np.flatnonzero(held), np.flatnonzero(held))] if held.any() else []
        if rest.any():
            parts.append((self._restart(seeds, rest, options), np.flatnonzero(rest), np.flatnonzero(rest)))
        for latest, leaf in zip(self._latest, self._shown or (), strict=True):
            latest[where] = leaf[where]
        self._ended &= ~where
        self._is_ahead &= ~where
        return merge_info(parts, len(where))

    def _restart(self, seeds: Seeds, where: Array, options: dict[str, Any] | None) -> Info:
        if self._shown is None:  # a mask needs a full reset before it
            where = np.ones_like(where)
        before, options = self._shown, copy_containers(options)
        if not where.all():
            options = {**(options or {}), "reset_mask": where.copy()}
        with quirks.keeping_wrapper_rows(self.simulator, ~where):
            result = guard("reset", self._call_reset, seeds, where, options)
        seen, info = _parts(result, "observation", "info")
        self._shown = self._take_seen(seen, self._all)
        self._ended &= ~where
        for old, new in zip(before or (), self._shown, strict=False):
            for world in np.flatnonzero((old != new).reshape(len(where), -1).any(axis=1) & ~where)[:1]:
                problem = f"a reset of other worlds changed its observation, so {IGNORES_MASK}"
                raise SimulatorError(problem, int(world))
        return self._take_info(info)

    def _call_reset(self, seeds: Seeds, where: Array, options: dict[str, Any] | None) -> Any:
        reset = self.simulator.reset
        if seeds is None or len(seeds) == 1:
            return reset(seed=seeds and seeds[0], options=options)
        if self._is_ale:  # an array for the chosen worlds only, with -1 for no seed
            return reset(seed=np.array([-1 if s is None else s for s in seeds])[where], options=options)
        try:
            return reset(seed=list(seeds), options=options)
        except Exception as error:
            if self._has_copies:
                raise
            # Seed lists are no part of the vector API. With one generator for all, one seed still replays.
            if seeds != world_seeds(seeds[0], len(seeds)):
                problem = f"it took no seed for each world ({error}): give reset one int for all"
                raise SimulatorError(problem) from error
        return reset(seed=seeds[0], options=options)

    def _take_info(self, info: Any) -> Info:
        if isinstance(info, Mapping):
            info = {name: column for name, column in info.items() if name not in _FINAL}
        return take_info("info", info, len(self._all))

    def _rows_of(self, info: Info, where: Array) -> Info:
        return merge_info([(info, self._all[where], self._all[where])], len(where)) if info else {}

    def _final_info(self, info: Info) -> Info:
        final = info.get("final_info", {})
        if not isinstance(final, Mapping):  # before Gymnasium 1.1, a dict or None for each world
            final = batch_info([each or {} for each in final], range(len(final)), len(final))
        return take_info("info['final_info']", final, len(self._all))

    def _take_finals(self, info: Info, last: Array) -> list[Array]:
        given: Any = info.get("final_obs")
        if given is None or not np.asarray(info.get("_final_obs", self._ended))[last].all():
            problem = f"its episode ended, but info has no 'final_obs', so the last one is lost: {OTHER_MODE}"
            raise SimulatorError(problem, int(last[0]))
        if not (isinstance(given, list) or getattr(given, "dtype", None) == np.dtype(object)):
            return [leaf[last] for leaf in self._take_seen(given, self._all)]  # a dense batch, as ALE's
        worlds = last.tolist()
        nests = [given[world] for world in worlds]
        return [stack(leaf, pick(leaf, nests, worlds), worlds) for leaf in self.observations.leaves]

    def _require_kept_finals(
        self, before: list[Array], final: list[Array], start: list[Array], last: Array
    ) -> None:
        """Gymnasium does not copy `final_obs`, so a reset overwrites it if the env reuses its array."""
        if self._keeps_finals or not any(leaf.shape for leaf in self.observations.leaves):
            return
        self._keeps_finals = not all(_is_same(final, start, world) for world in last.tolist())
        for world in () if self._keeps_finals else last.tolist():
            if not _is_same(before, start, world):
                raise SimulatorError(
                    "'final_obs' equals the next episode's first observation, as it does when an env "
                    f"reuses one array: return a new array from the env, or {OTHER_MODE}",
                    world,
                )

    def _render(self, world: int) -> Array:
        if (mode := self.simulator.render_mode) != "rgb_array":
            way_out = "use the id atari:NAME" if self._is_ale else "make it with render_mode='rgb_array'"
            raise UsageError(f"cannot render a vector env whose render_mode is {mode!r}: {way_out}")
        if self._is_ahead[world]:
            raise UsageError(
                f"cannot render world {world}, which has moved on from its last step: "
                f"render it before the next step, and {OTHER_MODE}"
            )
        return picture(guard("render", lambda: self.simulator.render()[world]), world)

    def _rpc(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        if not self._has_copies:
            raise UsageError(
                f"{type(self._core).__name__} has no simulator for each world, so {method} cannot "
                "reach one: use the vector env itself"
            )
        name, *rest = args
        doing, core = f"{method}({name!r})", self._core
        if not where.any():
            return []
        # Asking for what is not there would end the workers of an AsyncVectorEnv.
        if not all(guard(doing, core.call, "has_wrapper_attr", name)):
            raise UsageError(f"the simulator has no attribute {name!r}")
        if method == "call":
            if not where.all():
                raise UsageError("this vector env calls a method in all of its worlds: leave out `where`")
            results = guard(
                doing, lambda: core.call(name, *copy_containers(rest[0]), **copy_containers(rest[1]))
            )
            return list(map(copy_containers, results))
        values = guard(doing, core.call, "get_wrapper_attr", name)
        if method == "get_attr":
            return [copy_containers(values[world]) for world in np.flatnonzero(where)]
        values = [
            copy_containers(rest[0]) if chosen else old for old, chosen in zip(values, where, strict=True)
        ]
        guard(doing, core.set_attr, name, values)
        return []

    def _close(self) -> None:
        close_all([(0, self.simulator.close)])


def _parts(result: Any, *names: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise SimulatorError(f"it returned {reprlib.repr(result)}, not ({', '.join(names)})")
    return result


def _is_same(these: list[Array], those: list[Array], world: int) -> bool:
    return all(
        one[world].tobytes() == other[world].tobytes() for one, other in zip(these, those, strict=True)
    )
