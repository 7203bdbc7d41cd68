"""From live objects to an encoded graph."""

from __future__ import annotations

import os
import types
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from gymbal.core.errors import SnapshotError
from gymbal.state.calls import Calls, find_calls, generator_behind
from gymbal.state.drawings import leave_out_drawings, save_drawings
from gymbal.state.encoder import Encoder
from gymbal.state.graph import LEFT, Node, path_to, with_holders
from gymbal.state.kinds import Form, kind_of
from gymbal.state.native import Encoded
from gymbal.state.source_code import GLOBAL_GENERATORS, uses_of
from gymbal.state.views import link_views

Common: TypeAlias = dict[int, tuple[Any, Encoded, int]]
"""The objects of the worlds that one snapshot has saved so far, by id, each with its graph and its node."""


def get_state(
    obj: Any,
    name: str,
    *,
    skip: Collection[str] = (),
    episodes: bool = True,
    leave: Collection[Any] = (),
    given: Mapping[str, Any] | None = None,
    common: Common | None = None,
    refuses_draws: bool = False,
) -> Encoded:
    """The graph of all that `obj` holds, but for its attributes in `skip` and the objects in `leave`.

    What cannot be saved raises a SnapshotError, whose path begins with `name`. With `episodes=False`, it is
    left out instead. `given` is what `name_parts` gave once `obj` was built. The worlds of one snapshot pass
    one `common`, so that what they share is marked. `refuses_draws` is about the global generators.
    """
    arguments = obj, name, skip, episodes, {*map(id, leave)}, common
    graph = Encoder(*arguments)
    if graph.has_way_into_table():
        graph = Encoder(*arguments, finds_tables=False)
    if refuses_draws and episodes:
        _require_no_global_draws(graph)
    link_views(graph)
    if any(kind.native.is_drawing for kind in graph.kinds) and _calls(graph).reads_surfaces:
        save_drawings(graph)
    leave_out_drawings(graph)

    encoded = {"root": graph.root, "nodes": graph.nodes}
    if constants := _constants(graph, given or {}):
        encoded["constants"] = constants
    if graph.unsaved:
        encoded["incomplete"] = sorted(with_holders(graph.nodes, graph.unsaved))
    if common is not None:
        _mark_common(graph, encoded, common, given or {})
    return encoded


def describe(obj: Any) -> tuple[list[Node], list[Any]]:
    """The nodes and the objects of a live graph up to its resources, to compare with a saved one."""
    graph = Encoder([obj], "", episodes=False, skips_resources=True)
    link_views(graph)
    save_drawings(graph)
    return graph.nodes, graph.objects


def refuse_draws(generators: str, who: str) -> SnapshotError:
    """The error for code that draws from a global generator."""
    return SnapshotError(
        f"cannot save the global {generators}, which {who} draws from and shares with all other code. Give "
        "it a generator of its own, such as `self.np_random`, or the methods `gymbal_get_state()` and "
        "`gymbal_set_state(state)`, or call `snapshot(episodes=False)`"
    )


def _calls(graph: Encoder) -> Calls:
    classes = {kind.cls for kind in graph.kinds if kind.form is not Form.CUSTOM} & graph.classes
    return find_calls(classes, (obj for obj in graph.objects if type(obj) is types.FunctionType))


def _require_no_global_draws(graph: Encoder) -> None:
    """Refuse code that draws from a global generator, unless the graph holds that generator."""
    draws = _calls(graph).draws.copy()
    for index, (obj, kind) in enumerate(zip(graph.objects, graph.kinds, strict=True)):
        if generator := generator_behind(obj, kind):
            draws.setdefault(generator, path_to(graph.nodes, index, graph.name))
    for generator, who in sorted(draws.items()):
        if id(GLOBAL_GENERATORS.get(generator)) not in graph.indices:
            raise refuse_draws(generator, who)


def _constants(graph: Encoder, given: Mapping[str, Any]) -> list[list[Any]]:
    """The index and the name of each node but the root that was `given`, or that the code mentions."""
    names = {id(obj): name for name, obj in (*given.items(), *GLOBAL_GENERATORS.items())}
    for cls in sorted(graph.classes, key=lambda cls: kind_of(cls).name):
        names |= uses_of(cls).constant_names
    found = sorted((graph.indices[key], names[key]) for key in names.keys() & graph.indices.keys())
    return [[index, name] for index, name in found if index]


def _mark_common(graph: Encoder, encoded: Encoded, common: Common, given: Collection[str]) -> None:
    """Give each object that an earlier world holds too the same mark in both graphs."""
    constants = {index for index, name in encoded.get("constants", ()) if name not in given}
    for index, (obj, kind) in enumerate(zip(graph.objects, graph.kinds, strict=True)):
        if kind.is_mutable and graph.nodes[index][0] != LEFT and index not in constants:
            _, first, place = common.setdefault(id(obj), (obj, encoded, index))
            if first is not encoded:
                mark = first.setdefault("common", {}).setdefault(str(place), f"{os.getpid()}:{id(obj)}")
                encoded.setdefault("common", {})[str(index)] = mark
