import json
import os
import signal
import subprocess
import sys
import time
import tracemalloc
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal import GymbalError, UsageError
from gymbal.batch.layout import Layout
from gymbal.testing import Counter, Nim, conformance
from tests.datasets.folders import FIXTURES, FORMATS, Cameras, numpy_stats, picture, record
from tests.engines.traps import ArmedCounter, raise_error
from tests.texts import LINES, Talker
from tests.toys import Echo, Relay, Says, Scripted, counters, frames, zeros

pytestmark = pytest.mark.slow  # PyArrow takes a while to import

each_format = pytest.mark.parametrize("format", FORMATS)
BATCHES = {
    "nested": lambda: gymbal.make(Echo, 3),
    "scalars": lambda: gymbal.make(partial(Echo, spaces.Box(-1, 1, (), np.float64)), 2),
    "turns": lambda: gymbal.make(Nim(3)),
    "turns from one stone": lambda: gymbal.make(Nim(2, stones=1)),
    "joiners": lambda: gymbal.make(Relay(3)),
    "both flags": lambda: gymbal.make(partial(Counter, 3, "both"), 2),
    "time limit": lambda: gymbal.TimeLimit(gymbal.make("Pendulum-v1", 3), 7),
}


def read(folder="set"):
    return list(gymbal.read_episodes(folder))


def column(key, folder="set"):
    return [episode[key].ravel().tolist() for episode in read(folder)]


def by_key(root, space, nest):
    return {leaf.key: leaf.pick(nest) for leaf in Layout(root, space).leaves}


def play_at_random(env, calls=120):
    """Masked steps and resets. Returns the whole episodes as Minari has them, kept row by row in lists."""
    spec, rng, policy = env.spec, np.random.default_rng(0), gymbal.random_policy(env.spec, 0)
    lives, finished, agents = {}, [], len(spec.agents)

    def append(row, arrays):
        for key, x in arrays.items():
            lives[row].setdefault(key, []).append(x[row].copy())

    step = env.reset(seed=0)
    for call in count():
        seen = by_key("observation", spec.observation_space, step.observation) | {"reward": step.reward}
        seen |= {"legal": step.legal} if spec.masked else {}
        seen |= {"agent": np.arange(spec.rows) % agents} if agents > 1 else {}
        for row in np.flatnonzero(step.valid):
            lives[row] = {} if step.first[row] else lives[row]
            append(row, seen)
            life = {key: np.array(x) for key, x in lives[row].items()}
            if (step.terminated[row] or step.truncated[row]) and not step.first[row]:
                life["reward"] = np.r_[life["reward"][:2].sum(), life["reward"][2:]]
                is_last = np.arange(len(life["reward"]))[::-1] == 0
                ends = {name: is_last & getattr(step, name)[row] for name in ("terminated", "truncated")}
                finished.append(life | ends)
        for x in seen.values():
            x[...] = 0 if x is not step.legal else x  # they are the caller's
        if call == calls:
            break
        if rng.random() < 0.3:
            step = env.reset(where=step.world_done | (rng.random(spec.num_envs) < 0.15))
        else:
            where, actions = rng.random(spec.num_envs) < 0.8, policy(step)
            for row in np.flatnonzero(step.acting & where.repeat(agents)):
                append(row, by_key("action", spec.action_space, actions))
            step = env.step(actions, where=where)
    return finished


def as_minari_reads(folder):
    import minari

    dataset = minari.MinariDataset(Path(folder) / "data")
    episodes = [
        by_key("observation", dataset.observation_space, episode.observations)
        | by_key("action", dataset.action_space, episode.actions)
        | {"reward": episode.rewards, "terminated": episode.terminations, "truncated": episode.truncations}
        | episode.infos
        for episode in dataset
    ]
    assert dataset.total_steps == sum(len(episode["reward"]) for episode in episodes)
    return episodes


