"""How much more of the host's memory this process may use. In a container or a SLURM job, that is less than is free."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_NAMES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
"""In cgroups of version 2 and 1: the file with the limit, and the count of what cannot be given back."""


def available_bytes() -> int:
    return max(min([int(psutil.virtual_memory().available), *_room_in_cgroups()]), 0)


def _room_in_cgroups() -> Iterator[int]:
    for line in _lines(OWN_CGROUPS) if OWN_CGROUPS.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller not in _NAMES:
            continue
        (limit, used), own = _NAMES[controller], CGROUPS / controller / path.lstrip("/")
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError, KeyError):  # a folder may be hidden, or have no limit
                counts = dict(map(str.split, _lines(folder / "memory.stat")))
                yield int(_lines(folder / limit)[0]) - int(counts[used])


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()
