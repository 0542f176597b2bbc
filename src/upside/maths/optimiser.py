"""Gradient steps by any Optax chain, which leave running statistics alone."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from upside.core.experience import Tensor
from upside.maths.moments import Statistics


def _is_statistics(node: Any) -> bool:
    return isinstance(node, Statistics)


def _weights_only[Tree](tree: Tree) -> Tree:
    """Put zeros in place of the statistics. Checkpoints keep a place for each in Adam's moments."""
    return jax.tree.map(
        lambda node: jax.tree.map(jnp.zeros_like, node) if _is_statistics(node) else node,
        tree,
        is_leaf=_is_statistics,
    )


class Optimiser(NamedTuple):
    """An Optax chain with a learning rate of 1, such as `optax.adamw(1.0)`.

    The real rate is given at each step, so that it can follow the clock.
    """

    chain: optax.GradientTransformation

    @classmethod
    def named(cls, name: str, max_norm: float | None = None, eps: float = 1e-8) -> Optimiser:
        """Return "adam", "rmsprop" or "sgd", after clipping the gradient's norm."""
        clip = optax.clip_by_global_norm(max_norm) if max_norm else optax.identity()
        scale = {
            "adam": optax.scale_by_adam(eps=eps),
            "rmsprop": optax.scale_by_rms(0.99, eps, eps_in_sqrt=False),
            "sgd": optax.identity(),
        }[name]
        # On one flat vector the update is a few kernels, instead of a few for each array.
        return cls(optax.flatten(optax.chain(clip, scale, optax.scale(-1))))

    def init(self, network: Any) -> optax.OptState:
        return self.chain.init(_weights_only(network))

    def step[Tree](
        self, network: Tree, gradient: Tree, state: optax.OptState, rate: Tensor
    ) -> tuple[Tree, optax.OptState]:
        """Take one step. `rate` is a number, or a tree with one for each part of the network."""

        def move(rate: Tensor, part: Any, updates: Any) -> Any:
            return jax.tree.map(
                lambda old, update: old if _is_statistics(old) else old + rate * update,
                part,
                updates,
                is_leaf=_is_statistics,
            )

        updates, state = self.chain.update(_weights_only(gradient), state, _weights_only(network))
        return jax.tree.map(move, rate, network, updates), state


def soft_update[Tree](target: Tree, online: Tree, tau: Tensor) -> Tree:
    """Return target + τ (online − target). Equal arrays stay exactly equal."""
    return jax.tree.map(lambda old, new: old + tau * (new - old), target, online)
