import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import gymbal
from gymbal import transforms as T
from gymbal.stats.faults import find_faults
from tests.transforms.catalog import SHARED, needs_shared

SAMPLES = SHARED / "samples"
ENTRY = {"mean": [1, 2], "std": [3, 4]}
DATA = np.random.default_rng(0).normal(100, 0.01, (30, 2))


def write(content, name="stats.json"):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content, indent=1).encode())
    return path


def listed(stats):
    return {key: {name: x.tolist() for name, x in entry.items()} for key, entry in stats.items()}


def episodes(*cuts):
    lines = []
    for index, part in enumerate(np.split(DATA, cuts)):
        entry = {name: getattr(part, name)(axis=0).tolist() for name in ("mean", "std", "min", "max")}
        lines.append(
            json.dumps({"episode_index": index, "stats": {"action": entry | {"count": [len(part)]}}})
        )
    return "\n".join(lines).encode()


@pytest.mark.parametrize(
    "document",
    [
        {"action": ENTRY},
        {"action": ENTRY, "num_transitions": 9},
        {"norm_stats": {"action": ENTRY | {"q01": None, "q99": None}}},
        {"bridge": {"action": ENTRY, "num_trajectories": 3}},
        {"norm_stats": {"bridge": {"action": ENTRY}}, "model_type": "openvla"},
    ],
)
def test_a_layout_is_known_by_its_content(document):
    assert listed(gymbal.load_stats(write(document, "anything.txt"))) == {"action": ENTRY}


def test_safetensors_are_known_by_their_content():
    data = safetensors.numpy.save({f"observation.state/{name}": np.float32(x) for name, x in ENTRY.items()})
    assert listed(gymbal.load_stats(write(data))) == {"observation.state": ENTRY}


def test_episodes_add_up_to_the_statistics_of_all_their_data():
    write({"action": ENTRY}, "meta/stats.json")
    write({"codebase_version": "v2.1"}, "meta/info.json")
    write(episodes(1, 12), "meta/episodes_stats.jsonl")
    entry = gymbal.load_stats(".")["action"]
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(entry[name], getattr(DATA, name)(axis=0), rtol=1e-10)
    assert entry["count"] == 30
    write({"codebase_version": "v2.1", "total_episodes": 4}, "meta/info.json")
    with pytest.raises(gymbal.FormatError, match="truncated: it has 3 of the 4 episodes"):
        gymbal.load_stats(".")


@pytest.mark.parametrize(
    "clean", [json.dumps({"ü": ENTRY}, indent=1, ensure_ascii=False).encode(), episodes(5)]
)
def test_a_byte_order_mark_crlf_and_blank_lines_change_nothing(clean):
    messy = b"\xef\xbb\xbf\r\n" + clean.replace(b"\n", b"\r\n \r\n") + b"\r\n\r\n"
    assert listed(gymbal.load_stats(write(messy))) == listed(gymbal.load_stats(write(clean)))


def test_one_of_several_datasets_is_chosen_by_name():
    path = write({"bridge": {"action": ENTRY}, "fractal": {"action": {"mean": 0}}})
    assert listed(gymbal.load_stats(path, "bridge")) == {"action": ENTRY}
    with pytest.raises(gymbal.UsageError, match="give the name of one: bridge, fractal"):
        gymbal.load_stats(path)
    with pytest.raises(gymbal.UsageError, match="close matches: bridge"):
        gymbal.load_stats(path, "brigde")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"action": {"mean": [0, float("nan")]}}, r"the mean of action is not finite: it is nan at \[1\]"),
        ({"action": {"mean": [0, 0], "std": [1]}}, "differ in width"),
        ({"action": {"mean": [0, [1]]}}, "not an array of numbers"),
        ({"fps": 30}, "holds no statistics"),
        ([1, 2], "holds no statistics"),
        (json.dumps({"action": ENTRY}).encode()[:-5], "truncated"),
        (episodes(5)[:-5], "truncated"),
        (episodes(5) + b"{}", "entry 3 is not the statistics of an episode"),
        (episodes() + episodes(), "episode 0 is there twice"),
        (b"[" * 40 + b"]" * 40, "nests past the limit of 32"),
        (b'{"a":' * 100_000, "nests past the limit of 32"),
        (b'{"\xff": 1}', "not UTF-8"),
        (b"", "empty"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_bad_file_is_named(content, message):
    with pytest.raises(gymbal.FormatError, match=rf"stats\.json.*{message}"):
        gymbal.load_stats(write(content))


def test_a_huge_file_and_an_empty_folder_are_refused():
    with pytest.raises(gymbal.FormatError, match="has no statistics"):
        gymbal.load_stats(".")
    os.truncate(write({"action": ENTRY}), 2**28 + 1)
    with pytest.raises(gymbal.FormatError, match="past the limit of 256 MiB"):
        gymbal.load_stats(".")


@needs_shared
@pytest.mark.filterwarnings("ignore:.*is constant in")
@pytest.mark.parametrize(
    ("path", "name", "key", "mode"),
    [
        ("lerobot_v1/pusht", None, "action", "min_max"),
        ("lerobot_v20/gr00t_picknplace", None, "observation.state", "quantile"),
        ("lerobot_v21/apple_storage", None, "action", "mean_std"),
        ("lerobot_v30/embedded_image", None, "action", "quantile"),
        ("lerobot_v30/nero_eval_act", None, "action", "quantile"),
        ("openpi/pi05_humanoid", None, "actions", "quantile"),
        ("openvla/oxe_mix", "berkeley_fanuc_manipulation", "action", "quantile"),
        ("octo/bridge", None, "action", "quantile"),
        ("gr00t/cube_to_bowl", None, "action", "quantile"),
        ("gr00t/cube_to_bowl/relative_stats.json", None, "single_arm", "mean_std"),
    ],
)
def test_real_statistics_normalise_and_come_back(path, name, key, mode):
    stats = gymbal.load_stats(SAMPLES / path, name)
    normalize, mean = T.Normalize(key, stats, mode), stats[key]["mean"]
    out = normalize({key: mean})[key]
    assert np.abs(out).max() < 1.5
    np.testing.assert_allclose(normalize.inverse({key: out})[key], mean, atol=1e-12)


@needs_shared
def test_real_episodes_add_up_to_lerobots_own_conversion():
    ours, theirs = (gymbal.load_stats(SAMPLES / f"lerobot_v{version}/apple_storage") for version in (21, 30))
    assert ours.keys() == theirs.keys()
    for key, entry in theirs.items():
        for name, expected in entry.items():
            np.testing.assert_allclose(ours[key][name], expected, rtol=1e-9, atol=1e-12)


@needs_shared
def test_the_known_faults_of_real_files_are_found():
    def faults(path):
        return "\n".join(f for item in gymbal.load_stats(SAMPLES / path).items() for f in find_faults(*item))

    assert "implausible image std" in faults("lerobot_v30/nero_eval_act")
    assert "implausible" not in faults("lerobot_v30/apple_storage") + faults("lerobot_v1/pusht")
    assert "action is constant in dimension" in faults("lerobot_v30/apple_storage")
