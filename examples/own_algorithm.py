"""A whole algorithm: the cross-entropy method, on a linear policy.

It tries a population of weights, and moves to the mean and the spread of the best.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

import upside
from upside.core.experience import Scores
from upside.core.protocols import Algorithm
from upside.core.settings import setting
from upside.maths.distributions import best_action
from upside.networks.encoder import Encoder
from upside.networks.layers import Initialiser, Memoryless


class Linear(Memoryless):
    encoder: Encoder
    weights: jax.Array

    def __call__(self, carry, time_step, noise):
        outputs = self.encoder(time_step) @ self.weights
        return carry, best_action(outputs, time_step.mask, self.encoder.spec)


class State(NamedTuple):
    centre: Linear
    tried: jax.Array  # the weights of each member of the next population


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(Algorithm):
    """Refits a normal distribution over the weights to its best draws."""

    name = "cross-entropy"
    default_steps = 200_000

    population: int = setting(48, "Policies in a generation.", least=2)
    elite: int = setting(8, "The best of them, to which the next is fitted.", least=1)

    def plan(self, spec):
        return Scores(lanes=self.n_envs, members=self.population, episodes=1)

    def init(self, spec, key):
        draw = Initialiser(key)
        encoder = Encoder(spec, draw, normalize=False)
        shape = encoder.size, spec.discrete_values + spec.continuous_dims
        return State(Linear(encoder, jnp.zeros(shape)), draw.normal(self.population, *shape))

    def policy(self, state):
        return state.centre

    def behaviour(self, state, clock):
        return jax.vmap(lambda weights: Linear(state.centre.encoder, weights))(state.tried)

    def learn(self, state, results, clock, key):
        best = state.tried[jax.lax.top_k(results.returns.mean(axis=1), self.elite)[1]]
        mean, spread = best.mean(0), best.std(0) + 0.1 * clock.remaining
        tried = mean + spread * jax.random.normal(key, state.tried.shape)
        return State(Linear(state.centre.encoder, mean), tried), {"spread": spread.mean()}


if __name__ == "__main__":
    upside.train("CartPole-v1", CrossEntropy(), eval_episodes=20)
