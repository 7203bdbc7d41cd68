"""The usual preprocessing of Atari games, over ALE's single envs."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, TimeLimit

from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError, import_extra, unknown
from gymbal.sources._common.options import Maker
from gymbal.sources.gymnasium.single import GymnasiumId

_SKIP = 4
_FIXED = {"frameskip": 1, "obs_type": "grayscale", "sound_obs": False}


def find(name: str, kwargs: Mapping[str, Any]) -> Maker:
    import_extra("ale_py", "atari", "ale-py")
    import_extra("cv2", "atari", "opencv-python-headless")
    games = [spec.id for spec in gymnasium.registry.values() if str(spec.entry_point).startswith("ale_py")]
    game = next((each for each in (f"ALE/{name}", name) if each in games), None)
    if game is None:
        known = [f"atari:{each.removeprefix('ALE/')}" for each in games]
        raise unknown("id", f"atari:{name}", known, "write a game as in atari:Pong-v5")
    for key, value in _FIXED.items():
        if kwargs.get(key, value) != value:
            raise UsageError(f"the Atari preset sets {key} itself: to choose it, use the id ale_py:{game}")
    # The preset skips frames itself, and reads from ALE the two of four screens that it needs. So the game's
    # own observations go unseen, and the RAM is the cheapest.
    settings = {**kwargs, **_FIXED, "obs_type": "ram"}
    limit = settings.pop("max_episode_steps", None)
    limit = None if limit is None else check_int("max_episode_steps", limit, 1)
    return partial(_make, GymnasiumId.find(f"ale_py:{game}", settings, []), limit)


def _make(bare: GymnasiumId, limit: int | None) -> Any:
    game: Any = bare()
    game.observation_space = gymnasium.spaces.Box(0, 255, game.unwrapped.ale.getScreenDims(), np.uint8)
    screen: Any = AtariPreprocessing(game, noop_max=30, frame_skip=_SKIP, screen_size=84)
    stacked: Any = FrameStackObservation(screen, 4)
    # Outermost, the limit counts the learner's steps and not ALE's frames.
    return TimeLimit(stacked, limit) if limit else stacked
