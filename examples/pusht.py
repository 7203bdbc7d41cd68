"""From demonstrations to the robot, on PushT: record a script, clone it, play it in chunks, and export it.

python examples/pusht.py [FOLDER]

It needs gym-pusht, pymunk<7, torch, and gymbal's extras `datasets` and `onnx`.
"""

import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import shapely
import torch

import gymbal
from gymbal import transforms as T

CHUNK, WORLDS = 4, 20
AGENT, BLOCK = "observation.agent_pos", "observation.environment_state"

# The script's geometry, as complex numbers in the frame of the T. The agent circles on RING, and from each
# of its points can push the T's nearest point. A push moves the centre of mass, and turns the T by SPIN.
TEE = shapely.Polygon([(-60, 0), (60, 0), (60, 30), (15, 30), (15, 120), (-15, 120), (-15, 30), (-60, 30)])
STOPS, CENTRE, GYRATION, AGENT_RADIUS = 72, 45j, 55, 15
_stops = shapely.line_interpolate_point(TEE.buffer(30).exterior, np.arange(STOPS) / STOPS, normalized=True)
RING, TOUCH = shapely.get_coordinates(shapely.shortest_line(_stops, TEE)).view(complex).reshape(-1, 2).T
INWARD = (TOUCH - RING) / abs(TOUCH - RING)
SPIN = ((TOUCH - CENTRE).conj() * INWARD).imag / GYRATION
GOAL_TURN = np.exp(1j * np.pi / 4)
GOAL = 256 + 256j + CENTRE * GOAL_TURN


