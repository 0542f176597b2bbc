"""What the survey finds, what `auto` chooses from it, and the command that repeats its run."""

import contextlib
import json
import shlex
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from awkward_envs import RememberCue
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from tasks import outcome, train
from trajectories import CONTINUOUS, DISCRETE

import upside
from upside.cli.main import run
from upside.core.facts import Facts
from upside.core.protocols import Perception
from upside.envs.source import resolve
from upside.task.probe import steps_for
from upside.task.survey import Survey
from upside.task.task import Task
from upside.training import auto
from upside.training.presets import algorithm_meant, choose

BOX = spaces.Box(-1, 1, (1,))


class Cart(gym.Env):
    """A pushed mass that should stay near 0. Arguments hide its speed, add gusts or pay rarely."""

    def __init__(self, actions="box", speed=True, gusts=0.0, rare=False, picture=None, token=None):
        mixed = spaces.Dict(push=BOX, gear=spaces.Discrete(2))
        self.action_space = {"box": BOX, "discrete": spaces.Discrete(3), "mixed": mixed}[actions]
        self.observation_space = spaces.Box(-np.inf, np.inf, (1 + speed,))
        if picture:
            self.observation_space = spaces.Box(0, 255, picture, np.uint8)
        self.gusts, self.rare, self.picture = gusts, rare, picture

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = self.np_random.normal(size=2), 0
        return self.show(), {}

    def show(self):
        if self.picture:
            return np.zeros(self.picture, np.uint8)
        return self.state[: self.observation_space.shape[0]].astype(np.float32)

    def step(self, action):
        push = action["push"] if isinstance(action, dict) else action
        push = float(push[0]) if np.ndim(push) else push - 1
        gust = self.gusts * self.np_random.normal()
        self.state += 0.2 * np.array([self.state[1], push + gust - self.state[0]])
        self.state, self.steps = 0.98 * self.state, self.steps + 1
        reward = -0.1 * push**2 if self.rare else -abs(self.state[0])
        return self.show(), reward, False, self.steps == 40, {}


@contextlib.contextmanager
def probed(env, algorithm=None, **options):
    options = upside.Options(**options)
    source = resolve(env, options)
    with Task(source, algorithm or Perception(), options, options.delay_rewards) as task:
        task.codec = task.probe(steps_for(50_000))
        yield task, options


def chosen(env, settings=None, step_seconds=None, **options):
    """Return the settled choice, as if a step took this long."""
    with probed(env, **options) as (task, options):
        if step_seconds is not None:
            task.cost = task.cost._replace(wall=step_seconds, processor=step_seconds)
        choice = auto.with_perception(choose("auto", settings or {}, task.source, options), task)
        survey = Survey(task, choice.steps) if auto.needs_survey(choice) else None
        return auto.settled(choice, task, options, survey)


@pytest.mark.parametrize(
    ("arguments", "found"),
    [
        ({}, set()),
        ({"speed": False}, {"the next observation"}),
        ({"gusts": 1.0}, {"noisy"}),
        ({"rare": True}, {"sparse"}),
    ],
)
def test_the_survey_finds_what_is_there_and_no_more(arguments, found):
    with probed(Cart, env_kwargs=arguments) as (task, _):
        before = task.accounts.totals()["probing"]
        survey = Survey(task, 50_000)
        facts = survey.facts(50_000)
        assert task.accounts.totals()["probing"] - before == 1_000
    flags = {name for name in ("noisy", "sparse", "late", "ends_early") if getattr(facts, name)}
    assert flags | {survey.past_predicts} - {None} == found
    assert facts.horizon == 40


def test_a_small_budget_is_not_spent_on_a_survey():
    with probed(Cart) as (task, _):
        before = task.accounts.totals()
        Survey(task, 3_000)
        assert task.accounts.totals() == before


def test_a_vector_environment_is_surveyed_lane_by_lane():
    env = gym.vector.SyncVectorEnv([lambda: Cart(speed=False)] * 3)
    assert chosen(env, steps=50_000).algorithm.memory


def test_memory_is_turned_on_for_a_cue_unless_the_user_says_otherwise():
    choice = chosen(RememberCue, steps=20_000)
    assert choice.algorithm.memory and "predict the reward" in " ".join(choice.reasons)
    assert not chosen(RememberCue, {"memory": "false"}, steps=20_000).algorithm.memory


@pytest.mark.parametrize(
    ("actions", "options", "name"),
    [
        ("box", {"steps": 5_000}, "sac"),
        ("discrete", {"steps": 5_000}, "dqn"),
        ("mixed", {"steps": 5_000}, "ppo"),
        ("box", {"steps": 50_000_000}, "ppo"),
        ("discrete", {"steps": 500_000}, "dqn"),
        ("discrete", {"steps": 500_000, "until": 0}, "ppo"),
        ("discrete", {"step_seconds": 1e-5}, "ppo"),
        ("discrete", {"step_seconds": 1e-2}, "dqn"),
        ("box", {"step_seconds": 1e-5, "seconds": 5}, "ppo"),
        ("box", {"step_seconds": 1e-2, "seconds": 5}, "sac"),
    ],
)
def test_the_algorithm_follows_the_spaces_the_budget_and_the_cost(actions, options, name):
    assert chosen(Cart, env_kwargs={"actions": actions}, **options).algorithm.name == name


