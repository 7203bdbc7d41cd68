"""A fuzzer of the readers of snapshots and pipelines. pytest does not collect it.

    python -m tests.fuzz --seconds 120 --seed 0

It damages good files: their bytes, their safetensors header, and above all their JSON, whose checksum it then
renews. A file must give a FormatError, or load. One that loads must work or give a GymbalError, and a restore
that is refused must leave the env as it was. A file decides every value in a simulator, so what happens after
a restore that succeeded is not judged.

File N depends only on the seed and N, so `--first N --files 1` tries it again, and prints its traceback.
"""

import argparse
import contextlib
import faulthandler
import hashlib
import io
import itertools
import json
import random
import resource
import signal
import struct
import sys
import time
import traceback
import warnings
import zlib
from collections import Counter
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import gymnasium
import numpy as np
import safetensors.numpy
from gymnasium.spaces import Box, Discrete, Text
from gymnasium.wrappers.vector import ClipReward

import gymbal
from gymbal import transforms as T
from gymbal._utils.files import read_tensors
from gymbal.cli.show import show
from gymbal.testing import Nim, Respawn
from gymbal.transforms.registry import KINDS
from tests import stacks
from tests.snapshots import digest
from tests.state import test_values, test_version_1
from tests.transforms import catalog, test_lerobot

MOST_BYTES, MOST_SECONDS = 2**32, 5
"""The address space of the process, and the processor time for one file."""

NUMBERS = [0, 1, -1, 2, 3, 7, 255, 1000, -1000, 2**31, 10**10, 2**63, -(2**63) - 1, 10**400]
NUMBERS += [0.5, -0.0, 1e-320, 1e308, float("nan"), float("inf")]
TEXTS = ["", "x", "a.b", "__class__", "\0", "\ud800", "os:system", "x" * 10_000]
DTYPES = ["|b1", "|u1", "<i4", "<i8", "<u8", "<f2", "<f4", ">f8", "<c8", "<U2", "|S0", "|V8", "<M8[s]", "|O"]
DTYPES += ["text", "(9999999,9)f4", "[('a', '|O')]", "[('a', '<f4', (2,))]"]
OTHERS = [None, True, False, [], {}, [[]], [None], [0], {"": 0}, [10**5] * 2, [0] * 100]
DEEP = "<deep>"
"""It stands for a nest that `json` could not write."""


class TooSlow(BaseException):
    pass


# Damage


def damage(rng, good):
    """The bytes of a damaged copy of the file `good`."""
    choice = rng.random()
    if choice < 0.06:
        return damage_bytes(rng, good.read_bytes())
    if good.suffix == ".json":
        return damage_json(rng, good.read_text()).encode()
    if choice < 0.14:
        content = good.read_bytes()
        end = 8 + struct.unpack("<Q", content[:8])[0]
        header = damage_json(rng, json.dumps(json.loads(content[8:end]), sort_keys=True)).encode()
        return struct.pack("<Q", len(header)) + header + content[end:]
    tensors, metadata = read_tensors(good)
    if choice < 0.26 and tensors:
        name = rng.choice(sorted(tensors))
        tensors[name] = damage_array(rng, tensors[name])
    elif "recipe" in metadata:
        metadata["recipe"] = damage_json(rng, metadata["recipe"])
    else:
        text = damage_json(rng, zlib.decompress(tensors["tree"]))
        tensors["tree"] = np.frombuffer(zlib.compress(text.encode(), 1), np.uint8)
    if "sha256" in metadata:
        metadata["sha256"] = hashlib.sha256(
            tensors["tree"].tobytes() + tensors["arrays"].tobytes()
        ).hexdigest()
    return safetensors.numpy.save(tensors, metadata)


def damage_bytes(rng, content):
    at, size = rng.randrange(len(content) + 1), rng.choice([1, 1, 4, 64])
    patch = rng.choice([rng.randbytes(size), bytes(size), b"\xff" * size])
    rest = rng.choice([patch + content[at + size :]] * 4 + [b"", content[at + size :], patch + content[at:]])
    return content[:at] + rest


def damage_array(rng, array):
    flat = array.ravel()
    changes = [
        lambda: array.astype(rng.choice(["?", "u1", "i4", "i8", "u8", "f2", "f4", "f8", "c8"])),
        lambda: rng.choice([flat, flat[:0], flat[1:], array[None], array.T, flat.repeat(2), flat.sum()]),
        lambda: np.full_like(array, np.float64(rng.choice([0, -1, 1e10, 1e308, np.nan, np.inf]))),
        lambda: np.frombuffer(
            damage_bytes(rng, flat.tobytes()).ljust(flat.nbytes, b"\0"), array.dtype, array.size
        ).reshape(array.shape),
    ]
    return np.array(rng.choice(changes)(), order="C")


