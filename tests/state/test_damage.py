"""Snapshots whose checksum is right, but whose content gymbal did not write. tests/fuzz.py finds such."""

import random
from functools import partial

import gymnasium
import numpy as np
import pytest

import gymbal
from gymbal import transforms as T
from gymbal.core.errors import SnapshotError
from gymbal.state import decode, encode
from gymbal.state.file import read_file, write_file

FILE = "damaged.safetensors"


def put(tree, path, value):
    for key in path[:-1]:
        tree = tree[key]
    tree[path[-1]] = value


def damage(saved, path, value):
    saved.save(FILE)
    put(tree := read_file(FILE), path, value)
    write_file(FILE, tree)


@pytest.fixture
def env():
    inner = gymbal.Transformed(gymbal.make("CartPole-v1", 2), [T.RunningNormalize("observation")], learn=True)
    inner.set_attr("gravity", 9.0)
    with gymbal.AutoReset(gymbal.Monitor(inner)) as env:
        env.reset(seed=0)
        yield env


def test_a_file_with_a_wrong_outline_is_refused_by_load(env):
    saved = env.snapshot()
    for path, value in [
        (["num_envs"], "2"),
        (["num_envs"], 0),
        (["episodes"], np.zeros(2)),
        (["layers"], []),
        (["step"], 3),
        (["versions"], {"gymnasium": {}}),
        (["layers", 0, "name"], {}),
        (["layers", 0, "settings"], 1),
        (["layers", 0, "by_world"], "x"),
        (["step"], {"$array": [1, [1], 0]}),
        (["step"], {"$array": ["<f4", ["x", 10**14], 0]}),
    ]:
        damage(saved, path, value)
        with pytest.raises(gymbal.FormatError, match=FILE):
            gymbal.Snapshot.load(FILE)


def test_a_damaged_layer_or_step_is_refused_and_the_env_goes_on(env):
    saved = env.snapshot()
    env.step([0, 1])
    present, expected = env.snapshot(), env.step([1, 1]).observation.tolist()
    for path, value in [
        (["step", "root"], 0.5),
        (["step", "root"], [0.5]),
        (["step", "nodes", 0, 2, -1], [0]),  # its info holds the Step
        (["layers", 1, "shared"], {}),
        (["layers", 2, "declared", "nodes", 0, 3], {"row_state": [99]}),
        (["layers", 0, "by_world", "simulator"], []),
        (["layers", 0, "by_world", "batch.set.gravity"], [{"value": {}, "is_own": False}] * 2),
    ]:
        damage(saved, path, value)
        env.restore(present)
        with pytest.raises(SnapshotError, match="damaged"):
            env.restore(gymbal.Snapshot.load(FILE))
        assert env.step([1, 1]).observation.tolist() == expected


def test_a_vector_env_is_not_written_before_its_source_is_checked():
    vector = gymnasium.wrappers.vector.ClipReward(gymnasium.make_vec("CartPole-v1", 2, "sync"), 0, 1)
    with gymbal.make(vector) as env:
        env.reset(seed=0)
        damage(env.snapshot(), ["layers", 0, "by_world", "source", 0], {})
        env.step([0, 1])
        before = vector.unwrapped.envs[0].unwrapped.state.tolist()
        with pytest.raises(SnapshotError, match="damaged"):
            env.restore(gymbal.Snapshot.load(FILE))
        assert vector.unwrapped.envs[0].unwrapped.state.tolist() == before


@pytest.mark.parametrize("path", [["layers", 0, "by_world", "live"], ["layers", 3, "by_world", "first"]])
def test_damage_that_shows_only_after_the_first_write_is_a_failure_and_no_refusal(env, path):
    saved, expected = env.snapshot(), env.step([1, 1]).observation.tolist()
    damage(saved, path, None)
    with pytest.raises(gymbal.SimulatorError, match="restore raised"):
        env.restore(gymbal.Snapshot.load(FILE))
    with pytest.raises(gymbal.UsageError):
        env.step([1, 1])
    env.restore(saved)
    assert env.step([1, 1]).observation.tolist() == expected


@pytest.mark.parametrize(
    ("value", "path", "wrong"),
    [
        (((),), [2], [[0]]),  # a tuple that is made of itself
        ([[]], [2], [[7]]),
        (np.array([None]), [1, "shape"], [10**13]),
        (np.bytes_(b"a"), [1], 10**14),
        (np.random.SeedSequence(0), [1, 2], 10**7),
        (np.random.Philox(0), [1, "buffer_pos"], -(10**9)),
        (np.random.PCG64(0), [1, "uinteger"], "x"),
        (np.random.RandomState(0), [1, "gauss"], None),
        (random.Random(0), [1], np.zeros(3, int)),
        ({1}, [1, "finger"], None),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_damaged_value_is_refused_without_taking_memory_or_time(value, path, wrong):
    saved = encode(value, "value")
    put(saved["nodes"][0], path, wrong)
    with pytest.raises(SnapshotError, match="cannot restore the value"):
        decode(saved)


@pytest.mark.parametrize("high", [1, np.arange(1, 82).reshape(9, 9)])
@pytest.mark.parametrize("low", [0, -np.arange(81).reshape(9, 9)])
def test_a_box_with_a_huge_shape_is_refused_before_it_is_made(low, high):
    saved = encode(gymnasium.spaces.Box(low, high, (9, 9), int), "value")
    put(saved["nodes"][0], [1, 0], [10**12, 9, 9])
    with pytest.raises(SnapshotError, match="a Box of over"):
        decode(saved)


def test_a_view_cannot_take_an_arrays_bytes_for_objects():
    base = np.ones(2)
    saved = encode([base, base[1:]], "value")
    saved["nodes"][2][1]["like"] = np.array([], object)
    with pytest.raises(SnapshotError, match="no such memory"):
        decode(saved)


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap", [gymbal.Monitor, partial(gymbal.Transformed, pipeline=[T.NormalizeReward()], learn=True)]
)
def test_no_compiled_loop_writes_past_the_end_of_a_restored_array(wrap):
    with wrap(gymbal.make("compiled:CartPole-v1", 2)) as env:
        env.reset(seed=0)
        env.step([0, 0])
        saved = env.snapshot()
        layer = saved.layers[1]
        for _, state, _, _ in layer.declared["nodes"] + layer.shared["attributes"]["nodes"]:
            if isinstance(state, dict) and "data" in state and state["data"].shape in [(2,), (2, 6)]:
                state["data"] = state["data"][:1]
        env.restore(saved)
        with pytest.raises(gymbal.UsageError, match="rows"):
            env.step([0, 0])
