"""The usual preprocessing of Atari games, over ALE's single envs."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import AtariPreprocessing, TimeLimit

from gymbal.arrays.backend import Array
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError, import_extra, unknown
from gymbal.sources._common.options import Maker
from gymbal.sources.gymnasium.single import GymnasiumId

_SKIP, _STACK, _SIZE = 4, 4, 84
_FIXED = {"frameskip": 1, "obs_type": "grayscale", "sound_obs": False, "continuous": False}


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
    preset = AtariPreset(game)
    # Outermost, the limit counts the learner's steps and not ALE's frames.
    return TimeLimit(preset, limit) if limit else preset


class AtariPreset(AtariPreprocessing):
    """Gymnasium's `AtariPreprocessing` and a stack of its frames, with a step that calls ALE directly."""

    def __init__(self, game: Any) -> None:
        can_wait = game.unwrapped.get_action_meanings()[0] == "NOOP"
        super().__init__(game, noop_max=30 if can_wait else 0, frame_skip=_SKIP, screen_size=_SIZE)
        self.observation_space = gymnasium.spaces.Box(0, 255, (_STACK, _SIZE, _SIZE), np.uint8)
        self._frames = np.zeros((_STACK, _SIZE, _SIZE), np.uint8)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        frame, info = super().reset(seed=seed, options=options)
        self._frames = np.repeat(frame[None], _STACK, axis=0)
        return self._frames, info

    def step(self, action: Any) -> Any:
        if self.terminal_on_life_loss:  # `set_attr` may turn it on
            frame, *outcome = super().step(action)
            self._frames = np.concatenate([self._frames[1:], frame[None]])
            return self._frames, *outcome
        game: Any = self.env.unwrapped
        ale, button, (screen, earlier) = game.ale, game._action_set[action], self.obs_buffer
        shown, reward, is_over = screen.copy(), 0.0, False
        for frames_left in reversed(range(self.frame_skip)):
            reward += ale.act(button)
            if is_over := ale.game_over():  # as in Gymnasium, the last step then pools older screens
                break
            if frames_left < 2:
                ale.getScreenGrayscale(earlier if frames_left else screen)
        np.maximum(screen, earlier, out=screen)
        self._frames = np.concatenate([self._frames[1:], self._frames[-1:]])
        _redraw(self._frames[-1], screen, shown)
        self.game_over = is_over and ale.game_over(with_truncation=False)
        return self._frames, reward, self.game_over, is_over and ale.game_truncated(), game._get_info()


def _redraw(frame: Array, screen: Array, shown: Array) -> None:
    """Turn `frame`, which is `shown` resized, into `screen` resized.

    Resizing costs as much as emulating a frame, and most of a screen stays as it was. Each band of 5 of the
    usual 210 rows gives 2 rows that depend on no other band, so only the bands that changed are resized.
    """
    import cv2

    height, width = screen.shape
    bands = 42 if height == 210 else 1
    changed = (screen != shown).reshape(bands, -1).any(axis=1).nonzero()[0]
    if len(changed):
        rows = screen.reshape(bands, -1)[changed].reshape(-1, width)
        resized = cv2.resize(rows, (_SIZE, len(changed) * _SIZE // bands), interpolation=cv2.INTER_AREA)
        frame.reshape(bands, -1)[changed] = resized.reshape(len(changed), -1)
