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
from upside.maths.batches import take
from upside.maths.descent import Descent
from upside.maths.distributions import Distribution
from upside.maths.moments import Moments, masked_mean
from upside.maths.noise import uniform_noise
from upside.maths.returns import at_the_end, reward_to_go
from upside.networks.encoder import Encoder, blank_time_step
from upside.networks.layers import ACTIVATIONS, MLP, Dense, Initialiser, refilled, replace

Command = Float[Array, "*batch 2"]  # desired return, horizon
_DESCENT = Descent("adam")


class Behaviour(eqx.Module):
    """The behaviour function. Its carry is the command that is still outstanding."""

    encoder: Encoder
    first: Dense
    gate: Dense | None  # without one, `first` reads the outer product of features and command
    head: MLP
    scales: Command
    command: Command  # at the start of an episode
    spread: Array  # up to this much is added to the desired return, afresh for each episode
    stored: Float[Array, "2"]  # the lowest and the highest return in the store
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
        self.scales, self.command, self.spread = jnp.ones(2), jnp.array([0.0, 1.0]), jnp.zeros(())
        self.stored = jnp.zeros(2)

    def distribution(self, time_step: TimeStep, command: Command) -> Distribution:
        features, command = self.encoder(time_step), command * jax.lax.stop_gradient(self.scales)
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

    def commanded(self, command: Command) -> Behaviour:
        """What is not given stays as it is."""
        return replace(self, command=jnp.where(jnp.isnan(command), self.command, command))

    def ranges(self) -> Float[Array, "1 2"]:
        return self.stored[None]

    def initial_carry(self, noise: Array) -> Command:
        return self.command + jnp.array([noise * self.spread, 0])

    def __call__(self, carry: Command, time_step: TimeStep, noise: Array) -> tuple[Command, Array]:
        desired_return = (carry[0] - time_step.reward).clip(max=self.cap)
        horizon = jnp.maximum(carry[1] - (time_step.elapsed > 0), 1)
        command = jnp.stack([desired_return, horizon])
        return command, self.distribution(time_step, command).sample(noise)


@stored("action", "to_go", time_step="percept")
class Step(NamedTuple):
    time_step: TimeStep
    action: Array
    to_go: Array  # the undiscounted reward from here to the episode's end

    @classmethod
    def of(cls, episodes: Trajectory) -> Step:
        rewards = jnp.where(episodes.valid, episodes.next_time_step.reward, 0)
        return cls(episodes.time_step, episodes.action, reward_to_go(rewards, episodes.ends, 1.0))


class State(NamedTuple):
    behaviour: Behaviour
    optimiser: optax.OptState
    store: EpisodeStore  # ranked by return


