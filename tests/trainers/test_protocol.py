"""What all adapters have in common: one trip for a step and its resets, and no step after a missed one."""

import itertools
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box

import gymbal
from gymbal.testing import Counter
from tests.toys import Relay

ACTIONS = np.zeros((1, 1), np.float32)


def simulator():
    counter = Counter(2)
    counter.action_space = Box(-1, 1, (1,))
    return counter


# Each gives an adapter's full reset, and a function that steps it and resets what it must.


def gymnasium(env, mode="same_step", **arguments):
    envs = gymbal.to_gymnasium(env, mode, **arguments)
    return envs.reset, lambda: envs.step(np.zeros_like(envs.action_space.sample()))


def sb3(env, **arguments):
    envs = gymbal.to_sb3(env, **arguments)
    return envs.reset, lambda: envs.step(np.zeros((envs.num_envs, *envs.action_space.shape), int))


def rsl_rl(env, **arguments):
    import torch

    envs = gymbal.to_rsl_rl(env, **arguments)
    return envs.reset, lambda: envs.step(torch.zeros(envs.num_envs, 1))


def torchrl(env):
    envs = gymbal.to_torchrl(env)
    return envs.reset, envs.rand_step


def tianshou(env):
    envs = gymbal.to_tianshou(env)
    return envs.reset, lambda: envs.step(ACTIONS)


def ding(env):
    own = gymbal.to_ding(env)
    return own.reset, lambda: own.step(ACTIONS[0])


def ding_manager(env, **arguments):
    manager = gymbal.to_ding(env, **arguments)
    manager.seed(0)
    manager.launch()
    return manager.reset, lambda: manager.step(dict.fromkeys(manager.ready_obs, ACTIONS[0]))


def pettingzoo(env, parallel):
    game = gymbal.to_pettingzoo(env, parallel=parallel)
    return game.reset, lambda: game.step({"agent": ACTIONS[0]} if parallel else ACTIONS[0])


def needing(adapter, package):
    return pytest.param(adapter, marks=pytest.mark.needs(package))


SAME_STEP = [gymnasium, needing(sb3, "stable-baselines3"), needing(rsl_rl, "rsl-rl-lib")]
each_adapter = pytest.mark.parametrize(
    "adapter",
    [
        *SAME_STEP,
        partial(gymnasium, mode="next_step"),
        needing(torchrl, "torchrl"),
        needing(tianshou, "tianshou"),
        needing(ding, "di-engine"),
        needing(partial(pettingzoo, parallel=True), "pettingzoo"),
        needing(partial(pettingzoo, parallel=False), "pettingzoo"),
    ],
)


class RecordsCalls(gymbal.Wrapper):
    """Lists the calls that reach it."""

    def __init__(self, env):
        super().__init__(env)
        self.calls = []

    def reset(self, **arguments):
        self.calls.append("reset")
        return self.env.reset(**arguments)

    def step(self, actions, **arguments):
        self.calls.append("step")
        return self.env.step(actions, **arguments)

    def step_and_reset(self, actions, **arguments):
        self.calls.append("both")
        return self.env.step_and_reset(actions, **arguments)


@pytest.mark.parametrize("adapter", [*SAME_STEP, needing(ding_manager, "di-engine")])
@pytest.mark.parametrize("agents", [1, 2])
def test_a_step_and_its_resets_are_one_call(adapter, agents):
    game = Relay(2)
    game.spec = gymbal.Spec(**{**vars(game.spec), "action_space": Box(-1, 1, (1,))})
    env = RecordsCalls(gymbal.make(simulator, 2) if agents == 1 else gymbal.make(game))
    reset, step = adapter(env, dead="refuse" if agents == 1 else "pad")
    reset()
    env.calls.clear()
    for _ in range(11):
        step()
    assert env.calls == ["both"] * 11


@each_adapter
@pytest.mark.parametrize(
    "meddle",
    [
        lambda env: gymbal.evaluate(env, lambda _: ACTIONS, 1),
        lambda env: gymbal.to_gymnasium(env).reset(),
        lambda env: env.step(ACTIONS),
    ],
    ids=["evaluate", "another adapter", "a step"],
)
def test_after_something_else_has_moved_the_env_a_step_is_refused_until_a_reset(adapter, meddle):
    reset, step = adapter(env := gymbal.make(simulator))
    reset()
    meddle(env)
    with pytest.raises(gymbal.UsageError, match="reset"):
        step()
    reset(), step()


@each_adapter
def test_ctrl_c_in_any_function_of_an_adapter_leaves_it_refusing_once_the_world_has_moved(adapter):
    reset, step = adapter(gymbal.make(counter := simulator()))
    folder, refusals = str(Path(gymbal.trainers.__file__).parent), 0

    def interrupt(frame, event, _):
        is_ours = event == "call" and frame.f_code.co_filename.startswith(folder)
        if is_ours and frame.f_code.co_name not in ("call", "<genexpr>") and next(calls) == moment:
            raise KeyboardInterrupt

    for moment in itertools.count():  # noqa: B007 (`interrupt` reads it)
        reset(), step()
        calls, before = itertools.count(), len(counter.actions)
        sys.setprofile(interrupt)
        try:
            step()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        if len(counter.actions) != before:
            refusals += 1
            with pytest.raises(gymbal.UsageError, match="failed part of the way"):
                step()
    assert refusals
