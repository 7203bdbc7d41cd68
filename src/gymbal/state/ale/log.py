"""A log of the calls to ALE's emulator since its game was last reset, and their replay.

ALE's own state lacks the action that sticks, both frame buffers, the sprites' masks, and whether a frame is
half drawn. A replay brings those back. It begins at a checkpoint some 100 to 200 frames back, and if that
does not end in the saved state and screens, at the reset.
"""

from __future__ import annotations

import re
import struct
import zlib
from array import array
from collections import deque
from typing import Any

import numpy as np
from ale_py import ALEInterface, ALEState

from gymbal.arrays.backend import Array
from gymbal.core.errors import SimulatorError, SnapshotError

_PERIOD = 100
"""The frames between checkpoints. A checkpoint costs about as much as one frame."""
_LONGEST = 2**24
"""The bytes in a log beyond which it is dropped, so that a game which is never reset fills no memory."""
_SETTINGS = (
    "repeat_action_probability",
    "frame_skip",
    "max_num_frames_per_episode",
    "truncate_on_loss_of_life",
    "color_averaging",
)
_GENERATOR = re.compile(rb"(?:\d+ ){623,}\d+")
"""A Mersenne Twister as text. The last one in a state decides which actions stick."""


class LoggedALE(ALEInterface):
    """A stand-in for the emulator `ale`, which logs the calls that change its game."""

    def __init__(self, ale: ALEInterface) -> None:
        super().__init__()
        self._ale = ale
        for name in vars(ALEInterface).keys() - vars(LoggedALE).keys():
            if not name.startswith("_"):
                setattr(self, name, getattr(ale, name))
        self._note_loaded()

    def act(self, action: Any, paddle_strength: float = 1.0) -> int:
        reward: int = self._ale.act(action, paddle_strength)
        self._actions.append(getattr(action, "_value_", action))
        self._strengths.append(paddle_strength)
        if (len(self._actions) + 1) % _PERIOD < 2:  # two frames in a row, for the two frame buffers
            self._take_checkpoint()
        return reward

    def reset_game(self) -> None:
        self._begin_log(self._state())
        self._ale.reset_game()

    def loadROM(self, rom: Any) -> None:
        self._ale.loadROM(rom)
        self._note_loaded()

    def restoreState(self, state: ALEState) -> None:
        self._call("restoreState", np.frombuffer(state.serialize(), np.uint8))

    restoreSystemState = restoreState

    def setRAM(self, index: int, value: int) -> None:
        self._call("setRAM", int(index), int(value))

    def setMode(self, mode: int) -> None:
        self._call("setMode", int(mode))

    def setDifficulty(self, difficulty: int) -> None:
        self._call("setDifficulty", int(difficulty))

    def reseed(self, seed: int) -> None:
        """Draw anew which actions will stick."""
        self._call("reseed", seed)

    def get_log(self) -> dict[str, Any]:
        """The log as JSON values and arrays."""
        if not self._is_whole:
            raise SnapshotError("is an ALE game that has run for too long without a `reset_game`")
        frame, state = self._checkpoints[0] if len(self._checkpoints) == 2 else (0, ALEState())
        return {
            "settings": dict(self.settings),
            "start": np.frombuffer(self._start, np.uint8),
            "actions": np.array(self._actions, np.uint8),
            "strengths": np.array(self._strengths, np.float32),
            "calls": list(self._calls),
            "checkpoint": [frame, np.frombuffer(state.serialize(), np.uint8)],
            "checksum": self._checksum(),
        }

    def replay(self, log: dict[str, Any]) -> None:
        """Bring the game, and this log, to where `log` ends."""
        # With more sticking, the action at the checkpoint might be a wrong one that is still held.
        if log["checkpoint"][0] and self.settings["repeat_action_probability"] < 0.75:
            self._go_to_checkpoint(log)
            if self._replay_rest(log):
                return
        self._ale.restoreState(ALEState(log["start"].tobytes()))
        self.reset_game()
        if not self._replay_rest(log):
            raise SimulatorError("ALE's replay of the saved episode ended in another state")

    def _go_to_checkpoint(self, log: dict[str, Any]) -> None:
        frame, state = log["checkpoint"][0], ALEState(log["checkpoint"][1].tobytes())
        actions, strengths = log["actions"][:frame], log["strengths"][:frame]
        self._ale.restoreState(state)
        for _ in range(4):  # so that the last action is held, as it most likely was
            self._ale.act(int(actions[-1]), float(strengths[-1]))
        self._ale.restoreState(state)
        self._begin_log(log["start"].tobytes())
        self._actions.extend(actions.tobytes())
        self._strengths.frombytes(strengths.tobytes())
        self._checkpoints.append((frame, state))
        for call in log["calls"]:
            if call[0] < frame:
                self._note(*call)

    def _replay_rest(self, log: dict[str, Any]) -> bool:
        """Make the calls in `log` that this log lacks. Returns whether that gave the saved game."""

        def act_until(frame: int) -> None:
            rest = slice(len(self._actions), frame)
            for action, strength in zip(log["actions"][rest], log["strengths"][rest], strict=True):
                self.act(int(action), float(strength))

        for frame, *call in log["calls"][len(self._calls) :]:
            act_until(frame)
            self._call(*call)
        act_until(len(log["actions"]))
        return bool(self._checksum() == log["checksum"])

    def _call(self, name: str, *args: Any) -> None:
        if name == "reseed":
            self._ale.restoreState(ALEState(_with_seed(self._state(), *args)))
        elif name == "restoreState":
            self._ale.restoreState(ALEState(args[0].tobytes()))
        elif name in ("setRAM", "setMode", "setDifficulty"):  # the name may come from a file
            getattr(self._ale, name)(*args)
        self._note(len(self._actions), name, *args)

    def _note(self, frame: int, name: str, *args: Any) -> None:
        self._calls.append([frame, name, *args])
        self._take_room(100 + getattr(args[0], "nbytes", 0))

    def _note_loaded(self) -> None:
        state = self._state()
        self.settings: dict[str, Any] = {"game's MD5": state[32:64].decode()}
        self.settings |= {name: self._ale.getFloat(name) for name in _SETTINGS}
        self._begin_log(state)
        self._note(0, "restoreState", np.frombuffer(state, np.uint8))  # a replay begins with a reset

    def _begin_log(self, start: bytes) -> None:
        self._start, self._is_whole, self._room = start, True, _LONGEST
        self._actions, self._strengths = bytearray(), array("f")
        self._calls: list[list[Any]] = []
        """The frame, name and arguments of each call but `act`."""
        self._checkpoints: deque[tuple[int, ALEState]] = deque(maxlen=2)
        self._screens: deque[Array] = deque(maxlen=2)

    def _take_checkpoint(self) -> None:
        self._screens.append(self._ale.getScreen())
        if (frame := len(self._actions)) % _PERIOD == 0:
            self._checkpoints.append((frame, self._ale.cloneState(include_rng=True)))
            self._take_room(5 * _PERIOD)

    def _take_room(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            self._begin_log(b"")
            self._is_whole = False

    def _state(self) -> bytes:
        return self._ale.cloneState(include_rng=True).serialize()

    def _checksum(self) -> int:
        screens = np.stack([self._ale.getScreen(), *self._screens])
        return zlib.crc32(self._state() + screens.tobytes())


def _with_seed(state: bytes, seed: int) -> bytes:
    """A serialised state with another generator. ALE itself takes a seed only when it loads a game."""
    *_, old = _GENERATOR.finditer(state)
    words = np.random.SeedSequence(seed).generate_state(624).tolist()
    text = b" ".join([b"%d" % word for word in words] + old[0].split()[624:])
    body = state[28 : old.start() - 4] + struct.pack("<i", len(text)) + text
    return state[:24] + struct.pack("<i", len(body)) + body + state[old.end() :]
