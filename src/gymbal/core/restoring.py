"""`snapshot` and `restore` of a whole stack: the checks, the order of the layers, and the latest Step."""

from __future__ import annotations

import os
import reprlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, cast

import numpy as np
from gymnasium.vector.utils import create_empty_array

from gymbal.arrays.backend import Array, to_host
from gymbal.arrays.branching import choose_worlds
from gymbal.arrays.masks import all_true, has_all
from gymbal.arrays.tree import map_tree
from gymbal.core.arguments import Seed, Seeds, SpreadSeeds, world_seeds
from gymbal.core.errors import SimulatorError, SnapshotError, UsageError, as_simulator_error
from gymbal.core.latest import copied, copied_tree
from gymbal.core.layers import Restore, naming_objects_of
from gymbal.core.snapshot import Snapshot, name_stack
from gymbal.core.status import BROKEN, EVALUATED
from gymbal.core.step import Step, step_fields
from gymbal.core.undeclared import length_of
from gymbal.core.world_state import WorldIndex
from gymbal.state.damage import DAMAGE, damaged

if TYPE_CHECKING:
    from gymbal.core.env import Env

Worlds: TypeAlias = Sequence[int | None] | Array | None
"""For each world, the saved world that it becomes, or None to leave it alone."""

AUTO_RESET = "AutoReset"
"""The name of that layer in a snapshot. An Env restores what lies inside it."""


def take_snapshot(env: Env, episodes: bool) -> Snapshot:
    status = env._call_status
    if episodes or status.refusal is not EVALUATED:
        env._require_in_step()
    if status.latest.step is None:
        raise UsageError("snapshot came before reset: call reset() first")
    saved = save_layers(env, episodes)
    if not episodes:
        return saved
    step = env._latest_step()
    if step is None and not env.spec.can_pause:
        raise SnapshotError(f"a wrapper has the latest Step of this {type(env).__name__}: snapshot that")
    return replace(saved, latest=step)


def require_snapshot(saved: object) -> None:
    if not isinstance(saved, Snapshot):
        way_out = ": read a file with gymbal.Snapshot.load" if isinstance(saved, str | os.PathLike) else ""
        raise UsageError(f"restore takes a Snapshot, not {type(saved).__name__}{way_out}")


def restore(env: Env, saved: Snapshot, worlds: Worlds, seed: Seed) -> Step:
    require_snapshot(saved)
    latest = saved.step
    if saved.layers[-1].name == AUTO_RESET:
        saved, _ = saved.pop_layer(AUTO_RESET)
    request = plan_restore(saved, env.spec.num_envs, worlds, seed)
    is_partial, status = not has_all(request.where), env._call_status
    status.check_reset(request.where)
    if is_partial and status.latest.step is None:
        raise UsageError("only a world that has been reset can be left alone: call reset() first")
    if is_partial:
        env._require_in_step()
    if not saved.episodes:
        if is_partial and not env.spec.can_reset:
            raise UsageError("with can_reset=False, new episodes can begin only in all worlds at once")
        prepare_layers(env, saved, replace(request, seeds=None))()
        with finishing_restore(env):
            return env.reset(seed=request.seeds, where=request.where if is_partial else None)
    others = env._latest_step() if is_partial else None
    write = prepare_layers(env, saved, request)
    if latest is None or (is_partial and others is None):
        write()
        with finishing_restore(env):
            return _step_nobody(env)
    make = partial(_restored_step, latest, request, others)
    try:
        step = make()
    except DAMAGE as error:
        raise damaged("the latest Step", error) from error
    write()
    status.latest.keep_recipe(make, env._depth)
    return step


def save_layers(env: Env, episodes: bool) -> Snapshot:
    """The snapshot of `env`, but for its latest Step."""
    stack = env._stack()
    with naming_objects_of(stack[1:]):
        layers = tuple(replace(each._save_layer(episodes), settings=each._settings()) for each in stack)
    name, versions = stack[0].identify()
    layers = (replace(layers[0], name=name), *layers[1:])
    return Snapshot(
        layers=layers, num_envs=env.spec.num_envs, episodes=episodes, latest=None, versions=versions
    )


def prepare_layers(env: Env, saved: Snapshot, request: Restore) -> Callable[[], None]:
    """Check that every layer of `env` can be restored, changing none. Returns the function that does it."""
    stack, status = env._stack(), env._call_status
    # A branch writes only into what nothing else holds, and the names would hold the wrappers' objects.
    named = stack[1:] if request.index is None else []
    try:
        _require_same_stack(stack, saved, is_branch=request.index is not None)
        with naming_objects_of(named):
            pairs = zip(stack, saved.layers, strict=True)
            writers = [each._prepare_layer(layer, request) for each, layer in pairs]
    except DAMAGE as error:
        raise damaged(name_stack([type(each).__name__ for each in stack]), error) from error

    def write_all() -> None:
        moves = status.moves
        try:
            for each, write in zip(stack, writers, strict=True):
                with naming_objects_of(named):  # a world that was never reset is prepared again
                    write()
                status.moves, status.refusal = status.moves + 1, None
                each.on_restore(request.where, request.seeds)
        except BaseException as error:
            if status.moves == moves and isinstance(error, UsageError):
                raise
            _fail(env, error)
        status.resets, status.world_done = status.resets + 1, None
        for each in stack:
            each._note_restore()

    return write_all


