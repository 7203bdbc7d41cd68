"""Write one world as plain Python, and get a Numba batch from `gymbal.make`."""

from gymbal.compiled.simulator import Simulator
from gymbal.compiled.trig import cos, sin

__all__ = ["Simulator", "cos", "sin"]
