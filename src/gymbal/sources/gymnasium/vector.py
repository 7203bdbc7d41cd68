"""Gymnasium's vector envs, in all three autoreset modes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info, batch_info, merge_info
from gymbal.arrays.masks import has_all, has_any
from gymbal.batch.base import BatchEnv, close_all
from gymbal.batch.results import picture, require_parts, stack, validate_info
from gymbal.core.arguments import ResetOptions, Seeds, world_seeds
from gymbal.core.errors import SimulatorError, SnapshotError, UsageError
from gymbal.core.spec import Spec
from gymbal.core.world_state import WorldState
from gymbal.sources._common.calls import guard
from gymbal.sources._common.introspection import name_of, versions_of, with_inner_facts, wrappers_of
from gymbal.sources._common.options import Options
from gymbal.sources._common.seeding import fit_seed
from gymbal.sources._common.serial import Serial
from gymbal.sources._common.vectorized import BatchResult, VectorizedEnv, validate_outcome, with_masks
from gymbal.sources.gymnasium import vector_quirks as quirks
from gymbal.sources.gymnasium.final_obs import FinalObsCheck, is_one_for_each_world
from gymbal.sources.gymnasium.quirks import adapt_world
from gymbal.sources.gymnasium.vector_quirks import IGNORES_MASK, OTHER_MODE
from gymbal.sources.gymnasium.vector_state import VectorState
from gymbal.state import decode, encode

_FINAL = ("final_obs", "_final_obs", "final_info", "_final_info")
_SAVED = ("_output", "_ended", "_is_ahead", "_held_info")


def adapt(simulator: Any, options: Options) -> BatchEnv:
    if type(simulator) is SyncVectorEnv and simulator.observation_mode in ("same", "different"):
        return SyncVectorSource(simulator, options.legal_key)
    options.require_only()
    return VectorSource(simulator)


class SyncVectorSource(Serial):
    """A batch of the single envs in a bare SyncVectorEnv. Stepping those switches its autoreset off."""

    def __init__(self, env: SyncVectorEnv, legal_key: str | None) -> None:
        super().__init__([adapt_world(each) for each in env.envs], legal_key, 0, None)
        self.simulator = env

    def _close(self) -> None:
        close_all([(0, self.simulator.close)])


class VectorSource(VectorizedEnv):
    """A batch over a vector env. All worlds move in each step, so a left-out or finished one idles unseen."""

    def __init__(self, env: Any) -> None:
        self.simulator, self._core = env, env.unwrapped
        self._mode = quirks.mode_of(env)
        quirks.require_exact(env, self._mode)
        self._has_single_envs = quirks.has_single_envs(self._core)
        self._is_ale = quirks.is_ale(self._core)
        self._is_meta_world = quirks.holds_meta_world(self._core)
        self._is_fresh = self._is_ale and type(env).__module__.startswith("ale_py.")
        """Each step gives new arrays, and an info of whole columns."""
        # In SAME_STEP an unknown class can do without a reset mask, so nothing is promised that needs one.
        is_unknown = not (self._has_single_envs or self._is_ale or env.num_envs == 1)
        spec = Spec(
            num_envs=env.num_envs,
            observation_space=quirks.observation_space_of(env),
            action_space=env.single_action_space,
            max_episode_steps=quirks.limit_of(self._core),
            render_fps=quirks.rate_of(env),
            can_pause=False,
            can_reset=not (is_unknown and self._mode is AutoresetMode.SAME_STEP),
            can_idle=False,  # it restarts a world to let it idle
        )
        super().__init__(with_inner_facts(spec, env))
        self._output: list[Array] | None = None
        """What the simulator last returned, idle worlds included."""
        self._ended = np.zeros(env.num_envs, bool)
        """Its last step ended these worlds. In SAME_STEP `_output` has their new start, held back."""
        self._is_ahead = np.zeros(env.num_envs, bool)
        """These worlds have moved on from what the caller saw."""
        self._held_info: Info = {}
        """The info of the starts that are held back."""
        self._state = VectorState(env, self.spec)
        if self._state.is_opaque:  # the copy of the latest Step is for snapshots, which hold no episode here
            self._call_status.latest.copy_least()
        self._keeps_finals = not isinstance(self._core, AsyncVectorEnv)
        """No reset overwrites `final_obs`. Of an AsyncVectorEnv, only a first ending can show that."""
        if isinstance(self._core, SyncVectorEnv):
            self._core._env_obs = quirks.CopyingList(self._core._env_obs)
        # `require_exact` has judged Gymnasium's own wrappers.
        foreign = [
            x for x in wrappers_of(env, VectorWrapper) if not type(x).step.__module__.startswith("gymnasium.")
        ]
        self._checks = list(map(FinalObsCheck, foreign)) if self._mode is AutoresetMode.SAME_STEP else []

    def _step_batch(self, actions: list[Array], moving: Array) -> BatchResult:
        if self._mode is AutoresetMode.DISABLED and has_any(self._ended):  # it may not step a finished world
            self._restart(None, self._ended.copy(), None)
        if not (all_move := has_all(moving)):
            actions = [leaf.copy() for leaf in actions]
            for leaf, idle in zip(actions, self._idle_action, strict=True):
                leaf[~moving] = idle
        result = guard("step", self.simulator.step, self.check_actions.layout.build(actions))
        names = "observation", "reward", "terminated", "truncated", "info"
        observation, reward, terminated, truncated, info = require_parts(result, *names)
        reward, ends = validate_outcome(reward, terminated, truncated, self._all)
        output = self._validate_observation(observation, self._all, self._is_fresh)
        before, self._ended, self._is_ahead = self._output, ends[0] | ends[1], ~moving
        if all_move and not has_any(self._ended):
            self._output = self._rows.latest  # which is about to be a copy of it
            info = with_masks(info, len(moving)) if self._is_fresh else self._rows_of(info, moving)
            return BatchResult(output, reward, ends, info)
        self._output, final = output, [leaf.copy() for leaf in output]
        if self._mode is not AutoresetMode.SAME_STEP or not self._ended.any():
            return BatchResult(final, reward, ends, self._rows_of(info, moving))
        self._is_ahead |= self._ended
        self._held_info = self._validate_info(info)
        last, going = np.flatnonzero(self._ended & moving), np.flatnonzero(~self._ended & moving)
        if len(last):
            for leaf, values in zip(final, self._validate_finals(info, last), strict=True):
                leaf[last] = values
            self._require_kept_finals(before or final, final, self._output, last)
        parts = [(self._held_info, going, going), (self._final_info(info), last, last)]
        return BatchResult(final, reward, ends, merge_info(parts, len(moving)))

    def _reset_batch(self, seeds: Seeds, where: Array, options: ResetOptions) -> Info:
        if options and "reset_mask" in options:
            raise UsageError("options may not hold 'reset_mask': choose worlds with reset(where=...)")
        if self._is_ale and options:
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
        assert self._output is not None
        self._rows.put_batch(where, [leaf[where] for leaf in self._output])
        self._ended &= ~where
        self._is_ahead &= ~where
        return merge_info(parts, len(where))

    def _restart(self, seeds: Seeds, where: Array, options: ResetOptions) -> Info:
        if self._output is None:  # a mask needs a full reset before it
            where = np.ones_like(where)
        if seeds and self._is_meta_world:
            quirks.seed_meta_world(self._core, seeds)
        before, options = self._output, copy_containers(options)
        if not where.all():
            options = {**(options or {}), "reset_mask": where.copy()}
        with quirks.keeping_wrapper_rows(self.simulator, ~where):
            result = guard("reset", self._call_reset, seeds, where, options)
        observation, info = require_parts(result, "observation", "info")
        self._output = self._validate_observation(observation, self._all)
        self._ended &= ~where
        for old, new in zip(before or (), self._output, strict=False):
            if (changed := (old != new).reshape(len(where), -1).any(axis=1) & ~where).any():
                problem = f"a reset of other worlds changed its observation, so {IGNORES_MASK}"
                raise SimulatorError(problem, int(changed.argmax()))
        return self._validate_info(info)

    def _call_reset(self, seeds: Seeds, where: Array, options: ResetOptions) -> Any:
        reset = self.simulator.reset
        if seeds and self._is_ale:  # an array for the chosen worlds only, with -1 for no seed
            fitted = [-1 if seed is None else fit_seed(seed, 31) for seed in seeds]
            return reset(seed=np.array(fitted)[where], options=options)
        if seeds is None or len(seeds) == 1:
            return reset(seed=seeds and seeds[0], options=options)
        try:
            return reset(seed=list(seeds), options=options)
        except Exception as error:
            if self._has_single_envs:
                raise
            # Seed lists are no part of the vector API. With one generator for all, one seed still replays.
            # A learner spells its one seed `s` as `s + i`.
            is_counted = None not in seeds and set(np.diff(np.array(seeds))) == {1}
            if not is_counted and seeds != world_seeds(seeds[0], len(seeds)):
                problem = f"it took no seed for each world ({error}): give reset one int for all"
                raise SimulatorError(problem) from error
        return reset(seed=seeds[0], options=options)

    def _validate_info(self, info: Any) -> Info:
        if isinstance(info, Mapping):
            info = {name: column for name, column in info.items() if name not in _FINAL}
        return validate_info("info", info, len(self._all))

    def _rows_of(self, given: Any, where: Array) -> Info:
        info = self._validate_info(given)
        return merge_info([(info, self._all[where], self._all[where])], len(where)) if info else {}

    def _final_info(self, info: Info) -> Info:
        final = info.get("final_info", {})
        if not isinstance(final, Mapping):  # before Gymnasium 1.1, a dict or None for each world
            final = batch_info([each or {} for each in final], range(len(final)), len(final))
        return validate_info("info['final_info']", final, len(self._all))

    def _validate_finals(self, info: Info, last: Array) -> list[Array]:
        given: Any = info.get("final_obs")
        if given is None or not np.asarray(info.get("_final_obs", self._ended))[last].all():
            problem = f"its episode ended, but info has no 'final_obs', so the last one is lost: {OTHER_MODE}"
            raise SimulatorError(problem, int(last[0]))
        if not is_one_for_each_world(given):
            return [leaf[last] for leaf in self._validate_observation(given, self._all)]
        worlds, layout = last.tolist(), self.observations
        rows = [guard("reading final_obs", layout.flatten, given[world], world=world) for world in worlds]
        return [stack(leaf, values, worlds) for leaf, *values in zip(layout.leaves, *rows, strict=True)]

    def _require_kept_finals(
        self, before: list[Array], final: list[Array], start: list[Array], last: Array
    ) -> None:
        """Refuse a `final_obs` that an AsyncVectorEnv's reset has overwritten in a reused array."""
        if self._keeps_finals or not any(leaf.shape for leaf in self.observations.leaves):
            return
        self._keeps_finals = not all(_is_same(final, start, world) for world in last.tolist())
        for world in last.tolist():
            if not self._keeps_finals and not _is_same(before, start, world):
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
        values = self._state.answer(method, args, where)
        if method == "set_attr" and self._mode is AutoresetMode.SAME_STEP:
            self._ended = self._ended & ~where  # a start that is held back came from the old value
        return values

    def _identify(self) -> tuple[str, dict[str, str]]:
        inner = [world.env for world in self._state.worlds[:1]]
        name = " of ".join(map(name_of, [self.simulator, *inner]))
        return name, {key: x for each in [self.simulator, *inner] for key, x in versions_of(each).items()}

    def _get_state(self, episodes: bool) -> WorldState:
        state = self._state.get(episodes)
        if self._state.is_opaque:
            return state
        own = encode({name: getattr(self, name) for name in _SAVED}, "the vector env's latest step")
        return state | self._rows.get_state() | {"source": [own, *[None] * (len(self._all) - 1)]}

    def _prepare_state(
        self, state: WorldState, where: Array, seeds: Seeds, episodes: bool
    ) -> Callable[[], None]:
        writes = guard("restore", self._state.prepare, state, where, passes=(SnapshotError,))
        if not self._state.is_opaque:
            own = decode(state["source"][0])
            writes.append(partial(vars(self).update, {name: own[name] for name in _SAVED}))
        return partial(self._write_state, writes, state, where, seeds, episodes)

    def _write_state(
        self, writes: list[Callable[[], None]], state: WorldState, where: Array, seeds: Seeds, episodes: bool
    ) -> None:
        for write in writes:
            guard("restore", write)
        if given := [seed for seed in seeds or () if seed is not None]:
            self._state.reseed(given)
        if self._state.is_opaque:
            self._seed_next_resets(state, where, seeds)
            return
        self._rows.set_state(state, where)
        if given and not episodes:  # a start that is held back came from the old stream
            self._ended[:] = False

    def _close(self) -> None:
        for check in reversed(self._checks):
            check.remove()
        if quirks.is_waiting(self._core):  # a plain close would wait for answers that it has read already
            self._core.close(terminate=True)
        close_all([(0, self.simulator.close)])


def _is_same(these: list[Array], those: list[Array], world: int) -> bool:
    return all(np.array_equal(one[world], other[world]) for one, other in zip(these, those, strict=True))
