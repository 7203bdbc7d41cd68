"""A simulator in a worker is what the user made it: its constants, what `set_attr` set, and its pipeline."""

import importlib
import sys
import textwrap
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

import gymbal
from gymbal import transforms as T
from tests.engines.runs import NESTED
from tests.engines.scripted import crash, freeze
from tests.engines.traps import ArmedCounter, arm, die, only, raise_error

MODULES = {
    "planet": """
        import gymnasium
        class Planet(gymnasium.Env):
            observation_space = action_space = gymnasium.spaces.Discrete(2)
            radius = 1
    """,
    "weather": "WIND = 1",
    "moon": """
        import numpy as np, planet, weather
        GRAVITY, SETUP, AXES = 1, {"mass": 1}, np.ones(2)
        class Moon(planet.Planet):
            drag = 1
            class Config:
                tilt = 1
            def __init__(self, setup=SETUP):
                self.known = [GRAVITY, setup["mass"], AXES[1], weather.WIND, self.radius, self.drag]
                self.known += [self.Config.tilt, getattr(self, "added", 1)]
            def do(self, function): return function()
            def reset(self, *, seed=None, options=None): return 0, {}
            def step(self, action): return 0, 0, False, False, {}
    """,
    "rover": """
        import collections, dataclasses, enum, numpy as np, planet
        Mode, Pair = enum.Enum("Mode", "SLOW FAST"), collections.namedtuple("Pair", "left right")
        @dataclasses.dataclass
        class Config:
            mass: int = 1
        CONFIG, PAIR, PARAMS = Config(), Pair(1, 1), collections.OrderedDict(g=1, dtype=np.float32)
        class Rover(planet.Planet):
            mode = Mode.SLOW
            def __init__(self, config=CONFIG):
                self.known = [self.mode.value, config.mass, PAIR.right, PARAMS["g"]]
    """,
    "lander": """
        import gymbal.compiled, gymnasium
        PAY = 1.0
        def reset(world): world.x = 0.0
        def step(world, action): return PAY, False
        def observe(world): return (world.x,)
        LANDER = gymbal.compiled.Simulator(
            observation_space=gymnasium.spaces.Box(0, 1, (1,)), action_space=gymnasium.spaces.Discrete(2),
            state=["x"], reset=reset, step=step, observe=observe,
        )
    """,
}


@pytest.fixture
def modules(tmp_path, monkeypatch):
    for name, text in MODULES.items():
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(tmp_path)
    yield SimpleNamespace(**{name: importlib.import_module(name) for name in MODULES})
    for name in MODULES:
        del sys.modules[name]


@pytest.mark.slow
def test_class_attributes_and_module_constants_reach_workers_and_their_replacements(modules, monkeypatch):
    moon = modules.moon
    moon.GRAVITY, moon.SETUP["mass"], moon.AXES[1], modules.weather.WIND = 2, 3, 4, 5
    modules.planet.Planet.radius, moon.Moon.drag, moon.Moon.Config.tilt, moon.Moon.added = 6, 7, 8, 9
    registered = gymnasium.envs.registration.EnvSpec("Moon-v0", "moon:Moon")
    monkeypatch.setitem(gymnasium.registry, "Moon-v0", registered)
    for source in moon.Moon, "Moon-v0", lambda: importlib.import_module("moon").Moon():
        with gymbal.make(source, workers=1) as env:
            assert env.get_attr("known") == [[2, 3, 4, 5, 6, 7, 8, 9]]
            if source is moon.Moon:
                with pytest.raises(gymbal.SimulatorError):
                    env.call("do", [die])
                env.reset()
                assert env.get_attr("known") == [[2, 3, 4, 5, 6, 7, 8, 9]]


@pytest.mark.slow
def test_a_constant_of_an_installed_simulator_reaches_workers(monkeypatch):
    from gymnasium.envs.classic_control import AcrobotEnv

    monkeypatch.setattr(AcrobotEnv, "LINK_MASS_2", 3.0)
    with gymbal.make("Acrobot-v1") as here, gymbal.make("Acrobot-v1", workers=1) as there:
        here.reset(seed=0), there.reset(seed=0)
        np.testing.assert_array_equal(there.step([0]).observation, here.step([0]).observation)


