"""Threads and vector instructions change the speed of a compiled batch, and nothing else."""

import re
import threading
from dataclasses import replace

import numba
import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal.compiled import sin, threads
from gymbal.testing import conformance
from tests.compiled.test_kit import WALK
from tests.toys import python

WORLDS = 200


@pytest.fixture
def threaded(monkeypatch):
    """From its third call on, any batch is worth three threads."""
    monkeypatch.setattr(threads, "SECONDS_PER_THREAD", 1e-12)
    monkeypatch.setattr(threads, "most_threads", lambda: 3)


def play(is_fused):
    with gymbal.make("compiled:CartPole-v1", WORLDS) as env:
        auto = gymbal.AutoReset(env, options=None if is_fused else {})
        policy, seen = gymbal.random_policy(env.spec, 0), [auto.reset(seed=0)]
        for _ in range(60):
            seen.append(auto.step(policy(seen[-1])))
    names = "observation", "final_observation", "reward", "terminated", "first", "world_done", "valid"
    return [[getattr(now, name).tobytes() for name in names] for now in seen]


@pytest.mark.parametrize("is_fused", [False, True])
def test_threads_give_the_steps_of_one(is_fused, request):
    alone = play(is_fused)
    request.getfixturevalue("threaded")
    assert play(is_fused) == alone
    assert any(thread.name.startswith("gymbal") for thread in threading.enumerate())


def test_threads_conform(threaded):
    conformance(lambda: gymbal.make(WALK, WORLDS), steps=20)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(("fault", "message"), [(1, "the walker fell"), (2, "is NaN")])
def test_the_first_fault_in_any_thread_names_its_world(threaded, fault, message, is_fused):
    with gymbal.make(WALK, WORLDS) as env:
        stepper, actions = gymbal.AutoReset(env) if is_fused else env, np.zeros((WORLDS, 2), int)
        env.reset()
        for _ in range(3):
            stepper.step(actions)
        env.set_attr("fault", fault, where=np.isin(np.arange(WORLDS), [70, 199]))
        with pytest.raises(gymbal.SimulatorError, match=f"world 70: .*{message}"):
            stepper.step(actions)


def test_a_bad_action_for_the_last_thread_moves_no_world(threaded):
    with gymbal.AutoReset(gymbal.make("compiled:CartPole-v1", WORLDS)) as env:
        env.reset(seed=0)
        for _ in range(3):
            env.step(np.zeros(WORLDS, int))
        before = env.env.get_attr("state")
        with pytest.raises(gymbal.UsageError, match="world 199: action 2 is outside"):
            env.step(np.arange(WORLDS) // 199 * 2)
        assert np.array_equal(env.env.get_attr("state"), before)


TWO_THREADS = """
import gymbal
from gymbal.compiled import threads
threads.SECONDS_PER_THREAD, threads.most_threads = 1e-12, lambda: 2
env = gymbal.AutoReset(gymbal.make("compiled:CartPole-v1", 128))
env.reset()
"""


@pytest.mark.slow
def test_a_forked_child_gets_threads_of_its_own():
    code = """
import os, signal
for _ in range(4):
    env.step([0] * 128)
if not os.fork():
    signal.alarm(20)
    os._exit(int(env.step([0] * 128).reward.sum()))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert python(TWO_THREADS + code) == "128\n"


@pytest.mark.slow
def test_a_thread_trains_on_after_the_main_one_has_ended():
    code = """
import threading
env.step([0] * 128)
def train():
    threading.main_thread().join()
    print(sum(env.step([0] * 128).reward.sum() for _ in range(5)))
threading.Thread(target=train).start()
"""
    assert python(TWO_THREADS + code) == "640.0\n"


@pytest.mark.slow
def test_a_users_step_is_compiled_to_vector_instructions(tmp_path, monkeypatch):
    def reset(world):
        world.x = world.uniform()

    def step(world, action):
        world.x += sin(world.x) / (7.0 + world.x) if action % 2 else -0.25
        return 1.0, world.x > 3.0

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))  # cached code has no LLVM to show
    env = gymbal.make(replace(WALK, action_space=spaces.Discrete(2), reset=reset, step=step))
    env.warm_up()
    for loop in map(env._kernels._templates._loops.get, ["step_some", "step_and_reset"]):
        assert re.search(r"fdiv <\d+ x double>", loop.inspect_llvm(loop.signatures[0]))
