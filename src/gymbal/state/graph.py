"""The encoding of an object graph: a flat list of nodes, so that neither cycles nor depth matter.

An encoded graph is `{"root": part, "nodes": [node, ...]}`, and may have `constants` and `incomplete`.
A part is a JSON scalar, or `[index]` for a node. A node is `[class name, state, parts, attributes]`:

- `state` is whatever its class needs besides, such as the data of an array.
- `parts` are a container's entries (a dict's keys, then its values). Many numbers are packed as one array.
- `attributes` has a part for each attribute's name.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from gymbal.state.native import Encoded

Part: TypeAlias = Any
Node: TypeAlias = list[Encoded]

CODE, LEFT, SKIPPED, TABLE, VIEW = "<code>", "<left out>", "<skipped>", "<table>", "<view>"
"""The names of the nodes that are not named after a class."""

SETTINGS = frozenset(
    ["render_mode", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "env_fns"]
)
"""The attributes that say how a simulator was built. A restore keeps the live ones."""


def edges(node: Node) -> list[tuple[str | int, int]]:
    """The nodes that `node` refers to, each as its position or attribute name, and its index."""
    _, _, parts, attributes = node
    labelled = [*enumerate(parts if type(parts) is list else ()), *attributes.items()]
    return [(label, part[0]) for label, part in labelled if type(part) is list]


def is_same_graph(nodes: Sequence[Node], part: Part, other_nodes: Sequence[Node], other_part: Part) -> bool:
    """Whether two parts, each of its own graph, stand for equal objects."""
    queue, seen = [(part, other_part)], set()
    for one, other in queue:
        if type(one) is not list or type(other) is not list:
            if not _is_equal(one, other):
                return False
        elif (pair := (one[0], other[0])) not in seen:
            seen.add(pair)
            name, state, parts, attributes = nodes[one[0]]
            other_name, other_state, other_parts, other_attributes = other_nodes[other[0]]
            is_alike = (name, len(parts), attributes.keys()) == (
                other_name,
                len(other_parts),
                other_attributes.keys(),
            )
            if not (is_alike and _is_equal(state, other_state)):
                return False
            queue += zip(parts, other_parts, strict=True) if type(parts) is list else [(parts, other_parts)]
            queue += [(value, other_attributes[key]) for key, value in attributes.items()]
    return True


def _is_equal(one: Encoded, other: Encoded) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray):
        return (one.shape, one.dtype, one.tobytes()) == (other.shape, other.dtype, other.tobytes())
    if isinstance(one, dict):
        return _is_equal([*one], [*other]) and _is_equal([*one.values()], [*other.values()])
    if isinstance(one, list):
        return len(one) == len(other) and all(map(_is_equal, one, other))
    return bool(one == other)


def path_to(nodes: Sequence[Node], index: int, root: str) -> str:
    """The shortest path to a node, such as `env.bodies[2].handle`. The root is node 0."""
    paths, queue = {0: root}, [0]
    for holder in queue:
        if index in paths or holder >= len(nodes):
            break
        for label, part in edges(nodes[holder]):
            if part not in paths:
                path = (paths[holder] + _describe_edge(nodes[holder], label)).removeprefix(".")
                paths[part] = path if len(path) < 200 else f"{path[:80]}...{path[-80:]}"
                queue.append(part)
    return paths.get(index, root).removeprefix(".") or "the simulator"


def _describe_edge(node: Node, label: str | int) -> str:
    name, state, parts, _ = node
    if isinstance(label, str):
        return f".{label}"
    if name == "function":
        return f".__closure__[{label}]"
    if name == "method":
        return ".__self__"
    if type(state) is dict and "keys" in state and label >= state["keys"]:
        key = parts[label - state["keys"]]
        return "[...]" if type(key) is list else f"[{key!r}]"
    return f"[{label}]"
