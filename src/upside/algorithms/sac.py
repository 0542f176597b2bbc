"""Soft actor-critic, with a learned temperature. Haarnoja et al. 2018, arXiv 1812.05905."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from upside.buffers.off_policy import OffPolicy, ValueScale
from upside.buffers.replay import Batch, Replay
from upside.core.errors import UsageError
from upside.core.experience import Clock, Steps, TimeStep, Trajectory
from upside.core.protocols import CANDIDATES, Activation, Metrics
from upside.core.settings import setting
from upside.core.spec import Spec
from upside.maths.descent import Descent, falling, scheduled, towards
from upside.maths.distributions import normal_noise, random_action, squashed_normal
from upside.maths.moments import masked_mean
from upside.networks.encoder import Encoder
from upside.networks.layers import MLP, Initialiser, Memoryless, refilled, replace

_DESCENT = Descent("adam")


class SquashedPolicy(Memoryless):
    """A normal distribution, bent by tanh wherever the space has bounds."""

    encoder: Encoder
    head: MLP
    warming_up: Array
    spec: Spec = eqx.field(static=True)

    def __call__(self, carry: Array, time_step: TimeStep, noise: Array) -> tuple[Array, Array]:
        outputs = self.head(self.encoder(time_step))
        action, _ = squashed_normal(outputs, normal_noise(noise[:-1]), self.spec)
        return carry, jnp.where(
            self.warming_up, random_action(self.spec, time_step.mask, noise), action
        )


class Critics(NamedTuple):
    """Twin action values. The actor reads their encoder but does not train it."""

    encoder: Encoder
    twins: tuple[MLP, ...]

    def __call__(self, features: Array, action: Array) -> Float[Array, "2 B"]:
        inputs = jnp.concatenate([features, action], axis=-1)
        return jnp.stack([twin(inputs)[..., 0] for twin in self.twins])


class Actor(NamedTuple):
    head: MLP
    log_temperature: Array


class Learner(NamedTuple):
    actor: Actor
    actor_optimiser: optax.OptState
    critics: Critics
    critic_optimiser: optax.OptState
    target: Critics


class State(NamedTuple):
    learner: Learner
    replay: Replay
    scale: ValueScale
    credit: Array  # the fraction of an update that is owed


@dataclass(frozen=True, kw_only=True)
class SAC(OffPolicy[State]):
    """Learns continuous actions from replay, rewarded for variety. The most frugal with steps."""

    name = "sac"
    default_steps = 100_000

    n_envs: int = setting(4, "Copies of the environment that run side by side.", least=1)
    candidates: int = setting(12, CANDIDATES, least=0, most=100)
    net_arch: tuple[int, ...] = setting((64, 64), "Widths of the hidden layers.", least=1)
    activation: Activation = setting("norm_relu", "Activation of the hidden layers.")
    updates_per_step: float = setting(0.5, "Gradient steps for each environment step.", above=0)
    learning_rate: float = setting(2e-3, "Adam's step size.", above=0)
    lr_schedule: Literal["constant", "linear"] = setting("constant", "Whether it falls to zero.")
    tau: float = setting(0.01, "How far the target critics move at each update.", above=0, most=1)
    ent_coef: float | None = setting(None, "A fixed temperature; none: learn it.", above=0)
    target_entropy: float | None = setting(None, "What the temperature aims at; none: −1 a dial.")

    exploration_fraction: float = setting(
        0.5, "Share of the run over which that aim falls from 1 a dial higher.", least=0, most=1
    )

    def plan(self, spec: Spec) -> Steps:
        if spec.discrete_sizes:
            fitting = "ppo or es" if spec.continuous_dims else "dqn, ppo or es"
            raise UsageError(
                f"sac needs Box actions, and this space has discrete ones. Use {fitting}."
            )
        return self.window

    def init(self, spec: Spec, key: Array) -> State:
        draw = Initialiser(key)
        encoder = Encoder(spec, draw, self.normalize, self.encoder)

        def network(inputs: int, outputs: int) -> MLP:
            return MLP((inputs, *self.net_arch, outputs), self.activation, draw, last_gain=0.01)

        actor = Actor(network(encoder.size, 2 * spec.continuous_dims), jnp.float32(math.log(0.1)))
        critics = Critics(
            encoder, tuple(network(encoder.size + spec.continuous_dims, 1) for _ in range(2))
        )
        learner = Learner(actor, _DESCENT.init(actor), critics, _DESCENT.init(critics), critics)
        return State(learner, self.new_replay(spec), ValueScale.empty(), jnp.zeros(()))

    def warm_start(self, state: State, policy: SquashedPolicy, trained: State | None) -> State:
        source = (trained or state).learner
        actor = refilled(state.learner.actor, source.actor._replace(head=policy.head))
        critics = refilled(state.learner.critics, source.critics._replace(encoder=policy.encoder))
        target = refilled(critics, source.target) if trained else critics
        learner = state.learner._replace(actor=actor, critics=critics, target=target)
        return state._replace(learner=learner, scale=(trained or state).scale)

    def policy(self, state: State) -> SquashedPolicy:
        encoder = state.learner.critics.encoder
        return SquashedPolicy(encoder, state.learner.actor.head, jnp.array(False), encoder.spec)

    def behaviour(self, state: State, clock: Clock) -> SquashedPolicy:
        return replace(
            self.policy(state), warming_up=jnp.asarray(clock.steps < self.learning_starts)
        )

    def temperature(self, actor: Actor, scale: ValueScale) -> Array:
        learned = jnp.exp(jax.lax.stop_gradient(actor.log_temperature))
        return learned if self.ent_coef is None else self.ent_coef / scale.unit

    def targets(self, learner: Learner, batch: Batch, noise: Array, scale: ValueScale) -> Array:
        """Return r + γⁿ (min Q_target(s′, a′) − α log π(a′ | s′)), with a′ drawn from π."""
        features = learner.critics.encoder(batch.next_time_step)
        spec = learner.critics.encoder.spec
        action, log_prob = squashed_normal(learner.actor.head(features), noise, spec)
        value = learner.target(learner.target.encoder(batch.next_time_step), action).min(0)
        return scale.target(batch, value - self.temperature(learner.actor, scale) * log_prob)

    def critic_loss(self, critics: Critics, batch: Batch, targets: Array) -> tuple[Array, Any]:
        features = critics.encoder(batch.time_step)
        values = critics(features, batch.action)
        loss = masked_mean(((values - targets) ** 2).mean(0), batch.valid)
        return loss, (features, masked_mean(values[0], batch.valid))

    def actor_loss(
        self,
        actor: Actor,
        critics: Critics,
        features: Array,
        noise: Array,
        scale: ValueScale,
        wanted: Array,
    ) -> tuple[Array, Array]:
        """Return α log π − min Q, plus a term that raises α while the entropy is too low."""
        spec = critics.encoder.spec
        action, log_prob = squashed_normal(actor.head(features), noise, spec)
        entropy = -log_prob.mean()
        tuning = actor.log_temperature * jax.lax.stop_gradient(entropy - wanted)
        value = critics(features, action).min(0).mean()
        return tuning - value - self.temperature(actor, scale) * entropy, entropy

    def learn(
        self, state: State, window: Trajectory, clock: Clock, key: Array
    ) -> tuple[State, Metrics]:
        replay, _ = state.replay.add(window)
        scale = state.scale.observe(window)
        critics, target = (
            each._replace(encoder=each.encoder.observe(window.time_step, window.valid))
            for each in (state.learner.critics, state.learner.target)
        )
        spec, rate = critics.encoder.spec, scheduled(self.learning_rate, self.lr_schedule, clock)
        shape = self.most_updates, 2, self.batch_size, 1 + spec.continuous_dims
        draws = jax.random.uniform(key, shape, minval=1e-7)
        picks, noise = draws[..., 0], normal_noise(draws[..., 1:])

        wanted = -spec.continuous_dims if self.target_entropy is None else self.target_entropy
        wanted += spec.continuous_dims * falling(self.exploration_fraction, clock)

        def update(i: Array, carry: tuple[Learner, Metrics]) -> tuple[Learner, Metrics]:
            actor, actor_optimiser, critics, critic_optimiser, target = learner = carry[0]
            batch = replay.batch(*replay.uniform(picks[i]), spec, self.gamma, self.n_steps)
            (loss, (features, value)), gradient = jax.value_and_grad(
                self.critic_loss, has_aux=True
            )(critics, batch, self.targets(learner, batch, noise[i, 0], scale))
            critics, critic_optimiser = _DESCENT.step(critics, gradient, critic_optimiser, rate)
            slope, entropy = jax.grad(self.actor_loss, has_aux=True)(
                actor, critics, features, noise[i, 1], scale, wanted
            )
            actor, actor_optimiser = _DESCENT.step(actor, slope, actor_optimiser, rate)
            target = towards(target, critics, self.tau)
            metrics = {"loss": loss, "value": value * scale.unit, "entropy": entropy}
            return Learner(actor, actor_optimiser, critics, critic_optimiser, target), metrics

        due, credit = self.updates_due(state.credit, window.valid.sum(), clock)
        zeros = dict.fromkeys(("loss", "value", "entropy"), 0.0)
        start = state.learner._replace(critics=critics, target=target), zeros
        learner, metrics = jax.lax.fori_loop(0, due, update, start)
        metrics["temperature"] = self.temperature(learner.actor, scale) * scale.unit
        return State(learner, replay, scale, credit), metrics
