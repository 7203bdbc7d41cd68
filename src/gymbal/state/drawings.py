"""The surfaces, windows and viewers in a graph, which are state only if the simulator reads them."""

from __future__ import annotations

from typing import Any

from gymbal.state.encoder import Encoder
from gymbal.state.graph import LEFT, Node, edges
from gymbal.state.kinds import CONTAINERS, Form, Kind

_VIEWERS = ("viewer", "renderer", "window")


def save_drawings(graph: Encoder) -> None:
    """Save the drawings, which an Encoder leaves out."""

    def make_node(obj: Any, kind: Kind, index: int) -> Node:
        return [kind.name, kind.native.get_state(obj, True), [], {}]

    for index, kind in enumerate(graph.kinds):
        if kind.native.is_drawing:
            graph.save(index, make_node)


def leave_out_drawings(graph: Encoder) -> None:
    """Leave out each container that holds only drawings, and each viewer that holds one."""
    nodes = graph.nodes
    left = {index for index, node in enumerate(nodes) if node[0] == LEFT}
    if not left:
        return
    for index in range(len(graph.kinds) - 1, 0, -1):
        (_, state, parts, _), kind = nodes[index], graph.kinds[index]
        if type(parts) is list and parts and (kind.form in CONTAINERS or kind.base is tuple):
            entries = parts[state["keys"] :] if kind.form is Form.DICT else parts
            if all(type(part) is list and part[0] in left for part in entries):
                left.add(index)
    named = (pair for node in nodes for pair in node[3].items() if type(pair[1]) is list)
    for viewer in [part[0] for name, part in named if name.endswith(_VIEWERS) and part[0]]:
        if any(inner in left for _, inner in edges(nodes[viewer])):
            left.add(viewer)
    for index in left:
        nodes[index] = [LEFT, None, [], {}]
