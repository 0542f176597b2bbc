"""A simulator that takes 20 ms a step, all of it waiting."""

import time

import gymnasium as gym
import numpy as np


class Sleeper(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 100, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        time.sleep(0.02)
        self.steps += 1
        return np.full(1, self.steps, np.float32), float(action), self.steps == 100, False, {}
