"""python -m benchmarks.shuffled [FOLDER]: shuffled samples from `Dataset`, beside `LeRobotDataset`.

LeRobot writes the datasets, with its default AV1 and with H.264. They are kept if a folder is given.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from lerobot.configs.video import RGBEncoderConfig
from lerobot.datasets.lerobot_dataset import LeRobotDataset

import gymbal

FPS, CHUNK, WIDTH, BATCH, ROUNDS = 30, 16, 14, 16, 5
SHAPE = (480, 640, 3)
CAMERAS = ("observation.images.top", "observation.images.wrist")


def write(folder: Path, codec: str | None, episodes: int, length: int) -> None:
    """The cameras pan over a scene with detail at three scales."""
    cameras, rng = CAMERAS if codec else (), np.random.default_rng(0)
    vector = {"dtype": "float32", "shape": (WIDTH,), "names": None}
    features = {"observation.state": vector, "action": vector}
    features |= {
        key: {"dtype": "video", "shape": SHAPE, "names": ["height", "width", "channels"]} for key in cameras
    }
    options = {"rgb_encoder": RGBEncoderConfig(vcodec=codec), "streaming_encoding": True} if codec else {}
    data = LeRobotDataset.create("local/set", FPS, features, folder, encoder_drop_on_full=False, **options)
    layers = [
        rng.integers(0, peak, (960 // side, 960 // side, 3), np.uint8).repeat(side, 0).repeat(side, 1)
        for side, peak in ((96, 180), (16, 50), (4, 16))
    ]
    scene = np.sum(layers, axis=0, dtype=np.uint8)
    for _ in range(episodes):
        for step in range(length):
            state, action = rng.standard_normal((2, WIDTH), np.float32)
            images = {
                key: scene[200 * n + step :, 3 * step :][:480, :640].copy() for n, key in enumerate(cameras)
            }
            data.add_frame({"observation.state": state, "action": action, "task": "Stack the cups"} | images)
        data.save_episode()
    data.finalize()


def measure(data: object, order: list[int], batch: int | None) -> np.ndarray:
    """The seconds for a sample, by the clock and of the processor."""
    began = time.perf_counter(), time.process_time()
    for _ in (
        torch.utils.data.DataLoader(data, batch, sampler=order) if batch else map(data.__getitem__, order)
    ):
        pass
    return np.subtract((time.perf_counter(), time.process_time()), began) / len(order)


def compare(folder: Path, samples: int) -> None:
    """LeRobot gives uint8 too, which is faster than its default of floats."""
    options = {"delta_timestamps": {"action": [step / FPS for step in range(CHUNK)]}, "return_uint8": True}
    readers = {"gymbal": gymbal.Dataset(folder, chunk=CHUNK)}
    for backend in ("torchcodec", "pyav") if readers["gymbal"].videos else ("pyav",):
        readers[backend] = LeRobotDataset("local/set", folder, video_backend=backend, **options)
    rng = np.random.default_rng(0)
    for batch in (None, BATCH):
        orders = [rng.permutation(len(readers["gymbal"]))[:samples].tolist() for _ in range(ROUNDS)]
        times = np.min(
            [[measure(data, order, batch) for data in readers.values()] for order in orders], axis=0
        )
        for name, (clock, processor) in zip(list(readers)[1:], times[1:], strict=True):
            print(
                f"{folder.name:10} {'DataLoader' if batch else 'data[i]':10} {1e6 * times[0, 0]:7.0f} µs, "
                f"LeRobot with {name:10} {1e6 * clock:7.0f} µs: "
                f"{clock / times[0, 0]:5.2f}x, and {processor / times[0, 1]:5.2f}x by processor time"
            )


def main(root: Path) -> None:
    cases = {"states": (None, 40, 250, 320), "av1": ("libsvtav1", 2, 40, 32), "h264": ("h264", 2, 40, 32)}
    for name, (codec, episodes, length, _) in cases.items():
        if not (root / name).exists():
            write(root / name, codec, episodes, length)
    print(f"\nshuffled samples with a chunk of {CHUNK}, in one process; two cameras of {SHAPE}")
    for name, (*_, samples) in cases.items():
        compare(root / name, samples)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch).absolute())
