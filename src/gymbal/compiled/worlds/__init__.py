"""The simulators behind `compiled:`. Each gives the episodes of Gymnasium's env of the same id."""

from gymbal.compiled.worlds.acrobot import ACROBOT
from gymbal.compiled.worlds.cart_pole import CART_POLE
from gymbal.compiled.worlds.mountain_car import MOUNTAIN_CAR, MOUNTAIN_CAR_CONTINUOUS
from gymbal.compiled.worlds.pendulum import PENDULUM

SIMULATORS = {
    "Acrobot-v1": ACROBOT,
    "CartPole-v1": CART_POLE,
    "MountainCar-v0": MOUNTAIN_CAR,
    "MountainCarContinuous-v0": MOUNTAIN_CAR_CONTINUOUS,
    "Pendulum-v1": PENDULUM,
}
