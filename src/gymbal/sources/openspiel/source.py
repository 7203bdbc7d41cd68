"""OpenSpiel's ids, and the simulator of one world."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gymbal.batch.base import BatchEnv
from gymbal.core.errors import UsageError, import_extra, require_known, unknown
from gymbal.sources._common.options import BatchedFactory, Options
from gymbal.sources.openspiel.batch import OpenSpielBatch

_VIEWS = ("information_state_tensor", "observation_tensor", "information_state_string", "observation_string")
"""What a player may be shown, by the name of OpenSpiel's method. The default is the first that a game has."""


class Matches(NamedTuple):
    """What an id makes: a game, the view that its players get, and a number of worlds."""

    game: Any
    view: str | None = None
    num_envs: int = 1


def find(name: str, kwargs: Mapping[str, Any]) -> BatchedFactory:
    """The factory of an id, which may have parameters, as in `leduc_poker(players=3)`."""
    return BatchedFactory(partial(_load, name, dict(kwargs)))


def adapt(simulator: Any, options: Options) -> BatchEnv:
    game, view, num_envs = simulator if isinstance(simulator, Matches) else Matches(simulator)
    kind, seed_name = game.get_type(), _seed_name(game)
    if kind.dynamics == kind.Dynamics.MEAN_FIELD:
        raise UsageError(
            f"{kind.short_name} is a mean-field game, whose moves depend on a whole population's policy: "
            "use OpenSpiel's own mfg algorithms"
        )
    if kind.chance_mode == kind.ChanceMode.SAMPLED_STOCHASTIC and not seed_name:
        raise UsageError(
            f"{game} draws its chance by itself and has no rng_seed, so no seed could fix its episodes: "
            "use a game that lists its chance outcomes"
        )
    if not game.num_distinct_actions():
        raise UsageError(f"{kind.short_name} does not number its actions, so they fit no Discrete space")
    offered = [name for name in _VIEWS if getattr(kind, f"provides_{name}")]
    if view not in [None, *offered] or not offered:
        raise UsageError(f"{kind.short_name} offers the observations {offered}, and not {view or 'any'}")
    return OpenSpielBatch([Match(game, seed_name) for _ in range(num_envs)], view or offered[0])


class Match:
    """The simulator of one world: a `game`, its `state`, and the `generator` of its chance.

    `seed_name` is the parameter that seeds a game which draws by itself.
    """

    def __init__(self, game: Any, seed_name: str | None) -> None:
        self.game, self.generator = game, np.random.default_rng()
        self.state: Any = None
        self.metadata = {"name": str(game)}
        self._seed_name, self._seed = seed_name, 0

    def begin(self, seed: int | None) -> None:
        """Start an episode, before any move of chance."""
        if seed is not None:
            self.generator = np.random.default_rng(seed)
        if self._seed_name:
            self._seed = int(self.generator.integers(2**30))
        self.state = self._new_state()

    def gymbal_get_state(self) -> list[Any]:
        return [self.generator, self._seed, None if self.state is None else self.state.history()]

    def gymbal_set_state(self, saved: list[Any]) -> None:
        """Play the saved moves again. OpenSpiel's own serialisation leaves out what a game has drawn."""
        self.generator, self._seed, history = saved
        state: Any = None if history is None else self._new_state()
        self.state = state
        moves = iter(history or ())
        for move in moves:
            if state.is_simultaneous_node():
                state.apply_actions([move, *(next(moves) for _ in range(state.num_players() - 1))])
            else:
                state.apply_action(move)

    def _new_state(self) -> Any:
        if not self._seed_name:
            return self.game.new_initial_state()
        import pyspiel

        # Such a game has one generator for all of its states, so each episode gets a game of its own.
        parameters = inner = self.game.get_parameters()
        while isinstance(inner.get("game"), dict):  # a transformed game, such as misere(game=...)
            inner = inner["game"]
        inner[self._seed_name] = self._seed
        return pyspiel.load_game(self.game.get_type().short_name, parameters).new_initial_state()


def _load(name: str, kwargs: Mapping[str, Any], num_envs: int) -> Matches:
    pyspiel, short_name = import_extra("pyspiel", "openspiel", "open-spiel"), name.partition("(")[0]
    if short_name.startswith("python_"):
        import_extra("open_spiel.python.games", "openspiel", "open-spiel")
    known = {kind.short_name: kind.parameter_specification for kind in pyspiel.registered_games()}
    if short_name not in known:
        raise unknown("id", f"openspiel:{short_name}", [f"openspiel:{each}" for each in known])
    require_known(f"argument of {short_name}", kwargs, [*known[short_name], "observation"])
    plain = {key: x.item() if isinstance(x, np.generic) else x for key, x in kwargs.items()}
    try:
        parameters = pyspiel.game_parameters_from_string(name) | plain
        view = parameters.pop("observation", None)
        game = pyspiel.load_game(parameters.pop("name"), parameters)
    except (RuntimeError, TypeError, LookupError) as error:
        raise UsageError(f"cannot make openspiel:{name}: {error}") from error
    if (seed_name := _seed_name(game)) in parameters:
        raise UsageError(f"{short_name} gets its {seed_name} from the world's seed: give that to reset")
    return Matches(game, view, num_envs)


def _seed_name(game: Any) -> str | None:
    if "random_start_player=True" in str(game):  # Hanabi's only draw of its own
        return "seed"
    return "rng_seed" if "rng_seed" in game.get_type().parameter_specification else None
