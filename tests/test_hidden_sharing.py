"""Sharing that cannot be read or shows late, and simulators that serve one copy at a time."""

import ctypes
import functools
import itertools
import queue
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import odd_envs
import pytest
from odd_envs import Sorter, own_loop
from tasks import train
from test_copies import sorter

import upside
from upside.core.options import EnvOptions
from upside.core.protocols import Perception
from upside.envs.source import resolve
from upside.evaluation.evaluator import Evaluator, evaluation_seeds
from upside.evaluation.scoring import Quota, final_scores
from upside.inspection.contents import Contents
from upside.task import probe
from upside.task.check import inspect_environment
from upside.task.placement import Placement
from upside.task.probe import FEWEST_STEPS, Traits, steps_for
from upside.task.task import Task

TILL = ctypes.c_double()  # stands for a simulator written in C


class PaidAtClosing(Sorter):
    """The day's takings lie in a till that all copies use, from the step `opens` on."""

    rounds, opens = 220, 0

    def reward(self, action):
        if self.sorted >= self.opens:
            self.till = self.till * (self.sorted > self.opens) + super().reward(action)
        return self.till if self.sorted + 1 == self.rounds else 0.0

    till = property(lambda self: TILL.value, lambda self, x: setattr(TILL, "value", x))


class OpensLate(PaidAtClosing):
    opens = 200


class TillInAFile(PaidAtClosing):
    rounds, opens = 40, 30

    def reset(self, *, seed=None, options=None):
        Path("till").touch()
        return super().reset(seed=seed)

    @property
    def till(self):
        return float(Path("till").read_text() or 0)

    @till.setter
    def till(self, amount):
        with Path("till").open("r+") as file:
            file.write(f"{amount:30}")


@functools.cache
def prices():
    return {"fee": 0}


class Charged(Sorter):
    rounds = 40

    def reward(self, action):
        return -prices()["fee"] * (self.sorted + 1 == self.rounds)


def opened(env, **options):
    options = EnvOptions(**options)
    return Task(resolve(env, options), Perception(), options)


def traits_of(env, steps=FEWEST_STEPS):
    with opened(env) as task:
        task.probe(steps)
    return task.traits


def assert_scored_as_one_instance(make):
    returns = upside.evaluate(sorter(), make, episodes=4).returns
    with make() as env:
        assert returns == pytest.approx(own_loop(sorter(), env, evaluation_seeds(4)))


@pytest.mark.parametrize("env", [PaidAtClosing, OpensLate])
def test_the_probe_follows_an_episode_to_its_end_if_the_budget_allows(env):
    assert traits_of(env, steps_for(5_000)) == Traits(shared=True)


def test_an_ending_beyond_its_reach_costs_the_probe_a_twentieth_of_the_budget():
    with opened(odd_envs.Season) as task:
        task.probe(steps_for(10_000))
    assert task.accounts.totals()["probing"] <= 500 + 150


def test_check_sees_sharing_at_the_end_of_an_episode():
    findings = inspect_environment(OpensLate, Perception(), EnvOptions())
    assert next(each.value for each in findings if each.name == "copies") == "shared"


def test_a_vector_of_copies_that_share_their_takings_is_refused():
    with pytest.raises(upside.UsageError, match="disturb each other"):
        traits_of(gym.vector.SyncVectorEnv([OpensLate] * 2), steps_for(5_000))


@pytest.mark.slow
def test_sharing_beyond_the_reach_of_the_probe_is_caught_after_scoring():
    assert_scored_as_one_instance(OpensLate)
    verdict = train(OpensLate, upside.PPO(), steps=1_000, eval_episodes=4, workers=0).verdict
    assert verdict.agent.returns.max() <= 20 and "n_envs=1" in verdict.remarks[-1]


@pytest.mark.slow
def test_memory_that_shows_only_at_an_ending_is_caught_after_scoring():
    class Seniority(Sorter):
        rounds = 60

        def __init__(self):
            self.days = queue.SimpleQueue()

        def reward(self, action):
            if closing := self.sorted + 1 == self.rounds:
                self.days.put(1)
            return closing * self.days.qsize()

    assert_scored_as_one_instance(Seniority)


