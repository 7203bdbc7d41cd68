"""What an engine does with a failure under `on_error="raise"`, wherever its workers run."""

import pytest

import gymbal
from tests.engines.runs import NESTED
from tests.engines.scripted import crash, freeze
from tests.engines.traps import ArmedCounter, arm, not_a_number, raise_error, too_wide
from tests.toys import Relay, TwoCalls, frames

pytestmark = pytest.mark.usefixtures("schedule")


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(
    ("workers", "fault", "problem"),
    [
        (0, raise_error, "the arm fell off"),
        (0, not_a_number, r"observation\[0\] is NaN"),
        (0, too_wide, r"has shape \(4,\), but its space says \(1,\)"),
        (2, not_a_number, r"observation\[0\] is NaN"),
        (2, too_wide, r"has shape \(4,\), but its space says \(1,\)"),
        (2, crash, "killed"),
    ],
)
def test_a_failure_gives_the_seed_and_the_steps_that_replay_it(workers, fault, problem, is_fused):
    with gymbal.make(ArmedCounter, 4, workers=workers) as env:
        outer = gymbal.AutoReset(env if is_fused else TwoCalls(env))
        outer.reset(seed=[5, 6, 7, 8])
        for _ in range(4):  # past the end of an episode
            outer.step([0] * 4)
        arm(env, 3, "step", fault)
        with pytest.raises(
            gymbal.SimulatorError, match=rf"world 3: .*{problem}.* step 5 from seed 8"
        ) as caught:
            outer.step([0] * 4)
    assert (caught.value.world, caught.value.seed, caught.value.steps) == (3, 8, 4)


@pytest.mark.parametrize(("workers", "fault"), [(0, raise_error), (2, crash)])
def test_a_film_plays_as_soon_as_an_error_has_cut_it_short(workers, fault, tmp_path):
    with gymbal.Video(gymbal.make(ArmedCounter, 2, workers=workers), tmp_path / "films") as env:
        env.reset()
        env.step([0, 0])
        arm(env, 1, "step", fault)
        with pytest.raises(gymbal.SimulatorError):
            env.step([0, 0])
        assert [len(frames(path)) for path in (tmp_path / "films").iterdir()] == [2]


@pytest.mark.parametrize(
    ("fault", "problem"),
    [(raise_error, "fell off"), (crash, "killed"), (freeze, "no answer within the timeout of 2 s")],
)
@pytest.mark.parametrize("wait_for", [None, 1])
def test_a_failure_in_a_process_of_an_actor_names_its_world_and_a_full_reset_recovers(
    fault, problem, wait_for
):
    with gymbal.make(ArmedCounter, 8, timeout=2, wait_for=wait_for, **NESTED) as env:
        env.reset(seed=list(range(8)))
        env.step([0] * 8)
        arm(env, 7, "step", fault)
        with pytest.raises(gymbal.SimulatorError, match=f"world 7: .*{problem}.* step 2 from seed 7"):
            env.step_and_reset([0] * 8)
        env.reset()
        assert (
            env.step([0] * 8).observation.ravel().tolist()
            == [101] * 6 + [101 if fault is raise_error else 1] * 2
        )


def test_an_actor_that_stops_answering_is_lost_soon_after_the_timeout(schedule):
    with gymbal.make(ArmedCounter, 4, timeout=2, **NESTED) as env:
        env.reset()
        env.step([0] * 4)
        schedule.workers[1].is_held = True
        with pytest.raises(
            gymbal.SimulatorError, match="worlds 2 to 3 gave no answer within the timeout of 7 s"
        ):
            env.step([0] * 4)
        assert env.reset().first.all()


@pytest.mark.parametrize(
    "options", [{}, {"workers": 1}, {"workers": 2}, {"workers": 2, "on_error": "restart"}]
)
def test_a_reset_that_is_refused_within_step_and_reset_leaves_the_batch_refusing(options):
    class Picky(Relay):
        def reset(self, *, seed=None, where=None, options=None):
            if options:
                raise gymbal.UsageError("it takes no options")
            return super().reset(where=where)

    with gymbal.make(Picky, 2, **options) as env:
        env.reset()
        for _ in range(4):
            env.step([0] * 4)
        with pytest.raises(gymbal.GymbalError, match="takes no options"):
            env.step_and_reset([0] * 4, options={"level": 1})
        with pytest.raises(gymbal.UsageError, match="reset of all worlds"):
            env.step([0] * 4)
        assert env.reset().first[::2].all()
