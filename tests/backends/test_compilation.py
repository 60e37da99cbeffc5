"""NVRTC compiles AlexNet's kernels for every supported card, with no spills and with wide loads."""

import os
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from alexnet_cupy.backends.choice import choose_devices
from alexnet_cupy.batch import CropBatch
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.network import Network
from alexnet_cupy.random_data import random_batch, random_mean

_sources = {}


def alexnet_sources(machine, precision):
    """{source: file} for every module that two cards load."""
    from alexnet_cupy.backends.cuda import launcher

    if precision not in _sources:
        found, specialise = {}, launcher.specialise

        def note(file, constants):
            found[source := specialise(file, constants)] = file
            return source

        machine.hardware.trace_only = True
        model, devices = read_model("alexnet"), choose_devices([0, 1], precision=precision)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(launcher, "specialise", note)
            network, batch = (Network(model, 1000, random_mean(model), devices, 8), random_batch(model, 1000, 8))
            network.infer(batch)
            network.infer(CropBatch(batch.labels, devices[0].zeros((8, 224, 224, 3), "float16")))
            network.collect(everything=True)
        _sources[precision] = found
    return _sources[precision]


def compile_for(source, architecture):
    from cuda import pathfinder
    from cuda.bindings import nvrtc

    include = pathfinder.find_nvidia_header_directory("cudart")
    options = [f"-arch={architecture}", "--std=c++17", "-ftz=true", "--ptxas-options=-v", f"-I{include}"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == 0, log.decode()
    cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcDestroyProgram(program)
    return cubin, log.decode()


@pytest.mark.parametrize(
    ("architecture", "precision"),
    [
        ("sm_75", "fp16"),
        ("sm_80", "fp16"),
        ("sm_90", "fp16"),
        ("sm_120", "fp16"),
        ("sm_80", "bf16"),
        ("sm_90", "bf16"),
        ("sm_120", "bf16"),
        ("sm_75", "fp32"),
    ],
)
def test_no_spills(architecture, precision, machine):
    for source, file in alexnet_sources(machine, precision).items():
        log = compile_for(source, architecture)[1]
        local_memory = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
        assert set(local_memory) == {"0"}, f"{file}: {log}"


def test_those_are_all_the_kernels(machine):
    from alexnet_cupy.backends.cuda.launcher import KERNELS

    assert set(alexnet_sources(machine, "fp16").values()) == {path.name for path in KERNELS.glob("*.cu")}


def test_maps_and_weights_move_16_bytes_at_a_time(machine, tmp_path):
    roots = map(Path, find_spec("nvidia").submodule_search_locations)
    tool = next(path for root in roots for path in root.glob("*/bin/cuobjdump"))
    environment = os.environ | {"PATH": f"{tool.parent}{os.pathsep}{os.environ['PATH']}"}
    for source, file in alexnet_sources(machine, "bf16").items():
        if file == "softmax.cu":  # a few hundred kilobytes, in rows of any length
            continue
        (tmp_path / "kernel.cubin").write_bytes(compile_for(source, "sm_90")[0])
        listing = subprocess.check_output([tool, "-sass", tmp_path / "kernel.cubin"], env=environment, text=True)
        assert re.search(r"STG\.E\.128", listing), file
        if file != "augment.cu" and "int CHANNELS = 3;" not in source:  # these gather single colours
            assert re.search(r"LDG\.E\.128", listing), file
            assert not re.search(r"(LDG|STG)\.E\.[US](8|16)", listing), file
