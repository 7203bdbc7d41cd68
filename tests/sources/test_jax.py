"""`JaxEnv`, on pure functions with known answers."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal.testing import conformance
from tests.sources.pure import keys_of, quick_compiler, without_compiling  # noqa: F401

pytestmark = [pytest.mark.needs("jax"), pytest.mark.slow, pytest.mark.usefixtures("quick_compiler")]


def jax_counter(num_envs=3, change=lambda outcome: outcome, **arguments):
    """It begins at the int 0, an action `a` adds `a * speed`, and it ends at 2. It also sees its key."""
    import jax
    import jax.numpy as jnp

    from gymbal.sources.jax import JaxEnv, Outcome

    def reset(key, params):
        state = {"place": 0, "noise": jax.random.wrap_key_data(key)}
        return Outcome(state, {"place": 0, "key": key})

    def step(key, state, action, params):
        place = state["place"] + action * params["motor"]["speed"]
        info = {"draw": {"own": jax.random.bits(state["noise"])}, "pair": jnp.stack([place, place])}
        return change(
            Outcome(state | {"place": place}, {"place": place, "key": key}, place, place >= 2, info=info)
        )

    seen = spaces.Dict(place=spaces.Box(0, 9, ()), key=spaces.Box(0, 2**32 - 1, (2,), np.uint32))
    spec = gymbal.Spec(
        num_envs=num_envs, observation_space=seen, action_space=spaces.Discrete(3), max_episode_steps=4
    )
    arguments["reseed"] = lambda key, state: state | {"noise": jax.random.wrap_key_data(key)}
    return JaxEnv(spec, reset, step, {"motor": {"speed": 0.5}}, **arguments)


@pytest.mark.both
def test_a_pair_of_functions_conforms():
    conformance(jax_counter, steps=16)


def test_a_cheap_reset_gives_the_same_steps_as_resets_in_groups_that_do_not_divide_the_worlds():
    import jax

    loops = [gymbal.AutoReset(jax_counter(37, has_cheap_reset=is_cheap)) for is_cheap in (True, False)]
    for loop in loops:
        loop.reset(seed=5)
    for actions in np.random.default_rng(0).integers(3, size=(9, 37)):
        jax.tree.map(np.testing.assert_array_equal, *(loop.step(actions) for loop in loops))


def test_flags_keys_and_parameters_are_each_worlds_own_and_nothing_is_compiled_again():
    import jax
    import jax.numpy as jnp

    env, seed, ones = jax_counter(), 2**40 + 7, np.ones(3, int)
    keys = [keys_of(seed, 3, world) for world in range(3)]
    assert env.reset(seed=seed).observation["key"].tolist() == [next(each).tolist() for each in keys]
    env.set_attr("motor.speed", [0.25, 1], where=[True, False, True], each=True)
    assert env.get_attr("motor.speed") == [0.25, 0.5, 1]
    forms = [ones.tolist(), jnp.asarray(ones), jax.device_put(ones, env.spec.device)]
    with without_compiling():
        steps = [env.step(ones, where=[True, False, True]), *(env.step(actions) for actions in forms)]
    assert [step.reward.tolist() for step in steps] == [
        [0.25, 0, 1],
        [0.5, 0.5, 2],
        [0.75, 1, 0],
        [1, 1.5, 0],
    ]
    assert (steps[1].terminated.tolist(), steps[3].truncated.tolist()) == ([0, 0, 1], [1, 0, 0])
    assert steps[1].observation["key"][1].tolist() == next(keys[1]).tolist()  # its pause has used none
    assert len({tuple(x) for x in env.reset(seed=[1, 2**32 + 1, 2**64 + 1]).observation["key"].tolist()}) == 3


def test_a_branch_takes_its_parameters_along_and_a_seed_gives_it_new_keys(tmp_path):
    env, ones = jax_counter(), np.ones(3, int)
    env.reset(seed=0)
    env.set_attr("motor.speed", 0.25, where=[False, True, False])
    env.snapshot().save(tmp_path / "saved.safetensors")
    saved, new = gymbal.Snapshot.load(tmp_path / "saved.safetensors"), jax_counter()
    for seed, futures in ((None, 1), (4, 3)):
        new.restore(saved, worlds=[1, 1, 1], seed=seed)
        step = new.step(ones)
        assert step.reward.tolist() == [0.25] * 3
        assert len(set(step.info["draw"]["own"].tolist())) == futures
        assert len(set(np.asarray(step.observation["key"])[:, 1].tolist())) == futures


def test_an_agent_that_leaves_early_gets_all_its_rewards_and_is_not_truncated():
    import jax.numpy as jnp

    from gymbal.sources.jax import JaxEnv, Outcome

    def step(key, count, actions, params):
        return Outcome(count + 1, jnp.full(2, count + 1), 1, jnp.array([count == 0, False]))

    spec = gymbal.Spec(
        num_envs=1,
        agents=("a", "b"),
        observation_space=spaces.Discrete(9),
        action_space=spaces.Discrete(2),
        max_episode_steps=3,
    )
    pair = partial(JaxEnv, spec, lambda key, params: Outcome(0, jnp.zeros(2)), step)
    conformance(pair, steps=8)
    env = pair()
    *_, middle, last = env.reset(), *(env.step([0, 0]) for _ in range(3))
    assert env.spec.holds_departed
    assert (middle.valid.tolist(), middle.acting.tolist()) == ([False, True], [False, True])
    assert (last.reward.tolist(), last.terminated.tolist(), last.truncated.tolist()) == (
        [3, 1],
        [1, 0],
        [0, 1],
    )


def test_a_users_own_jax_env_is_checked_by_make_and_stays_pure():
    from tests.jax_toys import Walk

    conformance(lambda: gymbal.make(Walk), steps=10)
    assert gymbal.to_jax(gymbal.make(Walk)).is_pure


def test_mistakes_are_named():
    with pytest.raises(gymbal.SimulatorError, match="step returned tuple, not an Outcome"):
        jax_counter(change=tuple)
    with pytest.raises(gymbal.SimulatorError, match=r"reward has shape \(2,\)"):
        jax_counter(change=lambda outcome: outcome._replace(reward=np.ones(2)))
    env = jax_counter()
    env.reset()
    for message, call in {
        r"close matches: motor\.speed": lambda: env.set_attr("motor.sped", 1),
        r"needs a value of shape \(\)": lambda: env.set_attr("motor.speed", [1, 2, 3]),
        "must be whole numbers": lambda: env.step([0.5, 0, 0]),
        "takes no options": lambda: env.reset(options={"level": 1}),
    }.items():
        with pytest.raises(gymbal.UsageError, match=message):
            call()


@pytest.mark.parametrize("name", ["gymnax:CartPole-v1", "pgx:chess", "brax:ant", "playground:Go", "mjlab:Go"])
def test_an_id_without_its_package_says_what_to_install(name):
    with pytest.raises(gymbal.UsageError, match=rf"extra \[{name.partition(':')[0]}\]"):
        gymbal.make(name)
