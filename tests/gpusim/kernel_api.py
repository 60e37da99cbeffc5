"""The driver's module and launch functions. NVRTC really compiles each module; g++'s copy is what runs."""

import ctypes
import threading
from functools import partial

from tests.gpusim import host_build
from tests.gpusim.capture import forbid_during_capture
from tests.gpusim.machine import INVALID_HANDLE, INVALID_VALUE, CudaError, machine
from tests.gpusim.ordering import Operation
from tests.gpusim.records import Launch
from tests.gpusim.tables import put

_owners = {}  # module or function -> the card that it was loaded on
_launching = threading.local()
_ERROR_TEXT = ctypes.create_string_buffer(b"refused by the simulator")


def watch_raw_modules():
    """The driver sees a cubin and bare pointers. Note the source and the arrays' sizes on their way there."""
    import cupy

    class WatchedModule(cupy.RawModule):
        def get_function(self, name):
            return partial(_launch, super().get_function(name), self.code, name)

    cupy.RawModule = WatchedModule


def _launch(kernel, source, name, grid, block, arguments):
    _launching.kernel = source, name, arguments
    try:
        kernel(grid, block, arguments)
    finally:
        _launching.kernel = None


def cuGetErrorName(status, text):
    put(text, ctypes.addressof(_ERROR_TEXT))


cuGetErrorString = cuGetErrorName


def cuModuleLoadData(module, image):
    forbid_during_capture()
    if ctypes.string_at(image, 4) != b"\x7fELF":
        raise CudaError(INVALID_VALUE, "was not given a cubin")
    _owners[handle := machine.new_handle()] = machine.gpu
    put(module, handle)


def cuModuleUnload(module):
    del _owners[module]


def cuModuleGetFunction(function, module, name):
    _owners[handle := machine.new_handle()] = _owners[module]
    put(function, handle)


def cuLaunchKernel(function, *rest):
    from alexnet_cupy.backends.cuda.launcher import signatures

    *dimensions, _shared_bytes, stream, addresses, _extra = rest
    if not getattr(_launching, "kernel", None):
        raise CudaError(INVALID_VALUE, "launches one of CuPy's own kernels, such as a copy or a cast")
    source, name, arguments = _launching.kernel
    gpu = machine.gpu_of(stream)
    if not gpu == machine.gpu == _owners[function]:
        raise CudaError(INVALID_HANDLE, f"of {name} mixes cards")
    _, grid_y, grid_z, block_x, block_y, block_z = dimensions
    if max(grid_y, grid_z) > 65535 or block_x * block_y * block_z > 1024 or block_z > 64:
        raise CudaError(INVALID_VALUE, f"of {name} has too large a grid or block")

    values, accesses = [], []
    passed = (ctypes.c_void_p * len(arguments)).from_address(addresses)
    for parameter, argument, address in zip(signatures(source)[name], arguments, passed, strict=True):
        value = ctypes.string_at(address, 8 if parameter.is_pointer else argument.nbytes)
        values.append(ctypes.create_string_buffer(value, len(value)))  # a graph keeps its own copy
        if parameter.is_pointer and (pointer := int.from_bytes(value, "little")):
            accesses.append(machine.access(pointer, argument.nbytes, not parameter.is_const, gpu))

    def run():
        if fault := host_build.run(source, name, dimensions, values, machine.hardware.reverse_thread_order):
            machine.faults.append(f"{name} {fault}")

    launch = Launch(source, name, tuple(dimensions[:3]), tuple(dimensions[3:]), tuple(value.raw for value in values))
    machine.queue(stream, Operation(name, accesses, run, detail=launch))
