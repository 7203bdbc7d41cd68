"""`gymbal stats --compute`, `gymbal stats --plot` and `gymbal run --record`."""

import json
from pathlib import Path

import numpy as np
import pytest

import gymbal
from gymbal import transforms as T
from gymbal.cli.plot import Plot
from tests.cli.test_convert_and_show import command
from tests.datasets.folders import FORMATS, lerobot, ramps
from tests.datasets.test_demos import robomimic

pytestmark = pytest.mark.slow

CAMERA = {"mean": [[[0.5]]] * 3, "count": [7]}


def stats(*arguments):
    return command("stats", "set", *arguments)


@pytest.mark.parametrize("format", FORMATS)
def test_run_records_each_episode_in_raw_units(format):
    gymbal.Pipeline(T.Scale("observation", 100)).save("pipeline")
    options = [
        "--envs",
        "3",
        "--episodes",
        "5",
        "--pipeline",
        "pipeline",
        "--record",
        "set",
        "--format",
        format,
    ]
    told = json.loads(command("run", "CartPole-v1", *options, "--json"))
    episodes = list(gymbal.read_episodes("set"))
    assert (len(episodes), sum(episode["reward"].sum() for episode in episodes)) == (5, told["steps"])
    assert max(np.abs(episode["observation"][0]).max() for episode in episodes) <= 0.05
    stats("--compute", "--overwrite")
    assert gymbal.load_stats("set")["action"]["count"] == told["steps"]


def test_compute_writes_lerobots_layout_where_there_is_none():
    lerobot(ramps(2, 3))
    assert "written: " in stats("--compute")
    written = json.loads(Path("set/meta/stats.json").read_text())
    assert written.keys() == {"observation.state", "action", "next.reward"}
    assert (written["action"]["max"], written["next.reward"]["min"]) == ([112, 10], [-2])
    assert repr(written["action"]["count"]) == "[5]"
    assert "the stored statistics agree with the data" in stats("--compute")


def test_an_hdf5_file_has_its_statistics_beside_it():
    file = robomimic()
    assert "there is no lift.stats.json beside it" in command("stats", file, "--compute")
    assert "the stored statistics agree with the data" in command("stats", file, "--compute")
    assert json.loads(command("stats", file, "--json"))["stats"]["action"]["max"] == [10 / 10] * 7


def test_compute_shows_what_is_off_and_replaces_it_only_when_asked():
    file = lerobot(ramps(50, 50)) / "meta/stats.json"
    file.write_text(before := json.dumps({"action": {"q99": [108.51, 10]}, "observation.images.top": CAMERA}))
    difference = "action: the stored q99 is off in dimension 0: it is 108.51, against 158.01 in the data"
    *_, off, note = stats("--compute").splitlines()
    assert off == f"{difference}, of which 50.0% lie below it"
    assert note.startswith("not written: ")
    with pytest.raises(gymbal.UsageError, match="exists: give --overwrite"):
        stats("--compute", "--out", str(file))
    assert file.read_text() == before
    told = json.loads(stats("--compute", "--overwrite", "--json"))
    assert (told["differences"], told["written"]) == ([off], str(file.absolute()))
    after = json.loads(file.read_text())
    assert (after["action"]["q99"], after["observation.images.top"]) == (pytest.approx([158.01, 10]), CAMERA)


def test_stored_statistics_with_a_nan_can_be_replaced():
    file = lerobot(ramps(3)) / "meta/stats.json"
    file.write_text(json.dumps({"action": {"mean": [np.nan, 0]}, "observation.images.top": CAMERA}))
    assert "the mean of action is not finite" in stats("--compute", "--overwrite")
    assert gymbal.load_stats("set").keys() >= {"action", "observation.images.top"}


def test_compute_takes_a_pipeline_windows_and_keys():
    lerobot(ramps(3))
    gymbal.Pipeline(T.Relative("action", to="observation.state")).save("pipeline")
    stats(
        "--compute",
        "--pipeline",
        "pipeline",
        "--chunk",
        "2",
        "--key",
        "action",
        "--key",
        "observation.state",
        "--out",
        "a.json",
    )
    written = gymbal.load_stats("a.json")
    assert (written.keys(), written["action"]["max"].tolist()) == ({"action", "observation.state"}, [11, 10])
    assert not Path("set/meta/stats.json").exists()


def test_the_plot_has_each_dimensions_histogram_and_bounds(monkeypatch):
    figures, write = [], Plot.write
    monkeypatch.setattr(Plot, "write", lambda plot: (figures.append(plot.figure), write(plot)))
    (lerobot(ramps(101)) / "meta/stats.json").write_text(json.dumps({"action": {"q99": [70, 0]}}))
    stats("--plot", "a.png", "--key", "action")
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    first, second = figures[0].axes
    assert (first.get_title(), second.get_title()) == ("action [0]", "action [1]")
    assert [line.get_xdata()[0] for line in first.lines] == [10, 110, 11, 109, 70]
    np.testing.assert_allclose(first.patches[0].get_data().values, np.full(101, 1 / 101))


@pytest.mark.parametrize(
    "arguments",
    [
        ["stats", "set", "--overwrite"],
        ["stats", "set", "--chunk", "2"],
        ["run", "CartPole-v1", "--format", "minari"],
    ],
)
def test_an_option_that_would_do_nothing_is_refused(arguments):
    with pytest.raises(gymbal.UsageError, match="need"):
        command(*arguments)


def test_statistics_in_other_units_never_become_the_datasets_own():
    lerobot(ramps(3))
    with pytest.raises(gymbal.UsageError, match="need --out"):
        stats("--compute", "--overwrite", "--chunk", "2")


def test_overwrite_leaves_the_file_that_a_hubs_cache_links_to():
    lerobot(ramps(3))
    own, blob = Path("set/meta/stats.json"), Path("blob")
    blob.write_text("{}")
    own.unlink(missing_ok=True)
    own.symlink_to(blob.absolute())
    stats("--compute", "--overwrite")
    assert (blob.read_text(), "action" in gymbal.load_stats("set")) == ("{}", True)


@pytest.mark.parametrize("format", FORMATS)
def test_a_run_that_fails_at_once_leaves_nothing_in_the_way_of_the_next(format):
    gymbal.Pipeline(T.Scale("nothing", 2)).save("pipeline")
    words = "run", "CartPole-v1", "--episodes", "1", "--record", "set", "--format", format
    with pytest.raises(gymbal.UsageError, match="nothing"):
        command(*words, "--pipeline", "pipeline")
    command(*words)
    assert len(list(gymbal.read_episodes("set"))) == 1
