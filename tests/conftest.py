"""Which tests run in which stack. A stack is a lock file in requirements/."""

import gc
import os
import sys
from importlib import metadata
from pathlib import Path

import pytest
from hypothesis import settings

ROOT = Path(__file__).parent.parent
STACKS = ("current", "oldest", "accelerated", "robots")

os.environ["WANDB_MODE"] = "disabled"
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
if sys.platform == "linux":
    os.environ.setdefault("MUJOCO_GL", "egl")
# The tests run side by side, and the idle threads of BLAS and torch would spin on each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Compiling is most of what JAX's tests cost, and XLA's earlier emitters take half as long. 0.4 has no others.
if any(not found.version.startswith("0.4.") for found in metadata.distributions(name="jaxlib")):
    # Up to AVX no product is fused with a sum, so two programs with the same arithmetic agree in every bit.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_max_isa=AVX")
# They start many interpreters. With PYTHONDONTWRITEBYTECODE, each would compile all that it imports anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Imports and Numba make millions of lasting objects, which the collector would search every 700 new ones.
gc.set_threshold(100_000)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--stack", choices=[*STACKS, "windows"], help="run all that belongs in it, slow tests too"
    )


def pytest_collection_modifyitems(config, items):
    locks = {stack: (ROOT / "requirements" / f"{stack}.txt").read_text().split() for stack in STACKS}
    packages = {stack: {line.partition("==")[0] for line in lines} for stack, lines in locks.items()}
    chosen, kept, left = config.getoption("stack"), [], []
    for item in items:
        needs = {package for mark in item.iter_markers("needs") for package in mark.args}
        homes = [stack for stack in STACKS if needs <= packages[stack]]
        if not homes:
            raise pytest.UsageError(f"{item.nodeid} would run nowhere: no stack has {sorted(needs)}")
        in_both = item.get_closest_marker("both") and homes[:2] == ["current", "oldest"]
        homes = homes[: 2 if in_both else 1]
        if not (needs or item.get_closest_marker("posix")):
            homes.append("windows")
        belongs = chosen in homes if chosen else not (needs or _is_slow(item))
        (kept if belongs else left).append(item)
    # The tests on Ray are by far the longest. Started last, they would leave the other cores idle.
    items[:] = sorted(kept, key=lambda item: all("ray" not in m.args for m in item.iter_markers("needs")))
    config.hook.pytest_deselected(items=left)


def _is_slow(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return item.get_closest_marker("slow") or parameters.get("workers")


def pytest_sessionfinish():
    gc.freeze()  # the exit need not search all that the tests have imported


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    """MuJoCo leaves a log wherever it runs."""
    monkeypatch.chdir(tmp_path)
