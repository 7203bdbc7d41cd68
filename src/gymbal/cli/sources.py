"""The command `gymbal sources`."""

from __future__ import annotations

from importlib import metadata
from importlib.util import find_spec

from gymbal.cli.options import AsJson
from gymbal.cli.terminal import plain, print_json, print_table
from gymbal.sources import registry


def sources(as_json: AsJson = False) -> None:
    """List each kind of simulator, whether it is installed, and the extra that brings it."""
    kinds = [
        (kind.name, kind.example, not kind.package or find_spec(kind.package) is not None, kind.extra)
        for kind in registry.kinds()
    ]
    kinds += [
        (each.name, f"{each.name}:...", True, None) for each in metadata.entry_points(group="gymbal.sources")
    ]
    if as_json:
        print_json(
            {name: {"example": each, "installed": has, "extra": extra} for name, each, has, extra in kinds}
        )
        return
    rows = [
        [plain(name), plain(each or "-"), "yes" if has else "no", extra or "-"]
        for name, each, has, extra in kinds
    ]
    print_table(["kind", "an id", "installed", "extra"], rows)
