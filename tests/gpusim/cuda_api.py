"""The CUDA runtime's functions, by their C names and with their C arguments."""

import ctypes
import time
from ctypes import c_float, c_int

from cuda.bindings import runtime

from tests.gpusim import copies
from tests.gpusim.capture import ISOLATION, Capture, forbid_during_capture
from tests.gpusim.machine import (
    INVALID_DEVICE,
    INVALID_HANDLE,
    INVALID_VALUE,
    NO_DRIVER,
    OUT_OF_MEMORY,
    CudaError,
    Event,
    machine,
)
from tests.gpusim.memory import LARGE_BYTES
from tests.gpusim.ordering import Operation
from tests.gpusim.tables import put

_PEER_ACCESS_UNSUPPORTED, _PEER_ACCESS_ALREADY_ENABLED = 217, 704
_graphs = {}


# Devices


def cudaGetDeviceCount(count):
    if not machine.hardware.gpus:
        raise CudaError(NO_DRIVER)
    put(count, machine.hardware.gpus, c_int)


def cudaGetDevice(gpu):
    put(gpu, machine.gpu, c_int)


def cudaSetDevice(gpu):
    if not 0 <= gpu < machine.hardware.gpus:
        raise CudaError(INVALID_DEVICE, f"chooses GPU {gpu}")
    machine.gpu = gpu
    machine.contexts.add(gpu)


def cudaDriverGetVersion(version):
    put(version, machine.hardware.driver_version, c_int)


def cudaRuntimeGetVersion(version):
    put(version, runtime.getLocalRuntimeVersion()[1], c_int)


def cudaDeviceGetAttribute(value, attribute, gpu):
    major, minor = machine.hardware.compute_capability
    put(value, {18: machine.hardware.is_integrated, 75: major, 76: minor}.get(attribute, 1024), c_int)


def cudaGetDeviceProperties(properties, gpu):
    ctypes.memmove(properties, b"simulated\0", 10)  # the name comes first


def cudaDeviceGetPCIBusId(text, length, gpu):
    ctypes.memmove(text, f"0000:{gpu:02}:00.0\0".encode(), min(length, 13))


def cudaDeviceCanAccessPeer(answer, gpu, peer):
    put(answer, machine.hardware.peer_access and gpu != peer, c_int)


def cudaDeviceEnablePeerAccess(peer, flags):
    if not machine.hardware.peer_access or peer == machine.gpu:
        raise CudaError(_PEER_ACCESS_UNSUPPORTED, "is not possible on this board")
    if (machine.gpu, peer) in machine.peers:
        raise CudaError(_PEER_ACCESS_ALREADY_ENABLED)
    machine.peers.add((machine.gpu, peer))


def cudaDeviceSynchronize():
    forbid_during_capture()
    _wait_for_card(machine.gpu)


def _wait_for_card(gpu):
    for stream, owner in list(machine.streams.items()):
        if gpu in (None, owner) and stream in machine.ordering.clocks:
            machine.host_waits(machine.ordering.now(stream))


def cudaGetLastError():
    pass


# Memory


def cudaMemGetInfo(free, total):
    put(free, machine.hardware.memory_bytes - machine.memory.used(machine.gpu))
    put(total, machine.hardware.memory_bytes)


def cudaMalloc(address, size):
    forbid_during_capture()
    if machine.memory.used(machine.gpu) + size > machine.hardware.memory_bytes:
        raise CudaError(OUT_OF_MEMORY)
    poison = machine.hardware.poisons_memory and not machine.hardware.trace_only
    put(address, machine.memory.allocate(size, machine.gpu, poison).address)


def cudaHostAlloc(address, size, flags):
    forbid_during_capture()
    put(address, machine.memory.allocate(size, None).address)


def cudaFree(address):
    """The real one waits for the card. That is not credited here: no ordering may rest on garbage collection."""
    forbid_during_capture()
    machine.memory.free(machine.memory.find(address))


cudaFreeHost = cudaFree


