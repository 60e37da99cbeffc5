"""A kernel as a card receives it: NVRTC compiles it, and cuobjdump lists its instructions."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from cuda import pathfinder
from cuda.bindings import nvrtc

from tests.gpusim.host_build import in_nvidias_wheels

INSTRUCTION_BYTES = 16
_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@(\S+) )?([A-Z0-9_.]+)(.*?)\s*;")


class Instruction(NamedTuple):
    """`@!P0 LDG.E.128 R4, [R2.64]` is ("!P0", "LDG", ["E", "128"], ["R4", "[R2.64]"])."""

    guard: str
    name: str
    modifiers: list[str]
    operands: list[str]


@dataclass(frozen=True)
class MachineCode:
    instructions: list[Instruction]
    registers: int
    shared_bytes: int


class Module(NamedTuple):
    cubin: bytearray
    log: str


@cache
def compile_kernel(source: str, name: str, architecture: int) -> MachineCode:
    listing = disassemble(compile_module(source, architecture).cubin, "-fun", name)
    usage = re.search(rf"Function {name}:\s+REG:(\d+) STACK:\d+ SHARED:(\d+)", listing)
    instructions = []
    for guard, opcode, rest in _INSTRUCTION.findall(listing):
        operation, *modifiers = opcode.split(".")
        operands = [operand.strip() for operand in rest.replace(".reuse", "").split(",") if operand.strip()]
        instructions.append(Instruction(guard, operation, modifiers, operands))
    return MachineCode(instructions, registers=int(usage[1]), shared_bytes=int(usage[2]))


@cache
def compile_module(source: str, architecture: int) -> Module:
    include = pathfinder.find_nvidia_header_directory("cudart")
    options = [f"-arch=sm_{architecture}", "--std=c++17", "-ftz=true", f"-I{include}"]  # as CuPy passes them
    options.append("--ptxas-options=-v")  # for the log
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == 0, log.decode()
    cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcDestroyProgram(program)
    return Module(cubin, log.decode())


def disassemble(cubin: bytearray, *options: str) -> str:
    tool, *_ = in_nvidias_wheels("*/bin/cuobjdump")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [tool, "-sass", "-res-usage", *options, file.name]
        return subprocess.check_output(command, env={"PATH": str(tool.parent)}, text=True)  # it runs nvdisasm
