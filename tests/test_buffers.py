"""Replay, its priorities, and the store of whole episodes."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from tasks import Counter, host_loop, next_experience
from trajectories import DISCRETE, compiled, lane

import upside
from upside.buffers.episodes import PAGE, EpisodeStore
from upside.buffers.priorities import Priorities
from upside.buffers.replay import Replay
from upside.collect.action_log import ActionLog
from upside.core.codec import Codec
from upside.core.protocols import Perception
from upside.training.footprint import state_bytes
from upside.training.loop import _learn

seeds = st.integers(0, 2**31 - 1)


@pytest.mark.slow
@settings(max_examples=15)
@given(seeds, st.sampled_from([40, 12]))
def test_the_episode_store_keeps_the_best_that_fit_intact(seed, pages):
    rng, kept = np.random.default_rng(seed), []
    store = EpisodeStore.empty(jnp.zeros(()), episodes=5, limit=4 * PAGE)
    store = store._replace(steps=jnp.zeros(pages * PAGE), pages=jnp.arange(pages))
    for _ in range(6):
        steps = rng.normal(size=(4 * PAGE, 3)).astype(np.float32)
        lengths, ranks = rng.integers(0, 4 * PAGE + 1, 3), rng.integers(0, 9, 3).astype(np.float32)
        time, column = np.indices(steps.shape)
        store = jax.jit(EpisodeStore.add)(store, steps, column, time, lengths, ranks)
        offered = [(ranks[i], steps[: lengths[i], i]) for i in range(3) if lengths[i]]
        kept = sorted(offered + kept, key=lambda episode: -episode[0])[:5]
        while sum(-(-len(rows) // PAGE) for _, rows in kept) > pages:
            kept.pop()
        assert store.size == len(kept)
        contents = jax.jit(EpisodeStore.at)(store, jnp.arange(5)[:, None], jnp.arange(4 * PAGE))
        for place, (rank, rows) in enumerate(kept):
            assert (store.ranks[place], store.lengths[place]) == (rank, len(rows))
            np.testing.assert_array_equal(np.array(contents)[place, : len(rows)], rows)


@pytest.mark.slow
@settings(max_examples=10)
@given(seeds, st.sampled_from([1, 3]), st.sampled_from([1, 3]))
def test_n_step_batches_equal_a_plain_loop_across_wraps_and_gaps(seed, n_steps, frames):
    algorithm, rng = (
        upside.A2C(n_envs=2, n_steps=6, frame_stack=frames),
        np.random.default_rng(seed),
    )
    with host_loop(Counter, algorithm, seed=seed) as loop:
        spec, steps = loop.collector.spec, {}
        replay = Replay.empty(spec, size=60, lanes=2, window=6)
        for _ in range(12):
            if rng.random() >= 0.8:  # abandon the open episodes at times
                loop.collector.action_log = ActionLog.blank(loop.collector.action_log.numbers)
            window = next_experience(loop)
            labels = len(steps) + np.arange(12).reshape(2, 6).T  # as actions, they identify steps
            window = window._replace(action=labels[..., None].astype(np.float32))
            replay = jax.jit(Replay.add)(replay, window)
            for place, label in np.ndenumerate(labels):
                steps[label] = jax.tree.map(lambda array, place=place: array[place], window)

    def following(label):
        return steps.get(label + 1 + 6 * (label % 6 == 5))

    draw = jax.jit(functools.partial(Replay.sample, spec=spec, gamma=0.5, n_steps=n_steps))
    batch = jax.tree.map(np.array, draw(replay, rng.random((2, 300), np.float32)))
    assert batch.valid.mean() > 0.6
    for row in np.flatnonzero(batch.valid):
        first = step = steps[int(batch.action[row, 0])]
        reward, discount = step.reward, 0.5
        for _ in range(n_steps - 1):
            after = following(int(step.action[0]))
            if after is None or after.time_step.elapsed == 0:
                break
            step, reward, discount = after, reward + discount * after.reward, discount / 2
        assert batch.reward[row] == reward
        assert batch.discount[row] == (0 if step.terminated else discount)
        np.testing.assert_array_equal(batch.time_step.vector[row], first.time_step.vector)
        if not step.terminated:
            np.testing.assert_array_equal(
                batch.next_time_step.vector[row], step.next_time_step.vector
            )
            np.testing.assert_array_equal(batch.next_time_step.mask[row], step.next_time_step.mask)


def stored_steps(window, spec=DISCRETE, n_steps=2, relabel=None, **options):
    """Store a window, and return the transition that begins at each of the first eight slots."""

    def read(window):
        replay = Replay.empty(spec, size=1, lanes=1, window=8, **options).add(window)
        replay = replay.relabelled(relabel) if relabel else replay
        return replay.batch(np.arange(8), np.zeros(8, int), spec, gamma=0.5, n_steps=n_steps)

    return compiled(read, window)


def test_n_step_sums_stop_at_every_end_and_only_a_termination_has_no_future():
    seen, rewards = [1, 2, 3, 4, 99, 5], [2, 4, 8, 16, 99, 32]
    batch = stored_steps(lane(".L.T .", seen=seen, next_seen=[2, 7, 4, 8, 99, 6], reward=rewards))
    assert batch.valid.tolist() == [1, 1, 0, 1, 1, 1, 0, 0]
    assert batch.time_step.vector[batch.valid, 0].tolist() == [1, 2, 3, 4, 5]
    assert batch.reward[batch.valid].tolist() == [2 + 4 / 2, 4, 8 + 16 / 2, 16, 32]
    assert batch.discount[batch.valid].tolist() == [1 / 4, 1 / 2, 0, 0, 1 / 2]
    assert batch.next_time_step.vector[batch.valid & (batch.discount > 0), 0].tolist() == [7, 7, 6]


def test_replay_keeps_the_mask_that_follows_a_time_limit():
    window = lane("L.")
    window.next_time_step.mask[0, 0, 0] = False
    batch = stored_steps(window)
    assert batch.next_time_step.mask[0].tolist() == [False, True]
    assert batch.time_step.mask[batch.valid].all()


def test_replay_holds_info_metrics_and_log_probabilities_and_can_be_relabelled_by_them():
    spec = dataclasses.replace(DISCRETE, info_metrics=("wear/sum",))
    window = lane(".T.", spec, reward=10)._replace(log_prob=np.float32([[-1], [-2], [-3]]))
    window.time_step.info_metrics[:, 0, 0] = 0, 1, 0
    window.next_time_step.info_metrics[:, 0, 0] = 1, 5, 2

    def less_wear(slots):
        return slots.reward - (slots.next_info_metrics - slots.info_metrics)[..., 0]

    batch = stored_steps(window, spec, relabel=less_wear, log_probs=True)
    assert batch.log_prob[:3].tolist() == [-1, -2, -3]
    assert batch.time_step.info_metrics[:3, 0].tolist() == [0, 1, 0]
    assert batch.next_time_step.info_metrics[:3, 0].tolist() == [5, 5, 2]
    assert batch.reward[:3].tolist() == [9 + 6 / 2, 6, 8]


def test_replay_samples_by_td_error_and_gives_new_steps_the_highest_priority():
    """Errors of 32 and 1 make priorities of 8 and 1, so the three steps have 8, 1 and 8."""

    def sampled(first, second, draws):
        def empty(size):
            return Replay.empty(DISCRETE, size, lanes=1, window=3, prioritized=True)

        replay = empty(1).add(first)
        both = replay.batch(np.arange(2), np.zeros(2, int), DISCRETE, 0.5, 1)
        replay = replay.update_priorities(both, np.float32([-32, 1])).moved_into(empty(40))
        return replay.add(second).sample(draws, DISCRETE, 0.5, 1, beta=1 / 3)

    draws = np.tile((np.arange(17, dtype=np.float32) + 0.5) / 17, (2, 1))
    batch = compiled(sampled, lane("TT", reward=[1, 2]), lane(" T", reward=3), draws)
    assert batch.reward.tolist() == [1] * 8 + [2] + [3] * 8
    assert batch.weight == pytest.approx([0.5] * 8 + [1] + [0.5] * 8, rel=1e-3)


@settings(max_examples=10)
@given(seeds)
def test_priorities_are_sampled_in_proportion(seed):
    rng, tree, expected = np.random.default_rng(seed), Priorities.empty(700), np.zeros(700)
    for _ in range(3):
        index, values = rng.permutation(700)[:20], rng.random(20, np.float32)
        tree, expected[index] = jax.jit(Priorities.set)(tree, index, values), values
    index, found = jax.jit(Priorities.sample)(tree, np.linspace(0, 1, 5000, dtype=np.float32))
    np.testing.assert_array_equal(found, expected[index])
    assert found.min() > 0
    np.testing.assert_allclose(
        np.bincount(index, minlength=700) / 5000, expected / expected.sum(), atol=5e-4
    )


def test_a_million_atari_steps_take_under_eight_gigabytes():
    seen = Perception(grayscale=True, resize=(84,), frame_stack=4)
    spec = Codec(spaces.Box(0, 255, (210, 160, 3), np.uint8), spaces.Discrete(6), seen).spec
    assert 7e9 < state_bytes(upside.DQN(buffer_size=1_000_000), spec) < 8e9


@pytest.mark.slow
@pytest.mark.parametrize("prioritized", [False, True])
def test_learning_never_copies_the_replay_store(prioritized):
    with host_loop(Counter, upside.DQN(buffer_size=2_000_000, prioritized=prioritized)) as loop:
        state, _, clock, guard = loop.position
        learn = (
            jax.jit(_learn, static_argnums=0, donate_argnums=2)
            .lower(loop.algorithm, loop.seed, state, guard, next_experience(loop), clock)
            .compile()
        )
    assert learn.memory_analysis().temp_size_in_bytes < state.tree.replay.slots.reward.nbytes / 2


def test_a_store_too_large_for_the_machine_is_refused_with_its_size():
    class Large(Counter):
        observation_space = spaces.Box(0, 100, (5000,))

        def show(self):
            return np.zeros(5000, np.float32)

    with pytest.raises(upside.UsageError, match=r"20,0\d\d\.\d GB .* Lower buffer_size"):
        upside.train(Large, upside.DQN(buffer_size=10**9))
