"""Upside-down RL. Srivastava et al. 2019, arXiv 1912.02877.

A behaviour function B(observation, desired return, horizon) → action is fitted by supervised
learning to the best episodes so far, then asked for a little more than they got.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from upside.core.experience import Clock, Episodes, Percept, Trajectory
from upside.core.protocols import Activation, Metrics, NeuralAlgorithm
from upside.core.settings import setting
from upside.core.spec import Spec
from upside.maths.descent import Descent
from upside.maths.distributions import Distribution
from upside.maths.moments import Moments, masked_mean
from upside.maths.returns import reward_to_go
from upside.memory.episodes import EpisodeStore
from upside.networks.encoder import Encoder, blank_percept
from upside.networks.layers import ACTIVATIONS, MLP, Dense, Initialiser, replace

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
    cap: float | None = eqx.field(static=True)
    spec: Spec = eqx.field(static=True)

    def __init__(self, settings: UDRL, spec: Spec, draw: Initialiser) -> None:
        self.encoder, self.spec, self.cap = (
            Encoder(spec, draw, settings.normalize, settings.encoder),
            spec,
            settings.max_return,
        )
        width, *rest = settings.net_arch or (64,)
        gated, size = settings.conditioning == "gated", self.encoder.size
        self.first = Dense(size if gated else 3 * (size + 1), width, draw)
        self.gate = Dense(2, width, draw, gain=width**0.5) if gated else None
        widths = (width, *rest, spec.options + 2 * spec.dials)
        self.head = MLP(widths, settings.activation, draw, last_gain=0.01)
        self.scales, self.command, self.spread = jnp.ones(2), jnp.array([0.0, 1.0]), jnp.zeros(())

    def distribution(self, percept: Percept, command: Command) -> Distribution:
        features, command = self.encoder(percept), command * jax.lax.stop_gradient(self.scales)
        activate = ACTIVATIONS[self.head.activation]
        if self.gate is not None:
            hidden = activate(self.first(features)) * jax.nn.sigmoid(self.gate(command))
        else:
            one = jnp.ones_like(command[..., :1])
            features, command = (jnp.concatenate([x, one], -1) for x in (features, command))
            outer = features[..., None, :] * command[..., None]
            hidden = activate(self.first(outer.reshape(*one.shape[:-1], -1)))
        outputs, width = jnp.split(self.head(hidden), [self.spec.options + self.spec.dials], -1)
        log_std = 4.5 * jax.nn.sigmoid(width + 1.5) - 4  # starts near −0.3, within (−4, 0.5)
        return Distribution.of(outputs, log_std, percept.mask, self.spec)

    def commanded(self, desired_return: float | None, horizon: int | None) -> Behaviour:
        """Return the policy that starts episodes with this command; None keeps that part."""
        given = zip((desired_return, horizon), self.command, strict=True)
        command = jnp.array([own if new is None else new for new, own in given], jnp.float32)
        return replace(self, command=command)

    def initial_carry(self, noise: Array) -> Command:
        return self.command.at[0].add(noise * self.spread)

    def __call__(self, carry: Command, percept: Percept, noise: Array) -> tuple[Command, Array]:
        desired_return = (carry[0] - percept.reward).clip(max=self.cap)
        horizon = jnp.maximum(carry[1] - (percept.elapsed > 0), 1)
        command = jnp.stack([desired_return, horizon])
        return command, self.distribution(percept, command).sample(noise)


class Step(NamedTuple):
    percept: Percept
    action: Array
    to_go: Array  # the undiscounted reward from here to the episode's end


class State(NamedTuple):
    behaviour: Behaviour
    optimiser: optax.OptState
    store: EpisodeStore  # ranked by return


@dataclass(frozen=True, kw_only=True)
class UDRL(NeuralAlgorithm[State]):
    """Upside-down RL as published: imitate your own best episodes, given what they achieved."""

    name = "udrl"
    default_steps = 1_000_000

    activation: Activation = setting("relu", "Activation of the hidden layers.")
    n_episodes: int = setting(16, "Episodes played in each iteration.", least=1)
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

    def with_lanes(self, lanes: int) -> Self:
        return self.replace(n_envs=lanes, n_episodes=-(-self.n_episodes // lanes) * lanes)

    def plan(self, spec: Spec) -> Episodes:
        return Episodes(min(self.n_envs, self.n_episodes), self.n_episodes)

    def init(self, spec: Spec, key: Array) -> State:
        behaviour = Behaviour(self, spec, Initialiser(key))
        step = Step(blank_percept(spec), jnp.zeros(spec.action_size), jnp.zeros(()))
        store = EpisodeStore.empty(step, self.buffer_size, spec.limit)
        return State(behaviour, _DESCENT.init(behaviour), store)

    def behaviour(self, state: State, clock: Clock) -> Behaviour:
        return state.behaviour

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
        return replace(behaviour, command=command, spread=best.variance[0] ** 0.5, scales=scales)

    def learn(
        self, state: State, episodes: Trajectory, clock: Clock, key: Array
    ) -> tuple[State, Metrics]:
        rewards = jnp.where(episodes.valid, episodes.next_percept.reward, 0)
        to_go = reward_to_go(rewards, ~episodes.valid, gamma=1.0)
        steps = Step(episodes.percept, episodes.action, to_go)
        store = state.store.add(steps, episodes.valid.sum(0), ranks=to_go[0])
        encoder = state.behaviour.encoder.observe(episodes.percept, episodes.valid)
        behaviour = self.aim(replace(state.behaviour, encoder=encoder), store)
        draws = jax.random.uniform(key, (self.n_updates, 3, self.batch_size))

        def loss(behaviour: Behaviour, step: Step, command: Command) -> Array:
            return -behaviour.distribution(step.percept, command).log_prob(step.action).mean()

        def update(i: Array, carry: tuple[Behaviour, optax.OptState, Array]) -> tuple:
            behaviour, optimiser, _ = carry
            value, gradient = jax.value_and_grad(loss)(behaviour, *self.examples(store, draws[i]))
            return *_DESCENT.step(behaviour, gradient, optimiser, self.learning_rate), value

        # Until the first update the policy is uniform, which makes the warm-up random.
        warm = (clock.iteration + 1) * self.n_episodes >= self.warmup_episodes
        start = behaviour, state.optimiser, jnp.zeros(())
        behaviour, optimiser, last = jax.lax.fori_loop(0, warm * self.n_updates, update, start)
        desired_return, horizon = behaviour.command
        metrics = {"loss": last, "desired_return": desired_return, "horizon": horizon}
        return State(behaviour, optimiser, store), metrics
