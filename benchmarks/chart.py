"""python -m benchmarks.chart: the README's chart, from the latest ratios."""

import statistics
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.contest import FASTEST, read_results

CHART = Path("docs/speed.svg")
_NUMPY, _POOL = "Gymnasium's NumPy CartPole", "EnvPool, 2 threads"
_CHEETAH, _PONG = "compiled:HalfCheetah-v5, 16 worlds", "atari:Pong-v5, 16 worlds, workers=2"
_CART_POLE = "CartPole-v1, 64 worlds, workers=2"
_FLATLAND = "Flatland, 50 trains on 60 x 60 at depth 2, without resets"

# A report's title and peer, and what the chart calls them.
BARS = [
    ("compiled:MountainCar-v0, 4,096 worlds", _POOL, "compiled MountainCar, 4,096 worlds", "EnvPool"),
    ("compiled:CartPole-v1, 64 worlds", _NUMPY, "compiled CartPole, 64 worlds", "Gymnasium's NumPy one"),
    (
        "compiled:CartPole-v1, 4,096 worlds",
        _NUMPY,
        "compiled CartPole, 4,096 worlds",
        "Gymnasium's NumPy one",
    ),
    (_FLATLAND, "gymbal with the library's tree", "a Flatland step, 50 trains", "Flatland's own tree"),
    ("the PPO stack, 64 x 17", FASTEST, "PPO's wrappers, 64 x 17", "SB3 or Gymnasium"),
    ("the PPO stack, 4,096 x 48", FASTEST, "PPO's wrappers, 4,096 x 48", "SB3 or Gymnasium"),
    ("examples/ppo.py", "Gymnasium Sync", "learning CartPole with PPO", "Gymnasium Sync"),
    ("examples/ppo.py", _NUMPY, "learning CartPole with PPO", "Gymnasium's NumPy one"),
    (_PONG, FASTEST, "Pong, 2 workers", "Gymnasium"),
    (_PONG, "ALE's vector env, 2 threads", "Pong, 2 workers", "ALE's vector env"),
    (_PONG, _POOL, "Pong, 2 workers", "EnvPool"),
    (_CHEETAH, "Gymnasium Sync", "compiled HalfCheetah", "Gymnasium Sync"),
    (_CHEETAH, _POOL, "compiled HalfCheetah", "EnvPool"),
    ("compiled:Humanoid-v5, 16 worlds", _POOL, "compiled Humanoid", "EnvPool"),
    (_CART_POLE, FASTEST, "Python CartPole, 2 workers", "SB3 or Gymnasium"),
    (_CART_POLE, _POOL, "Python CartPole, 2 workers", "EnvPool"),
]


def main() -> None:
    results = read_results()
    if missing := [title for title, peer, *_ in BARS if peer not in results.get(title, {})]:
        raise SystemExit(f"{missing[0]!r} has not been measured: run `make bench`")
    figure = Figure((8.5, 5), layout="constrained")
    axes = figure.subplots()
    for place, (title, peer, *_) in enumerate(BARS):
        paired = results[title][peer]
        low, ratio, high = statistics.quantiles(paired, n=4, method="inclusive")
        axes.barh(place, ratio - 1, 0.7, left=1, color="#2a6fb0" if ratio >= 1 else "#d9822b")
        axes.plot([low, high], [place, place], color="#222222", linewidth=1)
        axes.text(max(high, 1) * 1.08, place, f"{ratio:.{3 if ratio >= 10 else 2}g}x", va="center")
    axes.axvline(1, color="#222222", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.3, 1500), ylim=(len(BARS) - 0.4, -0.6))
    axes.set_xticks([1, 10, 100, 1000], ["1x", "10x", "100x", "1,000x"])
    axes.set_yticks(range(len(BARS)), [f"{work}  vs  {peer}" for *_, work, peer in BARS])
    axes.set_xlabel("gymbal's speed over the peer's (median and middle half)")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    with rc_context({"svg.hashsalt": "gymbal"}):  # equal ratios give an equal file
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})
    print(f"\nwrote {CHART}")


if __name__ == "__main__":
    main()
