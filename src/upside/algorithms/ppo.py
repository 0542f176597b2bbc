"""Proximal policy optimisation. Schulman et al. 2017, arXiv 1707.06347."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from upside.core.experience import Clock, Steps, Trajectory
from upside.core.protocols import Imitator, Metrics
from upside.core.settings import setting
from upside.core.spec import Spec
from upside.maths.batches import minibatches, sequences
from upside.maths.descent import Descent, scheduled
from upside.maths.moments import Moments, masked_mean
from upside.networks.actor_critic import Actor, ActorCritic, ActorSettings, Appraisal
from upside.networks.layers import refilled, replace

_CLONING_ROUNDS, _CLONING_RATE = 6, 3e-3
_CLONING_ENTROPY, _NARROWEST_CLONE = 0.05, -2.0  # a clone must still have something to explore with
_CRITIC_ALONE, _CLONE_PACE = 0.02, 0.15  # a share of the budget, and of the actor's step size


class State(NamedTuple):
    networks: ActorCritic
    optimiser: optax.OptState
    cloned: Array


@dataclass(frozen=True, kw_only=True)
class PPO(ActorSettings[State], Imitator[State]):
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
        return State(networks, self.descent.init(networks), jnp.array(False))

    def warm_start(self, state: State, policy: Actor, trained: State | None) -> State:
        critic = (trained or state).networks.critic
        return state._replace(networks=refilled(state.networks, (policy, critic)))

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

    def cloning_loss(
        self, networks: ActorCritic, steps: Trajectory, before: Appraisal
    ) -> tuple[Array, Metrics]:
        """Return −log π(a | s) of the logged actions, plus the value and entropy terms."""
        log_prob, terms = networks.terms(steps, before.target)
        means = {
            name: masked_mean(t, steps.valid) for name, t in (terms | {"loss": -log_prob}).items()
        }
        return means["loss"] + means["value_loss"] - _CLONING_ENTROPY * means["entropy"], means

    def fit(
        self,
        state: State,
        loss: Callable[..., tuple[Array, Metrics]],
        window: Trajectory,
        before: Appraisal,
        rates: ActorCritic | Array,
        epochs: int,
        key: Array,
    ) -> tuple[State, Metrics]:
        """Descend a loss on minibatches of the window."""
        (time, lanes), (actor, critic) = window.valid.shape, state.networks
        length = min(self.unroll, time)

        def update(carry: tuple[ActorCritic, optax.OptState], starts: Array) -> tuple[Any, Metrics]:
            (steps, appraisal), exists = sequences((window, before), starts, length)
            steps = steps._replace(valid=steps.valid & exists)
            gradient, metrics = jax.grad(loss, has_aux=True)(carry[0], steps, appraisal)
            return self.descent.step(carry[0], gradient, carry[1], rates), metrics

        count, size = -(-time // length) * lanes, max(self.batch_size // length, 1)
        start = ActorCritic(actor, critic.observe(before.target, window.valid)), state.optimiser
        batches = minibatches(key, count, size, epochs)
        (networks, optimiser), metrics = jax.lax.scan(update, start, batches)
        return State(networks, optimiser, state.cloned), jax.tree.map(jnp.mean, metrics)

    def learn(
        self, state: State, window: Trajectory, clock: Clock, key: Array
    ) -> tuple[State, Metrics]:
        before = state.networks.appraise(window, self.gamma, self.gae_lambda)
        advantage = Moments.of(before.advantage, window.valid).standardise(before.advantage)
        before = before._replace(advantage=advantage)
        # A clone waits for its critic to catch up, and then moves gently.
        pace = jnp.where(state.cloned, _CLONE_PACE * (clock.remaining < 1 - _CRITIC_ALONE), 1)
        rate = scheduled(self.learning_rate, self.lr_schedule, clock)
        rates = ActorCritic(pace * rate, rate)
        state, metrics = self.fit(state, self.loss, window, before, rates, self.n_epochs, key)
        # The statistics move only now, so that the ratios above compared like with like.
        return _with_actor(state, state.networks.actor.observe(window)), metrics

    def imitate(self, state: State, logs: Trajectory, key: Array) -> tuple[State, Metrics]:
        """Clone the logged actions, and fit the critic to what they earned."""
        steps = len(logs.valid)
        batches = -(-steps // self.batch_size) * _CLONING_ROUNDS
        epochs = -(-self.log_updates(steps, self.batch_size) // batches)

        def one_round(state: State, number: Array) -> tuple[State, Metrics]:
            window = logs._replace(carry=state.networks.actor.carries(logs.time_step))
            before = state.networks.appraise(window, self.gamma, gae_lambda=0.98)
            rate, round_key = _CLONING_RATE * 0.6**number, jax.random.fold_in(key, number)
            state, metrics = self.fit(
                state, self.cloning_loss, window, before, rate, epochs, round_key
            )
            actor = state.networks.actor
            return _with_actor(
                state, replace(actor, log_std=actor.log_std.clip(_NARROWEST_CLONE))
            ), metrics

        start = _with_actor(state, state.networks.actor.observe(logs))
        end, metrics = jax.lax.scan(one_round, start, jnp.arange(_CLONING_ROUNDS))
        fresh = State(end.networks, state.optimiser, jnp.array(True))
        return fresh, jax.tree.map(lambda series: series[-1], metrics)


def _with_actor(state: State, actor: Actor) -> State:
    return state._replace(networks=state.networks._replace(actor=actor))
