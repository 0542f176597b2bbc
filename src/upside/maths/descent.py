"""Gradient descent, with the step size given at each step so that it can follow the clock."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from upside.core.experience import Clock, Tensor

Tree = TypeVar("Tree")


def scheduled(rate: float, schedule: str, clock: Clock) -> Tensor:
    """Return the step size now: constant, or falling in a line to zero at the budget's end."""
    return rate * clock.remaining if schedule == "linear" else rate


def falling(fraction: float, clock: Clock) -> Tensor:
    """Go in a line from 1 to 0 over the first `fraction` of the budget."""
    return jnp.maximum(1 - (1 - clock.remaining) / fraction, 0) if fraction else 0.0


def towards(start: Tree, goal: Tree, share: Tensor) -> Tree:
    """Move each array a share of the way. Equal arrays stay exactly equal."""
    return jax.tree.map(lambda old, new: old + share * (new - old), start, goal)


@dataclass(frozen=True)
class Descent:
    """Adam, RMSprop or plain descent, after clipping the gradient's norm."""

    method: str = "adam"
    max_norm: float | None = None
    epsilon: float = 1e-8

    def _direction(self) -> optax.GradientTransformation:
        scale = {
            "adam": optax.scale_by_adam(eps=self.epsilon),
            "rmsprop": optax.scale_by_rms(0.99, self.epsilon, eps_in_sqrt=False),
            "sgd": optax.identity(),
        }[self.method]
        clip = optax.clip_by_global_norm(self.max_norm) if self.max_norm else optax.identity()
        # On one flat vector the update is a few kernels, instead of a few for each array.
        return optax.flatten(optax.chain(clip, scale))

    def init(self, weights: Any) -> optax.OptState:
        return self._direction().init(weights)

    def step(
        self, weights: Tree, gradient: Tree, state: optax.OptState, rate: Tensor
    ) -> tuple[Tree, optax.OptState]:
        """Take one step. `rate` is a number, or a tree with one for each part of the weights."""

        def move(rate: Tensor, part: Any, direction: Any) -> Any:
            return jax.tree.map(lambda weight, d: weight - rate * d, part, direction)

        direction, state = self._direction().update(gradient, state)
        return jax.tree.map(move, rate, weights, direction), state
