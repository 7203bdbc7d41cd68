import copy
import random
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest

import gymbal
from gymbal import transforms as T
from gymbal.testing import Counter

pytestmark = [pytest.mark.needs("jax"), pytest.mark.slow]

ACTIONS = np.random.default_rng(0).integers(0, 3, (12, 3)).astype(np.int32)


def walk(*args, **kwargs):
    from tests.jax_toys import Walk

    return Walk(*args, **kwargs)


def scan(pure, seed, actions=ACTIONS):
    """The last state, and the transitions of the reset and of each step."""
    import jax

    def step(carry, action):
        return pure.step(carry[0], action), carry[1]

    (state, last), run = jax.lax.scan(step, pure.reset(seed), actions)
    return state, jax.tree.map(lambda xs, x: jax.numpy.concatenate([xs, x[None]]), run, last)


def assert_like_auto_reset(run, env, seed, actions=ACTIONS):
    import jax

    loop = gymbal.AutoReset(env)
    for time, expected in enumerate([loop.reset(seed=seed), *map(loop.step, actions)]):
        ours = jax.tree.map(lambda x, time=time: np.asarray(x)[time], run)
        if not time:
            assert not any(map(np.any, ours.info.values()))
            ours.info = {}
        pairs = jax.tree.leaves(ours), jax.tree.leaves(expected)
        for x, y in zip(*pairs, strict=True):  # a compiler may fuse a product with a sum
            np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-6)


class Costly(gymbal.Wrapper):
    """It charges for a change of action, which it first remembers at a step. It also counts all rewards."""

    def __init__(self, env):
        super().__init__(env)
        self.shared_state["paid"] = np.zeros((), np.float32)

    def on_actions(self, actions, where):
        state = self.row_state
        state["cost"], state["last"] = actions != state.get("last", actions), actions
        return actions

    def on_step(self, step):
        step.reward = step.reward - (step.valid & ~step.first) * self.row_state.get("cost", False)
        self.shared_state["paid"] = self.shared_state["paid"] + step.reward.sum()
        return step


def full_stack():
    stages = [T.Noise("observation", 0.5), T.RunningNormalize("observation"), T.NormalizeReward()]
    return gymbal.Monitor(gymbal.Transformed(walk(), stages, learn=True))


def test_a_stack_with_a_pipeline_is_pure_and_what_it_learned_is_read_back():
    import jax

    env, twin = full_stack(), full_stack()
    with jax.checking_leaks():
        pure = gymbal.to_jax(env)
    states, runs = jax.jit(jax.vmap(lambda seed: scan(pure, seed)))(np.array([4, 5]))
    state, run = jax.tree.map(lambda x: x[1], (states, runs))
    assert_like_auto_reset(run, twin, 5)
    assert not np.array_equal(runs.observation[0], run.observation)
    pipeline = env.env.pipeline
    assert pipeline.transforms[1].stats["observation"]["count"] == env.summary()["episodes"] == 0

    with pytest.raises(gymbal.UsageError, match="several states"):
        pure.read_back(states)
    pure.read_back(state)
    assert env.summary() == twin.summary()
    pipeline.save("pipeline.safetensors")
    ours = gymbal.Pipeline.load("pipeline.safetensors").transforms[1].stats["observation"]
    assert ours["count"] == 3 + 3 * len(ACTIONS) + run.world_done.sum()
    for name, expected in twin.env.pipeline.transforms[1].stats["observation"].items():
        np.testing.assert_allclose(ours[name], expected, rtol=1e-6)


@pytest.mark.both
def test_moments_and_totals_go_on_growing_where_float32_would_stop():
    env = gymbal.Monitor(gymbal.Transformed(walk(), [T.RunningNormalize("observation")], learn=True))
    stage, count = env.env.pipeline.transforms[0], 2**33 + 1
    stage.set_state({"observation": np.array([[count], [1000.1], [count]]).repeat(2, 1)})
    env.shared_state |= {"totals": np.full((3, 6), 2**25, np.float32)}
    pure = gymbal.to_jax(env)
    state, run = scan(pure, 0)
    pure.read_back(state)
    added = 3 + 3 * len(ACTIONS) + int(run.world_done.sum())
    assert stage.stats["observation"]["count"] == count + added
    np.testing.assert_allclose(1000.1 - stage.stats["observation"]["mean"], 999 * added / count, rtol=0.01)
    assert env.summary()["episodes"] == 3 * 2**25 + int(run.world_done.sum())


