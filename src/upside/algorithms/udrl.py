"""Upside-down RL. Srivastava et al. 2019, arXiv 1912.02877.

A behaviour function B(observation, desired return, horizon) → action is fitted by supervised
learning to the best episodes so far, then asked for a little more than they got.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from upside.buffers.episodes import PAGE, EpisodeStore
from upside.core.experience import Clock, TimeStep, Trajectory
from upside.core.protocols import Activation, Episodic, Imitator, Metrics
from upside.core.settings import setting
from upside.core.spec import Spec
from upside.core.stored import stored
from upside.maths.distributions import Distribution
from upside.maths.moments import Moments, Statistics, masked_mean
from upside.maths.noise import uniform_noise
from upside.maths.optimiser import Optimiser
from upside.maths.returns import at_the_end, reward_to_go
from upside.networks.encoder import Encoder, blank_time_step
from upside.networks.layers import ACTIVATIONS, MLP, Dense, Initialiser, refilled, replace

ReturnAndHorizon = Float[Array, "*batch 2"]  # a command


@stored("scales", "command", "spread", returns="stored")
class StoreSummary(Statistics):
    """What the behaviour function knows of the stored episodes."""

    scales: ReturnAndHorizon  # multiply a command
    command: ReturnAndHorizon  # at the start of an episode
    spread: Array  # up to this much is added to the desired return, afresh for each episode
    returns: Float[Array, "2"]  # the lowest and the highest


@stored("encoder", "first", "gate", "head", summary="")
class BehaviourFunction(eqx.Module):
    """B(observation, desired return, horizon) → action. Its carry is what is still to be done."""

    encoder: Encoder
    first: Dense
    gate: Dense | None  # without one, `first` reads the outer product of features and command
    head: MLP
    summary: StoreSummary
    cap: float | None = eqx.field(static=True)
    spec: Spec = eqx.field(static=True)

    def __init__(self, settings: UDRL, spec: Spec, draw: Initialiser) -> None:
        self.encoder = Encoder(spec, draw, settings.normalize, settings.encoder)
        self.spec, self.cap = spec, settings.max_return
        width, *rest = settings.net_arch or (64,)
        gated, size = settings.conditioning == "gated", self.encoder.size
        self.first = Dense(size if gated else 3 * (size + 1), width, draw)
        self.gate = Dense(2, width, draw, gain=width**0.5) if gated else None
        widths = (width, *rest, spec.discrete_values + 2 * spec.continuous_dims)
        self.head = MLP(widths, settings.activation, draw, last_gain=0.01)
        self.summary = StoreSummary(jnp.ones(2), jnp.array([0.0, 1.0]), jnp.zeros(()), jnp.zeros(2))

    def distribution(self, time_step: TimeStep, command: ReturnAndHorizon) -> Distribution:
        features, command = self.encoder(time_step), command * self.summary.scales
        activate = ACTIVATIONS[self.head.activation]
        if self.gate is not None:
            hidden = activate(self.first(features)) * jax.nn.sigmoid(self.gate(command))
        else:
            one = jnp.ones_like(command[..., :1])
            features, command = (jnp.concatenate([x, one], -1) for x in (features, command))
            outer = features[..., None, :] * command[..., None]
            hidden = activate(self.first(outer.reshape(*one.shape[:-1], -1)))
        outputs, width = jnp.split(
            self.head(hidden), [self.spec.discrete_values + self.spec.continuous_dims], -1
        )
        log_std = 4.5 * jax.nn.sigmoid(width + 1.5) - 4  # starts near −0.3, within (−4, 0.5)
        return Distribution.of(outputs, log_std, time_step.mask, self.spec)

    def commanded(self, command: ReturnAndHorizon) -> BehaviourFunction:
        """What is not given stays as it is."""
        command = jnp.where(jnp.isnan(command), self.summary.command, command)
        return replace(self, summary=replace(self.summary, command=command))

    def ranges(self) -> Float[Array, "1 2"]:
        return self.summary.returns[None]

    def initial_carry(self, noise: Array) -> ReturnAndHorizon:
        return self.summary.command + jnp.array([noise * self.summary.spread, 0])

    def __call__(self, carry: Array, time_step: TimeStep, noise: Array) -> tuple[Array, Array]:
        desired_return = (carry[0] - time_step.reward).clip(max=self.cap)
        horizon = jnp.maximum(carry[1] - (time_step.elapsed > 0), 1)
        command = jnp.stack([desired_return, horizon])
        return command, self.distribution(time_step, command).sample(noise)


@stored("action", "to_go", time_step="percept")
class StoredStep(NamedTuple):
    time_step: TimeStep
    action: Array
    to_go: Array  # the undiscounted reward from here to the episode's end

    @classmethod
    def of(cls, episodes: Trajectory) -> StoredStep:
        rewards = jnp.where(episodes.valid, episodes.next_time_step.reward, 0)
        return cls(episodes.time_step, episodes.action, reward_to_go(rewards, episodes.ends, 1.0))


@stored("behaviour", "store", opt_state="optimiser")
class UDRLState(NamedTuple):
    behaviour: BehaviourFunction
    opt_state: optax.OptState
    store: EpisodeStore  # ranked by return


@dataclass(frozen=True, kw_only=True)
class UDRL(Imitator[UDRLState], Episodic[UDRLState]):
    """Upside-down RL as published: imitate your own best episodes, given what they achieved."""

    name = "udrl"
    default_steps = 1_000_000

    activation: Activation = setting("relu", "Activation of the hidden layers.")
    buffer_size: int = setting(300, "Best episodes kept.", least=1)
    warmup_episodes: int = setting(32, "Random episodes before learning starts.", least=0)
    last_few: int = setting(32, "Best episodes that commands are drawn from.", least=1)
    n_updates: int = setting(100, "Gradient steps in each iteration.", least=1)
    batch_size: int = setting(256, "Segments in a minibatch.", least=1)
    learning_rate: float = setting(1e-3, "Adam's step size.", above=0)
    segments: Literal["trailing", "any"] = setting(
        "trailing", "Whether training segments run to the episode's end, or stop anywhere."
    )
    conditioning: Literal["gated", "bilinear"] = setting(
        "gated", "How the command enters the first layer."
    )
    return_scale: float | None = setting(
        None, "Multiplies the desired return; none: automatic.", above=0
    )
    horizon_scale: float | None = setting(None, "Multiplies the horizon; none: automatic.", above=0)
    max_return: float | None = setting(None, "Cap on the desired return while playing.")

    @property
    def optimiser(self) -> Optimiser:
        return Optimiser.named("adam")

    def init(self, spec: Spec, key: Array) -> UDRLState:
        behaviour = BehaviourFunction(self, spec, Initialiser(key))
        step = StoredStep(blank_time_step(spec), jnp.zeros(spec.action_size), jnp.zeros(()))
        store = EpisodeStore.empty(step, self.buffer_size, spec.limit)
        return UDRLState(behaviour, self.optimiser.init(behaviour), store)

    def policy(self, state: UDRLState) -> BehaviourFunction:
        summary = replace(state.behaviour.summary, spread=jnp.zeros(()))
        return replace(state.behaviour, summary=summary)

    def behaviour(self, state: UDRLState, clock: Clock) -> BehaviourFunction:
        return state.behaviour

    def learn(
        self, state: UDRLState, episodes: Trajectory, clock: Clock, key: Array
    ) -> tuple[UDRLState, Metrics]:
        steps = StoredStep.of(episodes)
        time, column = jnp.indices(episodes.valid.shape, sparse=True)
        store = state.store.add(steps, column, time, episodes.valid.sum(0), ranks=steps.to_go[0])
        # Until the first update the policy is uniform, which makes the warm-up random.
        warm = (clock.iteration + 1) * self.n_episodes >= self.warmup_episodes
        return self.fit(state._replace(store=store), episodes, warm * self.n_updates, key)

    def fit(
        self, state: UDRLState, steps: Trajectory, updates: Array | int, key: Array
    ) -> tuple[UDRLState, Metrics]:
        """Take in the statistics of new steps, and imitate the store."""
        encoder = state.behaviour.encoder.observe(steps.time_step, steps.valid)
        behaviour = replace(state.behaviour, encoder=encoder, summary=self.summary(state.store))
        seed = jax.random.bits(key)

        def update(i: Array, carry: tuple[BehaviourFunction, optax.OptState, Array]) -> tuple:
            behaviour, opt_state, _ = carry
            draws = uniform_noise(seed, i, 3 * self.batch_size).reshape(3, -1)
            step, command = self.examples(state.store, draws)
            loss, gradient = jax.value_and_grad(behaviour_loss)(behaviour, step, command)
            return *self.optimiser.step(behaviour, gradient, opt_state, self.learning_rate), loss

        start = behaviour, state.opt_state, jnp.zeros(())
        behaviour, opt_state, loss = jax.lax.fori_loop(0, updates, update, start)
        desired_return, horizon = behaviour.summary.command
        metrics = {"loss": loss, "desired_return": desired_return, "horizon": horizon}
        return UDRLState(behaviour, opt_state, state.store), metrics

    def examples(
        self, store: EpisodeStore, draws: Float[Array, "3 B"]
    ) -> tuple[StoredStep, ReturnAndHorizon]:
        """Turn uniform numbers into first steps of segments, and what each segment achieved."""
        episode = (draws[0] * store.size).astype(int)
        length = store.lengths[episode]
        start, end = (draws[1] * length).astype(int), length
        if self.segments == "any":
            end = start + 1 + (draws[2] * (length - start)).astype(int)
        step = store.at(episode, start)
        left_over = jnp.where(end < length, store.at(episode, end).to_go, 0)
        return step, jnp.stack([step.to_go - left_over, end - start], axis=-1)

    def summary(self, store: EpisodeStore) -> StoreSummary:
        """Take the next command from the best few episodes, and the scales from them all."""
        used, first_kept = store.lengths > 0, store.at(jnp.arange(len(store.lengths)), jnp.array(0))
        achieved = jnp.stack([store.ranks, first_kept.time_step.elapsed + store.lengths], axis=-1)
        best = Moments.of(achieved[: self.last_few], used[: self.last_few])
        typical = jnp.stack([masked_mean(abs(x), used) for x in achieved.T])
        automatic = 2 / jnp.where(typical > 0, typical, 1)
        given = zip((self.return_scale, self.horizon_scale), automatic, strict=True)
        return StoreSummary(
            scales=jnp.array([scale or otherwise for scale, otherwise in given], jnp.float32),
            command=best.mean.at[1].set(best.mean[1].round()),
            spread=best.variance[0] ** 0.5,
            returns=store.ranks[jnp.array([store.size - 1, 0])],
        )

    def warm_start(
        self, state: UDRLState, policy: BehaviourFunction, trained: UDRLState | None
    ) -> UDRLState:
        return state._replace(behaviour=refilled(state.behaviour, policy))

    def imitate(self, state: UDRLState, logs: Trajectory, key: Array) -> tuple[UDRLState, Metrics]:
        """Fill the store with the best of the logs, and fit to it."""
        steps, count, time = StoredStep.of(logs), len(logs.valid), logs.time_step.elapsed
        # An episode goes by the row of its first step.
        lengths = (at_the_end(logs.next_time_step.elapsed, logs.ends) * (time == 0))[:, 0]
        ranks = jnp.where(lengths > 0, steps.to_go[:, 0], -jnp.inf)
        best = jax.lax.top_k(ranks, min(self.buffer_size, count))[1][::-1]
        numbers = jnp.full(count, len(best)).at[best].set(jnp.arange(len(best)))
        episode = numbers[jnp.arange(count)[:, None] - time]
        store = state.store.add(steps, episode, time, lengths[best], ranks[best])
        updates = self.log_updates(min(count, store.pages.size * PAGE), self.batch_size)
        return self.fit(state._replace(store=store), logs, updates, key)


def behaviour_loss(
    behaviour: BehaviourFunction, step: StoredStep, command: ReturnAndHorizon
) -> Array:
    """Return the mean of −log B(action | observation, desired return, horizon)."""
    return -behaviour.distribution(step.time_step, command).log_prob(step.action).mean()
