import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from trajectories import compiled, lane

from upside.core.experience import Clock
from upside.core.seeds import Purpose, SeedStream
from upside.core.spec import Spec
from upside.maths.batches import minibatches, scan_minibatches
from upside.maths.distributions import Distribution, best_action, random_action, squashed_normal
from upside.maths.evolution import Strategy, centred_ranks, direction_weights, pareto_fronts
from upside.maths.moments import Moments
from upside.maths.noise import uniform_noise
from upside.maths.optimiser import Optimiser
from upside.maths.returns import generalised_advantage, reward_to_go
from upside.networks.layers import Convolution, Initialiser

seeds = st.integers(0, 2**31 - 1)
MIXED = Spec((), 1, discrete_sizes=(2, 4), bounded=(True, False), limit=1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def noise(count, size):
    return jax.vmap(lambda seed: uniform_noise(seed, 0, size))(jnp.arange(count))


def test_reward_to_go_starts_afresh_after_an_end():
    ends = jnp.array([False, True, False, False])
    assert reward_to_go(jnp.array([1.0, 2, 3, 4]), ends, 0.5).tolist() == [2, 2, 5, 4]


@given(seeds, st.floats(0, 1), st.floats(0, 1))
def test_gae_equals_a_plain_loop(seed, gamma, smoothing):
    rng = np.random.default_rng(seed)
    rewards, values, next_values = rng.normal(size=(3, 12)).astype(np.float32)
    terminated, truncated = rng.random((2, 12)) < 0.2
    expected = np.zeros(12)
    for start in range(12):
        for t in range(start, 12):
            future = 0 if terminated[t] else gamma * next_values[t]
            expected[start] += (gamma * smoothing) ** (t - start) * (
                rewards[t] + future - values[t]
            )
            if terminated[t] or truncated[t]:
                break
    found = jax.jit(generalised_advantage)(
        rewards, values, next_values, terminated, truncated, gamma, smoothing
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)


@jax.jit
def merged(moments, samples, valid):
    return moments.merge(Moments.of(samples, valid))


@given(seeds, st.sampled_from([0, 1e4]), st.sampled_from([1.0, 100.0]))
def test_merged_moments_are_those_of_all_valid_samples(seed, offset, scale):
    rng = np.random.default_rng(seed)
    samples = (offset + scale * rng.normal(size=(3, 20, 2))).astype(np.float32)
    valid = rng.random((3, 20)) < 0.7
    moments = Moments.empty(2)
    for batch, flags in zip(np.where(valid[..., None], samples, np.nan), valid, strict=True):
        moments = merged(moments, batch, flags)
    np.testing.assert_allclose(moments.mean, samples[valid].mean(0, float), atol=3e-3 * scale)
    np.testing.assert_allclose(moments.variance, samples[valid].var(0, float), rtol=3e-3)


def test_noise_is_uniform_and_unrelated_across_seeds_steps_and_places():
    grid = jax.vmap(jax.vmap(lambda a, b: uniform_noise(a, b, 4), (None, 0)), (0, None))
    draws = np.array(jax.jit(grid)(np.arange(200), np.arange(200)))
    assert draws.min() > 0 and draws.max() < 1
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 0.01
    for axis in range(3):
        assert abs(np.corrcoef(draws.ravel(), np.roll(draws, 1, axis).ravel())[0, 1]) < 0.01


def test_samples_follow_the_log_probabilities_and_the_mask():
    mask = jnp.array([True, True, True, False, True, True])
    outputs = jnp.array([0.0, 1, 0.5, 9, -1, 0, 0.3, -2])
    distribution = Distribution.of(outputs, jnp.log(jnp.array([0.5, 2])), mask, MIXED)
    actions = np.array(jax.jit(jax.vmap(distribution.sample))(noise(40_000, MIXED.noise_size)))
    shares = np.bincount(np.array(actions[:, 1], int)) / len(actions)
    np.testing.assert_allclose(shares, jax.nn.softmax(jnp.array([0.5, -np.inf, -1, 0])), atol=0.01)
    assert shares[1] == 0
    np.testing.assert_allclose(actions[:, 2:].std(0), [0.5, 2], rtol=0.02)
    surprise = -jax.jit(jax.vmap(distribution.log_prob))(actions).mean()
    assert surprise == pytest.approx(float(distribution.entropy()), abs=0.02)
    assert distribution.sample(jnp.full(MIXED.noise_size, 0.5)).tolist() == pytest.approx(
        [1, 0, 0.3, -2]
    )


def test_the_squashed_density_integrates_to_one_and_survives_saturation():
    spec, grid = Spec((), 1, (), (True,), 1), jnp.linspace(-6, 6, 4001)[:, None]
    action, log_prob = jax.jit(squashed_normal, static_argnums=2)(jnp.array([0.4, 0.0]), grid, spec)
    assert np.trapezoid(np.exp(log_prob), action[:, 0]) == pytest.approx(1, abs=1e-3)
    slope = jax.jit(jax.grad(lambda outputs: squashed_normal(outputs, jnp.ones(1), spec)[1]))
    assert np.isfinite(slope(jnp.array([500.0, 500.0]))).all()


@given(st.sampled_from([(1, 1), (7, 3), (64, 16), (10, 50)]), seeds)
def test_each_epoch_deals_every_step_once(shape, seed):
    (count, size), deal = shape, jax.jit(minibatches, static_argnums=(1, 2, 3))
    for epoch in np.array(deal(jax.random.key(seed), count, size, 2)).reshape(2, -1):
        assert sorted(epoch[epoch < count]) == list(range(count))


@given(st.lists(st.integers(0, 4), min_size=6, max_size=6))
def test_ranks_agree_with_scipy(scores):
    expected = (stats.rankdata(scores) - 1) / 5 - 0.5
    np.testing.assert_allclose(jax.jit(centred_ranks)(np.array(scores)), expected, atol=1e-6)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=8, max_size=8))
