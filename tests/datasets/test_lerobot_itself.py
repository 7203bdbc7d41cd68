"""Recordings in the hands of real LeRobot. `make test-lerobot` runs these."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

import gymbal
from gymbal.datasets.lerobot.extras import Extras
from gymbal.testing import Nim
from tests.datasets.folders import Cameras, demonstration, picture, record, states_of_a_kill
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


def write(folder, numbers, **options):
    with gymbal.DatasetWriter(folder, fps=10, **options) as writer:
        for number in numbers:
            writer.add(demonstration(number, 5, **CAMERAS), "look", seed=number)
    return folder


def add_episode(theirs, number, shapes=CAMERAS):
    """Add an episode of `Cameras` with LeRobot's own writer."""
    for time in range(5):
        frame = {f"observation.{name}": picture(shape, number, time) for name, shape in shapes.items()}
        frame |= {"observation.state": np.float32([number, time]), "action": np.float32([0])}
        frame |= {f"next.{name}": np.array([False]) for name in ("terminated", "unfinished")}
        frame |= {f"next.{name}": np.array([time == 4]) for name in ("truncated", "done")}
        frame["next.reward"] = np.float32([1])
        theirs.add_frame({name: x for name, x in frame.items() if name in theirs.features} | {"task": "look"})
    theirs.save_episode(parallel_encoding=False)
    theirs.finalize()


def require_episodes(folder, numbers, shapes=CAMERAS):
    """Both libraries find these episodes of `Cameras` in the folder, and their statistics."""
    theirs, ours = load(folder), list(gymbal.read_episodes(folder))
    assert (theirs.num_episodes, len(theirs)) == (len(numbers), 5 * len(numbers))
    states = np.array([[number, time] for number in numbers for time in range(5)])
    np.testing.assert_array_equal(np.concatenate([episode["observation.state"] for episode in ours]), states)
    for item, (number, time) in zip((theirs[i] for i in range(len(theirs))), states.tolist(), strict=True):
        assert (item["task"], item["observation.state"].tolist()) == ("look", [number, time])
        for name in shapes:
            pixels = 255 * item[f"observation.{name}"].permute(1, 2, 0).numpy()
            error = np.abs(pixels - picture(CAMERAS[name], number, time)).mean()
            assert error < (3 if min(CAMERAS[name][:2]) >= 64 else 1e-4)
    stats = theirs.meta.stats
    assert stats.keys() == theirs.features.keys()
    np.testing.assert_allclose(stats["observation.state"]["mean"], states.mean(axis=0), 1e-6)
    np.testing.assert_allclose(stats["observation.state"]["std"], states.std(axis=0), 1e-5, 1e-6)
    assert stats["action"].keys() >= {"q01", "q99"}
    for name in shapes:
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
    add_episode(LeRobotDataset.resume("local/set", "set"), 4, CAMERAS | more)
    require_episodes("set", range(5))
    assert [Extras(Path("set")).last(number) is None for number in range(5)] == [False] * 4 + [True]
    if not more:  # it cannot delete from a dataset with a matrix, not even from its own
        delete_episodes(load("set"), [1, 2], "rest")
        require_episodes("rest", [0, 3, 4])


def test_it_merges_what_was_written_and_appended_and_gymbal_appends_to_the_result():
    from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets

    write(write("first", [0, 1]), [2], append=True)
    merge_datasets([load("first"), load(write("second", [3]))], "local/set", "merged")
    require_episodes(write("merged", [4], append=True), range(5))
    assert [Extras(Path("merged")).seed(number) for number in range(5)] == [None] * 4 + [4]
    delete_episodes(load("merged"), [1], "rest")
    require_episodes("rest", [0, 2, 3, 4])


def test_gymbal_appends_to_its_dataset_in_av1_which_it_then_resumes_and_merges():
    from lerobot.datasets.dataset_tools import merge_datasets
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    shapes, sides = {"images.top": (64, 96, 3), "image": (7, 7, 3)}, ["height", "width", "channels"]
    features = {
        f"observation.{name}": {
            "dtype": "video" if "top" in name else "image",
            "shape": shape,
            "names": sides,
        }
        for name, shape in shapes.items()
    }
    for name, width in (("observation.state", 2), ("action", 1)):
        features[name] = {"dtype": "float32", "shape": (width,), "names": None}
    add_episode(LeRobotDataset.create("local/set", 10, features, Path("set").absolute()), 0, shapes)
    with gymbal.DatasetWriter("set", append=True) as writer:
        writer.add(demonstration(1, 5, **shapes), "look")
    add_episode(LeRobotDataset.resume("local/set", "set"), 2, shapes)
    merge_datasets([load("set"), load("set")], "local/set", "twice")
    require_episodes("twice", [0, 1, 2] * 2, shapes)


def test_it_opens_and_resumes_what_a_kill_at_any_moment_leaves(monkeypatch):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    write("set", [0])
    counts = set()
    for folder in states_of_a_kill(lambda: write("set", [1], append=True), monkeypatch):
        counts.add(count := load(folder).num_episodes)
        require_episodes(folder, range(count))
        add_episode(LeRobotDataset.resume("local/set", folder), 3)
        require_episodes(folder, [*range(count), 3])
    assert counts == {1, 2}


def test_it_sees_exact_cameras_text_and_the_task_of_each_frame():
    from lerobot.utils.feature_utils import dataset_to_policy_features

    episode = demonstration(1, 2, pixels=(96, 96, 3)) | {"observation.goal": ["a", "b", "c"]}
    with gymbal.DatasetWriter("set", video=False) as writer:
        writer.add(episode, "push")
        writer.add(episode | {"task": ["reach", "push"]})
    theirs = load("set")
    camera = dataset_to_policy_features(theirs.features)["observation.pixels"]
    assert (camera.type.name, camera.shape) == ("VISUAL", (3, 96, 96))
    pixels = (255 * theirs[3]["observation.pixels"]).round().permute(1, 2, 0)
    np.testing.assert_array_equal(pixels, episode["observation.pixels"][1])
    texts = [(theirs[i]["task"], theirs[i]["observation.goal"]) for i in range(4)]
    assert texts == [("push", "a"), ("push", "b"), ("reach", "a"), ("push", "b")]


@pytest.mark.parametrize(("dtype", "millimetres"), [(np.uint16, 1), (np.float32, 1000)])
def test_it_sees_depth_as_a_camera_and_can_delete_from_it(dtype, millimetres):
    from lerobot.datasets.dataset_tools import delete_episodes

    depths = np.random.default_rng(0).uniform(0, 4000, (2, 4, 8, 6, 1)).astype(dtype)
    for number, depth in enumerate(depths):
        with gymbal.DatasetWriter("set", append=True) as writer:
            writer.add(demonstration(number) | {"observation.images.depth": depth})
    theirs = delete_episodes(load("set"), [0], "rest")
    assert theirs.meta.depth_keys == ["observation.images.depth"]
    np.testing.assert_allclose(
        theirs[2]["observation.images.depth"][0], millimetres * depths[1, 2, ..., 0], 1e-6
    )
    np.testing.assert_allclose(
        gymbal.load_stats("set")["observation.images.depth"]["max"], [[[depths.max()]]]
    )
    np.testing.assert_array_equal(
        gymbal.Dataset("rest").episode(0)["observation.images.depth"], depths[1], strict=True
    )


def test_it_opens_the_first_releases_recording():
    item = load(Path(__file__).parent / "fixtures/lerobot_pictures")[6]
    assert (item["observation.state"].tolist(), item["observation.top"].shape) == ([1, 2], (3, 64, 96))
