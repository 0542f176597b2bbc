"""`ppo` with default settings on each learnable case of tests/awkward_envs.py, for three seeds."""

import sys
from pathlib import Path

import upside

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from awkward_envs import CASES

for name, case in CASES.items():
    if case.solved is not None:
        algorithm = upside.PPO(memory="memory" in case.needs, deterministic=True)
        options = {"steps": 29_000, "eval_episodes": 100, "progress": False}
        means = [
            upside.train(case.make, algorithm, seed=seed, **options).verdict.agent.mean
            for seed in range(3)
        ]
        print(
            f"| {name} | {case.solved} | {means} | {'solved' if min(means) >= case.solved else 'missed'} |",
            flush=True,
        )
