import math

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy import stats
from tasks import train

import upside
from upside.envs.compiled.classic import STAND_INS, stand_in
from upside.envs.compiled.swing_up import SwingUp
from upside.training.launch import training

each_task = pytest.mark.parametrize("name", STAND_INS)
REACH = {
    "CartPole-v1": ([-2.5, -3, -0.25, -3], [2.5, 3, 0.25, 3]),
    "Acrobot-v1": ([-3.1, -3.1, -6, -12], [3.1, 3.1, 6, 12]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "Pendulum-v1": ([-10, -8], [10, 8]),
}


@each_task
def test_spaces_and_time_limit_are_gymnasiums(name):
    ours, theirs = STAND_INS[name], gym.make(name)
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    assert ours.max_episode_steps == theirs.spec.max_episode_steps


@each_task
def test_every_step_equals_gymnasiums(name):
    """Short runs from all over the state space, so that walls, clips and endings are met."""
    theirs, step, rng = (
        gym.make(name).unwrapped,
        jax.jit(STAND_INS[name].step),
        np.random.default_rng(0),
    )
    theirs.action_space.seed(0)
    endings = 0
    for _ in range(300):
        theirs.reset(seed=0)
        state = rng.uniform(*REACH[name]).astype(np.float32)
        theirs.state = state.astype(float)
        for _ in range(5):
            action = theirs.action_space.sample()
            observation, reward, terminated, truncated, _ = theirs.step(action)
            state, outcome = step(state, action, jax.random.key(0))
            np.testing.assert_allclose(
                outcome.observation, observation, rtol=1e-3, atol=1e-3 if "Acro" in name else 2e-5
            )
            assert outcome.reward == pytest.approx(reward, abs=1e-4)
            assert (outcome.terminated, outcome.truncated) == (terminated, truncated)
            if terminated:
                endings += 1
                break
    assert endings > 5 or name == "Pendulum-v1"


@each_task
def test_starts_have_gymnasiums_distribution(name):
    env = gym.make(name)
    theirs = np.array([env.reset(seed=seed)[0] for seed in range(3000)])
    _, ours = jax.vmap(STAND_INS[name].reset)(jax.random.split(jax.random.key(0), 3000))
    assert stats.ks_2samp(np.array(ours), theirs).pvalue.min() > 0.001


def first_report(env, **options):
    reports = training(env, "ppo", {}, upside.Options(**options))
    started = next(reports)
    reports.close()
    return started


def test_a_copy_stands_in_only_for_the_same_task(monkeypatch):
    assert "compiled copy" in first_report("Pendulum-v1").collector
    assert "compiled" not in first_report("Pendulum-v1", env_kwargs={"g": 3.0}).collector
    assert "compiled" not in first_report("Pendulum-v1", compiled=False).collector
    monkeypatch.setattr(gym.spec("Pendulum-v1"), "kwargs", {"g": 3.0})
    assert stand_in("Pendulum-v1") is None


@pytest.mark.slow
def test_the_final_score_comes_from_the_real_environment(monkeypatch):
    real = type(gym.make("CartPole-v1").unwrapped)
    step = real.step
    monkeypatch.setattr(
        real, "step", lambda *given: (lambda o, r, *rest: (o, 7.0, *rest))(*step(*given))
    )
    result = train("CartPole-v1", "a2c", steps=200).verdict.agent
    np.testing.assert_array_equal(result.returns, 7 * result.lengths)


def test_swing_up_follows_the_papers_equations():
    rng = np.random.default_rng(0)
    for x, v, theta, w, a in rng.uniform(-2.45, 2.45, (50, 5)):
        s, c, force = math.sin(theta), math.cos(theta), 10 * np.clip(a, -1, 1)
        dv = (-0.6 * w * w * s + 1.5 * 9.82 * s * c + 4 * force - 0.4 * v) / (4 - 1.5 * c * c)
        dw = (-0.9 * w * w * s * c + 6 * 9.82 * s + 6 * (force - 0.1 * v) * c) / (2.4 - 0.9 * c * c)
        expected = np.array([x, v, theta, w]) + 0.01 * np.array([v, dv, w, dw])
        state, outcome = SwingUp().step(jnp.array([x, v, theta, w]), jnp.array([a]), None)
        np.testing.assert_allclose(state, expected, atol=1e-5)
        reward = (math.cos(expected[2]) + 1) / 2 * math.cos(math.pi * expected[0] / 4.8)
        assert outcome.reward == pytest.approx(reward, abs=1e-5)
        assert outcome.terminated == (abs(expected[0]) > 2.4)


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_swing_up_is_a_proper_gymnasium_environment():
    env = gym.make("upside.envs:SwingUp-v0")
    check_env(env.unwrapped, skip_render_check=True)
    assert env.spec.max_episode_steps == 1000
    assert first_report("SwingUp-v0").collector == "compiled"
