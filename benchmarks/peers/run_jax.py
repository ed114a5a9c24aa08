"""IQL and BC as one jitted JAX step, on rows in memory: the baseline to beat.

The losses, networks and order of steps are offbeat's. State is donated, batches are drawn inside
the step, and ten steps run in each call.
"""

import json
import sys
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import finish, report_rate

STEPS_A_CALL = 10


def layers(random, sizes):
    return [
        tuple(jnp.asarray(random.uniform(-1, 1, s) / i**0.5, jnp.float32) for s in ((i, o), o))
        for i, o in pairwise(sizes)
    ]


def mlp(weights, x):
    for weight, bias in weights[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return x @ weights[-1][0] + weights[-1][1]


def log_prob(actor, obs, action):
    log_std = actor["log_std"].clip(-5, 2)
    z = (action - jnp.tanh(mlp(actor["body"], obs))) * jnp.exp(-log_std)
    return (-0.5 * z**2 - log_std - 0.5 * np.log(2 * np.pi)).sum(-1)


def bc_loss(settings, weights, targets, obs, action, reward, next_obs, discount):
    return -log_prob(weights["actor"], obs, action).mean()


def iql_loss(settings, weights, targets, obs, action, reward, next_obs, discount):
    """The three losses touch separate weights, so their sum gives each its own gradient."""
    pairs, fixed = jnp.concatenate([obs, action], -1), jax.lax.stop_gradient
    backup = reward + discount * fixed(mlp(weights["value"], next_obs)[:, 0])
    critic = sum(((mlp(each, pairs)[:, 0] - backup) ** 2).mean() for each in weights["critics"]) / 2
    q = jnp.minimum(*(mlp(each, pairs)[:, 0] for each in targets))
    advantage, expectile = q - mlp(weights["value"], obs)[:, 0], settings["expectile"]
    value = (jnp.where(advantage > 0, expectile, 1 - expectile) * advantage**2).mean()
    weight = jnp.minimum(jnp.exp(settings["beta"] * fixed(advantage)), settings["weight_cap"])
    return critic + value - (weight * log_prob(weights["actor"], obs, action)).mean()


def main(task):
    settings, arrays, random = task["algo"], np.load(task["data"]), np.random.default_rng(0)
    obs, action, hidden = arrays["observations"], arrays["actions"], settings["hidden"]
    discount = settings["gamma"] * (1 - arrays["terminals"])
    data = tuple(map(jnp.asarray, (obs, action, arrays["rewards"], np.roll(obs, -1, 0), discount)))
    n, m, is_iql = obs.shape[1], action.shape[1], settings["name"] == "iql"
    weights = {"actor": {"body": layers(random, [n, *hidden, m]), "log_std": jnp.zeros(m)}}
    if is_iql:
        weights["value"] = layers(random, [n, *hidden, 1])
        weights["critics"] = [layers(random, [n + m, *hidden, 1]) for _ in "ab"]
    adam, loss = optax.adam(3e-4), partial(iql_loss if is_iql else bc_loss, settings)
    targets = jax.tree.map(jnp.copy, weights.get("critics"))
    state = weights, targets, adam.init(weights), jax.random.key(task["seed"])

    def step(data, state, _):
        weights, targets, moments, key = state
        key, draw = jax.random.split(key)
        rows = jax.random.randint(draw, (task["batch_size"],), 0, len(obs))
        gradient = jax.grad(loss)(weights, targets, *(column[rows] for column in data))
        changes, moments = adam.update(gradient, moments)
        weights = optax.apply_updates(weights, changes)
        if is_iql:
            targets = optax.incremental_update(weights["critics"], targets, settings["tau"])
        return (weights, targets, moments, key), None

    @partial(jax.jit, donate_argnums=0)
    def steps(state, data):
        return jax.lax.scan(partial(step, data), state, length=STEPS_A_CALL)[0]

    def update():
        nonlocal state
        state = jax.block_until_ready(steps(state, data))
        return STEPS_A_CALL

    finish(report_rate(update, task["seconds"], warm_up=50))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
