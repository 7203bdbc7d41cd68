import copy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal import Snapshot, SnapshotError, UsageError
from gymbal import transforms as T
from gymbal.testing import Nim, Respawn
from gymbal.testing.compare import overwrite, require_equal


def play(env, step, steps=12):
    """The Steps that follow `step`, resets included, under actions that depend on nothing else."""
    policy, results = gymbal.random_policy(env.spec, seed=0), []
    for _ in range(steps):
        step = env.reset(where=step.world_done) if step.world_done.any() else env.step(policy(step))
        results.append(step)
    return tuple(results)


def cart_poles(num_envs=3, **arguments):
    return gymbal.make("CartPole-v1", num_envs, env_kwargs={"max_episode_steps": 5}, **arguments)


def pendulums(num_envs=3):
    return gymbal.make("Pendulum-v1", num_envs, env_kwargs={"max_episode_steps": 7})


def respawns(num_envs=3):
    return gymbal.make(Respawn(num_envs=num_envs))


class Noisy(gymbal.Wrapper):
    """It has a shared generator and counter, and a sum for each row."""

    def __init__(self, env):
        super().__init__(env)
        self.generator, self.calls = np.random.default_rng(), 0
        self.total = self.row_state["total"] = np.zeros(env.spec.rows, np.float32)

    def on_step(self, step):
        self.calls += 1
        self.total += step.reward
        step.observation += self.generator.normal(size=step.observation.shape).astype(np.float32)
        step.info = {"total": self.total.copy(), "calls": np.full(len(self.total), self.calls)}
        return step


class Drift(T.Transform):
    """It keeps a generator and a counter of its own."""

    def __init__(self):
        super().__init__("observation")
        self.generator, self.calls, self.helper = np.random.default_rng(), (0,), SimpleNamespace(seen=set())
        self.draw = lambda: self.generator.random()

    def forward(self, x, key):
        self.calls = (self.calls[0] + 1,)
        self.helper.seen.add(self.calls)
        return x + np.float32(self.calls[0] + len(self.helper.seen) + self.draw())


class Jitter(T.Transform):
    def apply(self, sample, context):
        sample["observation"] = sample["observation"] + context.normal(sample["observation"])


def learning(env):
    stages = [T.RunningNormalize("observation"), T.NormalizeReward(), T.Stack("observation", 2)]
    return gymbal.Transformed(env, stages, learn=True)


def versus(num_envs=3):
    game = gymbal.make(Nim(num_envs))
    return gymbal.Versus(game, gymbal.random_policy(game.spec))


BRANCHING = {
    "plain Env": Nim,
    "made Env": respawns,
    "Monitor and TimeLimit": lambda n=3: gymbal.Monitor(gymbal.TimeLimit(cart_poles(n), 4)),
    "ActionRepeat": lambda n=3: gymbal.ActionRepeat(respawns(n), 3),
    "Chunked": lambda n=3: gymbal.Chunked(pendulums(n), 2, [T.Stack("observation", 3)]),
    "Bootstrap": lambda n=3: gymbal.Bootstrap(cart_poles(n), "never"),
    "random transform": lambda n=3: gymbal.Transformed(cart_poles(n), [Jitter("observation")]),
    "Versus": lambda n=3: gymbal.Versus(Nim(n), lambda step: np.zeros(len(step.acting), int)),
}
STACKS = BRANCHING | {
    "random opponent": versus,
    "a user's wrapper": lambda: Noisy(cart_poles()),
    "a user's transform": lambda: gymbal.Transformed(cart_poles(), [Drift()]),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [*STACKS.values(), lambda: learning(pendulums())],
    ids=[*STACKS, "learning"],
)
def test_a_fresh_stack_goes_on_from_a_file_as_the_saved_one_does(make):
    with make() as env:
        step = env.reset(seed=0)
        for steps in (0, 3, 5):
            step = (step, *play(env, step, steps))[-1]
            env.snapshot().save("run.safetensors")
            saved, expected = Snapshot.load("run.safetensors"), play(env, step)
            with make() as fresh:
                for each in (fresh, fresh, env):
                    require_equal(each.restore(saved), step, "the latest Step")
                    require_equal(play(each, step), expected, "what follows")
            step = env.restore(saved)


