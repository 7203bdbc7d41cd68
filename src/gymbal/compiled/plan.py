"""The batch that `make` asks for, and the check of its `env_kwargs`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gymbal.compiled.simulator import RENDER_ARGUMENTS, Simulator
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError, require_known
from gymbal.core.spec import Spec


class Plan(NamedTuple):
    """A simulator, and the arguments of `make` that its batch needs."""

    simulator: Simulator
    num_envs: int
    settings: Sequence[Mapping[str, Any]] = ({},)
    """The `env_kwargs`: one dict for all worlds, or one for each."""
    tolerates_faults: bool = False
    holds_departed: bool = False

    def limits(self) -> list[float]:
        """The limit on an episode's steps, for each of `settings`."""
        return [_check_settings(self.simulator, each) for each in self.settings]

    def spec(self) -> Spec:
        simulator, limit = self.simulator, max(self.limits())
        return Spec(
            num_envs=self.num_envs,
            observation_space=simulator.observation_space,
            action_space=simulator.action_space,
            agents=tuple(simulator.agents),
            reward_space=simulator.reward_space,
            max_episode_steps=None if limit == math.inf else int(limit),
            turn_based=simulator.turn_based,
            masked=simulator.legal is not None,
            render_fps=simulator.render_fps,
            holds_departed=self.holds_departed,
        )


def runs_as_python() -> bool:
    """Whether NUMBA_DISABLE_JIT is set."""
    import numba  # it is slow to import

    return bool(numba.config.DISABLE_JIT)


def _check_settings(simulator: Simulator, settings: Mapping[str, Any]) -> float:
    """The limit on an episode's steps. As in `gymnasium.make`, None keeps it and -1 lifts it."""
    known = [*simulator.parameters, *simulator.built_from, "max_episode_steps", "render_mode"]
    known += RENDER_ARGUMENTS if simulator.model else ()
    require_known("argument of a compiled simulator", settings, known)
    if settings.get("render_mode") not in (None, "rgb_array"):
        raise UsageError(f"a compiled simulator renders only 'rgb_array', not {settings['render_mode']!r}")
    limit = settings.get("max_episode_steps")
    limit = simulator.max_episode_steps if limit is None else limit
    return math.inf if limit in (None, -1) else check_int("max_episode_steps", limit, 1)
