"""gymbal as a user gets it: built, installed in an environment of its own, and run outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.toys import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.needs("uv")]


def run(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def uv(*arguments):
    return run(sys.executable, "-m", "uv", *arguments)


@pytest.fixture
def source(tmp_path):
    """What a build reads, as it stands in the working tree."""
    shutil.copytree(ROOT / "src", tmp_path / "source" / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def wheel(source):
    uv("build", "--wheel", "--out-dir", "dist", source)
    (built,) = (source.parent / "dist").glob("*.whl")
    assert "gymbal/py.typed" in zipfile.ZipFile(built).namelist()
    return built


def git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run(*git, *arguments)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_installed_command_runs(package, source):
    uv("venv", "--python", sys.executable, "venv")
    uv("pip", "install", "--python", "venv", "-c", ROOT / "requirements" / "current.txt", package(source))
    shutil.rmtree(source)
    said = run("venv/bin/gymbal", "run", "compiled:MountainCar-v0", "--envs", "4", "--workers", "1", "--json")
    assert json.loads(said)["return_mean"] == -200


@pytest.mark.parametrize("extra", ["flatland", "ding"])
def test_an_extra_that_needs_numpy_1_gets_a_pyarrow_that_takes_it(extra, source):
    extras = ["--extra", extra, "--extra", "datasets"]
    lines = uv(
        "pip", "compile", "--no-config", "--python", sys.executable, source / "pyproject.toml", *extras
    )
    major = {name: int(number) for name, number in re.findall(r"^(\S+)==(\d+)", lines, re.MULTILINE)}
    assert major["numpy"] == 1
    assert major["pyarrow"] < 26
