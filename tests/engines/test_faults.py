import ctypes
import gc
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import gymnasium
import psutil
import pytest

import gymbal
from gymbal.engines.backends.channel import Channel
from gymbal.testing import Counter, Nim
from tests.engines.runs import crashes, play, wait_for_the_end
from tests.engines.traps import KILLED, ArmedCounter, arm, die, hang, raise_error
from tests.toys import ROOT, Says, Scripted, frames, python

pytestmark = [pytest.mark.slow]  # each starts processes


def four_worlds(faults, **options):
    return gymbal.make(
        Scripted, env_kwargs=[{"fault": fault, "at": 2} for fault in faults], workers=2, **options
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (raise_error, r"(?s)step raised ValueError: the arm fell off.*Traceback.*in raise_error"),
        (die, f"{KILLED} while this world ran"),
        pytest.param(lambda: ctypes.string_at(0), "killed by SIGSEGV", marks=pytest.mark.posix),
        (lambda: sys.exit(3), "exited with status 3"),
        (hang, "no answer within the timeout of 3 s"),
    ],
    ids=["raises", "killed", "crashes", "exits", "hangs"],
)
def test_a_failure_names_its_world_and_a_full_reset_recovers(fault, message):
    with four_worlds([None, None, None, fault], timeout=3) as env:
        env.reset()
        env.step([0] * 4)
        with pytest.raises(gymbal.SimulatorError, match=message) as caught:
            gymbal.AutoReset(env).step([0] * 4)
        assert caught.value.world == 3
        with pytest.raises(gymbal.UsageError, match="reset of all worlds"):
            env.step([0] * 4)
        env.reset(seed=0)
        assert env.step([0] * 4).observation.ravel().tolist() == [1] * 4


def test_start_up_and_the_first_steps_have_a_longer_limit_than_later_calls():
    def dawdle(result=None):
        time.sleep(1.5)
        return result

    with gymbal.make(lambda: dawdle(ArmedCounter()), workers=1, timeout=1) as env:
        arm(env, 0, "reset", dawdle)
        env.reset()
        arm(env, 0, "step", dawdle)
        env.step([0])
        arm(env, 0, "step", hang)
        with pytest.raises(gymbal.SimulatorError, match="within the timeout of 1 s"):
            env.step([0])


@pytest.mark.parametrize(
    ("fault", "message"),
    [(raise_error, "(?s)making the simulator raised ValueError.*in raise_error"), (die, KILLED)],
)
def test_a_factory_that_fails_is_named_and_leaves_no_worker(fault, message):
    children = psutil.Process().children()
    with pytest.raises(gymbal.SimulatorError, match=message) as caught:
        gymbal.make([Counter, Counter, Counter, fault], workers=2)
    assert caught.value.world == 3
    assert psutil.Process().children() == children


class MarksClose(ArmedCounter):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def close(self):
        (self.folder / str(os.getpid())).touch()


@pytest.mark.posix
def test_close_reaches_a_worker_that_has_not_yet_read_its_request(tmp_path, capfd):
    with gymbal.make(partial(MarksClose, tmp_path), 2, workers=2, wait_for=1) as env:
        pids = env.call("do", [os.getpid])
        env.reset()
        os.kill(pids[1], signal.SIGSTOP)
        env.step([0, 0])
        threading.Timer(0.2, os.kill, [pids[1], signal.SIGCONT]).start()
    assert all((tmp_path / str(pid)).exists() for pid in pids)
    assert capfd.readouterr().err == ""


@pytest.mark.posix
@pytest.mark.parametrize("fault", [die, hang])
def test_a_worker_that_is_lost_leaves_none_of_its_simulators_programs(fault):
    with gymbal.make(ArmedCounter, workers=1, timeout=1) as env:
        server = psutil.Process(*env.call("do", [lambda: subprocess.Popen(["sleep", "600"]).pid]))
        env.reset()
        env.step([0])
        arm(env, 0, "step", fault)
        with pytest.raises(gymbal.SimulatorError):
            env.step([0])
    assert wait_for_the_end([server], 5)


