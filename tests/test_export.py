"""The exported file and its check. tests/test_awkward.py exports every algorithm."""

import os
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, MultiDiscrete
from gymnasium.wrappers import TransformObservation
from tasks import Constant, Counter, train

import upside
from upside.core.images import ImageFormat
from upside.core.protocols import Perception
from upside.exporting.graph import Graph
from upside.exporting.rules import RULES
from upside.exporting.runner import Exported


def test_resizing_a_large_image_makes_no_large_file():
    convert = ImageFormat(
        Box(0, 255, (480, 640, 3), np.uint8), Perception(resize=84, grayscale=True)
    )
    graph = Graph(RULES)
    image = graph.input("x", (480, 640, 3), np.dtype(np.uint8))
    graph.output("y", graph.call(lambda x: convert(x, jnp), image), np.uint8)
    assert graph.model("").ByteSize() < 50_000


@pytest.mark.slow
def test_an_agent_that_samples_takes_noise():
    agent = train(lambda: Constant(continuous=True), upside.A2C(deterministic=False), steps=1)
    upside.export(agent, "agent.onnx", lambda: Constant(continuous=True))
    names = [each.name for each in onnxruntime.InferenceSession("agent.onnx").get_inputs()]
    assert names == ["observation", "noise"]


@pytest.mark.slow
def test_a_masked_component_with_no_legal_value_takes_its_first():
    class Masked(Constant):
        def __init__(self):
            super().__init__()
            self.action_space = MultiDiscrete([3, 3])

        def action_masks(self):
            return np.array([0, 0, 0, 0, 1, 1], bool)

    upside.export(train(Masked, "a2c", steps=1), "agent.onnx", Masked)
    session = onnxruntime.InferenceSession("agent.onnx")
    for mask, action in (([0, 0, 0, 0, 0, 1], [0, 2]), ([0, 1, 0, 0, 0, 0], [1, 0])):
        feed = {"observation": np.ones(1, np.float32), "action_mask": np.array(mask, bool)}
        assert session.run(["action"], feed)[0].tolist() == action


@pytest.mark.slow
def test_a_file_that_differs_from_the_agent_is_not_written(monkeypatch):
    agent = train(Counter, "a2c", steps=1)
    monkeypatch.setitem(RULES, "argmax", RULES["argmin"])
    with pytest.raises(upside.UpsideError, match="differs from the agent"):
        upside.export(agent, "agent.onnx", Counter)
    assert not Path("agent.onnx").exists()
    with pytest.raises(upside.UsageError, match=r"ends in \.onnx"):
        upside.export(agent, "policy.safetensors", Counter)


@pytest.mark.slow
def test_odd_keys_name_their_inputs_and_a_clash_is_refused():
    def keyed(space):
        return lambda: TransformObservation(Counter(), lambda _: space.sample(), space)

    one = Box(0, 1, (1,))
    env = keyed(Dict({"": one, "/odom": one, "state": one}))
    upside.export(train(env, "a2c", steps=1), "agent.onnx", env)
    names = [each.name for each in onnxruntime.InferenceSession("agent.onnx").get_inputs()]
    assert names[:3] == ["observation.", "/odom", "observation.state"]

    env = keyed(Dict({"arm.x": one, "arm": Dict(x=one)}))
    with pytest.raises(upside.UsageError, match=r"would be named arm\.x"):
        upside.export(train(env, "a2c", steps=1), "agent.onnx", env)


def test_a_model_that_cannot_be_loaded_gets_one_line():
    with pytest.raises(upside.UpsideError, match=r"^onnxruntime cannot load[^\n]*$"):
        Exported(b"not a model", None, upside.Command())


@pytest.mark.slow
def test_telemetry_is_off_by_the_time_that_onnxruntime_loads():
    code = """
import os, sys, upside

def report(event, arguments):
    if event == "import" and arguments[0].startswith("onnxruntime"):
        print(os.environ.get("ORT_DISABLE_TELEMETRY"))

sys.addaudithook(report)
try:
    upside.export("no-run", "agent.onnx")
except upside.UsageError:
    pass
"""
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert set(subprocess.check_output([sys.executable, "-c", code], env=env).split()) == {b"1"}
