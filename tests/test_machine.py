import os
from types import SimpleNamespace

import psutil
import pytest

from upside import EnvironmentFault, UpsideError, UsageError
from upside.core import machine

GB = 10**9
V2, V1 = "0::/jobs/a", "5:memory:/jobs/a\n3:cpu,cpuacct:/jobs/a\n1:name=systemd:/"


@pytest.fixture
def computer(tmp_path, monkeypatch):
    """A machine with 64 GB and 32 cores. Call it to give it cgroup files."""
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GB))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (-1, -1), raising=False)
    usage = SimpleNamespace(rss=GB, vms=3 * GB, data=2 * GB)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: usage)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)

    def write(groups, files):
        paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (paths | {"proc/self/cgroup": groups}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def test_without_limits_the_whole_machine_is_there(computer):
    assert (machine.available_memory(), machine.cores()) == (64 * GB, 32)


@pytest.mark.parametrize(
    ("groups", "files", "gigabytes"),
    [
        (V2, {"jobs/a/memory.max": "max"}, 64),
        (V2, {"jobs/a/memory.max": 8 * GB, "jobs/a/memory.current": GB}, 7),
        (V2, {"jobs/a/memory.max": 8 * GB, "jobs/memory.max": 4 * GB}, 4),
        (V2, {"memory.max": 2 * GB, "memory.current": 3 * GB}, 0),
        (
            V2,
            {
                "memory.max": 8 * GB,
                "memory.current": 7 * GB,
                "memory.stat": f"anon {2 * GB}\nactive_file {GB}\ninactive_file {4 * GB}",
            },
            6,
        ),
        (V1, {"memory/jobs/a/memory.limit_in_bytes": 2**63 - 4096}, 64),
        (
            V1,
            {
                "memory/memory.limit_in_bytes": 8 * GB,
                "memory/memory.usage_in_bytes": 3 * GB,
                "memory/memory.stat": f"total_inactive_file {GB}",
            },
            6,
        ),
    ],
)
def test_cgroups_limit_memory(computer, groups, files, gigabytes):
    computer(groups, files)
    assert machine.available_memory() == gigabytes * GB


@pytest.mark.parametrize(
    ("groups", "quota", "cores"),
    [(V2, "max", 32), (V2, 250_000, 3), (V2, 10_000, 1), (V1, -1, 32), (V1, 400_000, 4)],
)
def test_cpu_quotas_limit_cores(computer, groups, quota, cores):
    v1 = {"cpu,cpuacct/jobs/cpu.cfs_quota_us": quota, "cpu,cpuacct/jobs/cpu.cfs_period_us": 100_000}
    computer(groups, v1 if groups == V1 else {"jobs/cpu.max": f"{quota} 100000"})
    assert machine.cores() == cores


@pytest.mark.parametrize(
    ("variables", "megabytes", "cores"),
    [
        ({"MEM_PER_NODE": "4096", "CPUS_PER_TASK": "2", "CPUS_ON_NODE": "8"}, 4096, 2),
        ({"MEM_PER_CPU": "1024", "CPUS_ON_NODE": "8"}, 8192, 8),
    ],
)
def test_slurm_limits_both(computer, monkeypatch, variables, megabytes, cores):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert (machine.available_memory(), machine.cores()) == (megabytes * 2**20 - GB, cores)


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="the system has no ulimit -v")
def test_ulimit_counts_the_address_space_in_use(computer, monkeypatch):
    limits = {psutil.RLIMIT_AS: (8 * GB, -1), psutil.RLIMIT_DATA: (-1, -1)}
    monkeypatch.setattr(psutil.Process, "rlimit", lambda _, kind: limits[kind])
    machine.require_memory(4 * GB, "replay", "Lower it.")
    with pytest.raises(UsageError, match=r"^replay would need 5\.0 GB .* 4\.5 GB .* Lower it\.$"):
        machine.require_memory(5 * GB, "replay", "Lower it.")


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("RESOURCE_EXHAUSTED: Out of memory\nBuffers: ...")]
)
def test_a_failed_allocation_becomes_one_line_and_keeps_its_notes(error):
    error.add_note("The run is saved.")
    with pytest.raises(UpsideError, match="out of memory") as caught:  # noqa: SIM117
        with machine.explaining_memory_errors():
            raise error
    assert "\n" not in str(caught.value) and caught.value.__cause__ is None
    assert caught.value.__notes__ == ["The run is saved."]


@pytest.mark.parametrize(("cause", "shown"), [(MemoryError(), False), (KeyError(), True)])
def test_an_environments_fault_keeps_its_traceback_unless_memory_ran_out(cause, shown):
    with pytest.raises(EnvironmentFault) as caught, machine.explaining_memory_errors():
        raise EnvironmentFault("step() raised") from cause
    assert (caught.value.__cause__ is cause) == shown
