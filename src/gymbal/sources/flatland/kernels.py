"""The compiled loops that build Flatland's tree observations.

A cell is `row * width + column`, and a way is 0 to 3, clockwise from north. A place is `4 * cell + heading`.
A cell of the grid has four bits for each heading, which are the ways out, with north highest in both.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.numba_cache import Function, cached_njit

_STATE, _PLACE, _COUNTDOWN, _SPEED = range(4)
"""The columns of `trains`. The place of one that is off the map is its start or its target."""
MOVING, DONE = 3, 6
"""Of Flatland's states. Those before MOVING are of trains that have yet to depart."""
_CROSSING = 0x8421
_ARRIVED, _SHARED = 16, 32
"""The bits of a booking, above one for each heading."""


class Network(NamedTuple):
    """What holds for a whole episode."""

    grid: Array
    """`[cells]`"""
    strides: Array
    """`[4]`: what a move each way adds to the cell."""
    is_target: Array
    """`[cells]`: of any train."""
    targets: Array
    """`[trains]` cells."""
    distances: Array
    """`[trains, places]`: moves to the train's target."""
    paces: Array
    """`[trains]`: steps in a cell at top speed."""
    dwells: Array
    """`[trains]`: the same, rounded down without error."""


def _compile(function: Function) -> Function:
    """Compile with checks of bounds, since a track may run off the map."""
    return cached_njit(function, boundscheck=True)


@_compile
def _exits(grid: Array, place: int) -> Any:
    return grid[place >> 2] >> (12 - 4 * (place & 3)) & 15


@_compile
def _leads(exits: int, way: int) -> bool:
    return exits & (8 >> (way & 3)) != 0


@_compile
def _count(bits: int) -> int:
    count = 0
    while bits:
        bits, count = bits & (bits - 1), count + 1
    return count


@_compile
def _forward(exits: int, place: int) -> int:
    """The only way out, or else the heading."""
    for way in range(4):
        if exits == 8 >> way:
            return way
    return place & 3


@_compile
def _move(strides: Array, place: int, way: int) -> Any:
    return 4 * ((place >> 2) + strides[way & 3]) + (way & 3)


@_compile
def _nearer(network: Network, train: int, place: int) -> int:
    """The next place on a shortest path, the leftmost of equals. It is this one where no path is left."""
    if place >> 2 == network.targets[train]:
        return place
    exits, best, least = _exits(network.grid, place), place, np.inf
    forward = _forward(exits, place)
    for way in range(forward - 1, forward + 2):
        if _leads(exits, way):
            ahead = _move(network.strides, place, way)
            if network.distances[train, ahead] < least:
                best, least = ahead, network.distances[train, ahead]
    return best


@_compile
def predict(network: Network, trains: Array, plans: Array, bookings: Array) -> None:
    """Where each train will be on its shortest path: `plans` has `[trains, times]` cells.

    `bookings`, `[times, cells]` and zero, gets the same by cell.
    """
    times = len(bookings)
    for train in range(len(trains)):
        place, dwell = int(trains[train, _PLACE]), network.dwells[train]
        mark = _ARRIVED if trains[train, _STATE] == DONE else 0
        for time in range(times):
            # The library's path has one move fewer than its prediction has steps.
            if time % dwell == 0 and 0 < time // dwell < times - 1:
                place = _nearer(network, train, place)
            plans[train, time] = cell = place >> 2
            bookings[time, cell] |= mark | 1 << (place & 3) | (_SHARED if bookings[time, cell] else 0)


@_compile
def _has_conflict(plan: Array, bookings: Array, due: int, place: int, exits: int) -> bool:
    """Whether a train that is due here then would face another. Only the nearest shared time counts."""
    cell = place >> 2
    for time in (due, max(due - 1, 0), min(due + 1, len(bookings) - 1)):
        booked = bookings[time, cell]
        if booked & _SHARED or (booked and plan[time] != cell):
            for heading in range(4):
                if booked >> heading & 1 and heading != place & 3 and _leads(exits, heading + 2):
                    return True
            return bool(booked & _ARRIVED)
    return False


