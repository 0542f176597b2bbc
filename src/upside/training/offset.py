"""Putting the offset back into rewards, as soon as it could change which policy is best.

Taking a constant off every reward is harmless while all episodes that terminate do so at one step,
which no other passes. Otherwise that constant is the price or the prize of going on.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from upside.core.codec import RewardScale
from upside.core.experience import Tensor, Trajectory
from upside.core.protocols import Algorithm

_NEVER = 2**31 - 1


class OffsetGuard(NamedTuple):
    amount: Tensor  # that was taken off, in the learner's units
    earliest: Tensor  # the step of the earliest termination
    furthest: Tensor  # the latest step that any episode reached, or would have

    @classmethod
    def of(cls, scale: RewardScale, seen: Any = None) -> OffsetGuard | None:
        """`seen` is what `to_json` gave, for a run that goes on."""
        if not scale.offset:
            return None
        return cls(np.float32(scale.offset / scale.unit), *np.array(seen or (_NEVER, 0), np.int32))

    def to_json(self) -> list[int]:
        return [int(self.earliest), int(self.furthest)]

    @property
    def owed(self) -> Tensor:
        return jnp.where(self.earliest < self.furthest, self.amount, 0.0)

    def __call__(
        self, algorithm: Algorithm[Any], state: Any, steps: Trajectory
    ) -> tuple[OffsetGuard, Any, Trajectory]:
        """Take in new steps. Mend them, and the state's replay, once the offset is owed."""
        elapsed = steps.next_time_step.elapsed
        earliest = jnp.where(steps.valid & steps.terminated, elapsed, _NEVER).min()
        furthest = jnp.where(steps.valid, elapsed + ~steps.terminated, 0).max()
        guard = OffsetGuard(
            self.amount, jnp.minimum(self.earliest, earliest), jnp.maximum(self.furthest, furthest)
        )
        state = algorithm.shift_rewards(state, guard.owed - self.owed)
        return guard, state, steps._replace(reward=steps.reward + guard.owed * steps.valid)
