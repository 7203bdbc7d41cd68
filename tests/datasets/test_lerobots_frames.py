"""Datasets that real LeRobot writes, beside what it reads from them. `make test-lerobot` runs these."""

from pathlib import Path

import numpy as np
import pytest

import gymbal

pytestmark = pytest.mark.slow

SIDES = ["height", "width", "channels"]


def write(codec, unit):
    from lerobot.configs.video import RGBEncoderConfig
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    vector = {"dtype": "float32", "shape": (2,), "names": None}
    features = {"observation.state": vector, "action": vector, "note": {"dtype": "string", "shape": (1,)}}
    for kind in ("video", "image"):
        features[f"observation.{kind}"] = {"dtype": kind, "shape": (64, 96, 3), "names": SIDES}
        depth = {"dtype": kind, "shape": (64, 96, 1), "names": SIDES, "info": {"is_depth_map": True}}
        features[f"observation.depth_{kind}"] = depth
    encoder, rng = RGBEncoderConfig(vcodec=codec), np.random.default_rng(0)
    data = LeRobotDataset.create("local/set", 30, features, Path("set").absolute(), rgb_encoder=encoder)
    for number, length in enumerate((5, 8, 3)):
        for time in range(length):
            colours = rng.integers(0, 256, (8, 12, 3), np.uint8).repeat(8, 0).repeat(8, 1)
            depths = 100 + 30 * colours[..., :1].astype(np.uint16)
            frame = dict.fromkeys(["observation.state", "action"], np.float32([number, time]))
            for kind in ("video", "image"):
                frame[f"observation.{kind}"] = colours
                frame[f"observation.depth_{kind}"] = depths if unit == "mm" else np.float32(depths / 1000)
            data.add_frame(frame | {"task": f"tâche {number % 2}", "note": f"step {time}"})
        data.save_episode(parallel_encoding=False)
    data.finalize()


@pytest.mark.parametrize(("codec", "unit"), [("libsvtav1", "mm"), ("h264", "m")])
def test_each_frame_is_what_lerobot_reads(codec, unit, tmp_path, monkeypatch):
    pytest.importorskip("lerobot", reason="LeRobot is absent")
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    write(codec, unit)
    options = {"delta_timestamps": {"action": [0, 1 / 30, 2 / 30]}, "depth_output_unit": unit}
    theirs = LeRobotDataset("local/set", Path("set").absolute(), video_backend="pyav", **options)
    ours = gymbal.Dataset("set", chunk=3)
    assert len(ours) == len(theirs) == 16
    for index in np.random.default_rng(0).permutation(16).tolist():
        sample, item = ours[index], theirs[index]
        assert sample.keys() == item.keys()
        for key, x in sample.items():
            if key not in ours.cameras:
                np.testing.assert_array_equal(x, np.asarray(item[key]), key)
                continue
            expected = item[key].permute(1, 2, 0).numpy()
            assert x.dtype == ours.spaces[key].dtype
            if "depth" not in key:
                np.testing.assert_array_equal(x, np.rint(255 * expected).astype(np.uint8), key, strict=True)
            elif unit == "m":  # LeRobot's logarithms are in float32
                np.testing.assert_allclose(x, expected, rtol=0, atol=1e-5, err_msg=key)
            else:
                np.testing.assert_array_equal(x, expected, key)
