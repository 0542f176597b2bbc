"""Upside beside its peers on the same work, in turn on a quiet machine.

    python benchmarks/speed.py [WORDS] [--python OTHER_PYTHON] [--gpu]

The peers are installed from PyPI into environments of their own. A ratio is the peer's median time
over ours, and its spread pairs the fastest and slowest runs of each. Words choose rows by name.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import platformdirs
from commands import CORES, QUIET, ROOT, WAREHOUSE, on_all_cores, one_core, timed

SIDES = ROOT / "benchmarks" / "sides"
_ENVIRONMENTS = ["gymnasium[box2d,mujoco]", "vizdoom", "opencv-python-headless"]
PEERS = {
    "SB3": ["stable-baselines3", "sb3-contrib", *_ENVIRONMENTS],
    "SBX": ["sbx-rl", *_ENVIRONMENTS],
    "Rejax": ["rejax==0.1.3", "gymnax==0.0.9", "evosax"],
}
# Environment, return, target ratio, and each peer's algorithms.
RACES = [
    ("LunarLander-v3", 200, 10, {"SB3": ["ppo"]}),
    ("CartPole-v1", 475, 2, {"SB3": ["ppo"], "SBX": ["ppo"]}),
    ("Acrobot-v1", -100, 2, {"SB3": ["ppo"], "SBX": ["ppo"]}),
    ("Pendulum-v1", -175, 2, {"SB3": ["ppo", "sac"], "SBX": ["ppo", "sac"]}),
    ("Inventory-v0", -490_000, 2, {"SB3": ["ppo"], "SBX": ["ppo"]}),
]
# Name, peer, target ratio, the peer's work, and ours.
PACES = [
    ("PPO, LunarLander-v3, a step", "SB3", 5, "ppo", "ppo"),
    ("DQN, LunarLander-v3, a step", "SBX", 2, "dqn", "dqn"),
    ("SAC, Pendulum-v1, a step", "SBX", 1.6, "sac", "sac"),
    ("ES against ARS, Swimmer-v5, a step", "SB3", 2, "es", "es"),
    ("PPO from pixels, TakeCover, a step", "SB3", 2, "pixels", "pixels"),
    ("agent.act", "SB3", 4, "act", "act"),
    ("Start to the first step", "SB3", 1, "start", "start"),
    ("Compiled PPO, 303k steps", "Rejax", 2, "ppo", "compiled_ppo"),
    ("Compiled SAC, 10k steps", "Rejax", 2, "sac", "compiled_sac"),
    ("Compiled PPO, eight seeds", "Rejax", 2, "ppo 8", "spread compiled_ppo 8"),
    ("Compiled ES against evosax, 256 members", "Rejax", 2, "es", "compiled_es"),
]
GPU_PACES = [
    ("GPU: compiled PPO, 1,024 seeds", "Rejax", 2, "ppo 1024", "compiled_ppo 1024 vmap"),
    (
        "GPU: compiled ES against evosax, 16,384 members",
        "Rejax",
        2,
        "es 16384",
        "compiled_es 16384",
    ),
    ("GPU: PPO from pixels, TakeCover, a step", "SB3", 2, "pixels cuda", "pixels gpu"),
]


def peer_command(peer, threads, work):
    folder = Path(ARGUMENTS.peers, peer)
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        packages = PEERS[peer] + ["jax[cuda13]"] * (ARGUMENTS.gpu and peer == "Rejax")
        subprocess.run(
            [folder / "bin/pip", "install", "--quiet", "--compile", *packages], check=True
        )
        (folder / "installed").touch()
    side = (
        [SIDES / "compiled_peers.py"]
        if peer == "Rejax"
        else [SIDES / "stable_baselines.py", peer, threads]
    )
    return [folder / "bin/python", *side, *work.split()]


def samples(command, **variables):
    begun, result = time.time(), timed(command, **variables)
    return [result["at"] - begun] if "at" in result else result.get("all", [result["seconds"]])


def our_samples(python, work):
    if not work.startswith("spread"):
        return samples([python, SIDES / "ours.py", *work.split()])
    _, name, seeds = work.split()  # as a study runs them: a process for each core

    def share(_):
        with one_core() as pinned:
            return samples([*pinned, python, SIDES / "ours.py", name, -(-int(seeds) // len(CORES))])

    return list(map(max, zip(*on_all_cores(share, CORES), strict=True)))


def shown(seconds):
    return f"{seconds:.3g} s" if seconds > 0.02 else f"{seconds * 1e6:,.0f} µs"


def row(name, peer, theirs, ours, target, more=""):
    cells = [name, f"{peer}: {more}{shown(statistics.median(theirs))}"]
    for own in ours:
        ratio = statistics.median(theirs) / statistics.median(own)
        spread = f"{min(theirs) / max(own):.1f} to {max(theirs) / min(own):.1f}"
        cells.append(
            f"{shown(statistics.median(own))}: {more}{ratio:.2f} × ({spread}){' missed' * (ratio < target)}"
        )
    print("|", " | ".join([*cells, f"{target} ×"]), "|", flush=True)


def pace(name, peer, target, their_work, our_work):
    """Give the peer its better number of threads."""
    counts = (1, len(CORES)) if peer == "SB3" and their_work not in ("act", "start") else (1,)
    tried = {count: samples(peer_command(peer, count, their_work)) for count in counts}
    threads = min(tried, key=lambda count: statistics.median(tried[count]))
    if our_work == "start":  # fills the cache
        [our_samples(python, our_work) for python in PYTHONS]
    theirs, ours = tried[threads], [our_samples(python, our_work) for python in PYTHONS]
    while len(theirs) < ARGUMENTS.repeats:
        theirs += samples(peer_command(peer, threads, their_work))
        ours = [
            own + our_samples(python, our_work) for own, python in zip(ours, PYTHONS, strict=True)
        ]
    row(name, peer, theirs, ours, target)


def our_race(python, env, score, seed, cache):
    env = f"{WAREHOUSE}:{env}" if env == "Inventory-v0" else env
    with tempfile.TemporaryDirectory() as out:
        flags = ["--until", score, "--seed", seed, "--out", out, "--json"]
        result = timed([python, "-m", "upside", "train", env, *flags], XDG_CACHE_HOME=cache)
    print(
        f"  {env}, seed {seed}: {result['whole']:.1f} s, {result['steps']:,} steps, {result['mean']:.0f}",
        file=sys.stderr,
    )
    return result["whole"] if result["reached"] else float("inf")


def race(env, score, target, peers):
    """Time whole processes until evaluation confirms a return. A peer far behind is stopped."""
    with tempfile.TemporaryDirectory() as cache:
        cold = [our_race(python, env, score, 0, cache) for python in PYTHONS]
        ours = [
            [our_race(python, env, score, seed, cache) for seed in range(5)] for python in PYTHONS
        ]
    patience = 1.25 * target * max(map(statistics.median, ours))

    def their_race(job):
        peer, algorithm, seed = job
        try:
            result = timed(
                peer_command(peer, 1, f"until {algorithm} {env} {score} {seed}"), patience
            )
        except subprocess.TimeoutExpired:
            return patience
        return result["whole"] if result["reached"] else patience

    trials = {
        (peer, name): their_race((peer, name, 0)) for peer, names in peers.items() for name in names
    }
    best = min(trials, key=trials.get)
    theirs = [trials[best]]
    for seed in range(1, 5):
        if theirs.count(patience) < 3:  # or else the median is settled
            theirs.append(their_race((*best, seed)))
    more = "over " * (statistics.median(theirs) == patience)
    name = f"{env} until {score:,} (cold: {', '.join(map(shown, cold))})"
    row(
        name,
        "every peer" if min(trials.values()) == patience and len(trials) > 1 else " ".join(best),
        theirs,
        ours,
        target,
        more,
    )


def help_row():
    def once(python):
        start = time.perf_counter()
        subprocess.run(
            [python, "-m", "upside", "--help"], capture_output=True, check=True, env=QUIET
        )
        return time.perf_counter() - start

    cells = (shown(statistics.median(once(python) for _ in range(5))) for python in PYTHONS)
    print("| upside --help | |", " | ".join(cells), "| 0.3 s |")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("words", nargs="*")
parser.add_argument(
    "--python",
    action="append",
    default=[],
    help="Another Python that has Upside, for a column of its own.",
)
parser.add_argument(
    "--peers",
    default=platformdirs.user_cache_path("upside") / "peers",
    help="Where the peers are installed.",
)
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--gpu", action="store_true", help="Run the GPU's rows in place of the others.")
ARGUMENTS = parser.parse_args()
PYTHONS = [sys.executable, *ARGUMENTS.python]
if not ARGUMENTS.gpu:
    QUIET["JAX_PLATFORMS"] = "cpu"
ROWS = [(each[0], pace, each) for each in (GPU_PACES if ARGUMENTS.gpu else PACES)]
if not ARGUMENTS.gpu:
    ROWS += [*((f"{each[0]} until", race, each) for each in RACES), ("help", help_row, ())]
for title, measure, details in ROWS:
    if not ARGUMENTS.words or any(word in title for word in ARGUMENTS.words):
        measure(*details)