def damage_json(rng, text):
    top = [json.loads(text)]
    for _ in range(rng.choice([1] * 8 + [2, 3])):
        places = list(places_in(top))
        numbers = [(each, at) for each, at in places if type(each[at]) in (int, float)]
        holder, key = rng.choice([rng.choice(places), rng.choice(numbers or places), descend(rng, top)])
        choice = rng.random()
        if choice < 0.12 and holder is not top:
            del holder[key]
        elif choice < 0.2 and isinstance(holder, dict):
            names = [name for _, name in places if isinstance(name, str)]
            holder[rng.choice(rng.choice([names, TEXTS]))] = copied(holder[key])
        elif choice < 0.2 and holder is not top:
            holder.insert(key, copied(holder[key]))
        else:
            holder[key] = copied(replacement(rng, holder[key], [each[at] for each, at in places]))
    depth = rng.choice([30, 300, 900, 100_000])
    return json.dumps(top[0]).replace(f'"{DEEP}"', "[" * depth + "]" * depth)


def replacement(rng, old, values):
    """A value in place of `old`. Another of the file's own makes wrong references, and so cycles."""
    choice = rng.random()
    if choice < 0.3:
        return rng.choice([each for each in values if type(each) is type(old)])
    if choice < 0.75 and isinstance(old, int | float):
        return rng.choice([*NUMBERS, old + 1, old - 1, -old])
    if choice < 0.75 and isinstance(old, str):
        return rng.choice(DTYPES if old.startswith(("<", "|")) else TEXTS)
    return rng.choice(rng.choice([NUMBERS, TEXTS, OTHERS, OTHERS, values, [[old], [old, old], DEEP]]))


def places_in(holder):
    """Each list or dict in a tree, with each of its keys."""
    for key in keys_of(holder):
        yield holder, key
        yield from places_in(holder[key])


def descend(rng, holder):
    """One such place, more likely near the top, where a tree has few."""
    key = 0
    while keys_of(holder[key]) and rng.random() < 0.88:
        holder, key = holder[key], rng.choice(keys_of(holder[key]))
    return holder, key


def keys_of(value):
    return list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()


def copied(value):
    return json.loads(json.dumps(value))


# Pipelines


class PipelineFile:
    """A good file of a pipeline, with spaces and an episode that suit it."""

    load = staticmethod(gymbal.Pipeline.load)

    def __init__(self, path, spaces):
        self.path, self.spaces = path, spaces
        numeric = {key: space for key, space in spaces.items() if not isinstance(space, Text)}
        self.episode = {key: np.nan_to_num(x) for key, x in catalog.draw(numeric, (3,)).items()}
        self.episode |= {key: np.array(stacks.WORDS[:3], object) for key in spaces.keys() - numeric.keys()}
        self.episode["agent"] = np.zeros(3, int)

    def use(self, pipeline, rng):
        episode, frame = self.episode, {key: x[0] for key, x in self.episode.items()}
        calls = [
            lambda: pipeline.bind(self.spaces),
            lambda: pipeline.inverse(pipeline(episode), episode),
            lambda: (stream := pipeline.stream(seed=0)).inverse(stream(frame) | stream(frame)),
            lambda: pipeline.replay(episode, seed=0, training=True),
            lambda: pipeline.update(episode, episode=True),
            lambda: pipeline.merge(pipeline),
            lambda: pipeline.rotations(),
        ]
        for call in calls[rng.random() < 0.3 :]:
            with refusals():
                call()


class ProcessorFile(PipelineFile):
    """A good preprocessor of LeRobot's. A damaged one takes its place in the checkpoint beside it."""

    def __init__(self, folder):
        rename = {"registry_name": "rename_observations_processor", "config": {"rename_map": {"a": "b"}}}
        relative = {"registry_name": "relative_actions_processor", "config": {"enabled": True}}
        relative["config"] |= {"action_names": ["wrist"], "exclude_joints": ["gripper"]}
        with contextlib.chdir(folder):
            test_lerobot.checkpoint(rename, relative)
        after = json.loads((post := folder / "policy_postprocessor.json").read_text())
        after["steps"].append(relative | {"registry_name": "absolute_actions_processor"})
        post.write_text(json.dumps(after))
        self.place = folder / "policy_preprocessor.json"
        spaces = {"observation.state": Box(0, 1, (2,)), "observation.image": catalog.PICTURE}
        super().__init__(self.place.rename(folder / "lerobot.json"), spaces | {"action": Box(0, 1, (1,))})
        self.load(self.path)

    def load(self, path):
        self.place.write_bytes(path.read_bytes())
        return gymbal.Pipeline.from_lerobot(self.place.parent, raw=True)


