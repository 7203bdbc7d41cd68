"""The conformance suite."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from gymbal._policy import random_policy
from gymbal.arrays.backend import Array
from gymbal.arrays.tree import Tree
from gymbal.batch.layout import Layout
from gymbal.batch.specs import require_every_row
from gymbal.checks.compare import first_difference
from gymbal.checks.snapshots import find_lost_state
from gymbal.core.arguments import Seeds, world_seeds
from gymbal.core.autoreset import AutoReset
from gymbal.core.env import Env, require_env
from gymbal.core.errors import SnapshotError, UsageError
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper
from gymbal.testing.compare import overwrite, require, require_equal
from gymbal.testing.refusals import check_refusals, require_refusal
from gymbal.testing.seeding import check_seeding
from gymbal.testing.step_checker import StepChecker
from gymbal.wrappers.convert import ToNumpy

_MOST_SILENT_CALLS = 1000


def conformance(factory: Callable[[], Env], *, steps: int = 60, seed: int = 0) -> None:
    """Test that an Env or a wrapper of your own keeps gymbal's contract.

    It builds three Envs, and closes them. Two must agree when they are seeded alike, and the third must go on
    from a snapshot of the first as that one did, unless the snapshot is refused.

    >>> import gymbal
    >>> conformance(lambda: gymbal.make("CartPole-v1", 3))

    Args:
        factory: A function that returns a new Env each time, with an equal spec.
        steps: The length of each run. It should be enough for episodes to end.
        seed: The seed of the worlds, the actions and the masks.

    Raises:
        AssertionError: A rule is broken. The message names the first.
    """
    with factory() as given, factory() as other:
        require_env(given, "conformance")
        require_every_row(given.spec, "conformance, to compare two runs,")
        env, twin = (each if each.spec.device is None else ToNumpy(each) for each in (given, other))
        require(
            given is not other and given.spec == other.spec,
            "the factory makes a new Env with an equal spec each time",
        )
        layout = Layout("action", env.spec.action_space)
        nothing = layout.build(layout.zeros(env.spec.rows))
        require_refusal("a step before reset", lambda: env.step(nothing))
        _check_masked_play(env, twin, steps, seed)
        for each in (env, twin):  # both, so that their histories stay equal
            _check_progress(each, steps, seed)
        _check_step_and_reset(env, twin, steps // 2, seed)
        _check_autoreset(env, twin, steps, seed)
        if env.spec.can_pause:
            _check_independence(env, twin, steps, seed)
        check_seeding(env, seed)
        _check_render(env)
        twin.close()
        with factory() as new:
            _check_snapshots(given, new, steps // 2, seed)
    env.close()
    require_refusal("a step after close", lambda: env.step(nothing))
    require_refusal("a reset after close", env.reset)


def _check_masked_play(env: Env, twin: Env, steps: int, seed: int) -> None:
    """Play random masked calls. The twin also gets bad calls and overwritten arrays, to no effect."""
    spec, rng = env.spec, np.random.default_rng(seed)
    checker, policy = StepChecker(spec), random_policy(spec, seed)
    kept: list[tuple[Step, Step]] = []

    def compare(step: Step, echo: Step) -> None:
        require_equal(
            step, echo, "equal seeds and calls give equal steps, whatever is refused, unread or overwritten"
        )
        overwrite(echo)
        kept.append((step, copy.deepcopy(step)))
        require_equal(*kept[max(len(kept) - 3, 0)], "no later call changes a returned array")
        del kept[:-2]

    everywhere = np.ones(spec.num_envs, bool)
    checker.check(step := env.reset(seed=seed), everywhere, True)
    compare(step, twin.reset(seed=world_seeds(seed, spec.num_envs)))
    for count in range(steps):
        is_partial = rng.random() < (0.3 if spec.can_pause else 0.1) or count == 1
        where = rng.random(spec.num_envs) < 0.6 if is_partial else everywhere
        actions, read = policy(step), step.acting & where.repeat(len(spec.agents))
        if count % 10 == 0:
            check_refusals(twin, step, actions)
        stepped = where & ~step.world_done
        given = (copy.deepcopy(actions), where.copy())
        theirs = (_scramble(spec, actions, ~read), where.copy())
        checker.check(step := env.step(given[0], where=given[1]), where, False)
        require_equal(given, (actions, where), "arguments are never changed")
        echo = twin.step(theirs[0], where=theirs[1])
        overwrite(theirs)
        compare(step, echo)
        where = _to_restart(spec, step, stepped, rng)
        if where.any() or count == 0:
            seeds, scrambled = _seeds(spec, where, rng)
            checker.check(step := env.reset(seed=seeds, where=where.copy()), where, True)
            compare(step, twin.reset(seed=scrambled, where=where.copy()))


def _to_restart(spec: Spec, step: Step, stepped: Array, rng: np.random.Generator) -> Array:
    where: Array = spec.can_reset & (rng.random(spec.num_envs) < 0.02)
    if spec.can_pause:
        where |= step.world_done & (rng.random(spec.num_envs) < 0.7)
    else:  # a world that was left out is abandoned, and without `can_reset` only a full reset revives it
        where |= step.world_done | (~stepped if spec.can_reset else not stepped.all())
    return where


def _seeds(spec: Spec, where: Array, rng: np.random.Generator) -> tuple[Seeds, Seeds]:
    """Seeds for a reset, and the same with others for the worlds that must not read theirs."""
    if not (spec.can_reset or where.all()) or not spec.can_reseed:  # they may have restarted already
        return None, None
    seeds = [int(rng.integers(1000)) if rng.random() < 0.3 else None for _ in where]
    return seeds, [seed if chosen else 1000 for seed, chosen in zip(seeds, where, strict=True)]


def _check_progress(env: Env, steps: int, seed: int) -> None:
    """After `steps` calls, something still happens in every world. A pause for a late joiner is allowed."""
    policy, silent = random_policy(env.spec, seed), np.ones(env.spec.num_envs, bool)
    step = env.reset(seed=seed)
    for count in range(steps + _MOST_SILENT_CALLS):
        if not step.world_done.any():  # an episode may be over at its reset
            step = env.step(policy(step))
        valid = step.valid
        if step.world_done.any():
            step = env.reset(where=step.world_done)
            valid = valid | step.valid
        if count >= steps:
            silent &= ~valid.reshape(len(silent), -1).any(axis=1)
            if not silent.any():
                return
    rule = "a world has valid rows until it sets `world_done`, and again after a reset"
    require(~silent, f"{rule}, but one had none in {_MOST_SILENT_CALLS} steps")


def _check_independence(env: Env, twin: Env, steps: int, seed: int) -> None:
    """Check that world 0 plays the same, whether or not the other worlds move."""
    spec, policy = env.spec, random_policy(env.spec, seed)
    alone, layout = np.arange(spec.num_envs) == 0, Layout("observation", spec.observation_space)
    rows = alone.repeat(len(spec.agents))
    step, echo = env.reset(seed=seed), twin.reset(seed=seed)
    for _ in range(steps):
        views = [
            (
                *(array[rows] for array in (s.valid, s.raw_reward, s.terminated, s.truncated, s.acting)),
                *(leaf[rows & s.valid] for leaf in layout.flatten(s.observation)),
            )
            for s in (step, echo)
        ]
        require_equal(views[0], views[1], "a world's steps do not depend on what other worlds do")
        if step.world_done[0]:
            step, echo = env.reset(where=step.world_done), twin.reset(where=alone)
        else:
            actions = policy(step)
            step, echo = env.step(actions), twin.step(actions, where=alone)


class _TwoCalls(Wrapper):
    """A wrapper whose `step_and_reset` makes the two plain calls, since it overrides `step`."""

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        return self.env.step(actions, where=where)


def _check_step_and_reset(env: Env, twin: Env, steps: int, seed: int) -> None:
    rule = "step_and_reset gives the same two Steps as step and reset"
    spec, policy, plain = env.spec, random_policy(env.spec, seed), _TwoCalls(twin)
    latest, _ = env.reset(seed=seed), twin.reset(seed=seed)
    for count in range(steps):
        seeds = seed + count if count % 4 == 3 and spec.can_reset and spec.can_reseed else None
        actions = policy(latest)
        (step, start), (echo, echo_start) = (x.step_and_reset(actions, seed=seeds) for x in (env, plain))
        require_equal(step, echo, rule)
        if echo_start is None:
            require(start is None or not start.valid.any(), f"{rule}, and no reset unless a world has ended")
        else:
            overwrite(step)  # the two share no array
            require_equal(start, echo_start, rule)
        latest = echo_start or echo


def _check_autoreset(env: Env, twin: Env, steps: int, seed: int) -> None:
    fused, plain, policy = AutoReset(env), AutoReset(_TwoCalls(twin)), random_policy(env.spec, seed)
    now, echo = fused.reset(seed=seed), plain.reset(seed=seed)
    for _ in range(steps):
        require_equal(now, echo, "AutoReset gives the same by step_and_reset as by step and reset")
        actions, before = policy(echo), now
        overwrite(before)
        overwritten = copy.deepcopy(before)
        now, echo = fused.step(actions), plain.step(actions)
        require_equal(before, overwritten, "no later call changes a returned array")


def _check_snapshots(env: Env, new: Env, steps: int, seed: int) -> None:
    try:
        seen = find_lost_state(env, new, steps, seed, first_difference)
    except SnapshotError as refusal:
        logging.getLogger("gymbal").info("conformance has not tested snapshots: %s", refusal)
    else:
        require(seen is None, f"a snapshot holds all of the state. {seen}")


def _check_render(env: Env) -> None:
    require_refusal("a render of a world that does not exist", lambda: env.render(env.spec.num_envs))
    try:
        frame = env.render(env.spec.num_envs - 1)
    except UsageError:
        return
    require(
        frame.dtype == np.uint8 and frame.ndim == 3 and frame.shape[2] == 3, "a render is H x W x 3 uint8"
    )


def _scramble(spec: Spec, actions: Tree, unread: Array) -> Tree:
    """A copy of `actions`, with nonsense in the rows that no world may read."""
    layout = Layout("action", spec.action_space)
    leaves = [leaf.copy() for leaf in layout.flatten(actions)]
    for leaf in leaves:
        leaf[unread] = np.nan if leaf.dtype.kind == "f" else 99
    return layout.build(leaves)
