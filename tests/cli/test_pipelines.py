"""`gymbal stats`, `gymbal show` and `gymbal run --pipeline`."""

import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import gymbal
from gymbal import transforms as T
from gymbal.cli import app
from tests.cli.test_commands import command, facts

pytestmark = pytest.mark.slow  # each starts processes

STATS = {
    "joint": {
        "mean": [1, 7],
        "std": [0.1, 0],
        "min": [0, 7],
        "max": [1.001, 7],
        "q01": [1, 7],
        "q99": [1.001, 7],
    },
    "[red]cam\x1b": {
        name: [[[x]]] * 3 for name, x in {"mean": 0.5, "std": 0.002, "min": 0, "max": 1}.items()
    },
}
OWN = """
import gymbal
from gymbal import transforms as T

@T.register("own.Negate")
class Negate(T.Transform):
    def forward(self, x, key):
        return -x

def push(step):
    return 1.0 - 2 * (step.observation[:, 1:] > 0)
"""


def test_stats_prints_a_table_and_warns():
    Path("stats.json").write_text(json.dumps({"arm": STATS, "other": {"joint": {"mean": 0}}}))
    lines = CliRunner().invoke(app, ["stats", ".", "--name", "arm"]).stdout.splitlines()
    assert [line.split() for line in lines[:4]] == [
        ["joint", "[2]"],
        ["mean", "std", "min", "max", "q01", "q99"],
        ["0", "1", "0.1", "0", "1.001", "1", "1.001"],
        ["1", "7", "0", "7", "7", "7", "7"],
    ]
    constant, far, image = lines[-3:]
    assert constant == "warning: joint is constant in dimension 1"
    assert far.startswith("warning: joint is nearly constant in dimension 0")
    assert image.startswith(r"warning: [red]cam\x1b has an implausible image std of 0.002")
    told = json.loads(CliRunner().invoke(app, ["stats", ".", "--name", "arm", "--json"]).stdout)
    assert (told["stats"], len(told["warnings"])) == (STATS, 3)


def test_a_bad_file_gives_one_line(command_here):
    Path("cut.json").write_text('{"action": {"mean": [1')
    for arguments in ["stats"], ["show"], ["run", "CartPole-v1", "--pipeline"]:
        done = command_here(*arguments, "cut.json")
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
        assert "cut.json is truncated" in done.stderr


def test_run_and_show_take_a_pipeline_with_a_users_transform():
    Path("own.py").write_text(OWN)
    exec(OWN, names := {"__name__": "own"})
    pipeline = gymbal.Pipeline([names["Negate"]("observation"), T.Scale("action", 2)])
    env = gymbal.Transformed(gymbal.make("MountainCarContinuous-v0"), pipeline)
    pipeline.save("pipeline.safetensors")
    expected = gymbal.evaluate(env, names["push"], 2, seed=0)
    options = [
        "--episodes",
        "2",
        "--seed",
        "0",
        "--policy",
        "own.py:push",
        "--pipeline",
        "pipeline.safetensors",
    ]
    told = facts("run", "MountainCarContinuous-v0", *options)
    assert (told["return_mean"], told["terminated_mean"]) == (np.mean(expected.returns), 1)
    assert command("show", "pipeline.safetensors", "--import", "own").stdout == f"{pipeline}\n"


def test_a_module_to_import_does_not_see_the_commands_arguments():
    Path("own.py").write_text("import argparse\nargparse.ArgumentParser().parse_args()\n")
    gymbal.Pipeline(T.Scale("action", 2)).save("pipeline.safetensors")
    done = command("show", "pipeline.safetensors", "--import", "own")
    assert (done.returncode, done.stderr) == (0, "")