def test_timing_picks_the_budget_only_where_none_is_given():
    quick, slow = (chosen(Cart, step_seconds=cost) for cost in (1e-5, 1.0))
    assert (quick.steps, slow.steps) == (100_000, 20_000) and "hours" in slow.reasons[-1]
    quick, slow = (chosen(Cart, step_seconds=cost, steps=500_000, until=0) for cost in (1e-5, 1.0))
    assert quick == slow


def test_large_pictures_are_shrunk_and_stacked_and_a_small_map_is_left_alone():
    large, small = (
        chosen(Cart, env_kwargs={"picture": shape}, steps=1_000).algorithm
        for shape in ((120, 160, 3), (7, 7, 3))
    )
    assert (large.name, large.resize, large.frame_stack) == ("ppo", (40, 53), 2)
    assert (small.name, small.resize, small.frame_stack) == ("ppo", (), 1)


def test_an_id_gets_the_same_as_its_environment_under_another_name():
    named, unnamed = (
        chosen(env, steps=50_000_000) for env in ("Pendulum-v1", lambda: gym.make("Pendulum-v1"))
    )
    assert named == unnamed and named.algorithm.name == "ppo" and named.preset is None


@pytest.mark.parametrize(
    ("settings", "meant"),
    [([], "auto"), (["n_envs", "frame_stack"], "auto"), (["gamma"], "ppo"), (["n_steps"], "ppo")],
)
def test_a_setting_of_ppos_learner_still_means_ppo(settings, meant):
    assert algorithm_meant(None, None, settings) == meant


@pytest.mark.parametrize(
    ("algorithm", "name", "message"),
    [
        ("auto", "n_steps", "auto does not take n_steps.*ppo, dqn, sac"),
        (None, "tau", "Name one that has it: dqn, sac"),
        (None, "gama", "gamma"),
    ],
)
def test_auto_refuses_a_setting_that_has_no_single_meaning(algorithm, name, message):
    with pytest.raises(upside.UsageError, match=message):
        train(Cart, algorithm, settings={name: 1})


@given(
    st.sampled_from([upside.PPO, upside.DQN, upside.SAC]),
    st.integers(1, 10**10),
    st.integers(1, 10**6),
    st.tuples(*[st.booleans()] * 6),
)
def test_suited_settings_are_legal_and_updates_thin_out_as_the_budget_grows(
    kind, budget, horizon, flags
):
    spec = CONTINUOUS if kind is upside.SAC else DISCRETE
    small, large = (
        kind(**kind().suited(Facts(spec, n, horizon, *flags))) for n in (budget, 3 * budget)
    )
    assert 0.9 < small.gamma <= large.gamma < 1
    if kind is upside.PPO:
        assert small.batch_size <= small.n_envs * small.n_steps <= large.n_envs * large.n_steps
    else:
        assert small.updates_per_step >= large.updates_per_step and small.learning_starts < budget


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "flags"),
    [
        (f"{__file__}:Cart", "--steps 4000 --seed 3 --env-kwargs actions=mixed speed=False"),
        (f"{__file__}:Cart", "--steps 300 --env-kwargs rare=True"),
        ("Pendulum-v1", "--steps 50000000 --until -3000"),  # ppo, which has a preset there
    ],
)
def test_the_printed_command_is_recorded_and_repeats_the_run(env, flags, capsys):
    assert not run(["train", env, *flags.split(), "--eval-episodes", "4", "--out", "auto"])
    record = json.loads(Path("auto/run.json").read_text())
    said = capsys.readouterr().err
    assert record["auto"]["reasons"] in said and record["auto"]["command"] in said
    assert not run([*shlex.split(record["auto"]["command"])[1:], "--out", "named"])
    again = json.loads(Path("named/run.json").read_text())
    assert again["settings"] == record["settings"] and again["auto"] is None
    assert outcome("named") == outcome("auto")


@pytest.mark.slow
def test_auto_goes_on_with_the_algorithm_of_a_run_to_start_from():
    train(Cart, "a2c", steps=1, out="first")
    assert train(Cart, "auto", steps=1, start_from="first").algorithm.name == "a2c"


@pytest.mark.slow
def test_a_new_seed_of_a_study_gets_the_settings_of_its_earlier_runs():
    options = {"steps": 100, "eval_episodes": 2, "progress": False, "report": False, "out": "study"}
    upside.compare(Cart, "ppo", seeds=1, **options)
    first = Path("study/ppo/seed-0/run.json")
    first.write_text(first.read_text().replace('"clip_range": 0.2', '"clip_range": 0.3'))
    upside.compare(Cart, "ppo", seeds=2, **options)
    assert upside.load("study/ppo/seed-1").algorithm.clip_range == 0.3


def test_the_command_holds_no_secret():
    with probed(Cart, env_kwargs={"token": "hunter2"}, steps=100) as (task, options):
        command = auto.explicit_command(choose("ppo", {}, task.source, options), task, options)
    assert "token=" in command and "hunter2" not in command


@pytest.mark.slow
def test_a_study_settles_auto_once_and_goes_on_from_its_record():
    options = {"steps": 600, "seeds": 2, "eval_episodes": 4, "progress": False, "out": "study"}
    upside.compare(Cart, "auto", env_kwargs={"actions": "discrete"}, report=False, **options)
    assert json.loads(Path("study/study.json").read_text())["entries"]["auto"]["algorithm"] == "dqn"
    assert list(upside.resume_study("study", Cart, progress=False).scores) == ["auto"]
