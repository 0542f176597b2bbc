"""Each loss on numbers that are worked out on paper. Padding holds a 99, which must not count."""

import math

import jax
import numpy as np
import pytest
from trajectories import compiled

from upside.buffers.priorities import importance_weights, priority_of
from upside.maths import losses
from upside.maths.distributions import ILLEGAL


def floats(*values):
    return np.array(values, np.float32)


def all_but_the_last(count):
    return np.arange(count) < count - 1


def test_the_policy_gradient_weighs_log_probabilities_by_their_advantage():
    loss = compiled(
        losses.policy_gradient_loss, floats(-1, -2, -99), floats(3, -1, 99), all_but_the_last(3)
    )
    assert loss == (3 - 2) / 2


def test_clipping_stops_only_the_steps_that_have_gained_enough():
    ratio, advantage = floats(1.5, 0.5, 1.5, 0.5, 1.1, 99), floats(2, 2, -2, -2, 1, 99)
    loss, gradient = compiled(
        jax.value_and_grad(losses.clipped_surrogate_loss),
        ratio,
        advantage,
        all_but_the_last(6),
        0.2,
    )
    assert loss == pytest.approx(-(1.2 * 2 + 0.5 * 2 - 1.5 * 2 - 0.8 * 2 + 1.1) / 5, rel=1e-5)
    assert gradient == pytest.approx(floats(0, -2, 2, 0, -1, 0) / 5)


def test_the_clip_fraction_counts_both_sides():
    ratio = floats(1.5, 0.5, 1.1, 0.9, 99)
    assert compiled(losses.clip_fraction, ratio, all_but_the_last(5), 0.2) == 2 / 4


def test_the_approximate_kl():
    found = compiled(losses.approx_kl, np.log(floats(2, 1, 99)), all_but_the_last(3))
    assert found == pytest.approx((2 - 1 - math.log(2) + 0) / 2)


@pytest.mark.parametrize(
    ("values", "targets", "expected"),
    [((1, 3), (0, 4), 1 - 1 / 4), ((5, 9), (0, 4), 1), ((4, 0), (0, 4), -3), ((1, 2), (7, 7), 0)],
)
def test_explained_variance(values, targets, expected):
    values, targets = floats(*values, 99), floats(*targets, -99)
    assert compiled(losses.explained_variance, values, targets, all_but_the_last(3)) == expected


def test_the_online_network_chooses_and_the_target_network_values():
    target, online = floats([10, 20, 30]), floats([1, 5, 2])
    assert compiled(losses.double_q_target, 1.0, 0.5, target, online) == 1 + 0.5 * 20
    assert compiled(losses.double_q_target, 1.0, 0.5, target, target) == 1 + 0.5 * 30
    assert compiled(losses.double_q_target, 1.0, 0.0, target, online) == 1
    assert compiled(losses.double_q_target, 1.0, 0.5, target, online, (0, 8)) == 1 + 0.5 * 8


def test_the_double_q_target_averages_the_components():
    target, online = floats([10, 20], [4, ILLEGAL]), floats([3, 1], [-7, ILLEGAL])
    assert compiled(losses.double_q_target, 1.0, 0.5, target, online) == 1 + 0.5 * (10 + 4) / 2


def test_td_errors_are_squared_and_weighted():
    values, targets, weights = floats(3, 1, 99), floats(1, 4, 0), floats(1, 0.5, 1)
    loss, errors = compiled(losses.td_loss, values, targets, all_but_the_last(3), weights)
    assert loss == pytest.approx((4 + 0.5 * 9) / 3)
    assert errors.tolist() == [2, -3, 0]


def test_priorities_and_their_weights():
    assert compiled(priority_of, floats(-32, 1, 0)) == pytest.approx([8, 1, 1e-4**0.6], rel=1e-4)
    assert compiled(importance_weights, floats(2, 8, 32), 0.5) == pytest.approx([1, 1 / 2, 1 / 4])


@pytest.mark.parametrize(("pessimism", "expected"), [(1, [6, 3]), (0, [8, 4]), (0.25, [7.5, 3.75])])
def test_twins_are_valued_between_their_mean_and_the_lower(pessimism, expected):
    assert compiled(losses.twin_value, floats([10, 3], [6, 5]), pessimism).tolist() == expected


def test_the_soft_target_adds_the_entropy():
    value, log_prob = floats(6, 3), floats(-2, 1)
    found = compiled(losses.soft_q_target, floats(1, 2), floats(0.5, 0.25), value, log_prob, 0.5)
    assert found.tolist() == [1 + 0.5 * (6 + 1), 2 + 0.25 * (3 - 0.5)]


def test_both_critics_learn():
    twins, targets = floats([1, 2, 99], [3, 6, 99]), floats(0, 2, 0)
    loss = compiled(losses.twin_critic_loss, twins, targets, all_but_the_last(3))
    assert loss == (1 + 0 + 9 + 16) / 4


def test_the_actor_trades_value_for_entropy():
    loss = compiled(losses.soft_actor_loss, floats([10, 3], [6, 5]), floats(-2, 1), 0.5)
    assert loss == ((-1 - 6) + (0.5 - 3)) / 2


@pytest.mark.parametrize(("entropy", "slope"), [(-3.0, -2), (-1.0, 0), (0.5, 1.5)])
def test_the_temperature_rises_while_the_entropy_is_below_its_target(entropy, slope):
    slopes = compiled(jax.grad(losses.temperature_loss, (0, 1)), -2.0, entropy, -1.0)
    assert slopes == (slope, 0)
