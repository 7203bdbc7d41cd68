import copy
from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st

import gymbal
from gymbal import transforms as T
from gymbal.testing import Counter, Nim, conformance
from gymbal.transforms.route import Route
from tests.toys import Echo, Relay, TwoCalls, counters, zeros

SHORT = {"max_episode_steps": 6}


def pendulums(num_envs=3, **options):
    return gymbal.make("Pendulum-v1", num_envs, env_kwargs=SHORT, **options)


class Steady(gymbal.Env):
    """A user's own Env, which checks nothing and never ends."""

    spec = gymbal.Spec(num_envs=2, observation_space=Box(0, 1, (3,)), action_space=Box(-1, 1, (1,)))
    width = 3

    def reset(self, **_):
        return replace(self.step(None), first=np.ones(2, bool), reward=np.zeros(2, np.float32))

    def step(self, actions, **_):
        flags = {name: np.zeros(2, bool) for name in ("first", "terminated", "truncated", "world_done")}
        flags |= {name: np.ones(2, bool) for name in ("valid", "acting")}
        return gymbal.Step(
            observation=np.ones((2, self.width), np.float32), reward=np.ones(2, np.float32), **flags
        )


def ppo_stack():
    return gymbal.Pipeline([T.Clip("action"), T.RunningNormalize("observation"), T.NormalizeReward()])


def trained(pipeline):
    env = gymbal.AutoReset(gymbal.Transformed(pendulums(), pipeline, learn=True))
    policy, now = gymbal.random_policy(env.spec, 0), env.reset(seed=0)
    for _ in range(20):
        now = env.step(policy(now))
    return pipeline


def counts(pipeline):
    return [entry["count"] for stage in pipeline.transforms[1:] for entry in stage.stats.values()]


@pytest.mark.parametrize(
    ("source", "stages"),
    [
        (pendulums, lambda: trained(ppo_stack())),
        (
            pendulums,
            lambda: [
                T.Rescale(["action", "observation"]),
                T.Stack("observation", 3),
                T.Clip("reward", -2, -1),
            ],
        ),
        (
            lambda: gymbal.make("compiled:CartPole-v1", 3),
            lambda: [T.OneHot("action"), T.Stack("observation", 2)],
        ),
        (lambda: gymbal.make(Relay, 3), lambda: [T.Stack("observation", 2), T.Scale("reward", 0.1)]),
        (lambda: gymbal.make(Nim, 3), lambda: [T.Stack("observation", 2), T.Scale("observation", 0.1)]),
        (
            lambda: gymbal.make(Echo, 3),
            lambda: [T.Flatten("observation"), T.Concat("observation", "observation")],
        ),
        (
            lambda: gymbal.make(Echo, 3),
            lambda: [T.Rescale("action"), T.Select(["observation.arm", "observation.keys"])],
        ),
        (
            lambda: gymbal.make(Echo, 3),
            lambda: [T.Rename({"action.arm": "action.a", "observation.keys": "observation.k"})],
        ),
        (lambda: counters(2, 3), list),
    ],
)
def test_it_conforms(source, stages):
    conformance(lambda: gymbal.Transformed(source(), stages()), steps=30)


def test_observations_and_rewards_go_forward_and_actions_back():
    raw, env = (
        pendulums(),
        gymbal.Transformed(pendulums(), [T.Scale(["observation", "reward", "action"], 0.5)]),
    )
    env = gymbal.Monitor(env)
    raw.reset(seed=0), env.reset(seed=0)
    steps = [(raw.step([[1.0]] * 3), env.step([[0.5]] * 3)) for _ in range(6)]
    for theirs, ours in steps:
        assert (ours.observation == theirs.observation / 2).all()
        assert (ours.reward.tolist(), ours.raw_reward.tolist()) == (
            (theirs.reward / 2).tolist(),
            theirs.reward.tolist(),
        )
    np.testing.assert_allclose(env.last["return"], sum(theirs.reward for theirs, _ in steps), rtol=1e-6)


