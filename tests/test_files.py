"""Upside writes and deletes only what it made, and mends what a killed process left."""

import ast
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save

import upside
from upside.storage import files
from upside.storage.folder import RunFolder, release_unused_folders, unused_folder

STORED_RUN = Path(__file__).parent / "format_1" / "run"
CHANGING = {
    *"write_text write_bytes touch unlink rmdir rmtree mkdir makedirs mkdtemp mkstemp".split(),
    *"rename symlink_to hardlink_to copyfile copytree save_file NamedTemporaryFile".split(),
}
OUTSIDE_THE_GATE = {
    "workers/parcel.py": "unpacks code into a temporary folder of its own",
    "storage/arrays.py": "fills a draft from `replacing`",
    "datasets/minari_files.py": "appends to a dataset from `creating_folder`",
}


def changes_a_file(call):
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    owner = getattr(getattr(call.func, "value", None), "id", None)
    is_method = isinstance(call.func, ast.Attribute)
    if owner == "files" or (name == "write_bytes" and not is_method):
        return False
    if name == "open":
        given = [*call.args[not is_method :], *(k.value for k in call.keywords if k.arg == "mode")]
        modes = [each.value for each in given if isinstance(each, ast.Constant)]
        return any(isinstance(mode, str) and set(mode) <= set("wax+bt") for mode in modes)
    if name == "replace":  # a path's takes one argument, text's two, and settings' keywords
        return owner == "os" or (is_method and len(call.args) == 1 and not call.keywords)
    return name in CHANGING or owner == "shutil" or (owner, name) == ("os", "remove")


def test_no_other_module_writes_or_deletes():
    package = Path(upside.__file__).parent
    found = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call) and changes_a_file(node)
    }
    assert found - OUTSIDE_THE_GATE.keys() == {"storage/files.py"}


@pytest.fixture(params=["a run", "the user's own"])
def folder(request):
    if request.param == "a run":
        return shutil.copytree(STORED_RUN, Path("folder"))
    Path("folder").mkdir()
    return Path("folder")


def test_a_file_is_ours_until_the_user_edits_it(folder):
    plot = folder / "plot.png"
    for data in (b"first", b"second"):
        files.write_bytes(files.output_file(plot, ".png"), data)
    assert plot.read_bytes() == b"second"
    plot.write_bytes(b"edited")
    files.remove(plot)
    for attempt in (lambda: files.output_file(plot, ".png"), lambda: files.write_bytes(plot, b"")):
        with pytest.raises(upside.UsageError, match=r"plot\.png was not written by Upside"):
            attempt()
    assert files.write_beside(plot, b"third") == files.write_beside(plot, b"fourth")
    assert (plot.read_bytes(), (folder / "plot-2.png").read_bytes()) == (b"edited", b"fourth")


def test_the_users_folder_gets_nothing_but_the_file():
    files.write_bytes(Path("agent.onnx"), b"model")
    assert os.listdir() == ["agent.onnx"]
    files.remove(Path("agent.onnx"))
    assert not os.listdir()


def test_a_model_that_release_0_2_0_exported_is_replaced_and_no_other():
    from onnx import helper

    for maker in ("upside", "upside-down", "pytorch"):
        model = helper.make_model(helper.make_graph([], "", [], []), ir_version=9)
        model.producer_name = maker
        Path("agent.onnx").write_bytes(model.SerializeToString())
        assert files.accepts(Path("agent.onnx")) == (maker == "upside")


def test_a_copied_run_keeps_its_receipts():
    files.write_bytes(shutil.copytree(STORED_RUN, Path("run")) / "plot.png", b"first")
    files.write_bytes(shutil.copytree("run", Path("copy")) / "plot.png", b"second")
    assert Path("copy/plot.png").read_bytes() == b"second"


@pytest.mark.parametrize("name", ["report.html", "metrics.jsonl", ".lock"])
@pytest.mark.parametrize("target", ["mine", "nothing"])
def test_nothing_is_written_through_a_link(folder, name, target):
    Path("mine").write_text("mine")
    (link := folder / name).unlink(missing_ok=True)
    link.symlink_to(Path(target).absolute())
    files.remove(link)
    for write in (files.write_lines, files.append_lines):
        with pytest.raises(upside.UsageError, match="is a link"):
            write(link, [1])
    assert link.is_symlink() and Path("mine").read_text() == "mine" and not Path("nothing").exists()


