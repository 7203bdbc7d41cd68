"""The compiled trees, bit for bit beside those of TreeObsForRailEnv, which watches the same RailEnv."""

import inspect
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import pytest

import gymbal
from gymbal.sources.flatland.trees import flatten_trees
from gymbal.testing.compare import require_equal

pytestmark = [pytest.mark.needs("flatland-rl"), pytest.mark.filterwarnings("ignore::UserWarning:flatland")]

FIELDS = {
    "data": ["own target", "other target", "other train", "conflict", "unusable switch", "next branch"],
    "distance": ["distance"],
    "agents": ["same way", "other way", "countdown", "slowest", "queue"],
}
EVERY_FIELD = {field for fields in FIELDS.values() for field in fields}
SPEEDS = {1.0: 0.4, 0.7: 0.15, 1 / 2: 0.15, 0.4: 0.15, 1 / 3: 0.15}
N, E, S, W = range(4)
TRACKS = {  # each pair of sides is joined
    "─": ["EW"], "│": ["NS"], "┌": ["ES"], "┐": ["SW"], "└": ["NE"], "┘": ["NW"], "┼": ["NS", "EW"],
    "╶": ["EE"], "╴": ["WW"], "╵": ["NN"], "╷": ["SS"], "┬": ["EW", "SW"], "┴": ["EW", "NE"],
    "┤": ["NS", "NW"], "╨": ["NE", "NW"], " ": [],
}  # fmt: skip
YARD = [  # dead ends, a crossing, a ring that no train can leave, a balloon, and a track that breaks off
    "  ╷       ┌─┐",
    "╶─┼─┬──┬──┤ │",
    "  │ │  │  └─┘",
    "  ╵ │ ┌╨─┐   ",
    "    │ └──┘   ",
    "╶───┴──┬──╴  ",
    "       │     ",
    "             ",
]


def railway(depth, conflicts, size, trains, rails, lines, **options):
    from flatland.envs.malfunction_generators import MalfunctionParameters, ParamMalfunctionGen
    from flatland.envs.rail_env import RailEnv

    from gymbal.sources.flatland.builder import TreeBuilder

    builder = TreeBuilder(depth, 30 if conflicts else None)
    faults = ParamMalfunctionGen(MalfunctionParameters(0.02, 2, 6))
    return RailEnv(*size, rails, lines, trains, builder, malfunction_generator=faults, **options)


def generated(depth, conflicts, size=(30, 30), trains=10, cities=3):
    from flatland.envs.line_generators import sparse_line_generator
    from flatland.envs.rail_generators import sparse_rail_generator

    rails = sparse_rail_generator(max_num_cities=cities)
    return railway(depth, conflicts, size, trains, rails, sparse_line_generator(SPEEDS))


def drawn(depth, conflicts, picture=YARD, trains=4):
    """Trains start and end anywhere on straight track, whether or not a path joins the two."""
    from flatland.envs.rail_generators import rail_from_grid_transition_map
    from flatland.envs.rail_grid_transition_map import RailGridTransitionMap
    from flatland.envs.rail_trainrun_data_structures import Waypoint
    from flatland.envs.timetable_utils import Line, Timetable

    def bits(sign):
        sides = [["NESW".index(side) for side in pair] for pair in TRACKS[sign]]
        moves = {((a + 2) % 4, b) for pair in sides for a, b in (pair, pair[::-1])}
        return sum(1 << 15 - 4 * heading - way for heading, way in moves)

    def lines(rail, count, hints, resets, random):
        straight = np.argwhere(rail.grid == bits("─")).tolist()
        ends = [[tuple(straight[i]) for i in random.permutation(len(straight))[:2]] for _ in range(count)]
        stops = [[[Waypoint(a, int(random.choice([E, W])))], [Waypoint(b, None)]] for a, b in ends]
        return Line(dict(enumerate(stops)), random.choice(list(SPEEDS), count).tolist())

    def timetable(agents, *_):
        return Timetable([[3 * i, None] for i in range(len(agents))], [[None, 60]] * len(agents), 60)

    grid = np.array([[bits(sign) for sign in row] for row in picture], np.uint16)
    rails = rail_from_grid_transition_map(RailGridTransitionMap(*grid.shape[::-1], grid=grid))
    size = grid.shape[::-1]
    return railway(depth, conflicts, size, trains, rails, lines, timetable_generator=timetable)


