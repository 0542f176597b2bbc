"""One step of `Agent.act` as an ONNX model. docs/export.md lists its inputs and outputs."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space

from upside.agent import Agent
from upside.collect.acting import carry_size
from upside.core.codec import MASK_KEY
from upside.core.commands import Commandable
from upside.core.errors import UsageError
from upside.core.experience import TimeStep
from upside.core.spaces import assemble, leaves
from upside.exporting.graph import Graph
from upside.exporting.rules import RULES

STATE, NEXT_STATE, NOISE, REWARD = "state", "next_state", "noise", "reward"


class EpisodeState(NamedTuple):
    """What lasts from step to step, all zero at an episode's start. A part not needed is empty."""

    steps: Any
    decisions: Any
    carry: Any
    frames: Any
    last_action: Any  # kept while it is repeated
    repeats_left: Any
    pending_reward: Any  # earned since the last decision
    sums: Any  # of the info metrics


def observation_names(space: Space[Any]) -> list[str]:
    """Name each leaf by its keys, or "observation" where there are none."""
    paths = [path for path, _ in leaves(space, "observation")]
    keyed = paths[0] and isinstance(paths[0][0], str)
    names = [".".join(map(str, path if keyed else ("observation", *path))) for path in paths]
    taken = (STATE, NEXT_STATE, NOISE, REWARD, "action", "horizon", "desired_return")
    return [f"observation.{name}" if name in taken or not name else name for name in names]


def action_names(space: Space[Any]) -> list[str]:
    return [".".join(map(str, ("action", *path))) for path, _ in leaves(space, "action")]


def command_names(agent: Agent) -> list[str]:
    if not isinstance(agent.policy, Commandable):
        return []
    desired = [f"desired.{metric.removesuffix('/last')}" for metric in agent.codec.info_metrics]
    return ["desired_return", *desired, "horizon"]


def info_names(agent: Agent) -> list[str]:
    return [f"info.{metric.rpartition('/')[0]}" for metric in agent.codec.info_metrics]


def _initial_state(agent: Agent) -> EpisodeState:
    spec, repeats = agent.codec.spec, agent.codec.perception.action_repeat > 1
    carry = carry_size(agent.policy)
    shapes = [(spec.vector_size,), *spec.images] if spec.frames > 1 else []
    counts = np.zeros(int(bool(carry or shapes or repeats)))
    return EpisodeState(
        counts,
        counts,
        np.zeros(carry),
        [np.zeros(shape) for shape in shapes],
        np.zeros(spec.action_size * repeats),
        np.zeros(int(repeats)),
        np.zeros(int(repeats)),
        np.zeros(len(spec.info_metrics)),
    )


