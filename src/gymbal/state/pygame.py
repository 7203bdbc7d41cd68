"""The Natives of pygame: its geometry and sprites are state, and what it draws with is left out."""

from __future__ import annotations

from typing import Any

import numpy as np
import pygame

from gymbal.core.errors import SnapshotError
from gymbal.state.native import LEFT_OUT, Encoded, Native, Write

_GEOMETRY = (pygame.Rect, getattr(pygame, "FRect", pygame.Rect), pygame.Vector2, pygame.Vector3, pygame.Color)
_DRAWING = frozenset(["Font", "Clock", "Window", "Renderer", "Texture", "Sound", "Channel"])


class Geometry(Native):
    """Rectangles, vectors and colours, which are short sequences of numbers."""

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


class Surfaces(Native):
    """Surfaces, by the bytes of their pixels."""

    is_drawing = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        if obj.get_parent() is not None:
            raise SnapshotError("is a subsurface, which shares the pixels of another")
        return {
            "format": [list(obj.get_size()), obj.get_bitsize(), list(obj.get_masks())],
            "pixels": np.frombuffer(obj.get_buffer().raw, np.uint8),
            "palette": [*map(list, obj.get_palette())] if obj.get_bitsize() == 8 else None,
            "alpha": obj.get_alpha(),
            "key": obj.get_colorkey() and list(obj.get_colorkey()),
            "is_window": obj is pygame.display.get_surface(),
        }

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        size, bits, masks = state["format"]
        if state["is_window"]:
            live = pygame.display.get_surface() or pygame.display.set_mode(size)
        if live is not None and (list(live.get_size()), list(live.get_masks())) == (size, masks):
            return live
        return pygame.Surface(size, 0, 8) if bits == 8 else pygame.Surface(size, 0, bits, masks)

    def prepare_state(self, obj: Any, state: Encoded) -> Write:
        def write() -> None:
            obj.get_buffer().write(state["pixels"].tobytes())
            if state["palette"]:
                obj.set_palette(state["palette"])
            obj.set_alpha(state["alpha"])
            obj.set_colorkey(state["key"])

        return write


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
    if issubclass(cls, pygame.Surface):
        return Surfaces()
    if issubclass(cls, pygame.sprite.Sprite):
        return Sprites()
    names = (base.__name__ for base in cls.__mro__ if base.__module__.startswith("pygame"))
    return None if _DRAWING.isdisjoint(names) else LEFT_OUT
