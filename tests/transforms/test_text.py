"""Text in a pipeline, and `Tokenize`."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal import Pipeline, Transformed, UsageError
from gymbal import transforms as T
from gymbal.testing import conformance
from tests.texts import SAID, Talker

WORDS = ["go", "left", "门", ",", "then"]
ORDERS = {"go left": [1, 2, 0, 0], "": [0, 0, 0, 0], "go,  then\n门": [1, 4, 5, 3]}
SPACES = {"observation": spaces.Dict({"x": spaces.Box(-9, 9, (1,)), "said": SAID})}
ADVICE = r"observation\.said is text.*T\.Tokenize.*T\.Select"


def tokenize(key="observation.said", **options):
    return T.Tokenize(key, WORDS, 4, **options)


def talkers(count=2):
    return gymbal.make(partial(Talker, list(ORDERS)), count)


@pytest.mark.both
@pytest.mark.parametrize("bound", [None, SPACES])
@pytest.mark.parametrize("form", [list, np.array, partial(np.array, dtype=object)])
def test_words_become_their_numbers_and_come_back(bound, form):
    pipeline = Pipeline([tokenize()], bound)
    tokens = pipeline({"observation.said": form(list(ORDERS))})
    assert tokens["observation.said"].tolist() == list(ORDERS.values())
    assert pipeline.inverse(tokens)["observation.said"].tolist() == ["go left", "", "go , then 门"]
    assert pipeline.stream()({"observation.said": "go left"})["observation.said"].tolist() == [1, 2, 0, 0]


def test_an_unknown_word_or_too_many_are_refused_unless_that_is_asked_for():
    with pytest.raises(UsageError, match=r"\['Go', 'up'\].*unknown"):
        tokenize("task")({"task": "Go up"})
    with pytest.raises(UsageError, match=r"5 words.*truncate"):
        tokenize("task")({"task": "go " * 5})
    lenient = T.Tokenize("task", ["go", "<unk>"], 3, unknown="<unk>", truncate=True)
    assert lenient({"task": "go up go go"})["task"].tolist() == [1, 2, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.Tokenize("x", {"go", "left"}, 3), "a list of words"),
        (lambda: T.Tokenize("x", ["go left"], 3), "not one word"),
        (lambda: T.Tokenize("x", ["go", "go"], 3), "twice"),
        (lambda: T.Tokenize("x", ["go"], 3, unknown="?"), "an entry of the vocabulary"),
        (lambda: tokenize("x")({"x": [1, 2]}), "must be a string"),
        (lambda: tokenize("x").inverse({"x": [9, 0, 0, 0]}), "from 0 to 5"),
        (lambda: tokenize("observation.x").bind(SPACES), "takes text"),
        (lambda: T.Stack("observation", 2).bind(SPACES), ADVICE),
        (lambda: T.Scale("x", 2)({"x": ["go"]}), r"T\.Tokenize"),
        (lambda: talkers().spec.observation_size, ADVICE),
    ],
)
def test_a_mistake_with_text_is_named(make, message):
    with pytest.raises(UsageError, match=message):
        make()


def test_a_saved_pipeline_replays_and_streams_text(tmp_path):
    stages = [T.Rename({"observation.said": "task"}), tokenize("task"), T.Stack("task", 2)]
    Pipeline(stages, SPACES).save(tmp_path / "words.safetensors")
    pipeline, (a, b, c) = Pipeline.load(tmp_path / "words.safetensors"), ORDERS.values()
    assert pipeline.spaces["observation.said"] == SAID
    assert pipeline.replay({"observation.said": list(ORDERS)})["task"].tolist() == [[a, a], [a, b], [b, c]]
    stream = pipeline.stream(2)
    result = stream({"observation.said": ["go left", "not read"]}, valid=np.array([True, False]))
    assert result["task"].tolist() == [[a, a], [b, b]]


def test_text_that_no_stage_changes_stays_what_it_was():
    pipeline = Pipeline([T.Scale("observation.x", 2), T.Rename({"observation.said": "task"})], SPACES)
    assert pipeline.stream()({"observation.x": [1], "observation.said": "go"})["task"] == "go"
    sample = {"observation.x": [[1], [2]], "observation.said": ["a", "b"]}
    assert pipeline.stream(2)(sample, valid=np.array([False, True]))["task"].tolist() == ["", "b"]


def test_a_users_transform_may_take_and_give_text():
    class Shout(T.Transform):
        takes_text = True

        def forward(self, x, key):
            return np.char.upper(x.astype(str))

    with Transformed(talkers(), [Shout("observation.said")]) as env:
        seen = env.reset(seed=0).observation
        assert type(env.spec.observation_space["said"]) is spaces.Text
    assert seen["said"].dtype == object
    assert seen["said"].tolist() == [list(ORDERS)[line].upper() for line in seen["line"]]


def test_an_env_shows_tokens_or_drops_its_text():
    with Transformed(talkers(4), [tokenize()]) as env:
        seen = env.reset(seed=0).observation
        assert env.spec.observation_space["said"] == spaces.MultiDiscrete([6] * 4)
    assert seen["said"].tolist() == [list(ORDERS.values())[line] for line in seen["line"]]
    with Transformed(talkers(), [T.Select("observation.line")]) as env:
        assert list(env.reset().observation) == ["line"]


@pytest.mark.slow
@pytest.mark.parametrize("stage", [tokenize, partial(T.Rename, {"observation.said": "observation.task"})])
def test_a_pipeline_over_text_keeps_the_contract(stage):
    conformance(lambda: Transformed(talkers(), [stage(), T.OneHot("observation.line")]), steps=12)