@contextmanager
def patched_conflict_search():
    """The library's search for conflicts is written for arrays, but is given lists."""
    from flatland.envs import observations

    as_list = observations.coordinate_to_position
    with (
        mock.patch.object(observations, "coordinate_to_position", lambda *args: np.array(as_list(*args))),
        mock.patch.object(observations, "fast_delete", np.delete),
        # Before 4.3 the heading of a train that has arrived is NaN. It is a conflict with any heading.
        mock.patch.object(
            observations.TreeObsForRailEnv, "_reverse_dir", lambda _, way: (int(np.nan_to_num(way)) + 2) % 4
        ),
    ):
        yield


def oracle(env, depth):
    from flatland.envs.observations import TreeObsForRailEnv
    from flatland.envs.predictions import ShortestPathPredictorForRailEnv

    builder = TreeObsForRailEnv(depth, ShortestPathPredictorForRailEnv(30))
    if inspect.signature(builder.reset).parameters:
        builder.reset(env)
    else:
        builder.set_env(env)
        builder.reset()
    return builder


def choose(env, random):
    """Mostly the turn toward the target, so that some trains arrive. Others block each other."""
    from flatland.envs.rail_env_action import RailEnvActions

    def distance(agent, action):
        here = agent.current_configuration or agent.initial_configuration
        if (move := env.rail.apply_action_independent(RailEnvActions(action), here)) is None:
            return np.inf
        return env.distance_map.get()[agent.handle, *move[0][0], move[0][1]]

    return {
        agent.handle: int(random.integers(5))
        if random.random() < 0.15
        else min((2, 1, 3), key=lambda action: distance(agent, action))
        for agent in env.agents
    }


def is_dead_end(rail, here):
    return int(rail.grid[here[0]]).bit_count() == 1


def circles(rail, here):
    """Whether the track from here comes round again, without a choice."""
    passed = set()
    while here and here not in passed and not is_dead_end(rail, here):
        passed.add(here)
        ahead = list(rail.get_successor_configurations(here))
        here = ahead[0] if len(ahead) == 1 else None
    return here in passed


def situations(env, groups):
    """What this step has, by the simulator's state and the library's trees."""
    found = {agent.state.name for agent in env.agents}
    nodes = {name: x.reshape(len(x), -1, len(FIELDS[name]))[:, 1:] for name, x in groups.items()}
    for name, fields in FIELDS.items():
        for field, x in zip(fields, np.moveaxis(nodes[name], 2, 0), strict=True):
            found |= {field} if ((x > 0) & (x < (1 if field == "slowest" else np.inf))).any() else set()
    where = {agent.current_configuration for agent in env.agents} - {None}
    ahead = {here: [to[0] for to in env.rail.get_successor_configurations(here)] for here in where}
    endless = nodes["data"][:, :, 5] == np.inf
    facts = {
        "deadlock": any(ahead[a] == [b[0]] and ahead[b] == [a[0]] for a in where for b in where),
        "in a dead end": any(is_dead_end(env.rail, here) for here in where),
        "no path": (groups["distance"][:, 0] == np.inf).any(),
        "ring": any(
            endless[a.handle].any() and circles(env.rail, a.current_configuration) for a in env.agents
        ),
    }
    return found | {name for name, holds in facts.items() if holds}


