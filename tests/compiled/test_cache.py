"""The cache never serves old code."""

import math
import pickle
import random
from collections import namedtuple
from dataclasses import replace
from enum import IntEnum

import numba
import numpy as np
import pytest
from numba.extending import overload
from numpy.random import rand

import gymbal
from gymbal.compiled import sin
from gymbal.compiled.codegen.fingerprint import fingerprint
from gymbal.engines.backends.messages import dump
from tests.compiled.test_kit import WALK, Die
from tests.toys import python

HEIGHT = 1.0


def height():
    raise NotImplementedError


overload(height)(lambda: lambda: HEIGHT)


def reaching(value):
    return fingerprint(lambda: value)


def test_a_fingerprint_is_whole_only_if_it_sees_all_that_is_reached():
    side, place = IntEnum("Side", "left"), namedtuple("At", "x")
    plain = [np, math.sin, np.sqrt, np.ones, np.float32, numba.int64, side, side.left, place, sin]
    assert [value for value in plain if not reaching(value)[1]] == []
    opaque = [Die, height, numba.vectorize(lambda x: x), rand, random]
    assert [value for value in opaque if reaching(value)[1]] == []
    assert reaching(numba.vectorize(lambda x: x)) != reaching(opaque[2])
    assert reaching(numba.njit(boundscheck=False)(sin)) != reaching(numba.njit(sin))


def test_a_closure_keeps_its_file_and_so_its_fingerprint_on_the_way_to_a_worker():
    def step(world, action):
        return 1.0, False

    assert fingerprint(pickle.loads(dump(step, "step"))) == fingerprint(step)


def test_a_fingerprint_tells_apart_closures_that_come_twice():
    one, two = map(lambda value: lambda: value, [1, 2])
    assert fingerprint(one, two, one) != fingerprint(one, two, two)


@pytest.mark.slow
def test_each_make_sees_the_constants_of_its_time_also_in_code_that_compiles_later(monkeypatch):
    heights = np.array([10.0])
    simulator = replace(WALK, observe=lambda world: (height(), heights[0]))
    with gymbal.make(simulator) as old:
        old.reset()
        heights[0] = 20.0
        assert gymbal.AutoReset(old).step(np.zeros((1, 2), int)).observation.tolist() == [[1, 10]]
    monkeypatch.setitem(globals(), "HEIGHT", 2.0)
    assert gymbal.make(simulator).reset().observation.tolist() == [[2, 20]]


ANSWER = """
import gymbal
from gymnasium.spaces import Box, Discrete
from gymbal.compiled import Simulator

def print_answer(source):
    with open("wave.py", "w") as file:  # the standard library also has a module `wave`
        file.write(f"import numba, numba.experimental, numpy as np\\n{source}\\n")
    import wave
    simulator = Simulator(
        observation_space=Box(0, 99, ()), action_space=Discrete(1), state=[], reset=lambda world: None,
        step=lambda world, action: (0.0, False), observe=lambda world: wave.answer(0.0),
    )
    print(gymbal.make(simulator).reset().observation[0], flush=True)
"""


@pytest.mark.slow
def test_code_is_cached_on_disk_until_anything_that_it_reaches_changes(tmp_path):
    results = []
    for answer in (1.0, 1.0, 22.0):
        source = f"ANSWER = {answer}\ndef answer(x): return ANSWER"
        code = f"{ANSWER}print_answer({source!r})"
        output = python(code, NUMBA_CACHE_DIR=str(tmp_path / "cache"), NUMBA_DEBUG_CACHE="1")
        results.append((float(output.splitlines()[-1]), "data saved" in output, "data loaded" in output))
    assert results == [(1, True, False), (1, False, True), (22, True, False)]


HIDDEN = {
    "vectorize": "@numba.vectorize\ndef answer(x): return x + {}",
    "jitclass": "@numba.experimental.jitclass\nclass Sum:\n def __init__(self): pass\n"
    " def of(self, x): return x + {}\ndef answer(x): return Sum().of(x)",
    "overload of NumPy": "numba.extending.overload(np.unpackbits)(lambda x: lambda x: x + {})\n"
    "def answer(x): return np.unpackbits(x)",
    "method": "numba.extending.overload_method(numba.types.Float, 'more')(lambda x: lambda x: x + {})\n"
    "def answer(x): return x.more()",
}


@pytest.mark.slow
@pytest.mark.posix
def test_an_edit_is_seen_also_inside_an_extension_of_numba(tmp_path):
    sources = [source.format(answer) for source in HIDDEN.values() for answer in (1.0, 22.0)]
    # Each version needs a process of its own. A forked one need not load Numba again.
    code = f"""{ANSWER}
import multiprocessing, numba, gymbal.compiled.scalar_batch
numba.njit(lambda: 0)()
for source in {sources!r}:
    child = multiprocessing.get_context("fork").Process(target=print_answer, args=[source])
    child.start()
    child.join()
    assert child.exitcode == 0
"""
    answers = list(map(float, python(code, NUMBA_CACHE_DIR=str(tmp_path / "cache")).split()))
    assert dict(zip(HIDDEN, np.reshape(answers, (-1, 2)).tolist(), strict=True)) == {
        kind: [1, 22] for kind in HIDDEN
    }
