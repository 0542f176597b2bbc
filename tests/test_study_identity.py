"""A study keeps to one task, wherever its project lies, and stores no secret."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
from tasks import Constant

import upside
from upside.cli.main import run

SHOP = """
import pathlib
import gymnasium as gym
import numpy as np

class Shop(gym.Env):
    observation_space = gym.spaces.Box(0, 4, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, price=1, api_key=None):
        self.price = price * int(pathlib.Path(__file__).with_name("rate.txt").read_text())

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.full(1, self.steps, np.float32), float(self.price), self.steps == 4, False, {}
"""
ARGUMENTS = {"price": 2, "api_key": "first-key"}
SMALL = {"seeds": 1, "steps": 128, "eval_episodes": 2, "report": False, "progress": False}


def compare(env="shop.py:Shop", entries="a2c", **options):
    usual = SMALL | {"out": "study", "env_kwargs": ARGUMENTS, "preset": "a2c.toml"}
    return upside.compare(env, entries, **usual | options)


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("project")):
        for name, text in {"shop.py": SHOP, "rate.txt": "1", "a2c.toml": "gamma = 0.9"}.items():
            Path(name).write_text(text)
        assert compare().scores["a2c"].tolist() == [8]
    return folder


@pytest.fixture
def project(original):
    """Work in a copy of a project that holds a finished study."""
    shutil.copytree(original, ".", dirs_exist_ok=True)


def test_a_copied_project_goes_on_with_its_own_files_and_asks_for_its_secret(project, capfd):
    stored = [path for path in Path("study").rglob("*") if path.is_file()]
    assert not any(b"first-key" in path.read_bytes() for path in stored)
    with pytest.raises(upside.UsageError, match="--env-kwargs api_key="):
        upside.resume_study("study")
    assert compare(env_kwargs=ARGUMENTS | {"api_key": "another"}).scores["a2c"].tolist() == [8]
    edit("rate.txt", "1", "3")
    with contextlib.chdir("study"):
        assert run(["resume", ".", "--env-kwargs", "api_key=another"]) == 2
    assert "Shop now behaves otherwise" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("shop.py", "Discrete(2)", "Discrete(3)", "Shop has another action space"),
        ("shop.py", "Box(0, 4,", "Box(0, 5,", "Shop has another observation space"),
        ("shop.py", "float(self.price)", "float(action)", "Shop now behaves otherwise"),
        ("shop.py", "import pathlib", "import pathlib  # why", "the code of Shop has changed"),
        ("a2c.toml", "0.9", "0.8", r"other options \(preset\)"),
    ],
)
def test_an_edit_is_refused_until_it_is_undone(project, file, old, new, message):
    plan = Path("study/study.json").read_text()
    edit(file, old, new)
    with pytest.raises(upside.UsageError, match=message):
        compare(seeds=2)
    assert Path("study/study.json").read_text() == plan
    edit(file, new, old)
    assert not compare().problems


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"env_kwargs": ARGUMENTS | {"price": 3}}, "price was 2 and is 3"),
        ({"max_episode_steps": 2}, "max_episode_steps was None and is 2"),
        ({"steps": 256}, r"other options \(steps\)"),
        ({"entries": {"a2c": "a2c:n_steps=2"}}, "entry named a2c, with other settings"),
        ({"env": lambda: Constant(), "env_kwargs": None}, "another observation space"),
    ],
)
def test_another_call_is_refused(project, change, message):
    with pytest.raises(upside.UsageError, match=message):
        compare(**change)


def test_an_entry_that_perceives_otherwise_does_not_hide_a_change(project):
    edit("rate.txt", "1", "3")
    with pytest.raises(upside.UsageError, match="behaves otherwise"):
        compare(entries="a2c:frame_stack=2")


def test_a_study_of_release_0_2_goes_on_and_says_so(project):
    plan = json.loads(Path("study/study.json").read_text())
    del plan["spaces"], plan["inputs"], plan["options"]["start_from"]
    for key in ("file", "objects", "identity", "id"):
        del plan["environment"][key]
    plan["environment"]["env_kwargs"] = repr(ARGUMENTS)
    plan["entries"]["a2c"]["changes"] = upside.A2C().values()
    del plan["entries"]["a2c"]["changes"]["pool_frames"]
    entries = {"a2c": upside.A2C()}
    Path("study/study.json").write_text(json.dumps(plan))
    Path("other.py").write_text(SHOP.replace("Shop", "Stall"))
    with pytest.raises(upside.UsageError, match="they ran on Shop, not on Stall"):
        compare("other.py:Stall", entries)
    with pytest.raises(upside.UsageError, match="price was 2 and is 3"):
        compare(entries=entries, env_kwargs=ARGUMENTS | {"price": 3})
    with pytest.warns(upside.UpsideWarning, match="study of release 0.2.0"):
        assert compare(entries=entries).scores["a2c"].tolist() == [8]
    assert "first-key" not in Path("study/study.json").read_text()


def test_a_study_without_runs_takes_a_mended_environment(project):
    shutil.rmtree("study/a2c")
    edit("shop.py", "float(self.price)", "-1.0")
    assert compare().scores["a2c"].tolist() == [-4]


def test_a_study_says_that_episodes_were_cut(project):
    assert compare().remarks == []
    edit("study/a2c/seed-0/result.json", '"cut": 0', '"cut": 1')
    study = compare()
    assert "a2c: 1 of 2 scored episodes did not end" in str(study)
    assert study.to_json()["remarks"] == study.remarks


def test_another_lambda_is_refused_and_the_same_one_is_not():
    def paying(length):
        return upside.compare(lambda: Constant(length), "a2c", out="study", **SMALL)

    assert paying(3).scores["a2c"].tolist() == paying(3).scores["a2c"].tolist() == [3]
    with pytest.raises(upside.UsageError, match="holds runs of another task"):
        paying(300)


def test_a_failure_does_not_quote_a_secret(capfd):
    class Expiring(Constant):
        def __init__(self, token):
            super().__init__()
            self.token = token

        def reset(self, *, seed=None, options=None):
            if Path("study/a2c/seed-0/run.json").exists():
                raise PermissionError(f"{self.token} has expired")
            return super().reset()

    options = SMALL | {"out": "study", "env_kwargs": {"token": "abc123"}, "progress": True}
    upside.compare(Expiring, "a2c", **options)
    assert "<secret> has expired" in Path("study/a2c/seed-0/failure.txt").read_text()
    assert "abc123" not in "".join(capfd.readouterr())
