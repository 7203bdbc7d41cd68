import importlib
import os
import warnings
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal.compiled import Simulator
from gymbal.testing.compare import require_equal

pytestmark = pytest.mark.needs("mujoco")
PUSH = np.ones((4, 1), np.float32)


@pytest.fixture(scope="module")
def robot():
    return importlib.import_module("tests.compiled.robot")


def with_fault(robot, trick, **options):
    return gymbal.make(robot.PUCK, env_kwargs=[{}, {}, {"trick": trick}, {"trick": trick}], **options)


@pytest.mark.both
def test_each_world_is_what_a_model_and_data_of_its_own_give_whichever_others_move(robot):
    rng, originals = np.random.default_rng(0), [robot.Original(seed) for seed in range(6)]
    with gymbal.make(robot.PUCK, 6) as env:
        step, starting, seen = env.reset(seed=list(range(6))), np.ones(6, bool), []
        for _ in range(150):
            for world in np.flatnonzero(starting):
                originals[world].start()
            np.testing.assert_array_equal(step.observation, [each.observation() for each in originals])
            actions, moving = rng.uniform(-1, 1, (6, 1)).astype(np.float32), rng.random(6) < 0.7
            step = env.step(actions, where=moving)
            for world in np.flatnonzero(moving):
                reward, terminated = robot.step(originals[world], actions[world])
                assert (step.reward[world], step.terminated[world]) == (np.float32(reward), terminated)
            seen.append(step.observation)
            starting = step.world_done
            step = env.reset(where=starting)
    varies = np.ptp(seen, axis=(0, 1)) > 0
    assert varies.tolist() == [True] * 9 + [False, True]  # nothing computes qfrc_inverse


def test_set_attr_gives_one_world_a_mass_that_lasts_and_constants_to_match(robot):
    original = robot.Original(1, draws=False)
    original.model.body_mass[1] = 7.0
    with gymbal.make(robot.PUCK, 2, env_kwargs={"draws": False}) as env:
        env.set_attr("model.body_mass", original.model.body_mass, where=[False, True])
        masses = [each[1] for each in env.get_attr("model.body_subtreemass")]
        assert masses == [robot.MODEL.body_mass[1], 7.0]
        env.reset(seed=[1, 1])
        original.start()
        for _ in range(5):
            step = env.step(PUSH[:2])
            robot.step(original, PUSH[0])
        np.testing.assert_array_equal(step.observation[1], original.observation())
        assert step.observation[0, 10] == robot.MODEL.body_mass.sum()
        np.testing.assert_array_equal(env.get_attr("data.qvel")[1], original.data.qvel)
        assert env.get_attr("model.opt.timestep") == [0.002, 0.002]
        with pytest.raises(gymbal.UsageError, match=r"close matches: data\.qpos"):
            env.get_attr("data.qposs")
        with pytest.raises(gymbal.UsageError, match="with 'dof_damping' in model_fields"):
            env.set_attr("model.dof_damping", [1.0, 1.0])
        with pytest.raises(gymbal.UsageError, match="shape"):
            env.set_attr("model.body_mass", [1.0])


@pytest.mark.parametrize(
    ("trick", "message"),
    [
        ("EXPLODE", "huge value in QACC at DOF 0"),
        ("BAD_CONTROL", "huge value in CTRL"),
        ("SHARED_FIELD", "needs 'dof_damping' in the simulator's model_fields"),
        ("ENGINE_ERROR", "MuJoCo failed: .*simple"),
        ("OUT_OF_RANGE", "IndexError"),
    ],
)
def test_a_failure_names_the_first_world_at_fault_and_prints_nothing(robot, trick, message, capfd):
    with with_fault(robot, getattr(robot, trick)) as env:
        auto = gymbal.AutoReset(env)
        auto.reset(seed=0)
        auto.step(PUSH), auto.step(PUSH)
        with pytest.raises(gymbal.SimulatorError, match=f"world 2: .*{message}"):
            auto.step(PUSH)
    assert capfd.readouterr() == ("", "")
    assert not os.listdir()


def test_a_change_to_a_shared_field_at_an_episodes_end_fails_one_reset(robot):
    settings = {"trick": robot.LATE_WRITE, "max_episode_steps": 3}
    with gymbal.make(robot.PUCK, env_kwargs=settings) as env:
        start = env.reset(seed=0)
        assert [env.step(PUSH[:1]).world_done[0] for _ in range(3)] == [False, False, True]
        with pytest.raises(gymbal.SimulatorError, match="needs 'dof_damping'"):
            env.reset()
        require_equal(env.reset(seed=0), start, "the change is taken back")


