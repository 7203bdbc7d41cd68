"""`make`: a batch of worlds from any source."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, Literal, cast

from gymbal._builders import BatchedBuilder, CompiledBuilder, PerWorldBuilder
from gymbal._utils.resources import available_memory
from gymbal.batch.base import BatchEnv, new_marker
from gymbal.batch.memory import LEAST_BYTES_PER_WORLD, require_memory
from gymbal.compiled.build import build_batch
from gymbal.compiled.plan import Plan
from gymbal.compiled.simulator import Simulator
from gymbal.core.arguments import check_int
from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError, unknown
from gymbal.engines.config import EngineConfig
from gymbal.engines.restarts import Restarts
from gymbal.sources import registry
from gymbal.sources._common.options import BatchedFactory, Maker, Options
from gymbal.wrappers.convert import moved_to

Kwargs = Mapping[str, Any]


def make(
    source: Any,
    num_envs: int | None = None,
    *,
    env_kwargs: Kwargs | Sequence[Kwargs] | None = None,
    workers: int | Literal["auto"] = 0,
    engine: str = "process",
    ray_options: Kwargs | None = None,
    processes_per_actor: int | None = None,
    wait_for: int | None = None,
    timeout: float | None = 300.0,
    startup_timeout: float | None = None,
    on_error: str = "raise",
    max_restarts: int = 20,
    legal_key: str | None = None,
    critic: bool = False,
    hold_departed: bool = False,
    check_values: bool = False,
) -> Env:
    """A batch of worlds.

    Args:
        source: A Gymnasium id (also `module:id`), an id behind a prefix (see `gymbal sources`),
            a function that returns a new simulator, or a live simulator. A list has one for each world.
        num_envs: The number of worlds. Left out, it is as many as the list or one copy has.
        env_kwargs: Arguments for the simulator, or a list of them with one entry for each world.
        workers: The processes that share the worlds: 0 steps in this one, and "auto" is one for each core.
        engine: What a worker is: a "process" here, or an actor of the "ray" that you have started.
        ray_options: What `ray.remote` gets for each actor, such as `num_cpus`, `num_gpus` and `resources`.
        processes_per_actor: Each Ray actor shares its worlds among so many processes of its machine.
        wait_for: A step returns once so many workers have answered. The others' rows come in a later step.
        timeout: The seconds that a worker has for one call, or None for no limit.
        startup_timeout: The same for building its simulators, and for their first reset, step and render.
            By default it is three times `timeout`, and at least 30.
        on_error: What a simulator's failure does: "raise", or "restart" what broke and go on.
        max_restarts: How often one world may fail and be restarted.
        legal_key: The entry of a Gymnasium simulator's info that holds its action mask, which then binds.
        critic: Add a PettingZoo simulator's `state()` to each observation, as the key `critic`.
        hold_departed: Hold each agent's last step until its world ends, for a PettingZoo simulator that
            pays agents after they have left.
        check_values: Look for NaN and bad actions on a device too, though that waits for it.

    >>> with make("Pendulum-v1", env_kwargs=[{"g": 9.81}, {"g": 1.62}]) as env:
    ...     env.get_attr("g")
    [9.81, 1.62]
    """
    config = EngineConfig.check(
        workers=workers,
        engine=engine,
        ray_options=ray_options,
        processes_per_actor=processes_per_actor,
        wait_for=wait_for,
        timeout=timeout,
        startup_timeout=startup_timeout,
    )
    if on_error not in ("raise", "restart"):
        raise unknown("on_error", str(on_error), ["raise", "restart"])
    budget = check_int("max_restarts", max_restarts, 0)
    if num_envs is not None:
        num_envs = check_int("num_envs", num_envs, 1)
    for live in _listed(source):
        if isinstance(live, Env):
            require_env(live, "make")
    options = Options(legal_key, bool(critic), bool(hold_departed), bool(check_values), on_error == "restart")
    if _is_ready(source) and not (
        config.workers or env_kwargs or options != Options() or _needs_copies(source, num_envs)
    ):
        return cast(Env, source)
    builder = _choose_builder(source, num_envs, env_kwargs, options, config)
    if config.workers:
        env: BatchEnv = config.start(builder, builder.num_envs, options.restarts)
    else:
        copies, copy_size = builder.probe()
        env = builder.build(range(copies), copy_size, new_marker())
    env = Restarts(env, budget) if options.restarts else env
    if not isinstance(env, BatchEnv) or (device := env.spec.device) is None:
        return env
    env.spec = replace(env.spec, device=None)  # single simulators of tensors are joined in NumPy
    return moved_to(env, device)


def _is_ready(source: object) -> bool:
    """Whether `source` is an Env that checks its calls already."""
    return isinstance(source, Env) and source._call_status.validates


def _choose_builder(
    source: Any, num_envs: int | None, env_kwargs: Any, options: Options, config: EngineConfig
) -> PerWorldBuilder | CompiledBuilder | BatchedBuilder:
    in_workers = config.workers > 0
    pairs = pair_up(source, env_kwargs, num_envs)
    if _is_list(source) or _is_list(env_kwargs):
        num_envs = len(pairs)
    sources, settings = _listed(source), [kwargs for _, kwargs in pairs]
    must_be_made = in_workers or any(settings) or (len(sources) == 1 and _needs_copies(sources[0], num_envs))
    if (must_be_made or options.restarts) and any(map(registry.is_live, sources)):
        raise UsageError(
            "a live simulator cannot be copied, given env_kwargs, restarted or moved to a worker: "
            "pass its id, or a function that makes it"
        )
    makers = _find_makers(pairs)
    if isinstance(makers[0], Simulator) and all(maker is makers[0] for maker in makers):
        options.require_only("hold_departed")
        return CompiledBuilder(
            Plan(makers[0], num_envs or 1, settings, options.restarts, options.hold_departed)
        )
    require_memory(num_envs or 1, LEAST_BYTES_PER_WORLD, available_memory())
    if (in_workers or len(makers) > 1) and any(getattr(x, "is_on_device", False) for x in makers):
        raise UsageError(
            "this simulator is one batch on its device, so it takes no workers and no list of sources or "
            "env_kwargs: give worlds their own parameters with set_attr(each=True), or put gymbal.ToNumpy "
            "around each of several batches"
        )
    if len(makers) == 1 and isinstance(makers[0], BatchedFactory):
        return BatchedBuilder(makers[0], num_envs or 1, options, in_workers)
    singles = [
        _of_one_world(maker, kwargs, options) for maker, (_, kwargs) in zip(makers, pairs, strict=True)
    ]
    return PerWorldBuilder(singles, num_envs, options, in_workers, config.ray_options is not None)


def pair_up(source: Any, env_kwargs: Any, num_envs: int | None = None) -> list[tuple[Any, Kwargs]]:
    """A source and its arguments for each world if either is a list, and else one pair for all."""
    for name, given in (("source", source), ("env_kwargs", env_kwargs)):
        if _is_list(given):
            if not given or len(given) != (num_envs or len(given)):
                raise UsageError(
                    f"{name} needs one entry a world, but has {len(given)} for {num_envs or 'any'}"
                )
            num_envs = len(given)
    sources, settings = _listed(source), [_check_kwargs(kwargs) for kwargs in _listed(env_kwargs)]
    entries = range(max(len(sources), len(settings)))
    return [(sources[index % len(sources)], settings[index % len(settings)]) for index in entries]


def _find_makers(pairs: list[tuple[Any, Kwargs]]) -> list[Maker | BatchedFactory | Simulator]:
    """The maker of each pair. Neighbours share a compiled simulator that their id builds in the same way."""
    makers = [find_maker(*pairs[0])]
    for (before, earlier), (source, kwargs) in pairwise(pairs):
        last = makers[-1]
        is_same = (
            isinstance(last, Simulator)
            and source == before
            and all(repr(kwargs.get(name)) == repr(earlier.get(name)) for name in last.built_from)
        )
        makers.append(last if is_same else find_maker(source, kwargs))
    return makers


def _of_one_world(maker: Maker | BatchedFactory | Simulator, kwargs: Kwargs, options: Options) -> Maker:
    if isinstance(maker, Simulator):
        return partial(build_batch, Plan(maker, 1, [kwargs], holds_departed=options.hold_departed))
    return partial(maker.make, 1) if isinstance(maker, BatchedFactory) else maker


def _is_list(given: object) -> bool:
    """Whether `given` has an entry for each world. A tuple may also be one simulator, as gymnax's is."""
    return isinstance(given, list | tuple) and not registry.is_live(given)


