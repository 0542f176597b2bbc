"""A training run from start to verdict, as a generator of reports."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from upside.collect.acting import RandomPolicy
from upside.collect.compiled import CompiledCollector
from upside.collect.host import HostCollector
from upside.core.errors import Diverged, UpsideError, UsageError
from upside.core.options import Options
from upside.core.protocols import Algorithm, Env, Policy
from upside.core.reports import Evaluation, Finished, Note, Progress, Report, Started
from upside.envs.compiled.classic import stand_in
from upside.envs.source import resolve
from upside.envs.task import Task
from upside.networks.topology import GraphPolicy
from upside.run.agent import Agent, settings_to_json
from upside.run.backend import prepare_jax
from upside.run.evaluation import describe_environment
from upside.run.footprint import check_memory
from upside.run.history import History
from upside.run.judge import EPISODES, Judge, evaluation_seeds, play_rule
from upside.run.loop import CompiledLoop, HostLoop, Loop
from upside.run.presets import Choice, choose
from upside.run.selection import Selector
from upside.run.verdict import pass_verdict
from upside.store import trust
from upside.store.drawing import draw_network
from upside.store.files import write_json
from upside.store.folder import DRAWING, LAST_POLICY, POLICY, RESULT, RunFolder, summary_writer

_ROWS, _LONGEST_ROW = 100, 200_000  # rows of metrics in a run, and steps in a row
_JUDGING_LANES = 32
_SCORING_SECONDS = 15.0


def training(
    env: Any, algorithm: str | Algorithm[Any], changes: Mapping[str, Any], options: Options
) -> Generator[Report, None, None]:
    """Train, yielding reports. The last is `Finished`. Closing the generator ends the run."""
    folder = RunFolder(options.out) if options.out is not None else None
    if folder:
        folder.check_free()
    if options.tensorboard:
        if folder is None:
            raise UsageError("tensorboard needs a folder to write to: give out as well")
        summary_writer()
    source = resolve(env, options)
    choice = choose(algorithm, changes, source, options)
    prepare_jax()
    with Task(source, choice.algorithm, options, options.delay_rewards) as task:
        choice.algorithm.plan(task.codec.spec)  # refuses spaces that do not fit, before the probe
        task.codec = task.measure()
        if options.baseline:
            play_rule(task, options.baseline, evaluation_seeds(1))  # better to fail now than after
        trainer = Trainer(task, choice, options, folder)
        if folder:
            folder.create(trainer.description())
        yield from trainer.run()


class Trainer:
    def __init__(
        self, task: Task, choice: Choice, options: Options, folder: RunFolder | None
    ) -> None:
        self.task, self.options, self.folder = task, options, folder
        self.algorithm, self.budget, self.preset = choice
        spec = task.codec.spec
        if task.fixed_lanes not in (None, self.algorithm.plan(spec).lanes):
            self.algorithm = self.algorithm.with_lanes(task.fixed_lanes)
            task.notes.append(f"n_envs is {task.fixed_lanes}, as the environment fixes it.")
        self.lanes = self.algorithm.plan(spec).lanes
        self.compiled = self._compiled_env()
        self.workers = 0 if self.compiled else task.hire(self.lanes, self.budget)
        check_memory(self.algorithm, spec)
        self.history = History()
        self.sampling = self.algorithm.deterministic is False
        self._started = time.perf_counter()

    def _compiled_env(self) -> Env | None:
        source = self.task.source
        if not self.options.compiled or self.algorithm.spans_steps:
            return None
        return self.task.compiled or (None if source.customised else stand_in(source.id))

    def description(self) -> dict[str, Any]:
        environment = describe_environment(self.task.source, self.options)
        if environment["reference"]:
            trust.remember(environment)
        kept = ("seed", "until", "delay_rewards", "compiled", "eval_episodes", "tensorboard")
        return {
            "environment": environment,
            "algorithm": self.algorithm.name,
            "preset": self.preset,
            "settings": settings_to_json(self.algorithm),
            "options": {"steps": self.budget}
            | {name: getattr(self.options, name) for name in kept},
            "collector": "compiled" if self.compiled else "host",
        }

    def run(self) -> Iterator[Report]:
        task, options = self.task, self.options
        yield Started(
            task.source.name,
            self.algorithm.name,
            self.preset,
            self.budget,
            self._collector_in_words(),
            options.out,
        )
        self.loop = loop = self._open_loop()
        untrained = self._last_sound = loop.policy()
        # Checks during training get lanes of their own, so that they change nothing in it.
        training_lanes = loop.collector if isinstance(loop, HostLoop) else None
        lanes = self.lanes if training_lanes else _JUDGING_LANES
        self.judge = Judge(task, lanes, training_lanes if task.fixed_lanes else None)
        self.selector = Selector(self.judge, options.seed)
        with contextlib.closing(self.folder) if self.folder else contextlib.nullcontext():
            try:
                yield from self._train()
            except BaseException as failure:
                self._rescue(failure)
                raise
        self._save(self._last_sound, loop.steps)
        self.judge.collector = self.judge.collector or training_lanes
        yield from self._finish(untrained)

    def _finish(self, untrained: Policy) -> Iterator[Report]:
        """Choose the policy to keep, and score it beside its yardsticks."""
        task, options, loop, judge = self.task, self.options, self.loop, self.judge
        yield Note("Scoring on fresh episodes…")
        allowance = max(_SCORING_SECONDS, self._seconds() / 8)  # for each policy that is scored
        contenders = self.selector.candidates
        contenders[loop.steps] = self._last_sound
        length = self.history.recent("length") or task.codec.spec.limit
        best = self.selector.best(self.sampling, length, task.cost.wall)
        if best != loop.steps:
            yield Note(f"The policy of step {best:,} scored above the last one, and is kept.")
            self._save(self._last_sound, loop.steps, LAST_POLICY)
        result = self._score(contenders[best], math.inf if options.eval_episodes else allowance)
        agent = self._save(contenders[best], best)

        seeds = evaluation_seeds(len(result.returns))
        yardsticks = {
            "random": judge.play_within(allowance, RandomPolicy(task.codec.spec), seeds, True),
            "untrained": judge.play_within(allowance, untrained, seeds, self.sampling),
        }
        if options.baseline:
            try:
                yardsticks["baseline"] = play_rule(task, options.baseline, seeds)
            except UpsideError as error:  # no reason to lose the agent
                yield Note(f"The baseline has no score: {error}")
        agent.verdict = pass_verdict(
            result, yardsticks, self.history.rows, self.algorithm, task.codec
        )
        if self.folder:
            timing = {"steps": loop.steps, "seconds": self._seconds()}
            write_json(self.folder.path / RESULT, timing | agent.verdict.to_json())
        yield Finished(agent, agent.verdict, loop.steps, self._seconds())

    def _collector_in_words(self) -> str:
        if self.compiled is None:
            processes = f"{self.workers + 1} processes" if self.workers else "one process"
            return f"{self.lanes} lane{'s' * (self.lanes > 1)} in {processes}"
        if self.task.compiled is None:
            return "a compiled copy, scored on Gymnasium's own"
        return "compiled"

    def _open_loop(self) -> Loop:
        task, seed, algorithm = self.task, self.options.seed, self.algorithm.within(self.budget)
        if self.compiled:
            return CompiledLoop(
                algorithm, CompiledCollector(self.compiled, task.codec), seed, self.budget
            )
        collector = HostCollector(task.lanes(self.lanes), task.codec.spec)
        return HostLoop(algorithm, collector, seed, self.budget)

    def _train(self) -> Iterator[Report]:
        loop, until = self.loop, self.options.until
        stride = max(1, min(self.budget // _ROWS, _LONGEST_ROW))
        while loop.steps < self.budget:
            while self.task.notes:
                yield Note(self.task.notes.pop(0))
            goal = min((loop.steps // stride + 1) * stride, self.budget)
            loop.advance(goal)
            if loop.steps >= goal:
                self._log()
            yield Progress(
                loop.steps, self._seconds(), self.history.recent("return"), dict(loop.phases)
            )
            if until is not None and loop.steps >= max(goal, self.selector.next_check):
                start = time.perf_counter()
                reached = self.selector.confirms(self._last_sound, self.sampling, until, loop.steps)
                loop.phases["evaluation"] += time.perf_counter() - start
                if reached:
                    yield Note(f"Reached a mean return of {until:g} after {loop.steps:,} steps.")
                    self.selector.candidates.clear()
                    return
        if until is not None:
            yield Note(f"The budget ran out before a mean return of {until:g} was confirmed.")

    def _log(self) -> None:
        loop, policy = self.loop, self._sound_policy()
        row = self.history.add(loop.steps, self._seconds(), loop.take_tally(), loop.metrics)
        self._last_sound = policy
        self.selector.nominate(policy, loop.steps, self.budget, self.algorithm.candidates)
        if self.folder:
            self.folder.log(row, self.options.tensorboard)

    def _score(self, policy: Policy, allowance: float) -> Evaluation:
        seeds = evaluation_seeds(self.options.eval_episodes or EPISODES)
        result = self.judge.play_within(allowance, policy, seeds, self.sampling)
        # Where the observation hides something, always taking the likeliest action can get stuck.
        in_training = self.history.recent("return")
        suspect = in_training is not None and result.interval[1] < in_training
        if self.algorithm.deterministic is None and suspect:
            self.sampling = self.selector.sampling_is_better(policy, len(result.returns))
            if self.sampling:
                return self.judge.play_within(allowance, policy, seeds, True)
        return result

    def _sound_policy(self) -> Policy:
        policy = self.loop.policy()
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(policy)):
            raise Diverged
        return policy

    def _save(self, policy: Policy, steps: int, name: str = POLICY) -> Agent:
        agent = Agent(self.algorithm, self.task.codec, policy, not self.sampling, steps)
        if self.folder:
            agent.write(self.folder.path / name)
            agent.folder = self.folder.path
            if isinstance(policy, GraphPolicy):
                (self.folder.path / DRAWING).write_text(draw_network(policy, agent.codec), "utf-8")
        return agent

    def _rescue(self, failure: BaseException) -> None:
        """Keep the last good policy of a run that is ending early."""
        if self.folder is None:
            return
        try:
            policy, steps = self._sound_policy(), self.loop.steps
        except Exception:
            rows = self.history.rows
            policy, steps = self._last_sound, int(rows[-1]["steps"]) if rows else 0
        with contextlib.suppress(OSError):
            self._save(policy, steps)
            failure.add_note(f"The policy is saved up to step {steps:,} in {self.options.out}.")

    def _seconds(self) -> float:
        return time.perf_counter() - self._started
