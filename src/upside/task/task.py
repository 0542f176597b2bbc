"""An opened environment: what a probe finds out about it, and new copies of it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, Self

import gymnasium as gym

from upside.core.codec import Codec
from upside.core.errors import EnvironmentFault, UsageError
from upside.core.options import EnvOptions
from upside.core.protocols import Env, Perception
from upside.core.spaces import lies_within
from upside.envs.data_files import DataFiles
from upside.envs.description import describe, is_compiled
from upside.envs.exclusive import Patient
from upside.envs.lane import close, env_name
from upside.envs.pool import Lanes, Pool
from upside.envs.random_play import Borrowed, GlobalGenerators, RandomPlay, Reference, unscaled
from upside.envs.source import PortableId, Source
from upside.envs.vector import VectorLanes, is_vector, lane_count
from upside.inspection.contents import ITERATOR, Contents
from upside.inspection.variables import Variables
from upside.task.accounts import Accounts
from upside.task.code import environment_code, layers_of
from upside.task.identity import Identity, behaviour_of
from upside.task.probe import Cost, Probe, Traits
from upside.task.scales import calibrated
from upside.workers.parcel import Parcel


class Task(contextlib.AbstractContextManager):
    """Owns every environment that it makes, and closes them.

    Opening one reads the spaces. `probe` then settles the codec, the traits and the identity.
    """

    identity: Identity

    def __init__(
        self,
        source: Source,
        perception: Perception,
        options: EnvOptions,
        delay_rewards: bool = False,
    ) -> None:
        self.source, self.options = source, options
        self.traits, self.cost, self.accounts = Traits(), Cost(0.0, 0.0, 0.0), Accounts()
        self.compiled: Env | None = None  # set where the user's environment is a compiled one
        self.vector: Any = None  # and where it is a vector environment
        self.fixed_lanes: int | None = None  # set where copies cannot run side by side
        self.notes: list[str] = []
        self.closing = contextlib.ExitStack()
        self._open_lanes: list[Lanes] = []
        self._singles: list[Pool] = []
        root = source.factory.function if source.factory else type(source.instance)
        self._variables = Variables()
        self._variables.follow([root, source.factory and source.factory.kwargs])
        self._opened, self._data = time.monotonic(), DataFiles()
        with self._data.watching():
            self._first = env = source.make() if source.make else source.instance
        self._layers = layers_of(env)
        self._owns_first, self._pristine = bool(source.make), None
        with self.closing:
            self.closing.callback(source.factory.restore if source.factory else lambda: None)
            self.closing.callback(self._close_first)
            self.codec = describe(env, perception, options.max_episode_steps, delay_rewards)
            self._variables.follow(env, type(getattr(env, "unwrapped", env)).__module__)
            self.make = self._maker(env)
            self.closing = self.closing.pop_all()

    def _maker(self, env: Any) -> Callable[[], Any]:
        """Return a function that makes an environment for a lane, until the probe knows better."""
        self._registration = None
        if is_vector(env):
            if self.codec.perception.action_repeat > 1:
                raise UsageError("action_repeat needs separate copies, not a vector environment")
            self.vector, self.fixed_lanes = env, lane_count(env)
        elif is_compiled(env):
            from upside.envs.compiled.adapter import AsGymnasium  # loads JAX

            self.compiled, self._owns_first = env, False
            return functools.partial(AsGymnasium, env)
        elif type(env.unwrapped).__module__ == "upside.envs.compiled.adapter" and self.source.id:
            self.compiled = env.unwrapped.compiled
        # A worker learns the ids of a file or module by importing it, and others only from us.
        known = gym.registry.keys() & {
            self.source.id,
            getattr(getattr(env, "spec", None), "id", ""),
        }
        if known and ":" not in (self.source.reference or ""):
            self._registration = PortableId(known.pop())
        if self.source.make and self.source.factory and self.source.factory.holds(env):
            self._owns_first = False  # such as `lambda: env`
        return (self._owns_first and self.source.make) or functools.partial(Borrowed, env)

    def _close_first(self) -> None:
        if self._owns_first and self._first is not None:
            close(self._first, used=False)
        self._first = None

    def check_spaces(self, codec: Codec) -> None:
        """Refuse a policy that was trained with other spaces."""
        ours = self.codec
        for kind, same in (
            ("observation", ours.spec.parts == codec.spec.parts),
            ("action", lies_within(codec.action_space, ours.action_space)),
        ):
            if not same:
                theirs, own = (getattr(each, f"{kind}_space") for each in (codec, ours))
                raise UsageError(
                    f"the agent was trained with the {kind} space {theirs}, "
                    f"but {self.source.name} has {own}"
                )

    def adopt(self, codec: Codec) -> None:
        """Perceive the environment as a trained policy does, under its present time limit."""
        self.check_spaces(codec)
        limited = self.codec.limited
        limit = self.codec.limit if limited or codec.limited else codec.limit
        self.codec = dataclasses.replace(codec, limit=limit, limited=limited)

    def probe(self, steps: int, plain: bool = False, spare_seconds: float = 0.0) -> Codec:
        """Play at random to learn the traits. Return the codec with the scales that were seen.

        A `plain` environment is known to have no traits.
        """
        as_it_is = dataclasses.replace(self.codec, delay_rewards=False, info_metrics=())
        self.probed_codec, self._plain = as_it_is, plain or bool(self.compiled)
        self._probe = probe = Probe(as_it_is, steps, self.accounts, self._shared_state)
        probe.spare_seconds = spare_seconds
        with self.accounts.spending("probing"), self._data.watching():
            if self.vector is not None:
                self.traits = self._probe_vector(probe, as_it_is, steps)
            elif self._plain:
                with contextlib.closing(Pool(1, unscaled(as_it_is), self.make)) as lanes:
                    probe.record(self.accounts.watch(lanes))
            else:
                self.traits = self._probe_copies(probe)
        self.cost, fixed = Cost.of(probe.main), self.traits.seeded and self.traits.repeatable
        code = environment_code(
            self.source, self._layers, self._variables, probe.changing, self._data
        )
        self.identity = Identity(code, behaviour_of(probe.main) if fixed else None)
        self._generators = GlobalGenerators.now()
        return calibrated(self.codec, probe.main)

    def spare_the_probe(self) -> bool:
        """Play without one, if it would use up the data of an instance that cannot be copied."""
        if not self.has_one_instance or self.vector is not None:
            return False
        if not any(value is ITERATOR for value in Contents(self._first).values.values()):
            return False
        with contextlib.suppress(Exception):
            copy.deepcopy(self._first)
            return False
        self.traits, self.fixed_lanes = Traits(seeded=False, repeatable=False, exclusive=True), 1
        return True

    def _probe_vector(self, probe: Probe, codec: Codec, steps: int) -> Traits:
        copies = getattr(getattr(self.vector, "unwrapped", None), "envs", [])
        if len(copies) > 1 and isinstance(self.vector.unwrapped, gym.vector.SyncVectorEnv):
            inner = describe(
                copies[0], Perception(drop_keys=codec.perception.drop_keys), None, False
            )
            if Probe(inner, steps, self.accounts, dict).disturb_each_other(*copies[:2]):
                raise UsageError(
                    f"the copies of {env_name(copies[0])} in this vector environment disturb each "
                    "other. Give a function that makes one, and each will get its own process."
                )
        return probe.vector_traits(
            lambda: self.accounts.watch(VectorLanes(self.vector, unscaled(codec)))
        )

    def _probe_copies(self, probe: Probe) -> Traits:
        if not self._owns_first:
            original = self._first
            with contextlib.suppress(Exception):
                self._pristine = copy.deepcopy(original)
            if self._pristine is None or not probe.copies_faithfully(original, self._pristine):
                self._pristine = None
                self.run_alone(
                    f"This instance of {env_name(original)} cannot be copied faithfully, so it "
                    "runs alone. Give a function that makes one, and many will run side by side."
                )
                return probe.traits(original, None, self._opened)
            self.make = functools.partial(copy.deepcopy, self._pristine)
            self._first, self._owns_first = self.make(), True
        try:
            traits = probe.traits(self._first, self.make, self._opened)
        finally:
            self._first = probe.env
        if traits.exclusive:
            self.run_alone(f"Only one copy of {self.source.name} can run at a time.")
            self.make = functools.partial(Patient.of, self.make)
        if not ((traits.exclusive and not traits.in_order) or traits.one_of_a_kind):
            close(self._first)
            if not traits.exclusive or self._can_be_made_again():
                self._first = None
        elif traits.exclusive:
            self.make = functools.partial(Borrowed, self._first)
        return traits

    def _can_be_made_again(self) -> bool:
        try:
            close(self.make(), used=False)
        except EnvironmentFault:
            self.make = functools.partial(Borrowed, self._first)
            return False
        return True

    def _shared_state(self) -> dict[str, Any]:
        factory = self.source.factory
        held = Contents(
            factory and [factory.function, factory.kwargs], "argument", opaque=(gym.Env,)
        )
        return self._variables.snapshot() | held.values

    def run_alone(self, why: str) -> None:
        self.fixed_lanes = 1
        self.notes.append(why)

    @property
    def needs_audit(self) -> bool:
        """Whether scores rest on the probe's finding that an instance has no memory."""
        return not (self.traits.in_order or self._plain or self.vector is not None)

    def audit(self, used: Any) -> None:
        """Note any memory that an instance shows, now that it has been played on for longer."""
        drawn = GlobalGenerators.now().differing(self._generators) - self._probe.main.used_in_reset
        self.note_memory(*self._probe.drift(used), *sorted(drawn))

    def note_memory(self, *names: str) -> None:
        self.traits = dataclasses.replace(self.traits, memory=names)

    def parcel(self) -> Parcel:
        """Pack the environment for another process, or refuse if that would be another one."""
        source, options = self.source, self.options
        if self._pristine is not None:
            env, options = self._pristine, options.replace(env_kwargs=None)
        elif source.factory:
            source.factory.restore()
            env = source.reference or source.given
        elif self.compiled or self.vector is not None:
            env = source.reference or source.instance
        elif source.reference:
            env = source.reference
        else:
            raise UsageError("this instance cannot be copied. Give a function that makes one")
        return Parcel.of(env, options, self._registration, self._variables.originals)

    @property
    def first_play(self) -> RandomPlay:
        return self._probe.main

    @property
    def reference(self) -> Reference | None:
        return self._probe.reference(self.traits)

    @property
    def has_one_instance(self) -> bool:
        """Whether no new one can be had."""
        return self.vector is not None or getattr(self.make, "func", None) is Borrowed

    def opened[Counted: Lanes](self, lanes: Counted) -> Counted:
        """Count the steps of some lanes, and close them with the task."""
        self._open_lanes.append(self.accounts.watch(lanes))
        self.closing.callback(lanes.close)
        return lanes

    def single(self, codec: Codec | None = None) -> Pool:
        """Open one lane here, in place of the last, on a new instance if there can be one."""
        if self.vector is not None:
            raise UsageError("this needs a single environment, not a vector environment")
        kept = self._first is not None and self._owns_first  # it has not run, or is one of a kind
        make = functools.partial(Borrowed, self._first) if kept else self.make
        for lanes in self._open_lanes if self.fixed_lanes else self._singles:
            lanes.close()
        self._singles = [self.opened(Pool(1, codec or self.codec, make))]
        return self._singles[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        self.closing.close()
