"""The README, the manual and the docstrings. docs/development.md says what each kind of fence means."""

import contextlib
import doctest
import importlib
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest

from examples.loopback import local_ray
from tests.offline import run_offline
from tests.toys import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]
MODULES = [path for path in sorted(ROOT.glob("src/**/*.py")) if re.search(r"^ *>>> ", path.read_text(), re.M)]
EXTRAS = set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"])
MAKEFILE = (ROOT / "Makefile").read_text()
FENCE_OR_HEADING = re.compile(r"^```([^\n]*)\n(.*?)^```$|^#+ ([^\n]*)", re.DOTALL | re.MULTILINE)


@dataclass
class Block:
    language: str
    options: dict[str, str]
    code: str


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def sections(text):
    """The blocks under each heading, by its anchor."""
    found = {"": (blocks := [])}
    for opening, code, heading in FENCE_OR_HEADING.findall(text):
        if heading:
            anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
            blocks = found.setdefault(anchor, [])
            continue
        language, *words = opening.split(" ")
        options = dict(word.partition("=")[::2] for word in words)
        assert language in ("python", "sh", "text", "toml"), f"nothing runs ```{opening}"
        assert options.keys() <= {"file", "needs", "slow"}, f"nothing runs ```{opening}"
        blocks.append(Block(language, options, code))
    marks = len(re.findall("```+|~~~+", text))
    assert marks == 2 * sum(map(len, found.values())), "nothing runs a fence that is indented or odd"
    return found


def needs(blocks):
    return {name for block in blocks for name in block.options.get("needs", "").split(",") if name}


def marks(blocks):
    is_slow = any("slow" in block.options or block.language == "sh" for block in blocks)
    return [pytest.mark.slow] * is_slow + [pytest.mark.needs(*needs(blocks))]


def is_lesson(name):
    """Whether a page is followed from top to bottom, by a reader who has no clone."""
    return name == "tutorial.md" or (name.startswith("guides/") and name != "guides/glue.md")


def programs(page):
    """The blocks that run together, by name: those of a whole lesson, or else those under one heading."""
    name, by_anchor = name_of(page), sections(page.read_text())
    if is_lesson(name):
        return {name: [block for blocks in by_anchor.values() for block in blocks]}
    return {f"{name}#{anchor}": blocks for anchor, blocks in by_anchor.items() if blocks}


EXAMPLES = {name: blocks for page in PAGES for name, blocks in programs(page).items()}
ON_RAY = {name: blocks for name, blocks in EXAMPLES.items() if "ray" in needs(blocks)}


def play(blocks):
    """In the current folder."""
    if "mani-skill" in needs(blocks):
        importlib.import_module("tests.sources.robots").disable_visuals()
    names, printed = {"__name__": "example"}, None
    for block in blocks:
        if "file" in block.options:
            Path(block.options["file"]).write_text(block.code)
        if block.language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(block.code, names)
            printed = output.getvalue()
        elif block.language == "sh":
            printed = "".join(map(shell, block.code.replace("\\\n", "").splitlines()))
        elif block.language == "toml":
            install_entry_points(tomllib.loads(block.code)["project"]["entry-points"])
        else:
            assert printed == block.code


def shell(line):
    match shlex.split(line, comments=True):
        case ["make", target, *_]:  # `make test` would run this very test
            assert target in re.search(r"^\.PHONY:(.*)", MAKEFILE, re.MULTILINE)[1].split()
        case ["pip", "install", package]:  # test_install.py installs
            assert package == "." or set(re.fullmatch(r"\.\[(.*)\]", package)[1].split(",")) <= EXTRAS
        case ["gymbal" | "python", *_]:
            path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
            environment = os.environ | {"PATH": path}
            done = subprocess.run(
                ["sh", "-uc", line], capture_output=True, text=True, env=environment, timeout=240
            )
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout
        case _:
            raise AssertionError(f"nothing runs `{line}`")
    return ""


def install_entry_points(groups):
    """As an installer writes them. The command finds packages in its current folder."""
    (folder := Path("example-1.dist-info")).mkdir()
    (folder / "METADATA").write_text("Name: example\nVersion: 1\n")
    with (folder / "entry_points.txt").open("w") as file:
        for group, points in groups.items():
            print(f"[{group}]", *(f"{name} = {to}" for name, to in points.items()), sep="\n", file=file)


def play_on_ray():
    with local_ray(num_cpus=2, object_store_memory=10**8):
        import ray

        os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
        for name, blocks in ON_RAY.items():
            with contextlib.chdir(tempfile.mkdtemp(dir=Path.cwd())):
                shutil.copytree(ROOT / "examples", "examples")
                play(blocks)
            print("played", name)


@pytest.mark.parametrize("path", MODULES, ids=lambda path: path.name)
def test_docstrings_are_true(path):
    name = ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted > failed == 0


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=marks(blocks)) for name, blocks in EXAMPLES.items() if name not in ON_RAY],
)
def test_the_manuals_examples_run(name, monkeypatch):
    if is_lesson(name):
        monkeypatch.syspath_prepend(Path.cwd())  # the reader imports the files that the page has saved
    else:
        shutil.copytree(ROOT / "examples", "examples")
    try:
        play(EXAMPLES[name])
    finally:
        for path in Path.cwd().glob("*.py"):  # another page may save another file of this name
            sys.modules.pop(path.stem, None)


@pytest.mark.needs(*needs(block for blocks in ON_RAY.values() for block in blocks))
def test_the_examples_that_need_ray_run_on_one_start_of_it():
    printed = run_offline("-c", "import tests.test_docs as t; t.play_on_ray()", timeout=600)
    assert re.findall(r"played (\S+)", printed) == list(ON_RAY)


@pytest.mark.parametrize(
    "text",
    [
        "```py\n1\n```",
        "```\n1\n```",
        "```python skip\n1\n```",
        "- a\n  ```python\n  1\n  ```",
        "~~~python\n1\n~~~",
        "```sh\nls\n```",
    ],
)
def test_no_fence_can_go_unrun(text):
    with pytest.raises(AssertionError, match="nothing runs"):
        play(sections(text)[""])


@pytest.mark.parametrize("before", ["", "```python\nprint(1)\n```\n"])
def test_output_must_be_what_was_printed(before):
    with pytest.raises(AssertionError):
        play(sections(before + "```text\n2\n```")[""])


def test_the_readmes_picture_is_of_the_command_in_make_run():
    (block,) = EXAMPLES["README.md#a-real-run"]
    assert " ".join(block.code.split()) in " ".join(MAKEFILE.split())


def test_the_readme_names_every_page_and_every_extra():
    text = README.read_text()
    assert [page.name for page in PAGES[1:] if f"](docs/{name_of(page)})" not in text] == []
    assert EXTRAS - set(re.findall(r"`([\w-]+)`", text)) == set()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    def is_broken(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return not target.exists() or (anchor and anchor not in sections(target.read_text()))

    assert list(filter(is_broken, re.findall(r"\]\((?!https:)([^)]+)", page.read_text()))) == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_section_is_empty(page):
    assert re.findall(r"^(#+) (.*)\s*\n(?=\1 |\Z)", page.read_text(), re.MULTILINE) == []
