"""What `gymbal show` prints of a dataset."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Any

from gymbal.cli.defects import Defect, FrozenDimensions, find_defects, split_usual
from gymbal.cli.options import parse_episodes
from gymbal.cli.plot import Plot, plot_episode
from gymbal.cli.terminal import count, print_json, progress_bar, say, say_line
from gymbal.core.errors import UsageError
from gymbal.datasets.episode import COUNTERS
from gymbal.datasets.lazy import read_lazily
from gymbal.datasets.selection import Selection


def show_dataset(path: Path, episodes: str | None, plot: Path | None, as_json: bool) -> None:
    figure = None if plot is None else Plot(plot)
    selection = Selection([path], parse_episodes(episodes), allow_nan=True)
    aliases = ["reward"] if "next.reward" in selection.available else []
    selection.choose_keys(None, [key for key in selection.available if key not in (*COUNTERS, *aliases)])
    with closing(selection.files):
        facts = _inspect(selection)
        (print_json if as_json else _print_facts)(facts)
        if figure:
            if not selection.lengths[:1].any():
                raise UsageError("there is no frame to draw")
            title = f"episode {selection.numbers[0]}: {' | '.join(facts['episodes'][0]['tasks'])}"
            episode = read_lazily(selection, 0, selection.features, {})
            left_out = plot_episode(figure, title, episode, selection.features)
            if not as_json:
                say_line(f"plot: {plot}" + (f" (without {', '.join(left_out)})" if left_out else ""))


def _inspect(selection: Selection) -> dict[str, Any]:
    """Read every frame. Returns the object that `--json` prints."""
    (source,), episodes, defects = selection.sources, [], list[Defect]()
    dimensions = FrozenDimensions()
    with progress_bar() as bar:
        for index in bar.track(range(len(selection.numbers)), description="episodes"):
            found, values = find_defects(selection, index)
            defects += found
            entry = {"episode": int(selection.numbers[index]), "frames": int(selection.lengths[index])}
            dimensions.add(entry["episode"], values)
            tasks = list(dict.fromkeys(values.get("task", ())))
            episodes.append(entry | {"seed": source.read_seed(selection.locate(index)[1]), "tasks": tasks})
    defects, usual = split_usual([*defects, *dimensions.find_defects()], len(episodes))
    keys = {key: {"type": each.describe(), "stored": each.kind} for key, each in selection.features.items()}
    bad: dict[int, list[str]] = {}
    for defect in defects:
        bad.setdefault(defect.episode, []).append(defect.text)
    return {
        "fps": selection.fps,
        "keys": keys | {key: {"type": "unknown", "stored": "not read"} for key in source.unread},
        "episodes": episodes,
        "bad": [{"episode": number, "defects": texts} for number, texts in sorted(bad.items())],
        "usually_still": usual,
    }


def _print_facts(facts: dict[str, Any]) -> None:
    episodes, bad = facts["episodes"], facts["bad"]
    total, rate = count(len(episodes), "episode"), f", at {facts['fps']:g} fps" if facts["fps"] else ""
    say(f"A dataset of {total} and {count(sum(each['frames'] for each in episodes), 'frame')}{rate}\n")
    _print_columns(
        ["key", "type", "stored as"], [[key, *each.values()] for key, each in facts["keys"].items()]
    )
    _print_columns(
        ["episode", "frames", "seed", "task"],
        [[each["episode"], each["frames"], each["seed"], " | ".join(each["tasks"])] for each in episodes],
    )
    for key, found in facts["usually_still"].items():
        say_line(f"note: {key} stands still in {found:,} of {total}: a goal, a gripper or a dead sensor")
    for entry in bad:
        for text in entry["defects"]:
            say_line(f"episode {entry['episode']}: {text}")
    numbers = ", ".join(str(entry["episode"]) for entry in bad)
    say(f"{count(len(bad), 'bad episode')}: {numbers}" if bad else "No bad episodes.")


def _print_columns(headings: list[str], rows: list[list[Any]]) -> None:
    """Print a line for each row. Rich's table would take minutes for 100,000 of them."""
    lines = [headings, *(["-" if cell is None else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for *cells, last in lines:
        say_line("  ".join([*map(str.ljust, cells, widths), last]).rstrip())
    say("")
