"""Upside beside its peers on the same work, in turn on a quiet machine.

    python benchmarks/speed.py [WORDS] [--python OTHER_PYTHON] [--gpu]

The peers are installed from PyPI into environments of their own. A ratio is the peer's median time
over ours, and its spread pairs the fastest and slowest runs of each. Words choose rows by name.
"""

import argparse
import functools
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from commands import CORES, QUIET, ROOT, WAREHOUSE, on_all_cores, one_core, timed
from peers import PEERS, peer_command

OURS = ROOT / "benchmarks/sides/ours.py"
SEEDS = range(5)
# Environment, return, target ratio, and the peers with their algorithms.
RACES = [
    ("LunarLander-v3", 200, 10, ["SB3 ppo"]),
    ("CartPole-v1", 475, 2, ["SB3 ppo", "SB3 dqn", "SBX ppo"]),
    ("Acrobot-v1", -100, 2, ["SB3 ppo", "SBX ppo"]),
    ("Pendulum-v1", -175, 2, ["SB3 ppo", "SB3 sac", "SBX ppo", "SBX sac"]),
    ("Inventory-v0", -490_000, 2, ["SB3 ppo", "SBX ppo"]),
]
# Name, target ratio, the peer's work, and ours.
PACES = [
    ("PPO on LunarLander-v3, a step", 5, "SB3 pace ppo LunarLander-v3", "ppo"),
    ("DQN on LunarLander-v3, a step", 2, "SBX pace dqn LunarLander-v3", "dqn"),
    ("SAC on Pendulum-v1, a step", 1.6, "SBX pace sac Pendulum-v1", "sac"),
    ("ES against ARS on Swimmer-v5, a step", 2, "SB3 pace es Swimmer-v5", "es"),
    ("PPO from pixels on TakeCover, a step", 2, "SB3 pixels", "pixels"),
    ("agent.act against predict", 4, "SB3 act", "act"),
    ("Start to the first step", 1, "SB3 start", "start"),
    ("Compiled PPO, 303k steps", 2, "Rejax ppo", "compiled_ppo"),
    ("Compiled SAC, 10k steps", 2, "Rejax sac", "compiled_sac"),
    ("Compiled PPO, eight seeds", 2, "Rejax ppo 8", "spread compiled_ppo 8"),
    ("Compiled ES, 256 members", 2, "evosax es", "compiled_es"),
]
GPU_PACES = [
    ("GPU: compiled PPO, 1,024 seeds", 2, "Rejax ppo 1024", "compiled_ppo 1024 vmap"),
    ("GPU: compiled ES, 16,384 members", 2, "evosax es 16384", "compiled_es 16384"),
    ("GPU: PPO from pixels on TakeCover, a step", 2, "SB3 pixels cuda", "pixels gpu"),
]


def shown(seconds):
    return f"{seconds:.3g} s" if seconds > 0.02 else f"{seconds * 1e6:,.0f} µs"


def print_row(name, peer, theirs, ours, target, stopped_at=math.inf):
    """`ours` has the times of each Python. A peer that was stopped gives only a lower bound."""
    over = "over " * (median(theirs) >= stopped_at)
    cells = [name, f"{peer}: {over}{shown(median(theirs))}"]
    for own in ours:
        ratio = median(theirs) / median(own)
        spread = f"{min(theirs) / max(own):.1f} to {max(theirs) / min(own):.1f}"
        cells.append(f"{shown(median(own))}: {over}{ratio:.2f} × ({spread})")
        cells[-1] += " **missed**" * (ratio < target)
    print("|", " | ".join(cells), f"| {target} × |", flush=True)


def samples(command):
    begun, result = time.time(), timed(command)
    return [result["at"] - begun] if "at" in result else result["seconds"]


def our_samples(python, work):
    if not work.startswith("spread"):
        return samples([python, OURS, *work.split()])
    _, name, seeds = work.split()

    def share(_):
        """A study gives each core a process, and a share of the seeds."""
        with one_core() as pinned:
            return samples([*pinned, python, OURS, name, math.ceil(int(seeds) / len(CORES))])

    return list(map(max, zip(*on_all_cores(share, CORES), strict=True)))


