"""Each run of a study meets the caller's environment and algorithm, on any number of cores."""

import importlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
from tasks import Collect, Constant, outcome, train

import upside
from upside.cli.main import run
from upside.study import executors
from upside.study.plan import run_folder

SMALL = {"steps": 128, "eval_episodes": 2, "out": "study", "report": False, "progress": False}
FLAGS = ["--steps", "256", "--eval-episodes", "4", "--json"]
SIMULATOR = """
import glob, os
from tasks import Constant

BONUS, STATE = 0, {}

class Paying(Constant):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(BONUS), *rest

class Wearing(Paying):
    '''Its module changes only once a run is under way, where no probe sees it.'''
    def step(self, action):
        global BONUS
        begun, ended = (glob.glob(f"study/*/*/{name}.*") for name in ("metrics", "result"))
        if len(begun) > len(ended) and not STATE:
            STATE["worn"], BONUS = True, BONUS + 1
        return super().step(action)

class Sharing(Constant):
    def reset(self, *, seed=None, options=None):
        STATE["steps"] = 0
        return super().reset()

    def step(self, action):
        STATE["steps"] += 1
        return super().step(action)[0], float(action), STATE["steps"] >= 5, False, {}

class Licensed(Constant):
    def __init__(self):
        super().__init__()
        open("licence", "x").close()

    def close(self):
        os.remove("licence")
"""
OWN = """
from __future__ import annotations
import dataclasses
from typing import ClassVar
import upside

@dataclasses.dataclass(frozen=True, kw_only=True)
class Idle(upside.A2C):
    default_steps: ClassVar[int] = 256
    mark: float = 1.0

    def learn(self, state, experience, clock, key):
        return state, {"mark": clock.steps * 0 + self.mark}
"""


@pytest.fixture
def simulator(monkeypatch):
    Path("simulator.py").write_text(SIMULATOR)
    monkeypatch.syspath_prepend(os.getcwd())
    yield importlib.import_module("simulator")
    sys.modules.pop("simulator", None)


def marks(folder):
    return {value for row in outcome(folder)[0] for key, value in row.items() if "mark" in key}


@pytest.mark.slow
def test_every_run_gets_the_callers_module_and_not_that_of_the_run_before(simulator, monkeypatch):
    monkeypatch.setattr(executors, "cores", lambda: 1)
    simulator.BONUS = 1000
    study = upside.compare(simulator.Wearing, "a2c", seeds=2, **SMALL)
    assert study.scores["a2c"].tolist() == [5005, 5005] and simulator.BONUS == 1000
    simulator.BONUS = 1
    with pytest.raises(upside.UsageError, match="holds runs of another task"):
        upside.compare(simulator.Wearing, "a2c", seeds=2, **SMALL)


@pytest.mark.slow
def test_copies_that_share_state_keep_their_lanes_on_one_core(simulator, monkeypatch):
    monkeypatch.setattr(executors, "cores", lambda: 1)
    upside.compare(simulator.Sharing, "a2c:n_envs=2", seeds=1, **SMALL)
    train(simulator.Sharing, "a2c", settings={"n_envs": 2}, steps=128, eval_episodes=2, out="alone")
    assert outcome(run_folder(Path("study"), "a2c:n_envs=2", 0)) == outcome("alone")


@pytest.mark.slow
def test_with_one_licence_the_runs_take_turns(simulator, monkeypatch, capfd):
    monkeypatch.setattr(executors, "cores", lambda: 4)
    study = upside.compare(simulator.Licensed, "a2c", seeds=2, **SMALL | {"progress": True})
    assert study.scores["a2c"].tolist() == [5, 5] and not Path("licence").exists()
    said = "".join(capfd.readouterr())
    assert "1 at a time" in said and "stay in this one" not in said


