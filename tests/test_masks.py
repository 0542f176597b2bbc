"""The host and the compiled collector follow one rule for masks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import upside
from upside.collect.acting import RandomPolicy
from upside.collect.compiled import CompiledCollector
from upside.collect.host import HostCollector
from upside.core.codec import Codec
from upside.envs.compiled.adapter import AsGymnasium
from upside.envs.pool import Pool

SEEDS = np.arange(4)


class Levers:
    """Four steps, each paying 1 for the second lever's last value. The first is always blocked."""

    observation_space = spaces.Box(0, 4, (1,))
    action_space = spaces.MultiDiscrete([2, 3])
    max_episode_steps = 4

    def __init__(self, all_blocked_at=4):
        self.all_blocked_at = all_blocked_at

    def reset(self, key):
        return jnp.array(0), jnp.zeros(1)

    def step(self, time, action, key):
        time += 1
        return time, upside.Outcome(jnp.ones(1) * time, 1.0 * (action[1] == 2), time == 4)

    def action_masks(self, time):
        return jnp.array([0, 0, 0, 1, 1]) * (time != self.all_blocked_at)


def collectors(env):
    codec = Codec(env.observation_space, env.action_space, limit=4)
    host = HostCollector(Pool(len(SEEDS), codec, functools.partial(AsGymnasium, env)), codec)
    return host, CompiledCollector(env, codec), RandomPolicy(codec.spec)


def test_both_collectors_give_a_blocked_component_its_first_value():
    host, compiled, policy = collectors(Levers())
    ours, stats = jax.jit(compiled.episodes)(policy, SEEDS)
    theirs = host.episodes(policy, SEEDS)
    expected = [[1, 0, 0, 1, 1]] * 3 + [[1, 1, 1, 1, 1]]  # nothing is chosen after the last step
    for steps in (ours, theirs):
        assert steps.next_time_step.mask[:, 0].tolist() == expected
    assert ours.action.tolist() == theirs.action.tolist()
    assert not stats.fault[0]


@pytest.mark.slow
@pytest.mark.parametrize("step", [0, 2])
def test_both_collectors_stop_at_a_mask_that_allows_nothing(step):
    host, compiled, policy = collectors(Levers(all_blocked_at=step))
    with pytest.raises(upside.EnvironmentFault, match="allows no action"):
        host.episodes(policy, SEEDS)
    _, whole = jax.jit(compiled.episodes)(policy, SEEDS)
    _, scored = jax.jit(lambda: compiled.scores(policy, 1, jnp.array(SEEDS), 4))()
    for stats in (whole, scored):
        assert "allows no action" in str(compiled.error(stats.fault))


@pytest.mark.slow
def test_compiled_dqn_learns_beside_a_blocked_component():
    agent = upside.train(Levers(), "dqn", steps=3000, eval_episodes=8, progress=False)
    assert agent.verdict.agent.mean == 4