@pytest.mark.slow
def test_a_constant_of_a_compiled_simulator_reaches_workers(modules):
    modules.lander.PAY = 2.5
    with gymbal.make(modules.lander.LANDER, workers=1) as env:
        env.reset()
        assert env.step([0]).reward == 2.5


class Weighed(ArmedCounter):
    """As with many physics engines, its body is built by the first reset, which shows the body's mass."""

    def __init__(self):
        super().__init__()
        self.model = SimpleNamespace(gravity=9.75)

    def reset(self, **arguments):
        self.body = getattr(self, "body", SimpleNamespace(mass=1))
        return super().reset(**arguments)[0] * 0 + self.body.mass, {}


@pytest.mark.parametrize("on_error", ["raise", "restart"])
@pytest.mark.parametrize("fault", [crash, freeze])
@pytest.mark.parametrize("options", [{"workers": 2}, {"workers": 2, "wait_for": 1}, NESTED], ids=str)
def test_what_set_attr_set_outlives_a_lost_worker(schedule, on_error, fault, options):
    with gymbal.make(Weighed, 4, on_error=on_error, timeout=1, **options) as env:
        env.reset()
        env.set_attr("model.gravity", 3.7)
        env.set_attr("model", SimpleNamespace(gravity=1.62), where=only(3))
        env.set_attr("body.mass", 5)
        env.set_attr("note", "made", create=True)
        env.set_attr("note", "changed", where=only(2))
        with pytest.raises(gymbal.SimulatorError, match="killed"):
            env.call("do", [fault], where=only(3))
        assert env.reset().observation.ravel().tolist() == [5] * 4
        assert env.get_attr("model.gravity") == [3.7, 3.7, 3.7, 1.62]
        assert env.get_attr("note") == ["made", "made", "changed", "made"]


def learning():
    pipeline = gymbal.Pipeline([T.RunningNormalize("observation")])
    return pipeline, lambda: gymbal.Transformed(gymbal.make(ArmedCounter), pipeline, learn=True)


@pytest.mark.parametrize("options", [{"workers": 2}, NESTED], ids=str)
def test_a_pipeline_that_would_learn_in_a_worker_is_refused(schedule, options):
    with pytest.raises(gymbal.UsageError, match="around the whole batch"):
        gymbal.make(learning()[1], 4, **options)
    assert all(worker.is_dead for worker in schedule.workers)


def test_without_workers_a_pipeline_in_a_factory_learns_from_all_worlds_even_rebuilt_ones():
    pipeline, factory = learning()
    with gymbal.make(factory, 4, on_error="restart") as env:
        assert env.spec.learns
        env.reset()
        arm(env, 3, "step", raise_error)
        env.step_and_reset([0] * 4)
        env.step_and_reset([0] * 4)
    assert round(float(pipeline.transforms[0].stats["observation"]["count"])) == 4 + (3 + 1) + 4


@pytest.mark.slow
def test_records_and_enums_reach_workers_and_a_replacement_gets_an_object_as_it_was_set(modules):
    rover, config = modules.rover, SimpleNamespace(mass=1)
    rover.Rover.mode, rover.CONFIG.mass, rover.PAIR, rover.PARAMS["g"] = (
        rover.Mode.FAST,
        3,
        rover.Pair(1, 4),
        5,
    )
    with gymbal.make(rover.Rover, workers=1) as env:
        assert env.get_attr("known") == [[2, 3, 4, 5]]
    with gymbal.make(modules.moon.Moon, workers=1) as env:
        env.set_attr("config", config, create=True)
        config.mass = 2
        with pytest.raises(gymbal.SimulatorError):
            env.call("do", [die])
        env.reset()
        assert env.get_attr("config.mass") == [1]
