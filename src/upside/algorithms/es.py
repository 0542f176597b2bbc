"""An evolution strategy. Salimans et al. 2017, arXiv 1703.03864; Mania et al., arXiv 1803.07055.

Try the weights a little way along random directions and along their opposites, all on the same
episodes, and move towards the sides that did better.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from upside.core.errors import UsageError
from upside.core.experience import Clock, Results, Scores, TimeStep
from upside.core.protocols import Metrics, NeuralAlgorithm
from upside.core.settings import setting
from upside.core.spec import Spec
from upside.core.stored import stored
from upside.maths.distributions import best_action
from upside.maths.evolution import Strategy
from upside.maths.optimiser import Optimiser
from upside.maths.schedules import scheduled
from upside.networks.encoder import Encoder
from upside.networks.layers import MLP, Initialiser, Memoryless, refilled, replace


@stored("encoder", "head")
class DirectPolicy(Memoryless):
    """A deterministic network, whose outputs are read as the action."""

    encoder: Encoder
    head: MLP

    def __call__(self, carry: Array, time_step: TimeStep, noise: Array) -> tuple[Array, Array]:
        outputs = self.head(self.encoder(time_step))
        return carry, best_action(outputs, time_step.mask, self.encoder.spec)

    def weights(self) -> Array:
        """Return all that evolves, as one vector. The normaliser does not."""
        return ravel_pytree((self.encoder.features, self.head))[0]

    def with_weights(self, weights: Array) -> DirectPolicy:
        features, head = ravel_pytree((self.encoder.features, self.head))[1](weights)
        return DirectPolicy(replace(self.encoder, features=features), head)


@stored("policy", "strategy")
class ESState(NamedTuple):
    policy: DirectPolicy
    strategy: Strategy


@dataclass(frozen=True, kw_only=True)
class ES(NeuralAlgorithm[ESState]):
    """Evolves the weights by whole-episode returns alone, so late rewards cost it nothing."""

    name = "es"
    default_steps = 2_000_000

    n_envs: int = setting(32, "Copies of the environment that run side by side.", least=1)
    net_arch: tuple[int, ...] = setting((), "Widths of the hidden layers; empty: linear.", least=1)
    n_delta: int = setting(16, "Directions in a generation. Each is tried both ways.", least=1)
    n_top: int | None = setting(
        None, "Follow only this many best directions; none: rank all.", least=1
    )
    n_eval_episodes: int = setting(1, "Episodes that each member plays.", least=1)
    delta_std: float = setting(0.1, "How far along a direction the weights are tried.", above=0)
    alive_bonus_offset: float = setting(0.0, "Added to each step's reward when members compete.")
    learning_rate: float = setting(0.05, "The step size.", above=0)
    lr_schedule: Literal["linear", "constant"] = setting("linear", "Whether it falls to zero.")
    optimizer: Literal["sgd", "adam"] = setting("sgd", "Plain ascent, or Adam.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.n_top or 0) > self.n_delta:
            raise UsageError(f"n_top must be at most n_delta, {self.n_delta}, not {self.n_top}")

    @property
    def optimiser(self) -> Optimiser:
        return Optimiser.named(self.optimizer)

    def plan(self, spec: Spec) -> Scores:
        members = 2 * self.n_delta
        return Scores(
            min(self.n_envs, members * self.n_eval_episodes), members, self.n_eval_episodes
        )

    def init(self, spec: Spec, key: Array) -> ESState:
        draw = Initialiser(key)
        encoder = Encoder(spec, draw, self.normalize, self.encoder)
        widths = (encoder.size, *self.net_arch, spec.discrete_values + spec.continuous_dims)
        policy = DirectPolicy(encoder, MLP(widths, self.activation, draw, last_gain=0.0))
        strategy = Strategy.around(policy.weights(), self.n_delta, self.optimiser, draw.key())
        return ESState(policy, strategy)

    def policy(self, state: ESState) -> DirectPolicy:
        return state.policy

    def behaviour(self, state: ESState, clock: Clock) -> DirectPolicy:
        return jax.vmap(state.policy.with_weights)(state.strategy.ask(self.delta_std))

    def learn(
        self, state: ESState, results: Results, clock: Clock, key: Array
    ) -> tuple[ESState, Metrics]:
        scores = (results.returns + self.alive_bonus_offset * results.lengths).mean(axis=1)
        rate = scheduled(self.learning_rate, self.lr_schedule, clock)
        strategy = state.strategy.tell(scores, self.n_top, self.optimiser, rate, key)
        policy = state.policy.with_weights(strategy.centre)
        policy = replace(policy, encoder=policy.encoder.observe_sums(results))
        return ESState(policy, strategy), {"score_spread": scores.std()}

    def warm_start(self, state: ESState, policy: DirectPolicy, trained: ESState | None) -> ESState:
        policy = refilled(state.policy, policy)
        return ESState(policy, state.strategy._replace(centre=policy.weights()))
