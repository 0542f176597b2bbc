"""Learned values with known answers: reward 1 at every step, and γ = 0.9."""

import functools

import jax
import numpy as np
import pytest
from tasks import Constant, finish, host_loop, next_experience

import upside
from upside.training.loop import _learn

REPLAY = {
    "gamma": 0.9,
    "net_arch": (16,),
    "batch_size": 32,
    "learning_starts": 50,
    "buffer_size": 500,
}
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
    "sac": upside.SAC(**REPLAY, ent_coef=1e-6, tau=0.05, learning_rate=3e-3),
}


def value(name, state, window):
    time_step = jax.tree.map(lambda array: array[0, 0], window.time_step)
    if "dqn" in name:
        return state.learner.online(time_step).max() * state.scale.unit
    if name == "sac":
        critics = state.learner.critics
        return critics(critics.encoder(time_step), window.action[0, 0]).min() * state.scale.unit
    networks = getattr(state, "networks", state)
    return networks.critic(networks.actor.encoder(time_step))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_time_limit_is_no_ending_and_an_ending_wins_over_it(name):
    for length, terminated, truncated, expected in [
        (5, False, True, 10),
        (1, True, False, 1),
        (1, True, True, 1),
    ]:
        env = functools.partial(Constant, length, terminated, truncated, continuous=name == "sac")
        with host_loop(env, ALGORITHMS[name], steps=6000 if expected == 10 else 1500) as loop:
            assert value(name, finish(loop), next_experience(loop)) == pytest.approx(
                expected, rel=0.04
            )


@pytest.mark.parametrize("lanes", [1, 48])
def test_adding_lanes_leaves_the_update_ratio_alone(lanes):
    algorithm = upside.DQN(**REPLAY | {"learning_starts": 0}, n_envs=lanes, updates_per_step=0.3)
    with host_loop(Constant, algorithm, steps=1000) as loop:
        updates = finish(loop).learner.optimiser[1].count
        assert abs(updates - 0.3 * loop.steps) <= 1


def test_dqn_ignores_an_illegal_next_action():
    with host_loop(Constant, upside.DQN(**REPLAY, dueling=False, n_steps=1)) as loop:
        state, _ = _learn(
            loop.algorithm,
            loop.seed,
            loop.position.state,
            next_experience(loop),
            loop.position.clock,
        )
        state = state.tree
        batch = state.replay.batch(np.zeros(1, int), np.zeros(1, int), loop.collector.spec, 0.9, 1)
    shape = (2,)
    learner = jax.tree.map(
        lambda array: np.array([2.0, 7.0]) if array.shape == shape else 0 * array, state.learner
    )
    for mask, best in (([True, True], 7), ([True, False], 2)):
        masked = batch._replace(next_time_step=batch.next_time_step._replace(mask=np.array([mask])))
        assert loop.algorithm.targets(learner, masked, state.scale)[0] == pytest.approx(
            1 + 0.9 * best, rel=1e-4
        )


def test_minibatches_of_one_stay_finite():
    with host_loop(Constant, upside.PPO(n_envs=1, n_steps=1, batch_size=1), steps=20) as loop:
        assert all(np.isfinite(array).all() for array in jax.tree.leaves(finish(loop)))