@pytest.mark.slow
@pytest.mark.parametrize("make", BRANCHING.values(), ids=BRANCHING)
def test_a_branch_goes_on_as_its_saved_world_and_a_world_left_alone_as_itself(make):
    def futures(env, step):
        """Each world's observations and rewards under the first legal action."""
        results = [step]
        for _ in range(9):
            actions = np.zeros((env.spec.rows, *env.spec.action_space.shape), env.spec.action_space.dtype)
            results += [env.step(actions)]
            results += [env.reset(where=results[-1].world_done)]
        return np.column_stack(
            [x.reshape(env.spec.num_envs, -1) for each in results for x in (each.observation, each.reward)]
        )

    with make(3) as source, make(4) as target:
        ours, theirs = play(source, source.reset(seed=0), 2)[-1], play(target, target.reset(seed=9), 3)[-1]
        saved, before = source.snapshot(), target.snapshot()
        ours, theirs = futures(source, ours), futures(target, theirs)
        target.restore(before)
        branched = futures(target, target.restore(saved, worlds=[2, 2, None, 0]))
    np.testing.assert_array_equal(branched, [ours[2], ours[2], theirs[2], ours[0]])


@pytest.mark.parametrize("make", [cart_poles, BRANCHING["random transform"], lambda n: Noisy(cart_poles(n))])
def test_a_seed_gives_each_branch_a_future_of_its_own_and_always_the_same(make):
    with make(1) as real, make(3) as plans:
        step, saved = real.reset(seed=0), real.snapshot()
        ends = []
        for seed in (1, 1, 2):
            np.testing.assert_array_equal(
                plans.restore(saved, worlds=[0] * 3, seed=seed).observation, step.observation.repeat(3, 0)
            )
            ends.append(plans.reset().observation)
    np.testing.assert_array_equal(ends[0], ends[1])
    assert len(np.unique(np.concatenate(ends[1:]), axis=0)) == 6


@pytest.mark.slow
def test_what_worlds_share_comes_back_only_with_a_whole_restore():
    with gymbal.Monitor(inner := learning(pendulums())) as env:
        play(env, env.reset(seed=0), 8)
        saved, moments = env.snapshot(), inner.pipeline.transforms[0]
        play(env, env.reset(), 8)
        env.restore(saved, worlds=[0, 1, 2])
        assert (env.summary()["episodes"], moments.stats["observation"]["count"]) == (6, 54)
        env.restore(saved)
        assert (env.summary()["episodes"], moments.stats["observation"]["count"]) == (3, 27)


def test_without_episodes_a_restore_starts_the_next_ones_and_keeps_the_totals():
    with gymbal.Monitor(cart_poles()) as env, gymbal.Monitor(cart_poles()) as fresh:
        play(env, env.reset(seed=0), 8)
        saved = env.snapshot(episodes=False)
        require_equal(fresh.restore(saved), env.reset(), "the next episodes")
        assert fresh.summary()["episodes"] == 3


@pytest.mark.parametrize(
    "make", [cart_poles, Nim, STACKS["a user's wrapper"], STACKS["Monitor and TimeLimit"]]
)
def test_the_caller_may_overwrite_the_latest_step_and_the_restored_one(make):
    with make() as env:
        step = play(env, env.reset(seed=0), 2)[-1]
        expected = copy.deepcopy(step)
        overwrite(step)
        saved = env.snapshot()
        overwrite(env.restore(saved))
        require_equal(env.restore(env.snapshot()), expected, "the latest Step")
        require_equal(env.restore(saved), expected, "the latest Step")


def test_an_inner_layer_branches_into_a_batch_without_the_wrappers():
    with (
        gymbal.Monitor(noisy := Noisy(pendulums(1))) as real,
        pendulums(2) as bare,
        Noisy(pendulums(1)) as middle,
    ):
        real.reset(seed=0)
        step = bare.restore(real.unwrapped.snapshot(), worlds=[0, 0])
        assert step.acting.all()
        assert not step.valid.any()
        assert np.allclose(step.observation[:, 2], real.get_attr("state")[0][1])
        middle.restore(noisy.snapshot())
        require_equal(middle.step([[1.0]]), real.step([[1.0]]), "what follows")


