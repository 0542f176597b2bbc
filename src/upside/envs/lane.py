"""One running copy of a Python environment: checking what it returns, and writing it down."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from upside.core.codec import ENDLESS, Codec, RewardScale, delayed
from upside.core.errors import EnvironmentFault
from upside.core.nesting import brief
from upside.core.observations import BadValue, as_number, not_finite
from upside.core.reports import Episode
from upside.core.sensor import Sensor, find_mask
from upside.envs.games import adapted
from upside.envs.info_metrics import InfoMetrics
from upside.envs.step_buffer import NO_SEED, StepBuffer, arrays_of

_NUMBERS = (float, np.floating)
_FLAGS = (bool, np.bool_)
_STEPS_BETWEEN_SLOW_SEEDINGS = 10_000


def env_name(env: Any) -> str:
    return type(getattr(env, "unwrapped", env)).__name__


def close(env: Any, used: bool = True) -> None:
    """Close an environment. A failure costs no result, and is expected of one that never ran."""
    try:
        env.close()
    except Exception as error:
        if used:
            warnings.warn(f"{env_name(env)}.close() raised {error!r}", stacklevel=2)


def _describe(result: Any) -> str:
    return f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"


def unpack_reset(result: Any) -> tuple[Any, Mapping[str, Any]]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise BadValue(
            f"{_describe(result)}, not the pair (observation, info) with a dict for info"
        )
    return result


def unpack_step(result: Any) -> tuple[Any, Any, Any, Any, Mapping[str, Any]]:
    if not (isinstance(result, (tuple, list)) and len(result) == 5):
        raise BadValue(
            f"{_describe(result)}, not Gymnasium's five: "
            "observation, reward, terminated, truncated, info"
        )
    if type(result[4]) is not dict and not isinstance(result[4], Mapping):
        raise BadValue(f"{_describe(result[4])} as info, not a dict")
    return result  # type: ignore[return-value]


def fault(name: str, method: str, error: BaseException, where: str) -> EnvironmentFault:
    """Say what an environment did wrong, and when."""
    if isinstance(error, BadValue):
        return EnvironmentFault(f"{name}.{method}() returned {error} ({where}).")
    failure = EnvironmentFault(
        f"{name}.{method}() raised {type(error).__name__}: {error} ({where})."
    )
    failure.__cause__ = error
    return failure


def _scalar(value: Any, what: str) -> float:
    if (number := as_number(value)) is None:
        raise BadValue(f"a {what} that is not one number: {brief(value)}")
    return number


def _flag(value: Any, what: str) -> bool:
    return bool(value if isinstance(value, _FLAGS) else _scalar(value, what))


class Lane:
    """Keeps one row of the buffer, whoever steps the environment."""

    def __init__(self, index: int, codec: Codec, buffer: StepBuffer) -> None:
        self.index, self.codec, self.buffer = index, codec, buffer
        vector, images, mask, *_ = buffer.time_step
        self.sensor = Sensor(codec, vector[index], [image[index] for image in images], mask[index])
        # Writing one number through a memoryview takes half the time that NumPy does.
        written = buffer.time_step.reward, buffer.time_step.elapsed, buffer.learning_reward
        self._rewards, self._elapsed, self._learning_rewards = (array.data for array in written)
        self._terminations, self._truncations = buffer.terminated.data, buffer.truncated.data
        self._taken, self._cuts = buffer.taken.data, buffer.cut_at.data
        self._rescales, self._cut_at = codec.rewards != RewardScale(), codec.cut_at
        self.mask_method: Callable[[], Any] | None = None
        self.mask_source: str | None = None
        self.observation: Any = None
        self.info: Mapping[str, Any] = {}
        self.reward = 0.0  # the latest, at full precision
        self.steps = 0  # the environment's own, in this episode

    def begin(self, seed: int, observation: Any, info: Mapping[str, Any]) -> None:
        """Start an episode from what `reset` returned."""
        self.steps = self._decisions = 0
        self._total = self._unpaid = 0.0
        self._info_metrics = InfoMetrics()
        self.look(observation, info, over=False)
        self.sensor.see(observation, first=True)
        buffer, index = self.buffer, self.index
        buffer.time_step.reward[index] = buffer.time_step.elapsed[index] = 0
        buffer.time_step.info_metrics[index] = 0
        buffer.seed[index], buffer.next_seed[index], buffer.running[index] = seed, NO_SEED, True

    def absorb(self, result: Any) -> bool:
        """Take in what one `step` returned, and say whether the episode is over."""
        usual = type(result) is tuple and len(result) == 5 and type(result[4]) is dict
        observation, reward, terminated, truncated, info = result if usual else unpack_step(result)
        reward = float(reward) if isinstance(reward, _NUMBERS) else _scalar(reward, "reward")
        if not math.isfinite(reward):
            raise BadValue(f"{not_finite(reward)} reward")
        self._unpaid += reward
        if terminated is not False:
            terminated = _flag(terminated, "terminated flag")
        if truncated is not False:
            truncated = _flag(truncated, "truncated flag")
        self._ended = terminated or truncated
        self.terminated = terminated
        self._over = over = self._ended or self.steps >= (self._cuts[self.index] or self._cut_at)
        if info:
            self._info_metrics.add(info)
        self.look(observation, info, over)
        return over

    def publish(self) -> Episode | None:
        """Write the outcome of one action, and return the episode if that finished it."""
        buffer, index, codec = self.buffer, self.index, self.codec
        self.sensor.see(self.observation, first=False)
        reward, terminated, self._unpaid = self._unpaid, self.terminated, 0.0
        self.reward = reward
        self._total += reward
        self._decisions += 1
        if codec.delay_rewards:
            reward, terminated = delayed(self._total, terminated, self._over)
        self._elapsed[index] = self._decisions
        self._rewards[index] = self._learning_rewards[index] = reward
        if self._rescales:
            self._learning_rewards[index] = codec.rewards(reward)
        if codec.info_metrics:
            buffer.time_step.info_metrics[index] = self._info_metrics.so_far(
                codec.info_metrics, self._over
            )
        self._terminations[index] = terminated
        self._truncations[index] = self._over and not terminated
        if not self._over:
            return None
        buffer.running[index] = False
        for last, now in zip(arrays_of(buffer.final), arrays_of(buffer.time_step), strict=True):
            last[index] = now[index]
        cut_at = self._cuts[index] or self._cut_at
        if self._ended and not codec.limited and ENDLESS <= cut_at < 10 * self.steps:
            buffer.cut_at[:] = 10 * self.steps
        cut = not (self._ended or codec.limited)
        return Episode(index, self._total, self._decisions, cut, self._info_metrics.summary())

    def where(self, action: Any) -> str:
        shown = action.tolist() if isinstance(action, np.ndarray | np.generic) else action
        return f"lane {self.index}, step {self.steps} of its episode, action {shown!r:.80}"

    def look(self, observation: Any, info: Mapping[str, Any], over: bool) -> None:
        """Note an observation, and write its mask."""
        self.observation, self.info = observation, info
        hinted = info or self.mask_method or self.mask_source or isinstance(observation, dict)
        if hinted and self.sensor.mask.size:
            # After a true ending nothing is chosen, and the method may not expect to be asked.
            method = None if over and self.terminated else self.mask_method
            mask, source = find_mask(observation, info, method)
            self.sensor.allow(mask, over)
            self.mask_source = source or self.mask_source


class EnvLane(Lane):
    """A lane with an environment of its own, made when it is first needed."""

    def __init__(
        self, index: int, codec: Codec, buffer: StepBuffer, make: Callable[[], Any]
    ) -> None:
        super().__init__(index, codec, buffer)
        self._make, self._repeats = make, range(codec.perception.action_repeat - 1)
        self.env: Any = None
        self._seeds_slowly, self._unseeded_steps = False, 0

    def reset(self, seed: int, following_on: bool = False) -> None:
        """Start an episode. Seeding reloads an Atari game, so there most episodes skip it."""
        if self.env is None:
            self.env = adapted(self._make(), self.codec.perception.pool_frames)
            self.mask_method = None
            self._seeds_slowly = hasattr(self.env.unwrapped, "ale")
            if self.env.has_wrapper_attr("action_masks"):
                method = self.env.get_wrapper_attr("action_masks")
                self.mask_method = method if callable(method) else None
        self._unseeded_steps += self.steps
        skips = (
            following_on
            and self._seeds_slowly
            and self._unseeded_steps < _STEPS_BETWEEN_SLOW_SEEDINGS
        )
        self._unseeded_steps *= skips
        self.buffer.seeded[self.index] = not skips
        try:
            self.begin(seed, *unpack_reset(self.env.reset(seed=None if skips else seed)))
        except (Exception, SystemExit) as error:
            failure = fault(env_name(self.env), "reset", error, f"lane {self.index}, seed {seed}")
            raise failure from failure.__cause__

    def step(self, action: Any) -> Episode | None:
        """Take an action, repeating it as long as that is asked for and it stays legal."""
        try:
            self.steps += 1
            self._taken[self.index] += 1
            over = self.absorb(self.env.step(action))
            for _ in self._repeats:
                encoded, actions = self.buffer.action[self.index], self.codec.actions
                if over or not actions.allows(self.sensor.mask, encoded):
                    break
                self.steps += 1
                self._taken[self.index] += 1
                over = self.absorb(self.env.step(actions.members(encoded[None])[0]))
            return self.publish()
        except (Exception, SystemExit) as error:
            failure = fault(env_name(self.env), "step", error, self.where(action))
            raise failure from failure.__cause__


class LaneGroup:
    """The lanes of one buffer that this process steps."""

    def __init__(
        self, rows: range, codec: Codec, buffer: StepBuffer, make: Callable[[], Any]
    ) -> None:
        self.lanes = [EnvLane(index, codec, buffer, make) for index in rows]
        self._codec, self._buffer, self._rows = codec, buffer, slice(rows.start, rows.stop)

    def advance(self) -> list[Episode]:
        """Do what the buffer asks of each lane, and return the episodes that finished."""
        buffer, rows, finished = self._buffer, self._rows, []
        actions = self._codec.actions.members(buffer.action[rows])
        requests = buffer.running[rows].tolist(), buffer.next_seed[rows].tolist()
        for lane, action, running, seed in zip(self.lanes, actions, *requests, strict=True):
            if running:
                if (episode := lane.step(action)) is None:
                    continue
                finished.append(episode)
            if seed != NO_SEED:
                lane.reset(seed, following_on=running)
        return finished

    def close(self) -> None:
        """Close the environments. A lane makes a new one if it is used again."""
        for lane in self.lanes:
            if lane.env is not None:
                close(lane.env)
                lane.env = None
