import contextvars
import os
import threading
import time

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import gymbal
from gymbal.core import status
from gymbal.testing import Counter, conformance
from gymbal.testing.compare import require_equal
from tests.engines.runs import play_freely, trajectory
from tests.engines.traps import ArmedCounter, Gate, Uneven, arm
from tests.toys import Echo, Says, Scripted, python

pytestmark = pytest.mark.slow  # each starts processes


@pytest.mark.parametrize("source", ["CartPole-v1", "compiled:CartPole-v1", Echo])
def test_workers_conform_with_an_uneven_split(source):
    conformance(lambda: gymbal.make(source, 5, workers=2))


@pytest.fixture(scope="module")
def cart_poles():
    limit = {"max_episode_steps": 4}
    with (
        gymbal.make("CartPole-v1", 3, env_kwargs=limit) as serial,
        gymbal.make("CartPole-v1", 3, env_kwargs=limit, workers=2) as pooled,
    ):
        yield [serial, pooled], [gymnasium.make("CartPole-v1", **limit) for _ in range(3)]


def triples(each):
    return st.lists(each, min_size=3, max_size=3)


STEPS = st.tuples(st.just("step"), triples(st.booleans()), triples(st.integers(0, 1)))
RESETS = st.tuples(st.just("reset"), triples(st.booleans()), triples(st.none() | st.integers(0, 9)))


@given(calls=st.lists(STEPS | STEPS.map(tuple) | RESETS, min_size=10, max_size=30))
def test_any_sequence_of_masked_calls_replays_gymnasium(cart_poles, calls):
    envs, oracles = cart_poles
    seen, is_done = np.zeros((3, 4), np.float32), np.ones(3, bool)
    for method, where, values in [("reset", [True] * 3, [0, 1, 2]), *calls]:
        reward, (valid, terminated, truncated) = np.zeros(3, np.float32), np.zeros((3, 3), bool)
        for w in np.flatnonzero(where):
            if method == "reset":
                seen[w], is_done[w], valid[w] = oracles[w].reset(seed=values[w])[0], False, True
            elif not is_done[w]:
                seen[w], reward[w], terminated[w], truncated[w], _ = oracles[w].step(values[w])
                is_done[w], valid[w] = terminated[w] | truncated[w], True
        flags = {"valid": valid, "terminated": terminated, "truncated": truncated, "world_done": is_done}
        first = valid & (method == "reset")
        expected = gymbal.Step(observation=seen, reward=reward, first=first, acting=~is_done, **flags)
        for env in envs:
            step = env.step(values, where=where) if method == "step" else env.reset(seed=values, where=where)
            require_equal(step, expected, "the batch follows Gymnasium")


def test_one_seed_gives_the_same_run_with_any_number_of_workers():
    def run(workers):
        with gymbal.make("CartPole-v1", 64, workers=workers) as env:
            return gymbal.evaluate(env, gymbal.random_policy(env.spec, 5), 200, seed=5).returns.tolist()

    assert run(0) == run(1) == run(2)


def test_many_worlds_share_a_worker_and_none_runs_in_the_caller():
    caller = os.getpid()

    def factory():
        assert os.getpid() != caller
        return Scripted()

    with gymbal.make(factory, 65, workers=2) as env:
        _, counts = np.unique(env.call("do", [os.getpid]), return_counts=True)
    assert sorted(counts) == [32, 33]


def test_spare_workers_are_not_kept():
    before = set(psutil.Process().children())
    with gymbal.make(Counter, workers=3):
        assert len(set(psutil.Process().children()) - before) == 1


def test_auto_counts_the_cores_that_this_process_may_use():
    code = """
        import psutil, gymbal
        me = psutil.Process()
        me.cpu_affinity(me.cpu_affinity()[:1])
        with gymbal.make("CartPole-v1", 8, workers="auto"):
            print(len(me.children()))
    """
    assert python(code) == "1\n"


def test_workers_have_one_thread_and_their_own_global_stream(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    with gymbal.make(Scripted, 2, workers=2) as env:
        assert env.call("do", [lambda: os.environ["OMP_NUM_THREADS"]]) == ["1", "1"]
        assert len(set(env.call("do", [lambda: np.random.random()]))) == 2  # noqa: NPY002


def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import gymnasium, gymbal, gymbal.testing\n"
        "print('ran')\n"
        "class Mine(gymbal.testing.Counter): pass\n"
        "gymnasium.register('Mine-v0', Mine)\n"
        "print(gymbal.make('Mine-v0', 2, workers=2).reset().valid)\n"
    )
    assert python("import runpy; runpy.run_path('script.py', run_name='__main__')") == "ran\n[ True  True]\n"