@pytest.mark.slow
@pytest.mark.parametrize("make", [cart_poles, respawns, lambda: gymbal.make(Nim(3))])
def test_autoreset_gives_what_to_act_on_and_then_the_same_transitions(make):
    def run(env, now):
        policy = gymbal.random_policy(env.spec, seed=0)
        return tuple(now := env.step(policy(now)) for _ in range(9))

    with gymbal.AutoReset(make()) as env, gymbal.AutoReset(make()) as fresh:
        now = env.reset(seed=0)
        for _ in range(8):
            env.snapshot().save("run.safetensors")
            again = fresh.restore(Snapshot.load("run.safetensors"))
            assert not again.valid.any()
            for name in ("observation", "legal", "acting", "first"):
                require_equal(getattr(again, name), getattr(now, name), name)
            require_equal(run(fresh, again), expected := run(env, now), "what follows")
            now = expected[-1]


def test_autoreset_restarts_the_finished_worlds_of_a_plain_snapshot():
    with cart_poles() as env, gymbal.AutoReset(cart_poles()) as loop:
        assert play(env, env.reset(seed=0), 5)[-1].world_done.all()
        now = loop.restore(env.snapshot())
        assert now.first.all()
        np.testing.assert_array_equal(now.observation, env.reset().observation)


@pytest.mark.needs("torch")
def test_tensors_and_their_state_come_back():
    def make(n):
        return gymbal.AutoReset(gymbal.Monitor(learning(gymbal.ToTorch(pendulums(n)))))

    with make(2) as env, make(2) as fresh, make(3) as plans:
        env.reset(seed=0)
        now = env.step([[1.0], [0.5]])
        env.snapshot().save("run.safetensors")
        saved = Snapshot.load("run.safetensors")
        assert fresh.restore(saved).observation.equal(now.observation)
        for _ in range(9):
            assert fresh.step([[1.0], [0.5]]).reward.equal(env.step([[1.0], [0.5]]).reward)
        assert fresh.env.summary()["return_mean"] == env.env.summary()["return_mean"]
        plans.reset(seed=1)
        assert plans.restore(saved, worlds=[1, None, 1]).observation[::2].equal(now.observation[[1, 1]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (cart_poles, r"of TimeLimit\((.*CartPole-v1.*)\), but this env is \1"),
        (lambda: gymbal.TimeLimit(pendulums(), 4), r"CartPole-v1.* but this env is .*Pendulum-v1"),
        (lambda: gymbal.TimeLimit(cart_poles(), 3), "TimeLimit: .* is 4 in the snapshot, but 3 here"),
        (lambda: gymbal.TimeLimit(cart_poles(2), 4), r"has 3 worlds, and this batch has 2: .* \[0\] \* 2"),
    ],
)
def test_a_snapshot_of_something_else_is_refused_and_changes_nothing(make, message):
    with gymbal.TimeLimit(cart_poles(), 4) as source, make() as env, make() as twin:
        source.reset(seed=0)
        step = env.reset(seed=1)
        with pytest.raises(SnapshotError, match=message):
            env.restore(source.snapshot())
        require_equal(play(env, step), play(twin, twin.reset(seed=1)), "what follows")


def test_other_spaces_and_other_transforms_are_named():
    def scaled(factors):
        return gymbal.Transformed(
            cart_poles(), [T.Normalize("reward", {"reward": {"mean": 0.0, "std": factors}})]
        )

    small, large = Nim(stones=3), Nim(stones=4)
    small.reset()
    with pytest.raises(SnapshotError, match=r"observation_space is Box.*high=3.*but Box.*high=4"):
        large.restore(small.snapshot())
    with scaled(2.0) as env, scaled(3.0) as other:
        env.reset()
        with pytest.raises(SnapshotError, match=r"Transformed: recipe is .*Normalize"):
            other.restore(env.snapshot())
        other = gymbal.Transformed(cart_poles(), (env.pipeline.save("p") or gymbal.Pipeline.load("p")))
        assert other.restore(env.snapshot()).first.all()


def test_another_version_of_the_simulator_is_named():
    with cart_poles() as env:
        env.reset()
        with pytest.warns(UserWarning, match=r"taken with gymnasium 0\.1 \(now 1\."):
            env.restore(replace(env.snapshot(), versions={"gymnasium": "0.1"}))


