"""Every way of naming an environment."""

import contextlib
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium as gym
import pytest
from tasks import Counter, needs_box2d, train

import upside
from upside.core.options import EnvOptions
from upside.core.protocols import Perception
from upside.envs.source import resolve
from upside.task.task import Task

FILE = """
import gymnasium as gym
from tasks import Constant
from naming_neighbour import LENGTH

class Line(Constant):
    def __init__(self, length=LENGTH):
        super().__init__(length)

def make(length=LENGTH):
    return Line(length)

gym.register("Line-v0", entry_point=Line)
"""


def opened(env, **options):
    options = EnvOptions(**options)
    return Task(resolve(env, options), Perception(), options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Overriding")
@pytest.mark.parametrize(
    "name",
    ["my envs/line.py:Line", "my envs/line.py:make", "my envs/line.py:Line-v0", "tasks:Constant"],
)
def test_a_name_works_in_workers_and_later_from_another_folder(name, monkeypatch, capsys):
    Path("my envs").mkdir()
    Path("my envs/line.py").write_text(FILE)
    Path("my envs/naming_neighbour.py").write_text("LENGTH = 2")
    agent = train(
        name, "a2c", steps=200, env_kwargs={"length": 3}, workers=1, out="run", progress=True
    )
    assert "One process" not in capsys.readouterr().err
    assert agent.verdict.agent.mean == 3
    monkeypatch.chdir("my envs")
    assert upside.evaluate("../run", episodes=2).mean == 3


@pytest.mark.slow
def test_a_script_without_a_guard_runs_once_with_its_own_classes_in_workers():
    Path("script.py").write_text(
        f"import os, sys; sys.path.append({str(Path(__file__).parent)!r})\n"
        "import gymnasium as gym, upside\nfrom tasks import Constant\nprint('ran')\n"
        "class Mine(Constant):\n"
        "    def step(self, action):\n"
        "        return *super().step(action)[:4], {'elsewhere': os.getpid() != HOME}\n"
        "HOME = os.getpid()\ngym.register('Mine-v0', Mine)\n"
        "agent = upside.train(lambda: gym.make('Mine-v0'), 'a2c', steps=200, workers=1, "
        "eval_episodes=16)\n"
        "print(agent.verdict.agent.figures['elsewhere/last'])\n"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["ran", "0.5"]


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: lambda: env])
def test_one_instance_is_never_shared_between_lanes(wrap):
    env = Counter()
    with opened(wrap(env)) as task:
        assert len({id(made) for made in (task.make(), task.make(), env)}) == 3


@pytest.mark.slow
def test_an_instance_that_cannot_be_copied_runs_alone_and_stays_open():
    env = Counter()
    env.lock, env.close = threading.Lock(), lambda: pytest.fail("closed")
    assert train(env, "a2c", steps=200, until=1e9).algorithm.n_envs == 1


@needs_box2d
def test_a_changed_box2d_instance_is_not_replaced_by_fresh_ones():
    env = gym.make("LunarLander-v3", gravity=-5.0)
    with opened(env) as task:
        assert task.fixed_lanes is None
    env.unwrapped.gravity = -1.0
    with opened(env) as task:
        assert task.make().unwrapped is env.unwrapped


@pytest.mark.slow
def test_max_episode_steps_can_lengthen_a_registered_limit():
    agent = train(
        "Pendulum-v1", "a2c", steps=1, max_episode_steps=230, eval_episodes=2, compiled=False
    )
    assert agent.verdict.agent.lengths.tolist() == [230, 230]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("cartpole-v1", "Did you mean 'CartPole-v1'"),
        ("LunarLander-v2", "Did you mean 'LunarLander-v3'"),
        ("tasks:Countr", "Did you mean 'Counter'"),
        ("absent.py:Env", "no file .*absent.py"),
        ("absent_module:Env-v0", "no module 'absent_module'"),
        ("my_env.py", "my_env.py:Name"),
        (42, "42 is not an environment"),
        (dict, "not a Gymnasium environment"),
    ],
)
def test_a_bad_name_gets_one_line(env, message):
    with pytest.raises(upside.UsageError, match=message) as failure:
        train(env, out="run")
    assert "\n" not in str(failure.value)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("env", "module", "extra"),
    [("ALE/Pong-v5", "ale_py", "atari"), ("Hopper-v5", "mujoco", "mujoco")],
)
def test_a_missing_extra_names_its_install_command(env, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.mujoco")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(upside.UsageError, match=rf'pip install "\.\[{extra}\]"'):
        train(env)


def test_an_instance_whose_copies_would_read_the_original_runs_alone():
    inner = Counter()
    env = gym.wrappers.TransformObservation(inner, lambda _: inner.show(), None)
    env.reset(seed=0)
    with opened(env) as task:
        task.probe(1)
        assert task.fixed_lanes == 1


@pytest.mark.slow
def test_a_simulator_that_allows_one_instance_runs_alone():
    licences = [1]

    def make():
        licences.pop()
        return Counter()

    assert train(make, "a2c", steps=200).algorithm.n_envs == 1


def test_a_vector_environments_limit_is_that_of_its_copies():
    env = gym.make_vec("CartPole-v1", 2, vectorization_mode="sync", max_episode_steps=1000)
    with opened(env) as task:
        assert task.codec.limit == 1000


def test_an_exit_inside_step_is_a_fault():
    class Quits(Counter):
        def step(self, action):
            sys.exit()

    with pytest.raises(upside.EnvironmentFault, match="raised SystemExit"):
        train(Quits)


@pytest.mark.filterwarnings("ignore")
def test_an_async_vector_gives_its_limit_and_is_refused_if_it_ignores_resets():
    def make():
        return gym.wrappers.TimeLimit(gym.make("CartPole-v1").unwrapped, 7)

    env = gym.vector.AsyncVectorEnv([make], shared_memory=False, context="spawn")
    with contextlib.closing(env), opened(env) as task:
        assert task.codec.limit == 7
        with pytest.raises(upside.UsageError, match="shared_memory=True"):
            task.probe(1)
