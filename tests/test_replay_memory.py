"""Memory in the learners that replay: its features in a minibatch are those that acted."""

import jax
import numpy as np
import pytest
from awkward_envs import RememberCue
from gymnasium import spaces
from tasks import Counter, host_loop, interrupt, next_experience, outcome, resume, train

import upside
from upside import algorithms


@pytest.mark.slow
@pytest.mark.parametrize("prioritized", [False, True])
def test_unrolled_memory_equals_the_carry_that_acted_across_endings_and_the_wrap(prioritized):
    settings = {"n_envs": 2, "buffer_size": 1, "updates_per_step": 1, "noise_hold": 4}
    algorithm = upside.DQN(
        **settings, memory=True, memory_size=5, sequence_length=6, prioritized=prioritized
    )
    with host_loop(Counter, algorithm) as loop:
        state, spec = loop.position.state.tree, loop.spec
        online, replay = state.learner.online, state.replay

        @jax.jit
        def drawn(replay, draws):
            batch = replay.sample(draws, spec, 0.5, 3, unroll=6)
            seen = online.encoder(batch.time_step), online.encoder(batch.next_time_step)
            return batch, online.features(batch), seen

        for window in range(5):
            replay = jax.jit(type(replay).add)(replay, next_experience(loop, window))
            draws = np.random.default_rng(window).random((2, 40), np.float32)
            batch, (now, later), seen = jax.tree.map(np.asarray, drawn(replay, draws))
            slot, lane = np.divmod(batch.slot_index, 2)
            following = (slot + batch.depth) % replay.shape[0], lane
            carries, valid = np.asarray(replay.slots.carry), batch.valid
            goes_on = valid & (batch.discount > 0)
            acted_later = goes_on & np.asarray(replay.slots.acted)[following]
            assert valid.mean() > 0.7 and acted_later.any() and abs(carries).max() > 0.1
            assert now[valid] == pytest.approx(np.c_[seen[0], carries[slot, lane]][valid], abs=1e-5)
            assert later[goes_on, :2] == pytest.approx(seen[1][goes_on])
            assert later[acted_later, 2:] == pytest.approx(
                carries[following][acted_later], abs=1e-5
            )


class RepeatSign(RememberCue):
    """The same with a continuous action, whose third says which cue it was."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Box(0, 3, (1,))

    def _advance(self, action):
        over = self.t == 4
        return over * (1 - abs(float(action[0]) - self.cue - 0.5)), over, False


@pytest.mark.slow
@pytest.mark.parametrize(("name", "env"), [("dqn", RememberCue), ("sac", RepeatSign)])
def test_a_cue_is_remembered_resumed_exactly_and_exported(name, env):
    small = {"net_arch": (32,), "batch_size": 64, "memory_size": 16, "sequence_length": 8}
    algorithm = algorithms.named(name)(
        **small, memory=True, noise_hold=4, hold_fraction=0.8, learning_starts=400
    )
    agent = train(env, algorithm, steps=6_000, out="whole")
    assert agent.verdict.agent.mean > 0.85
    interrupt(env, algorithm, at=3_000, steps=6_000, out="parts")
    resume("parts", env)
    assert outcome("parts") == outcome("whole")
    assert upside.export("whole", "agent.onnx", env)
