"""The spaces of a dataset's keys, and a pipeline's binding to them."""

from __future__ import annotations

from gymnasium.spaces import Box, Text

from gymbal.core.errors import UsageError
from gymbal.core.text import ANY_TEXT
from gymbal.datasets.selection import Selection
from gymbal.datasets.source import TASK, Feature, unbounded
from gymbal.transforms.pipeline import Pipeline
from gymbal.transforms.spaces import ANY_REWARD, Space, box, root_of

_MOST_CHARACTERS = 2**16


def find_space(selection: Selection, key: str) -> Space:
    """A key's own space if all the datasets agree on it, and else an unbounded one."""
    feature, *others = (source.features[key] for source in selection.used)
    space = feature.space if all(other.space == feature.space for other in others) else None
    if key == TASK and feature.kind == "text":
        characters = set("".join(selection.tasks)) | set(map(chr, range(32, 127)))
        return space or Text(_MOST_CHARACTERS, min_length=0, charset="".join(sorted(characters)))
    if feature.kind == "text":
        return space or ANY_TEXT
    if space is not None and space.dtype == feature.dtype:
        return space
    if isinstance(space, Box):
        return box(space.low, space.high, feature.shape, feature.dtype)
    return unbounded(feature.shape, feature.dtype)


def bind_pipeline(pipeline: Pipeline, selection: Selection, is_whole: bool) -> None:
    """Give a pipeline the chosen keys' spaces, or check its own. With `is_whole`, no key may be missing."""
    features = selection.features
    if pipeline.spaces is None:
        # Bookkeeping stays unbound, so that an Env or a robot can take the pipeline as it is.
        roots = {"observation", "action", *map(root_of, pipeline.keys)}
        spaces = {key: find_space(selection, key) for key in features if root_of(key) in roots}
        pipeline.bind(spaces | {"reward": ANY_REWARD} if "reward" in spaces else spaces)
        return
    for key, space in pipeline.spaces.items():
        if key in features and key != "reward" and (wanted := _describe(space)) != features[key].describe():
            raise UsageError(
                f"the pipeline is bound to {key} as {wanted}, but the dataset has {features[key].describe()}"
            )
    read = {key for stage in pipeline.transforms for key in (*(stage.spaces or ()), *stage.extra_keys)}
    missing = [key for key in pipeline.spaces if key in read - {"reward"} and key not in features]
    if missing and is_whole:
        raise UsageError(
            f"the pipeline reads {missing[0]!r}, but the dataset has {list(features)}: "
            "to go without it, choose `keys`"
        )


def _describe(space: Space) -> str:
    return "text" if isinstance(space, Text) else Feature("", space.shape, space.dtype).describe()
