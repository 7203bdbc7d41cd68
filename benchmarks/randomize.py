"""What `Randomize` costs, beside the bare batch and a wrapper that does nothing."""

from contextlib import ExitStack

import gymbal
from benchmarks.contest import report
from gymbal.cli.timing import gymbal_runner, measure_rates

SECONDS = 0.08
NEVER = {"max_episode_steps": 10**9}
CASES = (
    ("no world ends", "compiled:Pendulum-v1", 64, {"env_kwargs": NEVER}, "g", (8, 12)),
    ("no world ends", "compiled:Pendulum-v1", 4096, {"env_kwargs": NEVER}, "g", (8, 12)),
    ("no world ends", "Pendulum-v1", 16, {"env_kwargs": NEVER, "workers": 2}, "g", (8, 12)),
    ("episodes of 200 steps", "compiled:Pendulum-v1", 64, {}, "g", (8, 12)),
    # The twin has no physical parameter, and this one changes no episode's length.
    ("episodes of 22 steps", "compiled:CartPole-v1", 64, {}, "sutton_barto_reward", (0, 0)),
    ("episodes of 22 steps", "CartPole-v1", 64, {"workers": 2}, "gravity", (9, 10)),
)


def main(rounds: int) -> None:
    for ends, source, num_envs, arguments, name, bounds in CASES:
        draws = {name: lambda rng, bounds=bounds: rng.uniform(*bounds)}
        with ExitStack() as stack:
            bare, empty, inner = (
                stack.enter_context(gymbal.make(source, num_envs, **arguments)) for _ in range(3)
            )
            envs = {
                "Randomize": gymbal.Randomize(inner, draws),
                "an empty wrapper": gymbal.Wrapper(empty),
                "the bare batch": bare,
            }
            rates = measure_rates(
                {label: gymbal_runner(env)[0] for label, env in envs.items()}, rounds, SECONDS
            )
        workers = arguments.get("workers", 0)
        report(f"Randomize on {source}, {num_envs} worlds, workers={workers}, {ends}", rates)
