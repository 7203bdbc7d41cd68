"""The test of a snapshot: saved at many points, restored in a fresh process, and compared byte for byte.

    require_exact({"CartPole": partial(gymbal.make, "CartPole-v1", 2), "Taxi": Case(make, limit=30)})

One process serves all the cases of a call. `require_exact_here` does the same without a process or a file.
"""

import hashlib
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from tempfile import TemporaryDirectory

import cloudpickle
import numpy as np

import gymbal
from gymbal.arrays.convert import to_numpy
from tests.toys import ROOT


@dataclass
class Case:
    """An env to save, and when. A call is one `step` or `reset`."""

    make: Callable[[], gymbal.Env]
    """Builds the env that is saved. It goes to the fresh process by cloudpickle."""
    into: Callable[[], gymbal.Env] | None = None
    """Builds the env that is restored, if that differs."""
    points: tuple[int, ...] = (0, 7)
    """It is saved after these calls, at its first last step, and at the call after that."""
    calls: int = 200
    """How many calls are compared after each point."""
    limit: int = 300
    """A world must have ended within so many calls. With 0, none need end."""
    begin: Callable[[gymbal.Env], object] | None = None
    """What is done to the saved env only, before its first reset."""
    ignore: tuple[str, ...] = ()
    """Keys of info that may differ, such as times."""
    renders: bool = False
    """Both envs render world 0 at each point, and the pictures must be equal."""


@dataclass
class Run:
    """The calls of an uninterrupted run with what each gave, and the snapshots and pictures by call."""

    calls: list = field(default_factory=list)
    digests: list = field(default_factory=list)
    saved: dict = field(default_factory=dict)
    pictures: dict = field(default_factory=dict)


def require_exact(cases):
    """Check each of `cases`, which are Cases or functions that make an env, by name."""
    with TemporaryDirectory() as folder:
        jobs = []
        for name, case in _as_cases(cases):
            run = record(case)
            for point, saved in run.saved.items():
                run.saved[point] = Path(folder, f"{len(jobs)}-{point}.safetensors")
                saved.save(run.saved[point])
            jobs.append((name, case, run))
        done = subprocess.run(
            [sys.executable, "-c", "from tests.snapshots import serve; serve()"],
            input=cloudpickle.dumps([(name, cloudpickle.dumps(job)) for name, *job in jobs]),
            capture_output=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)])},
            timeout=900,
        )
    assert done.returncode == 0, done.stderr.decode()[-3000:]


def require_exact_here(cases):
    for name, case in _as_cases(cases):
        replay(name, case, record(case))


def serve():
    """The fresh process. It loads each case late, so that a later one's imports cannot help an earlier."""
    for name, job in cloudpickle.load(sys.stdin.buffer):
        replay(name, *cloudpickle.loads(job))


def record(case):
    run, points, has_ended = Run(), set(case.points), not case.limit
    with case.make() as env:
        if case.begin:
            case.begin(env)
        policy, call = gymbal.random_policy(env.spec, 0), ("reset", {"seed": 1})
        while not has_ended or len(run.calls) <= max(points, default=0) + case.calls:
            now, step = len(run.calls), getattr(env, call[0])(**call[1])
            run.calls.append(call)
            run.digests.append(digest(step, case.ignore))
            done = to_numpy(step.world_done)
            is_first_end = done.any() and not has_ended
            if is_first_end:
                points, has_ended = points | {now, now + 1}, True
            assert has_ended or now < case.limit, "no world has ended: raise the case's limit"
            if now in points:
                if case.renders:
                    run.pictures[now] = env.render().tobytes()
                run.saved[now] = env.snapshot()
            waits = is_first_end and env.spec.can_reset and not done.all()  # so that one is saved as it waits
            restarts = done.any() and not waits
            call = ("reset", {"where": done}) if restarts else ("step", {"actions": policy(step)})
    return run


def replay(name, case, run):
    """Restore the latest point into an env that was never reset, and then each earlier one into that."""
    with (case.into or case.make)() as env:
        for point, saved in sorted(run.saved.items(), reverse=True):
            try:
                step = env.restore(gymbal.Snapshot.load(saved) if isinstance(saved, Path) else saved)
                assert not case.renders or env.render().tobytes() == run.pictures[point], "another picture"
                for now in range(point, point + case.calls + 1):
                    if now > point:
                        step = getattr(env, run.calls[now][0])(**run.calls[now][1])
                    ours, theirs = digest(step, case.ignore), run.digests[now]
                    different = [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]
                    assert not different, f"{different} differ {now - point} calls later"
            except Exception as error:
                error.add_note(f"in {name}, saved after call {point}")
                raise


def digest(step, ignore=()):
    """The dtype, shape and a hash of each array of a Step or a Transition, by its path."""
    return dict(_leaves("step", {each.name: getattr(step, each.name) for each in fields(step)}, ignore))


def _leaves(path, value, ignore):
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, Mapping | tuple | list):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            if key not in ignore:
                yield from _leaves(f"{path}.{key}", part, ignore)
    elif hasattr(value, "dtype"):
        array = np.asarray(to_numpy(value))
        yield path, (array.dtype.str, array.shape, hashlib.sha1(array.tobytes()).digest())
    else:
        yield path, repr(value)


def _as_cases(cases):
    return [(name, case if isinstance(case, Case) else Case(case)) for name, case in cases.items()]
