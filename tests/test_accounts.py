"""Every step is counted, long episodes are followed, and neither time nor offsets bend a result."""

import io
import itertools
import time
import types

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from odd_envs import Season, Sorter, sort_well
from tasks import Constant, finish, host_loop, interrupt, outcome, resume, train

import upside
from upside.core.codec import Codec, RewardScale
from upside.core.experience import TimeStep, Trajectory
from upside.envs import lane
from upside.evaluation.scoring import Quota
from upside.evaluation.selection import Selector
from upside.training.offset import OffsetGuard

DQN = {"learning_starts": 32, "buffer_size": 500, "batch_size": 8}


def metered(kind=Sorter):
    """Return a subclass, and a function that says how many steps all its copies have taken."""
    log = io.StringIO()

    class Metered(kind):
        def step(self, action):
            log.write(".")
            return super().step(action)

    return Metered, log.tell


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("ppo", {"baseline": sort_well, "until": 99}),
        ("ppo", {"settings": {"action_repeat": 2, "candidates": 4}}),
        ("es", {}),
    ],
)
def test_every_step_is_reported_and_selection_takes_at_most_a_tenth(algorithm, options):
    env, taken = metered()
    verdict = train(env, algorithm, steps=6_000, workers=0, **options).verdict
    steps, repeat = verdict.simulator_steps, options.get("settings", {}).get("action_repeat", 1)
    assert sum(steps.values()) == taken() and steps["training"] >= 6_000 * repeat
    assert steps["selection"] <= 600 * repeat and bool(steps["until"]) == ("until" in options)
    assert verdict.to_json()["simulator_steps"] == steps


@pytest.mark.slow
def test_the_idle_lanes_of_a_vector_environment_count_too():
    env, taken = metered()
    vector = gym.vector.SyncVectorEnv([env] * 5)
    steps = train(vector, "a2c", steps=1_000, settings={"candidates": 3}).verdict.simulator_steps
    assert sum(steps.values()) == taken() and steps["selection"] <= 100


def test_the_accounts_outlast_a_resume():
    env, taken = metered()
    interrupt(env, "ppo", at=2_000, steps=6_000, workers=0, out="run")
    steps = resume("run", env, workers=0).verdict.simulator_steps
    assert sum(steps.values()) == taken() and steps["replaying"] > 0


@pytest.mark.slow
def test_the_steps_of_workers_count():
    alone, spread = (train(Sorter, steps=4_000, workers=n).verdict.simulator_steps for n in (0, 2))
    assert spread.pop("probing") > alone.pop("probing") and spread == alone


@pytest.mark.slow
def test_a_slow_machine_gives_the_same_run(monkeypatch):
    options = {"steps": 6_000, "settings": {"candidates": 4}, "eval_episodes": None, "workers": 0}
    train(Sorter, out="fast", **options)
    ticks = itertools.count()
    monkeypatch.setattr(time, "perf_counter", lambda: next(ticks) * 0.05)
    train(Sorter, out="slow", **options)
    assert outcome("slow") == outcome("fast")


@pytest.mark.slow
def test_long_episodes_are_scored_fewer_times():
    assert Quota.of(None, 1_000_000, any_ended=True) == (100, 5, 250_000)
    assert Quota.of(None, 100, any_ended=False) == (100, 2, 1_000)
    assert Quota.of(7, 100, any_ended=True) == (7, 7, 0)
    agent = train(lambda: Constant(length=200), steps=4_000, eval_episodes=None)
    assert len(agent.verdict.agent.returns) == 20


def selector(budget, play):
    codec = Codec(spaces.Discrete(2), spaces.Discrete(2), limit=100)
    task = types.SimpleNamespace(codec=codec, fixed_lanes=None)
    return Selector(types.SimpleNamespace(play=play, task=task, is_compiled=False), 0, budget, 100)


