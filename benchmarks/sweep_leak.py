"""Whether memory maps and resident memory stay flat over a sweep of `train` calls in one process.

python benchmarks/sweep_leak.py [--calls 500] [--algo ppo] [--compiled] [--vary net_arch]
"""

import argparse
import time

import psutil

import upside
from upside.backend import memory_maps

VALUES = {"learning_rate": lambda call: 1e-4 + 1e-6 * call, "net_arch": lambda call: (8 + call,)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--calls", type=int, default=500)
parser.add_argument("--algo", default="ppo")
parser.add_argument("--compiled", action="store_true")
parser.add_argument("--vary", choices=VALUES, default="learning_rate")
arguments = parser.parse_args()

print("| Call | Memory maps | Resident MB | Seconds |\n|---|---|---|---|")
start = time.perf_counter()
for call in range(1, arguments.calls + 1):
    upside.train(
        "CartPole-v1",
        arguments.algo,
        settings={arguments.vary: VALUES[arguments.vary](call)},
        steps=256,
        eval_episodes=2,
        compiled=arguments.compiled,
        progress=False,
    )
    if call in (1, arguments.calls) or call % max(arguments.calls // 10, 1) == 0:
        resident, seconds = psutil.Process().memory_info().rss / 1e6, time.perf_counter() - start
        print(f"| {call} | {memory_maps():,} | {resident:,.0f} | {seconds:,.0f} |", flush=True)
