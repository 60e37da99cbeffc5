"""Vector clocks: which operations are known to come before which, however the values turn out."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tests.gpusim.memory import Block


class Access(NamedTuple):
    block: Block
    start: int
    end: int
    """A strided operand claims everything from its first byte to its last, which can only add alarms."""
    writes: bool
    distinct_bytes: int


@dataclass
class Operation:
    name: str
    accesses: list[Access]
    run: Callable[[], object]
    is_arithmetic: bool = True
    detail: object = None
    """One of the descriptions in `records.py`."""


def merge(clock, other):
    for stream, time in other.items():
        clock[stream] = max(clock.get(stream, 0), time)


class Ordering:
    def __init__(self):
        self.host = {}
        self.clocks = defaultdict(dict)

    def now(self, stream):
        """What `stream` is known to follow, which includes whatever the host has waited for."""
        merge(self.clocks[stream], self.host)
        return dict(self.clocks[stream])

    def follow(self, stream, clock):
        merge(self.clocks[stream], clock)

    def races(self, stream, operation):
        """Enter the operation, and name the earlier ones that it conflicts with but does not follow."""
        clock = self.clocks[stream]
        merge(clock, self.host)
        clock[stream] = clock.get(stream, 0) + 1
        found = []
        for block, start, end, writes, _ in operation.accesses:
            for (other_start, other_end, other_writes, other), (time, name) in list(block.accesses.items()):
                conflicts = (writes or other_writes) and start < other_end and other_start < end
                if conflicts and clock.get(other, 0) < time:
                    found.append(f"race: {operation.name} is not ordered after {name}")
            block.accesses[start, end, writes, stream] = clock[stream], operation.name
        return found
