"""Starting from another run's policy, and moving the rewards that a state holds."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tasks import assert_same, finish, host_loop
from test_contract import STEPS, TASKS, small

import upside
from upside import algorithms
from upside.core.experience import Clock
from upside.core.protocols import Algorithm
from upside.core.spec import Part, Spec
from upside.envs.compiled.adapter import AsGymnasium
from upside.maths.moments import Moments
from upside.networks.layers import replace
from upside.storage.arrays import named_leaves

# The beginnings of the names of what comes from the other run's last state.
INHERITED = {
    "reinforce": ("critic.", "past_credit."),
    "a2c": ("networks.critic.", "advantages."),
    "ppo": ("networks.critic.",),
    "dqn": ("learner.target.", "scale."),
    "sac": ("learner.critics.twins.", "learner.target.", "learner.actor.log_", "scale."),
    "udrl-advantage": tuple(f"tutors.{i}.{x}." for i in "01" for x in ("critic", "advantages")),
}


def spec_for(name):
    actions = ((), (True,)) if name == "sac" else ((2,), ())
    return Spec((Part((), "numbers", (2,)),), 1, *actions, limit=4)


@functools.cache
def filled(algorithm, spec, seed):
    """Return a state whose floats are all random, without compiling anything."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(lambda: algorithm.init(spec, jax.random.key(0)))
    return jax.tree.map(lambda like: rng.random(like.shape).astype(like.dtype), shapes)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("name", algorithms.CLASS_NAMES)
def test_a_warm_start_takes_the_policy_and_the_critic_and_nothing_else(name, whole):
    spec, kind = spec_for(name), algorithms.named(name)
    ours, theirs = (
        kind(**{"buffer_size": size} if hasattr(kind, "buffer_size") else {}) for size in (9, 999)
    )
    longer = dataclasses.replace(spec, limit=9)
    state, trained = filled(ours, spec, 0), filled(theirs, longer, 1)
    policy = theirs.policy(filled(theirs, longer, 2))
    result = jax.jit(ours.warm_start)(state, policy, trained if whole else None)

    assert jax.tree.structure(result) == jax.tree.structure(state)
    if name == "udrl-advantage":
        policy = replace(policy, command=state.behaviour.command, log_std=state.behaviour.log_std)
    np.testing.assert_equal(
        *(list(map(np.array, jax.tree.leaves(each))) for each in (ours.policy(result), policy))
    )
    before, other = dict(named_leaves(state)), dict(named_leaves(trained))
    for key, array in named_leaves(result):
        assert array.shape == before[key].shape
        if "optimiser" in key or key.startswith(("replay.", "store.")):
            np.testing.assert_array_equal(array, before[key], key)
        elif whole and key.startswith(INHERITED.get(name, ())):
            np.testing.assert_array_equal(array, other[key], key)
    if name == "es":
        np.testing.assert_array_equal(result.strategy.centre, policy.weights())
    if name == "wann":
        np.testing.assert_array_equal(result.genomes.enabled[0], policy.links)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ppo", {"net_arch": 3}),
        ("ppo", {"activation": "relu"}),
        ("dqn", {"dueling": False}),
        ("wann", {"max_nodes": 3}),
    ],
)
def test_a_warm_start_from_another_architecture_is_refused(name, settings):
    ours, theirs = algorithms.named(name)(), algorithms.named(name)(**settings)
    state, trained = (filled(each, spec_for(name), 0) for each in (ours, theirs))
    with pytest.raises(upside.UsageError, match="another architecture"):
        jax.eval_shape(ours.warm_start, state, theirs.policy(trained), trained)


@pytest.mark.slow
@pytest.mark.parametrize("name", algorithms.CLASS_NAMES)
def test_what_was_learned_survives_a_warm_start_and_the_first_updates(name):
    algorithm = small(name)
    with host_loop(
        functools.partial(AsGymnasium, TASKS[name]), algorithm, STEPS, max_episode_steps=4
    ) as loop:
        trained, collector = finish(loop), loop.collector
        fresh = jax.jit(algorithm.init, static_argnums=0)(collector.spec, jax.random.key(1))
        state = algorithm.warm_start(fresh, algorithm.policy(trained), trained)
        behaviour, learn = jax.jit(algorithm.behaviour), jax.jit(algorithm.learn)
        for iteration in range(3):
            clock = Clock.at(0, STEPS, iteration)
            experience, _ = collector.collect(
                loop.plan, behaviour(state, clock), loop.stream, iteration
            )
            state, _ = learn(state, experience, clock, jax.random.key(iteration))
        episodes = collector.evaluate(algorithm.policy(state), np.arange(100), sampling=False)
    assert sum(e.total for e in episodes) > 0.85 * sum(e.length for e in episodes)


def test_an_algorithm_without_a_warm_start_says_so():
    with pytest.raises(upside.UsageError, match="ppo cannot start from another run"):
        Algorithm.warm_start(upside.PPO(), None, None, None)


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_shifting_rewards_moves_replay_and_its_statistics(name):
    algorithm = algorithms.named(name)(buffer_size=1, n_envs=1)
    state = filled(algorithm, spec_for(name), 0)
    rewards = np.full(state.replay.shape, -0.0, np.float32)
    rewards[:2, 0] = 1, 3
    slots = state.replay.slots._replace(reward=rewards, acted=rewards > 0)
    scale = type(state.scale)(Moments(*jnp.array([2.0, 2, 1])), jnp.array([0.0, 3]))
    state = state._replace(replay=state.replay._replace(slots=slots), scale=scale)
    shift = jax.jit(algorithm.shift_rewards)

    for old, new in zip(*map(jax.tree.leaves, (state, shift(state, 0.0))), strict=True):
        assert np.array(old).tobytes() == np.array(new).tobytes()
    lowered = shift(state, -10.0)
    assert lowered.replay.slots.reward[:2, 0].tolist() == [-9, -7]
    assert jax.tree.leaves(lowered.scale.rewards) == [2, -8, 1]
    assert lowered.scale.extremes.tolist() == [-9, 0]
    assert shift(state, 10.0).scale.extremes.tolist() == [0, 13]


@pytest.mark.parametrize("name", sorted({*algorithms.CLASS_NAMES} - {"dqn", "sac"}))
def test_shifting_rewards_leaves_a_state_without_replay_alone(name):
    """udrl's store has the environment's own rewards, which commands are given in."""
    kind = algorithms.named(name)
    algorithm = kind(**{"buffer_size": 9} if hasattr(kind, "buffer_size") else {})
    state = filled(algorithm, spec_for(name), 0)
    assert_same(algorithm.shift_rewards(state, 10.0), state)
