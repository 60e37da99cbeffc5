"""NCCL between simulated GPUs in several processes, with MPI for its wires. It refuses what NCCL's manual forbids.

- A communicator's ranks share an id, are numbered from 0, and have a card each.
- Every rank makes the same calls in the same order, with the same count, type and operation.
- A call's stream and buffers are on the communicator's card. A gather's result holds ranks x count values.
- Buffers overlap only in the documented in-place forms.
- Nothing is queued until its group ends. The project's own rule: nothing is captured in a graph.
"""

import ctypes
import inspect
import os
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.gpusim.capture import forbid_during_capture
from tests.gpusim.host_build import gxx
from tests.gpusim.machine import CudaError, machine
from tests.gpusim.ordering import Operation
from tests.gpusim.tables import lock, put

_SYSTEM_ERROR, _INVALID_ARGUMENT, _INVALID_USAGE = 2, 4, 5  # ncclResult_t
_DTYPES, _SUM = {1: np.dtype(np.uint8), 7: np.dtype(np.float32)}, 0  # ncclDataType_t, ncclRedOp_t


@dataclass
class Communicator:
    name: bytes
    gpu: int
    rank: int
    ranks: int


_communicators, _groups = {}, []


def install():
    """Loaded first, the stand-in is what CuPy's binding finds under the library's name."""
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(__file__).with_name("nccl.cpp"), Path(folder, "libnccl.so.2")
        gxx("-shared", "-fPIC", f"-Wl,-soname,{path.name}", source, "-o", path)
        library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    ctypes.c_void_p.in_dll(library, "nccl_handler").value = ctypes.cast(_handle, ctypes.c_void_p).value


def fail_network():
    ctypes.c_int.in_dll(ctypes.CDLL(None), "nccl_async_error").value = _SYSTEM_ERROR


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
def _handle(name, words):
    with lock:
        try:
            function = getattr(sys.modules[__name__], name.decode())
            machine.calls[name.decode()] += 1
            function(*words[: len(inspect.signature(function).parameters)])
        except CudaError as error:
            machine.faults.append(f"{name.decode()} {error.reason}")
            return _INVALID_USAGE
        except Exception:
            machine.faults.append(traceback.format_exc())
            return _INVALID_USAGE
    return 0


def _everyones(value):
    from mpi4py import MPI

    return MPI.COMM_WORLD.allgather(value)


def _require(condition, reason):
    if not condition:
        raise CudaError(_INVALID_ARGUMENT, reason)


def ncclGetUniqueId(address):
    ctypes.memmove(address, os.urandom(128), 128)


def ncclCommInitRankConfig(handle, ranks, id_address, rank):
    own = Communicator(ctypes.string_at(id_address, 128), machine.gpu, rank, ranks)
    members = _everyones(own)
    _require({(m.name, m.ranks) for m in members} == {(own.name, len(members))}, "differs in its id or size")
    _require([m.rank for m in members] == list(range(ranks)), "has ranks that are not 0 to n-1")
    _require(len({m.gpu for m in members}) == ranks, "has one card twice")
    _communicators[number := machine.new_handle()] = own
    put(handle, number)


def ncclCommDestroy(handle):
    name = _communicators.pop(handle).name
    _require(set(_everyones(name)) == {name}, "is called in another order on another rank")


def ncclGroupStart():
    _groups.append([])


def ncclGroupEnd():
    _require(_groups, "ends no group")
    for stream, operation in _groups.pop():
        _queue(stream, operation)


def ncclAllReduce(source, target, count, data_type, operation, handle, stream):
    _require(operation == _SUM, "is simulated only for sums")
    _collective("ncclAllReduce", source, target, count, data_type, handle, stream, sum)


def ncclAllGather(source, target, count, data_type, handle, stream):
    _collective("ncclAllGather", source, target, count, data_type, handle, stream, np.concatenate)


def _collective(name, source, target, count, data_type, handle, stream, combine):
    communicator, dtype = _communicators[handle], _DTYPES[data_type]
    _require(machine.gpu_of(stream) == communicator.gpu, "has a stream of another card")
    forbid_during_capture(stream)
    size = count * dtype.itemsize
    parts, own_part = (communicator.ranks, communicator.rank) if name == "ncclAllGather" else (1, 0)
    is_apart = source + size <= target or target + parts * size <= source
    _require(is_apart or source == target + own_part * size, "has buffers that overlap")
    accesses = [
        machine.access(source, size, False, communicator.gpu),
        machine.access(target, parts * size, True, communicator.gpu),
    ]

    def run():
        call = (name, communicator.name, count, data_type)
        calls, contents = zip(*_everyones((call, ctypes.string_at(source, size))), strict=True)
        _require(set(calls) == {call}, "meets another call on another rank")
        with np.errstate(all="ignore"):
            result = combine([np.frombuffer(content, dtype) for content in contents])
        ctypes.memmove(target, result.ctypes.data, result.nbytes)
        if machine.hardware.corrupts_peer_copies:
            ctypes.memset(target, 0, dtype.itemsize)

    _queue(stream, Operation(name, accesses, run))


def _queue(stream, operation):
    if _groups:
        _groups[-1].append((stream, operation))
    else:
        machine.queue(stream, operation)
