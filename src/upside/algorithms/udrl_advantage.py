"""Upside-down RL with a baseline. Related to Kumar et al. 2019, arXiv 1912.13465.

Each step is labelled with how much better than expected it turned out: for the return, and for
meeting the episode's order. A behaviour function B(observation, order, labels) → action is fitted
to those steps by supervised learning, and then asked for steps that are better than expected.
Iterations take turns: in some it does its best, and in the others it practises made-up orders.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from upside.core.commands import metric_name
from upside.core.experience import Clock, TimeStep, Trajectory
from upside.core.protocols import CANDIDATES, Episodic, Imitator, Metrics
from upside.core.settings import setting
from upside.core.spec import Spec
from upside.maths.batches import Rows
from upside.maths.descent import Descent, scheduled
from upside.maths.late_rewards import LateRewards
from upside.maths.moments import Moments
from upside.maths.returns import generalised_advantage, so_far
from upside.networks.actor_critic import Critic
from upside.networks.behaviour import Behaviour, outputs
from upside.networks.encoder import Encoder
from upside.networks.layers import MLP, Initialiser, refilled, replace
from upside.networks.orders import Order

_DESCENT = Descent("adam", max_norm=2.0)
_ROUNDS = 16  # of labelling logs and fitting to them, for the two heads in turn
_THRIFT_IN_LOGS = 0.25  # of the ambition: more would trade the order for a higher return
_ADVANTAGES_REMEMBERED = 1_000


class Weights(NamedTuple):
    encoder: Encoder
    head: MLP
    critic: Critic  # expects the return, and the reward for meeting the order


class Tutor(NamedTuple):
    """What it takes to train one head."""

    critic: Critic
    optimiser: optax.OptState
    advantages: tuple[Moments, ...]


class Example(NamedTuple):
    time_step: TimeStep
    order: Order
    action: Array
    advice: Array
    advantage: Array
    targets: Array  # for the critic


class State(NamedTuple):
    behaviour: Behaviour
    tutors: tuple[Tutor, Tutor]
    late: LateRewards
    owed: Array  # steps of practice
    scores: Metrics  # the latest mean return without an order, and the latest miss with one


def _pick(second: Array, pair: tuple[Any, Any]) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(second, b, a), *pair)


def _put(second: Array, pair: tuple[Any, Any], new: Any) -> tuple[Any, Any]:
    return _pick(second, (new, pair[0])), _pick(second, (pair[1], new))


def _with_time(features: Array, time_step: TimeStep, spec: Spec) -> Array:
    return jnp.concatenate([features, 2 * time_step.elapsed[..., None] / spec.limit - 1], axis=-1)


@dataclass(frozen=True, kw_only=True)
class AdvantageUDRL(Imitator[State], Episodic[State]):
    """Upside-down RL that asks for better than expected. It learns fast, and takes orders."""

    name = "udrl-advantage"
    default_steps = 1_000_000
    earliest_best = 0.7  # an earlier policy may score as well, but obeys less well

    commands: tuple[str, ...] = setting(
        (), "Numbers in info that can be ordered too: name (its last value), name/sum or name/mean."
    )
    candidates: int = setting(12, CANDIDATES, least=0, most=100)
    practice: float = setting(
        0.5, "Share of the steps spent on made-up orders.", least=0, most=0.95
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

    def init(self, spec: Spec, key: Array) -> State:
        draw = Initialiser(key)
        behaviour = Behaviour(self, spec, self.log_std_final, draw)
        critic = Critic(self, behaviour.size + 1, draw, 2)
        optimiser = _DESCENT.init(Weights(behaviour.encoder, behaviour.heads[0], critic))
        tutor, zero = Tutor(critic, optimiser, (Moments.empty(),) * 2), jnp.zeros(())
        scores = {"return": zero, "miss": zero}
        return State(behaviour, (tutor, tutor), LateRewards.empty(spec), zero, scores)

    def warm_start(self, state: State, policy: Behaviour, trained: State | None) -> State:
        tutors = (
            refilled(ours, theirs._replace(optimiser=ours.optimiser))
            for ours, theirs in zip(state.tutors, (trained or state).tutors, strict=True)
        )
        behaviour = refilled(state.behaviour, policy)
        return state._replace(behaviour=behaviour, tutors=(next(tutors), next(tutors)))

    def policy(self, state: State) -> Behaviour:
        return state.behaviour

    def log_std(self, clock: Clock) -> Array:
        return self.log_std_final + (self.log_std_init - self.log_std_final) * clock.remaining

    def behaviour(self, state: State, clock: Clock) -> Behaviour:
        log_std = jnp.float32(self.log_std(clock))
        return replace(state.behaviour, practising=state.owed > 0, log_std=log_std)

    def label(
        self, state: State, tutor: Tutor, steps: Trajectory, rows: Rows, logged: bool
    ) -> tuple[Tutor, Example]:
        """Work out the advantages of each step, in units of their recent spread."""
        behaviour, late = state.behaviour, state.late.late

        def appraise(seen: tuple[TimeStep, Order]) -> Array:
            features, advice, _ = behaviour.consider(*seen)
            values = tutor.critic(_with_time(features, seen[0], behaviour.spec))
            return jnp.concatenate([values, advice], axis=-1)

        order, over = Order.of(steps.carry).after(steps.time_step), steps.ends
        next_order = order.after(steps.next_time_step)
        values, advice = jnp.split(rows.map(appraise, (steps.time_step, order)), [2], axis=-1)
        cut = Rows.of(steps.truncated & steps.valid)
        beyond = cut.map(appraise, (steps.next_time_step, next_order), chunk=16)[..., :2]
        next_values = jnp.where(over[..., None], beyond, jnp.roll(values, -1, axis=0))
        obedience, due = behaviour.repertoire.settle(next_order, steps.next_time_step, over)
        # Shaping by the miss that the expected return implies leaves the critic less to learn.
        outlook = behaviour.repertoire.outlook
        ahead = outlook(next_order, next_values[..., 0])
        obedience += jnp.where(due, 0, ahead) - outlook(order, values[..., 0])
        whole = order.given[..., 0] > 0  # an ordered return is neither discounted nor continued
        gamma = jnp.where(whole, 1, jnp.where(late, self.late_gamma, self.gamma))
        advantages = generalised_advantage(
            jnp.where(steps.valid[..., None], jnp.stack([steps.reward, obedience], axis=-1), 0),
            values,
            next_values,
            jnp.stack([steps.terminated | (whole & over), due], axis=-1),
            over[..., None],
            jnp.stack([gamma, jnp.ones(whole.shape)], axis=-1),
            jnp.where(late, self.late_lambda, self.gae_lambda),
        )
        spreads, advantage = [], jnp.zeros(())
        for kind, past in enumerate(tutor.advantages):
            own, concern = advantages[..., kind], order.concerns[..., kind]
            spreads.append(
                past.merge(Moments.of(own, steps.valid & (concern > 0)), _ADVANTAGES_REMEMBERED)
            )
            if logged:  # an order made up in hindsight is always met
                concern = (concern > 0) * (kind == 0)
            advantage += concern * spreads[-1].standardise(own).clip(-3, 3)
        targets = advantages + values
        tutor = Tutor(tutor.critic.observe(targets, steps.valid), tutor.optimiser, tuple(spreads))
        return tutor, Example(steps.time_step, order, steps.action, advice, advantage, targets)

    def fit(
        self,
        state: State,
        steps: Trajectory,
        obeying: Array,
        updates: Array | int,
        clock: Clock,
        key: Array,
        logged: bool = False,
    ) -> tuple[State, Metrics]:
        """Label the steps, fit one head to them, and settle how much it asks for next."""
        behaviour, rows, seed = state.behaviour, Rows.of(steps.valid), jax.random.bits(key)
        tutor, examples = self.label(state, _pick(obeying, state.tutors), steps, rows, logged)
        rate = scheduled(self.learning_rate * (1 + logged), self.lr_schedule, clock)

        def predict(weights: Weights, batch: Example, label: Array | float) -> tuple[Any, Array]:
            features = behaviour.features(
                weights.encoder(batch.time_step), batch.time_step, batch.order
            )
            usual, slope = outputs(
                weights.head, features, batch.advice, behaviour.repertoire.keenness(batch.order)
            )
            return behaviour.distribution(
                usual + label * slope, batch.time_step.mask, self.log_std(clock)
            ), features

        def loss(weights: Weights, batch: Example) -> tuple[Array, Metrics]:
            """Return −log B(action | observation, order, advantage), plus the critic's error."""
            actions, features = predict(weights, batch, batch.advantage[:, None])
            errors = weights.critic.error(
                _with_time(features, batch.time_step, behaviour.spec), batch.targets
            )
            surprise, entropy = -actions.log_prob(batch.action).mean(), actions.entropy().mean()
            metrics = {"loss": surprise, "value_loss": errors.mean(), "entropy": entropy}
            return surprise + errors.mean() - self.ent_coef * entropy, metrics

        def update(i: Array, carry: tuple[Weights, optax.OptState, Metrics]) -> tuple:
            batch = rows.draw(examples, seed, i, self.batch_size)
            gradient, metrics = jax.grad(loss, has_aux=True)(carry[0], batch)
            return *_DESCENT.step(carry[0], gradient, carry[1], rate), metrics

        weights = Weights(behaviour.encoder, _pick(obeying, behaviour.heads), tutor.critic)
        start = weights, tutor.optimiser, dict.fromkeys(("loss", "value_loss", "entropy"), 0.0)
        weights, optimiser, metrics = jax.lax.fori_loop(0, updates, update, start)

        if logged:
            ambition = jnp.where(obeying, _THRIFT_IN_LOGS, 1) * self.ambition
        else:  # the divergence grows with the square of what is asked for
            batch = rows.draw(examples, seed + 1, jnp.zeros((), int), 512)
            usual, eager = (predict(weights, batch, label)[0] for label in (0.0, 1.0))
            allowed = 0.1 * self.target_kl + scheduled(
                0.9 * self.target_kl, self.lr_schedule, clock
            )
            ambition = jnp.sqrt(allowed / abs(usual.divergence(eager).mean())).clip(
                max=self.ambition
            )
        behaviour = replace(
            behaviour,
            encoder=weights.encoder,
            heads=_put(obeying, behaviour.heads, weights.head),
            ambition=behaviour.ambition.at[obeying.astype(int)].set(ambition),
        )
        tutors = _put(obeying, state.tutors, Tutor(weights.critic, optimiser, tutor.advantages))
        return state._replace(behaviour=behaviour, tutors=tutors), metrics

    def observe(
        self, state: State, steps: Trajectory, unordered: Array, tail: float
    ) -> tuple[State, Trajectory]:
        """Update the statistics, and return the steps with any late rewards handed back."""
        behaviour, trainer_state = state.behaviour, Order.of(steps.carry).after(steps.time_step)
        results = trainer_state.after(steps.next_time_step).trainer_state(steps.next_time_step)
        lengths = steps.next_time_step.elapsed * (steps.ends & steps.valid & unordered)
        behaviour = replace(
            behaviour,
            encoder=behaviour.encoder.observe(steps.time_step, steps.valid & unordered),
            repertoire=behaviour.repertoire.widened(results, lengths, tail),
        )
        late, rewards = state.late.redistribute(steps, behaviour.spec)
        return state._replace(behaviour=behaviour, late=late), steps._replace(reward=rewards)

    def learn(
        self, state: State, episodes: Trajectory, clock: Clock, key: Array
    ) -> tuple[State, Metrics]:
        obeying, steps = state.owed > 0, episodes.valid.sum()
        state, episodes = self.observe(state, episodes, ~obeying, tail=0.25)
        updates = (steps * self.n_epochs + self.batch_size - 1) // self.batch_size
        state, metrics = self.fit(state, episodes, obeying, updates, clock, key)

        returns = jnp.where(episodes.valid, episodes.next_time_step.reward, 0).sum(0)
        order = Order.of(episodes.carry[0])
        misses = abs(order.desired[:, 0] - returns) * order.given[:, 0]
        scores = {
            "return": jnp.where(obeying, state.scores["return"], returns.mean()),
            "miss": jnp.where(
                obeying, misses.sum() / order.given[:, 0].sum().clip(1), state.scores["miss"]
            ),
        }
        spare = 1 - self.best_steps / clock.budget if self.best_steps and self.practice else 0
        practice = jnp.where(state.late.late, self.practice, jnp.clip(spare, self.practice, 0.95))
        owed = state.owed + steps * (practice - obeying)
        behaviour = state.behaviour.calibrated(order, returns)
        return state._replace(behaviour=behaviour, owed=owed, scores=scores), metrics | scores

    def imitate(self, state: State, logs: Trajectory, key: Array) -> tuple[State, Metrics]:
        """Fit one head to the logs as they are, and the other as if they had been ordered."""
        spec, before = state.behaviour.spec, logs.time_step
        blank = jnp.broadcast_to(
            state.behaviour.order, (*logs.valid.shape, len(state.behaviour.order))
        )
        obtained = so_far(before.reward, before.elapsed == 0) - before.reward
        unordered = Order.of(blank)._replace(obtained=obtained[..., None])
        state, logs = self.observe(
            state, logs._replace(carry=unordered.carry), jnp.array(True), tail=0.01
        )
        updates = -(-self.log_updates(len(logs.valid), self.batch_size) // (_ROUNDS // 2))

        def one_round(state: State, number: Array) -> tuple[State, Metrics]:
            obeying, round_key = number % 2 == 1, jax.random.fold_in(key, number)
            met = unordered.in_hindsight(logs, jax.random.bits(round_key) + 2, spec.limit)
            steps = logs._replace(carry=jnp.where(obeying, met.carry, logs.carry))
            clock = Clock(_ROUNDS, low=number // 2 * 2)
            return self.fit(state, steps, obeying, updates, clock, round_key, logged=True)

        state, metrics = jax.lax.scan(one_round, state, jnp.arange(_ROUNDS))
        return state, jax.tree.map(lambda series: series[-1], metrics)
