"""PPO as one jitted function, with its env and a normalising pipeline inside. It needs JAX and optax.

python examples/jax_ppo.py                        # gymnax, with four seeds under one vmap
python examples/jax_ppo.py compiled:CartPole-v1   # any other Env, by a callback
"""

import sys
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import optax

import gymbal
from gymbal import transforms as T

WORLDS, HORIZON, EPOCHS, MINIBATCHES = 64, 64, 4, 4
GAMMA, LAMBDA, CLIP, LEARNING_RATE = 0.99, 0.95, 0.2, 3e-3


def network(key, inputs, outputs, gain):
    shapes, gains = pairwise([inputs, 32, 32, outputs]), [1, 1, gain]
    noise = jax.random.normal(key, (3, max(inputs, 32), max(outputs, 32)))  # one draw compiles faster
    layers = zip(noise, shapes, gains, strict=True)
    return [(g * w[:n, :m] / n**0.5, jnp.zeros(m)) for w, (n, m), g in layers]


def forward(layers, x):
    for weights, bias in layers[:-1]:
        x = jnp.tanh(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def log_prob(actor, obs, action):
    return -optax.softmax_cross_entropy_with_integer_labels(forward(actor, obs), action)


def advantages(critic, value, after):
    """GAE. `value` is `[time, rows]`, and `after` has the Transition that followed each action."""
    # Bootstrap from the last observation after a time-out, but not after a termination.
    final_value = forward(critic, after.final_observation)[..., 0]
    td_error = after.reward + GAMMA * ~after.terminated * final_value - value
    # Any end stops the sum, since the next step belongs to another episode.
    decay = GAMMA * LAMBDA * ~(after.terminated | after.truncated)

    def add(later, now):
        error, factor = now
        total = error + factor * later
        return total, total

    return jax.lax.scan(add, jnp.zeros_like(value[0]), (td_error, decay), reverse=True)[1]


def loss(params, obs, action, old, advantage, target):
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    ratio = jnp.exp(log_prob(params["actor"], obs, action) - old)
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    return ((forward(params["critic"], obs)[:, 0] - target) ** 2 - gain).mean()


def train(pure, updates, key):
    """The actor, and the env's last state, which has the moments that the actor needs."""
    optimizer = optax.adam(optax.linear_schedule(LEARNING_RATE, 0, updates * EPOCHS * MINIBATCHES))

    def act(actor, env, key):
        state, now = env
        action = jax.random.categorical(key, forward(actor, now.observation))
        state, after = pure.step(state, action)
        return (state, after), (now.observation, action, after)

    def descend(learner, minibatch):
        params, opt_state = learner
        change, opt_state = optimizer.update(jax.grad(loss)(params, *minibatch), opt_state)
        return (optax.apply_updates(params, change), opt_state), None

    def update(carry, key):
        learner, env = carry
        actor, critic = learner[0]["actor"], learner[0]["critic"]
        env, (obs, action, after) = jax.lax.scan(partial(act, actor), env, jax.random.split(key, HORIZON))
        value = forward(critic, obs)[..., 0]
        advantage = advantages(critic, value, after)
        samples = obs, action, log_prob(actor, obs, action), advantage, advantage + value
        # A minibatch is the steps of some of the worlds, which are independent and so need no shuffle.
        parts = [x.swapaxes(0, 1).reshape(MINIBATCHES, -1, *x.shape[2:]) for x in samples]
        learner, _ = jax.lax.scan(lambda each, _: jax.lax.scan(descend, each, parts), learner, length=EPOCHS)
        return (learner, env), None

    keys, spec = jax.random.split(key, 3 + updates), pure.spec
    params = {
        "actor": network(keys[0], spec.observation_size, spec.action_size, 0.01),
        "critic": network(keys[1], spec.observation_size, 1, 1),
    }
    start = (params, optimizer.init(params)), pure.reset(keys[2])
    ((params, _), (state, _)), _ = jax.lax.scan(update, start, keys[3:])
    return params["actor"], state


@jax.jit
def greedy(actor, step):
    return forward(actor, step.observation).argmax(axis=1)


def main(source="gymnax:CartPole-v1", seeds=4, updates=60):
    pipeline = gymbal.Pipeline([T.RunningNormalize("observation"), T.NormalizeReward(GAMMA)])
    with gymbal.Transformed(gymbal.make(source, WORLDS), pipeline, learn=True) as env:
        pure, scores = gymbal.to_jax(env), []
        run, keys = partial(train, pure, updates), jax.random.split(jax.random.key(0), seeds)
        # A callback has only one set of worlds, so it trains one seed.
        results = jax.jit(jax.vmap(run))(keys) if pure.is_pure else jax.jit(run)(keys[0])
        for seed in range(seeds if pure.is_pure else 1):
            actor, state = jax.tree.map(lambda x, i=seed: x[i], results) if pure.is_pure else results
            pure.read_back(state)  # the pipeline now has this run's moments, and could be saved
            scores.append(gymbal.evaluate(env, partial(greedy, actor), WORLDS, seed=1).returns.mean())
            print(f"seed {seed}: mean return of {WORLDS} episodes {scores[-1]:.1f} (475 solves it)")
    return scores


if __name__ == "__main__":
    main(*sys.argv[1:2])
