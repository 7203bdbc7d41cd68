"""The Natives of pygame: its geometry and sprites are state, and what it draws with is left out."""

from __future__ import annotations

from typing import Any

import numpy as np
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


class Sprites(Native):
    """Sprites, which come and go during an episode, and so are saved with the pixels of their pictures."""

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        return {
            name: [
                list(x.get_size()),
                np.frombuffer(pygame.image.tobytes(x, "RGBA"), np.uint8),
                x.get_alpha(),
            ]
            for name, x in vars(obj).items()
            if isinstance(x, pygame.Surface)
        }

    def attributes(self, obj: Any) -> Any:
        return [name for name, x in vars(obj).items() if not isinstance(x, pygame.Surface)]

    def make(self, cls: Any, live: Any, state: Encoded, parts: list[Any]) -> Any:
        return object.__new__(cls) if live is None else live

    def prepare_state(self, obj: Any, state: Encoded) -> Write:
        pictures = {}
        for name, (size, pixels, alpha) in state.items():
            pictures[name] = pygame.image.frombytes(pixels.tobytes(), size, "RGBA")
            pictures[name].set_alpha(255 if alpha is None else alpha)
        return lambda: vars(obj).update(pictures)


def find_native(cls: type) -> Native | None:
    if issubclass(cls, _GEOMETRY):
        return Geometry()
    if issubclass(cls, pygame.sprite.Sprite):
        return Sprites()
    names = (base.__name__ for base in cls.__mro__ if base.__module__.startswith("pygame"))
    return None if _DRAWING.isdisjoint(names) else LEFT_OUT
