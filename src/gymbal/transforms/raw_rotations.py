"""Following the rotations that stages declare back to the dimensions of the raw action.

Earlier stages may rename, join, reorder or scale those dimensions. A stage of the user's cannot be asked how,
so each dimension of a raw action is nudged in turn, to see what moves.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from gymnasium.spaces import Text

from gymbal.arrays.backend import Array
from gymbal.core.errors import UsageError
from gymbal.transforms.memory import StreamContext
from gymbal.transforms.plan import Link, Plan
from gymbal.transforms.rotation_dims import RotationDims
from gymbal.transforms.spaces import Space, all_under, finite_bounds, root_of, under

_NUDGE = 1 / 16
"""The step, as a share of a dimension's range."""
_TOLERANCE = 1e-4


def raw_rotations(plan: Plan) -> list[RotationDims]:
    """The rotations in the raw action. The first stage to declare a dimension decides."""
    found: list[RotationDims] = []
    for index, link in enumerate(plan.links):
        for dims in link.stage.rotations():
            taken = {(each.key, at) for each in found for at in each.indices}
            sources, writers = _sources(dims.key, plan.links[:index])
            if not any(root_of(key) == "action" for key in sources):
                continue
            if not writers:
                if taken.isdisjoint((dims.key, at) for at in dims.indices):
                    found.append(dims)
            elif plan.is_bound:
                found += _follow(dims, plan.first_stages(index), sources, taken)
            elif not _is_declared_again(dims, writers, found):
                raise UsageError(
                    f"{writers[0].stage!r} changes {dims.key} before {link.stage!r}, so its rotations can be "
                    "found only with spaces: use Pipeline(..., spaces=...) or .bind(spaces)"
                )
    return found


def _sources(key: str, links: list[Link]) -> tuple[set[str], list[Link]]:
    """The keys from which `key` is made, and the stages that make it."""
    sources, writers = {key}, []
    for link in reversed(links):
        if all_under(link.writes, sources) or all_under(sources, link.writes):
            sources |= {*link.reads}
            writers.append(link)
    return sources, writers


def _is_declared_again(dims: RotationDims, writers: list[Link], found: list[RotationDims]) -> bool:
    """Whether only stages of rotations came before, and one of theirs begins at the same dimension."""
    starts = [(each.key, each.indices[0]) for each in found]
    return (dims.key, dims.indices[0]) in starts and all(link.stage.rotations() for link in writers)


def _follow(
    dims: RotationDims, before: Plan, sources: set[str], taken: set[tuple[str, int]]
) -> list[RotationDims]:
    """The raw dimensions that become `dims`, unless they are taken."""
    spaces = {
        key: space
        for key, space in before.input_spaces.items()
        if key in sources and not isinstance(space, Text)
    }
    starts = {key: _start(space) for key, space in spaces.items()}

    def output(key: str | None = None, at: int = 0, steps: int = 0) -> Array:
        sample = {name: start.copy() for name, (start, _) in starts.items()}
        if key is not None:
            sample[key].flat[at] += steps * starts[key][1].flat[at]
        before.forward(sample, StreamContext(None))
        vectors = np.reshape(sample[dims.key], (-1, sample[dims.key].shape[-1]))
        return np.array(vectors[0, list(dims.indices)], float)

    base = output()
    actions = [key for key in under("action", spaces) if spaces[key].dtype.kind == "f"]
    changes = {(key, at): output(key, at, 1) - base for key in actions for at in range(starts[key][0].size)}
    causes = [[place for place, change in changes.items() if change[n]] for n in range(len(base))]
    if all(causes) and taken.issuperset(place for each in causes for place in each):
        return []
    places = [each[0] for each in causes if len(each) == 1]
    is_plain = (
        len(set(places) - taken) == len(base)
        and len({key for key, _ in places}) == 1
        and len(spaces[places[0][0]].shape) <= 1
        and all(np.allclose(base - output(*place, -1), changes[place], _TOLERANCE, 0) for place in places)
    )
    if not is_plain:
        raise UsageError(
            f"the rotation in {dims.key}{list(dims.indices)} is not just moved or scaled from one vector of "
            "the raw action: declare the raw one first, as a Rotation from its form to itself does"
        )
    key, indices = places[0][0], [at for _, at in places]
    start, step = (each.ravel()[indices].astype(float) for each in starts[key])
    gain = np.array([changes[place][n] for n, place in enumerate(places)]) / step
    gain, offset = gain * dims.gain, (base - gain * start) * dims.gain + dims.offset
    if np.allclose(gain, 1, 0, _TOLERANCE) and np.allclose(offset, 0, 0, _TOLERANCE):
        return [RotationDims(key, dims.form, indices)]
    return [replace(dims, key=key, indices=indices, gain=tuple(gain.tolist()), offset=tuple(offset.tolist()))]


def _start(space: Space) -> tuple[Array, Array]:
    """A value near the middle of the space, though not zeros, and a step for each dimension."""
    low, high = finite_bounds(space)
    share = np.random.default_rng(0).uniform(0.45, 0.55, space.shape)
    return np.array(low + share * (high - low), space.dtype), np.array((high - low) * _NUDGE)
