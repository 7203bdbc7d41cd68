import sys

import gymnasium
import pytest
from gymnasium import spaces

import gymbal
from gymbal.testing import Counter
from tests.toys import Echo, Says, python


@pytest.mark.parametrize(
    "source",
    [
        "CartPole-v1",
        "CartPole",
        "gymnasium.envs.classic_control:CartPole-v1",
        lambda: gymnasium.make("CartPole-v1"),
        ["CartPole-v1", lambda: gymnasium.make("CartPole-v1")],
        [gymnasium.make("CartPole-v1"), gymnasium.make("CartPole-v1")],
    ],
)
def test_every_kind_of_source_gives_the_same_worlds(source):
    oracle = gymnasium.make("CartPole-v1")
    with gymbal.make(source, 2) as env:
        assert env.spec.max_episode_steps == 500
        assert (env.reset(seed=[1, 2]).observation == [oracle.reset(seed=s)[0] for s in (1, 2)]).all()


@pytest.mark.parametrize("workers", [0, 2])
def test_worlds_may_differ(workers):
    with gymbal.make("Pendulum-v1", env_kwargs=[{"g": g} for g in (1, 2, 3)], workers=workers) as env:
        assert env.get_attr("g") == [1, 2, 3]


@pytest.mark.parametrize("workers", [0, 2])
def test_worlds_must_agree_in_their_spaces(workers):
    with pytest.raises(gymbal.UsageError, match=r"agree in observation_space, but world 0 .* world 1"):
        gymbal.make(["CartPole-v1", "Pendulum-v1"], workers=workers)


SHARED = Counter()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("Cartpole-v1", {}, "unknown id 'Cartpole-v1'; close matches: CartPole-v1"),
        ("compiled:Pendulum-v0", {}, "close matches: compiled:Pendulum-v1"),
        ("nowhere:CartPole-v1", {}, "no known prefix or importable module"),
        ("Pendulum-v1", {"env_kwargs": {"gg": 1}}, "unknown argument of Pendulum-v1 'gg'; close matches: g"),
        ("CartPole-v1", {"env_kwargs": "x"}, "env_kwargs must be a dict"),
        ("CartPole-v1", {"env_kwargs": [{}], "num_envs": 2}, "one entry a world"),
        ("CartPole-v1", {"num_envs": 0}, "num_envs must be an integer of at least 1"),
        ("CartPole-v1", {"num_envs": 2.0}, "num_envs must be an integer"),
        ("CartPole-v1", {"workers": -1}, "workers"),
        ("CartPole-v1", {"workers": 10**5, "num_envs": 10**5}, "too many"),
        ("CartPole-v1", {"engine": "thread"}, "unknown engine"),
        ("CartPole-v1", {"on_error": "ignore"}, "unknown on_error"),
        ("CartPole-v1", {"timeout": 0}, "timeout"),
        ("Pendulum-v1", {"legal_key": "mask"}, "needs a Discrete or MultiDiscrete action space"),
        ([], {}, "one entry a world"),
        (42, {}, "int is not a simulator"),
        (lambda: None, {}, "NoneType is not a simulator"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), {}, "ignores options.*reset_mask"),
        (lambda: SHARED, {"num_envs": 2}, "same simulator object"),
        (SHARED, {"num_envs": 2}, "live simulator cannot be copied"),
        (SHARED, {"workers": 1}, "live simulator cannot be"),
    ],
)
def test_a_bad_request_is_refused_by_its_cause(source, options, message):
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.make(source, **options)


@pytest.mark.parametrize("source", ["CartPole-v1", "compiled:CartPole-v1"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_too_large_for_memory_is_refused(source, workers):
    with pytest.raises(gymbal.UsageError, match=r"1,000,000,000,000 worlds need about .* worlds fit"):
        gymbal.make(source, 10**12, workers=workers)


def test_large_observations_are_refused_after_one_simulator():
    made = []

    def factory():
        made.append(Echo(spaces.Box(0, 1, (1000, 1000))))
        return made[-1]

    with pytest.raises(gymbal.UsageError, match="worlds fit"):
        gymbal.make(factory, 200_000)
    assert len(made) == 1


def test_heavy_simulators_are_refused_after_a_few():
    made = []

    def factory():
        made.append(Says(ballast=b"x" * 2**23))
        return made[-1]

    with pytest.raises(gymbal.UsageError, match="worlds fit"):
        gymbal.make(factory, 200_000)
    assert len(made) <= 64


def test_a_failed_build_closes_what_it_made():
    closed = []

    class Closes(Counter):
        def close(self):
            closed.append(self)

    with pytest.raises(gymbal.SimulatorError, match="world 2: making the simulator raised ZeroDivisionError"):
        gymbal.make([Closes, Closes, lambda: 1 / 0])
    assert len(closed) == 2


def test_another_package_adds_a_prefix(tmp_path, monkeypatch):
    (tmp_path / "toy-1.dist-info").mkdir()
    (tmp_path / "toy-1.dist-info" / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (tmp_path / "toy-1.dist-info" / "entry_points.txt").write_text(
        "[gymbal.sources]\ntoy = toy_source:build\n"
    )
    (tmp_path / "toy_source.py").write_text(
        "from gymbal.testing import Counter\ndef build(name, **kwargs): return Counter(int(name), **kwargs)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with gymbal.make("toy:7", 2, env_kwargs={"end": "both"}, workers=1) as env:
        assert (env.get_attr("length"), env.get_attr("end")) == ([7, 7], ["both", "both"])


def test_importing_gymbal_loads_nothing_heavy():
    loaded = python("import sys, gymbal, gymbal.compiled, gymbal.testing; print(*sys.modules)").split()
    assert not {"torch", "ray", "numba", "cv2", "av", "matplotlib", "typer"} & set(loaded)


def test_a_missing_extra_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(gymbal.UsageError, match=r"extra \[video\]"):
        gymbal.Video(gymbal.make(Counter), tmp_path)


def test_a_name_that_one_shard_lacks_is_set_in_none():
    first, second = (gymbal.make(Counter) for _ in range(2))
    first.set_attr("gain", 1, create=True)
    with gymbal.make([lambda: first, lambda: second]) as env:
        with pytest.raises(gymbal.UsageError, match="gain"):
            env.set_attr("gain", 2)
        assert first.get_attr("gain") == [1]
