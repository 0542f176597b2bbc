"""A task is the same however it is named or configured, and another once what it reads changes."""

import dataclasses
import functools
import importlib
import json
import os
import subprocess
import sys
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from odd_envs import SOURCE, Sorter
from tasks import Constant, resume, train

import upside
from upside.core.options import EnvOptions
from upside.core.protocols import Perception
from upside.core.secrets import redacted
from upside.envs.loading import load_object
from upside.envs.source import resolve
from upside.report.views import View
from upside.task.record import Changes, record_of, with_recorded_arguments
from upside.task.task import Task
from upside.training.launch import training

TILL = "till.py:Till"


def probed(env, **options):
    options = EnvOptions(**options)
    with Task(resolve(env, options), Perception(), options) as task:
        task.probe(48)
        return task


def recorded(env, **options):
    return json.loads(json.dumps(record_of(probed(env, **options), Path("run"))))


def change(record, env, **options):
    return Changes.of(probed(env, **options), record).in_words("it")


def till(top="", opening="pass", stepping="pass"):
    """Write the till with more code at its top, in its constructor and in its step."""
    own = f"""
{top}
Plain = Till
class Till(Plain):
    def __init__(self, price=1, config=None):
        super().__init__(price)
        {opening}
    def step(self, action):
        {stepping}
        return super().step(action)
"""
    Path("till.py").write_text(SOURCE + own)


def test_every_spelling_is_the_same_task(monkeypatch):
    till()
    record, kind = recorded(TILL, env_kwargs={"price": 2}), load_object(TILL)
    monkeypatch.setitem(gym.registry, "Till-v0", gym.envs.registration.EnvSpec("Till-v0", kind))
    for env in ("till:Till", kind, "Till-v0"):
        assert change(record, env, env_kwargs={"price": 2}) is None
    for env in (functools.partial(kind, 2), functools.partial(kind, price=2), kind(2)):
        assert change(record, env) is None
    assert change(record, kind, env_kwargs={"price": np.int64(2), "config": None}) is None
    assert change(recorded(kind, env_kwargs={"price": 1}), kind) is None
    assert "price was 2 and is 3" in change(record, functools.partial(kind, 3))


SCRIPT = """
import argparse, datetime, json, logging, os, sys, tempfile, time, uuid
from pathlib import Path
from upside.core.options import EnvOptions
from upside.core.protocols import Perception
from upside.envs.source import resolve
from upside.task.record import record_of
from upside.task.task import Task

STARTED, LOG, HERE = time.time(), logging.getLogger(), Path(__file__).resolve().parent
STAMP = f"{datetime.datetime.now():%S%f}-{os.getpid()}"
NAME, NOISE, OUT = "till-" + STAMP, np.random.default_rng(), os.path.abspath("out.txt")
FLAGS = argparse.Namespace(fee=0, command=sys.argv[1:])
"""
RECORDING = """
if __name__ == "__main__":
    with Task(resolve(Till, EnvOptions()), Perception(), EnvOptions()) as task:
        task.probe(48)
        print(json.dumps(record_of(task, Path("run"))))
"""


@pytest.mark.slow
def test_a_script_is_the_same_task_in_another_process_and_by_its_file():
    till("import numpy as np" + SCRIPT, "STARTED, LOG, HERE, NAME, NOISE, OUT, FLAGS.fee")
    Path("till.py").write_text(Path("till.py").read_text() + RECORDING)
    Path("elsewhere").mkdir()
    command = [sys.executable, os.path.abspath("till.py"), "--resume"]
    record = json.loads(subprocess.check_output(command, cwd="elsewhere"))
    assert change(record, TILL) is None


def test_what_an_environment_keeps_in_its_module_is_no_change():
    stepping = "self.n = getattr(self, 'n', 0) + 1; self.n > 500 and HISTORY.append(self.n)"
    till("HISTORY = []", stepping=stepping)
    record = recorded(TILL)
    sys.modules["till"].HISTORY.append(501)
    assert change(record, TILL) is None


def test_a_helper_that_is_imported_late_counts_once_it_is_edited():
    Path("late.py").write_text("TAX = 0")
    till(opening="import late; late.TAX")
    record = recorded(TILL)
    assert change(record, TILL) is None
    Path("late.py").write_text("TAX = 0.5")
    assert "late.py has changed" in change(record, TILL)


@pytest.mark.parametrize("helper", ["early", "late"])
def test_an_edited_helper_is_played_whoever_imported_it(helper, monkeypatch):
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path(f"{helper}_fees.py").write_text("TAX = 0")
    top = f"import {helper}_fees" if helper == "early" else ""
    if top:
        importlib.import_module("early_fees")
    till(top, f"import {helper}_fees; self.price += {helper}_fees.TAX")
    record = recorded(TILL)
    Path(f"{helper}_fees.py").write_text("TAX = 10")
    assert "behaves otherwise" in change(record, TILL)


