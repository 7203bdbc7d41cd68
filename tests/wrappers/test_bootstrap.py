import numpy as np
import pytest

import gymbal
from gymbal.testing import Counter, Nim, conformance


@pytest.mark.parametrize("source", [Counter, Nim])
@pytest.mark.parametrize("rule", ["always", "never"])
def test_it_conforms(source, rule):
    conformance(lambda: gymbal.Bootstrap(gymbal.make(source, 3), rule), steps=20)


@pytest.mark.parametrize(("rule", "target"), [("always", 10), ("never", 1)])
def test_every_end_gets_the_same_target(rule, target):
    ends = [{"length": 1, "end": end} for end in ("terminated", "truncated", "both")]
    env = gymbal.AutoReset(gymbal.Bootstrap(gymbal.make(Counter, env_kwargs=[*ends, {}]), rule))
    env.reset()
    now = env.step([0] * 4)
    assert (now.reward + 9 * np.where(now.terminated, 0, now.final_observation[:, 0])).tolist() == [
        target
    ] * 3 + [10]
    assert (now.terminated ^ now.truncated).tolist() == [True, True, True, False]
    with pytest.raises(gymbal.UsageError, match="close matches: always"):
        gymbal.Bootstrap(env.env, "allways")
