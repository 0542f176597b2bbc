"""What checkpoints cost, and whether memory stays flat over a run ten times the usual length."""

import tempfile
import time

import gymnasium as gym
import numpy as np
import psutil

import upside
from upside.core.reports import Progress
from upside.training.launch import training
from upside.training.trainer import Trainer


class Wide(gym.Env):
    """4,000 numbers a step, so that replay soon holds a gigabyte."""

    observation_space, action_space = gym.spaces.Box(0, 1, (4000,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(4000, np.float32), {}

    def step(self, action):
        return (
            self.np_random.random(4000, np.float32),
            float(action),
            self.np_random.random() < 0.01,
            False,
            {},
        )


def measure(name, env, algorithm, **options):
    spent, checkpoint, sizes = [], Trainer._checkpoint, []

    def timed(trainer):
        start = time.perf_counter()
        checkpoint(trainer)
        spent.append(time.perf_counter() - start)

    Trainer._checkpoint = timed
    with tempfile.TemporaryDirectory() as out:
        for report in training(
            env, algorithm, {}, upside.Options(out=out, workers=0, eval_episodes=2, **options)
        ):
            if isinstance(report, Progress):
                sizes.append(
                    (report.steps / report.budget, psutil.Process().memory_info().rss / 2**20)
                )
        size = (report.agent.folder / "checkpoint.safetensors").stat().st_size / 2**20
    Trainer._checkpoint = checkpoint
    memory = np.interp([0.1, 0.5, 1], *zip(*sizes, strict=True)).round()
    print(
        f"{name}: {report.seconds:.0f} s, {len(spent)} checkpoints of {size:,.1f} MiB took "
        f"{sum(spent) / report.seconds:.2%}; MiB at a tenth, half and the end: {memory}",
        flush=True,
    )


measure("ppo, compiled, 5M steps", "CartPole-v1", "ppo", steps=5_000_000)
measure(
    "a2c, Python, 5M steps", "CartPole-v1", upside.A2C(n_envs=64), steps=5_000_000, compiled=False
)
measure(
    "dqn, 1 GB of replay",
    Wide,
    upside.DQN(buffer_size=64_000, updates_per_step=0.125),
    steps=128_000,
)