class Homesick(Constant):
    """Pays only in the process whose id a file holds."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(Path("home").read_text() == str(os.getpid())), *rest


@pytest.mark.slow
@pytest.mark.parametrize("reason", ["cannot be sent", "behaves otherwise"])
def test_what_another_process_cannot_be_given_runs_in_this_one(reason, capfd):
    Path("home").write_text(str(os.getpid()))
    lock = threading.Lock()
    env = Homesick if reason == "behaves otherwise" else lambda: lock and Constant()
    study = upside.compare(env, "a2c", seeds=2, **SMALL | {"progress": True})
    assert study.scores["a2c"].tolist() == [5, 5] and reason in "".join(capfd.readouterr())


@pytest.mark.slow
def test_a_vector_environment_goes_to_other_processes(capfd):
    vector = gym.vector.SyncVectorEnv([Collect] * 2)
    study = upside.compare(vector, "a2c", seeds=1, **SMALL | {"progress": True})
    assert not study.problems and "stay in this one" not in "".join(capfd.readouterr())


@pytest.mark.slow
def test_ctrl_c_saves_the_runs_and_ends_their_processes():
    command = ["train", "tasks:Collect", "--algo", "a2c", "--seeds", "3", "--steps", "2e6"]
    with subprocess.Popen(
        [sys.executable, "-m", "upside", *command, "--out", "study"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        while process.poll() is None and not any(
            log.stat().st_size for log in Path().glob("study/a2c/seed-0/metrics.jsonl")
        ):
            time.sleep(0.1)
        workers = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and "upside resume study" in said
    assert workers and not any(worker.is_running() for worker in workers)
    assert Path("study/a2c/seed-0/checkpoint.safetensors").exists()
    assert not list(Path().glob("study/*/*/failure.txt"))


def test_an_instance_that_wears_and_cannot_be_copied_is_refused():
    class Rig(Constant):
        def step(self, action):
            self.wear += 1
            observation, _, *rest = super().step(action)
            return observation, -float(self.wear), *rest

    rig = Rig()
    rig.wear, rig.lock = 0, threading.Lock()
    with pytest.raises(upside.UsageError, match=r"would inherit self\.wear from the one before"):
        upside.compare(rig, "a2c", **SMALL)


@pytest.mark.slow
def test_a_run_fails_if_a_data_file_changes_during_the_study(monkeypatch):
    class Rated(Constant):
        def __init__(self):
            super().__init__(9 if Path("study/a2c/seed-0/result.json").exists() else 5)

    monkeypatch.setattr(executors, "cores", lambda: 1)
    study = upside.compare(Rated, "a2c", seeds=2, **SMALL)
    assert study.scores["a2c"].tolist() == [5] and "behaves otherwise" in study.problems[0]
    assert not Path("study/a2c/seed-1/run.json").exists()


@pytest.mark.slow
def test_a_subclass_is_run_and_not_its_parent():
    class Idle(upside.A2C):
        def learn(self, state, experience, clock, key):
            return state, {"mark": clock.steps * 0 + 7.0}

    upside.compare(Collect, {"idle": Idle()}, seeds=1, **SMALL)
    assert marks("study/idle/seed-0") == {7}
    with pytest.raises(upside.UsageError, match="entry named idle, for Idle"):
        upside.compare(Collect, {"idle": upside.A2C()}, seeds=1, **SMALL)
    with pytest.raises(upside.UsageError, match="algorithm=Idle"):
        upside.resume_study("study", Collect)


@pytest.mark.slow
def test_an_algorithm_in_a_file_is_compared_resumed_and_reported(capfd):
    Path("own.py").write_text(OWN)
    command = ["tasks:Collect", "--algo", "own.py:Idle", "--set", "mark=3", "--out", "study"]
    assert run(["train", *command, "--seeds", "1", *FLAGS]) == 0
    (folder,) = json.loads(capfd.readouterr().out)["entries"]["Idle"]["runs"]
    assert marks(folder) == {3} and "own.py" not in Path("study/study.json").read_text()

    first = outcome(folder)
    Path(folder, "result.json").unlink()
    assert run(["resume", "study"]) == 2 and "--algo file.py:Idle" in capfd.readouterr().err
    assert run(["resume", "study", "--algo", "own.py:Idle"]) == 0 and outcome(folder) == first
    assert "data:video/mp4" in Path("study/report.html").read_text()
    assert "data:video/mp4" not in upside.write_report("study").read_text()
    assert run(["report", "study", "--algo", "own.py:Idle"]) == 0
    assert "data:video/mp4" in Path("study/report.html").read_text()
    assert run(["evaluate", folder, "--algo", "own.py:Idle", "--episodes", "2"]) == 0
    assert "warning" not in capfd.readouterr().err

    Path("own.py").write_text(OWN.replace("* 0", "* 1"))
    assert run(["resume", "study", "--algo", "own.py:Idle"]) == 2
    assert "the code of Idle has changed" in capfd.readouterr().err


@pytest.mark.slow
def test_a_script_with_its_own_classes_can_be_run_twice():
    Path("script.py").write_text(
        f"{OWN}\n{SIMULATOR}\nBONUS = 3\n"
        f"options = {SMALL | {'progress': True}}\n"
        "study = upside.compare(Paying, {'idle': Idle(mark=2)}, seeds=1, **options)\n"
        "assert study.scores['idle'][0] == 15\n"
    )
    path = {"PYTHONPATH": os.pathsep.join(sys.path)}
    for runs in (1, 0):
        done = subprocess.run(
            [sys.executable, "script.py"], env=os.environ | path, capture_output=True, text=True
        )
        said = done.stdout + done.stderr
        assert done.returncode == 0 and "stay in this one" not in said, said
        assert said.count("idle, seed 0") == runs
    assert marks("study/idle/seed-0") == {2}


@pytest.mark.slow
def test_tuning_runs_a_subclass():
    Path("own.py").write_text(OWN)
    options = {"trials": 1, "seeds": 2, "eval_episodes": 2, "out": "tuned", "progress": False}
    result = upside.tune("tasks:Collect", "own.py:Idle", **options)
    assert marks("tuned/confirmation/defaults/seed-0") == {1}
    assert "--algo file.py:Idle" in result.preset.read_text()
    with pytest.raises(upside.UsageError, match="algorithm=Idle"):
        upside.resume_study("tuned")
    assert upside.resume_study("tuned", algorithm="own.py:Idle").trials == result.trials


@pytest.mark.slow
def test_seeds_start_from_a_run(capfd):
    train("tasks:Collect", "a2c", settings={"net_arch": 8}, steps=256, out="first")
    assert run(["train", "--from", "first", "--seeds", "1", "--out", "study", *FLAGS]) == 0
    train(None, None, start_from="first", steps=256, eval_episodes=4, out="alone")
    assert outcome("study/a2c/seed-0") == outcome("alone")
    for entry, message in [("ppo", "trained by a2c"), ("a2c:net_arch=4", "another net_arch")]:
        with pytest.raises(upside.UsageError, match=message):
            upside.compare("tasks:Collect", entry, start_from="first", **SMALL | {"out": "other"})
    assert not Path("other").exists()
