"""`get_attr` and `set_attr` of a compiled simulator, whose attributes are its state and parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.compiled.simulator import Simulator
from gymbal.compiled.table import Table
from gymbal.core.errors import UsageError, unknown


def answer(simulator: Simulator, table: Table, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
    """Do `method` in the worlds that `where` chooses. `args` are those of `BatchEnv._rpc`."""
    name, known = args[0], ["state", *simulator.state, *simulator.parameters]
    if method == "call":
        raise UsageError(f"a compiled simulator has no methods, only the attributes {', '.join(known)}")
    if name not in known:
        raise unknown("attribute", name, known)
    if method == "get_attr":
        return _read_state(simulator, table, where) if name == "state" else read_field(table, name, where)
    given = _split_state(simulator, args[1]) if name == "state" else {name: args[1]}
    converted = {part: simulator.fields[part].convert(part, value) for part, value in given.items()}
    for part, value in converted.items():
        table.write(part, value, where)
    return []


def read_field(table: Table, name: str, where: Array) -> list[Any]:
    """Each chosen world's value: a Python number, or an array."""
    values = table.read(name, where)
    return list(values if values.ndim > 1 else values.tolist())


def _read_state(simulator: Simulator, table: Table, where: Array) -> list[Any]:
    """Each world's whole state: a dict if the simulator's is one, and else an array."""
    parts = [read_field(table, name, where) for name in simulator.state]
    worlds = [[part[index] for part in parts] for index in range(np.count_nonzero(where))]
    if simulator.is_typed:
        return [dict(zip(simulator.state, values, strict=True)) for values in worlds]
    return list(np.array(worlds))


def _split_state(simulator: Simulator, value: Any) -> Mapping[str, Any]:
    names = list(simulator.state)
    if isinstance(value, Mapping) and set(value) == set(names):
        return value
    if simulator.is_typed or np.shape(value) != (len(names),):
        kind = "a dict of " if simulator.is_typed else ""
        raise UsageError(f"state is {kind}({', '.join(names)}), not {value!r}")
    return dict(zip(names, value, strict=True))