@pytest.mark.parametrize("fault", [raise_error, die, hang])
def test_after_a_failure_close_closes_the_healthy_simulators_and_ends_all_workers(fault, tmp_path):
    env = gymbal.make(partial(MarksClose, tmp_path), 2, workers=2, timeout=1)
    pids = env.call("do", [os.getpid])
    env.reset()
    env.step([0, 0])
    arm(env, 1, "step", fault)
    with pytest.raises(gymbal.SimulatorError, match="world 1"):
        env.step([0, 0])
    env.close()
    assert (tmp_path / str(pids[0])).exists()
    assert not any(map(psutil.pid_exists, pids))


def test_a_film_plays_after_the_caller_failed_without_closing_it():
    code = (
        "import gymbal, gymbal.testing\n"
        "env = gymbal.Video(gymbal.make(gymbal.testing.Counter), 'films')\n"
        "env.reset(), env.step([0]), env.step([0]), 1 / 0"
    )
    assert b"ZeroDivisionError" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr
    assert [len(frames(path)) for path in Path("films").iterdir()] == [3]


@pytest.mark.posix
def test_too_little_shared_memory_is_a_clear_error():
    code = """
        import resource, gymnasium, psutil, gymbal
        from tests.toys import Says
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        try:
            gymbal.make(lambda: Says(gymnasium.spaces.Box(0, 255, (512, 512), "uint8")), 8, workers=2)
        except gymbal.UsageError as error:
            print(error, psutil.Process().children())
    """
    assert re.fullmatch(r"the workers need 4,1.* bytes of shared memory, .* workers=0 \[\]\n", python(code))


def test_a_failure_does_not_wait_for_a_stuck_worker():
    with four_worlds([hang, None, raise_error, None], timeout=None) as env:
        env.reset()
        env.step([0] * 4)
        with pytest.raises(gymbal.SimulatorError, match="world 2: step raised"):
            env.step([0] * 4)


def test_a_worker_that_died_while_idle_is_reported():
    with four_worlds([None] * 4) as env:
        env.reset()
        psutil.Process(env.call("do", [os.getpid])[2]).kill()
        with pytest.raises(gymbal.SimulatorError, match=f"worker of worlds 2 to 3 {KILLED}"):
            env.step([0] * 4)


@pytest.mark.posix
@pytest.mark.parametrize("worlds", [[2], [0, 2]])
def test_a_full_reset_reports_idle_deaths_once_before_it_replaces_the_workers(worlds):
    with four_worlds([None] * 4) as env:
        env.reset()
        pids = env.call("do", [os.getpid])
        for world in worlds:
            os.kill(pids[world], signal.SIGKILL)
            os.waitid(os.P_PID, pids[world], os.WEXITED | os.WNOWAIT)
        with pytest.raises(gymbal.SimulatorError, match=f"world {worlds[0]}: .* killed by SIGKILL"):
            env.reset()
        env.reset(seed=0)
        assert env.step([0] * 4).observation.ravel().tolist() == [1] * 4


def test_a_constructor_that_blocks_is_named():
    with pytest.raises(gymbal.SimulatorError, match=r"world 3: .* startup_timeout of 2 s"):
        gymbal.make([Counter, Counter, Counter, hang], workers=2, startup_timeout=2)


@pytest.mark.parametrize("kind", [Counter, Nim])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_close_that_raises_names_its_world(kind, workers):
    class Jams(kind):
        def close(self):
            raise_error()

    env = gymbal.make([kind, kind, kind, Jams], workers=workers)
    with pytest.raises(gymbal.SimulatorError, match=r"(?s)world 3: close raised ValueError.*in raise_error"):
        env.close()
    env.close()


@pytest.mark.parametrize("is_fused", [False, True])
def test_info_that_cannot_leave_a_worker_names_its_world(is_fused):
    sources = [Says] * 3 + [lambda: Says(info={"held": {"lock": threading.Lock()}})]
    with gymbal.make(sources, workers=2) as env:
        env.reset()
        with pytest.raises(gymbal.SimulatorError, match="world 3: info cannot be sent"):
            (gymbal.AutoReset(env) if is_fused else env).step([0] * 4)


def test_a_function_that_needs_the_callers_registry_is_told_the_way_out(monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, "Ours-v0", gymnasium.envs.registration.EnvSpec("Ours-v0", Counter)
    )
    with pytest.raises(gymbal.SimulatorError, match="register it inside the function"):
        gymbal.make(lambda: gymnasium.make("Ours-v0"), workers=1)


