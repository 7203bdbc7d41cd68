import json
import shutil
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Dict
from gymnasium.vector.utils import concatenate, create_empty_array

import gymbal
from gymbal import FormatError, UsageError
from gymbal.batch.layout import Layout
from tests.datasets.folders import Cameras, edit, filmed, lerobot, ramps, record, require_frames, rewrite
from tests.toys import NESTED, Echo
from tests.transforms.catalog import SHARED, needs_shared

pytestmark = pytest.mark.slow  # PyArrow takes a while to import

VERSIONS = ("v2.0", "v2.1", "v3.0")
FIRST_FILES = {"v2.1": "data/chunk-000/episode_000000.parquet", "v3.0": "data/chunk-000/file-000.parquet"}
# Minari 0.5.3 writes even 2 x 2 bytes to HDF5 as JPEG, and cannot read them back.
WITHOUT_PIXELS = Dict({name: space for name, space in NESTED.items() if name != "pixels"})
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


def read(path, **options):
    return list(gymbal.read_episodes(path, **options))


def minari(env, storage, episodes=2):
    """Written by Minari itself. Returns the folder, and what Minari reads from it."""
    import minari
    from minari.data_collector import EpisodeBuffer

    def stack(space, items):
        return concatenate(space, items, create_empty_array(space, len(items)))

    buffers = []
    env.action_space.seed(0)
    for seed in range(episodes):
        actions, (first, _) = [env.action_space.sample() for _ in range(4)], env.reset(seed=seed)
        seen, *outcomes, _ = map(list, zip(*map(env.step, actions), strict=True))
        named = dict(zip(("rewards", "terminations", "truncations"), outcomes, strict=True))
        seen, actions = stack(env.observation_space, [first, *seen]), stack(env.action_space, actions)
        buffers.append(EpisodeBuffer(seed=seed, observations=seen, actions=actions, **named))
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of authors and links that are not given
        patch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        dataset = minari.create_dataset_from_buffers("set-v0", buffers, data_format=storage, **spaces)
        return Path("set-v0"), list(dataset)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("batch", [7, 2**19])
def test_each_lerobot_version_gives_its_episodes(version, batch, monkeypatch):
    monkeypatch.setattr("gymbal.datasets.parquet.BATCH", batch)
    episodes = ramps(4, 1, 7, 2, 5)
    expected = [episode | {"reward": episode["next.reward"]} for episode in episodes]
    np.testing.assert_equal(read(lerobot(episodes, version)), expected)


def test_a_shape_of_one_is_a_vector_for_an_action_and_a_number_otherwise():
    one = {"action": np.ones(3), "observation.grid": np.ones((3, 2, 4)), "next.done": np.ones(3, bool)}
    (episode,) = read(lerobot([one]))
    assert {key: x.shape for key, x in episode.items()} == {
        "action": (3, 1),
        "observation.grid": (3, 2, 4),
        "next.done": (3,),
    }
    assert all(x.flags.writeable for x in episode.values())