@pytest.mark.posix  # Wine gives the caller its own processor time for that of any process
def test_an_idle_pool_sleeps():
    with gymbal.make(Scripted, 2, workers=2) as env:
        env.reset()
        workers = [psutil.Process(pid) for pid in env.call("do", [os.getpid])]
        time.sleep(0.3)
        before = [(worker.cpu_times(), worker.num_ctx_switches()) for worker in workers]
        time.sleep(0.3)
        assert [(worker.cpu_times(), worker.num_ctx_switches()) for worker in workers] == before


def test_large_values_cross_in_both_directions():
    large = np.arange(1_000_000)
    with gymbal.make(Says, 2, workers=2) as env:
        env.set_attr("entries", {"info": {"large": large}})
        env.reset()
        assert (env.step([0, 0]).info["large"] == large).all()


def test_what_cannot_cross_is_refused_and_the_pool_lives_on():
    with gymbal.make(Scripted, 2, workers=2) as env:
        env.reset()
        with pytest.raises(gymbal.UsageError, match="cannot be sent to a worker"):
            env.reset(options={"lock": threading.Lock()})
        with pytest.raises(gymbal.UsageError, match="cannot be sent from a worker"):
            env.call("do", [lambda: threading.Lock()])
        assert env.step([0, 0]).observation.tolist() == [[1], [1]]


def test_closing_closes_every_simulator(tmp_path):
    class Signs(Counter):
        def close(self):
            (tmp_path / f"{os.getpid()}-{id(self)}").touch()

    gymbal.make(Signs, 3, workers=2).close()
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("workers", [0, 2])
def test_dict_spaces_in_different_orders_keep_their_leaves_apart(workers):
    class Adds(Echo):
        def step(self, action):
            return {"a": action["a"] + 10, "b": action["b"] + 20}, action["a"][0], False, False, {}

    def batch(order):
        return lambda: gymbal.make(Adds(spaces.Dict([(key, spaces.Box(0, 99, (1,))) for key in order])))

    actions = {"a": [[1], [1]], "b": [[2], [2]]}
    with gymbal.make([batch("ab"), batch("ba")], workers=workers) as env:
        env.reset()
        step, now = env.step(actions), gymbal.AutoReset(env).step(actions)
    assert step.reward.tolist() == now.reward.tolist() == [1, 1]
    for seen in (step.observation, now.observation, now.final_observation):
        np.testing.assert_equal(seen, {"a": [[11], [11]], "b": [[22], [22]]})


def test_workers_see_whether_the_caller_is_evaluating_even_new_ones():
    class Reports(Scripted):
        def _observe(self):
            return [gymbal.is_evaluating()]

    def play():
        steps = env.reset(), env.step([0, 0]), gymbal.AutoReset(env).step([0, 0])
        return np.ravel([step.observation for step in steps]).tolist()

    evaluating = contextvars.copy_context()
    evaluating.run(status.evaluating.set, True)
    with gymbal.make(Reports, 2, workers=2) as env:
        assert (play(), evaluating.run(play), play()) == ([0] * 6, [1] * 6, [0] * 6)
        with pytest.raises(gymbal.SimulatorError, match="exited"):
            evaluating.run(env.call, "do", [lambda: os._exit(1)], where=[False, True])
        assert (evaluating.run(play), play()) == ([1] * 6, [0] * 6)


@pytest.mark.parametrize("on_error", ["raise", "restart"])
def test_a_slow_reset_holds_no_other_worker_up(on_error, tmp_path):
    gate, lengths = Gate(tmp_path / "open"), [{"length": 10**9}, {"length": 1}]
    with gymbal.make(ArmedCounter, env_kwargs=lengths, workers=2, wait_for=1, on_error=on_error) as env:
        outer = gymbal.AutoReset(gymbal.Monitor(env), options={"level": 1})
        outer.reset(seed=0)
        arm(env, 1, "reset", gate.wait)
        assert [outer.step([0, 0]).valid.tolist() for _ in range(3)] == [[True, False]] * 3
        gate.open()
        while not (now := outer.step([0, 0])).valid[1]:
            pass
        assert (now.final_observation[1], now.observation[1], now.first[1]) == (1, 100, True)


def test_without_waiting_each_row_has_the_trajectory_that_it_has_in_lockstep():
    with gymbal.make(Uneven, 4) as lockstep, gymbal.make(Uneven, 4, workers=2, wait_for=1) as env:
        expected, steps = play_freely(lockstep, 40), play_freely(env, 40, 0.8)
    assert [trajectory(steps, row)[:40] for row in range(4)] == [
        trajectory(expected, row)[:40] for row in range(4)
    ]
