"""Commands on the return and on info metrics, and the parts that udrl-advantage is made of."""

import json
from pathlib import Path

import imageio_ffmpeg
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tasks import Collect, host_loop, next_experience, play, train
from trajectories import DISCRETE, blank_state, compiled, lane

import upside
from upside.algorithms.udrl_advantage.algorithm import HeadNetworks, LabelledSteps
from upside.algorithms.udrl_advantage.calibration import Calibration
from upside.algorithms.udrl_advantage.commands import CommandRange, CommandState
from upside.algorithms.udrl_advantage.late_rewards import LateRewards
from upside.cli.main import run
from upside.maths.batches import Rows
from upside.maths.returns import at_the_end, so_far

SETTINGS = {"commands": "share", "net_arch": 32, "batch_size": 64, "learning_rate": 5e-3}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:os.fork")  # in the reader of videos
def test_one_agent_delivers_what_it_is_asked_for(capfd):
    agent = train("tasks:Collect", "udrl-advantage", settings=SETTINGS, steps=60_000, out="run")
    assert agent.verdict.agent.mean == 8
    for wanted in (4, 5, 7):
        assert play(agent, Collect(), 1, desired_return=wanted)[1] == wanted
        assert play(agent, Collect(), 1, desired={"share": wanted / 8})[1] == wanted
    with pytest.warns(upside.OutOfRange, match=r"return of 50 is outside.* to 8\."):
        assert play(agent, Collect(), 1, desired_return=50)[1] == 8
    with pytest.raises(upside.UsageError, match="Did you mean 'share"):
        agent.reset(desired={"shar": 1})

    assert run("evaluate run --desired share=0.5 --episodes 8 --json".split()) == 0
    assert json.loads(capfd.readouterr().out)["figures"]["share/last"] == pytest.approx(
        0.5, abs=0.05
    )
    assert run("evaluate run --sweep --asked 4 6 9 --episodes 8".split()) == 0
    output = capfd.readouterr()
    assert "◆" in output.out and "warning: a return of 9" in output.err
    assert Path("run/sweep.png").read_bytes().startswith(b"\x89PNG")
    swept = upside.sweep(agent, of="share", episodes=8)
    assert len(swept.asked) >= 4 and swept.to_json()["mean_miss"] < 0.08
    assert upside.export(agent, "agent.onnx") == 1200

    for video in ("clip.mp4", "clip.gif"):
        assert run(f"watch run --video {video} --episodes 2 --desired-return 5 --json".split()) == 0
        assert json.loads(capfd.readouterr().out)["returns"] == [5, 5]
        about, *frames = imageio_ffmpeg.read_frames(video)
        assert about["size"] == (48, 32)
        assert frames[0][0] < 10 and frames[-1][0] > 230


@pytest.mark.slow
def test_an_info_metric_that_never_comes_is_named():
    with pytest.raises(upside.EnvironmentFault, match=r"no number 'fill' in info.*it had: share"):
        train(Collect, "udrl-advantage", settings={"commands": "fill/mean"})


@pytest.mark.slow
@pytest.mark.parametrize("late", [True, False])
def test_late_rewards_go_back_to_the_steps_that_earned_them(late):
    with host_loop(Collect, upside.REINFORCE(), delay_rewards=late) as loop:
        spec = loop.collector.spec
        redistribute, state = (
            jax.jit(LateRewards.redistribute, static_argnums=2),
            LateRewards.empty(spec),
        )
        for iteration in range(20):
            episodes = next_experience(loop, iteration)
            state, rewards = redistribute(state, episodes, spec)
            np.testing.assert_allclose(rewards.sum(0), episodes.reward.sum(0), atol=1e-3)
    taken = episodes.action[:7, :, 0]
    assert bool(state.late) == late
    assert np.ptp(rewards[:7] - taken) < 0.1


@given(st.integers(0, 2**31))
def test_sums_so_far_and_final_values_equal_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    values, ends = rng.integers(-9, 9, 12).astype(np.float32), np.append(rng.random(11) < 0.3, True)
    episodes = np.split(values, np.flatnonzero(ends)[:-1] + 1)
    assert jax.jit(so_far)(values, np.roll(ends, 1)).tolist() == [
        x for e in episodes for x in e.cumsum()
    ]
    assert jax.jit(at_the_end)(values, ends).tolist() == [e[-1] for e in episodes for _ in e]


@jax.jit
def _doubled_and_drawn(values, valid):
    rows = Rows.of(valid)
    return rows.map(lambda x: 2 * x, values, chunk=4), rows.draw(values, jnp.int32(1), 0, 200)


@given(st.lists(st.booleans(), min_size=15, max_size=15).filter(any))
def test_rows_reach_every_valid_step_and_no_other(flags):
    values, valid = np.arange(1, 16).reshape(5, 3), np.reshape(flags, (5, 3))
    doubled, drawn = _doubled_and_drawn(values, valid)
    assert (doubled == 2 * values * valid).all()
    assert set(drawn.tolist()) == set(values[valid])


def test_calibration_undoes_a_steady_bias_and_ignores_one_wild_episode():
    def command_for_a_quarter(obtained):
        return Calibration.empty().observe(asked, obtained, np.ones(400, bool)).command_for(0.25)

    asked = np.linspace(0, 1, 400, dtype=np.float32)
    wild = asked + 0.7 * (np.arange(400) == 100)
    assert compiled(command_for_a_quarter, asked**2) == pytest.approx(0.5, abs=0.02)
    assert compiled(command_for_a_quarter, wild) == pytest.approx(0.25, abs=0.002)


