"""A policy for MountainCar: push the way that the car already rolls.

gymbal run compiled:MountainCar-v0 --envs 1024 --policy examples/mountain_car.py:push
"""

import numpy as np

import gymbal

LEFT, RIGHT = 0, 2


def push(step: gymbal.Step) -> np.ndarray:
    velocity = step.observation[:, 1]
    return np.where(velocity < 0, LEFT, RIGHT)
