import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import gymbal
from tests.transforms.catalog import SHARED, needs_shared

PROCESSORS = SHARED / "samples/lerobot_processor"
STATE = {
    "observation.state.q10": [0, 0],
    "observation.state.q90": [2, 4],
    "action.min": [0],
    "action.max": [10],
}


def checkpoint(*steps, state=STATE, after=STATE, state_file="anything.safetensors", **modes):
    config = {
        "eps": 1e-8,
        "features": {
            "observation.state": {"type": "STATE", "shape": [2]},
            "observation.image": {"type": "VISUAL", "shape": [3, 2, 2]},
            "action": {"type": "ACTION", "shape": [1]},
        },
        "norm_map": {"STATE": "QUANTILE10", "ACTION": "MIN_MAX", "VISUAL": "IDENTITY"} | modes,
    }
    back = config | {"features": {"action": config["features"]["action"]}}
    for side, listed in (
        (
            "pre",
            [*steps, {"registry_name": "normalizer_processor", "config": config, "state_file": state_file}],
        ),
        (
            "post",
            [{"registry_name": "unnormalizer_processor", "config": back, "state_file": "back.safetensors"}],
        ),
    ):
        Path(f"policy_{side}processor.json").write_text(json.dumps({"steps": listed}))
    for name, tensors in ("anything", state), ("back", after):
        safetensors.numpy.save_file({key: np.float32(x) for key, x in tensors.items()}, f"{name}.safetensors")
    return "."


def test_it_renames_and_then_normalises_each_feature_by_its_type():
    rename = {
        "registry_name": "rename_observations_processor",
        "config": {"rename_map": {"joints": "observation.state"}},
    }
    gymbal.Pipeline.from_lerobot(checkpoint(rename)).save("pipeline")
    pipeline = gymbal.Pipeline.load("pipeline")
    out = pipeline({"joints": [2, 2], "observation.image": "as it is"})
    assert (out["observation.state"].tolist(), out["observation.image"]) == ([1, 0], "as it is")
    assert pipeline.inverse({"action": [[0.5]]})["action"].tolist() == [[7.5]]


def test_an_unknown_step_is_refused_unless_it_is_skipped():
    folder = checkpoint({"class": "antigravity.Fly", "config": {}})
    with pytest.raises(gymbal.FormatError, match=r"unknown processor steps \['antigravity.Fly'\]"):
        gymbal.Pipeline.from_lerobot(folder)
    assert len(gymbal.Pipeline.from_lerobot(folder, skip=["antigravity.Fly"]).transforms) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"VISUAL": "MEAN_STD"}, "no statistics for 'observation.image'"),
        ({"VISUAL": "IMAGENET"}, "unknown mode 'IMAGENET'"),
        ({"after": STATE | {"action.max": [11]}}, "do not scale the action alike"),
        ({"state_file": "../anything.safetensors"}, "outside the folder"),
        ({"STATE": "IDENTITY", "ACTION": "IDENTITY"}, "would do nothing"),
    ],
)
def test_a_checkpoint_that_would_give_wrong_numbers_is_refused(options, message):
    with pytest.raises(gymbal.FormatError, match=message):
        gymbal.Pipeline.from_lerobot(checkpoint(**options))


def test_the_statistics_decide_a_width_and_not_the_declared_shape():
    wide = STATE | {"observation.state.q10": [0] * 3, "observation.state.q90": [1] * 3}
    pipeline = gymbal.Pipeline.from_lerobot(checkpoint(state=wide))
    assert pipeline({"observation.state": [0, 0.5, 1]})["observation.state"].tolist() == [-1, 0, 1]


def append_to_postprocessor(name, **config):
    path = Path("policy_postprocessor.json")
    steps = json.loads(path.read_text())["steps"]
    path.write_text(json.dumps({"steps": [*steps, {"registry_name": name, "config": config}]}))