@pytest.mark.parametrize("format", ["lerobot", pytest.param("minari", marks=pytest.mark.both)])
@pytest.mark.parametrize("held", [2, 1024])
@pytest.mark.parametrize("batch", BATCHES)
def test_the_dataset_has_exactly_the_whole_episodes(format, held, batch, monkeypatch):
    monkeypatch.setattr("gymbal.datasets.spool._MOST_HELD", held)
    monkeypatch.setattr("gymbal.datasets.writer._WAITING_BYTES", 30000)
    monkeypatch.setattr("gymbal.datasets.schema._BLOCK_BYTES", 100)
    monkeypatch.setattr("gymbal.datasets.lerobot.writer._FILES_IN_CHUNK", 2)
    monkeypatch.setattr("gymbal.datasets.lerobot.writer.LISTING_BYTES", 20000)
    with gymbal.Record(BATCHES[batch](), "set", format=format, unfinished="drop") as env:
        expected = play_at_random(env)
    episodes = read()
    assert len(episodes) == len(expected) == env.episodes > 5
    if format == "minari":
        np.testing.assert_equal(as_minari_reads("set"), expected)
    for ours, theirs in zip(episodes, expected, strict=True):
        for key, x in theirs.items():
            x = x if format == "minari" else x[: len(theirs["reward"])]
            np.testing.assert_array_equal(ours.get(key, ours.get(f"next.{key}")), x, key, strict=True)
    if format == "lerobot":
        assert np.concatenate(column("index")).tolist() == list(range(sum(map(len, column("index")))))
        assert column("frame_index") == [list(range(len(episode["reward"]))) for episode in expected]


def test_it_conforms():
    numbers = count()
    conformance(lambda: gymbal.Record(gymbal.make(Nim(3)), f"set-{next(numbers)}"))


@each_format
def test_it_records_under_autoreset(format):
    with gymbal.AutoReset(gymbal.Record(counters(2, 3), "set", format=format)) as env:
        now = env.reset(seed=0)
        for _ in range(5):
            now = env.step(zeros(now))
    assert [x[:2] for x in column("observation")] == [[0, 1], [0, 1], [100, 101]]


@each_format
def test_it_keeps_the_quick_step_and_reset(format, monkeypatch):
    with gymbal.AutoReset(gymbal.Record(inner := counters(2, 3), "set", format=format)) as env:
        now = env.reset(seed=0)
        calls, quick = [], inner.step_and_reset
        monkeypatch.setattr(inner, "step_and_reset", lambda *a, **k: calls.append(1) or quick(*a, **k))
        for _ in range(5):
            now = env.step(zeros(now))
    assert (len(calls), len(read())) == (5, 3)


def test_a_wrapper_that_cuts_episodes_is_refused_around_it():
    with pytest.raises(UsageError, match="outside"):
        gymbal.TimeLimit(gymbal.make(lambda: gymbal.Record(counters(3), "set")), 2)


@pytest.mark.needs("torch")
def test_it_records_tensors():
    import torch

    with gymbal.Record(gymbal.ToTorch(counters(2)), "set") as env:
        env.reset(seed=0)
        for action in (1, 0):
            env.step(torch.tensor([action]), where=torch.tensor([True]))
    assert (column("observation"), column("action")) == ([[0, 1]], [[1, 0]])


def test_a_step_without_an_action_is_folded_into_the_one_before():
    class Idle(gymbal.Wrapper):
        def step(self, actions, *, where=None):
            step = self.env.step(actions, where=where)
            step.acting &= step.observation[:, 0] != 1
            return step

    record(Idle(counters(3)), episodes=1, format="minari")
    assert (column("observation"), column("reward")) == ([[0, 2, 3]], [[2, 1]])


@each_format
def test_a_crashed_episode_is_left_out(format):
    batch = gymbal.make(partial(ArmedCounter, 2), 2, on_error="restart")
    with gymbal.Record(batch, "set", format=format) as env:
        step = env.step(zeros(env.reset(seed=0)))
        env.call("arm", ("step", raise_error), where=[True, False])
        assert env.step(zeros(step)).info["crashed"].tolist() == [True, False]
    assert [x[:2] for x in column("observation")] == [[0, 1]]


def test_a_car_that_crashes_is_an_episode_like_any_other():
    record(gymbal.make(partial(Says, length=2, info={"crashed": True})))
    assert len(read()) == 3


