"""Which objects of a graph are its own, so that a restore may write into them.

An array may also be the caller's observation, and a dict the config of all worlds. Reference counts tell,
as they tell the garbage collector: an object with more references than the graph has to it is held outside.
"""

from __future__ import annotations

import gc
import sys
import types
import zlib
from abc import ABCMeta
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import chain, islice
from typing import Any

import numpy as np

from gymbal.state.kinds import ATOMS, Form, Kind, kind_for
from gymbal.state.tables import is_large_nest
from gymbal.state.walk import inner_layers, parts_of, walk

_MOST_NAMED = 2000
_LEAVES = ATOMS | {type, ABCMeta, types.FrameType}
_WHILE_COUNTED = 2
"""The references that the list of objects and the call of `getrefcount` add."""


def find_own(root: Any, skip: Collection[str], given: object = None) -> set[int]:
    """The ids of the objects that nothing reaches but through `root` or through a resource in its graph.

    `given` is the root's record of its objects, which the callers of this function hold too.
    """
    objects, edges, own = _find_references(root, skip)
    own -= {id(root), id(given)}
    inside = Counter(chain.from_iterable(edges.values()))
    counts = zip(map(id, objects), map(sys.getrefcount, objects), strict=True)
    outside = [key for key, count in counts if count > inside[key] + _WHILE_COUNTED]
    for key in outside:  # which grows meanwhile
        if key in own:
            own.remove(key)
            outside += edges[key]
    views = [obj for obj in objects if isinstance(obj, np.ndarray) and isinstance(obj.base, np.ndarray)]
    return own - {id(view) for view in views if id(view.base) not in own}


def _find_references(root: Any, skip: Collection[str]) -> tuple[list[Any], dict[int, list[int]], set[int]]:
    """The objects of a graph, the ids that each refers to, and the ids of all but the resources.

    It is a function of its own so that none of its variables holds an object while references are counted.
    """
    objects, edges, others = [root], dict[int, list[int]](), set[int]()
    seen = {id(root), *map(id, inner_layers(root, skip))}
    for obj in objects:
        kind, keys = kind_for(obj), edges.setdefault(id(obj), [])
        if not kind.is_resource:
            others.add(id(obj))
        for part in _referents(obj, kind):
            if type(part) not in _LEAVES:
                keys.append(key := id(part))
                if key not in seen:
                    seen.add(key)
                    objects.append(part)
    return objects, edges, others


def _referents(obj: Any, kind: Kind) -> Iterable[Any]:
    """What `obj` refers to. Whatever is missed here counts as held outside, and is at worst copied."""
    form = kind.form
    if form is Form.NATIVE and (kind.is_resource or (kind.has_dict and not parts_of(obj, kind))):
        return kind.attributes(obj).values()
    if form is Form.ARRAY:
        return obj.base, *(parts_of(obj, kind) if obj.flags.owndata else ())
    if form is Form.FUNCTION:  # not its globals
        return obj.__closure__, obj.__defaults__, obj.__kwdefaults__, obj.__dict__
    return () if form is Form.CODE or form is Form.LEFT_OUT or is_large_nest(obj) else gc.get_referents(obj)


def name_parts(root: Any, skip: Collection[str] = (), leave: Collection[Any] = ()) -> dict[str, Any]:
    """The objects near the top of a graph, each under a name that tells all the places that hold it."""
    found = list(islice(walk(root, skip, leave), _MOST_NAMED))
    places: dict[int, list[tuple[int, object]]] = {id(obj): [] for obj, _ in found}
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