@pytest.mark.parametrize(
    ("worlds", "message"),
    [
        *((worlds, "worlds must list") for worlds in ([0, 1], 0, "012", [True, False, True], [0.0] * 3)),
        *((worlds, "worlds must list") for worlds in ([0, [1], 2], [], np.zeros((3, 1), int))),
        ([0, 3, 0], "no saved world 3"),
        (np.array([0, -1, 0]), "no saved world -1"),
    ],
)
def test_bad_worlds_are_refused(worlds, message):
    env = Nim(3)
    env.reset()
    with pytest.raises(UsageError, match=message):
        env.restore(env.snapshot(), worlds=worlds)


def test_calls_out_of_order_are_refused():
    with cart_poles() as env, cart_poles() as fresh:
        with pytest.raises(UsageError, match="before reset"):
            env.snapshot()
        env.reset()
        saved = env.snapshot()
        with pytest.raises(UsageError, match="call reset"):
            fresh.restore(saved, worlds=[0, None, 0])
        with pytest.raises(UsageError, match=r"Snapshot\.load"):
            env.restore("run.safetensors")
    with pytest.raises(UsageError, match="closed"):
        env.restore(saved)


def test_a_restore_recovers_a_broken_stack_which_cannot_be_saved():
    with Noisy(cart_poles()) as env:
        step, saved = env.reset(seed=0), env.snapshot()
        expected = play(env, step, 3)
        env.generator = None
        with pytest.raises(AttributeError):
            env.step([0, 0, 0])
        with pytest.raises(UsageError, match="failed part of the way"):
            env.snapshot()
        require_equal(play(env, env.restore(saved), 3), expected, "what follows")


def test_a_stateful_wrapper_refuses_to_go_on_after_a_restore_inside_it():
    with gymbal.Monitor(cart_poles()) as env:
        env.reset(seed=0)
        env.env.restore(env.env.snapshot())
        with pytest.raises(UsageError, match="only an inner env"):
            env.step([0, 0, 0])


class Keeps(gymbal.Wrapper):
    def __init__(self, env, make_value):
        super().__init__(env)
        self.value = make_value(env.spec.rows)


@pytest.mark.parametrize(
    "make_value",
    [
        np.zeros,
        lambda rows: np.zeros((5, rows)),
        lambda rows: dict.fromkeys(np.arange(rows)),
        lambda rows: [[] for _ in range(rows)],
        lambda rows: {"a": (np.zeros((rows, 2)),)},
    ],
)
def test_an_undeclared_array_by_row_is_restored_but_refuses_to_branch(make_value):
    with Keeps(cart_poles(1), make_value) as real, Keeps(cart_poles(2), make_value) as plans:
        real.reset()
        real.restore(saved := real.snapshot())
        with pytest.raises(SnapshotError, match=r"Keeps\.value.* keep it in `row_state`.* list 'value'"):
            plans.restore(saved, worlds=[0, 0])
        real.shared_attributes = plans.shared_attributes = ("value",)
        assert plans.restore(real.snapshot(), worlds=[0, 0]).first.all()


def test_an_array_that_is_as_long_as_only_one_of_the_batches_branches():
    with (
        Keeps(cart_poles(1), lambda _: np.ones(1)) as real,
        Keeps(cart_poles(2), lambda _: np.ones(1)) as plans,
    ):
        real.reset()
        assert plans.restore(real.snapshot(), worlds=[0, 0]).first.all()


def test_an_open_file_is_refused_by_name_until_it_is_listed_as_unsaved():
    with open("log", "w") as log, Keeps(cart_poles(), lambda _: log) as env:
        env.reset()
        with pytest.raises(SnapshotError, match=r"Keeps\.value.*gymbal_get_state.*episodes=False"):
            env.snapshot()
        env.restore(env.snapshot(episodes=False))
        env.unsaved_attributes = ("value",)
        env.restore(env.snapshot())
        assert env.value is log