def pace(name, target, their_work, our_work, *, given):
    """Take turns until there are enough samples. The peer gets its better number of threads."""
    peer, work = their_work.split(maxsplit=1)
    counts = {1, len(CORES)} if peer == "SB3" else {len(CORES)}
    commands = [peer_command(given.peers, peer, count, work, given.gpu) for count in counts]
    theirs, command = min(((samples(c), c) for c in commands), key=lambda pair: median(pair[0]))
    ours = [our_samples(python, our_work) for python in given.pythons]
    if our_work == "start":  # that run filled the cache
        ours = [our_samples(python, our_work) for python in given.pythons]
    while len(theirs) < given.repeats:
        theirs += samples(command)
        for own, python in zip(ours, given.pythons, strict=True):
            own += our_samples(python, our_work)
    print_row(name, peer, theirs, ours, target)


def our_race(python, env, score, seed, cache):
    env = f"{WAREHOUSE}:{env}" if env == "Inventory-v0" else env
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--until={score}", "--seed", seed, "--out", out, "--json"]
        result = timed([python, "-m", "upside", "train", env, *flags], XDG_CACHE_HOME=cache)
    print(f"  seed {seed}: {result['whole']:.1f} s, {result['steps']:,} steps, scored {result['mean']:,.0f}", file=sys.stderr)  # fmt: skip
    return result["whole"] if result["reached"] else math.inf


def race(env, score, target, rivals, *, given):
    """Time whole processes until evaluation confirms a return. A peer far behind is stopped."""
    with tempfile.TemporaryDirectory() as cache:
        cold = [our_race(python, env, score, 0, cache) for python in given.pythons]
        ours = [[our_race(py, env, score, seed, cache) for seed in SEEDS] for py in given.pythons]
    patience = max(given.patience, min(1.2 * target * max(map(median, ours)), 600))

    def their_race(rival, seed):
        peer, algorithm = rival.split()
        command = peer_command(given.peers, peer, 1, f"until {algorithm} {env} {score} {seed}")
        try:
            result = timed(command, patience)
        except subprocess.TimeoutExpired:
            result = {"reached": False}
        print(f"  {rival}, seed {seed}: {result}", file=sys.stderr)
        return result["whole"] if result["reached"] else patience

    def their_races(jobs):
        """SB3 is fastest on one thread, so each core runs one. SBX gets the whole machine."""
        single = [job for job in jobs if job[0].startswith("SB3")]
        times = dict(zip(single, on_all_cores(lambda job: their_race(*job), single), strict=True))
        return [times[job] if job in times else their_race(*job) for job in jobs]

    best, theirs = rivals[0], []
    if len(rivals) > 1:  # the first seed chooses among them
        *theirs, best = min(zip(their_races([(r, 0) for r in rivals]), rivals, strict=True))
    while len(theirs) < len(SEEDS) and theirs.count(patience) <= len(SEEDS) // 2:  # median open
        theirs += their_races([(best, seed) for seed in SEEDS[len(theirs) :][: len(CORES)]])
    name = f"{env} until {score:,} (cold: {', '.join(map(shown, cold))})"
    print_row(name, best, theirs, ours, target, patience)


def show_help(*, given):
    def once(python):
        start = time.perf_counter()
        subprocess.run([python, "-m", "upside", "--help"], capture_output=True, check=True)
        return time.perf_counter() - start

    cells = (shown(median(once(python) for _ in range(5))) for python in given.pythons)
    print("| `upside --help` | |", " | ".join(cells), "| 0.3 s |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("words", nargs="*")
    add("--python", action="append", default=[], help="Another Python that has Upside.")
    add("--peers", type=Path, default=PEERS, help="Where the peers are installed.")
    add("--repeats", type=int, default=3)
    add("--patience", type=float, default=0, help="Seconds that a peer gets in a race, at least.")
    add("--gpu", action="store_true", help="Run the GPU's rows in place of the others.")
    given = parser.parse_args()
    given.pythons = [sys.executable, *given.python]
    rows = {row[0]: functools.partial(pace, *row) for row in (GPU_PACES if given.gpu else PACES)}
    if not given.gpu:
        QUIET["JAX_PLATFORMS"] = "cpu"
        rows |= {f"{row[0]} until": functools.partial(race, *row) for row in RACES}
        rows["help"] = show_help
    for title, measure in rows.items():
        if not given.words or any(word in title for word in given.words):
            measure(given=given)


if __name__ == "__main__":
    main()
