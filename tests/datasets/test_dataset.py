import os
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box

import gymbal
from gymbal import FormatError, UsageError
from gymbal import transforms as T
from gymbal.datasets.open_files import MOST_OPEN
from tests.datasets.folders import (
    FIXTURES,
    FORMATS,
    TASKS,
    Cameras,
    demonstration,
    edit,
    filmed,
    lerobot,
    ramps,
    record,
    require_frames,
)

pytestmark = pytest.mark.slow  # PyArrow takes a while to import

TOP, STATE = "observation.images.top", "observation.state"
NUMBERS = [STATE, "action"]


class Sum(T.Transform):
    """A user's transform, which depends on the whole episode so far."""

    history = sys.maxsize

    def apply(self, sample, context):
        for key in self.keys_in(sample):
            sample[key] = sample[key] + context.recall(key, 0 * sample[key])
            context.remember(key, sample[key])


def raw_episodes(path, **options):
    data = gymbal.Dataset(path, **options)
    return [data.episode(index) for index in range(data.num_episodes)]


@pytest.mark.both
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_frame_has_its_numbers_its_task_and_a_chunk_within_its_episode(version):
    data = gymbal.Dataset(filmed(version), chunk=3)
    assert (len(data), data.num_episodes, data.fps, data.tasks) == (20, 3, 10, list(TASKS))
    sample = data[11]
    assert (sample[STATE].tolist(), sample["task"]) == ([102, -2], TASKS[1])
    assert sample["action"][:, 0].tolist() == [112, 113, 113]
    assert sample["action_is_pad"].tolist() == [False, False, True]
    assert data.spaces[TOP] == Box(0, 255, (32, 48, 3), np.uint8)
    assert data.spaces["task"].contains(TASKS[1])
    sample[STATE] += 1
    assert data[-9][STATE].tolist() == [102, -2]
    assert len(list(data)) == 20
    require_frames(data, raw_episodes("set", chunk=3))


@pytest.mark.parametrize(
    "stages",
    [
        lambda: [T.Relative("action", to=STATE), T.Stack([STATE, TOP], 3), T.Scale(TOP, 1 / 255)],
        lambda: [
            T.Stack(STATE, 2),
            T.Flatten(STATE),
            T.Scale([STATE, TOP], 2),
            T.Stack(STATE, 3),
            T.Stack(TOP, 2),
        ],
        lambda: [T.Stack(TOP, 3), T.Flatten(TOP), T.Rename({STATE: "joints"}), T.Stack("joints", 2)],
        lambda: [Sum(STATE), T.RandomCrop(TOP, 8), T.Tokenize("task", ["pick", "?"], 9, unknown="?")],
        lambda: [T.Select([STATE, "task"]), T.Stack(STATE, 5), T.Scale("reward", 2)],
    ],
)
def test_a_frame_is_that_of_the_replayed_episode(stages):
    data = gymbal.Dataset(filmed(), chunk=4, pipeline=stages())
    raws = raw_episodes("set", chunk=4)
    expected = [data.pipeline.replay(raw) | {"action_is_pad": raw["action_is_pad"]} for raw in raws]
    require_frames(data, expected)
    require_frames(pickle.loads(pickle.dumps(data)), expected)
    np.testing.assert_equal(data.episode(1), expected[1])


def test_a_long_history_is_that_of_the_replayed_episode():
    stages = [T.Stack(TOP, 2), Sum(STATE), Sum("action"), T.Stack("timestamp", 18)]
    data = gymbal.Dataset(filmed(lengths=(20,)), chunk=3, pipeline=stages)
    require_frames(data, [data.episode(0)])


def test_a_transform_that_recalls_frames_must_declare_its_history():
    class Forgetful(Sum):
        history = 0

    data = gymbal.Dataset(lerobot(ramps(3)), keys=NUMBERS, pipeline=[Forgetful(STATE), T.Stack("action", 2)])
    with pytest.raises(UsageError, match=r"Forgetful.* set its `history`"):
        data[2]


def test_a_camera_is_decoded_only_for_the_frames_that_are_needed():
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder = Path(record(gymbal.make(lambda: Cameras(6)), episodes=1))
    table = pq.read_table(path := folder / "data/chunk-000/file-000.parquet")
    pictures = table["observation.top"].to_pylist()
    pictures[1]["bytes"] = b"no picture"
    pq.write_table(
        table.drop_columns("observation.top").append_column("observation.top", pa.array(pictures)), path
    )
    stages = [T.Scale("observation", 2), T.Stack(STATE, 5), T.Stack("observation.top", 2)]
    data = gymbal.Dataset(folder, pipeline=stages)
    assert data[3][STATE][:, 1].tolist() == [0, 0, 2, 4, 6]
    with pytest.raises(
        FormatError, match=r"episode 0: .*file-000.parquet: observation.top has a picture that"
    ):
        data[2]
    assert list(gymbal.Dataset(folder, keys=STATE)[1]) == [STATE]
    assert "observation.top" not in gymbal.Dataset(folder, pipeline=T.Select(STATE))[1]