@pytest.mark.parametrize(("enabled", "offset"), [(True, 5), (False, 0)])
def test_actions_are_relative_if_that_step_is_switched_on(enabled, offset):
    folder = checkpoint({"registry_name": "relative_actions_processor", "config": {"enabled": enabled}})
    if enabled:
        with pytest.raises(gymbal.FormatError, match="anchor it alike"):
            gymbal.Pipeline.from_lerobot(folder)
    append_to_postprocessor("absolute_actions_processor", enabled=enabled)
    stream = gymbal.Pipeline.from_lerobot(folder).stream()
    stream({"observation.state": [5, 1]})
    assert stream.inverse({"action": [[-1], [1]]})["action"].tolist() == [[offset], [offset + 10]]


def test_the_unknown_steps_of_both_files_are_listed_at_once():
    checkpoint({"registry_name": "one"}, {"registry_name": "idle", "config": {"enabled": False}})
    append_to_postprocessor("other")
    with pytest.raises(gymbal.FormatError, match=r"steps \['one', 'other'\]"):
        gymbal.Pipeline.from_lerobot(".")


@needs_shared
def test_real_checkpoints_name_only_the_steps_that_work_and_give_no_empty_pipeline():
    with pytest.raises(gymbal.FormatError, match=r"\['pi05_prepare_state_\w+', 'tokenizer_processor'\]"):
        gymbal.Pipeline.from_lerobot(PROCESSORS / "pi05_golden")
    skip = ["groot_n1_7_pack_inputs_v1", "groot_n1_7_vlm_encode_v1", "groot_action_unpack_unnormalize_v2"]
    with pytest.raises(gymbal.FormatError, match="would do nothing"):
        gymbal.Pipeline.from_lerobot(PROCESSORS / "groot_golden", skip=skip)


@needs_shared
def test_a_real_checkpoint_gives_lerobots_formula():
    pipeline = gymbal.Pipeline.from_lerobot(PROCESSORS / "act_golden")
    state = safetensors.numpy.load_file(next(PROCESSORS.glob("act_golden/policy_pre*.safetensors")))
    x = np.float32([[0.3, -2]])
    for key in ("observation.state", "action"):
        mean, std = state[f"{key}.mean"], state[f"{key}.std"]
        np.testing.assert_array_equal(pipeline({key: x})[key], (x - mean) / (std + np.float32(1e-8)))
        np.testing.assert_array_equal(pipeline.inverse({key: x})[key], x * std + mean)
    assert (
        pipeline({"observation.environment_state": x})["observation.environment_state"] is x
    )  # it has no mode
    with pytest.raises(gymbal.FormatError, match=r"xvla_image_scale.*tokenizer_processor"):
        gymbal.Pipeline.from_lerobot(PROCESSORS / "xvla")


