"""The machinery that turns a `Simulator` into machine code. Importing its modules loads Numba."""
