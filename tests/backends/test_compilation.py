"""NVRTC compiles AlexNet's kernels for every supported card, with no spills and with wide loads."""

import re
from collections import defaultdict

import pytest

from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.models.reading import read_model
from benchmarks.counts import without_trial
from benchmarks.estimate.machine_code import compile_module, disassemble
from tests.marks import further

_sources = {}


def alexnet_sources(machine, precision):
    """{source: file} for every module that two cards load."""
    from alexnet_cupy.backends.cuda import launcher
    from alexnet_cupy.backends.cuda.operations import CudaStream
    from alexnet_cupy.checks.kernels import EXTRA_LAYERS, exercise

    if precision not in _sources:
        found, specialise = {}, launcher.specialise

        def note(file, constants):
            found[source := specialise(file, constants)] = file
            return source

        machine.hardware.trace_only = True
        model, devices = read_model("alexnet"), choose_devices([0, 1], precision=precision)
        with pytest.MonkeyPatch.context() as patch, without_trial():
            patch.setattr(launcher, "specialise", note)
            for specialised in (True, False):
                patch.setattr(CudaStream, "uses_specialised_kernels", specialised)
                exercise(model, 1000, devices, 8)
            exercise(read_model(str(EXTRA_LAYERS)), 1000, devices[:1], 8)
        _sources[precision] = found
    return _sources[precision]


def as_one_module(sources):
    """Most of a small module's time goes on CUDA's headers. The kernels of the n-th get `_n` after their names."""
    headers = "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n"
    renamed = (
        re.sub(r"(__global__ void (?:__launch_bounds__\(.*?\) )?\w+)", rf"\1_{number}", source.replace(headers, ""))
        for number, source in enumerate(sources)
    )
    return headers + "".join(f"namespace module_{number} {{\n{source}}}\n" for number, source in enumerate(renamed))


@pytest.mark.parametrize(
    ("architecture", "precision"),
    [
        *[(75, "fp16"), (80, "bf16"), (90, "bf16"), (120, "bf16"), (75, "fp32")],  # each card's default, and fp32
        *(pytest.param(architecture, "fp16", marks=further) for architecture in (80, 90, 120)),
    ],
)
def test_no_spills(architecture, precision, machine):
    sources = alexnet_sources(machine, precision)
    log = compile_module(as_one_module(sources), architecture).log
    local_memory = dict(re.findall(r"Function properties for (\w+_\d+)\n.*?(\d+ bytes stack.*)", log))
    assert len(local_memory) >= len(sources)
    assert {kernel: use for kernel, use in local_memory.items() if re.search("[1-9]", use)} == {}


def test_those_are_all_the_kernels(machine):
    from alexnet_cupy.backends.cuda.launcher import KERNELS

    assert set(alexnet_sources(machine, "fp16").values()) == {path.name for path in KERNELS.glob("*.cu")}


def test_maps_and_weights_move_16_bytes_at_a_time(machine):
    sources, listings = alexnet_sources(machine, "bf16"), defaultdict(str)
    for kernel in disassemble(compile_module(as_one_module(sources), 90).cubin).split("Function : ")[1:]:
        listings[int(re.match(r"\w+_(\d+)", kernel)[1])] += kernel
    for number, (source, file) in enumerate(sources.items()):
        if file == "softmax.cu":  # a few hundred kilobytes, in rows of any length
            continue
        assert re.search(r"STG\.E\.128", listings[number]), file
        if file not in ("augment.cu", "crop.cu") and "int CHANNELS = 3;" not in source:  # these gather single colours
            assert re.search(r"LDG\.E\.128", listings[number]), file
            assert not re.search(r"(LDG|STG)\.E\.[US](8|16)", listings[number]), file
