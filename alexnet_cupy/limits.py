"""The cores and the memory that this process may use. A container or a SLURM job has less than its host."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import ceil
from pathlib import Path

OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def count_cores() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["OMP_NUM_THREADS"].partition(",")[0]))  # the rest is for nested threads
    limits += _in_cgroups("", lambda folder: _cores(*_words(folder / "cpu.max")))
    limits += _in_cgroups("cpu", lambda at: _cores(*_words(at / "cpu.cfs_quota_us"), *_words(at / "cpu.cfs_period_us")))
    return min(limit for limit in limits if limit > 0)


def available_bytes() -> int:
    import psutil  # `--help` imports this module

    limits = [int(psutil.virtual_memory().available)]
    limits += _in_cgroups("", lambda folder: _room(folder, "memory.max", "anon"))
    limits += _in_cgroups("memory", lambda folder: _room(folder, "memory.limit_in_bytes", "total_rss"))
    return max(min(limits), 0)


def _in_cgroups(controller: str, read_limit: Callable[[Path], int]) -> Iterator[int]:
    """Yields the limit of our own cgroup, and of each above it. In version 2 of cgroups, the controller has no name."""
    for line in OWN_CGROUPS.read_text(encoding="utf-8").splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = CGROUPS / controllers / path.lstrip("/")
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # a folder may be hidden, or have no limit
                    yield read_limit(folder)


def _cores(quota: str, period: str) -> int:
    return ceil(int(quota) / int(period))


def _room(folder: Path, limit: str, used: str) -> int:
    """`used` names the count of what cannot be given back, unlike cached files."""
    counts = _words(folder / "memory.stat")
    return int(*_words(folder / limit)) - int(counts[counts.index(used) + 1])


def _words(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").split()


CORES = count_cores()
