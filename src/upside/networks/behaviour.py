"""The behaviour function of upside-down RL with a baseline."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from upside.core.experience import TimeStep
from upside.core.protocols import NeuralAlgorithm
from upside.core.spec import Spec
from upside.maths.calibration import Calibration
from upside.maths.distributions import Distribution
from upside.maths.noise import uniform_noise
from upside.networks.encoder import Encoder
from upside.networks.layers import MLP, Initialiser, replace
from upside.networks.orders import Order, Repertoire


def outputs(
    head: MLP, features: Array, advice: Array | float, heed: Array | float
) -> tuple[Array, Array]:
    """Return f and g, for the logits and means f + label × g. Each adds a share of the advice."""
    usual, slope = (x[..., 1:] + x[..., :1] * advice for x in jnp.split(head(features), 2, axis=-1))
    return heed * advice + usual, slope


class Behaviour(eqx.Module):
    """B(observation, order, labels) → action. Its carry is an `Order`.

    One head does its best and the other obeys, so that learning to fail on cue cannot spoil the
    first. The second is advised of what the first would do, and learns when to follow or defy that.
    """

    encoder: Encoder
    heads: tuple[MLP, MLP]
    ambition: Float[Array, "heads"]  # the labels that each asks for
    log_std: Array
    repertoire: Repertoire
    calibration: Calibration  # of orders for a return alone
    order: Array  # at the start of an episode
    practising: Array  # whether a made-up order takes its place

    def __init__(
        self, settings: NeuralAlgorithm[Any], spec: Spec, log_std: float, draw: Initialiser
    ) -> None:
        self.encoder = Encoder(spec, draw, settings.normalize, settings.encoder)
        self.repertoire, self.calibration = Repertoire.empty(spec), Calibration.empty()
        widths = (
            self.size,
            *settings.net_arch,
            2 * (1 + spec.discrete_values + spec.continuous_dims),
        )
        best, obedient = (MLP(widths, settings.activation, draw, last_gain=0.0) for _ in range(2))
        self.heads, self.ambition = (best, obedient), jnp.zeros(2)
        self.log_std, self.practising = jnp.float32(log_std), jnp.array(False)
        nothing = self.repertoire.low
        self.order = Order(nothing, nothing, jnp.full(1, float(spec.limit)), jnp.zeros(1)).carry

    @property
    def spec(self) -> Spec:
        return self.encoder.spec

    @property
    def size(self) -> int:
        """The number of features."""
        return self.encoder.size + self.repertoire.size

    def features(self, encoded: Array, time_step: TimeStep, order: Order) -> Array:
        return jnp.concatenate([encoded, self.repertoire.features(order, time_step)], axis=-1)

    def consider(self, time_step: TimeStep, order: Order) -> tuple[Array, Array, Array]:
        """Return the features, the advice, and the outputs to act on."""
        encoded, ordered = self.encoder(time_step), order.any[..., None]
        features = self.features(encoded, time_step, order)
        unordered = jnp.where(jnp.arange(self.size) < self.encoder.size, features, 0)
        advice, better = outputs(self.heads[0], unordered, 0.0, 0.0)
        usual, closer = outputs(self.heads[1], features, advice, self.repertoire.keenness(order))
        best, obedient = advice + self.ambition[0] * better, usual + self.ambition[1] * closer
        return features, advice * ordered, jnp.where(ordered, obedient, best)

    def distribution(self, outputs: Array, mask: Array, log_std: Array) -> Distribution:
        return Distribution.of(
            outputs, jnp.full(self.spec.continuous_dims, log_std), mask, self.spec
        )

    def ranges(self) -> Float[Array, "quantities 2"]:
        return jnp.stack([self.repertoire.low, self.repertoire.high], axis=-1)

    def commanded(self, command: Array) -> Behaviour:
        """An order is brought within the range. A horizon alone asks for the highest return."""
        low, high = self.repertoire.low, self.repertoire.high
        given, timed = ~jnp.isnan(command[:-1]), ~jnp.isnan(command[-1:])
        desired = jnp.where(given, command[:-1].clip(low, high), high)
        span = self.repertoire.span[0]
        corrected = low[0] + span * self.calibration.order_for((desired[0] - low[0]) / span)
        alone = (jnp.arange(len(given)) == 0) & (given.sum() == 1) & given & ~timed & (high > low)
        desired = jnp.where(alone, corrected, desired)
        given |= timed & ~given.any() & (jnp.arange(len(given)) == 0)
        horizon = jnp.where(timed, command[-1:], self.spec.limit)
        return replace(self, order=Order(desired * given, 1.0 * given, horizon, jnp.zeros(1)).carry)

    def calibrated(self, order: Order, returns: Array) -> Behaviour:
        """Take in what episodes obtained under their orders."""
        alone = (order.given.sum(-1) == order.given[:, 0]) & order.any
        low, span = self.repertoire.low[0], self.repertoire.span[0]
        asked, obtained = ((x - low) / span for x in (order.desired[:, 0], returns))
        calibration = self.calibration.observe(
            asked, obtained, alone & (order.horizon[:, 0] >= self.spec.limit)
        )
        return replace(self, calibration=calibration)

    def initial_carry(self, noise: Array) -> Array:
        draws = uniform_noise(noise * 2**23, jnp.zeros((), int), 3 * len(self.repertoire.low))
        made_up = self.repertoire.practice(draws.reshape(3, -1))
        return jnp.where(self.practising, made_up.carry, self.order)

    def __call__(self, carry: Array, time_step: TimeStep, noise: Array) -> tuple[Array, Array]:
        order = Order.of(carry).after(time_step)
        *_, chosen = self.consider(time_step, order)
        return order.carry, self.distribution(chosen, time_step.mask, self.log_std).sample(noise)
