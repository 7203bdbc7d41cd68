"""Saving and loading, and pipelines of users' own transforms."""

import json
import os
import pickle
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from gymnasium.spaces import Box

import gymbal
from gymbal import transforms as T
from gymbal.transforms.registry import KINDS
from tests.toys import counters, python
from tests.transforms.catalog import STATS, VECTOR, build

pytestmark = pytest.mark.both

FIXTURES = Path(__file__).parent / "fixtures"
FILE = Path("pipeline.safetensors")


@T.register("tests.Shift")
class Shift(T.Transform):
    inverse_kind = "exact"

    def __init__(self, keys, by, **notes):
        super().__init__(keys)
        self.by, self.notes = by, notes

    def space(self, space, key):
        return Box(space.low + self.by, space.high + self.by)

    def forward(self, x, key):
        return x + self.by

    def backward(self, y, key):
        return y - self.by


def rewrite(change):
    """Apply `change(metadata, tensors)` to the file."""
    with safetensors.safe_open(FILE, "numpy") as file:
        metadata = file.metadata()
    tensors = safetensors.numpy.load(FILE.read_bytes())
    change(metadata, tensors)
    FILE.write_bytes(safetensors.numpy.save(tensors, metadata))


def test_a_file_of_version_1_gives_the_numbers_that_it_always_gave():
    """Never write these two files anew: they stand for what users have stored."""
    pipeline = gymbal.Pipeline.load(FIXTURES / "version-1.safetensors")
    recorded = safetensors.numpy.load_file(FIXTURES / "version-1-episode.safetensors")
    raw, model, back = (
        {key.removeprefix(part): x for key, x in recorded.items() if key.startswith(part)}
        for part in ("raw/", "model/", "back/")
    )
    assert len({type(stage) for stage in pipeline.transforms}) == 18
    for ours, theirs in (pipeline.replay(raw), model), (pipeline.inverse({"action": model["action"]}), back):
        assert ours.keys() == theirs.keys()
        for key, y in ours.items():
            np.testing.assert_allclose(y, theirs[key], rtol=1e-6, atol=1e-6)


def test_a_file_from_before_gr00t_clipped_actions_still_does_not():
    pipeline = gymbal.Pipeline.load(FIXTURES / "version-1-gr00t.safetensors")
    assert pipeline({"action": [9]})["action"].item() == 4
    assert (pipeline.inverse_kind, pipeline.output_spaces["action"]) == ("exact", Box(-5, 4, (1,)))


def test_a_trained_pipeline_gives_the_same_in_a_new_process_live_stored_and_streamed():
    stages = [
        T.Rescale("action"),
        T.RunningNormalize("observation"),
        T.Stack("observation", 2),
        T.NormalizeReward(),
    ]
    env = gymbal.AutoReset(gymbal.Transformed(gymbal.make("Pendulum-v1", 4), stages, learn=True))
    policy, now = gymbal.random_policy(env.spec, 0), env.reset(seed=0)
    for _ in range(250):
        now = env.step(policy(now))
    env.env.pipeline.save(FILE)
    frozen = gymbal.Transformed(gymbal.make("Pendulum-v1"), env.env.pipeline)
    steps = [frozen.reset(seed=1), *(frozen.step([[0.25]]) for _ in range(9))]
    code = """
        import sys, json, gymbal, numpy as np
        pipeline = gymbal.Pipeline.load("pipeline.safetensors")
        env, raw = gymbal.Transformed(gymbal.make("Pendulum-v1"), pipeline), gymbal.make("Pendulum-v1")
        stream = pipeline.stream()
        torque = stream.inverse({"action": [0.25]})["action"]
        live = [env.reset(seed=1), *(env.step([[0.25]]) for _ in range(9))]
        seen = [raw.reset(seed=1), *(raw.step([torque]) for _ in range(9))]
        live, seen = (
            [{"observation": s.observation[0], "reward": s.reward[0]} for s in each] for each in (live, seen)
        )
        stored = pipeline.replay({key: np.array([each[key] for each in seen]) for key in seen[0]})
        streamed = [stream(each) for each in seen]
        assert "torch" not in sys.modules
        print(json.dumps([
            {key: [each[key].tolist() for each in way] for key in stored} for way in (live, streamed)
        ] + [{key: y.tolist() for key, y in stored.items()}]))
    """
    expected = {key: [getattr(step, key)[0].tolist() for step in steps] for key in ("observation", "reward")}
    assert json.loads(python(code)) == [expected] * 3


def test_a_users_transform_works_live_and_from_a_file():
    notes = {"sizes": (1, [2.5, float("inf")]), "kind": np.dtype("uint8"), "ü": {"dict": None}}
    pipeline = gymbal.Pipeline([Shift("observation", np.float32([5]), **notes)])
    gymbal.Transformed(counters(3), pipeline)
    pipeline.save(FILE)
    loaded = gymbal.Pipeline.load(FILE)
    env = gymbal.Transformed(counters(3), loaded)
    assert (env.reset().observation.item(), env.spec.observation_space) == (5, Box(5, np.inf, (1,)))
    assert loaded.transforms[0].notes == notes


