"""The run folder, evaluation and the verdict."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from awkward_envs import RememberCue, ReusedArray
from tasks import Constant, Counter, train

import upside
from upside import algorithms
from upside.core.options import Options
from upside.core.reports import Evaluation
from upside.envs.source import Source, resolve
from upside.evaluation.diagnosis import what_holds_it_back
from upside.task.probe import Traits
from upside.training.presets import choose, presets
from upside.training.state import TrainerState


def test_the_folder_holds_settings_versions_metrics_and_figures():
    agent = train(
        "tasks:Counter", "a2c", settings={"gamma": 0.9}, steps=1000, out="run", tensorboard=True
    )
    run, result = (
        json.loads(Path("run", name).read_text()) for name in ("run.json", "result.json")
    )
    assert (run["format"], run["settings"]["gamma"], run["options"]["steps"]) == (2, 0.9, 1000)
    assert {"upside", "jax", "gymnasium", "python"} <= run["versions"].keys()
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [row["steps"] for row in rows] == list(range(128, 1025, 128))
    for row in rows:
        assert row["info/count/sum"] == pytest.approx(row["return"])
        assert row["info/count/last"] == pytest.approx(row["length"])
        assert row["info/count/mean"] == pytest.approx((row["length"] + 1) / 2)
    assert result["returns"] == upside.evaluate(agent, episodes=16).returns.tolist()
    (events,) = Path("run/tensorboard").iterdir()
    assert b"info/count/last" in events.read_bytes()


def test_a_run_is_never_overwritten():
    agent = train(Counter, "a2c", steps=1, out="run")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    for attempt in (lambda: train(Counter, out="run"), lambda: agent.save("run")):
        with pytest.raises(upside.UsageError, match="already holds a run"):
            attempt()
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}


def test_damaged_and_newer_files_say_so():
    train(Counter, "a2c", steps=1).save("run")
    policy = Path("run/policy.safetensors")
    whole = policy.read_bytes()
    for data, message in [
        (whole[:-9], "damaged"),
        (b"", "damaged"),
        (whole.replace(b'format\\": 2', b'format\\": 9'), "newer"),
    ]:
        policy.write_bytes(data)
        with pytest.raises(upside.UsageError, match=message):
            upside.load("run")


def test_someone_elses_run_imports_nothing_unless_it_is_named():
    train("tasks:Counter", "a2c", steps=1, out="run")
    shutil.copytree("run", "theirs")
    Path("trap.py").write_text("open('sprung', 'w').close()\nfrom tasks import Counter")
    Path("theirs/run.json").write_text(
        Path("run/run.json").read_text().replace("tasks:", "trap.py:")
    )
    with pytest.raises(upside.UsageError, match=r"would run trap\.py:Counter"):
        upside.evaluate("theirs")
    assert not Path("sprung").exists()
    assert upside.evaluate("theirs", "trap.py:Counter").mean == upside.evaluate("run").mean


def test_evaluation_favours_no_length_and_refuses_other_spaces():
    agent = train(Counter, "a2c", steps=1)
    lengths = [Counter().reset(seed=2**30 + i)[0][1] for i in range(50)]
    assert upside.evaluate(agent, Counter, episodes=50).lengths.tolist() == lengths
    with pytest.raises(upside.UsageError, match="trained with the observation space"):
        upside.evaluate(agent, Constant)
    with pytest.raises(upside.UsageError, match=r"shape \(3,\)"):
        agent.act(np.zeros(3), info={"action_mask": [1, 1, 1]})


@pytest.mark.slow
def test_until_stops_early_and_the_baseline_plays_the_same_episodes():
    agent = train(
        ReusedArray, "a2c", until=3.9, baseline=lambda observation, info: observation.argmax()
    )
    verdict = agent.verdict
    assert agent.steps < 20_000
    assert verdict.learned and verdict.agent.mean == verdict.yardsticks["baseline"].mean == 4
    assert "level with your baseline" in verdict.remarks[-1]
    assert verdict.yardsticks["random"].mean < 2.5


def test_a_faulty_baseline_is_refused_before_training():
    with pytest.raises(upside.UsageError, match=r"rule\(observation, info\), raised KeyError"):
        train(Counter, baseline=lambda observation, info: info["absent"], out="run")
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "steps", "reason"),
    [
        (Constant, 2000, "nothing to learn from"),
        (RememberCue, 20_000, "memory=true"),
        (RememberCue, 1, "more steps"),
    ],
)
def test_a_failure_to_learn_is_said_with_its_likely_reason(env, steps, reason):
    verdict = train(env, "a2c", steps=steps, eval_episodes=100).verdict
    assert not verdict.learned
    assert "did not learn" in verdict.remarks[0] and reason in verdict.remarks[1]


class Pushes(Constant):
    """Pays for a small action."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, -abs(float(action[0]) - 0.1), *rest


