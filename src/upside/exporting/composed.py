"""JAX operations that ONNX lacks or defines otherwise, written with those that it shares."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax


def fold(combine: Callable[[Array, Array], Array], x: Array, axes: Sequence[int]) -> Array:
    """Reduce over axes, halving the entries at each step."""
    x = jnp.moveaxis(x, axes, range(len(axes)))
    x = x.reshape(-1, *x.shape[len(axes) :])
    while half := len(x) // 2:
        x = jnp.concatenate([combine(x[:half], x[half : 2 * half]), x[2 * half :]])
    return x[0]


def clamp(low: Array, x: Array, high: Array) -> Array:
    return jnp.minimum(jnp.maximum(x, low), high)


def sign(x: Array) -> Array:
    """NaN stays NaN."""
    return jnp.where(x > 0, 1, jnp.where(x < 0, -jnp.ones((), x.dtype), x))


def round_away_from_zero(x: Array) -> Array:
    whole = jnp.floor(abs(x))
    return sign(x) * jnp.where(abs(x) - whole >= 0.5, whole + 1, whole)


def integer_pow(x: Array, y: int) -> Array:
    """By repeated squaring, so that integers wrap around."""
    if y < 0:
        return 1 / integer_pow(x, -y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    even = integer_pow(x * x, y // 2)
    return even * x if y % 2 else even


def log1p(x: Array) -> Array:
    """The factor x / (u − 1) undoes the rounding of u = 1 + x."""
    u = 1 + x
    return jnp.where(u == 1, x, jnp.log(u) * jnp.where(x > 1, 1, x / (u - 1)))


def expm1(x: Array) -> Array:
    """Near zero, eˣ − 1 = tanh(x / 2) (eˣ + 1) has no cancellation."""
    exp = jnp.exp(x)
    return jnp.where(abs(x) < 0.5, jnp.tanh(x / 2) * (exp + 1), exp - 1)


def erfc(x: Array) -> Array:
    """In the tail, where 1 − erf(x) cancels, by Laplace's continued fraction."""
    fraction = x
    for term in range(12, 0, -1):
        fraction = x + term / 2 / fraction
    return jnp.where(x > 2, jnp.exp(-x * x) / (math.sqrt(math.pi) * fraction), 1 - lax.erf(x))


def erf_inv(y: Array) -> Array:
    """Winitzki's approximation, then two of Newton's steps."""
    size = abs(y)
    log = jnp.log((1 - size) * (1 + size))
    middle = 2 / (math.pi * 0.147) + log / 2
    x = jnp.where(size < 0.1, size, jnp.sqrt(jnp.sqrt(middle * middle - log / 0.147) - middle))
    for _ in range(2):
        excess = jnp.where(size < 0.5, lax.erf(x) - size, 1 - size - erfc(x))
        x -= excess * jnp.exp(x * x) * (math.sqrt(math.pi) / 2)
    return sign(y) * jnp.where(size == 1, jnp.inf, x)


def saturate(x: Array, truncated: Array) -> Array:
    """Finish a cast from float to integer, which ONNX leaves undefined outside the type's range."""
    info = jnp.iinfo(truncated.dtype)
    low, high = (jnp.array(end, truncated.dtype) for end in (info.min, info.max))
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    bounded = jnp.where(x <= float(info.min), low, jnp.where(x >= float(info.max), high, truncated))
    return jnp.where(x == x, bounded, 0)
