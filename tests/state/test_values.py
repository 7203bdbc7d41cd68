"""Values of each kind come back as they were, through a file."""

import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import itertools
import operator
import pathlib
import pickle
import queue
import random
import re
import struct
import types
import typing

import gymnasium
import numpy as np
import pytest

from gymbal.core.errors import SnapshotError
from gymbal.state import decode, encode
from gymbal.state.file import pack, unpack

pytestmark = pytest.mark.both


class Suit(enum.IntEnum):
    CLUBS, HEARTS = 1, 2


class Door(enum.Flag):
    OPEN, LOCKED = 1, 2


class Point(typing.NamedTuple):
    x: int
    y: list


@dataclasses.dataclass(frozen=True, slots=True)
class Card:
    suit: Suit
    rank: int


class Name(str):
    pass


class Options(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


def round_trip(value):
    return decode(unpack(*pack(encode(value, "value"))))


VALUES = [
    *(None, True, -(10**5000), 2**64, -0.0, float("inf"), 1 - 2j, "é\ud800", b"\0\xff", Name("a"), ...),
    *(np.float32(0.1), np.float16("-inf"), np.uint64(2**64 - 1), np.bool_(True), np.str_("a")),
    *(np.float64(0.1), np.complex64(1j), np.datetime64("2020-01-02"), np.dtype(">u2"), np.dtype("f4,i1")),
    *(np.array(3), np.zeros((0, 3), ">f4"), np.array(["ab", "c"]), np.ones(2, "f4,(2,)i1")),
    *(np.array([[1, "a"], [None, {2}]], object), np.asfortranarray(np.eye(2, 3)), np.ones(1, "f4,i1")[0]),
    *([1, 2.0, (3, [])], [0.5] * 20, [True] * 20, [2**63] * 20, [1, 2.0] * 20, tuple(range(40))),
    *({(1, 2): 3, None: 4, 1.5: 5, Card(Suit.CLUBS, 2): 6}, {Card(Suit.HEARTS, 3)}, frozenset([Card(1, 2)])),
    *(collections.deque([1, 2], 3), collections.defaultdict(list, a=[1]), collections.Counter("aab")),
    *(collections.OrderedDict(b=1, a=2), Point(1, [2]), Suit.HEARTS, Door.OPEN | Door.LOCKED),
    *(fractions.Fraction(1, 3), decimal.Decimal("0.10"), pathlib.Path("a/b"), range(1, 9, 2), slice(2)),
    *(bytearray(b"ab"), array.array("d", [1]), re.compile("a+"), types.SimpleNamespace(a=1), np.float32),
    *(datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), datetime.timedelta(1), itertools.count(3, 2)),
    *({1: 2}.keys(), operator.itemgetter(1, 2), types.MappingProxyType({1: 2})),
    {state: {0: [(1.0, state, np.int64(1), False)]} for state in range(20)},
]


def test_each_value_comes_back_with_its_type_and_content():
    for value in VALUES:
        copy = round_trip(value)
        assert type(copy) is type(value)
        if type(value) is int:
            assert copy == value
        else:
            assert repr(copy) == repr(value)


def test_a_nan_keeps_its_bits():
    (nan,) = struct.unpack("<d", b"\1\0\0\0\0\0\xf8\xff")
    assert struct.pack("<3d", *round_trip([nan, np.float64(nan), -0.0])) == struct.pack("<3d", nan, nan, -0.0)


def test_an_array_keeps_its_order_in_memory_and_its_flag():
    turned = np.arange(24.0).reshape(2, 3, 4).transpose(2, 0, 1)
    turned.flags.writeable = False
    copy = round_trip(turned)
    assert (copy.strides, copy.flags.writeable, copy.tolist()) == (turned.strides, False, turned.tolist())


def test_views_still_share_memory_whether_or_not_their_base_is_saved():
    base = np.arange(12.0)
    whole, grid, backwards = round_trip([base, base.reshape(3, 4).T, base[::-2]])
    whole[11] = -1
    assert grid[3, 2] == backwards[0] == -1
    left, right = round_trip([base[:6], base[4:]])
    left[5] = -1
    assert right.tolist() == [4, -1, 6, 7, 8, 9, 10, 11]


def test_a_row_does_not_drag_its_whole_table_along():
    assert len(pack(encode(np.arange(10_000.0).reshape(-1, 2)[3], "row"))[1]) == 16


def test_shared_references_and_cycles_are_kept():
    inner = []
    outer = (inner, {"same": inner})
    inner.append((outer,))
    copy = round_trip(outer)
    assert copy[0] is copy[1]["same"]
    assert copy[0][0][0] is copy


def test_a_row_that_is_also_held_outside_its_table_stays_one_list():
    grid = [[0] * 3 for _ in range(20)]
    table, row = round_trip([grid, grid[7]])
    assert row is table[7]


def test_a_deep_chain_needs_no_recursion():
    chain = None
    for number in range(1500):
        chain = (number, [chain] if number % 500 == 0 else chain)
    copy, numbers = round_trip(chain), []
    while copy is not None:
        numbers.append(copy[0])
        copy = copy[1][0] if isinstance(copy[1], list) else copy[1]
    assert numbers == list(range(1499, -1, -1))


