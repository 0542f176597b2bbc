"""Whatever copies do to each other, a score is what one instance gives in the user's own loop."""

import functools
import json
import queue
import random
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import odd_envs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from odd_envs import ROUNDS, SOURCE, Sorter, own_loop, sort_well
from tasks import outcome, train

import upside
from upside.core.options import EnvOptions
from upside.core.protocols import Perception
from upside.envs.source import resolve
from upside.evaluation.evaluator import evaluation_seeds
from upside.task.check import inspect_environment
from upside.task.probe import FEWEST_STEPS, Traits
from upside.task.task import Task

PERFECT, SEEDS = ROUNDS / 2, evaluation_seeds(16)
TRAITS = {
    Sorter: Traits(),
    odd_envs.OpensInReset: Traits(),
    odd_envs.Accountant: Traits(),
    odd_envs.ModuleBelt: Traits(shared=True),
    odd_envs.ClassBelt: Traits(shared=True),
    odd_envs.GlobalSeed: Traits(shared=True),
    odd_envs.GlobalChance: Traits(seeded=False),
    odd_envs.PrivateGenerator: Traits(seeded=False, memory=("self.generator", "self.lean")),
    odd_envs.Calendar: Traits(seeded=False, memory=("self.day",)),
    odd_envs.Lessons: Traits(memory=("self.lessons",)),
    odd_envs.Licensed: Traits(exclusive=True),
    odd_envs.LicensedWhenMade: Traits(exclusive=True),
}
REPEATABLE = [env for env in TRAITS if env is not odd_envs.GlobalChance]


@functools.cache
def sorter():
    return train(Sorter, steps=6_000)


def truth(agent, make, seeds=SEEDS):
    with make() as env:
        return own_loop(agent, env, seeds)


@pytest.mark.parametrize("env", TRAITS)
def test_the_probe_finds_the_traits_in_few_steps(env):
    with Task(resolve(env, EnvOptions()), Perception(), EnvOptions()) as task:
        task.probe(FEWEST_STEPS)
    assert task.traits == TRAITS[env]
    assert task.accounts.totals()["probing"] <= (120 if task.traits == Traits() else 170)


def test_the_probe_leaves_the_global_generators_alone():
    random.seed(3), np.random.seed(3)
    with Task(resolve(odd_envs.GlobalSeed, EnvOptions()), Perception(), EnvOptions()) as task:
        task.probe(FEWEST_STEPS)
    assert np.random.random() == np.random.RandomState(3).random()
    assert random.random() == random.Random(3).random()


@pytest.mark.parametrize("env", REPEATABLE)
def test_evaluation_gives_what_one_instance_does(env):
    result = upside.evaluate(sorter(), env, episodes=40)
    assert result.returns == pytest.approx(truth(sorter(), env, evaluation_seeds(40)))


@pytest.mark.slow
@pytest.mark.parametrize("env", [odd_envs.OpensInReset, odd_envs.Accountant, odd_envs.Lessons])
def test_odd_environments_train_as_the_plain_one_does(env):
    agent = train(env, steps=6_000)
    assert agent.verdict.learned and agent.verdict.agent.mean > 0.9 * PERFECT
    assert agent.verdict.agent.returns == pytest.approx(truth(agent, env))


@pytest.mark.slow
@pytest.mark.parametrize("env", [odd_envs.ModuleBelt, odd_envs.GlobalSeed])
def test_copies_that_share_state_get_a_process_each_and_learn_the_same(env, capsys):
    options = {"steps": 2_000, "settings": {"n_envs": 3}, "progress": True, "until": 99}
    agent = train(env, out="shared", **options)
    assert "3 lanes in 3 processes" in capsys.readouterr().err
    assert agent.verdict.agent.returns == pytest.approx(truth(agent, env))
    if env is odd_envs.ModuleBelt:
        train(Sorter, out="plain", **options)
        assert outcome("shared") == outcome("plain")


@pytest.mark.slow
@pytest.mark.parametrize(
    "env", [odd_envs.ClassBelt, odd_envs.Licensed, odd_envs.LicensedWhenMade, "Licensed-v0"]
)
def test_one_copy_runs_alone_where_no_more_can(env, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Licensed-v0", odd_envs.Licensed)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    agent = train(env, "a2c", steps=300, workers=0, baseline=sort_well, until=99)
    assert agent.algorithm.n_envs == 1 and odd_envs.Licensed.licensee is None
    assert agent.verdict.agent.returns == pytest.approx(truth(agent, Sorter))
    best = upside.evaluate(sorter(), Sorter, episodes=16).returns
    assert (agent.verdict.yardsticks["baseline"].returns >= best - 1e-6).all()


def test_a_seed_fixes_a_vector_of_plain_copies():
    vector = gym.vector.SyncVectorEnv([Sorter] * 2)
    with Task(resolve(vector, EnvOptions()), Perception(), EnvOptions()) as task:
        task.probe(FEWEST_STEPS)
    assert task.traits == Traits()


def test_a_vector_of_copies_that_share_state_is_refused():
    with pytest.raises(upside.UsageError, match="disturb each other"):
        train(gym.vector.SyncVectorEnv([odd_envs.ModuleBelt] * 2))


def test_where_actions_have_no_effect_nothing_is_learned():
    verdict = train(odd_envs.Calendar, steps=6_000).verdict
    for each in (verdict.agent, *verdict.yardsticks.values()):
        assert each.returns.tolist() == [-ROUNDS * day for day in range(1, 17)]
    assert not verdict.learned and "actions had no effect" in verdict.remarks[1]


def test_a_calendar_that_all_copies_share_makes_no_agent_look_good():
    class Rising(Sorter):
        day = 0

        def reset(self, *, seed=None, options=None):
            Rising.day += 1
            return super().reset(seed=seed)

        def reward(self, action):
            return float(Rising.day)

    assert not train(Rising, steps=6_000).verdict.learned


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "stamina"), [(Sorter, 300), (Sorter, 350), (odd_envs.ModuleBelt, 350)]
)
def test_memory_that_cannot_be_read_is_caught_in_the_probe_or_after_scoring(kind, stamina):
    class Tiring(kind):
        def __init__(self):
            self.log = queue.SimpleQueue()  # stands for a simulator written in C

        def reward(self, action):
            self.log.put(1)
            return super().reward(action) / (1 + (self.log.qsize() > stamina))

    agent = train(Tiring, steps=6_000, eval_episodes=60, settings={"n_envs": 2})
    assert agent.verdict.agent.returns == pytest.approx(truth(agent, Tiring, evaluation_seeds(60)))


