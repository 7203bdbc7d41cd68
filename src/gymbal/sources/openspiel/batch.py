"""The Env over OpenSpiel's states.

A move takes a few microseconds, less than a `Game` spends on its records. So the loop over the worlds only
calls OpenSpiel, and the flags and rewards are worked out for all rows at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.core.arguments import ResetOptions, Seeds, options_of
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.core.step import MOVE_REWARD, Step
from gymbal.core.text import ANY_TEXT
from gymbal.core.world_state import WorldState
from gymbal.sources._common.adapter import Adapter
from gymbal.sources._common.serial_base import SerialBase

_CHANCE, _TERMINAL = -1, -4
"""Two of OpenSpiel's `PlayerId`s. Any other below 0 is that of a simultaneous move."""


class OpenSpielBatch(SerialBase[Adapter]):
    """A batch of `Match`es of one game. It plays chance's moves, and a reward is a change in a return."""

    def __init__(self, matches: list[Any], view: str) -> None:
        game, kind = matches[0].game, matches[0].game.get_type()
        self._matches, self._view, self._players = matches, view, game.num_players()
        self._is_sequential = kind.dynamics == kind.Dynamics.SEQUENTIAL
        self._has_early_rewards = kind.reward_model == kind.RewardModel.REWARDS
        self._observer, space = _observer_and_space(game, view)
        one = Spec(
            num_envs=1,
            agents=tuple(f"player_{player}" for player in range(self._players)),
            observation_space=space,
            action_space=spaces.Discrete(game.num_distinct_actions()),
            masked=True,
            turn_based=self._is_sequential and self._players > 1,
        )
        super().__init__(replace(one, num_envs=len(matches)), [Adapter(x, one) for x in matches], None)
        self._acting_rows, self._has_begun = np.zeros((2, self.spec.rows), bool)
        self._returns, self._reported_returns = np.zeros((2, self.spec.rows))
        self._masks = np.ones((self.spec.rows, one.action_size), bool)
        self._row_arrays = {"acting": self._acting_rows, "has_begun": self._has_begun, "masks": self._masks}
        self._row_arrays |= {"returns": self._returns, "paid": self._reported_returns}

    def _reset(self, seeds: Seeds, where: Array, options: ResetOptions) -> Step:
        if options and any(options_of(options, world) for world in np.flatnonzero(where).tolist()):
            raise UsageError("OpenSpiel's games take no reset options: give their parameters as env_kwargs")
        rows = where.repeat(self._players)
        self._has_begun[rows] = self._returns[rows] = self._reported_returns[rows] = False
        return self._play(where, "reset", lambda match, world: match.begin(seeds[world] if seeds else None))

    def _step(self, actions: list[Array], where: Array) -> Step:
        moves = (actions[0] * self._acting_rows).reshape(-1, self._players)  # 0 for those who have no move
        single, joint = moves.sum(axis=1).tolist(), [] if self._is_sequential else moves.tolist()

        def apply(match: Any, world: int) -> None:
            if joint and match.state.is_simultaneous_node():
                match.state.apply_actions(joint[world])
            else:
                match.state.apply_action(single[world])

        return self._play(where & self._rows.live, "step", apply)

    def _play(self, where: Array, doing: str, do: Callable[[Any, int], None]) -> Step:
        """`do` the match of each world in `where`, and go on to the next move of a player, or to the end."""
        players, choices, latest = self._players, self._masks.shape[1], self._rows.latest[0]
        moved, before = where.repeat(players), self._returns.copy()
        valid, ended = bytearray(len(moved)), bytearray(len(where))
        self._masks[moved] = False

        def move(worlds: Iterator[int]) -> None:
            running, observer, everyone = self.running, self._observer, range(players)
            tensor, masks = observer and observer.tensor.reshape(latest.shape[1:]), self._masks.ravel().data
            for world in worlds:
                running[0] = world
                do(match := self._matches[world], world)
                state, start = match.state, world * players
                while (mover := state.current_player()) == _CHANCE:
                    state.apply_action(_draw(state.chance_outcomes(), match.generator.random()))
                ended[world] = is_over = mover == _TERMINAL
                if is_over or self._has_early_rewards:
                    self._returns[start : start + players] = state.returns()
                for player in (mover,) if mover >= 0 else everyone:
                    legal, row = () if is_over else state.legal_actions(player), start + player
                    if not (legal or is_over):
                        continue
                    valid[row], offset = True, row * choices
                    for action in legal:
                        masks[offset + action] = True
                    if observer:
                        observer.set_from(state, player)
                        latest[row] = tensor
                    else:
                        latest[row] = getattr(state, self._view)(player)

        def build_step(_: object) -> Step:
            return self._build_step(where, np.frombuffer(valid, bool), np.frombuffer(ended, bool), before)

        return self._move_each(where.nonzero()[0].tolist(), doing, move, build_step)

    def _build_step(self, where: Array, valid: Array, ended: Array, before: Array) -> Step:
        """The Step in which the worlds in `where` have moved. `before` has the returns until then."""
        terminated, first = ended.repeat(self._players), valid & ~self._has_begun
        reward = ((self._returns - self._reported_returns) * valid).astype(np.float32)
        np.copyto(self._reported_returns, self._returns, where=valid)
        np.copyto(self._rows.live, ~ended, where=where)
        np.copyto(self._acting_rows, valid & ~terminated, where=where.repeat(self._players))
        self._has_begun |= valid
        self._masks[~self._acting_rows] = True
        move_reward = (self._returns - before).astype(np.float32)
        return Step(
            observation=self._rows.observation(),
            reward=reward,
            valid=valid,
            first=first,
            terminated=terminated,
            truncated=np.zeros(len(valid), bool),
            acting=self._acting_rows.copy(),
            world_done=~self._rows.live,
            legal=self._masks.copy(),
            info={MOVE_REWARD: move_reward, f"_{MOVE_REWARD}": np.ones(len(valid), bool)},
        )

    def _get_state(self, episodes: bool) -> WorldState:
        # A batch with restarts must know whose episodes a crash cuts short.
        in_episode = self._has_begun & self._rows.live.repeat(self._players)
        return super()._get_state(episodes) | {"in_episode": in_episode}

    def _identify(self) -> tuple[str, dict[str, str]]:
        return f"{self._matches[0].game} by {self._view}", super()._identify()[1]

    def _render(self, world: int) -> Array:
        raise UsageError("OpenSpiel draws no pictures: call('state.to_string') gives the position as text")


def _observer_and_space(game: Any, view: str) -> tuple[Any, spaces.Space[Any]]:
    """OpenSpiel's observer, which fills an array where a state's method builds a list. Text has none."""
    if view.endswith("string"):
        return None, ANY_TEXT
    from open_spiel.python.observation import INFO_STATE_OBS_TYPE, make_observation

    shape = getattr(game, f"{view}_shape")()
    observer = make_observation(game, INFO_STATE_OBS_TYPE if view.startswith("information") else None)
    return observer, spaces.Box(-np.inf, np.inf, tuple(shape), np.float32)


def _draw(outcomes: list[tuple[int, float]], uniform: float) -> int:
    """The outcome in whose share of the unit interval `uniform` lies."""
    for outcome, probability in outcomes:
        uniform -= probability
        if uniform < 0:
            return outcome
    return max(outcomes, key=lambda pair: pair[1])[0]  # rounding has left their sum below 1