@pytest.mark.parametrize("outer", [gymbal.Wrapper, TwoCalls])
def test_the_last_stack_is_whole_and_the_next_is_new(outer):
    env = gymbal.AutoReset(outer(gymbal.Transformed(counters(3), [T.Stack("observation", 3)])))
    env.reset()
    *_, now = (env.step([0]) for _ in range(3))
    assert (now.final_observation.ravel().tolist(), now.observation.ravel().tolist()) == (
        [1, 2, 3],
        [100] * 3,
    )


def test_learning_is_the_same_in_one_trip_as_in_two():
    pipelines = ppo_stack(), ppo_stack()
    raws = (
        gymbal.make("Pendulum-v1", env_kwargs=[{"max_episode_steps": n} for n in (3, 5)]) for _ in range(2)
    )
    fused, plain = (gymbal.Transformed(*pair, learn=True) for pair in zip(raws, pipelines, strict=True))
    fused, plain = gymbal.AutoReset(fused), gymbal.AutoReset(TwoCalls(plain))
    fused.reset(seed=0), plain.reset(seed=0)
    for _ in range(15):
        one, other = fused.step([[3], [0]]), plain.step([[3], [0]])
        for name in ("observation", "final_observation", "reward", "raw_reward"):
            np.testing.assert_array_equal(getattr(one, name), getattr(other, name), strict=True)
    assert counts(pipelines[0]) == counts(pipelines[1]) == [2 + 30 + 5 + 3, 30]


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_replay_equals_live_whatever_the_worlds_do(seed):
    pipeline = trained(
        gymbal.Pipeline([T.RunningNormalize("observation"), T.Stack("observation", 3), T.NormalizeReward()])
    )
    raw, env, rng = pendulums(), gymbal.Transformed(pendulums(), pipeline), np.random.default_rng(seed)
    steps = [(raw.reset(seed=seed), env.reset(seed=seed))]
    for _ in range(25):
        where, actions = rng.random(3) < 0.7, rng.normal(size=(3, 1))
        is_reset = rng.random() < 0.25
        steps.append(
            [each.reset(where=where) if is_reset else each.step(actions, where=where) for each in (raw, env)]
        )
    for row in range(3):
        before, after = (
            {
                key: np.array([getattr(s, key)[row] for s in side if s.valid[row]])
                for key in ("observation", "reward", "first")
            }
            for side in zip(*steps, strict=True)
        )
        for key, y in pipeline.replay(before, before["first"]).items():
            np.testing.assert_array_equal(y, after[key], strict=True)


def test_nothing_is_learned_without_learn_or_under_evaluate():
    pipeline = trained(ppo_stack())
    before = counts(pipeline)
    for learn in (False, True):
        env = gymbal.TimeLimit(gymbal.Transformed(pendulums(), pipeline, learn=learn), 4)
        gymbal.evaluate(env, gymbal.random_policy(env.spec), 4)
    frozen = gymbal.Transformed(pendulums(), pipeline)
    frozen.reset(), frozen.step([[1e6]] * 3)
    assert counts(pipeline) == before
    env.reset()
    assert counts(pipeline) == [before[0] + 3, before[1]]


def test_a_pipeline_in_a_factory_does_not_learn_under_evaluate_either():
    def factory():
        return gymbal.Transformed(gymbal.make(Counter), [T.RunningNormalize("observation")], learn=True)

    with gymbal.make(factory) as env:
        env.reset()
        gymbal.evaluate(env, zeros, 2)
        env.reset(seed=0)
        assert env.step([0]).observation.item() == pytest.approx((1 - 1 / 3) / np.std([0, 0, 1]))


def test_a_first_step_without_reward_has_none_after_any_transform():
    env = gymbal.Transformed(counters(3), [T.Normalize("reward", {"reward": {"mean": 5, "std": 1}})])
    assert [env.reset().reward.item(), env.step([0]).reward.item()] == [0, -4]
    assert env.pipeline.replay({"reward": [0, 1, 0]}, [True, False, False])["reward"].tolist() == [0, -4, -5]