class UntilOdd(gymbal.Wrapper):
    """It repeats an action until the world has made an odd number of steps, or is done."""

    def step(self, actions, *, where=None):
        def goes_on(step):
            return step.acting & (step.observation[:, 1] % 2 == 0)

        def repeat(before):
            step = self.env.step(actions, where=goes_on(before))
            kept = {name: getattr(step, name) | getattr(before, name) for name in ("terminated", "truncated")}
            return replace(step, valid=before.valid, reward=before.reward + step.reward, **kept)

        return self.env.while_loop(lambda step: goes_on(step).any(), repeat, self.env.step(actions))


def test_a_users_wrappers_are_pure_with_a_while_loop_and_with_state_that_comes_late():
    import jax

    with jax.checking_leaks():
        pure = gymbal.to_jax(env := UntilOdd(Costly(walk())))
    state, run = scan(pure, 1)
    pure.read_back(state)
    assert env.env.shared_state["paid"] == run.reward.sum()
    assert pure.is_pure
    assert_like_auto_reset(run, UntilOdd(Costly(walk())), 1)
    assert (np.asarray(run.final_observation)[1:, :, 1] % 2 == 1)[~run.terminated[1:]].all()


class Impure(gymbal.Wrapper):
    def __init__(self, env, fault):
        super().__init__(env)
        self.fault, self.calls, self.seen, self.rng = fault, 0, [], np.random.default_rng(0)
        self.table = np.zeros(1)

    def on_step(self, step):
        self.fault(self, step)
        return step