@_compile
def _occupancy(cells: int, trains: Array) -> Array:
    """`[cells, 2]`: the last train that is in each or -1, and how many wait to depart from it."""
    occupancy = np.zeros((cells, 2), np.int32)
    for cell in range(cells):
        occupancy[cell, 0] = -1
    for train in range(len(trains)):
        if trains[train, _STATE] < MOVING:
            occupancy[int(trains[train, _PLACE]) >> 2, 1] += 1
        elif trains[train, _STATE] != DONE:
            occupancy[int(trains[train, _PLACE]) >> 2, 0] = train
    return occupancy


@_compile
def _walk(scene: Any, train: int, stretch: int, start: Array) -> Any:
    """Follow the track from `start`, to a fork, a dead end or the target.

    It gives the three groups of that node, then where it ends, how far that is, and the ways on.
    """
    network, trains, plans, bookings, occupancy, visited_by = scene
    grid, strides, is_target, targets, distances, paces, _ = network
    own = other = met = conflict = trailing = end = np.inf
    along = against = countdown = queued = 0.0
    place, far, slowest, ways_on, plan = start[0], start[1], 1.0, 0, plans[train]
    while True:
        cell, exits = place >> 2, _exits(grid, place)
        there = occupancy[cell, 0]
        if there >= 0:
            met, countdown = min(met, far), max(countdown, trains[there, _COUNTDOWN])
            queued += occupancy[cell, 1]  # the library overlooks a queue at an empty cell
            if trains[there, _PLACE] == place:
                along, slowest = along + 1, min(slowest, trains[there, _SPEED])
            else:
                against += 1
        due = int(far * paces[train])
        if due < len(bookings) and far < conflict and _has_conflict(plan, bookings, due, place, exits):
            conflict = far
        if cell == targets[train]:
            own = end = far
            break
        if is_target[cell]:
            other = min(other, far)
        if visited_by[place] == stretch:  # a ring, which has no end
            break
        visited_by[place], choices, tracks = stretch, _count(exits), _count(grid[cell])
        if choices < 2 < tracks and grid[cell] != _CROSSING:
            trailing = min(trailing, far)
        if choices != 1 or tracks == 1:
            end, ways_on = far if choices else np.inf, exits
            break
        place, far = _move(strides, place, _forward(exits, place)), far + 1
    left = 0.0 if cell == targets[train] else distances[train, place]
    groups = (own, other, met, conflict, trailing, end), left, (along, against, countdown, slowest, queued)
    return groups, place, far, ways_on


@_compile
def build_trees(
    network: Network,
    trains: Array,
    plans: Array,
    bookings: Array,
    data: Array,
    distance: Array,
    agents: Array,
) -> None:
    """Write the nodes that exist into each group's `[trains, numbers]`.

    In pre-order a parent comes before its children, so it need only note where each of them begins.
    """
    cells, size = len(network.grid), distance.shape[1]
    visited_by = np.zeros(4 * cells, np.int64)  # the stretch that last passed each place
    scene = network, trains, plans, bookings, _occupancy(cells, trains), visited_by
    # Each node's first place, how far that is, and the size of its tree.
    node_starts = np.zeros((size, 3), np.int64)
    for train in range(len(trains)):
        node_starts[0, 2] = size
        for node in range(size):
            if not node_starts[node, 2]:
                continue
            span, node_starts[node, 2] = node_starts[node, 2] // 4, 0
            if node:
                groups, place, far, exits = _walk(scene, train, train * size + node, node_starts[node])
            else:
                place, far = int(trains[train, _PLACE]), 0
                itself = 0.0, 0.0, trains[train, _COUNTDOWN], trains[train, _SPEED], 0.0
                groups = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0), network.distances[train, place], itself
                exits = _exits(network.grid, place)
            for index in range(6):
                data[train, 6 * node + index] = groups[0][index]
            distance[train, node] = groups[1]
            for index in range(5):
                agents[train, 5 * node + index] = groups[2][index]
            for turn in range(4 if span else 0):  # left, forward, right, back
                way, child = _forward(exits, place) + turn - 1, node + 1 + turn * span
                if _leads(exits, way):
                    node_starts[child, 0], node_starts[child, 1] = _move(network.strides, place, way), far + 1
                    node_starts[child, 2] = span
