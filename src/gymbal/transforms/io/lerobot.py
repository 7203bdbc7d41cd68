"""The processor files of a LeRobot checkpoint."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gymbal._utils.files import as_path, read_json, read_tensors
from gymbal.core.errors import FormatError, UsageError
from gymbal.stats.layouts import group_tensors
from gymbal.transforms.arguments import are_equal
from gymbal.transforms.base import Transform, check_keys
from gymbal.transforms.builtin.keys import Rename
from gymbal.transforms.builtin.normalize import Normalize
from gymbal.transforms.builtin.scaling import require_fit

_MODES: dict[str, dict[str, Any]] = {
    "MEAN_STD": {"mode": "mean_std"},
    "MIN_MAX": {"mode": "min_max"},
    "QUANTILES": {"mode": "quantile"},
    "QUANTILE10": {"mode": "quantile", "quantiles": ("q10", "q90")},
}
# A pipeline takes any batch shape, and leaves arrays on their device.
_NEEDLESS = ("to_batch_processor", "device_processor")
_KNOWN = {
    "policy_preprocessor.json": (*_NEEDLESS, "rename_observations_processor", "normalizer_processor"),
    "policy_postprocessor.json": (*_NEEDLESS, "unnormalizer_processor"),
}


def read_processors(given: str | os.PathLike[str], skip: Sequence[str]) -> list[Transform]:
    folder = as_path(given)
    skipped = check_keys(skip, "skip") if skip else ()
    before, after = (_read(folder / name, skipped) for name in _KNOWN)
    there, back = (
        [stage._state() for stage in stages if stage.keys == ("action",)] for stages in (before, after)
    )
    if not are_equal(there, back):
        raise FormatError(f"the two processors in {folder} do not scale the action alike")
    return before


def _read(path: Path, skip: Sequence[str]) -> list[Transform]:
    documents = read_json(path)
    try:
        (document,) = documents
        steps = [(step.get("registry_name") or step["class"], step) for step in document["steps"]]
        if strangers := [name for name, _ in steps if name not in (*_KNOWN[path.name], *skip)]:
            raise UsageError(
                f"unknown processor steps {strangers}: do their work yourself, and name them in skip=[...]"
            )
        return [
            stage for name, step in steps if name not in skip for stage in _stages(name, step, path.parent)
        ]
    except UsageError as error:
        raise FormatError(f"{path}: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise FormatError(f"{path} is not a LeRobot processor ({type(error).__name__}: {error})") from error


def _stages(name: str, step: Mapping[str, Any], folder: Path) -> Iterator[Transform]:
    config = step.get("config", {})
    if config.get("float_dtype") not in (None, "float32"):
        raise UsageError(
            f"{name} casts to {config['float_dtype']}: do that yourself, and name it in skip=[...]"
        )
    if config.get("rename_map"):
        yield Rename(config["rename_map"])
    if not name.endswith("normalizer_processor"):
        return
    stats, chosen = _read_state(step.get("state_file"), folder), config.get("normalize_observation_keys")
    for key, feature in config["features"].items():
        mode = config["norm_map"].get(feature["type"], "IDENTITY")
        if mode != "IDENTITY" and (feature["type"] == "ACTION" or chosen is None or key in chosen):
            if mode not in _MODES:
                raise UsageError(f"{key} has the unknown mode {mode!r}; the known ones are {list(_MODES)}")
            if key not in stats:
                raise UsageError(f"there are no statistics for {key!r}, only for {list(stats)}")
            stage = Normalize(key, stats, convention="lerobot", eps=config.get("eps"), **_MODES[mode])
            for entry in stage._stats.values():
                require_fit("its statistics", next(iter(entry.values())).shape, key, feature["shape"])
            yield stage


def _read_state(name: str | None, folder: Path) -> dict[str, Any]:
    if name is None:
        return {}
    if Path(name).name != name:
        raise UsageError(f"the state_file {name!r} lies outside the folder")
    return group_tensors(read_tensors(folder / name)[0])
