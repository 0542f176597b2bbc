"""Files that earlier releases wrote must open whole and act as they did."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tasks import assert_same
from test_awkward import Everything

import upside
from upside.storage.folder import RunFolder

FORMAT_1 = Path(__file__).with_name("format_1")
EXPECTED = json.loads((FORMAT_1 / "actions.json").read_text())


def actions_of(name, agent):
    """Act on a fixed series of observations, made without random numbers."""
    env, actions = Everything(name != "sac", name != "dqn", name == "a2c"), []
    agent.reset(seed=0)
    for step in range(4):
        picture = (np.arange(630).reshape(3, 14, 15) * (step + 1) % 256).astype(np.uint8)
        extras = (5 + step % 3, np.array([step % 2, 300 * step]))
        observation = {
            "far": 1e12 + np.array([step / 4, 0.5]),
            "extras": extras,
            "picture": picture,
        }
        actions.append(agent.act(observation, 1.0, {"action_mask": {"door": np.arange(6) != step}}))
        assert env.action_space.contains(actions[-1])
    return [np.concatenate([np.ravel(a[key]) for key in sorted(a)]).tolist() for a in actions]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_policy_acts_as_it_did(name):
    assert_same(
        actions_of(name, upside.load(FORMAT_1 / f"{name}.safetensors")), EXPECTED[name], 1e-3
    )


def test_a_stored_run_evaluates_on_its_own_environment():
    recorded = json.loads((FORMAT_1 / "run/result.json").read_text())
    assert upside.evaluate(FORMAT_1 / "run", episodes=4).returns.tolist() == recorded["returns"]


@pytest.mark.parametrize("name", ["run", "host-run"])
def test_a_stored_run_goes_on_from_its_checkpoint(name):
    shutil.copytree(FORMAT_1 / name, "run")
    before = RunFolder("run").rows()
    upside.resume("run", steps=800, progress=False)
    rows = RunFolder("run").rows()
    assert rows[: len(before)] == before
    assert [row["steps"] for row in rows] == list(range(128, 897, 128))
