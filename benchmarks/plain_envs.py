"""Environments of any size that do next to nothing, so that only Upside's own work is timed."""

import time

import gymnasium as gym
import numpy as np


class Plain(gym.Env):
    def __init__(self, numbers=4, length=100, sleep=0.0):
        self.observation_space = gym.spaces.Box(0, 1, (numbers,))
        self.action_space = gym.spaces.Discrete(2)
        self.seen = np.random.default_rng(0).random((8, numbers), np.float32)
        self.length, self.sleep = length, sleep

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.seen[0], {}

    def step(self, action):
        self.steps += 1
        if self.sleep:
            time.sleep(self.sleep)
        return self.seen[self.steps % 8], self.pay(action), self.steps >= self.length, False, {}

    def pay(self, action):
        return float(action)


class Continuous(Plain):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.action_space = gym.spaces.Box(-1, 1, (1,))

    def pay(self, action):
        return float(action[0])


def rule(observation):
    return int(observation[0] > 0.5)
