"""The command `gymbal bench`."""

from __future__ import annotations

import statistics
from contextlib import ExitStack
from typing import Annotated, Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

import gymbal
from gymbal._utils.resources import cpu_count
from gymbal.cli import terminal
from gymbal.cli.addresses import find_source
from gymbal.cli.options import AsJson, Kwargs, Ray, Source, choose_engine, option, parse_kwargs
from gymbal.cli.timing import Runner, gymbal_runner, measure_rates, next_step_runner, playing_runner, ratio
from gymbal.engines.backends.ray import cluster_cores
from gymbal.sources import compiled

_ROUNDS, _SECONDS = 7, 0.2
# Gymnasium's Async has a process for each world, and its Sync a Python object, also beside a compiled source.
_PEERS = {"sync": ("Sync", 16_384), "async": ("Async", 64), "vector_entry_point": ("own vector env", 2**24)}
_WORTH_A_CHANGE = 1.05


def bench(
    source: Source,
    envs: Annotated[int | None, option("N", "Worlds.  [default: 16]", min=1)] = None,
    kwargs: Kwargs = None,
    ray: Ray = None,
    as_json: AsJson = False,
) -> None:
    """Time worker counts beside the compiled twin and Gymnasium's vector envs, and say which to use."""
    settings = parse_kwargs(kwargs)
    num_envs = envs or (len(settings) if isinstance(settings, list) else 16)
    with terminal.stdout_to_stderr():
        found, engine = find_source(source), choose_engine(ray)
    cores, place = (cpu_count(), "") if ray is None else (cluster_cores(), " on Ray")
    counts = {f"gymbal, workers={n}{place if n else ''}": n for n in _worker_counts(min(cores, num_envs))}
    runners: dict[str, Runner] = {}
    twin = f"compiled:{source}"
    with terminal.stdout_to_stderr(), ExitStack() as stack, terminal.progress_bar() as bar:
        task = bar.add_task("rounds", total=_ROUNDS)
        for name, count in counts.items():
            config: dict[str, Any] = {"workers": count, "engine": engine} if count else {}
            env = stack.enter_context(gymbal.make(found, num_envs, env_kwargs=settings, **config))
            if env.spec.masked or len(env.spec.agents) > 1:
                runners[name], actions = playing_runner(env), list[Any]()
            else:
                runners[name], actions = gymbal_runner(env)
        env_id = found.removeprefix("compiled:") if isinstance(found, str) else EnvSpec("Own-v0", found)
        left_out = _add_peers(runners, stack, env_id, num_envs, settings, actions) if actions else {}
        if twin in compiled.IDS:
            try:
                runners[twin] = _twin_runner(stack, twin, env.spec, settings)
            except gymbal.UsageError as error:
                left_out[twin] = str(error)
        rates = measure_rates(runners, _ROUNDS, _SECONDS, lambda: bar.advance(task))
    best = serial = next(iter(counts))
    for name in counts:
        if ratio(rates[name], rates[best]) > _WORTH_A_CHANGE:
            best = name
    medians = {name: statistics.median(each) for name, each in rates.items()}
    gain = ratio(rates[twin], rates[best]) if twin in rates else 0.0
    twin_wins = gain > _WORTH_A_CHANGE
    if as_json:
        facts = {
            "source": source,
            "envs": num_envs,
            "workers": counts[best],
            "twin": twin if twin_wins else None,
        }
        terminal.print_json({**facts, "steps_per_second": medians, "left_out": left_out})
        return
    terminal.say(f"{source}: {num_envs:,} worlds, medians of {_ROUNDS} interleaved rounds")
    rows = [
        [name, f"{medians[name]:,.0f}", f"{ratio(each, rates[serial]):.2f}x"] for name, each in rates.items()
    ]
    terminal.print_table(["", "steps a second", "against workers=0"], rows)
    for name, reason in left_out.items():
        terminal.say(f"{name} is left out: {reason}")
    advice = f" Or use {twin}, which gives the same episodes {gain:.1f}x as fast." if twin_wins else ""
    terminal.say(f"Use workers={counts[best]} (--workers {counts[best]}).{advice}")


def _worker_counts(most: int) -> list[int]:
    return sorted({0, 1, most, *(2**power for power in range(most.bit_length()))})


def _twin_runner(stack: ExitStack, twin: str, original: gymbal.Spec, settings: Any) -> Runner:
    env = stack.enter_context(gymbal.make(twin, original.num_envs, env_kwargs=settings))
    if env.spec.observation_space != original.observation_space:
        raise gymbal.UsageError("its observations are not the same")
    return gymbal_runner(env)[0]


def _add_peers(
    runners: dict[str, Runner],
    stack: ExitStack,
    env_id: str | EnvSpec,
    num_envs: int,
    kwargs: Any,
    actions: list[Any],
) -> dict[str, str]:
    """Add Gymnasium's vector envs to `runners`. Returns those that cannot run, with the reason."""
    left_out = {}
    registered = gymnasium.registry.get(env_id.rpartition(":")[2]) if isinstance(env_id, str) else env_id
    for mode, (label, most) in _PEERS.items():
        name = f"Gymnasium {label}"
        if mode == "vector_entry_point" and not (registered and registered.vector_entry_point):
            continue
        if num_envs > most or isinstance(kwargs, list):
            left_out[name] = f"it is tried with up to {most:,} worlds, all alike"
            continue
        try:
            peer = gymnasium.make_vec(env_id, num_envs, mode, **(kwargs or {}))
            stack.callback(peer.close, **({"terminate": True} if mode == "async" else {}))
            peer.reset(seed=0)
            runners[name] = next_step_runner(peer, actions)
        except Exception as error:
            left_out[name] = f"{type(error).__name__}: {error}"
    return left_out