def pipeline_files(folder):
    spaces = {"observation": catalog.VECTOR, "action": Box(-1, 1, (2,)), "reward": Box(-1, 1, ())}
    others = [
        lambda: [T.Noise("observation", 0.1), T.Delay("action", (0, 2)), T.NormalizeReward()],
        lambda: [T.AgentId("observation", 2), T.Tokenize("task", stacks.WORDS, 4)],
    ]
    cases = [(stages, spaces | {"task": Text(9)}) for stages in others]
    cases += [(stages, {"x": x, "y": Discrete(3), "w": catalog.POSE}) for stages, x in catalog.CASES.values()]
    assert {type(stage).__name__ for stages, _ in cases for stage in stages()} >= KINDS.keys()
    for number, (stages, spaces) in enumerate(cases):
        unbound, bound = (PipelineFile(folder / f"{name}-{number}", spaces) for name in ("unbound", "bound"))
        pipeline = gymbal.Pipeline(stages())
        pipeline.save(unbound.path)
        pipeline.bind(spaces).update(bound.episode, episode=True)
        pipeline.save(bound.path)
        yield from (unbound, bound)
    path = Path(catalog.__file__).with_name("fixtures") / "version-1.safetensors"
    yield from [PipelineFile(path, gymbal.Pipeline.load(path).spaces), ProcessorFile(folder)] * 12


# Snapshots


class SnapshotFile:
    """A good file of a snapshot, with an env that it fits, and that has gone on since."""

    load = staticmethod(gymbal.Snapshot.load)

    def __init__(self, path, make, episodes=True):
        self.path, self.make = path, make
        self.env = make()
        if not path.exists():
            self.play(self.env.reset(seed=0), 9)
            self.env.snapshot(episodes=episodes).save(path)
        self.latest = self.play(self.env.reset(seed=1), 4)
        self.present = self.env.snapshot()
        self.future = self.go_on()

    def play(self, step, steps):
        policy = gymbal.random_policy(self.env.spec, 0)
        for _ in range(steps):
            restarts = isinstance(step, gymbal.Step) and step.world_done.any()
            step = self.env.reset(where=step.world_done) if restarts else self.env.step(policy(step))
        return step

    def go_on(self):
        return digest(self.play(self.latest, 2), ignore=("seconds",))

    def use(self, saved, rng):
        worlds, seed = rng.choice([None, None, None, [1, 0], [None, 0]]), rng.choice([None, None, 1])
        try:
            self.restore(saved, worlds, seed)
        except Exception:  # an earlier file may have put anything in that env
            with refusals():
                self.env.close()
            self.env = self.make()
            self.restore(saved, worlds, seed)

    def restore(self, saved, worlds, seed):
        self.env.restore(self.present)
        with refusals():
            try:
                self.env.restore(saved, worlds=worlds, seed=seed)
            except gymbal.UsageError as refusal:
                try:
                    assert self.go_on() == self.future
                except Exception as error:
                    raise AssertionError(f"the env has changed, although: {refusal}") from error
                raise


class Collector(stacks.Arm):
    """A simulator that holds a value of each kind that a snapshot knows."""

    def reset(self, *, seed=None, options=None):
        grid, bits = np.zeros((2, 3)), [np.random.Philox(0), np.random.SFC64(0)]
        self.values = test_values.round_trip(test_values.VALUES)
        self.views = [grid, grid[1], grid.T]
        self.generators = [random.Random(0), np.random.RandomState(0), *map(np.random.Generator, bits)]
        self.iterators = [iter([1, 2]), enumerate("ab"), itertools.cycle([1, 2])]
        self.functions = [lambda: grid, partial(self.step, 0), self.observe]
        self.space = Box(0, 1, (9, 9))
        return super().reset(seed=seed, options=options)


def arm():
    stages = [T.Noise("observation.state", 0.1), T.Delay("action", 1), T.Stack("observation.camera", 2)]
    stages += [T.RunningNormalize("observation.state"), T.Tokenize("observation.task", stacks.WORDS, 5)]
    env = gymbal.Randomize(gymbal.make(stacks.Arm, 2), {"g": stacks.gravity})
    return gymbal.Monitor(gymbal.Transformed(env, stages, learn=True))


