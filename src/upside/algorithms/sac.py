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
from upside.core.experience import Clock, Steps, Tensor, TimeStep, Trajectory
from upside.core.protocols import CANDIDATES, Activation, Metrics
from upside.core.settings import setting
from upside.core.spec import Spec
from upside.core.stored import stored
from upside.maths.distributions import normal_noise, random_action, squashed_normal
from upside.maths.losses import soft_actor_loss, soft_q_target, temperature_loss, twin_critic_loss
from upside.maths.moments import masked_mean
from upside.maths.optimiser import Optimiser, soft_update
from upside.maths.schedules import linear_decay, scheduled
from upside.networks.encoder import Encoder
from upside.networks.layers import MLP, Initialiser, Memoryless, refilled, replace

_FIRST_TEMPERATURE = 0.1


@stored("encoder", "head", "warming_up")
class SquashedPolicy(Memoryless):
    """A normal distribution, squashed by tanh wherever the space has bounds."""

    encoder: Encoder
    head: MLP
    warming_up: Array
    spec: Spec = eqx.field(static=True)

    def __call__(self, carry: Array, time_step: TimeStep, noise: Array) -> tuple[Array, Array]:
        outputs = self.head(self.encoder(time_step))
        action, _ = squashed_normal(outputs, normal_noise(noise[:-1]), self.spec)
        anything = random_action(self.spec, time_step.mask, noise)
        return carry, jnp.where(self.warming_up, anything, action)


@stored("encoder", "twins")
class Critics(NamedTuple):
    """Twin action values. The actor reads their encoder but does not train it."""

    encoder: Encoder
    twins: tuple[MLP, ...]

    def __call__(self, features: Array, action: Array) -> Float[Array, "2 B"]:
        inputs = jnp.concatenate([features, action], axis=-1)
        return jnp.stack([twin(inputs)[..., 0] for twin in self.twins])


@stored("head", "log_temperature")
class SoftActor(NamedTuple):
    head: MLP
    log_temperature: Array


@stored(
    *("actor", "critics", "target"),
    actor_opt_state="actor_optimiser",
    critic_opt_state="critic_optimiser",
)
class SoftLearner(NamedTuple):
    actor: SoftActor
    actor_opt_state: optax.OptState
    critics: Critics
    critic_opt_state: optax.OptState
    target: Critics


@stored("learner", "scale", replay="", updates_owed="credit")
class SACState(NamedTuple):
    learner: SoftLearner
    replay: Replay
    scale: ValueScale
    updates_owed: Array  # a fraction of one


class UpdateNoise(NamedTuple):
    """The random numbers of each update, drawn at once for a whole iteration."""

    replay: Float[Array, "*updates 2 B"]  # uniform
    next_action: Float[Array, "*updates B dims"]  # normal
    action: Float[Array, "*updates B dims"]  # normal

    @classmethod
    def draw(cls, key: Array, updates: int, batch_size: int, dims: int) -> UpdateNoise:
        uniform = jax.random.uniform(key, (updates, 2, batch_size, 1 + dims), minval=1e-7)
        normal = normal_noise(uniform[..., 1:])
        return cls(replay=uniform[..., 0], next_action=normal[:, 0], action=normal[:, 1])


