"""MkDocs hooks that add the README, the changelog, the examples and the API to the manual's site.

The pages are written for the repository, so their links and fences are rewritten here.
"""

import posixpath
import re
from operator import attrgetter
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from pygments.formatters import HtmlFormatter

ROOT = Path(__file__).parent.parent
OUTSIDE = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
CODE = re.compile(r"(^```.*?^```)", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"(?<=\]\()(?!https:)[^)#]+")
PUBLIC = ["transforms", "compiled", "sources", "sources.jax", "testing"]  # beside gymbal itself
# Each page of the API: its title, and the packages whose public names it has.
API = {
    "core": ("Environments", ["_make", "_policy", "core"]),
    "wrappers": ("Wrappers", ["wrappers"]),
    "transforms": ("Pipelines and transforms", ["transforms"]),
    "trainers": ("Learners", ["trainers"]),
    "evaluation": ("Evaluation", ["evaluation"]),
    "datasets": ("Datasets", ["datasets", "stats"]),
    "robot": ("Robots", ["robot", "export"]),
    "simulators": ("Writing a simulator", ["compiled", "sources", "batch"]),
    "testing": ("Checks and tests", ["checks", "testing"]),
}


class FencedDoctests(griffe.Extension):
    """An extension of the API's reader that shows a docstring's `>>>` example as code, and not as a quote."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", obj.docstring.value)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {page: (ROOT / path).read_text("utf-8") for path, page in OUTSIDE.items()}
    styles = {"pygments.css": HtmlFormatter().get_style_defs(".highlight")}
    for name, text in (pages | _listings() | _api_pages() | styles).items():
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    here = page.file.src_uri
    path = next((path for path, name in OUTSIDE.items() if name == here), f"docs/{here}")

    def relink(match: re.Match[str]) -> str:
        return posixpath.relpath(_place_of(_target(path, match[0])), posixpath.dirname(here) or ".")

    def plain_fence(match: re.Match[str]) -> str:
        name = re.search(r"file=(\S+)", match[2])  # the other words are for the tests
        return match[1] + (f' title="{name[1]}"' if name else "")

    parts = CODE.split(re.sub(r"^(```\w+)( .*)", plain_fence, markdown, flags=re.MULTILINE))
    parts[::2] = [LINK.sub(relink, prose) for prose in parts[::2]]
    return "".join(parts)


def _target(page: str, link: str) -> str:
    """The path in the repository that a link on a page leads to."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def _place_of(path: str) -> str:
    """The place in the site of a file in the repository."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return OUTSIDE.get(path, f"files/{path}.md")


def _listings() -> dict[str, str]:
    """A page for each example, or other file outside the manual, that a page links to."""
    pages = [*OUTSIDE, *(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))]
    linked = {
        _target(page, link)
        for page in pages
        for link in LINK.findall(CODE.sub("", (ROOT / page).read_text("utf-8")))
    }
    return {
        _place_of(path): f"# {path}\n\n```{Path(path).suffix[1:]}\n{(ROOT / path).read_text('utf-8')}```\n"
        for path in linked
        if _place_of(path).startswith("files/")
    }


def _api_pages() -> dict[str, str]:
    gymbal = griffe.load("gymbal", search_paths=[ROOT / "src"])  # it reads the source, and imports nothing
    entries = {package: "" for _, packages in API.values() for package in packages}
    for module in [gymbal, *(gymbal[name] for name in PUBLIC)]:
        for member in sorted((module[name] for name in module.exports), key=attrgetter("canonical_path")):
            if not member.is_module:
                entries[member.canonical_path.split(".")[1]] += f"\n::: {member.path}\n"
    return {
        f"api/{page}.md": f"# {title}\n" + "".join(entries[package] for package in packages)
        for page, (title, packages) in API.items()
    }
