"""Ctrl-C always stops, and no worker outlives its parent."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from upside.training.interrupts import DeferredSignals, orderly_termination

PATIENCE = 30  # seconds after which a process counts as stuck


@contextlib.contextmanager
def started(*arguments):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], env=variables, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def guarded(body):
    return "import hashlib, time; from upside.training.interrupts import *\n" + (
        f"with orderly_termination():\n{textwrap.indent(body, '  ')}"
    )


class Finalised:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


def caught():
    with contextlib.suppress(BaseException):
        signal.raise_signal(signal.SIGTERM)


def converted():
    try:
        signal.raise_signal(signal.SIGTERM)
    except SystemExit:
        raise ImportError("initialisation failed") from None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("swallow", [Finalised, caught, converted])
def test_a_stop_that_is_swallowed_comes_again_but_spares_the_cleaning_up(swallow):
    events = []
    with pytest.raises(SystemExit), orderly_termination():
        try:
            swallow()
            time.sleep(PATIENCE)
            events.append("went on")
        finally:
            time.sleep(0.12)
            events.append("saved")
    assert events == ["saved"] and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_stop_waits_while_state_is_half_replaced():
    events = []
    with pytest.raises(SystemExit), orderly_termination():
        with DeferredSignals() as signals:
            with signals.opened():
                caught()
            time.sleep(0.12)
            events.append("replaced")
        events.append("went on")
    assert events == ["replaced"]


def test_a_program_keeps_its_own_handler():
    received = []
    earlier = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    with orderly_termination():
        signal.raise_signal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, earlier)
    assert received == [signal.SIGTERM]


def test_a_second_ctrl_c_ends_a_long_call_into_compiled_code():
    body = "print(flush=True); hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)"
    with started("-c", guarded(f"with DeferredSignals(): {body}")) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert "Press Ctrl-C again" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130


def test_the_end_of_a_forked_child_is_not_taken_for_a_stop():
    body = (
        "import multiprocessing\n"
        "child = multiprocessing.get_context('fork').Process(target=time.sleep, args=(30,))\n"
        "child.start(); time.sleep(0.1); child.terminate(); child.join(); print(child.exitcode)"
    )
    with started("-c", guarded(body)) as process:
        assert process.communicate(timeout=PATIENCE)[0].strip() == str(-signal.SIGTERM)
        assert process.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0, 0.05, 0.3, 1, 2.5, None])
def test_ctrl_c_stops_the_command_whenever_it_comes(delay):
    program = "from upside.cli.main import main; print(flush=True); main()"
    command = "train tasks:Collect --algo a2c --steps 20000000 --out run".split()
    with started("-c", program, *command) as process:
        process.stdout.readline()
        while delay is None and not Path("run/checkpoint.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.05)
        time.sleep(delay or 0)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode in ((130, -signal.SIGINT) if delay == 0 else (130,))
    assert delay is not None or "The run is saved" in errors


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it takes a thread that can run")
def test_a_worker_that_holds_the_gil_dies_with_its_parent_and_so_does_its_child():
    worker = (
        "import os, subprocess, sys; from upside.workers.lifetime import end_with_parent\n"
        "end_with_parent(); assert not sys.stdin.read()\n"
        "print(os.getpid(), subprocess.Popen(['sleep', '60']).pid, flush=True); sum(range(10**10))"
    )
    parent = (
        "import subprocess, sys, threading, time\n"
        "def start():\n"
        "  global worker; command = [sys.executable, '-c', sys.argv[1]]\n"
        "  worker = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)\n"
        "  time.sleep(0.3)\n"
        "thread = threading.Thread(target=start); thread.start(); thread.join()\n"
        "time.sleep(0.1); print('thread ended', flush=True); time.sleep(60)"
    )
    with started("-c", parent, worker) as process:
        numbers, _ = sorted(process.stdout.readline() for _ in range(2))
        family = [psutil.Process(int(number)) for number in numbers.split()]
        assert all(each.status() != psutil.STATUS_ZOMBIE for each in family)
        process.kill()
        process.communicate(timeout=PATIENCE)  # which returns once all three have closed the pipes
