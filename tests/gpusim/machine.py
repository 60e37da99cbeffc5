"""The simulator's state. Work runs as it is queued; `ordering.py` asks whether it had to run in that order."""

import ctypes
import itertools
import threading
from collections import Counter
from dataclasses import dataclass, field

from tests.gpusim.memory import Memory
from tests.gpusim.ordering import Access, Ordering, merge
from tests.gpusim.records import Record, Region

# cudaError_t
INVALID_VALUE, OUT_OF_MEMORY, NO_DRIVER, INVALID_DEVICE, INVALID_HANDLE, ILLEGAL_ADDRESS = (1, 2, 35, 101, 400, 700)
MAX_RECORDED_BYTES = 2048


class CudaError(Exception):
    """A status to return. With a reason it is also a fault of the program, which fails the test."""

    def __init__(self, status, reason=""):
        self.status, self.reason = status, reason


@dataclass
class Hardware:
    """What tests may change about the pretend computer."""

    gpus: int = 2
    driver_version: int = 13000
    compute_capability: tuple[int, int] = (9, 0)
    memory_bytes: int = 16 << 30
    is_integrated: bool = False
    peer_access: bool = True
    corrupts_peer_copies: bool = False
    zero_batch_stride: str = "works"
    """Or cuBLAS "misreads" or "refuses" it: its manual allows either."""
    reverse_thread_order: bool = False
    poisons_memory: bool = True
    """If not, fresh memory takes no room until it is written, so that buffers may span gigabytes."""
    trace_only: bool = False
    """Skip the arithmetic, the poison and large memsets, and keep the checks and the counts."""
    stubbed: frozenset[str] = frozenset()
    """Functions that return at once, so that the host's own time can be measured."""
    ignored_wait: int | None = None
    """Drop every wait of the n-th (stream, event) pair to appear, to prove that it is needed."""


@dataclass
class Event:
    gpu: int
    timed: bool
    clock: dict | None = None
    capture: object = None
    time: float = 0.0


@dataclass
class Machine:
    hardware: Hardware = field(default_factory=Hardware)
    faults: list[str] = field(default_factory=list)
    calls: Counter = field(default_factory=Counter)
    launches: Counter = field(default_factory=Counter)
    traffic: Counter = field(default_factory=Counter)
    """By operation: the distinct bytes that each launch reads or writes."""
    crossed_bytes: int = 0
    contexts: set = field(default_factory=set)
    """The cards that have been chosen: the driver takes memory on each."""
    waits: dict = field(default_factory=dict)
    records: list[Record] | None = None
    """Make this a list, and every operation is added to it."""

    memory: Memory = field(default_factory=Memory)
    ordering: Ordering = field(default_factory=Ordering)
    streams: dict = field(default_factory=dict)
    events: dict = field(default_factory=dict)
    captures: dict = field(default_factory=dict)
    peers: set = field(default_factory=set)
    unconfirmed: list = field(default_factory=list)
    """(stream, time, action): what becomes true for the host once it has waited that long."""

    _handles: itertools.count = field(default_factory=lambda: itertools.count(16))
    _thread: threading.local = field(default_factory=threading.local)

    @property
    def gpu(self):
        return getattr(self._thread, "gpu", 0)

    @gpu.setter
    def gpu(self, number):
        self._thread.gpu = number

    def new_handle(self):
        return next(self._handles)

    def new_stream(self, gpu):
        self.streams[stream := self.new_handle()] = gpu
        return stream

    def gpu_of(self, stream):
        if stream not in self.streams:
            raise CudaError(INVALID_HANDLE, "uses the default stream, or a destroyed one")
        return self.streams[stream]

    def access(self, address, size, writes, gpu=None, distinct_bytes=None):
        """With `gpu`, the memory must be on that card."""
        block = self.memory.find(address)
        if block is None or address + size > block.address + block.size:
            raise CudaError(ILLEGAL_ADDRESS, "reaches outside allocated memory")
        if gpu is not None and block.gpu != gpu:
            raise CudaError(ILLEGAL_ADDRESS, f"runs on GPU {gpu} with memory of GPU {block.gpu}")
        return Access(block, address, address + size, writes, distinct_bytes or size)

    def queue(self, stream, operation):
        self.gpu_of(stream)
        if stream in self.captures:
            self.captures[stream].add(stream, operation)
        else:
            self.execute(stream, operation)

    def execute(self, stream, operation):
        if any(self.memory.find(access.start) is not access.block for access in operation.accesses):
            raise CudaError(ILLEGAL_ADDRESS, f"replays {operation.name} on memory that has been freed")
        after = self.ordering.now(stream)
        self.faults += self.ordering.races(stream, operation)
        if self.records is not None:
            self.records.append(self._record(stream, operation, after))
        self.launches[operation.name] += 1
        self.traffic[operation.name] += sum(a.distinct_bytes for a in operation.accesses if a.block.gpu is not None)
        if not (operation.is_arithmetic and self.hardware.trace_only):
            operation.run()

    def _record(self, stream, operation, after):
        on_card = [access for access in operation.accesses if access.block.gpu is not None and access.distinct_bytes]
        regions = [
            Region(start, size, writes, ctypes.string_at(start, size) if size <= MAX_RECORDED_BYTES else None)
            for _, start, _, writes, size in on_card
        ]
        gpu = self.gpu_of(stream[0] if isinstance(stream, tuple) else stream)  # a graph's branch names its launcher
        return Record(operation.name, operation.detail, regions, gpu, stream, after.get(stream, 0) + 1, after)

    def once_confirmed(self, stream, action):
        self.unconfirmed.append((stream, self.ordering.clocks[stream][stream], action))

    def host_waits(self, clock):
        merge(self.ordering.host, clock)
        pending, self.unconfirmed = self.unconfirmed, []
        for stream, time, action in pending:
            if self.ordering.host.get(stream, 0) >= time:
                action()
            else:
                self.unconfirmed.append((stream, time, action))

    def is_ignored(self, waiter, event):
        return self.waits.setdefault((waiter, event), len(self.waits)) == self.hardware.ignored_wait

    def reset_counts(self):
        for counter in (self.calls, self.launches, self.traffic):
            counter.clear()
        self.crossed_bytes = 0

    def reset(self, **hardware):
        """Between tests: forget all that has happened, and become the given computer."""
        self.hardware, self.ordering, self.gpu, self.records = Hardware(**hardware), Ordering(), 0, None
        for collection in (self.faults, self.waits, self.unconfirmed, self.captures, self.peers, self.contexts):
            collection.clear()
        for block in self.memory.blocks():
            block.accesses.clear()
        self.reset_counts()


machine = Machine()
