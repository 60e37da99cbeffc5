"""Compiles the kernels and checks their arguments, since RawKernel itself checks almost nothing."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np

KERNELS = Path(__file__).parent / "kernels"
THREADS = 256

Constants = Mapping[str, int | np.dtype[Any]]

_C_TYPES = {
    "bfloat16": "__nv_bfloat16",
    "float16": "__half",
    "float32": "float",
    "float64": "double",
    "int16": "short",
    "int32": "int",
    "uint32": "unsigned",
    "uint8": "unsigned char",
}
_DTYPE_NAMES = {c_type: name for name, c_type in _C_TYPES.items()}
_KERNEL = re.compile(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\((.*?)\)", re.DOTALL)
_PARAMETER = re.compile(r"\s*(const )?(unsigned char|\w+)(\*)?(?: __restrict__)? (\w+)\s*")


class KernelParameter(NamedTuple):
    name: str
    c_type: str
    is_pointer: bool
    is_const: bool


@cache
def signatures(source: str) -> dict[str, list[KernelParameter]]:
    def parse(text: str) -> KernelParameter:
        match = _PARAMETER.fullmatch(text)
        assert match, f"cannot parse the kernel parameter {text!r}"
        return KernelParameter(match[4], match[2], bool(match[3]), bool(match[1]))

    kernels = _KERNEL.findall(re.sub(r"//.*", "", source))
    return {name: [parse(text) for text in parameters.split(",")] for name, parameters in kernels}


def specialise(file: str, constants: Constants) -> str:
    """Returns a kernel's source with the shapes as constants, so the compiler can unroll loops and avoid divisions.

    Only integers and known types are written, so no text from a model file can become code.
    """
    lines = [
        f"using {name} = {_C_TYPES[value.name]};"
        if isinstance(value, np.dtype)
        else f"constexpr int {name} = {int(value)};"
        for name, value in constants.items()
    ]
    return "\n".join([_text("common.cuh"), *lines, _text(file)])


@cache
def _text(file: str) -> str:
    """Returns a file with the project's headers pasted in, because CuPy's cache would not notice a changed header."""

    def paste(include: re.Match[str]) -> str:
        next_line = include.string.count("\n", 0, include.end()) + 2
        return f'{_text(include[1])}#line {next_line} "{file}"'

    return f'#line 1 "{file}"\n' + re.sub(r'#include "(.+)"', paste, (KERNELS / file).read_text(encoding="utf-8"))


class Kernel:
    """A compiled kernel. Its GPU must be the current device when it is created."""

    def __init__(self, gpu_id: int, file: str, name: str, constants: Constants) -> None:
        source = specialise(file, constants)
        self._gpu_id, self._name = gpu_id, name
        self._module = cupy.RawModule(code=source, options=("--std=c++17",))
        self._function = self._module.get_function(name)
        self._parameters = signatures(source)[name]
        self._dtypes = [
            np.dtype(constants.get(parameter.c_type) or _DTYPE_NAMES[parameter.c_type])  # type: ignore[arg-type]
            for parameter in self._parameters
        ]

    def bind(self, grid: Sequence[int], block: Sequence[int], arguments: Sequence[Any]) -> Callable[[], None]:
        """Returns a function that launches the kernel on the current stream. An argument of None is a null pointer."""
        if len(arguments) != len(self._parameters):
            raise TypeError(f"{self._name} takes {len(self._parameters)} arguments, not {len(arguments)}")
        if min(*grid, *block) < 1:
            raise ValueError(f"{self._name} would be launched with no threads")
        checked = tuple(map(self._check, self._parameters, self._dtypes, arguments))
        return lambda: self._function(tuple(grid), tuple(block), checked)

    def _check(self, parameter: KernelParameter, dtype: np.dtype[Any], argument: Any) -> Any:
        def refusal(reason: str) -> TypeError:
            return TypeError(f"{self._name}: {parameter.name} {reason}")

        if not parameter.is_pointer:
            if not isinstance(argument, int | np.integer if dtype.kind in "iu" else int | float):
                raise refusal(f"must be a number that fits {dtype}")
            return dtype.type(argument)  # CuPy would pass a Python number as 64 bits
        if argument is None:
            return np.uint64(0)
        if not isinstance(argument, cupy.ndarray):
            raise refusal("must be a CuPy array")
        if argument.dtype != dtype:
            raise refusal(f"must be {dtype}, not {argument.dtype}")
        if not argument.flags.c_contiguous:
            raise refusal("must be contiguous")
        if argument.data.device_id != self._gpu_id:
            raise refusal(f"is on GPU {argument.data.device_id}, not {self._gpu_id}")
        return argument
