"""Stopping, killing and damaging runs. The contract suite resumes every algorithm too."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from tasks import (
    Counter,
    Signal,
    assert_same,
    host_loop,
    interrupt,
    needs_box2d,
    next_experience,
    outcome,
    resume,
    train,
)

import upside
from upside.cli.main import run as run_command
from upside.core.experience import Clock
from upside.core.options import ResumeOptions
from upside.core.reports import Note
from upside.storage.folder import RunFolder
from upside.training import checkpoint
from upside.training.loop import Loop
from upside.training.resuming import resuming
from upside.training.state import TrainerState

STEPS = 4000


def notes_of_resuming(run, env=None):
    reports = resuming(run, env, ResumeOptions())
    return " ".join(report.text for report in reports if isinstance(report, Note))


@pytest.fixture
def whole():
    train("tasks:Counter", "a2c", steps=STEPS, out="whole")
    return outcome("whole")


@pytest.fixture
def twice_stopped(monkeypatch):
    monkeypatch.setattr(checkpoint.Checkpoints, "due", lambda self, loop: loop.steps == 1024)
    interrupt("tasks:Counter", "a2c", at=2000, steps=STEPS, out="run")
    return Path("run/checkpoint.safetensors")


@pytest.mark.slow
@needs_box2d
def test_box2d_episodes_are_rebuilt_for_any_number_of_workers():
    algorithm = upside.A2C(n_envs=4, n_steps=32, frame_stack=2, action_repeat=2)
    options = {"steps": 1500, "eval_episodes": 2}
    train("LunarLander-v3", algorithm, out="whole", **options)
    interrupt("LunarLander-v3", algorithm, at=700, out="run", **options)
    resume("run", workers=1)
    assert outcome("run") == outcome("whole")


class Atari(Counter):
    """Has Atari's mark, and counts its seeded resets."""

    ale, seedings = None, 0

    def reset(self, *, seed=None, options=None):
        Atari.seedings += seed is not None
        return super().reset(seed=seed)


@pytest.mark.slow
def test_slow_seeding_is_mostly_skipped_and_still_resumes_exactly():
    with host_loop(Atari, upside.A2C(n_steps=64)) as loop:
        Atari.seedings = 0
        assert next_experience(loop).ends.sum() > 100 and Atari.seedings == 16
    train(Atari, "a2c", steps=STEPS, out="whole")
    interrupt(Atari, "a2c", at=2000, steps=STEPS, out="run")
    assert "start again" not in notes_of_resuming("run", Atari)
    assert outcome("run") == outcome("whole")


class Unseeded(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=random.getrandbits(30))


@pytest.mark.slow
@pytest.mark.parametrize("env", [Unseeded, lambda: gym.vector.SyncVectorEnv([Counter] * 16)])
def test_episodes_that_do_not_replay_start_again_and_the_run_says_so(env):
    interrupt(env, "a2c", at=2000, steps=STEPS, out="run")
    assert "open episodes start again, so the continuation is not exact" in notes_of_resuming(
        "run", env
    )
    assert json.loads(Path("run/result.json").read_text())["steps"] >= STEPS


class Fragile(Counter):
    left = np.inf

    def step(self, action):
        Fragile.left -= 1
        observation, reward, *rest = super().step(action)
        return observation, reward if Fragile.left > 0 else np.nan, *rest


def test_a_run_goes_on_exactly_once_its_environment_is_mended(whole, monkeypatch):
    monkeypatch.setattr(Fragile, "left", 2000)
    with pytest.raises(upside.EnvironmentFault) as failure:
        train(Fragile, "a2c", steps=STEPS, out="run", workers=0)
    assert failure.value.__notes__ == [
        "The run is saved up to step 1,536. To go on: upside resume run"
    ]
    Fragile.left = np.inf
    resume("run", Fragile)
    assert outcome("run") == whole


class Flawed(Signal):
    def step(self, state, action, key):
        state, outcome = super().step(state, action, key)
        return state, outcome._replace(
            reward=jnp.where(state[1][0] > 0.999, jnp.nan, outcome.reward)
        )


