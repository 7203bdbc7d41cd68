import tracemalloc

import numpy as np
import pytest
from gymnasium.spaces import Box

import gymbal
from gymbal import FormatError, UsageError
from gymbal import transforms as T
from gymbal.stats.summary import Summary
from tests.datasets.folders import FORMATS, Cameras, filmed, lerobot, numpy_stats, ramps, record

pytestmark = pytest.mark.slow  # PyArrow takes a while to import


def assert_close(entry, expected):
    assert entry.keys() == expected.keys()
    for name, value in expected.items():
        assert (entry[name].dtype, entry[name].shape) == (np.float64, np.shape(value)), name
        np.testing.assert_allclose(entry[name], value, rtol=1e-9, atol=1e-9, err_msg=name)


def test_statistics_are_of_the_whole_dataset_not_averages_of_episodes():
    episodes = ramps(4, 30, 1, 9)
    stats = gymbal.compute_stats(lerobot(episodes))
    for key in episodes[0]:
        assert_close(stats[key], numpy_stats(np.concatenate([episode[key] for episode in episodes])))


def test_they_normalise_the_episodes_that_they_came_from():
    normalize = T.Normalize(["action", "reward"], gymbal.compute_stats(lerobot(ramps(4, 9))))
    for entry in map(gymbal.compute_stats("set", normalize).get, ["action", "reward"]):
        np.testing.assert_allclose([entry["mean"], entry["std"] - 1], 0, atol=1e-12)


def test_history_begins_anew_with_each_episode():
    pipeline = gymbal.Pipeline(
        T.Stack("observation.state", 2), {"observation.state": Box(-999, 999, (2,), float)}
    )
    stats = gymbal.compute_stats(lerobot(ramps(2, 2)), pipeline)
    assert stats["observation.state"]["mean"][:, 0].tolist() == [50, 50.5]


def test_windows_share_the_anchor_of_their_first_step_and_padding_does_not_count():
    stages = [T.Relative("action", to="observation.state"), T.Rename({"action": "command"})]
    stats = gymbal.compute_stats(lerobot(ramps(3, 2)), stages, chunk=3)
    ahead = np.array([0, 1, 2, 0, 1, 0, 0, 1, 0])
    assert_close(stats["command"], numpy_stats(np.c_[10 + ahead, 10 - ahead]))
    assert stats.keys() == {"observation.state", "command", "next.reward", "reward"}
    assert stats["observation.state"]["count"] == 5


@pytest.mark.parametrize("format", FORMATS)
def test_a_window_through_the_pipeline_is_the_chunk_that_chunked_played(format):
    stages = [T.Relative("action", to="observation", indices=[2]), T.Stack("observation", 3)]
    raw = gymbal.Record(gymbal.TimeLimit(gymbal.make("Pendulum-v1"), 6), "set", format=format)
    chunks = np.float32([[0.1, 0.2, 0.3], [-0.4, 0.5, 0.6]])[..., None]
    with gymbal.Chunked(raw, 3, stages) as env:
        seen = [env.reset(seed=0).observation[0], *(env.step(chunk[None]).observation[0] for chunk in chunks)]
    (episode,) = gymbal.read_episodes("set", chunk=3)
    replayed = env.pipeline.replay(episode)
    np.testing.assert_allclose(replayed["action"][::3], chunks, atol=1e-6)
    np.testing.assert_array_equal(replayed["observation"][:6:3], seen[:2])
    stats = gymbal.compute_stats("set", env.pipeline, chunk=3)
    assert_close(stats["action"], numpy_stats(replayed["action"][~episode["action_is_pad"]]))
    assert_close(stats["observation"], numpy_stats(replayed["observation"]))


def test_pictures_count_by_colour_from_0_to_1():
    stats = gymbal.compute_stats(record(gymbal.make(Cameras), format="minari"))["observation.top"]
    assert stats["mean"].shape == (3, 1, 1)
    np.testing.assert_allclose(255 * stats["mean"].ravel(), [40, 25, 0])
    np.testing.assert_allclose(255 * stats["q99"].ravel(), [80, 100, 0])


def test_an_infinity_is_reported_unless_the_pipeline_bounds_it():
    episodes = ramps(2, 3)
    episodes[1]["action"][2, 1] = np.inf
    with pytest.raises(FormatError, match=r"episode 1 has inf in action, at frame 2, index \[1\]"):
        gymbal.compute_stats(lerobot(episodes))
    assert gymbal.compute_stats("set", T.Clip("action", 0, 500))["action"]["max"].tolist() == [112, 500]


def test_a_pipeline_for_other_keys_and_an_empty_dataset_are_refused():
    with pytest.raises(UsageError, match=r"reads \['state'\], but the dataset has \['observation.state'"):
        gymbal.compute_stats(lerobot(ramps(2)), T.Scale("state", 2))
    gymbal.Record(gymbal.make("CartPole-v1"), "empty").close()
    with pytest.raises(FormatError, match="empty has no episodes"):
        gymbal.compute_stats("empty")


def test_memory_does_not_grow_with_the_frames():
    from benchmarks.datasets import write_dataset

    peaks = []
    for frames in (300_000, 700_000):  # both have filled the sketch's first two levels
        write_dataset(f"set-{frames}", frames)
        tracemalloc.start()
        stats = gymbal.compute_stats(f"set-{frames}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert stats["action"]["count"] == frames
    assert peaks[1] < peaks[0] + 400_000 * 14 * 4 / 2  # half of what the further states alone take


def test_stacked_pictures_take_little_more_memory_than_their_statistics():
    summary = Summary(shape := (2, 240, 320, 3), np.dtype(np.uint8))
    frames = np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8)
    tracemalloc.start()
    summary.add(frames)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * frames[0].size
    np.testing.assert_allclose(summary.entry()["std"], frames.std(axis=0), atol=1e-9)


def test_a_misspelt_key_is_refused_though_another_is_right():
    with gymbal.Record(gymbal.make("Pendulum-v1"), "set") as env:
        gymbal.evaluate(env, gymbal.random_policy(env.spec, 0), 1)
    with pytest.raises(gymbal.UsageError, match="reads 'actions', but the dataset has"):
        gymbal.compute_stats("set", T.Relative("actions", to="observation", indices=[0]))
    renamed = [T.Rename({"observation": "state"}), T.Scale("state", 0.5)]
    assert gymbal.compute_stats("set", renamed)["state"]["max"][0] <= 0.5


def test_stages_that_need_spaces_get_the_datasets_and_stay_unbound():
    crop = T.RandomCrop("observation.images.top", 8)
    stats = gymbal.compute_stats(filmed(), [crop, T.Stack("observation.state", 2)])
    assert stats["observation.images.top"]["mean"].shape == (8, 8, 3)
    states = np.concatenate([episode["observation.state"] for episode in ramps(9, 4, 7)])
    np.testing.assert_allclose(stats["observation.state"]["mean"][1], states.mean(axis=0))
    assert crop.spaces is None
