"""What is known about particular Gymnasium vector envs and their wrappers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorObservationWrapper,
    VectorWrapper,
)
from gymnasium.vector.async_vector_env import AsyncState
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array
from gymbal.batch.layout import Layout
from gymbal.batch.spaces import cover
from gymbal.core.errors import UsageError
from gymbal.sources._common.attributes import MISSING, find_attribute, no_attribute
from gymbal.sources._common.calls import guard
from gymbal.sources._common.introspection import is_a, layers_to_unwrapped, metadata_of, wrappers_of
from gymbal.sources._common.timing import ATARI_FPS, REPEAT_COUNTS, steps_per_second

IGNORES_MASK = (
    "this vector env ignores options['reset_mask'], and cannot restart one world alone: give gymbal.make "
    "the id of the single env, or use gymnasium.make_vec(..., vectorization_mode='sync')"
)
OTHER_MODE = "make the vector env with autoreset_mode NEXT_STEP or DISABLED"
_WITHOUT_MASK = (
    "gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv",
    "gymnasium.envs.functional_jax_env:FunctionalJaxVectorEnv",
)


def is_ale(core: Any) -> bool:
    return is_a(core, "ale_py.vector_env:AtariVectorEnv")


def has_single_envs(core: Any) -> bool:
    """Whether the vector env runs one single env for each world."""
    return isinstance(core, SyncVectorEnv | AsyncVectorEnv)


def _all_have(core: Any, name: str, doing: str = "get_attr") -> bool:
    """Whether each single env has the attribute. To ask for a missing one ends an async env's processes."""
    return all(guard(doing, core.call, "has_wrapper_attr", name))


def holds_meta_world(core: Any) -> bool:
    """Whether the worlds are Meta-World's tasks. In other processes, only an attribute can tell."""
    return has_single_envs(core) and _all_have(core, "seeded_rand_vec")


def seed_meta_world(core: Any, seeds: Sequence[int | None]) -> None:
    """Give each seeded task the generator that its `seed` would make, since its reset ignores a seed."""
    names = "np_random", "_freeze_rand_vec", "seeded_rand_vec"
    generators, is_frozen, is_seeded = (list(guard("get_attr", core.get_attr, name)) for name in names)
    for world, seed in enumerate(seeds):
        if seed is None:
            continue
        if not (is_frozen[world] or is_seeded[world]):
            raise UsageError(
                f"world {world} draws Meta-World's goals from np.random, which no seed reaches in this "
                "vector env: set the task's seeded_rand_vec to True, or give gymbal.make the single env"
            )
        generators[world] = np.random.default_rng(seed)
    guard("seeding", core.set_attr, "np_random", generators)


def mode_of(env: Any) -> AutoresetMode:
    # The attribute comes first: envs of one class may share a metadata dict, and overwrite each other's mode.
    declared = getattr(env.unwrapped, "autoreset_mode", None) or metadata_of(env).get("autoreset_mode")
    try:
        return AutoresetMode(declared)
    except ValueError:
        raise UsageError(
            f"{type(env.unwrapped).__name__} does not say when it restarts a world: set "
            f"metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode, not {declared!r}"
        ) from None


def limit_of(core: Any) -> int | None:
    """The most steps in an episode, or None."""
    if not has_single_envs(core):
        limit = getattr(core, "max_episode_steps", None)
        return limit if isinstance(limit, int) else None
    if not _all_have(core, "_max_episode_steps"):
        return None
    return int(max(guard("get_attr", core.get_attr, "_max_episode_steps")))


def rate_of(env: Any) -> float | None:
    """The steps a second of a vector env."""
    core, inner = env.unwrapped, []
    if is_ale(core):  # only its registration remembers the frame skip
        return None if core.spec is None else ATARI_FPS / core.spec.kwargs.get("frameskip", 4)
    if isinstance(core, SyncVectorEnv):
        inner = layers_to_unwrapped(core.envs[0])
    elif isinstance(core, AsyncVectorEnv):  # its envs are out of reach, but their text names their layers
        names = re.findall(r"<(\w+)", guard("get_attr", core.call, "__str__")[0])
        inner = [_stand_in(core, name) for name in names]
    return steps_per_second([*layers_to_unwrapped(env), *inner])


def _stand_in(core: Any, name: str) -> Any:
    """An object like a layer of the class `name` in an AsyncVectorEnv's envs, as far as timing goes."""
    counts = [each for each in REPEAT_COUNTS.get(name, ()) if _all_have(core, each)]
    return type(name, (), {"metadata": core.metadata} | {each: core.get_attr(each)[0] for each in counts})()


