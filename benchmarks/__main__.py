"""python -m benchmarks [--rounds N] [PART ...]"""

import argparse
import platform
from importlib.metadata import version

from benchmarks import (
    agents,
    atari,
    break_even,
    compiled,
    controller,
    crowded,
    datasets,
    faults,
    mujoco,
    pipeline,
    pools,
    python_worlds,
    randomize,
    robots,
    scaling,
    snapshots,
    solve,
    stream,
    text,
    trainers,
    twins,
)
from gymbal._utils.resources import cpu_count

PARTS = {
    "serial": python_worlds.serial,
    "workers": python_worlds.workers,
    "atari": atari.main,
    "compiled": compiled.main,
    "threads": compiled.threads,
    "mujoco": mujoco.main,
    "mujoco-large": mujoco.large,
    "mujoco-memory": mujoco.memory,
    "mujoco-ppo": mujoco.ppo,
    "pipeline": pipeline.main,
    "stream": stream.main,
    "controller": controller.main,
    "datasets": datasets.main,
    "agents": agents.main,
    "text": text.minigrid,
    "openspiel": text.openspiel,
    "pools": pools.main,
    "maniskill": robots.main,
    "trainers": trainers.main,
    "solve": solve.main,
    "scaling": scaling.main,
    "break-even": break_even.main,
    "crowded": crowded.main,
    "randomize": randomize.main,
    "restarts": faults.cost,
    "soak": faults.soak,
    "start": twins.start,
    "growth": twins.growth,
    "twins": twins.main,  # last, since other parts fork, which JAX's threads do not survive
    "snapshots": snapshots.main,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default, all")
parser.add_argument("--rounds", type=int, default=15)
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"unknown parts: {', '.join(unknown)}")

packages = (
    "numpy",
    "numba",
    "gymnasium",
    "stable-baselines3",
    "envpool",
    "pgx",
    "mujoco",
    "ale-py",
    "pettingzoo",
    "tianshou",
    "supersuit",
    "mani-skill",
)
print(
    f"{cpu_count()} cores, Python {platform.python_version()},",
    ", ".join(f"{p} {version(p)}" for p in packages),
)
for part in arguments.parts or PARTS:
    PARTS[part](arguments.rounds)