def test_a_window_begins_at_its_observation_and_repeats_the_last_action():
    first, second = read(lerobot(ramps(3, 1)), chunk=2)
    assert first["observation.state"][:, 0].tolist() == [0, 1, 2]
    assert first["action"][..., 0].tolist() == [[10, 11], [11, 12], [12, 12]]
    assert first["action_is_pad"].tolist() == [[False, False], [False, False], [False, True]]
    assert second["action"].tolist() == [[[110, 10], [110, 10]]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunk": 0}, "chunk must be an integer of at least 1"),
        ({"chunk": 10**9}, "past the limit of 4,096"),
        ({"chunk": 2, "keys": "observation"}, "chunk needs an action"),
        ({"keys": ["acton"]}, "unknown key 'acton'; close matches: action"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(options, message):
    with pytest.raises(UsageError, match=message):
        gymbal.read_episodes(lerobot(ramps(3)), **options)


@pytest.mark.both
@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("simulator", [partial(Echo, WITHOUT_PIXELS), Cameras], ids=["nested", "cameras"])
def test_it_reads_what_minari_itself_reads(storage, simulator, monkeypatch):
    monkeypatch.setattr("gymbal.datasets.parquet.BATCH", 10_000)  # two frames with a camera
    env = simulator()
    folder, theirs = minari(env, storage)
    leaves = Layout("observation", env.observation_space).leaves, Layout("action", env.action_space).leaves
    expected = [
        {leaf.key: leaf.pick(episode.observations) for leaf in leaves[0]}
        | {leaf.key: leaf.pick(episode.actions) for leaf in leaves[1]}
        | {"reward": episode.rewards, "terminated": episode.terminations, "truncated": episode.truncations}
        for episode in theirs
    ]
    np.testing.assert_equal(read(folder), expected)
    np.testing.assert_equal(read(folder / "data"), expected)
    data = gymbal.Dataset(folder, keys=list(expected[0]))
    require_frames(data, expected)
    assert data.seeds == [0, 1]
    assert [data.spaces[leaf.key] for leaf in leaves[0]] == [leaf.space for leaf in leaves[0]]
    assert {len(x) for x in data.episode(0, final=False).values()} == {4}


@pytest.mark.parametrize("version", FIRST_FILES)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "there is no file .*0.parquet"),
        (lambda path: path.write_text(POINTER), "0.parquet is a Git LFS pointer"),
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "0.parquet is truncated or damaged"),
        (lambda path: rewrite(path, action=None), "0.parquet lacks the column 'action'"),
        (
            lambda path: rewrite(path, action=[[1.0]] * 3),
            r"action has 1 numbers a frame, but its shape is \[2\]",
        ),
        (lambda path: rewrite(path, action=[[1.0], [1, 2], [1, 2, 3]]), "has lists of 1 and of 3 entries"),
        (lambda path: rewrite(path, action=["a"] * 3), "action holds string, not numbers"),
        (
            lambda path: rewrite(path, action=[[1, 2], [3, None], [5, 6]]),
            r"episode 0: .* action, at frame 1, index \[1\]",
        ),
        (lambda path: rewrite(path, action=[[1, 2], [3, 4], None]), "episode 0: .* action, at frame 2"),
    ],
)
def test_a_bad_file_of_frames_is_named(version, damage, message):
    damage(lerobot(ramps(3), version) / FIRST_FILES[version])
    with pytest.raises(FormatError, match=message):
        read("set")


@pytest.mark.parametrize("version", FIRST_FILES)
def test_a_missing_file_or_a_pointer_is_found_before_the_first_episode(version):
    last = sorted(lerobot(ramps(2, 2, 2), version).glob("data/*/*"))[-1]
    last.write_text(POINTER)
    with pytest.raises(FormatError, match="LFS pointer"):
        gymbal.read_episodes("set")
    last.unlink()
    with pytest.raises(FormatError, match="there is no file"):
        gymbal.read_episodes("set")


@pytest.mark.parametrize("version", FIRST_FILES)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"total_episodes": 3}, "has only 2 of the 3 episodes"),
        ({"total_episodes": "2"}, "total_episodes must be a whole number"),
        ({"features": []}, "features must be an object"),
        ({"features": {"action": {"dtype": "float32", "shape": None}}}, "action has the shape None"),
        ({"features": {"action": {"dtype": "Float32 ", "shape": [2]}}}, "action has the dtype 'Float32 '"),
        ({"data_path": None}, "data_path must be a path"),
        ({"data_path": "data/{episode_index.__class__}"}, "data_path must be a path"),
        ({"data_path": "data/{episode_index:0999999999d}"}, "data_path must be a path"),
        *(
            ({name: path}, f"{name} .* leads outside the dataset's folder")
            for name in ("data_path", "video_path")
            for path in ("../other/x.parquet", "data/../../x", "/other/x", r"..\x", "C:/x")
        ),
    ],
)
def test_bad_metadata_are_named(version, changes, message):
    with pytest.raises(FormatError, match=message):
        gymbal.read_episodes(lerobot(ramps(2, 2), version, **changes))


