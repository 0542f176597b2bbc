"""One small task, written in the odd ways that people write their simulators."""

import os
from decimal import Decimal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ROUNDS = 6


class Sorter(gym.Env):
    """Parcels come along a belt. Sending each to the side that it leans to pays its weight."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)
    rounds = ROUNDS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sorted = 0
        return self.next_parcel(), {}

    def step(self, action):
        reward = self.reward(action)
        self.sorted += 1
        return self.next_parcel(), reward, self.sorted == self.rounds, False, self.info()

    def next_parcel(self):
        self.lean = self.chance().uniform(-1, 1)
        return np.float32([self.lean])

    def chance(self):
        return self.np_random

    def reward(self, action):
        return abs(self.lean) * ((self.lean > 0) == action)

    def info(self):
        return {}


def sort_well(observation):
    return int(observation[0] > 0)


def own_loop(agent, env, seeds):
    """Return what one instance gives, one episode after another."""
    returns = []
    for seed in map(int, seeds):
        (observation, _), total, over = env.reset(seed=seed), 0.0, False
        agent.reset(seed=seed)
        while not over:
            observation, reward, terminated, truncated, _ = env.step(agent.act(observation))
            total, over = total + float(reward), terminated or truncated
        returns.append(total)
    return np.array(returns)


BELT = {}


class ModuleBelt(Sorter):
    lean = property(lambda self: BELT["lean"], lambda self, lean: BELT.update(lean=lean))


class ClassBelt(Sorter):
    belt = []  # noqa: RUF012

    lean = property(lambda self: self.belt[0], lambda self, x: self.belt.__setitem__(slice(1), [x]))


class GlobalSeed(Sorter):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed)

    def chance(self):
        return np.random


class GlobalChance(Sorter):
    def chance(self):
        return np.random


class PrivateGenerator(Sorter):
    def __init__(self):
        self.generator = np.random.default_rng(11)

    def chance(self):
        return self.generator


class Calendar(Sorter):
    """Each episode is the next day, and costs that day's number, whatever is done."""

    day = 0

    def reset(self, *, seed=None, options=None):
        self.day += 1
        return super().reset(seed=seed)

    def reward(self, action):
        return -float(self.day)


class Lessons(Sorter):
    """Pays double after 30 episodes, which is later than any probe would see."""

    def __init__(self):
        self.lessons = 0

    def reset(self, *, seed=None, options=None):
        self.lessons += 1
        return super().reset(seed=seed)

    def reward(self, action):
        return super().reward(action) * (1 + (self.lessons > 30))


class Licensed(Sorter):
    """The one licence is taken in `reset`."""

    licensee = None

    def reset(self, *, seed=None, options=None):
        if Licensed.licensee not in (None, self):
            raise RuntimeError("no licence is free")
        Licensed.licensee = self
        return super().reset(seed=seed)

    def close(self):
        if Licensed.licensee is self:
            Licensed.licensee = None


class LicensedWhenMade(Licensed):
    def __init__(self):
        self.reset()


class OpensInReset(Sorter):
    def reset(self, *, seed=None, options=None):
        self.port = open(os.devnull, "w")  # noqa: SIM115
        return super().reset(seed=seed)

    def close(self):
        self.port.close()


class Accountant(Sorter):
    """Speaks in object arrays, decimals and dates, and takes its action for a NumPy scalar."""

    def next_parcel(self):
        return np.array([Decimal(float(super().next_parcel()[0]))], object)

    def reward(self, action):
        return Decimal(super().reward(action.item()))

    def info(self):
        return {"waited": np.timedelta64(self.sorted, "m"), "sorted": self.sorted}


class Tariff(Sorter):
    def __init__(self, price=1, api_key=None):
        self.price = price

    def reward(self, action):
        return self.price * super().reward(action)


class Greedy(Tariff):
    """Uses up its arguments."""

    def __init__(self, config, weights):
        weights *= 2
        super().__init__(config.pop("price", 1) * weights[0])


class Season(Sorter):
    """A long episode that declares no limit, with the bill at its end."""

    def __init__(self, rounds=11_000):
        self.rounds = rounds

    def next_parcel(self):
        return np.zeros(1, np.float32)

    def reward(self, action):
        return -900.0 if self.sorted + 1 == self.rounds else 0.0


SOURCE = """
import gymnasium as gym
import numpy as np

FEE = 0

class Till(gym.Env):
    observation_space = gym.spaces.Box(0, 40, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, price=1, api_key=None):
        self.price = price

    def reset(self, *, seed=None, options=None):
        self.sales = 0
        return np.float32([0]), {}

    def step(self, action):
        self.sales += 1
        closing = self.sales == 40
        return np.float32([self.sales]), self.price * 1.0 - FEE * closing, closing, False, {}
"""
