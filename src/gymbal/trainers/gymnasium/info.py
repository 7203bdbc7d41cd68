"""Batched info in the form that Gymnasium's vector wrappers read."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info, info_columns
from gymbal.core.step import Step
from gymbal.trainers._common.infos import RAW_EPISODE, free_name, set_aside, text_name

_RESERVED = ("final_obs", "final_info", RAW_EPISODE)


def gymnasium_info(info: Info) -> Info:
    """A batch's info without the entries that Gymnasium's wrappers would misread."""
    if not info:
        return info
    # The statistics of a RecordEpisodeStatistics inside the simulator keep their name.
    episode = info.get("episode")
    has_statistics = isinstance(episode, Mapping) and "r" in episode and "l" in episode
    return _with_plain_names(set_aside(info, _RESERVED if has_statistics else (*_RESERVED, "episode")))


def with_mask(info: Info, latest: Step, given: Array | None = None) -> Info:
    """The info with `legal` as `action_mask`, in the rows of the mask `given`: by default all."""
    if latest.legal is None:
        return info
    given = np.ones(len(latest.legal), bool) if given is None else given
    own = info.get("action_mask")
    if isinstance(own, np.ndarray) and own.shape == latest.legal.shape:  # its dtype stays, and its last mask
        mask = np.where((latest.acting & given)[:, None], latest.legal, own)
    else:
        info = set_aside(info, ["action_mask"])
        mask = (latest.legal & given[:, None]).astype(np.int8)  # `Discrete.sample` takes no other dtype
    return {**info, "action_mask": mask, "_action_mask": given}


def _with_plain_names(info: Info) -> Info:
    """The info with names that `DictInfoToList` keeps: strings that begin with no underscore."""
    renamed = {}
    for name, column in info_columns(info):
        new = free_name(name, info) if str(name).startswith("_") else text_name(name, info)
        renamed[new] = _with_plain_names(column) if isinstance(column, dict) else column
        if f"_{name}" in info:
            renamed[f"_{new}"] = info[f"_{name}"]
    return renamed
