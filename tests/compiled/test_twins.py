"""The games and grid worlds, beside their originals. Classic control is in test_worlds.py."""

import hashlib
from dataclasses import fields, replace

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import FilterObservation

import gymbal
from gymbal.compiled.worlds import SIMULATORS
from gymbal.testing import conformance
from tests.compiled.test_generator import check_draws
from tests.toys import python

pytestmark = pytest.mark.slow

GAMES = {
    "tictactoe-v3": "classic/tictactoe-v3",
    "connect_four-v3": "classic/connect_four-v3",
    "simple_spread-v3": "mpe/simple_spread-v4",  # mpe2 has only the later one, whose defaults play alike
}
GRIDS = ["MiniGrid-Empty-8x8-v0", "MiniGrid-DoorKey-8x8-v0", "MiniGrid-FourRooms-v0"]
OTHER_GRIDS = [name for name in SIMULATORS if name.startswith("MiniGrid") and name not in GRIDS]
ONE_OF_EACH = [name for name in SIMULATORS if name not in (*OTHER_GRIDS, "simple_spread-v4")]
WALL, DOOR, KEY = 2, 4, 5
RIGHT, FORWARD, PICK_UP, TOGGLE = 1, 2, 3, 5


def original(name):
    if name in GAMES:
        return f"pettingzoo:{GAMES[name]}"
    return lambda **given: FilterObservation(
        gymnasium.make(f"minigrid:{name}", **given), ["image", "direction"]
    )


def arrays(value, path=""):
    """Every array of a Step, by its path."""
    if isinstance(value, gymbal.Step | gymbal.Transition):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if not isinstance(value, dict):
        return {path: value}
    return {key: x for name in sorted(value) for key, x in arrays(value[name], f"{path}.{name}").items()}


def play_both(name, worlds, steps, policy_for=gymbal.random_policy, tolerance=0, **settings):
    """Compare every Step, and return the twin's. Half of the run goes by `step_and_reset`."""
    ours, theirs = (
        gymbal.make(each, worlds, env_kwargs=settings) for each in (f"compiled:{name}", original(name))
    )
    assert ours.spec == replace(theirs.spec, mask_is_optional=False)
    policy, played = policy_for(ours.spec, 0), []

    def compare(step, expected):
        played.append(step)
        got, wanted = arrays(step), arrays(expected)
        assert got.keys() == wanted.keys()
        for path, array in got.items():
            assert array.dtype == wanted[path].dtype if array is not None else wanted[path] is None
            assert (
                array is None or np.abs(np.subtract(array, wanted[path], dtype=float)).max() <= tolerance
            ), path

    compare(ours.reset(seed=3), theirs.reset(seed=3))
    for count in range(steps):
        actions = policy(played[-1])
        step, start = ours.step_and_reset(actions) if count % 2 else (ours.step(actions), None)
        compare(step, theirs.step(actions))
        if step.world_done.any():
            compare(start or ours.reset(where=step.world_done), theirs.reset(where=step.world_done))
    return played


def explorer(spec, seed):
    """A MiniGrid policy that makes every move, but mostly the useful one."""
    rng = np.random.default_rng(seed)

    def policy(step):
        kind, _, state = step.observation["image"][:, 3, 5].T
        toggles = (kind == DOOR) & ((state > 0) | (rng.random(spec.rows) < 0.4))
        useful = np.select([kind == KEY, toggles, kind == WALL], [PICK_UP, TOGGLE, RIGHT], FORWARD)
        return np.where(rng.random(spec.rows) < 0.55, useful, rng.integers(7, size=spec.rows))

    return policy


def plays_to_a_draw(spec, seed):
    """A connect four policy whose first world draws: it fills pairs of columns in a checked pattern."""
    draw = iter([a + b for a in (0, 2, 4) for b in (0, 1, 0, 1, 1, 0, 1, 0, 0, 1, 0, 1)] + [6] * 6)
    random = gymbal.random_policy(spec, seed)

    def policy(step):
        actions = random(step)
        actions[:2] = next(draw, actions[:2])
        return actions

    return policy


