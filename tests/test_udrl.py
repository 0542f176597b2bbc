from typing import ClassVar

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium import spaces
from tasks import Signal, play, train
from trajectories import DISCRETE, blank_state, compiled, lane

import upside
from upside.algorithms.udrl import StoredStep, behaviour_loss
from upside.buffers.episodes import PAGE
from upside.core.experience import Clock


class Toy(gym.Env):
    """s0 –a1, r=2→ s1 –a3, r=−1→ s3, and s0 –a2, r=1→ s2. Any other action loses 5 and ends."""

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(3, start=1)
    moves: ClassVar = {(0, 1): (1, 2.0), (0, 2): (2, 1.0), (1, 3): (3, -1.0)}

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        self.state, reward = self.moves.get((self.state, action), (3, -5.0))
        return self.state, reward, self.state > 1, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("conditioning", ["gated", "bilinear"])
def test_the_behaviour_table_is_learned(conditioning):
    algorithm = upside.UDRL(
        segments="any",
        conditioning=conditioning,
        warmup_episodes=200,
        buffer_size=1000,
        n_updates=50,
    )
    agent = train(Toy, algorithm, steps=700)
    for state, desired_return, horizon, action in [
        (0, 2, 1, 1),
        (0, 1, 1, 2),
        (0, 1, 2, 1),
        (1, -1, 1, 3),
    ]:
        agent.reset(desired_return=desired_return, horizon=horizon)
        assert agent.act(state) == action
    assert play(agent, Toy(), 0, desired_return=1, horizon=2) == ([1, 3], 1)
    assert (
        upside.evaluate(agent, Toy, episodes=4, desired_return=1, horizon=1).lengths.tolist()
        == [1] * 4
    )


@pytest.mark.slow
def test_the_command_counts_down_within_its_cap():
    agent = train(Toy, upside.UDRL(max_return=10, n_updates=1), steps=1)
    agent.reset(desired_return=12, horizon=2)
    commands = []
    for reward in (99.0, 3.0, -8.0):  # no reward precedes the first step, whatever is passed
        agent.act(0, reward=reward)
        commands.append(agent._carry[0].tolist())
    assert commands == [[10, 2], [7, 1], [10, 1]]


@pytest.mark.slow
def test_continuous_actions_are_learned():
    result = train(Signal(continuous=True), upside.UDRL(n_updates=20), steps=6000).verdict.agent
    assert result.returns.sum() > 0.85 * result.lengths.sum()


@pytest.mark.slow
def test_commands_are_checked():
    with pytest.raises(upside.UsageError, match="takes no commands"):
        train(Toy, "a2c", steps=1).reset(desired_return=1)
    with pytest.raises(upside.UsageError, match="finite"):
        train(Toy, upside.UDRL(max_return=10, n_updates=1), steps=1).reset(desired_return=np.nan)


def segments_after(method, algorithm, experience, *more):
    """Learn, and return the metrics and the stored steps as (observation, return, horizon)."""

    def learn(experience, key):
        state, metrics = method(algorithm.init(DISCRETE, key), experience, *more, key)
        draws = jax.random.uniform(key, (3, 4000))
        step, command = algorithm.examples(state.store, draws)
        return metrics, step.time_step.vector[:, 0], command

    metrics, seen, commands = compiled(learn, experience, jax.random.key(0))
    return metrics, {(x, *command) for x, command in zip(seen, commands, strict=True)}


TINY = {"net_arch": (1,), "log_epochs": 1, "batch_size": 1, "normalize": False}


@pytest.mark.slow
def test_logs_that_outlast_the_limit_are_stored_whole_and_the_worst_is_left_out():
    algorithm, story = upside.UDRL(**TINY, buffer_size=2), ".T" + "." * 11 + "L" + "T"
    logs = lane(story, seen=range(15), reward=[1] * 14 + [5])
    metrics, segments = segments_after(algorithm.imitate, algorithm, logs)
    assert segments == {(step, 14 - step, 14 - step) for step in range(2, 14)} | {(14, 5, 1)}
    assert metrics["desired_return"] == (12 + 5) / 2


def test_of_an_episode_that_outlasts_the_store_the_end_is_kept_and_the_whole_is_asked_for():
    algorithm = upside.UDRL(**TINY, buffer_size=1)
    episode = lane("." * 39 + "T  ", seen=range(42), reward=2)
    metrics, segments = segments_after(algorithm.learn, algorithm, episode, Clock(1.0))
    assert segments == {(40 - left, 2 * left, left) for left in range(1, PAGE + 1)}
    assert (metrics["desired_return"], metrics["horizon"]) == (80, 40)


def test_episodes_that_outlast_the_limit_share_the_store_with_shorter_ones():
    """The store has three pages: the longest episode takes two, and the worst is left out."""
    algorithm, lengths = upside.UDRL(**TINY, buffer_size=3), (3, 20, 2)
    columns = [
        lane(("." * (length - 1) + "T").ljust(64), seen=100 * length + np.arange(64))
        for length in lengths
    ]
    episodes = jax.tree.map(lambda *each: np.concatenate(each, axis=1), *columns)
    _, segments = segments_after(algorithm.learn, algorithm, episodes, Clock(1.0))
    assert segments == {(100 * n + step, n - step, n - step) for n in (3, 20) for step in range(n)}


def test_a_segment_that_stops_early_has_only_its_own_rewards():
    algorithm = upside.UDRL(**TINY, buffer_size=1, segments="any")
    episode = lane("..T ", seen=range(4), reward=[1, 2, 4, 99])
    _, segments = segments_after(algorithm.learn, algorithm, episode, Clock(1.0))
    assert segments == {(0, 1, 1), (0, 3, 2), (0, 7, 3), (1, 2, 1), (1, 6, 2), (2, 4, 1)}


def test_the_loss_is_the_cross_entropy_among_legal_actions():
    behaviour, steps = blank_state(upside.UDRL(**TINY), DISCRETE).behaviour, lane("..")
    steps.time_step.mask[1, 0, 1] = False
    step = StoredStep(steps.time_step, steps.action, None)
    loss = compiled(behaviour_loss, behaviour, step, np.ones((2, 1, 2), np.float32))
    assert loss == pytest.approx(np.log(2) / 2)
