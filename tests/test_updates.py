"""How the algorithms put their losses together, on linear networks whose weights are given."""

import math
from dataclasses import dataclass

import jax
import numpy as np
import optax
import pytest
from trajectories import CONTINUOUS, DISCRETE, blank_state, compiled, lane, shapes_of

import upside
from upside import algorithms
from upside.algorithms.ppo import cloning_loss
from upside.algorithms.reinforce import baseline_loss
from upside.algorithms.sac import UpdateNoise
from upside.buffers.off_policy import ValueScale
from upside.buffers.replay import Batch
from upside.core.experience import Clock
from upside.maths.moments import Moments
from upside.maths.optimiser import Optimiser, soft_update
from upside.maths.returns import Targets, gae_targets
from upside.networks.actor_critic import Actor
from upside.networks.layers import Dense
from upside.storage.arrays import named_leaves

LINEAR = {"net_arch": (), "normalize": False}
BY_REWARD = LINEAR | {"value_unit": "reward"}
LOG_2 = math.log(2)
IDENTITY_CRITIC = {"networks.critic.head.layers.0.weight": 1}  # V(s) = s


def scale_of(unit, low=-99, high=99):
    return ValueScale(Moments(*np.float32([1, unit, 0])), np.float32([low, high]))


def batch_of(spec, *, next_seen=0, next_mask=(True, True), discount=0.5, weight=1.0):
    """Return one transition, from 0 by the action 0, with a reward of 6."""
    step = jax.tree.map(lambda array: array[0], lane(".", spec, next_seen=next_seen, reward=6))
    after = step.next_time_step._replace(mask=np.array([next_mask[: spec.discrete_values]], bool))
    return Batch(
        step.time_step, step.action, step.reward, discount, after, 1, step.valid, None, 0, weight
    )


def test_a_window_bootstraps_at_time_limits_and_at_its_end_but_not_at_terminations():
    window = lane(".L.T. .", seen=[1, 2, 3, 4, 5, 6, 7], next_seen=[2, 8, 4, 9, 6, 9, 4])
    networks = blank_state(upside.PPO(**LINEAR), DISCRETE, IDENTITY_CRITIC).networks

    def targets(networks, window):
        _, value, next_value = networks.evaluate_window(window)
        return gae_targets(window, value, next_value, gamma=0.5, gae_lambda=0.5)

    advantage, returns = compiled(targets, networks, window)
    td = [1 + 2 / 2 - 1, 1 + 8 / 2 - 2, 1 + 4 / 2 - 3, 1 - 4]
    expected = [td[0] + td[1] / 4, td[1], td[2] + td[3] / 4, td[3]]
    assert advantage[:4, 0] == pytest.approx(expected)
    assert returns[:4, 0] == pytest.approx(np.add(expected, [1, 2, 3, 4]))
    assert advantage[6, 0] == pytest.approx(1 + 4 / 2 - 7)


def test_the_actor_critic_losses_add_their_terms():
    """π is ½ for either action, or 1 where the other is masked. V is 0."""
    steps = lane("..  ")._replace(log_prob=np.log(np.float32([[0.25], [1], [1], [1]])))
    steps.time_step.mask[1, 0, 1] = False
    targets = Targets(*np.float32([[[3], [-1], [99], [99]], [[2], [4], [99], [99]]]))
    settings = LINEAR | {"vf_coef": 0.1, "ent_coef": 0.5}
    networks = blank_state(upside.PPO(**settings), DISCRETE).networks
    each = upside.PPO(**settings).loss, upside.A2C(**settings).loss, cloning_loss
    (ppo, metrics), (a2c, _), (cloning, _) = compiled(
        lambda *given: [loss(*given) for loss in each], networks, steps, targets
    )
    value_loss, entropy = (4 + 16) / 2, LOG_2 / 2
    assert metrics == pytest.approx(
        {
            "policy_loss": -(1.2 * 3 - 1) / 2,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": (2 - 1 - LOG_2) / 2,
            "clip_fraction": 1 / 2,
        }
    )
    assert ppo == pytest.approx(-1.3 + 0.1 * value_loss - 0.5 * entropy)
    assert a2c == pytest.approx(3 * LOG_2 / 2 + 0.1 * value_loss - 0.5 * entropy)
    assert cloning == pytest.approx(LOG_2 / 2 + value_loss - 0.05 * entropy)


