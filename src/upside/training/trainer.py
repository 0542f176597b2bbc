"""A training run from its start or its checkpoint to the verdict, as a generator of reports."""

from __future__ import annotations

import contextlib
import shlex
import time
from collections.abc import Iterator

import jax
import numpy as np

from upside.agent import Agent
from upside.backend import choose_device
from upside.collect.compiled import CompiledCollector
from upside.collect.host import HostCollector
from upside.core.errors import Diverged, UsageError
from upside.core.experience import Trajectory
from upside.core.reports import Finished, Note, Progress, Report, Started
from upside.evaluation.evaluator import Evaluator
from upside.evaluation.selection import confirms
from upside.storage.files import remove, write_beside, write_json
from upside.storage.folder import DRAWING, LAST_POLICY, POLICY, RESULT, RunFolder
from upside.task.placement import Placement
from upside.task.task import Task
from upside.training.checkpoint import Checkpoints
from upside.training.conclusion import Kept, judge, select
from upside.training.configuration import Configuration
from upside.training.interrupts import DeferredSignals
from upside.training.loop import CompiledLoop, HostLoop, Loop
from upside.training.state import TrainerState, new_row
from upside.training.warm_start import WarmStart

_ROWS, _LONGEST_ROW = 100, 200_000  # rows of metrics in a run, and steps in a row


