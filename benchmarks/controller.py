"""A Controller: a call without inference, the slowest calls of a 30 Hz loop with cameras, and its memory."""

import gc
import sys
import time
from itertools import repeat

import numpy as np
from gymnasium.spaces import Box

import gymbal
from benchmarks.contest import SECONDS, report
from gymbal import transforms as T
from gymbal.cli.timing import Runner, measure_rates

WIDTH, RATE, STATE, CAMERAS = 14, 30, "observation.state", "observation.images"
JOINTS = dict.fromkeys([STATE, "action"], Box(-9, 9, (WIDTH,)))


def _normalize() -> T.Normalize:
    return T.Normalize(
        list(JOINTS), {key: {"mean": np.ones(WIDTH), "std": np.full(WIDTH, 2)} for key in JOINTS}
    )


def main(rounds: int) -> None:
    call_without_inference(rounds)
    memory()
    cameras()


def call_without_inference(rounds: int) -> None:
    pipeline, state = gymbal.Pipeline([_normalize()], JOINTS), np.ones(WIDTH, np.float32)
    stream, chunk = pipeline.stream(), np.zeros((10**6, WIDTH), np.float32)  # so that calls need no inference
    with (
        gymbal.Controller(pipeline, lambda _: chunk) as plain,
        gymbal.Controller(pipeline, lambda _: chunk, max_change=0.1) as limited,
    ):
        ticks = {
            "a stream, forward and back": lambda _: (
                stream({STATE: state}),
                stream.inverse({"action": state}),
            ),
            "Controller": lambda _: plain({STATE: state}),
            "Controller with max_change": lambda _: limited({STATE: state}),
        }
        for tick in ticks.values():
            tick(None)
        runners = {name: Runner(tick, repeat(None), 1) for name, tick in ticks.items()}
        report(
            f"a stream of {WIDTH} joints, beside calls without inference",
            measure_rates(runners, rounds, SECONDS),
        )


def memory(calls: int = 10**6) -> None:
    pipeline = gymbal.Pipeline([_normalize(), T.Stack(STATE, 2)], JOINTS)
    chunk, sensors, blocks = np.zeros((200, WIDTH), np.float32), {STATE: np.ones(WIDTH, np.float32)}, []
    with gymbal.Controller(pipeline, lambda _: chunk, execute=100, ensemble=0.01, max_change=0.1) as robot:
        for count in (10**4, calls):
            for _ in range(count):
                robot(sensors)
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    print(f"\n{calls:,} calls: {blocks[1] - blocks[0]:+} blocks of memory")


def cameras(calls: int = 600) -> None:
    import torch

    rng, chunk, times = np.random.default_rng(0), 50, []
    pictures = {f"{CAMERAS}.{name}": rng.integers(256, size=(480, 640, 3), dtype=np.uint8) for name in "ab"}
    spaces = JOINTS | dict.fromkeys(pictures, Box(0, 255, (480, 640, 3), np.uint8))
    pipeline = gymbal.Pipeline([T.FloatImage(CAMERAS), _normalize(), T.Stack("observation", 2)], spaces)
    layers = [(torch.nn.Conv2d(ins, 32, 3, 2), torch.nn.ReLU()) for ins in (6, 32, 32, 32)]
    head = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(32, chunk * WIDTH)
    net = torch.nn.Sequential(*(layer for pair in layers for layer in pair), *head)

    @torch.inference_mode()
    def policy(sample: dict) -> torch.Tensor:
        views = torch.stack([torch.from_numpy(sample[key]).flatten(0, 1) for key in pictures])
        return net(views).mean(0).reshape(chunk, WIDTH)

    sensors = pictures | {STATE: np.ones(WIDTH, np.float32)}
    with gymbal.Controller(pipeline, policy, ensemble=0.01, asynchronous=True, max_change=0.1) as robot:
        robot(sensors)
        began = time.perf_counter()
        for call in range(1, calls + 1):
            time.sleep(max(began + call / RATE - time.perf_counter(), 0))
            start = time.perf_counter()
            robot(sensors)
            times.append(1000 * (time.perf_counter() - start))
        summary = robot.summary()
    median, slowest = np.percentile(times, [50, 99.9])
    print(
        f"\n{calls} calls at {RATE} Hz with two 480 x 640 cameras: median {median:.2f} ms, 99.9th percentile "
        f"{slowest:.2f} ms, while a torch policy takes {1000 * summary['mean_latency']:.0f} ms"
    )
