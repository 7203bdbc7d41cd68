"""The checks that a world plays the same episode whatever other worlds do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.checks.copies import Copy, Frame
from gymbal.checks.findings import Notes
from gymbal.checks.generators import digest, held_by, set_state, state_of
from gymbal.checks.play import SEEDS, RandomPlayer, difference, play

_STEPS = 60
_INTERRUPTED_AT = 2


def check_copies(copy: Copy, twin: Copy, shared: list[str], notes: Notes) -> None:
    """Play a copy alone, and beside its twin. `shared` names the shared data known to change."""
    neighbour = RandomPlayer(twin, 2)

    def disturb() -> None:
        if copy.steps % (_STEPS // 3) == 0:
            twin.reset(SEEDS[2])
        neighbour.move()

    alone = play(copy, SEEDS[1], _STEPS)
    if mismatch := difference(copy, alone, play(copy, SEEDS[1], _STEPS, meanwhile=disturb)):
        seen = f"A world is not independent of a second copy: while that is played beside it, {mismatch}"
        notes.find("dependent-worlds", f"{seen}. They share {shared[0]}" if shared else seen)


def check_rows(copy: Copy, notes: Notes) -> None:
    """Let one world keep its actions, while the others get new ones or restart."""
    count, worlds = copy.watched + 1, np.arange(copy.spec.num_envs)
    for kept in sorted({0, 1, copy.watched - 1}):
        usual = _Trial(copy, SEEDS[kept], range(count))
        others = [world if world == kept else count + world for world in range(count)]
        trials = {"take other actions": _Trial(copy, SEEDS[kept], others, usual)}
        if copy.can_interrupt:
            trials["are reset"] = _Trial(copy, SEEDS[kept], range(count), usual, worlds != kept)
        for doing, trial in trials.items():
            ours, theirs = (_first_episode(each.run[kept]) for each in (usual, trial))
            mismatch = difference(copy, [ours], [theirs])
            if mismatch and not _may_be_noise(ours, theirs, usual, trial):
                seen = f"World {kept} is not independent of the rest of its batch: when they {doing}"
                notes.find("dependent-worlds", f"{seen}, {mismatch}")
                return


class _Trial:
    """A run in which each step begins with the batch's common generators as they were in `like`.

    Where one generator gives a batch its noise, a world's restart shifts the others' draws, harmlessly.
    """

    def __init__(
        self,
        copy: Copy,
        seed: int,
        action_seeds: Sequence[int],
        like: _Trial | None = None,
        interrupted: Array | None = None,
    ) -> None:
        play(copy, seed, 0)
        common = {path: each for path, each in held_by(copy.simulator).items() if "[" not in path}
        self.states: list[dict[str, Any]] = []
        """The common generators' states before each step."""
        self.digests: list[list[bytes]] = []
        """Their digests after each step."""
        self.is_noisy = False
        """Whether the batch draws also in steps that restart no world."""
        self.run, player = copy.run, RandomPlayer(copy, action_seeds)
        for step in range(_STEPS):
            where = copy.done.copy()
            if interrupted is not None and step == _INTERRUPTED_AT:
                where |= interrupted
            if where.any():
                copy.restart(where)
            for path, state in like.states[step].items() if like else ():
                if path in common:
                    set_state(common[path], state)
            self.states.append({path: state_of(each) for path, each in common.items()})
            before = list(map(digest, common.values()))
            player.move()
            self.digests.append(list(map(digest, common.values())))
            has_restarted = any(frames[-1].first and frames[-1].step > step for frames in self.run if frames)
            self.is_noisy |= before != self.digests[-1] and not has_restarted
        copy.generators.watch("step")


def _may_be_noise(ours: list[Frame], theirs: list[Frame], usual: _Trial, trial: _Trial) -> bool:
    """Whether the episodes differ only after a step whose draws were shifted, which moves no time limit."""
    a, b = next((a, b) for a, b in zip_longest(ours, theirs) if a != b)
    if a and b and replace(a, truncated=b.truncated) == b:
        return False
    step = (a or b).step
    return (usual.is_noisy or trial.is_noisy) and usual.digests[:step] != trial.digests[:step]


def _first_episode(frames: list[Frame]) -> list[Frame]:
    """The frames until all agents have ended. Later episodes may start from a generator of the batch."""
    kept, open_agents = [], set()
    for frame in frames:
        kept.append(frame)
        open_agents.add(frame.agent)
        if frame.is_last:
            open_agents.remove(frame.agent)
        if not open_agents:
            break
    return kept