def test_first_ready_stepping_gives_the_episodes_of_lockstep():
    for folder, options in {"lockstep": {}, "ready": {"workers": 2, "wait_for": 1}}.items():
        with gymbal.Record(gymbal.make([partial(Counter, 2), partial(Counter, 5)], **options), folder) as env:
            gymbal.evaluate(env, lambda step: step.observation.reshape(2).astype(int) % 2, 6, seed=0)
    ours, theirs = (
        sorted([each[key].tolist() for key in ("observation", "action", "reward")] for each in read(folder))
        for folder in ("ready", "lockstep")
    )
    assert (len(ours), ours) == (6, theirs)


def test_a_refused_action_leaves_no_trace_and_an_interrupt_no_gap():
    class Interrupted(gymbal.Wrapper):
        def step(self, actions, *, where=None):
            step = self.env.step(actions, where=where)
            if step.observation[0, 0] == 102:
                raise KeyboardInterrupt
            return step

    with gymbal.Record(Interrupted(counters(3)), "set") as env:
        env.reset(seed=0)
        with pytest.raises(UsageError):
            env.step([7])
        for action in (1, 0, 1):
            env.step([action])
        env.reset()
        env.step([0])
        with pytest.raises(KeyboardInterrupt):
            env.step([0])
        with pytest.raises(UsageError, match="reset"):
            env.step([0])
    assert column("action") == [[1, 0, 1]]


@each_format
def test_a_failing_simulator_keeps_the_finished_episodes(format):
    worlds = [partial(Counter, 1), partial(Scripted, lambda: 1 / 0, at=4)]
    with pytest.raises(gymbal.SimulatorError):
        record(gymbal.make(worlds), episodes=100, format=format)
    assert len(read()) == 3


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(
    ("format", "failing"), [("minari", 2), ("minari", 4), ("lerobot", 1), ("lerobot", 5)]
)
def test_a_flush_that_fails_at_any_file_loses_nothing(format, failing, is_late, error, monkeypatch):
    calls, replace = count(1), os.replace

    def fail(*paths):
        is_failing = next(calls) == failing
        if is_late or not is_failing:
            replace(*paths)
        if is_failing:
            raise error

    with gymbal.Record(counters(1), "set", format=format, flush_seconds=np.inf) as env:
        for _ in range(3):
            env.step(zeros(env.reset()))
        monkeypatch.setattr(os, "replace", fail)
        with pytest.raises(GymbalError if isinstance(error, OSError) else KeyboardInterrupt):
            env.flush()
        assert column("reward") == [[1]] * env.episodes in ([[1]], [[1]] * 3)
        env.step(zeros(env.reset()))
    assert [x[0] for x in column("observation")] == [0, 100, 200, 300]
    if format == "lerobot":
        assert gymbal.load_stats("set")["observation"]["count"] == 4


