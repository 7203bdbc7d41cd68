"""The checks that a seed fixes an episode, whatever came before, and that it reaches every world."""

from __future__ import annotations

from itertools import combinations
from typing import TypeAlias

from gymbal.checks.clock import OutOfTimeError
from gymbal.checks.copies import Copy, Run
from gymbal.checks.findings import Notes
from gymbal.checks.generators import digest, held_by, was_drawn_from
from gymbal.checks.play import BY_CHANCE, SEEDS, chance_of_agreeing, difference, play
from gymbal.checks.state import shared_state

Opening: TypeAlias = tuple[Run, Run]
"""The first steps after a seeded reset, and after an unseeded one that follows."""

_STEPS, _LONG = 8, 200
_ROUNDS, _ROUNDS_TO_BE_SURE = 8, 48
_SHARE = 0.1
"""The share of the time that is left which the first copy's openings may take."""


class Baseline:
    """A copy's openings under fixed seeds and actions, to compare replays with. All worlds act alike.

    A slow simulator's are fewer and shorter, since they are played three times. `like` then sets the sizes.
    """

    def __init__(self, copy: Copy, like: Baseline | None = None) -> None:
        self.copy = copy
        cls = type(copy.unwrapped)
        before = shared_state(cls)
        self.long: int = like.long if like else _LONG
        """The steps of the first opening, which is long, to meet what is rare."""
        self.openings: list[Opening] = (
            [self.open(index) for index in range(len(like.openings))] if like else self._open_in_time()
        )
        self.shared = [name for name, now in shared_state(cls).items() if before.get(name) != now]
        """The class attributes, globals and closure variables that changed meanwhile."""

    @property
    def is_short(self) -> bool:
        """Whether the time did not even last for the whole first opening."""
        return self.long < _LONG

    @property
    def is_whole(self) -> bool:
        return len(self.openings) > _ROUNDS

    def open(self, index: int) -> Opening:
        copy, steps = self.copy, _STEPS if index else self.long
        action_seeds = [0 if index else 1] * (copy.watched + 1)
        return play(copy, SEEDS[index], steps, action_seeds), play(copy, None, _STEPS, action_seeds)

    def _open_in_time(self) -> list[Opening]:
        copy, is_due = self.copy, self.copy.clock.timer(_SHARE)
        action_seeds = [1] * (copy.watched + 1)
        seeded = play(copy, SEEDS[0], _LONG, action_seeds, is_due=is_due)
        self.long = copy.steps
        openings = [(seeded, play(copy, None, _STEPS, action_seeds))]
        while len(openings) <= _ROUNDS and not is_due():
            openings.append(self.open(len(openings)))
        return openings

    def difference_from(self, index: int, other: Opening) -> str | None:
        pairs = zip(self.openings[index], other, strict=True)
        seeded, unseeded = (difference(self.copy, *pair) for pair in pairs)
        return seeded or (unseeded and f"they part after a further reset without a seed, where {unseeded}")


def check_repeats(
    baseline: Baseline, twin: Baseline | None, drew_when_built: list[str], notes: Notes
) -> bool:
    """Whether the same seed and actions give the same steps. If not, the likeliest cause is noted."""
    indices, again = range(len(baseline.openings)), None
    apart = twin and next(filter(None, map(baseline.difference_from, indices, twin.openings)), None)
    copied = f"Two new copies got the same seeds and actions, but {apart}"
    # The first opening was played on a new simulator. Each other gets another predecessor than it had.
    replays = (baseline.difference_from(index, baseline.open(index)) for index in [0, *reversed(indices[1:])])
    notes.clock.begin("a seed's replay")
    try:
        again = next(filter(None, replays), None)
        replayed = f"The same seed and actions gave another episode the second time: {again}"
        if not (again or apart):
            return True
        unreached = _unreached(baseline)
        follows_history = not (unreached or apart) and (twin or _follows_history(baseline))
    except OutOfTimeError:
        if again or apart:
            notes.find("seed-ignored", f"{copied if apart else replayed}. No time was left to find the cause")
        raise
    if unreached:
        seen = f"{replayed if again else copied}. The seed does not reach the generator {unreached}"
        if twin and not apart:
            seen += ", which is identical in every copy"
        notes.find("seed-ignored", seen)
    elif apart and baseline.shared:
        notes.find("dependent-worlds", f"{copied}. They share {baseline.shared[0]}")
    elif apart and not again and drew_when_built:
        notes.find("global-generator", f"{copied}. Building one uses the global {drew_when_built[0]}")
    elif follows_history:
        notes.find("leaky-reset", f"{replayed}. What reset gives depends on the episode before")
    else:
        unsure = ". With one live copy, state that survives reset would look the same"
        notes.find("seed-ignored", copied if apart else replayed + unsure)
    return False