@pytest.mark.needs("pettingzoo")
@pytest.mark.parametrize(
    ("name", "policy_for"), [("tictactoe-v3", gymbal.random_policy), ("connect_four-v3", plays_to_a_draw)]
)
def test_a_board_game_gives_pettingzoos_steps(name, policy_for):
    played = play_both(name, 20, 150, policy_for)
    results = {tuple(pair) for step in played for pair in step.reward.reshape(-1, 2)[step.world_done]}
    assert results == {(1, -1), (-1, 1), (0, 0)}


@pytest.mark.needs("mpe2")
@pytest.mark.parametrize("settings", [{}, {"local_ratio": 1.0}])
def test_simple_spread_gives_mpes_steps(settings):
    played = play_both("simple_spread-v3", 10, 55, tolerance=1e-5, **settings)
    assert any(np.ptp(step.reward.reshape(-1, 3), axis=1).any() for step in played)


@pytest.mark.needs("minigrid")
@pytest.mark.parametrize(("name", "max_steps"), list(zip(GRIDS, (40, 150, 100), strict=True)))
def test_a_grid_world_gives_minigrids_steps(name, max_steps):
    played = play_both(name, 6, 320, explorer, max_steps=max_steps)
    assert any(step.terminated.any() for step in played)
    assert any(step.truncated.any() for step in played)
    if "DoorKey" in name:
        cells = np.array([step.observation["image"] for step in played]).reshape(-1, 3)
        assert set(cells[cells[:, 0] == DOOR, 2]) == {0, 1, 2}


@pytest.mark.parametrize("name", [*GAMES, "MiniGrid-DoorKey-8x8-v0"])
def test_it_conforms(name):
    conformance(lambda: gymbal.make(f"compiled:{name}", 5, env_kwargs={"max_episode_steps": 13}))


@pytest.mark.parametrize("name", [*GAMES, *GRIDS])
def test_a_picture_follows_its_own_world(name):
    with gymbal.make(f"compiled:{name}", 2) as env:
        env.reset(seed=[3, 3])
        before = env.render(0)
        assert (env.render(1) == before).all()
        for action in (1, 2):
            env.step(np.full(env.spec.rows, action), where=[False, True])
        assert (env.render(0) == before).all()
        assert (env.render(1) != before).any()


def digest(name):
    """A hash of every bit of a short run, and of the state after it."""
    limit = {"max_episode_steps": 20}
    with gymbal.AutoReset(gymbal.make(f"compiled:{name}", 3, env_kwargs=limit)) as env:
        now, policy, hasher = env.reset(seed=5), gymbal.random_policy(env.spec, 0), hashlib.sha256()
        for _ in range(45):
            now = env.step(policy(now))
            for array in arrays({"now": now, "state": env.env.get_attr("state")[0]}).values():
                hasher.update(b"" if array is None else np.asarray(array).tobytes())
    return hasher.hexdigest()


def play_as_plain_python():
    for name in OTHER_GRIDS:  # each would take seconds to compile, and they share the code of the three
        play_both(name, 2, 45, explorer, max_steps=20)
    for name in (*GRIDS, *OTHER_GRIDS):
        limits = [gymbal.make(each).get_attr("max_steps") for each in (f"compiled:{name}", original(name))]
        assert limits[0] == limits[1]
    check_draws()
    print(*map(digest, ONE_OF_EACH))


@pytest.mark.needs("minigrid")
def test_as_plain_python_every_bundled_simulator_gives_the_same_bits():
    code = "import tests.compiled.test_twins as t; t.play_as_plain_python()"
    printed = python(code, NUMBA_DISABLE_JIT="1").splitlines()[-1].split()
    assert dict(zip(ONE_OF_EACH, printed, strict=True)) == {name: digest(name) for name in ONE_OF_EACH}