@each_format
def test_after_a_flush_fails_in_a_step_the_stack_refuses_until_it_is_reset(format, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with gymbal.AutoReset(gymbal.Record(counters(1, 5), "set", format=format)) as env:
        env.reset(seed=0)
        with monkeypatch.context() as patch, pytest.raises(GymbalError, match=r"has 0 episodes: .*No space"):  # noqa: PT012
            patch.setattr(os, "replace", full_disk)
            env.step([0, 0])
        with pytest.raises(UsageError, match="reset"):
            env.step([0, 0])
        env.reset()
        env.step([0, 0])
    assert [x[0] for x in column("observation")] == [0, 200]  # the failed call had begun another


@each_format
def test_a_killed_run_leaves_the_episodes_that_were_flushed(format):
    code = f"""
import gymbal
from tests.datasets.folders import Cameras
env = gymbal.Record(gymbal.make(Cameras, 2), "set", format={format!r}, flush_seconds=0, video="observation")
policy = gymbal.random_policy(env.spec)
gymbal.evaluate(env, policy, 10**6, progress=lambda _: print(env.episodes, flush=True))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(FIXTURES.parents[2]), *sys.path])}
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, env=environment) as process:
        try:
            # While it is stopped, its folder is as a kill at that moment would leave it.
            for pause in np.linspace(0, 0.02, 8):
                flushed = int(process.stdout.readline())
                time.sleep(pause)
                process.send_signal(signal.SIGSTOP)
                os.waitpid(process.pid, os.WUNTRACED)
                assert len(read()) >= flushed
                process.send_signal(signal.SIGCONT)
        finally:
            process.kill()
        flushed = max([flushed, *map(int, process.stdout)])
    assert process.returncode == -signal.SIGKILL
    episodes = read()
    assert len(episodes) >= flushed >= 16
    for number, episode in enumerate(episodes):
        assert episode["observation.state"][:4].tolist() == [[number // 2, time] for time in range(4)]
    if format == "minari":
        np.testing.assert_equal(as_minari_reads("set"), episodes)
    else:
        assert len(frames(f"set/videos/observation.top/chunk-000/file-{len(episodes) - 1:03}.mp4")) == 4
    record(gymbal.make(Cameras), episodes=1, format=format, append=True)  # the kill has freed the lock
    assert len(read()) == len(episodes) + 1


def test_cameras_become_videos_with_a_frame_for_each_action():
    shapes = {"top": (32, 48, 3), "../odd": (33, 35, 3), "first": (3, 32, 40), "grid": (7, 7, 3)}
    video = [f"observation.{name}" for name in ("top", "../odd", "first")]
    record(gymbal.make(partial(Cameras, **shapes)), fps=12.5, video=video)
    features = json.loads(Path("set/meta/info.json").read_text())["features"]
    sizes = {"top": (32, 48, 3), ".._odd": (33, 35, 3), "first": (32, 40, 3)}
    assert sorted(os.listdir("set/videos")) == sorted(f"observation.{name}" for name in sizes)
    for name, shape in sizes.items():
        assert tuple(features[f"observation.{name}"]["shape"]) == shape
        film = np.array(frames(f"set/videos/observation.{name}/chunk-000/file-002.mp4"), float)
        assert np.abs(film - [picture(shape, 2, time) for time in range(4)]).mean() < 3
    assert read()[2]["observation.grid"].tolist() == [picture((7, 7, 3), 2, t).tolist() for t in range(4)]
    np.testing.assert_allclose(column("timestamp")[1], [0, 0.08, 0.16, 0.24], 1e-6)
    np.testing.assert_allclose(255 * gymbal.load_stats("set")["observation.top"]["mean"].ravel(), [30, 25, 0])


def test_a_picture_that_is_small_or_has_only_small_values_is_exact_by_default():
    shapes = {"camera": (64, 80, 3), "small": (63, 80, 3)}
    record(gymbal.make(partial(Cameras, 5, **shapes)), "bright")  # its red reaches 80
    assert os.listdir("bright/videos") == ["observation.camera"]
    record(gymbal.make(partial(Cameras, 4, **shapes)), "dim")
    assert not Path("dim/videos").exists()
    for folder, name in (("bright", "small"), ("dim", "camera")):
        np.testing.assert_array_equal(read(folder)[2][f"observation.{name}"][3], picture(shapes[name], 2, 3))


@pytest.mark.parametrize("fps", [31.25, 125 / 3, 30 / 7, 0.5])
def test_frames_and_their_video_have_the_times_of_a_fractional_rate(fps):
    import av

    simulator = Cameras(9)
    simulator.metadata = {"render_fps": fps}
    record(gymbal.make(simulator), episodes=1, video="observation")
    with av.open("set/videos/observation.top/chunk-000/file-000.mp4") as film:
        times = [frame.time for frame in film.decode(video=0)]
    np.testing.assert_allclose([times, *column("timestamp")], [np.arange(9) / fps] * 2, 1e-6)


def test_a_repeated_action_is_one_frame_that_lasts_as_long():
    record(gymbal.ActionRepeat(gymbal.make("CartPole-v1"), 4), episodes=1)
    assert column("timestamp")[0][1] == pytest.approx(4 * 0.02)


@pytest.mark.both
@each_format
def test_pictures_that_are_not_video_are_exact(format):
    shapes = {"a/top": (32, 48, 3), "first": (3, 32, 40), "image": (7, 7, 3), "grey": (32, 32)}
    record(gymbal.make(partial(Cameras, **shapes)), format=format, video=False)
    for episodes in [read(), *([as_minari_reads("set")] if format == "minari" else [])]:
        for name, shape in shapes.items():
            np.testing.assert_array_equal(
                episodes[1][f"observation.{name}"][3], picture(shape, 1, 3), strict=True
            )


@pytest.mark.parametrize("shape", [(32, 32, 1), (32, 32, 4)])
def test_minari_takes_pictures_of_any_number_of_channels(shape):
    record(gymbal.make(partial(Cameras, odd=shape, top=(32, 32, 3))), format="minari")
    np.testing.assert_equal(as_minari_reads("set"), read())
    np.testing.assert_array_equal(read()[1]["observation.odd"][4], picture(shape, 1, 4))


@pytest.mark.both
def test_minari_finds_it_by_its_id(monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    record(env := gymbal.make(Echo), "echo-v2", format="minari")
    dataset = minari.load_dataset("echo-v2")
    assert (dataset.spec.version, len(dataset), dataset.action_space) == (2, 3, env.spec.action_space)
    assert list(minari.list_local_datasets()) == ["echo-v2"]


def test_the_stored_statistics_are_those_of_the_frames():
    stored = gymbal.load_stats(record(gymbal.make("Pendulum-v1", 2), flush_seconds=0))
    for key, entry in gymbal.compute_stats("set", keys=["observation", "action"]).items():
        for name, value in entry.items():
            np.testing.assert_allclose(stored[key][name], value, 1e-12)


@pytest.mark.parametrize("group", [100, 2**23])
def test_each_episodes_stored_statistics_are_those_of_its_frames(group, monkeypatch):
    import pyarrow.parquet as pq

    monkeypatch.setattr("gymbal.datasets.spool._MOST_HELD", 5)
    monkeypatch.setattr("gymbal.datasets.schema._BLOCK_BYTES", group)
    record(gymbal.make("CartPole-v1", 3), episodes=12)
    listing = pq.read_table("set/meta/episodes").to_pylist()
    for stored, episode in zip(listing, read(), strict=True):
        for key in episode.keys() - {"reward"}:
            x = episode[key].reshape(stored["length"], -1).astype(float)
            for name, value in numpy_stats(x).items():
                np.testing.assert_allclose(stored[f"stats/{key}/{name}"], value, 1e-12, 1e-15, strict=False)


def test_a_matrix_has_statistics_along_its_last_axis_as_in_lerobot():
    record(gymbal.make(partial(Cameras, depth=(40, 30))))
    depths = np.concatenate([episode["observation.depth"] for episode in read()])
    stored = gymbal.load_stats("set")["observation.depth"]
    np.testing.assert_allclose(stored["mean"], depths.mean(axis=(0, 1)))
    assert stored["count"] == 12


@pytest.mark.both
def test_a_minari_that_would_split_a_long_episode_refuses_it(monkeypatch):
    import minari

    monkeypatch.setattr("gymbal.datasets.minari.writer._MOST_STEPS", 2)
    record(counters(3), format="minari")
    with pytest.raises(ValueError, match="does not support") if minari.__version__ < "0.6" else nullcontext():
        assert len(as_minari_reads("set")) == 3


def test_a_column_that_has_an_infinity_is_recorded_without_statistics():
    record(gymbal.make(partial(Says, length=2, observation=np.float32([np.inf]))))
    assert column("observation")[2][1] == np.inf
    assert gymbal.load_stats("set").keys() & {"observation", "action"} == {"action"}


@each_format
def test_long_episodes_wait_on_disk(format, monkeypatch):
    monkeypatch.setattr("gymbal.datasets.spool._HELD_BYTES", 2**18)
    with gymbal.Record(gymbal.make(partial(Cameras, 10**6, top=(64, 64, 3)), 2), "set", format=format) as env:
        env.reset()
        tracemalloc.start()
        for _ in range(200):  # 5 MB
            env.step(np.zeros((2, 1)))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**20
    assert [episode["observation.state"][199].tolist() for episode in read()] == [[0, 199]] * 2


@each_format
def test_a_folder_with_anything_in_it_is_never_touched(format):
    Path("full").mkdir()
    Path("empty").mkdir()
    Path("full/notes").write_text("mine")
    for folder in ("full", "full/notes", record(counters(1), "empty", format=format)):
        with pytest.raises(UsageError, match="never overwrites"):
            gymbal.Record(counters(1), folder, format=format)
    with pytest.raises(UsageError, match=r"cannot record in .*notes/deeper"):
        gymbal.Record(counters(1), "full/notes/deeper", format=format)
    assert (os.listdir("full"), Path("full/notes").read_text(), len(read("empty"))) == (["notes"], "mine", 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "minary"}, "close matches: minari"),
        ({"fps": 0}, "fps must be"),
        ({"unfinished": True}, "unfinished must be one of"),
        ({"video": ["observation"]}, "video has 'observation', but the pictures"),
        ({"task": 3}, "task must be text"),
        ({"task_key": "observation"}, "unknown text for task_key"),
        ({"flush_seconds": np.nan}, "flush_seconds must be"),
    ],
)
def test_bad_arguments_leave_no_folder(options, message):
    with pytest.raises(UsageError, match=message):
        gymbal.Record(counters(1), "set", **options)
    assert not Path("set").exists()


@each_format
def test_the_first_releases_recordings_still_open(format):
    """The fixtures are never written anew. They have one game of Nim from 4 stones, taken one by one."""
    first, second = read(FIXTURES / format)
    assert first["observation"][:2].tolist() == [[4], [2]]
    assert first["legal"][:2].tolist() == [[True, True, True], [True, True, False]]
    assert (first["action"].tolist(), first["reward"].tolist()) == ([0, 0], [0, -1])
    assert (second["agent"][0], second["reward"].tolist()) == (1, [0, 1])


@each_format
def test_the_first_releases_recordings_of_pictures_still_open_whole(format):
    """They are never written anew either, and have two episodes of `Cameras`."""
    folder = FIXTURES / f"{format}_pictures"
    episodes, times = read(folder), range(4 + (format == "minari"))
    assert len(episodes) == 2
    for number, episode in enumerate(episodes):
        assert episode["observation.state"].tolist() == [[number, time] for time in times]
        assert episode["observation.grid"].tolist() == [picture((2, 2, 3), number, t).tolist() for t in times]
        assert (episode["action"].ravel().tolist(), episode["reward"].sum()) == ([0, 0.25, 0.5, 0.75], 4)
        if format == "minari":
            np.testing.assert_equal(
                episode["observation.top"], [picture((32, 32, 3), number, t) for t in times]
            )
        else:
            film = np.array(frames(folder / f"videos/observation.top/chunk-000/file-{number:03}.mp4"), float)
            assert np.abs(film - [picture((64, 96, 3), number, t) for t in times]).mean() < 3


@each_format
def test_a_restore_records_no_jump_and_no_episode_twice(format):
    with gymbal.AutoReset(gymbal.Record(counters(2), "set", format=format, unfinished="drop")) as env:
        env.reset()
        at_start = env.snapshot()
        env.step([0])
        midway = env.snapshot()
        for saved, actions in (
            (midway, [1, 0, 0]),
            (at_start, [0] * 4),
            (at_start, [0, 0]),
            (at_start, [1, 0]),
        ):
            env.restore(saved)
            for action in actions:
                env.step([action])
    assert column("action") == [[0, 0], [0, 0], [1, 0]]
    assert [frames[:2] for frames in column("observation")] == [[100, 101], [0, 1], [0, 1]]


@each_format
def test_a_text_observation_reads_back_as_the_same_strings(format):
    lines = [line for line in LINES if "\ud83d" not in line]  # UTF-8 cannot hold half a surrogate pair
    data = gymbal.Dataset(record(gymbal.make(partial(Talker, lines)), episodes=6, format=format))
    samples = [*data, *map(data.last_observation, range(data.num_episodes))]
    found = {(int(sample["observation.line"]), sample["observation.said"]) for sample in samples}
    assert found == set(enumerate(lines))
