"""NCCL collectives between the GPUs that hold the same column in every replica.

Each column has a separate communicator, so no GPU is in two. One thread issues every call, in the same order on
every rank. NCCL requires this, because a call may block until the other ranks have made it too.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import Lock
from typing import Any

import cupy
import numpy as np

from alexnet_cupy.backends.cuda.graphs import Call, submit
from alexnet_cupy.backends.cuda.stream import BaseCudaStream
from alexnet_cupy.backends.interface import Array, Device, Stream
from alexnet_cupy.errors import AlexNetError, install_advice
from alexnet_cupy.guest import warnings_hidden

with warnings_hidden():  # `_reporting` reports a missing library instead
    from cupy.cuda import nccl

PATTERN_WORDS = 1 << 18


@contextmanager
def _reporting() -> Iterator[None]:
    if not nccl.available:
        raise AlexNetError(f"Replicas on GPUs need NCCL. {install_advice('mpi-cuda12')} (or mpi-cuda13).")
    try:
        yield
    except nccl.NcclError as error:
        raise AlexNetError(f"NCCL failed ({error}). Run again with NCCL_DEBUG=WARN to see why.") from error


def new_unique_id() -> Any:
    with _reporting():
        return nccl.get_unique_id()


class NcclCollectives:
    def __init__(self, gpu_id: int, unique_id: Any, rank: int, replicas: int) -> None:
        self._rank, self._replicas = rank, replicas
        self._is_open, self._closing = True, Lock()
        with cupy.cuda.Device(gpu_id), _reporting():
            self._communicator = nccl.NcclCommunicator(replicas, unique_id, rank)

    def require_clean_copies(self, device: Device) -> None:
        """Sends a test pattern, because some motherboards silently corrupt direct copies between GPUs."""
        pattern = np.random.default_rng(0).integers(1, 2**32, (self._replicas, PATTERN_WORDS), np.uint32)
        local, gathered = device.empty((1, PATTERN_WORDS), np.uint32), device.zeros(pattern.shape, np.uint32)
        device.upload(pattern[self._rank, None], local)
        self.combine(device.main, [], [(local, gathered)])
        if not np.array_equal(device.download(gathered), pattern):
            raise AlexNetError(f"NCCL's copies to {device.name} arrive corrupted. Run again with NCCL_P2P_DISABLE=1.")

    def combine(self, stream: Stream, sums: Sequence[Array], gathers: Sequence[tuple[Array, Array]] = ()) -> None:
        assert isinstance(stream, BaseCudaStream)
        communicator, queue = self._communicator, stream.handle.stream.ptr

        def run() -> None:
            with _reporting():
                nccl.groupStart()  # one launch for all
                try:
                    for array in sums:
                        address = array.data.ptr
                        communicator.allReduce(address, address, array.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, queue)
                    for local, gathered in gathers:
                        communicator.allGather(local.data.ptr, gathered.data.ptr, local.nbytes, nccl.NCCL_UINT8, queue)
                finally:
                    nccl.groupEnd()

        submit(Call(stream.handle, run, crosses_streams=True, capturable=False))

    def require_health(self) -> None:
        """Raises if the network has failed. Call it from another thread, since a thread that waits for NCCL hangs."""
        with self._closing, _reporting():
            if self._is_open:
                self._communicator.check_async_error()

    def close(self) -> None:
        with self._closing:
            self._is_open = False
        self._communicator.destroy()
