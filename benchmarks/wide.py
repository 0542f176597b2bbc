"""Small and large cases that nothing was tuned on, each a whole process on one core.

    python benchmarks/wide.py algorithms [WORDS] [--algos ppo dqn ...] [--api]
    python benchmarks/wide.py commands [--api]

The cost of a step leaves out start-up and the first iteration. `--api` calls Python's functions in
place of the command.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from commands import ROOT, on_all_cores, one_core, timed

from upside.algorithms import CLASS_NAMES

ENVS, PATIENCE = ROOT / "benchmarks/plain_envs.py", 60
# The environment's arguments, the settings, and the share of the algorithm's steps that it gets.
CASES = {
    "4 numbers": ({}, {}, 1),
    "4,000 numbers": ({"numbers": 4000}, {}, 0.3),
    "episodes of 1": ({"length": 1}, {}, 0.2),
    "episodes of 10,000": ({"length": 10_000}, {}, 1),
    "20 ms a step": ({"sleep": 0.02, "length": 10}, {}, 0.05),
    "1 lane": ({}, {"n_envs": 1}, 0.3),
    "4,096 lanes": ({}, {"n_envs": 4096}, 7),
    "ten times the replay": ({}, {"buffer_size": 2_000_000}, 1),
}
STEPS = {"dqn": 8_000, "sac": 4_000, "udrl": 20_000, "wann": 140_000}


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def measure(call, line, api):
    """Run a Python call or its command line, and return the seconds and the peak MiB."""
    code = f"upside.{call}" if api else f"from upside.cli.main import run; assert not run({line})"
    peak = "print(json.dumps({'peak': resource.getrusage(0).ru_maxrss / 1024}))"
    with one_core() as pinned:
        program = f"import json, resource, upside; {code}; {peak}"
        result = timed([*pinned, sys.executable, "-c", program], PATIENCE)
    return f"{result['whole']:.1f} s | {result['peak']:,.0f} MiB"


def train(case, algorithm, api):
    arguments, settings, share = CASES[case]
    env = f"{ENVS}:{'Continuous' if algorithm == 'sac' else 'Plain'}"
    with tempfile.TemporaryDirectory() as out:
        steps = int(share * STEPS.get(algorithm, 40_000))
        options = {"steps": steps, "eval_episodes": 2, "env_kwargs": arguments, "out": out}
        call = f"train({env!r}, {algorithm!r}, settings={settings}, **{options})"
        changes = [f"--set={name}={value}" for name, value in settings.items()]
        try:
            cost = measure(
                call, ["train", env, "--algo", algorithm, *changes, *flags(options)], api
            )
        except subprocess.TimeoutExpired:
            return f"| {case} | {algorithm} | | over {PATIENCE} s | | |"
        rows = list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))
    seconds, steps = (rows[-1][key] - rows[len(rows) // 3][key] for key in ("seconds", "steps"))
    pace = f"{seconds / steps * 1e6:,.1f} µs" if steps else ""
    return f"| {case} | {algorithm} | {rows[-1]['steps']:,} | {cost} | {pace} |"


def other_commands(times, api):
    """Use each of the other commands on work of the usual size, or that many times more."""
    env, rule, episodes, rows = f"{ENVS}:Plain", f"{ENVS}:rule", 100 * times, []
    with tempfile.TemporaryDirectory() as folder:
        run, logs, clone, onnx, study = (f"{folder}/{n}" for n in "run logs clone a.onnx s".split())
        steps, quick = 20_000 * times, {"eval_episodes": 2}
        for call, line, options in [
            (f"train({env!r}", ["train", env], {"steps": steps, "out": run} | quick),
            (f"resume({run!r}", ["resume", run], {"steps": 2 * steps}),
            (f"evaluate({run!r}", ["evaluate", run], {"episodes": episodes}),
            (f"export({run!r}", ["export", run], {"onnx": onnx}),
            (f"record({env!r}", ["record", env], {"policy": rule, "episodes": episodes, "out": logs}),
            (f"train({env!r}", ["train", env], {"data": logs, "steps": 0, "out": clone} | quick),
            (f"compare({env!r}, ['ppo']", ["compare", env, "--algos=ppo"], {"steps": 2000, "seeds": 2 * times, "out": study} | quick),
            (f"write_report({study!r}", ["report", study], {}),
        ]:  # fmt: skip
            name = line[0] + " --data" * ("data" in options)
            cost = measure(f"{call}, **{options})", [*line, *flags(options)], api)
            rows.append(f"| {name} | {times} × | {cost} |")
    return "\n".join(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["algorithms", "commands"])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--algos", nargs="+", default=list(CLASS_NAMES))
    parser.add_argument("--api", action="store_true")
    given = parser.parse_args()
    function, jobs = other_commands, [(1,), (10,)]
    if given.part == "algorithms":
        cases = [case for case in CASES if any(word in case for word in given.words or [""])]
        function, jobs = (
            train,
            [
                (case, algorithm)
                for case in cases
                for algorithm in given.algos
                if "replay" not in case or algorithm in ("dqn", "sac")
            ],
        )
    for line in on_all_cores(lambda job: function(*job, given.api), jobs):
        print(line, flush=True)


if __name__ == "__main__":
    main()
