"""Running `upside` commands for the benchmarks, one to a core."""

import contextlib
import json
import os
import queue
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).absolute().parent.parent
WAREHOUSE = f"{ROOT}/examples/inventory_env.py"
CORES = sorted(os.sched_getaffinity(0))
QUIET = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
QUIET.pop("PYTHONDONTWRITEBYTECODE", None)
_free = queue.Queue()
for _core in CORES:
    _free.put(_core)


@contextlib.contextmanager
def one_core():
    """Give the start of a command line that keeps it on a core of its own."""
    core = _free.get()
    try:
        yield ["taskset", "-c", str(core)]
    finally:
        _free.put(core)


def timed(command, timeout=None, **variables):
    """Return the JSON on a command's last line, with the seconds of its whole process."""
    start = time.perf_counter()
    done = subprocess.run(
        list(map(str, command)),
        env=QUIET | variables,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1]) | {"whole": time.perf_counter() - start}


def upside(arguments, *more):
    with one_core() as pinned:
        return timed([*pinned, sys.executable, "-m", "upside", *arguments.split(), *more, "--json"])


def on_all_cores(function, items):
    with ThreadPoolExecutor(len(CORES)) as pool:
        yield from pool.map(function, items)
