"""Datasets that are written without gymbal, and a simulator with cameras."""

import json
import os
import shutil
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import gymbal

FORMATS = ("lerobot", "minari")


def lerobot(episodes, version="v3.0", folder="set", **changes):
    """`episodes` are dicts of arrays. A v3 file has two, in row groups of 3 frames that cut across them."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def write(name, table):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, folder / name, row_group_size=3 if len(table) < 100 else None)

    folder, lengths = Path(folder), [len(episode["action"]) for episode in episodes]
    tables = [
        pa.table({key: x.tolist() for key, x in episode.items()} | {"episode_index": [number] * length})
        for number, (episode, length) in enumerate(zip(episodes, lengths, strict=True))
    ]
    features = {key: {"dtype": x.dtype.name, "shape": x.shape[1:] or [1]} for key, x in episodes[0].items()}
    features["observation.images.top"] = {"dtype": "video", "shape": [48, 64, 3]}
    info = {
        "codebase_version": version,
        "total_episodes": len(episodes),
        "chunks_size": 2,
        "features": features,
    }
    listing = [{"episode_index": number, "length": length} for number, length in enumerate(lengths)]
    (folder / "meta").mkdir(parents=True)
    if version.startswith("v2"):
        info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        for number, table in enumerate(tables):
            write(info["data_path"].format(episode_chunk=number // 2, episode_index=number), table)
        (folder / "meta/episodes.jsonl").write_text("".join(json.dumps(line) + "\n" for line in listing))
    else:
        info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        for number in range(0, len(tables), 2):
            write(
                f"data/chunk-000/file-{number // 2:03}.parquet", pa.concat_tables(tables[number : number + 2])
            )
        listing = [
            line | {"data/chunk_index": 0, "data/file_index": n // 2} for n, line in enumerate(listing)
        ]
        write("meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(listing))
    (folder / "meta/info.json").write_text(json.dumps(info | changes))
    return folder


def ramps(*lengths):
    """Episodes whose state is (100 x episode + time, -time), and whose action is 10 more."""
    states = [np.c_[100.0 * n + np.arange(length), -np.arange(length)] for n, length in enumerate(lengths)]
    return [{"observation.state": x, "action": x + 10, "next.reward": x[:, 1]} for x in states]


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def record(env, folder="set", episodes=3, **options):
    with gymbal.Record(env, folder, **options) as recorder:
        gymbal.evaluate(recorder, gymbal.random_policy(env.spec, 0), episodes, seed=0)
    return folder


class Cameras(gymnasium.Env):
    """Each picture is red by 20 for each step, and green in its upper half by 50 for each episode."""

    def __init__(self, length=4, **shapes):
        self.shapes, self.length, self.episode = shapes or {"top": (32, 48, 3)}, length, -1
        cameras = {name: spaces.Box(0, 255, shape, np.uint8) for name, shape in self.shapes.items()}
        self.observation_space = spaces.Dict(cameras | {"state": spaces.Box(0, np.inf, (2,))})
        self.action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self._observe(), {}

    def step(self, action):
        self.time += 1
        return self._observe(), 1.0, False, self.time == self.length, {}

    def _observe(self):
        seen = {name: picture(shape, self.episode, self.time) for name, shape in self.shapes.items()}
        return seen | {"state": np.float32([self.episode, self.time])}


def picture(shape, episode, time):
    if shape[0] == 3:
        return picture((*shape[1:], 3), episode, time).transpose(2, 0, 1)
    if shape[2:] != (3,):
        return np.random.default_rng([episode, time]).integers(0, 256, shape, np.uint8)
    pixels = np.zeros(shape, np.uint8)
    pixels[..., 0], pixels[: shape[0] // 2, :, 1] = 20 * time % 256, 50 * episode % 256
    return pixels


def demonstration(number, length=4, **shapes):
    """An episode of `Cameras` for a `DatasetWriter`, with its last observation."""
    times = range(length + 1)
    seen = {
        name: np.array([picture(shape, number, time) for time in times]) for name, shape in shapes.items()
    }
    seen["state"] = np.float32([[number, time] for time in times])
    return {f"observation.{name}": x for name, x in seen.items()} | {"action": np.float32(times[1:])[:, None]}


def states_of_a_kill(write, monkeypatch, folder="set"):
    """Copies of a folder as it is before and after each file that `write` renames, and when it is done."""
    copies, replace = {}, os.replace

    def keep():
        paths = [path for path in Path(folder).rglob("*") if path.is_file() and ".draft" not in path.parts]
        if (state := frozenset((path, path.read_bytes()) for path in paths)) not in copies:
            copies[state] = shutil.copytree(folder, f"killed-{len(copies)}")

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *paths: (keep(), replace(*paths), keep()))
        write()
    keep()
    return list(copies.values())