def check_variety(baseline: Baseline, notes: Notes) -> None:
    """Look for identical episodes. Few outcomes may agree by chance, so it plays on until it is sure."""
    openings = baseline.openings[1:]
    while (are_alike := all(opening == openings[0] for opening in openings)) and len(openings) < _ROUNDS:
        openings.append(baseline.open(len(openings) + 1))
    if are_alike:
        if constant := _reseeded_alike(baseline):
            seen = f"Each seed gave the identical episode: reset sets the generator {constant} to one state"
            notes.find("seed-ignored", f"{seen}, whatever the seed")
        else:
            notes.skip("the seed", "each gave the same episode, which is right only if nothing is random")
        return
    while suspicions := _suspicions(openings):
        chance, code, seen = min(suspicions)
        if chance < BY_CHANCE:
            notes.find(code, f"{seen}, with each of {len(openings)} seeds and the same actions")
        if chance < BY_CHANCE or len(openings) >= _ROUNDS_TO_BE_SURE:
            return
        openings.append(baseline.open(len(openings) + 1))


def _suspicions(openings: list[Opening]) -> list[tuple[float, str, str]]:
    """What has held for every seed so far, and how likely that is by chance."""
    seeded, unseeded = (
        [list(map(tuple, world)) for world in zip(*runs, strict=True)] for runs in zip(*openings, strict=True)
    )
    found = []
    for world, (firsts, seconds) in enumerate(zip(seeded, unseeded, strict=True)):
        chance = chance_of_agreeing(firsts)
        if firsts == seconds:
            found.append((chance, "identical-episodes", "A reset without a seed repeated the episode before"))
        elif len(set(seconds)) == 1:
            seen = f"From its second episode on, world {world} played the identical episode"
            found.append((chance, "identical-worlds", seen))
    starts = [[episode[:1] for episode in world] for world in seeded]
    for series, which in (seeded, "episodes"), (unseeded, "second episodes"), (starts, "starts"):
        for one, other in combinations(range(len(series)), 2):
            if series[one] == series[other]:
                seen = f"Worlds {one} and {other} had identical {which}"
                found.append((chance_of_agreeing(series[one]), "identical-worlds", seen))
    return [each for each in found if each[0] < 1]


def _digests_after_reset(baseline: Baseline, seed: int) -> dict[str, bytes]:
    play(baseline.copy, seed, 0)
    return {name: digest(generator) for name, generator in held_by(baseline.copy.simulator).items()}


def _unreached(baseline: Baseline) -> str | None:
    """A generator that the same seed leaves in different states."""
    before = _digests_after_reset(baseline, SEEDS[0])
    play(baseline.copy, SEEDS[0], baseline.long)
    after = _digests_after_reset(baseline, SEEDS[0])
    return next((name for name, state in after.items() if before.get(name, state) != state), None)


def _reseeded_alike(baseline: Baseline) -> str | None:
    """A generator that is drawn from, and that every seed leaves in the same state."""
    copy = baseline.copy
    before = _digests_after_reset(baseline, SEEDS[0])
    play(copy, SEEDS[0], _STEPS)
    used = {name: (x, digest(x)) for name, x in held_by(copy.simulator).items() if was_drawn_from(x)}
    after, held = _digests_after_reset(baseline, SEEDS[1]), held_by(copy.simulator)
    for name, (generator, state) in used.items():
        is_renewed = held.get(name) is not generator or after[name] != state
        if is_renewed and name in after and before.get(name) == after[name]:
            return name
    return None


def _follows_history(baseline: Baseline) -> bool:
    """Whether the past, and not chance, changes an episode. It needs no second copy."""

    def agree(steps: int) -> bool:
        runs = [play(baseline.copy, SEEDS[0], steps) for _ in range(2 * _ROUNDS)]
        return all(run == runs[1] for run in runs[1:])

    def start_after(action_seed: int) -> Run:
        play(baseline.copy, SEEDS[0], _STEPS + action_seed, action_seed)
        return play(baseline.copy, SEEDS[0], 0)

    if not agree(0):
        return False
    starts = [start_after(action_seed) for action_seed in range(_ROUNDS)]
    if any(start != starts[0] for start in starts):
        return True
    again = [baseline.open(0) for _ in range(_ROUNDS)]
    return all(opening == again[1] for opening in again[1:])
