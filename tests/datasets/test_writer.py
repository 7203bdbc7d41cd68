"""`DatasetWriter`: whole episodes, appends, and what is left after a kill."""

import json
import os
import shutil
import tracemalloc
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal import DatasetWriter, FormatError, UsageError
from gymbal.core.text import ANY_TEXT
from gymbal.datasets.lerobot.extras import Extras
from gymbal.datasets.space_json import build_space
from tests.datasets.folders import (
    FIXTURES,
    FORMATS,
    Cameras,
    demonstration,
    edit,
    picture,
    record,
    states_of_a_kill,
)
from tests.toys import frames

pytestmark = pytest.mark.slow  # PyArrow takes a while to import

each_format = pytest.mark.parametrize("format", FORMATS)


def write(numbers, folder="set", shapes=None, **options):
    with DatasetWriter(folder, **options) as writer:
        for number in numbers:
            writer.add(demonstration(number, **shapes or {}), f"task {number % 2}", seed=number)
    return folder


def numbers_in(folder="set"):
    return [int(episode["observation.state"][0, 0]) for episode in gymbal.read_episodes(folder)]


def info_of(folder="set"):
    return json.loads(Path(folder, "meta/info.json").read_text())


def contents(folder="set"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.both
def test_minari_reads_nests_text_infos_and_seeds_and_appends_go_on_from_its_own_episodes():
    import minari
    from minari.data_collector import EpisodeBuffer

    seen = {"arm": {"0": np.float32([1, 2, 3]), "1": np.eye(3)}, "goal": ["left", "ünten", "up"]}
    episode = {"observation": seen, "action": [2, 0], "reward": [0.5, 1], "terminated": [False, True]}
    episode |= {"truncated": [False, False], "contact": np.arange(8).reshape(2, 2, 2)}
    with DatasetWriter("set", format="minari", spaces={"action": spaces.Discrete(3)}) as writer:
        writer.add(episode, "go", seed=2**70)
    theirs = minari.MinariDataset(Path("set/data").absolute())
    first = theirs[0]
    np.testing.assert_equal(first.observations, {"arm": (seen["arm"]["0"], np.eye(3)), "goal": seen["goal"]})
    np.testing.assert_equal([first.actions, first.rewards, first.terminations], [[2, 0], [0.5, 1], [0, 1]])
    np.testing.assert_equal(first.infos["contact"][:2], episode["contact"])
    (facts,) = theirs.storage.get_episode_metadata([0])
    assert (theirs.action_space, facts["seed"], facts["task"]) == (spaces.Discrete(3), 2**70, "go")

    ends = {"terminations": [False, True], "truncations": [False, False], "infos": first.infos}
    own = EpisodeBuffer(observations=first.observations, actions=[1, 1], rewards=[3.0, 3.0], **ends)
    theirs.update_dataset_from_buffer([own])
    with DatasetWriter("set", format="minari", append=True) as writer:
        writer.add(episode | {"action": [0, 0]})
    assert [each.actions.tolist() for each in minari.MinariDataset("set/data")] == [[2, 0], [1, 1], [0, 0]]


@pytest.mark.both
@pytest.mark.filterwarnings("ignore:.*env.* None")
def test_minari_reads_its_own_pictures_and_the_first_releases_rewards_after_an_append(monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    env = minari.DataCollector(Cameras(1, top=(32, 32, 3)), data_format="arrow")
    env.reset()
    env.step(np.float32([0]))
    env.create_dataset(
        "own-v0", author="", author_email="", description="", algorithm_name="", code_permalink=""
    )
    shutil.copytree(FIXTURES / "minari_pictures", "set")
    for folder, shapes in (("own-v0", {}), ("set", {"grid": (2, 2, 3)})):
        source = gymbal.make(partial(Cameras, top=(32, 32, 3), **shapes))
        record(source, folder, 1, format="minari", append=True)
        *_, last = minari.MinariDataset(Path(folder, "data").absolute())
        np.testing.assert_array_equal(last.observations["top"][4], picture((32, 32, 3), 0, 4))


def test_a_lerobot_dataset_keeps_spaces_seeds_and_exact_last_observations():
    env = gymbal.make(partial(Cameras, 5, top=(3, 64, 64)), 2)
    with gymbal.Record(env, "set") as recorder:
        gymbal.evaluate(recorder, gymbal.random_policy(env.spec), 3, seeds=[7, 2**40, 9])
        recorder.reset(where=[True, False])
        recorder.step(np.zeros((2, 1)), where=[True, False])
    features, extras = info_of()["features"], Extras(Path("set"))
    assert features["observation.top"]["dtype"] == "video"
    assert build_space(features["observation.state"]["space"]) == env.spec.observation_space["state"]
    assert "Infinity" not in Path("set/meta/info.json").read_text()
    assert [extras.seed(number) for number in range(3)] == [7, 2**40, 9]
    last = {"observation.state": [1, 5], "observation.top": picture((3, 64, 64), 1, 5)}
    np.testing.assert_equal(extras.last(2), last)


def test_seeds_that_are_left_beside_other_episodes_are_not_taken_for_theirs():
    shutil.copytree(Path(write([0, 1, 2], "old"), "meta/gymbal"), "kept")
    shutil.rmtree(Path(write([0, 2]), "meta/gymbal"))
    shutil.move("kept", "set/meta/gymbal")
    extras = Extras(Path("set"))
    assert (extras.seed(0), extras.seed(1), extras.last(1)) == (0, None, None)


@each_format
def test_an_append_changes_no_file_of_frames_and_gives_the_dataset_of_one_session(format):
    shapes = {"top": (64, 64, 3), "image": (8, 8, 3)}
    options = {"format": format, "shapes": shapes, "video": ["observation.top"], "append": True}
    before = contents(write([0, 1], fps=12.5, **options))
    after = contents(write([2, 3, 4], flush_seconds=0, **options))
    changed = {path.parts[1:3] for path in before if before[path] != after[path]}
    lists = {("meta", name) for name in ("info.json", "stats.json", "episodes")}
    assert changed == (lists if format == "lerobot" else {("data", "metadata.json")})
    whole = write(range(5), "whole", fps=12.5, **options)
    np.testing.assert_equal(list(gymbal.read_episodes("set")), list(gymbal.read_episodes(whole)))
    if format == "lerobot":
        assert info_of() == info_of(whole)
        assert [Extras(Path("set")).seed(number) for number in range(5)] == [0, 1, 2, 3, 4]
        assert len(frames("set/videos/observation.top/chunk-000/file-004.mp4")) == 4
        ours = gymbal.load_stats("set")
        for key, entry in gymbal.load_stats(whole).items():
            for name in entry if entry["mean"].ndim == 1 else ("mean", "std", "min", "max", "count"):
                np.testing.assert_allclose(ours[key][name], entry[name], 1e-12, 1e-12)


@each_format
def test_the_first_releases_recording_takes_an_append(format):
    shutil.copytree(FIXTURES / f"{format}_pictures", "set")
    top = (64, 96, 3) if format == "lerobot" else (32, 32, 3)
    env = gymbal.make(partial(Cameras, top=top, grid=(2, 2, 3)))
    assert numbers_in(record(env, episodes=1, format=format, append=True)) == [0, 1, 0]


def test_a_camera_with_its_colours_first_is_turned_for_a_dataset_that_has_them_last():
    pictures = np.random.default_rng(0).integers(0, 256, (3, 32, 40, 3), np.uint8)
    for given in (pictures, pictures.transpose(0, 3, 1, 2)):
        with DatasetWriter("set", append=True) as writer:
            writer.add({"observation": given, "action": np.zeros(2)})
    episodes = gymbal.read_episodes("set", final=True)
    np.testing.assert_array_equal([episode["observation"] for episode in episodes], [pictures] * 2)


@each_format
def test_a_key_comes_back_with_a_last_value_only_if_it_was_given_one(format):
    short = {"observation.a": np.arange(2), "observation.b": np.arange(2), "force": [1, 2], "action": [3, 4]}
    short["observation.words"] = np.array(["up", "down"], object)
    partly = short | {"observation.a": np.arange(3)}
    with DatasetWriter("set", format=format) as writer:
        writer.add(short)
        writer.add(partly)
    with gymbal.Dataset("set", keys=list(short)) as data:
        np.testing.assert_equal([data.episode(0), data.episode(1, final=True)], [short, partly])
        assert data.spaces["observation.words"] == ANY_TEXT


@pytest.mark.parametrize(("format", "has_links"), [("lerobot", True), ("lerobot", False), ("minari", True)])
def test_a_kill_at_any_moment_leaves_a_dataset_that_opens_and_goes_on(format, has_links, monkeypatch):
    import pyarrow.parquet as pq

    def refuse(*_, **__):
        raise PermissionError  # as FAT does

    monkeypatch.setattr(os, "link", os.link if has_links else refuse)
    found = []
    for folder in states_of_a_kill(lambda: write([0, 1], format=format), monkeypatch):
        found.append(numbers_in(folder) if os.listdir(folder) != [".draft"] else [])
        if format == "lerobot" and has_links and found[-1]:
            assert info_of(folder)["total_episodes"] == len(pq.read_table(f"{folder}/meta/episodes"))
        assert numbers_in(write([5], folder, format=format, append=True)) == [*found[-1], 5]
        if format == "lerobot":
            assert info_of(folder)["total_frames"] == len(pq.read_table(f"{folder}/data"))
            assert Extras(Path(folder)).seed(len(found[-1])) == 5
    assert found == sorted(found)
    assert {tuple(each) for each in found} == {(), (0,), (0, 1)}


@each_format
def test_a_second_writer_is_refused_until_the_first_is_closed_or_collected(format):
    with DatasetWriter("set", format=format) as writer:
        with pytest.raises(UsageError, match="another writer has"):
            DatasetWriter("set", format=format, append=True)
        writer.add(demonstration(0))
    with pytest.raises(UsageError, match="is closed"):
        writer.add(demonstration(1))
    with pytest.raises(UsageError, match="append=True"):
        DatasetWriter("set", format=format)
    forgotten = DatasetWriter("set", format=format, append=True)
    for number in (1, 2):
        episode = demonstration(number)
        forgotten.add(episode)
        episode["observation.state"][:] = 9
    assert (forgotten.episodes, forgotten.waiting) == (2, 1)
    del forgotten
    assert numbers_in(write([3], format=format, append=True)) == [0, 1, 2, 3]


def test_an_episode_that_does_not_fit_is_refused_by_key_and_nothing_changes():
    before, good = contents(write([0], fps=10, spaces={"action": spaces.Box(0, 9, (1,))})), demonstration(1)
    cases = {
        "the episode has the key force, but the dataset": good | {"force": np.ones(4)},
        "the dataset has the key observation.state, but the episode": {"action": good["action"]},
        r"action has the shape \(2,\), but in the dataset \(1,\)": good | {"action": np.ones((4, 2))},
        "action is float64, with values that": good | {"action": np.full((4, 1), 0.1)},
        "action is object, with values that": good | {"action": ["up"] * 4},
        "action has 6 entries, but observation.state has 5": good | {"action": np.ones((6, 1))},
        "terminated has 5 entries": good | {"terminated": np.arange(5) == 4},
        "action is int64, with values that": good | {"action": np.full((4, 1), 2**60 + 1)},
        "action must hold numbers": good | {"action": [None] * 4},
        "its frames differ in shape": good | {"action": [[1], [1, 2]]},
        "two different columns for reward": good | {"reward": np.ones(4), "next.reward": np.zeros(4)},
        "a text for each of the 4 frames": good | {"task": ["up"]},
        "actions are chunks": good | {"action_is_pad": np.zeros((4, 2), bool)},
        "have 20 frames a second, but the dataset has 10": good | {"timestamp": np.arange(4) / 20},
        "timestamp must be one number": good | {"timestamp": ["12:00"] * 4},
        r"terminated has the shape \(4, 1\)": good | {"terminated": np.ones((4, 1)), "truncated": np.ones(4)},
        "has no frames": demonstration(1, length=0),
        "a dict of arrays": [good],
    }
    with DatasetWriter("set", append=True, fps=10) as writer:
        for message, episode in cases.items():
            with pytest.raises(UsageError, match=message):
                writer.add(episode)
    for message, options in {
        "fps is 30, but the dataset has 10": {"fps": 30},
        "action has the space": {"spaces": {"action": spaces.Box(0, 1, (1,))}},
        "no Minari dataset": {"format": "minari"},
    }.items():
        with pytest.raises(UsageError, match=message):
            DatasetWriter("set", append=True, **options)
    assert contents() == before
    features, number = info_of()["features"], {"dtype": "float32", "shape": [1]}
    edit(
        shutil.copytree("set", "both") + "/meta/info.json",
        features=features | dict.fromkeys(("reward", "next.reward"), number),
    )
    with pytest.raises(UsageError, match="reward has another feature's key"):
        DatasetWriter("both", append=True)
    Path("set/data/chunk-000/file-000.parquet").unlink()
    with pytest.raises(FormatError, match="disagree"):
        DatasetWriter("set", append=True)


def test_timestamps_give_the_rate_and_a_gap_in_them_is_kept_or_refused():
    gap = demonstration(1, top=(64, 64, 3)) | {"timestamp": np.float32([0, 0.08, 0.32, 0.4])}
    with DatasetWriter("set", video=False) as writer:
        writer.add(gap | {"timestamp": np.float32([1, 1.08, 1.16, 1.24])})
        writer.add(gap)
    assert info_of()["fps"] == 12.5
    times = [episode["timestamp"] for episode in gymbal.read_episodes("set")]
    np.testing.assert_array_equal(times, np.float32([[0, 0.08, 0.16, 0.24], gap["timestamp"]]))
    for format in FORMATS:
        with DatasetWriter(format, format=format) as writer, pytest.raises(UsageError, match="not evenly"):
            writer.add(gap)


def test_a_clocks_timestamps_keep_their_gap_and_count_from_the_first_frame():
    seconds = np.array([[0, 0.125, 0.25, 0.375], [0, 0.125, 0.5, 0.625]])
    with DatasetWriter("set") as writer:
        for times in seconds:
            writer.add(demonstration(0) | {"timestamp": 1.7e9 + times})
    assert info_of()["fps"] == 8
    np.testing.assert_array_equal([episode["timestamp"] for episode in gymbal.read_episodes("set")], seconds)


def test_minaris_format_refuses_several_rewards_a_step_and_takes_the_next_episode():
    with DatasetWriter("set", format="minari") as writer:
        with pytest.raises(UsageError, match=r"one reward a step, not an array of shape \(2,\)"):
            writer.add(demonstration(0) | {"reward": np.ones((4, 2))})
        writer.add(demonstration(1))
    assert numbers_in() == [1]


def test_a_large_episode_is_read_in_parts(monkeypatch):
    monkeypatch.setattr("gymbal.datasets.writer._WAITING_BYTES", 2**20)
    monkeypatch.setattr("gymbal.datasets.schema._BLOCK_BYTES", 2**20)
    film = np.broadcast_to(np.uint8(99), (100, 240, 320, 3))  # 23 MB
    with DatasetWriter("set") as writer:
        writer.add({"observation": film[:1], "action": np.zeros(1)})
        tracemalloc.start()
        writer.add({"observation": film, "action": np.zeros(100)})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < film.size * 0.75
    assert len(frames("set/videos/observation/chunk-000/file-001.mp4")) == 100


@pytest.mark.parametrize("length", [7, 8])  # the last observation shares a batch, or has its own
def test_a_large_minari_episode_is_written_in_batches_that_minari_joins(length, monkeypatch):
    import minari
    import pyarrow as pa

    episode = demonstration(1, length, top=(3, 32, 32), side=(32, 32, 3)) | {"force": np.arange(length)}
    monkeypatch.setattr("gymbal.datasets.minari.writer._MOST_BATCH_BYTES", 2**14)
    monkeypatch.setattr("gymbal.datasets.schema._BLOCK_BYTES", 2**14)
    monkeypatch.setattr("gymbal.datasets.parquet.BATCH", 20_000)  # three frames, against batches of two
    with DatasetWriter("set", format="minari") as writer:
        writer.add(episode)
    assert pa.ipc.open_file("set/data/0/part-0.arrow").num_record_batches == length // 2 + 1
    with gymbal.Dataset("set", keys=list(episode)) as data:
        np.testing.assert_equal(data.episode(0), episode)
        np.testing.assert_equal(data.raw_frames(0, 1, 6), {key: x[1:6] for key, x in episode.items()})
    (theirs,) = minari.MinariDataset("set/data")
    np.testing.assert_equal(theirs.observations["top"], episode["observation.top"])
    np.testing.assert_equal(theirs.observations["side"], episode["observation.side"])
    assert theirs.truncations.tolist() == [False] * (length - 1) + [True]


def test_a_long_minari_episode_in_parquet_is_read_in_parts(monkeypatch):
    import pyarrow as pa
    import pyarrow.parquet as pq

    film = np.random.default_rng(0).integers(0, 256, (101, 64, 64, 3), np.uint8)
    with DatasetWriter("set", format="minari") as writer:
        writer.add({"observation": {"top": film, "time": np.arange(101)}, "action": np.zeros(100)})
    with pa.ipc.open_file("set/data/0/part-0.arrow") as file:
        pq.write_table(file.read_all(), "set/data/0/part-0.parquet", row_group_size=10)
    edit("set/data/metadata.json", data_format="parquet")
    monkeypatch.setattr("gymbal.datasets.parquet.BATCH", 3 * film[0].size)
    before = pa.total_allocated_bytes()
    with gymbal.Dataset("set") as data:
        for start in (50, 98, 9):
            frames = data.raw_frames(0, start, start + 2)
            np.testing.assert_array_equal(frames["observation.top"], film[start : start + 2])
            assert frames["observation.time"].tolist() == [start, start + 1]
            assert pa.total_allocated_bytes() - before < film.size / 2


class Orders(gymnasium.Env):
    observation_space = spaces.Dict(mission=spaces.Text(20), time=spaces.Discrete(9))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time, self.name = 0, f"öpen {seed}"
        return {"mission": self.name, "time": 0}, {}

    def step(self, action):
        self.time += 1
        return (
            {"mission": "rest" if self.time >= 2 else self.name, "time": self.time},
            0,
            self.time == 3,
            False,
            {},
        )


@each_format
def test_a_text_observation_is_recorded_and_can_be_the_task_also_after_a_restore(format, monkeypatch):
    monkeypatch.setattr("gymbal.datasets.spool._MOST_HELD", 2)
    with gymbal.Record(gymbal.make(Orders, 2), "set", format=format, task_key="mission") as env:
        env.reset(seed=[4, 5])
        env.snapshot().save("start.safetensors")
        env.reset(seed=[6, 7])
        env.restore(gymbal.Snapshot.load("start.safetensors"), worlds=[1, None])
        for _ in range(3):
            env.step([0, 0])
    with gymbal.Dataset("set") as data:
        assert data.seeds == [5, 7]
        for number, seed in enumerate(data.seeds):
            episode, texts = data.episode(number, final=True), [f"öpen {seed}"] * 2 + ["rest"] * 2
            assert (episode["observation.mission"].tolist(), episode["task"].tolist()) == (texts, texts[:3])
