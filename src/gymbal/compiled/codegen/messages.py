"""Numba's page of text about a function that it cannot compile, cut down to the cause and the user's line."""

from __future__ import annotations

import re
from itertools import takewhile


def shorten(text: str) -> str:
    text = re.sub(r"(?m)^(Failed in nopython mode pipeline|During: (?!typing of call)).*\n?", "", text)
    lines = takewhile(lambda line: "codegen" not in line, text.splitlines())
    return "\n".join(line for line in lines if line.strip())
