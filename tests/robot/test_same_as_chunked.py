"""A Controller on a robot, and Chunked in a simulator, give the same commands."""

import numpy as np
import pytest

import gymbal
from examples import robot_arm
from tests.robot.scripted import Clock, Gated, play
from tests.wrappers.test_chunked import POSITION, Slider, stages

pytestmark = pytest.mark.slow


class ScriptedClock:
    """The example's clock. Time passes only between steps, and while the first call waits."""

    def __init__(self):
        self.now, self.seconds, self.thinking = Clock(), None, Gated(lambda _: None)

    def think(self, seconds):
        if self.thinking.is_first:
            self.now.time, self.seconds = seconds, seconds
        self.thinking(None)

    def wait_until(self, moment, robot):
        self.now.time = moment
        if robot.pending is not None and round(robot.pending, 9) >= self.seconds:
            self.thinking.answer(robot)


def test_the_arm_never_waits_after_its_first_chunk_and_moves_as_under_chunked():
    real, simulated, summary = robot_arm.main(31, ScriptedClock())
    np.testing.assert_array_equal(real, simulated, strict=True)
    assert (summary["ran_out"], summary["max_delay"], summary["chunks"]) == (0, 3, 10)
    assert summary["mean_latency"] == pytest.approx(0.1)
    np.testing.assert_allclose(np.linalg.norm(real[:, 3:7], axis=1), 1, 1e-6)
    assert set(real[:, robot_arm.GRIPPER]) == {0, 1}


def predict(frames):
    return np.sin(frames.sum(axis=-2, keepdims=True) + np.arange(8)[:, None])


@pytest.mark.parametrize(("ensemble", "max_change"), [(None, None), (0.3, None), (None, 2), (0.3, [4, 1])])
@pytest.mark.parametrize(("execute", "delay"), [(None, 0), (3, 0), (None, 1), (None, 3), (2, 4), (5, 3)])
def test_the_commands_are_equal_in_every_episode_of_every_world(execute, ensemble, delay, max_change):
    lengths = 7, 13
    schedule = {"execute": execute, "ensemble": ensemble, "newest": [1], "max_change": max_change}
    with gymbal.Chunked(gymbal.make(list(map(Slider, lengths))), 8, stages(), delay=delay, **schedule) as env:
        gymbal.evaluate(env, lambda step: predict(step.observation["position"]), 4, seed=[0, 1])
        simulated = env.get_attr("actions")
    for world, length in enumerate(lengths):
        arm, clock = Slider(length), Clock()

        def sense(sent, arm=arm):
            if sent:
                arm.step(sent[-1]["action"])
            return {POSITION: arm.position}

        for seed in world, None:
            arm.reset(seed=seed)
            gated = Gated(lambda sample: predict(sample[POSITION]))
            policy = gated if delay else gated.function
            with gymbal.Controller(
                env.pipeline, policy, asynchronous=delay > 0, clock=clock, **schedule
            ) as robot:
                sense(play(robot, gated, clock, sense, length, delay))
                gated.free()
        assert arm.actions == simulated[world]