@pytest.mark.slow
def test_a_policy_that_sits_at_a_bound_is_said_to():
    reckless = upside.ES(learning_rate=1e3, net_arch=(), normalize=False, n_delta=2)
    verdict = train(lambda: Pushes(20, continuous=True), reckless, steps=1).verdict
    assert not verdict.learned and "bound of its action" in verdict.remarks[1]


@pytest.mark.parametrize(("curve", "said"), [([0, 1, 2, 9], True), ([0, 8, 9, 9], False)])
def test_an_agent_that_learned_is_told_if_its_return_was_still_rising(curve, said):
    rows = [{"return": value, "episodes": 10} for value in np.repeat(curve, 3)]
    agent, random = (Evaluation(np.array([mean - 1, mean + 1]), np.ones(2)) for mean in (9, 0))
    remarks = what_holds_it_back(agent, random, rows, SimpleNamespace(traits=Traits()), False)
    assert ["still rising" in remark for remark in remarks] == [True] * said


class Alternate(Constant):
    """Pays for changing the action, which it does not show. The likeliest action earns nothing."""

    last = None

    def step(self, action):
        observation, _, *rest = super().step(action)
        reward, self.last = float(self.steps > 1 and action != self.last), action
        return observation, reward, *rest


@pytest.mark.slow
def test_the_agent_samples_where_its_likeliest_action_gets_stuck():
    train(Alternate, "a2c", steps=2000, out="run")
    assert upside.evaluate("run", Alternate).mean > 1.5
    assert upside.evaluate("run", Alternate, deterministic=True).mean == 0


@pytest.mark.slow
def test_divergence_is_reported_as_such():
    algorithm = upside.REINFORCE(optimizer="sgd", learning_rate=1e30, baseline="none")
    with pytest.raises(upside.UpsideError, match="diverged"):
        train(lambda: Constant(continuous=True), algorithm, steps=2000)


def test_every_preset_is_valid():
    for env, table in presets().items():
        for name in table.keys() - {"all"}:
            if env.endswith("*"):  # a family of games, which may not be installed
                values = table["all"] | table[name]
                known = algorithms.named(name)().values()
                assert values.keys() - known.keys() <= {"steps", "delayed_too"}
            else:
                assert choose(name, {}, Source(env, None, id=env), Options()).preset == env


def test_a_preset_goes_only_with_a_name_and_the_standard_task():
    def chosen(algorithm, changes=(), **options):
        options = Options(**options)
        return choose(algorithm, dict(changes), resolve("Pendulum-v1", options), options)[:3]

    assert chosen("ppo")[0] != upside.PPO()
    assert chosen("ppo", {"gamma": "0.5"})[0] == chosen("ppo")[0].replace(gamma=0.5)
    assert (
        chosen(upside.PPO()) == chosen("ppo", env_kwargs={"g": 9}) == (upside.PPO(), 500_000, None)
    )


def test_recorded_arguments_keep_their_types():
    Path("typed.py").write_text(
        "from tasks import Constant\ndef make(size):\n    return Constant({(1, 2): 3}[size])"
    )
    train("typed.py:make", "a2c", steps=1, env_kwargs={"size": (1, 2)}, out="run")
    assert upside.evaluate("run", episodes=2).mean == 3


def test_until_is_checked_rarely_while_training_is_far_off_and_always_at_the_end():
    def checked(latest):
        rows = [{"steps": i, "episodes": 32, "return": latest * bool(i)} for i in range(100)]
        states = (TrainerState(100, rows=rows[: step - 1]) for step in range(1, 101))
        return [i for i, s in enumerate(states, 1) if s.check_is_due(i, target=10)]

    assert checked(latest=1) == [1, 2, 4, 8, 16, 32, 48, 64, 80, 96, 100]
    assert checked(latest=9) == list(range(1, 101))
