"""The figure that `--plot` asks for, and its file."""

from __future__ import annotations

import os
from pathlib import Path

from gymbal.core.errors import UsageError, import_extra


class Plot:
    """It checks what it can at once, so that a long run does not end in a bad path."""

    def __init__(self, path: Path) -> None:
        self.figure = import_extra("matplotlib.figure", "plot").Figure(layout="constrained")
        self.path = Path(os.path.expanduser(path))
        formats = self.figure.canvas.get_supported_filetypes().keys() - {"pgf"}  # that one needs TeX
        if path.suffix[1:].lower() not in formats:
            raise UsageError(f"--plot needs a file name that ends in .png, .svg or .pdf, not {str(path)!r}")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            is_new = not os.path.lexists(self.path)
            self.path.open("ab").close()
            if is_new:
                self.path.unlink()
        except OSError as error:
            raise UsageError(f"cannot write the plot: {error}") from error

    def write(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)  # it may have been removed since
            self.figure.savefig(self.path, dpi=120)
        except OSError as error:
            raise UsageError(f"cannot write the plot: {error}") from error
