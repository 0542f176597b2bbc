"""Finding out by test whether copies disturb each other, and whether a seed fixes an episode.

The reference is what one instance gives when it runs alone. Every test counts steps, so the
outcome is the same on any machine. Only a copy that hangs is found by the clock.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from upside.core.codec import Codec
from upside.core.errors import EnvironmentFault
from upside.envs.exclusive import Patient, impatience
from upside.envs.lane import close
from upside.envs.pool import Lanes
from upside.envs.random_play import MAIN, SIDE, SIDE_STEPS, Borrowed, RandomPlay, Reference
from upside.inspection.contents import ITERATOR, Contents, differences
from upside.task.accounts import Accounts

FEWEST_STEPS, MOST_STEPS = 48, 200  # of the main play, unless it is still in its first episode
_MOST_ALLOWED, _FURTHEST = 2_000, 20_000
_WAIT = 10.0  # seconds for a second copy to start, beyond three times what the first took
UNSEEN = "hidden state"  # the memory of which only an effect on a score was seen
Snapshot = dict[str, Any]


@dataclass(frozen=True)
class Traits:
    seeded: bool = True  # a seed fixes an instance's episode
    repeatable: bool = True  # new instances play alike
    shared: bool = False  # copies in one process disturb each other
    exclusive: bool = False  # only one copy can run at a time
    memory: tuple[str, ...] = ()  # state that outlasts a reset, whether or not an effect was seen

    @property
    def in_order(self) -> bool:
        """Whether only one instance, playing one episode after another, gives true scores."""
        return not (self.seeded and self.repeatable) or bool(self.memory)

    @property
    def one_of_a_kind(self) -> bool:
        """Whether the constructor draws the task, so that scores compare only on one instance."""
        return self.seeded and not (self.repeatable or self.memory)


class Cost(NamedTuple):
    """What random play takes. It decides how many processes start, and never a result."""

    wall: float  # seconds a step
    processor: float  # of those, the seconds that this process was busy
    length: float  # steps an episode, as far as the probe saw

    @classmethod
    def of(cls, play: RandomPlay) -> Cost:
        wall, processor = np.median([(step.wall, step.processor) for step in play.steps], axis=0)
        return cls(wall, processor, len(play.steps) / max(len(play.episodes), 1))

    @property
    def mostly_waits(self) -> bool:
        return self.wall > 1e-3 and self.processor < self.wall / 3


def steps_for(budget: int) -> int:
    """Return the steps that the probe of a job of this size may spend on its main play."""
    return min(max(budget // 10, FEWEST_STEPS), _MOST_ALLOWED)


class Probe:
    """Records two plays on one instance, and repeats them under other conditions."""

    main: RandomPlay
    side: RandomPlay
    spare_seconds = 0.0  # if given, they set the reach: for a report, on which no result depends

    def __init__(
        self, codec: Codec, steps: int, accounts: Accounts, shared_state: Callable[[], Snapshot]
    ) -> None:
        self._codec, self._steps, self._accounts = codec, min(steps, MOST_STEPS), accounts
        self._replayed = max(self._steps // 2, SIDE_STEPS)
        self._together = SIDE_STEPS  # the steps for which two copies play side by side
        self._reach = steps // 2  # for which the first episode is followed, and then replayed
        self._shared_state = shared_state
        self._snapshots: list[Snapshot] = []
        self._instance: Snapshot = {}  # after the main play's first reset
        self._individual: set[str] = set()  # paths in which new copies differ, such as an id
        self.changing: set[str] = set()  # paths in the shared state that the environment writes
        self.env: Any = None  # the instance that is still open

    def play(self, env: Any, first: int = MAIN, generator_seed: int = 0) -> RandomPlay:
        play = RandomPlay.of(env, self._codec, first, generator_seed)
        self._accounts.watch(play.lanes)
        return play

    def record(self, lanes: Lanes) -> None:
        """Make only the main play, where the environment's traits are known."""
        self.main = RandomPlay(lanes).run(self._steps)

    def vector_traits(self, open_lanes: Callable[[], Lanes]) -> Traits:
        """A vector environment can be neither copied nor made anew."""
        self.record(open_lanes())
        again = RandomPlay(open_lanes()).run(self._replayed)
        seeded = again.matches(self.main) and not self.main.drawn_from
        return Traits(seeded=seeded, repeatable=seeded)

    def traits(self, env: Any, make: Callable[[], Any] | None, opened: float) -> Traits:
        """Test a new instance, beside others from `make` if there can be any.

        `opened` is the time at which its making began.
        """
        self._opened, self._when_made = opened, _held_by(env)
        self.env, self.side = env, self.play(env, SIDE).run(SIDE_STEPS)
        self._look()
        self.main = self.play(env).run(0)
        self._instance, at_reset = _held_by(env), self._look()
        self._run_main(self._steps)
        later = self._look()

        again = self.play(env).run(0)
        memory, at_same_reset = self._remembered(env), self._look()
        company = self._in_company(again, make) if make else _Company(exclusive=True)
        if company.exclusive:
            again = self.play(self._renewed(make) if company.intruded else env)
            again.run(self._replayed)
        self._look()
        self.changing = set().union(
            *map(differences, self._snapshots[2:], self._snapshots[3:], strict=False)
        )
        outlasting = differences(at_reset, at_same_reset)
        # State that differs within an episode and that a reset puts back is the episode's own.
        episodic = differences(at_reset, later) | differences(
            at_reset, company.at_reset or at_reset
        )
        shared = bool(episodic - outlasting - self._tallies())

        seeded, repeatable = again.matches(self.main) and not company.failed, company.alike
        if company.exclusive:
            repeatable = seeded
        elif not (seeded and repeatable):
            # Either the other copy is to blame, or the same happens to one that is alone.
            repeatable = self.play(self._renewed(make), SIDE).run(SIDE_STEPS).matches(self.side)
            if repeatable and not seeded:
                seeded = self.play(self._renewed(make)).run(self._replayed).matches(self.main)
                if seeded and company.alike and not (shared or company.failed):
                    seeded = not self._bears_company(make)
                shared |= seeded
            shared |= company.failed
            shared |= not company.alike if repeatable else bool(self.changing - self._tallies())

        first, second = (self.play(self.env, MAIN, seed).run(0) for seed in (0, 1))
        seeded &= first.matches(second)
        if drawn_from := self.main.drawn_from:
            # A global generator is shared state if `reset` seeds it, and otherwise plain chance.
            reseeded = not first.generators.differing(second.generators) & drawn_from
            seeded, shared = seeded and reseeded, shared or reseeded
        return Traits(seeded, repeatable, shared, company.exclusive, _named(memory | outlasting))

    def drift(self, env: Any) -> tuple[str, ...]:
        """Name what sets a used copy apart from the reference, where the probe saw nothing."""
        again = self.play(env).run(0)
        outside = differences(self._snapshots[1], self._shared_state())
        changed = (self._remembered(env) - self._individual) | (outside - self._tallies())
        if not again.run(SIDE_STEPS).matches(self.main):
            changed.add("its simulator")
        return _named(changed)

    def reference(self, traits: Traits) -> Reference | None:
        """Return what a new instance in another process must repeat, if one can."""
        if traits.seeded and traits.repeatable:
            return Reference(MAIN, self.main.checksums[: self._together + 1])
        return Reference(SIDE, self.side.checksums) if traits.repeatable else None

    def copies_faithfully(self, env: Any, pristine: Any) -> bool:
        """Whether deep copies of an instance play as it does.

        A copy can still read the original through a closure, and that of an `EzPickle` is rebuilt
        from its arguments, without the changes made since.
        """
        if id(env.unwrapped) in Contents(pristine).objects:
            return False
        if isinstance(env.unwrapped, gym.utils.EzPickle) and _plain(pristine) != _plain(env):
            return False
        first, second = (self._side_play_of(copy.deepcopy(pristine)) for _ in range(2))
        return not first.matches(second) or self.play(env, SIDE).run(SIDE_STEPS).matches(first)

    def disturb_each_other(self, env: Any, other: Any) -> bool:
        """Test two copies that exist already."""
        self.main = self.play(env)
        self._run_main(self._replayed)
        again = self.play(env).run(self._replayed)
        beside, third = self.play(other, SIDE), self.play(env)
        for step in range(self._together):
            third.run(step)
            beside.run(step)
        return again.matches(self.main) and not third.run(self._replayed).matches(self.main)

    def _run_main(self, steps: int) -> None:
        """Play on to an ending if one is in reach, since a reward may only come there."""
        self.main.run(steps)
        if self.spare_seconds:
            self._reach = min(int(self.spare_seconds / Cost.of(self.main).wall), _FURTHEST)
        self._together = max(self.main.finish_an_episode(self._reach), SIDE_STEPS)
        self._replayed = max(self._replayed, self._together)

    def _side_play_of(self, env: Any) -> RandomPlay:
        try:
            return self.play(env, SIDE).run(SIDE_STEPS)
        finally:
            close(env)

    def _in_company(self, again: RandomPlay, make: Callable[[], Any]) -> _Company:
        """Go on with a replay while another copy is made, repeats the side play, and is closed."""
        again.run(1)
        allowed = _WAIT + 3 * (time.monotonic() - self._opened)
        try:
            with impatience(allowed):
                other = make()
        except EnvironmentFault:
            return _Company(exclusive=True)
        self._individual = differences(self._when_made, _held_by(other))
        try:
            with impatience(allowed):
                beside = self.play(other, SIDE).run(0)
        except EnvironmentFault:
            close(other, used=False)
            return _Company(exclusive=True, intruded=True)
        at_reset = self._look()
        with contextlib.suppress(EnvironmentFault):
            try:
                for step in range(1, self._together + 1):
                    again.run(min(step + 1, self._replayed - 2))
                    beside.run(step)
            finally:
                close(other)
            again.run(self._replayed)
            return _Company(alike=beside.matches(self.side), at_reset=at_reset)
        return _Company(failed=True, at_reset=at_reset)

    def _bears_company(self, make: Any) -> bool:
        """Whether a new instance is undisturbed, so that the old one's own past was to blame."""
        again = self.play(self._renewed(make)).run(0)
        self._in_company(again, make)
        return again.matches(self.main)

    def _renewed(self, make: Any) -> Any:
        close(self.env)
        self.env = None
        self.env = Patient.of(make)
        return self.env

    def _look(self) -> Snapshot:
        self._snapshots.append(self._shared_state())
        return self._snapshots[-1]

    def _remembered(self, env: Any) -> set[str]:
        now = _held_by(env)
        return differences(self._instance, now) | {p for p, v in now.items() if v is ITERATOR}

    def _tallies(self) -> set[str]:
        """Return the shared paths that only ever count up, and those within a list that grows."""
        paths = set().union(*itertools.starmap(differences, itertools.pairwise(self._snapshots)))

        def grows(path: str) -> bool:
            counts = [snapshot.get(path, 0) for snapshot in self._snapshots]
            return all(type(count) is int for count in counts) and counts == sorted(counts)

        growing = set(filter(grows, paths))
        within = tuple(f"{path}[" for path in growing)
        return growing | {path for path in paths if path.startswith(within)}


class _Company(NamedTuple):
    """How two copies fared side by side."""

    alike: bool = False  # the second repeated the side play
    failed: bool = False  # one raised in mid-play
    exclusive: bool = False  # the second could not start
    intruded: bool = False  # it was made and closed, which the first may have suffered from
    at_reset: Snapshot | None = None  # the shared state after its reset


def _held_by(env: Any) -> Snapshot:
    while isinstance(env, Borrowed | Patient):
        env = env.env
    return Contents(env, "self").values


def _named(paths: set[str]) -> tuple[str, ...]:
    """Return the variables that paths lie in."""
    return tuple(sorted({path.partition("[")[0].replace(".env.", ".") for path in paths}))


def _plain(env: gym.Env[Any, Any]) -> dict[str, Any]:
    plain = bool | int | float | str
    return {name: value for name, value in vars(env.unwrapped).items() if isinstance(value, plain)}
