import io
import json
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

import upside
from upside import algorithms
from upside.cli.flags import keyword_arguments
from upside.cli.main import run
from upside.core.reports import Progress, Started
from upside.report import views
from upside.report.curve import curve
from upside.report.panel import Panel


def test_train_then_evaluate_with_only_json_on_standard_output(capfd):
    Path("noisy.py").write_text(
        "import os\nfrom tasks import Counter\nprint('hello'); os.write(1, b'there')"
    )
    command = "train noisy.py:Counter --algo a2c --steps 1e3 --set gamma=0.9 net_arch=8,8 --json"
    assert run(command.split()) == 0
    output = capfd.readouterr()
    trained = json.loads(output.out)
    assert "no preset" in output.err and "100%" in output.err and "\x1b" not in output.err
    assert upside.load(trained["run"]).algorithm == upside.A2C(gamma=0.9, net_arch=[8, 8])
    assert run(["evaluate", trained["run"], "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["returns"] == trained["returns"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian CartPole-v1", "Did you mean 'train'"),
        ("train CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("train CartPole-v1 --algo pop", "Did you mean 'ppo'"),
        ("train CartPole-v1 --set gama=0.9", "Did you mean 'gamma'"),
        ("train CartPole-v1 --step 5", "Did you mean '--steps'"),
        ("train CartPole-v1 --set gamma=1.5", "gamma must be at most 1"),
        ("train CartPole-v1 --set gamma=nan", "finite"),
        ("train CartPole-v1 --set n_envs=2.5", "whole number"),
        ("train CartPole-v1 --set activation=elu", "one of tanh, relu"),
        ("train CartPole-v1 --set gamma", "name=value"),
        ("train CartPole-v1 --set resize=8", "has none"),
        ("train CartPole-v1 --set n_steps=1e12", "GB"),
        ("train CartPole-v1 --steps -5", "steps must be at least 0"),
        ("train CartPole-v1 --algo sac", "Use dqn"),
        ("train CartPole-v1 --algo es --set memory=true", "Use ppo"),
        ("train", "name an environment"),
        ("train CartPole-v1 --steps 0", "unless data is given"),
        ("train CartPole-v1 --steps 5 --seconds 5", "not both"),
        ("train CartPole-v1 --data nowhere", "no CSV file or Minari dataset"),
        ("train CartPole-v1 --algo dqn --data nowhere", "cannot learn from logs"),
        ("train CartPole-v1 --device gpu", "no GPU"),
        ("train CartPole-v1 --preset nowhere.toml", "no preset file"),
        ("resume nowhere", "no run at nowhere"),
        ("record CartPole-v1 --out logs", "give --policy"),
        ("compare CartPole-v1 --algos ppo,sac", "Use dqn"),
        ("compare CartPole-v1 --algos ppo,ppo", "once"),
        ("compare CartPole-v1 --algos ppo:gama=0.9", "Did you mean 'gamma'"),
        ("evaluate nowhere", "no run at nowhere"),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(arguments, message, capsys):
    assert run(arguments.split()) == 2
    output = capsys.readouterr()
    assert message in output.err and output.err.count("\n") == 1
    assert not output.out and not os.listdir()


def test_env_kwargs_as_pairs_or_json():
    expected = {"wind": True, "power": -1.5, "map": "4x4", "size": [1, 2]}
    assert keyword_arguments(["wind=true", "power=-1.5", "map=4x4", "size=[1,2]"]) == expected
    assert (
        keyword_arguments([json.dumps(expected)]) == keyword_arguments([repr(expected)]) == expected
    )


def test_help_lists_every_setting(capsys):
    with pytest.raises(SystemExit):
        run(["train", "--help"])
    text = capsys.readouterr().out
    assert all(
        f" {key}=" in text
        for name in algorithms.CLASS_NAMES
        for key in algorithms.named(name)().values()
    )


def test_the_main_help_loads_neither_jax_nor_gymnasium():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "upside", "--help"],
        capture_output=True,
        text=True,
    )
    assert "evaluate" in done.stdout
    assert " jax" not in done.stderr and " gymnasium" not in done.stderr


def test_check_reports_findings_and_faults(capfd):
    assert run(["check", "awkward_envs:MaskByMethod", "--json"]) == 0
    found = json.loads(capfd.readouterr().out)
    assert (found["mask"], found["deterministic"], found["action_space"]) == (
        "action_masks()",
        True,
        "Discrete(20)",
    )
    assert found["random_return"] == pytest.approx(0.4, abs=0.1) and found["step_seconds"] > 0
    assert run(["check", "awkward_envs:NanReward"]) == 1
    output = capfd.readouterr()
    assert "Discrete(3)" in output.out and "NaN reward" in output.err


def test_check_notices_chance_that_ignores_the_seed(capfd):
    Path("loose.py").write_text(
        "import random\nfrom tasks import Constant\nclass Loose(Constant):\n"
        "    def step(self, action):\n        o, _, *rest = super().step(action)\n"
        "        return o, random.random(), *rest"
    )
    assert run(["check", "loose.py:Loose", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["deterministic"] is False


def test_the_curve_runs_from_the_lowest_corner_to_the_highest():
    rows = curve([(0, -5), (1, 20)], width=14, height=3)
    assert [label.split()[0] for label, _ in rows] == ["20", "│", "-5"]
    assert [[dots != "⠀" for dots in (row[0], row[-1])] for _, row in rows] == [
        [False, True],
        [False, False],
        [True, False],
    ]


def show_a_run(view):
    view.show(Started("[red]<b>\x1b[2J", "ppo", None, 100, "compiled", None))
    for steps in (50, 100):
        view.show(Progress(steps, steps / 10, steps / 2, {"learning": steps / 40}, 100))
    view.close()


def test_the_terminal_view_shows_pace_and_time_and_keeps_names_as_text(monkeypatch):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    show_a_run(views.best_view())
    assert all(
        text in screen.getvalue()
        for text in (r"[red]<b>\x1b[2J", "10 steps/s", "learning 25%", "┤")
    )


def test_a_notebook_gets_one_display_that_updates(monkeypatch):
    shown = []
    handle = types.SimpleNamespace(update=lambda bundle, raw: shown.append(bundle))
    shell = types.SimpleNamespace(kernel=None)
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(
        sys.modules, "IPython.display", types.SimpleNamespace(display=lambda *_, **__: handle)
    )
    show_a_run(views.best_view())
    assert "100%" in shown[-1]["text/html"]


@pytest.mark.slow
def test_a_second_run_compiles_its_loop_from_the_cache():
    command = [
        sys.executable,
        "-m",
        "upside",
        "train",
        "CartPole-v1",
        "--algo",
        "a2c",
        "--steps",
        "200",
    ]
    subprocess.run(command, capture_output=True, check=True)
    logged = os.environ | {"JAX_LOG_COMPILES": "1"}
    again = subprocess.run(
        [*command, "--seed", "5"], env=logged, capture_output=True, text=True, check=True
    )
    assert "cache hit for 'jit_iterate_until'" in again.stderr
    assert sorted(os.listdir("runs")) == ["CartPole-v1-a2c-1", "CartPole-v1-a2c-2"]


def test_the_panel_survives_a_budget_that_grows():
    panel = Panel()
    for steps, budget in ((1000, 2000), (3000, 900_000)):
        panel.add(Progress(steps, steps / 1000, float(steps), {}, budget))
    assert "3,000 steps" in panel.draw(80).plain