def test_a_reset_of_one_world_transforms_only_that_one():
    class Spy(T.Transform):
        def forward(self, x, key):
            sizes.append(len(x))
            return x + 1

    sizes = []
    env = gymbal.AutoReset(gymbal.Transformed(counters(1, 9, 9, 9), [Spy("observation")]))
    env.reset()
    assert env.step([0] * 4).observation.ravel().tolist() == [101, 2, 2, 2]
    assert sizes == [4, 4, 1]


@pytest.mark.parametrize("last", [[], [T.Stack("observation", 2)]])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_a_route_gives_the_steps_of_a_new_plan_through_pauses_and_restarts(dtype, last):
    def stages():
        rewards = [T.NormalizeReward(), T.Clip("reward", -0.5, -0.1)]
        return [
            T.Cast("observation", dtype),
            T.RunningNormalize("observation"),
            *copy.deepcopy(last),
            *rewards,
        ]

    pair = [gymbal.Transformed(pendulums(70), stages(), learn=True) for _ in range(2)]
    rng, steps = np.random.default_rng(0), [env.reset(seed=0) for env in pair]
    for _ in range(40):
        ours, theirs = ((step.observation.tolist(), step.reward.tolist()) for step in steps)
        assert ours == theirs
        steps[0].observation[...] = 99
        pair[1]._runner.route = Route()  # so the second plans every step anew
        where = rng.random(70) < rng.choice([0.1, 0.9, 1])
        if steps[0].world_done.any() or rng.random() < 0.3:
            steps = [env.reset(where=where | steps[0].world_done) for env in pair]
        else:
            steps = [env.step(np.ones((70, 1), np.float32), where=where) for env in pair]


def test_a_large_batch_repeats_its_last_output_whatever_became_of_that():
    class Wide(T.Transform):
        def space(self, space, key):
            return Box(-9, 9, (6000,))

        def forward(self, x, key):
            return np.tile(x, 2000)

    env = gymbal.Transformed(
        pendulums(), [Wide("observation"), T.RunningNormalize("observation")], learn=True
    )
    env.reset(seed=0)
    for _ in range(2):
        step = env.step(np.ones((3, 1), np.float32))
        last, step.observation[...] = step.observation.copy(), 99
    assert (env.reset(where=[True, False, False]).observation[1:] == last[1:]).all()


def test_the_spec_says_what_the_pipelines_do():
    inner = gymbal.Transformed(pendulums(), [T.Scale("reward", 0.5), T.Rescale("action")], learn=True)
    outer = gymbal.Chunked(inner, 2, [T.Scale("reward", 4)])
    last = gymbal.Transformed(outer, [T.RunningNormalize("observation"), T.Clip("reward", -1, 1)], learn=True)
    assert [
        (env.spec.learns, env.spec.changed_keys, env.spec.reward_gain) for env in (inner, outer, last)
    ] == [
        (False, ("reward", "action"), 0.5),
        (False, ("reward", "action"), 2),
        (True, ("reward", "action", "observation"), 0),
    ]


def test_after_ctrl_c_in_a_stage_the_moments_are_whole_and_the_env_waits_for_a_reset():
    class Interrupt(T.Transform):
        is_armed = False

        def forward(self, x, key):
            if self.is_armed:
                raise KeyboardInterrupt
            return x

    stages = [T.RunningNormalize("observation"), Interrupt("observation")]
    env = gymbal.Transformed(counters(9), stages, learn=True)
    env.reset(), env.step([0])
    stages[1].is_armed = True
    with pytest.raises(KeyboardInterrupt):
        env.step([0])
    stats = stages[0].stats["observation"]
    assert (stats["count"], stats["mean"], stats["var"]) == (3, 1, pytest.approx(2 / 3))
    with pytest.raises(gymbal.UsageError, match="reset"):
        env.step([0])


def test_a_deep_copy_learns_by_itself():
    env = gymbal.Transformed(Steady(), ppo_stack(), learn=True)
    env.reset(), env.step(np.zeros((2, 1), np.float32))
    twin = copy.deepcopy(env)
    twin.step([[0]] * 2), twin.step([[0]] * 2)
    assert (counts(env.pipeline), counts(twin.pipeline)) == ([4, 2], [8, 6])


