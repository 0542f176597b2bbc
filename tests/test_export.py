"""Writing JAX functions as ONNX. tests/test_awkward.py exports every algorithm."""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium.spaces import Box
from tasks import Constant, Counter, train

import upside
from upside.core.images import ImageFormat
from upside.core.protocols import Perception
from upside.exporting.graph import Graph
from upside.exporting.rules import RULES
from upside.maths.distributions import normal_noise

X = np.random.default_rng(0).uniform(1e-6, 1 - 1e-6, (2, 4, 6)).astype(np.float32)
KEY = jax.random.key(0)


def through_onnx(function):
    graph = Graph(RULES)
    graph.output("y", graph.call(function, graph.input("x", X.shape, X.dtype)), np.float32)
    onnx.checker.check_model(model := graph.model(""), full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})[0]


@pytest.mark.parametrize(
    "function",
    [
        normal_noise,
        lambda x: jax.nn.gelu(x) + jax.nn.elu(x - 0.5) + jax.nn.softplus(x) + jax.nn.softmax(x),
        lambda x: jnp.einsum("abc,adc->dab", x, x),
        lambda x: x[:, ::-1, ::2].at[0, 1].set(x[1, 2, :3]),
        lambda x: jnp.asarray(X[0])[(4 * x).astype(int)],
        lambda x: jnp.where((x > 0.5).any(0), x.argmax(0), x.min(0)),
        lambda x: jax.lax.fori_loop(0, jnp.array(3) + 0, lambda i, total: total * x[0, i], x[1, 0]),
        lambda x: CONVOLUTION(x),
    ],
)
def test_a_function_gives_the_same_through_onnx(function):
    np.testing.assert_allclose(through_onnx(function), jax.jit(function)(X), 1e-4, 1e-5)


CONVOLUTION = eqx.nn.Conv2d(2, 3, 3, stride=2, padding=1, key=KEY)


def test_resizing_a_large_picture_makes_no_large_file():
    convert = ImageFormat(
        Box(0, 255, (480, 640, 3), np.uint8), Perception(resize=84, grayscale=True)
    )
    graph = Graph(RULES)
    picture = graph.input("x", (480, 640, 3), np.dtype(np.uint8))
    graph.output("y", graph.call(lambda x: convert(x, jnp), picture), np.uint8)
    assert graph.model("").ByteSize() < 50_000


def test_what_cannot_be_written_is_named():
    with pytest.raises(upside.UsageError, match="operation sort"):
        through_onnx(lambda x: jax.lax.sort(x))


def test_an_agent_that_samples_takes_noise():
    agent = train(lambda: Constant(continuous=True), upside.A2C(deterministic=False), steps=1)
    upside.export(agent, "agent.onnx", lambda: Constant(continuous=True))
    names = [each.name for each in onnxruntime.InferenceSession("agent.onnx").get_inputs()]
    assert names == ["observation", "noise"]


def test_a_file_that_differs_from_the_agent_is_not_written(monkeypatch):
    agent = train(Counter, "a2c", steps=1)
    monkeypatch.setitem(RULES, "argmax", RULES["argmin"])
    with pytest.raises(upside.UpsideError, match="differs from the agent"):
        upside.export(agent, "agent.onnx", Counter)
    assert not Path("agent.onnx").exists()
    with pytest.raises(upside.UsageError, match=r"ends in \.onnx"):
        upside.export(agent, "policy.safetensors", Counter)
