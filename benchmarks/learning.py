"""Learning targets: the median over seeds of the mean of 100 fresh episodes.

    python benchmarks/learning.py presets               # a row for each preset
    python benchmarks/learning.py defaults ppo Taxi     # rows whose command has all of these words
    python benchmarks/learning.py paper --keep runs/p   # kept runs are resumed, or just read

Each run is the real command on one core, and as many run at once as there are cores.
Settings were tuned on seeds from 100 up, so those are never reported.
"""

import argparse
import fnmatch
import itertools
import json
import os
import re
import tempfile
import tomllib
from pathlib import Path

import numpy as np
from commands import ROOT, on_all_cores, one_core, timed, upside
from peers import PEERS, peer_command

from upside.core.reports import margin
from upside.training.presets import presets

ZOO = tomllib.loads((ROOT / "benchmarks/sides/zoo.toml").read_text())
# The presets that the zoo has no row for.
OWN_TARGETS = {
    "CartPole-v1 --algo udrl": 475,
    "LunarLander-v3 --algo reinforce": 200,
    "LunarLander-v3 --algo udrl-advantage": 260,
    "LunarLander-v3 --algo udrl-advantage --steps 1950000 --delay-rewards": 240,
    "InvertedDoublePendulum-v5 --algo reinforce": 7726,
    "InvertedDoublePendulum-v5 --algo udrl-advantage --delay-rewards --until 9100": 9000,
    "Swimmer-v5 --algo udrl-advantage --delay-rewards --steps 2980000 --until 255": 250,
    "SwingUp-v0 --algo wann": 900,
    "ALE/Breakout-v5 --algo ppo --steps 99000": 1.4,  # random play
}
# Budgets stand a little under their round figure, since a run finishes its last iteration.
DEFAULTS = {
    "CartPole-v1 --algo reinforce --steps 990000": 475,
    "CartPole-v1 --algo wann": 475,
    "Taxi-v4 --algo ppo --steps 499000": 7,
    "examples/inventory_env.py:Inventory-v0 --algo ppo --steps 499000": -480_000,
    "LunarLander-v3 --algo ppo --steps 999000 --env-kwargs enable_wind=true": 200,
}
AUTHORS = "net_arch=64,128,128 conditioning=bilinear normalize=false deterministic=false return_scale=0.015 horizon_scale=0.03 max_return=300 buffer_size=600 warmup_episodes=50 last_few=100 n_envs=20 n_episodes=20 n_updates=150 batch_size=768 learning_rate=8.7e-4"
LONG_A2C = "action_repeat=1 n_envs=16 net_arch=128,128 activation=tanh learning_rate=2e-3 gamma=0.997 candidates=6"
PAPER = {
    f"LunarLander-v3 --algo udrl --steps 10000000 --set {AUTHORS}": 140,
    f"LunarLander-v3 --algo udrl --steps 10000000 --delay-rewards --set {AUTHORS}": 159,
    "LunarLander-v3 --algo udrl-advantage --steps 2000000 --set practice=0": 273,
    "LunarLander-v3 --algo udrl-advantage --steps 3000000 --delay-rewards --set practice=0": 170,
    "LunarLander-v3 --algo dqn --steps 800000 --set n_envs=8 n_steps=3 updates_per_step=0.25 exploration_final_eps=0.03": 273,
    "LunarLander-v3 --algo dqn --steps 500000 --delay-rewards --set gamma=0.997 n_steps=10 updates_per_step=0.125": 170,
    f"LunarLander-v3 --algo a2c --steps 3300000 --set {LONG_A2C} n_steps=48 gae_lambda=0.95 ent_coef=0.01": 273,
    f"LunarLander-v3 --algo a2c --steps 3300000 --delay-rewards --set {LONG_A2C} n_steps=128 gae_lambda=0.985 ent_coef=0.004": 170,
    "VizdoomTakeCover-v1 --algo ppo --env-kwargs screen_resolution=RES_160X120 --steps 249000": 545,
}
ZOO_ROWS = {
    f"{env} --algo {name}": (env, name)
    for env, rows in ZOO.items()
    for name in rows
    if name in presets().get(env, ())
}
TABLES = {
    "presets": {key: ZOO[env][name]["score"] for key, (env, name) in ZOO_ROWS.items()}
    | OWN_TARGETS,
    "defaults": DEFAULTS,
    "paper": PAPER,
}


