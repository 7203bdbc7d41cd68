"""Recordings in the hands of real LeRobot. `make test-lerobot` runs these."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

import gymbal
from gymbal.testing import Nim
from tests.datasets.folders import Cameras, picture, record
from tests.toys import Echo

pytestmark = pytest.mark.slow

CAMERAS = {
    "images.top": (64, 96, 3),
    "images.odd": (65, 67, 3),
    "images.wrist": (32, 48, 3),
    "image": (7, 7, 3),
}
MATRICES = {"grid": (5, 4, 3), "depth": (40, 40)}


@pytest.fixture(autouse=True)
def _lerobot(tmp_path, monkeypatch):
    pytest.importorskip("lerobot", reason="LeRobot is absent")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


def load(folder, **options):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    return LeRobotDataset("local/set", Path(folder).absolute(), video_backend="pyav", **options)


def cameras(fps=10, **more):
    return record(gymbal.make(partial(Cameras, 5, **CAMERAS, **more)), episodes=4, task="look", fps=fps)


def require_episodes(folder, numbers):
    """Both libraries find these episodes of `Cameras` in the folder, and their statistics."""
    theirs, ours = load(folder), list(gymbal.read_episodes(folder))
    assert (theirs.num_episodes, len(theirs)) == (len(numbers), 5 * len(numbers))
    states = np.array([[number, time] for number in numbers for time in range(5)])
    np.testing.assert_array_equal(np.concatenate([episode["observation.state"] for episode in ours]), states)
    for item, (number, time) in zip((theirs[i] for i in range(len(theirs))), states.tolist(), strict=True):
        assert (item["task"], item["observation.state"].tolist()) == ("look", [number, time])
        for name in CAMERAS:
            pixels = 255 * item[f"observation.{name}"].permute(1, 2, 0).numpy()
            error = np.abs(pixels - picture(CAMERAS[name], number, time)).mean()
            assert error < (3 if min(CAMERAS[name][:2]) >= 64 else 1e-4)
    stats = theirs.meta.stats
    assert stats.keys() == theirs.features.keys()
    np.testing.assert_allclose(stats["observation.state"]["mean"], states.mean(axis=0), 1e-6)
    np.testing.assert_allclose(stats["observation.state"]["std"], states.std(axis=0), 1e-5, 1e-6)
    assert stats["action"].keys() >= {"q01", "q99"}
    for name in CAMERAS:
        assert 255 * stats[f"observation.{name}"]["mean"][0].item() == pytest.approx(40, abs=0.1)


@pytest.mark.parametrize("fps", [10, 125 / 3])
def test_it_opens_a_recording(fps):
    require_episodes(cameras(fps, **MATRICES), range(4))
    theirs = load("set", delta_timestamps={"action": [0, 1 / fps, 2 / fps]})
    for number, episode in enumerate(gymbal.read_episodes("set", chunk=3)):
        item = theirs[5 * number + 3]
        for key in episode.keys() - {"reward", *theirs.meta.camera_keys}:
            np.testing.assert_array_equal(item[key].squeeze(), episode[key][3].squeeze(), key)


@pytest.mark.parametrize("source", [lambda: gymbal.make(Echo, 3), lambda: gymbal.make(Nim(3))])
def test_it_opens_nests_and_games(source):
    item = load(record(source()))[0]
    for key, x in next(gymbal.read_episodes("set")).items():
        np.testing.assert_array_equal(
            item["next.reward" if key == "reward" else key].squeeze(), x[0].squeeze(), key
        )


def test_its_split_and_delete_keep_the_frames_and_the_statistics():
    from lerobot.datasets.dataset_tools import delete_episodes, split_dataset

    split_dataset(load(cameras()), {"train": [0, 1, 3], "test": [2]}, "parts")
    delete_episodes(load("set"), [0, 2], "rest")
    for folder, numbers in {"parts/train": [0, 1, 3], "parts/test": [2], "rest": [1, 3]}.items():
        require_episodes(folder, numbers)


@pytest.mark.parametrize("more", [{}, MATRICES])
def test_it_resumes_a_recording(more):
    from lerobot.datasets.dataset_tools import delete_episodes
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    cameras(**more)
    resumed = LeRobotDataset.resume("local/set", "set")
    for time in range(5):
        frame = {f"observation.{name}": picture(shape, 4, time) for name, shape in (CAMERAS | more).items()}
        frame |= {"observation.state": np.float32([4, time]), "action": np.float32([0])}
        frame |= {f"next.{name}": np.array([False]) for name in ("terminated", "unfinished")}
        frame |= {f"next.{name}": np.array([time == 4]) for name in ("truncated", "done")}
        resumed.add_frame(frame | {"next.reward": np.float32([1]), "task": "look"})
    resumed.save_episode(parallel_encoding=False)
    resumed.finalize()
    require_episodes("set", range(5))
    if not more:  # it cannot delete from a dataset with a matrix, not even from its own
        delete_episodes(load("set"), [1, 2], "rest")
        require_episodes("rest", [0, 3, 4])


def test_it_opens_the_first_releases_recording():
    item = load(Path(__file__).parent / "fixtures/lerobot_pictures")[6]
    assert (item["observation.state"].tolist(), item["observation.top"].shape) == ([1, 2], (3, 64, 96))
