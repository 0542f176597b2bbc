"""Setting JAX up: its devices, its compiler's options, and how much compiled code it keeps."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import jax

from upside.buffers.off_policy import OffPolicy
from upside.collect.acting import ONE_THREAD
from upside.core.errors import UsageError
from upside.core.protocols import Algorithm
from upside.core.spec import Spec
from upside.storage.compilation_cache import use_compilation_cache

_WIDE_LAYER, _MANY_LANES = 512, 512
_CONFIGURATIONS_PER_PURGE = 32
_MAX_MEMORY_MAPS = 32_000  # half of what Linux allows a process by default
WIDEST_VECTORS = {"xla_cpu_prefer_vector_width": 512}  # where the processor has them


def prepare_jax() -> None:
    """Call before training or loading an agent."""
    _configure()
    # The last resort, for what `release_executables` misses: past the limit, XLA segfaults.
    if memory_maps() > _MAX_MEMORY_MAPS:
        jax.clear_caches()
        gc.collect()


@functools.cache
def _configure() -> None:
    # Every result is needed at once, so passing the work to another thread only adds delay.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    use_compilation_cache()


def memory_maps() -> int:
    """Count this process's memory maps, on Linux. One executable holds up to several hundred."""
    try:
        return Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:
        return 0


@functools.lru_cache(maxsize=8)
def release_executables(configuration: Hashable, *jitted: Any) -> None:
    """Free what these functions have compiled, unless `configuration` is one of the last few.

    A jitted function otherwise keeps an executable for every static argument that it has met.
    """
    if release_executables.cache_info().misses == 1:
        return  # all that they hold is this configuration's own
    for function in jitted:
        function.clear_cache()
    # JAX's own caches hold on to a megabyte or two of each configuration's traces.
    if release_executables.cache_info().misses % _CONFIGURATIONS_PER_PURGE == 0:
        jax.clear_caches()


def loop_options(algorithm: Algorithm[Any], spec: Spec) -> dict[str, Any]:
    """Return the compiler's options for a compiled loop. Few lanes are best left to one thread."""
    few = algorithm.plan(spec).lanes < _MANY_LANES and not spec.images
    return WIDEST_VECTORS | (ONE_THREAD if few and not isinstance(algorithm, OffPolicy) else {})


def choose_device(wish: str, algorithm: Algorithm[Any], spec: Spec, compiled: bool) -> Any:
    """Return the GPU where it is asked for, or where there is enough work in each call for it."""
    wide = max(getattr(algorithm, "net_arch", ()), default=0) >= _WIDE_LAYER
    heavy = spec.images or wide or (compiled and algorithm.plan(spec).lanes >= _MANY_LANES)
    if (wish == "gpu" or (wish == "auto" and heavy)) and (gpu := _first_device("gpu")):
        return gpu
    if wish == "gpu":
        raise UsageError('JAX finds no GPU. For NVIDIA\'s, run: pip install "jax[cuda13]"')
    if wish == "cpu" and not _first_device("cpu"):
        raise UsageError("the device is cpu, but JAX_PLATFORMS leaves the CPU out. Add cpu to it.")
    return low_latency_device()


def low_latency_device() -> Any:
    """Return the device for small calls: the CPU, unless `JAX_PLATFORMS` leaves it out."""
    return _first_device("cpu") or jax.devices()[0]


def _first_device(platform: str) -> Any:
    with contextlib.suppress(RuntimeError):
        return jax.devices(platform)[0]
    return None
