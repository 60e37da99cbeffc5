"""Reads a pickle of plain values and arrays of integers. Whatever else it names is refused, so nothing in it runs."""

import io
import pickle
import pickletools
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST_OBJECTS = 10_000_000


class _Call:
    """Stands in for NumPy's own classes, which do not check what a pickle gives them."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return type(name, (_Call,), {})  # a new class each time, since a pickle may alter it
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, _: str.encode(text, "latin-1")
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is not plain data")


def load(data: bytes) -> Any:
    for operation, argument, _ in pickletools.genops(data):
        # The unpickler would make room for that many.
        if operation.name.endswith("PUT") and isinstance(argument, int) and argument > _MOST_OBJECTS:
            raise pickle.UnpicklingError("it has too many objects")
    return _Unpickler(io.BytesIO(data), encoding="bytes").load()


def as_array(value: Any) -> NDArray[Any]:
    """Of a list, or of an array that `load` has read."""
    if not isinstance(value, _Call):
        return np.fromiter(value, np.int64)
    if hasattr(value, "state"):
        _, shape, dtype, is_fortran, data = value.state
    else:
        data, dtype, shape, order = value.arguments
        is_fortran = order == "F"
    code = as_text(dtype.arguments[0])
    if code not in ("u1", "i4", "i8"):
        raise ValueError("an array is not of integers")
    return np.frombuffer(data, f"<{code}").reshape(shape, order="F" if is_fortran else "C")


def as_text(value: Any) -> str:
    """Python 2's strings are read as bytes."""
    return value if isinstance(value, str) else bytes.decode(value)
