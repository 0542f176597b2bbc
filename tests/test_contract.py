"""What every algorithm must do. A new one joins by its name."""

import ast
import collections
import logging
from pathlib import Path

import gymnasium as gym
import jax
import pytest
from tasks import Signal, assert_same, interrupt, outcome, play, resume, train

import upside
from upside import algorithms
from upside.envs.compiled.adapter import AsGymnasium

SMALL = {
    "reinforce": {"learning_rate": 0.02},
    "dqn": {"net_arch": (32,), "batch_size": 32, "learning_starts": 100, "buffer_size": 2000},
    "sac": {"net_arch": (32,), "batch_size": 32, "learning_starts": 100, "buffer_size": 2000},
    "udrl": {"n_updates": 10, "batch_size": 64},
    "udrl-advantage": {"net_arch": (16,), "batch_size": 64, "learning_rate": 0.01, "candidates": 3},
    "wann": {
        "population": 8,
        "islands": 2,
        "widen": True,
        "max_nodes": 2,
        "n_eval_episodes": 4,
        "tune_fraction": 0.3,
    },
}
TASKS = {name: Signal(continuous=name in ("sac", "es", "a2c")) for name in algorithms.CLASS_NAMES}
STEPS = 8_000


def small(name):
    return algorithms.named(name)(**SMALL.get(name, {}))


def test_ppo_learns_a_small_task():
    """The quick suite's share of the test below."""
    agent = train(TASKS["ppo"], small("ppo"), steps=STEPS, eval_episodes=32)
    result = agent.verdict.agent
    assert result.returns.sum() > 0.85 * result.lengths.sum()


@pytest.mark.slow
@pytest.mark.parametrize("name", algorithms.CLASS_NAMES)
def test_learns_compiles_once_resumes_saves_loads_and_agrees_across_collectors(name, caplog):
    env, algorithm = TASKS[name], small(name)
    for compiled, loop in ((True, "iterate_until"), (False, "_learn")):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            agent = train(
                env, algorithm, steps=STEPS, compiled=compiled, out=loop, eval_episodes=100
            )
        assert caplog.text.count(f"Compiling jit({loop})") == 1
        result = agent.verdict.agent
        assert agent.verdict.learned
        assert result.returns.sum() > 0.85 * result.lengths.sum()

        options = {
            "steps": STEPS,
            "compiled": compiled,
            "out": f"{loop}-broken",
            "eval_episodes": 100,
        }
        assert interrupt(env, algorithm, at=STEPS * 0.7, **options) < STEPS
        resume(options["out"], env)
        assert outcome(options["out"]) == outcome(loop)

    loaded = upside.load("_learn")
    assert loaded.algorithm == algorithm
    assert_same(loaded.policy, agent.policy)
    real = gym.wrappers.TimeLimit(AsGymnasium(env), env.max_episode_steps)
    for seed in range(5):
        assert_same(play(loaded, real, seed), play(agent, real, seed))

    compiled, host = (outcome(run)[0] for run in ("iterate_until", "_learn"))
    assert len(compiled) == len(host) and compiled[-1]["steps"] >= STEPS
    # Over a thousand updates from replay, a difference in the last bit grows to any size.
    alike = 800 if name in ("dqn", "sac") else 2 * STEPS
    for ours, theirs in zip(compiled, host, strict=True):
        assert ours["steps"] > alike or ours == pytest.approx(theirs, rel=1e-2, abs=1e-3)


def test_no_two_classes_share_a_name():
    package, homes = Path(upside.__file__).parent, collections.defaultdict(list)
    for file in package.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(file.relative_to(package).parts[0])
    assert not {name for name, found in homes.items() if found[1:]}
