"""Deep Q-learning. Mnih et al. 2015, with four later additions as settings.

Double: van Hasselt et al., arXiv 1509.06461. Dueling: Wang et al., arXiv 1511.06581. n-step and
prioritised replay: as in Rainbow, Hessel et al., arXiv 1710.02298.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from upside.buffers.off_policy import OffPolicy, ValueScale
from upside.buffers.priorities import Priorities
from upside.buffers.replay import Batch, Replay
from upside.core.errors import UsageError
from upside.core.experience import Clock, Steps, TimeStep, Trajectory
from upside.core.protocols import Activation, Metrics
from upside.core.settings import setting
from upside.core.spec import Spec
from upside.maths.descent import Descent, falling, scheduled, towards
from upside.maths.distributions import option_table, pick, random_action
from upside.maths.moments import masked_mean
from upside.networks.encoder import Encoder
from upside.networks.layers import MLP, Initialiser, Memoryless, refilled, replace

_PRIORITY_EXPONENT, _FIRST_CORRECTION = 0.6, 0.4


class QNetwork(eqx.Module):
    """Values of options. With several choices, an action's value is the mean of its options'."""

    encoder: Encoder
    head: MLP
    dueling: bool = eqx.field(static=True)
    spec: Spec = eqx.field(static=True)

    def __init__(self, settings: DQN, spec: Spec, draw: Initialiser) -> None:
        self.encoder = Encoder(spec, draw, settings.normalize, settings.encoder)
        self.dueling, self.spec = settings.dueling, spec
        widths = (self.encoder.size, *settings.net_arch, spec.discrete_values + self.dueling)
        self.head = MLP(widths, settings.activation, draw, last_gain=0.01)

    def __call__(self, time_step: TimeStep) -> Float[Array, "*batch choices widest"]:
        values = self.head(self.encoder(time_step))
        if self.dueling:
            advantages, state_value = values[..., :-1], values[..., -1:]
            values = state_value + advantages - advantages.mean(-1, keepdims=True)
        return option_table(values, time_step.mask, self.spec)


class EpsilonGreedy(Memoryless):
    """The best legal action, or with probability ε any legal one."""

    network: QNetwork
    epsilon: Array

    def __call__(self, carry: Array, time_step: TimeStep, noise: Array) -> tuple[Array, Array]:
        anything = random_action(self.network.spec, time_step.mask, noise)
        return carry, jnp.where(
            noise[-1] < self.epsilon, anything, self.network(time_step).argmax(-1)
        )


class Learner(NamedTuple):
    online: QNetwork
    target: QNetwork
    optimiser: optax.OptState
    priorities: Priorities | None


class State(NamedTuple):
    learner: Learner
    replay: Replay
    scale: ValueScale
    credit: Array  # the fraction of an update that is owed
    since_copy: Array  # steps since the target network was last moved


@dataclass(frozen=True, kw_only=True)
class DQN(OffPolicy[State]):
    """Learns the value of each discrete action from replay. Frugal with environment steps."""

    name = "dqn"
    default_steps = 300_000

    n_envs: int = setting(8, "Copies of the environment that run side by side.", least=1)
    net_arch: tuple[int, ...] = setting((128, 128), "Widths of the hidden layers.", least=1)
    activation: Activation = setting("norm_relu", "Activation of the hidden layers.")
    learning_rate: float = setting(1e-3, "Adam's step size.", above=0)
    lr_schedule: Literal["linear", "constant"] = setting("linear", "Whether it falls to zero.")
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
    prioritized: bool = setting(False, "Replay surprising steps more often.")

    @property
    def descent(self) -> Descent:
        return Descent("adam", self.max_grad_norm)

    def plan(self, spec: Spec) -> Steps:
        if spec.continuous_dims:
            fitting = "ppo or es" if spec.discrete_sizes else "sac, ppo or es"
            raise UsageError(
                f"dqn needs discrete actions, and this space has a Box. Use {fitting}."
            )
        return self.window

    def init(self, spec: Spec, key: Array) -> State:
        network, replay = QNetwork(self, spec, Initialiser(key)), self.new_replay(spec)
        priorities = Priorities.empty(replay.slots.reward.size) if self.prioritized else None
        learner = Learner(network, network, self.descent.init(network), priorities)
        return State(learner, replay, ValueScale.empty(), jnp.zeros(()), jnp.zeros((), int))

    def enlarged(self, state: State, spec: Spec) -> State:
        state = super().enlarged(state, spec)
        if (old := state.learner.priorities) is None:
            return state
        values, room = old.levels[-1].ravel(), Priorities.empty(state.replay.slots.reward.size)
        priorities = room.set(jnp.arange(len(values)), values)._replace(highest=old.highest)
        return state._replace(learner=state.learner._replace(priorities=priorities))

    def warm_start(self, state: State, policy: EpsilonGreedy, trained: State | None) -> State:
        online = refilled(state.learner.online, policy.network)
        target = refilled(online, trained.learner.target) if trained else online
        learner = state.learner._replace(online=online, target=target)
        return state._replace(learner=learner, scale=(trained or state).scale)

    def policy(self, state: State) -> EpsilonGreedy:
        # Sampling, for where the best action alone gets stuck, keeps the last ε. ½ stays greedy.
        return EpsilonGreedy(
            state.learner.online, jnp.float32(min(self.exploration_final_eps, 0.5))
        )

    def behaviour(self, state: State, clock: Clock) -> EpsilonGreedy:
        first, last = self.exploration_initial_eps, self.exploration_final_eps
        epsilon = last + (first - last) * falling(self.exploration_fraction, clock)
        epsilon = jnp.where(clock.steps < self.learning_starts, 1, epsilon)
        return EpsilonGreedy(state.learner.online, epsilon.astype(jnp.float32))

    def targets(self, learner: Learner, batch: Batch, scale: ValueScale) -> Array:
        """Return r + γⁿ Q_target(s′, a′), for the best legal a′."""
        values = learner.target(batch.next_time_step)
        best = (learner.online(batch.next_time_step) if self.double else values).argmax(-1)
        return scale.target(batch, scale.attainable(pick(values, best).mean(-1), self.gamma))

    def loss(
        self, online: QNetwork, batch: Batch, targets: Array, weights: Array
    ) -> tuple[Array, Any]:
        values = pick(online(batch.time_step), batch.action).mean(-1)
        errors = jnp.where(batch.valid, values - targets, 0)
        return (weights * errors**2).mean(), (errors, masked_mean(values, batch.valid))

    def learn(
        self, state: State, window: Trajectory, clock: Clock, key: Array
    ) -> tuple[State, Metrics]:
        online, target, optimiser, priorities = state.learner
        spec, lanes, steps = online.spec, self.n_envs, window.valid.sum()
        replay, slots = state.replay.add(window)
        scale = state.scale.observe(window)
        online, target = (
            replace(each, encoder=each.encoder.observe(window.time_step, window.valid))
            for each in (online, target)
        )
        if priorities is not None:
            fresh = jnp.where(window.valid, slots * lanes + jnp.arange(lanes), 2**31 - 1).ravel()
            priorities = priorities.set(fresh, jnp.full(fresh.shape, priorities.highest))
        rate = scheduled(self.learning_rate, self.lr_schedule, clock)
        draws = jax.random.uniform(key, (self.most_updates, 2, self.batch_size))

        def update(i: Array, carry: tuple[Learner, Metrics]) -> tuple[Learner, Metrics]:
            learner, priorities, weights = carry[0], carry[0].priorities, jnp.ones(())
            slot, lane = replay.uniform(draws[i])
            if priorities is not None:
                index, priority = priorities.sample(draws[i, 0])
                slot, lane = jnp.divmod(index, lanes)
                correction = 1 - (1 - _FIRST_CORRECTION) * clock.remaining
                weights = (priority.min() / priority) ** correction
            batch = replay.batch(slot, lane, spec, self.gamma, self.n_steps)
            (loss, (errors, value)), gradient = jax.value_and_grad(self.loss, has_aux=True)(
                learner.online, batch, self.targets(learner, batch, scale), weights
            )
            online, optimiser = self.descent.step(learner.online, gradient, learner.optimiser, rate)
            if priorities is not None:
                priorities = priorities.set(index, (abs(errors) + 1e-4) ** _PRIORITY_EXPONENT)
            metrics = {"loss": loss, "value": value * scale.unit}
            return Learner(online, learner.target, optimiser, priorities), metrics

        due, credit = self.updates_due(state.credit, steps, clock)
        start = (
            Learner(online, target, optimiser, priorities),
            dict.fromkeys(("loss", "value"), 0.0),
        )
        learner, metrics = jax.lax.fori_loop(0, due, update, start)

        moves, since_copy = jnp.divmod(state.since_copy + steps, self.target_update_interval)
        target = towards(target, learner.online, 1 - (1 - self.tau) ** moves)
        return State(learner._replace(target=target), replay, scale, credit, since_copy), metrics
