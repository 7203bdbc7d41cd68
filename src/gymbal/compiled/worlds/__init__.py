"""The simulators behind `compiled:`. Each gives the episodes of the original of the same id."""

from gymbal.compiled.worlds.acrobot import ACROBOT
from gymbal.compiled.worlds.cart_pole import CART_POLE
from gymbal.compiled.worlds.connect_four import CONNECT_FOUR
from gymbal.compiled.worlds.minigrid import MINIGRID
from gymbal.compiled.worlds.mountain_car import MOUNTAIN_CAR, MOUNTAIN_CAR_CONTINUOUS
from gymbal.compiled.worlds.pendulum import PENDULUM
from gymbal.compiled.worlds.simple_spread import SIMPLE_SPREAD
from gymbal.compiled.worlds.tictactoe import TICTACTOE

SIMULATORS = {
    "Acrobot-v1": ACROBOT,
    "CartPole-v1": CART_POLE,
    "MountainCar-v0": MOUNTAIN_CAR,
    "MountainCarContinuous-v0": MOUNTAIN_CAR_CONTINUOUS,
    "Pendulum-v1": PENDULUM,
    "connect_four-v3": CONNECT_FOUR,
    "simple_spread-v3": SIMPLE_SPREAD,
    "simple_spread-v4": SIMPLE_SPREAD,  # mpe2's two versions differ only in options that this one lacks
    "tictactoe-v3": TICTACTOE,
    **MINIGRID,
}
