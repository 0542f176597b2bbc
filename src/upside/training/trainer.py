"""A training run from its start or its checkpoint to the verdict, as a generator of reports."""

from __future__ import annotations

import contextlib
import shlex
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

from upside.agent import Agent
from upside.backend import choose_device
from upside.collect.compiled import CompiledCollector
from upside.collect.host import HostCollector
from upside.core.errors import Diverged, UsageError
from upside.core.experience import Trajectory
from upside.core.options import Options
from upside.core.protocols import Env, Policy
from upside.core.reports import Finished, Note, Progress, Report, Started
from upside.envs.compiled.classic import stand_in
from upside.evaluation.evaluator import EPISODES, Evaluator
from upside.evaluation.selection import Selector, fell_from_peak, nominate
from upside.storage.files import remove, write_beside, write_json
from upside.storage.folder import DRAWING, LAST_POLICY, POLICY, RESULT, RunFolder
from upside.task.task import Task
from upside.training.checkpoint import Checkpoints, TrainerState
from upside.training.conclusion import Scorer
from upside.training.history import new_row, recent
from upside.training.interrupts import DeferredSignals
from upside.training.loop import CompiledLoop, HostLoop, Loop
from upside.training.presets import Choice

_ROWS, _LONGEST_ROW = 100, 200_000  # rows of metrics in a run, and steps in a row
_JUDGING_LANES = 32


