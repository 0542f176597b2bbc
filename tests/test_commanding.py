"""Orders on the return and on figures from `info`, and the parts that udrl-advantage is made of."""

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
from upside.maths.calibration import Calibration
from upside.maths.late_rewards import LateRewards

import upside
from upside.cli.main import run
from upside.maths.batches import Rows
from upside.maths.returns import at_the_end, so_far

SETTINGS = {"commands": "share", "net_arch": 32, "batch_size": 64, "learning_rate": 5e-3}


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


def test_a_figure_that_never_comes_is_named():
    with pytest.raises(upside.EnvironmentFault, match=r"no number 'fill' in info.*it had: share"):
        train(Collect, "udrl-advantage", settings={"commands": "fill/mean"})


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
    asked, everyone = jnp.linspace(0, 1, 400), jnp.ones(400, bool)
    biased = Calibration.empty().observe(asked, asked**2, everyone)
    assert biased.order_for(0.25) == pytest.approx(0.5, abs=0.02)
    wild = Calibration.empty().observe(asked, asked.at[100].add(0.7), everyone)
    assert wild.order_for(0.25) == pytest.approx(0.25, abs=0.002)
