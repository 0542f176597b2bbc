"""Comparing, tuning and reporting."""

import csv
import itertools
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pytest
from tasks import Collect, Constant, interrupt, outcome, resume, train

import upside
from upside import algorithms
from upside.cli.main import run
from upside.core.codec import Codec
from upside.core.options import Options
from upside.envs.source import Source
from upside.study.entrants import entrants, one_from_each_family
from upside.study.plan import run_folder
from upside.study.spaces import SPACES
from upside.training import loop, trainer
from upside.training.presets import choose

SLY = "=<b>$x$</b>"


class Unlucky(Collect):
    """Fails in the training episodes of seed 1 while a file says so, and has a sly metric."""

    def reset(self, *, seed=None, options=None):
        if os.path.exists("fail") and 2**29 < seed < 2**30:
            os._exit(3)
        return super().reset(seed=seed)

    def step(self, action):
        *rest, info = super().step(action)
        return *rest, info | {SLY: 1}


@pytest.mark.slow
def test_a_study_survives_a_failure_goes_on_and_reports(capfd):
    env, entries = (
        "test_studies:Unlucky",
        {"a2c": "a2c", SLY: "a2c:learning_rate=1e-9:deterministic=false"},
    )
    options = {"seeds": 2, "steps": 4000, "eval_episodes": 16, "out": "study", "progress": False}
    Path("fail").touch()
    study = upside.compare(env, entries, report=False, **options)
    assert (
        len(study.problems) == 2 and "seed 1" in study.problems[0] and "code 3" in study.problems[0]
    )
    assert study.scores["a2c"].tolist() == [8] and study.winner is None

    Path("fail").unlink()
    finished = Path("study/a2c/seed-0/result.json").stat().st_mtime_ns
    assert run(["resume", "study", "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert (result["winner"], result["problems"]) == ("a2c", [])
    assert result["probability_of_improvement"]["a2c"] == {SLY: 1}
    assert Path("study/a2c/seed-0/result.json").stat().st_mtime_ns == finished
    train(env, "a2c", steps=4000, seed=1, out="alone")
    assert outcome("alone") == outcome(run_folder(Path("study"), "a2c", 1))

    page = Path("study/report.html").read_text()
    assert "a2c wins" in page and "<b>" not in page and "&lt;b&gt;" in page
    assert (
        page.count("data:image/png") == 3
        and page.count("data:video/mp4") == 2
        and "http" not in page.partition("<title>")[2][:2000]
    )
    rows = list(csv.DictReader(Path("study/results.csv").read_text().splitlines()))
    assert [(row["entry"], row["seed"]) for row in rows][1:3] == [("a2c", "1"), (f"'{SLY}", "0")]
    with pytest.raises(upside.UsageError, match="another study, with other options"):
        upside.compare(env, entries, **options | {"steps": 5})


@pytest.mark.slow
def test_an_unfinished_run_has_a_report():
    interrupt("tasks:Counter", "a2c", at=500, steps=4000, out="run")
    assert "it has not finished" in upside.write_report("run").read_text()


@pytest.mark.slow
def test_a_budget_in_seconds_is_used_up_and_then_ends_the_run(monkeypatch):
    """The clock is the environment's, so that neither compiling nor load can pass for training."""

    class Timed(Constant):
        seconds = 0.0

        def step(self, action):
            Timed.seconds += 0.001
            return super().step(action)

    readings = itertools.count()
    clock = SimpleNamespace(perf_counter=lambda: Timed.seconds + 1e-9 * next(readings))
    monkeypatch.setattr(trainer, "time", clock)
    monkeypatch.setattr(loop, "_SLICE", 0.002)
    train(Timed, "a2c", seconds=3, workers=0, out="timed")
    rows = outcome("timed")[0]
    assert 2700 <= rows[-1]["steps"] <= 3700


def test_entries_are_read_from_text_and_chosen_by_the_spaces():
    Path("own.py").write_text("import upside\nclass Mine(upside.PPO): pass")
    text = "ppo, dqn:net_arch=8,8:gamma=0.9,own.py:Mine:gamma=0.5,A2C(n-steps=4, gamma=0.5)"
    labels, kinds, changes = zip(*entrants([text, upside.ES(n_delta=4)]), strict=True)
    assert [kind.__name__ for kind in kinds] == ["PPO", "DQN", "Mine", "A2C", "ES"]
    assert (labels[2], labels[4]) == ("Mine:gamma=0.5", "es:n_delta=4")
    assert changes[:4] == (
        {},
        {"net_arch": "8,8", "gamma": "0.9"},
        {"gamma": "0.5"},
        {"n_steps": "4", "gamma": "0.5"},
    )
    with pytest.raises(upside.UsageError, match="ppo:name=value"):
        entrants("ppo:gamma")
    env = Constant(continuous=True)
    fitting = one_from_each_family(Codec(env.observation_space, env.action_space).spec)
    assert [each.label for each in fitting] == ["ppo", "sac", "udrl-advantage", "es"]


@pytest.mark.parametrize("name", algorithms.CLASS_NAMES)
def test_every_value_of_a_search_space_is_legal(name):
    for setting, values in SPACES[name].items():
        assert len({algorithms.named(name)(**{setting: value}) for value in values}) == len(values)


@pytest.mark.slow
def test_tuning_goes_on_where_it_stopped_and_writes_a_preset(monkeypatch):
    monkeypatch.setitem(SPACES["a2c"], "learning_rate", (1e-3, 3e-2))  # the default is too low
    fixed = {
        "gamma": 0.9,
        "gae_lambda": 1.0,
        "n_steps": 8,
        "ent_coef": 0.01,
        "deterministic": False,
    }
    options = {"settings": fixed, "steps": 1500, "seeds": 2, "eval_episodes": 16, "out": "tuned"}
    result = upside.tune("tasks:Collect", "a2c", trials=3, progress=False, **options)
    assert len(result.trials) == 3 and result.trials[0]["settings"] == {"learning_rate": 1e-3}
    assert result.improved and result.settings["learning_rate"] > 1e-3
    assert upside.resume_study("tuned", progress=False).trials == result.trials
    chosen = choose(None, {}, Source("", None), Options(preset="tuned/preset.toml"))
    assert chosen[:2] == (upside.A2C(**fixed, learning_rate=result.settings["learning_rate"]), 1500)


def test_a_preset_file_as_people_write_it():
    def read(text, algorithm=None):
        Path("preset.toml").write_text(text, "utf-8", newline="")
        return choose(algorithm, {"tau": 0.5}, Source("", None), Options(preset="preset.toml"))[:2]

    expected = upside.DQN(gamma=0.9, net_arch=[8, 8], tau=0.5), 1000
    assert read('algorithm = "dqn"\nsteps = 1000\ngamma = 0.9\nnet_arch = [8, 8]') == expected
    assert (
        read('\ufeff# mine\r\n[DQN]\r\nSteps = 1e3\r\nGamma = "0.9"\r\nnet-arch = "8,8"\r\n')
        == expected
    )
    for text, message in [
        ("gamma = 0,9", "line 1"),
        ("gama = 1", "'gamma'"),
        ("[ppo]", "for ppo"),
        ("", "no settings"),
    ]:
        with pytest.raises(upside.UsageError, match=message):
            read(text, "dqn")


@pytest.mark.slow
def test_on_a_ray_cluster_a_seed_is_the_same_and_a_lost_node_loses_nothing():
    """The cluster runs in a network namespace that has only loopback."""
    isolated = [
        "unshare",
        "--map-root-user",
        "--net",
        "--pid",
        "--fork",
        "--mount-proc",
        "--kill-child",
    ]
    if subprocess.run(["sh", "-c", " ".join([*isolated, "ip link set lo up"])]).returncode:
        pytest.skip("no network namespace can be made here")
    script = Path(__file__).with_name("on_a_cluster.py")
    done = subprocess.run(
        [*isolated, sys.executable, script], capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr[-3000:]
    for seed in (0, 1):
        train("tasks:Collect", "a2c", steps=2000, seed=seed, out=f"here-{seed}")
        assert outcome(f"study/a2c/seed-{seed}") == outcome(f"here-{seed}")
    assert outcome("lanes") == outcome("here-0")
    with warnings.catch_warnings(action="error", category=upside.UpsideWarning):
        assert upside.evaluate("study/a2c/seed-0", episodes=2).lengths.tolist() == [8, 8]
    resume("study/a2c/seed-1", steps=2200)
    assert outcome("study/a2c/seed-1")[0][-1]["steps"] >= 2200


@pytest.mark.slow
def test_entries_get_equal_environment_steps_of_an_id_that_only_this_process_knows():
    gym.register("OnlyHere-v0", Collect)
    entries = {"plain": "a2c", "held": "a2c:action_repeat=2"}
    study = upside.compare(
        "OnlyHere-v0", entries, steps=512, seeds=1, eval_episodes=2, report=False
    )
    assert [entry.typical("steps") for entry in study.entries] == [512, 256]
