"""Weight-agnostic neural networks. Gaier and Ha 2019, arXiv 1906.04358.

The budget is spent in three stages: search for graphs that work whatever one weight all their
connections share; choose the best graph and shared weight; and, if asked, tune each weight.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from upside.algorithms.wann.drawing import draw_network
from upside.algorithms.wann.graphs import Genome, GraphPolicy
from upside.core.errors import UsageError
from upside.core.experience import Clock, Results, Scores
from upside.core.protocols import Algorithm, Metrics
from upside.core.settings import setting
from upside.core.spec import Spec
from upside.core.stored import stored
from upside.maths.batches import take
from upside.maths.evolution import Strategy, pareto_fronts
from upside.maths.optimiser import Optimiser
from upside.networks.encoder import Encoder
from upside.networks.layers import Initialiser, refilled, replace

_FINE_WEIGHTS = tuple(quarter / 4 for quarter in range(-12, 13) if quarter)
_CHOOSING = 0.04  # share of the budget


@stored("genomes", "trials", "strategy", "champion")
class WANNState(NamedTuple):
    genomes: Genome  # the population; survivors come first, best first
    trials: Float[Array, "members"]  # summed returns of each graph and weight, while choosing
    strategy: Strategy
    champion: GraphPolicy


@dataclass(frozen=True, kw_only=True)
class WANN(Algorithm[WANNState]):
    """Evolves a small graph of neurons that you can read, whose connections share one weight."""

    name = "wann"
    default_steps = 10_000_000

    n_envs: int = setting(32, "Copies of the environment that run side by side.", least=1)
    population: int = setting(64, "Graphs in a generation.", least=4, most=4096)
    shared_weights: tuple[float, ...] = setting(
        (-2.0, -1.0, -0.5, 0.5, 1.0, 2.0), "The weights that each graph is tried at."
    )
    n_eval_episodes: int = setting(1, "Episodes for each graph and weight.", least=1)
    max_nodes: int = setting(24, "Most hidden nodes in a graph.", least=1, most=1024)
    elite_fraction: float = setting(
        0.2, "Share of the best that survive unchanged.", above=0, most=1
    )
    cull_fraction: float = setting(0.2, "Share of the worst that never breed.", least=0, most=0.9)
    tournament_size: int = setting(8, "Graphs that compete to be each parent.", least=1)
    simplicity: float = setting(
        0.8, "Chance of ranking by fewest connections, in place of best weight.", least=0, most=1
    )
    islands: int = setting(1, "Groups that breed apart for the first half of the run.", least=1)
    tune_fraction: float = setting(
        0.0, "Share of the budget for tuning each weight.", least=0, most=0.9
    )
    widen: bool = setting(False, "Also tune links from every input, and to every output, from 0.")
    delta_std: float = setting(0.05, "How far the weights are tried as tuning starts.", above=0)
    learning_rate: float = setting(0.03, "Adam's first step size while tuning.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.shared_weights or 0 in self.shared_weights or self.members % 2:
            raise UsageError(
                "shared_weights needs at least one weight and no zero, and their number times "
                "population must be even"
            )
        if self.population % self.islands or self.population < 2 * self.islands:
            raise UsageError(
                "population must be a multiple of islands, and at least twice as large"
            )

    @property
    def members(self) -> int:
        return self.population * len(self.shared_weights)

    @property
    def optimiser(self) -> Optimiser:
        return Optimiser.named("adam")

    def plan(self, spec: Spec) -> Scores:
        if spec.images:
            raise UsageError(
                "wann cannot read images: a pixel would be a node. Use ppo, dqn or sac."
            )
        lanes = min(self.n_envs, self.members * self.n_eval_episodes)
        return Scores(lanes, self.members, self.n_eval_episodes)

    def init(self, spec: Spec, key: Array) -> WANNState:
        draw = Initialiser(key)
        encoder = Encoder(spec, draw, normalize=False)
        shape = self.population, encoder.size + 1, spec.discrete_values + spec.continuous_dims
        genomes = jax.vmap(Genome.minimal, (0, None))(
            jax.random.uniform(draw.key(), shape), self.max_nodes
        )
        champion = GraphPolicy.of(encoder, take(genomes, jnp.array(0)), 1.0)
        strategy = Strategy.around(
            champion.weights.ravel(), self.members // 2, self.optimiser, draw.key()
        )
        return WANNState(genomes, jnp.zeros(self.members), strategy, champion)

    def policy(self, state: WANNState) -> GraphPolicy:
        return state.champion

    def behaviour(self, state: WANNState, clock: Clock) -> GraphPolicy:
        def tried_at(weights: tuple[float, ...]) -> GraphPolicy:
            return jax.vmap(lambda i: self.candidate(state, i, weights))(jnp.arange(self.members))

        def perturbed() -> GraphPolicy:
            tried = state.strategy.ask(self.delta_std * (0.1 + 0.9 * self.tuning_left(clock)))
            return jax.vmap(lambda weights: self.tuned(state.champion, weights))(tried)

        stages = lambda: tried_at(self.shared_weights), lambda: tried_at(_FINE_WEIGHTS), perturbed
        return jax.lax.switch(self.stage(clock), stages)

    def learn(
        self, state: WANNState, results: Results, clock: Clock, key: Array
    ) -> tuple[WANNState, Metrics]:
        scores, stage = results.returns.mean(axis=1), self.stage(clock)
        stages = (
            lambda: self.search(state, scores, clock, key),
            lambda: self.choose(state, scores),
            lambda: self.tune(state, scores, clock, key),
        )
        state = jax.lax.switch(stage, stages)
        return state, {
            "stage": stage,
            "connections": state.champion.links.sum(),
            "shared_weight": state.champion.shared_weight,
        }

    def search(self, state: WANNState, scores: Array, clock: Clock, key: Array) -> WANNState:
        by_weight = scores.reshape(self.population, -1)

        def together() -> Genome:
            return self.breed(state.genomes, by_weight, key)

        def apart() -> Genome:
            groups = take(
                (state.genomes, by_weight), jnp.arange(self.population).reshape(self.islands, -1)
            )
            bred = jax.vmap(self.breed)(*groups, jax.random.split(key, self.islands))
            return jax.tree.map(jnp.concatenate, bred)

        genomes = (
            together()
            if self.islands == 1
            else jax.lax.cond(clock.remaining > 0.5, apart, together)
        )
        graph = by_weight.mean(1).argmax()
        winner = graph * len(self.shared_weights) + by_weight[graph].argmax()
        state = self.with_champion(state, self.candidate(state, winner, self.shared_weights))
        return state._replace(genomes=genomes, trials=jnp.zeros(self.members))

    def breed(self, genomes: Genome, by_weight: Array, key: Array) -> Genome:
        """Rank the graphs, keep the best, and fill up with mutated winners of tournaments."""
        mean, best, count = by_weight.mean(1), by_weight.max(1), len(by_weight)
        draws = jax.random.uniform(key, (count, 5 + self.tournament_size))
        connections = genomes.enabled.sum((1, 2))
        simplicity = jnp.where(connections > 0, -connections, -jnp.inf)
        second = jnp.where(draws[0, 4] < self.simplicity, simplicity, best)
        ranking = jnp.lexsort((-mean, pareto_fronts(mean, second)))

        breeders = max(1, round(count * (1 - self.cull_fraction)))
        parents = ranking[(draws[:, 5:].min(1) * breeders).astype(int)]
        elite = ranking[: max(1, round(count * self.elite_fraction))]
        children = jax.vmap(Genome.mutated)(take(genomes, parents), draws[:, :4])
        survivors = take(genomes, elite[jnp.argsort(-mean[elite])])
        return jax.tree.map(lambda new, old: new.at[: len(old)].set(old), children, survivors)

    def choose(self, state: WANNState, scores: Array) -> WANNState:
        """Try the leading graphs on a fine grid of weights, over many generations' episodes."""
        trials = state.trials + scores
        champion = self.candidate(state, trials.argmax(), _FINE_WEIGHTS)
        return self.with_champion(state, champion)._replace(trials=trials)

    def tune(self, state: WANNState, scores: Array, clock: Clock, key: Array) -> WANNState:
        rate = self.learning_rate * self.tuning_left(clock)
        strategy = state.strategy.tell(scores, None, self.optimiser, rate, key)
        return state._replace(
            strategy=strategy, champion=self.tuned(state.champion, strategy.centre)
        )

    def stage(self, clock: Clock) -> Array:
        ends = jnp.array([self.tune_fraction + _CHOOSING, self.tune_fraction])
        return (clock.remaining <= ends).sum()

    def tuning_left(self, clock: Clock) -> Array:
        return clock.remaining / (self.tune_fraction or 1)

    def candidate(self, state: WANNState, member: Array, weights: tuple[float, ...]) -> GraphPolicy:
        """Return one of the graphs at one of the weights. The last weight varies fastest."""
        graph, which = jnp.divmod(member, len(weights))
        genome, weight = take(state.genomes, graph), jnp.array(weights)[which]
        return GraphPolicy.of(state.champion.encoder, genome, weight)

    def tuned(self, champion: GraphPolicy, weights: Array) -> GraphPolicy:
        links = champion.links | (self.widen & champion.outer_links())
        return replace(champion, weights=jnp.where(links, weights.reshape(links.shape), 0))

    def with_champion(self, state: WANNState, champion: GraphPolicy) -> WANNState:
        strategy = state.strategy._replace(centre=champion.weights.ravel())
        return state._replace(champion=champion, strategy=strategy)

    def warm_start(
        self, state: WANNState, policy: GraphPolicy, trained: WANNState | None
    ) -> WANNState:
        """The first generation is the policy's graph, and mutations of it."""
        parent = Genome(policy.links, jnp.zeros_like(policy.links), policy.activations, policy.used)
        draws = jax.scipy.special.ndtr(jnp.resize(state.strategy.directions, (self.population, 4)))
        children = jax.vmap(parent.mutated)(draws)
        genomes = jax.tree.map(lambda all, first: all.at[0].set(first), children, parent)
        return self.with_champion(state._replace(genomes=genomes), refilled(state.champion, policy))

    def draw(self, policy: GraphPolicy, name_of: Callable[[int], str]) -> str:
        return draw_network(policy, name_of)