@pytest.mark.parametrize("form", ["env_kwargs", "partial", "lambda"])
def test_each_copy_gets_arguments_that_no_other_has_used(form):
    kwargs = {"config": {"price": 50}, "weights": np.ones(1)}
    env = {
        "env_kwargs": odd_envs.Greedy,
        "partial": functools.partial(odd_envs.Greedy, **kwargs),
        "lambda": lambda: odd_envs.Greedy(**kwargs),
    }[form]
    given = kwargs if form == "env_kwargs" else None
    agent = train(env, steps=1, env_kwargs=given, out="run")
    assert agent.verdict.agent.returns == pytest.approx(100 * truth(agent, Sorter))
    assert kwargs == {"config": {"price": 50}, "weights": [1]}
    stored = json.loads(Path("run/run.json").read_text())["environment"]["env_kwargs"]
    assert form == "lambda" or stored == "{'config': {'price': 50}}"


@pytest.mark.slow
def test_check_reports_the_traits():
    def findings(env):
        return {f.name: f.value for f in inspect_environment(env, Perception(), EnvOptions())}

    assert findings(odd_envs.ModuleBelt)["copies"] == "shared"
    assert findings(odd_envs.Licensed)["copies"] == "exclusive"
    assert not findings(odd_envs.PrivateGenerator)["deterministic"]


@pytest.mark.slow
def test_workers_get_a_module_as_the_script_has_set_it():
    Path("till.py").write_text(SOURCE)
    Path("script.py").write_text(
        "import till, upside\ntill.FEE = 500\n"
        "agent = upside.train(till.Till, 'a2c', steps=500, workers=2)\n"
        "print(set(agent.verdict.agent.returns.tolist()))"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.stdout == "{-460.0}\n" and "in 3 processes" in done.stderr


@pytest.mark.slow
def test_three_workers_give_true_steps_where_no_seed_fixes_an_episode(capsys):
    agent = train(odd_envs.GlobalChance, steps=6_000, workers=3, progress=True, eval_episodes=100)
    assert "in 4 processes" in capsys.readouterr().err
    assert agent.verdict.agent.mean == pytest.approx(PERFECT, rel=0.1)


def built_from(shared, memory, ignores_seed, consumes, long):
    """Return a class with these traits, and the arguments for it."""
    world = {}

    class Built(Sorter):
        if shared:
            lean = property(lambda self: world["lean"], lambda self, x: world.update(lean=x))

        def __init__(self, config):
            self.price = config.pop("price", 1) if consumes else config["price"]
            self.generator, self.episodes = np.random.default_rng(5), 0

        def reset(self, *, seed=None, options=None):
            self.episodes += bool(memory)
            first = super().reset(seed=seed)
            self.rounds = 10_050 if long and abs(self.lean) > 0.9 else 3 + (self.lean > 0)
            return first

        def chance(self):
            return self.generator if ignores_seed else self.np_random

        def reward(self, action):
            return self.price * super().reward(action) + (self.episodes > memory > 0)

    return Built, {"config": {"price": 3}}


def check_against_one_instance(traits, workers):
    kind, kwargs = built_from(*traits)
    options = {"env_kwargs": kwargs, "workers": workers}
    agent = train(kind, steps=1_000, eval_episodes=12, baseline=sort_well, **options)
    expected = own_loop(agent, kind({"price": 3}), SEEDS[:12])
    assert agent.verdict.agent.returns == pytest.approx(expected)
    assert upside.evaluate(agent, kind, episodes=12, **options).returns == pytest.approx(expected)
    rule = type("Rule", (), {"act": staticmethod(sort_well), "reset": lambda self, seed: None})()
    best = own_loop(rule, kind({"price": 3}), SEEDS[:12])
    assert agent.verdict.yardsticks["baseline"].returns == pytest.approx(best)


MEMORY = st.sampled_from([0, 2, 9])  # episodes after which the reward changes


@settings(max_examples=10)
@given(st.tuples(st.just(False), MEMORY, st.booleans(), st.booleans(), st.just(False)))
def test_scores_match_a_plain_loop(traits):
    check_against_one_instance(traits, workers=0)


@pytest.mark.slow
@settings(max_examples=24)
@given(st.tuples(st.booleans(), MEMORY, *[st.booleans()] * 3), st.sampled_from([0, 2]))
def test_scores_match_a_plain_loop_with_any_traits_at_once(traits, workers):
    check_against_one_instance(traits, workers)
