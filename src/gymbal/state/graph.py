"""The encoding of an object graph: a flat list of nodes, so that neither cycles nor depth matter.

An encoded graph is `{"root": part, "nodes": [node, ...]}`, and may have `constants`, `common` and
`incomplete`.
A part is a JSON scalar, or `[index]` for a node. A node is `[class name, state, parts, attributes]`:

- `state` is whatever its class needs besides, such as the data of an array.
- `parts` are a container's entries (a dict's keys, then its values). Many numbers are packed as one array.
- `attributes` has a part for each attribute's name.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from gymbal.state.arrays import has_same_bytes
from gymbal.state.native import Encoded

Part: TypeAlias = Any
Node: TypeAlias = list[Encoded]

CODE, LEFT, SKIPPED, TABLE, VIEW = "<code>", "<left out>", "<skipped>", "<table>", "<view>"
"""The names of the nodes that are not named after a class."""

BY_METHODS = "<gymbal_get_state>"
"""The state of a node whose one part is what that method gave."""

SETTINGS = frozenset(
    ["render_mode", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "env_fns"]
)
"""The attributes that say how a simulator was built. A restore keeps the live ones."""


def edges(node: Node) -> list[tuple[str | int, int]]:
    """The nodes that `node` refers to, each as its position or attribute name, and its index."""
    _, _, parts, attributes = node
    labelled = [*enumerate(parts if type(parts) is list else ()), *attributes.items()]
    return [(label, part[0]) for label, part in labelled if type(part) is list]


def reaches_left_out(nodes: Sequence[Node], index: int) -> bool:
    """Whether a node is one that was not saved, or holds one, however indirectly."""
    queue, seen = [index], {index}
    for holder in queue:
        queue += (new := {part for _, part in edges(nodes[holder])} - seen)
        seen |= new
    return any(nodes[each][0] == LEFT for each in seen)


def with_holders(nodes: Sequence[Node], indices: set[int]) -> set[int]:
    """These nodes, and all but the root that hold one of them, however indirectly."""
    holders: dict[int, list[int]] = {}
    for index, node in enumerate(nodes):
        for _, part in edges(node):
            holders.setdefault(part, []).append(index)
    found, queue = set(indices), list(indices)
    for index in queue:
        queue += (new := set(holders.get(index, ())) - found - {0})
        found |= new
    return found


def pair_equal(
    nodes: Sequence[Node],
    others: Sequence[Node],
    first: tuple[int, int],
    unequal: Collection[tuple[int, int]],
) -> list[tuple[int, int]] | None:
    """The pairs of nodes that the `first` pair leads to in two graphs. Returns None if any pair differs."""
    pairs, seen = [first], {first}
    for pair in pairs:
        name, state, parts, attributes = nodes[pair[0]]
        other_name, other_state, other_parts, other_attributes = others[pair[1]]
        if name == LEFT or other_name == SKIPPED:
            continue
        is_alike = (name, type(parts), len(parts)) == (other_name, type(other_parts), len(other_parts))
        is_alike = is_alike and attributes.keys() == other_attributes.keys()
        if pair in unequal or not (is_alike and is_equal(state, other_state)):
            return None
        inner = [*zip(parts, other_parts, strict=True)] if type(parts) is list else [(parts, other_parts)]
        for one, other in inner + [(part, other_attributes[key]) for key, part in attributes.items()]:
            if type(one) is not list or type(other) is not list:
                if not is_equal(one, other):
                    return None
            elif (next_pair := (one[0], other[0])) not in seen:
                seen.add(next_pair)
                pairs.append(next_pair)
    return pairs


def is_equal(one: Encoded, other: Encoded) -> bool:
    """Whether two trees are the same, bit for bit."""
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray):
        return has_same_bytes(one, other)
    if isinstance(one, dict):
        return is_equal([*one], [*other]) and is_equal([*one.values()], [*other.values()])
    if isinstance(one, list):
        return len(one) == len(other) and all(map(is_equal, one, other))
    return one.hex() == other.hex() if type(one) is float else bool(one == other)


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
