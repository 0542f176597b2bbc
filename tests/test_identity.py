"""A run is one task: what each command does when the environment is no longer what was recorded."""

import dataclasses
import json
import os
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import odd_envs
import pytest
from odd_envs import SOURCE, Sorter, Tariff
from safetensors.numpy import load_file
from tasks import assert_same, resume, train

import upside
from upside.cli.main import run

TILL = "shop/till.py:Till"


@pytest.fixture
def till():
    """A run beside its environment's file."""
    Path("shop").mkdir()
    Path("shop/till.py").write_text(SOURCE)
    train(TILL, steps=1, env_kwargs={"price": 2}, out="shop/run")
    return Path("shop/till.py")


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_an_unchanged_task_draws_no_remark(till, capsys):
    with warnings.catch_warnings(action="error"):
        assert upside.evaluate("shop/run", episodes=2).mean == 80
        upside.resume("shop/run", steps=5_000)
    assert "Note" not in capsys.readouterr().err


def test_resume_keeps_the_arguments_when_it_is_given_the_environment():
    train(Tariff, steps=1, env_kwargs={"price": 100}, out="run")
    assert resume("run", Tariff, steps=5_000).verdict.agent.mean > 100
    assert resume("run", lambda: Tariff(100), steps=7_000).verdict.agent.mean > 100
    with pytest.raises(upside.UsageError, match=r"behaves otherwise.*--from run"):
        resume("run", lambda: Tariff(99), steps=9_000)


def test_other_arguments_are_another_task(till):
    before = files("shop/run")
    with pytest.raises(upside.UsageError, match=r"price was 2 and is 3.*--from shop/run"):
        resume("shop/run", steps=5_000, env_kwargs={"price": 3})
    assert files("shop/run") == before
    with pytest.warns(upside.UpsideWarning, match="price was 2 and is not given"):
        assert upside.evaluate("shop/run", TILL, episodes=2).mean == 40


def test_an_edit_that_changes_behaviour_is_played_and_noticed(till):
    till.write_text(SOURCE.replace("FEE = 0", "FEE = 7"))
    with pytest.raises(upside.UsageError, match=r"behaves otherwise.*--from"):
        resume("shop/run", steps=5_000)
    with pytest.warns(upside.UpsideWarning, match="behaves otherwise"):
        assert upside.evaluate("shop/run", episodes=2).mean == 73
    with pytest.warns(upside.UpsideWarning, match="behaves otherwise"):
        upside.export("shop/run", "a.onnx")


def test_an_edit_of_the_code_alone_is_only_mentioned(till, capsys):
    till.write_text(SOURCE + "# tidied\n")
    assert upside.resume("shop/run", steps=5_000).steps >= 5_000
    assert "the code of Till is not what the run recorded" in capsys.readouterr().err


def test_other_spaces_are_refused_everywhere(till):
    till.write_text(SOURCE.replace("Discrete(2)", "Discrete(1)"))
    for call in (resume, upside.evaluate, lambda run: train(TILL, start_from=run)):
        with pytest.raises(upside.UsageError, match="action space"):
            call("shop/run")


@pytest.mark.filterwarnings("ignore::upside.UpsideWarning")
def test_a_copied_project_plays_its_own_file_and_a_moved_run_the_original(till):
    shutil.copytree("shop", "branch")
    Path("branch/till.py").write_text(SOURCE.replace("FEE = 0", "FEE = 7"))
    shutil.copytree("shop/run", "far/away")
    means = [upside.evaluate(r, episodes=2).mean for r in ("branch/run", "shop/run", "far/away")]
    assert means == [73, 80, 80]


def test_a_record_cannot_point_a_trusted_name_at_another_file(till):
    Path("shop/other.py").write_text("raise SystemExit('imported')")
    description = json.loads(Path("shop/run/run.json").read_text())
    description["environment"]["file"] = "../other.py"
    Path("shop/run/run.json").write_text(json.dumps(description))
    with pytest.raises(upside.UsageError, match=r"comes from elsewhere.*other\.py"):
        upside.evaluate("shop/run")


def test_a_secret_is_not_stored_and_is_asked_for_by_name(capsys):
    Path("till.py").write_text(SOURCE)
    train("till.py:Till", steps=1, env_kwargs={"api_key": "q7w8e9", "price": 2}, out="run")
    assert not any(b"q7w8e9" in data for data in files("run").values())
    assert run(["evaluate", "run"]) == 2 and "--env-kwargs api_key=" in capsys.readouterr().err
    renewed = resume("run", steps=5_000, env_kwargs={"api_key": "r1t2y3"})
    assert renewed.verdict.agent.mean == 80
    assert not any(b"r1t2y3" in data for data in files("run").values())


