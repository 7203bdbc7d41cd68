import importlib
import inspect
import os
import signal
from pathlib import Path

import pytest

from tests.toys import ROOT, python

pytestmark = pytest.mark.needs("torch")


def test_ppo_solves_cart_pole():
    assert importlib.import_module("examples.ppo").main() >= 475


def test_ppo_bootstraps_a_time_out_and_cuts_the_trace_at_any_end():
    import torch

    ppo = importlib.import_module("examples.ppo")
    ones = torch.ones(2, 3)
    terminated = torch.tensor([[False, True, False], [True] * 3])
    ended = torch.tensor([[True, True, False], [True] * 3])
    first = ppo.advantages(ones, 0 * ones, 10 * ones, terminated, ended)[0]
    assert first.tolist() == pytest.approx([1 + 0.99 * 10, 1, 1 + 0.99 * 10 + 0.99 * 0.95])


@pytest.mark.needs("gym-pusht")
def test_pusht_goes_from_demonstrations_to_a_graph_with_the_same_actions():
    results = importlib.import_module("examples.pusht").main("out", 4, updates=100, trials=2, steps=200)
    assert results["script"] > 0.5
    assert results["gap"] < 1e-5 * 512


@pytest.mark.needs("gym-pusht")
def test_pusht_from_pixels_goes_from_demonstrations_to_a_graph_of_raw_pictures():
    import onnxruntime

    example = importlib.import_module("examples.pusht_pixels")
    example.main("out", demonstrations=2, updates=3, trials=2, steps=12)
    inputs = {each.name: each.shape for each in onnxruntime.InferenceSession("out/robot.onnx").get_inputs()}
    assert inputs[example.PIXELS] == ["batch", 64, 64, 3]
    assert example.BLOCK not in inputs


@pytest.mark.needs("sb3-contrib")
def test_the_manuals_compiled_game_trains_through_sb3():
    example = importlib.import_module("examples.compiled_plates")
    source = inspect.getsource(example)
    game = source[source.index("import numpy") : source.index("\n\ndef main")]
    assert game in (ROOT / "docs/reference/compiled.md").read_text()
    assert 0 < example.main(steps=1, episodes=256) < 0.5


def test_mppi_swings_the_pendulum_up():
    score, random = importlib.import_module("examples.plan").main(episodes=1)
    assert random < -800 < -400 < score


SMALL = {"updates": 4, "horizon": 16, "episodes": 1}


def kill_resume_twice():
    """Kill two runs in a row: between the two files of a checkpoint, and before the old one is removed."""
    resume, replace = importlib.import_module("examples.resume"), os.replace
    importlib.import_module("torch._dynamo")  # once, and not in each run's Adam

    def run(update, is_replaced):
        def dying(old, new):
            is_due = Path(new).name == "learner.safetensors" and any(Path().rglob(f"env-{update}.*"))
            if is_replaced or not is_due:
                replace(old, new)
            if is_due:
                os.kill(os.getpid(), signal.SIGKILL)

        os.replace = dying
        resume.main(**SMALL)

    for moment in (2, False), (3, True):
        if not (child := os.fork()):
            run(*moment)
            os._exit(0)
        print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


@pytest.mark.posix
@pytest.mark.needs("mujoco")
def test_ppo_that_is_killed_and_started_again_ends_with_the_same_weights(capsys):
    resume = importlib.import_module("examples.resume")
    never_stopped = resume.main(**SMALL)
    Path("out").rename("never_stopped")
    printed = python("from tests.test_examples import kill_resume_twice; kill_resume_twice()")
    assert printed.count(f"status {-signal.SIGKILL}") == 2
    assert resume.main(**SMALL) == never_stopped
    assert "resumed after update 3 of 4" in capsys.readouterr().out
    assert sorted(os.listdir("out/resume/seed-0")) == ["env-4.safetensors", "learner.safetensors"]


@pytest.mark.needs("gymnax", "optax")
def test_jax_ppo_solves_cart_pole_for_two_seeds_under_one_vmap():
    assert min(importlib.import_module("examples.jax_ppo").main(seeds=2)) >= 475


@pytest.mark.needs("optax")
def test_jax_ppo_learns_through_a_callback():
    assert importlib.import_module("examples.jax_ppo").main("compiled:CartPole-v1", updates=5)[0] > 100
