"""Proximal policy optimisation. Schulman et al. 2017, arXiv 1707.06347."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from upside.core.experience import Clock, Steps, Trajectory
from upside.core.facts import Facts
from upside.core.protocols import Imitator, Metrics
from upside.core.settings import setting
from upside.core.spec import Spec
from upside.core.stored import stored
from upside.maths.batches import scan_minibatches
from upside.maths.losses import approx_kl, clip_fraction, clipped_surrogate_loss, explained_variance
from upside.maths.moments import Moments, masked_mean
from upside.maths.optimiser import Optimiser
from upside.maths.returns import Targets, gae_targets
from upside.maths.schedules import scheduled
from upside.networks.actor_critic import Actor, ActorCritic, ActorSettings
from upside.networks.layers import refilled, replace

_WINDOWS = 250
_LARGEST_LOG_RATIO = 20  # keeps the ratio finite
_CLONING_ROUNDS, _CLONING_RATE, _CLONING_LAMBDA = 6, 3e-3, 0.98
_CLONING_ENT_COEF, _LOWEST_CLONED_LOG_STD = 0.05, -2.0  # a cloned policy must still explore
_CRITIC_WARMUP, _CLONED_ACTOR_RATE = 0.02, 0.15  # shares of the budget, and of the learning rate


@stored("networks", "cloned", opt_state="optimiser")
class PPOState(NamedTuple):
    networks: ActorCritic
    opt_state: optax.OptState
    cloned: Array  # whether the policy began as a clone of logs


@dataclass(frozen=True, kw_only=True)
class PPO(ActorSettings[PPOState], Imitator[PPOState]):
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
    def optimiser(self) -> Optimiser:
        return Optimiser.named("adam", self.max_grad_norm, eps=1e-5)

    def suited(self, facts: Facts) -> dict[str, Any]:
        """Make about the same number of windows from any budget."""
        window = 2 ** round(math.log2(min(max(facts.budget / _WINDOWS, 128), 4096)))
        lanes = min(window // 32, 32)
        patient = facts.late or facts.sparse or not facts.noisy
        return {
            "n_envs": lanes,
            "n_steps": window // lanes,
            "batch_size": min(max(window // 4, 64), 256),
            "n_epochs": 4 if facts.spec.images or facts.budget > 2_000_000 else 8,
            "learning_rate": 1e-3 if facts.spec.images or facts.budget > 2_000_000 else 2e-3,
            "gamma": facts.discount,
            "gae_lambda": 0.98 if facts.late else 0.95 if patient else 0.85,
            "ent_coef": 0.005 if facts.spec.continuous_dims else 0.01,
        }

    def plan(self, spec: Spec) -> Steps:
        return Steps(self.n_envs, self.n_steps)

    def init(self, spec: Spec, key: Array) -> PPOState:
        networks = ActorCritic.create(self, spec, key)
        return PPOState(networks, self.optimiser.init(networks), cloned=jnp.array(False))

    def policy(self, state: PPOState) -> Actor:
        return state.networks.actor

    def learn(
        self, state: PPOState, window: Trajectory, clock: Clock, key: Array
    ) -> tuple[PPOState, Metrics]:
        log_prob, value, next_value = state.networks.evaluate_window(window)
        window = window._replace(log_prob=log_prob)
        advantage, returns = gae_targets(window, value, next_value, self.gamma, self.gae_lambda)
        targets = Targets(Moments.of(advantage, window.valid).standardise(advantage), returns)
        rates = self.learning_rates(state, clock)

        def update(
            state: PPOState, steps: Trajectory, targets: Targets
        ) -> tuple[PPOState, Metrics]:
            gradient, metrics = jax.grad(self.loss, has_aux=True)(state.networks, steps, targets)
            stepped = self.optimiser.step(state.networks, gradient, state.opt_state, rates)
            return PPOState(*stepped, state.cloned), metrics

        state = state._replace(networks=state.networks.observe_returns(returns, window.valid))
        state, metrics = scan_minibatches(
            update, state, window, targets, self.batch_size, self.unroll, self.n_epochs, key
        )
        metrics["explained_variance"] = explained_variance(value, returns, window.valid)
        # The normaliser moves only now, so that the ratios above compared like with like.
        return state._replace(networks=state.networks.observe_inputs(window)), metrics

    def loss(
        self, networks: ActorCritic, steps: Trajectory, targets: Targets
    ) -> tuple[Array, Metrics]:
        """Return the clipped surrogate + vf_coef × the value loss − ent_coef × the entropy."""
        log_prob, value_loss, entropy = networks.evaluate(steps, targets.returns)
        log_ratio = (log_prob - steps.log_prob).clip(max=_LARGEST_LOG_RATIO)
        ratio = jnp.exp(log_ratio)
        policy_loss = clipped_surrogate_loss(ratio, targets.advantage, steps.valid, self.clip_range)
        return policy_loss + self.vf_coef * value_loss - self.ent_coef * entropy, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": approx_kl(log_ratio, steps.valid),
            "clip_fraction": clip_fraction(ratio, steps.valid, self.clip_range),
        }

    def learning_rates(self, state: PPOState, clock: Clock) -> ActorCritic:
        """Return a rate for each network. A cloned actor waits for its critic, then goes gently."""
        rate = scheduled(self.learning_rate, self.lr_schedule, clock)
        after_cloning = _CLONED_ACTOR_RATE * (clock.remaining < 1 - _CRITIC_WARMUP)
        return ActorCritic(jnp.where(state.cloned, after_cloning, 1) * rate, rate)

    def with_lanes(self, lanes: int) -> Self:
        return self.replace(n_envs=lanes, n_steps=max(self.n_envs * self.n_steps // lanes, 8))

    def warm_start(self, state: PPOState, policy: Actor, trained: PPOState | None) -> PPOState:
        critic = (trained or state).networks.critic
        return state._replace(networks=refilled(state.networks, (policy, critic)))

    def imitate(self, state: PPOState, logs: Trajectory, key: Array) -> tuple[PPOState, Metrics]:
        networks, metrics = clone_behaviour(self, state.networks, logs, key)
        return state._replace(networks=networks, cloned=jnp.array(True)), metrics


def cloning_loss(
    networks: ActorCritic, steps: Trajectory, targets: Targets
) -> tuple[Array, Metrics]:
    """Return −log π(a | s) of the logged actions, plus the value loss, less an entropy bonus."""
    log_prob, value_loss, entropy = networks.evaluate(steps, targets.returns)
    loss = masked_mean(-log_prob, steps.valid)
    metrics = {"loss": loss, "value_loss": value_loss, "entropy": entropy}
    return loss + value_loss - _CLONING_ENT_COEF * entropy, metrics


def clone_behaviour(
    ppo: PPO, networks: ActorCritic, logs: Trajectory, key: Array
) -> tuple[ActorCritic, Metrics]:
    """Fit the actor to the logged actions, and the critic to what they earned.

    Each round works out the memory and the critic's targets anew.
    """
    count = len(logs.valid)
    batches = -(-count // ppo.batch_size) * _CLONING_ROUNDS
    epochs = -(-ppo.log_updates(count, ppo.batch_size) // batches)

    def one_round(carry: tuple, number: Array) -> tuple[tuple, Metrics]:
        networks, opt_state = carry
        window = logs._replace(carry=networks.actor.carries(logs.time_step))
        _, value, next_value = networks.evaluate_window(window)
        targets = gae_targets(window, value, next_value, ppo.gamma, _CLONING_LAMBDA)
        rate, round_key = _CLONING_RATE * 0.6**number, jax.random.fold_in(key, number)

        def update(carry: tuple, steps: Trajectory, targets: Targets) -> tuple[tuple, Metrics]:
            networks, opt_state = carry
            gradient, metrics = jax.grad(cloning_loss, has_aux=True)(networks, steps, targets)
            return ppo.optimiser.step(networks, gradient, opt_state, rate), metrics

        start = networks.observe_returns(targets.returns, window.valid), opt_state
        ((actor, critic), opt_state), metrics = scan_minibatches(
            update, start, window, targets, ppo.batch_size, ppo.unroll, epochs, round_key
        )
        actor = replace(actor, log_std=actor.log_std.clip(_LOWEST_CLONED_LOG_STD))
        return (ActorCritic(actor, critic), opt_state), metrics

    start = networks.observe_inputs(logs), ppo.optimiser.init(networks)
    (networks, _), metrics = jax.lax.scan(one_round, start, jnp.arange(_CLONING_ROUNDS))
    return networks, jax.tree.map(lambda series: series[-1], metrics)
