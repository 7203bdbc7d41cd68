import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

import gymbal
from gymbal import transforms as T
from tests.transforms.catalog import COLOURS, MODES, SHARED, needs_shared

pytestmark = pytest.mark.both

ACTION = {"action": {"mean": [1, 2], "std": [2, 4], "min": [-1, 0], "max": [3, 8]}}


def constant(value):
    return {"x": {"std": [0], **{name: [value] for name in ("mean", "min", "max", "q01", "q99")}}}


def there(transform, values, key="x"):
    return transform({key: np.array(values, float)})[key]


def back(transform, values, key="x"):
    return transform.inverse({key: np.array(values, float)})[key]


@needs_shared
@pytest.mark.parametrize("convention", ["safe", "lerobot"])
def test_it_matches_the_recorded_outputs_of_lerobot(convention):
    case = json.loads((SHARED / "cases/normalize.json").read_text())
    kinds = {"action": np.float32, "observation.pixels": np.uint8}
    for result in case["results"]:
        normalize = T.Normalize("action", case["stats"], result["mode"], convention)
        pipeline = gymbal.Pipeline([T.Scale("observation.pixels", case["pixel_factor"]), normalize])
        out = pipeline({key: np.array(x, kinds[key]) for key, x in case["sample"].items()})
        for key, expected in result["forward"].items():
            np.testing.assert_allclose(out[key], expected, rtol=0, atol=1e-5)
        raw = pipeline.inverse({"action": np.float32(result["model_action"])})["action"]
        np.testing.assert_allclose(raw, result["raw_action"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("convention", "mode", "outputs", "inverse_of_one"),
    [
        ("lerobot", "mean_std", [0, 1e5], 0.5),
        ("openpi", "mean_std", [0, 1e3], 0.5 + 1e-6),
        ("openvla", "mean_std", [0, 1e5], 0.5),
        ("octo", "mean_std", [0, 1e5], 0.5),
        ("gr00t", "mean_std", [0.5, 0.501], 1),
        ("lerobot", "min_max", [-1, 2e5 - 1], 0.5 + 1e-8),
        ("openpi", "quantile", [-1, 2e3 - 1], 0.5 + 1e-6),
        ("openvla", "quantile", [0, 0], 0.5),
        ("octo", "quantile", [-1, 1], 0.5),
        ("gr00t", "min_max", [0, 0], 0.5),
    ],
)
def test_each_library_keeps_its_way_with_a_constant(convention, mode, outputs, inverse_of_one):
    normalize = T.Normalize("x", constant(0.5), mode, convention)
    np.testing.assert_allclose(there(normalize, [[0.5], [0.501]]).ravel(), outputs, rtol=1e-9)
    np.testing.assert_allclose(back(normalize, [1]), inverse_of_one, rtol=1e-12)


@pytest.mark.parametrize(
    ("convention", "eps", "forward", "inverse"),
    [
        ("safe", 0, [-3, 0, 3], [-2, 1, 4]),
        ("lerobot", 0, [-3, 0, 3], [-2, 1, 4]),
        ("openpi", 1e-6, [-3, 0, 3], [-2, 1, 4]),
        ("openvla", 1e-8, [-1, 0, 1], [-2, 1, 4]),
        ("octo", 1e-8, [-1, 0, 1], [-2, 1, 4]),
        ("gr00t", 0, [-1, 0, 1], [0, 1, 2]),
    ],
)
def test_each_library_clips_and_pads_a_range_in_its_own_way(convention, eps, forward, inverse):
    normalize = T.Normalize("x", {"x": {"q01": 0, "q99": 2}}, "quantile", convention)
    np.testing.assert_allclose(there(normalize, [-2, 1, 4]), forward, atol=3 * eps)
    np.testing.assert_allclose(there(normalize, [1]), 2 / (2 + eps) - 1, atol=1e-15)
    np.testing.assert_allclose(back(normalize, [-3, 0, 3]), inverse, atol=3 * eps)
    assert normalize.inverse_kind == ("exact" if forward[0] == -3 else "lossy")


@pytest.mark.parametrize("mode", MODES)
def test_a_constant_dimension_is_only_centred_and_the_user_is_told(mode):
    with pytest.warns(UserWarning, match="x is constant in its one dimension"):
        normalize = T.Normalize("x", constant(2), mode)
    np.testing.assert_allclose(there(normalize, [[2], [2.001]]), [[0], [0.001]])
    assert back(normalize, [0]) == 2


def test_a_constant_is_known_by_its_range_or_by_a_spread_that_is_only_rounding():
    entry = {
        "mean": [1, 1000, 0, 0],
        "std": [5e-6, 5e-4, 1e-6, 2e-6],
        "min": [1, 0, -1, -1],
        "max": [1, 2000, 1, 1],
    }
    with pytest.warns(UserWarning, match="dimensions 0, 1, 2, and"):
        normalize = T.Normalize("x", {"x": entry})
    np.testing.assert_allclose(there(normalize, [2, 1001, 1, 1]), [1, 1, 1, 5e5])


def test_a_small_signal_on_a_large_centre_keeps_its_digits():
    x = np.float32([[1000.01], [999.99]])
    out = T.Normalize("x", {"x": {"mean": [1000.00001], "std": [0.01]}})({"x": x})["x"]
    np.testing.assert_allclose(out, (x.astype(float) - 1000.00001) / 0.01, rtol=1e-6)


def test_a_mask_leaves_dimensions_raw():
    given = T.Normalize("action", ACTION, mask=[True, False])
    stored = T.Normalize(
        "action", {"action": ACTION["action"] | {"mask": [True, False]}}, "min_max", "openvla"
    )
    for normalize in given, stored:
        np.testing.assert_allclose(there(normalize, [3, 50], "action"), [1, 50])
        np.testing.assert_allclose(back(normalize, [1, 50], "action"), [3, 50])


def test_openpi_cuts_wide_statistics_and_passes_extra_dimensions_back():
    normalize = T.Normalize("action", ACTION, convention="openpi")
    np.testing.assert_allclose(there(normalize, [[3]], "action"), [[1]], rtol=1e-6)
    np.testing.assert_allclose(back(normalize, [1, 1, 7], "action"), [3, 6, 7], rtol=1e-6)


def test_output_keys_and_inverse_keys_may_be_separate():
    normalize = T.Normalize("action", ACTION, out_keys="target")
    assert {key: x.tolist() for key, x in normalize({"action": [3, 6]}).items()} == {
        "action": [3, 6],
        "target": [1, 1],
    }
    assert normalize.inverse({"target": [0, 0]})["action"].tolist() == [1, 2]
    normalize = T.Normalize("action", ACTION, inverse_keys="guess", inverse_out_keys="action")
    assert normalize.inverse({"guess": [1, 1]})["action"].tolist() == [3, 6]
    own = ACTION | {"guess": {"mean": [0, 0], "std": [10, 10]}}
    assert T.Normalize("action", own, inverse_keys="guess").inverse({"guess": [1, 1]})["action"].tolist() == [
        10,
        10,
    ]


def test_image_statistics_fit_channels_first_and_last():
    normalize, expected = T.Normalize("x", COLOURS), [3, 5 / 3, 4]
    np.testing.assert_allclose(there(normalize, np.ones((2, 3, 5, 6)))[1, :, 4, 5], expected)
    np.testing.assert_allclose(there(normalize, np.ones((2, 5, 6, 3)))[1, 4, 5], expected)
    with pytest.raises(gymbal.UsageError, match="Scale it by 1 / 255 first"):
        normalize({"x": np.ones((3, 5, 6), np.uint8)})


def test_statistics_may_differ_by_chunk_step():
    normalize = T.Normalize("x", {"x": {"mean": [[0, 0], [10, 20]], "std": [[1, 1], [2, 4]], "mask": [1, 1]}})
    assert there(normalize, np.full((3, 2, 2), 20))[2].tolist() == [[20, 20], [5, 0]]


def test_a_key_names_a_whole_nest():
    stats = {"observation.a": {"mean": 1, "std": 1}, "observation.b": {"mean": 2, "std": 1}}
    out = T.Normalize("observation", stats)({"observation.a": 3.0, "observation.b": 3.0, "observations": 3.0})
    assert list(out.values()) == [2, 1, 3]
    with pytest.raises(
        gymbal.UsageError, match=r"no statistics for 'observation.c', only for \['observation.a'"
    ):
        T.Normalize("observation", stats).bind({"observation": Dict(a=Box(0, 1, ()), c=Box(0, 1, ()))})


@pytest.mark.parametrize(
    ("stats", "options", "message"),
    [
        ({"arm.action": ACTION["action"]}, {}, r"no statistics for 'action', only for \['arm.action'\]"),
        (ACTION, {"mode": "quantile"}, "lack q01 and q99"),
        (ACTION, {"mode": "minmax"}, "close matches: min_max"),
        (ACTION, {"convention": "groot"}, "close matches: .*gr00t"),
        (ACTION, {"out_keys": ["a", "b"]}, "must pair up"),
        (
            {"action": {"mean": [0, 0], "std": [1, np.nan]}},
            {},
            r"the std of action is not finite: it is nan at \[1\]",
        ),
        ({"action": {"mean": [0, 0], "std": [1, 1, 1]}}, {}, "differ in width"),
        ({"action": {"mean": [0, 0], "std": [1, -1]}}, {}, "std below 0"),
        (
            {"action": {"mean": [0] * 3, "std": [1] * 3}},
            {},
            r"shape \(5, 2\), but its statistics have shape \(3,\)",
        ),
        ("stats.json", {}, "as load_stats gives it"),
    ],
)
def test_bad_statistics_are_named(stats, options, message):
    with pytest.raises(gymbal.UsageError, match=message):
        T.Normalize("action", stats, **options)({"action": np.zeros((5, 2))})


def test_a_key_with_statistics_of_its_own_names_one_array():
    stats = {key: {"mean": 1, "std": 2} for key in ("state", "state.joints")}
    for spaces in None, dict.fromkeys(stats, Box(0, 9, ())):
        pipeline = gymbal.Pipeline([T.Normalize(key, stats) for key in stats], spaces)
        assert pipeline(dict.fromkeys(stats, 5)) == dict.fromkeys(stats, 2)


def test_a_width_of_one_is_for_single_numbers():
    stats = {"x": {"mean": [1], "std": [2]}}
    assert there(T.Normalize("x", stats), [3, 5]).tolist() == [1, 2]
    assert there(T.Normalize("x", stats).bind({"x": Box(0, 9, ())}), [[3, 5]]).tolist() == [[1, 2]]
    np.testing.assert_allclose(back(T.Normalize("x", stats, convention="openpi"), [1, 1]), [3, 1], rtol=1e-6)
    with pytest.raises(gymbal.UsageError, match=r"statistics have shape \(1,\)"):
        there(T.Normalize("x", stats), [[3, 5]])
    with pytest.raises(gymbal.UsageError, match=r"statistics have shape \(1,\)"):
        T.Normalize("x", stats).bind({"x": Box(0, 9, (2,))})
    with pytest.raises(gymbal.UsageError, match="Scale it by 1 / 255 first"):
        T.Normalize("x", COLOURS).bind({"x": Box(0, 255, (5, 6, 3))})


def test_gr00t_clips_actions_but_not_states_under_mean_and_std():
    stats = {key: {"mean": [1.0], "std": [2.0]} for key in ("observation.state", "action")}
    pipeline = gymbal.Pipeline([T.Normalize(list(stats), stats, convention="gr00t")])
    assert [y.item() for y in pipeline({key: [9] for key in stats}).values()] == [4, 1]
    assert (pipeline.inverse({"action": [4]})["action"].item(), pipeline.inverse_kind) == (9, "lossy")
