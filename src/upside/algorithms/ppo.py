"""Proximal policy optimisation. Schulman et al. 2017, arXiv 1707.06347."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from upside.core.experience import Clock, Steps, Trajectory
from upside.core.protocols import Metrics
from upside.core.settings import setting
from upside.core.spec import Spec
from upside.maths.batches import minibatches, sequences
from upside.maths.descent import Descent, scheduled
from upside.maths.moments import Moments, masked_mean
from upside.networks.actor_critic import Actor, ActorCritic, ActorSettings, Appraisal


class State(NamedTuple):
    networks: ActorCritic
    optimiser: optax.OptState


@dataclass(frozen=True, kw_only=True)
class PPO(ActorSettings[State]):
    """Policy gradient with a critic, several clipped steps on each window. The all-rounder."""

    name = "ppo"

    n_envs: int = setting(32, "Copies of the environment that run side by side.", least=1)
    n_steps: int = setting(32, "Steps of each copy between updates.", least=1)
    batch_size: int = setting(256, "Steps in a minibatch.", least=1)
    n_epochs: int = setting(8, "Passes over each window.", least=1)
    learning_rate: float = setting(2e-3, "Adam's step size.", above=0)
    lr_schedule: Literal["linear", "constant"] = setting("linear", "Whether it falls to zero.")
    gamma: float = setting(0.995, "Discount.", least=0, most=1)
    gae_lambda: float = setting(
        0.92, "From trusting the critic, 0, to the rewards, 1.", least=0, most=1
    )
    clip_range: float = setting(0.2, "How far an action's probability ratio may move.", above=0)
    ent_coef: float = setting(0.005, "Weight of the entropy bonus.", least=0)
    vf_coef: float = setting(0.5, "Weight of the value loss.", least=0)
    max_grad_norm: float = setting(0.5, "Longest gradient allowed.", above=0)

    @property
    def descent(self) -> Descent:
        return Descent("adam", self.max_grad_norm, epsilon=1e-5)

    def with_lanes(self, lanes: int) -> Self:
        return self.replace(n_envs=lanes, n_steps=max(self.n_envs * self.n_steps // lanes, 8))

    def plan(self, spec: Spec) -> Steps:
        return Steps(self.n_envs, self.n_steps)

    def init(self, spec: Spec, key: Array) -> State:
        networks = ActorCritic.create(self, spec, key)
        return State(networks, self.descent.init(networks))

    def policy(self, state: State) -> Actor:
        return state.networks.actor

    def loss(
        self, networks: ActorCritic, steps: Trajectory, before: Appraisal
    ) -> tuple[Array, Metrics]:
        """Return −min(ρA, clip(ρ)A) plus the value and entropy terms, where ρ = π / π_before."""
        log_prob, terms = networks.terms(steps, before.target)
        log_ratio = (log_prob - before.log_prob).clip(max=20)
        ratio = jnp.exp(log_ratio)
        clipped = ratio.clip(1 - self.clip_range, 1 + self.clip_range)
        terms["policy_loss"] = -jnp.minimum(ratio * before.advantage, clipped * before.advantage)
        terms["approx_kl"] = ratio - 1 - log_ratio
        means = {name: masked_mean(term, steps.valid) for name, term in terms.items()}
        others = self.vf_coef * means["value_loss"] - self.ent_coef * means["entropy"]
        return means["policy_loss"] + others, means

    def learn(
        self, state: State, window: Trajectory, clock: Clock, key: Array
    ) -> tuple[State, Metrics]:
        actor, critic = state.networks
        before = state.networks.appraise(window, self.gamma, self.gae_lambda)
        advantage = Moments.of(before.advantage, window.valid).standardise(before.advantage)
        before = before._replace(advantage=advantage)
        networks = ActorCritic(actor, critic.observe(before.target, window.valid))
        rate = scheduled(self.learning_rate, self.lr_schedule, clock)
        length = min(self.unroll, self.n_steps)

        def update(state: State, starts: Array) -> tuple[State, Metrics]:
            (steps, appraisal), exists = sequences((window, before), starts, length)
            steps = steps._replace(valid=steps.valid & exists)
            gradient, metrics = jax.grad(self.loss, has_aux=True)(state.networks, steps, appraisal)
            return State(
                *self.descent.step(state.networks, gradient, state.optimiser, rate)
            ), metrics

        count = -(-self.n_steps // length) * self.n_envs
        batches = minibatches(key, count, max(self.batch_size // length, 1), self.n_epochs)
        state, metrics = jax.lax.scan(update, State(networks, state.optimiser), batches)

        # The statistics move only now, so that the ratios above compared like with like.
        networks = state.networks._replace(actor=state.networks.actor.observe(window))
        return State(networks, state.optimiser), jax.tree.map(jnp.mean, metrics)
