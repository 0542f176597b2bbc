"""A report touches only its own files, and shows no secret."""

import base64
import csv
import json
import os
import shutil
from pathlib import Path

import pytest

import upside
from upside.report import page
from upside.study.plan import read_study

STORED_RUN = Path(__file__).parent / "format_1" / "run"
KWARGS = {"Api_Key": "k8f2q7", "sources": [{"url": "pg://me:h7x3w9@host"}], "length": 4}


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(page, "curves_png", lambda study, axis: b"new")  # Matplotlib is slow
    return shutil.copytree(STORED_RUN, Path("run"))


def report(folder, omissions=()):
    return page.write_page(read_study(folder), [], list(omissions), folder)


def record_arguments(folder):
    description = json.loads((folder / "run.json").read_text())
    description["environment"]["env_kwargs"] = repr(KWARGS)
    (folder / "run.json").write_text(json.dumps(description))


def report_as_release_0_2_0(folder):
    (folder / "curves-steps.png").write_bytes(b"old")
    (folder / "results.csv").write_bytes(b"entry,seed,mean,std,problem\r\na2c,0,1,0,\r\n")
    image = f'<img src="data:image/png;base64,{base64.b64encode(b"old").decode()}">'
    text = f"<!doctype html>\n<title>A: Upside report</title>\n{image}<p>jax</p>\n</html>"
    (folder / "report.html").write_text(text)
    for name in ("results.csv", "report.html"):
        os.utime(folder / name, (0, 0))


@pytest.mark.parametrize("earlier", [report, report_as_release_0_2_0])
def test_a_report_replaces_the_one_before(run, earlier):
    earlier(run)
    assert report(run, ["The second."]) == run / "report.html"
    assert "The second." in (run / "report.html").read_text()
    assert (run / "curves-steps.png").read_bytes() == b"new"


@pytest.mark.parametrize("earlier", [report, report_as_release_0_2_0, lambda folder: None])
@pytest.mark.parametrize("name", ["report.html", "results.csv", "curves-steps.png"])
def test_a_report_goes_below_a_file_that_the_user_wrote_or_edited(run, earlier, name):
    earlier(run)
    with (run / name).open("a") as file:
        file.write("mine")
    before = {path: path.read_bytes() for path in run.iterdir()}
    assert report(run) == report(run, ["The second."]) == run / "report" / "report.html"
    assert before == {path: path.read_bytes() for path in before}


def test_a_report_follows_no_link(run):
    Path("mine").mkdir()
    Path("mine/key").write_text("private")
    (run / "result.json").unlink()
    for name, target in (("results.csv", "mine/key"), ("failure.txt", "mine/key")):
        (run / name).symlink_to(Path(target).absolute())
    (run / "report").symlink_to(Path("mine").absolute())
    assert report(run) == run / "report-2" / "report.html"
    assert "private" not in (run / "report-2" / "report.html").read_text()
    assert os.listdir("mine") == ["key"] and Path("mine/key").read_text() == "private"


def test_secrets_of_an_old_run_stay_out_and_text_stays_text(run):
    record_arguments(run)
    (run / "result.json").unlink()
    (run / "failure.txt").write_text("=1+1 <script> k8f2q7 was refused by pg://me:h7x3w9@host")
    text = report(run, [f"It would be opened with {KWARGS}"]).read_text()
    table = (run / "results.csv").read_text()
    assert not any(secret in text + table for secret in ("k8f2q7", "h7x3w9"))
    assert "&#39;length&#39;: 4" in text and "<script>" not in text
    assert next(csv.DictReader(table.splitlines()))["problem"].startswith("'=1+1 <script>")


@pytest.mark.slow
def test_the_reason_for_a_missing_clip_gives_no_secret_away():
    record_arguments(shutil.copytree(STORED_RUN, Path("run")))
    text = upside.write_report("run").read_text()
    assert "could not be played" in text and "k8f2q7" not in text and "h7x3w9" not in text
