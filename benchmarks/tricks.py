"""The policy gradient on CartPole-v1, one trick at a time: its variance, and how fast it learns.

    python benchmarks/tricks.py FOLDER

The variance is that of `reinforce`'s own update at one fixed, half-trained policy. The curves come
from `upside.compare`, which leaves its runs and report in the folder.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import upside
from upside.collect.compiled import CompiledCollector
from upside.core.experience import Clock
from upside.core.reports import margin
from upside.envs.compiled.classic import CartPole

TRICKS = {
    "1 whole-episode return": {"credit": "episode", "baseline": "none"},
    "2 a baseline": {"credit": "episode", "baseline": "mean"},
    "3 reward-to-go": {"baseline": "mean", "gamma": 1},
    "4 discounting": {"baseline": "mean", "gamma": 0.99},
    "5 a learned baseline": {"baseline": "value", "gamma": 0.99},
}
SHARED = {"n_episodes": 4, "candidates": 0, "learning_rate": 1e-3}
SETTLING, BATCHES = 500, 3000


def gradients(agent, settings):
    """Return updates that plain ascent would make, once the baseline has settled."""
    algorithm = upside.REINFORCE(**SHARED | settings | {"optimizer": "sgd", "learning_rate": 1})
    collector, key = CompiledCollector(CartPole(), agent.codec), jax.random.key(0)
    start = algorithm.init(agent.codec.spec, key)._replace(actor=agent.policy)

    def one(state, seeds):
        episodes, _ = collector.episodes(agent.policy, seeds)
        after, _ = algorithm.learn(state, episodes, Clock(1.0), key)
        change = ravel_pytree(after.actor.head)[0] - ravel_pytree(agent.policy.head)[0]
        return after._replace(actor=agent.policy), change

    seeds = jnp.arange((SETTLING + BATCHES) * algorithm.n_episodes).reshape(
        -1, algorithm.n_episodes
    )
    return np.asarray(jax.lax.scan(one, start, seeds)[1][SETTLING:], float)


def main(folder):
    entries = {label: upside.REINFORCE(**SHARED, **each) for label, each in TRICKS.items()}
    study = upside.compare(
        "CartPole-v1", entries, steps=40_000, seeds=10, eval_episodes=2, out=folder
    )
    halfway = upside.REINFORCE(**SHARED, deterministic=False)
    agent = upside.train("CartPole-v1", halfway, steps=12_000, progress=False)
    print(f"The fixed policy scores {agent.verdict.agent.mean:.0f}.")
    print("| Estimator | Variance | Over the squared mean | Cosine | Mean training return |")
    first = None
    for entry in study.entries:
        draws = gradients(agent, TRICKS[entry.label])
        mean, variance = draws.mean(0), draws.var(0, ddof=1).sum()
        signal = mean @ mean - variance / len(draws)  # the noise left in the mean is taken off
        first = mean if first is None else first
        cosine = mean @ first / np.linalg.norm(mean) / np.linalg.norm(first)
        areas = np.array([np.mean([r["return"] for r in run.rows if "return" in r]) for run in entry.runs])  # fmt: skip
        print(f"| {entry.label} | {variance:,.0f} | {variance / signal:.2f} | {cosine:.3f} | {areas.mean():.0f} ± {margin(areas):.0f} |")  # fmt: skip


if __name__ == "__main__":
    main(*sys.argv[1:])
