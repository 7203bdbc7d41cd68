import math
import shutil
from fractions import Fraction

import av
import numpy as np
import pytest

import gymbal
from gymbal.testing import Counter, conformance
from tests.toys import counters, frames, python, zeros


def greys(folder):
    """Each file's frames, as the Counter's steps that they show."""
    return {path.name: [round(frame.mean() / 10) for frame in frames(path)] for path in folder.iterdir()}


def test_it_conforms(tmp_path):
    conformance(lambda: gymbal.Video(counters(3, 4), tmp_path, worlds=[0, 1]))


@pytest.mark.parametrize("workers", [0, 2])
def test_each_episode_of_world_0_is_a_file_of_its_own_frames(tmp_path, workers):
    with gymbal.AutoReset(gymbal.Video(counters(3, 2, workers=workers), tmp_path)) as env:
        env.reset()
        for _ in range(6):
            env.step([0, 0])
    assert greys(tmp_path) == {f"world-0-episode-{episode}.mp4": [0, 1, 2, 3] for episode in (0, 1)}


def test_which_worlds_and_how_often_are_options(tmp_path):
    with gymbal.Video(counters(3, 2), tmp_path, worlds=[1], every=2) as env:
        gymbal.evaluate(env, zeros, 8)
    assert greys(tmp_path) == {f"world-1-episode-{episode}.mp4": [0, 1, 2] for episode in (0, 2)}


def test_it_passes_the_quick_step_on_while_it_films_nothing(tmp_path, monkeypatch):
    with gymbal.AutoReset(gymbal.Video(inner := counters(2, 3), tmp_path, every=3)) as env:
        env.reset()
        calls, quick = [], inner.step_and_reset
        monkeypatch.setattr(inner, "step_and_reset", lambda *a, **k: calls.append(1) or quick(*a, **k))
        for _ in range(8):
            env.step([0, 0])
    assert len(calls) == 4
    assert greys(tmp_path) == {f"world-0-episode-{episode}.mp4": [0, 1, 2] for episode in (0, 3)}


def test_an_episode_that_is_cut_short_is_kept_and_no_file_is_replaced(tmp_path):
    for length in (2, 3, 9):
        with gymbal.Video(counters(length), tmp_path) as env:
            env.reset()
            for _ in range(4):
                env.step([0])
    assert greys(tmp_path) == {
        "world-0-episode-0.mp4": [0, 1, 2],
        "world-0-episode-0.2.mp4": [0, 1, 2, 3],
        "world-0-episode-0-unfinished.mp4": [0, 1, 2, 3, 4],
    }


def test_odd_sizes_and_odd_folder_names_work(tmp_path):
    class Odd(Counter):
        def render(self):
            return np.zeros((33, 17, 3), np.uint8)

    with gymbal.Video(gymbal.make(Odd), "pipe:1 %d é") as env:
        gymbal.evaluate(env, zeros, 1)
    assert np.shape(frames(tmp_path / "pipe:1 %d é" / "world-0-episode-0.mp4")) == (4, 34, 18, 3)


@pytest.mark.parametrize("options", [{"worlds": [2]}, {"worlds": 1}, {"every": 0}, {"fps": 0}])
def test_a_bad_option_is_refused(tmp_path, options):
    with pytest.raises(gymbal.UsageError, match=next(iter(options)).rstrip("s")):
        gymbal.Video(counters(3, 3), tmp_path, **options)


@pytest.mark.parametrize("folder", [None, "x" * 300, "a\0b"])
def test_a_bad_folder_is_refused(folder):
    with pytest.raises(gymbal.UsageError, match=r"folder must be a path|cannot make the folder"):
        gymbal.Video(counters(3), folder)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with gymbal.Video(counters(2), "~/films") as env:
        gymbal.evaluate(env, zeros, 1)
    assert greys(tmp_path / "home" / "films") == {"world-0-episode-0.mp4": [0, 1, 2]}


def test_removing_the_folder_loses_only_what_was_in_it(tmp_path):
    with gymbal.AutoReset(gymbal.Video(counters(2), "films")) as env:
        env.reset()
        env.step([0])
        shutil.rmtree("films")
        for _ in range(3):
            env.step([0])
    assert greys(tmp_path / "films") == {"world-0-episode-1.mp4": [0, 1, 2]}


def test_a_folder_that_cannot_be_made_again_is_named(tmp_path):
    with gymbal.Video(counters(2), "films") as env:
        (tmp_path / "films").rmdir()
        (tmp_path / "films").touch()
        with pytest.raises(gymbal.GymbalError, match=r"cannot write a video.*films"):
            gymbal.evaluate(env, zeros, 1)


@pytest.mark.parametrize(
    ("said", "rate"), [(12, 12), (125 / 3, Fraction(125, 3)), (0, 30), (-5, 30), (math.nan, 30), ("fast", 30)]
)
def test_the_rate_is_the_simulators_if_that_is_usable(said, rate):
    simulator = Counter()
    simulator.metadata = {**simulator.metadata, "render_fps": said}
    with gymbal.Video(gymbal.make(simulator), ".") as env:
        gymbal.evaluate(env, zeros, 1)
    with av.open("world-0-episode-0.mp4") as film:
        assert film.streams.video[0].average_rate == rate


@pytest.mark.slow
def test_memory_stays_flat():
    code = """
        import numpy as np, psutil, gymbal
        from gymbal.testing import Counter

        class Large(Counter):
            def render(self):
                sizes.append(psutil.Process().memory_info().rss)
                return np.full((240, 320, 3), self.steps % 256, np.uint8)

        sizes = []
        with gymbal.Video(gymbal.make(Large), "films") as env:
            gymbal.evaluate(env, lambda step: [0], 201)
            env.set_attr("length", 4999)
            gymbal.evaluate(env, lambda step: [0], 1)
        print(len(sizes), max(sizes) - sizes[4])
    """
    count, growth = map(int, python(code).split())
    assert count == 201 * 4 + 5000
    assert growth < 50e6


def test_a_restore_films_no_jump_and_no_episode_twice(tmp_path):
    with gymbal.AutoReset(gymbal.Video(counters(3), tmp_path)) as env:
        env.reset()
        at_start = env.snapshot()
        env.step([0])
        midway = env.snapshot()
        for saved, steps in ((at_start, 3), (midway, 5), (at_start, 6)):
            env.restore(saved)
            for _ in range(steps):
                env.step([0])
    whole = {f"world-0-episode-{episode}.mp4": [0, 1, 2, 3] for episode in (0, 1)}
    assert greys(tmp_path) == whole | {"world-0-episode-0-unfinished.mp4": [0, 1]}