def chunked():
    env = gymbal.make("compiled:Pendulum-v1", 2)
    env.set_attr("g", [9.0, 8.0], each=True)
    return gymbal.Chunked(stacks.Toll(env), 3, [T.Rescale("action")], execute=1, ensemble=0.3)


def cart_pole():
    env = gymbal.make("CartPole-v1", 2)
    env.set_attr("gravity", 9.0)
    return gymbal.AutoReset(gymbal.Monitor(env))


STACKS = {
    "arm": arm,
    "cart pole": cart_pole,
    "chunked": chunked,
    "collector": lambda: gymbal.make(Collector, 2),
    "factory": lambda: gymbal.make(lambda: gymbal.TimeLimit(Respawn(), 7), 2),
    "hopper": lambda: gymbal.make("Hopper-v5", 2),
    "nim": lambda: gymbal.AutoReset(stacks.versus(Nim(2), "random")),
    "team": lambda: gymbal.AutoReset(gymbal.make(stacks.team, 2)),
    "vector": lambda: gymbal.make(ClipReward(gymnasium.make_vec("CartPole-v1", 2, "sync"), 0, 1)),
    "workers": lambda: gymbal.make("Pendulum-v1", 2, workers=2),
}


def snapshot_files(folder):
    for name, make in STACKS.items():
        yield SnapshotFile(folder / name, make)
    for name in ("arm", "cart pole"):
        yield SnapshotFile(folder / f"{name} without episodes", STACKS[name], episodes=False)
    for build in (test_version_1.lake, test_version_1.game, test_version_1.car):
        path = test_version_1.FIXTURES / f"version-1-{build.__name__}.safetensors"
        yield SnapshotFile(path, lambda build=build: gymbal.AutoReset(build()))


# The search


@contextlib.contextmanager
def refusals(kind=gymbal.GymbalError):
    """Swallow such an error, unless it was the cap on memory that stopped the file."""
    try:
        yield
    except kind as error:
        cause = error
        while cause := cause.__context__:
            if isinstance(cause, MemoryError):
                raise


def try_file(rng, good, path):
    """Returns whether the damaged file has loaded."""
    path.write_bytes(damage(rng, good.path))
    loaded = None
    faulthandler.dump_traceback_later(20 * MOST_SECONDS, exit=True)  # no signal handler runs within C code
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        with refusals(gymbal.FormatError):
            loaded = good.load(path)
        if loaded is not None:
            with refusals(), contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")):
                show(str(path))
            good.use(loaded, rng)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        faulthandler.cancel_dump_traceback_later()
    return loaded is not None


def search(corpora, folder, arguments):
    """Returns the number of files that failed."""
    outcomes, kinds, end = Counter(), set(), time.process_time() + arguments.seconds
    for number in range(arguments.first, arguments.first + arguments.files):
        if time.process_time() > end:
            break
        rng = random.Random(f"{arguments.seed} {number}")
        good = rng.choice(rng.choice(corpora))
        path = folder / f"damaged-{number}"
        try:
            outcomes["loaded" if try_file(rng, good, path) else "refused"] += 1
        except (Exception, TooSlow) as error:
            outcomes["failed"] += 1
            lines = [f"{x.f_globals['__name__']}:{n}" for x, n in traceback.walk_tb(error.__traceback__)]
            place = [lines[-1], *(line for line in lines if line.startswith("gymbal."))][-1]
            if (
                kind := (place, type(error), good.path.name if isinstance(error, AssertionError) else "")
            ) not in kinds:
                kinds.add(kind)
                print(f"file {number}, from {good.path.name}: {place}: {error!r:.300}", flush=True)
            if arguments.files == 1:
                traceback.print_exception(error)
        path.unlink(missing_ok=True)
    print(f"{outcomes.total():,} files: {dict(outcomes)}")
    return outcomes["failed"]


def stop(*_):
    raise TooSlow


def main():
    parser = argparse.ArgumentParser(description="Fuzz the readers of snapshots and pipelines.")
    parser.add_argument("--seconds", type=float, default=60, help="the processor time of the search")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first file")
    parser.add_argument("--files", type=int, default=10**9, help="the most files to try")
    parser.add_argument("--only", choices=["pipelines", "snapshots"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    faulthandler.enable()
    signal.signal(signal.SIGPROF, stop)
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    with TemporaryDirectory() as folder:
        print(f"After a crash, {folder} has the last file, as damaged-N.", flush=True)
        makers = {"pipelines": pipeline_files, "snapshots": snapshot_files}
        corpora = [[*make(Path(folder))] for name, make in makers.items() if arguments.only in (None, name)]
        sys.exit(search(corpora, Path(folder), arguments) > 0)


if __name__ == "__main__":
    main()
