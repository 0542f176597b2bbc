import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from tasks import Constant, needs_box2d, train

import upside
from upside.training.launch import training


class Fails(Constant):
    """Works, until a worker's copy has taken 100 steps."""

    def __init__(self, how, home):
        super().__init__()
        self.how, self.home, self.total = how, home, 0

    def step(self, action):
        self.total += 1
        if self.total == 100 and os.getpid() != self.home:
            if self.how == "raises":
                raise RuntimeError("the pump stalled")
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


def workers_of(process):
    return [
        child for child in process.children() if "upside.workers.main" in " ".join(child.cmdline())
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "message"), [("raises", "the pump stalled.*lane"), ("dies", "worker.*died.*SIGKILL")]
)
def test_a_failing_worker_is_reported_and_the_policy_is_kept(how, message):
    with pytest.raises(upside.EnvironmentFault, match=message) as failure:
        train(Fails, "a2c", env_kwargs={"how": how, "home": os.getpid()}, workers=2, out="run")
    assert ("test_workers.py" in failure.value.__notes__[0]) == (how == "raises")
    assert not workers_of(psutil.Process())
    assert upside.load("run").steps == 16 * 96


def notes_and_score(env):
    reports = list(training(env, "a2c", {}, upside.Options(steps=200, workers=1, eval_episodes=16)))
    return " ".join(getattr(report, "text", "") for report in reports), reports[
        -1
    ].verdict.agent.mean


def test_what_cannot_be_sent_to_a_worker_runs_here():
    lock = threading.Lock()
    notes, score = notes_and_score(lambda: lock and Constant())
    assert "cannot be sent" in notes and score == 5


@pytest.mark.slow
def test_a_worker_that_would_build_another_environment_is_not_used():
    home = os.getpid()
    notes, score = notes_and_score(lambda: Constant(3 if os.getpid() == home else 4))
    assert "behaves differently" in notes and score == 3


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@needs_box2d
def test_stopping_the_command_leaves_no_process_behind(stop):
    command = [
        sys.executable,
        "-m",
        "upside",
        "train",
        "LunarLander-v3",
        "--workers",
        "1",
        "--out",
        "run",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not (os.path.exists("run/metrics.jsonl") and os.path.getsize("run/metrics.jsonl")):
            assert process.poll() is None
            time.sleep(0.05)
        (worker,) = workers_of(psutil.Process(process.pid))
        assert not any("jaxlib" in region.path for region in getattr(worker, "memory_maps", list)())
        process.send_signal(stop)
        errors = process.communicate()[1]  # returns once the worker has let go of the pipe too
    if stop == signal.SIGINT:
        assert process.returncode == 130 and "Traceback" not in errors
        assert f"step {upside.load('run').steps:,}" in errors
        assert not worker.is_running()
