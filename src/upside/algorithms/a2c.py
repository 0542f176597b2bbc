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
from upside.core.stored import stored
from upside.maths.losses import policy_gradient_loss
from upside.maths.moments import Moments
from upside.maths.optimiser import Optimiser
from upside.maths.returns import Targets, gae_targets
from upside.maths.schedules import scheduled
from upside.networks.actor_critic import Actor, ActorCritic, ActorSettings
from upside.networks.layers import refilled

_ADVANTAGES_REMEMBERED = 5_000


@stored("networks", "advantages", opt_state="optimiser")
class A2CState(NamedTuple):
    networks: ActorCritic
    opt_state: optax.OptState
    advantages: Moments  # their running spread sets the scale; one window is too small for that


@dataclass(frozen=True, kw_only=True)
class A2C(ActorSettings[A2CState]):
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
    def optimiser(self) -> Optimiser:
        return Optimiser.named(self.optimizer, self.max_grad_norm, eps=1e-5)

    def plan(self, spec: Spec) -> Steps:
        return Steps(self.n_envs, self.n_steps)

    def init(self, spec: Spec, key: Array) -> A2CState:
        networks = ActorCritic.create(self, spec, key)
        return A2CState(networks, self.optimiser.init(networks), Moments.empty())

    def policy(self, state: A2CState) -> Actor:
        return state.networks.actor

    def learn(
        self, state: A2CState, window: Trajectory, clock: Clock, key: Array
    ) -> tuple[A2CState, Metrics]:
        _, value, next_value = state.networks.evaluate_window(window)
        advantage, returns = gae_targets(window, value, next_value, self.gamma, self.gae_lambda)
        latest = Moments.of(advantage, window.valid)
        advantages = state.advantages.merge(latest, _ADVANTAGES_REMEMBERED)
        targets = Targets(advantages.standardise(advantage), returns)

        networks = state.networks.observe_returns(returns, window.valid)
        by_lane = jax.tree.map(lambda array: jnp.swapaxes(array, 0, 1), (window, targets))
        gradient, metrics = jax.grad(self.loss, has_aux=True)(networks, *by_lane)
        rate = scheduled(self.learning_rate, self.lr_schedule, clock)
        networks, opt_state = self.optimiser.step(networks, gradient, state.opt_state, rate)
        return A2CState(networks.observe_inputs(window), opt_state, advantages), metrics

    def loss(
        self, networks: ActorCritic, steps: Trajectory, targets: Targets
    ) -> tuple[Array, Metrics]:
        """Return −A log π(a | s) + vf_coef × the value loss − ent_coef × the entropy."""
        log_prob, value_loss, entropy = networks.evaluate(steps, targets.returns)
        policy_loss = policy_gradient_loss(log_prob, targets.advantage, steps.valid)
        metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        return policy_loss + self.vf_coef * value_loss - self.ent_coef * entropy, metrics

    def with_lanes(self, lanes: int) -> Self:
        return self.replace(n_envs=lanes, n_steps=max(self.n_envs * self.n_steps // lanes, 4))

    def warm_start(self, state: A2CState, policy: Actor, trained: A2CState | None) -> A2CState:
        source = trained or state
        networks = refilled(state.networks, (policy, source.networks.critic))
        return state._replace(networks=networks, advantages=source.advantages)
