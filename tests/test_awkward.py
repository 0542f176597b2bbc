"""People's own environments, with default settings."""

import functools
from pathlib import Path

import awkward_envs
import numpy as np
import pytest
from awkward_envs import CASES
from gymnasium import spaces
from tasks import assert_same, play, train

import upside
from upside import algorithms
from upside.core.codec import Codec
from upside.evaluation.playing import Commanded, moments
from upside.evaluation.saved import task_for
from upside.exporting.runner import Exported
from upside.networks.encoder import Normaliser, blank_time_step
from upside.task.scales import number_scales

# benchmarks/awkward.py trains them all on three seeds, with the slow ChannelsFirst.
LEARNABLE = [
    name for name, case in CASES.items() if case.solved is not None and name != "ChannelsFirst"
]
BROKEN = [name for name, case in CASES.items() if case.error]
BRIEF = {
    "dqn": {"learning_starts": 32, "buffer_size": 500, "batch_size": 8},
    "sac": {"learning_starts": 32, "buffer_size": 500, "batch_size": 8},
    "udrl": {"n_updates": 2, "batch_size": 8},
    "udrl-advantage": {"candidates": 0, "batch_size": 16},
    "wann": {"population": 4, "max_nodes": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNABLE)
def test_ppo_solves(name):
    case = CASES[name]
    algorithm = upside.PPO(memory="memory" in case.needs, deterministic=True)
    agent = train(case.make, algorithm, steps=29_000, eval_episodes=100)
    assert agent.steps <= 30_000
    assert agent.verdict.agent.mean >= case.solved


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_environment_is_named(name):
    with pytest.raises(upside.UpsideError, match=CASES[name].error):
        train(CASES[name].make)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["NanReward", "InfiniteObservation", "RaisesInStep"])
@pytest.mark.parametrize("algorithm", ["ppo", "reinforce", "es"])  # one for each plan
def test_a_fault_that_the_probe_does_not_meet_is_named_in_training(name, algorithm):
    class Later(CASES[name].make):
        total = -600  # beyond the probe and each play of the survey

    with pytest.raises(upside.EnvironmentFault, match=CASES[name].error) as failure:
        train(Later, algorithm, settings={"n_envs": 2}, steps=20_000)
    assert failure.value.agent.steps > 0


class Everything(awkward_envs.MaskInInfo):
    """All that is awkward at once. Its base class asserts that each action is in the space."""

    def __init__(self, discrete, continuous, pixels):
        self.observation_space = spaces.Dict(
            far=spaces.Box(-np.inf, np.inf, (2,), np.float64),
            extras=spaces.Tuple([spaces.Discrete(3, start=5), spaces.MultiDiscrete([2, 1025])]),
            **{"picture": spaces.Box(0, 255, (3, 14, 15), np.uint8)} if pixels else {},
        )
        actions = (
            {"door": spaces.Discrete(6, start=-2), "switches": spaces.MultiBinary(2)}
            if discrete
            else {}
        )
        if continuous:
            actions |= {
                "whole": spaces.Box(3, 9, (2, 1), np.int16),
                "open": spaces.Box(10, np.inf, ()),
            }
        self.action_space = spaces.Dict(actions)
        self.observation_space.seed(0)

    def _observe(self):
        return self.observation_space.sample() | {"far": 1e12 + self.np_random.random(2)}

    def _info(self):
        return {"action_mask": {"door": self.legal & self._running}}

    def _score(self, action):
        return super()._score(action["door"] + 2) if "door" in action else -float(action["open"])


@pytest.mark.slow
@pytest.mark.parametrize("name", algorithms.CLASS_NAMES)
def test_every_algorithm_acts_legally_and_the_same_after_saving_and_export(name):
    make = functools.partial(Everything, name != "sac", name != "dqn", name != "wann")
    settings = BRIEF.get(name, {}) | {"frame_stack": 2}
    if name in ("ppo", "a2c", "reinforce"):
        settings["memory"] = True
    agent = train(make, name, settings=settings, steps=300, out="run")
    assert_same(play(upside.load("run"), make(), 3), play(agent, make(), 3))

    command = upside.Command(
        **{"desired_return": sum(agent.ranges["return"]) / 2} if agent.ranges else {}
    )
    assert upside.export("run", "agent.onnx", make) >= 600
    with task_for(agent, make, upside.Options()) as task:
        players = (
            Commanded(agent, command),
            Exported(Path("agent.onnx").read_bytes(), agent, command),
        )
        ours, theirs = (
            [m.finished.total for m in moments(task, p, np.arange(8)) if m.finished]
            for p in players
        )
    assert_same(ours, theirs, 1e-4)


