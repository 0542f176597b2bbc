import functools

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from tasks import (
    Counter,
    Signal,
    assert_same,
    finish,
    host_loop,
    needs_box2d,
    next_experience,
    train,
)

import upside
from upside.collect.compiled import CompiledCollector
from upside.core.experience import Trajectory
from upside.core.reports import Tally
from upside.envs.compiled.classic import CartPole


@pytest.mark.parametrize(
    ("env", "algorithm", "options"),
    [
        (CartPole(), upside.PPO(n_envs=3, n_steps=40, memory=True), {"max_episode_steps": 20}),
        (Signal(continuous=True), upside.A2C(n_envs=3), {"delay_rewards": True}),
        (Signal(continuous=False), upside.UDRL(n_envs=2, n_episodes=5), {}),
        (Signal(continuous=True), upside.ES(n_envs=3, n_delta=2, n_eval_episodes=2), {}),
    ],
)
def test_both_collectors_give_the_same_experience(env, algorithm, options):
    with host_loop(env, algorithm, **options) as loop:
        compiled = CompiledCollector(env, loop.collector.lanes.local[0].codec)
        policy = algorithm.behaviour(loop.position.state.tree, loop.position.clock)
        lanes = compiled.start(loop.plan, policy, loop.stream)
        collect = jax.jit(functools.partial(compiled.collect, loop.plan))
        for iteration in range(3):
            lanes, theirs, stats = collect(lanes, policy, loop.stream, iteration)
            ours, tally = next_experience(loop, iteration), Tally().add(loop.collector.finished)
            if not isinstance(ours, Trajectory):
                theirs = theirs._replace(returns=theirs.returns - theirs.returns.mean())
            assert_same(ours, theirs, 1e-4)
            assert tally.episodes > 0
            assert_same((tally.episodes, tally.returns, tally.lengths), tuple(stats.tally), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [upside.PPO(n_envs=5, n_epochs=1), upside.ES(n_envs=5)])
@needs_box2d
def test_results_do_not_depend_on_the_number_of_workers(algorithm):
    states = []
    for workers in (0, 1, 2):
        with host_loop("LunarLander-v3", algorithm, steps=1500, workers=workers) as loop:
            states.append(finish(loop))
    assert_same(states[0], states[1])
    assert_same(states[0], states[2])


def test_a_seed_fixes_the_run_and_evaluating_changes_nothing():
    plain, checked, other = (
        train(Counter, "a2c", steps=600, **options).policy
        for options in ({"seed": 1}, {"seed": 1, "until": 1e9, "out": "run"}, {"seed": 2})
    )
    assert_same(plain, checked)
    assert not np.array_equal(plain.head.layers[0].weight, other.head.layers[0].weight)


def check_counter_steps(steps):
    """Every transition of `Counter` can be worked out from its first observation."""
    steps = jax.tree.map(lambda array: array[steps.valid], steps)
    step, length = steps.time_step.vector.T
    np.testing.assert_array_equal(steps.time_step.elapsed, step)
    np.testing.assert_array_equal(steps.next_time_step.vector.T, [step + 1, length])
    np.testing.assert_array_equal(steps.reward, step + 1)
    np.testing.assert_array_equal(steps.terminated, (step + 1 == length) & (length % 2 == 1))
    np.testing.assert_array_equal(steps.truncated, (step + 1 == length) & (length % 2 == 0))
    np.testing.assert_array_equal(steps.next_time_step.mask.argmin(1), (step + 1) % 3)
    return steps


def vector(mode, kind=gym.vector.SyncVectorEnv, **options):
    return kind([Counter] * 3, autoreset_mode=mode, **options)


def test_plain_lanes_give_exact_transitions():
    with host_loop(Counter, upside.A2C(n_steps=30)) as loop:
        steps = check_counter_steps(next_experience(loop))
    assert len(steps.reward) == 16 * 30


def test_all_three_autoreset_modes_give_the_same_transitions():
    found = []
    for env in [vector(mode) for mode in AutoresetMode]:
        with host_loop(env, upside.A2C(n_envs=3, n_steps=60)) as loop:
            window = next_experience(loop)
        check_counter_steps(window)
        rows = np.argsort(~window.valid, axis=0, stable=True)[:30]
        found.append(jax.tree.map(lambda array, rows=rows: array[rows, np.arange(3)], window))
    assert_same(found[0], found[1])
    assert_same(found[0], found[2])


@pytest.mark.slow
@pytest.mark.parametrize("mode", AutoresetMode)
def test_whole_episodes_and_scores_from_a_vector_environment(mode):
    algorithm = upside.REINFORCE(n_envs=3, n_episodes=7)
    with host_loop(vector(mode), algorithm) as ours, host_loop(Counter, algorithm) as plain:
        assert_same(next_experience(ours), next_experience(plain))
    agent = train(vector(mode), "a2c", steps=300, until=1e9)
    result, expected = agent.verdict.agent, upside.evaluate(agent, Counter, episodes=16)
    assert agent.algorithm.n_envs == 3
    assert result.returns.tolist() == expected.returns.tolist()
    assert result.figures == expected.figures


@pytest.mark.slow
def test_an_async_vector_environment_and_its_mask_method():
    from awkward_envs import MaskByMethod

    env = gym.vector.AsyncVectorEnv([MaskByMethod] * 2, context="spawn")
    agent = train(env, "a2c", steps=300)
    assert agent.codec.mask_source and not env.closed
    env.close()


def test_delayed_rewards_come_at_the_end_which_is_a_true_one():
    with host_loop(Counter, upside.A2C(n_steps=30), delay_rewards=True) as loop:
        window = next_experience(loop)
    step, length = np.moveaxis(window.next_time_step.vector, -1, 0)
    np.testing.assert_array_equal(window.reward, (step == length) * length * (length + 1) / 2)
    np.testing.assert_array_equal(window.terminated, step == length)
    assert not window.truncated.any()


class Breaks(Signal):
    """So rarely that the probe does not meet it."""

    def step(self, state, action, key):
        state, outcome = super().step(state, action, key)
        return state, outcome._replace(reward=1 / (3.0 - state[0] * (state[1][0] > 0.998)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a2c", "es"])
def test_a_compiled_environment_stops_at_its_first_bad_number(name):
    with pytest.raises(upside.EnvironmentFault, match=r"infinite reward \(lane \d+, step 3 "):
        train(Breaks(continuous=True), name, out="run")
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(upside.load("run").policy))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_lane_that_we_cut_starts_afresh(mode):
    with host_loop(vector(mode), upside.A2C(n_envs=3, n_steps=60), max_episode_steps=3) as loop:
        window = next_experience(loop)
    assert window.next_time_step.vector[window.valid][:, 0].max() == 3


@pytest.mark.slow
def test_a_compiled_environment_is_scored_with_its_repeats_and_stacks():
    env = Signal(continuous=False)
    agent = train(env, "a2c", settings={"action_repeat": 2, "frame_stack": 2}, steps=1)
    assert agent.verdict.agent.lengths.max() == 2
    assert agent.verdict.agent.returns.max() > 2