def _listed(given: Any) -> list[Any]:
    return list(given) if _is_list(given) else [given]


def _needs_copies(live: object, num_envs: int | None) -> bool:
    """Whether a live simulator has another number of worlds than was asked for."""
    if (kind := registry.kind_of(live)) and kind.is_stateless:
        return False
    worlds = live.spec.num_envs if isinstance(live, Env) else getattr(live, "num_envs", 1)
    return num_envs not in (None, worlds)


def _check_kwargs(kwargs: object) -> Kwargs:
    if kwargs is None:
        return {}
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        raise UsageError(f"env_kwargs must be a dict of names and values, or a list of such, not {kwargs!r}")
    return dict(kwargs)


def find_maker(source: Any, kwargs: Kwargs) -> Maker | BatchedFactory | Simulator:
    """What makes the simulators of one source."""
    if isinstance(source, str):
        return registry.find(source, kwargs)
    if isinstance(source, Simulator):
        return source
    if registry.is_live(source):
        return lambda: source
    if not callable(source):
        raise registry.unsupported(source)
    try:  # or else a wrong call would pass for a simulator that raises
        inspect.signature(source).bind(**kwargs)
    except TypeError as error:
        raise UsageError(
            f"the source cannot be called with the env_kwargs {list(kwargs)}: {error}"
        ) from error
    except ValueError:
        pass  # a class written in C may have no signature to read
    return registry.maker(source, kwargs)