def test_a_variable_that_reset_creates_is_seen_to_be_shared():
    class Tallied(odd_envs.Season):
        def reward(self, action):
            Tallied.takings = self.sorted + 0.5
            return 0.0

        def reset(self, *, seed=None, options=None):
            Tallied.takings = 0.0
            return super().reset(seed=seed)

    assert traits_of(Tallied).shared


@pytest.mark.slow
def test_copies_that_share_a_file_late_in_an_episode_run_alone():
    with opened(TillInAFile) as task:
        task.codec = task.probe(FEWEST_STEPS)
        assert Placement(task, 2, 1_000).lanes == 1


@pytest.mark.slow
def test_a_worker_whose_episode_ends_otherwise_is_not_used(monkeypatch):
    monkeypatch.setitem(prices(), "fee", 500)
    with opened(Charged, workers=1) as task:
        task.codec = task.probe(FEWEST_STEPS)
        Placement(task, 2, 1_000).open()
    assert "behaves differently" in task.notes[0]


@pytest.mark.slow
def test_a_licence_that_is_slow_to_be_freed_is_waited_for():
    class SlowToFree(odd_envs.Licensed):
        def close(self):
            threading.Timer(0.1, super().close).start()

    try:
        assert upside.evaluate(sorter(), SlowToFree, episodes=4).mean > 0
    finally:
        odd_envs.Licensed.licensee = None


def test_a_second_copy_that_waits_for_the_first_is_given_up(monkeypatch):
    monkeypatch.setattr(probe, "_WAIT", 0.1)
    licence = threading.Lock()

    class Queueing(Sorter):
        def __init__(self):
            licence.acquire()

        def close(self):
            licence.release()

    assert traits_of(Queueing) == Traits(exclusive=True)


@pytest.mark.parametrize("kind", [Sorter, odd_envs.Licensed])
def test_a_well_behaved_environment_passes_the_audit(kind):
    class Counted(kind):
        made = 0

        def __init__(self):
            Counted.made += 1
            self.number = Counted.made

    with opened(Counted) as task:
        task.probe(FEWEST_STEPS)
        lanes = task.single()
        lanes.local[0].reset(0)
        task.audit(lanes.local[0].env)
    assert not task.traits.memory


@pytest.mark.slow
def test_the_verdict_says_when_it_rests_on_the_instance_that_trained():
    env = odd_envs.Calendar()
    env.rows = (row for row in itertools.count())
    assert "No new instance" in train(env, steps=200).verdict.remarks[-1]


def test_no_probe_uses_up_the_data_of_the_only_instance():
    class Reading(odd_envs.Calendar):
        def __init__(self):
            self.days = (day for day in range(4))

        def reset(self, *, seed=None, options=None):
            self.day = next(self.days)
            return super().reset(seed=seed)

    assert upside.evaluate(sorter(), Reading(), episodes=4).returns.tolist() == [-6, -12, -18, -24]


@pytest.mark.slow
def test_random_play_is_scored_on_no_more_days_than_the_agent():
    class Fragile(odd_envs.Calendar):
        rounds = 100

        def step(self, action):
            wrong = action != (self.lean > 0)
            observation, reward, over, *rest = super().step(action)
            return observation, reward, over or wrong, *rest

    with opened(Fragile) as task:
        task.probe(FEWEST_STEPS)
        policy, quota = sorter().policy, Quota(most=40, fewest=5, steps=200)
        task.adopt(sorter().codec)
        agent, others = final_scores(Evaluator(task, task.single), policy, policy, False, quota)
    assert len(others["random"].returns) == len(agent.returns) < 40


@pytest.mark.parametrize("span", [np.timedelta64(15, "m"), np.timedelta64("NaT", "s")])
def test_a_span_of_time_can_be_read(span):
    assert Contents(span).values == {"": str(span)}