@pytest.mark.parametrize("format", FORMATS)
def test_a_frame_is_what_the_policy_saw_and_the_pipeline_goes_back_to_the_simulator(format):
    pipeline = gymbal.Pipeline([T.Stack("observation", 2), T.Rescale("action")])
    record(gymbal.make(Cameras), format=format, episodes=1)
    data = gymbal.Dataset("set", pipeline=pipeline)
    with gymbal.Transformed(gymbal.make(Cameras), pipeline) as env:
        seen = [env.reset().observation, *(env.step([[0.0]]).observation for _ in range(3))]
    for sample, observation in zip(data, seen, strict=True):
        for name, x in observation.items():
            np.testing.assert_array_equal(sample[f"observation.{name}"], x[0])
    assert data.last_observation(0)[STATE].tolist() == [0, 4]
    (episode,) = gymbal.read_episodes("set", final=True)
    assert (len(episode["observation.top"]), len(episode["action"])) == (5, 4)


@pytest.mark.parametrize("format", FORMATS)
def test_texts_and_a_task_that_changes_within_an_episode_are_read_by_frame(format):
    missions, tasks = np.array(["go left", "", "go à droite", "stop"], object), ["reach", "reach", "lift"]
    with gymbal.DatasetWriter("set", format=format) as writer:
        episode = {"observation.mission": missions, STATE: np.ones((4, 2)), "action": np.ones((3, 1))}
        writer.add(episode | {"task": np.array(tasks, object)})
    data = gymbal.Dataset("set")
    assert [(x["observation.mission"], x["task"]) for x in data] == list(zip(missions, tasks, strict=False))
    assert data.last_observation(0)["observation.mission"] == "stop"
    assert "observation.mission" not in gymbal.compute_stats("set", T.Scale("observation", 2))


def test_a_bound_pipeline_need_agree_only_in_shapes_and_dtypes():
    def open_with(**spaces):
        return gymbal.Dataset("set", pipeline=gymbal.Pipeline(T.Rescale(list(spaces)), spaces))

    filmed()
    assert open_with(action=Box(0, 20, (2,), float))[0]["action"].tolist() == [0, 0]
    with pytest.raises(
        UsageError, match=r"bound to action as float32\[2\], but the dataset has float64\[2\]"
    ):
        open_with(action=Box(0, 20, (2,)))
    with pytest.raises(UsageError, match="reads 'force', but the dataset has"):
        open_with(action=Box(0, 20, (2,), float), force=Box(0, 1))


