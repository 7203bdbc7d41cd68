"""`gymbal show` on a snapshot."""

import gymnasium
from typer.testing import CliRunner

import gymbal
from gymbal.cli import app
from gymbal.core.snapshot import Layer


def test_show_prints_a_snapshots_layers_and_keeps_their_names_as_text():
    with gymbal.make("FrozenLake-v1", 3) as env:
        env.reset(seed=0)
        env.snapshot().with_layer(Layer("[red]A\x1b[2J\nB")).save("run.safetensors")
    lines = CliRunner().invoke(app, ["show", "run.safetensors"]).stdout.splitlines()
    assert lines[:2] == ["A snapshot of 3 worlds", r"[red]A\x1b[2J\nB"]
    assert "FrozenLake-v1" in lines[2]
    assert lines[3].startswith("  observation_space: Discrete(")
    assert f"gymnasium {gymnasium.__version__}" in lines[-1]
