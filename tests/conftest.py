import atexit
import os
import shutil
import signal
import tempfile

import pytest
from hypothesis import settings

# Nothing of a test run lands in the user's own cache or state folder.
if not (_HOME := os.environ.get("UPSIDE_TEST_HOME")):
    _HOME = os.environ["UPSIDE_TEST_HOME"] = tempfile.mkdtemp(prefix="upside-tests-")
    atexit.register(shutil.rmtree, _HOME, ignore_errors=True)
os.environ |= {"XDG_CACHE_HOME": f"{_HOME}/cache", "XDG_STATE_HOME": f"{_HOME}/state"}
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("PJRT_NPROC", "1")  # each core has a test process already
# A shell starts its background jobs with Ctrl-C ignored, and children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
