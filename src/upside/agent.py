"""A trained policy that takes raw observations and gives members of the action space."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from upside import algorithms
from upside.backend import low_latency_device, prepare_jax
from upside.collect.acting import BufferPolicy
from upside.core.codec import Codec
from upside.core.commands import Command, Commandable
from upside.core.errors import OutOfRange, UsageError
from upside.core.observations import BadValue, as_number
from upside.core.protocols import Algorithm, Policy
from upside.core.reports import Verdict
from upside.core.sensor import Sensor, find_mask
from upside.envs.games import shows_raw_frames
from upside.envs.info_metrics import InfoMetrics
from upside.envs.step_buffer import StepBuffer
from upside.maths.precision import eval_shape, jit
from upside.storage.arrays import open_arrays, save_arrays
from upside.storage.folder import POLICY, RunFolder, is_study


def algorithm_to_json(algorithm: Algorithm[Any]) -> dict[str, Any]:
    """Describe an algorithm. Code of the user's own, a class or an encoder, is only named."""
    settings = {
        name: getattr(value, "__name__", type(value).__name__) if callable(value) else value
        for name, value in algorithm.values().items()
    }
    own = {"class": type(algorithm).__name__} if algorithms.is_own(type(algorithm)) else {}
    return {"algorithm": algorithm.name, **own, "settings": settings}


def algorithm_from_json(data: dict[str, Any], encoder: Any, kind: Any) -> Algorithm[Any]:
    """Invert `algorithm_to_json`, given the encoder and the class if they are the user's own."""
    settings, own = data["settings"], data.get("class")
    if own and kind is None:
        raise UsageError(
            f"this policy has its own algorithm, {own}, and files hold no code. "
            f"Give it again: algorithm={own} in Python, or --algo file.py:{own}."
        )
    kind = kind or algorithms.named(data["algorithm"])
    if getattr(kind, "name", None) != data["algorithm"] or own not in (None, kind.__name__):
        given = getattr(kind, "__name__", kind)
        raise UsageError(f"this policy was trained by {own or data['algorithm']}, not by {given}")
    if settings.get("encoder"):
        if encoder is None:
            raise UsageError(
                f"this policy has its own encoder, {settings['encoder']}, and files hold no code. "
                "Give it again: encoder=Name in Python, or --encoder file.py:Name. "
                "To train from it, give it as a setting: --set encoder=file.py:Name."
            )
        settings = settings | {"encoder": encoder}
    return kind(**settings)


@jit
def _commanded(policy: Commandable, numbers: np.ndarray) -> Policy:
    return policy.commanded(numbers)


