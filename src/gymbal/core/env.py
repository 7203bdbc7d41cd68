"""`Env`, the one interface between simulators and learners."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, Self, TypeVar

from numpy import ndarray
from numpy.typing import ArrayLike

from gymbal._utils.attributes import resolve_attribute
from gymbal._utils.mujoco import change_models
from gymbal.arrays.backend import Array, Tensor, is_jax
from gymbal.arrays.convert import to_numpy
from gymbal.arrays.tracing import is_tracer
from gymbal.arrays.tree import Tree
from gymbal.core.arguments import (
    ResetOptions,
    Seed,
    Seeds,
    check_call,
    check_options,
    check_where,
    world_seeds,
)
from gymbal.core.each import write_entries
from gymbal.core.errors import UsageError
from gymbal.core.guards import guard_env
from gymbal.core.layers import Restore, fixed_settings, prepare_layer, save_layer
from gymbal.core.restoring import Worlds, restore, take_snapshot
from gymbal.core.snapshot import Layer, Snapshot
from gymbal.core.spec import Spec
from gymbal.core.status import Status
from gymbal.core.step import Step

Carry = TypeVar("Carry")


class Env(ABC):
    """A batch of worlds. A subclass need write only `spec`, `reset` and `step`.

    An Env never resets by itself: a finished world waits, its rows invalid, until it is reset.
    `where` is a `[num_envs]` bool mask, and worlds outside it are left alone. No call changes its
    arguments, or changes or reads an array that an earlier call returned.

    >>> import gymbal
    >>> with gymbal.make("CartPole-v1", 4) as env:
    ...     policy = gymbal.random_policy(env.spec)
    ...     step = env.reset(seed=0)
    ...     for _ in range(100):
    ...         step = env.step(policy(step))
    ...         if step.world_done.any():
    ...             step = env.reset(where=step.world_done)
    """

    spec: Spec
    """The batch's size and spaces. A subclass sets it in `__init__`."""
    takes_options_list = False
    """Whether `reset` takes a list of options. If not, it is called for each group of worlds that agree."""

    # A snapshot saves every attribute of a subclass. These list the exceptions, with those of its bases.
    fixed_attributes: Sequence[str] = ()
    """Settings. A snapshot that has other values for them is refused."""
    shared_attributes: Sequence[str] = ()
    """State that all worlds share, though it may look as if it had an entry for each."""
    unsaved_attributes: Sequence[str] = ("spec", "_call_status", "_given")
    """What is no part of the run, such as a log file."""
    policy_attributes: Sequence[str] = ()
    """Policies. Their plain state is saved, but a torch module, or an object with one, is left alone."""

    _given: Mapping[str, Any] = MappingProxyType({})
    """The objects that the constructor has left in the attributes, by their paths."""
    _depth = 0
    """The number of wrappers from the innermost Env to this one."""

    @abstractmethod
    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        """Start new episodes. Those still open in the chosen worlds are abandoned.

        Args:
            seed: An int or None for each world (also under `where`), or one int `s`, which gives world `i`
                the seed `(s + i * 2654435761) % 2**31`, plus the bits of `s` above those. An unseeded world
                keeps its random stream.
            where: The `[num_envs]` bool mask of the worlds to reset, or None for all.
            options: One dict for all simulators, or a list with a dict or None for each world.
        """

    @abstractmethod
    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        """Take one step in each chosen world that is not done.

        Args:
            actions: `[rows, ...]`, nested as the action space is. Exactly the acting rows of the chosen
                worlds are read.
            where: The `[num_envs]` bool mask of the worlds to step, or None for all.
        """

    def step_and_reset(
        self, actions: Tree, *, seed: Seed = None, options: ResetOptions = None
    ) -> tuple[Step, Step | None]:
        """The Steps of `step(actions)`, and then of `reset(where=world_done)` with `seed` and `options`.

        If no world ended, the second is None or has no valid row. Override this only to be faster: it must
        give the same two Steps.
        """
        status = self._call_status
        if status.refusal:
            raise UsageError(status.refusal)
        if seed is not None or options is not None:  # a bad one is refused before any world moves
            world_seeds(seed, self.spec.num_envs)
            options = check_options(options, self.spec.num_envs)
        moves = status.moves
        try:
            step = self.step(actions)
            status.moves += 1
            done = step.world_done
            if type(done) is not ndarray:
                if is_jax(done):  # a look would wait for the device, and under a trace there is no value
                    return step, self.reset(seed=seed, where=done, options=options)
                done = to_numpy(done)
            if 1 not in done.tobytes():
                return step, None
            return step, self.reset(seed=seed, where=done.copy(), options=options)
        except BaseException as error:
            status.note_failure(error, moves)
            raise

    _default_step_and_reset = step_and_reset
    """The default, for a list of options that an override of `step_and_reset` does not take."""

    def while_loop(
        self, condition: Callable[[Carry], Tensor], body: Callable[[Carry], Carry], carry: Carry
    ) -> Carry:
        """`while condition(carry): carry = body(carry)`, for a `body` that steps or resets this env.

        Under `to_jax` it is `lax.while_loop`, which also carries the state of this env and of all inside it.
        So `body` must change nothing else, and keep the nesting, shapes and dtypes of `carry`.
        """
        while not is_tracer(goes_on := condition(carry)):
            if not goes_on:
                return carry
            carry = body(carry)
        from gymbal.core.jax import traced_while_loop

        return traced_while_loop(self, condition, body, carry)

    def snapshot(self, *, episodes: bool = True) -> Snapshot:
        """The state of the simulators and of every wrapper. It changes nothing.

        Args:
            episodes: Whether to save the running episodes. With False, which works for every simulator, it
                holds only what outlives an episode, and `restore` starts new ones.

        Raises:
            SnapshotError: Some state cannot be saved exactly.
        """
        return take_snapshot(self, bool(episodes))

    def restore(self, saved: Snapshot, *, worlds: Worlds = None, seed: Seed = None) -> Step:
        """Go back to a snapshot, and give its latest Step again.

        Args:
            saved: A snapshot of the same simulator under the same wrappers.
            worlds: To branch: world `i` becomes the saved world `worlds[i]`, or is left alone for None. What
                all worlds share then stays as it is.
            seed: Seeds as in `reset`, which give the restored worlds new random futures.

        Raises:
            SnapshotError: The snapshot does not fit. Nothing has changed.
        """
        return restore(self, saved, worlds, seed)

    def on_restore(self, where: Array, seeds: Seeds) -> None:  # noqa: B027
        """A hook for when the worlds in `where` have been restored, in this layer and all inside it."""

    @cached_property
    def row_state(self) -> dict[str, Tensor]:
        """The arrays `[rows, ...]` that this layer keeps for each row. They branch with their worlds."""
        return {}

    @cached_property
    def world_state(self) -> dict[str, Tensor]:
        """The arrays `[num_envs, ...]` that it keeps for each world. All worlds share any other attribute."""
        return {}

    @cached_property
    def shared_state(self) -> dict[str, Tensor]:
        """The arrays that change and that all worlds share, such as totals. `to_jax` carries only these."""
        return {}

    def identify(self) -> tuple[str, dict[str, str]]:
        """The name by which a snapshot knows the simulator, and the versions of its packages."""
        return type(self).__name__, {}

    def render(self, world: int = 0) -> Array:
        """A picture of one world: H x W x 3, uint8."""
        raise UsageError(f"{type(self).__name__} cannot render")

    # Unless a subclass knows better, it is itself the one simulator behind all of its worlds.

    def call(
        self,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        where: ArrayLike | None = None,
    ) -> list[Any]:
        """Call the method `name` of each simulator in the mask `where`, and list the results."""
        args, kwargs = check_call(args, kwargs)
        return [method(*args, **kwargs) for method in self.get_attr(name, where=where)]

    def get_attr(self, name: str, *, where: ArrayLike | None = None) -> list[Any]:
        """List an attribute of each simulator in the mask `where`. `name` may have dots, as in `call`."""
        holder, last = resolve_attribute(self, name)
        return [getattr(holder, last)] if check_where(where, self.spec.num_envs).any() else []

    def set_attr(
        self,
        name: str,
        value: Any,
        *,
        where: ArrayLike | None = None,
        create: bool = False,
        each: bool = False,
    ) -> None:
        """Set an attribute of each simulator.

        Args:
            name: The attribute, which may have dots.
            value: The one value for all chosen worlds, unless `each` is set.
            where: The `[num_envs]` bool mask of the worlds, or None for all.
            create: Whether the attribute may be a new one.
            each: Whether `value` has an entry for each world, or for each world in `where`. An override
                always gets the former, and one without this argument is called once for each world.
        """
        chosen, (holder, last) = check_where(where, self.spec.num_envs), resolve_attribute(self, name, create)
        column = getattr(holder, last, None) if each else None
        if each and (
            len(chosen) > 1 or getattr(column, "shape", None) == (1, *getattr(value[0], "shape", ()))
        ):
            write_entries(column, name, value, chosen)
        elif chosen.all():
            change_models([self, holder], partial(setattr, holder, last, value[0] if each else value))
        elif chosen.any():
            raise UsageError(f"the worlds of {type(self).__name__} share {name!r}: set it for all of them")

    def close(self) -> None:  # noqa: B027
        """Release everything. It may be called twice."""

    @property
    def unwrapped(self) -> Env:
        """The Env inside all wrappers."""
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _call_status(self) -> Status:
        return Status()

    def _require_in_step(self) -> None:
        self._call_status.check_step(None)

    def _stack(self) -> list[Env]:
        """The layers from the innermost Env to this one."""
        return [self]

    def _shares_stack(self, other: object) -> bool:
        return isinstance(other, Env) and other._call_status is self._call_status

    def _keep(self, step: Step) -> Step:
        """Keep a Step on its way out, unless a wrapper around this layer will."""
        latest = self._call_status.latest
        if self._depth >= latest.depth:
            latest.keep(step, self._depth)
        return step

    def _latest_step(self) -> Step | None:
        """A copy of the latest Step, or None if it went to a wrapper around this layer."""
        latest = self._call_status.latest
        return latest.copy() if latest.depth == self._depth else None

    def _settings(self) -> dict[str, str]:
        return self.spec.settings | fixed_settings(self)

    def _save_layer(self, episodes: bool) -> Layer:
        return save_layer(self, episodes)

    def _prepare_layer(self, layer: Layer, request: Restore) -> Callable[[], None]:
        return prepare_layer(self, layer, request)

    def _note_restore(self) -> None:  # noqa: B027
        """Count this layer as reset."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # An inherited `step_and_reset` would bypass a new `step` or `reset`, the class's own or a mixin's.
        names = {"step", "reset", "step_and_reset"}
        nearest = next(vars(base) for base in cls.__mro__ if names & vars(base).keys())
        if "step_and_reset" not in nearest and cls.step_and_reset is not Env.step_and_reset:
            cls.step_and_reset = Env.step_and_reset  # type: ignore[method-assign]
        guard_env(
            cls,
            is_wrapper=hasattr(cls, "_cut_worlds"),
            is_batch=hasattr(cls, "get_state_validated"),
            is_fused=cls.step_and_reset is not Env.step_and_reset,
        )


def require_env(env: object, user: str) -> None:
    if not isinstance(env, Env):
        is_outermost = isinstance(getattr(env, "env", None), Env)
        way_out = "AutoReset is outermost, so use its `.env`" if is_outermost else "pass it to gymbal.make"
        raise UsageError(f"{user} takes a gymbal Env, not {type(env).__name__}: {way_out}")
    if not isinstance(getattr(env, "spec", None), Spec):
        raise UsageError(f"{type(env).__name__} has no spec: set `self.spec = gymbal.Spec(...)` in __init__")
