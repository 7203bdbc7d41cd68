"""python -m benchmarks.chart: the README's chart, from the latest ratios."""

import statistics
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.contest import Rates, read_results

CHART = Path("docs/speed.svg")

# The peers, by their name in a report, and what the chart calls them. Ceilings are no peers.
PEERS = {
    "EnvPool, 2 threads": "EnvPool",
    "ALE's vector env, 2 threads": "ALE's vector env",
    "Gymnasium's NumPy CartPole": "Gymnasium's NumPy env",
    "gymnax under scan": "gymnax under scan",
    "Pgx under scan": "Pgx under scan",
    "Gymnasium Sync": "Gymnasium Sync",
    "Gymnasium Async": "Gymnasium Async",
    "SB3 Dummy": "SB3's DummyVecEnv",
    "SB3 Subproc": "SB3's SubprocVecEnv",
    "Gymnasium's vector wrappers": "Gymnasium's",
    "SB3's VecMonitor and VecNormalize": "SB3's",
}
_NATIVE = ["EnvPool, 2 threads"]

# Each bar's label, its report's title, and the peers that are left out since they run another simulator.
GROUPS: dict[str, list[tuple[str, str, list[str]]]] = {
    "Each library's fastest version of a task": [
        ("HalfCheetah, 16 worlds", "compiled:HalfCheetah-v5, 16 worlds", []),
        ("Hopper, 16 worlds", "compiled:Hopper-v5, 16 worlds", []),
        ("Ant, 16 worlds", "compiled:Ant-v5, 16 worlds", []),
        ("Humanoid, 16 worlds", "compiled:Humanoid-v5, 16 worlds", []),
        ("Atari Pong, 16 worlds", "atari:Pong-v5, 16 worlds, workers=2", []),
        ("MiniGrid DoorKey, 64 worlds", "compiled:MiniGrid-DoorKey-8x8-v0, 64 worlds", []),
        ("connect four, 64 worlds", "compiled:connect_four-v3, 64 worlds", []),
        ("connect four, 1,024 worlds", "compiled:connect_four-v3, 1,024 worlds", []),
        ("CartPole, 64 worlds", "compiled:CartPole-v1, 64 worlds, beside JAX", []),
        ("CartPole, 4,096 worlds", "compiled:CartPole-v1, 4,096 worlds, beside JAX", []),
    ],
    "The same Python simulator on both sides, in gymbal with two workers": [
        ("HalfCheetah, 16 worlds", "HalfCheetah-v5, 16 worlds, workers=2", _NATIVE),
        ("CartPole, 64 worlds", "CartPole-v1, 64 worlds, workers=2", _NATIVE),
    ],
    "PPO's normalisers and episode statistics": [
        ("64 worlds of 17 numbers", "the PPO stack, 64 x 17", []),
        ("4,096 worlds of 48 numbers", "the PPO stack, 4,096 x 48", []),
    ],
    "A whole training run with PPO": [
        ("HalfCheetah, with SB3", "SB3's PPO on HalfCheetah-v5", []),
        ("CartPole, with examples/ppo.py", "examples/ppo.py", []),
    ],
}


def fastest_peer(ratios: Rates, left_out: list[str]) -> str:
    peers = [peer for peer in ratios if peer in PEERS and peer not in left_out]
    return min(peers, key=lambda peer: statistics.median(ratios[peer]))


def main() -> None:
    results = read_results()
    if missing := [title for bars in GROUPS.values() for _, title, _ in bars if title not in results]:
        raise SystemExit(f"{missing[0]!r} has not been measured: run `make bench`")
    figure = Figure((8.5, 6), layout="constrained")
    panels = figure.subplots(len(GROUPS), sharex=True, height_ratios=list(map(len, GROUPS.values())))
    for axes, (heading, bars) in zip(panels, GROUPS.items(), strict=True):
        for place, (_, title, left_out) in enumerate(bars):
            peer = fastest_peer(results[title], left_out)
            low, ratio, high = statistics.quantiles(results[title][peer], n=4, method="inclusive")
            axes.barh(place, ratio - 1, 0.7, left=1, color="#2a6fb0" if ratio >= 1 else "#d9822b")
            axes.plot([low, high], [place, place], color="#222222", linewidth=1)
            axes.text(
                max(high, 1) * 1.05, place, f"{ratio:#.2g}".rstrip(".") + f"x {PEERS[peer]}", va="center"
            )
        axes.axvline(1, color="#222222", linewidth=0.8)
        axes.set(xscale="log", xlim=(0.6, 100), ylim=(len(bars) - 0.5, -0.5))
        axes.set_title(heading, loc="left", fontsize="medium", fontweight="bold")
        axes.set_yticks(range(len(bars)), [label for label, *_ in bars])
        axes.tick_params(which="both", length=0)
        axes.spines[:].set_visible(False)
    panels[-1].set_xticks([1, 2, 5, 10, 20, 50], ["1x", "2x", "5x", "10x", "20x", "50x"])
    panels[-1].set_xlabel("gymbal's speed over its fastest peer's, on two cores (median and middle half)")
    with rc_context({"svg.hashsalt": "gymbal"}):  # equal ratios give an equal file
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})
    print(f"\nwrote {CHART}")


if __name__ == "__main__":
    main()