def with_one_shared_weight(run):
    """Score a tuned WANN graph as it was before tuning."""
    from upside import evaluate, load

    agent = load(run)
    agent.policy = agent.policy.sharing(agent.policy.shared_weight)
    return evaluate(agent).mean


def train(command, seed, keep):
    """Return the result of a run, with the seconds of its process and the environment's steps."""
    name = re.sub(r"\W+", "-", f"{command.partition(' --set')[0]} {seed}")
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(keep or scratch, name)
        kept = out / "benchmark.json"
        if not kept.exists():
            anew = f"train {command} --seed {seed} --eval-episodes 100 --out"
            kept.write_text(json.dumps(upside("resume" if out.exists() else anew, out)))
        result = json.loads(kept.read_text())
        result["steps"] *= json.loads((out / "run.json").read_text())["settings"]["action_repeat"]
        return result | ({"shared": with_one_shared_weight(out)} if "SwingUp" in command else {})


def zoo_seconds(command, peers):
    """Return what the zoo's run takes on one core: SB3's measured pace, times its budget."""
    env, name = ZOO_ROWS[command]
    with one_core() as pinned:
        (pace,) = timed([*pinned, *peer_command(peers, "SB3", 1, f"pace {name} {env}")])["seconds"]
    return pace * ZOO[env][name]["steps"]


def row(label, target, results, key="mean", zoo=""):
    """A median under its target counts as level if its own 100 episodes' interval holds that."""
    scores = np.array([result[key] for result in results])
    middle, digits = results[scores.argsort()[len(scores) // 2]], int(abs(target) < 100)
    short = " **missed**" if not zoo or middle["interval"][1] < target else " (level)"
    cells = [
        label,
        f"{target:,}",
        f"{middle[key]:,.{digits}f}{short * (middle[key] < target)}",
        ", ".join(f"{score:,.{digits}f}" for score in scores),
        f"{scores.mean():,.{digits}f} ± {margin(scores):,.{digits}f}",
        f"{max(result['steps'] for result in results):,}",
        f"{np.median([result['whole'] for result in results]):.0f}",
        zoo,
    ]
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=os.path.abspath, help="A folder to keep the runs in.")
    parser.add_argument("--peers", type=Path, default=PEERS, help="Where SB3 is installed.")
    parser.add_argument("--no-zoo", action="store_true", help="Do not time SB3 on the zoo's rows.")
    given = parser.parse_args()
    os.chdir(ROOT)
    measured = [" ".join(command.split()[:3]) for table in TABLES.values() for command in table]
    shipped = [f"{env} --algo {name}" for env, rows in presets().items() for name in rows.keys() - {"all"}]  # fmt: skip
    if unmeasured := [preset for preset in shipped if not fnmatch.filter(measured, preset)]:
        print(f"Presets without a row: {', '.join(unmeasured)}\n")
    targets = TABLES[given.table]
    chosen = [command for command in targets if all(word in command for word in given.words)]
    print("| `upside train` | Target | Median | Each seed | Mean | Steps | Seconds | The zoo's steps, seconds |")  # fmt: skip
    print("|---" * 8 + "|")
    jobs = itertools.product(chosen, given.seeds)
    finished = on_all_cores(lambda job: train(*job, given.keep), jobs)
    for command in chosen:
        results, zoo = list(itertools.islice(finished, len(given.seeds))), ""
        if command in ZOO_ROWS:
            env, name = ZOO_ROWS[command]
            zoo = f"{ZOO[env][name]['steps']:,}"
            zoo += "" if given.no_zoo else f"; {zoo_seconds(command, given.peers):,.0f}"
        row(f"`{command.partition(' --set')[0]}`", targets[command], results, zoo=zoo)
        if "shared" in results[0]:
            row("The same graphs with one shared weight", 723, results, "shared")


if __name__ == "__main__":
    main()
