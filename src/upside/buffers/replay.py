"""A ring of transitions for each lane, written in place, with every frame stored once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from upside.buffers.priorities import Priorities, importance_weights, priority_of
from upside.core.experience import Sequences, Tensor, TimeStep, Trajectory
from upside.core.spec import Spec
from upside.core.stored import stored
from upside.maths.batches import take

_NOWHERE = 2**31 - 1


@stored(
    *("vector", "images", "mask", "elapsed", "action", "reward", "terminated", "acted"),
    *("info_metrics", "next_info_metrics", "log_prob", "carry"),
)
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
    # The rest are None in a run that has no use for them.
    info_metrics: Tensor
    next_info_metrics: Tensor  # after a termination, the next slot is another episode's
    log_prob: Tensor
    carry: Tensor  # the memory that the step was taken with


class Batch(NamedTuple):
    """n-step transitions, whose target is reward + discount × V(next_time_step)."""

    time_step: TimeStep
    action: Array
    reward: Array
    discount: Array
    next_time_step: TimeStep
    depth: Array  # the rewards that were summed
    valid: Array  # false for the few slots that hold no whole transition
    log_prob: Tensor  # of the action when it was taken, if replay keeps that
    slot_index: Array  # among those of all lanes
    weight: Array  # corrects for sampling by priority
    runs: Sequences | None = None  # the same steps and some after them, where there is memory


@stored(
    slots="replay.slots",
    head="replay.head",
    filled="replay.filled",
    priorities="learner.priorities",
)
class Replay(NamedTuple):
    """Past steps, sampled uniformly or by priority."""

    slots: Slots
    head: Int[Array, "lanes"]  # the slot of each lane's latest frame, not yet acted on
    filled: Int[Array, "lanes"]  # slots in use before the head
    priorities: Priorities | None

    @classmethod
    def empty(
        cls,
        spec: Spec,
        size: int,
        lanes: int,
        window: int,
        *,
        prioritized: bool = False,
        log_probs: bool = False,
        memory: int = 0,
    ) -> Replay:
        """Make room for `size` steps in all, and at least for one window."""
        length = max(-(-size // lanes), 2 * window + spec.frames) + 1

        def zeros(dtype: Any, *shape: int) -> Array:
            return jnp.zeros((length, lanes, *shape), dtype)

        info_metrics = zeros(float, len(spec.info_metrics)) if spec.info_metrics else None
        slots = Slots(
            vector=zeros(float, spec.vector_size // spec.frames),
            images=tuple(zeros(jnp.uint8, *p.shape) for p in spec.parts if p.kind == "image"),
            mask=zeros(bool, spec.discrete_values),
            elapsed=zeros(int),
            action=zeros(float, spec.action_size),
            reward=zeros(float),
            terminated=zeros(bool),
            acted=zeros(bool),
            info_metrics=info_metrics,
            next_info_metrics=info_metrics,
            log_prob=zeros(float) if log_probs else None,
            carry=zeros(float, memory) if memory else None,
        )
        priorities = Priorities.empty(length * lanes) if prioritized else None
        return cls(slots, jnp.zeros(lanes, int), jnp.zeros(lanes, int), priorities)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.slots.reward.shape

    def add(self, window: Trajectory) -> Replay:
        """Store the valid steps of a window, with the highest priority so far."""
        (length, lanes), slots = self.shape, self.slots
        lane, last = jnp.arange(lanes), (self.head - 1) % length

        # A new episode skips a slot, if the one before it stopped short of a termination.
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
            extras = time_step.info_metrics, window.next_time_step.info_metrics, window.log_prob
            carry = None if slots.carry is None else window.carry[..., : slots.carry.shape[-1]]
            return jax.tree.map(
                lambda old, new: None if old is None else old.at[at, lane].set(new, mode="drop"),
                slots,
                Slots(vector, images, time_step.mask, time_step.elapsed, *step, *extras, carry),
                is_leaf=lambda node: node is None,
            )

        here, following = (jnp.where(window.valid, (at + k) % length, length) for k in (0, 1))
        slots = write(slots, following, window.next_time_step, jnp.zeros_like(window.valid))
        slots = write(slots, here, window.time_step, window.valid)
        filled = jnp.minimum(self.filled + head - self.head, length - 1)
        if (priorities := self.priorities) is not None:
            index = jnp.where(window.valid, here * lanes + lane, _NOWHERE).ravel()
            priorities = priorities.set(index, jnp.full(index.shape, priorities.highest))
        return Replay(slots, head % length, filled, priorities)

    def sample(
        self,
        draws: Float[Array, "2 B"],
        spec: Spec,
        gamma: Tensor,
        n_steps: int,
        beta: Tensor = 1.0,
        unroll: int = 1,
    ) -> Batch:
        """Turn uniform numbers into a minibatch. `beta` is the exponent of its weights.

        Where memory is stored, each draw gives the `unroll` steps that lead up to it.
        """
        length, lanes = self.shape
        if self.priorities is None:
            lane = (draws[0] * lanes).astype(int)
            age, weight = (draws[1] * self.filled[lane]).astype(int), jnp.ones(())
            slot = (self.head[lane] - 1 - age) % length
        else:
            index, priority = self.priorities.sample(draws[0])
            (slot, lane), weight = jnp.divmod(index, lanes), importance_weights(priority, beta)
        if self.slots.carry is None:
            return self.batch(slot, lane, spec, gamma, n_steps)._replace(weight=weight)
        weight = jnp.tile(jnp.broadcast_to(weight, lane.shape), unroll)
        return self._runs(slot, lane, spec, gamma, n_steps, unroll)._replace(weight=weight)

    def _runs(
        self, last: Array, lane: Array, spec: Spec, gamma: Tensor, n_steps: int, unroll: int
    ) -> Batch:
        (length, _), count = self.shape, len(lane)
        oldest = jnp.minimum((self.head[lane] - 1 - last) % length + unroll, self.filled[lane])
        times = jnp.arange(unroll + n_steps)[:, None]
        slot, lane = jnp.broadcast_arrays((self.head[lane] - oldest + times) % length, lane)
        batch = self.batch(slot[:unroll].ravel(), lane[:unroll].ravel(), spec, gamma, n_steps)
        runs = Sequences(
            self._time_step(slot, lane, spec, take(self.slots.info_metrics, slot, lane)),
            take(self.slots.action, slot, lane),
            take(self.slots.carry, slot[0], lane[0]),
            later=jnp.arange(unroll * count) + batch.depth * count,
        )
        return batch._replace(runs=runs, valid=batch.valid & (times[:unroll] < oldest).ravel())

    def update_priorities(self, batch: Batch, errors: Float[Array, "B"]) -> Replay:
        """Take in the TD errors of a minibatch. Uniform replay ignores them."""
        if self.priorities is None:
            return self
        return self._replace(priorities=self.priorities.set(batch.slot_index, priority_of(errors)))

    def relabelled(self, reward_of: Callable[[Slots], Array]) -> Replay:
        """Give every stored step another reward, worked out from its own slot."""
        return self._replace(slots=self.slots._replace(reward=reward_of(self.slots)))

    def moved_into(self, larger: Replay) -> Replay:
        """Fill the start of an empty, larger replay. This ring must not have wrapped yet."""
        slots = jax.tree.map(
            lambda room, old: room.at[: len(old)].set(old), larger.slots, self.slots
        )
        if self.priorities is None or larger.priorities is None:
            return self._replace(slots=slots)
        return self._replace(slots=slots, priorities=self.priorities.moved_into(larger.priorities))

    def batch(self, slot: Array, lane: Array, spec: Spec, gamma: Tensor, n_steps: int) -> Batch:
        """Sum up to `n_steps` rewards from each slot, stopping at an episode's end or the head."""
        slots, (length, lanes) = self.slots, self.shape
        ahead = (slot[:, None] + jnp.arange(n_steps)) % length, lane[:, None]
        acted, terminated, rewards = take((slots.acted, slots.terminated, slots.reward), *ahead)
        stopped = (~acted).cumsum(1) + terminated.cumsum(1) - terminated
        taken: Bool[Array, "B n"] = stopped == 0
        count, ended = taken.sum(1), (taken & terminated).any(1)
        age = (self.head[lane] - 1 - slot) % length
        # The oldest slots have lost the frames that were stacked before them.
        whole = age + jnp.minimum(slots.elapsed[slot, lane], spec.frames - 1) < self.filled[lane]
        before = take(slots.info_metrics, slot, lane)
        after = take(slots.next_info_metrics, (slot + count - 1) % length, lane)
        return Batch(
            time_step=self._time_step(slot, lane, spec, before),
            action=take(slots.action, slot, lane),
            reward=jnp.where(taken, rewards * gamma ** jnp.arange(n_steps), 0).sum(1),
            discount=jnp.where(ended, 0, gamma**count),
            next_time_step=self._time_step((slot + count) % length, lane, spec, after),
            depth=count,
            valid=acted[:, 0] & whole,
            log_prob=take(slots.log_prob, slot, lane),
            slot_index=slot * lanes + lane,
            weight=jnp.ones(()),
        )

    def _time_step(self, slot: Array, lane: Array, spec: Spec, info_metrics: Tensor) -> TimeStep:
        mask, elapsed = take((self.slots.mask, self.slots.elapsed), slot, lane)
        backs = (jnp.minimum(back, elapsed) if back else 0 for back in reversed(range(spec.frames)))
        frames = [take(self.slots[:2], (slot - back) % self.shape[0], lane) for back in backs]
        vector, images = jax.tree.map(lambda *each: jnp.concatenate(each, axis=-1), *frames)
        return TimeStep(vector, images, mask, jnp.zeros(slot.shape), elapsed, info_metrics)