def script(step: gymbal.Step) -> np.ndarray:
    """The expert: choose the best push, allowing for the distance to it, circle there, and push."""
    corners, agent = (step.observation[name].view(complex) for name in ("environment_state", "agent_pos"))
    origin, turn = (corners[:, :1] + corners[:, 1:2]) / 2, (corners[:, 1:2] - corners[:, :1]) / 120
    shift, spin = (GOAL - origin) / turn - CENTRE, GYRATION * np.angle(GOAL_TURN / turn)
    error = np.hypot(abs(shift), spin)
    gains = ((shift.conj() * INWARD).real + spin * SPIN) / np.hypot(1, SPIN) / error
    here = abs((agent - origin) / turn - (RING + TOUCH) / 2).argmin(axis=1, keepdims=True)
    ways = (np.arange(STOPS) - here + STOPS // 2) % STOPS - STOPS // 2
    best = (gains - np.sqrt(abs(ways) / STOPS / 2)).argmax(axis=1, keepdims=True)
    way = np.take_along_axis(ways, best, axis=1)
    push = TOUCH[best] + INWARD[best] * (np.minimum(0.6 * error + 2, 25) - AGENT_RADIUS)
    aim = np.where(abs(way) <= 1, push, RING[(here + way.clip(-5, 5)) % STOPS])
    return (origin + aim * turn).view(float).clip(0, 512)


class Clone(torch.nn.Module):
    """A network from the agent and the block to a chunk of actions."""

    def __init__(self, width: int = 256) -> None:
        super().__init__()
        sizes = [2 + 16, width, width, width]
        layers = [torch.nn.Linear(*pair) for pair in zip(sizes, [*sizes[1:], CHUNK * 2], strict=True)]
        self.net = torch.nn.Sequential(*[part for layer in layers for part in (layer, torch.nn.ReLU())][:-1])

    def forward(self, agent: torch.Tensor, block: torch.Tensor) -> torch.Tensor:
        return self.net(torch.cat([agent, block], dim=1)).reshape(-1, CHUNK, 2)

    @torch.no_grad()
    def act(self, step: gymbal.Step) -> np.ndarray:
        return self(*(torch.tensor(x).float() for x in step.observation.values())).numpy()


def pusht(worlds: int, steps: int) -> gymbal.Env:
    settings = {"obs_type": "environment_state_agent_pos", "max_episode_steps": steps}
    return gymbal.make("gym_pusht:gym_pusht/PushT-v0", worlds, env_kwargs=settings)


def fit(dataset: Path, pipeline: gymbal.Pipeline, updates: int) -> Clone:
    episodes = [pipeline.replay(episode) for episode in gymbal.read_episodes(dataset, chunk=CHUNK)]
    agent, block, action, is_pad = (
        torch.tensor(np.concatenate([episode[key] for episode in episodes])).float()
        for key in (AGENT, BLOCK, "action", "action_is_pad")
    )
    clone = Clone()
    optimizer = torch.optim.Adam(clone.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, updates, pct_start=0.1)
    for _ in range(updates):
        rows = torch.randint(len(action), (256,))
        # The absolute error takes one of two ways round the T, where the squared one would take their mean.
        errors = (clone(agent[rows], block[rows]) - action[rows]).abs()
        optimizer.zero_grad()
        (errors * (1 - is_pad[rows, :, None])).mean().backward()
        optimizer.step()
        schedule.step()
    return clone.eval()


def coverage(env: gymbal.Env, policy: Callable[[gymbal.Step], np.ndarray]) -> float:
    """How much of the goal the T covers at the end, over one episode of each world."""
    with env:
        step, covered = env.reset(seed=1), np.zeros(env.spec.rows)
        while not step.world_done.all():
            step = env.step(policy(step))
            covered[step.valid] = step.info["coverage"][step.valid]
    return float(covered.mean())


def main(
    folder: str = "out/pusht",
    demonstrations: int = 3000,
    updates: int = 40_000,
    trials: int = 100,
    steps: int = 300,
) -> dict[str, float]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dataset, policy, robot = (Path(folder, name) for name in ("dataset", "policy.onnx", "robot.onnx"))

    with gymbal.Record(pusht(min(demonstrations, WORLDS), steps), dataset, task="Push the T") as env:
        gymbal.evaluate(env, script, demonstrations, seed=0)

    # The statistics are those of what Normalize will see: chunks of offsets from the agent.
    relative = T.Relative("action", to=AGENT)
    stats = gymbal.compute_stats(dataset, [relative], chunk=CHUNK)
    spaces = {"observation": env.spec.observation_space, "action": env.spec.action_space}
    pipeline = gymbal.Pipeline([T.Clip("action"), relative, T.Normalize(list(spaces), stats)], spaces)
    pipeline.save(Path(folder, "pipeline.safetensors"))
    clone = fit(dataset, pipeline, updates)

    scores = {
        "script": coverage(pusht(trials, steps), script),
        "clone": coverage(gymbal.Chunked(pusht(trials, steps), CHUNK, pipeline), clone.act),
    }
    print(
        f"mean coverage in {trials} new episodes: script {scores['script']:.3f}, clone {scores['clone']:.3f}"
    )

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # dynamo needs onnxscript
        torch.onnx.export(
            clone,
            (torch.zeros(1, 2), torch.zeros(1, 16)),
            policy,
            input_names=[AGENT, BLOCK],
            output_names=["action"],
            dynamic_axes={name: {0: "batch"} for name in (AGENT, BLOCK, "action")},
            dynamo=False,
        )
    gymbal.to_onnx(pipeline, robot, policy=policy)

    # The robot needs only this: ONNX Runtime, from raw readings to raw commands.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    session, episode = onnxruntime.InferenceSession(robot), next(gymbal.read_episodes(dataset))
    readings = {key: episode[key] for key in (AGENT, BLOCK)}
    (commands,) = session.run(["action"], readings)

    with torch.no_grad():
        predicted = clone(*(torch.tensor(x).float() for x in pipeline(readings).values())).numpy()
    gap = float(abs(commands - pipeline.inverse({"action": predicted}, given=readings)["action"]).max())
    print(f"{robot} is within {gap:.1g} pixels of torch and the pipeline")
    return scores | {"gap": gap}


if __name__ == "__main__":
    main(*sys.argv[1:2])
