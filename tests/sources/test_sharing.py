"""No container is shared between two worlds, or between a world and the caller."""

import gymnasium
import numpy as np
import pytest

import gymbal
from gymbal.testing import Counter, Nim


def parcel():
    return {"goals": [[0]], "pose": np.zeros(1)}


class Marks:
    """It adds 1 to what is in every parcel that it gets."""

    def __init__(self, given=None):
        super().__init__()
        self.kept = given
        if given:
            self.mark(given)

    def reset(self, *, options=None, **others):
        if options:
            self.mark(options)
        return super().reset(**others)

    def mark(self, given=None):
        self.kept = given or self.kept
        self.kept["goals"][0][0] += 1
        self.kept["pose"] += 1
        return self.kept


class Single(Marks, Counter):
    pass


class Batch(Marks, Nim):
    pass


def marks(parcels):
    return [(each["goals"][0][0], each["pose"][0]) for each in parcels]


@pytest.mark.parametrize("kind", [Single, Batch])
@pytest.mark.parametrize(
    "give",
    [
        lambda env, given: env.reset(options=given),
        lambda env, given: env.call("mark", [given]),
        lambda env, given: env.call("mark", kwargs={"given": given}),
        lambda env, given: (env.set_attr("kept", given), env.call("mark")),
    ],
    ids=["options", "args", "kwargs", "set_attr"],
)
def test_each_world_gets_arguments_of_its_own(kind, give):
    given = parcel()
    with gymbal.make(kind, 2) as env:
        give(env, given)
        assert marks([given, *env.get_attr("kept")]) == [(0, 0), (1, 1), (1, 1)]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("source", [Single, Batch, "Marks-v0"])
def test_each_world_gets_env_kwargs_of_its_own(source, workers, monkeypatch):
    registered = gymnasium.envs.registration.EnvSpec("Marks-v0", Single)
    monkeypatch.setitem(gymnasium.registry, "Marks-v0", registered)
    given = parcel()
    with gymbal.make(source, 2, env_kwargs={"given": given}, workers=workers) as env:
        assert marks([given, *env.get_attr("kept")]) == [(0, 0), (1, 1), (1, 1)]


@pytest.mark.parametrize("kind", [Single, Batch])
def test_the_results_of_get_attr_and_call_are_the_callers(kind):
    with gymbal.make(kind, env_kwargs={"given": parcel()}) as env:
        results = env.get_attr("kept") + env.call("mark")
        env.call("mark")
    assert marks(results) == [(1, 1), (2, 2)]
