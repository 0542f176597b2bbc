"""Losses, their targets and their diagnostics, as functions of arrays alone."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from upside.core.experience import Tensor
from upside.maths.distributions import pick
from upside.maths.moments import Moments, masked_mean

Values = Float[Array, "*batch"]
Valid = Bool[Array, "*batch"]
Scalar = Float[Array, ""]
ActionValues = Float[Array, "*batch components widest"]  # as `component_table` lays them out
TwinValues = Float[Array, "2 *batch"]


def policy_gradient_loss(log_prob: Values, advantage: Values, valid: Valid) -> Scalar:
    """Return the mean of −A log π(a | s). Williams 1992."""
    return masked_mean(-advantage * log_prob, valid)


def clipped_surrogate_loss(
    ratio: Values, advantage: Values, valid: Valid, clip_range: float
) -> Scalar:
    """Return the mean of −min(ρ A, clip(ρ, 1 − ε, 1 + ε) A), where ρ = π / π_old.

    Schulman et al. 2017, arXiv 1707.06347.
    """
    clipped = ratio.clip(1 - clip_range, 1 + clip_range)
    return masked_mean(-jnp.minimum(ratio * advantage, clipped * advantage), valid)


def clip_fraction(ratio: Values, valid: Valid, clip_range: float) -> Scalar:
    """Return the share of steps with |ρ − 1| > ε."""
    return masked_mean(abs(ratio - 1) > clip_range, valid)


def approx_kl(log_ratio: Values, valid: Valid) -> Scalar:
    """Estimate KL(π_old ‖ π) as the mean of ρ − 1 − log ρ, no term of which is negative."""
    return masked_mean(jnp.exp(log_ratio) - 1 - log_ratio, valid)


def explained_variance(values: Values, targets: Values, valid: Valid) -> Scalar:
    """Return 1 − Var(targets − values) / Var(targets), or zero if the targets are all equal."""
    residual, total = (Moments.of(x, valid).variance for x in (targets - values, targets))
    return jnp.where(total > 0, 1 - residual / total, 0)


def action_value(values: ActionValues, action: Array) -> Values:
    """Return Q(s, a), the mean over the action's discrete components."""
    return pick(values, action).mean(-1)


def double_q_target(
    reward: Values,
    discount: Values,
    target_values: ActionValues,
    online_values: ActionValues,
    bounds: tuple[Tensor, Tensor] = (None, None),
) -> Values:
    """Return r + γ Q_target(s′, argmax_a Q_online(s′, a)), with the value kept within `bounds`.

    Van Hasselt et al. 2016, arXiv 1509.06461. Given `target_values` twice, it is Q-learning's.
    """
    next_value = action_value(target_values, online_values.argmax(-1))
    return reward + discount * next_value.clip(*bounds)


def td_loss(
    values: Values, targets: Values, valid: Valid, weights: Values
) -> tuple[Scalar, Values]:
    """Return the mean of w δ², and the errors δ = Q(s, a) − target."""
    errors = jnp.where(valid, values - targets, 0)
    return (weights * errors**2).mean(), errors


def twin_value(values: TwinValues, pessimism: float) -> Values:
    """Return β min(Q₁, Q₂) + (1 − β) mean(Q₁, Q₂). At β = 1 it is clipped double Q-learning's."""
    return pessimism * values.min(0) + (1 - pessimism) * values.mean(0)


def soft_q_target(
    reward: Values,
    discount: Values,
    next_value: Values,
    next_log_prob: Values,
    temperature: Tensor,
) -> Values:
    """Return r + γ (Q_target(s′, a′) − α log π(a′ | s′)), for a′ drawn from π.

    This and the three losses below are those of Haarnoja et al. 2018, arXiv 1812.05905.
    """
    return reward + discount * (next_value - temperature * next_log_prob)


def twin_critic_loss(values: TwinValues, targets: Values, valid: Valid) -> Scalar:
    """Return the mean of (Q(s, a) − target)² over both critics."""
    return masked_mean(((values - targets) ** 2).mean(0), valid)


def soft_actor_loss(values: TwinValues, log_prob: Values, temperature: Tensor) -> Scalar:
    """Return the mean of α log π(a | s) − min Q(s, a), for a drawn from π."""
    return temperature * log_prob.mean() - values.min(0).mean()


def temperature_loss(log_temperature: Scalar, entropy: Scalar, target_entropy: Tensor) -> Scalar:
    """Return log α (H − H_target), which raises α while the entropy is below its target."""
    return log_temperature * jax.lax.stop_gradient(entropy - target_entropy)
