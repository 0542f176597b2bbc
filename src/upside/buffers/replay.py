"""A ring of transitions for each lane, written in place, with every frame stored once."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from upside.core.experience import TimeStep, Trajectory
from upside.core.spec import Spec
from upside.maths.batches import take


class Slots(NamedTuple):
    """Arrays with the leading axes [slot, lane]. A step's next frame is in the next slot."""

    vector: Array  # the newest frame alone
    images: tuple[Array, ...]
    mask: Array
    elapsed: Array
    action: Array
    reward: Array
    terminated: Array
    acted: Array  # false where the slot holds only the frame that an episode was left at


class Batch(NamedTuple):
    """n-step transitions, whose target is reward + discount × V(next_time_step)."""

    time_step: TimeStep
    action: Array
    reward: Array
    discount: Array
    next_time_step: TimeStep
    valid: Array  # false for the few slots that hold no whole transition


class Replay(NamedTuple):
    slots: Slots
    head: Int[Array, "lanes"]  # the slot of each lane's latest frame, not yet acted on
    filled: Int[Array, "lanes"]  # slots in use before the head

    @classmethod
    def empty(cls, spec: Spec, size: int, lanes: int, window: int) -> Replay:
        """Make room for `size` steps in all, and at least for one window."""
        length = max(-(-size // lanes), 2 * window + spec.frames) + 1

        def zeros(dtype: type, *shape: int) -> Array:
            return jnp.zeros((length, lanes, *shape), dtype)

        slots = Slots(
            zeros(float, spec.vector_size // spec.frames),
            tuple(zeros(jnp.uint8, *part.shape) for part in spec.parts if part.kind == "image"),
            zeros(bool, spec.discrete_values),
            zeros(int),
            zeros(float, spec.action_size),
            zeros(float),
            zeros(bool),
            zeros(bool),
        )
        return cls(slots, jnp.zeros(lanes, int), jnp.zeros(lanes, int))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.slots.reward.shape

    def add(self, window: Trajectory) -> tuple[Replay, Int[Array, "T lanes"]]:
        """Store a window, and return the slot of each step: past the end if it is not valid."""
        (length, lanes), slots = self.shape, self.slots
        lane, last = jnp.arange(lanes), (self.head - 1) % self.shape[0]

        # A new episode skips a slot, if the one before it stopped short of a true ending.
        def place(carry: tuple[Array, Array], step: tuple[Array, ...]) -> tuple[tuple, Array]:
            (head, unfinished), (valid, first, terminated) = carry, step
            at = head + (valid & first & unfinished)
            return (at + valid, jnp.where(valid, ~terminated, unfinished)), at

        unfinished = slots.acted[last, lane] & ~slots.terminated[last, lane]
        flags = window.valid, window.time_step.elapsed == 0, window.terminated
        (head, _), at = jax.lax.scan(place, (self.head, unfinished), flags)

        def newest(stack: Array, like: Array) -> Array:
            return stack[..., stack.shape[-1] - like.shape[-1] :]

        def write(slots: Slots, at: Array, time_step: TimeStep, acted: Array) -> Slots:
            vector, images = jax.tree.map(newest, time_step[:2], slots[:2])
            step = window.action, window.reward, window.terminated, acted
            rows = Slots(vector, images, time_step.mask, time_step.elapsed, *step)
            return jax.tree.map(lambda a, new: a.at[at, lane].set(new, mode="drop"), slots, rows)

        here, following = (jnp.where(window.valid, (at + k) % length, length) for k in (0, 1))
        slots = write(slots, following, window.next_time_step, jnp.zeros_like(window.valid))
        slots = write(slots, here, window.time_step, window.valid)
        filled = jnp.minimum(self.filled + head - self.head, length - 1)
        return Replay(slots, head % length, filled), here

    def uniform(self, draws: Float[Array, "2 B"]) -> tuple[Array, Array]:
        """Turn uniform numbers into slots and lanes."""
        lane = (draws[0] * self.shape[1]).astype(int)
        age = (draws[1] * self.filled[lane]).astype(int)
        return (self.head[lane] - 1 - age) % self.shape[0], lane

    def batch(self, slot: Array, lane: Array, spec: Spec, gamma: float, n_steps: int) -> Batch:
        """Sum up to `n_steps` rewards from each slot, stopping at an episode's end or the head."""
        slots, length = self.slots, self.shape[0]
        ahead = (slot[:, None] + jnp.arange(n_steps)) % length, lane[:, None]
        acted, terminated, rewards = take((slots.acted, slots.terminated, slots.reward), *ahead)
        stopped = (~acted).cumsum(1) + terminated.cumsum(1) - terminated
        taken: Bool[Array, "B n"] = stopped == 0
        count, ended = taken.sum(1), (taken & terminated).any(1)
        age = (self.head[lane] - 1 - slot) % length
        # The oldest slots have lost the frames that were stacked before them.
        whole = age + jnp.minimum(slots.elapsed[slot, lane], spec.frames - 1) < self.filled[lane]
        return Batch(
            self._time_step(slot, lane, spec),
            take(slots.action, slot, lane),
            jnp.where(taken, rewards * gamma ** jnp.arange(n_steps), 0).sum(1),
            jnp.where(ended, 0, gamma**count),
            self._time_step((slot + count) % length, lane, spec),
            acted[:, 0] & whole,
        )

    def _time_step(self, slot: Array, lane: Array, spec: Spec) -> TimeStep:
        mask, elapsed = take((self.slots.mask, self.slots.elapsed), slot, lane)
        backs = (jnp.minimum(back, elapsed) if back else 0 for back in reversed(range(spec.frames)))
        frames = [take(self.slots[:2], (slot - back) % self.shape[0], lane) for back in backs]
        vector, images = jax.tree.map(lambda *each: jnp.concatenate(each, axis=-1), *frames)
        return TimeStep(vector, images, mask, jnp.zeros(len(slot)), elapsed)
