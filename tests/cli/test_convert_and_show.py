"""`gymbal convert`, and `gymbal show` on a dataset."""

import json
import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import gymbal
from gymbal import FormatError, UsageError
from gymbal._utils.video import VideoEncoder
from gymbal.cli import app
from gymbal.cli.plot import Plot
from gymbal.testing import Nim
from tests.datasets.folders import Cameras, demonstration, lerobot, ramps, record
from tests.toys import Echo

pytestmark = pytest.mark.slow

TOP = (64, 64, 3)


def command(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", ["gymbal"])  # the command cuts them short
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def write(folder, episodes, **options):
    with gymbal.DatasetWriter(folder, **{"fps": 10} | options) as writer:
        for number, episode in enumerate(episodes):
            writer.add(episode, seed=number)
    return folder


def everything(folder, final=True):
    with gymbal.Dataset(folder) as data:
        episodes = [data.episode(number, final) for number in range(data.num_episodes)]
        return episodes, data.seeds, data.fps, data.spaces, data.videos


@pytest.mark.parametrize("source", [Echo, Nim(3), partial(Cameras, 5, top=TOP, first=(3, 32, 40))], ids=type)
def test_a_recording_comes_back_from_minari_as_it_was(source):
    record(gymbal.make(source), video=False, task="look", fps=12.5)
    assert "note" not in command("convert", "set", "there", "--format", "minari")
    assert "note" not in command("convert", "there", "back")
    ours, theirs = everything("back"), everything("set")
    np.testing.assert_equal(ours[0], theirs[0])
    assert ours[1:] == theirs[1:]
    assert Path("back/meta/info.json").read_text().count("agents") == isinstance(source, gymbal.Env)


def test_it_merges_formats_chooses_episodes_and_keeps_labels():
    flags = {
        "reward": np.float32([0, 0, 0, 1]),
        "terminated": np.arange(4) == 3,
        "truncated": np.zeros(4, bool),
    }
    episodes = [demonstration(n, top=TOP) | flags | {"task": f"task {n}"} for n in range(5)]
    labels = {"names": {"observation.state": ["episode", "time"]}, "robot_type": "arm"}
    write("first", episodes[:3], video="observation.top", **labels)
    write("second", episodes[3:], format="minari")
    Path("first/meta/modality.json").write_text("{}")
    text = command("convert", "first", "second", "both", "--episodes", "0,2-3")
    assert "wrote 3 episodes of 12 frames" in text
    assert "first: meta/modality.json" in text
    assert "wrote 1 episode" in command("convert", "second", "both", "--episodes", "1", "--append")
    found, seeds, fps, _, videos = everything("both")
    assert ([each["task"][0] for each in found], seeds) == ([f"task {n}" for n in (0, 2, 3, 4)], [0, 2, 0, 1])
    assert (fps, videos) == (10, [])  # one source has exact pictures, which must stay so
    np.testing.assert_array_equal(found[2]["observation.top"], episodes[3]["observation.top"])
    info = json.loads(Path("both/meta/info.json").read_text())
    assert (info["robot_type"], info["features"]["observation.state"]["names"]) == (
        "arm",
        ["episode", "time"],
    )
    assert "lossy compression of observation.top" in command("convert", "first", "copy")
    assert everything("copy")[4] == ["observation.top"]


def test_it_keeps_the_order_given_stretches_time_and_says_when_an_append_is_lossy():
    gap = {"timestamp": np.float32([0, 0.1, 0.4, 0.5])}
    write("first", [demonstration(0), demonstration(1) | gap])
    write("second", [demonstration(2)], format="minari")
    drop = ["--drop", "reward", "--drop", "terminated", "--drop", "truncated"]
    command("convert", "first", "second", "out", "--episodes", "1,2,0", "--fps", "20", *drop)
    found = everything("out")[0]
    assert [each["observation.state"][0, 0] for each in found] == [1, 2, 0]
    np.testing.assert_array_equal(found[0]["timestamp"], gap["timestamp"] / 2)
    write("exact", [demonstration(0, top=TOP)], video=False)
    write("filmed", [demonstration(0, top=TOP)], video="observation.top")
    assert "lossy compression of observation.top" in command("convert", "exact", "filmed", "--append")
    with pytest.raises(UsageError, match=r"stores observation\.top as video"):
        command("convert", "exact", "filmed", "--append", "--no-video")


def test_show_names_one_frozen_joint_but_no_idle_gripper_or_useless_discrete_action():
    states = np.random.default_rng(0).random((6, 12, 3))
    states[3, :, 1] = states[2, 4:10] = 0.5
    states[:, :, 2], states[:2, 6:, 2] = 0, 1  # the gripper
    times = np.arange(12)
    others = {"observation.cell": times.clip(0, 3) + (times > 10), "action": times % 3}
    write("set", [{"observation.state": state} | others for state in states])
    bad = json.loads(command("show", "set", "--json"))["bad"]
    assert bad == [{"episode": 3, "defects": ["observation.state is frozen throughout at index [1]"]}]


def test_it_says_what_minari_needs_and_the_source_lacks():
    lerobot(episodes := ramps(3, 2), "v2.1")
    text = command(
        "convert", "set", "out", "--format", "minari", "--drop", "observation.images", "--task", "go"
    )
    assert "the last observation of 2 episodes is unknown" in text
    with gymbal.Dataset("out") as data:
        with pytest.raises(FormatError, match="last observation"):
            data.episode(0, final=True)
        for key in ("observation.state", "action"):
            np.testing.assert_array_equal(data.episode(1, final=False)[key], episodes[1][key])


def test_what_does_not_fit_is_refused_before_anything_is_written():
    write("plain", [demonstration(0)])
    write("filmed", [demonstration(0, top=TOP)] * 2, video="observation.top")
    write("fast", [demonstration(0)], fps=50)
    cases = {
        "filmed, episode 0: the episode has the key observation.top": ["plain", "filmed", "out"],
        "differ in fps": ["plain", "fast", "out"],
        "never overwrites": ["plain", "fast"],
        "is one of the sources": ["plain", "plain", "--append"],
        "there is no episode 1": ["plain", "out", "--episodes", "0-1"],
        "--episodes takes up to": ["plain", "out", "--episodes", "0-99999999999"],
        "unknown key": ["plain", "out", "--drop", "state"],
    }
    for message, arguments in cases.items():
        with pytest.raises(UsageError, match=message):
            command("convert", *arguments)
        assert not Path("out").exists() or not os.listdir("out")
    assert len(everything("fast")[0]) == 1
    Path("filmed/videos/observation.top/chunk-000/file-001.mp4").unlink()
    with pytest.raises(FormatError, match=r"episode 1: .*file-001.mp4.* out has the 1 episode before that"):
        command("convert", "filmed", "out")


def test_show_names_every_bad_episode_and_no_good_one(monkeypatch):
    import pyarrow as pa
    import pyarrow.parquet as pq

    episodes = [demonstration(n, 12, top=TOP, wrist=(32, 32, 3)) for n in range(9)]
    noise = np.random.default_rng(0).integers(0, 100, TOP, np.uint8)
    for episode in episodes:
        episode["observation.top"] = episode["observation.top"] // 2 + noise
        episode |= {"observation.goal": np.ones((13, 2)), "task": "[red]Go\x1b[2J\nepisode 0: bad"}
    episodes[1]["action"][3] = np.nan
    episodes[2]["observation.top"][6:] = episodes[2]["observation.top"][6]
    episodes[3]["observation.wrist"][:] = 7
    episodes[4]["observation.state"][2:9] = 1
    for key in episodes[8].keys() - {"task"}:  # the robot waits
        episodes[8][key][:6] = episodes[8][key][0]
    write("set", episodes)
    table = pq.read_table(path := "set/data/chunk-000/file-001.parquet")
    times = table["timestamp"].to_numpy() - np.float32(0.1) * (np.arange(len(table)) == 4 * 12 + 5)
    pq.write_table(
        table.set_column(table.column_names.index("timestamp"), "timestamp", pa.array(times)), path
    )
    video = VideoEncoder(Path("set/videos/observation.top/chunk-000/file-006.mp4"), 64, 64, 10)
    for picture in episodes[6]["observation.top"][:9]:
        video.add(picture)
    video.close()
    Path("set/videos/observation.top/chunk-000/file-007.mp4").write_bytes(b"not a video")

    lines = command("show", "set").splitlines()
    assert lines[0] == "A dataset of 9 episodes and 108 frames, at 10 fps"
    assert ["observation.top", "uint8[64,", "64,", "3]", "video"] in map(str.split, lines)
    assert r"4        12      4     [red]Go\x1b[2J\nepisode 0: bad" in lines
    assert lines[-9].startswith("note: observation.goal stands still in 9 of 9 episodes")
    assert lines[-8:-2] == [
        "episode 1: action has NaN at frame 3, index [0]",
        "episode 2: observation.top is frozen from frame 6 to 11",
        "episode 3: observation.wrist is frozen from frame 0 to 11",
        "episode 4: observation.state is frozen from frame 2 to 8",
        "episode 5: a gap in time after frame 4: 0 s, not 0.1 s, and 1 more",
        "episode 6: the video of observation.top has the wrong length: 9 frames, not 12",
    ]
    assert lines[-2].startswith("episode 7: observation.top cannot be read")
    assert lines[-1] == "7 bad episodes: 1, 2, 3, 4, 5, 6, 7"

    figures = []
    monkeypatch.setattr(Plot, "write", lambda plot: figures.append(plot.figure))
    facts = json.loads(command("show", "set", "--episode", "4", "--plot", "episode.png", "--json"))
    assert [entry["episode"] for entry in facts["bad"]] == [4]
    panels = {axes.get_title("left"): axes for axes in figures[0].axes}
    np.testing.assert_array_equal(panels["action"].lines[0].get_ydata(), range(1, 13))
    np.testing.assert_array_equal(
        panels["observation.wrist"].images[0].get_array(), episodes[4]["observation.wrist"][0]
    )
