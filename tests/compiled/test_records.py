"""One agent in a world with typed state, arrays, a Dict, a mask and info."""

import inspect
import math
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal.compiled import Simulator, threads
from gymbal.testing import conformance
from tests.toys import python

pytestmark = pytest.mark.slow


def reset(world):
    world.seen[:] = 0
    world.x, world.success = world.integers(world.start), False
    world.place[:] = 0.0


def step(world, action):
    world.x += action[0]
    world.place += world.wind
    world.seen[action[1], world.x + 9 * (world.fault == 1)] = 255
    world.success = world.x == 4
    world.truncated = world.place[0] > 9
    if world.fault == 2:
        world.small = world.real
    if world.fault == 3:
        world.small = world.whole
    if world.fault == 4:
        world.single = world.real
    if world.fault == 5:
        world.success = world.whole
    if world.fault == 6:
        world.bits = world.whole
    return world.uniform(), world.success


def observe(world, out):
    for row in range(2):
        out.image[row, world.x] = world.seen[row, world.x]
    out.more.x[0] = world.x
    out.more.place[1] = math.nan if world.fault == 7 else world.place[1]


def legal(world, out):
    out[0], out[1], out[2] = world.x > 0, True, True
    out[3] = out[4] = world.fault != 8


PATH = Simulator(
    observation_space=spaces.Dict(
        image=spaces.Box(0, 255, (2, 5), np.uint8),
        more=spaces.Dict(x=spaces.Discrete(5), place=spaces.Box(-np.inf, np.inf, (2,))),
    ),
    action_space=spaces.MultiDiscrete([3, 2], start=[-1, 0]),
    state={"seen": (np.uint8, (2, 5)), "x": np.uint8, "place": (float, 2), "success": bool}
    | {"small": np.int8, "single": np.float32, "bits": np.uint64},
    info=["success", "place"],
    parameters={"wind": (0.0, 0.5), "fault": 0, "real": 0.0, "whole": 0},
    options={"start": 3},
    reset=reset,
    step=step,
    observe=observe,
    legal=legal,
    render=lambda world: np.dstack([world.seen + world.x] * 3),
    max_episode_steps=7,
)


def forward(worlds):
    return np.ones((worlds, 2), int)


def fields(result):
    return {name: getattr(result, name) for name in result.__dataclass_fields__}


@pytest.mark.both
def test_it_conforms():
    conformance(lambda: gymbal.make(PATH, 11), steps=30)


def test_gymbal_check_finds_nothing():
    assert gymbal.check(PATH) == []


def test_a_step_has_the_observation_mask_and_info_of_each_worlds_own_parameters(make):
    env = make(PATH, env_kwargs=[{}, {"wind": [10, 2]}])
    start = env.reset(seed=0, options={"start": 1})
    assert start.legal.tolist() == [[False, True, True, True, True]] * 2
    env.step([[1, 1], [1, 0]])
    step = env.step([[1, 0], [0, 0]])
    assert step.observation["image"].tolist() == [[[0, 0, 255, 0, 0], [0] * 5], [[0, 255, 0, 0, 0], [0] * 5]]
    np.testing.assert_equal(step.observation["more"], {"x": [2, 1], "place": [[0, 1], [0, 2]]})
    info = {"success": [0, 0], "_success": [1, 0], "place": [[0, 1], [0, 0]], "_place": [1, 0]}
    np.testing.assert_equal(step.info, info)
    assert (step.world_done.tolist(), step.info["success"].dtype) == ([False, True], bool)


