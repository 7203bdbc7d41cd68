"""PushT from pixels, through one pipeline: record a script, train from a DataLoader, evaluate, and export.

python examples/pusht_pixels.py [FOLDER]

The policy sees the last two images and the agent's position. Two choices let it learn in minutes on a CPU:
its keypoints are taught from the T's recorded corners, and it chooses its actions in the frame of the T.
It needs what examples/pusht.py needs.
"""

import sys
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

import gymbal
from gymbal import transforms as T

if __package__:
    from examples.pusht import AGENT, BLOCK, CHUNK, GOAL, GOAL_TURN, WORLDS, coverage, pusht, script
else:
    from pusht import AGENT, BLOCK, CHUNK, GOAL, GOAL_TURN, WORLDS, coverage, pusht, script

PIXELS = "observation.pixels"
SIDE, CROP, FRAMES, BATCH = 64, 60, 2, 64
TABLE, STEM, TO_CENTRE, REACH = 512, 120, 45, 30  # lengths in the simulator's units


class WithCorners(gymnasium.ObservationWrapper):
    """PushT with images, and with the two outer corners of the T's bar, for the script and as labels."""

    def __init__(self, steps: int) -> None:
        settings = {"obs_type": "pixels_agent_pos", "observation_width": SIDE, "observation_height": SIDE}
        super().__init__(gymnasium.make("gym_pusht:gym_pusht/PushT-v0", steps, **settings))
        corners = gymnasium.spaces.Box(-np.inf, np.inf, (4,), np.float64)
        self.observation_space = gymnasium.spaces.Dict(
            {**self.observation_space, "environment_state": corners}
        )

    def observation(self, observation: dict) -> dict:
        corners = [self.unwrapped.block.local_to_world((x, 0)) for x in (-60, 60)]
        return observation | {"environment_state": np.ravel(corners)}


def turn(points: Tensor, by: Tensor) -> Tensor:
    """Points `[batch, n, 2]`, turned by the angle whose cosine and sine are `by`."""
    (x, y), (cosine, sine) = points.unbind(-1), by.unbind(-1)
    return torch.stack([x * cosine - y * sine, x * sine + y * cosine], dim=-1)


