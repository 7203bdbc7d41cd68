"""The hooks of `Wrapper`, and `step_and_reset` through them."""

from dataclasses import replace

import numpy as np
import pytest

import gymbal
from gymbal.testing import Counter, Nim, conformance
from gymbal.testing.compare import require_equal
from tests.toys import Fused, Relay, TwoCalls, counters, zeros


class Log(gymbal.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.calls = []

    def on_actions(self, actions, where):
        self.calls.append(("actions", where.tolist()))
        return actions

    def on_step(self, step):
        self.calls.append(("step", step.observation.ravel().tolist(), step.world_done.tolist()))
        return step

    def on_reset(self, step, where, seeds):
        self.calls.append(("reset", step.observation.ravel().tolist(), where.tolist(), seeds))
        return step


class Sum(gymbal.Wrapper):
    """It adds up each row's observations over an episode, in place."""

    def __init__(self, env):
        super().__init__(env)
        self.row_state["sum"] = np.zeros((env.spec.rows, 1), env.spec.observation_space.dtype)

    def on_step(self, step):
        total = self.row_state["sum"]
        total[step.first] = 0
        total[step.valid] += step.observation[step.valid]
        step.observation[...] = total
        step.reward *= 2
        return step


@pytest.mark.parametrize("outer", [gymbal.Wrapper, TwoCalls])
def test_hooks_see_the_same_calls_on_either_path(outer):
    log = Log(counters(1, 2))
    env = gymbal.AutoReset(outer(log), seed=[5, None])
    env.reset(seed=[1, 2]), env.step([0, 0]), log.step([0, 0], where=[False, True])
    assert log.calls == [
        ("reset", [0, 0], [True, True], [1, 2]),
        ("actions", [True, True]),
        ("step", [1, 1], [True, False]),
        ("reset", [0, 1], [True, False], [5, None]),
        ("actions", [False, True]),
        ("step", [0, 2], [False, True]),
    ]


@pytest.mark.parametrize("source", [Counter, Relay, Nim, Fused])
def test_a_wrapper_with_row_state_conforms(source):
    conformance(lambda: Sum(gymbal.make(source, 3)))


def test_a_hook_that_changes_the_reward_in_place_leaves_the_raw_one():
    env = gymbal.Monitor(Sum(counters(3)))
    assert gymbal.evaluate(env, zeros, 1).returns.item() == env.last["return"].item() == 3
    auto = gymbal.AutoReset(env)
    now = auto.reset() and auto.step([0])
    assert (now.reward.item(), now.raw_reward.item()) == (2, 1)


@pytest.mark.parametrize(
    ("wrap", "fused"),
    [
        (lambda env: env, 7),
        (Sum, 7),
        (gymbal.Monitor, 7),
        (lambda env: gymbal.Bootstrap(env, "always"), 7),
        (lambda env: gymbal.Transformed(env, [gymbal.transforms.Stack("observation", 2)]), 7),
        (lambda env: gymbal.TimeLimit(env, 9), 7),
        (lambda env: gymbal.TimeLimit(env, 4), 6),
        (gymbal.ToNumpy, 7),
        (TwoCalls, 0),
    ],
)
@pytest.mark.parametrize("make", [gymbal.make, lambda env: env])
def test_a_users_own_step_and_reset_is_called_through_every_hook(make, wrap, fused):
    source = Fused(2)
    env, plain = gymbal.AutoReset(wrap(make(source))), gymbal.AutoReset(TwoCalls(wrap(Relay(2))))
    env.reset(), plain.reset()
    for _ in range(7):
        require_equal(env.step(np.zeros(4, int)), plain.step(np.zeros(4, int)), "both paths agree")
    assert source.fused == fused


def test_a_mixin_or_a_subclass_that_overrides_step_is_never_bypassed():
    class Doubles:
        def step(self, actions, *, where=None):
            step = super().step(actions, where=where)
            return replace(step, reward=2 * step.reward)

    class Mixed(Doubles, gymbal.TimeLimit):
        pass

    class CallsItsBase(Doubles, gymbal.Wrapper):
        def step_and_reset(self, actions, **arguments):
            return super().step_and_reset(actions, **arguments)

    for env in Mixed(counters(3), 9), CallsItsBase(counters(3)):
        env.reset()
        assert env.step_and_reset([0])[0].reward.tolist() == [2]


@pytest.mark.parametrize("inner", [lambda: counters(3), Relay])
@pytest.mark.parametrize("call", ["step", "step_and_reset"])
@pytest.mark.parametrize(
    "hook",
    [
        lambda self, step: self.env.render(),
        lambda self, step: self.env.get_attr("spec"),
        lambda self, step: self.env.unwrapped.set_attr("spec", self.spec),
        lambda self, step: replace(step, world_done=~step.world_done),
        lambda self, step: step.world_done.fill(True) or step,
        lambda self, step: step.terminated.fill(True) or step,
        lambda self, step: replace(step, truncated=step.valid),
    ],
)
def test_a_hook_that_calls_the_inner_env_or_ends_a_world_is_told_to_override_step(inner, call, hook):
    class Meddles(gymbal.Wrapper):
        on_step = hook

        def on_reset(self, step, where, seeds):
            return step

    env = Meddles(inner())
    actions = zeros(env.reset())
    with pytest.raises(gymbal.UsageError, match="override `step`"):
        getattr(env, call)(actions)


def test_a_hook_that_forgets_to_return_is_named():
    class Forgets(gymbal.Wrapper):
        def on_step(self, step):
            step.reward += 1

    with pytest.raises(gymbal.UsageError, match="hook of Forgets returned NoneType"):
        Forgets(counters(3)).reset()


def test_a_hook_may_drive_another_env():
    class Peeks(gymbal.Wrapper):
        def on_step(self, step):
            step.reward += step.valid * gymbal.evaluate(counters(4), zeros, 1).returns.item()
            return step

    env = Peeks(counters(3))
    assert (env.reset() and env.step([0])).reward.tolist() == [5]


def test_a_wrapper_may_put_a_new_env_in_place_of_its_own():
    class Rebuilds(gymbal.Wrapper):
        def reset(self, **arguments):
            self.env.close()
            self.env = counters(2)
            return self.env.reset()

    assert gymbal.evaluate(gymbal.Monitor(Rebuilds(counters(9))), zeros, 3).returns.tolist() == [[2]] * 3


def test_a_wrapper_can_tell_a_crash_from_an_ending_and_that_evaluate_runs():
    class Fails(Counter):
        def step(self, action):
            assert not action
            return super().step(action)

    class Counts(gymbal.Wrapper):
        endings = crashes = 0

        def on_step(self, step):
            if not gymbal.is_evaluating():
                self.endings += int(((step.terminated | step.truncated) & ~step.crashed).sum())
                self.crashes += int(step.crashed.sum())
            return step

    counts = Counts(gymbal.make(Fails, 2, env_kwargs={"length": 1}, on_error="restart"))
    gymbal.evaluate(counts, zeros, 4)
    env = gymbal.AutoReset(counts)
    assert (env.reset() and env.step([0, 1])).crashed.tolist() == [False, True]
    assert (counts.endings, counts.crashes) == (1, 1)


def test_a_bad_seed_is_refused_before_any_world_moves():
    for env in counters(1), Sum(counters(1)), TwoCalls(counters(1)):
        env.reset()
        with pytest.raises(gymbal.UsageError, match="seed"):
            env.step_and_reset([0], seed=-1)
        assert env.step([0]).valid.all()


@pytest.mark.needs("torch")
def test_on_tensors_too_a_hook_leaves_the_raw_reward_and_cannot_end_a_world():
    class InPlace(gymbal.Wrapper):
        ends = False

        def on_step(self, step):
            step.reward *= 2
            if self.ends:
                step.world_done |= step.valid
            return step

    for convert in gymbal.ToTorch, lambda env: gymbal.ToNumpy(gymbal.ToTorch(env)):
        env = InPlace(convert(counters(3)))
        assert gymbal.evaluate(env, lambda step: [0], 1).returns.item() == 3
        env.ends = True
        with pytest.raises(gymbal.UsageError, match="override `step`"):
            env.reset()


def test_a_hook_that_an_overridden_call_would_skip_is_refused():
    class Limited(gymbal.TimeLimit):
        on_step = Log.on_step

    class Skips(TwoCalls, Log):
        pass

    class Runs(Log):
        def step(self, actions, *, where=None):
            return super().step(actions, where=where)

    for env in Limited(counters(3), 2), Skips(counters(3)):
        with pytest.raises(gymbal.UsageError, match="which its own step or reset does not run"):
            gymbal.evaluate(env, zeros, 1)
    gymbal.evaluate(env := Runs(counters(1)), zeros, 1)
    assert [call[0] for call in env.calls] == ["reset", "actions", "step"]


def test_a_hook_that_gives_out_its_own_buffer_is_refused():
    class Leaks(Sum):
        def on_step(self, step):
            return replace(super().on_step(step), observation=self.row_state["sum"])

    env = gymbal.AutoReset(Leaks(counters(1)))
    with pytest.raises(gymbal.UsageError, match="return a copy"):
        env.reset(), env.step([0])
