"""The check that a vector env restarts its worlds when it says that it does."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from gymbal.checks.copies import Copy, Frame
from gymbal.checks.findings import Notes, Stop
from gymbal.checks.play import SEEDS, Episode, RandomPlayer
from gymbal.checks.starts import Starts, often_jump, share
from gymbal.checks.vector import VectorCopy

NEXT_STEP, SAME_STEP, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED

_BEHAVIOUR = {
    NEXT_STEP: "a finished world restarts in the step after its last",
    SAME_STEP: "a finished world restarts within its last step, which shows the next first observation",
    DISABLED: "a finished world does not restart by itself",
}
_ENDINGS = 12
# The simulator under test is anyone's, so only its words tell a refusal to step a finished world from a bug.
_REFUSAL = re.compile(r"AssertionError|reset|finished|done|ended|terminated|\bover\b", re.IGNORECASE)


@dataclass
class _Ending:
    """A world's first episode, and what followed it."""

    episode: Episode
    after: Frame
    """What the next step showed, with no reset between."""
    final: tuple[int, ...] | None


def follow_autoreset(copy: VectorCopy, twin: Copy | None, steps: int, notes: Notes) -> None:
    """Drive both copies in the mode that they show, so that a wrong declaration leads to no other finding."""
    mode = _find_mode(copy, twin is None, steps, notes)
    copy.follow(mode)
    if isinstance(twin, VectorCopy):
        # Only while both have the same past does a difference between them point to the seed.
        _find_mode(twin, False, steps, Notes())
        twin.follow(mode)


def _find_mode(copy: VectorCopy, is_live: bool, steps: int, notes: Notes) -> AutoresetMode:
    declared = _declared(copy, is_live)
    claim = declared[0] if declared else None
    real = _mode_of_stock(copy.simulator) or _observe(copy, steps, claim)
    wrong = next((mode for mode in declared if real not in (None, mode)), None)
    if real is None:
        notes.skip("the autoreset mode", "too few episodes ended, or their starts look like any other step")
    if not (wrong or claim is None):
        return real or claim
    seen = f"It declares the autoreset mode {wrong.name}" if wrong else "It declares no autoreset mode"
    seen += f", but behaves as {real.name}: {_BEHAVIOUR[real]}" if real else ""
    if real is None or real is DISABLED:  # it never promised to take a reset mask
        raise Stop("wrong-autoreset", seen)
    notes.find("wrong-autoreset", seen)
    return real


def _declared(copy: VectorCopy, is_live: bool) -> list[AutoresetMode]:
    """The declared modes: in the attribute, which gymbal reads, and in the metadata, which wrappers read."""
    env = copy.simulator
    attribute = getattr(env.unwrapped, "autoreset_mode", None)
    # Gymnasium may write the mode into the dict of the single env's class, where a later env overwrites it.
    is_of_class = is_live and any(env.metadata is each.metadata for each in _classes(gymnasium.Env))
    given = [attribute] if attribute and is_of_class else [copy.declared, attribute]
    return [mode for each in given for mode in AutoresetMode if each in (mode, mode.value)]


def _classes(base: type) -> Iterator[Any]:
    yield base
    subclasses: list[type] = base.__subclasses__()
    for each in subclasses:
        yield from _classes(each)


def _mode_of_stock(env: Any) -> AutoresetMode | None:
    """The mode of one of Gymnasium's own classes, where to step a finished world could end a worker."""
    while type(env).step.__module__.startswith("gymnasium."):
        if not isinstance(env, VectorWrapper):
            is_stock = isinstance(env, SyncVectorEnv | AsyncVectorEnv)
            return AutoresetMode(env.autoreset_mode) if is_stock else None
        env = env.env
    return None


def _observe(copy: VectorCopy, steps: int, claim: AutoresetMode | None) -> AutoresetMode | None:
    """The mode that worlds show when they are stepped past their first ending, without a reset."""
    endings: list[_Ending] = []
    for action_seed in range(_ENDINGS):
        copy.generators.pin()
        copy.reset(SEEDS[0])
        player, are_over = RandomPlayer(copy, action_seed), False
        while steps and not are_over:
            steps -= 1
            are_over, has_ended = all(copy.has_ended[: copy.watched]), copy.has_ended.any()
            try:
                player.move()
            except Stop as stop:
                # It may refuse to step a finished world. Any other error is a finding of its own.
                is_refusal = claim is DISABLED or _REFUSAL.search(repr(stop.__cause__))
                if has_ended and is_refusal:
                    return DISABLED
                raise
        for world, frames in enumerate(copy.run):
            end = next((at for at, frame in enumerate(frames[:-1]) if frame.is_last), None)
            if end is not None:
                endings.append(_Ending(frames[: end + 1], frames[end + 1], copy.finals.get(world)))
        if len(endings) >= _ENDINGS or not steps:
            break
    return _judge(endings, Starts(copy), claim) if endings else None


def _judge(endings: list[_Ending], starts: Starts, claim: AutoresetMode | None) -> AutoresetMode | None:
    """The mode that explains which step around each ending looks like a start. None if it is unclear."""
    if any(each.final not in (None, each.episode[-1].digests) for each in endings):
        return SAME_STEP
    has_finals = any(each.final for each in endings)
    is_filler = all(float(each.after.reward) == 0 and not each.after.is_last for each in endings)
    if not (endings := [each for each in endings if len(each.episode) > 2]):
        return NEXT_STEP if is_filler and not has_finals and claim is SAME_STEP else None
    if len(endings) > 2 and all(each.after.is_last for each in endings):
        return DISABLED
    played = [each.episode for each in endings]
    jumps = often_jump([(each.episode[-1], each.after) for each in endings], played)
    if jumps and not is_filler and all(episode[-1].is_blank for episode in played):
        return DISABLED  # had the zeros been a start, an ordinary move would have followed
    for is_start in starts.include, starts.surround:
        before, last = (share(is_start, (episode[at] for episode in played)) for at in (-2, -1))
        after = share(is_start, (each.after for each in endings))
        if last >= 0.8 and before <= 0.5 and often_jump([episode[-2:] for episode in played], played):
            # It may also restart twice, which is a fault of its last observation.
            return NEXT_STEP if is_filler and after >= 0.8 and claim is NEXT_STEP else SAME_STEP
        if after >= 0.8 and last <= 0.5 and (is_filler or is_start == starts.include):
            return NEXT_STEP
    if max(last, after) <= 0.2 and not (is_filler and jumps):
        return DISABLED
    return NEXT_STEP if is_filler and jumps and claim is SAME_STEP and not has_finals else None