def test_ppo_starts_each_window_at_a_ratio_of_one_and_logs_what_its_critic_explains():
    algorithm = upside.PPO(net_arch=(), n_epochs=1, gamma=0)
    weights = IDENTITY_CRITIC | {"networks.actor.head.layers.0.weight": [1, -1]}
    state = blank_state(algorithm, DISCRETE, weights)
    window = lane(".. ", seen=[1, 3, 9], reward=[1, 5, 99])
    window.time_step.mask[0, 0, 1] = False
    _, metrics = compiled(algorithm.learn, state, window, Clock(1.0), jax.random.key(0))
    assert metrics["explained_variance"] == pytest.approx(1 - 1 / 4)
    assert (metrics["approx_kl"], metrics["clip_fraction"]) == pytest.approx((0, 0), abs=1e-6)
    assert metrics["policy_loss"] == pytest.approx(0, abs=1e-5)  # advantages 0 and 2, centred


def test_the_memory_is_wiped_where_an_episode_begins_inside_a_sequence():
    """With no weights, the GRU halves its memory at each step."""
    actor = blank_state(upside.PPO(**LINEAR, memory=True, memory_size=1), DISCRETE).networks.actor
    steps = jax.tree.map(lambda array: array.swapaxes(0, 1)[:, 1:], lane("..L."))
    features = compiled(Actor.encode_sequences, actor, np.full((1, 3, 1), 8.0), steps.time_step)
    assert features[0, :, -1].tolist() == [4, 2, 0]


@pytest.mark.parametrize("name", sorted({*algorithms.CLASS_NAMES} - {"sac"}))
def test_no_policy_takes_an_illegal_action(name):
    """All values tie, so without the mask the first would be the likeliest."""
    algorithm = algorithms.named(name)()
    policy = jax.tree.map(
        lambda like: np.ones(like.shape, like.dtype),
        jax.eval_shape(algorithm.policy, shapes_of(algorithm, DISCRETE)),
    )
    seen = jax.tree.map(lambda array: array[0, 0], lane(".").time_step)

    def act(policy, mask, noise):
        return policy(policy.initial_carry(noise[0]), seen._replace(mask=mask), noise)[1]

    noise = np.full(DISCRETE.noise_size, 0.5, np.float32)
    actions = compiled(jax.vmap(act, (None, 0, None)), policy, np.eye(2, dtype=bool), noise)
    assert actions.tolist() == [[0], [1]]


def test_new_return_statistics_leave_the_values_as_they_were():
    """V(s) = 10 + 2 (3 s + 1). The returns 8 and 12 are joined by 18 and 22."""
    given = {"returns.size": 2, "returns.mean": 10, "returns.variance": 4}
    given |= {"head.layers.0.weight": 3, "head.layers.0.bias": 1}
    arrays = {f"networks.critic.{name}": value for name, value in given.items()}
    critic = blank_state(upside.PPO(**LINEAR), DISCRETE, arrays).networks.critic

    def observed(critic, features):
        after = critic.observe(np.float32([18, 22, 99]), np.array([True, True, False]))
        errors = after.squared_error(features, np.float32([12, 53]))
        return critic(features), after(features), after.returns, errors

    before, after, returns, errors = compiled(observed, critic, np.float32([[0], [2]]))
    assert before == pytest.approx([12, 24], rel=1e-4) and after == pytest.approx(before)
    assert (returns.size, returns.mean, returns.variance) == (4, 15, 4 + 25)
    assert errors == pytest.approx([0, 29**2 / 29], rel=1e-3, abs=1e-6)


