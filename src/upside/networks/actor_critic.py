"""The stochastic policy and the state value that the policy-gradient family shares."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from upside.core.experience import TimeStep, Trajectory
from upside.core.protocols import NeuralAlgorithm
from upside.core.settings import setting
from upside.core.spec import Spec
from upside.core.stored import stored
from upside.maths.batches import Rows
from upside.maths.distributions import Distribution
from upside.maths.moments import Moments, masked_mean
from upside.networks.encoder import Encoder
from upside.networks.layers import MLP, Initialiser, replace
from upside.networks.memory import MemorySettings, memory_cell

_RETURNS_REMEMBERED = 20_000


@dataclass(frozen=True, kw_only=True)
class ActorSettings[State](MemorySettings[State]):
    """The settings of an `Actor`."""

    log_std_init: float = setting(-0.5, "Log of the starting spread of continuous actions.")


@stored("encoder", "cell", "head", "log_std")
class Actor(eqx.Module):
    """Encoder, optional memory, and a head that gives the distribution of actions."""

    encoder: Encoder
    cell: eqx.nn.GRUCell | None
    head: MLP
    log_std: Float[Array, "dims"]
    spec: Spec = eqx.field(static=True)
    size: int = eqx.field(static=True)  # of the features

    def __init__(self, settings: ActorSettings[Any], spec: Spec, draw: Initialiser) -> None:
        self.encoder, self.spec = Encoder(spec, draw, settings.normalize, settings.encoder), spec
        inputs, memory = self.encoder.size, settings.memory_width
        self.cell = memory_cell(inputs, memory, draw) if memory else None
        self.size = inputs + memory
        widths = (self.size, *settings.net_arch, spec.discrete_values + spec.continuous_dims)
        self.head = MLP(widths, settings.activation, draw, last_gain=0.01)
        self.log_std = jnp.full(spec.continuous_dims, settings.log_std_init, jnp.float32)

    def initial_carry(self, noise: Array) -> Array:
        return jnp.zeros(self.size - self.encoder.size)

    def __call__(self, carry: Array, time_step: TimeStep, noise: Array) -> tuple[Array, Array]:
        carry, features = self.encode(carry, time_step)
        return carry, self.distribution(features, time_step.mask).sample(noise)

    def distribution(self, features: Array, mask: Array) -> Distribution:
        return Distribution.of(self.head(features), self.log_std, mask, self.spec)

    def encode(self, carry: Array, time_step: TimeStep) -> tuple[Array, Array]:
        """Return the next carry and the features, for independent steps."""
        encoded = self.encoder(time_step)
        carry = self._remember(carry, encoded)
        return carry, jnp.concatenate([encoded, carry], axis=-1)

    def encode_sequences(self, carry: Array, time_step: TimeStep) -> Float[Array, "B L size"]:
        """Return features for [B, L] runs of steps, with the gradient flowing along each run."""
        encoded = self.encoder(time_step)
        if self.cell is None:
            return encoded

        def step(carry: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            encoded, elapsed = inputs
            carry = self._remember(jnp.where(elapsed[:, None] == 0, 0, carry), encoded)
            return carry, carry

        _, carries = jax.lax.scan(step, carry[:, 0], (encoded.swapaxes(0, 1), time_step.elapsed.T))
        return jnp.concatenate([encoded, carries.swapaxes(0, 1)], axis=-1)

    def carries(self, time_step: TimeStep) -> Float[Array, "T lanes memory"]:
        """Return the memory that the actor would have had before each step of whole episodes."""
        blank = jnp.zeros((time_step.elapsed.shape[1], self.size - self.encoder.size))

        def step(carry: Array, seen: TimeStep) -> tuple[Array, Array]:
            carry = jnp.where(seen.elapsed[:, None] == 0, 0, carry)
            return self.encode(carry, seen)[0], carry

        return jax.lax.scan(step, blank, time_step)[1]

    def _remember(self, carry: Array, encoded: Array) -> Array:
        if self.cell is None:
            return carry
        return jnp.vectorize(self.cell.__call__, signature="(i),(h)->(h)")(encoded, carry)

    def observe(self, trajectory: Trajectory) -> Actor:
        return replace(self, encoder=self.encoder.observe(trajectory.time_step, trajectory.valid))


@stored("head", "returns")
class Critic(eqx.Module):
    """A state value. Its head predicts standardised returns, so rewards may have any scale."""

    head: MLP
    returns: Moments

    def __init__(
        self, settings: NeuralAlgorithm[Any], inputs: int, draw: Initialiser, *shape: int
    ) -> None:
        """With a `shape`, it values several kinds of reward at once."""
        widths = (inputs, *settings.net_arch, math.prod(shape))
        self.head = MLP(widths, settings.activation, draw, last_gain=0.0)
        self.returns = Moments.empty(*shape)

    def __call__(self, features: Array) -> Array:
        return self.returns.mean + self.returns.std * self._standardised(features)

    def squared_error(self, features: Array, targets: Array) -> Array:
        """Return the squared error, in standard deviations of the returns."""
        return (self._standardised(features) - self.returns.standardise(targets)) ** 2

    def _standardised(self, features: Array) -> Array:
        return self.head(features).reshape(features.shape[:-1] + self.returns.mean.shape)

    def observe(self, targets: Array, valid: Array) -> Critic:
        """Update the statistics, and undo their effect on values (PopArt, arXiv 1602.07714)."""
        old, (*hidden, last) = self.returns, self.head.layers
        new = old.merge(Moments.of(targets, valid), _RETURNS_REMEMBERED)
        stretch, shift = (
            jnp.where(old.size > 0, x / new.std, 0) for x in (old.std, old.mean - new.mean)
        )
        last = replace(last, weight=last.weight * stretch, bias=last.bias * stretch + shift)
        return replace(self, head=replace(self.head, layers=(*hidden, last)), returns=new)


@stored("actor", "critic")
class ActorCritic(NamedTuple):
    """The two heads, which share the actor's encoder and memory."""

    actor: Actor
    critic: Critic

    @classmethod
    def create(cls, settings: ActorSettings[Any], spec: Spec, key: Array) -> ActorCritic:
        draw = Initialiser(key)
        actor = Actor(settings, spec, draw)
        return cls(actor, Critic(settings, actor.size, draw))

    def evaluate(self, steps: Trajectory, returns: Array) -> tuple[Array, Array, Array]:
        """Return log π of the actions in [B, L] steps, the mean value loss and the mean entropy."""
        features = self.actor.encode_sequences(steps.carry, steps.time_step)
        distribution = self.actor.distribution(features, steps.time_step.mask)
        value_loss = masked_mean(self.critic.squared_error(features, returns), steps.valid)
        entropy = masked_mean(distribution.entropy(), steps.valid)
        return distribution.log_prob(steps.action), value_loss, entropy

    def evaluate_window(self, window: Trajectory) -> tuple[Array, Array, Array]:
        """Return log π(a | s), V(s) and V(s′) for every step of a window, in one batch."""

        def evaluate(steps: Trajectory) -> tuple[Array, Array]:
            _, features = self.actor.encode(steps.carry, steps.time_step)
            distribution = self.actor.distribution(features, steps.time_step.mask)
            return distribution.log_prob(steps.action), self.critic(features)

        # The activations of a whole window of images would not fit in the cache, or in memory.
        images = self.actor.spec.images
        log_prob, value = jax.lax.map(evaluate, window) if images else evaluate(window)
        # The next step's value is in the next row, but at a time limit and at the window's end.
        cut = window.valid & jnp.asarray(window.truncated).at[-1].set(True)
        cut_values = Rows.of(cut).map(self.next_value, window, chunk=cut.shape[1])
        return log_prob, value, jnp.where(cut, cut_values, jnp.roll(value, -1, axis=0))

    def next_value(self, steps: Trajectory) -> Array:
        """Return V(s′) of independent steps."""
        carry, _ = self.actor.encode(steps.carry, steps.time_step)
        return self.critic(self.actor.encode(carry, steps.next_time_step)[1])

    def observe_inputs(self, steps: Trajectory) -> ActorCritic:
        """Add these observations to the normaliser's statistics."""
        return self._replace(actor=self.actor.observe(steps))

    def observe_returns(self, returns: Array, valid: Array) -> ActorCritic:
        """Add these targets to the critic's statistics."""
        return self._replace(critic=self.critic.observe(returns, valid))