@pytest.mark.parametrize("mode", ["MEAN_STD", "MIN_MAX", "QUANTILES", "QUANTILE10"])
def test_it_gives_what_lerobot_itself_does(mode):
    pytest.importorskip("lerobot", reason="LeRobot is absent")
    import torch
    from lerobot import processor
    from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature

    rng = np.random.default_rng(0)
    features = {
        "observation.state": PolicyFeature(FeatureType.STATE, (3,)),
        "observation.image": PolicyFeature(FeatureType.VISUAL, (3, 4, 4)),
        "action": PolicyFeature(FeatureType.ACTION, (3,)),
    }
    sample, stats = {}, {}
    for key, feature in features.items():
        data = rng.normal(50, 3, (40, *feature.shape)).astype(np.float32)
        data[:, 0] = 0.5
        over = {"axis": 0} if data.ndim == 2 else {"axis": (0, 2, 3)}
        entry = {name: getattr(data, name)(**over) for name in ("mean", "std", "min", "max")}
        entry |= {f"q{n:02}": np.quantile(data, n / 100, **over) for n in (1, 10, 90, 99)}
        stats[key] = {name: x.reshape(3, *[1] * (data.ndim - 2)) for name, x in entry.items()}
        sample[key] = torch.from_numpy(data[:5] + np.float32(0.001))
    modes = {feature.type: NormalizationMode(mode) for feature in features.values()}
    there = processor.NormalizerProcessorStep(features, modes, stats)
    back = processor.UnnormalizerProcessorStep({"action": features["action"]}, modes, stats)
    there, back = (
        processor.PolicyProcessorPipeline([step], name=f"policy_{side}processor")
        for side, step in (("pre", there), ("post", back))
    )
    there.save_pretrained("."), back.save_pretrained(".")
    pipeline, expected = gymbal.Pipeline.from_lerobot("."), there(sample)
    for key, y in pipeline(sample).items():
        torch.testing.assert_close(y, expected[key], rtol=0, atol=0)
    action = {"action": torch.linspace(-2, 2, 15).reshape(5, 3)}
    torch.testing.assert_close(pipeline.inverse(action)["action"], back(action)["action"], rtol=0, atol=0)


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("names", [None, ["elbow", "Left_Gripper"], ["gripper", "wrist", "elbow", "spare"]])
def test_relative_actions_and_declared_shapes_are_as_in_lerobot_itself(enabled, names):
    pytest.importorskip("lerobot", reason="LeRobot is absent")
    import torch
    from lerobot import processor
    from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature

    rng = np.random.default_rng(0)
    shapes = {"observation.state": (5,), "observation.image": (3, 3, 3), "action": (4, 3)}
    sample = {key: torch.from_numpy(rng.random((2, *shape), np.float32)) for key, shape in shapes.items()}
    stats = {
        key: dict(zip(("mean", "std"), rng.random((2, shape[-1]), np.float32), strict=True))
        for key, shape in shapes.items()
    }
    kinds = dict(zip(shapes, (FeatureType.STATE, FeatureType.VISUAL, FeatureType.ACTION), strict=True))
    features = {key: PolicyFeature(kind, (7,)) for key, kind in kinds.items()}
    modes = dict.fromkeys(kinds.values(), NormalizationMode.MEAN_STD)
    relative = processor.RelativeActionsProcessorStep(enabled, ["gripper"], names)
    pre = [relative, processor.NormalizerProcessorStep(features, modes, stats)]
    post = [
        processor.UnnormalizerProcessorStep({"action": features["action"]}, modes, stats),
        processor.AbsoluteActionsProcessorStep(enabled, relative),
    ]
    pre = processor.PolicyProcessorPipeline(pre, name="policy_preprocessor")
    post = processor.PolicyProcessorPipeline(post, name="policy_postprocessor")
    pre.save_pretrained("."), post.save_pretrained(".")
    stream, expected = gymbal.Pipeline.from_lerobot(".").stream(2), pre(sample)
    for key, y in stream(sample).items():
        torch.testing.assert_close(y, expected[key], rtol=0, atol=0)
    action = {"action": sample["action"]}
    torch.testing.assert_close(stream.inverse(action)["action"], post(action)["action"], rtol=0, atol=0)


def test_raw_pictures_get_lerobots_layout_and_the_bits_of_a_division():
    rename = {
        "registry_name": "rename_observations_processor",
        "config": {"rename_map": {"camera": "observation.image"}},
    }
    gymbal.Pipeline.from_lerobot(checkpoint(rename), raw=True).save("pipeline")
    pipeline = gymbal.Pipeline.load("pipeline")
    picture = np.arange(256, dtype=np.uint8).repeat(3).reshape(16, 16, 3)
    out = pipeline({"camera": picture, "observation.state": np.float64([1, 1])})
    expected = picture.transpose(2, 0, 1).astype(np.float32) / np.float32(255)
    np.testing.assert_array_equal(out["observation.image"], expected, strict=True)
    assert out["observation.state"].dtype == np.float32
    with pytest.raises(gymbal.UsageError, match="takes H x W x C of uint8"):
        pipeline({"camera": expected})


def test_a_damaged_preprocessor_is_a_format_error():
    relative = {"registry_name": "relative_actions_processor", "config": {"enabled": True}}
    state = {key: x for key, x in STATE.items() if not key.startswith("action")}
    file = Path("policy_preprocessor.json")
    for steps, tensors, old, new in [
        ([], STATE, '"normalizer_processor"', '["x"]'),
        ([], STATE, '"observation.image"', '""'),
        ([relative], state, '"shape": [1]', '"shape": [Infinity]'),
        ([relative], state, '"shape": [1]', '"shape": [10000000000000]'),
    ]:
        checkpoint(*steps, state=tensors)
        file.write_text(file.read_text().replace(old, new))
        with pytest.raises(gymbal.FormatError, match=file.name):
            gymbal.Pipeline.from_lerobot(".", raw=True)