def test_attributes_keep_their_types_and_render_sees_them(make):
    env = make(PATH, 2)
    env.reset(options={"start": 1})
    env.set_attr("seen", np.full((2, 5), 7), where=[False, True])
    env.set_attr("bits", 2**64 - 1)
    env.set_attr("state", env.get_attr("state")[1] | {"x": 2}, where=[True, False])
    assert (env.get_attr("x"), env.get_attr("bits")) == ([2, 0], [2**64 - 1] * 2)
    assert [np.unique(env.render(world)).tolist() for world in (0, 1)] == [[9], [7]]
    for name, value in [("x", 256), ("x", 0.5), ("fault", 1.5), ("seen", np.ones(5)), ("state", [1])]:
        with pytest.raises(gymbal.UsageError, match=f"^{name} "):
            env.set_attr(name, value)


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"fault": 2, "real": -128.0}, "small"),
        ({"fault": 3, "whole": 127}, "small"),
        ({"fault": 4, "real": math.inf}, "single"),
        ({"fault": 6, "whole": 2**63 - 1}, "bits"),
    ],
)
def test_a_field_holds_all_that_its_dtype_does(make, settings, field):
    env = make(PATH, env_kwargs=settings)
    env.reset()
    env.step(forward(1))
    assert env.get_attr(field) == [list(settings.values())[1]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fault": 1}, r"(?s:IndexError.*test_records\.py.*line \d+)"),
        ({"fault": 2, "real": 128.0}, "world.small .* int8 cannot hold"),
        ({"fault": 2, "real": 0.5}, "world.small .* int8 cannot hold"),
        ({"fault": 3, "whole": -129}, "world.small .* int8 cannot hold"),
        ({"fault": 4, "real": 1e39}, "world.single .* float32 cannot hold"),
        ({"fault": 5, "whole": 2}, "world.success .* bool cannot hold"),
        ({"fault": 6, "whole": -1}, "world.bits .* uint64 cannot hold"),
        ({"fault": 7}, "observation.more.place is NaN"),
        ({"fault": 8}, "legal allows no action"),
    ],
)
def test_a_fault_names_its_world_and_with_restarts_costs_no_other(make, settings, message):
    envs, others = [make(PATH, 11, on_error=way) for way in ("raise", "restart", "raise")], np.arange(11) != 9
    for env in envs:
        env.reset(seed=0)
    for name, value in settings.items():
        for env in envs[:2]:
            env.set_attr(name, value, where=~others)
    with pytest.raises(gymbal.SimulatorError, match=f"^world 9: .*{message}"):
        envs[0].step_and_reset(forward(11))
    step, calm = (env.step(forward(11)) for env in envs[1:])
    assert step.crashed.tolist() == step.world_done.tolist() == (~others).tolist()
    assert (step.reward[others] == calm.reward[others]).all()


def test_an_index_out_of_range_is_shown_at_its_line():
    env = gymbal.make(PATH, env_kwargs={"fault": 1})
    env.reset()
    with pytest.raises(gymbal.SimulatorError) as caught:
        env.step(forward(1))
    assert f"{__file__}, line {inspect.getsourcelines(step)[1] + 3} " in str(caught.value)
    assert "\n" not in str(caught.value)


def play(env, calls=12):
    policy, seen = gymbal.random_policy(env.spec, 0), [env.reset(seed=0)]
    for _ in range(calls):
        seen.append(env.step(policy(seen[-1])))
    return list(map(fields, seen))


def test_threads_and_plain_python_give_the_steps_of_one_thread(make, monkeypatch):
    alone = play(gymbal.AutoReset(gymbal.make(PATH, 20)))
    monkeypatch.setattr(threads, "SECONDS_PER_THREAD", 1e-12)
    monkeypatch.setattr(threads, "most_threads", lambda: 3)
    np.testing.assert_equal(play(gymbal.AutoReset(make(PATH, 20))), alone)


def test_an_end_on_one_thread_gives_a_reset_step_for_the_worlds_of_all(monkeypatch):
    def second_steps():
        env = gymbal.make(PATH, env_kwargs=[{}] * 10 + [{"max_episode_steps": 4}] + [{}] * 9)
        env.reset(seed=0)
        starts = [env.step_and_reset(np.zeros((20, 2), int))[1] for _ in range(6)]
        return [start and fields(start) for start in starts]

    alone = second_steps()
    assert [start and start["valid"].nonzero()[0].tolist() for start in alone] == [
        *[None] * 3,
        [10],
        None,
        None,
    ]
    monkeypatch.setattr(threads, "SECONDS_PER_THREAD", 1e-12)
    monkeypatch.setattr(threads, "most_threads", lambda: 3)
    np.testing.assert_equal(second_steps(), alone)


