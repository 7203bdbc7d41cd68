import pytest

import gymbal
from gymbal.testing import Counter, Nim, conformance
from tests.toys import Relay, ReportsSteps, zeros


@pytest.mark.parametrize("source", [Counter, Relay, "FrozenLake-v1"])
@pytest.mark.parametrize("n", [1, 2, 4])
def test_it_conforms(source, n):
    conformance(lambda: gymbal.ActionRepeat(gymbal.make(source, 3), n))


def test_it_adds_rewards_and_stops_where_an_episode_ends():
    with gymbal.ActionRepeat(gymbal.make([ReportsSteps(2), ReportsSteps(9)]), 3) as env:
        env.reset()
        step = env.step([0, 1])
        assert env.get_attr("actions") == [[0, 0], [1, 1, 1]]
    assert step.reward.tolist() == step.observation.ravel().tolist() == step.info["at"].tolist() == [2, 3]
    assert step.terminated.tolist() == [True, False]


def test_a_monitor_inside_counts_the_simulators_steps_and_both_see_a_success():
    class Touches(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"success": self.steps == 2}

    inside = gymbal.Monitor(gymbal.make(Touches(3)))
    report = gymbal.evaluate(gymbal.ActionRepeat(inside, 3), zeros, 1)
    assert (inside.last["success_once"].item(), inside.last["length"].item()) == (1, 3)
    assert (report.success_once.item(), report.lengths.item()) == (1, 1)


def test_rewards_are_conserved_for_agents_who_come_and_go():
    assert gymbal.evaluate(gymbal.ActionRepeat(gymbal.make(Relay), 4), zeros, 1).returns.tolist() == [[3, 13]]


def test_it_stops_where_an_action_has_become_illegal():
    class Narrows(Counter):
        def reset(self, **arguments):
            return super().reset(**arguments)[0], {"mask": [1, 1]}

        def step(self, action):
            return *super().step(action)[:4], {"mask": [1, self.steps < 2]}

    env = gymbal.ActionRepeat(gymbal.make([Narrows(9), Narrows(9)], legal_key="mask"), 4)
    env.reset()
    assert env.step([0, 1]).reward.tolist() == [4, 2]


def test_it_refuses_turns():
    with pytest.raises(gymbal.UsageError, match="illegal"):
        gymbal.ActionRepeat(Nim(), 2)