@pytest.mark.parametrize(("budget", "winner"), [(1_000, 50), (4_000, 30), (10**6, 40)])
def test_the_best_candidate_that_can_be_afforded_wins(budget, winner):
    played = []

    def play(mean, seeds, sampling, limit):
        played.extend(seeds)
        return upside.Evaluation(mean + np.sin(seeds), np.full(len(seeds), limit))

    candidates = {50: 0.0, 30: 2.0, 20: 3.0, 40: 3.0, 10: 1.0}
    assert selector(budget, play).best(candidates, False, share=1) == winner
    assert 100 * len(played) <= budget / 10


class Fork(Constant):
    """The right turn alternates, unseen. One that always takes the same turn gets nowhere."""

    def step(self, action):
        self.steps += action == self.steps % 2
        return np.ones(1, np.float32), -1.0, self.steps == 4, False, {}


def test_whether_to_sample_is_decided_before_the_final_episodes():
    options = {"steps": 6_000, "max_episode_steps": 50}
    agents = [train(Fork, eval_episodes=count, **options) for count in (2, 60)]
    assert [agent.deterministic for agent in agents] == [False, False]
    assert agents[1].verdict.agent.mean > -15


@pytest.mark.slow
def test_an_episode_is_followed_to_its_own_end():
    agent = train(Sorter, steps=1)
    result = upside.evaluate(agent, Season, episodes=2, workers=0)
    assert result.returns.tolist() == [-900] * 2 and not result.cut
    assert upside.record(Season, sort_well, "logs", episodes=1).lengths.tolist() == [11_000]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["reinforce", "udrl", "udrl-advantage"])
def test_whole_long_episodes_reach_the_learner(algorithm):
    settings = {"n_episodes": 2, "n_envs": 2, "net_arch": 8}
    agent = train(Season, algorithm, steps=1, settings=settings, eval_episodes=2, out="run")
    assert outcome("run")[0][0]["return"] == agent.verdict.agent.mean == -900


@pytest.fixture
def short_patience(monkeypatch):
    monkeypatch.setattr("upside.core.codec.ENDLESS", 300)
    monkeypatch.setattr(lane, "ENDLESS", 300)


def test_an_endless_episode_is_cut_and_every_score_says_so(short_patience):
    def endless():
        return Season(rounds=-1)

    agent = train(endless, steps=1, eval_episodes=None)
    assert "did not end, and were cut at 300 steps" in " ".join(agent.verdict.remarks)
    with pytest.warns(upside.UpsideWarning, match="2 of 2 episodes did not end"):
        upside.evaluate(agent, endless, episodes=2)
    with pytest.warns(upside.UpsideWarning, match="1 of 1 episodes did not end"):
        upside.record(endless, agent, "logs", episodes=1)
    assert not upside.evaluate(agent, endless, episodes=2, max_episode_steps=9).cut


def test_patience_grows_to_ten_times_the_longest_episode_that_ended(short_patience):
    class Lengthening(Season):
        def reset(self, *, seed=None, options=None):
            self.rounds *= 8
            return super().reset(seed=seed)

    result = upside.evaluate(train(Sorter, steps=1), lambda: Lengthening(3), episodes=3)
    assert result.lengths.tolist() == [24, 192, 1536] and not result.cut


class CompiledSeason:
    observation_space, action_space = Sorter.observation_space, Sorter.action_space

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, state, action, key):
        over = state + 1 == 11_000
        return state + 1, upside.Outcome(jnp.zeros(1), -900.0 * over, over)


@pytest.mark.slow
def test_a_compiled_episode_is_followed_to_its_end_in_training_and_scoring():
    agent = train(CompiledSeason(), "reinforce", steps=1, settings={"net_arch": 8}, out="run")
    assert outcome("run")[0][0]["return"] == agent.verdict.agent.mean == -900


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_an_episode_that_is_cut_behind_a_vector_wrapper_starts_afresh(mode):
    class Odometer(Constant):
        def step(self, action):
            seen, _, *rest = super().step(action)
            return seen, float(self.steps), *rest

    vector = gym.vector.SyncVectorEnv([lambda: Odometer(length=50)] * 2, autoreset_mode=mode)
    agent = train(gym.vector.VectorWrapper(vector), "a2c", steps=100, max_episode_steps=3)
    assert agent.verdict.agent.returns.tolist() == [6] * 16


