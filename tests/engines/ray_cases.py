"""The Ray engine on a cluster of two nodes. `test_ray.py` runs these, in a process of their own."""

import importlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import gymbal
from examples.loopback import node_settings, offline_environment
from gymbal.testing import Nim, conformance
from gymbal.testing.compare import require_equal
from tests.compiled.robot import PUCK
from tests.engines.runs import NESTED, Run, crashes, play, play_freely, trajectory, wait_for_the_end
from tests.engines.traps import ArmedCounter, ArmedWalk, Uneven, arm, die, hang, only, raise_error
from tests.texts import Talker
from tests.toys import BRIEF_COMMAND, ROOT, Echo, Says, Scripted

LIGHT = {"num_cpus": 0.01}
"""By default an actor starts only on a node with a whole CPU free, and each of these nodes has just one."""


def until(holds, seconds=60):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="module", autouse=True)
def cluster():
    """The address, and the function that removes the second node."""
    with offline_environment():
        import ray
        from ray.cluster_utils import Cluster

        nodes, small = Cluster(), {"node_ip_address": "127.0.0.1", "num_cpus": 1}
        checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}

        def remove_second():
            (raylet,) = second.all_processes["raylet"]
            actors = psutil.Process(raylet.process.pid).children(recursive=True)
            nodes.remove_node(second, allow_graceful=False)
            assert wait_for_the_end(actors, 60)  # they answer until they miss their raylet

        try:
            nodes.add_node(**node_settings(_system_config=checks, **small))
            second = nodes.add_node(**node_settings(resources={"camera": 2}, **small))
            ray.init(address=nodes.address, _node_ip_address="127.0.0.1")
            yield nodes.address, remove_second
        finally:
            ray.shutdown()
            nodes.shutdown()


def on_ray(source, num_envs=4, **options):
    return gymbal.make(source, num_envs, **{"workers": 2, "engine": "ray", **options})


def nodes_of(env):
    import ray

    return env.call("do", [lambda: ray.get_runtime_context().get_node_id()])


def markers():
    import ray

    context = ray.get_runtime_context()
    return list(Path(context.get_temp_dir(), context.get_session_name()).glob("gymbal-*"))


@pytest.mark.parametrize("source", [Echo, Nim])
def test_it_conforms(source):
    conformance(lambda: on_ray(source, 3), steps=30)


@pytest.mark.parametrize(
    "source", ["CartPole-v1", lambda: Echo(spaces.Box(0, 255, (300, 300), np.uint8)), PUCK, Talker]
)
def test_a_seed_gives_the_steps_of_the_serial_engine(source):
    with gymbal.AutoReset(gymbal.make(source, 5)) as serial, gymbal.AutoReset(on_ray(source, 5)) as remote:
        policy, now, ends = gymbal.random_policy(serial.spec, 0), serial.reset(seed=4), 0
        require_equal(now, remote.reset(seed=4), "the engines agree")
        for _ in range(40):
            actions = policy(now)
            require_equal(now := serial.step(actions), remote.step(actions), "the engines agree")
            ends += now.world_done.sum()
    assert ends


def test_only_large_observations_go_through_the_object_store(monkeypatch):
    import ray

    sizes, get = [], ray.get

    def noting(reference, **arguments):
        value, where = get(reference, **arguments), ray.experimental.get_object_locations([reference])
        sizes.append(where[reference]["object_size"] if where[reference]["node_ids"] else 0)
        return value

    with on_ray(lambda: Says(spaces.Box(0, 255, (200, 200, 3), np.uint8)), 1) as env:
        env.reset()
        monkeypatch.setattr(ray, "get", noting)
        env.step([0])
        env.get_attr("length")
    assert 120_000 < sizes[0] < 122_000
    assert sizes[1] == 0


def test_a_large_request_arrives_though_flatland_has_patched_msgpack():
    importlib.import_module("flatland.envs.persistence")
    with on_ray(Scripted, 1) as env:
        env.set_attr("at", np.ones(10**5))
        assert env.get_attr("at")[0].sum() == 10**5


def test_the_actors_are_spread_and_take_attribute_calls_and_leave_nothing():
    with on_ray(ArmedCounter, ray_options=LIGHT) as env:
        assert len(set(nodes_of(env))) == 2
        env.reset()
        env.set_attr("length", 1, where=only(3))
        assert env.step([0] * 4).terminated.tolist() == only(3).tolist()
        assert env.get_attr("length") == [3, 3, 3, 1]
        assert (env.render(2) == 10).all()
        pids = env.call("do", [os.getpid])
    until(lambda: not any(map(psutil.pid_exists, pids)))
    assert markers() == []


