"""After a call that fails halfway, a stack is whole or refuses to step."""

import sys
from dataclasses import replace

import numpy as np
import pytest

import gymbal
from gymbal import transforms as T
from gymbal.testing import Counter
from tests.toys import Relay, counters, zeros


class InAHook(gymbal.Wrapper):
    error = None

    def on_step(self, step):
        error, self.error = self.error, None
        if error:
            raise error
        return step


class InItsStep(gymbal.Wrapper):
    error = None

    def step(self, actions, *, where=None):
        return InAHook.on_step(self, self.env.step(actions, where=where))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, gymbal.UsageError])
@pytest.mark.parametrize("kind", [InAHook, InItsStep])
@pytest.mark.parametrize("call", ["step", "step_and_reset"])
def test_an_error_after_worlds_have_moved_stops_every_layer_until_a_full_reset(kind, error, call):
    inner = counters(3, 3)
    outer = gymbal.Monitor(faulty := kind(inner))
    outer.reset()
    faulty.error = error("oops")
    with pytest.raises(error, match="oops"):
        getattr(faulty, call)([0, 0])
    for env in inner, faulty, outer:
        for refused in env.step, env.step_and_reset, lambda _, env=env: env.reset(where=[True, False]):
            with pytest.raises(gymbal.UsageError, match="reset of all worlds"):
                refused([0, 0])
    assert gymbal.evaluate(outer, zeros, 2).returns.tolist() == [[3], [3]]


@pytest.mark.parametrize("kind", [InAHook, InItsStep])
def test_a_refused_action_leaves_the_stack_whole(kind):
    env = gymbal.AutoReset(gymbal.Monitor(kind(gymbal.ActionRepeat(counters(9), 2))))
    env.reset()
    with pytest.raises(gymbal.UsageError, match="outside"):
        env.step([7])
    assert env.step([0]).observation.tolist() == [[2]]


def interrupt_at_line(count, call):
    """Raise KeyboardInterrupt at the `count`-th line that `call` runs within the methods that it calls."""
    left = count

    def trace(frame, event, _):
        nonlocal left
        if event == "line" and (left := left - 1) == 0:
            raise KeyboardInterrupt
        return trace

    def below_the_top(frame, *_):
        return None if frame.f_back.f_code is interrupt_at_line.__code__ else trace

    method, *arguments = call
    sys.settrace(below_the_top)
    try:
        method(*arguments)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: gymbal.Transformed(env, [T.Stack("observation", 2)]),
        lambda env: gymbal.ActionRepeat(env, 2),
        lambda env: gymbal.TimeLimit(env, 4),
        InItsStep,
    ],
)
def test_ctrl_c_at_any_line_leaves_the_stack_right_or_refusing(wrap):
    monitor = gymbal.Monitor(wrap(counters(4)))
    env, line, refusals = gymbal.AutoReset(monitor), 0, 0
    env.reset(), env.step([0]), env.step([0])  # the first calls import and plan
    while env.reset() and env.step([0]) and interrupt_at_line(line := line + 3, (env.step, [0])):
        before = monitor.summary()["episodes"]
        try:
            while monitor.summary()["episodes"] == before:
                env.step([0])
        except gymbal.UsageError:
            refusals += 1
        else:
            assert monitor.last["return"].item() == 4
    assert refusals > 10


@pytest.mark.parametrize("inner", [lambda: counters(3, 3), Relay])
@pytest.mark.parametrize("episodes", [1, 2])
def test_evaluate_between_two_steps_asks_for_a_reset_also_through_other_wrappers(inner, episodes):
    shared = inner()
    env = gymbal.AutoReset(gymbal.Monitor(shared))
    actions = zeros(env.reset())
    gymbal.evaluate(gymbal.Wrapper(shared), zeros, episodes)
    with pytest.raises(gymbal.UsageError, match="`evaluate` has ended"):
        env.step(actions)
    assert (env.reset() and env.step(actions)).valid.any()


def test_an_autoreset_whose_worlds_another_has_taken_asks_for_a_reset():
    training, test = gymbal.AutoReset(shared := counters(3)), gymbal.AutoReset(shared)
    training.reset(), test.reset(), test.step([0])
    with pytest.raises(gymbal.UsageError, match="another AutoReset"):
        training.step([0])
    assert (training.reset() and training.step([0])).valid.all()