def test_a_shape_that_breaks_its_space_never_reaches_compiled_code():
    class Halve(T.Transform):
        def forward(self, x, key):
            return x[..., :1]

    with pytest.raises(
        gymbal.UsageError, match=r"Halve.*forward of observation gave \(2, 1\).* implies the shape \(2, 3\)"
    ):
        gymbal.Transformed(Steady(), [Halve("observation"), ppo_stack()], learn=True).reset()
    env = gymbal.Transformed(Steady(), ppo_stack(), learn=True)
    env.reset()
    env.env.width = 2
    with pytest.raises(gymbal.SimulatorError, match=r"observation has shape \(2, 2\), but the spec says"):
        env.step([[0]] * 2)


def test_it_may_wrap_an_env_that_has_been_reset():
    raw = counters(3)
    raw.reset()
    gymbal.Transformed(raw, [T.OneHot("action")]).step([[0, 1]])
    assert raw.get_attr("actions") == [[1]]


def test_a_users_transform_gives_the_dtype_of_its_space_and_is_repeated_though_it_returns_its_input():
    class Cap(T.Transform):
        def forward(self, x, key):
            return np.minimum(x, [1], dtype=float) if (x > 1).any() else x

    env = gymbal.Transformed(counters(9, 9), [Cap("observation")])
    env.reset(), env.step([0, 0])
    assert env.step([0, 0]).observation.dtype == np.float32
    assert env.reset(seed=0, where=[True, False]).observation.tolist() == [[0], [1]]


def test_the_mask_stays_as_it_is():
    stages = [T.RunningNormalize("observation"), T.Stack("observation", 2)]
    raw, env = gymbal.make(Nim, 2), gymbal.Transformed(gymbal.make(Nim, 2), stages, learn=True)
    policy, theirs, ours = gymbal.random_policy(raw.spec, 0), raw.reset(seed=0), env.reset(seed=0)
    while not theirs.world_done.all():
        np.testing.assert_array_equal(ours.legal, theirs.legal, strict=True)
        actions = policy(theirs)
        theirs, ours = raw.step(actions), env.step(actions)


def test_a_nest_keeps_its_kinds_its_order_and_its_dotted_names():
    number, flag = Box(0, 1, (1,)), Discrete(2)
    space = Dict([("z.top", number), ("pair", Tuple([number, flag])), ("gap", Tuple([flag, number]))])
    stages = [T.Rename({"observation.gap.0": "observation.new.flag"})]
    env = gymbal.Transformed(gymbal.make(lambda: Echo(space)), stages)
    shown = env.spec.observation_space
    assert list(shown.items()) == [
        ("z.top", number),
        ("pair", Tuple([number, flag])),
        ("gap", Dict({"1": number})),
        ("new", Dict(flag=flag)),
    ]
    assert list(env.reset().observation) == list(shown)


def test_a_bad_action_moves_nothing_and_an_unread_one_may_be_anything():
    env = gymbal.Transformed(counters(3, 3), [T.OneHot("action")])
    env.reset()
    with pytest.raises(gymbal.UsageError, match=r"world 1: action .* is not a number"):
        env.step([[0, 1], [np.nan, 0]])
    env.step([[0.2, 0.7], [np.nan, 0]], where=[True, False])
    assert env.get_attr("actions") == [[1], []]


@pytest.mark.parametrize(
    ("source", "stage", "message"),
    [
        (Counter, T.Rename({"observation": "state"}), r"no place for \['state'\]"),
        (Counter, T.Select("action"), "leaves no observation"),
        (Counter, T.Stack("reward", 2), "a reward is one number"),
        (Nim, T.OneHot("action"), "`legal` is a mask"),
        ("Pendulum-v1", T.RangeClip("action"), "action cannot be inverted: RangeClip"),
        (Echo, T.Select(["observation", "action.arm"]), "drops action.keys"),
        (Echo, T.Rename({"observation.keys": "observation.arm"}), "both one array and a nest"),
    ],
)
def test_what_an_env_cannot_be_is_refused_and_binds_nothing(source, stage, message):
    pipeline = gymbal.Pipeline([stage])
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.Transformed(gymbal.make(source), pipeline)
    assert pipeline.spaces is None
