"""Files that earlier releases wrote must open whole and act as they did."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from tasks import assert_same
from test_awkward import Everything
from trajectories import shapes_of

import upside
from upside import algorithms
from upside.core.spec import Part, Spec
from upside.core.stored import declared_names, stored
from upside.networks.encoder import CustomFeatures
from upside.storage.arrays import named_leaves
from upside.storage.folder import RunFolder

FORMAT_1 = Path(__file__).with_name("format_1")
FORMAT_2 = FORMAT_1.with_name("format_2")
EXPECTED = json.loads((FORMAT_1 / "actions.json").read_text())
STATES = json.loads((FORMAT_1 / "states.json").read_text())  # the arrays of `state_of`, in 0.2.0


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


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_policy_acts_as_it_did(name):
    assert_same(
        actions_of(name, upside.load(FORMAT_1 / f"{name}.safetensors")), EXPECTED[name], 1e-3
    )


@pytest.mark.slow
def test_a_stored_run_evaluates_on_its_own_environment():
    recorded = json.loads((FORMAT_1 / "run/result.json").read_text())
    assert upside.evaluate(FORMAT_1 / "run", episodes=4).returns.tolist() == recorded["returns"]


@pytest.mark.parametrize("name", ["run", pytest.param("host-run", marks=pytest.mark.slow)])
def test_a_stored_run_goes_on_from_its_checkpoint(name):
    shutil.copytree(FORMAT_1 / name, "run")
    before = RunFolder("run").rows()
    upside.resume("run", steps=800, progress=False)
    rows = RunFolder("run").rows()
    assert rows[: len(before)] == before
    assert [row["steps"] for row in rows] == list(range(128, 897, 128))


@pytest.mark.slow
@pytest.mark.parametrize(
    "run", [FORMAT_1 / "dqn-run", FORMAT_1 / "sac-run", FORMAT_2 / "dqn-run", FORMAT_2 / "sac-run"]
)
def test_a_stored_replay_learner_goes_on_as_its_release_did(run):
    """`next.json` has the rows that the run's own release gave it, for the same further steps."""
    shutil.copytree(run, "run")
    recorded = json.loads((run / "result.json").read_text())["returns"]
    env = json.loads((run / "run.json").read_text())["environment"]["name"]
    played = upside.evaluate("run", env, episodes=2, max_episode_steps=20)
    assert played.returns == pytest.approx(recorded, rel=1e-3)
    upside.resume("run", env, steps=192, progress=False)
    expected = json.loads((run / "next.json").read_text())
    for row, theirs in zip(RunFolder("run").rows(), expected, strict=True):
        assert row | {"seconds": 0} == pytest.approx(theirs, rel=1e-2, abs=1e-4)


def state_of(name):
    """Return the shapes of a state that has every optional part."""
    settings = {"ppo": {"memory": True}, "dqn": {"prioritized": True}}
    settings["udrl-advantage"] = {"commands": "x"}
    algorithm = algorithms.named(name)(**settings.get(name, {}))
    algorithm = algorithm if name == "wann" else algorithm.replace(net_arch=4)
    parts = Part(("n",), "numbers", (2,)), Part(("c",), "categories", (2,), (3, 1025))
    parts += (Part(("i",), "image", (8, 8, 1)),) * (name in ("dqn", "udrl"))
    actions = (2,) * (name != "sac"), (True,) * (name != "dqn")
    return algorithm, shapes_of(algorithm, Spec(parts, 1, *actions, 10_000, algorithm.info_metrics))


def classes_in(tree):
    children = jax.tree.leaves(tree, is_leaf=lambda node: node is not tree)
    return {type(tree)}.union(*(classes_in(child) for child in children if child is not tree))


@pytest.mark.parametrize("name", algorithms.CLASS_NAMES)
def test_every_saved_class_declares_its_names_and_they_are_those_of_the_format(name):
    algorithm, state = state_of(name)
    saved = classes_in((state, jax.eval_shape(algorithm.policy, state))) | {CustomFeatures}
    ours = {kind for kind in saved if kind.__module__.startswith("upside.")}
    assert type(state) in ours and not [kind for kind in ours if declared_names(kind) is None]

    def in_order(lines):
        """Adam's moments are one vector, so the order of the weights is part of the format."""
        return sorted(lines, key=lambda line: "priorities" in line)

    found = [f"{key} {leaf.dtype}{list(leaf.shape)}" for key, leaf in named_leaves(state)]
    assert in_order(found) == in_order(STATES.get(name, found))


def test_a_field_keeps_its_name_in_files_and_one_that_is_not_declared_is_refused():
    class Pair(NamedTuple):
        new: int
        inner: dict

    with pytest.raises(TypeError, match="Pair stores"):
        stored("old", "inner")(Pair)
    stored(new="old", inner="")(Pair)
    assert dict(named_leaves(Pair(1, {"a": 2}), "state.")) == {"state.old": 1, "state.a": 2}
