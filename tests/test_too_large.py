"""What cannot fit is refused in one line, before it is made."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import upside
from upside import algorithms
from upside.cli.flags import keyword_arguments
from upside.core import machine
from upside.core.actions import ActionCodec
from upside.core.codec import Codec
from upside.core.protocols import Perception
from upside.envs.description import describe
from upside.training.footprint import check_memory
from upside.training.presets import read_preset

BOX, TWO = spaces.Box(-1, 1, (4,)), spaces.Discrete(2)
SCREEN = spaces.Box(0, 255, (210, 160, 3), np.uint8)
SPEC = Codec(BOX, TWO, limit=500).spec


@pytest.fixture(autouse=True)
def eight_gigabytes(monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 8 * 10**9)


class Shell(gym.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions


def nest(value, wrap):
    for _ in range(2000):
        value = wrap(value)
    return value


def refused(function, *arguments, **keywords):
    with pytest.raises(upside.UsageError) as caught:
        function(*arguments, **keywords)
    message = str(caught.value)
    assert "\n" not in message and len(message) < 300
    return message


SPACES = {
    "1,000,000,000 network outputs": (BOX, spaces.Discrete(10**9), {}),
    "10,000,000 network outputs, so learning would": (BOX, spaces.Discrete(10**7), {}),
    "20,000,000,000 network": (BOX, spaces.MultiBinary([10**5, 10**5]), {}),
    "1,000,100,000 network": (BOX, spaces.MultiDiscrete([10**5] + [2] * 10**4), {}),
    "1,000,000,000 discrete values": (spaces.Discrete(10**9), TWO, {}),
    "discrete values": (spaces.MultiDiscrete([2**62] * 4), TWO, {}),
    "1,000,000,000 numbers": (spaces.MultiBinary(10**9), TWO, {}),
    "frame_stack of 1,000, has": (spaces.Box(0, 1, (10**4,)), TWO, {"frame_stack": 1000}),
    "frame_stack must be at most": (BOX, TWO, {"frame_stack": 10**8}),
    "smaller resize": (SCREEN, TWO, {"resize": 10**9}),
    "observation space is nested": (nest(BOX, lambda inner: spaces.Dict(a=inner)), TWO, {}),
    "action space is nested": (BOX, nest(TWO, lambda inner: spaces.Tuple([inner])), {}),
}


@pytest.mark.parametrize("message", SPACES)
def test_spaces(message):
    observations, actions, settings = SPACES[message]
    env = Shell(observations, actions)
    assert message in refused(describe, env, Perception(**settings), None, False)


def test_large_spaces_that_fit_are_accepted():
    observations = spaces.Dict(id=spaces.Discrete(10**6), camera=SCREEN)
    codec = describe(Shell(observations, spaces.Discrete(10**5)), Perception(), None, False)
    assert codec.spec.discrete_values == 10**5


@pytest.mark.parametrize(
    ("name", "settings", "advice"),
    [
        ("ppo", {"net_arch": (10**6, 10**6)}, "Lower net_arch."),
        ("ppo", {"net_arch": (8,) * 10**4}, "at most 100 layers, not 10,000"),
        ("a2c", {"n_envs": 10**6, "n_steps": 1}, "Lower n_envs."),
        ("dqn", {"buffer_size": 10**9, "target_update_interval": 10**8}, "Lower buffer_size."),
        ("dqn", {"batch_size": 10**8}, "Lower batch_size."),
        ("es", {"n_delta": 10**9}, "Lower n_delta."),
    ],
)
def test_the_advice_names_the_cause(name, settings, advice):
    assert refused(check_memory, algorithms.named(name)(**settings), SPEC).endswith(advice)


def test_compiled_lanes_are_cheap_and_workers_are_not():
    algorithm = upside.A2C(n_envs=300_000, n_steps=1)
    check_memory(algorithm, SPEC, compiled=True)
    assert "Lower workers" in refused(check_memory, upside.PPO(n_envs=2000), SPEC, workers=1000)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", algorithms.CLASS_NAMES)
def test_a_vast_setting_is_harmless_or_named(name):
    kind, named = algorithms.named(name), set()
    spec = Codec(BOX, BOX if name == "sac" else TWO, limit=500).spec
    for field in dataclasses.fields(kind):
        if type(field.default) is int or field.name == "net_arch":
            memory = {"memory": True} if field.name == "memory_size" else {}
            try:
                check_memory(kind(**{field.name: 10**10}, **memory), spec)
            except upside.UsageError as error:
                assert field.name in str(error)
                named.add(field.name)
    sizes = {"net_arch", "buffer_size", "n_steps", "n_episodes", "population", "memory_size"}
    assert named >= sizes & kind().values().keys()


def test_options():
    assert "at most 10,000,000" in refused(upside.Options, eval_episodes=10**10)
    assert "5001 digits" in refused(upside.Options, steps=10**5000)
    deep = nest(1, lambda inner: [inner])
    assert "nested" in refused(upside.Options, env_kwargs={"a": deep})
    assert "nested" in refused(upside.PPO, net_arch=deep)
    assert "not numeric" in refused(ActionCodec(TWO).encode_mask, deep)


@pytest.mark.parametrize(("start", "end"), [("[", "]"), ("(", ",)"), ('{"a":', "}"), ("-", "")])
@pytest.mark.parametrize("depth", [2000, 100_000])
def test_nested_flags(start, end, depth):
    def read():
        text = "a=" + start * depth * (10 if start == "-" else 1) + "1" + end * depth
        return upside.Options(env_kwargs=keyword_arguments([text]))

    assert "nested" in refused(read)


def test_a_nested_preset_file():
    Path("deep.toml").write_text("net_arch = " + "[" * 2000 + "]" * 2000)
    assert "nested" in refused(read_preset, "deep.toml")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
@pytest.mark.parametrize(("flags", "status"), [("", 0), ("--set net_arch=15000,15000", 2)])
def test_the_command_under_ulimit(flags, status):
    command = f'ulimit -v 8000000; "$0" -m upside train CartPole-v1 --algo ppo --steps 2048 {flags}'
    # The C library reserves address space for each thread, so it would depend on the cores.
    variables = os.environ | {"MALLOC_ARENA_MAX": "4", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        ["sh", "-c", command, sys.executable], capture_output=True, text=True, env=variables
    )
    assert done.returncode == status, done.stderr
    if status:
        assert done.stderr.count("\n") == 1 and "Lower net_arch" in done.stderr