def test_an_object_among_the_arguments_is_asked_for_and_compared():
    train(Tariff, steps=1, env_kwargs={"price": np.array(5.0)}, out="run")
    with pytest.raises(upside.UsageError, match="does not store the value of price"):
        resume("run", Tariff, steps=5_000)
    with pytest.raises(upside.UsageError, match="price is another object"):
        resume("run", Tariff, steps=5_000, env_kwargs={"price": np.array(6.0)})
    assert resume("run", Tariff, steps=5_000, env_kwargs={"price": np.array(5.0)}).verdict.learned


def test_a_resume_says_that_it_is_not_exact_where_episodes_carry_on(capsys):
    train(odd_envs.Calendar, steps=1, out="run")
    upside.resume("run", odd_envs.Calendar, steps=5_000)
    assert "not exact, since a seed does not fix" in capsys.readouterr().err


def test_a_finished_run_without_its_checkpoint_is_left_alone_and_can_be_started_from(till):
    os.remove("shop/run/checkpoint.safetensors")
    before = files("shop/run")
    with pytest.raises(upside.UsageError, match=r"no checkpoint.*--from"):
        resume("shop/run", steps=5_000)
    assert run("train --from shop/run --steps 1 --env-kwargs price=3 --out next".split()) == 0
    assert json.loads(Path("next/result.json").read_text())["mean"] == 120
    assert files("shop/run") == before


@pytest.mark.slow
def test_a_new_run_starts_from_the_policy_and_critic_of_another(capsys):
    first = train(Sorter, steps=6_000, out="a")
    frozen = {"learning_rate": 1e-12}
    options = {"steps": 1, "env_kwargs": {"price": 10}, "settings": frozen, "progress": True}
    second = train(Tariff, None, start_from="a", out="b", **options)
    assert "Starting from a." in capsys.readouterr().err and second.verdict.learned
    assert second.verdict.agent.returns == pytest.approx(10 * first.verdict.agent.returns, rel=0.05)

    states = [load_file(f"{run}/checkpoint.safetensors") for run in "ab"]
    critic = [name for name in states[0] if "critic" in name and name.endswith("layers.0.weight")]
    critic = [name for name in critic if "opt" not in name and "descent" not in name]
    assert critic
    assert_same(*([state[name] for name in critic] for state in states), tolerance=1e-6)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("dqn", {}, "trained by ppo, not by DQN"),
        (None, {"net_arch": "8"}, "does not fit another net_arch"),
        (None, {"activation": "relu"}, "does not fit another activation"),
    ],
)
def test_a_start_that_cannot_work_is_refused(till, algorithm, settings, message):
    with pytest.raises(upside.UsageError, match=message):
        train(TILL, algorithm, settings=settings, start_from="shop/run", out="next")
    assert not Path("next").exists()


OWN = """
import dataclasses, upside

@dataclasses.dataclass(frozen=True, kw_only=True)
class Lazy(upside.A2C):
    patience: int = 3

    def learn(self, state, experience, clock, key):
        return state, {"patience": 1.0 * self.patience}
"""


def test_an_algorithm_of_the_users_own_is_named_again_and_never_replaced_by_its_parent(capsys):
    Path("lazy.py").write_text(OWN)
    first = "train odd_envs:Sorter --algo lazy.py:Lazy --set patience=5 --steps 300 --out run"
    assert run(first.split()) == 0
    for command in ("evaluate run", "resume run --steps 600"):
        assert run(command.split()) == 2 and "--algo file.py:Lazy" in capsys.readouterr().err
        assert run([*command.split(), "--algo", "lazy.py:Lazy"]) == 0
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["patience"] == 5
    with pytest.raises(upside.UsageError, match="trained by Lazy, not by A2C"):
        upside.load("run", algorithm=upside.A2C)
    assert dataclasses.is_dataclass(kind := sys.modules["lazy"].Lazy)
    assert upside.load("run", algorithm=kind).algorithm.patience == 5


@pytest.mark.parametrize(
    "layout",
    [
        {"mill/__init__.py": "", "mill/fees.py": "FEE = 7", "mill/env.py": "from .fees import FEE"},
        {"mill/fees.py": "FEE = 7", "mill/env.py": "from mill.fees import FEE"},
        {"mill/fees.py": "FEE = 7", "mill/env.py": "from fees import FEE"},
        {
            "mill/env.py": "import argparse\nflags = argparse.ArgumentParser()\n"
            "flags.add_argument('--fee', default=7)\nFEE = flags.parse_args().fee"
        },
    ],
)
def test_a_file_loads_however_it_imports_and_whatever_flags_it_reads(layout, monkeypatch, capsys):
    for name, text in layout.items():
        Path("project", name).parent.mkdir(parents=True, exist_ok=True)
        body = SOURCE.replace("FEE = 0", text) if name.endswith("env.py") else text
        Path("project", name).write_text(body)
    monkeypatch.setattr(sys, "argv", ["upside", *"check project/mill/env.py:Till --json".split()])
    assert run(sys.argv[1:]) == 0
    assert json.loads(capsys.readouterr().out)["random_return"] == 33
