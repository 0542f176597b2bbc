"""Networks that are a graph of single neurons, and the mutations that grow them.

Sources are the inputs, a bias, then the hidden nodes. Targets are the hidden nodes, then the
outputs. A hidden node feeds only later ones, so one pass in order evaluates the graph.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from upside.core.experience import TimeStep
from upside.core.stored import stored
from upside.maths.distributions import best_action
from upside.networks.encoder import Encoder
from upside.networks.layers import Memoryless, replace

ACTIVATIONS = ("linear", "step", "sin", "cos", "gauss", "tanh", "sigmoid", "negate", "abs", "relu")
# The chances of: another activation, a split connection, a new one, and one enabled again.
_MUTATION_ODDS = (0.5, 0.25, 0.2, 0.05)


def activate(kind: Int[Array, ""], x: Float[Array, ""]) -> Float[Array, ""]:
    """Apply one of `ACTIVATIONS`. Related ones share their costly function."""
    wave = jnp.sin(math.pi * (x + 0.5 * (kind == 3)))
    bend = jnp.tanh(jnp.where(kind == 6, x / 2, x))
    results = [x, 1.0 * (x > 0), wave, wave, jnp.exp(-x * x / 2), bend, (bend + 1) / 2, -x, abs(x)]
    value = jnp.maximum(x, 0)
    for number, result in enumerate(results):
        value = jnp.where(kind == number, result, value)
    return value.clip(-1e6, 1e6)


@jax.custom_batching.custom_vmap
def _most(count: Array) -> Array:
    """Return the count, or under `vmap` the largest of all, so that one loop serves every lane."""
    return count


@_most.def_vmap
def _most_of_batch(size: int, batched: list[bool], count: Array) -> tuple[Array, bool]:
    return count.max(), False


def _one_of(allowed: Bool[Array, "*shape"], draw: Array) -> tuple[Array, ...]:
    """Pick an allowed place uniformly."""
    place = (allowed.ravel().cumsum() > draw * allowed.sum()).argmax()
    return jnp.unravel_index(place, allowed.shape)


def _possible_links(shape: tuple[int, ...], hidden: int, used: Array) -> tuple[Array, Array, Array]:
    """Number sources and targets so that hidden nodes count from 0, and flag the forward links."""
    source, target = jnp.arange(hidden - shape[0], hidden)[:, None], jnp.arange(shape[1])
    exists = (source < used) & ((target < used) | (target >= hidden))
    return source, target, exists & (source < target)


@stored("enabled", "disabled", "activations", "used")
class Genome(NamedTuple):
    """A graph without weights."""

    enabled: Bool[Array, "sources targets"]
    disabled: Bool[Array, "sources targets"]
    activations: Int[Array, "hidden"]
    used: Int[Array, ""]  # hidden nodes

    @classmethod
    def minimal(cls, draws: Float[Array, "inputs_and_bias outputs"], hidden: int) -> Genome:
        """Start with no hidden node, and about half of the direct connections enabled."""
        enabled, disabled = (
            jnp.pad(on, [(0, hidden), (hidden, 0)]) for on in (draws < 0.5, draws >= 0.5)
        )
        return cls(enabled, disabled, jnp.zeros(hidden, int), jnp.zeros((), int))

    def mutated(self, draws: Float[Array, "4"]) -> Genome:
        """Make one change, chosen among those that are possible."""
        hidden = len(self.activations)
        *_, possible = _possible_links(self.enabled.shape, hidden, self.used)
        missing = possible & ~self.enabled & ~self.disabled
        can_split = self.enabled.any() & (self.used < hidden)
        applicable = jnp.array([self.used > 0, can_split, missing.any(), self.disabled.any()])
        odds = (jnp.array(_MUTATION_ODDS) * applicable).cumsum()

        node = (draws[1] * self.used).astype(int)
        shift = 1 + (draws[2] * (len(ACTIVATIONS) - 1)).astype(int)
        other = (self.activations[node] + shift) % len(ACTIVATIONS)
        revived = _one_of(self.disabled, draws[1])
        children = [
            self._replace(activations=self.activations.at[node].set(other)),
            self._split(draws[1:]),
            self._replace(enabled=self.enabled.at[_one_of(missing, draws[1])].set(True)),
            self._replace(
                enabled=self.enabled.at[revived].set(True),
                disabled=self.disabled.at[revived].set(False),
            ),
            self,
        ]
        chosen = (odds <= draws[0] * odds[-1]).sum()
        return jax.tree.map(lambda *each: jax.lax.select_n(chosen, *each), *children)

    def _split(self, draws: Float[Array, "3"]) -> Genome:
        """Put a new node on a connection, anywhere in the order between its two ends."""
        hidden, (sources, targets) = len(self.activations), self.enabled.shape
        first = sources - hidden
        source, target = _one_of(self.enabled, draws[0])
        kind = (draws[1] * len(ACTIVATIONS)).astype(int)
        enabled = self.enabled.at[source, target].set(False)
        enabled = enabled.at[source, self.used].set(True).at[first + self.used, target].set(True)
        disabled = self.disabled.at[source, target].set(True)

        earliest, latest = jnp.maximum(source - first + 1, 0), jnp.minimum(target, self.used)
        place = earliest + (draws[2] * (latest - earliest + 1)).astype(int)
        nodes = jnp.arange(hidden)
        order = jnp.where(
            nodes == place, self.used, nodes - ((nodes > place) & (nodes <= self.used))
        )
        rows = jnp.concatenate([jnp.arange(first), first + order])
        columns = jnp.concatenate([order, jnp.arange(hidden, targets)])
        activations = self.activations.at[self.used].set(kind)[order]
        return Genome(
            enabled[rows][:, columns], disabled[rows][:, columns], activations, self.used + 1
        )


@stored("encoder", "weights", "links", "activations", "used", "shared_weight")
class GraphPolicy(Memoryless):
    """A genome with weights: one that all connections share, until they are tuned."""

    encoder: Encoder
    weights: Float[Array, "sources targets"]  # zero where there is no connection
    links: Bool[Array, "sources targets"]  # the connections that the search found
    activations: Int[Array, "hidden"]
    used: Int[Array, ""]
    shared_weight: Float[Array, ""]

    @classmethod
    def of(cls, encoder: Encoder, genome: Genome, weight: Array | float) -> GraphPolicy:
        weight = jnp.float32(weight)
        return cls(
            encoder,
            genome.enabled * weight,
            genome.enabled,
            genome.activations,
            genome.used,
            weight,
        )

    def sharing(self, weight: Array | float) -> GraphPolicy:
        """Return the same graph with this weight on every connection."""
        weight = jnp.float32(weight)
        return replace(self, weights=self.links * weight, shared_weight=weight)

    def outer_links(self) -> Bool[Array, "sources targets"]:
        """Return every possible link from an input, or to an output."""
        hidden = len(self.activations)
        source, target, possible = _possible_links(self.links.shape, hidden, self.used)
        return possible & ((source < 0) | (target >= hidden))

    def __call__(self, carry: Array, time_step: TimeStep, noise: Array) -> tuple[Array, Array]:
        inputs, hidden = jnp.append(self.encoder(time_step), 1), len(self.activations)

        def fire(node: Array, sums: Array) -> Array:
            value = activate(self.activations[node], sums[node])
            return sums + value * self.weights[len(inputs) + node]

        direct = (inputs[:, None] * self.weights[: len(inputs)]).sum(0)
        outputs = jax.lax.fori_loop(0, _most(self.used), fire, direct)[hidden:]
        return carry, best_action(outputs, time_step.mask, self.encoder.spec)
