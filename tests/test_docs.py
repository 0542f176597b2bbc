"""The manual. Its code runs with `pytest -m manual`, as it is written but on tiny budgets."""

import functools
import re
import runpy
import shlex
import shutil
from pathlib import Path

import gymnasium as gym
import pytest

import upside
from upside.cli.main import run

ROOT = Path(__file__).parent.parent
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MY_ENV = """
import gymnasium as gym

def Warehouse(render_mode=None):
    return gym.make("CartPole-v1", max_episode_steps=20, render_mode=render_mode)

def heuristic(observation):
    return int(observation[2] > 0)
"""
BRIEFLY = {"steps": 300, "eval_episodes": 2}
SHORTER = {
    "train": "--eval-episodes 2",
    "compare": "--eval-episodes 2 --seeds 2",
    "tune": "--eval-episodes 2 --seeds 2 --trials 1",
    "resume": "--steps 3000",
    **dict.fromkeys(("evaluate", "record", "watch"), "--episodes 2"),
}


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
    return [(language, code) for language, code in found if language in languages]


def run_briefly(line):
    words = shlex.split(line, comments=True)
    if words[:2] != ["resume", "runs/own"]:  # a study keeps its budget
        words += SHORTER.get(words[0], "").split()
    if words[0] in ("train", "compare", "tune") and "--data" not in words:
        words += ["--steps", "300"]
    words = [{"1000000": "300", "5": "2"}.get(word, word) for word in words]
    assert run(words) == 0, line


def test_the_reference_is_up_to_date():
    page = runpy.run_path(str(ROOT / "docs/make_reference.py"))["page"]()
    assert PAGES["reference"].read_text("utf-8") == page, "run: python docs/make_reference.py"


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.manual
@pytest.mark.filterwarnings("ignore::upside.OutOfRange")
@pytest.mark.parametrize("name", [n for n in PAGES if blocks(PAGES[n], "python", "console")])
def test_the_code_runs(name, monkeypatch):
    page, train = PAGES[name], upside.train
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(upside, "train", lambda *given, **named: train(*given, **named | BRIEFLY))
    shutil.copytree(ROOT / "examples", "examples")
    Path("my_env.py").write_text(MY_ENV)
    Path("mine.py").write_text("import upside\n\nclass Mine(upside.A2C): ...")
    (sample,) = [code for _, code in blocks(PAGES["logs"], "text")]
    Path("plant.csv").write_text(sample)

    env = gym.make("CartPole-v1")
    names = {"upside": upside, "env": env, "reward": 0.0}
    names["observation"], names["info"] = env.reset(seed=0)
    text = "".join(code for _, code in blocks(page, "python", "console"))
    trained = functools.partial(upside.train, "my_env.py:Warehouse", "udrl")
    if "runs/a" in text and not re.search(r'out[ ="]+runs/a', text):
        trained(out="runs/a")
    if re.search(r"^agent\.", text, re.M) and "agent = " not in text:
        names["agent"] = trained()

    for language, code in blocks(page, "python", "console"):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code, "utf-8")
        elif language == "python":
            exec(code, names)
        for line in re.findall(r"(?:^\$|&&) upside (.*)", code, re.M):
            run_briefly(line)
