"""REINFORCE. Williams 1992.

Play N episodes, step along (1/N) Σ_episodes Σ_t (credit_t − baseline) ∇ log π(a_t | s_t), and
discard them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from upside.core.experience import Clock, Trajectory
from upside.core.protocols import CANDIDATES, Episodic, Metrics
from upside.core.settings import setting
from upside.core.spec import Spec
from upside.core.stored import stored
from upside.maths.batches import sequences, take
from upside.maths.moments import Moments, masked_mean
from upside.maths.optimiser import Optimiser
from upside.maths.returns import reward_to_go
from upside.maths.schedules import scheduled
from upside.networks.actor_critic import Actor, ActorCritic, ActorSettings, Critic
from upside.networks.layers import refilled

_CHUNK = 256  # steps whose gradient is taken at once
_BATCHES_REMEMBERED = 4


@stored(
    "actor", "critic", "past_credit", opt_state="optimiser", critic_opt_state="critic_optimiser"
)
class ReinforceState(NamedTuple):
    actor: Actor
    opt_state: optax.OptState
    critic: Critic
    critic_opt_state: optax.OptState
    past_credit: Moments


@dataclass(frozen=True, kw_only=True)
class REINFORCE(ActorSettings[ReinforceState], Episodic[ReinforceState]):
    """The plain policy gradient, from whole episodes."""

    name = "reinforce"
    default_steps = 1_000_000

    candidates: int = setting(12, CANDIDATES, least=0, most=100)
    credit: Literal["reward_to_go", "episode"] = setting(
        "reward_to_go", "What an action is credited with: later rewards, or the whole return."
    )
    baseline: Literal["value", "mean", "constant", "none"] = setting(
        "value", "Taken off the credit: a learned state value, past credit's mean, or a constant."
    )
    baseline_constant: float = setting(0.0, "The constant, for baseline=constant.")
    gamma: float = setting(0.99, "Discount of the reward-to-go.", least=0, most=1)
    optimizer: Literal["adam", "sgd"] = setting("adam", "Adam, or plain ascent θ ← θ + η∇.")
    learning_rate: float = setting(5e-3, "The policy's step size.", above=0)
    lr_schedule: Literal["constant", "linear"] = setting("constant", "Whether it falls to zero.")
    value_learning_rate: float = setting(1e-3, "Adam's step size for baseline=value.", above=0)
    ent_coef: float = setting(0.0, "Weight of the entropy bonus.", least=0)

    @property
    def optimiser(self) -> Optimiser:
        return Optimiser.named(self.optimizer)

    @property
    def critic_optimiser(self) -> Optimiser:
        return Optimiser.named("adam")

    def init(self, spec: Spec, key: Array) -> ReinforceState:
        actor, critic = ActorCritic.create(self, spec, key)
        opt_state, critic_opt_state = self.optimiser.init(actor), self.critic_optimiser.init(critic)
        return ReinforceState(actor, opt_state, critic, critic_opt_state, Moments.empty())

    def policy(self, state: ReinforceState) -> Actor:
        return state.actor

    def learn(
        self, state: ReinforceState, episodes: Trajectory, clock: Clock, key: Array
    ) -> tuple[ReinforceState, Metrics]:
        credits = self.credits(state, episodes)
        latest = Moments.of(credits, episodes.valid)
        past_credit = state.past_credit.merge(latest, _BATCHES_REMEMBERED * latest.size)
        # Adam ignores the gradient's scale, so this only frees `ent_coef` from the reward's units.
        scale = past_credit.std if self.optimizer == "adam" else 1.0

        # The gradient is summed over chunks of the steps that exist, so padding costs nothing.
        begun = episodes.valid[:: self.unroll].ravel()
        starts, size = jnp.nonzero(begun, size=begun.size)[0], max(_CHUNK // self.unroll, 1)
        chunks = (begun.sum() + size - 1) // size

        def add_chunk(chunk: Array, sums: tuple[Any, ...]) -> tuple[Any, ...]:
            gradient, entropy, critic, critic_opt_state = sums
            picks = jnp.arange(size) * chunks + chunk
            (steps, credit), exists = sequences((episodes, credits), starts[picks], self.unroll)
            steps = steps._replace(valid=steps.valid & exists & (picks < begun.sum())[:, None])
            part, (features, more) = jax.grad(self.loss, has_aux=True)(
                state.actor, state, steps, credit, scale
            )
            if self.baseline == "value":
                critic_gradient = jax.grad(baseline_loss)(critic, features, credit, steps.valid)
                critic, critic_opt_state = self.critic_optimiser.step(
                    critic, critic_gradient, critic_opt_state, self.value_learning_rate
                )
            return jax.tree.map(jnp.add, gradient, part), entropy + more, critic, critic_opt_state

        zeros = jax.tree.map(jnp.zeros_like, state.actor)
        start = zeros, 0.0, state.critic.observe(credits, episodes.valid), state.critic_opt_state
        gradient, entropy, critic, critic_opt_state = jax.lax.fori_loop(0, chunks, add_chunk, start)

        rate = scheduled(self.learning_rate, self.lr_schedule, clock)
        actor, opt_state = self.optimiser.step(state.actor, gradient, state.opt_state, rate)
        metrics = {"entropy": entropy / latest.size, "gradient_norm": optax.tree.norm(gradient)}
        actor = actor.observe(episodes)
        return ReinforceState(actor, opt_state, critic, critic_opt_state, past_credit), metrics

    def credits(self, state: ReinforceState, episodes: Trajectory) -> Array:
        """Return the credit of each step."""
        # A baseline that the user chose is in the environment's own units.
        own_units = self.baseline in ("constant", "none")
        rewards = episodes.next_time_step.reward if own_units else episodes.reward
        rewards = jnp.where(episodes.valid, rewards, 0)
        if self.credit == "episode":
            return jnp.broadcast_to(rewards.sum(0), rewards.shape)
        if self.baseline == "value" and self.gamma < 1:
            # The critic stands in for the rewards that a time limit cut off.
            where = episodes.valid.sum(0) - 1, jnp.arange(rewards.shape[1])
            last = take(episodes, *where)
            next_value = ActorCritic(state.actor, state.critic).next_value(last)
            rewards = rewards.at[where].add(jnp.where(last.truncated, self.gamma * next_value, 0))
        return reward_to_go(rewards, ~episodes.valid, self.gamma)

    def baselines(self, state: ReinforceState, features: Array) -> Any:
        """Return what is taken off the credit. It comes from earlier episodes, so adds no bias."""
        if self.baseline == "value":
            return state.critic(jax.lax.stop_gradient(features))
        if self.baseline == "mean":
            return state.past_credit.mean
        return self.baseline_constant if self.baseline == "constant" else 0.0

    def loss(
        self, actor: Actor, state: ReinforceState, steps: Trajectory, credit: Array, scale: Any
    ) -> tuple[Array, tuple[Array, Array]]:
        """Return −(1/N) Σ (credit − baseline) log π(a | s), with the features and the entropy."""
        features = actor.encode_sequences(steps.carry, steps.time_step)
        distribution = actor.distribution(features, steps.time_step.mask)
        weight = (credit - self.baselines(state, features)) / scale
        entropy = distribution.entropy()
        objective = weight * distribution.log_prob(steps.action) + self.ent_coef * entropy
        total, entropy = (jnp.where(steps.valid, x, 0).sum() for x in (objective, entropy))
        return -total / self.n_episodes, (features, entropy)

    def warm_start(
        self, state: ReinforceState, policy: Actor, trained: ReinforceState | None
    ) -> ReinforceState:
        source = trained or state
        actor, critic = refilled((state.actor, state.critic), (policy, source.critic))
        return state._replace(actor=actor, critic=critic, past_credit=source.past_credit)


def baseline_loss(critic: Critic, features: Array, credit: Array, valid: Array) -> Array:
    """Return the mean of (V(s) − credit)², in standard deviations of the credit."""
    return masked_mean(critic.squared_error(features, credit), valid)
