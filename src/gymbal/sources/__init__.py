"""Simulator -> Env. `kinds` knows which file takes which simulator."""
