"""Compiled simulators with a `model`, whose worlds are MuJoCo simulations.

A world keeps MuJoCo's arrays beside the rest of its state, so snapshots, masks and restarts need nothing
more. `world.simulate` copies them into a thread's `MjData`, calls MuJoCo, and copies the results back.
"""
