import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

import gymbal
from tests.toys import ROOT, frames

COMMAND = [sys.executable, "-m", "gymbal"]


def command(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=240)


def facts(*arguments):
    done = command(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_version():
    assert command("--version").stdout == f"gymbal {gymbal.__version__}\n"


def test_mountain_cars_reach_the_flag_and_leave_a_table_a_plot_and_a_video(tmp_path):
    policy = f"{ROOT / 'examples' / 'mountain_car.py'}:push"
    options = ["--envs", "1024", "--seed", "0", "--policy", policy, "--video", "films", "--plot", "a/b.png"]
    done = command("run", "compiled:MountainCar-v0", *options)
    assert (done.returncode, done.stderr) == (0, "")
    table = {line.split()[0]: line.split()[1:] for line in done.stdout.splitlines() if line.strip()}
    assert {"return", "length", "success", "steps"} < table.keys()
    assert table["terminated"] == ["100.0%"]
    assert (tmp_path / "a" / "b.png").read_bytes().startswith(b"\x89PNG")
    oracle = gymbal.evaluate(
        gymbal.make("MountainCar-v0"), lambda s: 2 * (s.observation[:, 1] >= 0), 1, seed=0
    )
    assert len(frames(tmp_path / "films" / "world-0-episode-0.mp4")) == oracle.lengths.item() + 1


def test_json_has_what_evaluate_gives():
    limit = {"max_episode_steps": 15}
    options = ["--envs", "3", "--workers", "2", "--episodes", "7", "--seed", "4"]
    said = facts("run", "CartPole-v1", *options, "--kwargs", json.dumps(limit))
    env = gymbal.make("CartPole-v1", 3, env_kwargs=limit)
    report = gymbal.evaluate(env, gymbal.random_policy(env.spec, 4), 7, seed=4)
    assert (said["episodes"], said["success_once_mean"]) == (7, None)
    assert said["return_mean"] == said["length_mean"] == report.returns.mean()
    assert said["steps_per_second"] == report.lengths.sum() / said["seconds"]


@pytest.mark.parametrize("place", ["mine.py", "mine"])
def test_json_is_alone_on_stdout_with_a_users_module_as_saved_on_windows(tmp_path, place):
    source = (
        "import gymnasium, gymbal.testing\n"
        "print('é')\n"
        "gymnasium.register('Mine-v0', gymbal.testing.Counter)\n"
        "def act(step): print('acting'); return [1]\n"
    )
    (tmp_path / "mine.py").write_text(source, encoding="utf-8-sig", newline="\r\n")
    assert facts("run", "mine:Mine-v0", "--policy", f"{place}:act")["return_mean"] == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "CartPol-v1"], "close matches: CartPole-v1"),
        (["bench", "CartPol-v1"], "close matches: CartPole-v1"),
        (["run", "\x1b[2J\nCartPole-v1"], r"\x1b[2J\n"),
        (["run", "CartPole-v1", "--kwargs", "{a: 1}"], "--kwargs must be JSON"),
        (["run", "CartPole-v1", "--workers", "many"], "workers"),
        (["run", "CartPole-v1", "--policy", "absent.py:act"], "no policy file"),
        (["run", "CartPole-v1", "--policy", "json:lods"], "close matches: loads"),
        (["run", "CartPole-v1", "--plot", "plot.doc"], "--plot needs"),
        (["run", "CartPole-v1", "--envs", "999999999999"], "worlds fit"),
    ],
)
def test_a_mistake_is_one_line_on_stderr(arguments, message):
    done = command(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


def test_a_policy_that_raises_shows_its_own_traceback(tmp_path):
    (tmp_path / "mine.py").write_text("def act(step):\n    return 1 / 0\n")
    done = command("run", "CartPole-v1", "--policy", "mine.py:act")
    assert done.returncode == 1
    assert "return 1 / 0" in done.stderr
    assert done.stderr.count("File ") == 1


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    shown, environment = b"", {**os.environ, "TERM": "xterm"}
    with subprocess.Popen([*COMMAND, "run", "CartPole-v1"], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        with suppress(OSError):  # the end of a terminal reads as an error
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert b"10/10" in shown


@pytest.mark.slow
def test_bench_times_the_peers_and_names_a_worker_count():
    said = facts("bench", "compiled:CartPole-v1", "--envs", "2")
    names = {"gymbal, workers=0", "gymbal, workers=1", "Gymnasium Sync", "Gymnasium Async"}
    assert names <= said["steps_per_second"].keys()
    assert f"gymbal, workers={said['workers']}" in said["steps_per_second"]
    assert command("bench", "Pendulum-v1", "--envs", "1").stdout.splitlines()[-1].startswith("Use workers=")
