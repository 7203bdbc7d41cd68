"""python -m benchmarks.datasets [FRAMES ...]: the time and memory of `compute_stats` and `Dataset`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

FRAMES = (1_000_000, 3_000_000, 10_000_000)
WIDTH, LENGTH, IN_GROUP = 14, 500, 1_000_000
KEYS = ("observation.state", "action")

# Linux's own count, which unlike getrusage's does not start from the parent's.
MEASURE = """
import re, sys, time, pathlib, gymbal, pyarrow.parquet
began = time.perf_counter()
stats = gymbal.compute_stats(sys.argv[1])
seconds = time.perf_counter() - began
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(seconds, int(peak) * 1024, stats["action"]["count"][0])
"""
SHUFFLE = """
import os, re, sys, time, pathlib, numpy, gymbal
began = time.perf_counter()
data = gymbal.Dataset(sys.argv[1], chunk=16)
times = [time.perf_counter()]
for seed in range(2):
    for index in numpy.random.default_rng(seed).integers(len(data), size=20_000).tolist():
        data[index]
    times.append(time.perf_counter())
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(*numpy.diff([began, *times]), int(peak) * 1024, len(os.listdir("/proc/self/fd")))
"""


def write_dataset(folder: str, frames: int) -> None:
    """LeRobot v3.0, in the layout that needs most memory: one file, in row groups of a million frames."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    data, meta, rng = Path(folder, "data"), Path(folder, "meta"), np.random.default_rng(0)
    for each in (data, meta / "episodes" / "chunk-000"):
        each.mkdir(parents=True)
    schema = pa.schema(
        [*((key, pa.list_(pa.float32(), WIDTH)) for key in KEYS), ("episode_index", pa.int64())]
    )
    with pq.ParquetWriter(data / "0.parquet", schema, use_dictionary=False) as writer:
        for start in range(0, frames, IN_GROUP):
            index = np.arange(start, min(start + IN_GROUP, frames))
            numbers = [rng.standard_normal(len(index) * WIDTH, np.float32) for _ in KEYS]
            vectors = [pa.FixedSizeListArray.from_arrays(each, WIDTH) for each in numbers]
            writer.write_table(pa.table([*vectors, index // LENGTH], schema=schema))
    lengths = np.diff([*range(0, frames, LENGTH), frames])
    listing = {"episode_index": np.arange(len(lengths)), "length": lengths}
    listing |= dict.fromkeys(("data/chunk_index", "data/file_index"), np.zeros_like(lengths))
    pq.write_table(pa.table(listing), meta / "episodes" / "chunk-000" / "file-000.parquet")
    features = {key: {"dtype": "float32", "shape": [WIDTH]} for key in KEYS}
    features["episode_index"] = {"dtype": "int64", "shape": [1]}
    info = {"codebase_version": "v3.0", "total_episodes": len(lengths), "features": features}
    (meta / "info.json").write_text(json.dumps(info | {"data_path": "data/{file_index}.parquet"}))


def main(rounds: int = 3, sizes: tuple[int, ...] = FRAMES) -> None:
    """Each round is a new process, and a long one, so there are at most three."""
    print(f"\ncompute_stats: a state and an action of {WIDTH} dimensions, in episodes of {LENGTH}")
    for frames in sizes:
        with tempfile.TemporaryDirectory() as folder:
            write_dataset(folder, frames)
            command = [sys.executable, "-c", MEASURE, folder]
            runs = [subprocess.check_output(command).split() for _ in range(min(rounds, 3))]
            shuffled = subprocess.check_output([sys.executable, "-c", SHUFFLE, folder]).split()
        seconds, peaks, counts = np.array(runs, float).T
        assert (counts == frames).all()
        middle = np.median(seconds)
        pace = f"{middle:7.2f} s {1e6 * middle / frames:6.2f} µs a frame"
        print(f"{frames:>12,} frames {pace} {peaks.max() / 1e6:5.0f} MB at most")
        opening, first, second, peak, files = map(float, shuffled)
        print(
            f"{'Dataset':>19} opens in {opening:.2f} s; 20,000 first samples take {first:.1f} s, "
            f"and then each {50 * second:.0f} µs; {peak / 1e6:.0f} MB at most, {files:.0f} open files"
        )


if __name__ == "__main__":
    main(sizes=tuple(map(int, sys.argv[1:])) or FRAMES)
