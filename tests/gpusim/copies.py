"""Copies. The host's own accesses to pinned memory cannot be watched, so they are made to show."""

import ctypes

from tests.gpusim.capture import forbid_during_capture
from tests.gpusim.machine import INVALID_VALUE, CudaError, machine
from tests.gpusim.memory import POISON
from tests.gpusim.ordering import Operation
from tests.gpusim.records import Copy

_DEVICE_SIDES = {0: (False, False), 1: (False, True), 2: (True, False), 3: (True, True)}  # cudaMemcpyKind


def copy(target, source, size, kind, stream):
    origin, destination = blocks = [machine.memory.find(address) for address in (source, target)]
    on_device = tuple(block is not None and block.gpu is not None for block in blocks)
    if _DEVICE_SIDES.get(kind, on_device) != on_device:
        raise CudaError(INVALID_VALUE, "names the wrong direction")
    if None in blocks:
        forbid_during_capture(stream)
    is_peer = all(on_device) and origin.gpu != destination.gpu

    def run():
        ctypes.memmove(target, source, size)
        if is_peer:
            machine.crossed_bytes += size
            if machine.hardware.corrupts_peer_copies:
                ctypes.memset(target + size // 2, 0, 1)
        if origin and origin.gpu is None:
            _read_pinned(stream, origin, source, target, size)
        if destination and destination.gpu is None:
            _write_pinned(stream, destination, target, size)

    ends = zip(blocks, (source, target), (False, True), strict=True)
    accesses = [machine.access(address, size, writes) for block, address, writes in ends if block]
    detail = Copy(size, within_card=all(on_device) and not is_peer)
    machine.queue(stream, Operation("copy", accesses, run, is_arithmetic=False, detail=detail))
    if destination is None:  # a copy to pageable memory blocks the host
        machine.host_waits(machine.ordering.now(stream))


def _write_pinned(stream, block, address, size):
    """The host sees NaNs until it has waited for the copy."""
    block.arriving[address] = data = ctypes.string_at(address, size)
    ctypes.memset(address, POISON, size)

    def deliver():
        if block.arriving.get(address) is data:
            ctypes.memmove(address, block.arriving.pop(address), size)

    machine.once_confirmed(stream, deliver)


def _read_pinned(stream, block, address, target, size):
    """The host must leave the source alone until it has waited for the copy."""
    if address in block.arriving:  # on its way from another stream, which the race checker orders
        data = block.arriving[address]
        ctypes.memmove(target, data, min(size, len(data)))
        return
    data = ctypes.string_at(address, size)

    def verify():
        is_hosts = not any(writes for _, _, writes, _ in block.accesses)
        if is_hosts and machine.memory.find(address) is block and ctypes.string_at(address, size) != data:
            machine.faults.append("race: the host changed pinned memory that a copy may not have read yet")

    machine.once_confirmed(stream, verify)