@pytest.mark.parametrize(
    ("name", "case", "fitting"),
    [
        ("dqn", "FarBounds", "sac"),
        ("dqn", "MixedAction", "ppo"),
        ("sac", "ReusedArray", "dqn"),
        ("wann", "ChannelsLast", "ppo"),
    ],
)
def test_a_refusal_names_an_algorithm_that_fits(name, case, fitting):
    with pytest.raises(upside.UsageError, match=f"Use {fitting}"):
        train(CASES[case].make, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a2c", "reinforce"])
def test_memory_is_learned_by_the_rest_of_the_family(name):
    case = CASES["RememberCue"]
    assert (
        train(case.make, name, settings={"memory": True}, steps=15_000).verdict.agent.mean
        >= case.solved
    )


class Rescaled(awkward_envs.HugeScale):
    def __init__(self, offset, unit):
        super().__init__()
        self.offset, self.unit = offset, unit

    def _observe(self):
        return self.offset + self.unit * (
            np.array([self.cue, 0]) + self.np_random.uniform(-0.2, 0.2, 2)
        )

    def _score(self, action):
        return self.offset + self.unit * (action == self.cue)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("offset", "unit"), [(1e10, 1.0), (-500.0, 1.0), (0.0, 1e-25), (0.0, 1e25)]
)
def test_any_offset_and_scale_is_learned(offset, unit):
    agent = train(Rescaled, env_kwargs={"offset": offset, "unit": unit}, steps=10_000, out="run")
    assert (agent.verdict.agent.mean - 4 * offset) / unit > 3.6
    assert (
        play(upside.load("run"), Rescaled(offset, unit), 0)[1] - 4 * offset
    ) / unit == pytest.approx(4)


class MaskInObservation(awkward_envs._Doors):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(
            cue=self.observation_space, action_mask=spaces.MultiBinary(6)
        )

    def _observe(self):
        return {"cue": super()._observe(), "action_mask": self.legal.astype(np.int8)}


@pytest.mark.slow
def test_a_mask_in_the_observation_is_obeyed():
    agent = train(MaskInObservation, "a2c", steps=500)
    assert agent.codec.mask_source == 'observation["action_mask"]'
    assert all(len(play(agent, MaskInObservation(), seed)[0]) == 4 for seed in range(20))
    assert upside.export(agent, "agent.onnx", MaskInObservation) >= 600


@pytest.mark.slow
def test_acting_without_the_mask_that_training_had_is_warned_of():
    agent = train(awkward_envs.MaskInInfo, "a2c", steps=1)
    with pytest.warns(UserWarning, match="action_mask"):
        agent.act(np.zeros(3, np.float32))


class Frames(awkward_envs.ChannelsLast):
    rounds = 7


@pytest.mark.slow
def test_act_takes_raw_frames_and_plays_as_evaluation_does():
    settings = {"grayscale": True, "resize": (6, 6), "frame_stack": 3, "action_repeat": 2}
    train(Frames, "a2c", settings=settings, steps=500, out="run")
    agent = upside.load("run")
    assert agent.codec.spec.images == ((6, 6, 3),)
    result = upside.evaluate(agent, Frames, episodes=10)
    assert result.lengths.tolist() == [4] * 10
    assert upside.export(agent, "agent.onnx", Frames) >= 600
    assert [play(agent, Frames(), 2**30 + i)[1] for i in range(10)] == result.returns.tolist()


@pytest.mark.slow
def test_a_repeated_action_stops_when_it_becomes_illegal():
    agent = train(awkward_envs.MaskInInfo, "a2c", settings={"action_repeat": 4}, steps=300)
    assert 1 < agent.verdict.agent.lengths.mean() < 4
    assert len(play(agent, awkward_envs.MaskInInfo(), 0)[0]) == 4
    assert upside.export(agent, "agent.onnx", awkward_envs.MaskInInfo) >= 600


def test_the_far_tail_of_a_bump_is_not_taken_for_its_scale():
    tail = np.exp(-(np.linspace(8, 9, 50) ** 2))[:, None]
    assert number_scales(tail) == ((), ())


def test_only_zeros_and_ones_are_spared_the_full_standardising():
    spec = Codec(spaces.Box(-1, 1, (2,)), spaces.Discrete(2)).spec
    rare = (np.arange(100) < 4)[:, None, None] * np.array([1, 0.5], np.float32)
    time_step = blank_time_step(spec)._replace(vector=rare)
    numbers, *_ = Normaliser.empty(spec).observe(time_step, np.ones((100, 1), bool))(time_step)
    np.testing.assert_allclose(numbers[0].ravel(), [0.96 / 0.5, 24**0.5], rtol=1e-3)
