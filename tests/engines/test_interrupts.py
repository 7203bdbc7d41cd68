"""Ctrl-C at any line of an engine leaves it right, or refusing until a reset of all worlds."""

import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

import gymbal
import gymbal.engines
from tests.engines.scripted import crash
from tests.engines.traps import ArmedCounter
from tests.toys import Relay

ENGINES = str(Path(gymbal.engines.__file__).parent)


def is_interrupted(call, line):
    """Raise KeyboardInterrupt before that line of the engines' code, unless `call` ends first."""
    lines = count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(ENGINES):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def require_right_or_refusing(env):
    """The next step follows the latest one that the caller saw, and after a reset all is as it was made."""
    with suppress(gymbal.GymbalError):
        step = env.step([0, 0])
        assert (step.observation[step.valid & ~step.crashed] % 100 == 1).all()
    try:
        env.reset(seed=0)
    except gymbal.SimulatorError:  # a loss is reported once
        env.reset(seed=0)
    assert env.get_attr("length") == [2, 2]
    assert env.step([0, 0]).observation.ravel().tolist() == [1, 1]


CALLS = {
    "step_and_reset": lambda env: env.step_and_reset([0, 0]),
    "reset": lambda env: env.reset(seed=0),
    "get_attr": lambda env: env.get_attr("length"),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("options", [{}, {"wait_for": 1}, {"on_error": "restart"}], ids=str)
@pytest.mark.parametrize("loses_a_worker", [False, True])
def test_ctrl_c_at_any_line_leaves_the_batch_right_or_refusing(schedule, call, options, loses_a_worker):
    with gymbal.make(ArmedCounter, 2, workers=2, max_restarts=10**6, **options) as env:
        env.set_attr("length", 2)
        for line in count(0, 5 if loses_a_worker else 1):
            env.reset(seed=0)
            if loses_a_worker and call == "reset" and "on_error" not in options:
                with pytest.raises(gymbal.SimulatorError):
                    env.call("do", [crash], where=[False, True])
            elif loses_a_worker:
                [worker for worker in schedule.workers if not worker.is_dead][-1].is_dead = True
            try:
                if not is_interrupted(lambda: CALLS[call](env), line):
                    break
            except gymbal.SimulatorError:
                break
            require_right_or_refusing(env)
    assert line > 10


def test_an_interrupted_set_attr_is_followed_by_a_refusal(schedule):
    with gymbal.make(ArmedCounter, 2, workers=2) as env:
        env.reset()
        assert is_interrupted(lambda: env.set_attr("length", 9), 30)
        with pytest.raises(gymbal.UsageError, match="reset of all worlds"):
            env.step([0, 0])


def test_ctrl_c_never_closes_a_live_env_of_an_inline_engine():
    class Fragile(Relay):
        def close(self):
            self.time = None

    with gymbal.make([Fragile(), Fragile()]) as env:
        env.reset()
        for line in count():
            if not is_interrupted(lambda: env.step_and_reset([0] * 4), line):
                break
            assert env.reset().observation.ravel().tolist()[::2] == [0, 0]


@pytest.mark.slow
def test_ctrl_c_within_a_message_to_a_process_is_survived():
    with gymbal.make(ArmedCounter, workers=1) as env:
        env.set_attr("length", 2)
        for line in count(0, 9):
            env.reset(seed=0)
            if not is_interrupted(lambda: env.step_and_reset([0]), line):
                break
            env.reset(seed=0)
            assert (env.step([0]).observation, env.get_attr("length")) == (1, [2])
