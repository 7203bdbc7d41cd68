"""PettingZoo's envs, turn-based (AEC) and parallel, and their ids."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal._utils.copying import copy_containers
from gymbal.core.errors import SimulatorError, UsageError, import_extra, unknown
from gymbal.sources._common.game import Game
from gymbal.sources._common.introspection import is_a, layers_to_unwrapped, offers_pictures
from gymbal.sources._common.options import Maker, Options
from gymbal.sources._common.timing import step_limit, steps_per_second

_MASK = "action_mask"
_CHESS = "pettingzoo.classic.chess.chess:raw_env"
_OPEN_SPIEL = "shimmy.openspiel_compatibility:OpenSpielCompatibilityV0"


def find(name: str, kwargs: Mapping[str, Any]) -> Maker:
    """The maker of an id. `name` may begin with `module:`, for a module that registers it."""
    zoo = import_extra("pettingzoo", "pettingzoo")
    module, _, env_id = name.rpartition(":")
    if module or env_id.startswith("mpe/"):
        import_extra(module or "mpe2", "pettingzoo")
    errors = importlib.import_module("pettingzoo.env_registry.exceptions")
    for form in ("parallel", "aec"):
        with suppress(errors.PettingZooRegistryError):
            # The maker carries the registration, so a worker knows ids that the caller added.
            return partial(_make, zoo.spec(form, env_id), kwargs)
    known = [f"pettingzoo:{each}" for each in {**zoo.aec_registry, **zoo.parallel_registry}]
    raise unknown("id", f"pettingzoo:{name}", known)


def adapt(simulator: Any, options: Options) -> Game:
    from pettingzoo import AECEnv

    return (_Turns if isinstance(simulator, AECEnv) else _Parallel)(simulator, options)


def _make(registered: Any, kwargs: Mapping[str, Any]) -> Any:
    from pettingzoo.utils import conversions, wrappers

    def bare(env: Any) -> Any:
        """`env` without the checks that gymbal makes itself, once for the whole batch."""
        checks = (
            wrappers.OrderEnforcingWrapper,
            wrappers.AssertOutOfBoundsWrapper,
            wrappers.TerminateIllegalWrapper,
        )
        while type(env) in checks:
            env = env.env
        return env

    try:
        env = bare(registered.make(**copy_containers(dict(kwargs))))
    except (ImportError, TypeError) as error:
        raise UsageError(f"cannot make {registered.id}: {error}") from error
    if type(env) is conversions.aec_to_parallel_wrapper:
        env.aec_env = bare(env.aec_env)
    env._gymbal_make_twin = partial(registered.make, **{**kwargs, "render_mode": "rgb_array"})
    return env


class _Zoo(Game):
    """What the adapters of both forms share: spaces, masks, the critic's state and rendering."""

    unsaved = (*Game.unsaved, "_make_twin", "_twin", "_views")

    def __init__(self, env: Any, options: Options, **facts: Any) -> None:
        if not hasattr(env, "possible_agents"):
            raise UsageError(f"{env} has no possible_agents, but a batch needs a fixed row for each agent")
        agents = list(env.possible_agents)
        action_spaces = [env.action_space(agent) for agent in agents]
        is_masked = all(isinstance(space, spaces.Discrete | spaces.MultiDiscrete) for space in action_spaces)
        self._has_critic = options.critic
        self._make_twin: Any = getattr(env, "__dict__", {}).pop("_gymbal_make_twin", None)
        """It builds the same game with a render mode. Only a simulator from an id has it."""
        self._twin: Any = None
        state = _state_space(env) if options.critic else None
        self._views = {agent: _View(env.observation_space(agent), is_masked, state) for agent in agents}
        super().__init__(
            env,
            {agent: str(agent) for agent in agents},
            [view.space for view in self._views.values()],
            action_spaces,
            hold_departed=options.hold_departed,
            masked=is_masked,
            mask_is_optional=is_masked and not any(view.has_mask for view in self._views.values()),
            render_fps=steps_per_second(layers_to_unwrapped(env)),
            **facts,
        )

    def render(self) -> Any:
        core = self.env.unwrapped
        offered = offers_pictures(core)
        mode = getattr(core, "render_mode", None)
        if self._make_twin and offered and mode is None:
            return self._render_without_mode()
        if mode != "rgb_array":
            way_out = "make it with render_mode='rgb_array'" if offered else "use call('render')"
            raise UsageError(f"cannot render a simulator whose render_mode is {mode!r}: {way_out}")
        return self.env.render()

    def _render_without_mode(self) -> Any:
        """Render an id's world that has no render mode.

        With one, some games draw at every reset, or give other observations. Others load their pictures only
        if they are built with one. So the world borrows the mode, and a twin's canvas, just for this call.
        """
        if self._twin is None:
            self._twin = self._make_twin()
            self._twin.reset(seed=0)
        with ExitStack() as undo:
            for ours, theirs in zip(_cores(self.env), _cores(self._twin), strict=False):
                own, spare = vars(ours), vars(theirs)
                lent = {name: x for name, x in spare.items() if name not in own}
                lent |= {name: spare[name] for name in ("render_mode", "screen") if name in spare}
                undo.callback(_give_back, own, spare, {name: own[name] for name in lent if name in own}, lent)
                own.update(lent)
            return self.env.render()

    def _emit_one(self, agent: Any, observation: Any, state: Any, ends: tuple[Any, Any], info: Any) -> None:
        view = self._views.get(agent)
        if view is None:
            self._number(agent)  # it raises
            return
        if view.has_mask:
            mask = observation[_MASK]
        else:
            mask = info.get(_MASK) if self.spec.masked and hasattr(info, "get") else None
        self.emit(agent, view.unwrap(observation, state), *ends, mask, info)


