"""The memory and cores that this process may use, within every limit that was put on it."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from upside.core.errors import UpsideError, UsageError

_ROOT = Path("/")
# An estimate leaves out the interpreter's and the compiler's own growth.
_USABLE_SHARE = 0.9
_XLA_FAILURE = re.compile(r"^(RESOURCE_EXHAUSTED|INTERNAL: .*([Oo]ut of|allocate) memory)")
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


def fits_in_memory(needed_bytes: float) -> bool:
    return needed_bytes <= available_memory() * _USABLE_SHARE


def require_memory(needed_bytes: float, what: str, advice: str) -> None:
    """Refuse something that cannot fit in memory."""
    if not fits_in_memory(needed_bytes):
        raise UsageError(
            f"{what} would need {_gigabytes(needed_bytes)} GB of memory, and "
            f"{_gigabytes(available_memory() * _USABLE_SHARE)} GB is available. {advice}"
        )


@contextlib.contextmanager
def explaining_memory_errors() -> Iterator[None]:
    """Turn a failed allocation, in Python, NumPy or XLA, into an error of one line."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, UpsideError) else error
        text = str(cause).strip().partition("\n")[0]
        in_xla = isinstance(cause, RuntimeError | ValueError) and _XLA_FAILURE.search(text)
        if not (isinstance(cause, MemoryError) or in_xla):
            raise
        if isinstance(error, UpsideError):  # it names the environment's call already
            raise error from None
        failure = UpsideError(
            f"out of memory{f' ({text:.200})' if text else ''}. Lower n_envs, batch_size, "
            "buffer_size or net_arch, or shrink images with resize."
        )
        vars(failure).update(vars(error))  # the notes on what was saved
        raise failure from None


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
