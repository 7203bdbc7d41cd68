from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box

import gymbal
from gymbal import FormatError
from gymbal import transforms as T
from tests.datasets.folders import Cameras, edit, filmed, grey, record, rewrite, write_video

pytestmark = pytest.mark.slow

TOP = "observation.images.top"
VIDEOS = Path("set/videos", TOP)
LEVELS = [grey(number, time) for number, length in enumerate((9, 4, 7)) for time in range(length)]


def is_frame(picture, index):
    return np.abs(picture.astype(int) - LEVELS[index]).max() < 4


@pytest.mark.parametrize(
    ("version", "codec"), [("v2.0", "libx264"), ("v3.0", "libx264"), ("v3.0", "libsvtav1")]
)
def test_each_frame_gets_its_own_picture_in_any_order(version, codec):
    data = gymbal.Dataset(filmed(version, codec=codec, shape=(64, 64)))
    for index in [*np.random.default_rng(0).permutation(20), *range(20), 19, *range(19, -1, -1)]:
        assert is_frame(data[index][TOP], index)
    data[3][TOP][...] = 0
    assert is_frame(data[3][TOP], 3)
    assert [data.video_frames(number, TOP) for number in range(3)] == [9, 4, 7]


def test_episodes_and_statistics_have_a_video_only_if_it_is_named():
    filmed()
    assert TOP not in next(gymbal.read_episodes("set")) | gymbal.compute_stats("set")
    pictures = np.concatenate([episode[TOP] for episode in gymbal.read_episodes("set", keys=TOP)])
    assert all(map(is_frame, pictures, range(20)))
    bound = gymbal.Pipeline(T.Scale("observation", 1 / 255), {TOP: Box(0, 255, (32, 48, 3), np.uint8)})
    for options in ({"keys": "observation"}, {"pipeline": bound}):
        mean = gymbal.compute_stats("set", **options)[TOP]["mean"]
        np.testing.assert_allclose(mean.ravel(), pictures.mean(axis=(0, 1, 2)) / 255, rtol=1e-6)


@pytest.mark.parametrize("format", ["lerobot", "minari"])
def test_statistics_are_the_same_though_an_episodes_pictures_do_not_fit_in_memory(format, monkeypatch):
    with gymbal.Dataset(record(gymbal.make(lambda: Cameras(7)), format=format, episodes=1)) as data:
        spaces = {key: data.spaces[key] for key in ("observation.top", "observation.state")}
    pipeline = gymbal.Pipeline([T.Resize("observation.top", (2, 2)), T.Stack("observation", 3)], spaces)
    options = {"chunk": 4, "keys": ["observation", "action", "task"]}
    whole, raw = gymbal.compute_stats("set", pipeline, **options), gymbal.compute_stats("set", **options)
    monkeypatch.setattr("gymbal.datasets.compute._SPAN_NUMBERS", 3 * 32 * 48 * 3)
    np.testing.assert_equal(gymbal.compute_stats("set", pipeline, **options), whole)
    np.testing.assert_equal(gymbal.compute_stats("set", **options), raw)


def cut(path, share):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "there is no file"),
        (lambda path: cut(path, 0.7), "truncated or damaged"),
        (lambda path: cut(path, 0), "is empty"),
        (lambda path: path.write_text("ffconcat version 1.0\nfile 0.mp4\n"), "truncated or damaged"),
        (lambda path: write_video(path, LEVELS[10:13]), "too short: it has 3 of the episode's 4 frames"),
        (lambda path: write_video(path, LEVELS[9:13], shape=(16, 16)), r"has pictures of \(16, 16, 3\)"),
    ],
)
def test_a_bad_video_is_named_with_its_episode_and_spoils_no_other(damage, message):
    data = gymbal.Dataset(filmed("v2.1"))
    damage(VIDEOS / "1.mp4")
    for read in (lambda: data[9], lambda: data.episode(1), lambda: gymbal.compute_stats("set", keys=TOP)):
        with pytest.raises(FormatError, match=message) as caught:
            read()
        assert caught.match(r"episode 1: .*1\.mp4")
    assert is_frame(data[13][TOP], 13)


def test_a_video_that_is_cut_after_its_header_gives_the_right_frame_or_an_error():
    whole = (filmed(movflags="faststart") / "videos" / TOP / "0.mp4").read_bytes()
    for lost in (1, 20, 100, 250):
        (VIDEOS / "0.mp4").write_bytes(whole[:-lost])
        data, errors = gymbal.Dataset("set"), []
        for index in [*range(20), *range(19, -1, -1)]:
            try:
                assert is_frame(data[index][TOP], index)
            except FormatError as error:
                errors.append(str(error))
        assert errors
        assert all("0.mp4" in error and error.startswith("episode") for error in errors)


@pytest.mark.parametrize("time", [0.25, 0.23, 0.4, -0.1, 99])
def test_a_timestamp_without_a_frame_of_its_episode_never_gives_a_neighbour(time):
    times = np.float32([*np.arange(9) / 10, 0, 0.1, time, 0.3])
    rewrite(filmed() / "data/chunk-000/file-000.parquet", timestamp=times)
    data = gymbal.Dataset("set")
    assert is_frame(data[10][TOP], 10)
    with pytest.raises(FormatError, match=r"episode 1: .*0.mp4 has no frame"):
        data[11]
    assert is_frame(data[12][TOP], 12)
    if time == 0.23:
        assert is_frame(gymbal.Dataset("set", tolerance=0.04)[11][TOP], 11)


def test_an_episode_whose_part_of_a_shared_video_is_too_short_is_refused():
    ends = {f"videos/{TOP}/to_timestamp": [0.9, 1.2, 2.0]}
    rewrite(filmed() / "meta/episodes/chunk-000/file-000.parquet", **ends)
    with pytest.raises(FormatError, match=r"episode 1: .*0.mp4 is too short"):
        gymbal.Dataset("set")[12]


def test_a_cameras_name_cannot_lead_outside_the_folder():
    features = {
        "action": {"dtype": "float64", "shape": [2]},
        "../..": {"dtype": "video", "shape": [32, 48, 3]},
    }
    edit(filmed("v2.1") / "meta/info.json", features=features)
    with pytest.raises(FormatError, match="leads outside the dataset's folder"):
        gymbal.Dataset("set")[0]


def test_a_shared_video_that_has_lost_a_frame_gives_no_episode_its_neighbours():
    folder = filmed()
    write_video(VIDEOS / "0.mp4", LEVELS[1:])
    for index in (0, 10):
        with pytest.raises(FormatError, match=r"0.mp4 is too short or shifted: .* 1.9000 s, but .* 2.0000 s"):
            gymbal.Dataset(folder)[index]


def test_a_video_that_begins_late_gives_no_earlier_frame():
    folder = filmed("v2.1", (9,), output_ts_offset="0.2")
    with pytest.raises(FormatError, match=r"episode 0: .*0.mp4 is too short or shifted: it goes from 0.2"):
        gymbal.Dataset(folder)[5]


def test_reading_a_video_prints_nothing_though_ffmpegs_log_is_on(capfd):
    import av

    data = gymbal.Dataset(filmed())
    av.logging.restore_default_callback()  # as LeRobot does whenever it has written a video
    try:
        assert is_frame(data[5][TOP], 5)
    finally:
        av.logging.set_level(None)
    assert capfd.readouterr().err == ""
