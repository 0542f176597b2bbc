"""Soft actor-critic, with a learned temperature. Haarnoja et al. 2018, arXiv 1812.05905.

Its networks keep their weights at unit length, as in SimbaV2 (Lee et al. 2025, arXiv 2502.15280),
and it need not take the lower of its critics, as in TOP (Moskovitz et al. 2021, arXiv 2102.03765).
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from upside.buffers.off_policy import OffPolicy, ValueScale
from upside.buffers.replay import Batch, Replay
from upside.core.errors import UsageError
from upside.core.experience import Clock, Steps, Tensor, TimeStep, Trajectory
from upside.core.facts import Facts
from upside.core.protocols import Metrics, Policy
from upside.core.settings import setting
from upside.core.spec import Spec
from upside.core.stored import stored
from upside.maths.distributions import normal_noise, random_action, squashed_normal
from upside.maths.losses import (
    soft_actor_loss,
    soft_q_target,
    temperature_loss,
    twin_critic_loss,
    twin_value,
)
from upside.maths.moments import masked_mean
from upside.maths.optimiser import Optimiser, soft_update
from upside.maths.schedules import linear_decay, scheduled
from upside.networks.encoder import Encoder
from upside.networks.layers import MLP, Initialiser, refilled, replace
from upside.networks.memory import Memory

_FEW_INPUTS = 12  # which narrow layers can take
_FIRST_TEMPERATURE = {"reward": 0.1, "return": 0.01}  # in each unit of the values


@stored("encoder", "head", "warming_up", "memory")
class SquashedPolicy(eqx.Module):
    """A normal distribution, squashed by tanh wherever the space has bounds."""

    encoder: Encoder
    head: MLP
    warming_up: Array
    memory: Memory

    def initial_carry(self, noise: Array) -> Array:
        return jnp.zeros(self.memory.size)

    def __call__(self, carry: Array, time_step: TimeStep, noise: Array) -> tuple[Array, Array]:
        encoded, spec = self.encoder(time_step), self.encoder.spec
        outputs = self.head(jnp.concatenate([encoded, carry]))
        action, _ = squashed_normal(outputs, normal_noise(noise[:-1]), spec)
        action = jnp.where(self.warming_up, random_action(spec, time_step.mask, noise), action)
        return self.memory.after(carry, encoded, action), action


@stored("encoder", "twins", "memory")
class Critics(NamedTuple):
    """Twin action values. The actor reads their encoder and memory but does not train them."""

    encoder: Encoder
    twins: tuple[MLP, ...]
    memory: Memory

    def features(self, batch: Batch) -> tuple[Array, Array]:
        return self.memory.features(self.encoder, batch.time_step, batch.next_time_step, batch.runs)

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
    net_arch: tuple[int, ...] = setting((128, 128, 128), "Widths of the hidden layers.", least=1)
    updates_per_step: float = setting(1.0, "Gradient steps for each environment step.", above=0)
    policy_delay: int = setting(2, "Updates of the critics for each one of the actor.", least=1)
    pessimism: float = setting(
        0.5, "From valuing by the critics' mean, 0, to the lower of them, 1.", least=0, most=1
    )
    action_gain: float = setting(1.0, "What actions are multiplied by for the critics.", above=0)
    learning_rate: float = setting(2e-3, "Adam's step size.", above=0)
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

    def suited(self, facts: Facts) -> dict[str, Any]:
        dims = max(facts.spec.continuous_dims, 1)
        width = 64 if facts.noisy or facts.spec.vector_size + dims <= _FEW_INPUTS else 128
        own: dict[str, Any] = {
            "net_arch": (width,) * 3,
            # Among many observed numbers, the critics would hardly notice a few actions.
            "action_gain": round(min(max(2 * facts.spec.vector_size / dims, 1) ** 0.5, 5), 1),
            "target_entropy": -dims / 2,
            "exploration_fraction": 0.5 if facts.sparse or not facts.ends_early else 0.0,
        }
        if facts.ends_early and not (facts.sparse or facts.late or facts.clocked):
            own["gamma"] = min(facts.discount, SAC.gamma)  # fear of a far ending stops it moving
        if facts.noisy or not facts.ends_early:  # there is no fall to be cautious of
            own["pessimism"] = 0.0
        if facts.noisy:
            own |= {"batch_size": 256, "target_entropy": -1.5 * dims}
        return OffPolicy.suited(self.replace(**own), facts) | own

    def products(self, spec: Spec) -> float:
        passes = 9 + 7 / self.policy_delay  # of one network, a gradient counting as three
        return passes * self.batch_size * self.weights(spec)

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

        memory = Memory(self.memory_width, encoder, draw)
        size = encoder.size + memory.size

        def network(inputs: int, outputs: int) -> MLP:
            widths = (inputs, *self.net_arch, outputs)
            return self.constrained(MLP(widths, self.activation, draw, last_gain=0.01))

        log_temperature = jnp.float32(math.log(_FIRST_TEMPERATURE[self.value_unit]))
        actor = SoftActor(network(size, 2 * dims), log_temperature)
        twins = tuple(network(size + dims, 1) for _ in range(2))
        critics = Critics(encoder, twins, memory)
        learner = SoftLearner(
            actor, self.optimiser.init(actor), critics, self.optimiser.init(critics), critics
        )
        return SACState(learner, self.new_replay(spec), ValueScale.empty(), jnp.zeros(()))

    def policy(self, state: SACState) -> SquashedPolicy:
        encoder, _, memory = state.learner.critics
        return SquashedPolicy(encoder, state.learner.actor.head, jnp.array(False), memory)

    def behaviour(self, state: SACState, clock: Clock) -> Policy:
        warming_up = jnp.asarray(clock.steps < self.learning_starts)
        policy = replace(self.policy(state), warming_up=warming_up)
        return self.exploring(policy, policy.encoder.spec, clock)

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
        unit, size = self.unit(scale, spec), self.draws * self.unroll
        noises = UpdateNoise.draw(key, self.most_updates, size, spec.continuous_dims)

        def one(i: Array, carry: tuple[SoftLearner, Metrics]) -> tuple[SoftLearner, Metrics]:
            noise = jax.tree.map(lambda each: each[i], noises)
            draws = noise.replay[:, : self.draws]
            batch = replay.sample(draws, spec, self.gamma, self.n_steps, unroll=self.unroll)
            actor_is_due = self.policy_delay == 1 or i % self.policy_delay == 0
            learner, metrics = self.update(
                carry[0], batch, noise, unit, target_entropy, rate, actor_is_due
            )
            entropy = jnp.where(actor_is_due, metrics["entropy"], carry[1]["entropy"])
            return learner, metrics | {"entropy": entropy}

        due, owed = self.updates_due(state.updates_owed, window.valid.sum(), clock)
        zeros = dict.fromkeys(("loss", "value", "entropy"), 0.0)
        start = state.learner._replace(critics=critics, target=target), zeros
        learner, metrics = jax.lax.fori_loop(0, due, one, start)
        metrics["temperature"] = self.temperature(learner.actor, unit) * unit
        return SACState(learner, replay, scale, owed), metrics

    def update(
        self,
        learner: SoftLearner,
        batch: Batch,
        noise: UpdateNoise,
        unit: Array,
        target_entropy: Tensor,
        rate: Tensor,
        actor_is_due: Tensor = True,
    ) -> tuple[SoftLearner, Metrics]:
        """Step the critics, then the actor and the temperature, then the target critics."""
        actor, actor_opt_state, critics, critic_opt_state, target = learner

        targets = self.targets(learner, batch, noise.next_action, unit)
        (loss, (features, value)), gradient = jax.value_and_grad(self.critic_loss, has_aux=True)(
            critics, batch, targets
        )
        critics, critic_opt_state = self.optimiser.step(critics, gradient, critic_opt_state, rate)
        critics = critics._replace(twins=tuple(map(self.constrained, critics.twins)))

        def step_actor(actor: SoftActor, opt_state: optax.OptState) -> tuple[Any, ...]:
            head_gradient, entropy = jax.grad(self.actor_loss, has_aux=True)(
                actor.head, critics, features, noise.action, self.temperature(actor, unit)
            )
            alpha_gradient = jax.grad(temperature_loss)(
                actor.log_temperature, entropy, target_entropy
            )
            gradient = SoftActor(head_gradient, alpha_gradient)
            actor, opt_state = self.optimiser.step(actor, gradient, opt_state, rate)
            return actor._replace(head=self.constrained(actor.head)), opt_state, entropy

        actor, actor_opt_state, entropy = jax.lax.cond(
            actor_is_due, step_actor, lambda *same: (*same, 0.0), actor, actor_opt_state
        )

        target = soft_update(target, critics, self.tau)
        metrics = {"loss": loss, "value": value * unit, "entropy": entropy}
        return SoftLearner(actor, actor_opt_state, critics, critic_opt_state, target), metrics

    def targets(self, learner: SoftLearner, batch: Batch, noise: Array, unit: Array) -> Array:
        """Return r + γⁿ (Q_target(s′, a′) − α log π(a′ | s′)), with a′ drawn from π."""
        critics, target = learner.critics, learner.target
        outputs = learner.actor.head(critics.features(batch)[1])
        action, log_prob = squashed_normal(outputs, noise, critics.encoder.spec)
        values = target(target.features(batch)[1], self.action_gain * action)
        value, temperature = (
            twin_value(values, self.pessimism),
            self.temperature(learner.actor, unit),
        )
        return soft_q_target(batch.reward / unit, batch.discount, value, log_prob, temperature)

    def critic_loss(self, critics: Critics, batch: Batch, targets: Array) -> tuple[Array, Any]:
        """Return the mean of (Q(s, a) − target)², with the features and the mean value."""
        features = critics.features(batch)[0]
        values = critics(features, self.action_gain * batch.action)
        loss = twin_critic_loss(values, targets, batch.valid)
        return loss, (features, masked_mean(values[0], batch.valid))

    def actor_loss(
        self, head: MLP, critics: Critics, features: Array, noise: Array, temperature: Array
    ) -> tuple[Array, Array]:
        """Return the mean of α log π(a | s) − min Q(s, a), with the entropy."""
        action, log_prob = squashed_normal(head(features), noise, critics.encoder.spec)
        values = critics(features, self.action_gain * action)
        return soft_actor_loss(values, log_prob, temperature), -log_prob.mean()

    def temperature(self, actor: SoftActor, unit: Array) -> Array:
        """Return α in the unit of the values. `ent_coef` is in that of the rewards."""
        learned = jnp.exp(actor.log_temperature)
        return learned if self.ent_coef is None else self.ent_coef / unit

    def scheduled_target_entropy(self, spec: Spec, clock: Clock) -> Tensor:
        final = -spec.continuous_dims if self.target_entropy is None else self.target_entropy
        return final + spec.continuous_dims * linear_decay(self.exploration_fraction, clock)

    def warm_start(
        self, state: SACState, policy: SquashedPolicy, trained: SACState | None
    ) -> SACState:
        source = (trained or state).learner
        actor = refilled(state.learner.actor, source.actor._replace(head=policy.head))
        critics = refilled(
            state.learner.critics,
            source.critics._replace(encoder=policy.encoder, memory=policy.memory),
        )
        target = refilled(critics, source.target) if trained else critics
        learner = state.learner._replace(actor=actor, critics=critics, target=target)
        return state._replace(learner=learner, scale=(trained or state).scale)
