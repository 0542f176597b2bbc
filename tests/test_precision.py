"""A user's `jax_enable_x64` changes nothing in Upside, and stays in force in the user's code."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tasks import Constant, Counter, Signal, interrupt, outcome, play, resume, train

import upside
from upside import algorithms

pytestmark = pytest.mark.slow


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize("name", algorithms.CLASS_NAMES)
def test_every_algorithm_trains_loads_acts_and_exports(name, x64):
    env = Constant(continuous=name != "dqn")
    agent = train(env, name, steps=1, eval_episodes=2, out="run")
    assert all(array.dtype.itemsize <= 4 for array in jax.tree.leaves(agent.policy))
    np.testing.assert_array_equal(play(upside.load("run"), env, 0)[0], play(agent, env, 0)[0])
    assert upside.export(agent, "agent.onnx", env) > 0


def test_a_compiled_run_resumes_to_the_same_result_as_without(x64):
    env = Signal(continuous=False)
    interrupt(env, "a2c", at=1000, steps=4000, out="wide")
    resume("wide", env)
    with jax.enable_x64(False):
        train(env, "a2c", steps=4000, out="narrow")
    assert outcome("wide") == outcome("narrow")


def test_a_compiled_environment_may_hold_64_bit_constants(x64):
    class Scaled(Signal):
        scale = jnp.ones(2)

        def reset(self, key):
            (steps, _), shown = super().reset(key)
            return (steps, shown * self.scale), shown * self.scale

    assert train(Scaled(continuous=False), "a2c", steps=1).verdict.agent.returns.size == 16


def test_a_gymnasium_environment_keeps_its_64_bits(x64):
    seen = set()

    class Precise(Counter):
        def step(self, action):
            seen.add(jnp.result_type(float).name)
            return super().step(action)

    train(Precise, "a2c", steps=1, workers=0)
    assert seen == {"float64"}


def test_the_setting_may_come_before_the_import():
    command = [sys.executable, "-m", "upside", "train", "CartPole-v1", "--out", "run"]
    command += "--steps 1 --eval-episodes 2".split()
    subprocess.run(command, env=os.environ | {"JAX_ENABLE_X64": "1"}, check=True)
    assert Path("run/result.json").exists()
    assert upside.load("run").act(np.zeros(4, np.float32)) in (0, 1)