class Trainer:
    def __init__(
        self,
        task: Task,
        configuration: Configuration,
        placement: Placement,
        folder: RunFolder | None,
    ) -> None:
        self.task, self.configuration, self.folder = task, configuration, folder
        self.algorithm, self.options = configuration.algorithm, configuration.options
        self._placement, self._until = placement, self.options.until
        self._checkpoints = folder and Checkpoints(folder, task.accounts)
        self._device = choose_device(
            self.options.device, self.algorithm, task.codec.spec, bool(configuration.compiled)
        )

    def begin(self, start: WarmStart | None, logs: Trajectory | None) -> Iterator[Report]:
        """Train from step 0, after taking over another run's policy and learning from logs."""
        return self._run(self._begin(start, logs))

    def go_on(self) -> Iterator[Report]:
        """Train on from the folder's checkpoint."""
        return self._run(self._restore())

    def record_budget(self) -> None:
        """Write the budget into the run's description, where `resume` may have changed it."""
        assert self.folder
        description = self.folder.description()
        description["options"] |= {
            "steps": self.configuration.budget,
            "seconds": self.options.seconds,
            "until": self._until,
        }
        self.folder.describe(description)

    def _run(self, opening: Iterator[Report]) -> Iterator[Report]:
        configuration, self._started = self.configuration, time.perf_counter()
        with jax.default_device(self._device):
            self.loop = self._open_loop()
            yield Started(
                self.task.source.name,
                self.algorithm.name,
                configuration.preset,
                configuration.budget,
                self._collector_in_words(),
                self.options.out,
                self.options.seconds,
            )
            try:
                yield from opening
            except BaseException as failure:
                if hasattr(self, "_last"):  # nothing is saved, so `resume` opens the run again
                    failure.agent = self._agent(self._last)  # type: ignore[attr-defined]
                raise
            try:
                yield from self._train()
                self._checkpoint()
                yield from self._finish()
            except BaseException as failure:
                self._rescue(failure)
                raise

    def _collector_in_words(self) -> str:
        if not self.configuration.live:
            words = "logs alone"
        elif not self.configuration.compiled:
            words = self._placement.in_words
        else:
            words = (
                "compiled" if self.task.compiled else "a compiled copy, scored on Gymnasium's own"
            )
        return words if self._device.platform == "cpu" else f"{words}, on the GPU"

    def _open_loop(self) -> Loop:
        compiled, codec = self.configuration.compiled, self.configuration.codec
        seed, budget = self.options.seed, self.configuration.budget
        size = None if self.options.seconds else budget  # nothing says how few steps there will be
        if compiled:
            collector = CompiledCollector(compiled, codec)
            return CompiledLoop(self.algorithm, collector, seed, budget, size)
        host = HostCollector(self._placement.open(), codec)
        return HostLoop(self.algorithm, host, seed, budget, size)

    def _evaluator(self, compiled: bool, in_training: bool = False) -> Evaluator:
        """Checks in training get lanes of their own if they can, so that they change nothing."""
        task, placement = self.task, self._placement
        open_lanes = task.single if placement.isolated else placement.open
        evaluator = Evaluator(task, open_lanes, self.configuration.compiled if compiled else None)
        if isinstance(self.loop, HostLoop) and (task.fixed_lanes or not in_training):
            evaluator.collector = self.loop.collector
            evaluator.keeps_lanes |= in_training
        return evaluator

    def _begin(self, start: WarmStart | None, logs: Trajectory | None) -> Iterator[Report]:
        loop = self.loop.start()
        self.state = TrainerState(loop.budget, policies={"untrained": loop.policy()})
        if start:
            loop.warm_start(start.agent.policy, start.trained_state(self.task.notes))
        yield from self._notes()
        if logs is not None:
            self._last = self._present()
            loop.imitate(logs)
        self._last = self._present()
        if self.folder:
            self.folder.start_log([], self.options.tensorboard)
        if start or logs is not None:
            self.state.keep(0, self._last.policy)  # training may make it worse
            self._checkpoint()

    def _restore(self) -> Iterator[Report]:
        assert self._checkpoints and self.folder
        with self.task.accounts.spending("replaying"):
            self.state, notes = self._checkpoints.restore(self.loop)
        state, steps, budget = self.state, self.loop.steps, self.configuration.budget
        self._last = self._present()
        self._started -= state.seconds
        if self.options.seconds:
            self.loop.budget = state.budget
        elif budget != state.budget:
            if budget < steps:
                raise UsageError(
                    f"steps is the new total, and this run has taken {steps:,} already"
                )
            if state.reached:
                state.reached, self._until = False, None
            self.record_budget()
            state.budget = budget
            state.keep(steps, self._last.policy)  # a longer run must not lose the shorter one's end
            self._checkpoint()
        if steps < state.budget and not state.reached:
            remove(self.folder.path / RESULT)
        self.folder.start_log(state.rows, self.options.tensorboard)
        self.task.notes += [f"Resuming at step {steps:,}.", *notes]
        yield from self._notes()

    def _train(self) -> Iterator[Report]:
        loop, state = self.loop, self.state
        self._checker = self._evaluator(compiled=True, in_training=True)
        while state.logged_steps < loop.budget and not state.reached:
            stride = max(1, min(loop.budget // _ROWS, _LONGEST_ROW))
            goal = min((state.logged_steps // stride + 1) * stride, loop.budget)
            steps, seconds = loop.steps, self._seconds()
            if steps < goal:
                loop.advance(goal)
            if self.configuration.compiled:
                self.task.accounts.add(loop.steps - steps)
            if self.options.seconds:
                self._fit_budget_to_time(self.options.seconds, steps, seconds)
            if loop.steps >= min(goal, loop.budget):
                self._log()
            mean_return = state.recent("return")
            yield Progress(loop.steps, self._seconds(), mean_return, dict(loop.phases), loop.budget)
            if self._checkpoints and self._checkpoints.due(loop):
                self._checkpoint()
        if state.reached:
            yield Note(f"Reached a mean return of {self._until:g} after {loop.steps:,} steps.")
        elif self._until is not None and loop.steps:
            yield Note(f"The budget ran out before a mean return of {self._until:g} was confirmed.")

    def _fit_budget_to_time(self, allowed: float, steps_before: int, seconds_before: float) -> None:
        """Set the budget to where the pace leads, so that schedules end with the time."""
        steps, seconds = self.loop.steps, self._seconds()
        pace = max((steps - steps_before) / (seconds - seconds_before) / 2, steps / seconds)
        self.state.budget = self.loop.budget = steps + max(int(pace * (allowed - seconds)), 0)

    def _log(self) -> None:
        """Test `until` if that is due, then take the row and the answer in as one change."""
        loop, state, until = self.loop, self.state, self._until
        now, reached, next_check = self._present(), False, state.next_check
        if until is not None and (
            self._checker.is_compiled or state.check_is_due(loop.steps, until)
        ):
            start = time.perf_counter()
            with self.task.accounts.spending("until"):
                reached, pause = confirms(
                    self._checker,
                    now.policy,
                    now.sampling,
                    until,
                    self.options.seed,
                    len(state.rows),
                )
            loop.phases["evaluation"] += time.perf_counter() - start
            next_check = loop.steps + pause
        with DeferredSignals():
            row = new_row(loop.steps, self._seconds(), loop.tally, loop.metrics)
            loop.close_row()
            state.rows.append(row)
            state.reached, state.next_check = reached, next_check
            state.nominate(now.policy, self.algorithm.candidates, self.algorithm.earliest_best)
            self._last = now
            if self.folder:
                self.folder.log(row)

    def _finish(self) -> Iterator[Report]:
        """Choose the policy to keep, and score it beside its yardsticks."""
        configuration, kept, verdict = self.configuration, self._last, None
        if configuration.live:
            yield Note("Scoring on fresh episodes…")
            evaluator = self._evaluator(compiled=False)
            chooser = self._checker if self._checker.is_compiled else evaluator
            kept = select(chooser, configuration, self.state, self._last)
            if kept.steps != self._last.steps:
                yield Note(f"The policy of step {kept.steps:,} scored above the last, and is kept.")
            final = chooser if self.task.compiled else evaluator
            verdict = yield from judge(final, configuration, self.state, kept)
        agent = self._save(kept, POLICY)
        agent.verdict = verdict
        if self.folder and self._checkpoints:
            self._save(self._last._replace(sampling=kept.sampling), LAST_POLICY)
            timing = {"steps": self.loop.steps, "seconds": self._seconds()}
            write_json(self.folder.path / RESULT, timing | (verdict.to_json() if verdict else {}))
            self._checkpoints.keep_only_latest()
        yield Finished(agent, verdict, self.loop.steps, self._seconds(), self.state.reached)

    def _notes(self) -> Iterator[Report]:
        while self.task.notes:
            yield Note(self.task.notes.pop(0))

    def _present(self) -> Kept:
        """Return the loop's policy, unless its numbers are no longer finite."""
        policy = self.loop.policy()
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(policy)):
            raise Diverged
        return Kept(policy, self.loop.steps, self.algorithm.deterministic is False)

    def _agent(self, kept: Kept) -> Agent:
        codec = self.configuration.codec
        agent = Agent(self.algorithm, codec, kept.policy, not kept.sampling, kept.steps)
        agent.folder = self.folder.path if self.folder else None
        return agent

    def _save(self, kept: Kept, name: str) -> Agent:
        agent = self._agent(kept)
        if self.folder:
            agent.write(self.folder.path / name)
            name_of = agent.codec.observations.field_at
            if name == POLICY and (picture := self.algorithm.draw(kept.policy, name_of)):
                write_beside(self.folder.path / DRAWING, picture.encode())
        return agent

    def _best_so_far(self, last: Kept) -> Kept:
        """Until the selection at the end, the best is judged by the training return."""
        peak = self.state.lost_peak
        return last._replace(policy=self.state.policies[str(peak)], steps=peak) if peak else last

    def _save_policies(self, last: Kept) -> None:
        if self.folder and not (self.folder.path / RESULT).exists():
            self._save(self._best_so_far(last), POLICY)
            self._save(last, LAST_POLICY)

    def _checkpoint(self) -> None:
        if self._checkpoints:
            with DeferredSignals():
                now, self.state.seconds = self._present(), self._seconds()
                self._checkpoints.save(self.loop, self.state)
                self._save_policies(now)

    def _rescue(self, failure: BaseException) -> None:
        """Hand over the agent of a run that is ending early, and save what is sound."""
        last = self._last
        with contextlib.suppress(Diverged, RuntimeError):
            last = last if isinstance(failure, Diverged) else self._present()
        failure.agent = self._agent(self._best_so_far(last))  # type: ignore[attr-defined]
        if self.folder is None:
            failure.add_note(f"This exception's `agent` is trained up to step {last.steps:,}.")
            return
        folder = self.folder.shown
        with contextlib.suppress(OSError, Diverged, RuntimeError):
            if isinstance(failure, Diverged):
                self._save_policies(last)
                failure.add_note(f"The policy is saved up to step {last.steps:,} in {folder}.")
            else:
                self._checkpoint()
                saved = f"The run is saved up to step {self.loop.steps:,}."
                failure.add_note(f"{saved} To go on: upside resume {shlex.quote(folder)}")

    def _seconds(self) -> float:
        return time.perf_counter() - self._started