def test_objects_and_generators_by_world_branch_as_copies():
    class Logs(gymbal.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.world_state["log"] = [[world] for world in range(env.spec.num_envs)]
            self.world_state["generator"] = [np.random.default_rng(0) for _ in range(env.spec.num_envs)]

    with Logs(cart_poles(2)) as env:
        env.reset()
        env.restore(env.snapshot(), worlds=[1, 1], seed=[None, 5])
        env.world_state["log"][0].append(7)
        assert env.world_state["log"] == [[1, 7], [1]]
        kept, reseeded = (generator.random() for generator in env.world_state["generator"])
        assert kept == np.random.default_rng(0).random() != reseeded


def test_a_wrapper_that_owns_a_stream_needs_no_code():
    class Stacks(gymbal.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.spec = replace(env.spec, observation_space=spaces.Box(-np.inf, np.inf, (2, 4)))
            self.stream = gymbal.Pipeline(
                [T.Stack("observation", 2)], {"observation": env.spec.observation_space}
            ).stream(3)

        def on_step(self, step):
            step.observation = self.stream({"observation": step.observation}, step.first, step.valid)[
                "observation"
            ]
            return step

    with Stacks(cart_poles()) as env, Stacks(cart_poles()) as fresh:
        step = play(env, env.reset(seed=0), 2)[-1]
        require_equal(play(fresh, fresh.restore(env.snapshot())), play(env, step), "what follows")


def test_a_wrapper_saves_an_env_of_its_own_through_the_two_methods():
    class Shadows(gymbal.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.shadow = cart_poles()

        def gymbal_get_state(self):
            return self.shadow.snapshot().to_tree()

        def gymbal_set_state(self, state):
            self.shadow.restore(Snapshot.from_tree(state))

    env, fresh = Shadows(Nim()), Shadows(Nim())
    env.reset()
    env.shadow.reset(seed=0)
    env.snapshot().save("run.safetensors")
    fresh.restore(Snapshot.load("run.safetensors"))
    require_equal(fresh.shadow.step([0, 1, 0]), env.shadow.step([0, 1, 0]), "what follows")


@pytest.mark.slow
@pytest.mark.parametrize("num_envs", [3, 1000])
def test_compiled_worlds_under_a_wrapper_never_save_an_observation_that_the_caller_changed(num_envs):
    with gymbal.Monitor(gymbal.make("compiled:CartPole-v1", num_envs)) as env:
        step = env.reset(seed=0)
        expected = step.observation.copy()
        step.observation /= 255
        if num_envs == 1000:
            with pytest.raises(SnapshotError, match="changed in place"):
                env.snapshot()
            step = env.reset(seed=0)
            overwrite(step)
        np.testing.assert_array_equal(env.restore(env.snapshot()).observation, expected)


def test_another_time_limit_or_another_seed_for_restarts_is_refused():
    with gymbal.AutoReset(cart_poles()) as env, gymbal.make("CartPole-v1", 3) as longer:
        env.reset()
        with pytest.raises(SnapshotError, match="max_episode_steps is 5 in the snapshot, but 500 here"):
            longer.restore(env.snapshot())
        with pytest.raises(SnapshotError, match=r"AutoReset: seed is None in the snapshot, but \[1, "):
            gymbal.AutoReset(cart_poles(), seed=1).restore(env.snapshot())


@pytest.mark.slow
def test_a_transform_that_cannot_be_saved_is_refused_and_loses_no_moments_without_episodes():
    def make(log):
        drift, moments = Drift(), T.RunningNormalize("observation")
        drift.log = log
        return gymbal.Transformed(cart_poles(1), [moments, drift], learn=True), moments, drift

    with open("log", "w") as log:
        (env, _, _), (fresh, moments, drift) = make(log), make(log)
        env.reset()
        with pytest.raises(SnapshotError, match="log"):
            env.snapshot()
        fresh.restore(env.snapshot(episodes=False))
        assert (moments.stats["observation"]["count"], drift.calls, drift.log) == (2, (2,), log)


def test_a_class_that_has_gained_the_two_methods_refuses_an_older_snapshot():
    def make(**methods):
        return type("Mine", (gymbal.Wrapper,), methods)(Nim())

    old, new = make(), make(gymbal_get_state=lambda _: 0, gymbal_set_state=lambda *_: None)
    for env, other in ((old, new), (new, old)):
        env.reset()
        with pytest.raises(SnapshotError, match="either now or in the snapshot"):
            other.restore(env.snapshot())


def test_whole_number_rewards_of_a_users_wrapper_come_back_as_they_were():
    class Tens(gymbal.Wrapper):
        def on_step(self, step):
            step.reward = np.where(step.reward > 0, 10, 0)
            return step

    with Tens(cart_poles(2)) as env:
        env.reset(), env.step([0, 0])
        assert env.restore(env.snapshot()).reward.tolist() == [10, 10]
