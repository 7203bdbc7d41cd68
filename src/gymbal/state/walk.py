"""Visits to every object that a simulator holds."""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from gymbal.core.errors import SnapshotError
from gymbal.state.graph import SETTINGS
from gymbal.state.kinds import ATOMS, WITHOUT_PARTS, Form, Kind, kind_for, kind_of, vars_of
from gymbal.state.tables import fingerprint

_MOST_NOTED = 2000
"""Natives are near the top of a simulator, and building one must not wait for a walk of its data set."""


def walk(root: Any, skip: Collection[str] = (), leave: Collection[Any] = ()) -> Iterator[tuple[Any, Kind]]:
    """Each object in the graph of `root` with its Kind, the nearest first.

    Tables are not entered, nor its attributes in `skip`, nor the objects in `leave`.
    """
    skipped = [part for name, part in kind_of(type(root)).attributes(root).items() if name in skip]
    queue, seen = [root], {id(root), *map(id, skipped), *map(id, leave)}
    for obj in queue:
        kind = kind_for(obj)
        yield obj, kind
        if kind.form in WITHOUT_PARTS or fingerprint(obj):
            continue
        for part in (*parts_of(obj, kind), *kind.attributes(obj, SETTINGS).values()):
            if type(part) not in ATOMS and id(part) not in seen:
                seen.add(id(part))
                queue.append(part)


def inner_layers(root: Any, skip: Collection[str]) -> list[Any]:
    """The envs among the attributes in `skip`, whose graphs are none of `root`'s."""
    attributes = kind_of(type(root)).attributes(root)
    return [attributes[name] for name in skip if kind_for(attributes.get(name)).is_simulator]


def find_learners(policy: Any) -> list[Any]:
    """The torch modules that a policy reaches, each within the outermost object that holds it."""
    if (module := getattr(sys.modules.get("torch.nn"), "Module", None)) is None:
        return []
    learners, queue, seen = [], [policy], {id(policy)}
    for obj in queue:
        kind = kind_for(obj)
        if kind.form in (Form.OBJECT, Form.CUSTOM) and kind.base is not types.CellType:
            if any(issubclass(inner.cls, module) for _, inner in walk(obj)):
                learners.append(obj)
        elif kind.form not in WITHOUT_PARTS:
            inner = {id(part): part for part in (*parts_of(obj, kind), *kind.attributes(obj).values())}
            queue += [part for key, part in inner.items() if key not in seen and type(part) not in ATOMS]
            seen.update(inner)
    return learners


def parts_of(obj: Any, kind: Kind) -> Sequence[Any]:
    """The parts of an object, or none if it cannot be saved."""
    try:
        return kind.parts(obj)
    except SnapshotError:
        return ()


def reseed(obj: Any, seed: int, *, skip: Collection[str] = (), leave: Collection[Any] = ()) -> None:
    """Give each generator in the graph of `obj` a stream of its own, which depends only on `seed`."""
    natives = [(each, kind.native) for each, kind in walk(obj, skip, leave) if kind.draws]
    for number, (each, native) in enumerate(natives):
        native.reseed(each, np.random.SeedSequence(int(seed), spawn_key=(number,)))


def note_built(obj: Any) -> None:
    """Show a simulator that has just been built to the Natives of the objects in it."""
    queue, seen, stand_ins = [obj], {id(obj)}, {}
    for each in islice(queue, _MOST_NOTED):
        kind = kind_for(each)
        if (stand_in := kind.native.note_built(each)) is not None:
            stand_ins[id(each)] = stand_in
        if kind.form not in WITHOUT_PARTS:
            # Once its `__dict__` has been asked for, CPython reads each attribute of an object more slowly.
            parts = parts_of(each, kind) if kind.form is Form.FUNCTION else gc.get_referents(each)
            new = {id(x): x for x in parts if type(x) not in ATOMS and id(x) not in seen}
            queue += new.values()
            seen.update(new)
    for each, kind in list(islice(walk(obj), _MOST_NOTED)) if stand_ins else ():
        holder = vars_of(each) if kind.has_dict else {}
        holder.update({name: stand_ins[id(old)] for name, old in holder.items() if id(old) in stand_ins})