def test_action_values_are_in_units_of_the_rewards_root_mean_square():
    def observed(window):
        scale = ValueScale.empty().observe(window)
        return scale.reward_size, scale.return_size(6), scale.bounds(0.5, scale.reward_size)

    unit, by_return, bounds = compiled(observed, lane(".. ", reward=[1, 7, 99]))
    assert unit == pytest.approx(5) and bounds == pytest.approx((0, 7 / 5 * 2))
    assert by_return == pytest.approx(math.sqrt((4 * 6 / 3) ** 2 + 9 * 6 / 2))


def test_reinforce_credits_a_time_limit_with_the_critics_value():
    algorithm = upside.REINFORCE(**LINEAR, gamma=0.5)
    state = blank_state(algorithm, DISCRETE, {"critic.head.layers.0.weight": 1})
    for story, last in ((".L ", 2 + 8 / 2), (".T ", 2)):
        episode = lane(story, next_seen=8, reward=[1, 2, 99])
        assert compiled(algorithm.credits, state, episode)[:2, 0] == pytest.approx(
            [1 + last / 2, last]
        )


def test_reinforces_losses():
    """π is ½ for either action, or 1 where the other is masked. V is 0."""
    algorithm = upside.REINFORCE(**LINEAR, ent_coef=0.5, n_episodes=4)
    state, steps = blank_state(algorithm, DISCRETE), lane(".T ")
    steps.time_step.mask[1, 0, 1] = False
    credit = np.float32([[6], [2], [99]])
    loss, (features, _) = compiled(algorithm.loss, state.actor, state, steps, credit, 2.0)
    assert loss == pytest.approx((6 / 2 * LOG_2 - 0.5 * LOG_2) / 4)
    assert compiled(baseline_loss, state.critic, features, credit, steps.valid) == (36 + 4) / 2


Q_VALUES = {
    "learner.online.head.layers.0.bias": [4, 9],
    "learner.target.head.layers.0.bias": [7, 2],
}


@pytest.mark.parametrize(
    ("double", "next_mask", "highest", "next_value"),
    [
        (True, (True, True), 99, 2),
        (False, (True, True), 99, 7),
        (True, (True, False), 99, 7),
        (False, (False, True), 99, 2),
        (False, (True, True), 3, 3 / 2 / (1 - 0.5)),
    ],
)
def test_dqn_targets_take_the_best_legal_next_action(double, next_mask, highest, next_value):
    algorithm = upside.DQN(**BY_REWARD, dueling=False, double=double, gamma=0.5, buffer_size=1)
    online, target, _ = blank_state(algorithm, DISCRETE, Q_VALUES).learner
    batch, scale = batch_of(DISCRETE, next_mask=next_mask), scale_of(2, high=highest)
    assert compiled(algorithm.targets, online, target, batch, scale) == 6 / 2 + 0.5 * next_value


def test_dqn_weighs_its_loss_and_explores_only_legal_actions():
    algorithm = upside.DQN(**BY_REWARD, dueling=False, buffer_size=1)
    state, batch = blank_state(algorithm, DISCRETE, Q_VALUES), batch_of(DISCRETE, weight=0.5)
    loss, (errors, _) = compiled(algorithm.loss, state.learner.online, batch, np.float32([1]))
    assert (loss, errors) == (0.5 * 9, 4 - 1)

    seen = jax.tree.map(lambda array: array[0], batch.time_step)._replace(
        mask=np.array([1, 0], bool)
    )
    noise = np.random.default_rng(0).uniform(0.01, 0.99, (50, DISCRETE.noise_size))
    policy = algorithm.replace(exploration_final_eps=0.5).policy(state)
    assert not compiled(jax.vmap(lambda u: policy(np.zeros(0), seen, u)[1]), noise).any()