def return_of(desired, horizon=DISCRETE.limit, steps=1):
    """Return the command for a return at each of some steps, with nothing obtained yet."""
    carry = np.float32([desired or 0, desired is not None, horizon, 0])
    return CommandState(*np.tile(carry[:, None, None, None], (1, steps, 1, 1)))


@pytest.mark.parametrize(
    ("horizon", "due_at"), [(DISCRETE.limit, [20]), (5, [5, 20]), (12, [12, 20])]
)
def test_a_command_is_due_at_its_horizon_and_not_at_a_limit_that_episodes_outlast(horizon, due_at):
    seen = CommandRange(np.float32([0]), np.float32([50]), np.float32(20), DISCRETE)
    command, episode = return_of(1, horizon, steps=20), lane("." * 19 + "T")
    reward, due = compiled(
        CommandRange.reward, seen, command, episode.next_time_step, episode.terminated
    )
    assert (np.flatnonzero(due) + 1).tolist() == due_at
    assert reward == pytest.approx(-due.astype(float) * (np.log(1 + 0.02 / 0.02) + 8 * 0.02))
    features = compiled(CommandRange.features, seen, command, episode.time_step)
    steps_left = 30 * (2 / features[:, 0, -1] - 1)
    expected = [min(end for end in due_at if end > step) - step for step in range(20)]
    assert steps_left == pytest.approx(expected, abs=1e-3)


def test_the_pace_of_a_command_is_that_of_episodes_which_outlast_the_limit():
    """Returns lie between 0 and 50 after 20 steps. 25 needs the middle pace, and has kept to it."""
    seen = CommandRange(np.float32([0]), np.float32([50]), np.float32(20), DISCRETE)
    obtained = np.float32(25 / 20 * np.arange(20))[:, None, None]
    command = return_of(25, steps=20)._replace(obtained=obtained)
    features = compiled(CommandRange.features, seen, command, lane("." * 20).time_step)
    assert features[:, 0, 4] == pytest.approx(np.zeros(20), abs=1e-5)


@pytest.mark.slow
def test_an_episode_that_outlasts_the_limit_is_credited_whole():
    """V is 0, and nothing is discounted."""
    algorithm = upside.AdvantageUDRL(net_arch=(), gamma=1, gae_lambda=1)
    obtained = 2 * np.arange(-1, 31, dtype=np.float32).clip(0)  # a carry lags by one reward
    command = return_of(None, steps=32)._replace(obtained=obtained[:, None, None])
    episode = lane("." * 19 + "T" + " " * 12, reward=2)._replace(carry=np.concatenate(command, -1))

    def observed(state, steps):
        state, steps = algorithm.observe(state, steps, np.True_, tail=0.25)
        critic, rows = state.learners[0].critic, Rows.of(steps.valid)
        advantages = algorithm.advantages(state, critic, steps, command, rows)[0]
        return state.behaviour.command_range, advantages[:20, 0, 0]

    seen, advantages = compiled(observed, blank_state(algorithm, DISCRETE), episode)
    assert (seen.low, seen.high, seen.length) == (40, 40, 20)
    assert advantages.tolist() == list(range(40, 0, -2))


@pytest.mark.parametrize(
    ("story", "desired", "expected"),
    [("L ", None, 1 + 8 / 2 - 3), ("T ", None, 1 - 3), ("L ", 5, 1 - 3)],
)
def test_a_time_limit_is_bootstrapped_unless_the_return_is_commanded(story, desired, expected):
    """V is the observation."""
    algorithm = upside.AdvantageUDRL(net_arch=(), gamma=0.5)
    weights = {"learners.0.critic.head.layers.0.weight": np.eye(9, 2) * [1, 0]}

    def advantages(state, steps, command):
        critic = state.learners[0].critic
        return algorithm.advantages(state, critic, steps, command, Rows.of(steps.valid))[0]

    state, steps = blank_state(algorithm, DISCRETE, weights), lane(story, seen=3, next_seen=8)
    found = compiled(advantages, state, steps, return_of(desired, steps=2))
    assert found[0, 0, 0] == pytest.approx(expected)


def test_the_loss_is_the_cross_entropy_of_the_action_given_its_advantage():
    """g is (log 3, 0), so an advantage of 1 gives the first action ¾, and one of −1 gives it ¼."""
    algorithm, steps = upside.AdvantageUDRL(net_arch=(), ent_coef=0.5), lane("..", action=[0, 1])
    bias = {"behaviour.heads.0.layers.0.bias": [0, 0, 0, 0, np.log(3), 0]}
    state = blank_state(algorithm, DISCRETE, bias)
    batch = LabelledSteps(
        *jax.tree.map(lambda x: x[:, 0], (steps.time_step, return_of(None, steps=2), steps.action)),
        advice=np.zeros((2, 2)),
        advantage=np.float32([1, -1]),
        returns=np.float32([[2, 0], [0, 0]]),
    )
    networks = HeadNetworks(
        state.behaviour.encoder, state.behaviour.heads[0], state.learners[0].critic
    )
    entropy = -0.75 * np.log(0.75) - 0.25 * np.log(0.25)
    loss, _ = compiled(algorithm.loss, networks, state.behaviour, batch)
    assert loss == pytest.approx(-np.log(0.75) + 4 / 4 - 0.5 * entropy, rel=1e-5)
    batch.time_step.mask[:] = np.eye(2)  # each action was the only legal one
    assert compiled(algorithm.loss, networks, state.behaviour, batch)[0] == pytest.approx(4 / 4)
