"""A Record or a Video that nobody closes."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import gymbal
from tests.toys import ROOT, counters, frames, zeros

pytestmark = pytest.mark.slow

PROGRAM = """
import multiprocessing, os, signal, sys, threading
import gymbal
from gymbal.testing import Counter

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it

def build():
    env = gymbal.Record(gymbal.make(Counter), "set", format=os.environ["FORMAT"], flush_seconds=1e9)
    return gymbal.Video(env, "films")

def play(env, steps=17):
    global kept
    kept = env
    env.reset()
    for _ in range(steps):
        if env.step([0]).world_done.all():
            env.reset()

def in_child(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    child.join()
"""
ENDINGS = {
    "the last line": ("play(build())", 0),
    "an exception": ("play(build()); 1 / 0", 1),
    "sys.exit": ("play(build()); sys.exit(3)", 3),
    "Ctrl-C": ("play(build()); signal.raise_signal(signal.SIGINT)", -signal.SIGINT),
    "SIGTERM": ("play(build()); signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
    "SIGTERM within a flush": (
        """
        play(build())
        replace = os.replace
        os.replace = lambda *paths: (replace(*paths), signal.raise_signal(signal.SIGTERM))
        kept.env.flush()
        """,
        -signal.SIGTERM,
    ),
    "the program's own handler": (
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)); play(build()); signal.raise_signal(15)",
        7,
    ),
    "a thread": ("threading.Thread(target=lambda: play(build())).start()", 0),
    "a child of multiprocessing": ("in_child(lambda: play(build()))", 0),
    "a child that was handed it": ("env = build(); in_child(lambda: play(env))", 0),
    "a worker": ("play(gymbal.make(build, workers=1))", 0),
    "a fork that exits first": (
        """
        with build() as env:
            play(env, 16)
            if not os.fork():
                sys.exit()
            os.wait()
            env.step([0])
        """,
        0,
    ),
}


def run(code, format="lerobot"):
    return subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PROGRAM + textwrap.dedent(code)],
        env=os.environ | {"FORMAT": format, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("ending", ENDINGS)
def test_however_the_program_ends_the_dataset_is_whole_and_the_videos_play(ending):
    code, status = ENDINGS[ending]
    done = run(code)
    assert done.returncode == status, done.stderr
    assert [episode["observation"][0, 0] for episode in gymbal.read_episodes("set")] == [
        0,
        100,
        200,
        300,
        400,
    ]
    assert gymbal.load_stats("set")["observation"].keys() >= {"q01", "mean"}
    assert len(frames("films/world-0-episode-5-unfinished.mp4")) == 3


@pytest.mark.parametrize("format", ["lerobot", "minari"])
def test_a_demonstration_is_kept_though_the_first_flush_is_at_the_exit(format):
    assert run("play(build(), 2)", format).stderr == ""
    assert [len(episode["action"]) for episode in gymbal.read_episodes("set")] == [2]


def test_a_forked_child_may_not_step_what_its_parent_has_begun():
    assert "used by the process that forked" in run("play(build()); in_child(lambda: kept.step([0]))").stderr
    assert len(list(gymbal.read_episodes("set"))) == 5


def test_one_that_is_collected_is_whole_and_gives_the_signals_back():
    gc.collect()
    before = signal.getsignal(signal.SIGTERM)
    gymbal.evaluate(gymbal.Record(counters(2), "set", flush_seconds=1e9), zeros, 5)
    gc.collect()
    assert len(list(gymbal.read_episodes("set"))) == 5
    assert signal.getsignal(signal.SIGTERM) == before
    assert sorted(path.name for path in Path("set").iterdir()) == ["data", "meta"]
