"""Collecting from Python environments, with one jitted call for each step of all the lanes."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from upside.collect.acting import BufferPolicy
from upside.collect.action_log import ActionLog, retrace
from upside.core.codec import Codec
from upside.core.experience import Episodes, Plan, Results, Steps, Trajectory
from upside.core.machine import require_memory
from upside.core.protocols import Policy
from upside.core.reports import Episode
from upside.core.seeds import SeedStream
from upside.envs.pool import Lanes
from upside.envs.step_buffer import NO_SEED, arrays_of, fields_of
from upside.envs.transitions import aligned_zeros, copy_of, transitions

_SHORT_LIMIT = 1024


class HostCollector:
    """Plays policies on lanes. Episodes get their seeds by number, whichever lane plays them."""

    def __init__(self, lanes: Lanes, codec: Codec) -> None:
        self.lanes, self.codec, self.spec = lanes, codec, codec.spec
        self.finished: list[Episode] = []  # in the latest `collect`
        self.acting_seconds = 0.0
        self._numbers = np.arange(lanes.buffer.lanes)  # of each lane's next episode under `Steps`
        self.action_log = ActionLog.blank(self._numbers)
        self.carry = self.action_log.carry

    def restore(self, action_log: ActionLog) -> int:
        """Go back to where a window ended, and return the episodes that had to be restarted."""
        self._numbers, self.action_log, self.carry = (
            action_log.numbers.copy(),
            action_log,
            action_log.carry,
        )
        if not action_log.buffer.size:
            return 0
        if not self.lanes.independent:
            self.action_log = ActionLog.blank(self._numbers)
            return len(self._numbers)
        return retrace(action_log, self.lanes, self.codec.actions)

    def collect(
        self, plan: Plan, policy: Policy, stream: SeedStream, iteration: int
    ) -> tuple[Any, int]:
        """Return the experience that a plan asks for, and the steps that it took."""
        self.finished = []
        if isinstance(plan, Steps):
            window = self.window(policy, plan.length, stream)
            return window, int(window.valid.sum())
        if isinstance(plan, Episodes):
            whole = self.episodes(policy, stream.at(iteration * plan.count + np.arange(plan.count)))
            return whole, int(whole.valid.sum())
        seeds = stream.at(iteration * plan.episodes + np.arange(plan.episodes))
        results = self.scores(policy, plan.members, seeds)
        return results, int(results.lengths.sum())

    def window(self, policy: Policy, length: int, stream: SeedStream) -> Trajectory:
        """Step every lane `length` times, going on from where the last window stopped."""
        buffer = self.lanes.buffer
        act = BufferPolicy(policy, self.spec, buffer)
        if not self.action_log.buffer.size:
            self._restart(act)
            self._deal(stream)
            self.lanes.advance()
        log = np.empty((length + 1, len(buffer.bytes)), np.uint8)
        carries = np.empty((length, *self.carry.shape), np.float32)
        log[0], endings = buffer.bytes, []
        for row in range(length):
            self._deal(stream)
            carries[row], finished = self._tick(act)
            log[row + 1] = buffer.bytes
            if finished:
                self.finished += finished
                lanes = [episode.lane for episode in finished]
                endings.append((row, lanes, copy_of(buffer.final, lanes)))

        records = fields_of(log, buffer.dtype)
        self.action_log = self.action_log.extended(log, records, self.carry, self._numbers)
        window = transitions(records, carries, slice(None, -1), slice(1, None))
        for row, lanes, final in endings:
            for array, rows in zip(arrays_of(window.next_time_step), arrays_of(final), strict=True):
                array[row, lanes] = rows
        return window

    def episodes(self, policy: Policy, seeds: np.ndarray) -> Trajectory:
        """Play one episode for each seed, and return them in columns."""
        buffer = self.lanes.buffer
        act = BufferPolicy(policy, self.spec, buffer)
        log, carries, owners = [], [], []
        for jobs, carry, finished in self._play(act, seeds):
            log.append(buffer.bytes.copy())
            carries.append(carry)
            owners.append(jobs.copy())
            self.finished += finished
            if len(log) % 256 == 0:
                _check_room(len(log), len(buffer.bytes))
        records = fields_of(np.stack(log), buffer.dtype)
        log.clear()
        tick, lane = np.nonzero(records["running"][:-1])
        steps = transitions(records, np.stack(carries)[1:], (tick, lane), (tick + 1, lane))
        place = steps.time_step.elapsed, np.stack(owners)[tick, lane]
        rows = self._padded_length(int(place[0].max()) + 1)

        def spread(array: np.ndarray) -> np.ndarray:
            columns = aligned_zeros((rows, len(seeds), *array.shape[1:]), array.dtype)
            columns[place] = array
            return columns

        return jax.tree.map(spread, steps)

    def scores(self, population: Policy, members: int, seeds: np.ndarray) -> Results:
        """Play each member of a population on every seed."""
        buffer, count = self.lanes.buffer, members * len(seeds)
        act = BufferPolicy(population, self.spec, buffer, population=True)
        totals, lengths = np.zeros(count), np.zeros(count, np.int32)
        sums, lane_sums = (np.zeros((2, n, self.spec.vector_size)) for n in (count, buffer.lanes))
        for jobs, _, finished in self._play(act, seeds, members):
            self.finished += finished
            for lane, total, length, *_ in finished:
                job = jobs[lane]
                totals[job], lengths[job], sums[:, job] = total, length, lane_sums[:, lane]
                lane_sums[:, lane] = 0
            seen = buffer.time_step.vector * buffer.running[:, None]
            lane_sums += seen, seen * seen
        # Only differences between members matter, and float32 would lose them under an offset.
        arrays = (totals - totals.mean()).astype(np.float32), lengths, *sums.astype(np.float32)
        return Results(*(a.reshape(members, len(seeds), *a.shape[1:]) for a in arrays))

    def evaluate(
        self, policy: Policy, seeds: np.ndarray, sampling: bool, limit: int | None = None
    ) -> list[Episode]:
        """Play one episode for each seed, to its end or for `limit` actions."""
        buffer, played = self.lanes.buffer, dict[int, Episode]()
        act, usual = BufferPolicy(policy, self.spec, buffer, sampling), buffer.cut_at.copy()
        if limit:
            buffer.cut_at[:] = min(limit * self.codec.perception.action_repeat, self.codec.cut_at)
        self.last_actions = []
        for jobs, _, finished in self._play(act, seeds):
            if (last := len(seeds) - 1) not in played and jobs.max() == last:
                self.last_actions.append(buffer.action[jobs.argmax()].copy())
            played |= {jobs[episode.lane]: episode for episode in finished}
        if limit:
            buffer.cut_at[:] = usual
        self._last_episode = seeds[-1], played[len(seeds) - 1]
        return [played[job] for job in range(len(seeds))]

    def repeats_on(self, lanes: Lanes) -> bool:
        """Whether the last episode evaluated goes the same way when it is replayed alone."""
        (seed, episode), buffer = self._last_episode, lanes.buffer
        lanes.restart()
        buffer.next_seed[0], buffer.cut_at[:] = seed, self.lanes.buffer.cut_at[0]
        for action in self.last_actions:  # the first stands for the reset
            buffer.action[0] = action
            for again in lanes.advance():
                return again.length == episode.length and math.isclose(
                    again.total, episode.total, rel_tol=1e-6
                )
        return False

    def _play(
        self, act: BufferPolicy, seeds: np.ndarray, members: int = 1
    ) -> Iterator[tuple[np.ndarray, np.ndarray, list[Episode]]]:
        """Hand members' episodes to free lanes, and yield jobs, carries and endings each step."""
        buffer, count, given, busy = self.lanes.buffer, members * len(seeds), 0, 0
        jobs = np.zeros(buffer.lanes, np.int32)
        while given < count or busy:
            if not busy:
                self._restart(act)
            if given < count and busy < buffer.lanes and (self.lanes.independent or not busy):
                free = np.flatnonzero(~buffer.running)[: count - given]
                jobs[free] = given + np.arange(len(free))
                buffer.member[free], episodes = divmod(jobs[free], len(seeds))
                buffer.next_seed[free] = seeds[episodes]
                given, busy = given + len(free), busy + len(free)
            carry, finished = self._tick(act)
            busy -= len(finished)
            yield jobs, carry, finished

    def _restart(self, act: BufferPolicy) -> None:
        self.lanes.restart()
        self.carry, self.action_log = act.blank_carry, ActionLog.blank(self._numbers)

    def _deal(self, stream: SeedStream) -> None:
        """Give each lane that has used its next seed another."""
        next_seed = self.lanes.buffer.next_seed
        if next_seed[next_seed.argmin()] == NO_SEED:
            used = next_seed == NO_SEED
            next_seed[used] = stream.at(self._numbers[used])
            self._numbers[used] += len(used)

    def _tick(self, act: BufferPolicy) -> tuple[np.ndarray, list[Episode]]:
        """Act and step once. Return the carries that were acted with, and what finished."""
        start = time.perf_counter()
        used, self.carry = act(self.carry)
        self.acting_seconds += time.perf_counter() - start
        return used, self.lanes.advance()

    def _padded_length(self, longest: int) -> int:
        """Choose among few lengths, since `learn` is compiled for each."""
        limit, length = self.spec.limit, 16
        if limit <= _SHORT_LIMIT and not self.spec.images and longest <= limit:
            return limit
        while length < longest:
            length *= 4 if length < limit else 2
        return min(length, limit) if longest <= limit else length


def _check_room(steps: int, step_bytes: int) -> None:
    """Refuse to go on if the log could not be turned into columns, which takes five times more."""
    require_memory(
        5 * steps * step_bytes,
        f"whole episodes of over {steps:,} steps",
        "Lower n_episodes or max_episode_steps, shrink the images with resize, or use ppo.",
    )
