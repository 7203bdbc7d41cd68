"""The processor files of a LeRobot checkpoint."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from gymbal._utils.files import as_path, read_json, read_tensors
from gymbal.core.errors import FormatError, UsageError
from gymbal.stats.layouts import group_tensors
from gymbal.transforms.arguments import are_equal
from gymbal.transforms.base import Transform, check_keys
from gymbal.transforms.builtin.images import FloatImage
from gymbal.transforms.builtin.keys import Rename
from gymbal.transforms.builtin.normalize import Normalize
from gymbal.transforms.builtin.relative import Relative
from gymbal.transforms.builtin.scaling import Cast
from gymbal.transforms.spaces import under

_MODES: dict[str, dict[str, Any]] = {
    "MEAN_STD": {"mode": "mean_std"},
    "MIN_MAX": {"mode": "min_max"},
    "QUANTILES": {"mode": "quantile"},
    "QUANTILE10": {"mode": "quantile", "quantiles": ("q10", "q90")},
}
# A pipeline takes any batch shape, and leaves arrays on their device.
_NEEDLESS = ("to_batch_processor", "device_processor")
_RELATIVE = ("relative_actions_processor", "absolute_actions_processor")
_KNOWN = {
    "policy_preprocessor.json": ("rename_observations_processor", _RELATIVE[0], "normalizer_processor"),
    "policy_postprocessor.json": ("unnormalizer_processor", _RELATIVE[1]),
}
_STATE, _CAMERAS = "observation.state", "observation.images"
_WIDEST_ACTION = 2**16

_Steps: TypeAlias = list[tuple[str, Mapping[str, Any]]]
"""The name and the entry of each step in a file."""


def read_processors(given: str | os.PathLike[str], skip: Sequence[str], raw: bool) -> list[Transform]:
    """The stages of the preprocessor. The postprocessor must undo what they do to the action."""
    pre, post = (as_path(given) / name for name in _KNOWN)
    skipped = check_keys(skip, "skip") if skip else ()
    steps = {path: _read_steps(path, skipped) for path in (pre, post) if path == pre or path.exists()}
    unknown = [name for path in steps for name, _ in steps[path] if name not in _KNOWN[path.name] + _NEEDLESS]
    if unknown:
        raise FormatError(
            f"{pre.parent} has the unknown processor steps {list(dict.fromkeys(unknown))}: "
            "do their work yourself, and name them in skip=[...]"
        )
    forward = _read_stages(pre, steps[pre])
    backward = _read_stages(post, _read_steps(post, skipped))  # which refuses a missing file
    if not are_equal(_action_work(forward), _action_work(backward)[::-1]):
        raise FormatError(
            f"the two processors in {pre.parent} do not scale the action alike, or anchor it alike"
        )
    if not forward:
        raise FormatError(
            f"no step is left in {pre.parent} that renames, normalises or anchors, so the pipeline would do "
            "nothing. If a skipped step normalises, do that with T.Normalize and load_stats"
        )
    if raw:  # the features have the names that the renaming gives
        place = 1 if isinstance(forward[0], Rename) else 0
        forward[place:place] = _from_raw(pre, steps[pre])
    return forward


def _from_raw(path: Path, steps: _Steps) -> list[Transform]:
    """What LeRobot does to a simulator's observation before its preprocessor."""
    with _reading(path):
        features = [item for _, step in steps for item in step.get("config", {}).get("features", {}).items()]
        kinds = {key: feature["type"] for key, feature in features}
        # A nest stands for the cameras, since some policies take fewer than they declare.
        pictures = [key for key, kind in kinds.items() if kind == "VISUAL"]
        cameras = dict.fromkeys(_CAMERAS if under(_CAMERAS, [key]) else key for key in pictures)
        states = [key for key, kind in kinds.items() if kind in ("STATE", "ENV")]
        stages = [*map(FloatImage, cameras), *(Cast(key, "float32") for key in states)]
    if not stages:
        raise FormatError(f"{path} declares no observations for raw=True: use T.FloatImage on your cameras")
    return stages


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn what goes wrong with a file's content into a FormatError that names it."""
    try:
        yield
    except UsageError as error:
        raise FormatError(f"{path}: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise FormatError(f"{path} is not a LeRobot processor ({type(error).__name__}: {error})") from error


def _read_steps(path: Path, skip: Sequence[str]) -> _Steps:
    """The steps that are neither switched off nor skipped."""
    documents = read_json(path)
    with _reading(path):
        (document,) = documents
        steps = [(step.get("registry_name") or step["class"], step) for step in document["steps"]]
        if not all(isinstance(name, str) for name, _ in steps):
            raise TypeError("the name of a step is no text")
        return [
            (name, step)
            for name, step in steps
            if name not in skip and step.get("config", {}).get("enabled", name not in _RELATIVE)
        ]


def _read_stages(path: Path, steps: _Steps) -> list[Transform]:
    stages: list[Transform] = []
    with _reading(path):
        for name, step in steps:
            config = step.get("config", {})
            if config.get("float_dtype") not in (None, "float32"):
                raise UsageError(
                    f"{name} casts to {config['float_dtype']}: do that yourself, and name it in skip=[...]"
                )
            if config.get("rename_map"):
                stages.append(Rename(config["rename_map"]))
            elif name in _RELATIVE:
                stages.append(_relative(config, _action_width(steps, path.parent)))
            elif name.endswith("normalizer_processor"):
                stages += _normalizers(config, _read_state(step.get("state_file"), path.parent))
    return stages


def _action_work(stages: list[Transform]) -> list[object]:
    """What the stages do to the action: the coefficients of each Normalize, and None for a Relative."""
    return [stage.get_state() for stage in stages if stage.keys == ("action",)]


def _normalizers(config: Mapping[str, Any], stats: dict[str, Any]) -> Iterator[Transform]:
    """A stage for each feature. As in LeRobot, the statistics decide its width, not its declared shape."""
    chosen = config.get("normalize_observation_keys")
    kinds = {key: feature["type"] for key, feature in config["features"].items()}
    has_action = "action" in stats or "ACTION" in kinds.values()
    kinds = {
        key: kind for key, kind in kinds.items() if kind != "ACTION" and (chosen is None or key in chosen)
    }
    if has_action:  # LeRobot finds it under this key, whatever the features say
        kinds["action"] = "ACTION"
    for key, kind in kinds.items():
        mode = config["norm_map"].get(kind, "IDENTITY")
        if mode == "IDENTITY":
            continue
        if mode not in _MODES:
            raise UsageError(f"{key} has the unknown mode {mode!r}; the known ones are {list(_MODES)}")
        if key not in stats:
            raise UsageError(f"there are no statistics for {key!r}, only for {list(stats)}")
        entry = stats[key]
        if kind == "VISUAL":  # flat statistics are by colour
            entry = {name: x[:, None, None] if x.ndim == 1 else x for name, x in entry.items()}
        yield Normalize(key, {key: entry}, convention="lerobot", eps=config.get("eps"), **_MODES[mode])


def _relative(config: Mapping[str, Any], width: int | None) -> Relative:
    """Each dimension follows the same of the state, unless its name holds one of `exclude_joints`."""
    names = [str(name).lower() for name in config.get("action_names") or ()]
    excluded = [str(joint).lower() for joint in config.get("exclude_joints") or () if joint]
    absolute = {index for index, name in enumerate(names) if any(joint in name for joint in excluded)}
    if width is not None and width > _WIDEST_ACTION:
        raise UsageError(
            f"the action has {width:,} dimensions, which is past the limit of {_WIDEST_ACTION:,}"
        )
    indices = [None if index in absolute else index for index in range(width or len(names))]
    return Relative("action", _STATE, indices or None)


def _action_width(steps: _Steps, folder: Path) -> int | None:
    """The width of the action's statistics, or else the declared one."""
    for name, step in steps:
        if name.endswith("normalizer_processor"):
            entry = _read_state(step.get("state_file"), folder).get("action", {})
            shapes = [x.shape for statistic, x in entry.items() if statistic != "count"]
            shapes += [
                feature["shape"] for key, feature in step["config"]["features"].items() if key == "action"
            ]
            if shapes:
                return int(shapes[0][-1])
    return None


def _read_state(name: str | None, folder: Path) -> dict[str, Any]:
    if name is None:
        return {}
    if Path(name).name != name:
        raise UsageError(f"the state_file {name!r} lies outside the folder")
    return group_tensors(read_tensors(folder / name)[0])
