"""Binding, streams and replay."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import gymbal
from gymbal import transforms as T
from tests.toys import python
from tests.transforms.catalog import PICTURE, STATS, VECTOR, draw

NUMBER = {"x": Box(0, 999, ())}


def test_a_key_may_name_a_nest_and_one_that_names_nothing_raises():
    spaces = {"observation": Dict(arm=Tuple([VECTOR, Discrete(2)]), armour=Discrete(3))}
    pipeline = gymbal.Pipeline([T.Rescale("observation.arm")])
    assert pipeline.bind(spaces) is pipeline
    assert list(pipeline.transforms[0].spaces) == ["observation.arm.0", "observation.arm.1"]
    with pytest.raises(gymbal.UsageError, match=r"'obs' names nothing; the keys are \['observation.arm.0'"):
        gymbal.Pipeline([T.Scale("obs", 2)], spaces=spaces)


def test_equal_spaces_keep_what_was_learned_and_unequal_ones_raise():
    pipeline = gymbal.Pipeline([T.RunningNormalize("x")], spaces=NUMBER)
    pipeline.update({"x": [1, 3]})
    pipeline.bind({"x": Box(0, 999, ())}).bind(NUMBER | {"action": Discrete(2)})
    with pytest.raises(gymbal.UsageError, match="spaces are bound once: x was bound to"):
        pipeline.bind({"x": Box(0, 9, ())})
    assert pipeline({"x": 3})["x"] == 1


def test_a_binding_that_fails_leaves_it_unbound():
    pipeline = gymbal.Pipeline([T.RunningNormalize("x"), T.Grayscale("x")])
    with pytest.raises(gymbal.UsageError, match="no picture"):
        pipeline.bind(NUMBER)
    assert pipeline.bind({"x": PICTURE}).output_spaces["x"].shape == (9, 12)


def test_only_what_needs_a_space_raises_while_unbound():
    pipeline = gymbal.Pipeline([T.Scale("x", 2), T.Normalize("x", STATS), T.Rescale("y")])
    assert pipeline({"x": [0.5, 0.0025, 50.25]})["x"].tolist() == pytest.approx([0] * 3, abs=1e-6)
    with pytest.raises(gymbal.UsageError, match=r"Rescale\('y'\) needs spaces"):
        pipeline({"y": 0})


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (np.zeros(3), "a sample is a dict"),
        ({"o.x": np.zeros((3, 2))}, r"o.x has shape \(3, 2\), but its space says \(3,\)"),
        ({"o": {"x": np.zeros(3)}}, r"a sample is flat: in place of 'o', give \['o.x'\]"),
        ({"o.x": "text"}, "must be an array of numbers"),
    ],
)
def test_a_bad_sample_is_named(sample, message):
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.Pipeline([T.Rescale("o")], spaces={"o": Dict(x=VECTOR)})(sample)


STATE, ONE = "observation.state", np.ones(3, np.float32)


def robot(is_bound):
    spaces = {STATE: VECTOR, "observation.cam_a": VECTOR, "action": VECTOR} if is_bound else None
    return gymbal.Pipeline([T.Scale([STATE, "observation.cam_a"], 2), T.Scale("action", 2)], spaces)


@pytest.mark.parametrize("is_bound", [False, True])
@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"observation": {"state": ONE}, "action": ONE}, "a sample is flat"),
        ({"observation": (ONE, ONE), "action": ONE}, "a sample is flat"),
        ({"obs": {"state": ONE}, "action": ONE}, "has 'obs.state'"),
        ({"joints": ONE, "task": "wave"}, "has none of them"),
        ({"observation.State": ONE, "action": ONE}, "reads 'observation.state'"),
        ({"observation/state": ONE, "action": ONE}, "reads 'observation.state'"),
        ({"observation.staet": ONE, "action": ONE}, "reads 'observation.state'"),
        ({"state": ONE, "action": ONE}, "reads 'observation.state'"),
        ({STATE: ONE, "actions": ONE}, "reads 'action'"),
    ],
)
def test_no_way_to_run_a_pipeline_passes_a_mistaken_sample_raw(sample, message, is_bound):
    pipeline = robot(is_bound)
    stream = pipeline.stream()
    for use in pipeline, pipeline.inverse, pipeline.replay, pipeline.update, stream, stream.inverse:
        with pytest.raises(gymbal.UsageError, match=message):
            use(sample)


@pytest.mark.parametrize("is_bound", [False, True])
def test_what_no_stage_touches_still_passes(is_bound):
    others = {"observation.cam_b": ONE, "action_is_pad": ONE, "next.observation.state": ONE, "meta": {"a": 1}}
    for sample in {"reward": ONE}, {STATE: ONE} | others, {"action": ONE, "actions": ONE}:
        result = robot(is_bound)(sample)
        assert all(result[key] is sample[key] for key in sample.keys() - {STATE, "action"})


def test_a_key_that_is_misspelt_between_two_stages_is_refused():
    pipeline = gymbal.Pipeline([T.Rename({"joints": "observation.State"}), T.Scale(STATE, 2)])
    with pytest.raises(gymbal.UsageError, match="would pass raw"):
        pipeline({"joints": ONE})


@pytest.mark.parametrize(
    ("stages", "spaces", "keys"),
    [
        ([T.Normalize("action", {"action": {"mean": ONE, "std": ONE}})], None, ["action.arm"]),
        ([T.Rescale("o")], {"o": Dict(camera1=VECTOR, state=VECTOR)}, ["o.camera0", "o.state"]),
        ([T.Scale(["observation", "action"], 2)], None, ["observation/state", "action"]),
        ([T.Scale("observation", 2)], None, ["observation/state", "observation.a"]),
    ],
)
def test_a_stranger_in_a_nest_that_a_stage_names_is_refused(stages, spaces, keys):
    pipeline = gymbal.Pipeline(stages, spaces)
    for use in pipeline, pipeline.stream().inverse:
        with pytest.raises(gymbal.UsageError, match=keys[0]):
            use(dict.fromkeys(keys, ONE))


@pytest.mark.parametrize("spaces", [None, {"a": VECTOR, "b": VECTOR}])
def test_a_key_under_its_new_name_is_refused_only_if_it_would_miss_a_stage(spaces):
    pipeline = gymbal.Pipeline([T.Scale("a", 2), T.Rename({"a": STATE, "b": "observation.cam"})], spaces)
    for sample in {STATE: ONE}, {STATE: ONE, "b": ONE}:
        with pytest.raises(gymbal.UsageError, match="reads 'a'"):
            pipeline(sample)
    assert pipeline({"a": ONE, "observation.cam": ONE})["observation.cam"] is ONE


def test_a_nest_beside_a_valid_key_is_refused_unless_no_stage_reads_its_root():
    nested = {STATE: ONE, "observation.images": {"top": ONE}}
    for keys in STATE, [STATE, "observation.images.top"]:
        scale = T.Scale(keys, 2)
        scale({STATE: ONE, "observation.images.top": ONE})
        with pytest.raises(gymbal.UsageError, match="a sample is flat"):
            scale(nested)
    assert T.Scale("action", 2)(nested).keys() == nested.keys()


def test_a_key_may_come_under_its_new_name():
    sample = {"observation.images": ONE}
    assert T.Rename({"observation.image": "observation.images"})(sample).keys() == sample.keys()


def test_keys_that_collide_are_refused():
    with pytest.raises(gymbal.UsageError, match=r"two spaces have the key 'x\.a\.b'"):
        gymbal.Pipeline([], {"x": Dict({"a.b": VECTOR, "a": Dict(b=VECTOR)})})
    joined = gymbal.Pipeline([T.Concat(["x", "y"], "z")], {"x": VECTOR, "y": VECTOR})
    for use in joined, joined.inverse:
        with pytest.raises(gymbal.UsageError, match="would overwrite"):
            use({"x": ONE, "y": ONE, "z": np.ones(6)})


def test_a_pipeline_is_a_transform_and_prints_its_stages():
    inner = gymbal.Pipeline([T.Resize("x", (4, 6)), T.Grayscale("x")])
    assert str(gymbal.Pipeline([inner, T.Scale("x", 0.5)], spaces={"x": PICTURE})).splitlines() == [
        "Pipeline of 3 transforms, bound",
        " 1. Resize('x', size=(4, 6))",
        "      x uint8[9, 12, 3] -> x uint8[4, 6, 3]",
        "      inverse: lossy",
        " 2. Grayscale('x')",
        "      x uint8[4, 6, 3] -> x uint8[4, 6]",
        "      inverse: absent",
        " 3. Scale('x', factor=0.5)",
        "      x uint8[4, 6] -> x float32[4, 6]",
        "      inverse: exact",
    ]


def test_history_needs_a_stream():
    with pytest.raises(gymbal.UsageError, match=r"Stack.* needs history: use pipeline.stream"):
        gymbal.Pipeline([T.Stack("x", 2)], spaces=NUMBER)({"x": [1, 2]})


def test_no_stack_mixes_two_episodes():
    pipeline = gymbal.Pipeline([T.Stack("x", 3)], spaces=NUMBER)
    expected = [[1, 1, 1], [1, 1, 2], [1, 2, 3], [101, 101, 101], [101, 101, 102]]
    episodes = {"x": [1, 2, 3, 101, 102]}
    assert pipeline.replay(episodes, first=np.arange(5) % 3 == 0)["x"].tolist() == expected
    stream = pipeline.stream()
    outputs = [stream({"x": x})["x"].tolist() for x in (1, 2, 3)]
    stream.reset()
    assert outputs + [stream({"x": x})["x"].tolist() for x in (101, 102)] == expected


def test_each_row_of_a_stream_has_its_own_history():
    stream = gymbal.Pipeline(
        [T.Stack("x", 2), T.Scale("reward", 2)], spaces=NUMBER | {"reward": NUMBER["x"]}
    ).stream(3)
    for x, first, valid, stacks, rewards in (
        (1, None, [True, True, False], [[1, 1], [1, 1], [0, 0]], [2, 2, 0]),
        (2, None, [True, False, True], [[1, 2], [1, 1], [2, 2]], [2, 0, 2]),
        (3, [True, False, False], None, [[3, 3], [1, 3], [2, 3]], [2, 2, 2]),
    ):
        out = stream({"x": [x] * 3, "reward": [1] * 3}, first, valid)
        assert (out["x"].tolist(), out["reward"].tolist()) == (stacks, rewards)
        out["x"][:] = -1
    with pytest.raises(gymbal.UsageError, match=r"valid must be bool of shape \(3,\)"):
        stream({"x": [1] * 3}, valid=[0, 1, 1])


def test_a_stack_is_gymnasiums():
    theirs = gymnasium.wrappers.FrameStackObservation(gymnasium.make("CartPole-v1"), 3)
    ours = gymbal.Transformed(gymbal.make("CartPole-v1"), [T.Stack("observation", 3)])
    assert ours.spec.observation_space == theirs.observation_space
    for seed in range(2):
        np.testing.assert_array_equal(ours.reset(seed=seed).observation[0], theirs.reset(seed=seed)[0])
        for _ in range(5):
            np.testing.assert_array_equal(ours.step([1]).observation[0], theirs.step(1)[0])


def test_a_key_without_numbers_stacks_too():
    stream = gymbal.Pipeline([T.Stack("x", 3)], spaces={"x": Box(0, 1, (0,))}).stream(2)
    assert [stream({"x": np.zeros((2, 0), np.float32)})["x"].shape for _ in range(2)] == [(2, 3, 0)] * 2


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2), (1, 2, 0)])
def test_every_order_of_normalising_stacking_and_transposing_inverts(order):
    stages = [T.RunningNormalize("x", None), T.Stack("x", 2), T.ChannelsFirst("x")]
    pipeline, episode = (
        gymbal.Pipeline([stages[i] for i in order], spaces={"x": PICTURE}),
        draw({"x": PICTURE}, (5,)),
    )
    pipeline.update(episode, episode=True)
    np.testing.assert_array_equal(pipeline.inverse(pipeline.replay(episode))["x"], episode["x"], strict=True)


def test_a_robot_loads_neither_a_compiler_nor_torch():
    code = """
        import sys, gymbal, gymnasium, numpy as np
        from gymbal import transforms as T
        spaces = {"x": gymnasium.spaces.Box(0, 255, (8, 8, 3), np.uint8)}
        stream = gymbal.Pipeline([T.Resize("x", 4), T.Scale("x", 0.5), T.Stack("x", 2)], spaces).stream()
        stream.inverse(stream({"x": np.zeros((8, 8, 3), np.uint8)}))
        print(sorted({"numba", "torch", "jax", "cv2"} & set(sys.modules)))
    """
    assert python(code) == "[]\n"


def test_a_pipeline_around_a_bound_one_keeps_its_spaces_and_what_it_learned():
    inner = gymbal.Pipeline([T.RunningNormalize("x")], spaces=NUMBER)
    inner.update({"x": [1, 3]})
    gymbal.Pipeline([inner, T.Scale("x", 2)]).save("pipeline")
    assert gymbal.Pipeline.load("pipeline")({"x": 3})["x"] == 2
    partly = gymbal.Pipeline([inner, T.Scale("y", 2)])
    for use in partly.save, partly:
        with pytest.raises(gymbal.UsageError, match="the whole pipeline needs them"):
            use("pipeline")
    assert partly.bind(NUMBER | {"y": VECTOR})({"x": 3})["x"] == 1


def test_an_infinite_bound_is_the_same_as_the_largest_number_but_not_in_another_dtype():
    largest = np.finfo(np.float32).max
    pipeline = gymbal.Pipeline([T.Scale("x", 2)], spaces={"x": Box(-largest, largest, (1,))})
    assert pipeline.bind({"x": Box(-np.inf, np.inf, (1,))})({"x": [3]})["x"] == 6
    for space in Box(-np.inf, np.inf, (1,), float), Box(-np.inf, np.inf, (2,)), Box(-1e9, np.inf, (1,)):
        with pytest.raises(gymbal.UsageError, match="build another pipeline"):
            pipeline.bind({"x": space})


def test_roots_may_be_added_beside_others_but_bounds_must_be_the_very_same():
    pipeline = gymbal.Pipeline([T.Rescale("x")], spaces={"x": Box(1000, 1000.01, (), float), "goal": VECTOR})
    assert "action" in pipeline.bind({"x": Box(1000, 1000.01, (), float), "action": VECTOR}).spaces
    for spaces in {"x": Box(1000, 1000.02, (), float)}, {"y": VECTOR}:
        with pytest.raises(gymbal.UsageError, match="bound once"):
            pipeline.bind(spaces)


def test_replay_passes_on_what_has_no_steps_or_is_not_its_business():
    pipeline = gymbal.Pipeline([T.Stack("x", 2), T.Scale("y", 2)], spaces=NUMBER | {"y": VECTOR})
    out = pipeline.replay({"x": [1], "y": np.zeros((0, 3)), "notes": np.arange(5)}, [True])
    assert {key: y.shape for key, y in out.items()} == {"x": (1, 2), "y": (0, 3), "notes": (5,)}


def test_a_stream_cuts_no_value_down_to_an_earlier_dtype():
    stream = gymbal.Pipeline([T.Clip("x", 0, 9)]).stream(2)
    stream({"x": [1, 2], "task": np.array(["a", "b"])})
    out = stream({"x": [1.5, 2.5], "task": np.array(["pick", "c"])}, valid=[True, False])
    assert (out["x"].tolist(), out["task"].tolist()) == ([1.5, 2], ["pick", "b"])
