"""Training on a real GPU. Run with: JAX_PLATFORMS=cuda,cpu pytest -m slow tests/test_gpu.py"""

import jax
import pytest
from awkward_envs import ChannelsLast
from odd_envs import Sorter, own_loop, sort_well
from tasks import Signal, interrupt, outcome, resume, train

import upside
from upside import algorithms
from upside.evaluation.evaluator import evaluation_seeds

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX finds no GPU"),
]
BRIEF = {"dqn": {"learning_starts": 64}, "sac": {"learning_starts": 64}}


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("name", algorithms.CLASS_NAMES)
def test_every_algorithm_trains_resumes_and_starts_another_run(name, compiled):
    env = "Pendulum-v1" if name == "sac" else "CartPole-v1"
    algorithm = algorithms.named(name)(**BRIEF.get(name, {}))
    options = {"device": "gpu", "compiled": compiled, "steps": 1_000}
    first = train(env, algorithm, out="a", **options)
    assert upside.evaluate("a", episodes=16).mean == pytest.approx(first.verdict.agent.mean, 0.1)
    resume("a", steps=first.verdict.simulator_steps["training"] + 1_000)
    assert train(env, None, start_from="a", **options).verdict.simulator_steps["training"] >= 1_000


@pytest.mark.parametrize("env", [Sorter, Signal(continuous=False)])
def test_a_resume_is_exact(env):
    options = {"device": "gpu", "steps": 12_000}
    assert train(env, out="whole", **options).verdict.learned
    interrupt(env, "ppo", at=4_000, out="parts", **options)
    resume("parts", env)
    assert outcome("parts") == outcome("whole")


def test_the_agent_acts_on_the_cpu_as_it_was_scored_on_the_gpu():
    upside.record(Sorter, sort_well, "logs", episodes=30)
    agent = train(Sorter, device="gpu", steps=4_000, data="logs", eval_episodes=100)
    truth = own_loop(agent, Sorter(), evaluation_seeds(100))
    assert agent.verdict.agent.returns == pytest.approx(truth, abs=0.01)
    assert upside.export(agent, "agent.onnx", Sorter)


def test_images_go_to_the_gpu_unasked(capsys):
    assert train(ChannelsLast, steps=20_000, progress=True).verdict.learned
    assert "on the GPU" in capsys.readouterr().err
