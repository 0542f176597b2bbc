from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from tasks import Signal, play, train

import upside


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


def test_the_command_counts_down_within_its_cap():
    agent = train(Toy, upside.UDRL(max_return=10, n_updates=1), steps=1)
    agent.reset(desired_return=12, horizon=2)
    commands = []
    for reward in (99.0, 3.0, -8.0):  # no reward precedes the first step, whatever is passed
        agent.act(0, reward=reward)
        commands.append(agent._carry[0].tolist())
    assert commands == [[10, 2], [7, 1], [10, 1]]


def test_continuous_actions_are_learned():
    result = train(Signal(continuous=True), upside.UDRL(n_updates=20), steps=6000).verdict.agent
    assert result.returns.sum() > 0.85 * result.lengths.sum()


def test_commands_are_checked():
    with pytest.raises(upside.UsageError, match="takes no commands"):
        train(Toy, "a2c", steps=1).reset(desired_return=1)
    with pytest.raises(upside.UsageError, match="finite"):
        train(Toy, upside.UDRL(max_return=10, n_updates=1), steps=1).reset(desired_return=np.nan)