@pytest.mark.posix
def test_an_interrupted_step_never_shows_in_a_later_one():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    caller = os.getpid()

    def interrupt():
        os.kill(caller, signal.SIGINT)
        time.sleep(0.2)

    with four_worlds([interrupt, None, None, None]) as env:
        env.reset()
        env.step([0] * 4)
        with pytest.raises(KeyboardInterrupt):
            env.step([0] * 4)
        assert env.reset(seed=0).observation.ravel().tolist() == [0] * 4
        assert env.step([0] * 4).observation.ravel().tolist() == [1] * 4


STUCK = """
import os, signal, sys, time, gymbal
from tests.toys import Scripted
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
def sleep():
    print("stuck", flush=True)
    time.sleep(600)
def hold_the_interpreter():
    print("stuck", flush=True)
    sum(range(10**15))
env = gymbal.make(Scripted, env_kwargs=[{}, {"fault": globals()[sys.argv[1]]}], workers=2)
env.reset()
env.step([0, 0])
"""


@pytest.mark.posix
@pytest.mark.parametrize("fault", ["sleep", "hold_the_interpreter"])
@pytest.mark.parametrize(
    ("send", "name"),
    [("kill", "SIGUSR1"), ("killpg", "SIGINT"), ("kill", "SIGKILL")],
    ids=["exception", "Ctrl-C", "SIGKILL"],
)
def test_no_worker_outlives_the_caller_even_a_stuck_one(send, name, fault):
    send, number = getattr(os, send), getattr(signal, name)
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", STUCK, fault]
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as caller:
        try:
            assert caller.stdout.readline() == "stuck\n"
            workers = psutil.Process(caller.pid).children(recursive=True)
            send(caller.pid, number)
            assert wait_for_the_end(workers, 5)
            assert len(workers) == 2
            said = caller.communicate(timeout=10)[1]
            assert said.count("Traceback") == (number != signal.SIGKILL)
            assert said.count("KeyboardInterrupt") == (number == signal.SIGINT)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(caller.pid, signal.SIGKILL)


FORKS = """
import os, time, gymbal
from tests.toys import Scripted
env = gymbal.make(Scripted, workers=1)
(worker,) = env.call("do", [os.getpid])
if not os.fork():
    print(worker, flush=True)
time.sleep(600)
"""


@pytest.mark.posix
def test_a_forked_child_does_not_keep_the_workers_of_a_killed_caller():
    options = {"env": {**os.environ, "PYTHONPATH": str(ROOT)}, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FORKS], start_new_session=True, **options) as caller:
        try:
            worker = psutil.Process(int(caller.stdout.readline()))
            caller.kill()
            assert wait_for_the_end([worker], 10)
        finally:
            os.killpg(caller.pid, signal.SIGKILL)


@pytest.mark.posix
def test_a_forked_child_is_refused_the_workers_and_its_parent_keeps_them():
    code = """
        import os, gymbal, gymbal.testing
        with gymbal.make(gymbal.testing.Counter, workers=1) as env:
            env.reset()
            if os.fork():
                os.wait()
            try:
                print(env.step([0]).observation)
            except gymbal.UsageError as error:
                print(error)
    """
    child, parent = python(code).splitlines()
    assert "make the env in the child" in child
    assert parent == "[[1.]]"


@pytest.mark.posix
def test_nothing_leaks():
    me, entries = psutil.Process(), set(Path("/dev/shm").glob("*"))
    with gymbal.make(Counter, workers=1):
        assert set(Path("/dev/shm").glob("*")) == entries  # so that SIGKILL has nothing to leave
    descriptors, children = me.num_fds(), me.children()
    for _ in range(8):
        with gymbal.make(Counter, workers=1) as env:
            env.reset()
    assert me.num_fds() <= descriptors
    assert me.children() == children