def test_each_actor_gets_its_resources():
    import ray

    with on_ray(Scripted, ray_options={"num_cpus": 0.5, "resources": {"camera": 1}}) as env:
        given = env.call("do", [lambda: ray.get_runtime_context().get_assigned_resources()])
        assert given == [{"CPU": 0.5, "camera": 1}] * 4
        assert len(set(nodes_of(env))) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_gpus": 1}, "asks for {'CPU': 1, 'GPU': 1}, but the cluster's 2 nodes have room for 0"),
        ({"num_cpus": 1, "resources": {"camera": 1}}, "room for 1"),
        ({"resources": {"camera": 1}}, "asks for {'CPU': 1, 'camera': 1}.*room for 1"),
        ({"num_cpu": 1}, "Ray refuses these ray_options.*num_cpu"),
        ({"max_restarts": 3}, "cannot set max_restarts"),
        ([1], "ray_options must be a dict"),
    ],
)
def test_options_that_cannot_be_met_are_refused_at_once(options, message):
    with pytest.raises(gymbal.UsageError, match=message):
        on_ray(Scripted, ray_options=options)


def test_a_failure_names_its_world_and_a_full_reset_recovers():
    with on_ray(ArmedCounter, timeout=3) as env:
        for fault, message in [
            (raise_error, "(?s)fell off.*in raise_error"),
            (die, "was lost"),
            (hang, "timeout of 3 s"),
        ]:
            env.reset(seed=[5, 6, 7, 8])
            assert env.step([0] * 4).observation.ravel().tolist() == [1] * 4
            arm(env, 3, "step", fault)
            with pytest.raises(gymbal.SimulatorError, match=message) as caught:
                env.step([0] * 4)
            assert (caught.value.world, caught.value.seed, caught.value.steps) == (3, 8, 1)
    assert markers() == []


def test_a_snapshot_goes_from_actors_of_processes_to_actors_and_back_here():
    def limited():
        return gymbal.TimeLimit(gymbal.make(ArmedWalk), 5)

    with gymbal.make(limited, 4) as here, on_ray(limited, on_error="restart") as plain:
        expected = Run(here).trajectories(12)
        with on_ray(limited, **NESTED, wait_for=1) as nested:
            run = Run(nested)
            run.trajectories(4, is_fused=True)
            run = run.moved_to(plain, nested.snapshot())
        run.trajectories(8)
        assert run.moved_to(here, plain.snapshot()).trajectories(12) == expected


def test_a_killed_actor_is_a_lost_shard():
    with gymbal.make(ArmedWalk, 4) as calm:
        expected = play(calm, 12)
    with on_ray(ArmedWalk, on_error="restart") as env:
        env.set_attr("gain", 2, create=True)
        pid = env.call("do", [os.getpid])[2]
        steps = play(env, 12, {3: lambda: os.kill(pid, signal.SIGKILL)})
        assert env.get_attr("gain") == [2] * 4
    assert crashes(steps) == [[2, 3]]
    assert [trajectory(steps, row) for row in (0, 1)] == [trajectory(expected, row) for row in (0, 1)]


def test_without_waiting_each_row_has_the_trajectory_that_it_has_in_lockstep():
    with gymbal.make(Uneven, 4) as lockstep:
        expected = play_freely(lockstep, 30)
    with on_ray(Uneven, wait_for=1) as env:
        steps = play_freely(env, 30, 0.8)
    assert any(not (step.acting | step.world_done).all() for step in steps)
    assert [trajectory(steps, row)[:30] for row in range(4)] == [
        trajectory(expected, row)[:30] for row in range(4)
    ]


def test_actors_of_processes_give_the_steps_of_the_serial_engine_and_leave_nothing():
    with gymbal.make(ArmedWalk, 5) as serial, on_ray(ArmedWalk, 5, **NESTED) as remote:
        require_equal(serial.reset(seed=4), remote.reset(seed=4), "the engines agree")
        for _ in range(30):
            for ours, theirs in zip(
                serial.step_and_reset([1] * 5), remote.step_and_reset([1] * 5), strict=True
            ):
                require_equal(ours, theirs, "the engines agree")
        processes, actors = remote.call("do", [os.getpid]), remote.call("do", [os.getppid])
    assert (len(set(processes)), len(set(actors))) == (4, 2)
    until(lambda: not any(map(psutil.pid_exists, processes + actors)))