class Ladder(gym.Env):
    """Pays 1 at the top, which every climb reaches in the end."""

    observation_space, action_space = spaces.Discrete(6), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.rung = 0
        return 0, {}

    def step(self, action):
        self.rung = max(self.rung + (1 if action == self.rung % 2 else -1), 0)
        return self.rung, float(self.rung == 5), self.rung == 5, False, {}


@pytest.mark.slow
def test_the_same_return_sooner_counts_as_learning():
    verdict = train(Ladder, steps=8_000, eval_episodes=40, max_episode_steps=1_000).verdict
    assert verdict.learned and "but sooner: in 5 steps" in verdict.remarks[1]


class Maze(gym.Env):
    """Each step costs about 1. Random play never finds the exit, which is five right turns away."""

    observation_space, action_space = spaces.Discrete(6), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return 0, {}

    def step(self, action):
        self.place = self.place + 1 if action == 1 else 0
        return self.place, -1 - self.np_random.random() / 50, self.place == 5, False, {}


@pytest.mark.slow
def test_the_cost_of_a_step_is_put_back_once_episodes_end_at_different_times():
    explorer = upside.DQN(**DQN, noise_hold=16, hold_fraction=1, exploration_final_eps=1)
    with host_loop(Maze, explorer, steps=3_000, max_episode_steps=20) as loop:
        assert loop.codec.rewards.offset == pytest.approx(-1.01, abs=0.01)
        slots = finish(loop).replay.slots
    assert float(loop.position.guard.owed) == pytest.approx(-1.01, abs=0.01)
    assert np.asarray(slots.reward)[np.asarray(slots.acted)] == pytest.approx(-1.01, abs=0.011)


@pytest.mark.parametrize(
    ("elapsed", "terminated", "owed"),
    [([1, 2, 3], "..T", 0), ([1, 2, 3], "...", 0), ([3, 2, 1], "TT.", 5), ([3, 3, 1], "T..", 5)],
)
def test_an_offset_is_owed_only_if_an_episode_passes_where_another_terminates(
    elapsed, terminated, owed
):
    after = TimeStep(None, (), None, None, np.array(elapsed))
    flags = np.array([flag == "T" for flag in terminated])
    steps = Trajectory(None, None, None, np.zeros(3), flags, None, np.ones(3, bool), after)
    guard = OffsetGuard.of(RewardScale(offset=10.0, unit=2.0))
    assert guard(upside.PPO(), None, steps)[2].reward.tolist() == [owed] * 3


class CompiledWage:
    observation_space, action_space, max_episode_steps = (
        spaces.Box(-1, 1, (1,)),
        spaces.Discrete(2),
        4,
    )

    def reset(self, key):
        return (lean := jax.random.uniform(key, (1,), minval=-1)), lean

    def step(self, lean, action, key):
        reward = 1e-20 * (5_000 + ((lean[0] > 0) == action))
        following, _ = self.reset(key)
        return following, upside.Outcome(following, reward, False)


@pytest.mark.slow
def test_a_compiled_environment_gets_the_same_scaling():
    agent = train(CompiledWage(), steps=20_000, eval_episodes=100)
    assert agent.verdict.agent.mean / 1e-20 - 20_000 > 3.5


@pytest.mark.parametrize("fails_after", [5_000, 6_800])
def test_an_exception_carries_the_agent(fails_after):
    env, taken = metered()

    class Failing(env):
        def step(self, action):
            if taken() > fails_after:
                raise ConnectionError("the simulator is gone")
            return super().step(action)

    with pytest.raises(upside.EnvironmentFault) as failure:
        train(Failing, steps=6_000, workers=0, eval_episodes=100)
    assert upside.evaluate(failure.value.agent, Sorter).mean > 2.5