@pytest.mark.parametrize("limit", [3, 30])
def test_a_world_that_has_changed_a_shared_field_can_be_restarted(robot, limit):
    settings = {"trick": robot.LATE_WRITE, "max_episode_steps": limit}
    with gymbal.AutoReset(gymbal.make(robot.PUCK, env_kwargs=settings, on_error="restart")) as env:
        env.reset(seed=0)
        for _ in range(5):
            now = env.step(PUSH[:1])
    assert now.observation[0, 3] == pytest.approx(0.02 if limit == 3 else 0.01)  # the time


def test_a_world_that_diverges_is_restarted_and_the_others_go_on(robot):
    with with_fault(robot, robot.EXPLODE, on_error="restart") as env, with_fault(robot, robot.NONE) as calm:
        env, calm, crashes = gymbal.AutoReset(env), gymbal.AutoReset(calm), []
        env.reset(seed=0), calm.reset(seed=0)
        with warnings.catch_warnings(action="ignore"):
            for _ in range(7):
                now, expected = env.step(PUSH), calm.step(PUSH)
                np.testing.assert_array_equal(now.observation[:2], expected.observation[:2])
                crashes.append(now.crashed.tolist())
    assert crashes == [[False, False, count % 3 == 2, count % 3 == 2] for count in range(7)]


def test_a_branch_takes_its_worlds_masses_along_and_another_model_is_refused(robot):
    with gymbal.make(robot.PUCK, 4) as env, gymbal.make(robot.PUCK, 2) as small:
        env.reset(seed=0)
        env.step(PUSH)
        saved = env.snapshot()
        small.restore(saved, worlds=[3, 3])
        for _ in range(10):
            np.testing.assert_array_equal(
                small.step(PUSH[:2]).observation, env.step(PUSH).observation[[3, 3]]
            )
    other = replace(robot.PUCK)
    other.model.dof_armature[0] = 0.5
    with gymbal.make([robot.PUCK, other]) as env:
        env.reset(seed=0)
        mixed = env.snapshot()
        env.reset(seed=1)
        before = env.get_attr("data.qpos")
        with pytest.raises(gymbal.UsageError, match="another MuJoCo model"):
            env.restore(mixed, worlds=[0, 0])
        np.testing.assert_array_equal(env.get_attr("data.qpos"), before)


def test_a_worker_needs_no_file_and_gives_the_same_steps_also_from_a_snapshot(robot, tmp_path):
    (tmp_path / "puck.xml").write_text(robot.XML)
    simulator = replace(robot.PUCK, model=tmp_path / "puck.xml")
    (tmp_path / "puck.xml").unlink()
    with gymbal.make(simulator, 4, workers=1) as away, gymbal.make(robot.PUCK, 4) as here:
        require_equal(
            *((env.reset(seed=0), env.step(PUSH)) for env in (away, here)), "a worker changes nothing"
        )
        here.reset(seed=1)
        away.restore(here.snapshot())
        require_equal(away.step(PUSH), here.step(PUSH), "a snapshot is independent of the engine")


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_steps_without_its_parents_threads(robot):
    with gymbal.make(robot.PUCK, 4) as env:
        env.reset(seed=0)
        reader, writer = os.pipe()
        if not (child := os.fork()):
            try:
                os.write(writer, env.step(PUSH).observation.tobytes())
                env.close()
            finally:
                os._exit(0)
        os.close(writer)
        with open(reader, "rb") as pipe:
            assert pipe.read() == env.step(PUSH).observation.tobytes()
        os.waitpid(child, 0)


def test_each_world_is_drawn_as_it_is_from_the_chosen_camera(robot):
    small = {"width": 40, "height": 40}
    with gymbal.make(robot.PUCK, env_kwargs=[small, small, small | {"camera_name": "sky"}]) as env:
        env.reset(seed=0)
        for world, x in enumerate([-0.2, 0.2]):
            env.set_attr("data.qpos", [x, 0.0], where=np.arange(3) == world)
        frames = [env.render(world).astype(int) for world in (0, 2, 1)]
    left, sky, right = (np.nonzero(frame[..., 0] > frame[..., 1] + 50)[1] for frame in frames)
    pixels = 20 * 0.2 / 0.95 / np.tan(np.radians(45 / 2))
    assert (left.mean(), right.mean()) == pytest.approx((19.5 - pixels, 19.5 + pixels), abs=1)
    assert not len(sky)


