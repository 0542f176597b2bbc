"""A search keeps the user's files, survives a torn journal, and imports no recorded name."""

import json
import os
from pathlib import Path

import pytest

import upside

FIXED = {"gamma": 0.9, "gae_lambda": 1.0, "n_steps": 8, "ent_coef": 0.01}


def tune(trials=1):
    options = {"steps": 256, "seeds": 2, "eval_episodes": 2, "out": "work", "progress": False}
    return upside.tune("tasks:Collect", "a2c", settings=FIXED, trials=trials, **options)


def write(contents):
    for name, text in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize("name", ["trials.log", "confirmation", "confirmation/result.json"])
def test_a_file_in_the_way_is_named_before_any_work(name):
    write({f"work/{name}": "mine"})
    with pytest.raises(upside.UsageError, match=Path(name).name):
        tune()
    assert len(os.listdir("work")) == 1 and Path("work", name).read_text() == "mine"


def test_what_cannot_be_searched_is_refused():
    class Other(upside.A2C):
        name = "other"

    for algorithm, options, message in [
        (Other, {}, "no search space for other"),
        (upside.A2C(gamma=0.5), {}, "name or class"),
        ("a2c", {"start_from": "run"}, "cannot start from a run"),
    ]:
        with pytest.raises(upside.UsageError, match=message):
            upside.tune("tasks:Collect", algorithm, out="work", **options)


@pytest.mark.slow
def test_a_search_in_the_users_folder_and_then_in_a_strangers():
    mine = {"work/trials/0/notes.txt": "mine", "work/preset.toml": "gamma = 0.5"}
    write(mine | {"theirs.py": "open('imported', 'w').close()"})
    assert tune().preset.name == "preset-2.toml"

    journal, encoder = Path("work/trials.log"), "theirs.py:Encoder"
    logs = list(map(json.loads, journal.read_text().splitlines()))
    (queued,) = (log for log in logs if "system_attrs" in log)
    queued["system_attrs"]["fixed_params"]["encoder"] = encoder
    choices = {"name": "CategoricalDistribution", "attributes": {"choices": [encoder]}}
    queued |= {"params": {"encoder": 0}, "distributions": {"encoder": json.dumps(choices)}}
    journal.write_text("".join(json.dumps(log) + "\n" for log in [*logs, queued]) + '{"op_co')
    result = tune(trials=2)
    assert [trial["state"] for trial in result.trials] == ["complete"] * 2
    assert len(list(map(json.loads, journal.read_text().splitlines()))) > len(logs) + 1

    plan = json.loads(Path("work/study.json").read_text())
    named = {"changes": FIXED | {"encoder": encoder}}
    decoy = {"entries": {"a2c": {"algorithm": "a2c", "changes": {}}}}
    for forged in (named, named | decoy, {"algorithm": encoder}, {"class": encoder}):
        Path("work/study.json").write_text(json.dumps(plan | forged))
        with pytest.raises(upside.UsageError):
            upside.resume_study("work", "tasks:Collect")
    assert not Path("imported").exists()
    assert {name: Path(name).read_text() for name in mine} == mine
    assert not list(Path("work").glob("*draft"))
