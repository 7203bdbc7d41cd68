"""The conformance suite, and tiny simulators with known answers. It needs no test framework."""

from gymbal.testing.simulators import Counter, Nim, Respawn
from gymbal.testing.suite import conformance

__all__ = ["Counter", "Nim", "Respawn", "conformance"]
