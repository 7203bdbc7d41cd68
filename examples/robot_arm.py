"""A simulated arm in a 30 Hz loop, with a policy that takes 100 ms. Only the first call waits for it.

The policy aims at a moving target, in offsets from the pose that it saw. The same episode is then played
with `Chunked`, with the delay that the controller measured.

python examples/robot_arm.py
"""

import time

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

import gymbal
from gymbal import transforms as T

RATE, POLICY_SECONDS, CHUNK = 30, 0.1, 12
POSE, TARGET = "observation.pose", "observation.target"
GRIPPER = 7
SCHEDULE = {"ensemble": 0.1, "newest": [GRIPPER]}


class Arm(gymnasium.Env):
    """A position, a quaternion and a gripper, which go halfway to each command. The target circles."""

    action_space = Box(-1, 1, (8,))
    observation_space = Dict(pose=action_space, target=Box(-1, 1, (3,)))

    def reset(self, *, seed=None, options=None):
        self.pose, self.commands = np.float32([0, 0, 0, 0, 0, 0, 1, 0]), []
        return self.sense(), {}

    def step(self, action):
        self.commands.append(action)
        self.pose = (self.pose + action) / 2
        self.pose[3:7] /= np.linalg.norm(self.pose[3:7])
        obs = self.sense()
        return obs, -float(np.linalg.norm(obs["target"] - self.pose[:3])), False, False, {}

    def sense(self):
        angle = len(self.commands) / RATE
        return {"pose": self.pose, "target": np.float32([np.cos(angle), np.sin(angle), 1]) / 2}


def make_pipeline():
    stages = [T.Rotation("action", "quat_xyzw", "6d_rows", start=3), T.Stack(TARGET, 2)]
    offsets = T.Relative("action", POSE, [0, 1, 2, *[None] * 7])
    spaces = {"observation": Arm.observation_space, "action": Arm.action_space}
    return gymbal.Pipeline([*stages, offsets], spaces)


def predict(sample):
    """A chunk that follows the target's course, faces outwards, and grips when it is near."""
    before, now = sample[TARGET]
    course = now + np.arange(1, CHUNK + 1)[:, None] * (now - before)
    x, y, _ = course.T
    rows = np.stack([x, -y, 0 * x, y, x, 0 * x], axis=1)
    is_near = np.linalg.norm(now - sample[POSE][:3]) < 0.05
    return np.hstack([course - sample[POSE][:3], rows, np.full((CHUNK, 1), is_near)])


class WallClock:
    """Real time. The tests put a scripted clock in its place."""

    now = staticmethod(time.monotonic)

    def think(self, seconds):
        """Stand in for the time of inference, in the policy's thread."""
        time.sleep(seconds)

    def wait_until(self, moment, robot):
        time.sleep(max(moment - self.now(), 0))


def on_the_robot(steps, clock):
    """The commands of one episode, and the controller's summary."""

    def policy(sample):
        clock.think(POLICY_SECONDS)
        return predict(sample)

    arm = Arm()
    obs, _ = arm.reset()
    with gymbal.Controller(make_pipeline(), policy, asynchronous=True, clock=clock.now, **SCHEDULE) as robot:
        for step in range(steps):
            command = robot({POSE: obs["pose"], TARGET: obs["target"]})["action"]
            obs, *_ = arm.step(command)
            if step == 0:
                began = clock.now()
            clock.wait_until(began + (step + 1) / RATE, robot)
        return np.array(arm.commands), robot.summary()


def in_the_simulator(steps, delay):
    """The commands of the same episode, if each chunk but the first is `delay` steps late."""

    def policy(step):
        return predict({POSE: step.observation["pose"][0], TARGET: step.observation["target"][0]})[None]

    arms = gymbal.TimeLimit(gymbal.make(Arm), steps)
    with gymbal.Chunked(arms, CHUNK, make_pipeline(), delay=delay, **SCHEDULE) as env:
        gymbal.evaluate(env, policy, episodes=1)
        return np.array(env.get_attr("commands")[0])


def main(steps=90, clock=None):
    commands, summary = on_the_robot(steps, clock or WallClock())
    return commands, in_the_simulator(steps, summary["max_delay"]), summary


if __name__ == "__main__":
    real, simulated, summary = main()
    print(summary)
    print(
        f"largest difference from Chunked: {np.abs(real - simulated).max():.2g} (0 if the delay was steady)"
    )
