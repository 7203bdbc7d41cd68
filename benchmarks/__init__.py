"""Speed beside the peers. `make bench` runs it all; docs/speed.md has the method and the figures."""

import os

# Before NumPy and torch load, which read these once.
for library in ("OMP", "OPENBLAS", "MKL"):
    os.environ[f"{library}_NUM_THREADS"] = "1"