def test_a_dict_that_is_its_own_attributes_stays_so():
    copy = round_trip(Options(a=1))
    copy.b = 2
    assert copy == {"a": 1, "b": 2}


def test_a_set_keeps_its_order_through_later_changes():
    def churn(items, rng):
        for _ in range(rng.randrange(120)):
            cell = rng.randrange(9), rng.randrange(9)
            rng.choice([items.add, items.add, items.discard])(cell)
            if items and rng.random() < 0.2:
                items.pop()
        return list(items)

    for seed in range(30):
        items = set()
        order = churn(items, random.Random(seed))
        copy = round_trip(items)
        assert list(copy) == order
        assert churn(copy, random.Random(-seed)) == churn(items, random.Random(-seed))


def test_a_frozenset_keeps_its_order():
    for seed in range(30):
        items = frozenset(random.Random(seed).sample(range(500), seed))
        assert list(round_trip(items)) == list(items)


@pytest.mark.parametrize("bits", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_a_generator_goes_on_and_spawns_the_same_children(bits):
    rng = np.random.Generator(getattr(np.random, bits)([1, 2**70]))
    rng.random(dtype=np.float32), rng.spawn(2)
    copy = round_trip(rng)
    assert copy.random(3, np.float32).tolist() == rng.random(3, np.float32).tolist()
    assert copy.spawn(1)[0].random() == rng.spawn(1)[0].random()


def test_the_older_generators_keep_the_second_of_two_normal_draws():
    numpy, python = np.random.RandomState(0), random.Random(0)
    numpy.normal(), python.gauss()
    numpy_copy, python_copy = round_trip([numpy, python])
    assert numpy_copy.normal(size=3).tolist() == numpy.normal(size=3).tolist()
    assert [python_copy.gauss(), python_copy.random()] == [python.gauss(), python.random()]


def test_an_iterator_goes_on_from_where_it_was():
    for steps in (0, 2, 4):
        ending = [
            iter([1, 2, 3]),
            iter(range(3)),
            iter("abc"),
            enumerate((4, 5, 6)),
            zip("ab", [1, 2], strict=False),
        ]
        for iterator in [*ending, itertools.cycle([1, 2, 3]), itertools.count(0.5, 0.1)]:
            list(itertools.islice(iterator, steps))
            copy = round_trip(round_trip(iterator))
            assert list(itertools.islice(copy, 7)) == list(itertools.islice(iterator, 7))


def test_a_queue_keeps_its_items_and_its_lock():
    events = queue.PriorityQueue()
    events.put((2, "b")), events.put((1, "a"))
    copy = round_trip(events)
    assert (copy.get(), copy.get(), copy.empty()) == ((1, "a"), (2, "b"), True)
    with copy.not_empty:
        assert copy.mutex.locked()
        assert not events.mutex.locked()


@pytest.mark.slow
@pytest.mark.needs("pandas")
def test_pandas_tables_keep_their_types_and_indexes():
    import pandas as pd

    days = pd.date_range("2020-03-28", periods=3, tz="Europe/Paris", name="day")
    columns = {
        "price": [1.5, np.nan, 2],
        "name": ["a", "é", ""],
        "mixed": [None, days[0], pd.NaT],
        "at": days,
    }
    columns |= {"kind": pd.Categorical(list("bab")), "count": pd.array([1, None, 3], "Int64")}
    table = pd.DataFrame(columns, days)
    for frame in (table, table[:0], table.set_index(["name", "kind"]), pd.DataFrame(np.eye(2))):
        pd.testing.assert_frame_equal(round_trip(frame), frame, check_exact=True)
    for series in (table["price"], table.iloc[1]):
        pd.testing.assert_series_equal(round_trip(series), series, check_exact=True)


@pytest.mark.slow
@pytest.mark.needs("jax")
def test_jax_arrays_and_keys_come_back():
    import jax
    from jax import numpy as jnp

    for value in (jnp.ones((2, 1), jnp.bfloat16), jnp.asarray(0.5), jax.random.key(3), jax.random.PRNGKey(3)):
        assert repr(round_trip(value)) == repr(value)


def test_a_space_samples_on():
    spaces = gymnasium.spaces
    space = spaces.Dict(a=spaces.Box(0, 255, (9, 9), np.uint8), b=spaces.Discrete(5), seed=0)
    copy = round_trip(space)
    assert copy == space
    assert pickle.dumps(copy.sample()) == pickle.dumps(space.sample())


def test_the_encoding_shares_no_memory_with_the_value_or_with_its_copies():
    value = {"a": np.zeros(2), "b": bytearray(1), "c": [[0] for _ in range(20)]}
    saved = encode(value, "value")
    for each in (value, decode(saved)):
        each["a"][0] = each["b"][0] = each["c"][0][0] = 1
    assert repr(decode(saved)) == repr({"a": np.zeros(2), "b": bytearray(1), "c": [[0]] * 20})


def test_what_could_not_be_decoded_is_refused_at_once():
    with pytest.raises(SnapshotError, match=r"info\[0\].*lambda"):
        encode([lambda: 0], "info")


def test_an_error_has_the_path():
    with pytest.raises(SnapshotError, match=r"cannot save info\['steps'\]\[1\]: it is a generator"):
        encode({"steps": [0, (x for x in "ab")]}, "info")
