"""The memory and cores that this process may use, within every limit that was put on it."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from upside.core.errors import UsageError

_ROOT = Path("/")
# An estimate leaves out the interpreter's and the compiler's own growth.
_USABLE_SHARE = 0.9
# A cgroup's limit, its usage, and the key in memory.stat of the file cache: v2, then v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "{}_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_{}_file"),
)


def available_memory() -> int:
    """Return how many more bytes this process can allocate."""
    limits = [psutil.virtual_memory().available]
    limits += [*_cgroup_memory(), *_ulimit_memory(), *_slurm_memory()]
    return max(min(limits), 0)


def cores() -> int:
    """Return how many cores this process can keep busy."""
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1, *_cgroup_cores()]
    if granted := _variable("SLURM_CPUS_PER_TASK") or _variable("SLURM_CPUS_ON_NODE"):
        limits.append(granted)
    return max(min(limits), 1)


def require_memory(needed_bytes: float, what: str, advice: str) -> None:
    """Refuse something that cannot fit in memory."""
    available = available_memory() * _USABLE_SHARE
    if needed_bytes > available:
        raise UsageError(
            f"{what} would need {_gigabytes(needed_bytes)} GB of memory, "
            f"and {_gigabytes(available)} GB is available. {advice}"
        )


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f}" if size < 1e21 else "over 1,000,000,000,000"


def _cgroup_memory() -> Iterator[int]:
    for folder in _cgroups("memory"):
        for limit_file, usage_file, cache_key in _MEMORY_FILES:
            if limit := _number(_read(folder / limit_file)):
                words = _read(folder / "memory.stat").split()
                stat = dict(zip(words[::2], words[1::2], strict=False))
                # The kernel gives up cached files before it refuses an allocation.
                cache = sum(
                    _number(stat.get(cache_key.format(kind), "")) for kind in ("active", "inactive")
                )
                yield limit - max(_number(_read(folder / usage_file)) - cache, 0)


def _ulimit_memory() -> Iterator[int]:
    """Yield what ``ulimit -v`` and ``ulimit -d`` leave, where the system enforces them."""
    if not hasattr(psutil, "RLIMIT_AS"):
        return
    process = psutil.Process()
    for kind, usage in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
        limit, _ = process.rlimit(kind)
        if limit != psutil.RLIM_INFINITY:
            yield limit - getattr(process.memory_info(), usage)


def _slurm_memory() -> Iterator[int]:
    """Yield what the job has left, since not every cluster enforces it with a cgroup."""
    megabytes = _variable("SLURM_MEM_PER_NODE") or (
        _variable("SLURM_MEM_PER_CPU") * _variable("SLURM_CPUS_ON_NODE")
    )
    if megabytes:
        yield megabytes * 2**20 - psutil.Process().memory_info().rss


def _cgroup_cores() -> Iterator[int]:
    for folder in _cgroups("cpu"):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        quota = quota or _read(folder / "cpu.cfs_quota_us")
        period = period or _read(folder / "cpu.cfs_period_us")
        if _number(quota) and _number(period):
            yield math.ceil(_number(quota) / _number(period))


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroups and their parents, whose limits all apply.

    A container mounts its own cgroup at the top, so the deeper folders may not exist.
    """
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield _ROOT / "sys/fs/cgroup" / controllers / level


def _read(path: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        return path.read_text(encoding="utf-8").strip()
    return ""


def _number(text: str) -> int:
    """Read a count, or 0 for anything else: "max" and "-1" both mean no limit."""
    return int(text) if text.isdecimal() else 0


def _variable(name: str) -> int:
    return _number(os.environ.get(name, ""))
