"""Env -> Env: what controls stepping, or only watches."""
