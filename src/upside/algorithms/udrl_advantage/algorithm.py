"""Upside-down RL with a baseline. Related to Kumar et al. 2019, arXiv 1912.13465.

Each step is labelled with its advantage: for the return, and for meeting the episode's command.
A behaviour function B(observation, command, advantage) → action is fitted to those steps by
supervised learning, and then asked for a positive advantage. Iterations take turns: in some it
maximises the return, and in the others it practises made-up commands.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from upside.algorithms.udrl_advantage.behaviour import AdvantagePolicy, head_outputs
from upside.algorithms.udrl_advantage.commands import CommandState, signed_share
from upside.algorithms.udrl_advantage.late_rewards import LateRewards
from upside.core.commands import metric_name
from upside.core.experience import Clock, TimeStep, Trajectory
from upside.core.protocols import CANDIDATES, Episodic, Imitator, Metrics
from upside.core.settings import setting
from upside.core.spec import Spec
from upside.core.stored import stored
from upside.maths.batches import Rows
from upside.maths.distributions import Distribution
from upside.maths.moments import Moments
from upside.maths.optimiser import Optimiser
from upside.maths.returns import generalised_advantage, so_far
from upside.maths.schedules import scheduled
from upside.networks.actor_critic import Critic
from upside.networks.encoder import Encoder
from upside.networks.layers import MLP, Initialiser, refilled, replace

_ROUNDS = 16  # of labelling logs and fitting to them, for the two heads in turn
_AMBITION_IN_LOGS = 0.25  # a share; more would trade the command for a higher return
_ADVANTAGES_REMEMBERED = 1_000
_KL_BATCH = 512


@stored("encoder", "head", "critic")
class HeadNetworks(NamedTuple):
    """All that is optimised while one head is fitted."""

    encoder: Encoder
    head: MLP
    critic: Critic  # expects the return, and the reward for meeting the command


@stored("critic", "advantages", opt_state="optimiser")
class HeadLearner(NamedTuple):
    """What it takes to train one head."""

    critic: Critic
    opt_state: optax.OptState
    advantages: tuple[Moments, ...]


@stored("behaviour", "late", "scores", learners="tutors", practice_owed="owed")
class AdvantageState(NamedTuple):
    behaviour: AdvantagePolicy
    learners: tuple[HeadLearner, HeadLearner]
    late: LateRewards
    practice_owed: Array  # steps
    scores: Metrics  # the latest mean return without a command, and the latest miss with one


class LabelledSteps(NamedTuple):
    time_step: TimeStep
    command: CommandState
    action: Array
    advice: Array
    advantage: Array
    returns: Array  # the critic's targets


def _pick(second: Array, pair: tuple[Any, Any]) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(second, b, a), *pair)


def _put(second: Array, pair: tuple[Any, Any], new: Any) -> tuple[Any, Any]:
    return _pick(second, (new, pair[0])), _pick(second, (pair[1], new))


def _with_time(features: Array, time_step: TimeStep, spec: Spec) -> Array:
    time = signed_share(time_step.elapsed[..., None], spec.limit)
    return jnp.concatenate([features, time], axis=-1)


def _predict(
    networks: HeadNetworks, behaviour: AdvantagePolicy, batch: LabelledSteps, advantage: Any
) -> tuple[Distribution, Array]:
    """Return one head's distribution of actions under this advantage, and the features."""
    features = behaviour.features(networks.encoder(batch.time_step), batch.time_step, batch.command)
    weight = behaviour.command_range.advice_weight(batch.command)
    f, g = head_outputs(networks.head, features, batch.advice, weight)
    actions = behaviour.distribution(f + advantage * g, batch.time_step.mask, behaviour.log_std)
    return actions, features


