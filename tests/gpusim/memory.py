"""Simulated device and pinned memory: ordinary memory, with a record of who touched it."""

import ctypes
import mmap
from bisect import bisect_right, insort
from dataclasses import dataclass, field

POISON = 0xFF  # a NaN in every floating-point type
LARGE_BYTES = 4 << 20

_libc = ctypes.CDLL(None)


def _fill(address, size, value):
    """Page faults would take most of the time. So a large block gets huge pages; for zeros, none until it is used."""
    first, end = address + -address % mmap.PAGESIZE, address + size - (address + size) % mmap.PAGESIZE
    advice = mmap.MADV_HUGEPAGE if value else mmap.MADV_DONTNEED
    if (
        size > LARGE_BYTES
        and not _libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(end - first), advice)
        and not value
    ):
        ctypes.memset(address, 0, first - address)
        ctypes.memset(end, 0, address + size - end)
    else:
        ctypes.memset(address, value, size)


@dataclass(eq=False)
class Block:
    address: int
    size: int
    gpu: int | None
    """None for pinned host memory."""
    accesses: dict = field(default_factory=dict)
    arriving: dict = field(default_factory=dict)
    """Copies to pinned memory that the host has not waited for."""


class Memory:
    def __init__(self):
        self._blocks, self._addresses = {}, []

    def allocate(self, size, gpu, poison=True):
        # Exactly `size` bytes from libc, so that the address sanitizer guards the very next one.
        address = ctypes.c_void_p()
        if _libc.posix_memalign(ctypes.byref(address), ctypes.c_size_t(256), ctypes.c_size_t(max(size, 1))):
            raise MemoryError
        _fill(address.value, size, POISON if poison else 0)
        self._blocks[address.value] = block = Block(address.value, size, gpu)
        insort(self._addresses, block.address)
        return block

    def free(self, block):
        self._addresses.remove(block.address)
        del self._blocks[block.address]
        block.arriving.clear()
        _libc.free(ctypes.c_void_p(block.address))

    def find(self, address):
        """The block that holds this address; None for pageable or freed memory."""
        place = bisect_right(self._addresses, address)
        block = self._blocks[self._addresses[place - 1]] if place else None
        return block if block and address < block.address + block.size else None

    def blocks(self):
        return list(self._blocks.values())

    def used(self, gpu):
        return sum(block.size for block in self.blocks() if block.gpu == gpu)