@contextmanager
def finishing_restore(env: Env) -> Iterator[None]:
    """A context for the work after all layers are written, which may fail on the values of a file."""
    try:
        yield
    except Exception as error:
        _fail(env, error)


def _fail(env: Env, error: BaseException) -> NoReturn:
    """Stop an env that a restore has begun to change. A UsageError would say that nothing has changed."""
    env._call_status.stop(BROKEN)
    if isinstance(error, Exception) and not isinstance(error, SimulatorError):
        raise as_simulator_error(error, 0, "restore") from error
    raise error


def plan_restore(saved: Snapshot, num_envs: int, worlds: Worlds, seed: Seed) -> Restore:
    """The checked arguments of `restore`, for a batch of `num_envs` worlds."""
    is_one = type(seed) is int and seed >= 0
    seeds = cast(Seeds, SpreadSeeds(cast(int, seed), num_envs)) if is_one else world_seeds(seed, num_envs)
    if worlds is None and saved.num_envs != num_envs:
        raise SnapshotError(
            f"the snapshot has {saved.num_envs} worlds, and this batch has {num_envs}: to choose among them, "
            f"pass `worlds`, such as [0] * {num_envs}"
        )
    index, where = (None, None) if worlds is None else _check_worlds(worlds, num_envs, saved.num_envs)
    where = all_true(num_envs) if where is None else where
    if seeds is not None and not has_all(where):
        seeds = [each if is_chosen else None for each, is_chosen in zip(seeds, where.tolist(), strict=True)]
    return Restore(index, where, seeds, saved.episodes)


def _check_worlds(worlds: Any, num_envs: int, saved_envs: int) -> tuple[WorldIndex, Array | None]:
    """The saved world for each world, which is 0 for None, and the mask of the others if there is a None."""
    only, where = worlds[0] if type(worlds) is list and len(worlds) == num_envs else None, None
    if type(only) is int and 0 <= only < saved_envs and worlds.count(only) == num_envs:
        return WorldIndex.all_from(only, num_envs, saved_envs), None  # NumPy is slow to read a list
    if hasattr(worlds, "dtype") and worlds.dtype != object:
        numbers = to_host(worlds)
    elif isinstance(worlds, Sequence | np.ndarray) and not isinstance(worlds, str | bytes):
        where = np.array([each is not None for each in worlds], bool)
        kinds = set(map(type, worlds))
        are_numbers = bool not in kinds and all(issubclass(kind, Integral | None) for kind in kinds)
        numbers = np.array([each or 0 for each in worlds] if are_numbers else None)
    else:
        numbers = np.array(None)
    if numbers.shape != (num_envs,) or numbers.dtype.kind not in "iu":
        raise UsageError(
            f"worlds must list a saved world's number, or None, for each of the {num_envs} worlds, not "
            f"{reprlib.repr(worlds)}"
        )
    for extreme in (numbers.min(), numbers.max()):
        if not 0 <= extreme < saved_envs:
            raise UsageError(f"there is no saved world {extreme}: the snapshot has 0 to {saved_envs - 1}")
    return WorldIndex(numbers.astype(np.intp), saved_envs), where


def identify_stack(env: Env) -> tuple[str, dict[str, str]]:
    """`identify` for a source whose simulator is `env`, with all of its wrappers."""
    innermost, *wrappers = env._stack()
    name, versions = innermost.identify()
    return name_stack([name, *(type(each).__name__ for each in wrappers)]), versions


def _require_same_stack(stack: list[Env], saved: Snapshot, is_branch: bool) -> None:
    (simulator, versions), names = stack[0].identify(), [type(each).__name__ for each in stack[1:]]
    if [simulator, *names] != [layer.name for layer in saved.layers]:
        raise SnapshotError(
            f"the snapshot is of {saved.stack}, but this env is {name_stack([simulator, *names])}"
        )
    for each, layer in zip(stack, saved.layers, strict=True):
        # A branch takes its world's own time limit along.
        layer.require_settings(each._settings(), but="max_episode_steps" if is_branch else "")
    if changes := [
        f"{package} {version} (now {versions[package]})"
        for package, version in saved.versions.items()
        if versions.get(package, version) != version
    ]:
        warnings.warn(
            f"the snapshot was taken with {', '.join(changes)}, so the run may not go on as it would have",
            stacklevel=5,
        )


def _restored_step(saved: Step, request: Restore, others: Step | None) -> Step:
    """A new Step of the chosen worlds of `saved`, and of `others` in those that were left alone."""
    take = copied if request.index is None else partial(_take, request.index)
    fields = {name: map_tree(take, value) for name, value in step_fields(saved).items()}
    if others is not None:
        fields = choose_worlds(request.where, fields, copied_tree(step_fields(others)))
    return Step(**fields)


def _take(index: WorldIndex, entries: Any) -> Any:
    if type(entries) is np.ndarray and entries.ndim and not entries.dtype.hasobject:
        return index.take(entries)
    return copied(index.take(entries) if length_of(entries) else entries)


def _step_nobody(env: Env) -> Step:
    """A Step without a valid row, for a layer whose own latest Step went to a wrapper around it."""
    wrappers = env._stack()[1:]
    before = [each._save_layer(True) for each in wrappers]
    nobody = np.zeros(env.spec.num_envs, bool)
    step = env.step(create_empty_array(env.spec.action_space, env.spec.rows), where=nobody)
    for each, layer in zip(wrappers, before, strict=True):  # a hook may have counted this call
        each._prepare_layer(layer, Restore(None, ~nobody, None, True))()
    return step