@dataclass(frozen=True, kw_only=True)
class AdvantageUDRL(Imitator[AdvantageState], Episodic[AdvantageState]):
    """Upside-down RL that asks for better than expected. It learns fast, and takes commands."""

    name = "udrl-advantage"
    default_steps = 1_000_000
    earliest_best = 0.7  # an earlier policy may score as well, but follows commands less well

    commands: tuple[str, ...] = setting(
        (), "Info metrics to command too: name (its last value), name/sum or name/mean."
    )
    candidates: int = setting(12, CANDIDATES, least=0, most=100)
    practice: float = setting(
        0.5, "Share of the steps spent on made-up commands.", least=0, most=0.95
    )
    best_steps: int | None = setting(
        None, "Steps that are enough to learn its best. A longer run practises more.", least=1
    )
    ambition: float = setting(2.0, "Standard deviations above expected that it asks for.", least=0)
    target_kl: float = setting(0.06, "It asks for less if behaviour would move further.", above=0)
    n_envs: int = setting(24, "Copies of the environment that run side by side.", least=1)
    n_episodes: int = setting(24, "Episodes played in each iteration.", least=1)
    n_epochs: int = setting(8, "Times that each step is learned from, on average.", least=1)
    batch_size: int = setting(256, "Steps in a minibatch.", least=1)
    learning_rate: float = setting(1e-3, "Adam's step size.", above=0)
    lr_schedule: Literal["linear", "constant"] = setting(
        "linear", "Whether it falls to zero, and target_kl to a tenth."
    )
    gamma: float = setting(0.99, "Discount.", least=0, most=1)
    late_gamma: float = setting(0.997, "The same, where all rewards come last.", least=0, most=1)
    gae_lambda: float = setting(
        0.95, "From trusting the critic, 0, to the rewards, 1.", least=0, most=1
    )
    late_lambda: float = setting(0.97, "The same, where all rewards come last.", least=0, most=1)
    ent_coef: float = setting(0.008, "Weight of the entropy bonus.", least=0)
    log_std_init: float = setting(-0.5, "Log of the starting spread of continuous actions.")
    log_std_final: float = setting(-1.5, "The same at the end of the run.")

    @property
    def info_metrics(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(metric_name, self.commands)))

    @property
    def optimiser(self) -> Optimiser:
        return Optimiser.named("adam", max_norm=2.0)

    def init(self, spec: Spec, key: Array) -> AdvantageState:
        draw, zero = Initialiser(key), jnp.zeros(())
        behaviour = AdvantagePolicy(self, spec, self.log_std_final, draw)
        critic = Critic(self, behaviour.size + 1, draw, 2)
        opt_state = self.optimiser.init(HeadNetworks(behaviour.encoder, behaviour.heads[0], critic))
        learner = HeadLearner(critic, opt_state, (Moments.empty(),) * 2)
        scores = {"return": zero, "miss": zero}
        return AdvantageState(behaviour, (learner, learner), LateRewards.empty(spec), zero, scores)

    def policy(self, state: AdvantageState) -> AdvantagePolicy:
        return state.behaviour

    def behaviour(self, state: AdvantageState, clock: Clock) -> AdvantagePolicy:
        log_std = self.log_std_final + (self.log_std_init - self.log_std_final) * clock.remaining
        practising = state.practice_owed > 0
        return replace(state.behaviour, practising=practising, log_std=jnp.float32(log_std))

    def learn(
        self, state: AdvantageState, episodes: Trajectory, clock: Clock, key: Array
    ) -> tuple[AdvantageState, Metrics]:
        practising, steps = state.practice_owed > 0, episodes.valid.sum()
        state, episodes = self.observe(state, episodes, ~practising, tail=0.25)
        updates = (steps * self.n_epochs + self.batch_size - 1) // self.batch_size
        state, metrics = self.fit(state, episodes, practising, updates, clock, key)

        returns = jnp.where(episodes.valid, episodes.next_time_step.reward, 0).sum(0)
        commands = CommandState.of(episodes.carry[0])
        asked = commands.given[:, 0]
        miss = (abs(commands.desired[:, 0] - returns) * asked).sum() / asked.sum().clip(1)
        scores = {
            "return": jnp.where(practising, state.scores["return"], returns.mean()),
            "miss": jnp.where(practising, miss, state.scores["miss"]),
        }
        spare = 1 - self.best_steps / clock.budget if self.best_steps and self.practice else 0
        practice = jnp.where(state.late.late, self.practice, jnp.clip(spare, self.practice, 0.95))
        return state._replace(
            behaviour=state.behaviour.calibrated(commands, returns),
            practice_owed=state.practice_owed + steps * (practice - practising),
            scores=scores,
        ), metrics | scores

    def observe(
        self, state: AdvantageState, steps: Trajectory, uncommanded: Array, tail: float
    ) -> tuple[AdvantageState, Trajectory]:
        """Update the statistics, and return the steps with any late rewards handed back."""
        behaviour, results = state.behaviour, CommandState.of(steps.carry).outcome(steps)
        lengths = steps.next_time_step.elapsed * (steps.ends & steps.valid & uncommanded)
        behaviour = replace(
            behaviour,
            encoder=behaviour.encoder.observe(steps.time_step, steps.valid & uncommanded),
            command_range=behaviour.command_range.widened(results, lengths, tail),
        )
        late, rewards = state.late.redistribute(steps, behaviour.spec)
        return state._replace(behaviour=behaviour, late=late), steps._replace(reward=rewards)

    def fit(
        self,
        state: AdvantageState,
        steps: Trajectory,
        commanded: Array,
        updates: Array | int,
        clock: Clock,
        key: Array,
        logged: bool = False,
    ) -> tuple[AdvantageState, Metrics]:
        """Label the steps, fit one head to them, and set the advantage that it asks for next."""
        behaviour = self.behaviour(state, clock)
        rows, seed = Rows.of(steps.valid), jax.random.bits(key)
        learner, labelled = self.label(state, _pick(commanded, state.learners), steps, rows, logged)
        rate = scheduled(self.learning_rate * (1 + logged), self.lr_schedule, clock)

        def update(i: Array, carry: tuple[HeadNetworks, optax.OptState, Metrics]) -> tuple:
            networks, opt_state, _ = carry
            batch = rows.draw(labelled, seed, i, self.batch_size)
            gradient, metrics = jax.grad(self.loss, has_aux=True)(networks, behaviour, batch)
            return *self.optimiser.step(networks, gradient, opt_state, rate), metrics

        networks = HeadNetworks(
            behaviour.encoder, _pick(commanded, behaviour.heads), learner.critic
        )
        start = networks, learner.opt_state, dict.fromkeys(("loss", "value_loss", "entropy"), 0.0)
        networks, opt_state, metrics = jax.lax.fori_loop(0, updates, update, start)

        if logged:
            ambition = jnp.where(commanded, _AMBITION_IN_LOGS, 1) * self.ambition
        else:
            batch = rows.draw(labelled, seed + 1, jnp.zeros((), int), _KL_BATCH)
            ambition = self.ambition_within_kl(networks, behaviour, batch, clock)
        fitted = replace(
            state.behaviour,
            encoder=networks.encoder,
            heads=_put(commanded, behaviour.heads, networks.head),
            ambition=behaviour.ambition.at[commanded.astype(int)].set(ambition),
        )
        learner = HeadLearner(networks.critic, opt_state, learner.advantages)
        learners = _put(commanded, state.learners, learner)
        return state._replace(behaviour=fitted, learners=learners), metrics

    def label(
        self,
        state: AdvantageState,
        learner: HeadLearner,
        steps: Trajectory,
        rows: Rows,
        logged: bool,
    ) -> tuple[HeadLearner, LabelledSteps]:
        """Give each step one advantage: the weighted sum of its two, each standardised."""
        command = CommandState.of(steps.carry).after(steps.time_step)
        advantages, values, advice = self.advantages(state, learner.critic, steps, command, rows)
        moments, label = [], jnp.zeros(())
        for kind, past in enumerate(learner.advantages):
            advantage, weight = advantages[..., kind], command.reward_weights[..., kind]
            latest = Moments.of(advantage, steps.valid & (weight > 0))
            moments.append(past.merge(latest, _ADVANTAGES_REMEMBERED))
            if logged:  # a command made up in hindsight is always met
                weight = (weight > 0) * (kind == 0)
            label += weight * moments[-1].standardise(advantage).clip(-3, 3)
        returns = advantages + values
        critic = learner.critic.observe(returns, steps.valid)
        labelled = LabelledSteps(steps.time_step, command, steps.action, advice, label, returns)
        return HeadLearner(critic, learner.opt_state, tuple(moments)), labelled

    def advantages(
        self,
        state: AdvantageState,
        critic: Critic,
        steps: Trajectory,
        command: CommandState,
        rows: Rows,
    ) -> tuple[Array, Array, Array]:
        """Return GAE and V, for the return and for meeting the command, and the advice."""
        behaviour, late, over = state.behaviour, state.late.late, steps.ends

        def evaluate(seen: tuple[TimeStep, CommandState]) -> Array:
            features, advice, _ = behaviour.forward(*seen)
            values = critic(_with_time(features, seen[0], behaviour.spec))
            return jnp.concatenate([values, advice], axis=-1)

        next_command = command.after(steps.next_time_step)
        values, advice = jnp.split(rows.map(evaluate, (steps.time_step, command)), [2], axis=-1)
        cut = Rows.of(steps.truncated & steps.valid)
        cut_values = cut.map(evaluate, (steps.next_time_step, next_command), chunk=16)[..., :2]
        next_values = jnp.where(over[..., None], cut_values, jnp.roll(values, -1, axis=0))

        reward, due = behaviour.command_range.reward(next_command, steps.next_time_step, over)
        # Shaping by the miss that the expected return implies leaves the critic less to learn.
        potential = behaviour.command_range.potential
        ahead = potential(next_command, next_values[..., 0])
        reward += jnp.where(due, 0, ahead) - potential(command, values[..., 0])

        whole = command.given[..., 0] > 0  # a desired return is neither discounted nor continued
        gamma = jnp.where(whole, 1, jnp.where(late, self.late_gamma, self.gamma))
        advantages = generalised_advantage(
            jnp.where(steps.valid[..., None], jnp.stack([steps.reward, reward], axis=-1), 0),
            values,
            next_values,
            jnp.stack([steps.terminated | (whole & over), due], axis=-1),
            over[..., None],
            jnp.stack([gamma, jnp.ones(whole.shape)], axis=-1),
            jnp.where(late, self.late_lambda, self.gae_lambda),
        )
        return advantages, values, advice

    def loss(
        self, networks: HeadNetworks, behaviour: AdvantagePolicy, batch: LabelledSteps
    ) -> tuple[Array, Metrics]:
        """Return −log B(action | observation, command, advantage), plus value and entropy terms."""
        actions, features = _predict(networks, behaviour, batch, batch.advantage[:, None])
        features = _with_time(features, batch.time_step, behaviour.spec)
        value_loss = networks.critic.squared_error(features, batch.returns).mean()
        loss, entropy = -actions.log_prob(batch.action).mean(), actions.entropy().mean()
        metrics = {"loss": loss, "value_loss": value_loss, "entropy": entropy}
        return loss + value_loss - self.ent_coef * entropy, metrics

    def ambition_within_kl(
        self, networks: HeadNetworks, behaviour: AdvantagePolicy, batch: LabelledSteps, clock: Clock
    ) -> Array:
        """Return the most that may be asked for. The KL divergence grows with its square."""
        at_zero, at_one = (_predict(networks, behaviour, batch, label)[0] for label in (0.0, 1.0))
        allowed = 0.1 * self.target_kl + scheduled(0.9 * self.target_kl, self.lr_schedule, clock)
        return jnp.sqrt(allowed / abs(at_zero.kl_divergence(at_one).mean())).clip(max=self.ambition)

    def warm_start(
        self, state: AdvantageState, policy: AdvantagePolicy, trained: AdvantageState | None
    ) -> AdvantageState:
        first, second = (
            refilled(ours, theirs._replace(opt_state=ours.opt_state))
            for ours, theirs in zip(state.learners, (trained or state).learners, strict=True)
        )
        # The empty command holds this task's time limit, and the spread is one of these settings.
        own = {"command": state.behaviour.command, "log_std": state.behaviour.log_std}
        behaviour = replace(refilled(state.behaviour, policy), **own)
        return state._replace(behaviour=behaviour, learners=(first, second))

    def imitate(
        self, state: AdvantageState, logs: Trajectory, key: Array
    ) -> tuple[AdvantageState, Metrics]:
        """Fit one head to the logs as they are, and the other as if they had been commanded."""
        spec, before, first = state.behaviour.spec, logs.time_step, state.behaviour.command
        blank = CommandState.of(jnp.broadcast_to(first, (*logs.valid.shape, len(first))))
        obtained = so_far(before.reward, before.elapsed == 0) - before.reward
        uncommanded = blank._replace(obtained=obtained[..., None])
        logs = logs._replace(carry=uncommanded.carry)
        state, logs = self.observe(state, logs, jnp.array(True), tail=0.01)
        updates = -(-self.log_updates(len(logs.valid), self.batch_size) // (_ROUNDS // 2))

        def one_round(state: AdvantageState, number: Array) -> tuple[AdvantageState, Metrics]:
            commanded, round_key = number % 2 == 1, jax.random.fold_in(key, number)
            met = uncommanded.in_hindsight(logs, jax.random.bits(round_key) + 2, spec.limit)
            steps = logs._replace(carry=jnp.where(commanded, met.carry, logs.carry))
            clock = Clock(_ROUNDS, low=number // 2 * 2)
            return self.fit(state, steps, commanded, updates, clock, round_key, logged=True)

        state, metrics = jax.lax.scan(one_round, state, jnp.arange(_ROUNDS))
        return state, jax.tree.map(lambda series: series[-1], metrics)
