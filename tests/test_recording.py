"""What `record` writes is learned from as it was played, and survives a failure."""

import os
import signal
import subprocess
import sys
import threading
from decimal import Decimal
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from tasks import Collect, train
from test_logs import experience

import upside
from upside.cli.main import run
from upside.core.codec import Codec
from upside.datasets.experience import experience_of
from upside.datasets.keys import escape, unescape
from upside.datasets.opening import open_logs

KEYS = ("cost", "cost/fuel", "", ".", "/", 7, "8", "_index_0", "key:9")


class OddKeys(gym.Env):
    """Four steps, with names that HDF5 cannot hold and a mask that comes from a method."""

    observation_space = spaces.Dict(
        {key: spaces.Box(0, 99, (1,)) for key in KEYS}
        | {"a/b": spaces.Dict({3: spaces.Discrete(5)})}
    )
    action_space = spaces.Dict({"gear/up": spaces.Discrete(3), 2: spaces.MultiBinary(1)})
    _lock: ClassVar = threading.Lock()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def show(self):
        numbers = {key: np.float32([10 * i + self.steps]) for i, key in enumerate(KEYS)}
        return numbers | {"a/b": {3: self.steps}}

    def action_masks(self):
        return {"gear/up": np.arange(3) != self.steps % 3, 2: np.array([True])}

    def step(self, action):
        self.steps += 1
        info = {key: i + self.steps for i, key in enumerate(KEYS)}
        info |= {"a/b": {"c/d": self.steps, 1: {"": 2.0}}, "handle": self._lock, "none": []}
        info |= [
            {"rare": np.array([3.0]), "mixed": "off", "either": 1},
            {"mixed": 2, "either": {"or": 5}, "late": {"fee": 4}},
        ][self.steps % 2]
        return self.show(), 1.0, self.steps == 4, False, info


def legal(observation, info):
    return {"gear/up": int(info["action_mask"]["gear/up"].argmax()), 2: [1]}


TEXT = st.text('a/.%\0 é"\\', max_size=4)


@given(TEXT | TEXT.map("key:".__add__) | st.integers() | st.tuples(st.integers(), TEXT))
def test_any_key_is_stored_as_one_name_and_comes_back(key):
    with h5py.File("keys", "w", driver="core", backing_store=False) as file:
        file[escape(key)] = 1
        assert [unescape(name) for name in file] == [key]


def test_what_is_recorded_is_read_under_the_same_names():
    played = upside.record(OddKeys, legal, "logs", episodes=2)
    assert len(list(minari.MinariDataset("logs/data"))) == 2
    dataset = open_logs("logs", None)
    assert dataset.observation_space == OddKeys.observation_space
    assert dataset.action_space == OddKeys.action_space
    live = {name: values[0] for name, values in played.by_episode.items()}
    assert {"cost/fuel/sum", "/sum", "7/mean", "a/b.1./last", "rare/mean", "either.or/sum"} < {
        *live
    }

    codec = Codec(dataset.observation_space, dataset.action_space, info_metrics=(*live,))
    steps, _ = experience_of(dataset, codec)
    assert steps.next_time_step.info_metrics[3, 0].tolist() == list(live.values())
    env = OddKeys()
    for env.steps in range(4):
        assert (steps.time_step.vector[env.steps] == codec.observations.encode(env.show())[0]).all()
        assert (
            steps.time_step.mask[env.steps] == codec.actions.encode_mask(env.action_masks())
        ).all()


@pytest.mark.slow
@pytest.mark.parametrize("env", [OddKeys, None])
def test_what_is_recorded_trains(env):
    upside.record(OddKeys, legal, "logs", episodes=10)
    agent = train(env, data="logs", steps=0)
    env = OddKeys()
    observation, _ = env.reset()
    agent.reset()
    action = agent.act(observation, info={"action_mask": env.action_masks()})
    assert action["gear/up"] == 1 and action[2].tolist() == [1]


def test_a_mask_that_a_step_lacks_allows_everything():
    upside.record(Collect, lambda observation: 0, "logs", episodes=1)
    with h5py.File("logs/data/main_data.hdf5", "a") as file:
        file["episode_0/infos/action_mask"] = [[1, 0]] * 7 + [[np.nan, np.nan]] * 2
    assert experience("logs").time_step.mask[:, 0].tolist() == [[1, 0]] * 7 + [[1, 1]]