def test_dueling_adds_centred_advantages_to_the_states_value():
    bias = {"learner.online.head.layers.0.bias": [1, 5, 10]}
    online = blank_state(upside.DQN(**BY_REWARD, buffer_size=1), DISCRETE, bias).learner.online
    assert compiled(lambda: online(np.zeros((1, 1)), np.ones((1, 2), bool))).tolist() == [[[8, 12]]]


def test_one_dqn_iteration_sets_priorities_and_moves_the_target_network():
    """Q(s, a) is 4 and the reward is 1 unit, so δ is 3. Two steps move the target twice."""
    settings = {"n_envs": 1, "updates_per_step": 1, "learning_starts": 0, "batch_size": 4}
    settings |= {"target_update_interval": 1, "tau": 0.5, "learning_rate": 1e-9}
    algorithm = upside.DQN(**BY_REWARD, **settings, dueling=False, prioritized=True, buffer_size=1)
    state = blank_state(algorithm, DISCRETE, Q_VALUES | {"replay.priorities.highest": 1})
    after, metrics = compiled(
        algorithm.learn, state, lane("TT", reward=5), Clock(9.0), jax.random.key(0)
    )
    assert metrics == pytest.approx({"loss": 9, "value": 4 * 5})
    assert after.replay.priorities.highest == pytest.approx(3**0.6, rel=1e-4)
    assert after.learner.target.head.layers[0].bias == pytest.approx([4 + 3 / 4, 9 - 7 / 4])


@pytest.mark.parametrize(
    ("ent_coef", "alpha", "target_entropy", "alpha_step"),
    [(None, 0.25, 3, 1), (1.0, 1 / 2, -3, -1)],
)
def test_one_sac_update(ent_coef, alpha, target_entropy, alpha_step):
    """With no noise, a = tanh(0) and log π(a) = −log σ − ½ log 2π, where log σ = 7/2 − 5."""
    algorithm = upside.SAC(**LINEAR, ent_coef=ent_coef, tau=0.25, pessimism=1, buffer_size=1)
    given = {"actor.head.layers.0.bias": [0, -0.7], "actor.log_temperature": math.log(0.25)}
    given |= {f"target.twins.{i}.layers.0.bias": value for i, value in enumerate((8, 4))}
    given |= {"target.twins.1.layers.0.weight": [[1], [0]]}  # Q_target = 4 + s
    given |= {f"critics.twins.{i}.layers.0.weight": [[0], [-1]] for i in range(2)}  # Q = −a
    learner = blank_state(
        algorithm, CONTINUOUS, {f"learner.{k}": v for k, v in given.items()}
    ).learner
    noise = UpdateNoise(None, *np.zeros((2, 1, 1), np.float32))
    batch = batch_of(CONTINUOUS, next_seen=2)
    after, metrics = compiled(algorithm.update, learner, batch, noise, 2.0, target_entropy, 0.1)
    log_prob = 1.5 - 0.5 * math.log(math.tau)
    assert metrics["entropy"] == pytest.approx(-log_prob, rel=1e-5)
    assert metrics["loss"] == pytest.approx((6 / 2 + 0.5 * (6 - alpha * log_prob)) ** 2, rel=1e-5)
    # Adam's first step moves each weight by the learning rate, downhill.
    moved = jax.tree.map(lambda new, old: (new - old) / 0.1, after.actor, learner.actor)
    assert moved.log_temperature == pytest.approx(alpha_step, rel=1e-3)
    assert moved.head.layers[0].bias == pytest.approx([-1, 1], rel=1e-3)  # lower a, wider π
    assert after.target.twins[1].layers[0].bias == pytest.approx(4 + 0.25 * (0.1 - 4), rel=1e-5)