def compare(env, depth, conflicts, seed, steps):
    """Play an episode, and count the steps that had each situation."""
    ours, _ = env.reset(random_seed=seed)
    library, random, met = oracle(env, depth), np.random.default_rng(seed), Counter()
    for step in range(steps):
        with patched_conflict_search() if conflicts else nullcontext():
            theirs = flatten_trees(list(library.get_many(list(ours)).values()), depth)
        for name, expected in theirs.items():
            got = np.array([tree[name] for tree in ours.values()])
            assert got.tobytes() == expected.tobytes(), (seed, step, name, np.argwhere(got != expected))
        met.update([*situations(env, theirs), "step"])
        if env.dones["__all__"]:
            break
        ours, *_ = env.step(choose(env, random))
    return met


def sweep(make, maps, steps):
    """Depths 1 to 3, each on maps of its own, in turn without and with the search for conflicts."""
    met = {False: Counter(), True: Counter()}
    for seed in range(3 * maps):
        depth, conflicts = 1 + seed % 3, bool(seed % 2)
        met[conflicts] += compare(make(depth, conflicts), depth, conflicts, seed, steps)
    assert "conflict" not in met[False], "the library finds conflicts now, so the default should too"
    return met[False] + met[True]


def test_the_trees_of_generated_maps_are_the_librarys():
    states = {"WAITING", "READY_TO_DEPART", "MALFUNCTION_OFF_MAP", "MOVING", "STOPPED", "MALFUNCTION", "DONE"}
    assert not (EVERY_FIELD | states | {"deadlock"}) - set(sweep(generated, 4, 60))


def test_the_trees_of_dead_ends_rings_and_broken_track_are_the_librarys(capsys):
    wanted = EVERY_FIELD | {"DONE", "deadlock", "in a dead end", "no path", "ring"}
    assert not wanted - set(sweep(drawn, 6, 60))
    assert "WRONG CELL TYPE" in capsys.readouterr().out  # the library's word for broken track


def test_a_track_that_leaves_the_map_is_an_error():
    with pytest.raises(IndexError):
        drawn(3, False, ["╶──┬─╴", "   │  "]).reset(random_seed=1)


def test_both_trees_give_the_same_steps():
    kwargs = {"size": 25, "trains": 4, "malfunction_rate": 0.02}
    with (
        gymbal.make("flatland:sparse", 2, env_kwargs=kwargs, workers=2) as ours,
        gymbal.make("flatland:sparse", 2, env_kwargs=kwargs | {"tree": "library"}) as theirs,
    ):
        same_map, ends, maps = {"regenerate_rail": False, "regenerate_schedule": False}, set(), []
        for arguments in ({"seed": [5, 9]}, {}, {"options": same_map}):
            step = ours.reset(**arguments)
            require_equal(step, theirs.reset(**arguments), "reset")
            maps.append(step.observation["distance"].tobytes())
            while not step.world_done.all():
                step = ours.step([2] * 8)
                require_equal(step, theirs.step([2] * 8), "step")
                ends |= {name for name in ("terminated", "truncated") if getattr(step, name).any()}
        assert ends == {"terminated", "truncated"}
        assert maps[0] != maps[1] == maps[2]


def test_the_tree_is_compiled_unless_the_librarys_is_asked_for():
    envs = [gymbal.make("flatland:sparse", env_kwargs=kwargs) for kwargs in ({}, {"tree": "library"})]
    builders = [type(env.get_attr("obs_builder")[0]).__name__ for env in envs]
    assert builders == ["TreeBuilder", "TreeObsForRailEnv"]


def test_conflicts_change_only_their_own_number():
    envs = [gymbal.make("flatland:sparse", env_kwargs={"conflicts": flag}) for flag in (False, True)]
    runs = [[env.reset(seed=1), *(env.step([2] * 5) for _ in range(20))] for env in envs]
    off, on = (np.array([step.observation["data"] for step in run]).reshape(-1, 6) for run in runs)
    assert (off != on).any(axis=0).tolist() == [field == "conflict" for field in FIELDS["data"]]