def test_what_cannot_be_saved_is_named_and_the_old_file_stays(monkeypatch):
    class Stranger(T.Transform):
        pass

    FILE.write_text("old")
    for stage, message in (
        (Stranger("x"), "until it is registered"),
        (Shift("x", print), "not builtin_function"),
    ):
        with pytest.raises(gymbal.UsageError, match=message):
            gymbal.Pipeline([stage]).save(FILE)

    def fill_the_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(gymbal.UsageError, match="No space left"):
        build("running").save(FILE)
    assert (FILE.read_text(), os.listdir()) == ("old", [FILE.name])


def test_a_file_keeps_its_permissions_and_a_number_its_type():
    FILE.touch(0o600)
    gymbal.Pipeline([Shift("x", np.float32(1))]).save(FILE)
    assert (FILE.stat().st_mode & 0o777, type(gymbal.Pipeline.load(FILE).transforms[0].by)) == (
        0o600,
        np.float32,
    )
    with pytest.raises(gymbal.UsageError, match="not a file"):
        build("running").save(".")


def test_what_could_not_be_loaded_is_not_saved():
    @T.register("tests.Many")
    class Many(T.Transform):
        def __init__(self, *keys):
            super().__init__(keys)

    with pytest.raises(gymbal.UsageError, match="must all be possible by name"):
        gymbal.Pipeline([Many("x", "y")]).save(FILE)


def test_a_name_is_registered_once():
    with pytest.raises(gymbal.UsageError, match="'Scale' is taken"):
        T.register("Scale")(Shift)
    assert KINDS["Scale"] is T.Scale


def test_an_unbound_scale_keeps_the_dtype_that_it_saw():
    pipeline = gymbal.Pipeline([T.Scale("x", 0.5)])
    pipeline({"x": np.uint8([1])})
    pipeline.save("new/folder/pipeline")
    assert gymbal.Pipeline.load("new/folder/pipeline").inverse({"x": [200.0]})["x"].tolist() == [255]


def test_the_saved_coefficients_outrank_the_formula():
    gymbal.Pipeline([T.Normalize("x", STATS)], spaces={"x": VECTOR}).save(FILE)

    def forget_the_mean(metadata, tensors):
        stats = json.loads(metadata["recipe"])["transforms"][0]["arguments"]["stats"]
        tensors[stats["dict"]["x"]["dict"]["mean"]["tensor"]][:] = 0

    rewrite(forget_the_mean)
    np.testing.assert_allclose(gymbal.Pipeline.load(FILE)({"x": STATS["x"]["mean"]})["x"], 0, atol=1e-6)


def replacing(old, new):
    return lambda metadata, _: metadata.update(recipe=metadata["recipe"].replace(old, new))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda metadata, _: metadata.update(format_version="2"),
            "format version 2, but this gymbal reads up to 1",
        ),
        (lambda metadata, _: metadata.pop("format"), "not a gymbal pipeline"),
        (lambda metadata, _: metadata.update(recipe="[" * 100_000), "nests past the limit of 32"),
        (lambda metadata, _: metadata.update(recipe="{}"), "damaged recipe"),
        (lambda _, tensors: tensors.popitem(), "damaged recipe"),
        (lambda _, tensors: [x.fill(np.nan) for x in tensors.values() if x.shape == (3, 3)], "not finite"),
        (replacing("RunningNormalize", "antigravity.Fly"), "'antigravity.Fly' is not registered"),
        (replacing("1.5", '"high"'), "clip must be a number"),
    ],
)
def test_a_damaged_recipe_is_named_and_nothing_is_imported(change, message):
    build("running").save(FILE)
    rewrite(change)
    with pytest.raises(gymbal.FormatError, match=message):
        gymbal.Pipeline.load(FILE)
    assert "antigravity" not in sys.modules


def test_a_file_cut_anywhere_is_refused():
    build("running").save(FILE)
    whole = FILE.read_bytes()
    for size in range(0, len(whole), 13):
        FILE.write_bytes(whole[:size])
        with pytest.raises(gymbal.FormatError, match=r"truncated|empty"):
            gymbal.Pipeline.load(FILE)


@pytest.mark.parametrize("load", [gymbal.Pipeline.load, gymbal.load_stats])
def test_what_is_not_the_file_is_named(load):
    for content, message in (
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (pickle.dumps({"mean": 1}), "never unpickles"),
        (struct.pack("<Q", 2**31) + b"{}", "truncated"),
    ):
        FILE.write_bytes(content)
        with pytest.raises(gymbal.FormatError, match=message):
            load(FILE)
    os.truncate(FILE, 2**30 + 1)
    with pytest.raises(gymbal.FormatError, match="past the limit of 1,024 MiB"):
        load(FILE)
    with pytest.raises(gymbal.FormatError, match="there is no file"):
        load("~absent")
