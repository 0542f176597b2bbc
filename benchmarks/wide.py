"""Small and large cases that nothing was tuned on, each a whole process on one core.

    python benchmarks/wide.py [WORDS] [--algos ppo dqn ...]

A case is run through the command and through the API. The cost of a step leaves out start-up.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


class Plain(gym.Env):
    def __init__(self, numbers=4, length=100, sleep=0.0):
        self.observation_space, self.action_space = (
            gym.spaces.Box(0, 1, (numbers,)),
            gym.spaces.Discrete(2),
        )
        self.seen, self.length, self.sleep = (
            np.random.default_rng(0).random((8, numbers), np.float32),
            length,
            sleep,
        )

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.seen[0], {}

    def step(self, action):
        self.steps += 1
        if self.sleep:
            time.sleep(self.sleep)
        return (
            self.seen[self.steps % 8],
            float(np.sum(action) > 0),
            self.steps >= self.length,
            False,
            {},
        )


class Dial(Plain):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.action_space = gym.spaces.Box(-1, 1, (1,))


# The environment's arguments, the settings, and how many times the algorithm's steps it gets.
CASES = {
    "4 numbers": ({}, {}, 1),
    "4,000 numbers": ({"numbers": 4000}, {}, 0.3),
    "episodes of 1": ({"length": 1}, {}, 0.5),
    "episodes of 10,000": ({"length": 10_000}, {}, 1),
    "20 ms a step": ({"sleep": 0.02, "length": 10}, {}, 0.1),
    "1 lane": ({}, {"n_envs": 1}, 0.3),
    "4,096 lanes": ({}, {"n_envs": 4096}, 8),
    "ten times the replay": ({}, {"buffer_size": 2_000_000}, 1),
}
STEPS = {"dqn": 10_000, "sac": 5_000, "udrl": 20_000}


def measure(job):
    from commands import one_core, timed

    case, algorithm, interface = job
    arguments, settings, times = CASES[case]
    env, steps = (
        f"{__file__}:{'Dial' if algorithm == 'sac' else 'Plain'}",
        int(times * STEPS.get(algorithm, 40_000)),
    )
    with tempfile.TemporaryDirectory() as out, one_core() as pinned:
        options = {"steps": steps, "eval_episodes": 2, "env_kwargs": arguments, "out": out}
        call = f"upside.train({env!r}, {algorithm!r}, settings={settings}, progress=False, **{options})"
        if interface == "command":
            line = [
                "train",
                env,
                "--algo",
                algorithm,
                "--set",
                "candidates=0",
                *(f"{k}={v}" for k, v in settings.items()),
            ]
            line += [
                part for k, v in options.items() for part in (f"--{k.replace('_', '-')}", str(v))
            ]
            call = f"from upside.cli.main import run; assert not run({line})"
        peak = "print(json.dumps({'peak': resource.getrusage(0).ru_maxrss / 1024}))"
        result = timed(
            [*pinned, sys.executable, "-c", f"import json, resource, upside; {call}; {peak}"]
        )
        first, *_, last = [
            json.loads(row) for row in Path(out, "metrics.jsonl").read_text().splitlines()
        ] * 2
    pace = (last["seconds"] - first["seconds"]) / ((last["steps"] - first["steps"]) or float("nan"))
    return f"| {case} | {algorithm} | {interface} | {last['steps']:,} | {result['whole']:.1f} s | {pace * 1e6:,.1f} µs | {result['peak']:,.0f} MiB |"


if __name__ == "__main__":
    from commands import on_all_cores

    from upside.algorithms import CLASS_NAMES

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--algos", nargs="+", default=list(CLASS_NAMES))
    parser.add_argument("--interfaces", nargs="+", default=["command", "API"])
    given = parser.parse_args()
    jobs = [
        (case, algorithm, interface)
        for interface in given.interfaces
        for case in CASES
        for algorithm in given.algos
        if (not given.words or any(word in case for word in given.words))
        and ("replay" not in case or algorithm in ("dqn", "sac"))
    ]
    for line in on_all_cores(measure, jobs):
        print(line, flush=True)
