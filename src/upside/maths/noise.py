"""Action noise as a function of the episode's seed and the step.

An episode therefore plays out the same in any lane, process or collector, with no state to save.
The hash fuses into one kernel, where a Threefry draw would cost more than a small network does.
"""

from __future__ import annotations

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32


def _mix(bits: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """Scramble 32 bits one to one, by MurmurHash3's finaliser."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * jnp.uint32(multiplier)
    return bits ^ (bits >> 16)


def uniform_noise(seed: Int[Array, ""], step: Int[Array, ""], size: int) -> Float[Array, "size"]:
    """Return numbers that are uniform on the open interval (0, 1)."""
    counters = jnp.asarray(step).astype(jnp.uint32) * size + jnp.arange(size, dtype=jnp.uint32)
    stream = _mix(jnp.asarray(seed).astype(jnp.uint32) + jnp.uint32(0x9E3779B9))
    bits = _mix(_mix(counters + stream) ^ stream)
    return ((bits >> 9).astype(jnp.float32) + 0.5) / 2**23