def test_a_file_that_appears_while_ours_is_written_stays():
    with pytest.raises(upside.UsageError), files.replacing(Path("clip.mp4")) as draft:
        draft.write_text("ours")
        Path("clip.mp4").write_text("mine")
    assert os.listdir() == ["clip.mp4"] and Path("clip.mp4").read_text() == "mine"


@pytest.mark.parametrize("name", ["run.json", "last.safetensors", "study.json", ".lock"])
def test_a_run_refuses_a_folder_where_it_would_replace_a_file(name):
    Path(name).write_text("{}")
    with pytest.raises(upside.UsageError, match=name), RunFolder(".").writing():
        RunFolder(".").check_free()
    assert Path(name).read_text() == "{}"


def test_the_next_run_clears_what_a_kill_left_and_nothing_else():
    run = shutil.copytree(STORED_RUN, Path("run"))
    for name in (".tmpMine01", ".notes.draft", ".tmp"):
        (run / name).write_text("mine")
    (run / ".tmpOther1").write_bytes(save({"weights": np.zeros(4)}))
    before = {path.name: path.read_bytes() for path in run.iterdir()}
    program = (
        "import os, pathlib; from upside.storage.files import replacing\n"
        "with replacing(pathlib.Path('run/checkpoint.safetensors')) as draft:\n"
        "  with replacing(pathlib.Path('run/clip.mp4')), replacing(pathlib.Path('agent.onnx')):\n"
        "    draft.with_name('.tmpAbC123').touch(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert len(os.listdir(run)) == len(before) + 2 and len(os.listdir()) == 2
    (run / ".checkpoint.safetensors.draft").touch()  # these two as release 0.2.0 left them
    (run / ".tmpAbC123").write_bytes(before["checkpoint.safetensors"][:5000])
    with RunFolder(run).writing():
        after = {path.name: path.read_bytes() for path in run.iterdir() if path.name != ".lock"}
    files.write_bytes(Path("agent.onnx"), b"model")
    assert after == before and sorted(os.listdir()) == ["agent.onnx", "run"]


def test_the_draft_of_a_living_process_is_left_alone():
    with files.replacing(Path("clip.mp4")) as draft:
        draft.write_text("ours")
        with files.locked(Path(".")):
            assert draft.exists()


@given(st.lists(st.dictionaries(st.text(), st.integers()), max_size=4), st.data())
def test_a_log_that_is_torn_anywhere_gives_its_whole_lines(records, data):
    whole = "".join(json.dumps(record) + "\n" for record in records).encode()
    kept = whole[: data.draw(st.integers(0, len(whole)))]
    Path("log").write_bytes(kept + data.draw(st.sampled_from([b"", b"\0" * 9, b'{"a": \xff\n'])))
    assert files.read_lines(Path("log")) == records[: kept.count(b"\n")]


def test_commands_that_start_together_get_a_folder_each():
    with ThreadPoolExecutor(8) as threads:
        folders = set(threads.map(unused_folder, ["env.py:Plant"] * 8, ["ppo"] * 8))
    assert folders == {os.path.join("runs", f"Plant-ppo-{number}") for number in range(1, 9)}
    Path("runs/Plant-ppo-3/run.json").touch()
    release_unused_folders()
    assert os.listdir("runs") == ["Plant-ppo-3"]


@pytest.mark.slow
def test_no_command_replaces_the_users_file():
    from upside.cli.main import run

    upside.train("tasks:Collect", "udrl", steps=500, eval_episodes=2, out="run")
    mine = [Path(name) for name in ("a.onnx", "a.mp4", "a.png", "run/sweep.png")]
    mine += [Path("saved/policy.safetensors")]
    Path("saved").mkdir()
    for path in mine:
        path.write_text("mine")
    for command in ("export --onnx a.onnx", "watch --video a.mp4", "evaluate --plot a.png"):
        assert run([*command.split(), "run"]) == 2
    with pytest.raises(upside.UsageError, match=r"policy\.safetensors"):
        upside.load("run").save("saved")
    for _ in range(2):
        assert run("evaluate run --episodes 2 --sweep return".split()) == 0
        assert run("watch run --episodes 1 --video b.gif".split()) == 0
    assert {path.read_text() for path in mine} == {"mine"}
    assert sorted(path.name for path in Path("run").glob("*.png")) == ["sweep-2.png", "sweep.png"]