def test_pareto_fronts_peel_off_one_by_one(points):
    fronts, left, number = np.array(jax.jit(pareto_fronts)(*np.array(points).T)), set(range(8)), 0
    while left:
        beaten = {
            i
            for i in left
            for j in left
            if points[i] != points[j] and min(np.subtract(points[j], points[i])) >= 0
        }
        assert set(np.flatnonzero(fronts == number)) == left - beaten
        left, number = beaten, number + 1


def test_only_the_top_directions_count_and_equal_scores_move_nothing():
    weigh = jax.jit(direction_weights, static_argnums=1)
    assert weigh(np.array([[4.0, 1], [0, 2]]), 1).tolist() == [2, 0]
    for top in (None, 2):
        assert not weigh(np.ones((2, 3)), top).any()


def test_an_evolution_strategy_tries_both_sides_and_moves_to_the_better():
    sgd = Optimiser.named("sgd")

    def generation(strategy):
        tried = strategy.ask(0.5)
        return tried, strategy.tell(tried[:, 0], 1, sgd, 0.25, jax.random.key(0)).centre

    centre = np.float32([10])
    tried, centre = compiled(generation, Strategy(centre, np.float32([[2]]), sgd.init(centre)))
    assert tried.tolist() == [[11], [9]]
    assert centre == 10 + 0.25 * (11 - 9) * 2  # the scores' spread is 1


@given(st.integers(0, 2**40), st.integers(0, 2**30))
def test_the_clock_counts_past_two_billion_in_32_bits(start, steps):
    clock = Clock(1.0, *map(np.int32, Clock.at(start, 1)[1:])).tick(np.int32(steps))
    assert clock[2:] == Clock.at(start + steps, 1)[2:]
    assert clock.before(Clock.at(start + steps + 1, 1)) and not clock.before(clock)


@pytest.mark.slow
def test_neighbouring_seeds_and_other_purposes_share_no_episodes():
    streams = [SeedStream.of(seed, purpose) for seed in range(20) for purpose in Purpose]
    episodes = np.concatenate([stream.at(np.arange(20_000)) for stream in streams])
    assert len(np.unique(episodes)) == len(episodes)
    assert episodes.min() >= 0 and episodes.max() < 2**31


@pytest.mark.parametrize(("channels", "stride", "span"), [(1, 1, 3), (4, 4, 2), (16, 2, 2)])
def test_a_convolution_agrees_with_xlas(channels, stride, span):
    layer = jax.jit(
        lambda: Convolution(channels, 8, stride, span, Initialiser(jax.random.key(0)))
    )()
    images = np.random.default_rng(0).normal(size=(2, 16, 12, channels)).astype(np.float32)
    kernel = np.asarray(layer.dense.weight).reshape(span, span, stride, stride, channels, 8)
    kernel = kernel.transpose(0, 2, 1, 3, 4, 5).reshape(span * stride, span * stride, channels, 8)
    expected = jax.lax.conv_general_dilated(
        images, kernel, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    np.testing.assert_allclose(jax.jit(layer.__call__)(images), expected, atol=1e-4)


def test_the_kl_divergence_adds_up_its_parts():
    def divergence(ours, theirs):
        log_std, mask = np.log([2, 1]), np.array([1, 1, 1, 0, 0, 0], bool)
        first, second = (Distribution.of(x, log_std, mask, MIXED) for x in (ours, theirs))
        return first.kl_divergence(second)

    theirs = np.array([0, np.log(3), 0, 9, 9, 9, 4, 1])
    expected = 0.5 * np.log(0.5 / 0.25) + 0.5 * np.log(0.5 / 0.75) + 0.5 * (2**2 + 1**2)
    assert jax.jit(divergence)(np.zeros(8), theirs) == pytest.approx(expected, rel=1e-5)


def test_no_action_is_illegal_whether_it_is_the_best_or_drawn_at_random():
    mask, draws = np.array([0, 1, 1, 1, 0, 0], bool), noise(5000, MIXED.noise_size)
    best = jax.jit(best_action, static_argnums=2)(np.arange(8.0, 0, -1), mask, MIXED)
    assert best.tolist() == [1, 0, 2, 1]
    actions = np.array(jax.jit(jax.vmap(lambda u: random_action(MIXED, mask, u)))(draws))
    assert (set(actions[:, 0]), set(actions[:, 1])) == ({1}, {0, 1})
    assert stats.kstest(actions[:, 2], stats.uniform(-1, 2).cdf).pvalue > 0.01


def test_minibatches_of_sequences_count_every_valid_step_once_an_epoch():
    def update(total, steps, targets):
        return total + jnp.where(steps.valid, targets, 0).sum(), steps.valid.sum()

    window, targets = lane(".. T."), np.array([[1], [10], [100], [1000], [10_000]])
    scan = jax.jit(lambda key: scan_minibatches(update, 0, window, targets, 4, 2, 3, key))
    assert scan(jax.random.key(0)) == (3 * 11_011, 4 / 2)
