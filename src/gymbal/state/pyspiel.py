"""OpenSpiel's games, which are loaded again, and their states, which are replayed. Hanabi is one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyspiel

from gymbal.core.errors import SnapshotError
from gymbal.state.native import LEFT_OUT, Encoded, Native


def find_native(cls: type) -> Native | None:
    return {pyspiel.Game: _Game(), pyspiel.State: _State(), pyspiel.GameType: LEFT_OUT}.get(cls)


class _Game(Native):
    """A game, by its name and parameters."""

    is_resource = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        return str(obj)

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        name = state.partition("(")[0]
        if live is None or live.get_type().short_name != name:  # a file may not choose what is loaded
            raise SnapshotError(f"was a game of {name}, but is {live} now")
        return pyspiel.load_game(state)


class _State(Native):
    """A state, by all moves since the start, those of chance included."""

    is_immutable = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        state = {"moves": obj.history(), "text": str(obj)}
        _replay(pyspiel.load_game(str(obj.get_game())), state)
        return state

    def parts(self, obj: Any) -> Sequence[Any]:
        return [obj.get_game()]

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        return _replay(parts[0], state)


def _replay(game: Any, state: Encoded) -> Any:
    kind, replayed = game.get_type(), game.new_initial_state()
    is_replayable = kind.chance_mode != kind.ChanceMode.SAMPLED_STOCHASTIC
    for move in state["moves"]:
        if is_replayable := is_replayable and not replayed.is_simultaneous_node():
            is_replayable = move in replayed.legal_actions()
        if is_replayable:
            replayed.apply_action(move)
    if not is_replayable or str(replayed) != state["text"]:
        raise SnapshotError(
            f"is a state of {kind.short_name}, which a replay of its moves does not give again"
        )
    return replayed