class _Turns(_Zoo):
    """The adapter of an AEC env, whose agents take turns."""

    def __init__(self, env: Any, options: Options) -> None:
        super().__init__(env, options, turn_based=True)
        # OpenSpiel's games, such as Hanabi, take new entropy at each unseeded reset. So each gets a seed.
        parts = env.unwrapped, *vars(env.unwrapped).values()
        self._seeds = np.random.default_rng() if any(is_a(part, _OPEN_SPIEL) for part in parts) else None

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> None:
        if self._seeds is not None and seed is None:
            seed = int(self._seeds.integers(2**31))
        elif self._seeds is not None and seed is not None:
            self._seeds = np.random.default_rng([seed, 1])
        self.env.reset(seed=seed, options=options)
        self._move_on()

    def _step(self, actions: dict[Any, Any]) -> None:
        (action,) = actions.values()
        self.env.step(action)
        self._move_on()

    def after_restore(self) -> None:
        # Chess knows an action's move only once it has been in a mask, and keeps that in its module.
        if is_a(core := self.env.unwrapped, _CHESS) and not self.is_over:
            core.observe(core.agent_selection)

    def _move_on(self) -> None:
        """Play on up to the next turn of a living agent."""
        env = self.env
        # `last` has the final word on what is pending, since wrappers may change only that.
        self.add_rewards(env.rewards, pending=False)
        for _ in range(len(self._views) + 1):
            if not env.agents:
                return
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            self.add_pending_reward(agent, reward)
            self._emit_one(
                agent, observation, self._has_critic and env.state(), (terminated, truncated), info
            )
            if not (terminated or truncated):
                return
            env.step(None)
        raise SimulatorError(f"{env.agent_selection} stays in the game after its last turn")


class _Parallel(_Zoo):
    """The adapter of a ParallelEnv, whose agents act at once."""

    def __init__(self, env: Any, options: Options) -> None:
        from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper

        if isinstance(env, turn_based_aec_to_parallel_wrapper):
            raise UsageError("gymbal takes turn-based games as they are: pass the AEC env itself")
        limit = getattr(env.unwrapped, "max_cycles", None)
        steps = step_limit(layers_to_unwrapped(env), (), limit) if type(limit) is int else None
        super().__init__(env, options, max_episode_steps=steps)

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> None:
        observations, infos = self.env.reset(seed=seed, options=options)
        self._emit_all({}, observations, {}, {}, infos)

    def _step(self, actions: dict[Any, Any]) -> None:
        observations, rewards, terminations, truncations, infos = self.env.step(dict(actions))
        self.add_rewards(rewards)
        self._emit_all(actions, observations, terminations, truncations, infos)

    def _emit_all(
        self, acted: Any, observations: Any, terminations: Any, truncations: Any, infos: Any
    ) -> None:
        present, state = dict.fromkeys(self.env.agents), self._has_critic and self.env.state()
        for agent in {**acted, **present, **terminations, **truncations}:
            ends = terminations.get(agent, False), truncations.get(agent, False)
            if agent not in present and not any(ends):
                if agent in acted:
                    raise SimulatorError(f"{agent} left, but was neither terminated nor truncated")
            elif agent in observations:
                self._emit_one(agent, observations[agent], state, ends, infos.get(agent, {}))
            elif agent in acted or not any(ends):
                raise SimulatorError(f"{agent} got no observation")


class _View:
    """One agent's observation, without its mask and with any `critic`."""

    def __init__(self, own: Any, is_masked: bool, state: Any) -> None:
        self.has_mask = is_masked and isinstance(own, spaces.Dict) and _MASK in own.spaces
        parts = {name: part for name, part in own.items() if name != _MASK} if self.has_mask else {}
        self._is_wrapped, self._has_critic = list(parts) == ["observation"], state is not None
        self.space = (
            parts["observation"] if self._is_wrapped else spaces.Dict(list(parts.items())) if parts else own
        )
        self._is_dict = isinstance(self.space, spaces.Dict)
        if state is not None:
            parts = dict(self.space.spaces) if self._is_dict else {"observation": self.space}
            if "critic" in parts:
                raise UsageError("the observation has the key 'critic' already")
            self.space = spaces.Dict([*parts.items(), ("critic", state)])

    def unwrap(self, observation: Any, state: Any) -> Any:
        """The observation for `space`. A key that it lacks is never read, so the mask may stay."""
        observation = observation["observation"] if self._is_wrapped else observation
        if not self._has_critic:
            return observation
        return {**(observation if self._is_dict else {"observation": observation}), "critic": state}


def _state_space(env: Any) -> Any:
    for layer in layers_to_unwrapped(env):
        if hasattr(layer, "state_space"):
            return layer.state_space
    raise UsageError(f"critic needs the simulator's state() and state_space, which {env} lacks")


def _cores(env: Any) -> Iterator[Any]:
    """The game, and the further object in which some games keep their real state."""
    yield env.unwrapped
    if hasattr(inner := vars(env.unwrapped).get("env"), "render_mode"):
        yield inner


def _give_back(
    own: dict[str, Any], spare: dict[str, Any], kept: dict[str, Any], lent: dict[str, Any]
) -> None:
    """Undo a loan: move the names in `lent` from `own` back to `spare`, and restore those in `kept`."""
    spare.update({name: own.pop(name) for name in lent})
    own.update(kept)
