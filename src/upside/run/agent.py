"""A trained policy that takes raw observations and gives members of the action space."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from upside import algorithms
from upside.collect.acting import BoardPolicy
from upside.core.codec import Codec
from upside.core.errors import UsageError
from upside.core.observations import BadValue
from upside.core.protocols import Algorithm, Policy
from upside.core.reports import Verdict
from upside.core.sensor import Sensor, find_mask
from upside.envs.board import Board
from upside.run.backend import prepare_jax
from upside.store.arrays import read_arrays, read_header, save_arrays
from upside.store.files import reading
from upside.store.folder import POLICY, RunFolder


def settings_to_json(algorithm: Algorithm[Any]) -> dict[str, Any]:
    """Return the settings, with a custom encoder's name in place of its code."""
    values = algorithm.values()
    return {
        k: getattr(v, "__name__", type(v).__name__) if callable(v) else v for k, v in values.items()
    }


def algorithm_from_json(name: str, settings: dict[str, Any], encoder: Any) -> Algorithm[Any]:
    if settings.get("encoder"):
        if encoder is None:
            raise UsageError(
                f"this policy has its own encoder, {settings['encoder']}, and files hold no code. "
                "Give it again: encoder=Name in Python, or --encoder file.py:Name."
            )
        settings = settings | {"encoder": encoder}
    return algorithms.named(name)(**settings)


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
        self.algorithm, self.codec, self.policy = algorithm, codec, policy
        self.deterministic = deterministic  # whether it takes its likeliest action
        self.steps = steps  # that it was trained for
        self.verdict: Verdict | None = None  # set by `train`
        self.folder: Path | None = None  # of its run
        self._board = Board(codec.spec, 1)
        vector, images, mask, *_ = self._board.percept
        self._sensor = Sensor(codec, vector[0], [image[0] for image in images], mask[0])
        self._rng = np.random.default_rng()
        self._act: BoardPolicy | None = None

    def __repr__(self) -> str:
        return f"<Agent: {self.algorithm.name}, {self.steps:,} steps>"

    def commanded(self, desired_return: float | None = None, horizon: int | None = None) -> Policy:
        """Return the policy that aims at a return within a number of steps."""
        if desired_return is None and horizon is None:
            return self.policy
        if not hasattr(self.policy, "commanded"):
            raise UsageError(
                f"a {self.algorithm.name} agent takes no commands. Train one with udrl."
            )
        if desired_return is not None and not math.isfinite(desired_return):
            raise UsageError(f"desired_return must be finite, not {desired_return}")
        if horizon is not None and not 1 <= horizon < math.inf:
            raise UsageError(f"horizon must be at least 1, not {horizon}")
        return self.policy.commanded(desired_return, horizon)

    def reset(
        self,
        seed: int | None = None,
        *,
        desired_return: float | None = None,
        horizon: int | None = None,
    ) -> None:
        """Begin an episode. `seed` fixes the agent's own chance; the rest command a UDRL agent."""
        policy = self.commanded(desired_return, horizon)
        self._act = BoardPolicy(policy, self.codec.spec, self._board, not self.deterministic)
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._board.seed[0] = self._rng.integers(2**31) if seed is None else seed % 2**31
        self._carry, self._board.percept.elapsed[0] = self._act.blank_carry, 0
        self._repeats_left, self._unpaid = 0, 0.0

    def act(
        self, observation: Any, reward: float = 0.0, info: Mapping[str, Any] | None = None
    ) -> Any:
        """Return an action, given what the environment's last `reset` or `step` returned.

        A UDRL agent needs `reward`. A mask is read from `info["action_mask"]` or the observation.
        """
        if self._act is None:
            self.reset()
        assert self._act is not None
        codec, percept, action = self.codec, self._board.percept, self._board.action
        first = not percept.elapsed[0]
        if not (first or codec.delay_rewards):
            self._unpaid += reward if isinstance(reward, float) else np.asarray(reward).item()
        mask, _ = find_mask(observation, info or {}, None)
        if mask is None and codec.mask_source:
            warnings.warn(
                f"the agent was trained with a mask from {codec.mask_source} and got none, so "
                'it may act illegally. Pass info={"action_mask": mask}.',
                stacklevel=2,
            )
        try:
            self._sensor.allow(mask)
            if self._repeats_left and codec.actions.allows(self._sensor.mask, action[0]):
                self._repeats_left -= 1
                return codec.actions.members(action)[0]
            self._sensor.see(observation, first)
        except BadValue as error:
            raise UsageError(f"agent.act() was given {error}") from None
        percept.reward[0], self._unpaid = self._unpaid, 0.0
        _, self._carry = self._act(self._carry)
        self._repeats_left = codec.perception.action_repeat - 1
        percept.elapsed[0] += 1
        return codec.actions.members(action)[0]

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the policy into a folder that holds no run, for `upside.load`."""
        target = RunFolder(folder)
        target.check_free()
        target.path.mkdir(parents=True, exist_ok=True)
        self.write(target.path / POLICY)

    def write(self, path: Path) -> None:
        header = {
            "algorithm": self.algorithm.name,
            "settings": settings_to_json(self.algorithm),
            "codec": self.codec.to_json(),
            "deterministic": self.deterministic,
            "steps": self.steps,
        }
        save_arrays(path, self.policy, header)


def load(run: str | os.PathLike[str], *, encoder: Callable[..., Any] | None = None) -> Agent:
    """Return the agent of a run's folder, or of a policy file. No code in either is run.

    A policy with its own encoder needs that class again, as `encoder`.
    """
    path = Path(run).expanduser()
    if not path.exists():
        raise UsageError(f"there is no run at {run}")
    path = path / POLICY if path.is_dir() else path
    header = read_header(path)
    prepare_jax()
    with reading(path):
        algorithm = algorithm_from_json(header["algorithm"], header["settings"], encoder)
        codec = Codec.from_json(header["codec"])
        like = jax.eval_shape(
            lambda: algorithm.policy(algorithm.init(codec.spec, jax.random.key(0)))
        )
        policy = read_arrays(path, like)
        agent = Agent(algorithm, codec, policy, header["deterministic"], header["steps"])
    agent.folder = path.parent.absolute()
    return agent
