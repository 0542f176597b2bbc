"""The real update, read off as the change that plain ascent with a step size of 1 makes."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from awkward_envs import CASES
from gymnasium import spaces
from tasks import train

import upside
from upside.core.codec import Codec
from upside.core.experience import Clock, TimeStep, Trajectory
from upside.maths.moments import Moments
from upside.networks.layers import replace


@functools.cache
def initial(spec):
    return jax.jit(upside.REINFORCE(net_arch=(), optimizer="sgd").init, static_argnums=0)(
        spec, jax.random.key(0)
    )


def table(states, actions, **settings):
    """Return an algorithm, and a state whose policy has a row of logits for each state."""
    algorithm = upside.REINFORCE(net_arch=(), optimizer="sgd", learning_rate=1, gamma=1, **settings)
    spec = Codec(spaces.Discrete(states), spaces.Discrete(actions), limit=3).spec
    return algorithm, initial(spec)


def episodes(states, actions, rewards, action_count):
    """Build a trajectory from a row for each episode. A state of −1 is padding."""
    states, actions, rewards = (np.array(rows, np.float32).T for rows in (states, actions, rewards))
    valid = states >= 0
    time_step = TimeStep(
        states[..., None],
        (),
        np.ones((*valid.shape, action_count), bool),
        rewards,
        np.indices(valid.shape)[0],
    )
    last = valid & (valid.cumsum(0) == valid.sum(0))
    return Trajectory(
        time_step,
        np.zeros((*valid.shape, 0), np.float32),
        actions[..., None],
        rewards,
        last,
        last & False,
        valid,
        time_step,
    )


def logits(state):
    (layer,) = state.actor.head.layers
    return layer.weight, layer.bias


def ascent(algorithm, state, experience):
    after, _ = jax.jit(upside.REINFORCE.learn, static_argnums=0)(
        algorithm, state, experience, Clock.at(0, 1), jax.random.key(0)
    )
    return np.array(logits(after)[0] - logits(state)[0])


def test_the_worked_example():
    jump, left, right = range(3)
    algorithm, state = table(3, 3, credit="episode", baseline="none", n_episodes=3)
    actions = [(jump, left, left), (right, right, right), (jump, right, right)]
    experience = episodes([(0, 1, 2)] * 3, actions, [(0, 0, -1), (1, 0, 0), (1, 1, 1)], 3)
    multiples = {
        (0, jump): 2,
        (0, right): 1,
        (1, left): -1,
        (1, right): 4,
        (2, left): -1,
        (2, right): 4,
    }
    weight, bias = logits(state)

    def objective(weight):
        log_probs = jax.nn.log_softmax(weight + bias)
        return sum(multiple * log_probs[place] for place, multiple in multiples.items()) / 3

    np.testing.assert_allclose(
        ascent(algorithm, state, experience), jax.jit(jax.grad(objective))(weight), atol=1e-6
    )


# For each state and action: the reward, then the chance of each next state. The rest is an ending.
MDP = {
    (0, 0): (1.0, {1: 0.7, 2: 0.3}),
    (0, 1): (-2.0, {2: 0.5}),
    (1, 0): (0.5, {2: 1.0}),
    (1, 1): (3.0, {}),
    (2, 0): (4.0, {}),
    (2, 1): (-1.0, {}),
}


def paths(state=0):
    """Yield every episode as its steps, and the environment's share of its probability."""
    for action in range(2):
        reward, following = MDP[state, action]
        if (ending := 1 - sum(following.values())) > 0:
            yield [(state, action, reward)], ending
        for after, chance in following.items():
            for rest, more in paths(after):
                yield [(state, action, reward), *rest], chance * more


@pytest.mark.slow
@pytest.mark.parametrize(
    ("credit", "baseline"),
    list(itertools.product(("episode", "reward_to_go"), ("none", "constant", "mean", "value"))),
)
def test_each_estimators_mean_is_the_exact_gradient(credit, baseline):
    algorithm, state = table(
        3, 2, credit=credit, baseline=baseline, baseline_constant=2.5, n_episodes=1
    )
    rng = np.random.default_rng(0)
    head, critic = jax.tree.map(
        lambda a: jnp.float32(abs(rng.normal(size=a.shape))), (state.actor.head, state.critic)
    )
    actor = replace(state.actor, head=head)
    state = state._replace(
        actor=actor, critic=critic, past_credit=Moments(*jnp.array([9.0, 1.5, 4.0]))
    )
    weight, bias = logits(state)

    def chance(weight, steps, share):
        return share * jnp.prod(
            jnp.array([jax.nn.softmax(weight[s] + bias)[a] for s, a, _ in steps])
        )

    def expected_return(weight):
        return sum(
            chance(weight, steps, share) * sum(r for *_, r in steps) for steps, share in paths()
        )

    mean = 0
    for steps, share in paths():
        padded = np.array([*steps, *[(-1, 0, 0)] * (3 - len(steps))]).T[:, None]
        mean += chance(weight, steps, share) * ascent(algorithm, state, episodes(*padded, 2))
    assert sum(chance(weight, *path) for path in paths()) == pytest.approx(1)
    np.testing.assert_allclose(mean, jax.grad(expected_return)(weight), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"credit": "episode", "baseline": "constant", "baseline_constant": 2}, [5, 5, 5]),
        ({"baseline": "none", "gamma": 0.5}, [3, 4, 4]),
        ({"baseline": "mean"}, [5.5, 4.5, 2.5]),
    ],
)
def test_each_step_is_weighted_by_its_credit_less_the_baseline(settings, weights):
    algorithm, state = table(3, 2, n_episodes=1)
    state = state._replace(past_credit=Moments(*jnp.array([9.0, 1.5, 4.0])))
    change = ascent(
        algorithm.replace(**settings), state, episodes([(0, 1, 2)], [(0, 0, 0)], [(1, 2, 4)], 2)
    )
    np.testing.assert_allclose(
        change[:, 0] / jax.nn.softmax(logits(state)[0])[:, 1], weights, rtol=1e-5
    )


@pytest.mark.slow
def test_plain_ascent_learns_from_one_episode_at_a_time():
    case = CASES["ReusedArray"]
    algorithm = upside.REINFORCE(
        optimizer="sgd", n_episodes=1, learning_rate=0.05, baseline="mean", net_arch=()
    )
    assert train(case.make, algorithm, steps=2_000).verdict.agent.mean >= case.solved
