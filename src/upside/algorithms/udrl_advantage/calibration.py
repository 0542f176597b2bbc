"""A measured curve of how far results lie from what was asked, and its inverse.

Commands and results are both given as places in the agent's range, from 0 to 1.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from upside.core.stored import stored
from upside.maths.moments import Statistics

_KNOTS = np.linspace(0, 1, 13, dtype=np.float32)
_REMEMBERED = 400  # episodes
_CHANCE = 1.0  # standard errors, within which a bias may be chance


@stored("sums")
class Calibration(Statistics):
    sums: Float[Array, "3 knots"]  # of the weights near each knot, the misses, and their squares

    @classmethod
    def empty(cls) -> Calibration:
        return cls(jnp.zeros((3, len(_KNOTS))))

    def observe(
        self, asked: Float[Array, "N"], obtained: Float[Array, "N"], valid: Bool[Array, "N"]
    ) -> Calibration:
        nearness = jnp.maximum(1 - abs(asked[:, None] - _KNOTS) / _KNOTS[1], 0) * valid[:, None]
        miss = jnp.where(valid, obtained - asked, 0)
        latest = jnp.stack([jnp.ones_like(miss), miss, miss**2]) @ nearness
        return Calibration(self.sums * jnp.exp(-valid.sum() / _REMEMBERED) + latest)

    def command_for(self, wanted: Array) -> Array:
        """Return the command under which the mean result is the one wanted."""
        count = self.sums[0] + 1
        bias, square = self.sums[1:] / count
        error = jnp.sqrt(jnp.maximum(square - bias**2, 0) / count)
        # A bias counts in full once it stands out, so that one wild episode shifts nothing.
        shifted = _KNOTS + bias * (abs(bias) / (_CHANCE * error + 1e-9) - 1).clip(0, 1)
        results = jnp.where(np.tri(len(_KNOTS), dtype=bool), shifted, -jnp.inf).max(1)  # rising
        passed = (wanted - results[:-1]) / jnp.maximum(results[1:] - results[:-1], 1e-6)
        return _KNOTS[1] * passed.clip(0, 1).sum()