class Trainer:
    def __init__(
        self,
        task: Task,
        choice: Choice,
        options: Options,
        folder: RunFolder | None,
        live: bool = True,
    ) -> None:
        """`live` is false where logs stand in for the environment, and nothing is scored."""
        self.task, self.options, self.folder, self.live = task, options, folder, live
        self.algorithm, self.budget, self.preset = choice
        spec = task.codec.spec
        if task.fixed_lanes not in (None, self.algorithm.plan(spec).lanes):
            self.algorithm = self.algorithm.with_lanes(task.fixed_lanes)
            task.notes.append(f"n_envs is {task.fixed_lanes}, as the environment fixes it.")
        self.lanes = self.algorithm.plan(spec).lanes
        self.compiled = self._compiled_env()
        self.device = choose_device(options.device, self.algorithm, spec, bool(self.compiled))
        # Beside a compiled copy, the real environment plays only the final score's episodes.
        self.host_lanes = _JUDGING_LANES if self.compiled else self.lanes
        steps = self.budget * (not self.compiled) + int(EPISODES * task.cost.length)
        self.workers = task.hire(self.host_lanes, steps)
        self.sampling = self.algorithm.deterministic is False
        self.checkpoints = folder and Checkpoints(folder)

    def _compiled_env(self) -> Env | None:
        source = self.task.source
        if not self.options.compiled or self.options.ray or self.algorithm.spans_steps:
            return None
        return self.task.compiled or (None if source.customised else stand_in(source.id))

    def run(
        self, logs: Callable[[], Trajectory | None], on_resuming: Callable[[], None] | None = None
    ) -> Iterator[Report]:
        """Train from the start; or from a checkpoint if `on_resuming` records its budget."""
        task, options, self._started = self.task, self.options, time.perf_counter()
        name, collector = task.source.name, self._collector_in_words()
        yield Started(
            name,
            self.algorithm.name,
            self.preset,
            self.budget,
            collector,
            options.out,
            options.seconds,
        )
        with jax.default_device(self.device):
            self.loop = loop = self._open_loop()
            if on_resuming is None or not self._restore(on_resuming):
                yield from self._begin(logs())
            # Checks during training get lanes of their own, so that they change nothing in it.
            training_lanes = loop.collector if isinstance(loop, HostLoop) else None
            self.evaluator = Evaluator(
                task, self.host_lanes, training_lanes if task.fixed_lanes else None
            )
            on_a_copy = self.compiled and not task.compiled
            chooser = (
                Evaluator(task, self.host_lanes, stand_in=self.compiled)
                if on_a_copy
                else self.evaluator
            )
            self.selector = Selector(chooser, options.seed)
            try:
                yield from self._train()
                self._checkpoint()
                self.evaluator.collector = self.evaluator.collector or training_lanes
                yield from self._finish()
            except BaseException as failure:
                self._rescue(failure)
                raise

    def _collector_in_words(self) -> str:
        place = "" if self.device.platform == "cpu" else ", on the GPU"
        if not self.live:
            return "logs alone" + place
        if self.compiled is None:
            processes = f"{self.workers + 1} processes" if self.workers else "one process"
            processes = f"{self.workers} processes on Ray" if self.options.ray else processes
            return f"{self.lanes} lane{'s' * (self.lanes > 1)} in {processes}{place}"
        return (
            "compiled" if self.task.compiled else "a compiled copy, scored on Gymnasium's own"
        ) + place

    def _open_loop(self) -> Loop:
        task, seed = self.task, self.options.seed
        # With a budget in seconds, nothing says how few steps there will be.
        size = None if self.options.seconds else self.budget
        if self.compiled:
            compiled = CompiledCollector(self.compiled, task.codec)
            return CompiledLoop(self.algorithm, compiled, seed, self.budget, size)
        host = HostCollector(task.lanes(self.lanes), task.codec)
        return HostLoop(self.algorithm, host, seed, self.budget, size)

    def _begin(self, logs: Trajectory | None) -> Iterator[Report]:
        self.loop.start()
        self.trainer_state = TrainerState(self.budget, policies={"untrained": self.loop.policy()})
        if logs is not None:
            yield from self._notes()
            self.loop.imitate(logs)
        self._last_sound = self._sound_policy(), 0
        if self.folder:
            self.folder.start_log([], self.options.tensorboard)
        if logs is not None:
            # What was learned from the logs competes with whatever training makes of it.
            self.trainer_state.candidates, self.trainer_state.policies["0"] = (
                [0],
                self._last_sound[0],
            )
            self._checkpoint()

    def _restore(self, record_budget: Callable[[], None]) -> bool:
        assert self.checkpoints and self.folder
        trainer_state, notes = self.checkpoints.restore(self.loop)
        if trainer_state is None:
            record_budget()
            self.task.notes.append("The run stopped before its first checkpoint, and starts again.")
            return False
        self.trainer_state, steps = trainer_state, self.loop.steps
        self.task.notes += [f"Resuming at step {steps:,}.", *notes]
        self._last_sound = self._sound_policy(), steps
        self._started -= trainer_state.seconds
        if self.options.seconds:
            self.loop.budget = trainer_state.budget
        elif self.budget != trainer_state.budget:
            if self.budget < steps:
                raise UsageError(
                    f"steps is the new total, and this run has taken {steps:,} already"
                )
            if trainer_state.reached:
                trainer_state.reached, self.options = False, self.options.replace(until=None)
            record_budget()
            # A longer run must not lose what the shorter one ended with.
            trainer_state.candidates.append(steps)
            trainer_state.budget, trainer_state.policies[str(steps)] = (
                self.budget,
                self._last_sound[0],
            )
            self._checkpoint()
        if steps < trainer_state.budget and not trainer_state.reached:
            remove(self.folder.path / RESULT)
        self.folder.start_log(trainer_state.rows, self.options.tensorboard)
        return True

    def _train(self) -> Iterator[Report]:
        loop, trainer_state, until = self.loop, self.trainer_state, self.options.until
        while (
            logged := int(trainer_state.rows[-1]["steps"]) if trainer_state.rows else 0
        ) < loop.budget:
            yield from self._notes()
            if trainer_state.reached:
                break
            stride = max(1, min(loop.budget // _ROWS, _LONGEST_ROW))
            goal = min((logged // stride + 1) * stride, loop.budget)
            before = loop.steps, self._seconds()
            if loop.steps < goal:
                loop.advance(goal)
            if self.options.seconds:
                self._fit_budget_to_time(self.options.seconds, *before)
            if loop.steps >= min(goal, loop.budget):
                self._log()
            yield Progress(
                loop.steps,
                self._seconds(),
                recent(trainer_state.rows, "return"),
                dict(loop.phases),
                loop.budget,
            )
            if self.checkpoints and self.checkpoints.due(loop):
                self._checkpoint()
        yield from self._notes()
        if trainer_state.reached:
            yield Note(f"Reached a mean return of {until:g} after {loop.steps:,} steps.")
        elif until is not None and loop.steps:
            yield Note(f"The budget ran out before a mean return of {until:g} was confirmed.")

    def _fit_budget_to_time(self, allowed: float, steps_before: int, seconds_before: float) -> None:
        """Set the budget to where the pace leads, so that schedules end with the time."""
        steps, seconds = self.loop.steps, self._seconds()
        pace = max((steps - steps_before) / (seconds - seconds_before) / 2, steps / seconds)
        self.trainer_state.budget = self.loop.budget = steps + max(
            int(pace * (allowed - seconds)), 0
        )

    def _log(self) -> None:
        """Test `until` if that is due, then take the row and the answer in as one change."""
        loop, trainer_state, until = self.loop, self.trainer_state, self.options.until
        policy, reached, next_check = self._sound_policy(), False, trainer_state.next_check
        if until is not None and self.selector.check_is_due(trainer_state, loop.steps, until):
            start = time.perf_counter()
            reached, pause = self.selector.confirms(
                policy, self.sampling, until, len(trainer_state.rows)
            )
            loop.phases["evaluation"] += time.perf_counter() - start
            next_check = loop.steps + pause
        with DeferredSignals():
            row = new_row(loop.steps, self._seconds(), loop.tally, loop.metrics)
            loop.close_row()
            trainer_state.rows.append(row)
            trainer_state.reached, trainer_state.next_check = reached, next_check
            nominate(trainer_state, policy, self.algorithm.candidates, self.algorithm.earliest_best)
            self._last_sound = policy, loop.steps
            if self.folder:
                self.folder.log(row)

    def _finish(self) -> Iterator[Report]:
        """Choose the policy to keep, and score it beside its yardsticks."""
        (policy, steps), verdict = self._last_sound, None
        if self.live:
            scorer = Scorer(
                self.task,
                self.evaluator,
                self.selector,
                self.algorithm,
                self.options,
                self.trainer_state,
            )
            policy, steps, self.sampling, verdict = yield from scorer.conclude(
                policy, steps, self._seconds()
            )
        agent = self._save(policy, steps, POLICY)
        agent.verdict = verdict
        if self.folder and self.checkpoints:
            self._save(*self._last_sound, LAST_POLICY)
            timing = {"steps": self.loop.steps, "seconds": self._seconds()}
            write_json(self.folder.path / RESULT, timing | (verdict.to_json() if verdict else {}))
            self.checkpoints.keep_only_latest()
        yield Finished(agent, verdict, self.loop.steps, self._seconds(), self.trainer_state.reached)

    def _notes(self) -> Iterator[Report]:
        while self.task.notes:
            yield Note(self.task.notes.pop(0))

    def _sound_policy(self) -> Policy:
        policy = self.loop.policy()
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(policy)):
            raise Diverged
        return policy

    def _save(self, policy: Policy, steps: int, name: str) -> Agent:
        agent = Agent(self.algorithm, self.task.codec, policy, not self.sampling, steps)
        if self.folder:
            agent.write(self.folder.path / name)
            agent.folder = self.folder.path
            name_of = agent.codec.observations.field_at
            if name == POLICY and (picture := self.algorithm.draw(policy, name_of)):
                write_beside(self.folder.path / DRAWING, picture.encode())
        return agent

    def _save_policies(self, last: Policy, steps: int) -> None:
        """Until the race at the end, the best is judged by the training return."""
        trainer_state = self.trainer_state
        if self.folder and not (self.folder.path / RESULT).exists():
            best = (
                trainer_state.peak if trainer_state.peak and fell_from_peak(trainer_state) else None
            )
            self._save(
                *((trainer_state.policies[str(best)], best) if best else (last, steps)), POLICY
            )
            self._save(last, steps, LAST_POLICY)

    def _checkpoint(self) -> None:
        if self.checkpoints:
            with DeferredSignals():
                policy, self.trainer_state.seconds = self._sound_policy(), self._seconds()
                self.checkpoints.save(self.loop, self.trainer_state)
                self._save_policies(policy, self.loop.steps)

    def _rescue(self, failure: BaseException) -> None:
        """Save a run that is ending early, as far as it is sound."""
        if self.folder is None:
            return
        folder = self.folder.shown
        with contextlib.suppress(OSError, Diverged, RuntimeError):
            if isinstance(failure, Diverged):
                self._save_policies(*self._last_sound)
                failure.add_note(
                    f"The policy is saved up to step {self._last_sound[1]:,} in {folder}."
                )
            else:
                self._checkpoint()
                saved = f"The run is saved up to step {self.loop.steps:,}."
                failure.add_note(f"{saved} To go on: upside resume {shlex.quote(folder)}")

    def _seconds(self) -> float:
        return time.perf_counter() - self._started
