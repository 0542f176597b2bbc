"""Playing from an exported file, and checking it against the agent."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnxruntime

from upside.agent import Agent
from upside.core.codec import MASK_KEY
from upside.core.commands import Command
from upside.core.errors import UpsideError
from upside.core.observations import read
from upside.core.spaces import assemble, leaves
from upside.envs.info_metrics import InfoMetrics
from upside.evaluation.evaluator import evaluation_seeds
from upside.evaluation.playing import Commanded, moments
from upside.exporting import model
from upside.maths.noise import uniform_noise
from upside.maths.precision import jit
from upside.task.task import Task

_EPISODES, _STEPS = 200, 600  # for each command: the check stops at whichever comes first
_TOLERANCE = 2e-3  # of half a continuous dimension's range
_ROUNDED_PIXELS = 0.01  # share of steps that may differ where images are rescaled to bytes


class Exported:
    """A player that acts through an ONNX model. The agent lends it only its spaces."""

    def __init__(self, data: bytes, agent: Agent, command: Command) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, 1
        try:
            self._session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors share no narrower class
            reason = str(error).partition("\n")[0]
            raise UpsideError(f"onnxruntime cannot load the exported model: {reason}") from None
        self._inputs = {each.name: each.shape for each in self._session.get_inputs()}
        self._agent, self._noise = agent, jit(uniform_noise, static_argnums=2)
        numbers = command.numbers(agent.codec.info_metrics)
        self._command = dict(zip(model.command_names(agent), numbers, strict=False))

    def reset(self, seed: int) -> None:
        self._seed = seed
        self._state = np.zeros(self._inputs.get(model.STATE, 2), np.float32)
        self._steps = 0

    def act(self, observation: Any, reward: float, info: dict[str, Any]) -> Any:
        codec, info_metrics = self._agent.codec, InfoMetrics()
        info_metrics.add(info)
        lasts = info_metrics.so_far(
            tuple(f"{name.rpartition('/')[0]}/last" for name in codec.info_metrics)
        )
        numbers: dict[str, Any] = self._command | dict(
            zip(model.info_names(self._agent), lasts, strict=True)
        )
        numbers |= {model.REWARD: reward, model.STATE: self._state}
        if model.NOISE in self._inputs:  # the agent's own, which goes by its count of decisions
            decisions = int(self._state[1]) if model.STATE in self._inputs else self._steps
            noise = self._noise(self._seed, decisions, codec.spec.noise_size + 1)
            numbers[model.NOISE] = np.asarray(noise)[:-1]
        feed = {name: np.asarray(value, np.float32) for name, value in numbers.items()}
        if MASK_KEY in self._inputs:
            mask = info.get(MASK_KEY)
            feed[MASK_KEY] = (
                np.ones(codec.spec.discrete_values, bool)
                if mask is None
                else codec.actions.encode_mask(mask)
            )
        names = model.observation_names(codec.observation_space)
        for name, (path, leaf) in zip(names, leaves(codec.observation_space, ""), strict=True):
            feed[name] = np.array(read(observation, path, leaf.shape, np), leaf.dtype)
        results = self._session.run(None, {name: feed[name] for name in self._inputs})
        if model.STATE in self._inputs:
            self._state = results.pop()
        self._steps += 1
        return assemble(codec.action_space, iter(results).__next__)


class _SideBySide:
    """Plays as the agent, and notes where the file would have acted otherwise."""

    def __init__(self, data: bytes, agent: Agent, command: Command) -> None:
        self._players = Commanded(agent, command), Exported(data, agent, command)
        self._codec = agent.codec
        self.steps, self.differences = 0, list[str]()

    def reset(self, seed: int) -> None:
        for player in self._players:
            player.reset(seed)

    def act(self, observation: Any, reward: float, info: dict[str, Any]) -> Any:
        ours, theirs = (player.act(observation, reward, info) for player in self._players)
        self.steps += 1
        try:
            encode = self._codec.actions.encode
            same = np.allclose(encode(ours), encode(theirs), 1e-4, _TOLERANCE)
        except UpsideError:
            same = False
        if not same:
            self.differences.append(
                f"at step {self.steps} the agent took {ours!r:.80}, and the file {theirs!r:.80}"
            )
        return ours


def _commands(agent: Agent) -> Iterator[Command]:
    yield Command()
    middles = {name: (low + high) / 2 for name, (low, high) in agent.ranges.items()}
    if middles:
        horizon = math.ceil(min(agent.codec.spec.limit, _STEPS) / 2)
        yield Command(desired_return=middles.pop("return"), desired=middles, horizon=horizon)


def check_model(data: bytes, agent: Agent, task: Task) -> int:
    """Play real episodes, raise if the file acts otherwise than the agent, and return the steps."""
    perception, steps = agent.codec.perception, 0
    allowed = _ROUNDED_PIXELS * bool(perception.grayscale or perception.resize)
    for command in _commands(agent):
        both = _SideBySide(data, agent, command)
        for _ in moments(task, both, evaluation_seeds(_EPISODES)):
            if both.steps >= _STEPS:
                break
        if len(both.differences) > allowed * both.steps:
            raise UpsideError(
                f"the ONNX model differs from the agent in {len(both.differences)} of {both.steps} "
                f"steps, so no file was written: {both.differences[0]}"
            )
        steps += both.steps
    return steps
