"""PPO on LunarLander-v3 beside Stable-Baselines3, one after the other on a quiet machine.

python -m venv /tmp/sb3 && /tmp/sb3/bin/pip install stable-baselines3 "gymnasium[box2d]"
python benchmarks/lander_speed.py /tmp/sb3/bin/python
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ZOO = (
    "n_envs=16 n_steps=1024 batch_size=64 n_epochs=4 gamma=0.999 gae_lambda=0.98 ent_coef=0.01 "
    "learning_rate=3e-4 lr_schedule=constant"
)


def timed(command, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    start = time.perf_counter()
    output = subprocess.check_output(
        command, env=environment | variables, stderr=subprocess.DEVNULL
    )
    return json.loads(output) | {"whole": time.perf_counter() - start}


def peer(steps, threads, episodes=0):
    script = Path(__file__).with_name("sb3_lander.py")
    return timed([sys.argv[1], script, *map(str, (steps, threads, episodes))])


def ours(cache, *flags):
    with tempfile.TemporaryDirectory() as out:
        command = [
            sys.executable,
            "-m",
            "upside",
            "train",
            "LunarLander-v3",
            "--json",
            "--out",
            out,
        ]
        result = timed([*command, *flags], XDG_CACHE_HOME=cache)
        last = Path(out, "metrics.jsonl").read_text().splitlines()[-1]
    return result | {"seconds": json.loads(last)["seconds"]}


def main():
    threads = min((1, 2), key=lambda count: peer(16_384, count)["seconds"])
    theirs = peer(1_000_000, threads, episodes=100)
    their_rate = theirs["steps"] / theirs["seconds"]
    print(
        f"Stable-Baselines3, zoo settings, {threads} thread(s): {theirs['seconds']:.0f} s of "
        f"training, {their_rate:,.0f} steps/s, return {theirs['mean']:.0f}",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as cache:
        for seed in range(3):
            run = ours(cache, "--seed", str(seed))
            print(
                f"No flags, seed {seed}, {'warm' if seed else 'cold'} cache: {run['whole']:.1f} s "
                f"for the whole process, {run['whole'] / theirs['seconds']:.2f} of theirs, "
                f"return {run['mean']:.0f}",
                flush=True,
            )
        run = ours(cache, "--steps", "1000000", "--set", *ZOO.split())
    rate = run["steps"] / run["seconds"]
    print(
        f"Zoo settings, compiling included: {rate:,.0f} steps/s, "
        f"{rate / their_rate:.2f} times theirs, "
        f"return {run['mean']:.0f}"
    )


if __name__ == "__main__":
    main()
