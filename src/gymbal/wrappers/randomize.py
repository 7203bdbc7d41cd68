"""`Randomize`: new attributes for each episode, drawn from the world's seed."""

from __future__ import annotations

import reprlib
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array, as_numbers
from gymbal.arrays.convert import to_device, to_numpy
from gymbal.arrays.info import batch_info
from gymbal.arrays.masks import has_any
from gymbal.arrays.tracing import is_tracer
from gymbal.arrays.tree import Tree, map_tree
from gymbal.core.arguments import ResetOptions, Seed, Seeds, check_options, check_where, world_seeds
from gymbal.core.env import Env
from gymbal.core.errors import GymbalError, SimulatorError, UsageError
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper

Draw: TypeAlias = Callable[[np.random.Generator], Any]

_KEYS = 2**64 - 59
"""A prime, so that all bits of a larger seed count."""


class Randomize(Wrapper):
    """A wrapper that sets a world's attribute `name` to `draws[name](rng)` before each of its resets.

    `rng` depends only on the world's seed, its episodes since then, and the name. The values appear in the
    episode's first info, under "randomized".

    Args:
        env: The batch.
        draws: For the name of each attribute, which may have dots, a function from a NumPy generator to its
            value. For a curriculum, change the dict `.draws` at any time.

    >>> import gymbal
    >>> with Randomize(gymbal.make("Pendulum-v1", 2), {"g": lambda rng: rng.uniform(8, 12)}) as env:
    ...     env.reset(seed=0).info["randomized"]["g"].tolist() == env.get_attr("g")
    True
    """

    shared_attributes = ("draws",)
    unsaved_attributes = ("_rng", "_agents", "_checked")

    def __init__(self, env: Env, draws: Mapping[str, Draw]) -> None:
        super().__init__(env)
        self.draws = dict(_check_draws(draws))
        self._rng, self._agents = np.random.Generator(np.random.Philox(key=0)), len(env.spec.agents)
        self._checked: set[str] = set()
        """The names whose values are known to outlast a reset."""
        self.world_state["key"] = np.random.SeedSequence().generate_state(env.spec.num_envs, np.uint64)
        self.world_state["episodes"] = np.zeros(env.spec.num_envs, np.uint64)
        if self._agents > 1:  # an agent's first step may come long after the reset
            self.world_state["drawn"] = [{} for _ in range(env.spec.num_envs)]

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        num_envs = self.spec.num_envs
        chosen, options = check_where(where, num_envs), check_options(options, num_envs)
        keys, episodes = self._streams(world_seeds(seed, num_envs), chosen)
        drawn = self._draw(chosen.nonzero()[0].tolist(), keys, episodes)
        unchecked = [name for name in self.draws if name not in self._checked and drawn]
        before = {name: self._read(name, chosen) for name in unchecked}
        try:
            self._set(drawn, chosen)
        except SimulatorError:
            if not chosen.all():
                raise
            self.env.reset(seed=seed, options=options)  # only this replaces a worker that was lost
            self._set(drawn, chosen)
        given = {name: self._read(name, chosen) for name in unchecked}
        step = self.env.reset(seed=seed, where=where, options=options)
        for name in unchecked:
            self._require_kept(name, before[name], given[name], chosen)
        self.world_state["key"], self.world_state["episodes"] = keys, episodes + chosen
        for world in drawn if self._agents > 1 else ():
            self.world_state["drawn"][world] = copy_containers(drawn[world])
        return self._report(step, self.world_state.get("drawn", drawn))

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        step = self.env.step(actions, where=where)
        return step if self._agents == 1 else self._report(step, self.world_state["drawn"])

    def step_and_reset(
        self, actions: Tree, *, seed: Seed = None, options: ResetOptions = None
    ) -> tuple[Step, Step | None]:
        if seed is not None or options is not None or self._agents > 1:
            return super().step_and_reset(actions, seed=seed, options=options)
        step = self.env.step(actions)
        done = step.world_done if type(step.world_done) is np.ndarray else to_numpy(step.world_done)
        return step, self.reset(where=done.copy()) if has_any(done) else None

    def on_restore(self, where: Array, seeds: Seeds) -> None:
        self.world_state["key"], self.world_state["episodes"] = self._streams(seeds, where)

    def _streams(self, seeds: Seeds, where: Array) -> tuple[Array, Array]:
        """Each world's key and count of episodes, once those in `where` have got their seeds."""
        if is_tracer(seeds):  # `to_jax` then steps the env by a callback
            raise TypeError("its draws are Python functions of a NumPy generator")
        keys, episodes = self.world_state["key"].copy(), self.world_state["episodes"].copy()
        for world, seed in enumerate(seeds or ()):
            if seed is not None and where[world]:
                keys[world], episodes[world] = seed % _KEYS, 0
        return keys, episodes

    def _draw(self, worlds: list[int], keys: Array, episodes: Array) -> dict[int, dict[str, Any]]:
        """The values for the next episode of these worlds."""
        drawn: dict[int, dict[str, Any]] = {world: {} for world in worlds}
        # Philox can start anywhere in its stream, which costs a tenth of making a generator.
        key, counter, bits = [0, 0], [0, 0, 0, 0], self._rng.bit_generator
        start: dict[str, Any] = {"bit_generator": "Philox", "state": {"key": key, "counter": counter}}
        start |= {"buffer": [0] * 4, "buffer_pos": 4, "has_uint32": 0, "uinteger": 0}
        for name, draw in _check_draws(self.draws).items():
            key[1] = zlib.crc32(name.encode())
            for world, values in drawn.items():
                key[0], counter[3] = keys.item(world), episodes.item(world)
                bits.state = start
                values[name] = copy_containers(draw(self._rng))  # a draw may reuse its array
        return drawn

    def _set(self, drawn: dict[int, dict[str, Any]], where: Array) -> None:
        for name in self.draws if drawn else ():
            self.env.set_attr(name, [values[name] for values in drawn.values()], where=where, each=True)

    def _read(self, name: str, where: Array) -> Array | None:
        """An attribute of these worlds, if it can be read as numbers."""
        with suppress(GymbalError):
            parts = list(map(as_numbers, self.env.get_attr(name, where=where)))
            return None if any(x is None for x in parts) else np.concatenate(parts, axis=None)
        return None

    def _require_kept(self, name: str, before: Array | None, given: Array | None, where: Array) -> None:
        """Refuse an attribute if the reset has overwritten all that the draws had changed in it."""
        if given is not None:
            changed = given == given
            if before is not None and before.shape == given.shape:
                changed &= given != before
            if not changed.any():  # as at the start of a curriculum, so a later reset must tell
                return
            after = self._read(name, where)
            if after is not None and after.shape == given.shape and not (after == given)[changed].any():
                raise UsageError(
                    f"the simulator's reset overwrites {name!r}, so the draws would have no effect: "
                    "randomise an attribute that the reset reads, or pass reset options"
                )
        self._checked.add(name)

    def _report(self, step: Step, drawn: Mapping[int, dict[str, Any]]) -> Step:
        """Add each world's values to the info of its rows that begin an episode."""
        first, device = to_numpy(step.first), self.spec.device
        if has_any(first):
            rows = first.nonzero()[0].tolist()
            columns = batch_info([drawn[row // self._agents] for row in rows], rows, len(first))
            info = {"randomized": columns, "_randomized": first.copy()}
            if device is not None:
                info = map_tree(lambda x: x if x.dtype == object else to_device(x, device), info)
            info["randomized"] |= step.info.get("randomized", {})  # those of another Randomize
            step.info = step.info | info
        return step


def _check_draws(draws: object) -> Mapping[str, Draw]:
    if not isinstance(draws, Mapping):
        raise UsageError(f"Randomize takes a dict of names and functions, not {reprlib.repr(draws)}")
    for name, draw in draws.items():
        if not isinstance(name, str) or not callable(draw):
            raise UsageError(
                "Randomize takes an attribute's name and a function of a generator, as in "
                f"{{'g': lambda rng: rng.uniform(8, 12)}}, not {name!r}: {reprlib.repr(draw)}"
            )
    return draws
