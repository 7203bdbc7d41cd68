import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from typer.testing import CliRunner

import gymbal
from gymbal.cli import app
from gymbal.cli.plot import Plot, plot_run
from gymbal.cli.policies import load_policy, only_actions
from tests.toys import BRIEF_COMMAND, ROOT, Echo, Says, frames, python, zeros

pytestmark = pytest.mark.slow  # each starts processes

COMMAND = [sys.executable, "-m", "gymbal"]


def command(*arguments, program=COMMAND):
    return subprocess.run([*program, *arguments], capture_output=True, text=True, timeout=240)


def facts(*arguments, program=COMMAND):
    done = command(*arguments, "--json", program=program)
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
    assert table["terminated"] == ["100.0%", "99.6%", "to", "100.0%"]  # Wilson: 1024 / (1024 + 1.96**2)
    assert (tmp_path / "a" / "b.png").read_bytes().startswith(b"\x89PNG")
    oracle = gymbal.evaluate(
        gymbal.make("MountainCar-v0"), lambda s: 2 * (s.observation[:, 1] >= 0), 1, seed=0
    )
    assert len(frames(tmp_path / "films" / "world-0-episode-0.mp4")) == oracle.lengths.item() + 1


def test_run_writes_each_episode_and_tells_a_policy_when_one_begins(tmp_path):
    (tmp_path / "queue_policy.py").write_text(
        "class Agent:\n"
        "    def reset_rows(self, mask): self.steps = 0\n"
        "    def __call__(self, step): self.steps += 1; return [self.steps // 3 % 2]\n"
        "agent = Agent()\n"
    )
    options = ["--first-seed", "5", "--policy", "queue_policy.py:agent", "--episodes-out", "a/b.csv"]
    said = facts("run", "CartPole-v1", *options)
    report = gymbal.evaluate(
        gymbal.make("CartPole-v1"), load_policy("queue_policy.py:agent"), seeds=range(5, 15)
    )
    report.save_csv("expected.csv")
    assert Path("a/b.csv").read_text() == Path("expected.csv").read_text()
    assert (said["return_low"], said["return_high"]) == report.interval("return")
    assert said["success_once_low"] is None
    refused = CliRunner().invoke(app, ["run", "CartPole-v1", "--episodes-out", "queue_policy.py"])
    assert "ends in .csv" in str(refused.exception)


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
        (["run", "CartPole-v1", "--policy", ""], "--policy must be"),
        (["run", "CartPole-v1", "--plot", "plot.doc"], "--plot needs"),
        (["run", "CartPole-v1", "--envs", "999999999999"], "worlds fit"),
    ],
)
def test_a_mistake_is_one_line_on_stderr(command_here, arguments, message):
    done = command_here(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


def test_a_policy_that_raises_shows_its_own_traceback(tmp_path):
    (tmp_path / "mine.py").write_text("def act(step):\n    return 1 / 0\n")
    done = command("run", "CartPole-v1", "--policy", "mine.py:act")
    assert done.returncode == 1
    assert "return 1 / 0" in done.stderr
    assert done.stderr.count("File ") == 1


def test_json_is_alone_on_stdout_when_a_module_prints_at_exit(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)  # it unbuffers C's stdout too
    (tmp_path / "mine.py").write_text(
        "import atexit, ctypes\nctypes.CDLL(None).printf(b'from C')\natexit.register(print, 'from Python')\n"
    )
    done = command("run", "mine:CartPole-v1", "--json")
    assert json.loads(done.stdout)["episodes"] == 10
    assert "from C" in done.stderr
    assert "from Python" in done.stderr


@pytest.fixture
def _imports_are_undone(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["gymbal", "run", "--json"])
    yield
    for name in ("mine", "gymbal_mine", "gymbal_json"):
        sys.modules.pop(name, None)


@pytest.mark.usefixtures("_imports_are_undone")
@pytest.mark.parametrize("file", ["mine.py", "json.py"])
def test_a_policy_may_be_a_method_in_a_file_that_parses_arguments(tmp_path, file):
    (tmp_path / file).write_text(
        "import argparse, json\n"
        "argparse.ArgumentParser().parse_args()\n"
        "class Agent:\n"
        "    def act(self, step): print('acting'); return json.loads('[1]')\n"
        "agent = Agent()\n"
    )
    done = CliRunner().invoke(app, ["run", "MountainCar-v0", "--policy", f"{file}:agent.act", "--json"])
    assert json.loads(done.stdout)["return_mean"] == -200


@pytest.mark.usefixtures("_imports_are_undone")
@pytest.mark.parametrize(
    ("address", "source", "message"),
    [
        ("./mine:act", "", "must be FILE.py:NAME or module:NAME"),
        (".mine:act", "", "must be FILE.py:NAME or module:NAME"),
        ("x" * 300 + ".py:act", "", "no policy file"),
        ("mine.py:json.lods", "import json", "close matches: loads"),
        ("mine.py:act", "from . import model", "as package.module:NAME"),
        ("mine.py:act", "raise SystemExit", "exited while it was loaded"),
        ("mine.py:act", "import pickle; pickle.loads(b'c__main__\\nAgent\\n.')", "must move to a module"),
        ("mine.py:act", "1 / 0", r'call last\):\n  File ".*mine.py"'),
    ],
)
def test_a_policy_that_cannot_be_loaded_is_refused_by_its_cause(tmp_path, address, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(gymbal.GymbalError, match=message):
        load_policy(address)


def test_a_policy_may_return_a_tuple_only_if_that_is_the_actions():
    plain = gymbal.make("CartPole-v1", 2).spec
    nested = gymbal.make(Echo(spaces.Tuple([spaces.Discrete(2)] * 2))).spec
    assert only_actions(lambda step: (0, 1), plain)(None) == (0, 1)
    assert only_actions(lambda step: ([0], [1]), nested)(None) == ([0], [1])
    with pytest.raises(gymbal.UsageError, match=r"only the actions.*\(actions, state\)"):
        only_actions(lambda step: (np.zeros(2, int), None), plain)(None)


def test_a_policy_file_can_use_numbas_cache(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import numba, numpy as np\n"
        "@numba.njit(cache=True)\n"
        "def idle(rows): return np.ones(rows, np.int64)\n"
        "def act(step): return idle(1)\n"
    )
    for policy in ("mine.py:act", "mine.py:act", "mine:act"):
        assert facts("run", "MountainCar-v0", "--policy", policy)["return_mean"] == -200


def test_workers_find_a_simulator_that_a_policy_file_registers(tmp_path):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab" / "mine.py").write_text(
        "import gymnasium, gymbal.testing\n"
        "class Mine(gymbal.testing.Counter): pass\n"
        "gymnasium.register('Mine-v0', Mine)\n"
        "def act(step): return [1]\n"
    )
    assert facts("run", "Mine-v0", "--workers", "1", "--policy", "lab/mine.py:act")["return_mean"] == 3


@pytest.mark.parametrize(
    ("name", "message"), [("x.pgf", "--plot needs"), ("x" * 300 + ".png", "cannot write the plot")]
)
def test_a_plot_that_cannot_be_written_is_refused_before_the_run(name, message):
    with pytest.raises(gymbal.UsageError, match=message):
        Plot(Path(name))


@pytest.mark.parametrize("reward", [1e30, 0.1])
def test_a_constant_return_is_plotted_at_home_though_the_folder_is_gone(tmp_path, monkeypatch, reward):
    monkeypatch.setenv("HOME", str(tmp_path))
    plot = Plot(Path("~/plots/returns.png"))
    (tmp_path / "plots").rmdir()
    plot_run(plot, "constant", gymbal.evaluate(gymbal.make(Says(length=2, reward=reward)), zeros, 3))
    assert (tmp_path / "plots" / "returns.png").read_bytes().startswith(b"\x89PNG")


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


def test_bench_times_the_peers_and_names_a_worker_count():
    said = facts("bench", "compiled:CartPole-v1", "--envs", "2", program=BRIEF_COMMAND)
    names = {"gymbal, workers=0", "gymbal, workers=1", "Gymnasium Sync", "Gymnasium Async"}
    assert names <= said["steps_per_second"].keys()
    assert f"gymbal, workers={said['workers']}" in said["steps_per_second"]
    assert said["twin"] is None
    *table, advice = command("bench", "Pendulum-v1", "--envs", "1", program=BRIEF_COMMAND).stdout.splitlines()
    assert any(line.split()[:1] == ["compiled:Pendulum-v1"] for line in table)
    assert advice.startswith("Use workers=")


def test_many_agents_are_reported_by_agent_and_by_team(command_here):
    arguments = "run", "pettingzoo:mpe/simple_adversary-v3", "--episodes", "2", "--seed", "0"
    told, table = facts(*arguments), command_here(*arguments).stdout
    one, other = (told["agents"][f"agent_{number}"]["return_mean"] for number in (0, 1))
    assert list(told["teams"]) == ["adversary", "agent"]
    assert told["teams"]["agent"]["return_mean"] == pytest.approx((one + other) / 2)
    low, high = (told["agents"]["agent_0"][f"return_{end}"] for end in ("low", "high"))
    assert low < one == pytest.approx((low + high) / 2)  # of two episodes, they are the ends
    row = f"agent_0 {one:.2f} {low:.2f} to {high:.2f} 25.00"
    assert row.split() in [line.split() for line in table.splitlines()]
    timed = facts("bench", "pettingzoo:classic/tictactoe-v3", "--envs", "1", program=BRIEF_COMMAND)
    assert timed["workers"] in (0, 1)


def test_sources_lists_each_kind_and_imports_none():
    told = facts("sources")
    assert told["PettingZoo"] == {
        "example": "pettingzoo:classic/chess-v6",
        "installed": True,
        "extra": "pettingzoo",
    }
    assert told["Flatland"]["installed"] != told["EnvPool"]["installed"]
    assert "maniskill:PickCube-v1" in command("sources").stdout
    code = """
        import sys, gymbal
        try:
            gymbal.make(lambda: 7)
        except gymbal.UsageError as error:
            print(error, {"torch", "gym", "pettingzoo", "dm_env", "envpool"} & set(sys.modules))
    """
    assert re.search(r"ManiSkill, EnvPool, .* set\(\)$", python(code))
