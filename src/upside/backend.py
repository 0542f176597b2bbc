"""Setting JAX up for many small calls, and for a second run that skips compiling."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from upside.buffers.off_policy import OffPolicy
from upside.collect.acting import ONE_THREAD
from upside.core.errors import UsageError
from upside.core.protocols import Algorithm
from upside.core.spec import Spec

_MOST_BYTES = 2**30
_WIDE, _MANY_LANES = 512, 512
WIDEST_VECTORS = {"xla_cpu_prefer_vector_width": 512}  # where the processor has them


@functools.cache
def prepare_jax() -> None:
    """Keep executables in the user's cache folder, unless JAX has been given one already."""
    # Every result is needed at once, so passing the work to another thread only adds delay.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    folder = platformdirs.user_cache_path("upside") / "jax"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
        compilation_cache.reset_cache()


def loop_options(algorithm: Algorithm[Any], spec: Spec) -> dict[str, Any]:
    """Return the compiler's options for a compiled loop. Few lanes are best left to one thread."""
    few = algorithm.plan(spec).lanes < _MANY_LANES and not spec.images
    return WIDEST_VECTORS | (ONE_THREAD if few and not isinstance(algorithm, OffPolicy) else {})


def choose_device(wish: str, algorithm: Algorithm[Any], spec: Spec, compiled: bool) -> Any:
    """Return the GPU where it is asked for, or where there is enough work in each call for it."""
    widest = max(getattr(algorithm, "net_arch", ()), default=0)
    heavy = (
        spec.images or widest >= _WIDE or (compiled and algorithm.plan(spec).lanes >= _MANY_LANES)
    )
    if wish == "gpu" or (wish == "auto" and heavy):
        with contextlib.suppress(RuntimeError):
            return jax.devices("gpu")[0]
        if wish == "gpu":
            raise UsageError('JAX finds no GPU. For NVIDIA\'s, run: pip install "jax[cuda13]"')
    return jax.devices("cpu")[0]
