"""`gymbal export`, and `gymbal run --policy FILE.onnx`."""

import numpy as np
import pytest
from gymnasium.spaces import Box

import gymbal
from gymbal import transforms as T
from tests.cli.test_commands import command, facts
from tests.export.policies import echo, write

pytestmark = pytest.mark.slow  # each starts processes

PENDULUM = (
    "Pendulum-v1",
    "--envs",
    "2",
    "--episodes",
    "5",
    "--seed",
    "0",
    "--kwargs",
    '{"max_episode_steps": 7}',
)


@pytest.fixture
def pipeline():
    """With a policy whose chunk is the speed in each of three stacked frames."""
    write(
        "float[N, 3, 3] observation",
        "float[N, 3, 1] action",
        "at = Constant<value_ints=[2]>() action = Gather<axis=2>(observation, at)",
    )
    spec = gymbal.make("Pendulum-v1").spec
    stages = [T.Rescale(["observation", "action"]), T.Stack("observation", 3)]
    pipeline = gymbal.Pipeline(stages, {"observation": spec.observation_space, "action": spec.action_space})
    pipeline.save("pipeline.safetensors")
    return pipeline


def test_an_exported_graph_plays_as_its_policy_does_in_chunks_through_the_pipeline(pipeline):
    done = command("export", "pipeline.safetensors", "robot.onnx", "--policy", "policy.onnx")
    assert (done.returncode, done.stderr) == (0, "")
    assert "float32[batch, 3, 1]" in done.stdout
    env = gymbal.Chunked(gymbal.make("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 7}), 3, pipeline)
    returns = gymbal.evaluate(env, lambda step: step.observation[..., 2:], 5, seed=0).returns
    played = facts("run", *PENDULUM, "--policy", "robot.onnx")
    for name in "min", "mean", "max":
        assert played[f"return_{name}"] == pytest.approx(getattr(np, name)(returns), rel=1e-6)


def test_a_pipeline_is_never_applied_twice_or_to_part_of_a_chunk(command_here, pipeline):
    gymbal.to_onnx(pipeline, "robot.onnx")
    for policy, message in {"robot.onnx": "leave out --pipeline", "policy.onnx": "gymbal export"}.items():
        done = command_here("run", *PENDULUM, "--policy", policy, "--pipeline", "pipeline.safetensors")
        assert done.returncode == 2
        assert message in done.stderr


@pytest.mark.parametrize(
    ("key", "width", "message"),
    [
        ("obs", 3, "gives ['observation']"),
        ("observation", 4, "gives (3,)"),
        ("observation", 3, "takes Box(-2.0"),
    ],
)
def test_a_graph_for_another_simulator_is_refused(command_here, key, width, message):
    echo(key, Box(0, 1, (width,)))
    done = command_here("run", *PENDULUM, "--policy", "policy.onnx")
    assert done.returncode == 2
    assert f"but the simulator {message}" in done.stderr
