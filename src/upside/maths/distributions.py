"""One distribution for every action space.

It is a categorical for each discrete component, times a normal for each continuous dimension.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from upside.core.spec import Spec

ILLEGAL = -1e9  # finite, so that 0 × log 0 is 0 in entropies and gradients
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


def component_table(
    scores: Float[Array, "*batch values"], mask: Bool[Array, "*batch values"], spec: Spec
) -> Float[Array, "*batch components widest"]:
    """Give each discrete component a row, in which illegal and missing values score `ILLEGAL`."""
    scores, counts = jnp.where(mask, scores, ILLEGAL), np.array(spec.discrete_sizes, int)
    widest = max(spec.discrete_sizes, default=1)
    if (counts == widest).all():
        return scores.reshape(*scores.shape[:-1], len(counts), widest)
    exists = np.arange(widest) < counts[:, None]
    places = (np.cumsum(counts) - counts)[:, None] + np.arange(widest) * exists
    return jnp.where(exists, scores[..., places], ILLEGAL)


def pick(
    table: Float[Array, "*batch components widest"], action: Float[Array, "*batch action"]
) -> Float[Array, "*batch components"]:
    """Return the entry of each row that the action chose."""
    chosen = action[..., : table.shape[-2], None] == jnp.arange(table.shape[-1])
    return jnp.where(chosen, table, 0).sum(-1)


def normal_noise(uniform: Float[Array, "..."]) -> Float[Array, "..."]:
    """Turn uniform numbers into standard normal ones."""
    return math.sqrt(2) * jax.lax.erf_inv(2 * uniform - 1)


class Distribution(NamedTuple):
    """Independent components of an action."""

    logits: Float[Array, "*batch components widest"]
    mean: Float[Array, "*batch dims"]
    log_std: Float[Array, "*#batch dims"]

    @classmethod
    def of(cls, outputs: Array, log_std: Array, mask: Array, spec: Spec) -> Distribution:
        """Read a network's outputs: the logits of the discrete values, then the means."""
        logits = component_table(outputs[..., : spec.discrete_values], mask, spec)
        return cls(logits, outputs[..., spec.discrete_values :], log_std)

    def sample(self, noise: Float[Array, "*batch noise"]) -> Float[Array, "*batch action"]:
        """Draw by the Gumbel-max rule and the inverse normal, so that ½ gives the mode."""
        split = math.prod(self.logits.shape[-2:])
        gumbel = -jnp.log(-jnp.log(noise[..., :split])).reshape(self.logits.shape)
        indices = (self.logits + gumbel).argmax(-1).astype(jnp.float32)
        spread = jnp.exp(self.log_std) * normal_noise(noise[..., split:-1])
        return jnp.concatenate([indices, self.mean + spread], axis=-1)

    def log_prob(self, action: Float[Array, "*batch action"]) -> Float[Array, "*batch"]:
        chosen = pick(jax.nn.log_softmax(self.logits), action)
        deviation = (action[..., chosen.shape[-1] :] - self.mean) * jnp.exp(-self.log_std)
        return chosen.sum(-1) - (0.5 * deviation**2 + self.log_std + _HALF_LOG_TAU).sum(-1)

    def kl_divergence(self, other: Distribution) -> Float[Array, "*batch"]:
        """Return KL(self ‖ other), for two distributions with the same `log_std`."""
        ours, theirs = jax.nn.log_softmax(self.logits), jax.nn.log_softmax(other.logits)
        moved = (other.mean - self.mean) * jnp.exp(-self.log_std)
        return (jnp.exp(ours) * (ours - theirs)).sum((-2, -1)) + 0.5 * (moved**2).sum(-1)

    def entropy(self) -> Float[Array, "*batch"]:
        log_probs = jax.nn.log_softmax(self.logits)
        discrete = -(jnp.exp(log_probs) * log_probs).sum((-2, -1))
        return discrete + (self.log_std + 0.5 + _HALF_LOG_TAU).sum(-1)


def random_action(spec: Spec, mask: Array, noise: Array) -> Float[Array, "action"]:
    """Draw legal values and bounded dimensions uniformly, and unbounded dimensions normally."""
    flat = Distribution.of(
        jnp.zeros(spec.discrete_values + spec.continuous_dims),
        jnp.zeros(spec.continuous_dims),
        mask,
        spec,
    )
    discrete, normal = jnp.split(flat.sample(noise), [len(spec.discrete_sizes)])
    uniform = 2 * noise[-1 - spec.continuous_dims : -1] - 1
    return jnp.concatenate([discrete, jnp.where(np.array(spec.bounded, bool), uniform, normal)])


def squashed_normal(
    outputs: Float[Array, "*batch twice_dims"], noise: Float[Array, "*batch dims"], spec: Spec
) -> tuple[Float[Array, "*batch dims"], Float[Array, "*batch"]]:
    """Return a = tanh(μ + σ noise) and log π(a), with no tanh on an unbounded dimension."""
    mean, width = jnp.split(outputs, 2, axis=-1)
    log_std = 7 * jax.nn.sigmoid(width + 0.7) - 5  # starts near −0.3, within (−5, 2)
    raw, bounded = mean + jnp.exp(log_std) * noise, np.array(spec.bounded)
    # log(1 − tanh²), in a form that stays finite where tanh saturates.
    log_slope = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))
    log_prob = -0.5 * noise**2 - log_std - _HALF_LOG_TAU - jnp.where(bounded, log_slope, 0)
    return jnp.where(bounded, jnp.tanh(raw), raw), log_prob.sum(-1)


def best_action(
    outputs: Float[Array, "outputs"], mask: Array, spec: Spec
) -> Float[Array, "action"]:
    """Read outputs as an action: each component's best legal value, then the continuous part."""
    discrete = component_table(outputs[: spec.discrete_values], mask, spec).argmax(-1)
    return jnp.concatenate([discrete, outputs[spec.discrete_values :]])