def test_a_lost_process_of_an_actor_costs_its_worlds_and_a_lost_actor_all_of_its_own(monkeypatch):
    monkeypatch.setattr(ArmedCounter, "gravity", 1.5, raising=False)
    with on_ray(ArmedCounter, on_error="restart", timeout=3, **NESTED) as env:
        env.set_attr("length", 99)
        first, actor = env.call("do", [os.getpid])[0], env.call("do", [os.getppid])[0]
        faults = {
            1: lambda: arm(env, 3, "step", die),
            3: lambda: arm(env, 2, "step", hang),
            5: lambda: os.kill(actor, signal.SIGKILL),
        }
        assert crashes(play(env, 7, faults)) == [[3], [2], [0, 1]]
        assert (env.get_attr("length"), env.get_attr("gravity")) == ([99] * 4, [1.5] * 4)
        until(lambda: not psutil.pid_exists(first) or psutil.Process(first).status() == psutil.STATUS_ZOMBIE)


UNCLOSED = """
import sys, ray, gymbal, gymbal.testing
ray.init(address=sys.argv[1])
factory = lambda folder=sys.argv[2]: gymbal.Record(gymbal.make(gymbal.testing.Counter), folder)
env = gymbal.make(factory, workers=1, engine="ray")
gymbal.evaluate(env, gymbal.random_policy(env.spec), 3)
"""


def test_a_recording_in_an_actor_is_finished_when_the_caller_ends_without_close(cluster, tmp_path):
    subprocess.run([sys.executable, "-c", UNCLOSED, cluster[0], tmp_path / "data"], check=True)
    assert len(list(gymbal.read_episodes(tmp_path / "data"))) == 3


def test_the_commands_join_a_cluster(cluster):
    def command(*words):
        done = subprocess.run([*BRIEF_COMMAND, *words, "--json"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    words = ["CartPole-v1", "--envs", "4"]
    near, far = (command("run", *words, "--seed", "0", *more) for more in ([], ["--ray", cluster[0]]))
    assert far["return_mean"] == near["return_mean"]
    rates = command("bench", "CartPole-v1", "--envs", "1", "--ray", cluster[0])["steps_per_second"]
    assert rates["gymbal, workers=1 on Ray"] > 0


STUCK = """
import os, signal, sys, time, ray, gymbal
from tests.toys import Scripted
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored
ray.init(address=sys.argv[1])
env = gymbal.make(Scripted, env_kwargs={"fault": lambda: time.sleep(600)}, workers=1, engine="ray")
env.reset()
print("pid", *env.call("do", [os.getpid]), flush=True)
env.step([0])
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stuck_actor_ends_with_its_caller(cluster, number):
    with subprocess.Popen(
        [sys.executable, "-c", STUCK, cluster[0]], stdout=subprocess.PIPE, cwd=ROOT
    ) as caller:
        try:
            pid = next(int(line.split()[1]) for line in caller.stdout if line.startswith(b"pid"))
            time.sleep(0.3)
            caller.send_signal(number)
            until(lambda: not psutil.pid_exists(pid), 20)
        finally:
            caller.kill()


def test_a_removed_node_is_a_lost_shard(cluster):
    """It comes last, for it leaves one node."""
    with gymbal.make(ArmedWalk, 4) as calm:
        expected = play(calm, 12)
    with (
        on_ray(ArmedWalk, on_error="restart", ray_options=LIGHT) as env,
        on_ray(Scripted, 1, ray_options=LIGHT | {"resources": {"camera": 1}}) as strict,
    ):
        strict.reset()
        (doomed,), places = nodes_of(strict), nodes_of(env)
        steps = play(env, 12, {3: cluster[1]})
        assert doomed not in nodes_of(env)
        with pytest.raises(gymbal.SimulatorError, match="world 0: its worker was lost"):
            strict.step([0])
    lost = [row for row in range(4) if places[row] == doomed]
    assert len(lost) == 2
    assert crashes(steps) == [lost]
    assert all(trajectory(steps, row) == trajectory(expected, row) for row in range(4) if row not in lost)
