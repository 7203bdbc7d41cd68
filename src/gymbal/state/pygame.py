"""The Natives of pygame: its geometry is state, and what it draws with is left out."""

from __future__ import annotations

from typing import Any

import pygame

from gymbal.state.native import LEFT_OUT, Encoded, Native, Write

_GEOMETRY = (pygame.Rect, getattr(pygame, "FRect", pygame.Rect), pygame.Vector2, pygame.Vector3, pygame.Color)
_DRAWING = frozenset(["Surface", "Font", "Clock", "Window", "Renderer", "Texture", "Sound", "Channel"])


class Geometry(Native):
    """Rectangles, vectors and colours, which are short sequences of numbers."""

    is_data = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        return list(obj)

    def attributes(self, obj: Any) -> Any:
        return getattr(obj, "__dict__", ())

    def make(self, cls: Any, live: Any, state: Encoded, parts: list[Any]) -> Any:
        return cls.__new__(cls) if live is None else live

    def prepare_state(self, obj: Any, state: Encoded) -> Write:
        base: Any = next(each for each in _GEOMETRY if isinstance(obj, each))
        value = base(*state)
        return lambda: base.update(obj, value)


def find_native(cls: type) -> Native | None:
    if issubclass(cls, _GEOMETRY):
        return Geometry()
    names = (base.__name__ for base in cls.__mro__ if base.__module__.startswith("pygame"))
    return None if _DRAWING.isdisjoint(names) else LEFT_OUT