def cudaPointerGetAttributes(attributes, address):
    block = machine.memory.find(address)
    kind, gpu = (0, 0) if block is None else (1, 0) if block.gpu is None else (2, block.gpu)
    put(attributes, kind, c_int)
    put(attributes + 4, gpu, c_int)


def cudaMemsetAsync(address, value, size, stream):
    access = machine.access(address, size, True, machine.gpu_of(stream))
    may_skip = size > LARGE_BYTES
    machine.queue(stream, Operation("memset", [access], lambda: ctypes.memset(address, value, size), may_skip))


cudaMemcpyAsync = copies.copy


def cudaMemcpyPeerAsync(target, target_gpu, source, source_gpu, size, stream):
    forbid_during_capture(stream)
    machine.access(target, size, True, target_gpu)
    machine.access(source, size, False, source_gpu)
    copies.copy(target, source, size, 3, stream)


# Streams and events


def cudaStreamCreateWithFlags(stream, flags, priority=0):
    put(stream, machine.new_stream(machine.gpu))


cudaStreamCreateWithPriority = cudaStreamCreateWithFlags


def cudaStreamDestroy(stream):
    del machine.streams[stream]


def cudaStreamSynchronize(stream):
    machine.gpu_of(stream)
    forbid_during_capture(stream)
    machine.host_waits(machine.ordering.now(stream))


def cudaEventCreateWithFlags(handle, flags):
    machine.events[event := machine.new_handle()] = Event(machine.gpu, timed=not flags & 2)
    put(handle, event)


def cudaEventDestroy(handle):
    del machine.events[handle]


def cudaEventRecord(handle, stream):
    event = machine.events[handle]
    if event.gpu != machine.gpu_of(stream):
        raise CudaError(INVALID_HANDLE, "records one card's event on another's stream")
    event.capture, event.time = machine.captures.get(stream), time.perf_counter()
    event.clock = event.capture.latest[stream] if event.capture else machine.ordering.now(stream)


def cudaStreamWaitEvent(stream, handle, flags):
    machine.gpu_of(stream)
    event, capture = _recorded(handle), machine.captures.get(stream)
    if machine.is_ignored(stream, handle):
        return
    if capture and event.capture is not capture:
        capture.refuse(ISOLATION, "waits across a capture's boundary")
    if event.capture is None:
        machine.ordering.follow(stream, event.clock)
    elif event.capture in machine.captures.values():
        event.capture.join(stream, event.clock)
    else:
        raise CudaError(INVALID_VALUE, "waits for an event of a capture that has ended")


def cudaEventSynchronize(handle):
    event = _recorded(handle)
    if event.capture:
        event.capture.refuse(INVALID_VALUE, "waits for a captured event")
    if not machine.is_ignored("host", handle):
        machine.host_waits(event.clock)


def cudaEventElapsedTime(milliseconds, *handles):
    start, end = map(_recorded, handles)
    if not (start.timed and end.timed) or start.gpu != end.gpu:
        raise CudaError(INVALID_HANDLE, "needs two timed events of one card")
    put(milliseconds, 1000 * (end.time - start.time), c_float)


def _recorded(handle):
    if machine.events[handle].clock is None:
        raise CudaError(INVALID_VALUE, "uses an event that was never recorded")
    return machine.events[handle]


# Graphs


def cudaStreamBeginCapture(stream, mode):
    forbid_during_capture(stream)
    machine.captures[stream] = Capture(stream)


def cudaStreamIsCapturing(stream, status):
    put(status, stream in machine.captures, c_int)


def cudaStreamEndCapture(stream, graph):
    capture = machine.captures[stream]
    capture.end(stream)
    _graphs[handle := machine.new_handle()] = capture
    put(graph, handle)


def cudaGraphInstantiate(executable, graph, flags):
    _graphs[handle := machine.new_handle()] = _graphs[graph]
    put(executable, handle)


cudaGraphInstantiateWithFlags = cudaGraphInstantiate


def cudaGraphLaunch(graph, stream):
    forbid_during_capture(stream)
    _graphs[graph].replay(stream)


def cudaGraphDestroy(graph):
    del _graphs[graph]


cudaGraphExecDestroy = cudaGraphDestroy
