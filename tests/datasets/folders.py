"""Datasets that are written without gymbal, and a simulator with cameras."""

import json
import os
import shutil
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import gymbal

FIXTURES = Path(__file__).parent / "fixtures"
FORMATS = ("lerobot", "minari")
TASKS = ("pick the cube", "posez-le là \x1b[2J", "pick the bowl")


def numpy_stats(values):
    values = np.asarray(values, np.float64)
    moments = {name: getattr(values, name)(axis=0) for name in ("mean", "std", "min", "max")}
    quantiles = {f"q{n:02}": np.quantile(values, n / 100, axis=0) for n in (1, 10, 50, 90, 99)}
    return moments | quantiles | {"count": np.array([len(values)])}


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


def grey(episode, time):
    """The level of the pictures that `filmed` writes. Each frame's is at least 8 from any other's."""
    return 20 + 8 * (9 * episode + time)


def write_video(path, levels, codec="libx264", shape=(32, 48), **options):
    """Ten frames a second, with few key frames, and in H.264 stored out of their order."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as file:
        settings = {"g": "6", "crf": "5"} | (
            {"x264-params": "b-adapt=0:scenecut=0"} if codec == "libx264" else {}
        )
        stream = file.add_stream(codec, 10, settings)
        stream.height, stream.width = shape
        for level in levels:
            frame = av.VideoFrame.from_ndarray(np.full((*shape, 3), level, np.uint8), format="rgb24")
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))


def filmed(version="v3.0", lengths=(9, 4, 7), folder="set", codec="libx264", cameras=("top",), **options):
    """`ramps` with timestamps, a task for each episode, and videos. In v3 all episodes share one."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    episodes = ramps(*lengths)
    for number, (episode, length) in enumerate(zip(episodes, lengths, strict=True)):
        episode |= {"timestamp": np.float32(np.arange(length) / 10), "task_index": np.full(length, number)}
    folder = lerobot(episodes, version, folder, fps=10)
    info, keys = (
        json.loads((folder / "meta/info.json").read_text()),
        [f"observation.images.{x}" for x in cameras],
    )
    shape = options.get("shape", (32, 48))
    info["features"] |= {key: {"dtype": "video", "shape": [*shape, 3]} for key in keys}
    levels = [[grey(number % 3, time) for time in range(length)] for number, length in enumerate(lengths)]
    tasks = [{"task_index": number, "task": TASKS[number % 3]} for number in range(len(lengths))]
    if version.startswith("v2"):
        info["video_path"] = "videos/{video_key}/{episode_index}.mp4"
        files = dict(enumerate(levels))
        (folder / "meta/tasks.jsonl").write_text("".join(json.dumps(line) + "\n" for line in tasks))
    else:
        info["video_path"] = "videos/{video_key}/{file_index}.mp4"
        files, edges = {0: np.concatenate(levels)}, np.cumsum([0, *lengths]) / 10
        pq.write_table(pa.Table.from_pylist(tasks), folder / "meta/tasks.parquet")
        places = {"chunk_index": 0 * edges[1:], "file_index": 0 * edges[1:]}
        places |= {"from_timestamp": edges[:-1], "to_timestamp": edges[1:]}
        columns = {f"videos/{key}/{name}": x for key in keys for name, x in places.items()}
        rewrite(folder / "meta/episodes/chunk-000/file-000.parquet", **columns)
    for key in keys:
        for number, part in files.items():
            write_video(folder / f"videos/{key}/{number}.mp4", part, codec, **options)
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def rewrite(path, **columns):
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pq.read_table(path).to_pydict() | columns
    pq.write_table(pa.table({name: x for name, x in table.items() if x is not None}), path)


def require_frames(data, episodes):
    """In shuffled order, each frame of `data` is that of `episodes`, in dtype too."""
    places = [
        (episode, time)
        for episode, length in zip(episodes, data.lengths, strict=True)
        for time in range(length)
    ]
    assert len(data) == len(places)
    for index in np.random.default_rng(0).permutation(len(places)):
        (episode, time), sample = places[index], data[index]
        assert sample.keys() == episode.keys()
        for key, x in episode.items():
            np.testing.assert_array_equal(sample[key], x[time], err_msg=key, strict=True)
