"""Compiled code fails where Python would."""

import math

import numba
import numpy as np
import pytest
from gymnasium import spaces
from numba.experimental import jitclass
from numba.extending import overload, register_jitable

import gymbal
from gymbal.compiled import Simulator

pytestmark = pytest.mark.slow

PAY = np.array([1.0, 2.0, 3.0])


def reset(world):
    world.x = 0.0


def simulator(step, actions=2, observe=lambda world: world.x):
    box = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(actions)
    return Simulator(
        observation_space=box, action_space=action_space, state=["x"], reset=reset, step=step, observe=observe
    )


def pay(index):
    return PAY[index]


def pay_next(index, step=1):
    return PAY[index + step]


def overloaded_pay(index):
    raise NotImplementedError


overload(overloaded_pay)(lambda index: lambda index: PAY[index])
jitted_pay, jitable_pay = numba.njit(pay), register_jitable(lambda index: PAY[index])
share = numba.njit(lambda among: 6 // among)
strict_share = numba.njit(error_model="python")(lambda among: 6.0 / among)
whole = numba.njit("int64(float64)")(lambda x: x)


@jitclass([("coins", numba.float64)])
class Purse:
    def __init__(self):
        self.coins = 0.0

    def pay(self, index):
        return PAY[index]

    def fill(self):
        self.coins = PAY


def write(index):
    grid = np.zeros((2, 3))
    grid[1, index] = 1.0
    return grid.sum()


def forget(number):
    if number < 3:
        force = 1.0
    return force


def add_up(count):
    for index in range(3 - count):
        last = index
    last += 1
    return last


def keep_byte(count):
    cells = np.zeros(1, np.uint8)
    cells[0] = 100 * count
    return cells[0]


# Each is sound for `n == 2`, with this value, and raises for `n == 3`.
CASES = {
    "index": (lambda n: PAY[n], 3, "IndexError"),
    "negative index": (lambda n: PAY[-1 - n], 1, "IndexError"),
    "write": (write, 1, "IndexError"),
    "flat": (lambda n: PAY.flat[n], 3, "IndexError"),
    "helper": (lambda n: pay(n), 3, "IndexError"),
    "njit": (lambda n: jitted_pay(n), 3, "IndexError"),
    "register_jitable": (lambda n: jitable_pay(n), 3, "IndexError"),
    "overload": (lambda n: overloaded_pay(n), 3, "IndexError"),
    "jitclass": (lambda n: Purse().pay(n), 3, "IndexError"),
    "//": (lambda n: 6 // (3 - n), 6, "ZeroDivisionError"),
    "%": (lambda n: 7 % (6 - 2 * n), 1, "ZeroDivisionError"),
    "/": (lambda n: 6 / (3 - n), 6, "ZeroDivisionError"),
    "% of floats": (lambda n: 2.5 % (3.0 - n), 0.5, "ZeroDivisionError"),
    "// in njit": (lambda n: share(3 - n), 6, "ZeroDivisionError"),
    "Python's error model": (lambda n: strict_share(3.0 - n), 6, "ZeroDivisionError"),
    "negative power": (lambda n: 2 ** (2 - n), 1, "ValueError"),
    "pow": (lambda n: pow(2, 2 - n), 1, "ValueError"),
    "negative shift": (lambda n: 1 << (2 - n), 1, "ValueError"),
    "NumPy's int of NaN": (lambda n: np.int32((3.0 - n) / (3.0 - n)), 1, "ValueError"),
    "default argument": (lambda n: pay_next(n - 1), 3, "IndexError"),
    "int of NaN": (lambda n: int((3.0 - n) / (3.0 - n)), 1, "ValueError"),
    "floor of infinity": (lambda n: math.floor(1.5 / (3.0 - n)), 1, "OverflowError"),
    "a number beyond an array's dtype": (keep_byte, 200, "ValueError"),
    "negative uint64": (lambda n: np.uint64(2) - np.uint64(n), 0, "OverflowError"),
    "unset variable": (forget, 1, "UnboundLocalError"),
    "empty loop": (add_up, 1, "UnboundLocalError"),
}


def divide_by_zero(world):
    world.x = np.where(world.steps >= 0, whole(3.75), 0.0)
    return 1.0 / (world.x - 3.0), False


@pytest.fixture(scope="module")
def every_case():
    """One simulator, so that there is one compilation. Action `4 * case + n` gives `n` to that case."""
    scope = {f"case_{at}": function for at, (function, _, _) in enumerate(CASES.values())}
    scope["last_case"] = divide_by_zero
    lines = [
        f" if action // 4 == {at}: return float(case_{at}(action % 4)), False" for at in range(len(CASES))
    ]
    exec("\n".join(["def step(world, action):", *lines, " return last_case(world)"]), scope)
    with gymbal.make(simulator(scope["step"], 4 * len(CASES) + 1), 2) as env:
        yield env


@pytest.mark.parametrize("case", CASES)
def test_what_raises_in_python_raises_when_compiled(every_case, case):
    (_, value, error), first = CASES[case], 4 * list(CASES).index(case)
    every_case.reset()
    assert every_case.step([first + 2] * 2).reward.tolist() == [value] * 2
    with pytest.raises(gymbal.SimulatorError, match=f"world 1: step raised {error}"):
        every_case.step([first + 2, first + 3])


def test_floats_divide_as_numpys_and_an_njit_function_keeps_its_signature(every_case):
    every_case.reset()
    assert every_case.step([4 * len(CASES)] * 2).reward.tolist() == [math.inf] * 2


def store(world, action):
    world.x = PAY + 1
    return 0.0, False


def fill(world, action):
    Purse().fill()
    return 0.0, False


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"step": store}, r"'x' holds one number, not array.*test_safety\.py"),
        ({"step": fill}, "'coins' holds one number"),
        ({"step": lambda world, action: (PAY, False)}, r"step must return .*, not \(.*array"),
        ({"step": lambda world, action: (0.0, PAY > 1)}, r"step must return .*, array"),
        ({"step": lambda world, action: (world.normal(PAY)[0], False)}, "normal takes numbers"),
        (
            {"step": lambda world, action: (0.0, False), "observe": lambda world: PAY},
            "one number, not .*array",
        ),
    ],
    ids=["state", "jitclass", "reward", "flag", "draw", "observation"],
)
def test_an_array_is_never_cut_to_its_first_number(functions, message):
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.make(simulator(**functions))


def test_a_reward_and_a_flag_in_the_wrong_order_are_refused():
    with pytest.raises(gymbal.UsageError, match="swap them"):
        gymbal.make(simulator(lambda world, action: (False, 0.5)))
