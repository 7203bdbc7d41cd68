"""The HDF5 files of robomimic, LIBERO and ManiSkill."""

import json
from pathlib import Path

import numpy as np
import pytest

import gymbal
from gymbal import FormatError
from tests.datasets.folders import picture, require_frames

pytestmark = pytest.mark.slow


def steps(number, count):
    """The cameras and the joints of so many steps."""
    pictures = np.stack([picture((16, 24, 3), number, time) for time in range(count)])
    return {"image": pictures, "joints": np.c_[np.full(count, number), np.arange(count)].astype(float)}


def robomimic(path="lift.hdf5", instruction=None):
    """Eleven episodes, so that their names are out of order. LIBERO has an instruction, and no `next_obs`."""
    import h5py

    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs["env_args"] = json.dumps(
            {"env_name": "Lift", "type": 1, "env_kwargs": {"control_freq": 20}}
        )
        if instruction:
            data.attrs["problem_info"] = json.dumps({"language_instruction": f'"{instruction}"'})
        for number in range(11):
            demo, length = data.create_group(f"demo_{number}"), 2 + number % 2
            demo["actions"], demo["states"] = np.full((length, 7), number / 10), np.zeros((length, len(path)))
            demo["rewards"] = demo["dones"] = np.uint8(np.arange(length) == length - 1)
            for name, x in steps(number, length + 1).items():
                demo[f"obs/{name}"] = x[:-1]
                if not instruction:
                    demo[f"next_obs/{name}"] = x[1:]
        file["mask/valid"] = np.array(["demo_10", "demo_3"], "S")
    return path


@pytest.mark.both
def test_robomimic_gives_its_demonstrations_splits_and_last_observations():
    data = gymbal.Dataset(robomimic(), "valid")
    assert (data.episode_numbers.tolist(), data.fps, data.cameras) == ([3, 10], 20, ["observation.image"])
    expected = [
        {f"observation.{name}": x for name, x in steps(number, length + 1).items()}
        | {"action": np.full((length, 7), number / 10), "task": np.array(["Lift"] * length, object)}
        | {
            "reward": np.float32(np.arange(length) == length - 1),
            "done": np.uint8(np.arange(length) == length - 1),
        }
        for number, length in ((3, 3), (10, 2))
    ]
    require_frames(data, expected)
    np.testing.assert_equal(data.episode(1, final=True), expected[1])
    firsts = [episode["observation.joints"][0, 0] for episode in gymbal.read_episodes("lift.hdf5")]
    assert firsts == list(range(11))


def test_liberos_files_are_one_dataset_though_their_scenes_differ():
    data = gymbal.Dataset([robomimic("a.hdf5", "open the drawer"), robomimic("bb.hdf5", "close it")])
    assert (data.num_episodes, data[0]["task"], data[-1]["task"]) == (22, "open the drawer", "close it")
    assert gymbal.Dataset("a.hdf5", keys="states")[0]["states"].shape == (6,)
    assert data.last_observation(0) is None
    with pytest.raises(FormatError, match=r"a.hdf5 has no last observation of episode 0"):
        data.episode(0, final=True)


def test_maniskill_gives_nested_observations_and_seeds():
    import h5py

    with h5py.File("trajectory.h5", "w") as file:
        for number in (0, 2):
            group, seen = file.create_group(f"traj_{number}"), steps(number, 4)
            group["obs/agent/qpos"] = seen["joints"]
            group.create_dataset("obs/sensor_data/base/rgb", data=seen["image"], compression="gzip")
            group["obs/sensor_data/base/depth"] = seen["image"][..., :1].astype(np.int16)
            group["actions"], group["env_states/actors/cube"] = np.ones((3, 8), np.float32), np.ones((4, 13))
            group["terminated"] = group["truncated"] = group["success"] = np.arange(3) == 2
    episodes = [{"episode_id": number, "episode_seed": 7 + number} for number in (0, 2)]
    Path("trajectory.json").write_text(
        json.dumps({"env_info": {"env_id": "PickCube-v1"}, "episodes": episodes})
    )
    data = gymbal.Dataset("trajectory.h5", chunk=2)
    sample = data[5]
    assert (len(data), data.seeds, sample["task"], sample["success"]) == (6, [7, 9], "PickCube-v1", True)
    np.testing.assert_array_equal(sample["observation.sensor_data.base.rgb"], picture((16, 24, 3), 2, 2))
    assert sample["observation.sensor_data.base.depth"].dtype == np.int16
    assert data.last_observation(1)["observation.agent.qpos"].tolist() == [2, 3]


def test_a_bad_file_of_demonstrations_is_named():
    import h5py

    with h5py.File(robomimic(), "a") as file:
        del file["data/demo_1/obs/image"], file["data/demo_2/obs/joints"]
        file["data/demo_1/obs/image"] = steps(1, 2)["image"]
    with gymbal.Dataset("lift.hdf5") as data:
        for index, message in (
            (2, "episode 1: .*image must be an array of 3"),
            (5, "episode 2: .*joints is missing"),
        ):
            with pytest.raises(FormatError, match=message):
                data[index]
    Path("lift.hdf5").write_bytes(Path("lift.hdf5").read_bytes()[:-100])
    with pytest.raises(FormatError, match=r"lift.hdf5 is truncated or damaged"):
        gymbal.Dataset("lift.hdf5")
    h5py.File("other.h5", "w").close()
    with pytest.raises(FormatError, match="has neither robomimic's"):
        gymbal.Dataset("other.h5")


def test_a_file_that_is_written_again_is_not_mixed_with_what_was_read():
    with gymbal.Dataset(robomimic()) as data:
        data[0]
    robomimic(instruction="Stack the cups")
    with pytest.raises(FormatError, match="has changed since the dataset was opened"):
        data[5]


def test_a_later_episode_is_rounded_to_the_first_ones_floats_but_never_to_infinity():
    import h5py

    with h5py.File("mixed.hdf5", "w") as file:
        for number, actions in enumerate([np.float32([[1]]), np.float64([[0.1]]), np.float64([[1e300]])]):
            file[f"data/demo_{number}/actions"] = actions
    data = gymbal.Dataset("mixed.hdf5")
    assert data[1]["action"].tolist() == [np.float32(0.1).item()]
    with pytest.raises(gymbal.FormatError, match=r"has 1e\+300 in actions, which is float32"):
        data[2]