def _step(agent: Agent, frames: list[Any], given: dict[str, Any]) -> tuple[Any, Any]:
    """Return the encoded action and the next state, from this step's frames and other inputs."""
    codec, spec, policy = agent.codec, agent.codec.spec, agent.policy
    blank, layout = jax.tree.flatten(_initial_state(agent))
    pieces = jnp.split(
        given.get(STATE, jnp.zeros(0)), np.cumsum([part.size for part in blank])[:-1]
    )
    old = jax.tree.unflatten(
        layout, [x.reshape(like.shape) for x, like in zip(pieces, blank, strict=True)]
    )
    first = old.steps[0] == 0 if old.steps.size else True

    stacks = [
        jnp.where(
            first,
            jnp.concatenate([new] * spec.frames, -1),
            jnp.concatenate([stack[..., new.shape[-1] :], new], -1),
        )
        for new, stack in zip(frames, old.frames, strict=False)
    ]
    vector, *images = stacks or frames
    mask = jnp.ones(spec.discrete_values, bool)
    if MASK_KEY in given:
        mask, _ = codec.actions.playable(codec.actions.encode_mask(given[MASK_KEY], jnp), jnp)
    reward = jnp.where(first | codec.delay_rewards, 0, given.get(REWARD, 0.0))
    reward += old.pending_reward[0] if old.pending_reward.size else 0
    info_metrics = sums = jnp.zeros(0)
    if spec.info_metrics:
        latest = jnp.where(first, 0, jnp.stack([given[name] for name in info_names(agent)]))
        sums = old.sums + latest
        kinds = {"last": latest, "sum": sums, "mean": sums / jnp.maximum(old.steps, 1)}
        info_metrics = jnp.stack(
            [kinds[name.rpartition("/")[2]][i] for i, name in enumerate(spec.info_metrics)]
        )
    if isinstance(policy, Commandable):
        policy = policy.commanded(jnp.stack([given[name] for name in command_names(agent)]))

    elapsed = old.decisions[0].astype(int) if old.decisions.size else jnp.zeros((), int)
    carry = jnp.where(first, policy.initial_carry(jnp.float32(0.5)), old.carry)
    noise = given[NOISE].clip(1e-7, 1 - 1e-7) if NOISE in given else jnp.full(spec.noise_size, 0.5)
    carry, action = policy(
        carry, TimeStep(vector, tuple(images), mask, reward, elapsed, info_metrics), noise
    )
    new = old._replace(
        steps=old.steps + 1, decisions=old.decisions + 1, carry=carry, frames=stacks, sums=sums
    )

    if old.last_action.size:
        starts = np.cumsum((0, *spec.discrete_sizes))[:-1]
        legal = mask[starts + old.last_action[: len(starts)].astype(int)].all()
        repeating = (old.repeats_left[0] > 0) & legal
        waiting = old._replace(
            steps=new.steps,
            repeats_left=old.repeats_left - 1,
            pending_reward=reward[None],
            sums=sums,
        )
        left = jnp.full(1, codec.perception.action_repeat - 1.0)
        new = new._replace(last_action=action, repeats_left=left, pending_reward=jnp.zeros(1))
        new = jax.tree.map(functools.partial(jnp.where, repeating), waiting, new)
        action = new.last_action
    return action, jnp.concatenate([part.ravel() for part in jax.tree.leaves(new)])


def build_model(agent: Agent) -> Any:
    codec, spec, graph = agent.codec, agent.codec.spec, Graph(RULES)
    spaces = [leaf for _, leaf in leaves(codec.observation_space, "observation")]
    names = observation_names(codec.observation_space)
    seen = {
        name: graph.input(name, leaf.shape, leaf.dtype)
        for name, leaf in zip(names, spaces, strict=True)
    }

    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(
        [*command_names(agent), *info_names(agent)], ()
    )
    if shapes:
        shapes[REWARD] = ()
    if size := sum(math.prod(part.shape) for part in jax.tree.leaves(_initial_state(agent))):
        shapes[STATE] = (size,)
    if not agent.deterministic:
        shapes[NOISE] = (spec.noise_size,)
    all_names = [*names, *shapes, *action_names(codec.action_space)]
    if clash := next((name for name in all_names if all_names.count(name) > 1), None):
        raise UsageError(f"two ONNX inputs or outputs would be named {clash}. Rename a key.")
    given = {name: graph.input(name, shape, np.float32) for name, shape in shapes.items()}
    if codec.mask_source and spec.discrete_sizes:
        given[MASK_KEY] = seen.get(MASK_KEY) or graph.input(MASK_KEY, (spec.discrete_values,), bool)

    def encode(parts: list[Any]) -> list[Any]:
        vector, images = codec.observations.encode(
            assemble(codec.observation_space, iter(parts).__next__), jnp
        )
        return [frame.astype(jnp.float32) for frame in (vector, *images)]

    def decode(action: Any) -> list[Any]:
        return codec.actions.decode_leaves(action, jnp)

    if MASK_KEY in given:
        given[MASK_KEY] = graph.call(
            lambda mask: mask if mask.dtype == bool else mask.astype(np.float32),
            given[MASK_KEY],
        )
    frames = graph.call(encode, list(seen.values()))
    action, state = graph.call(functools.partial(_step, agent), frames, given, x64=False)
    outputs = zip(
        action_names(codec.action_space),
        leaves(codec.action_space, "action"),
        graph.call(decode, action),
        strict=True,
    )
    for name, (_, leaf), value in outputs:
        graph.output(name, value, leaf.dtype)
    if size:
        graph.output(NEXT_STATE, state, np.float32)
    return graph.model(f"A {agent.algorithm.name} agent, trained for {agent.steps:,} steps.")