class Agent:
    """Call `reset` before each episode, then `act` at each step.

    Scaling, stacked frames, masks, memory and the command are all inside.
    """

    def __init__(
        self,
        algorithm: Algorithm[Any],
        codec: Codec,
        policy: Policy,
        deterministic: bool,
        steps: int,
    ) -> None:
        if jax.default_backend() != "cpu":  # one observation at a time is too little for a GPU
            policy = jax.device_put(policy, low_latency_device())
        self.algorithm, self.codec, self.policy = algorithm, codec, policy
        self.deterministic = deterministic  # whether it takes its likeliest action
        self.steps = steps  # that it was trained for
        self.verdict: Verdict | None = None  # set by `train`
        self.folder: Path | None = None  # of its run
        self._buffer = StepBuffer(codec.spec, 1)
        vector, images, mask, *_ = self._buffer.time_step
        self._sensor = Sensor(codec, vector[0], [image[0] for image in images], mask[0])
        self._rng = np.random.default_rng()
        self._act: BufferPolicy | None = None

    def __repr__(self) -> str:
        return f"<Agent: {self.algorithm.name}, {self.steps:,} steps>"

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The range that it has seen of "return" and of each info metric that it takes."""
        if not isinstance(self.policy, Commandable):
            return {}
        bounds = np.asarray(self.policy.ranges()).tolist()
        return dict(zip(("return", *self.codec.info_metrics), map(tuple, bounds), strict=True))

    def commanded(self, command: Command) -> Policy:
        """Return the policy that follows a command, and warn if that is out of its range."""
        if command.is_empty:
            return self.policy
        if not isinstance(self.policy, Commandable):
            raise UsageError(
                f"a {self.algorithm.name} agent takes no commands. Train one with udrl-advantage."
            )
        numbers = command.numbers(self.codec.info_metrics)
        for (name, (low, high)), asked in zip(self.ranges.items(), numbers, strict=False):
            if asked < low - 1e-4 * abs(low) or asked > high + 1e-4 * abs(high):
                warnings.warn(
                    f"a {name.removesuffix('/last')} of {asked:,.6g} is outside what this "
                    f"agent has seen. It can deliver {low:,.6g} to {high:,.6g}.",
                    OutOfRange,
                    stacklevel=3,
                )
        return _commanded(self.policy, np.array(numbers, np.float32))

    def reset(
        self,
        seed: int | None = None,
        *,
        desired_return: float | None = None,
        desired: dict[str, float] | None = None,
        horizon: int | None = None,
    ) -> None:
        """Begin an episode. `seed` fixes the agent's own chance; the rest command a UDRL agent."""
        command = Command(desired_return=desired_return, desired=desired, horizon=horizon)
        self.begin(self.commanded(command), seed)

    def begin(self, policy: Policy, seed: int | None) -> None:
        self._act = BufferPolicy(policy, self.codec.spec, self._buffer, not self.deterministic)
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._buffer.seed[0] = self._rng.integers(2**31) if seed is None else seed % 2**31
        self._carry, self._buffer.time_step.elapsed[0] = self._act.blank_carry, 0
        self._repeats_left, self._unpaid, self._info_metrics = 0, 0.0, InfoMetrics()

    def act(
        self, observation: Any, reward: float = 0.0, info: Mapping[str, Any] | None = None
    ) -> Any:
        """Return an action, given what the environment's last `reset` or `step` returned.

        A UDRL agent needs `reward`, and `info` for a command on an info metric.
        A mask is read from `info["action_mask"]` or the observation.
        """
        if self._act is None:
            self.reset()
        assert self._act is not None
        codec, time_step, action = self.codec, self._buffer.time_step, self._buffer.action
        first = not time_step.elapsed[0]
        if not (first or codec.delay_rewards):
            if (number := as_number(reward)) is None:
                raise UsageError("agent.act() was given a reward that is not one number")
            self._unpaid += number
        if codec.perception.pool_frames and shows_raw_frames(info or {}):
            warnings.warn(
                "the agent was trained on pooled frames, and may miss flickering sprites in "
                "these. Wrap the game: env = upside.PooledFrames(env).",
                stacklevel=2,
            )
        mask, _ = find_mask(observation, info or {}, None)
        if mask is None and codec.mask_source:
            warnings.warn(
                f"the agent was trained with a mask from {codec.mask_source} and got none, so "
                'it may act illegally. Pass info={"action_mask": mask}.',
                stacklevel=2,
            )
        try:
            if codec.info_metrics:
                self._info_metrics.add({} if first else info or {})
                time_step.info_metrics[0] = self._info_metrics.so_far(codec.info_metrics)
            self._sensor.allow(mask)
            if self._repeats_left and codec.actions.allows(self._sensor.mask, action[0]):
                self._repeats_left -= 1
                return codec.actions.members(action)[0]
            self._sensor.see(observation, first)
        except BadValue as error:
            raise UsageError(f"agent.act() was given {error}") from None
        time_step.reward[0], self._unpaid = self._unpaid, 0.0
        _, self._carry = self._act(self._carry)
        self._repeats_left = codec.perception.action_repeat - 1
        time_step.elapsed[0] += 1
        return codec.actions.members(action)[0]

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the policy into a folder that holds no run, for `upside.load`."""
        target = RunFolder(folder)
        target.check_free()
        self.write(target.path / POLICY)

    def write(self, path: Path) -> None:
        header = algorithm_to_json(self.algorithm) | {
            "codec": self.codec.to_json(),
            "deterministic": self.deterministic,
            "steps": self.steps,
        }
        save_arrays(path, self.policy, header)


def load(
    run: str | os.PathLike[str],
    *,
    encoder: Callable[..., Any] | None = None,
    algorithm: type[Algorithm[Any]] | None = None,
) -> Agent:
    """Return the agent of a run's folder, or of a policy file. No code in either is run.

    A policy with its own encoder or algorithm needs that class again.
    """
    path = Path(run).expanduser()
    if not path.exists():
        raise UsageError(f"there is no run at {run}")
    if is_study(path):
        raise UsageError(f"{run} is a study. Name one of the runs in it, such as {run}/ppo/seed-0.")
    path = path / POLICY if path.is_dir() else path
    prepare_jax()
    with open_arrays(path) as file:
        header = file.header
        learner = algorithm_from_json(header, encoder, algorithm)
        codec = Codec.from_json(header["codec"])
        like = eval_shape(lambda: learner.policy(learner.init(codec.spec, jax.random.key(0))))
        policy = file.tree(like)
        agent = Agent(learner, codec, policy, header["deterministic"], header["steps"])
    agent.folder = path.parent.absolute()
    return agent