@pytest.mark.posix
@pytest.mark.parametrize("on_error", ["raise", "restart"])
def test_an_env_that_is_dropped_leaves_nothing(on_error):
    def holdings():
        return psutil.Process().num_fds(), Path("/proc/self/maps").read_text().count("memfd:gymbal")

    gc.collect()
    before = holdings()
    env = gymbal.AutoReset(gymbal.Monitor(gymbal.make(Scripted, workers=1, on_error=on_error)))
    env.reset()
    env.step([0])
    (pid,) = env.env.call("do", [os.getpid])
    del env
    assert not psutil.pid_exists(pid)
    assert holdings() == before


@pytest.mark.needs("envpool")
def test_a_killed_worker_of_envpool_is_replaced():
    before = set(psutil.Process().children())
    with gymbal.make("envpool:CartPole-v1", 4, workers=2, on_error="restart") as env:
        worker = max(set(psutil.Process().children()) - before, key=lambda child: child.pid)
        steps = play(env, 80, {3: worker.kill})
    assert crashes(steps) == [[2, 3]]
    assert all(sum(step.terminated[row] for step in steps) for row in range(4))


def test_with_restarts_a_worker_that_dies_or_hangs_is_replaced():
    with gymbal.make(ArmedCounter, 4, workers=2, timeout=2, on_error="restart") as env:
        steps = play(env, 8, {1: lambda: arm(env, 3, "step", die), 4: lambda: arm(env, 0, "step", hang)})
    assert crashes(steps) == [[2, 3], [0, 1]]


@pytest.mark.posix
def test_the_timeout_covers_sending_to_a_worker_that_has_stopped_reading():
    with gymbal.make(Scripted, workers=1, timeout=1) as env:
        os.kill(*env.call("do", [os.getpid]), signal.SIGSTOP)
        with pytest.raises(gymbal.SimulatorError, match="no answer within the timeout of 1 s"):
            env.set_attr("length", bytes(2**24))


def test_the_timeout_covers_an_answer_that_stops_halfway():
    ours, theirs = socket.socketpair()
    theirs.sendall((100).to_bytes(8) + b"half")
    with ours, theirs, pytest.raises(TimeoutError):
        Channel(ours).receive(0.01)


SLOW_TO_CLOSE = """
import os, signal, sys, time, gymbal
from tests.toys import Scripted
class Slow(gymbal.Wrapper):
    def close(self):
        time.sleep(4)
        super().close()
def stick(caller=os.getpid()):
    os.kill(caller, signal.SIGUSR1)
    time.sleep(600)
def factory():
    inner = gymbal.make(Scripted, env_kwargs={"fault": stick, "at": 2, "length": 1})
    return Slow(gymbal.Record(gymbal.Video(inner, "films"), "data"))
signal.signal(signal.SIGUSR1, lambda *_: end())
env = gymbal.make(factory, workers=1)
print(*env.call("do", [os.getpid]), flush=True)
env.reset()
env.step_and_reset([0])
end = {"exit": sys.exit, "_exit": lambda: os._exit(0)}[sys.argv[1]]
if sys.argv[2] == "busy":
    env.set_attr("length", 9)
    env.step([0]), env.step([0])
end()
"""


@pytest.mark.posix
def test_a_recording_in_a_worker_is_finished_however_the_caller_ends(tmp_path):
    callers, environment = {}, {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    for words in itertools.product(["exit", "_exit"], ["idle", "busy"]):
        (folder := tmp_path / "-".join(words)).mkdir()
        command = [sys.executable, "-c", SLOW_TO_CLOSE, *words]
        callers[folder] = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE)
    for folder, caller in callers.items():
        caller.communicate()  # its worker holds the pipe too
        assert len(list(gymbal.read_episodes(folder / "data"))) == 1
        videos = [frames(path) for path in (folder / "films").iterdir()]
        assert videos
        assert all(videos)


def test_a_worker_that_hangs_keeps_the_episodes_that_it_has_recorded(tmp_path):
    def factory():
        return gymbal.Record(gymbal.make(ArmedCounter, env_kwargs={"length": 1}), tmp_path / "data")

    with gymbal.make(factory, workers=1, timeout=3) as env:
        env.reset()
        env.step_and_reset([0])
        arm(env, 0, "step", hang)
        with pytest.raises(gymbal.SimulatorError, match="timeout"):
            env.step([0])
        assert len(list(gymbal.read_episodes(tmp_path / "data"))) == 1