def test_without_the_jit_a_simulator_can_print_under_wrappers_too():
    code = """
        import dataclasses, gymbal
        from gymbal import transforms as T
        env = gymbal.make("compiled:CartPole-v1", 2)
        pipeline = gymbal.Pipeline([T.RunningNormalize("observation")])
        env = gymbal.Transformed(gymbal.Monitor(env), pipeline, learn=True)
        env.reset(), env.step_and_reset([0, 1])
        from gymbal.compiled.worlds import CART_POLE
        gymbal.make(dataclasses.replace(CART_POLE, reset=lambda world: print(f"{world.low:.3f}"))).reset()
    """
    assert python(code, NUMBA_DISABLE_JIT="1") == "-0.050\n"


def test_numbers_that_observe_returns_must_fit_beside_info(make):
    simulator = replace(
        PATH,
        observation_space=spaces.Box(0, 255, (2,), np.uint8),
        action_space=spaces.Box(-1, 1, ()),
        reset=lambda world: None,
        step=lambda world, action: (action, 2),
        observe=lambda world: (world.steps, world.whole),
        legal=None,
    )
    env = make(simulator, env_kwargs={"whole": 255})
    env.reset()
    step = env.step([0.25])
    assert (step.observation.tolist(), step.reward[0], step.terminated[0]) == ([[1, 255]], 0.25, True)
    env.set_attr("whole", 256)
    with pytest.raises(gymbal.SimulatorError, match=r"observation .* uint8 cannot hold"):
        env.reset()


def misspell(world, out):
    world.sucess = True


def replace_array(world, out):
    out.more.x = 1


def take_two_indices(world, out):
    out.more.x[0] = world.place[0, 1]


def use_no_name(world, out):
    out.more.x[0] = nothing  # noqa: F821


@pytest.mark.parametrize(
    ("observe", "message"),
    [
        (misspell, "'sucess'; close matches: success"),
        (replace_array, "out.more.x is an array, which cannot be replaced"),
        (take_two_indices, "2 indices|too many indices"),
        (use_no_name, "'nothing' is not defined"),
    ],
)
def test_a_mistake_gets_a_short_error_with_its_line(make, observe, message):
    with pytest.raises(gymbal.GymbalError, match=message) as caught:
        make(replace(PATH, observe=observe)).reset()
    assert f"{__file__}, line {inspect.getsourcelines(observe)[1] + 1}" in str(caught.value).replace('"', "")
    assert len(getattr(caught.value, "problem", str(caught.value)).splitlines()) <= 3


def discard(world, out):
    out = np.ones(5, bool)
    out[0] = False


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": {"x": np.float16}}, "x needs a dtype"),
        ({"state": {"x": (8, 8)}}, "x needs a dtype"),
        ({"state": {"x": (int, (2, -1))}}, "each size of x"),
        ({"info": ["sucess"]}, "close matches: success"),
        ({"observe": lambda world: 0.0}, r"observe must take \(world, out\)"),
        ({"legal": discard}, "legal must write into `out`, and not assign"),
        ({"action_space": spaces.Box(0, 1)}, "legal needs a Discrete"),
        ({"turn_based": True}, "several agents"),
        ({"state": {"x": (float, (10**6, 10**6))}, "info": []}, "need about .* MiB"),
        ({"state": {"x": (float, 10**8)}, "info": []}, r"at most \d+ worlds fit"),
    ],
)
def test_a_bad_description_is_refused_before_anything_is_allocated(change, message):
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.make(replace(PATH, **change), 100_000)
