"""What a check can find, why each fault harms learning, and how to fix it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from traceback import TracebackException

from gymbal.checks.clock import Clock
from gymbal.checks.generators import GlobalGenerators
from gymbal.core.errors import SimulatorError

_ADVICE = {
    "seed-ignored": (
        "No run can be repeated or compared with another, and training and evaluation may share episodes.",
        "Seed every generator from the seed that reset gets, and only when it gets one. In Gymnasium, call "
        "super().reset(seed=seed) and draw only from self.np_random.",
    ),
    "global-generator": (
        "All worlds of a process, and the learner, share that stream. A seed does not fix an episode, and "
        "results change with the number of workers.",
        "Give each world a generator of its own, seeded in reset. In Gymnasium that is self.np_random.",
    ),
    "identical-worlds": (
        "The batch holds less experience than it seems to, and the policy overfits the few episodes in it.",
        "Give each world its own seed and its own draws: do not broadcast one draw, or reseed by a constant.",
    ),
    "identical-episodes": (
        "Each world trains on one episode over and over, and the policy overfits it.",
        "Reseed only when reset gets a seed. Without one, go on with the same generator.",
    ),
    "dependent-worlds": (
        "A world is credited with what another did, and results change with the size of the batch.",
        "Keep each world's state to itself: none in a class or a module, no sum over the batch axis, and no "
        "restart that reaches other rows.",
    ),
    "leaky-reset": (
        "The policy acts on what is left of another episode, and a score depends on the order of episodes.",
        "Clear all state in reset, counters and sensors too, and compute the observation after that.",
    ),
    "reused-buffer": (
        "A learner that keeps an observation without copying it finds a later one in its place.",
        "Return new arrays, in a new dict, from each reset and step, for example with .copy().",
    ),
    "outside-space": (
        "Networks, rescaling and clipping are built from the space, so they garble what lies outside it.",
        "Make the observation space describe what the simulator returns, or clip the observation.",
    ),
    "wrong-dtype": (
        "Buffers take the space's dtype, so values are rounded or wrapped in one learner and not in another.",
        "Cast the observation to the space's dtype, or declare the dtype that it has.",
    ),
    "not-finite": (
        "One such number spreads through running statistics and gradients to every world and weight.",
        "Find the division or the unstable state behind it. End the episode before that, or bound the value.",
    ),
    "wrong-autoreset": (
        "Learners go by the declared mode, so they drop real steps or learn from one between episodes.",
        "Set metadata['autoreset_mode'] to what the simulator does, or make it do what it declares.",
    ),
    "lost-last-observation": (
        "At a time limit the learner bootstraps from the value of another episode's start.",
        "Return the observation that the last action led to, and restart only in reset. In SAME_STEP, put a "
        "copy of it in info['final_obs'] before restarting.",
    ),
    "limit-as-termination": (
        "The learner takes running out of time for a state without a future, and learns too low or too high "
        "a value for states that look like any other.",
        "Report a time limit as truncated, and leave terminated false. If the horizon is part of the task, "
        "put the remaining time in the observation.",
    ),
    "no-legal-action": (
        "A softmax over no actions is NaN, or else the agent is made to break the rules.",
        "End the episode there, skip that agent's turn, or add an action that passes.",
    ),
    "lost-state": (
        "A run that is resumed from a snapshot, or a plan that is tried on one, goes on from another state.",
        "Keep all state in the simulator's attributes: none in a class, a global or a closure. If it has "
        "gymbal_get_state, return everything that changes, and set all of it in gymbal_set_state.",
    ),
    "bad-result": (
        "A learner stops at it, or misreads it.",
        "Return what the simulator's interface asks for.",
    ),
    "raises": (
        "It ends the run.",
        "Fix the cause. Every legal action of the action space must be safe at every step.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One fault of a simulator, as `check` reports it. Printing it shows all of its fields."""

    code: str
    """A stable name for its kind, such as `seed-ignored`."""
    seen: str
    """What the check saw."""
    harm: str
    """Why it harms learning."""
    mend: str
    """How to fix it."""
    traceback: str | None = None
    """The simulator's traceback, if it raised."""

    def __str__(self) -> str:
        text = f"{self.code}: {self.seen}\n  Why it harms: {self.harm}\n  How to fix: {self.mend}"
        return f"{text}\n\n{self.traceback}" if self.traceback else text


@dataclass
class Notes:
    """The first finding of each kind, what could not be tested, and the use of global generators."""

    findings: dict[str, Finding] = field(default_factory=dict)
    untested: list[str] = field(default_factory=list)
    prefix: str = ""
    """The start of each note, which names the entry of a list that is being checked."""
    generators: GlobalGenerators = field(default_factory=GlobalGenerators)
    clock: Clock = field(default_factory=Clock)
    is_cut_short: bool = False
    """Something was not tested for lack of time."""

    def find(self, code: str, seen: str, traceback: str | None = None) -> None:
        if code not in self.findings:
            harm, mend = _ADVICE[code]
            seen = self.prefix + seen.rstrip(".") + "."
            self.findings[code] = Finding(code=code, seen=seen, harm=harm, mend=mend, traceback=traceback)

    def skip(self, what: str, why: str) -> None:
        self.untested.append(f"{self.prefix}{what}: {why}")

    def run_out(self, what: str, why: str) -> None:
        """`skip`, for lack of time."""
        self.is_cut_short = True
        self.skip(what, why)


@dataclass(eq=False)
class Stop(Exception):
    """A fault after which the simulator cannot be played. Its fields are those of a `Finding`."""

    code: str
    seen: str
    traceback: str | None = None


def stop_for(error: BaseException, when: str) -> Stop:
    """The fault for a simulator's exception. A SimulatorError, from `make`, keeps its own message."""
    if isinstance(error, SimulatorError):
        code = "raises" if error.traceback else "bad-result"
        return Stop(code, f"{when}: {error.problem}", error.traceback)
    return Stop("raises", f"{when}, it raised {type(error).__name__}: {error}", users_traceback(error))


def users_traceback(error: BaseException) -> str:
    """An error's traceback, without the frames through which gymbal called or imported the code."""
    report = TracebackException.from_exception(error)
    ours = f"{Path(__file__).parents[1]}{os.sep}", "<frozen "
    while report.stack and report.stack[0].filename.startswith(ours):
        del report.stack[0]
    return "".join(report.format()).rstrip()
