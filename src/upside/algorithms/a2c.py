"""Advantage actor-critic. Mnih et al. 2016, arXiv 1602.01783, in its synchronous form."""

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
from upside.maths.descent import Descent, scheduled
from upside.maths.moments import Moments, masked_mean
from upside.networks.actor_critic import Actor, ActorCritic, ActorSettings, Appraisal
from upside.networks.layers import refilled

_ADVANTAGES_REMEMBERED = 5_000


class State(NamedTuple):
    networks: ActorCritic
    optimiser: optax.OptState
    advantages: Moments  # their running spread sets the scale; one window is too small for that


@dataclass(frozen=True, kw_only=True)
class A2C(ActorSettings[State]):
    """Policy gradient with a critic, one step on each short window."""

    name = "a2c"

    n_steps: int = setting(8, "Steps of each copy between updates.", least=1)
    learning_rate: float = setting(1e-3, "The optimiser's step size.", above=0)
    lr_schedule: Literal["linear", "constant"] = setting("linear", "Whether it falls to zero.")
    optimizer: Literal["adam", "rmsprop"] = setting("adam", "The optimiser.")
    gamma: float = setting(0.99, "Discount.", least=0, most=1)
    gae_lambda: float = setting(
        1.0, "From trusting the critic, 0, to the rewards, 1.", least=0, most=1
    )
    ent_coef: float = setting(0.01, "Weight of the entropy bonus.", least=0)
    vf_coef: float = setting(0.5, "Weight of the value loss.", least=0)
    max_grad_norm: float = setting(0.5, "Longest gradient allowed.", above=0)

    @property
    def descent(self) -> Descent:
        return Descent(self.optimizer, self.max_grad_norm, epsilon=1e-5)

    def with_lanes(self, lanes: int) -> Self:
        return self.replace(n_envs=lanes, n_steps=max(self.n_envs * self.n_steps // lanes, 4))

    def plan(self, spec: Spec) -> Steps:
        return Steps(self.n_envs, self.n_steps)

    def init(self, spec: Spec, key: Array) -> State:
        networks = ActorCritic.create(self, spec, key)
        return State(networks, self.descent.init(networks), Moments.empty())

    def warm_start(self, state: State, policy: Actor, trained: State | None) -> State:
        source = trained or state
        networks = refilled(state.networks, (policy, source.networks.critic))
        return state._replace(networks=networks, advantages=source.advantages)

    def policy(self, state: State) -> Actor:
        return state.networks.actor

    def loss(
        self, networks: ActorCritic, steps: Trajectory, appraisal: Appraisal
    ) -> tuple[Array, Metrics]:
        """Return −A log π(a | s) plus the value and entropy terms."""
        log_prob, terms = networks.terms(steps, appraisal.target)
        terms["policy_loss"] = -appraisal.advantage * log_prob
        means = {name: masked_mean(term, steps.valid) for name, term in terms.items()}
        others = self.vf_coef * means["value_loss"] - self.ent_coef * means["entropy"]
        return means["policy_loss"] + others, means

    def learn(
        self, state: State, window: Trajectory, clock: Clock, key: Array
    ) -> tuple[State, Metrics]:
        actor, critic = state.networks
        appraisal = state.networks.appraise(window, self.gamma, self.gae_lambda)
        latest = Moments.of(appraisal.advantage, window.valid)
        advantages = state.advantages.merge(latest, _ADVANTAGES_REMEMBERED)
        appraisal = appraisal._replace(advantage=advantages.standardise(appraisal.advantage))
        networks = ActorCritic(actor, critic.observe(appraisal.target, window.valid))

        by_lane = jax.tree.map(lambda array: jnp.swapaxes(array, 0, 1), (window, appraisal))
        gradient, metrics = jax.grad(self.loss, has_aux=True)(networks, *by_lane)
        rate = scheduled(self.learning_rate, self.lr_schedule, clock)
        networks, optimiser = self.descent.step(networks, gradient, state.optimiser, rate)
        networks = networks._replace(actor=networks.actor.observe(window))
        return State(networks, optimiser, advantages), metrics
