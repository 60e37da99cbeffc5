"""Finds torchvision's AlexNet in a PyTorch checkpoint, among whatever else was saved. Nothing in the file runs."""

import tarfile
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.guest import warnings_hidden
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.models.shapes import declared_arrays

Tensors = dict[str, NDArray[Any]]

USUAL_KEYS = ("state_dict", "model_state_dict", "model")
"""Where training scripts save the net. These win over a second copy, such as a moving average."""
USUAL_CLASSES = (
    *("argparse.Namespace", "pathlib.PosixPath", "numpy.dtype"),
    *("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"),
)
"""PyTorch cannot list the classes in its format from before 1.6, so these are expected there."""


class _Ignored:
    """Stands in for a class or a function that a checkpoint names, so that the real one is never imported or called."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _AnyDict:
    """Stands in for a kind of dict, such as defaultdict. PyTorch fills only plain ones."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def read_pytorch(path: Path) -> Tensors:
    """Returns the checkpoint's state dict."""
    if _is_tar(path):
        raise AlexNetError(
            f"{path} is a tar, as PyTorch's oldest files are, and cannot be loaded safely. In place of "
            "alexnet-owt-4df8aa71.pth, take https://download.pytorch.org/models/alexnet-owt-7be5be79.pth."
        )
    require_pytorch(str(path), "or give the same weights as .safetensors or .onnx")
    import torch

    try:
        is_zip, serialization = zipfile.is_zipfile(path), torch.serialization
        named = serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else USUAL_CLASSES
        stand_ins = [(_AnyDict if name.lower().endswith("dict") else _Ignored, name) for name in named]
        with warnings_hidden(), serialization.safe_globals(stand_ins):
            found = _state_dicts(torch.load(path, map_location="cpu", weights_only=True), torch.Tensor)
        nets = _likeliest(found)
        tensors = {name: t.detach().float().numpy() for name, t in found[nets[0]].items()}
    except Exception as error:  # a pickle can fail in any way
        raise AlexNetError(
            f"{path} is damaged, or holds more than plain tensors ({type(error).__name__}). "
            "Download it again, or save it with torch.save(model.state_dict(), path)."
        ) from error
    if nets[1:]:
        raise AlexNetError(f"{path} holds several nets, as {nets[0]} and {nets[1]}. Save one of them by itself.")
    return tensors


def _state_dicts(contents: object, tensor: type) -> dict[str, dict[str, Any]]:
    """Returns each dict of tensors, at any depth, by the keys that lead to it."""
    found, places, visited = {}, [("", contents)], set[int]()
    for key, value in places:
        if isinstance(value, Mapping | list | tuple) and id(value) not in visited:
            visited.add(id(value))
            items = [(str(k), v) for k, v in (value.items() if isinstance(value, Mapping) else enumerate(value))]
            places += [(f"{key}.{name}".lstrip(".")[-200:], inner) for name, inner in items]
            if tensors := {name: inner for name, inner in items if isinstance(inner, tensor)}:
                found[key] = tensors
    return found


def _likeliest(found: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Returns the keys of the dicts that could be the net. An optimiser's state is many dicts, each too small."""
    layers = {key: sum(tensor.ndim > 1 for tensor in tensors.values()) for key, tensors in found.items()}
    nets = [key for key in layers if layers[key] >= 8] or [max(layers, key=layers.__getitem__)]
    return [key for key in USUAL_KEYS if key in nets][:1] or nets


def find_layers(tensors: Tensors, model: ModelSpec) -> dict[str, dict[str, str]]:
    """Returns the names of each layer's weight and bias, found by their shapes. The last layer may have any width."""
    declared, order = declared_arrays(model, classes=1), list(tensors)
    found: dict[str, dict[str, str]] = {}
    unused = dict(tensors)
    for layer, specs in declared.items():
        shape, skip = specs["weight"].shape, layer == list(declared)[-1]
        if not (fitting := [name for name, array in unused.items() if array.shape[skip:] == shape[skip:]]):
            shown = f"(classes, {shape[1]})" if skip else shape
            raise ValueError(f"it has no weights of shape {shown}, for {layer}; other nets are imported from ONNX")
        weight, (start, word, end) = fitting[0], fitting[0].rpartition("weight")
        bias = f"{start}bias{end}" if word else [*order, "last bias"][order.index(weight) + 1]
        found[layer] = {"weight": weight, "bias": bias}
        # One layer may be saved under two names.
        for name in fitting:
            if name == weight or np.array_equal(tensors[name], tensors[weight]):
                del unused[name]
    _require_no_other_layer(tensors, unused, [names["weight"] for names in found.values()])
    return found


def _require_no_other_layer(tensors: Tensors, unused: Tensors, weights: list[str]) -> None:
    """Other tensors are ignored, unless they could be a layer of this net. Without it, the net would be wrong."""
    shapes, module = [tensors[name].shape for name in weights], commonprefix(weights).rpartition(".")[0]  # noqa: RUF071
    *hidden, classes = (shape[0] for shape in shapes)
    for name, array in unused.items():
        if array.shape in shapes and array.ndim > 1:
            raise ValueError(
                f"it also has {name}, which could be the same layer as {weights[shapes.index(array.shape)]}"
            )
        if name.endswith((".weight", ".running_mean")) and array.ndim:
            inputs = array.shape[min(array.ndim - 1, 1)]
            is_head = array.ndim == 2 and inputs in (hidden[-1], classes)
            if is_head or (name.startswith(module) and inputs in (1, *hidden)):
                raise ValueError(f"it also has {name}, which looks like a further layer")


def require_pytorch(what: str, otherwise: str) -> None:
    try:
        import torch
    except ImportError as error:
        raise AlexNetError(
            f"Reading {what} needs PyTorch. Run `pip install torch` in an environment other than the one that "
            f"trains, whose CUDA it could change, and the command there once; {otherwise}."
        ) from error
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 10):
        raise AlexNetError(
            f"Reading {what} needs PyTorch 2.10, and this is {torch.__version__}, which a weights file can make run "
            f"code (CVE-2026-24747). Upgrade it, {otherwise}."
        )


def _is_tar(path: Path) -> bool:
    """Looks at the content, since a `.pth.tar` file is usually not a tar."""
    try:
        with tarfile.open(path, "r:") as tar:
            return tar.next() is not None
    except tarfile.TarError:
        return False
