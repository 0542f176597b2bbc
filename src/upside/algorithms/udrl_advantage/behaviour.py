"""The behaviour function of upside-down RL with a baseline."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from upside.algorithms.udrl_advantage.calibration import Calibration
from upside.algorithms.udrl_advantage.commands import CommandRange, CommandState
from upside.core.experience import TimeStep
from upside.core.protocols import NeuralAlgorithm
from upside.core.spec import Spec
from upside.core.stored import stored
from upside.maths.distributions import Distribution
from upside.maths.noise import uniform_noise
from upside.networks.encoder import Encoder
from upside.networks.layers import MLP, Initialiser, replace


def head_outputs(
    head: MLP, features: Array, advice: Array | float, advice_weight: Array | float
) -> tuple[Array, Array]:
    """Return f and g, for the logits and means f + advantage × g. Each adds some of the advice."""
    f, g = (x[..., 1:] + x[..., :1] * advice for x in jnp.split(head(features), 2, axis=-1))
    return advice_weight * advice + f, g


@stored(
    *("encoder", "heads", "ambition", "log_std", "calibration", "practising"),
    command_range="repertoire",
    command="order",
)
class AdvantagePolicy(eqx.Module):
    """B(observation, command, advantage) → action. Its carry is a `CommandState`.

    The first head maximises the return and the second follows commands, so that learning to fail
    on cue cannot spoil the first. The first one's outputs are the second's *advice*, which it
    learns when to follow and when to defy.
    """

    encoder: Encoder
    heads: tuple[MLP, MLP]
    ambition: Float[Array, "heads"]  # the advantage that each asks for
    log_std: Array
    command_range: CommandRange
    calibration: Calibration  # of commands for a return alone
    command: Array  # the carry at the start of an episode
    practising: Array  # whether a made-up command takes its place

    def __init__(
        self, settings: NeuralAlgorithm[Any], spec: Spec, log_std: float, draw: Initialiser
    ) -> None:
        self.encoder = Encoder(spec, draw, settings.normalize, settings.encoder)
        self.command_range, self.calibration = CommandRange.empty(spec), Calibration.empty()
        outputs = 2 * (1 + spec.discrete_values + spec.continuous_dims)
        widths = (self.size, *settings.net_arch, outputs)
        first, second = (MLP(widths, settings.activation, draw, last_gain=0.0) for _ in range(2))
        self.heads, self.ambition = (first, second), jnp.zeros(2)
        self.log_std, self.practising = jnp.float32(log_std), jnp.array(False)
        zeros, no_horizon = self.command_range.low, jnp.full(1, float(spec.limit))
        self.command = CommandState(zeros, zeros, no_horizon, jnp.zeros(1)).carry

    @property
    def spec(self) -> Spec:
        return self.encoder.spec

    @property
    def size(self) -> int:
        """The number of features."""
        return self.encoder.size + self.command_range.size

    def initial_carry(self, noise: Array) -> Array:
        draws = uniform_noise(noise * 2**23, jnp.zeros((), int), 3 * len(self.command_range.low))
        made_up = self.command_range.sample(draws.reshape(3, -1))
        return jnp.where(self.practising, made_up.carry, self.command)

    def __call__(self, carry: Array, time_step: TimeStep, noise: Array) -> tuple[Array, Array]:
        command = CommandState.of(carry).after(time_step)
        *_, outputs = self.forward(time_step, command)
        return command.carry, self.distribution(outputs, time_step.mask, self.log_std).sample(noise)

    def forward(self, time_step: TimeStep, command: CommandState) -> tuple[Array, Array, Array]:
        """Return the features, the advice, and the outputs to act on."""
        features = self.features(self.encoder(time_step), time_step, command)
        without_command = jnp.where(jnp.arange(self.size) < self.encoder.size, features, 0)
        advice, better = head_outputs(self.heads[0], without_command, 0.0, 0.0)
        weight = self.command_range.advice_weight(command)
        usual, closer = head_outputs(self.heads[1], features, advice, weight)
        best, following = advice + self.ambition[0] * better, usual + self.ambition[1] * closer
        commanded = command.any[..., None]
        return features, advice * commanded, jnp.where(commanded, following, best)

    def features(self, encoded: Array, time_step: TimeStep, command: CommandState) -> Array:
        return jnp.concatenate([encoded, self.command_range.features(command, time_step)], axis=-1)

    def distribution(self, outputs: Array, mask: Array, log_std: Array) -> Distribution:
        log_stds = jnp.full(self.spec.continuous_dims, log_std)
        return Distribution.of(outputs, log_stds, mask, self.spec)

    def ranges(self) -> Float[Array, "quantities 2"]:
        return jnp.stack([self.command_range.low, self.command_range.high], axis=-1)

    def commanded(self, command: Array) -> AdvantagePolicy:
        """A command is brought within the range. A horizon alone asks for the highest return."""
        low, high, span = self.command_range.low, self.command_range.high, self.command_range.span
        given, timed = ~jnp.isnan(command[:-1]), ~jnp.isnan(command[-1:])
        desired = jnp.where(given, command[:-1].clip(low, high), high)
        corrected = low[0] + span[0] * self.calibration.command_for((desired[0] - low[0]) / span[0])
        is_return = jnp.arange(len(given)) == 0
        alone = is_return & (given.sum() == 1) & given & ~timed & (high > low)
        desired = jnp.where(alone, corrected, desired)
        given |= timed & ~given.any() & is_return
        horizon = jnp.where(timed, command[-1:], self.spec.limit)
        first = CommandState(desired * given, 1.0 * given, horizon, jnp.zeros(1))
        return replace(self, command=first.carry)

    def calibrated(self, commands: CommandState, returns: Array) -> AdvantagePolicy:
        """Take in what episodes obtained under their commands."""
        seen = self.command_range
        alone = (commands.given.sum(-1) == commands.given[:, 0]) & commands.any
        untimed = seen.deadline(commands)[:, 0] == seen.episode_end
        asked, obtained = (
            (x - seen.low[0]) / seen.span[0] for x in (commands.desired[:, 0], returns)
        )
        return replace(self, calibration=self.calibration.observe(asked, obtained, alone & untimed))
