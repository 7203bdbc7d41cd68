"""Just enough drawing for the compiled simulators."""

from __future__ import annotations

import numpy as np

from gymbal.arrays.backend import Array

Colour = tuple[int, int, int]
Point = tuple[float, float]

PAPER, INK, GROUND, BODY, ACCENT = (
    (250, 250, 247),
    (45, 50, 60),
    (200, 210, 195),
    (50, 110, 190),
    (230, 120, 50),
)
GREEN, GOLD = (80, 170, 90), (235, 190, 40)


class Canvas:
    """A picture, `pixels`, that shows `span` units across, around `centre`, with y upward."""

    def __init__(self, width: int, height: int, centre: Point, span: float) -> None:
        self.pixels = np.tile(np.array(PAPER * width, np.uint8), height).reshape(height, width, 3)
        self._pixel = span / width
        self.xs = centre[0] + (np.arange(width) + 0.5 - width / 2) * self._pixel
        self._ys = centre[1] - (np.arange(height) + 0.5 - height / 2) * self._pixel

    def line(self, start: Point, end: Point, radius: float, colour: Colour) -> None:
        """Paint all that lies within `radius` of a segment."""
        reach = radius + self._pixel
        columns = _between(self.xs, min(start[0], end[0]) - reach, max(start[0], end[0]) + reach)
        rows = _between(self._ys, min(start[1], end[1]) - reach, max(start[1], end[1]) + reach)
        x, y = self.xs[columns] - start[0], self._ys[rows, None] - start[1]
        dx, dy = end[0] - start[0], end[1] - start[1]
        along = np.clip((x * dx + y * dy) / (dx * dx + dy * dy or 1.0), 0, 1)
        self._paint(rows, columns, radius - np.hypot(x - along * dx, y - along * dy), colour)

    def disc(self, centre: Point, radius: float, colour: Colour) -> None:
        self.line(centre, centre, radius, colour)

    def fill_below(self, heights: Array, colour: Colour) -> None:
        """Paint what lies below `heights`, which has one value for each of `xs`."""
        self._paint(slice(None), slice(None), heights - self._ys[:, None], colour)

    def _paint(self, rows: slice, columns: slice, depth: Array, colour: Colour) -> None:
        cover = np.clip(depth / self._pixel + 0.5, 0, 1)[..., None]
        patch = self.pixels[rows, columns]
        patch[...] = np.rint(patch + cover * (np.array(colour) - patch))


def _between(values: Array, low: float, high: float) -> slice:
    inside = np.flatnonzero((values >= low) & (values <= high))
    return slice(inside[0], inside[-1] + 1) if len(inside) else slice(0)
