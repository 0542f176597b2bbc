"""Tiny tasks with known answers, and the plumbing that tests share."""

import contextlib
import json
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import upside
from upside.backend import prepare_jax
from upside.collect.host import HostCollector
from upside.core.reports import Progress
from upside.envs.source import resolve
from upside.storage.folder import RunFolder
from upside.task.placement import Placement
from upside.task.probe import FEWEST_STEPS
from upside.task.task import Task
from upside.training.launch import training
from upside.training.loop import HostLoop

needs_box2d = pytest.mark.skipif(not find_spec("Box2D"), reason="needs the box2d extra")


def train(env, algorithm="ppo", **options):
    return upside.train(env, algorithm, **{"progress": False, "eval_episodes": 16} | options)


def interrupt(env, algorithm, at, **options):
    """Train until a step is passed, then stop as Ctrl-C would."""
    reports = training(env, algorithm, {}, upside.Options(**{"eval_episodes": 16} | options))
    with contextlib.closing(reports):
        return next(r.steps for r in reports if isinstance(r, Progress) and r.steps >= at)


def resume(run, env=None, **options):
    return upside.resume(run, env, progress=False, **options)


def outcome(run):
    """Return all that a run leaves behind that does not depend on the time."""
    rows = [row | {"seconds": 0} for row in RunFolder(run).rows()]
    policies = [Path(run, name).read_bytes() for name in ("policy.safetensors", "last.safetensors")]
    return rows, policies, json.loads(Path(run, "result.json").read_text())["returns"]


@contextlib.contextmanager
def host_loop(env, algorithm, steps=10_000, seed=0, **options):
    """Give the training loop itself, for tests that look inside its state."""
    prepare_jax()
    options = upside.Options(**{"workers": 0} | options)
    with Task(resolve(env, options), algorithm, options, options.delay_rewards) as task:
        task.codec = task.probe(FEWEST_STEPS)
        placement = Placement(task, algorithm.plan(task.codec.spec).lanes, steps)
        collector = HostCollector(placement.open(), task.codec)
        assert not options.workers or f"{options.workers + 1} processes" in placement.in_words
        assert not task.notes
        yield HostLoop(algorithm, collector, seed, steps).start()


def finish(loop):
    while loop.steps < loop.budget:
        loop.advance(loop.budget)
    return loop.position.state.tree


def next_experience(loop, iteration=0):
    policy = loop.algorithm.behaviour(loop.position.state.tree, loop.position.clock)
    return loop.collector.collect(loop.plan, policy, loop.stream, iteration)[0]


def assert_same(first, second, tolerance=0.0):
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), tolerance, tolerance)


def play(agent, env, seed, **command):
    """Run the documented loop, and return the actions and the return."""
    observation, info = env.reset(seed=seed)
    agent.reset(seed=seed, **command)
    actions, total, reward, over = [], 0.0, 0.0, False
    while not over:
        actions.append(agent.act(observation, reward=reward, info=info))
        observation, reward, terminated, truncated, info = env.step(actions[-1])
        total, over = total + reward, terminated or truncated
    return actions, total


class Signal:
    """Compiled: say which side a signal is on, for a point, over two to four steps."""

    observation_space = spaces.Box(-1, 1, (2,))
    max_episode_steps = 4

    def __init__(self, continuous):
        self.continuous = continuous
        self.action_space = spaces.Box(-2, 2, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, key):
        return (0, shown := jax.random.uniform(key, (2,), minval=-1)), shown

    def step(self, state, action, key):
        steps, shown = state
        right = (action[0] > 0 if self.continuous else action == 1) == (shown[0] > 0)
        following = jax.random.uniform(key, (2,), minval=-1)
        ends = (steps > 0) & (shown[1] > 0.5)
        return (steps + 1, following), upside.Outcome(following, jnp.float32(right), ends)


class Constant(gym.Env):
    """Pays 1 a step whatever is done, and then ends, is cut, or both."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, length=5, terminated=False, truncated=True, continuous=False):
        self.length, self.flags = length, (terminated, truncated)
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        flags = self.flags if self.steps == self.length else (False, False)
        return np.ones(1, np.float32), 1.0, *flags, {}


class Counter(gym.Env):
    """Shows its step and a number drawn at the reset. It ends or is cut at a drawn length."""

    observation_space = spaces.Box(0, 100, (2,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.length = 0, int(self.np_random.integers(1, 8))
        return self.show(), {"action_mask": self.mask()}

    def show(self):
        return np.array([self.steps, self.length], np.float32)

    def mask(self):
        return np.arange(3) != self.steps % 3

    def step(self, action):
        assert self.mask()[action]
        self.steps += 1
        over, odd = self.steps == self.length, self.length % 2 == 1
        info = {"action_mask": self.mask(), "count": self.steps}
        return self.show(), float(self.steps), over and odd, over and not odd, info


class Collect(gym.Env):
    """Eight steps, each paying 1 if that is asked for. The share taken so far is in `info`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012
    observation_space = spaces.Box(0, 8, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = self.taken = 0
        return np.array([0, self.np_random.random()], np.float32), {}

    def step(self, action):
        self.steps, self.taken = self.steps + 1, self.taken + int(action)
        seen = np.array([self.steps, self.np_random.random()], np.float32)
        return seen, float(action), self.steps == 8, False, {"share": self.taken / self.steps}

    def render(self):
        return np.full((32, 48, 3), 30 * self.steps, np.uint8) if self.render_mode else None


class Moody:
    """A rule for `Collect` that is keener in some episodes than in others."""

    def reset(self, seed):
        self.rng = np.random.default_rng(seed)
        self.keenness = self.rng.random()

    def __call__(self, observation, info):
        return int(self.rng.random() < self.keenness)
