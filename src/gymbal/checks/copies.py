"""`Copy`: one interface to a built simulator of any kind. Unlike `make`, it hides and refuses nothing."""

from __future__ import annotations

import reprlib
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.arrays.convert import to_device
from gymbal.batch.actions import split_mask
from gymbal.batch.layout import Layout
from gymbal.checks.compare import fingerprint
from gymbal.checks.data import DataChecker, numbers
from gymbal.checks.findings import Notes, Stop, stop_for
from gymbal.core.arguments import world_seeds
from gymbal.core.env import Env
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.core.text import holds_text
from gymbal.sources._common.attributes import MISSING, find_attribute, find_holder

_MOST_WATCHED = 8
_MOST_FEATURES = 256
_FAR = 1e30
"""The stand-in for what is not finite. A 0 would look like the start of an episode."""
MASK_KEY = "action_mask"


@dataclass(frozen=True, slots=True)
class Frame:
    """The record of one valid step of one row."""

    agent: int
    digests: tuple[int, ...]
    """A hash of each leaf of the observation."""
    reward: str
    """The reward as text, so that NaN equals itself."""
    first: bool
    terminated: bool
    truncated: bool
    step: int = field(compare=False)
    """The calls of `step` since the reset of all worlds."""
    features: Array = field(compare=False)
    """The observation as one vector. A long one is shortened by summing neighbours."""

    @property
    def is_last(self) -> bool:
        return self.terminated or self.truncated

    @property
    def is_blank(self) -> bool:
        """Whether it is a termination that shows only zeros, as many do. It may look like a start."""
        return self.terminated and not self.truncated and not self.features.any()


Run: TypeAlias = list[list[Frame]]
"""The frames of each watched world, since a reset of all worlds."""


