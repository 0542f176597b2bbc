"""Starting a new run from another's policy and critic."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from upside.agent import Agent, load
from upside.core.codec import Codec
from upside.core.errors import Damaged, UsageError
from upside.core.protocols import Algorithm, Perception
from upside.core.spec import Spec
from upside.maths.precision import eval_shape
from upside.storage.folder import CHECKPOINT
from upside.training.checkpoint import read_state
from upside.training.presets import Auto, Named, class_of, with_encoder


class WarmStart(NamedTuple):
    agent: Agent
    shown: str  # the run, as the user named it

    @classmethod
    def open(cls, run: str, algorithm: Named | None, changes: Mapping[str, Any]) -> WarmStart:
        """Load the run with whatever code of its own the new one is given."""
        kind = class_of(algorithm) if algorithm else None
        encoder = with_encoder(changes).get("encoder") or getattr(algorithm, "encoder", None)
        return cls(load(run, encoder=encoder, algorithm=None if kind is Auto else kind), run)

    def settings(self, algorithm: Named | None) -> Algorithm[Any]:
        """Return the new run's algorithm: the given instance, or else the old run's settings."""
        return algorithm if isinstance(algorithm, Algorithm) else self.agent.algorithm

    def codec(self, probed: Codec) -> Codec:
        """Keep the policy's scale of observations and actions. The rewards are the new task's."""
        theirs = self.agent.codec
        return dataclasses.replace(
            probed, action_space=theirs.action_space, origin=theirs.origin, unit=theirs.unit
        )

    def check(self, algorithm: Algorithm[Any], spec: Spec) -> None:
        """Refuse settings under which the old weights would not fit, or would act otherwise."""
        if type(algorithm).warm_start is Algorithm.warm_start:
            raise UsageError(
                f"{algorithm.name} cannot start from another run: it has no warm_start"
            )
        old, new = self.agent.algorithm.values(), algorithm.values()
        changed = [name for name in new if new[name] != old.get(name)]
        fresh = eval_shape(lambda: algorithm.policy(algorithm.init(spec, jax.random.key(0))))
        shapes = [[a.shape for a in jax.tree.leaves(each)] for each in (fresh, self.agent.policy)]
        meaning = {*Perception().values(), "net_arch", "activation", "normalize", "memory"}
        if (binding := [name for name in changed if name in meaning]) or shapes[0] != shapes[1]:
            raise UsageError(
                f"the policy of {self.shown} does not fit another "
                f"{' and '.join(binding or changed) or 'task of this shape'}"
            )

    def trained_state(self, notes: list[str]) -> Any:
        """Return the state of the old run's checkpoint, which has the critic, if there is one."""
        agent = self.agent
        if agent.folder is None or not (agent.folder / CHECKPOINT).exists():
            return None
        try:
            return read_state(agent.folder / CHECKPOINT, agent.algorithm, agent.codec.spec)
        except Damaged:
            notes.append(
                f"The checkpoint of {self.shown} is damaged or is another policy's, so only the "
                "policy is taken over."
            )
            return None
