import itertools
import xml.etree.ElementTree as ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import upside
from upside.algorithms.wann.graphs import ACTIVATIONS, Genome, GraphPolicy, activate
from upside.core.codec import Codec
from upside.networks.encoder import Encoder, blank_time_step
from upside.networks.layers import Initialiser

CODEC = Codec(spaces.Dict({"<b>&": spaces.Box(-1, 1, (2,))}), spaces.Box(-1, 1, (2,)))
HIDDEN, FIRST = 6, 3
PLAIN = {
    "linear": lambda x: x,
    "step": lambda x: float(x > 0),
    "sin": lambda x: np.sin(np.pi * x),
    "cos": lambda x: np.cos(np.pi * x),
    "gauss": lambda x: np.exp(-x * x / 2),
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "negate": lambda x: -x,
    "abs": abs,
    "relu": lambda x: max(x, 0),
}
ENCODER = Encoder(CODEC.spec, Initialiser(jax.random.key(0)), normalize=False)


def lineage(seed, generations=30):
    rng = np.random.default_rng(seed)
    genomes = [Genome.minimal(rng.random((FIRST, 2)), HIDDEN)]
    for draws in rng.random((generations, 4), np.float32):
        genomes.append(jax.jit(Genome.mutated)(genomes[-1], draws))
    return jax.tree.map(np.array, genomes)


@pytest.mark.parametrize("x", [-1.3, 0.4])
def test_the_ten_activations(x):
    expected = [PLAIN[name](x) for name in ACTIVATIONS]
    np.testing.assert_allclose(
        jax.jit(activate)(np.arange(10), np.full(10, x)), expected, atol=1e-6
    )


@settings(max_examples=15)
@given(st.integers(0, 2**31))
def test_a_mutation_makes_one_change_and_keeps_the_graph_forward(seed):
    genomes = lineage(seed)
    for parent, child in itertools.pairwise(genomes):
        links, nodes = child.enabled.sum() - parent.enabled.sum(), child.used - parent.used
        changed = (child.activations != parent.activations).sum()
        assert (links, nodes) == (1, 1) or (links, nodes, changed) in [(1, 0, 0), (0, 0, 1)]
        assert not np.tril(child.enabled[FIRST:, :HIDDEN]).any()
        assert not (child.enabled & child.disabled).any()
        in_use = np.arange(HIDDEN) < child.used
        np.testing.assert_array_equal(child.enabled[FIRST:].any(1), in_use)
        np.testing.assert_array_equal(child.enabled[:, :HIDDEN].any(0), in_use)


@settings(max_examples=15)
@given(st.integers(0, 2**31))
def test_the_policy_equals_a_recursive_evaluation(seed):
    genome, inputs = lineage(seed)[-1], [0.31, -0.77, 1.0]

    def incoming(target):
        return sum(0.7 * output(source) for source in np.flatnonzero(genome.enabled[:, target]))

    def output(source):
        node = source - FIRST
        return (
            inputs[source]
            if node < 0
            else PLAIN[ACTIVATIONS[genome.activations[node]]](incoming(node))
        )

    time_step = blank_time_step(CODEC.spec)._replace(vector=jnp.array(inputs[:2]))
    _, action = jax.jit(GraphPolicy.__call__)(
        GraphPolicy.of(ENCODER, genome, 0.7), None, time_step, None
    )
    np.testing.assert_allclose(action, [incoming(HIDDEN), incoming(HIDDEN + 1)], atol=1e-4)


@pytest.mark.parametrize("generations", [0, 30])
def test_the_drawing_has_every_connection_and_keeps_names_as_text(generations):
    genome = lineage(1, generations)[-1]
    policy = GraphPolicy.of(ENCODER, genome, -1.5)
    picture = ElementTree.fromstring(upside.WANN().draw(policy, CODEC.observations.field_at))
    assert len(picture.findall("{*}path")) == genome.enabled.sum()
    assert any("['<b>&']" in text.text for text in picture.findall("{*}text"))