def test_frames_that_differ_from_the_list_of_episodes_are_refused():
    listing = lerobot(ramps(3, 2)) / "meta/episodes/chunk-000/file-000.parquet"
    rewrite(listing, length=[3, 4])
    with pytest.raises(FormatError, match=r"episode 1: .* has 2 frames, but the metadata say 4"):
        read("set")
    rewrite(listing, length=[3, 2], episode_index=[0, 5])
    with pytest.raises(FormatError, match=r"episode 5: .* has 0 frames"):
        read("set")
    rewrite(listing, episode_index=[1, 1])
    with pytest.raises(FormatError, match="episode 1 twice"):
        read("set")


@pytest.mark.parametrize("version", FIRST_FILES)
def test_a_dataset_is_judged_by_its_layout_and_not_by_its_version(version):
    assert len(read(lerobot(ramps(2, 3), version, codebase_version="v3.1"))) == 2
    edit(
        Path(record(gymbal.make(Echo), "other", format="minari")) / "data/metadata.json", minari_version="1.2"
    )
    assert len(read("other")) == 3


@pytest.mark.parametrize("files", [[0, 0, 0, 1, 1], [0] * 5, [0, 0, 1, 1, 7]])
def test_frames_are_found_though_the_list_of_episodes_names_the_wrong_files(files):
    expected = read(lerobot(ramps(2, 3, 1, 4, 2)))
    rewrite("set/meta/episodes/chunk-000/file-000.parquet", **{"data/file_index": files})
    np.testing.assert_equal(read("set"), expected)


def test_an_episode_may_go_on_in_the_next_file_and_a_left_over_file_is_not_opened():
    import pyarrow.parquet as pq

    expected = read(lerobot(ramps(2, 5)))
    frames = pq.read_table("set/data/chunk-000/file-000.parquet")
    for number, part in enumerate([frames[:4], frames[4:]]):
        pq.write_table(part, f"set/data/chunk-000/file-00{number}.parquet")
    Path("set/data/chunk-000/file-002.parquet").write_bytes(b"PAR1")
    np.testing.assert_equal(read("set"), expected)


def test_a_task_with_two_texts_is_refused_and_a_null_one_is_empty():
    with (filmed("v2.1", (2,), cameras=()) / "meta/tasks.jsonl").open("a") as tasks:
        tasks.write('{"task_index": 0, "task": "wave"}')
    with pytest.raises(FormatError, match="task 0 is both 'pick the cube' and 'wave'"):
        read("set", keys="task")
    edit(Path(record(gymbal.make(Echo), "other", 1, format="minari"), "data/0/metadata.json"), task=None)
    assert gymbal.Dataset("other").tasks == [""]


def test_what_is_no_dataset_is_named():
    Path("old/meta_data").mkdir(parents=True)
    Path("old/meta_data/info.json").touch()
    for path, message in {
        "nowhere": "there is no folder .*nowhere",
        "old": "version v1",
        "old/meta_data/info.json": "is not a dataset's folder",
        ".": "neither LeRobot's meta/info.json nor Minari's data/metadata.json",
    }.items():
        with pytest.raises(FormatError, match=message):
            gymbal.read_episodes(path)


def test_a_nan_is_reported_with_its_episode_and_column_unless_that_is_not_read():
    episodes = ramps(2, 2, 3)
    episodes[2]["observation.state"][1, 0] = np.nan
    with pytest.raises(
        FormatError, match=r"episode 2: .* has a NaN .* observation.state, at frame 1, index \[0\]"
    ):
        read(lerobot(episodes))
    assert [list(episode) for episode in read("set", keys="action")] == [["action"]] * 3


