"""Declared time limits, and the protocols of Atari and ViZDoom."""

import contextlib
import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

import upside
from upside.envs.description import time_limit
from upside.envs.games import PooledFrames, adapted, import_family, shows_raw_frames
from upside.envs.source import resolve
from upside.training.presets import choose


class Flicker(gym.Env):
    """Has the attributes of ale-py's class. Odd frames light one pixel, and even ones another."""

    observation_space = spaces.Box(0, 255, (8, 8), np.uint8)
    action_space = spaces.Discrete(2)
    ale = SimpleNamespace(getInt=lambda _: 108_000)
    _obs_type = "grayscale"

    def __init__(self, frameskip=4):
        self._frameskip = frameskip

    def show(self):
        screen = np.zeros((8, 8), np.uint8)
        screen[0, self.frame % 2] = 255
        return screen, {"episode_frame_number": self.frame}

    def reset(self, *, seed=None, options=None):
        self.frame = 0
        return self.show()

    def step(self, action):
        self.frame += self._frameskip
        screen, info = self.show()
        return screen, float(self._frameskip), self.frame >= 40, False, info


def cart(limit=None):
    env = gym.make("CartPole-v1").unwrapped
    return TimeLimit(env, limit) if limit else env


def in_vector_wrappers(*makers):
    vector = gym.wrappers.vector
    return vector.RecordEpisodeStatistics(vector.ClipReward(gym.vector.SyncVectorEnv(makers), 0, 1))


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (cart, None),
        (lambda: cart(sys.maxsize), None),
        (lambda: TimeLimit(gym.wrappers.ClipReward(cart(20), 0, 1), 50), 20),
        (lambda: TimeLimit(cart(50), 20), 20),
        (lambda: in_vector_wrappers(lambda: cart(20), lambda: TimeLimit(cart(30), 50)), 30),
        (lambda: in_vector_wrappers(lambda: cart(20), cart), None),
        (lambda: gym.make_vec("CartPole-v1", 2, "vector_entry_point"), 500),
        (Flicker, 27_000),
        (lambda: Flicker((2, 5)), 54_000),
        (lambda: TimeLimit(Flicker(), 10**6), 27_000),
        pytest.param(lambda: gym.make_vec("CartPole-v1", 2, "async"), 500, marks=pytest.mark.slow),
    ],
)
def test_declared_limits(make, limit):
    with contextlib.closing(make()) as env:
        assert (time_limit(env, None), time_limit(env, 7)) == (limit, 7)


@pytest.mark.parametrize("frameskip", [1, 4])
def test_pooling_shows_both_frames_beneath_other_wrappers_and_changes_nothing_else(frameskip):
    own = TimeLimit(gym.wrappers.TransformReward(Flicker(frameskip), lambda r: r + 100), 2)
    env = adapted(PooledFrames(own), pool_frames=True)
    assert not shows_raw_frames(env.reset()[1])
    for step in (1, 2):
        screen, reward, _, truncated, info = env.step(0)
        assert screen[0, :2].all() and not shows_raw_frames(info)
        assert (reward, truncated) == (100 + frameskip, step == 2)
        assert info["episode_frame_number"] == step * frameskip
    screen, *_, info = own.step(0)
    assert not screen[0, :2].all() and shows_raw_frames(info)


def test_only_games_are_adapted():
    env = cart()
    assert adapted(env, pool_frames=False) is env
    with pytest.raises(upside.UsageError, match="only to the screen"):
        adapted(env, pool_frames=True)


def test_an_old_atari_id_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    monkeypatch.delitem(gym.registry, "PongNoFrameskip-v4", raising=False)
    with pytest.raises(upside.UsageError, match="needs the atari extra"):
        import_family("PongNoFrameskip-v4")
    import_family("Mistyped-v0")


def game(name):
    pytest.importorskip("vizdoom" if name.startswith("Vizdoom") else "ale_py")
    import_family(name)
    return name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments", "repeat", "pooled"),
    [
        ("ALE/Pong-v5", {}, 1, True),
        ("ALE/Pong-v5", {"frameskip": 1}, 4, True),
        ("ALE/Pong-v5", {"obs_type": "ram"}, 1, False),
        ("PongNoFrameskip-v4", {}, 4, True),
        ("Pong-v0", {}, 1, True),
        ("VizdoomBasic-v1", {}, 4, False),
        ("VizdoomBasic-v1", {"frame_skip": 4}, 1, False),
    ],
)
def test_presets_follow_a_games_arguments(name, arguments, repeat, pooled):
    options = upside.Options(env_kwargs=arguments)
    chosen = choose("ppo", {}, resolve(game(name), options), options).algorithm
    assert (chosen.action_repeat, chosen.pool_frames, chosen.frame_stack) == (repeat, pooled, 4)
    assert bool(chosen.resize) == chosen.grayscale == ("obs_type" not in arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ALE/Asteroids-v5", "Asteroids-v0"])
def test_pooling_shows_the_asteroids_of_the_same_game(name):
    plain, pooled = gym.make(game(name)), PooledFrames(gym.make(name))
    lit = np.zeros(2)
    for env in (plain, pooled):
        env.reset(seed=0)
    for action in np.random.default_rng(0).integers(14, size=200):
        (raw, *outcome, _), (both, *same, _) = plain.step(action), pooled.step(action)
        assert outcome == same and (both >= raw).all()
        lit += np.count_nonzero(raw[20:]), np.count_nonzero(both[20:])
    assert (plain.unwrapped.ale.getRAM() == pooled.unwrapped.ale.getRAM()).all()
    assert lit[1] > 1.5 * lit[0]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "async", "vector_entry_point", "envpool"])
def test_the_limit_of_vector_atari(mode):
    if mode == "envpool":
        env = pytest.importorskip("envpool").make_gymnasium("Pong-v5", num_envs=2)
    else:
        env = gym.make_vec(game("ALE/Pong-v5"), 2, mode)
    with contextlib.closing(env):
        assert time_limit(env, None) == 27_000


@pytest.mark.slow
def test_vizdooms_time_out_is_declared_and_truncates_on_a_real_screen():
    level = gym.make(game("VizdoomFreedoom2MAP01-S1-v0"), frame_skip=4)
    assert time_limit(level, None) == 31_500
    with contextlib.closing(adapted(gym.make("VizdoomBasic-v1", frame_skip=7), False)) as env:
        env.reset(seed=0)
        steps = [env.step(0) for _ in range(time_limit(env, None))]
    assert [step[2:4] for step in steps] == [(False, False)] * 42 + [(False, True)]
    assert steps[-1][0]["screen"].any()