def test_an_observation_keeps_more_precision_than_its_space_declares():
    def make():
        return gym.wrappers.TransformObservation(Collect(), lambda x: 1e12 + x.astype(float), None)

    upside.record(make, lambda observation: 0, "logs", episodes=1)
    (episode,) = open_logs("logs", None).episodes
    assert (episode.observations[:, 0] - 1e12).tolist() == list(range(9))


def test_decimals_are_recorded_as_numbers():
    class Exact(Collect):
        def step(self, action):
            _, _, *ends, _ = super().step(action)
            seen = np.array([Decimal(self.steps), Decimal("0.25")])
            return seen, Decimal("1.5"), *ends, {"fee": Decimal("0.5")}

    upside.record(Exact, lambda observation: Decimal(1), "logs", episodes=1)
    steps = experience("logs", info_metrics=("fee/sum",))
    assert steps.next_time_step.vector[:, 0].tolist() == [[n, 0.25] for n in range(1, 9)]
    assert (steps.action == 1).all() and (steps.reward == 1.5).all()
    assert steps.next_time_step.info_metrics[-1, 0].tolist() == [4]


def test_an_action_that_could_not_be_learned_from_is_not_recorded():
    with pytest.raises(upside.UsageError, match=r"returned an action of 0\.7, outside Discrete"):
        upside.record(Collect, lambda observation: 0.7, "logs")
    assert not Path("logs").exists()


@pytest.mark.parametrize("place", ["link", "dangling link", "new disk"])
def test_recording_goes_into_the_folder_itself(place):
    if place != "dangling link":
        Path("disk").mkdir()
    if place == "new disk":
        Path("disk/lost+found").mkdir()
        Path("disk/.keep").write_text("mine")
    else:
        Path("logs").symlink_to("disk")
    before = {path: path.lstat().st_ino for path in Path().rglob("*")}
    out = "disk" if place == "new disk" else "logs"
    upside.record(Collect, lambda observation: 1, out, episodes=3)
    assert len(open_logs("disk", None).episodes) == 3
    assert {path: path.lstat().st_ino for path in before} == before


class Failing(Collect):
    """Fails in the middle of its fourth episode with a reward."""

    def __init__(self, interrupted=False):
        super().__init__()
        self.interrupted, self.paid = interrupted, 0

    def step(self, action):
        self.paid += action
        if self.paid == 28:
            raise KeyboardInterrupt if self.interrupted else RuntimeError("no licence")
        return super().step(action)


def always(observation):
    return 1


@pytest.mark.parametrize(("interrupted", "status"), [(False, 1), (True, 130)])
def test_a_failure_keeps_the_episodes_and_says_where(interrupted, status, capfd):
    command = "record test_recording:Failing --policy test_recording:always --out logs"
    assert run(f"{command} --env-kwargs interrupted={interrupted}".split()) == status
    assert f"The first 3 episodes are saved in {Path.cwd() / 'logs'}." in capfd.readouterr().err
    assert experience("logs").reward.sum() == 24


def test_ctrl_c_does_not_tear_the_episode_that_is_being_written(monkeypatch):
    create = h5py.Group.create_dataset

    def interrupting(group, name, **arguments):
        if f"{group.name}/{name}" == "/episode_1/actions":
            os.kill(os.getpid(), signal.SIGINT)
        return create(group, name, **arguments)

    monkeypatch.setattr(h5py.Group, "create_dataset", interrupting)
    with pytest.raises(KeyboardInterrupt) as stopped:
        upside.record(Collect, always, "logs")
    assert "The first 2 episodes" in stopped.value.__notes__[0]
    assert experience("logs").reward.sum() == 16


@pytest.mark.slow
def test_a_kill_during_the_first_episode_leaves_a_folder_that_can_be_used_again():
    program = (
        "import h5py, os, upside; h5py.Group.create_dataset = lambda *_, **__: os._exit(9)\n"
        "upside.record('CartPole-v1', lambda observation: 0, 'logs')"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 9
    upside.record(Collect, always, "logs", episodes=1)
    assert os.listdir("logs") == ["data"]


def test_a_file_that_cannot_grow_keeps_its_episodes():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with pytest.raises(upside.UpsideError, match="File too large") as failure:
            upside.record(Collect, always, "logs", episodes=100)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    saved = len(open_logs("logs", None).episodes)
    assert f"The first {saved} episodes" in failure.value.__notes__[0]