@dataclass(frozen=True, kw_only=True)
class UDRL(Imitator[State], Episodic[State]):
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

    def init(self, spec: Spec, key: Array) -> State:
        behaviour = Behaviour(self, spec, Initialiser(key))
        step = Step(blank_time_step(spec), jnp.zeros(spec.action_size), jnp.zeros(()))
        store = EpisodeStore.empty(step, self.buffer_size, spec.limit)
        return State(behaviour, _DESCENT.init(behaviour), store)

    def behaviour(self, state: State, clock: Clock) -> Behaviour:
        return state.behaviour

    def warm_start(self, state: State, policy: Behaviour, trained: State | None) -> State:
        return state._replace(behaviour=refilled(state.behaviour, policy))

    def policy(self, state: State) -> Behaviour:
        return replace(state.behaviour, spread=jnp.zeros(()))

    def examples(self, store: EpisodeStore, draws: Float[Array, "3 B"]) -> tuple[Step, Command]:
        """Turn uniform numbers into first steps of segments, and what each segment achieved."""
        episode = (draws[0] * store.size).astype(int)
        length = store.lengths[episode]
        start, end = (draws[1] * length).astype(int), length
        if self.segments == "any":
            end = start + 1 + (draws[2] * (length - start)).astype(int)
        step = store.at(episode, start)
        left_over = jnp.where(end < length, store.at(episode, end).to_go, 0)
        return step, jnp.stack([step.to_go - left_over, end - start], axis=-1)

    def aim(self, behaviour: Behaviour, store: EpisodeStore) -> Behaviour:
        """Set the next command from the best few episodes, and the scales from them all."""
        achieved = jnp.stack([store.ranks, store.lengths], axis=-1)
        best = Moments.of(achieved[: self.last_few], store.lengths[: self.last_few] > 0)
        typical = jnp.stack([masked_mean(abs(x), store.lengths > 0) for x in achieved.T])
        automatic = 2 / jnp.where(typical > 0, typical, 1)
        given = zip((self.return_scale, self.horizon_scale), automatic, strict=True)
        scales = jnp.array([scale or otherwise for scale, otherwise in given], jnp.float32)
        command = best.mean.at[1].set(best.mean[1].round())
        spread, stored = best.variance[0] ** 0.5, store.ranks[jnp.array([store.size - 1, 0])]
        return replace(behaviour, command=command, spread=spread, scales=scales, stored=stored)

    def fit(
        self, state: State, steps: Trajectory, updates: Array | int, key: Array
    ) -> tuple[State, Metrics]:
        """Take in the statistics of new steps, and imitate the store."""
        encoder = state.behaviour.encoder.observe(steps.time_step, steps.valid)
        behaviour = self.aim(replace(state.behaviour, encoder=encoder), state.store)
        seed = jax.random.bits(key)

        def loss(behaviour: Behaviour, step: Step, command: Command) -> Array:
            return -behaviour.distribution(step.time_step, command).log_prob(step.action).mean()

        def update(i: Array, carry: tuple[Behaviour, optax.OptState, Array]) -> tuple:
            behaviour, optimiser, _ = carry
            draws = uniform_noise(seed, i, 3 * self.batch_size).reshape(3, -1)
            value, gradient = jax.value_and_grad(loss)(
                behaviour, *self.examples(state.store, draws)
            )
            return *_DESCENT.step(behaviour, gradient, optimiser, self.learning_rate), value

        start = behaviour, state.optimiser, jnp.zeros(())
        behaviour, optimiser, last = jax.lax.fori_loop(0, updates, update, start)
        desired_return, horizon = behaviour.command
        metrics = {"loss": last, "desired_return": desired_return, "horizon": horizon}
        return State(behaviour, optimiser, state.store), metrics

    def learn(
        self, state: State, episodes: Trajectory, clock: Clock, key: Array
    ) -> tuple[State, Metrics]:
        steps = Step.of(episodes)
        store = state.store.add(steps, episodes.valid.sum(0), ranks=steps.to_go[0])
        # Until the first update the policy is uniform, which makes the warm-up random.
        warm = (clock.iteration + 1) * self.n_episodes >= self.warmup_episodes
        return self.fit(state._replace(store=store), episodes, warm * self.n_updates, key)

    def imitate(self, state: State, logs: Trajectory, key: Array) -> tuple[State, Metrics]:
        """Fill the store with the best of the logs, and fit to it."""
        steps, count = Step.of(logs), len(logs.valid)
        lengths = at_the_end(logs.next_time_step.elapsed, logs.ends) * (logs.time_step.elapsed == 0)
        ranks = jnp.where(lengths > 0, steps.to_go, -jnp.inf)[:, 0]
        time = jnp.arange(min(state.behaviour.spec.limit, count))[:, None]

        def keep(store: EpisodeStore, start: Array) -> tuple[EpisodeStore, None]:
            episode = take(steps, start + time, jnp.zeros(1, int))
            return store.add(episode, lengths[start], ranks[start][None]), None

        best = jax.lax.top_k(ranks, min(self.buffer_size, count))[1]
        store, _ = jax.lax.scan(keep, state.store, best)
        updates = self.log_updates(min(count, store.pages.size * PAGE), self.batch_size)
        return self.fit(state._replace(store=store), logs, updates, key)
