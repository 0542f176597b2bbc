"""Kill runs at random moments, resume them, and compare each with its unbroken twin.

    python benchmarks/kills.py [KILLS]

Checkpoints are written after every slice of work, so that many kills land in the midst of one.
"""

import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from commands import on_all_cores, one_core

OFTEN = "from upside.training import checkpoint as c; c._SHORTEST_GAP = c._TRAINING_PER_WRITING = 0"
PROGRAM = [sys.executable, "-c", f"{OFTEN}; from upside.cli.main import main; main()"]
# Steps on the host and on the compiled collector, for a few seconds each.
CASES = {
    "CartPole-v1 --algo reinforce --set candidates=2": (50_000, 200_000),
    "CartPole-v1 --algo a2c": (40_000, 200_000),
    "CartPole-v1 --algo ppo --until 1000": (40_000, 100_000),
    "CartPole-v1 --algo dqn --set prioritized=true net_arch=32": (20_000, 30_000),
    "Pendulum-v1 --algo sac --set net_arch=32 candidates=2": (8_000, 10_000),
    "CartPole-v1 --algo udrl --set n_updates=10": (20_000, 40_000),
    "CartPole-v1 --algo udrl-advantage --set candidates=2 n_epochs=2": (60_000, 200_000),
    "Pendulum-v1 --algo es": (70_000, 2_000_000),
    "CartPole-v1 --algo wann --set population=8": (60_000, 1_000_000),
}


def outcome(run):
    rows = [
        json.loads(line) | {"seconds": 0}
        for line in (run / "metrics.jsonl").read_text().splitlines()
    ]
    return rows, [(run / name).read_bytes() for name in ("policy.safetensors", "last.safetensors")]


def rows_in(run):
    return (
        (run / "metrics.jsonl").read_text().count("\n") if (run / "metrics.jsonl").exists() else 0
    )


def trial(job):
    """Return the kills that landed in a run, and whether it ended as its twin did."""
    arguments, kills = job
    rng, landed = random.Random(arguments), 0
    with tempfile.TemporaryDirectory() as scratch, one_core() as pinned:
        twin, run = Path(scratch, "twin"), Path(scratch, "run")
        start = [*pinned, *PROGRAM, "train", *arguments.split(), "--eval-episodes", "2", "--out"]
        subprocess.run([*start, twin], capture_output=True, check=True)
        command = [*start, run]
        # Each kill waits for a random row of the metrics, and then a random moment more.
        for row in [*sorted(rng.randrange(rows_in(twin)) for _ in range(kills)), None]:
            with subprocess.Popen(
                command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
            ) as process:
                process.stderr.readline()
                while row is not None and rows_in(run) < row and process.poll() is None:
                    time.sleep(0.002)
                if row is not None:
                    time.sleep(rng.expovariate(1 / 0.03))
                    process.kill()
                errors = process.communicate()[1]
            assert process.returncode in (0, -9), errors
            landed += process.returncode == -9
            command = [*pinned, *PROGRAM, "resume", run]
        return landed, outcome(run) == outcome(twin)


def main():
    total = int(sys.argv[1]) if sys.argv[1:] else 108
    runs = [
        f"{case} --steps {steps} {flag}"
        for case, sizes in CASES.items()
        for steps, flag in zip(sizes, ("--no-compiled", "--compiled"), strict=True)
    ]
    results = []
    for run, result in zip(
        runs, on_all_cores(trial, zip(runs, itertools.repeat(total // len(runs)))), strict=True
    ):
        print(f"{run}: {result[0]} kills, {'equal' if result[1] else 'DIFFERENT'}", flush=True)
        results.append(result)
    kills, equal = map(sum, zip(*results, strict=True))
    print(f"{kills} kills; {equal} of {len(runs)} runs equal their twins")
    sys.exit(equal < len(runs))


if __name__ == "__main__":
    main()
