"""The ids of the compiled simulators that come with gymbal."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gymbal.compiled.simulator import Simulator
from gymbal.compiled.worlds import SIMULATORS
from gymbal.compiled.worlds.mujoco import TASKS
from gymbal.core.errors import unknown

_BY_ID = {name: replace(simulator, name=f"compiled:{name}") for name, simulator in SIMULATORS.items()}
IDS = [f"compiled:{name}" for name in (*SIMULATORS, *TASKS)]


def find(name: str, kwargs: Mapping[str, Any]) -> Simulator:
    if name in TASKS:
        names = list(inspect.signature(TASKS[name]).parameters)
        simulator = TASKS[name](**{each: kwargs[each] for each in names if each in kwargs})
        own, names = kwargs.get("model_fields", ()), [*names, "model_fields"]
        return replace(simulator, name=f"compiled:{name}", model_fields=own, built_from=names)
    if name not in SIMULATORS:
        raise unknown("id", f"compiled:{name}", IDS)
    return _BY_ID[name]
