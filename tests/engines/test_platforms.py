"""What workers must do on every operating system, tested without signals. `make test-windows` runs it too."""

import os
import subprocess
import sys

import psutil
import pytest

import gymbal
from tests.engines.runs import wait_for_the_end
from tests.engines.traps import ArmedCounter
from tests.toys import ROOT, python

pytestmark = [pytest.mark.slow]  # each starts processes

STUCK = """
import os, gymbal
from tests.engines.traps import ArmedCounter
def hold_the_interpreter():
    print(os.getppid(), os.getpid(), flush=True)
    sum(range(10**15))
gymbal.make(ArmedCounter, workers=1).call("do", [hold_the_interpreter])
"""


def test_a_worker_runs_in_the_callers_virtual_environment_and_can_load_scipy():
    def look():
        import scipy.linalg

        return sys.prefix, scipy.linalg.det([[2.0, 0.0], [0.0, 3.0]])

    with gymbal.make(ArmedCounter, workers=1) as env:
        assert env.call("do", [look]) == [(sys.prefix, 6)]


def test_a_worker_that_exits_is_named_by_its_status_and_leaves_none_of_its_programs():
    def start():
        return subprocess.Popen([sys._base_executable, "-c", "import time; time.sleep(600)"]).pid

    with gymbal.make(ArmedCounter, workers=1) as env:
        program = psutil.Process(*env.call("do", [start]))
        with pytest.raises(gymbal.SimulatorError, match="exited with status 3"):
            env.call("do", [lambda: os._exit(3)])
    assert wait_for_the_end([program], 30)


def test_a_worker_that_holds_the_interpreter_ends_after_its_caller_is_killed():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)])}
    with subprocess.Popen([sys.executable, "-c", STUCK], env=environment, stdout=subprocess.PIPE) as script:
        caller, worker = (psutil.Process(int(pid)) for pid in script.stdout.readline().split())
        caller.kill()
        if not wait_for_the_end([worker], 30):
            worker.kill()
            pytest.fail("the worker outlived its caller")


def test_a_worker_has_time_to_close_after_its_caller_has_gone():
    code = """
        import os, time, gymbal, gymbal.testing
        class Slow(gymbal.testing.Counter):
            def close(self):
                time.sleep(4)
                print("closed", flush=True)
        env = gymbal.make(Slow, workers=1)
        os._exit(0)
    """
    assert python(code) == "closed\n"