class Policy(nn.Module):
    """A network from a stack of images and the agent's position to a chunk of offsets from the agent."""

    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.heatmaps = nn.Sequential(
            *(nn.Conv2d(3 * FRAMES, 16, 4, stride=2, padding=1), nn.ReLU()),
            *(nn.Conv2d(16, 32, 4, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3, padding=2, dilation=2), nn.BatchNorm2d(32), nn.ReLU()),
            nn.Conv2d(32, 3, 1),
        )
        cells = torch.arange(CROP // 4) * 4 * TABLE / SIDE
        self.register_buffer("cells", torch.cartesian_prod(cells, cells).flip(1))
        self.head = nn.Sequential(
            *(nn.Linear(6, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()),
            *(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, CHUNK * 2)),
        )

    def keypoints(self, pixels: Tensor) -> Tensor:
        """The T's top and foot, by spatial softmax. They are offsets from the agent, which no crop moves."""
        keypoints = self.heatmaps(1 - pixels.flatten(1, 2)).flatten(2).softmax(-1) @ self.cells
        return keypoints[:, :2] - keypoints[:, 2:]

    def choose(self, keypoints: Tensor, agent: Tensor) -> Tensor:
        top, foot = keypoints.split(1, dim=1)
        down = nn.functional.normalize(foot - top, dim=-1)
        centre = (top + foot) / 2 + (TO_CENTRE - STEM / 2) * down
        to_goal = torch.tensor([GOAL.real, GOAL.imag]).float() - agent[:, None] - centre
        goal_turn = torch.tensor([GOAL_TURN.real, GOAL_TURN.imag]).float().expand_as(down)
        near_goal = to_goal / (to_goal.norm(dim=-1, keepdim=True) + 40)
        features = torch.cat([centre / 40, 2 * near_goal, 2 * goal_turn], dim=1)
        in_t_frame = turn(features, down * torch.tensor([1, -1]))
        return turn(self.head(in_t_frame.flatten(1)).reshape(-1, CHUNK, 2), down)

    def forward(self, pixels: Tensor, agent: Tensor) -> Tensor:
        return self.choose(self.keypoints(pixels), agent)

    @torch.no_grad()
    def act(self, step: gymbal.Step) -> np.ndarray:
        return self(
            *(torch.tensor(step.observation[name]).float() for name in ("pixels", "agent_pos"))
        ).numpy()


def fit(data: gymbal.Dataset, updates: int, workers: int) -> Policy:
    policy = Policy().to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(policy.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, updates, pct_start=0.1)
    sampler = torch.utils.data.RandomSampler(data, num_samples=updates * BATCH)
    for batch in torch.utils.data.DataLoader(data, BATCH, sampler=sampler, num_workers=workers):
        agent, (left, right) = batch[AGENT].float(), batch[BLOCK].float().reshape(-1, 2, 2).split(1, dim=1)
        top = (left + right) / 2 - agent[:, None]
        labels = torch.cat([top, top + turn(right - left, torch.tensor([0, 1]))], dim=1)
        keypoints = policy.keypoints(batch[PIXELS])
        # Without `detach`, the keypoints would learn to copy the agent's last motion.
        errors = (policy.choose(keypoints.detach(), agent) - batch["action"]).norm(dim=-1)
        loss = (errors * ~batch["action_is_pad"]).mean() + (keypoints - labels).norm(dim=-1).mean() / REACH
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return policy.eval()


def main(
    folder: str = "out/pusht_pixels",
    demonstrations: int = 300,
    updates: int = 3000,
    trials: int = 50,
    steps: int = 300,
    workers: int = 1,
) -> dict[str, float]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dataset, bare, robot = (Path(folder, name) for name in ("dataset", "policy.onnx", "robot.onnx"))

    # The script's later steps are small corrections, so many short demonstrations teach more.
    short = gymbal.make(lambda: WithCorners(min(steps, 80)), min(demonstrations, WORLDS))
    with gymbal.Record(short, dataset, task="Push the T", video=False) as env:
        gymbal.evaluate(env, script, demonstrations, seed=0)

    stages = [
        T.Clip("action"),
        T.Relative("action", to=AGENT),
        T.Scale("action", 1 / REACH),
        T.Stack(PIXELS, FRAMES),
        T.RandomCrop(PIXELS, CROP),
        T.ChannelsFirst(PIXELS),
        T.Scale(PIXELS, 1 / 255),
    ]
    spaces = {"observation": env.spec.observation_space, "action": env.spec.action_space}
    pipeline = gymbal.Pipeline(stages, spaces)
    pipeline.save(Path(folder, "pipeline.safetensors"))
    keys = ["observation", "action"]
    with gymbal.Dataset(dataset, keys=keys, chunk=CHUNK, pipeline=pipeline, training=True, seed=0) as data:
        policy = fit(data, updates, workers)

    chunked = gymbal.Chunked(gymbal.make(lambda: WithCorners(steps), trials), CHUNK, pipeline)
    scores = {"script": coverage(pusht(trials, steps), script), "policy": coverage(chunked, policy.act)}
    print(f"mean coverage in {trials} new episodes:", *(f"{name} {x:.3f}" for name, x in scores.items()))

    with warnings.catch_warnings(action="ignore"):  # the tracer is deprecated, but dynamo needs onnxscript
        torch.onnx.export(
            policy,
            (torch.zeros(1, FRAMES, 3, CROP, CROP), torch.zeros(1, 2)),
            bare,
            input_names=[PIXELS, AGENT],
            output_names=["action"],
            dynamic_axes={name: {0: "batch"} for name in (PIXELS, AGENT, "action")},
            dynamo=False,
        )
    gymbal.to_onnx(pipeline, robot, policy=bare)
    print(f"{robot} takes raw images and positions, and gives raw commands")
    return scores


if __name__ == "__main__":
    main(*sys.argv[1:2])
