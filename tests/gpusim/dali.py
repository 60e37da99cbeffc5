"""A stand-in for DALI's GPU pipeline: the real CPU form, with its outputs moved to simulated memory.

Like the real one it writes on a stream of its own, at a new address each batch. Unlike it, it poisons a batch
the moment that it is released, so the race checker sees any reader that may still be at work.
"""

import ctypes
import weakref
from functools import wraps

import numpy as np

from tests.gpusim.machine import machine
from tests.gpusim.memory import POISON
from tests.gpusim.ordering import Operation


def replace_gpu_pipeline():
    from nvidia import dali

    class Pipeline(dali.Pipeline):
        real = dali.Pipeline

        def __init__(self, *, device_id, **options):
            super().__init__(device_id=None, **options)
            self._card_stream = None if device_id is None else machine.new_stream(device_id)

        def share_outputs(self, stream=None):
            outputs = super().share_outputs()
            if self._card_stream is None:
                return outputs
            return [_Tensor(np.array(output.as_tensor()), self._card_stream, stream) for output in outputs]

    dali.Pipeline = Pipeline
    dali.fn.decoders.image = _on_the_cpu(dali.fn.decoders.image, Pipeline)
    dali.types.Constant = _on_the_cpu(dali.types.Constant, Pipeline)


def _on_the_cpu(operator, stand_in):
    @wraps(operator)
    def call(*inputs, **options):
        if isinstance(stand_in.current(), stand_in) and options.get("device") in ("mixed", "gpu"):
            options["device"] = "cpu"
        return operator(*inputs, **options)

    return call


class _Tensor:
    def __init__(self, values, producer, consumer):
        gpu = machine.gpu_of(producer)
        if consumer is not None and machine.gpu_of(consumer.__cuda_stream__()[1]) != gpu:
            machine.faults.append("DALI is given another card's stream")
        if machine.memory.used(gpu) + values.nbytes > machine.hardware.memory_bytes:
            raise RuntimeError("Can't allocate memory on the device")
        block = machine.memory.allocate(values.nbytes, gpu)
        _write(
            producer,
            block,
            f"DALI's output on GPU {gpu}",
            lambda: ctypes.memmove(block.address, values.ctypes.data, block.size),
        )
        if consumer is None:
            machine.host_waits(machine.ordering.now(producer))
        else:
            machine.ordering.follow(consumer.__cuda_stream__()[1], machine.ordering.now(producer))

        bound = consumer and consumer.__cuda_stream__()[1]
        weakref.finalize(self, _release, producer, bound, block, machine.ordering).atexit = False
        # Like the real one, this names no stream. There is no DLPack here, whose deleter waits for the whole card.
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": values.shape,
            "typestr": values.dtype.str,
            "data": (block.address, False),
            "strides": None,
        }

    def as_tensor(self):
        return self


def _release(producer, bound, block, ordering):
    if ordering is machine.ordering:  # not a leftover of an earlier test
        if bound and bound not in machine.streams:
            machine.faults.append("DALI frees a tensor on a stream that has been destroyed")
        _write(producer, block, "DALI's reuse of a batch", lambda: ctypes.memset(block.address, POISON, block.size))
    machine.memory.free(block)


def _write(stream, block, name, run):
    access = machine.access(block.address, block.size, True)._replace(distinct_bytes=0)
    machine.execute(stream, Operation(name, [access], run, is_arithmetic=False))
