"""Each wrapper does to a batch of tensors or JAX arrays what it does to one in NumPy."""

import numpy as np
import pytest

import gymbal
from gymbal.arrays.convert import to_numpy
from gymbal.arrays.info import split_info
from gymbal.core.step import map_result, step_fields
from gymbal.testing import Counter, Nim, Respawn
from tests.sources.games import Knockout
from tests.toys import counters
from tests.transforms.test_libraries import devices

pytestmark = pytest.mark.slow
LIBRARIES = [
    pytest.param(
        lambda env: gymbal.ToTorch(env, devices()[-1]), id="ToTorch", marks=pytest.mark.needs("torch")
    ),
    pytest.param(gymbal.ToJax, marks=pytest.mark.needs("jax")),
]


class Talks(Counter):
    def step(self, action):
        info = {"success": self.steps == 1, "word": f"step {self.steps}"} if self.steps % 3 else {}
        return *super().step(action)[:4], info


def lowest(step):
    return to_numpy(step.legal).argmax(axis=1)


CASES = {
    "limit": (lambda: counters(2, 5, 9), lambda env: gymbal.TimeLimit(env, 4)),
    "limit for agents": (lambda: gymbal.make(Respawn, 3), lambda env: gymbal.TimeLimit(env, 4)),
    "repeat": (lambda: gymbal.make(Talks, 3), lambda env: gymbal.ActionRepeat(env, 3)),
    "repeat for agents": (lambda: gymbal.make(Respawn, 3), lambda env: gymbal.ActionRepeat(env, 3)),
    "turns": (lambda: gymbal.make(Nim, 3), lambda env: gymbal.Versus(env, lowest)),
    "moves at once": (lambda: gymbal.make(Knockout, 3), lambda env: gymbal.Versus(env, lowest)),
}


def on_host(step):
    fields = step_fields(map_result(to_numpy, step))
    return fields | {"info": split_info(fields["info"], len(step.valid))}


@pytest.mark.parametrize("convert", LIBRARIES)
@pytest.mark.parametrize("case", CASES)
def test_a_wrapper_gives_the_steps_that_it_gives_in_numpy(case, convert):
    make, wrap = CASES[case]
    plain, placed = wrap(make()), wrap(convert(make()))
    policy, rng = gymbal.random_policy(plain.spec, 0), np.random.default_rng(0)
    step, ends = plain.reset(seed=3), 0
    np.testing.assert_equal(on_host(placed.reset(seed=3)), on_host(step))
    for call in range(24):
        where, ends = rng.random(3) < 0.8, ends + step.world_done.sum()
        if call == 12:
            saved, placed = placed.snapshot(), wrap(convert(make()))
            placed.restore(saved)
        if (step.world_done & where).any():
            step, theirs = (env.reset(where=step.world_done & where) for env in (plain, placed))
        else:
            actions = policy(step)
            step, theirs = (env.step(actions, where=where) for env in (plain, placed))
        assert not isinstance(theirs.reward, np.ndarray)
        np.testing.assert_equal(on_host(theirs), on_host(step))
    assert ends


@pytest.mark.parametrize("convert", LIBRARIES)
def test_evaluate_gives_the_report_that_it_gives_in_numpy(convert):
    def rows(env):
        return gymbal.evaluate(gymbal.ActionRepeat(env, 2), lambda step: [0] * 3, seeds=range(5)).rows()

    assert rows(convert(gymbal.make(Talks, 3))) == rows(gymbal.make(Talks, 3))
