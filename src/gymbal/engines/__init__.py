"""Shards -> Env. An engine knows nothing of simulators: it joins Envs of consecutive worlds."""