class Copy(ABC):
    """One built simulator, of one world or many. All its data are inspected, and a few worlds recorded."""

    can_interrupt = False
    """`restart` may be given live worlds."""

    def __init__(self, simulator: Any, spec: Spec, notes: Notes) -> None:
        self.simulator, self.spec = simulator, spec
        self.observations = Layout("observation", spec.observation_space)
        self.actions = Layout("action", spec.action_space)
        self.watched = min(spec.num_envs, _MOST_WATCHED)
        is_discrete = isinstance(spec.action_space, spaces.Discrete | spaces.MultiDiscrete)
        self.legal = np.ones((spec.rows, spec.action_size), bool) if is_discrete else None
        self.done = np.zeros(spec.num_envs, bool)
        """These worlds wait for `restart`."""
        self.run: Run = []
        self.steps = 0
        self.when = ""
        """The latest call in words, with which a finding begins."""
        self._origin = ""
        self.generators, self._checker, self.clock = notes.generators, DataChecker(notes), notes.clock

    @property
    def unwrapped(self) -> Any:
        return getattr(self.simulator, "unwrapped", self.simulator)

    def reset(self, seed: int | None) -> None:
        self.clock.tick()
        self.run, self.steps = [[] for _ in range(self.watched)], 0
        self._origin = "reset()" if seed is None else f"reset(seed={seed})"
        self.when = f"At {self._origin}"
        self._reset(seed)

    def restart(self, where: Array) -> None:
        self.clock.tick()
        self.when = f"At a reset {self.steps} steps after {self._origin}"
        self._restart(where)

    def step(self, actions: list[Array]) -> None:
        """Take one step. `actions` are leaves of `[rows, ...]`."""
        self.clock.tick()
        self.steps += 1
        self.when = f"At step {self.steps} after {self._origin}"
        self._step(actions)

    def set_limit(self, steps: int) -> bool:
        """Move the time limit, if it is one that can be moved."""
        return False

    def make_frame(self, leaves: list[Array], row: int, reward: float, *flags: Any) -> Frame:
        """The record of one row's step. `flags` are first, terminated and truncated."""
        parts = [[zlib.crc32(fingerprint(x[row]))] if holds_text(x) else x[row].ravel() for x in leaves]
        features = np.concatenate(parts, dtype=float)
        if len(features) > _MOST_FEATURES:
            features = np.add.reduceat(features, np.arange(_MOST_FEATURES) * len(features) // _MOST_FEATURES)
        if not np.isfinite(features).all():
            features[~np.isfinite(features)] = _FAR
        digests = tuple(hash(fingerprint(leaf[row])) for leaf in leaves)
        first, terminated, truncated = map(bool, flags)
        agent = row % len(self.spec.agents)
        return Frame(agent, digests, str(float(reward)), first, terminated, truncated, self.steps, features)

    @abstractmethod
    def _reset(self, seed: int | None) -> None: ...

    def _restart(self, where: Array) -> None:
        self._reset(None)

    @abstractmethod
    def _step(self, actions: list[Array]) -> None: ...

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Stop:
            raise
        except (Exception, SystemExit) as error:
            raise stop_for(error, self.when) from error

    def _unpack(self, result: Any, *names: str) -> Any:
        """`result`, if it has these parts, of which the last is info."""
        has_parts = isinstance(result, tuple | list) and len(result) == len(names)
        if not (has_parts and isinstance(result[-1], Mapping)):
            wanted = f"({', '.join(names)}), with a dict for info"
            raise Stop("bad-result", f"{self.when}, it returned {reprlib.repr(result)}, not {wanted}")
        return result

    def _flags(self, name: str, value: Any, count: int) -> Array:
        return numbers(name, value, count, self.when).astype(bool)

    def _find_mask(self, legal_key: str | None, observation: Any, info: Mapping[str, Any]) -> Any:
        """The action mask or None. Without a key, the usual name is tried: an illegal action may raise."""
        if legal_key is not None:
            if legal_key not in info:
                raise Stop("bad-result", f"{self.when}, info has no {legal_key!r}")
            return _side_by_side(info[legal_key])
        if self.legal is None:
            return None
        for place in info, observation:
            mask = _side_by_side(place.get(MASK_KEY, ())) if isinstance(place, Mapping) else ()
            # In a batch, a tuple has an entry for each part of the action, and not for each row.
            if np.size(mask) == self.legal.size and (len(self.legal) == 1 or mask is place[MASK_KEY]):
                return mask
        return None

    def _take_masks(self, masks: Any, acting: Array, rows: slice = slice(None)) -> None:
        """Keep the masks of `rows` for the next actions. `acting` is of those rows too."""
        if self.legal is None:
            return
        legal = self.legal[rows]
        if masks is None:
            legal[...] = True
            return
        legal[...] = self._flags("the action mask", masks, legal.size).reshape(legal.shape)
        legal[~acting] = True
        parts = split_mask(self.spec.action_space, legal)
        if not (has_one := np.all([part.any(axis=1) for part in parts], axis=0)).all():
            world, agent = divmod((rows.start or 0) + int(has_one.argmin()), len(self.spec.agents))
            who = f"{self.spec.agents[agent]!r} of world {world}"
            raise Stop("no-legal-action", f"{self.when}, {who} must act, but its mask has no legal action")


class WorldCopy(Copy):
    """A simulator of one agent. `world` is a source's adapter, which passes results on unread."""

    def __init__(self, world: Any, legal_key: str | None, notes: Notes) -> None:
        super().__init__(world.env, world.spec, notes)
        self._world, self._legal_key = world, legal_key

    def set_limit(self, steps: int) -> bool:
        holder = find_holder(self._world.env, "_max_episode_steps")
        if is_movable := holder is not MISSING:
            holder._max_episode_steps = steps
        return is_movable

    def _reset(self, seed: int | None) -> None:
        observation, info = self._unpack(self._call(self._world.reset, seed, None), "observation", "info")
        self._note(observation, info, 0.0, True, False, False)

    def _step(self, actions: list[Array]) -> None:
        result = self._call(self._world.step, self.actions.build([leaf[0] for leaf in actions]))
        names = "observation", "reward", "terminated", "truncated", "info"
        observation, reward, *ends, info = self._unpack(result, *names)
        flags = [self._flags(name, end, 1)[0] for name, end in zip(names[2:], ends, strict=False)]
        self._note(observation, info, self._checker.reward(reward, 1, self.when)[0], False, *flags)

    def _note(self, observation: Any, info: Any, reward: float, *flags: Any) -> None:
        leaves = self._checker.observe(self.observations, observation, self.when)
        self.run[0].append(frame := self.make_frame(leaves, 0, reward, *flags))
        self.done[0] = frame.is_last
        if not frame.is_last:
            mask = self._find_mask(self._legal_key, observation, info)
            if mask is None and self.legal is not None:
                mask = find_attribute(self._world.env, "action_masks")  # SB3's way
                mask = self._call(mask) if callable(mask) else None
            self._take_masks(mask, ~self.done)


class GameCopy(Copy):
    """A simulator of several agents, whose observations are inspected before the adapter `game` pads them."""

    def __init__(self, game: Any, notes: Notes) -> None:
        super().__init__(game.env, game.spec, notes)
        self._game, emit = game, game.emit
        own = {name: Layout("observation", game.spec.observation_space_of(name)) for name in game.spec.agents}

        def inspect_and_emit(agent: Any, observation: Any, *rest: Any, **named: Any) -> None:
            layout = own.get(str(agent), self.observations)
            self._checker.observe(layout, observation, f"{self.when}, for {agent!r}")
            emit(agent, observation, *rest, **named)

        game.emit = inspect_and_emit

    def _reset(self, seed: int | None) -> None:
        self._call(self._game.reset, seed, None)
        self._note()

    def _step(self, actions: list[Array]) -> None:
        if not self.done[0]:
            self._call(self._game.step, [self.actions.build(row) for row in zip(*actions, strict=True)], 0)
            self._note()

    def _note(self) -> None:
        self.done[0], agents, layout = self._game.is_over, len(self.spec.agents), self.observations
        for agent, observation, mask, reward, *flags, _ in self._game.turns:
            parts = [np.asarray(x.pick(observation), x.dtype if x.is_text else None) for x in layout.leaves]
            leaves = [np.broadcast_to(part, (agents, *part.shape)) for part in parts]
            amount = self._checker.reward(reward, 1, self.when)[0]
            self.run[0].append(frame := self.make_frame(leaves, agent, amount, *flags))
            self._take_masks(mask, np.array([not frame.is_last]), slice(agent, agent + 1))


class EnvCopy(Copy):
    """A gymbal Env."""

    def __init__(self, env: Env, notes: Notes) -> None:
        super().__init__(env, env.spec, notes)
        self.can_interrupt = env.spec.can_reset

    def _reset(self, seed: int | None) -> None:
        seeds = world_seeds(seed, self.spec.num_envs)
        self._note(self._call(self.simulator.reset, seed=seeds, where=None, options=None))

    def _restart(self, where: Array) -> None:
        mask = None if where.all() else where.copy()
        self._note(self._call(self.simulator.reset, seed=None, where=mask, options=None))

    def _step(self, actions: list[Array]) -> None:
        if self.spec.device is not None:
            actions = list(map(partial(to_device, device=self.spec.device), actions))
        self._note(self._call(self.simulator.step, self.actions.build(actions), where=None))

    def _note(self, step: Any) -> None:
        if not isinstance(step, Step):
            raise Stop("bad-result", f"{self.when}, it returned {type(step).__name__}, not a Step")
        spec, names = self.spec, ("valid", "acting", "first", "terminated", "truncated")
        valid, acting, *flags = (self._flags(name, getattr(step, name), spec.rows) for name in names)
        leaves = self._checker.observe(self.observations, step.observation, self.when, valid)
        reward = self._checker.reward(step.reward, spec.rows, self.when)
        self.done = self._flags("world_done", step.world_done, spec.num_envs)
        for row in np.flatnonzero(valid[: self.watched * len(spec.agents)]).tolist():
            frame = self.make_frame(leaves, row, reward[row], *(flag[row] for flag in flags))
            self.run[row // len(spec.agents)].append(frame)
        self._take_masks(step.legal, acting)


def _side_by_side(mask: Any) -> Any:
    """A mask in one array, if it has Gymnasium's form for a MultiDiscrete: a tuple of its parts' masks."""
    is_nested = isinstance(mask, tuple) or (isinstance(mask, np.ndarray) and mask.dtype == object)
    if not (is_nested and len(mask)):
        return mask
    return np.concatenate([np.ravel(_side_by_side(part)) for part in mask])