class StopsAtTwo(gymbal.Wrapper):
    def step(self, actions, *, where=None):
        step = self.env.step(actions, where=where)
        cut = step.valid & (step.observation[:, 0] % 100 == 2)
        return replace(
            step, truncated=step.truncated | cut, world_done=step.world_done | cut, acting=step.acting & ~cut
        )


@pytest.mark.parametrize(
    "counted",
    [
        lambda: gymbal.Monitor(counters(5, 5)),
        lambda: gymbal.ActionRepeat(gymbal.Video(counters(5, 5), "films"), 1),
        lambda: gymbal.Record(counters(5, 5), "data"),
        lambda: gymbal.make(lambda: gymbal.Monitor(counters(5)), 2),
    ],
)
def test_a_wrapper_may_not_cut_the_episodes_of_a_counter_inside_it(counted):
    with counted() as inner:
        with pytest.raises(gymbal.UsageError, match="inside TimeLimit"):
            gymbal.TimeLimit(inner, 2)
        env = gymbal.AutoReset(StopsAtTwo(inner))
        env.reset(), env.step([0, 0])
        with pytest.raises(gymbal.UsageError, match=r"cut the episode of world 0.*put that outside"):
            env.step([0, 0])
        assert env.reset().first.all()


def test_a_wrapper_may_end_lives_within_the_episodes_of_a_counter():
    class Lives(StopsAtTwo):
        def reset(self, **arguments):
            if self.env.get_attr("steps") != [2]:
                return self.env.reset(**arguments)
            return replace(self.env.step([0]), first=np.ones(1, bool))

    monitor = gymbal.Monitor(gymbal.make(Counter(5)))
    assert gymbal.evaluate(Lives(monitor), zeros, 4).lengths.ravel().tolist() == [2] * 4
    assert (monitor.summary()["episodes"], monitor.summary()["length_mean"]) == (2, 5)


def test_a_reset_lifts_the_refusal_only_for_the_layers_that_it_went_through():
    monitor = gymbal.Monitor(inner := Relay())
    env, actions = gymbal.AutoReset(monitor), np.zeros(2, int)
    env.reset(), env.step(actions), gymbal.evaluate(inner, zeros, 1)
    for layer, outer in (inner, monitor), (monitor, env):
        layer.reset(), layer.step(actions)
        with pytest.raises(gymbal.UsageError, match="reset the outermost"):
            outer.step(actions)
    gymbal.evaluate(inner, zeros, 1)
    auto = gymbal.AutoReset(inner)
    assert (auto.reset() and auto.step(actions)).valid.any()


@pytest.mark.needs("torch")
def test_a_cut_in_place_is_noticed_on_tensors():
    class Cuts(gymbal.Wrapper):
        def step(self, actions, *, where=None):
            step = self.env.step(actions, where=where)
            step.truncated |= step.valid
            step.world_done |= step.valid
            return step

    with pytest.raises(gymbal.UsageError, match="cut the episode"):
        gymbal.evaluate(Cuts(gymbal.Monitor(gymbal.ToTorch(counters(5)))), lambda step: [0], 2)


@pytest.mark.parametrize("wrap", [gymbal.Monitor, lambda env: gymbal.TimeLimit(env, 9)])
def test_a_reset_that_bypasses_a_wrapper_is_refused_if_it_has_state(wrap):
    env = gymbal.AutoReset(wrap(plain := gymbal.Wrapper(inner := counters(3))))
    env.reset(), env.step([0]), env.env.reset(), env.step([0]), inner.reset()
    with pytest.raises(gymbal.UsageError, match="reset the outermost"):
        env.step([0])
    assert plain.step([0]).valid.all()


def test_a_counter_is_seen_through_an_adapter_in_a_factory():
    env = gymbal.make(lambda: gymbal.to_gymnasium(gymbal.Monitor(counters(5)), single=True))
    with pytest.raises(gymbal.UsageError, match="inside TimeLimit"):
        gymbal.TimeLimit(env, 2)