def test_episodes_are_chosen_by_number_slice_or_name():
    edit(lerobot(ramps(2, 3, 1, 2, 4), "v2.1") / "meta/info.json", splits={"valid": "2:4"})
    Path("set/data/chunk-002/episode_000004.parquet").unlink()  # as after a download of some
    for episodes, numbers in (([3, 0], [3, 0]), (slice(-1), [0, 1, 2, 3]), ("valid", [2, 3]), ([], [])):
        data = gymbal.Dataset("set", episodes, NUMBERS)
        assert data.episode_numbers.tolist() == numbers
        require_frames(data, [{key: ramps(2, 3, 1, 2)[n][key] for key in NUMBERS} for n in numbers])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": [2]}, "no episode 2: they go from 0 to 1"),
        ({"episodes": [1, 1]}, "twice"),
        ({"episodes": 1}, "must be a list of numbers"),
        ({"episodes": [True, False]}, "must be a list of numbers"),
        ({"episodes": "test"}, "unknown split 'test'"),
        ({"seed": -1}, "seed must be an integer"),
        ({"tolerance": 0}, "tolerance must be"),
        ({"pipeline": T.Scale("state", 2)}, "'state' names nothing"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        gymbal.Dataset(lerobot(ramps(2, 2)), **options)


def test_a_list_of_datasets_is_one_dataset():
    paths = [filmed("v3.0", (9, 4), "one"), filmed("v2.1", (9, 4, 7), "other")]
    Path("other/meta/tasks.jsonl").write_text(
        "".join(f'{{"task_index": {n}, "task": "new {n}"}}' for n in range(3))
    )
    data = gymbal.Dataset(paths, [1, 4])
    assert (len(data), data[0]["task"], data[4]["task"]) == (11, TASKS[1], "new 2")
    assert data.tasks[data[4]["task_index"]] == "new 2"
    require_frames(data, raw_episodes(paths, episodes=[1, 4]))


def test_a_split_may_leave_out_a_whole_dataset_whose_files_are_wider_than_its_metadata_say():
    features = {"action": {"dtype": "float32", "shape": [2]}}
    paths = [lerobot(ramps(2), folder=name, features=features) for name in ("one", "other")]
    data = gymbal.Dataset(paths, [1])
    assert data[0]["action"].dtype == data.spaces["action"].dtype == np.float64


def test_datasets_that_do_not_fit_together_are_refused_by_key():
    one, wide = lerobot(ramps(2), folder="one", fps=10), ramps(2)
    wide[0][STATE] = np.zeros((2, 3))
    with pytest.raises(UsageError, match=r"observation.state is float64\[2\] in .*one, but float64\[3\] in"):
        gymbal.Dataset([one, lerobot(wide, folder="wide")])
    assert len(gymbal.Dataset([one, "wide"], keys="action")) == 4
    with pytest.raises(UsageError, match="one lacks timestamp"):
        gymbal.Dataset([one, filmed()])
    with pytest.raises(UsageError, match=r"differ in fps.*10 in .*one and 30 in"):
        gymbal.Dataset([one, lerobot(ramps(2), folder="fast", fps=30)])


def test_a_nan_spoils_only_its_own_episode():
    episodes = ramps(2, 1)
    episodes[0][STATE][1, 0] = np.nan
    data = gymbal.Dataset(lerobot(episodes), keys=NUMBERS)
    assert data[2][STATE].tolist() == [100, 0]
    with pytest.raises(FormatError, match=r"episode 0: .* NaN .* at frame 1"):
        data[1]
    assert np.isnan(gymbal.Dataset("set", keys=NUMBERS, allow_nan=True)[1][STATE][0])


@pytest.mark.parametrize("format", FORMATS)
def test_an_open_dataset_may_be_appended_to_but_not_replaced(format):
    def write(*numbers):
        for number in numbers:
            with gymbal.DatasetWriter("set", format=format, append=True) as writer:
                writer.add(demonstration(number))

    write(0, 1, 2)
    with gymbal.Dataset("set") as data:
        write(3)
        assert [data[index][STATE][0] for index in (0, 4)] == [0, 1]
    shutil.rmtree("set")
    write(4, 5, 6)
    assert data[0][STATE][0] == 0
    with pytest.raises(FormatError, match=r"episode 2: .* has changed since the dataset was opened"):
        data[8]
    with pytest.raises(FormatError, match="has changed"):
        data.last_observation(0)


def test_copied_numbers_never_come_with_the_video_of_another_dataset():
    with gymbal.Dataset(filmed("v2.1", (2,))) as data:
        data[0]
    shutil.rmtree("set")
    filmed("v2.1", (2,))
    with pytest.raises(FormatError, match="has changed"):
        data[0]


def temporary_bytes(data):
    return os.fstat(data._cache._scratch._descriptor).st_size


def test_a_bad_episode_does_not_grow_the_temporary_file_each_time(monkeypatch):
    monkeypatch.setattr("gymbal.datasets.parquet.BATCH", 1)
    episodes = ramps(3)
    episodes[0][STATE][2, 0] = np.nan
    data, sizes = gymbal.Dataset(lerobot(episodes), keys=NUMBERS), set()
    for index in range(3):
        with pytest.raises(FormatError, match="NaN"):
            data[index]
        sizes.add(temporary_bytes(data))
    assert len(sizes) == 1


@pytest.mark.posix
@pytest.mark.parametrize("name", ["lerobot_pictures", "minari_pictures"])
def test_a_temporary_file_in_memory_is_bounded_and_the_frames_stay_the_same(name, monkeypatch):
    options = {"chunk": 2, "pipeline": T.Stack("action", 2)}
    whole = gymbal.Dataset(FIXTURES / name, **options)
    list(whole)
    monkeypatch.setattr("tempfile.tempdir", "/dev/shm")
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    monkeypatch.setattr("gymbal.datasets.scratch._MOST_IN_MEMORY", limit := temporary_bytes(whole) - 1)
    data = gymbal.Dataset(FIXTURES / name, chunk=2, pipeline=whole.pipeline)
    with pytest.warns(UserWarning, match="set TMPDIR"):
        require_frames(data, list(map(whole.episode, range(whole.num_episodes))))
    assert temporary_bytes(data) <= limit
    monkeypatch.delenv("TMPDIR")
    assert len(list(gymbal.Dataset(FIXTURES / name, chunk=2, pipeline=whole.pipeline))) == len(whole)


def test_a_large_array_and_a_range_of_frames_are_read_whole():
    episodes = [
        episode | {"observation.cloud": np.arange(6000.0).reshape(5, 400, 3)} for episode in ramps(5, 5)
    ]
    data = gymbal.Dataset(lerobot(episodes), keys=list(episodes[0]))
    require_frames(data, episodes)
    np.testing.assert_equal(data.raw_frames(1, 2, 4), {key: x[2:4] for key, x in episodes[1].items()})


@pytest.mark.parametrize("name", ["lerobot", "lerobot_pictures", "minari", "minari_pictures"])
def test_recordings_of_the_release_open_whole(name):
    data = gymbal.Dataset(FIXTURES / name)
    assert not data.unread
    require_frames(data, raw_episodes(FIXTURES / name))


@pytest.mark.posix
def test_open_files_are_bounded_and_threads_may_share_a_dataset():
    folder = filmed("v2.1", (1,) * (MOST_OPEN + 8), cameras=("top", "wrist"))
    before = len(os.listdir("/dev/fd"))
    data = gymbal.Dataset(folder)
    with ThreadPoolExecutor(3) as pool:
        assert [sample[STATE][0] for sample in pool.map(data.__getitem__, range(40))] == list(
            range(0, 4000, 100)
        )
    assert len(os.listdir("/dev/fd")) <= before + MOST_OPEN + 1
    del data
    assert len(os.listdir("/dev/fd")) <= before


def test_a_transform_sees_first_at_an_episodes_first_frame_and_not_at_a_windows():
    class IsFirst(T.Transform):
        def apply(self, sample, context):
            if STATE in sample:
                sample[STATE] = np.full_like(sample[STATE], context.first is not None)

    data = gymbal.Dataset(filmed(), pipeline=[IsFirst(STATE), T.Stack(STATE, 2)])
    assert [data[time][STATE][:, 0].tolist() for time in range(3)] == [[1, 1], [1, 0], [0, 0]]
    require_frames(data, [data.episode(index) for index in range(data.num_episodes)])


class Draw(T.Transform):
    """A user's augmentation, which shows what it drew."""

    def apply(self, sample, context):
        assert not context.learns
        assert not context.is_training
        if context.augments:
            sample[STATE] = context.uniform(sample[STATE]).astype(float)


def drawing(seed=0):
    return gymbal.Dataset("set", pipeline=[Draw(STATE), T.Stack(STATE, 2)], training=True, seed=seed)


def test_training_draws_anew_for_each_sample_but_once_for_its_history():
    filmed()
    one, same, other = ([data[5][STATE] for _ in range(3)] for data in (drawing(), drawing(), drawing(1)))
    np.testing.assert_equal(one, same)
    assert len({x.tobytes() for x in one + other}) == 6
    assert all((x[0] == x[1]).all() for x in one)
    data = drawing()
    assert len({data.episode(0)[STATE].tobytes() for _ in range(2)}) == 2
    assert gymbal.Dataset("set", pipeline=data.pipeline)[5][STATE].tolist() == [[4, -4], [5, -5]]


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_workers_give_the_frames_with_draws_that_differ_by_worker_and_epoch_and_can_be_repeated():
    from torch.utils.data import DataLoader

    def jitters(*loaders):
        """One frame again and again, from a new dataset that has already opened its files."""
        stages = [T.Scale("observation.images", 1 / 255), T.ColorJitter("observation.images", brightness=0.9)]
        data = gymbal.Dataset("set", pipeline=stages, training=True, seed=0)
        data[0]
        found = []
        for epochs, options in loaders:
            loader = DataLoader(data, 2, sampler=[10] * 4, **{"multiprocessing_context": "fork"} | options)
            for batch in (batch for _ in range(epochs) for batch in loader):
                assert (list(batch["task"]), batch[STATE].tolist()) == ([TASKS[1]] * 2, [[101, -1]] * 2)
                found += batch[TOP][:, 0, 0, 0].tolist()
        return found

    filmed(cameras=("top", "wrist"))
    two, one = {"num_workers": 2}, {"num_workers": 1}
    forked = jitters((2, two), (1, one), (2, two | {"persistent_workers": True}))
    assert len(set(forked)) == 20
    assert jitters((2, two), (1, one | {"multiprocessing_context": "spawn"})) == forked[:12]
