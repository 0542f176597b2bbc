"""Deep Q-learning. Mnih et al. 2015, with four later additions as settings.

Double: van Hasselt et al., arXiv 1509.06461. Dueling: Wang et al., arXiv 1511.06581. n-step and
prioritised replay: as in Rainbow, Hessel et al., arXiv 1710.02298.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from upside.buffers.off_policy import VALUE_UNIT, WEIGHT_NORM, OffPolicy, ValueScale, ValueUnit
from upside.buffers.replay import Batch, Replay
from upside.core.errors import UsageError
from upside.core.experience import Clock, Steps, TimeStep, Trajectory
from upside.core.facts import Facts
from upside.core.protocols import Metrics, Policy
from upside.core.settings import setting
from upside.core.spec import Spec
from upside.core.stored import stored
from upside.maths.distributions import component_table, random_action
from upside.maths.losses import action_value, double_q_target, td_loss
from upside.maths.moments import masked_mean
from upside.maths.optimiser import Optimiser, soft_update
from upside.maths.schedules import linear_decay, scheduled
from upside.networks.encoder import Encoder
from upside.networks.layers import MLP, Initialiser, refilled, replace
from upside.networks.memory import Memory

_FIRST_BETA = 0.4  # the exponent of importance weights rises from here to 1 over the run


@stored("encoder", "head", "memory")
class QNetwork(eqx.Module):
    """Q-values, in a row for each discrete component of the action."""

    encoder: Encoder
    head: MLP
    memory: Memory
    dueling: bool = eqx.field(static=True)
    spec: Spec = eqx.field(static=True)

    def __init__(self, settings: DQN, spec: Spec, draw: Initialiser) -> None:
        self.encoder = Encoder(spec, draw, settings.normalize, settings.encoder)
        self.dueling, self.spec = settings.dueling, spec
        self.memory = Memory(settings.memory_width, self.encoder, draw)
        inputs, outputs = self.encoder.size + self.memory.size, spec.discrete_values + self.dueling
        head = MLP((inputs, *settings.net_arch, outputs), settings.activation, draw, last_gain=0.01)
        self.head = settings.constrained(head)

    def features(self, batch: Batch) -> tuple[Array, Array]:
        return self.memory.features(self.encoder, batch.time_step, batch.next_time_step, batch.runs)

    def __call__(self, features: Array, mask: Array) -> Float[Array, "*batch components widest"]:
        values = self.head(features)
        if self.dueling:
            advantages, state_value = values[..., :-1], values[..., -1:]
            values = state_value + advantages - advantages.mean(-1, keepdims=True)
        return component_table(values, mask, self.spec)


@stored("network", "epsilon")
class EpsilonGreedy(eqx.Module):
    """The best legal action, or with probability ε any legal one."""

    network: QNetwork
    epsilon: Array

    def initial_carry(self, noise: Array) -> Array:
        return jnp.zeros(self.network.memory.size)

    def __call__(self, carry: Array, time_step: TimeStep, noise: Array) -> tuple[Array, Array]:
        encoded = self.network.encoder(time_step)
        greedy = self.network(jnp.concatenate([encoded, carry]), time_step.mask).argmax(-1)
        anything = random_action(self.network.spec, time_step.mask, noise)
        action = jnp.where(noise[-1] < self.epsilon, anything, greedy)
        return self.network.memory.after(carry, encoded, action), action


@stored("online", "target", opt_state="optimiser")
class QLearner(NamedTuple):
    online: QNetwork
    target: QNetwork
    opt_state: optax.OptState


@stored("learner", "scale", replay="", updates_owed="credit", target_age="since_copy")
class DQNState(NamedTuple):
    learner: QLearner
    replay: Replay
    scale: ValueScale
    updates_owed: Array  # a fraction of one
    target_age: Array  # steps since the target network last moved


@dataclass(frozen=True, kw_only=True)
class DQN(OffPolicy[DQNState]):
    """Learns the value of each discrete action from replay. Frugal with environment steps."""

    name = "dqn"
    default_steps = 300_000

    n_envs: int = setting(8, "Copies of the environment that run side by side.", least=1)
    net_arch: tuple[int, ...] = setting((128, 128), "Widths of the hidden layers.", least=1)
    weight_norm: bool = setting(False, WEIGHT_NORM)
    value_unit: ValueUnit = setting("reward", VALUE_UNIT)
    max_grad_norm: float = setting(10.0, "Longest gradient allowed.", above=0)
    target_update_interval: int = setting(
        256, "Steps between moves of the target network.", least=1
    )
    tau: float = setting(1.0, "How far it then moves towards the online network.", above=0, most=1)
    exploration_fraction: float = setting(
        0.15, "Share of the run over which ε falls.", least=0, most=1
    )
    exploration_initial_eps: float = setting(1.0, "ε at the start.", least=0, most=1)
    exploration_final_eps: float = setting(0.03, "ε from then on.", least=0, most=1)
    double: bool = setting(True, "Choose the next action with the online network.")
    dueling: bool = setting(True, "Split values into the state's and each action's advantage.")
    prioritized: bool = setting(False, "Replay steps with a large TD error more often.")

    @property
    def optimiser(self) -> Optimiser:
        return Optimiser.named("adam", self.max_grad_norm)

    def suited(self, facts: Facts) -> dict[str, Any]:
        own: dict[str, Any] = {"exploration_fraction": 0.1, "exploration_final_eps": 0.05}
        if facts.sparse:  # ε limits what held noise can cost
            own |= {"exploration_final_eps": 0.03, "noise_hold": 16, "hold_fraction": 1.0}
            own["value_unit"] = "return"
        elif facts.noisy:  # chance explores by itself
            own = {"exploration_fraction": 0.05, "exploration_final_eps": 0.02}
        return super().suited(facts) | own

    def plan(self, spec: Spec) -> Steps:
        if spec.continuous_dims:
            fitting = "ppo or es" if spec.discrete_sizes else "sac, ppo or es"
            raise UsageError(
                f"dqn needs discrete actions, and this space has a Box. Use {fitting}."
            )
        return self.window

    def new_replay(self, spec: Spec, **options: bool) -> Replay:
        return super().new_replay(spec, prioritized=self.prioritized, **options)

    def init(self, spec: Spec, key: Array) -> DQNState:
        network, replay = QNetwork(self, spec, Initialiser(key)), self.new_replay(spec)
        learner = QLearner(network, network, self.optimiser.init(network))
        return DQNState(learner, replay, ValueScale.empty(), jnp.zeros(()), jnp.zeros((), int))

    def policy(self, state: DQNState) -> EpsilonGreedy:
        # A sampling agent keeps the last ε. A deterministic one has the noise ½, hence the cap.
        epsilon = min(self.exploration_final_eps, 0.5)
        return EpsilonGreedy(state.learner.online, jnp.float32(epsilon))

    def behaviour(self, state: DQNState, clock: Clock) -> Policy:
        first, last = self.exploration_initial_eps, self.exploration_final_eps
        epsilon = last + (first - last) * linear_decay(self.exploration_fraction, clock)
        epsilon = jnp.where(clock.steps < self.learning_starts, 1, epsilon)
        online = state.learner.online
        return self.exploring(
            EpsilonGreedy(online, epsilon.astype(jnp.float32)), online.spec, clock
        )

    def learn(
        self, state: DQNState, window: Trajectory, clock: Clock, key: Array
    ) -> tuple[DQNState, Metrics]:
        replay, scale = state.replay.add(window), state.scale.observe(window)
        online, target = (
            replace(each, encoder=each.encoder.observe(window.time_step, window.valid))
            for each in (state.learner.online, state.learner.target)
        )
        rate = scheduled(self.learning_rate, self.lr_schedule, clock)
        beta = 1 - (1 - _FIRST_BETA) * clock.remaining
        draws = jax.random.uniform(key, (self.most_updates, 2, self.draws))

        def update(i: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            online, opt_state, replay, _ = carry
            batch = replay.sample(
                draws[i], online.spec, self.gamma, self.n_steps, beta, self.unroll
            )
            targets = self.targets(online, target, batch, scale)
            gradient, (errors, metrics) = jax.grad(self.loss, has_aux=True)(online, batch, targets)
            online, opt_state = self.optimiser.step(online, gradient, opt_state, rate)
            online = replace(online, head=self.constrained(online.head))
            return online, opt_state, replay.update_priorities(batch, errors), metrics

        steps = window.valid.sum()
        due, owed = self.updates_due(state.updates_owed, steps, clock)
        start = online, state.learner.opt_state, replay, {"loss": 0.0, "value": 0.0}
        online, opt_state, replay, metrics = jax.lax.fori_loop(0, due, update, start)
        metrics["value"] *= self.unit(scale, online.spec)

        moves, target_age = jnp.divmod(state.target_age + steps, self.target_update_interval)
        target = soft_update(target, online, 1 - (1 - self.tau) ** moves)
        learner = QLearner(online, target, opt_state)
        return DQNState(learner, replay, scale, owed, target_age), metrics

    def targets(self, online: QNetwork, target: QNetwork, batch: Batch, scale: ValueScale) -> Array:
        """Return r + γⁿ Q_target(s′, a′), for the best legal a′."""
        mask, unit = batch.next_time_step.mask, self.unit(scale, online.spec)
        target_values = target(target.features(batch)[1], mask)
        online_values = online(online.features(batch)[1], mask) if self.double else target_values
        reward, bounds = batch.reward / unit, scale.bounds(self.gamma, unit)
        return double_q_target(reward, batch.discount, target_values, online_values, bounds)

    def loss(
        self, online: QNetwork, batch: Batch, targets: Array
    ) -> tuple[Array, tuple[Array, Metrics]]:
        """Return the weighted mean of (Q(s, a) − target)², with the TD errors."""
        values = action_value(online(online.features(batch)[0], batch.time_step.mask), batch.action)
        loss, errors = td_loss(values, targets, batch.valid, batch.weight)
        return loss, (errors, {"loss": loss, "value": masked_mean(values, batch.valid)})

    def warm_start(
        self, state: DQNState, policy: EpsilonGreedy, trained: DQNState | None
    ) -> DQNState:
        online = refilled(state.learner.online, policy.network)
        target = refilled(online, trained.learner.target) if trained else online
        learner = state.learner._replace(online=online, target=target)
        return state._replace(learner=learner, scale=(trained or state).scale)