def test_sac_moves_its_actor_only_at_every_so_many_updates():
    settings = {"n_envs": 1, "learning_starts": 0, "batch_size": 4, "buffer_size": 1}
    algorithm = upside.SAC(**LINEAR, **settings, policy_delay=3)
    window, state = lane("." * 6, CONTINUOUS), blank_state(algorithm, CONTINUOUS)
    after, _ = compiled(algorithm.learn, state, window, Clock(9.0), jax.random.key(0))
    assert (after.learner.critic_opt_state[1].count, after.learner.actor_opt_state[1].count) == (
        6,
        2,
    )


def test_weight_norm_scales_the_weights_into_each_hidden_unit_and_no_others():
    given = {"0.weight": [[3, 0.5], [4, 0]], "1.weight": [[6], [8]]}
    given = {f"learner.critics.twins.0.layers.{name}": value for name, value in given.items()}
    algorithm = upside.SAC(net_arch=2, buffer_size=1)
    twin = blank_state(algorithm, CONTINUOUS, given).learner.critics.twins[0]
    hidden, last = compiled(algorithm.constrained, twin).layers
    assert hidden.weight == pytest.approx(np.array([[0.6, 1], [0.8, 0]]))
    assert last.weight.tolist() == [[6], [8]]
    assert algorithm.replace(weight_norm=False).constrained(twin) is twin


def test_sacs_target_entropy_starts_one_higher_for_each_dimension():
    aim = upside.SAC(exploration_fraction=0.5).scheduled_target_entropy
    assert [aim(CONTINUOUS, Clock.at(steps, 100)) for steps in (0, 25, 80)] == [0, -0.5, -1]


def test_a_soft_update_moves_a_share_of_the_way():
    assert soft_update({"a": 4.0}, {"a": 8.0}, 0.25) == {"a": 5}


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", "udrl"])
def test_weight_decay_reaches_every_weight_and_no_statistic(name):
    algorithm = algorithms.named(name)(net_arch=(2,))
    state = blank_state(algorithm, CONTINUOUS if name == "sac" else DISCRETE)
    network = {
        "ppo": lambda: state.networks,
        "dqn": lambda: state.learner.online,
        "sac": lambda: state.learner.critics,
        "udrl": lambda: state.behaviour,
    }[name]()
    ones, optimiser = (
        jax.tree.map(np.ones_like, network),
        Optimiser(optax.adamw(1.0, weight_decay=2)),
    )
    after = compiled(lambda x: optimiser.step(x, x, optimiser.init(x), 0.1)[0], ones)
    nodes = jax.tree.leaves(after, is_leaf=lambda node: isinstance(node, Dense))
    assert {isinstance(node, Dense) for node in nodes} == {True, False}
    for node in nodes:
        for array in jax.tree.leaves(node):
            np.testing.assert_allclose(array, 1 - 0.1 * 3 * isinstance(node, Dense), rtol=1e-5)


def test_statistics_do_not_count_in_the_gradients_norm():
    optimiser, tree = (
        Optimiser.named("sgd", max_norm=1),
        (np.float32(2), Moments(*np.float32([9] * 3))),
    )
    assert compiled(lambda x: optimiser.step(x, x, optimiser.init(x), 0.5)[0][0], tree) == 1.5


@pytest.mark.slow
def test_an_algorithm_takes_another_optax_chain():
    @dataclass(frozen=True, kw_only=True)
    class Decayed(upside.A2C):
        optimiser = Optimiser(optax.adamw(1.0, weight_decay=100))

    algorithm = Decayed(net_arch=(), learning_rate=0.01, lr_schedule="constant")
    state = blank_state(algorithm, DISCRETE, {"networks.actor.head.layers.0.weight": 50})
    window = lane("..", seen=[1, 3], reward=[4, 2])._replace(terminated=np.ones((2, 1), bool))
    after, _ = compiled(algorithm.learn, state, window, Clock(1.0), jax.random.key(0))
    arrays = dict(named_leaves(after.networks))
    assert abs(arrays["actor.head.layers.0.weight"]).max() < 0.02
    assert (arrays["actor.encoder.normaliser.numbers.mean"], arrays["critic.returns.mean"]) == (
        2,
        3,
    )
