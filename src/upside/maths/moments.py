"""Running statistics."""

from __future__ import annotations

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from upside.core.stored import stored


class Statistics(eqx.Module):
    """Numbers that are measured and not optimised. An `Optimiser` neither sees nor moves them."""


@stored("size", "mean", "variance")
class Moments(Statistics):
    """Mean and variance of the samples so far. With none yet, standardising changes nothing."""

    size: Float[Array, ""]
    mean: Float[Array, "*shape"]
    variance: Float[Array, "*shape"]

    @classmethod
    def empty(cls, *shape: int) -> Moments:
        return cls(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))

    @classmethod
    def of(cls, samples: Float[Array, "..."], valid: Bool[Array, "..."]) -> Moments:
        """Measure the valid samples. `valid` covers the leading axes."""
        samples = samples.reshape(valid.size, *samples.shape[valid.ndim :])
        valid = valid.reshape(-1, *[1] * (samples.ndim - 1))
        count = valid.sum().astype(jnp.float32)
        # Summing differences from one sample keeps a large offset out of the rounding.
        pivot = samples[valid.argmax()]
        shifted = jnp.where(valid, samples - pivot, 0)
        shift = shifted.sum(0) / jnp.maximum(count, 1)
        variance = jnp.where(valid, (shifted - shift) ** 2, 0).sum(0) / jnp.maximum(count, 1)
        return cls(count, pivot + shift, variance)

    def merge(self, other: Moments, memory: Array | float = 1e9) -> Moments:
        """Pool two sets (Chan et al. 1979), giving this one the weight of `memory` at most."""
        count = jnp.minimum(self.size, memory) + other.size
        share = other.size / jnp.maximum(count, 1)
        gap = other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance
        return Moments(count, self.mean + share * gap, variance + share * (1 - share) * gap * gap)

    @property
    def std(self) -> Float[Array, "*shape"]:
        """The standard deviation, kept above the rounding error of the mean."""
        return jnp.sqrt(self.variance) + 1e-5 * jnp.abs(self.mean) + 1e-12

    def standardise(self, value: Float[Array, "..."]) -> Float[Array, "..."]:
        fixed = jax.lax.stop_gradient(self)
        return (value - fixed.mean) / fixed.std


def masked_mean(values: Float[Array, "..."], valid: Bool[Array, "..."]) -> Float[Array, ""]:
    """Return the mean of the valid values, or zero if there are none."""
    return jnp.where(valid, values, 0).sum() / jnp.maximum(valid.sum(), 1)