@dataclass(frozen=True, kw_only=True)
class SAC(OffPolicy[SACState]):
    """Learns continuous actions from replay, with an entropy bonus. The most frugal with steps."""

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
    target_entropy: float | None = setting(
        None, "The entropy that the temperature aims at; none: −1 per action dimension."
    )
    exploration_fraction: float = setting(
        0.5,
        "The target entropy starts 1 per dimension higher, and falls over this share of the run.",
        least=0,
        most=1,
    )

    @property
    def optimiser(self) -> Optimiser:
        return Optimiser.named("adam")

    def plan(self, spec: Spec) -> Steps:
        if spec.discrete_sizes:
            fitting = "ppo or es" if spec.continuous_dims else "dqn, ppo or es"
            raise UsageError(
                f"sac needs Box actions, and this space has discrete ones. Use {fitting}."
            )
        return self.window

    def init(self, spec: Spec, key: Array) -> SACState:
        draw, dims = Initialiser(key), spec.continuous_dims
        encoder = Encoder(spec, draw, self.normalize, self.encoder)

        def network(inputs: int, outputs: int) -> MLP:
            return MLP((inputs, *self.net_arch, outputs), self.activation, draw, last_gain=0.01)

        log_temperature = jnp.float32(math.log(_FIRST_TEMPERATURE))
        actor = SoftActor(network(encoder.size, 2 * dims), log_temperature)
        critics = Critics(encoder, tuple(network(encoder.size + dims, 1) for _ in range(2)))
        learner = SoftLearner(
            actor, self.optimiser.init(actor), critics, self.optimiser.init(critics), critics
        )
        return SACState(learner, self.new_replay(spec), ValueScale.empty(), jnp.zeros(()))

    def policy(self, state: SACState) -> SquashedPolicy:
        encoder = state.learner.critics.encoder
        return SquashedPolicy(encoder, state.learner.actor.head, jnp.array(False), encoder.spec)

    def behaviour(self, state: SACState, clock: Clock) -> SquashedPolicy:
        warming_up = jnp.asarray(clock.steps < self.learning_starts)
        return replace(self.policy(state), warming_up=warming_up)

    def learn(
        self, state: SACState, window: Trajectory, clock: Clock, key: Array
    ) -> tuple[SACState, Metrics]:
        replay, scale = state.replay.add(window), state.scale.observe(window)
        critics, target = (
            each._replace(encoder=each.encoder.observe(window.time_step, window.valid))
            for each in (state.learner.critics, state.learner.target)
        )
        spec, rate = critics.encoder.spec, scheduled(self.learning_rate, self.lr_schedule, clock)
        target_entropy = self.scheduled_target_entropy(spec, clock)
        noises = UpdateNoise.draw(key, self.most_updates, self.batch_size, spec.continuous_dims)

        def one(i: Array, carry: tuple[SoftLearner, Metrics]) -> tuple[SoftLearner, Metrics]:
            noise = jax.tree.map(lambda each: each[i], noises)
            batch = replay.sample(noise.replay, spec, self.gamma, self.n_steps)
            return self.update(carry[0], batch, noise, scale, target_entropy, rate)

        due, owed = self.updates_due(state.updates_owed, window.valid.sum(), clock)
        zeros = dict.fromkeys(("loss", "value", "entropy"), 0.0)
        start = state.learner._replace(critics=critics, target=target), zeros
        learner, metrics = jax.lax.fori_loop(0, due, one, start)
        metrics["temperature"] = self.temperature(learner.actor, scale) * scale.unit
        return SACState(learner, replay, scale, owed), metrics

    def update(
        self,
        learner: SoftLearner,
        batch: Batch,
        noise: UpdateNoise,
        scale: ValueScale,
        target_entropy: Tensor,
        rate: Tensor,
    ) -> tuple[SoftLearner, Metrics]:
        """Step the critics, then the actor and the temperature, then the target critics."""
        actor, actor_opt_state, critics, critic_opt_state, target = learner
        temperature = self.temperature(actor, scale)

        targets = self.targets(learner, batch, noise.next_action, scale)
        (loss, (features, value)), gradient = jax.value_and_grad(self.critic_loss, has_aux=True)(
            critics, batch, targets
        )
        critics, critic_opt_state = self.optimiser.step(critics, gradient, critic_opt_state, rate)

        head_gradient, entropy = jax.grad(self.actor_loss, has_aux=True)(
            actor.head, critics, features, noise.action, temperature
        )
        alpha_gradient = jax.grad(temperature_loss)(actor.log_temperature, entropy, target_entropy)
        actor, actor_opt_state = self.optimiser.step(
            actor, SoftActor(head_gradient, alpha_gradient), actor_opt_state, rate
        )

        target = soft_update(target, critics, self.tau)
        metrics = {"loss": loss, "value": value * scale.unit, "entropy": entropy}
        return SoftLearner(actor, actor_opt_state, critics, critic_opt_state, target), metrics

    def targets(self, learner: SoftLearner, batch: Batch, noise: Array, scale: ValueScale) -> Array:
        """Return r + γⁿ (min Q_target(s′, a′) − α log π(a′ | s′)), with a′ drawn from π."""
        encoder, target = learner.critics.encoder, learner.target
        outputs = learner.actor.head(encoder(batch.next_time_step))
        action, log_prob = squashed_normal(outputs, noise, encoder.spec)
        values = target(target.encoder(batch.next_time_step), action)
        reward, temperature = batch.reward / scale.unit, self.temperature(learner.actor, scale)
        return soft_q_target(reward, batch.discount, values, log_prob, temperature)

    def critic_loss(self, critics: Critics, batch: Batch, targets: Array) -> tuple[Array, Any]:
        """Return the mean of (Q(s, a) − target)², with the features and the mean value."""
        features = critics.encoder(batch.time_step)
        values = critics(features, batch.action)
        loss = twin_critic_loss(values, targets, batch.valid)
        return loss, (features, masked_mean(values[0], batch.valid))

    def actor_loss(
        self, head: MLP, critics: Critics, features: Array, noise: Array, temperature: Array
    ) -> tuple[Array, Array]:
        """Return the mean of α log π(a | s) − min Q(s, a), with the entropy."""
        action, log_prob = squashed_normal(head(features), noise, critics.encoder.spec)
        return soft_actor_loss(critics(features, action), log_prob, temperature), -log_prob.mean()

    def temperature(self, actor: SoftActor, scale: ValueScale) -> Array:
        """Return α in the unit of the values. `ent_coef` is in that of the rewards."""
        learned = jnp.exp(actor.log_temperature)
        return learned if self.ent_coef is None else self.ent_coef / scale.unit

    def scheduled_target_entropy(self, spec: Spec, clock: Clock) -> Tensor:
        final = -spec.continuous_dims if self.target_entropy is None else self.target_entropy
        return final + spec.continuous_dims * linear_decay(self.exploration_fraction, clock)

    def warm_start(
        self, state: SACState, policy: SquashedPolicy, trained: SACState | None
    ) -> SACState:
        source = (trained or state).learner
        actor = refilled(state.learner.actor, source.actor._replace(head=policy.head))
        critics = refilled(state.learner.critics, source.critics._replace(encoder=policy.encoder))
        target = refilled(critics, source.target) if trained else critics
        learner = state.learner._replace(actor=actor, critics=critics, target=target)
        return state._replace(learner=learner, scale=(trained or state).scale)
