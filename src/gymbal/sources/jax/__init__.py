"""The adapter for a simulator that is a pair of pure JAX functions of one world."""

from gymbal.sources.jax.env import JaxEnv
from gymbal.sources.jax.world import Outcome

__all__ = ["JaxEnv", "Outcome"]