@pytest.mark.parametrize("version", FIRST_FILES)
def test_a_download_of_links_as_windows_and_macos_leave_it_reads_like_a_clean_one(version):
    clean = read(lerobot(ramps(2, 3), version))
    for number, path in enumerate([path for path in Path("set").rglob("*") if path.is_file()]):
        if path.suffix != ".parquet":
            path.write_text("\ufeff" + path.read_text().replace("\n", "\r\n\r\n"), "utf-8")
        path.symlink_to(path.rename(f"blob-{number}").absolute())
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    np.testing.assert_equal(read("set"), clean)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: shutil.rmtree(data / "1"), "there is no file .*1/part-0.arrow"),
        (lambda data: (data / "1/part-0.arrow").write_text(POINTER), "part-0.arrow is a Git LFS pointer"),
        (lambda data: (data / "1/part-0.arrow").write_bytes(b"ARROW1\0\0"), "truncated or damaged"),
        (lambda data: edit(data / "metadata.json", data_format="../x"), "data_format is '../x'"),
        (lambda data: edit(data / "metadata.json", data_format="hdf5"), "there is no file .*main_data.hdf5"),
        (lambda data: edit(data / "metadata.json", action_space=None), "lacks the action_space"),
        (lambda data: edit(data / "metadata.json", action_space='{"type": "Graph"}'), "Graph"),
    ],
)
def test_a_bad_minari_dataset_is_named(damage, message):
    damage(Path(record(gymbal.make(Echo), format="minari")) / "data")
    with pytest.raises(FormatError, match=message):
        read("set")


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_hdf5_is_not_followed_into_another_file(way):
    import h5py

    folder, (episode,) = minari(Echo(NESTED["keys"]), "hdf5", 1)
    shape = episode.actions.shape
    with h5py.File("other.hdf5", "w") as other, h5py.File(folder / "data/main_data.hdf5", "a") as file:
        other["x"] = episode.actions
        del file["episode_0/actions"]
        if way == "link":
            file["episode_0/actions"] = h5py.ExternalLink("../../other.hdf5", "x")
        elif way == "storage":
            file.create_dataset("episode_0/actions", shape, "i1", external="other.hdf5")
        else:
            layout = h5py.VirtualLayout(shape, "i1")
            layout[...] = h5py.VirtualSource(other["x"])
            file.create_virtual_dataset("episode_0/actions", layout)
    with pytest.raises(FormatError, match=r"episode_0/actions is a link, which may lead outside"):
        read(folder)


@needs_shared
def test_public_datasets_give_the_numbers_in_their_files():
    import pyarrow.parquet as pq

    (episode,) = read(SHARED / "samples/lerobot_v30/embedded_image")
    stored = gymbal.load_stats(SHARED / "samples/lerobot_v30/embedded_image")
    np.testing.assert_allclose(episode["action"].mean(axis=0), stored["action"]["mean"], atol=1e-6)
    assert "observation.images.top" not in episode
    assert gymbal.Dataset(SHARED / "samples/lerobot_v30/embedded_image")[3][
        "observation.images.top"
    ].shape == (32, 32, 3)

    folder = Path(
        shutil.copytree(SHARED / "samples/lerobot_v20/gr00t_picknplace", "set", copy_function=shutil.copyfile)
    )
    with pytest.raises(FormatError, match=r"there is no file .*episode_000001.parquet"):
        read(folder)
    edit(folder / "meta/info.json", total_episodes=1)
    (folder / "meta/episodes.jsonl").write_text(json.dumps({"episode_index": 0, "length": 416}))
    (episode,) = read(folder)
    theirs = pq.read_table(folder / FIRST_FILES["v2.1"]).to_pydict()
    assert {key: x.tolist() for key, x in episode.items()} == theirs | {"reward": theirs["next.reward"]}
