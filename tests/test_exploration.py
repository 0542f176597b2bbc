"""Noise that is held for a random number of steps."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from trajectories import CONTINUOUS, blank_state, compiled

import upside
from upside.collect.acting import RandomPolicy, act
from upside.core.experience import Clock
from upside.networks.encoder import blank_time_step
from upside.networks.exploration import HeldNoise, zeta_duration


def test_a_duration_of_n_has_a_probability_in_proportion_to_one_over_n_squared():
    uniform = (np.arange(4900) + 0.5) / 4900
    durations = compiled(jax.vmap(lambda u: zeta_duration(u, 3)), uniform)
    assert np.bincount(durations).tolist() == [0, 3600, 900, 400]


def run_lengths(holding):
    policy = HeldNoise(RandomPolicy(CONTINUOUS), jnp.array(holding), 3, CONTINUOUS.noise_size)

    def step(carry, elapsed):
        time_step = blank_time_step(CONTINUOUS)._replace(elapsed=elapsed)
        action, _, carry = act(policy, CONTINUOUS, carry, time_step, jnp.array(7))
        return carry, action[0]

    actions = compiled(lambda: jax.lax.scan(step, jnp.ones(3), jnp.arange(20_000))[1])
    assert abs(actions.mean()) < 0.03 and actions.var() == pytest.approx(1 / 3, abs=0.02)
    return [len(list(same)) for _, same in itertools.groupby(actions)]


def test_actions_keep_their_distribution_and_last_for_those_durations():
    lengths = run_lengths(holding=True)
    shares = np.bincount(lengths) / len(lengths)
    assert shares == pytest.approx(np.array([0, 36, 9, 4]) / 49, abs=0.015)
    assert set(run_lengths(holding=False)) == {1}


@pytest.mark.parametrize(
    ("fraction", "steps", "holding"),
    [(0, 9, True), (0, 10, False), (0.5, 49, True), (0.5, 50, False)],
)
def test_noise_is_held_through_random_play_and_then_for_its_share_of_the_run(
    fraction, steps, holding
):
    algorithm = upside.SAC(noise_hold=4, hold_fraction=fraction, learning_starts=10, buffer_size=1)
    policy = algorithm.behaviour(blank_state(algorithm, CONTINUOUS), Clock.at(steps, 100))
    assert policy.holding == holding
