import sys
from collections import OrderedDict, deque, namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gymbal
from gymbal._utils.copying import copy_containers
from gymbal.arrays.info import batch_info, merge_info, split_info
from gymbal.batch.packed_info import batch_uniform_info
from gymbal.engines.info_codec import join_infos, pack_info
from gymbal.testing.compare import arrays, require_equal
from tests.toys import Says

pytestmark = pytest.mark.both


def batched(*infos, workers=0):
    """The info of a step, which must be that of a transition too."""
    with gymbal.make(Says, env_kwargs=[{"info": info} for info in infos], workers=workers) as env:
        env.reset()
        actions = [0] * len(infos)
        plain, fused = env.step(actions).info, gymbal.AutoReset(env).step(actions).info
    require_equal(plain, fused, "a step and a transition have the same info")
    return plain


def listed(info):
    return {key: [np.asarray(entry).tolist() for entry in array] for key, array in arrays(info)}


@pytest.mark.parametrize("workers", [0, 2])
def test_no_value_is_lost(workers):
    info = batched(
        {"cost": 0, "big": 2**53 + 1, "name": "a", "path": [1, 2], "deep": {"x": 1}},
        {"cost": 0.75, "big": 0.5, "name": "longer", "path": [1, 2, 3], "deep": {"y": [0.5, 1]}, "own": True},
        workers=workers,
    )
    assert listed(info) == {
        **{f"_{name}": [True, True] for name in ("cost", "big", "name", "path", "deep")},
        "cost": [0, 0.75],
        "big": [2**53 + 1, 0.5],
        "name": ["a", "longer"],
        "path": [[1, 2], [1, 2, 3]],
        "deep.x": [1, 0],
        "deep._x": [True, False],
        "deep.y": [[0, 0], [0.5, 1]],
        "deep._y": [False, True],
        "own": [False, True],
        "_own": [False, True],
    }


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("second", [{"a": 3.5, "b": False}, {"b": False, "a": 3.5}, {"a": 3, "b": 0}, {}])
def test_plain_numbers_keep_their_names_and_values(second, workers):
    info = batched({"a": 0.1, "b": True}, second, workers=workers)
    assert info["a"].tolist() == [0.1, second.get("a", 0)]
    assert info["b"].tolist() == [True, False]
    assert info["_a"].tolist() == [True, bool(second)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_value_has_the_same_type_whatever_the_other_worlds_say(workers):
    info = batched({"path": [1], "events": []}, {"path": [1, 2], "events": ["hit"]}, workers=workers)
    assert [type(path) for path in info["path"]] == [np.ndarray, np.ndarray]
    assert info["events"].tolist() == [[], ["hit"]]


def test_a_container_that_the_simulator_reuses_is_copied():
    log = ["a"]
    info = batched({"log": log}, {"log": None})
    log.append("b")
    assert info["log"].tolist() == [["a"], None]


def test_a_name_that_would_hide_a_mask_is_refused():
    with pytest.raises(gymbal.SimulatorError, match="both 'a' and '_a'"):
        batched({"a": 1.0, "_a": 2.0})


KINDS = [
    st.floats(),
    st.floats(width=32).map(np.float32),
    st.integers(-(2**63), 2**63 - 1),
    st.integers(-(2**70), 2**70),
    st.booleans(),
    st.booleans().map(np.bool_),
]
ALIKE = st.dictionaries(st.sampled_from("abc"), st.sampled_from(KINDS), min_size=1).flatmap(
    lambda form: st.lists(
        st.fixed_dictionaries(form).map(lambda d: dict(sorted(d.items()))), min_size=1, max_size=4
    )
)


@given(ALIKE)
def test_the_quick_way_for_uniform_infos_gives_the_same_columns(infos):
    fits = all(abs(value + 0.5) < 2**63 for info in infos for value in info.values() if type(value) is int)
    if uniform := batch_uniform_info(infos):
        require_equal(uniform, batch_info(infos, range(len(infos)), len(infos)), "columns")
    assert uniform or not fits


VALUES = st.recursive(
    st.integers(-5, 5) | st.floats(-5, 5) | st.booleans() | st.text("xy", max_size=2),
    lambda inner: st.dictionaries(st.sampled_from("ab"), inner, min_size=1),
    max_leaves=3,
)


@given(st.lists(st.dictionaries(st.sampled_from("ab"), VALUES), min_size=4, max_size=4), st.integers(1, 3))
def test_shards_give_the_info_of_one_batch(infos, cut):
    parts = [pack_info(batch_info(part, range(len(part)), len(part))) for part in (infos[:cut], infos[cut:])]
    joined = join_infos(parts, [slice(0, cut), slice(cut, 4)], 4)
    assert listed(joined) == listed(batch_info(infos, range(4), 4))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: (inner,),
        lambda inner: deque([inner]),
        lambda inner: OrderedDict({0: inner}),
        lambda inner: namedtuple("One", "part")(inner),
        lambda inner: np.array([inner, None], object),
    ],
)
def test_a_snapshot_copies_containers_at_any_depth_and_nothing_else(wrap):
    thing = object()
    value = wrap([thing])
    taken = copy_containers(value)
    value[0].clear()
    assert type(taken) is type(value)
    assert taken[0] == [thing]


def test_a_snapshot_of_a_container_that_holds_itself_does_too():
    root = {"children": []}
    root["children"].append({"parent": root})
    taken = copy_containers(root)
    assert taken["children"][0]["parent"] is taken is not root


def test_the_work_on_info_is_linear_in_its_keys():
    def lines(keys):
        """Those that Python runs to merge and split an info."""
        flat = {f"key{number}": number for number in range(keys)}
        info = batch_info([flat | {"inner": flat}] * 2, [0, 1], 2)
        events = []

        def trace(*_):
            events.append(None)
            return trace

        sys.settrace(trace)
        try:
            mixed = {"inner": np.zeros(2)}
            split_info(
                merge_info([(info, slice(0, 2), slice(0, 2)), (mixed, slice(0, 1), slice(0, 1))], 2), 2
            )
        finally:
            sys.settrace(None)
        return len(events)

    assert lines(200) < 11 * lines(20)
