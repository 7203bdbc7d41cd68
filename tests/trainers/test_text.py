"""Text under wrappers, in learners' adapters, and in `check` and `evaluate`."""

from functools import partial

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import gymbal
from gymbal import transforms as T
from gymbal.testing import conformance
from tests.texts import Talker, TextEnv, debate, require_matching_lines

ADVICE = r"observation\.said is text.*T\.Tokenize.*T\.Select"
BRIEF = partial(Talker, ["go", "go on", "门"])
needs = pytest.mark.needs


def talkers():
    return gymbal.make(Talker, 2)


def wrapped(env):
    return gymbal.Monitor(gymbal.TimeLimit(gymbal.ActionRepeat(env, 2), 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: wrapped(talkers()),
        lambda: gymbal.Chunked(talkers(), 2),
        pytest.param(lambda: wrapped(gymbal.ToTorch(talkers())), marks=needs("torch")),
        pytest.param(lambda: gymbal.ToJax(gymbal.make(TextEnv)), marks=needs("jax")),
        pytest.param(partial(gymbal.make, debate, 2), marks=needs("pettingzoo")),
        pytest.param(
            lambda: gymbal.Versus(gymbal.make(debate, 2), lambda step: np.zeros(4, int)),
            marks=needs("pettingzoo"),
        ),
    ],
)
def test_wrappers_and_games_with_text_keep_the_contract(make):
    conformance(make, steps=10)


@needs("torch")
def test_text_stays_on_the_host_where_a_pipeline_must_take_it():
    with gymbal.ToTorch(talkers()) as env:
        loop = gymbal.AutoReset(env)
        loop.reset(seed=0)
        require_matching_lines(loop.step([0, 0]).observation)
        with pytest.raises(gymbal.UsageError, match="inside ToTorch"):
            gymbal.Transformed(env, [T.Select("observation.line")])
    with gymbal.make(lambda: gymbal.ToTorch(TextEnv())) as env:
        assert env.reset().observation.tolist() == ["a", "a"]


@pytest.mark.both
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_gymnasium_gets_text_as_its_own_vector_env_gives_it(mode):
    ours, theirs = gymbal.to_gymnasium(talkers(), mode), SyncVectorEnv([Talker] * 2, autoreset_mode=mode)
    assert ours.reset(seed=0)[0]["said"] == theirs.reset(seed=0)[0]["said"]
    for _ in range(15):
        (seen, *_, info), (wanted, *_, own_info) = ours.step([0, 0]), theirs.step([0, 0])
        assert seen["said"] == wanted["said"]
        assert list(info.get("final_obs", ())) == list(own_info.get("final_obs", ()))
    single = gymbal.to_gymnasium(gymbal.make(Talker), single=True)
    assert single.reset(seed=3)[0] == Talker().reset(seed=3)[0]


@needs("pettingzoo")
def test_pettingzoo_gets_each_agents_string():
    game = gymbal.to_pettingzoo(gymbal.make(debate))
    game.reset()
    assert game.last()[0] == "short"
    game.step(0)
    assert game.last()[0] == "long"


@pytest.mark.parametrize(
    "adapt",
    [
        pytest.param(gymbal.to_sb3, marks=needs("stable-baselines3")),
        pytest.param(gymbal.to_torchrl, marks=needs("torchrl")),
        pytest.param(gymbal.to_rsl_rl, marks=needs("rsl-rl-lib")),
        pytest.param(gymbal.to_ding, marks=needs("di-engine")),
        gymbal.to_tianshou,
        gymbal.to_jax,
    ],
)
def test_a_learner_of_numbers_refuses_text_and_names_the_ways_out(adapt):
    with talkers() as env, pytest.raises(gymbal.UsageError, match=ADVICE):
        adapt(env)


def test_evaluate_shows_a_policy_the_text():
    def policy(step):
        return [len(text) % 2 for text in step.observation]

    with gymbal.make(TextEnv) as env:
        assert len(gymbal.evaluate(env, policy, 4).returns) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "codes"),
    [
        (BRIEF, set()),
        (TextEnv, set()),
        (lambda: SyncVectorEnv([BRIEF] * 2), set()),
        pytest.param(debate, set(), marks=needs("pettingzoo")),
        (partial(Talker, ["go", "X"]), {"outside-space"}),
        (partial(Talker, ["go", 4]), {"wrong-dtype"}),
    ],
)
def test_check_judges_text_by_its_space(source, codes):
    assert {finding.code for finding in gymbal.check(source, steps=100)} == codes
