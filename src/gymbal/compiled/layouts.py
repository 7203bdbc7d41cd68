"""The memory of one world, as a structured dtype: the user's attributes, and those of the kit."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from gymbal.batch.layout import Layout
from gymbal.compiled.generator import GENERATOR
from gymbal.compiled.simulator import Simulator
from gymbal.core.errors import UsageError
from gymbal.core.step import MOVE_REWARD

Dtype: TypeAlias = np.dtype[Any]

MOVING, OBSERVING, MASKING = 1, 2, 3
"""A world's `_is_running` while its `reset` or `step`, its `observe`, or its `legal` runs."""
WHOLE = "_whole"
"""The one field of the observation in a row, if its space is no Dict."""
_GENERATOR = [(name, np.uint64) for name in GENERATOR]
_MOST_BYTES = 2**31 - 2**20  # NumPy counts the bytes of a dtype in a C int


def observation_columns(simulator: Simulator) -> tuple[str, ...]:
    return tuple(f"_obs_{index}" for index in range(math.prod(simulator.observation_space.shape or ())))


def scalar_dtype(simulator: Simulator) -> Dtype:
    """A world of a simulator that `is_scalar`. Each field has eight bytes."""
    own = ("steps", "max_episode_steps", "_reward", "_terminated", "_is_running")
    floats = (*observation_columns(simulator), *own, *simulator.fields)
    return np.dtype([*_GENERATOR, *((name, np.float64) for name in floats)])


def record_dtype(simulator: Simulator, holds_departed: bool, extra: Sequence[Any] = ()) -> Dtype:
    """A world of any simulator, with `extra` fields.

    `_rows` has what a Step shows of each agent. With `holds_departed`, a second row for each keeps its last
    step until the world is over.
    """
    if (size := least_bytes(simulator, holds_departed)) > _MOST_BYTES:
        raise UsageError(f"one world needs {size // 2**20:,} MiB of memory, but may have at most 2 GiB")
    agents, action = len(simulator.agents), simulator.action_space
    fields: list[Any] = [
        *_GENERATOR,
        ("steps", np.int64 if simulator.is_typed else np.float64),
        ("max_episode_steps", np.float64),
        ("_reward", np.float64, (agents,)),
        ("_pending", np.float64, (agents,)),
        ("_agent", np.int32),  # whose row is being written, or -1
        ("_status", np.uint8, (agents,)),
        ("_terminated", bool, (agents,)),
        ("_truncated", bool, (agents,)),
        ("_done", bool),
        ("_is_running", np.uint8),
    ]
    if simulator.turn_based:
        fields.append(("turn", np.int64))
    elif simulator.is_game:
        number = np.float64 if np.dtype(action.dtype).kind == "f" else np.int64
        fields.append(("_actions", number, (agents, *(action.shape or ()))))
    fields += [(name, *field) for name, field in simulator.fields.items()]
    fields += [*extra, ("_rows", _row_dtype(simulator), (2 * agents if holds_departed else agents,))]
    dtype = np.dtype(fields, align=True)
    if simulator.is_game:
        return _with_aliases(
            dtype, {name: dtype[f"_{name}"] for name in ("reward", "terminated", "truncated")}
        )
    return _with_aliases(dtype, {"truncated": np.dtype(bool)}) if simulator.is_typed else dtype


def least_bytes(simulator: Simulator, holds_departed: bool) -> int:
    """About the size of a world. It is known also where that is too large for a dtype."""
    fields = simulator.fields
    row = Layout("observation", simulator.observation_space).row_bytes + 16
    row += sum(fields[name].nbytes for name in simulator.info)
    row += spaces.flatdim(simulator.action_space) if simulator.legal else 0
    own = sum(field.nbytes for field in fields.values()) + 96
    return own + row * len(simulator.agents) * (2 if holds_departed else 1)


def layout_digest(dtype: Dtype) -> str:
    """A short text that differs among layouts. Their `repr` differs among versions of NumPy too."""
    fields: Any = dtype.fields or {}
    parts = [(name, offset, kind.shape, layout_digest(kind.base)) for name, (kind, offset) in fields.items()]
    return hashlib.sha256(repr((dtype.str, parts)).encode()).hexdigest()[:16]


def find_field(dtype: Any, path: Sequence[str]) -> tuple[Dtype, int]:
    """The dtype and the offset of a nested field."""
    total = 0
    for name in path:
        dtype, offset = dtype.base.fields[name]
        total += offset
    return dtype, total


def leaf_paths(dtype: Dtype) -> Iterator[tuple[str, ...]]:
    """The path of each field that has no fields itself."""
    if dtype.names is None:
        yield ()
    for name in dtype.names or ():
        yield from ((name, *path) for path in leaf_paths(dtype[name]))


def _row_dtype(simulator: Simulator) -> Dtype:
    fields, space = simulator.fields, simulator.observation_space
    info = [(name, *fields[name]) for name in simulator.info]
    info += [(name, fields[name].dtype, fields[name].shape[1:]) for name in simulator.agent_info]
    # These tell of one call, so the next clears them.
    outcome: list[Any] = [(name, bool) for name in ("valid", "first", "terminated", "truncated", "crashed")]
    outcome += [("reward", np.float32), *([(MOVE_REWARD, np.float32)] if simulator.is_game else [])]
    outcome += [("info", info)]
    legal = [("legal", bool, (spaces.flatdim(simulator.action_space),))] if simulator.legal else []
    obs = _observation_fields(space if isinstance(space, spaces.Dict) else spaces.Dict({WHOLE: space}))
    flags = [("acting", bool), ("exists", bool)]  # the second is always true, as a mask in info is
    return np.dtype([("outcome", outcome), *flags, *legal, ("observation", obs)], align=True)


def _observation_fields(space: spaces.Dict) -> list[Any]:
    """A number is an array of one, so that `observe` can write into it."""
    return [
        (key, _observation_fields(part))
        if isinstance(part, spaces.Dict)
        else (key, part.dtype, part.shape or (1,))
        for key, part in space.spaces.items()
    ]


def _with_aliases(dtype: Dtype, aliases: dict[str, Dtype]) -> Dtype:
    """`dtype` with public names for some of the kit's fields. Other simulators may use those names freely."""
    fields: Any = dtype.fields
    public = {name: (kind, fields[f"_{name}"][1]) for name, kind in aliases.items()}
    formats, offsets = zip(*fields.values(), *public.values(), strict=True)
    layout = {"names": [*fields, *public], "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}
    return np.dtype(layout)  # type: ignore[call-overload, no-any-return]
