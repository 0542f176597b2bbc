"""Learned values with known answers: reward 1 at every step, and γ = 0.9."""

import functools

import jax
import numpy as np
import pytest
from tasks import Constant, finish, host_loop, next_experience

import upside

pytestmark = pytest.mark.slow

REPLAY = {
    "gamma": 0.9,
    "net_arch": (16,),
    "batch_size": 32,
    "learning_starts": 50,
    "buffer_size": 500,
}
# Where no action is better, SAC's policy spreads over (−1, 1), whose entropy is log 2 at most.
# A squashed normal reaches 0.684 of those 0.693. It is earned at every step but the first.
ALPHA, ENTROPY = 0.5, 0.684
ALGORITHMS = {
    "ppo": upside.PPO(gamma=0.9, n_envs=4, learning_rate=5e-3),
    "a2c": upside.A2C(gamma=0.9, n_envs=2, learning_rate=5e-3),
    "reinforce": upside.REINFORCE(gamma=0.9, n_episodes=4),
    "dqn": upside.DQN(**REPLAY, target_update_interval=32, updates_per_step=0.5),
    "plain dqn": upside.DQN(
        **REPLAY,
        target_update_interval=32,
        n_steps=1,
        double=False,
        dueling=False,
        learning_rate=5e-3,
    ),
    "prioritised dqn": upside.DQN(
        **REPLAY, target_update_interval=32, updates_per_step=0.5, prioritized=True
    ),
    "sac": upside.SAC(**REPLAY, ent_coef=ALPHA, tau=0.05, learning_rate=3e-3, n_steps=1),
}


def value(name, state, window):
    time_step = jax.tree.map(lambda array: array[0, 0], window.time_step)
    if "dqn" in name:
        online = state.learner.online
        values = online(online.encoder(time_step), time_step.mask)
        return values.max() * ALGORITHMS[name].unit(state.scale, online.spec)
    if name == "sac":
        critics = state.learner.critics
        values = critics(critics.encoder(time_step), window.action[0, 0])
        return values.min() * ALGORITHMS[name].unit(state.scale, critics.encoder.spec)
    networks = getattr(state, "networks", state)
    return networks.critic(networks.actor.encoder(time_step))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_time_limit_is_no_ending_and_an_ending_wins_over_it(name):
    endless = 10 + 9 * ALPHA * ENTROPY * (name == "sac")
    for length, terminated, truncated, steps, expected in [
        (5, False, True, 6000, endless),
        (1, True, False, 1500, 1),
        (1, True, True, 1500, 1),
    ]:
        env = functools.partial(Constant, length, terminated, truncated, continuous=name == "sac")
        with host_loop(env, ALGORITHMS[name], steps=steps) as loop:
            learned = value(name, finish(loop), next_experience(loop))
        assert learned == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize("lanes", [1, 48])
def test_adding_lanes_leaves_the_update_ratio_alone(lanes):
    algorithm = upside.DQN(**REPLAY | {"learning_starts": 0}, n_envs=lanes, updates_per_step=0.3)
    with host_loop(Constant, algorithm, steps=1000) as loop:
        updates = finish(loop).learner.opt_state[1].count
        assert abs(updates - 0.3 * loop.steps) <= 1


def test_minibatches_of_one_stay_finite():
    with host_loop(Constant, upside.PPO(n_envs=1, n_steps=1, batch_size=1), steps=20) as loop:
        assert all(np.isfinite(array).all() for array in jax.tree.leaves(finish(loop)))
