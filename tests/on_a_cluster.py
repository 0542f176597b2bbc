"""The part of a test in test_studies.py that runs beside the cluster."""

import importlib
import os
import sys
import threading
import time
from pathlib import Path

import psutil
from cluster import two_nodes
from test_study_jobs import OWN, SIMULATOR

import upside

MARKS = Path("marks").absolute()
MARKS.mkdir()
Path("mine.py").write_text(
    "import os, pathlib\nfrom tasks import Collect\n"
    f"pathlib.Path({str(MARKS)!r}, str(os.getpid())).touch()\n"
)
Path("paying.py").write_text(SIMULATOR)
Path("own.py").write_text(f"{OWN}\ndef rule(observation, info):\n    return 0\n")


def kill_when_busy(cluster, node):
    """Kill a node once one of its processes has begun a run."""
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    while not {str(child.pid) for child in raylet.children(recursive=True)} & set(
        os.listdir(MARKS)
    ):
        time.sleep(0.05)
    cluster.remove_node(node, allow_graceful=False)


with two_nodes() as (cluster, second):
    options = {"steps": 2000, "eval_episodes": 16, "ray": cluster.address, "progress": False}
    killer = threading.Thread(target=kill_when_busy, args=(cluster, second), daemon=True)
    killer.start()
    study = upside.compare("mine.py:Collect", "a2c", seeds=2, out="study", report=False, **options)
    assert not study.problems, study.problems
    killer.join(5)
    assert len(cluster.list_all_nodes()) == 1
    upside.train("mine.py:Collect", "a2c", workers=2, out="lanes", **options)

    sys.path.insert(0, os.getcwd())
    paying = importlib.import_module("paying")
    paying.BONUS, options["steps"] = 7, 128
    options |= {"seeds": 1, "out": "own", "report": False, "baseline": "own.py:rule"}
    study = upside.compare(paying.Paying, {"idle": "own.py:Idle"}, **options)
    assert not study.problems, study.problems
    (run,) = study.runs
    assert run.result["mean"] == run.result["baseline"]["mean"] == 35
    assert run.description["class"] == "Idle"