@pytest.mark.parametrize("place", ["top", "opening"])
def test_an_edited_data_file_is_noticed_and_a_log_is_not(place):
    Path("prices.csv").write_text("1\n2\n")
    lines = {"top": "import numpy as np", "opening": "pass"}
    lines[place] += "; PRICES = np.loadtxt('prices.csv')"
    logging = "Path('log').touch(); Path('log').write_text(Path('log').read_text() + '.')"
    till("from pathlib import Path; " + lines["top"], lines["opening"] + "; PRICES", logging)
    record = recorded(TILL)
    assert change(record, TILL) is None
    Path("prices.csv").write_text("1\n3\n")
    assert ("PRICES" if place == "top" else "prices.csv") in change(record, TILL)


def test_wrappers_and_time_limits_count_though_the_first_steps_are_alike():
    def limited(steps):
        return gym.wrappers.TimeLimit(Constant(1000), steps)

    record = recorded(limited(500))
    assert change(record, Constant(1000), max_episode_steps=500) is None
    assert "max_episode_steps was 500 and is 600" in change(record, limited(600))
    assert "wrappers" in change(record, gym.wrappers.ClipReward(limited(500), -5, 5))


@dataclasses.dataclass
class Plant:
    size: int
    password: str


class Dotted(dict):
    __getattr__ = dict.get


def test_a_secret_is_hidden_and_may_be_renewed_wherever_it_lies():
    till()
    for config in (
        lambda secret: Plant(1, secret),
        lambda secret: {f"pg://me:{secret}@db"},
        lambda secret: {f"pg://me:{secret}@db": 1},
        lambda secret: types.SimpleNamespace(login={"token": secret}),
        lambda secret: functools.partial(dict, api_key=secret),
    ):
        first, second = ({"config": config(secret)} for secret in ("q7w8e9", "r1t2y3"))
        record = recorded(TILL, env_kwargs=first)
        assert "q7w8e9" not in repr(record) + redacted("q7w8e9 was refused", first)
        assert change(record, TILL, env_kwargs=second) is None
        with pytest.raises(upside.UsageError, match="value of config"):
            with_recorded_arguments(record, TILL, EnvOptions())
    record = recorded(TILL, env_kwargs={"config": Plant(1, "q7w8e9")})
    assert "config" in change(record, TILL, env_kwargs={"config": Plant(2, "q7w8e9")})


def test_a_kind_of_dict_does_not_come_back_as_a_plain_one():
    till()
    record = recorded(TILL, env_kwargs={"config": Dotted(size=1)})
    with pytest.raises(upside.UsageError, match="value of config"):
        with_recorded_arguments(record, TILL, EnvOptions())


def test_a_run_on_a_module_opens_from_another_folder():
    till()
    assert recorded("till:Till")["file"] == os.path.join("..", "till.py")


@pytest.fixture
def logs():
    upside.record(Sorter, lambda observation, info: 0, "logs", episodes=4)
    return "logs"


@pytest.mark.slow
@pytest.mark.filterwarnings("error::upside.UpsideWarning")
def test_a_run_on_logs_alone_goes_on_in_an_environment_and_then_keeps_to_it(logs):
    train(None, data=logs, out="run")
    upside.evaluate("run", Sorter, episodes=2)
    assert resume("run", "odd_envs:Sorter", steps=1).verdict
    with pytest.raises(upside.UsageError, match="behaves otherwise"):
        resume("run", lambda: gym.wrappers.TransformReward(Sorter(), lambda r: -r), steps=9_000)
    assert train(None, None, start_from="run", data=logs, steps=1).verdict


@pytest.mark.slow
def test_a_failure_while_learning_from_logs_carries_the_agent(logs, monkeypatch):
    def interrupted(self, logs):
        raise KeyboardInterrupt

    monkeypatch.setattr("upside.training.loop.Loop.imitate", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        train(Sorter, data=logs, steps=1)
    assert caught.value.agent.steps == 0


@pytest.mark.slow
def test_a_closed_pipe_carries_the_agent():
    class Closed(View):
        def show(self, report):
            if getattr(report, "steps", 0):
                raise BrokenPipeError

    with pytest.raises(BrokenPipeError) as caught:
        upside.api.follow(training(Sorter, "ppo", {}, upside.Options(steps=1)), Closed())
    assert caught.value.agent.steps > 0


@pytest.mark.slow
def test_a_start_under_wider_bounds_keeps_the_meaning_of_actions(capsys):
    def wider():
        env = Constant(continuous=True)
        env.action_space = gym.spaces.Box(-9, 9, (1,))
        return env

    first = train(lambda: Constant(continuous=True), steps=1, out="a")
    second = train(wider, start_from="a", steps=1, progress=True)
    assert second.codec.action_space == first.codec.action_space
    assert "Actions stay within" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_with_a_damaged_checkpoint_can_be_started_from(capsys):
    train(Sorter, steps=1, out="a")
    os.truncate("a/checkpoint.safetensors", 500)
    assert train(Sorter, start_from="a", steps=1, progress=True).verdict
    assert "only the policy is taken over" in capsys.readouterr().err
