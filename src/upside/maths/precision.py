"""`jax.jit` and `jax.eval_shape` in 32 bits, whatever `jax_enable_x64` says.

Weights, files and results are thus the same either way. The setting changes only within a call, so
a Gymnasium environment or a callback that computes in JAX keeps the precision that its user chose.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax


def in_32_bits(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not jax.enable_x64.value:  # acting is too quick to pay for a context manager
            return function(*args, **kwargs)
        with jax.enable_x64(False):
            return function(*args, **kwargs)

    return call


def jit(function: Callable[..., Any], **options: Any) -> Any:
    jitted: Any = jax.jit(function, **options)
    call: Any = in_32_bits(jitted)
    # By way of the class: `jax.jit` copies the attributes of `function`, which may be such a call.
    call.eval_shape = in_32_bits(functools.partial(type(jitted).eval_shape, jitted))
    call.clear_cache = functools.partial(type(jitted).clear_cache, jitted)
    return call


eval_shape = in_32_bits(jax.eval_shape)