def observation_space_of(env: Any) -> Any:
    """The space of one row. With observation_mode="different", the declared one is only the first world's."""
    core = env.unwrapped
    differs = getattr(core, "observation_mode", None) == "different"
    if differs and env.single_observation_space is core.single_observation_space:
        return cover(guard("get_attr", core.get_attr, "observation_space"))
    return env.single_observation_space


class CopyingList(list[Any]):
    """A list that copies each entry, in place of a SyncVectorEnv's list of observations.

    The vector env joins them only after all worlds have moved. Without a copy, worlds that share an array
    get the last one's values, and a reset overwrites `final_obs`.
    """

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value.copy() if type(value) is np.ndarray else copy_containers(value))


def require_exact(env: Any, mode: AutoresetMode) -> None:
    """Refuse what is known to lose a step, an action or an observation."""
    core, needs_mask = env.unwrapped, env.num_envs > 1 and mode is not AutoresetMode.SAME_STEP
    name = type(core).__name__
    if is_a(core, "envpool.python.envpool:EnvPoolMixin"):
        raise UsageError("an EnvPool cannot be seeded inside a vector wrapper: pass the pool itself")
    if needs_mask and is_a(core, *_WITHOUT_MASK):
        raise UsageError(f"{name}: {IGNORES_MASK}")
    if is_ale(core) and core.batch_size != core.num_envs:
        raise UsageError(f"{name} steps only some worlds at a time: make it without batch_size")
    if (
        isinstance(core, AsyncVectorEnv)
        and core.shared_memory
        and Layout("observation", core.single_observation_space).has_text
    ):
        raise UsageError(
            f"{name} never reads text from its shared memory again: make it with shared_memory=False and "
            "autoreset_mode DISABLED, or give gymbal.make the single env and workers"
        )
    if isinstance(core, AsyncVectorEnv) and mode is AutoresetMode.NEXT_STEP and not core.shared_memory:
        raise UsageError(
            f"{name} with shared_memory=False drops the first action after a reset in NEXT_STEP: "
            "make it with shared_memory=True, or with autoreset_mode DISABLED"
        )
    for layer in wrappers_of(env, VectorWrapper):
        if needs_mask and isinstance(layer, NormalizeObservation):
            raise UsageError(
                "the vector wrapper NormalizeObservation cannot restart one world alone: "
                "take it off, and normalise in a gymbal pipeline"
            )
        if mode is AutoresetMode.SAME_STEP and type(layer).step is VectorObservationWrapper.step:
            raise UsageError(f"{type(layer).__name__} does not transform 'final_obs': {OTHER_MODE}")


@contextmanager
def keeping_wrapper_rows(env: Any, kept: Array) -> Iterator[None]:
    """Restore the wrappers' statistics of the worlds in `kept` after a reset of the others.

    They never see a reset mask, since the env inside removes it, and so clear every world.
    """
    saved = [
        (layer, name, value[kept])
        for layer in wrappers_of(env, VectorWrapper)
        if isinstance(layer, RecordEpisodeStatistics | NormalizeReward) and kept.any()
        for name, value in vars(layer).items()
        if isinstance(value, np.ndarray) and value.shape == kept.shape
    ]
    yield
    for layer, name, values in saved:
        getattr(layer, name)[kept] = values


def answer_async(core: Any, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
    """Do `get_attr`, `set_attr` or `call` in an AsyncVectorEnv, whose processes know only plain names."""
    (name, _, rest), doing = args[0].partition("."), f"{method}({args[0]!r})"
    if not _all_have(core, name, doing):
        raise no_attribute(name, ", and an AsyncVectorEnv cannot create one" if method == "set_attr" else "")
    if rest and method != "get_attr":
        raise UsageError(
            f"an AsyncVectorEnv cannot reach into {name!r}: use gymbal.make's workers in its place"
        )
    if method == "call":
        if not where.all():
            raise UsageError("this vector env calls a method in all of its worlds: leave out `where`")
        return list(guard(doing, lambda: core.call(name, *args[1], **args[2])))
    values = guard(doing, core.call, "get_wrapper_attr", name)
    if method == "set_attr":
        values = [args[1] if is_chosen else old for old, is_chosen in zip(values, where, strict=True)]
        guard(doing, core.set_attr, name, values)
        return []
    found = [
        find_attribute(values[world], rest) if rest else values[world] for world in np.flatnonzero(where)
    ]
    if any(value is MISSING for value in found):
        raise no_attribute(args[0])
    return found


def is_waiting(core: Any) -> bool:
    """Whether it is an AsyncVectorEnv whose last call failed before it was through."""
    return isinstance(core, AsyncVectorEnv) and core._state is not AsyncState.DEFAULT
