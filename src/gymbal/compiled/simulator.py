"""The description of a compiled simulator."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import FunctionType
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.batch.layout import Layout
from gymbal.compiled.fields import FLOAT64, Field, declared_field, field_like
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError, require_known

_RESERVED = ("steps", "state", "uniform", "normal", "max_episode_steps", "render_mode")
_RESERVED_IN_GAMES = ("reward", "terminated", "truncated", "turn")
RENDER_ARGUMENTS = (
    "width",
    "height",
    "camera_name",
    "camera_id",
    "default_camera_config",
    "max_geom",
    "visual_options",
)
"""The `env_kwargs` of a simulator with a model that say how it is drawn, as in Gymnasium's MuJoCo envs."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Simulator:
    """One world, as plain Python. `gymbal.make(simulator, num_envs)` compiles it into a batch.

    Each function takes `world`. It has an attribute for each name in `state`, `parameters` and `options`;
    `steps`, the steps since its reset; and a generator of its own, behind `world.uniform`, `integers`,
    `standard_normal`, `normal` and `shuffle`.

    >>> import gymbal
    >>> def reset(world):
    ...     world.x = world.uniform(0.0, 1.0)
    >>> def step(world, action):
    ...     world.x += world.stride if action == 1 else -world.stride
    ...     return -1.0, world.x > 2.0
    >>> walk = Simulator(
    ...     observation_space=spaces.Box(-np.inf, np.inf, (1,)),
    ...     action_space=spaces.Discrete(2),
    ...     state=["x"],
    ...     parameters={"stride": 0.5},
    ...     reset=reset,
    ...     step=step,
    ...     observe=lambda world: (world.x,),
    ... )
    >>> with gymbal.make(walk, env_kwargs=[{}, {"stride": 3.0}]) as env:
    ...     start = env.reset(seed=0)
    ...     env.step([1, 1]).terminated.tolist()
    [False, True]
    """

    observation_space: spaces.Space[Any]
    """One agent's observation: one array, or a Dict whose keys are identifiers."""
    action_space: spaces.Space[Any]
    """One agent's action: one array, such as a Discrete, a MultiDiscrete or a Box."""
    state: Sequence[str] | Mapping[str, Any] = field(default_factory=dict)
    """A dtype or `(dtype, shape)` for each name. With a list of names, every attribute is a float64."""
    reset: Callable[[Any], None]
    """`reset(world)` starts an episode. The state is zeros at first, and keeps what `reset` does not set."""
    step: Callable[[Any, Any], tuple[float, bool] | None]
    """`step(world, action)` returns `reward, terminated`. The action is a number, or a flat tuple of them.

    With several agents it sets `world.reward[agent]` and `world.terminated[agent]` instead. It then gets an
    array of all actions or, in turns, the action of `world.turn`, and sets the next `world.turn`.
    """
    observe: Callable[..., Any]
    """`observe(world)` returns a number or a flat tuple of them, or `observe(world, out)` fills `out`.

    `out` is an array of zeros or, for a Dict, has one for each key, as in `out.image`. With several agents
    the function is `observe(world, agent, out)`.
    """
    legal: Callable[..., None] | None = None
    """`legal(world, out)` or `legal(world, agent, out)` marks the legal actions in an array of False."""
    agents: Sequence[str] = ("agent",)
    """The agents' names. Each has a row in every world, and the functions get its index as `agent`."""
    turn_based: bool = False
    """Whether only the agent `world.turn` acts in a step. Otherwise all who are in play act at once."""
    info: Sequence[str] = ()
    """The parts of the state that appear in each row's info."""
    agent_info: Sequence[str] = ()
    """Parts of the state with an entry for each agent, of which each row's info has its own."""
    reset_info: Sequence[str] | None = None
    """The parts of `info` that a reset gives too. By default it gives all."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """What `env_kwargs` may set, with the defaults. If `state` is a dict, each has its default's type."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """What a reset's `options` may set for the length of that reset, with the defaults."""
    reward_space: spaces.Space[Any] = field(default_factory=lambda: spaces.Box(-np.inf, np.inf, ()))
    """The bounds of one step's reward: a Box of shape ()."""
    max_episode_steps: int | None = None
    """The number of steps after which an episode is truncated. `env_kwargs` may set another."""
    render: Callable[[Any], Array] | None = None
    """`render(world)` returns H x W x 3 uint8. It is not compiled, and gets a copy of the world."""
    render_fps: float | None = None
    """The steps in one second of a video."""
    name: str | None = None
    """What a snapshot calls this simulator, so that no other restores it."""
    model: Any = None
    """An XML file's path or a `mujoco.MjModel`, of which the simulator keeps a copy. Each world then has
    `world.data`, `world.model`, `world.simulate(steps)` and `world.forward()`."""
    model_fields: Sequence[str] = ()
    """The fields of the model that each world has for itself, such as "body_mass" and "opt.gravity"."""
    camera: str | Mapping[str, Any] | None = None
    """The name of the model's camera that `render` uses, or the settings of MuJoCo's free camera."""
    built_from: Sequence[str] = ()
    """The `env_kwargs` from which this simulator was built, such as "xml_file". Its batch skips them."""

    def __post_init__(self) -> None:
        for role in ("state", "agents", "info", "agent_info", "model_fields"):
            if isinstance(names := getattr(self, role), str) or not hasattr(names, "__len__"):
                raise UsageError(f"{role} must be a list of names, not {names!r}")
        self._check_agents()
        self._check_spaces()
        self._check_names()
        self._check_functions()
        for name, default in (*self.parameters.items(), *self.options.items()):
            self.fields[name].convert(name, default)
        self._check_info()
        self._load_model()
        if self.max_episode_steps is not None:
            check_int("max_episode_steps", self.max_episode_steps, 1)

    @cached_property
    def fields(self) -> dict[str, Field]:
        """The dtype and shape of each part of the state, each parameter and each option."""
        defaults = {**self.parameters, **self.options}
        if not isinstance(self.state, Mapping):
            return dict.fromkeys([*self.state, *defaults], FLOAT64)
        state = {name: declared_field(name, kind) for name, kind in self.state.items()}
        return state | {name: field_like(name, default) for name, default in defaults.items()}

    @property
    def is_typed(self) -> bool:
        """Whether `state` gives dtypes."""
        return isinstance(self.state, Mapping)

    @property
    def is_game(self) -> bool:
        """Whether a world has several agents."""
        return len(self.agents) > 1

    @property
    def fills_observation(self) -> bool:
        """Whether `observe` takes `out`, rather than returning numbers."""
        return not _takes(self.observe, 1)

    @property
    def is_scalar(self) -> bool:
        """Whether a world is only float64 numbers, so that one instruction can move several."""
        return not (
            self.is_typed or self.is_game or self.fills_observation or self.legal or self.info or self.model
        )

    def _load_model(self) -> None:
        if self.model is None:
            if self.model_fields or self.camera is not None:
                raise UsageError("model_fields and camera need a model")
            return
        from gymbal.compiled.mujoco import fields, library  # they import MuJoCo

        object.__setattr__(self, "model", library.load_model(self.model))
        fields.check_model_fields(self.model, self.model_fields)

    def _check_agents(self) -> None:
        names = self.agents
        if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise UsageError(f"a simulator needs agents with different names, not {names}")
        if not self.is_game and (self.turn_based or self.agent_info):
            raise UsageError("turn_based and agent_info need several agents: name them in `agents`")

    def _check_spaces(self) -> None:
        actions, obs = Layout("action", self.action_space), Layout("observation", self.observation_space)
        if not actions.is_flat:
            raise UsageError(f"a compiled simulator's action must be one array, not {self.action_space}")
        if obs.tuples or any(not str(key).isidentifier() for leaf in obs.leaves for key in leaf.path):
            raise UsageError(
                "a compiled simulator's observation must be one array, or a Dict whose keys are identifiers, "
                f"not {self.observation_space}"
            )
        for leaf in (*actions.leaves, *obs.leaves):
            declared_field(leaf.key, leaf.dtype)
        if not isinstance(self.reward_space, spaces.Box) or self.reward_space.shape != ():
            raise UsageError(f"reward_space must be a Box of shape (), not {self.reward_space}")
        if self.legal and not isinstance(self.action_space, spaces.Discrete | spaces.MultiDiscrete):
            raise UsageError(f"legal needs a Discrete or MultiDiscrete action space, not {self.action_space}")

    def _check_names(self) -> None:
        reserved = [*_RESERVED, *(["truncated"] if self.is_typed else [])]
        reserved += _RESERVED_IN_GAMES if self.is_game else ()
        reserved += ("data", "model", "simulate", "forward", *RENDER_ARGUMENTS) if self.model else ()
        names = [*self.state, *self.parameters, *self.options]
        for name in names:
            if not str(name).isidentifier() or name[0] == "_" or name in reserved or names.count(name) > 1:
                raise UsageError(
                    f"{name!r} cannot name an attribute of a world: it must be an identifier, be used once, "
                    f"not start with '_', and be none of {', '.join(dict.fromkeys(reserved))}"
                )

    def _check_functions(self) -> None:
        filling = ["world", "agent", "out"] if self.is_game else ["world", "out"]
        may_return = not (self.is_game or isinstance(self.observation_space, spaces.Dict))
        forms = {"reset": [["world"]], "step": [["world", "action"]]}
        forms["observe"] = [["world"], filling] if may_return else [filling]
        if self.legal is not None:
            forms["legal"] = [filling]
        for role, allowed in forms.items():
            function = getattr(self, role)
            if not inspect.isfunction(plain := getattr(function, "py_func", function)):
                raise UsageError(f"{role} must be a plain function, not {type(function).__name__}")
            if not any(_takes(function, len(form)) for form in allowed):
                wanted = " or ".join(f"({', '.join(form)})" for form in allowed)
                raise UsageError(f"this simulator's {role} must take {wanted}, in {place_of(function)}")
            if filling in allowed and _takes(function, len(filling)) and _discards(plain, len(filling) - 1):
                raise UsageError(
                    f"{role} must write into `out`, and not assign to it, in {place_of(function)}"
                )

    def _check_info(self) -> None:
        names = [*self.info, *self.agent_info]
        require_known("part of the state for info", names, self.fields)
        require_known("part of info for reset_info", self.reset_info or (), names)
        taken = ["crashed", "crash_reason", "move_reward"]
        for name in names:
            if name in taken:
                raise UsageError(f"info cannot have {name!r}: it is there twice, or gymbal gives it itself")
            taken.append(name)
        for name in self.agent_info:
            if (shape := self.fields[name].shape)[:1] != (len(self.agents),):
                raise UsageError(f"{name} is in agent_info, so it needs an entry for each agent, not {shape}")


def place_of(function: Callable[..., Any]) -> str:
    code = getattr(function, "py_func", function).__code__
    return f"{code.co_filename}, line {code.co_firstlineno}"


def _discards(function: FunctionType, index: int) -> bool:
    """Whether a function replaces this argument before it has read it."""
    name = function.__code__.co_varnames[index : index + 1]
    for each in dis.get_instructions(function):
        if each.opcode in (*dis.haslocal, *dis.hasfree) and set(np.ravel(each.argval)) & set(name):
            return each.opname == "STORE_FAST"
    return False


def _takes(function: Callable[..., Any], count: int) -> bool:
    """Whether `function` can be called with this many arguments."""
    try:
        inspect.signature(getattr(function, "py_func", function)).bind(*range(count))
    except TypeError:
        return False
    return True
