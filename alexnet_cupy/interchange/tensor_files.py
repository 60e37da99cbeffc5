"""Reads the named arrays of a `.safetensors` or a PyTorch file. Neither way runs anything that the file holds."""

import tarfile
import warnings
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path, PosixPath
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from alexnet_cupy.errors import AlexNetError

MAX_FILE_BYTES = 10_000_000_000

Tensors = dict[str, NDArray[Any]]


def require_file(path: Path) -> None:
    if not path.is_file():
        raise AlexNetError(f"There is no file {path}. Check the path.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise AlexNetError(f"{path} is larger than {MAX_FILE_BYTES / 1e9:.0f} GB, so it is no AlexNet. Check the path.")


def require_pytorch(what: str, otherwise: str) -> None:
    try:
        import torch
    except ImportError as error:
        raise AlexNetError(
            f"Reading {what} needs PyTorch. Run `pip install torch` in an environment other than the one that "
            f"trains, whose CUDA it could change, and the command there once; {otherwise}."
        ) from error
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 6):
        raise AlexNetError("Before 2.6, PyTorch can be made to run code from a weights file. Upgrade it.")


def read_tensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    """The arrays, and the file's metadata."""
    if path.suffix.lower() == ".safetensors":
        return _read_safetensors(path)
    if path.suffix.lower() in (".pth", ".pt", ".bin", ".ckpt", ".tar"):
        return _read_pytorch(path), {}
    raise AlexNetError(f"{path} does not end in .onnx, .safetensors or .pth. Give the weights in one of those.")


def _read_safetensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (SafetensorError, TypeError, AttributeError) as error:
        raise AlexNetError(f"{path} is damaged or is not safetensors ({error}). Download it again.") from error


def _read_pytorch(path: Path) -> Tensors:
    if _is_tar(path):
        raise AlexNetError(
            f"{path} is a tar, as PyTorch's oldest files are, and cannot be loaded safely. In place of "
            "alexnet-owt-4df8aa71.pth, take https://download.pytorch.org/models/alexnet-owt-7be5be79.pth."
        )
    require_pytorch(str(path), "or give the same weights as .safetensors or .onnx")
    import torch

    try:
        # torchvision's training script saves its flags too. These classes only hold values.
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals([Namespace, PosixPath]):
            contents = torch.load(path, map_location="cpu", weights_only=True)
        # Training scripts save the weights beside the epoch and the optimiser.
        for key in ("state_dict", "model_state_dict", "model"):
            if isinstance(contents.get(key), Mapping):
                contents = contents[key]
        return {str(name): t.detach().float().numpy() for name, t in contents.items() if isinstance(t, torch.Tensor)}
    except Exception as error:  # a pickle can fail in any way
        raise AlexNetError(
            f"{path} is damaged, or holds more than plain tensors ({type(error).__name__}). "
            "Download it again, or save it with torch.save(model.state_dict(), path)."
        ) from error


def _is_tar(path: Path) -> bool:
    """`.pth.tar` files are usually no such thing."""
    try:
        with tarfile.open(path, "r:") as tar:
            return tar.next() is not None
    except tarfile.TarError:
        return False
