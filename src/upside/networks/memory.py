"""Recurrent memory, and the features of replayed steps with it or without."""

from __future__ import annotations

from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from upside.core.experience import Sequences, TimeStep
from upside.core.protocols import NeuralAlgorithm
from upside.core.settings import setting
from upside.core.spec import Spec
from upside.core.stored import stored
from upside.networks.encoder import Encoder
from upside.networks.layers import Initialiser, replace


@dataclass(frozen=True, kw_only=True)
class MemorySettings[State](NeuralAlgorithm[State]):
    """The settings of an algorithm that can remember."""

    memory: bool = setting(False, "Remember earlier steps of the episode, in a GRU.")
    memory_size: int = setting(64, "Width of the GRU.", least=1)
    sequence_length: int = setting(16, "Steps that the memory's gradient reaches back.", least=1)

    @property
    def memory_width(self) -> int:
        return self.memory_size * self.memory

    @property
    def unroll(self) -> int:
        """The number of consecutive steps that learning must keep together."""
        return self.sequence_length if self.memory else 1


def memory_cell(inputs: int, size: int, draw: Initialiser) -> eqx.nn.GRUCell:
    """Start with inputs that register clearly, and an update gate that leans to keeping."""
    weights = draw.normal(3 * size, inputs) / inputs**0.5
    bias = jnp.repeat(jnp.array([0.0, 1.0, 0.0]), size)
    return replace(eqx.nn.GRUCell(inputs, size, key=draw.key()), weight_ih=weights, bias=bias)


@stored("cell")
class Memory(eqx.Module):
    """A GRU over the observations and actions before the present step. It may have no width."""

    cell: eqx.nn.GRUCell | None
    spec: Spec = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(self, size: int, encoder: Encoder, draw: Initialiser) -> None:
        self.size, self.spec = size, encoder.spec
        inputs = encoder.size + self.spec.discrete_values + self.spec.continuous_dims
        self.cell = memory_cell(inputs, size, draw) if size else None

    def after(self, carry: Array, encoded: Array, action: Array) -> Array:
        """Return the carry once this observation has been answered by this action."""
        if self.cell is None:
            return carry
        sizes = self.spec.discrete_sizes
        chosen = [action[..., i, None] == jnp.arange(size) for i, size in enumerate(sizes)]
        inputs = jnp.concatenate([encoded, *chosen, action[..., len(sizes) :]], axis=-1)
        return jnp.vectorize(self.cell.__call__, signature="(i),(h)->(h)")(inputs, carry)

    def along(self, encoder: Encoder, runs: Sequences) -> Float[Array, "slots features"]:
        """Return the features at every slot of some runs, each begun from its stored carry."""

        def step(carry: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            encoded, action, elapsed = inputs
            carry = jnp.where(elapsed[:, None] == 0, 0, carry)
            return self.after(carry, encoded, action), carry

        encoded = encoder(runs.time_step)
        _, carries = jax.lax.scan(step, runs.carry, (encoded, runs.action, runs.time_step.elapsed))
        return jnp.concatenate([encoded, carries], axis=-1).reshape(-1, encoder.size + self.size)

    def features(
        self, encoder: Encoder, now: TimeStep, later: TimeStep, runs: Sequences | None
    ) -> tuple[Array, Array]:
        """Return the features of a minibatch's steps, and of those that their targets rest on."""
        if runs is None:
            return encoder(now), encoder(later)
        features = self.along(encoder, runs)
        return features[: len(runs.later)], features[runs.later]
