"""Setting JAX up for many small calls, and for a second run that skips compiling."""

from __future__ import annotations

import contextlib
import functools
import os

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

_MOST_BYTES = 2**30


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