@pytest.mark.slow
def test_a_compiled_run_goes_on_from_before_its_fault():
    train(Signal(False), "a2c", steps=8000, out="whole")
    with pytest.raises(upside.EnvironmentFault, match="NaN"):
        train(Flawed(False), "a2c", steps=8000, out="run")
    resume("run", Signal(False))
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize("damage", [lambda data: data[:-50], lambda data: data[:-5] + b"wrong"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, whole, twice_stopped):
    twice_stopped.write_bytes(damage(twice_stopped.read_bytes()))
    Path("run/metrics.jsonl").write_text('{"steps": 1')
    notes = notes_of_resuming("run")
    assert "is damaged" in notes and "Resuming at step 1,024" in notes
    assert outcome("run") == whole


def test_with_no_usable_checkpoint_nothing_is_changed(twice_stopped):
    newer = twice_stopped.read_bytes().replace(b'format\\": 2', b'format\\": 9')
    for data, message in ((b"", "damaged"), (newer, "newer")):
        for path in Path("run").glob("checkpoint*"):
            path.write_bytes(data)
        before = {path: path.read_bytes() for path in Path("run").glob("[!.]*")}
        with pytest.raises(upside.UsageError, match=message):
            resume("run")
        assert before == {path: path.read_bytes() for path in Path("run").glob("[!.]*")}


def test_a_full_disk_leaves_the_last_checkpoint(whole, twice_stopped):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (twice_stopped.stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write"):
            resume("run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Resuming at step 2,048" in notes_of_resuming("run")
    assert outcome("run") == whole


def test_two_cannot_write_one_run_and_a_stranger_s_run_imports_nothing(twice_stopped):
    with RunFolder("run").writing(), pytest.raises(upside.UsageError, match="another process"):
        resume("run")
    shutil.copytree("run", "theirs")
    Path("theirs/run.json").write_text(Path("run/run.json").read_text().replace("tasks:", "other:"))
    with pytest.raises(upside.UsageError, match="would run other:Counter"):
        resume("theirs")


@pytest.mark.slow
def test_extending_a_run_enlarges_its_replay_and_loses_none_of_it():
    constant = {"lr_schedule": "constant", "exploration_fraction": 0, "learning_starts": 100}
    algorithm = upside.DQN(net_arch=[8], batch_size=8, **constant)
    train(Counter, algorithm, steps=1500, out="whole")
    train(Counter, algorithm, steps=300, out="run")
    resume("run", Counter, steps=1500)
    assert_same(*(upside.load(f"{run}/last.safetensors").policy for run in ("run", "whole")))
    with pytest.raises(upside.UsageError, match="has taken 1,536 already"):
        resume("run", Counter, steps=1000)


def test_a_run_that_until_ended_goes_on_only_when_it_is_given_steps():
    stopped = train(Counter, "a2c", steps=STEPS, until=0, out="run").steps
    assert resume("run", Counter).steps == stopped < 1000
    resume("run", Counter, steps=1000)
    assert RunFolder("run").rows()[-1]["steps"] == 1024


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [True, False])
def test_steps_are_counted_past_two_to_the_31(compiled, monkeypatch):
    start, first = Loop.start, 2**31 - 1000

    def late(loop):
        loop.position = start(loop).position._replace(clock=Clock.at(first, loop.budget, 2**24))
        return loop

    monkeypatch.setattr(Loop, "start", late)
    train(Signal(False), "a2c", steps=first + 1280, compiled=compiled, out="run")
    resume("run", Signal(False), steps=first + 2560)
    assert (
        upside.load("run/last.safetensors").steps
        == RunFolder("run").rows()[-1]["steps"]
        == first + 2560
    )


def test_the_policy_of_the_peak_is_kept_and_contends_after_a_fall():
    trainer_state = TrainerState(budget=1000)
    for step, score in enumerate([1, 3, 5, 7, 9, 9, 9, 9, 9, 10, 9, 9, 2, 2], 1):
        assert not trainer_state.lost_peak or step > 11
        trainer_state.rows.append({"steps": step, "episodes": 32, "return": score})
        trainer_state.nominate(f"policy {step}", wanted=0)
    assert trainer_state.lost_peak and trainer_state.policies == {"10": "policy 10"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "stops"),
    [
        (
            "tasks:Counter --algo dqn --steps 30000 --set net_arch=8",
            [signal.SIGKILL, signal.SIGTERM],
        ),
        ("CartPole-v1 --algo a2c --steps 400000", [signal.SIGKILL]),
    ],
)
def test_a_killed_run_equals_its_unbroken_twin(arguments, stops):
    """benchmarks/kills.py does this a hundred times, for every algorithm."""
    often = (
        "from upside.training import checkpoint as c; c._SHORTEST_GAP = c._TRAINING_PER_WRITING = 0"
    )
    program = [sys.executable, "-c", f"{often}; from upside.cli.main import main; main()"]
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    command = ["train", *arguments.split(), "--eval-episodes", "4", "--out"]
    assert run_command([*command, "whole"]) == 0
    command, metrics = [*command, "run"], Path("run/metrics.jsonl")
    for number, stop in enumerate(stops, 1):
        with subprocess.Popen(
            [*program, *command], env=variables, stderr=subprocess.DEVNULL
        ) as process:
            while not metrics.exists() or metrics.read_text().count("\n") < 15 * number:
                assert process.poll() is None
                time.sleep(0.003)
            process.send_signal(stop)
        assert process.returncode == (130 if stop == signal.SIGTERM else -stop)
        command = ["resume", "run"]
    assert "Resuming at step" in notes_of_resuming("run")
    assert outcome("run") == outcome("whole")
