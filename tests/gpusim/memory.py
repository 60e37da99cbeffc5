"""Simulated device and pinned memory: ordinary memory, with a record of who touched it."""

import ctypes
from bisect import bisect_right, insort
from dataclasses import dataclass, field

POISON = 0xFF  # a NaN in every floating-point type
LARGE_BYTES = 32 << 20  # libc maps more than this afresh, so it reads as zero

_libc = ctypes.CDLL(None)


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
        if poison or size <= LARGE_BYTES:
            ctypes.memset(address, POISON if poison else 0, size)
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