def test_a_users_render_gets_all_that_follows_from_its_world_and_nothing_from_another(robot):
    def look(world):
        data, force = world.data, np.zeros(6)
        robot.mujoco.mj_contactForce(world.model, data, 0, force)
        fields = data.sensordata, data.cvel, data.cfrc_ext, data.subtree_linvel, data.geom_xpos, force
        shared = world.model.geom_rgba, data.qfrc_inverse
        return [np.array(each) for each in (*fields, world.model.body_mass, *shared, world.steps)]

    def render(world):
        drawn.append(look(world))
        world.model.geom_rgba[:] = world.data.qfrc_inverse[:] = 0.5
        return np.zeros((2, 2, 3), np.uint8)

    original, drawn = robot.Original(1), []
    original.start()
    robot.step(original, PUSH[0])
    original.model.geom_pos[0, 2] = 0.01
    robot.mujoco.mj_setConst(original.model, robot.mujoco.MjData(original.model))
    for compute in ("mj_forward", "mj_rnePostConstraint", "mj_subtreeVel"):
        getattr(robot.mujoco, compute)(original.model, original.data)
    with gymbal.make(replace(robot.PUCK, render=render), 2) as env:
        env.reset(seed=[0, 1])
        env.step(PUSH[:2])
        env.set_attr("model.geom_pos", original.model.geom_pos, where=[False, True])
        env.render(0), env.render(1)
    assert all(each.any() for each in drawn[1][:6])
    np.testing.assert_equal(drawn[1], look(original))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "bad.xml"}, "unrecognized attribute: 'sise'"),
        ({"model": "sleepy.xml"}, "the flag 'sleep'"),
        ({"model": 3}, "path or a mujoco.MjModel"),
        ({"model": "\n<mujoco/>"}, "from_xml_string"),
        ({"model": None}, "need a model"),
        ({"model_fields": ["body_mas"]}, "close matches: body_mass"),
        ({"model_fields": ["gravity"]}, r"close matches: opt\.gravity"),
        ({"model_fields": "body_mass"}, "a list of names"),
        ({"model_fields": ["body_subtreemass"]}, "derives body_subtreemass"),
        ({"model_fields": ["body_parentid"]}, "structure"),
        ({"state": {"data": float}}, "cannot name an attribute"),
        ({"camera": "abov"}, "close matches: above"),
    ],
)
def test_a_wrong_simulator_is_refused(robot, tmp_path, changes, message):
    (tmp_path / "bad.xml").write_text(robot.XML.replace('<geom size="0.05"', '<geom sise="0.05"'))
    (tmp_path / "sleepy.xml").write_text('<mujoco><option><flag sleep="enable"/></option></mujoco>')
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.make(replace(robot.PUCK, **changes))


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda world: world.data.site_xpoz[0, 0], "close matches: site_xpos"),
        (lambda world: world.model.opt.gravty[2], "close matches: gravity"),
        (lambda world: world.data.body("puck").xpos[0], r"model\.body\(NAME\)\.id"),
        (lambda world: world.data.contact[0], "read cfrc_ext"),
    ],
)
def test_a_field_that_is_not_there_is_refused_with_the_way_out_and_the_line(robot, read, message):
    wrong = replace(robot.PUCK, step=lambda world, action: (read(world), False))
    with pytest.raises(gymbal.UsageError, match=f"(?s){message}.*line {read.__code__.co_firstlineno}"):
        gymbal.make(wrong)


def test_a_simulator_without_a_model_may_have_fields_named_like_methods_or_random(robot):
    gymbal.make(robot.PUCK).close()
    plain = Simulator(
        observation_space=spaces.Box(0, 9, (3,)),
        action_space=spaces.Discrete(2),
        state=[],
        parameters={"forward": 3.0, "random": 16.0, "shuffle": 5.0},
        reset=lambda world: None,
        step=lambda world, action: (0.0, False),
        observe=lambda world: (world.forward, np.sqrt(world.random), world.shuffle),
    )
    assert gymbal.make(plain).reset().observation.tolist() == [[3, 4, 5]]


@pytest.mark.needs("rsl-rl-lib")
def test_the_example_trains_and_scores_its_robot(monkeypatch):
    example = importlib.import_module("examples.crawler")
    monkeypatch.setattr(example, "WORLDS", 8)
    assert abs(example.main(iterations=1, episodes=2)) < 1  # metres, which an untrained robot does not cover


def test_a_layout_that_does_not_fit_the_installed_mujoco_is_refused(robot):
    from gymbal.compiled.mujoco import library

    declared = library.structs.STRUCTS["mjModel"]
    library.check_layout(robot.MODEL, library.layout_of(declared))
    without_one = [each for each in declared.fields if each.name != "body_pos"]
    with pytest.raises(gymbal.UsageError, match=r"cannot use MuJoCo .*MjModel\.body_quat is not where"):
        library.check_layout(robot.MODEL, library.layout_of(replace(declared, fields=tuple(without_one))))
