"""JAX as a user's process may have it: full of executables, without a CPU, with a torn cache."""

import functools
import gc
import logging
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from jax._src.compilation_cache import compress_executable
from tasks import Counter, Signal, play, train

import upside
from upside import backend
from upside.core.codec import Codec
from upside.maths import precision
from upside.storage.compilation_cache import remove_torn_entries
from upside.storage.ownership import cache_folder

SPEC = Codec(Box(0, 1, (2,)), Discrete(2)).spec


def live_executables():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


@pytest.mark.slow
@pytest.mark.parametrize("env", [Counter, Signal(continuous=False)], ids=["host", "compiled"])
def test_a_sweep_keeps_no_more_executables_after_each_call(env):
    counts = []
    backend.release_executables.cache_clear()  # so that no purge hides a leak
    for learning_rate in (1.1e-4, 1.2e-4):
        train(env, upside.A2C(learning_rate=learning_rate), steps=1)
        counts.append(live_executables())
    assert counts[1] <= counts[0]


@pytest.mark.slow
def test_a_repeated_training_and_an_earlier_agent_compile_nothing(caplog):
    backend.release_executables.cache_clear()
    earlier = train(Counter, upside.A2C(net_arch=(7,)), steps=1)
    played = play(earlier, Counter(), 0)
    train(Counter, upside.A2C(learning_rate=2.1e-4), steps=1)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        train(Counter, upside.A2C(learning_rate=2.1e-4), steps=1)
        assert play(earlier, Counter(), 0) == played
    assert "Compiling" not in caplog.text


def test_a_jit_of_a_jit_frees_its_own_executables():
    outer = precision.jit(precision.jit(lambda x: 2 * x))
    outer(np.ones(2))
    before = live_executables()
    outer.clear_cache()
    assert live_executables() == before - 1


def test_all_caches_are_cleared_now_and_then_and_before_the_maps_run_out(monkeypatch):
    cleared = []
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))
    for configuration in range(64):
        backend.release_executables(configuration)
    backend.prepare_jax()
    assert len(cleared) == 2
    monkeypatch.setattr(backend, "memory_maps", lambda: 40_000)
    backend.prepare_jax()
    assert len(cleared) == 3


@pytest.fixture
def only_a_gpu(monkeypatch):
    """Answer as JAX does under JAX_PLATFORMS=cuda. The CPU plays the GPU's part."""
    devices = jax.devices()

    def devices_of(platform=None):
        if platform == "cpu":
            raise RuntimeError("Unknown backend cpu. Available backends are ['cuda']")
        return devices

    monkeypatch.setattr(jax, "devices", devices_of)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    return devices[0]


def test_without_a_cpu_backend_small_work_takes_the_gpu(only_a_gpu):
    assert backend.choose_device("auto", upside.PPO(), SPEC, compiled=False) is only_a_gpu
    with pytest.raises(upside.UsageError, match="JAX_PLATFORMS leaves the CPU out"):
        backend.choose_device("cpu", upside.PPO(), SPEC, compiled=False)


@pytest.mark.slow
def test_without_a_cpu_backend_an_agent_trains_loads_and_acts(only_a_gpu):
    agent = train(Counter, "a2c", steps=1, out="run")
    assert play(upside.load("run"), Counter(), 0) == play(agent, Counter(), 0)


def test_our_jit_computes_in_32_bits_and_leaves_the_setting_alone():
    double = precision.jit(lambda x: 2 * x)
    with jax.enable_x64(True):
        assert double(np.ones(2)).dtype == double.eval_shape(np.ones(2)).dtype == np.float32
        assert precision.eval_shape(lambda: jax.numpy.arange(2)).dtype == np.int32
        assert jax.enable_x64.value


def test_torn_cache_entries_are_removed_and_whole_ones_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (folder := cache_folder()).mkdir(parents=True)
    whole = compress_executable(bytes(range(256)))
    for name, content in {"whole": whole, "cut": whole[:-9], "empty": b"", "later": whole}.items():
        (folder / f"{name}-cache").write_bytes(content)
        (folder / f"{name}-atime").write_bytes(bytes(8))
    (folder / "untimed-cache").write_bytes(whole)
    remove_torn_entries(folder)
    assert {file.name.split("-")[0] for file in folder.glob("*-*")} == {"whole", "later"}
    (folder / "later-cache").write_bytes(whole[:-1])
    remove_torn_entries(folder)
    assert {file.name for file in folder.glob("*-*")} == {"whole-cache", "whole-atime"}


@pytest.mark.slow
def test_the_next_run_mends_a_torn_cache(tmp_path):
    training = "'CartPole-v1', 'a2c', steps=1, eval_episodes=2, compiled=False"
    code = f"import upside; upside.train({training})"
    run = functools.partial(
        subprocess.run,
        [sys.executable, "-W", "error:Error", "-c", code],  # JAX's warnings about its cache
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_COMPILATION_CACHE_DIR": ""},
        check=True,
    )
    run()
    entry = max(tmp_path.rglob("*-cache"), key=lambda file: file.stat().st_size)
    torn = entry.read_bytes()[:100]
    entry.write_bytes(torn)
    run()
    assert entry.stat().st_size > len(torn)
