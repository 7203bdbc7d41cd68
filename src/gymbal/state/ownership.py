"""Which objects of a graph are its own, so that a restore may write into them.

An array may also be the caller's observation, and a dict the config of all worlds. Reference counts tell,
as they tell the garbage collector: an object with more references than the graph has to it is held outside.
"""

from __future__ import annotations

import gc
import sys
import types
import zlib
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from gymbal.state.kinds import ATOMS, Form, kind_for
from gymbal.state.tables import is_large_nest
from gymbal.state.walk import inner_layers, parts_of, walk

_MOST_NAMED = 2000
_WHILE_COUNTED = 2
"""The references that the list of objects and the call of `getrefcount` add."""


def find_own(root: Any, skip: Collection[str]) -> set[int]:
    """The ids of the objects that nothing reaches but through `root` or through a resource in its graph."""
    objects, edges = _find_references(root, skip)
    inside = Counter(key for keys in edges.values() for key in keys)
    counts = zip(map(id, objects), map(sys.getrefcount, objects), strict=True)
    outside = [key for key, count in counts if count > inside[key] + _WHILE_COUNTED]
    own = {id(obj) for obj in objects[1:] if not kind_for(obj).is_resource}
    for key in outside:  # which grows meanwhile
        if key in own:
            own.remove(key)
            outside += edges[key]
    views = (obj for obj in objects if isinstance(obj, np.ndarray) and isinstance(obj.base, np.ndarray))
    return own - {id(view) for view in views if id(view.base) not in own}


def _find_references(root: Any, skip: Collection[str]) -> tuple[list[Any], dict[int, list[int]]]:
    """The objects of a graph, and the ids that each refers to. No reference to any of them is left over."""
    objects, edges = [root], dict[int, list[int]]()
    seen = {id(root), *map(id, inner_layers(root, skip))}
    for obj in objects:
        keys = edges[id(obj)] = []
        for part in _referents(obj):
            if type(part) not in ATOMS:
                keys.append(key := id(part))
                if key not in seen:
                    seen.add(key)
                    objects.append(part)
    return objects, edges


def _referents(obj: Any) -> Iterable[Any]:
    """What `obj` refers to. Whatever is missed here counts as held outside, and is at worst copied."""
    kind = kind_for(obj)
    if kind.form in (Form.CODE, Form.LEFT_OUT) or isinstance(obj, types.FrameType) or is_large_nest(obj):
        return ()
    if kind.form is Form.FUNCTION:  # not its globals
        return obj.__closure__, obj.__defaults__, obj.__kwdefaults__, obj.__dict__
    if kind.form is Form.ARRAY:
        return obj.base, *(parts_of(obj, kind) if obj.flags.owndata else ())
    if kind.form is Form.NATIVE and kind.is_resource:
        return kind.attributes(obj).values()
    return gc.get_referents(obj)


def name_parts(root: Any, skip: Collection[str] = (), leave: Collection[Any] = ()) -> dict[str, Any]:
    """The objects near the top of a graph, each under a name that tells all the places that hold it."""
    found = [pair for pair, _ in zip(walk(root, skip, leave), range(_MOST_NAMED), strict=False)]
    places: dict[int, list[tuple[int, str | int]]] = {id(obj): [] for obj, _ in found}
    for obj, kind in found:
        parts = () if is_large_nest(obj) or kind.form is Form.SET else parts_of(obj, kind)
        for label, part in (*enumerate(parts), *kind.attributes(obj, skip if obj is root else ()).items()):
            if id(part) in places:
                places[id(part)].append((id(obj), label))
    names: dict[int, str] = {id(root): ""}
    for obj, _ in found[1:]:
        paths = sorted(f"{names.get(holder)}.{label}" for holder, label in places[id(obj)])
        names[id(obj)] = paths[0] if len(paths) == 1 else f"{zlib.crc32(repr(paths).encode()):08x}"
    return {names[id(obj)]: obj for obj, kind in found[1:] if kind.is_mutable and places[id(obj)]}