FAULTS = {
    "Impure.calls changes": lambda self, step: setattr(self, "calls", self.calls + 1),
    "Impure.best changes": lambda self, step: setattr(self, "best", step.reward.max()),
    "Impure.seen changes": lambda self, step: self.seen.append(step.reward),
    "Impure.table changes": lambda self, step: self.table.fill(1),
    "Impure.rng changes": lambda self, step: self.rng.random(),
    "generator of random changes": lambda self, step: random.random(),
    "Impure cannot be traced": lambda self, step: bool(step.terminated.any()),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrapper_with_other_state_is_named_left_unharmed_and_called_back(fault):
    env = Impure(walk(), FAULTS[fault])
    with pytest.warns(UserWarning, match=fault):
        pure = gymbal.to_jax(env)
    assert not pure.is_pure
    assert (env.calls, env.seen, env.table[0], hasattr(env, "best")) == (0, [], 0, False)
    assert env.rng.random() == np.random.default_rng(0).random()
    if "calls" in fault:
        scan(pure, 0)
        pure.read_back(None)
        assert env.calls == 1 + 2 * len(ACTIONS)


def test_a_wrapper_with_an_iterator_is_not_traced():
    env = Impure(walk(), lambda self, step: next(self.schedule))
    env.schedule = iter(range(9))
    with pytest.warns(UserWarning, match="Impure.schedule changes"):
        gymbal.to_jax(env)
    assert next(env.schedule) == 0


@pytest.mark.both
def test_any_other_env_is_an_ordered_callback():
    import jax

    actions = np.zeros((25, 2), np.int32)
    env = gymbal.Monitor(gymbal.make("CartPole-v1", 2))
    pure = gymbal.to_jax(env)
    state, run = jax.jit(lambda seed: scan(pure, seed, actions))(7)
    assert_like_auto_reset(run, gymbal.make("CartPole-v1", 2), 7, actions)
    assert env.summary()["episodes"] == run.terminated.sum() > 2

    with pytest.raises(gymbal.UsageError, match="vmap needs pure functions"):
        jax.vmap(jax.jit(pure.reset))(np.arange(2))
    pure.step(state, actions[0])
    with pytest.raises(gymbal.UsageError, match="used already"):
        pure.step(state, actions[0])


def test_a_callback_passes_on_the_entries_of_info_that_are_declared():
    class Reports(gymbal.Wrapper):
        def on_step(self, step):
            step.info = {} if step.first.any() else {"size": np.array([0.5]), "other": np.array(["text"])}
            return step

    pure = gymbal.to_jax(Reports(gymbal.make(Counter(3))), info={"size": 0.0})
    state, now = pure.reset(2**40)
    assert {name: x.tolist() for name, x in now.reset_info.items()} == {"size": [0], "_size": [False]}
    _, now = pure.step(state, [0])
    assert {name: x.tolist() for name, x in now.info.items()} == {"size": [0.5], "_size": [True]}
    pure = gymbal.to_jax(Reports(gymbal.make(Counter(3))), info={"size": 0})
    with pytest.raises(gymbal.UsageError, match=r"info\['size'\] is float64"):
        pure.step(pure.reset(0)[0], [0])


def nim():
    """Two players take one or two of five stones in turn. Who takes the last one wins."""
    import jax.numpy as jnp
    from gymnasium import spaces

    from gymbal.sources.jax import JaxEnv, Outcome

    def show(stones, turn, **ending):
        seen = jnp.full((2, 1), stones, jnp.float32)
        legal = jnp.stack([jnp.arange(2) < stones] * 2)
        return Outcome((stones, turn), seen, legal=legal, acting=jnp.arange(2) == turn, **ending)

    def step(key, state, action, params):
        stones, turn = state[0] - action[state[1]] - 1, state[1]
        reward = jnp.where(jnp.arange(2) == turn, 1.0, -1.0) * (stones == 0)
        return show(stones, 1 - turn, reward=reward, terminated=stones == 0, info={"left": stones})

    spec = gymbal.Spec(
        num_envs=3,
        observation_space=spaces.Box(0, 5, (1,)),
        action_space=spaces.Discrete(2),
        agents=("first", "second"),
        turn_based=True,
        masked=True,
    )
    return JaxEnv(spec, lambda key, params: show(params["stones"], jnp.array(0)), step, {"stones": 5})


@pytest.mark.parametrize(
    ("make", "wrap"),
    [
        (lambda: walk(goal=6, limit=9), lambda env: gymbal.TimeLimit(gymbal.ActionRepeat(env, 2), 3)),
        (nim, lambda env: gymbal.Versus(env, lambda step: step.legal.sum(axis=1) - 1)),
    ],
    ids=["TimeLimit and ActionRepeat", "Versus"],
)
def test_the_wrappers_that_move_worlds_themselves_are_pure(make, wrap):
    pure, loop = gymbal.to_jax(wrap(make())), gymbal.AutoReset(wrap(gymbal.ToNumpy(make())))
    assert pure.is_pure
    (state, now), expected = pure.reset(5), loop.reset(seed=5)
    for actions in ACTIONS * (pure.spec.action_size > 2):
        for name in (
            "observation",
            "final_observation",
            "reward",
            "valid",
            "terminated",
            "truncated",
            "first",
        ):
            np.testing.assert_array_equal(getattr(now, name), getattr(expected, name))
        (state, now), expected = pure.step(state, actions), loop.step(actions)


def test_runs_that_were_read_back_merge_with_their_common_past_counted_once():
    import jax

    pipeline, past = gymbal.Pipeline([T.RunningNormalize("observation")]), np.float32([[7, 1], [9, 2]])
    pure = gymbal.to_jax(gymbal.Transformed(walk(goal=99, limit=99), pipeline, learn=True))
    pipeline.update({"observation": past})
    start = copy.deepcopy(pipeline)
    frozen = gymbal.to_jax(gymbal.Transformed(walk(), pipeline))
    unlearned, _ = frozen.reset(0)
    seen, copies = [past], []
    for seed, (state, _) in {seed: pure.reset(seed) for seed in (1, 2)}.items():
        seen.append(walk().reset(seed=seed).observation)
        for _ in range(2):  # the second copy has all that the first has
            state, _ = pure.step(state, [1, 1, 1])
            seen.append(seen[-1] + 1)
            pure.read_back(jax.device_get(state))
            frozen.read_back(unlearned)
            copies.append(copy.deepcopy(pipeline))
    stats = reduce(gymbal.Pipeline.merge, copies, start).transforms[0].stats["observation"]
    assert stats["count"] == 2 + 2 * 3 * 3
    np.testing.assert_allclose(stats["mean"], np.concatenate(seen).mean(0), rtol=1e-6)
    np.testing.assert_allclose(stats["var"], np.concatenate(seen).var(0), rtol=1e-5)


def test_a_changed_attribute_reaches_the_compiled_step_and_a_closure_the_next_trace():
    import jax

    bonus = [0]
    env = Impure(walk(), lambda self, step: setattr(step, "reward", step.reward * self.gain + bonus[0]))
    env.gain, actions = 1, np.zeros(3, np.int32)
    pure = gymbal.to_jax(env)
    state, _ = pure.reset(0)
    assert pure.step(state, actions)[1].reward[0] == 1
    env.gain = 2
    assert pure.step(state, actions)[1].reward[0] == 2
    bonus[0] = 10
    assert jax.jit(lambda: pure.step(state, actions))()[1].reward[0] == 12


def test_a_jitted_function_meets_a_new_opponent_and_new_parameters():
    import jax

    env = gymbal.Versus(nim(), lambda step: 0 * step.acting, seat="second")
    pure = gymbal.to_jax(env)
    stones_left = jax.jit(lambda: pure.reset(0)[1].observation[:, 0])
    assert stones_left().tolist() == [4, 4, 4]
    env.opponent = lambda step: 1 * step.acting
    assert stones_left().tolist() == [3, 3, 3]
    env.set_attr("stones", [3, 4, 5], each=True)
    assert stones_left().tolist() == [1, 2, 3]
