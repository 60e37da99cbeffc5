"""`import`: from ONNX, torchvision's AlexNet or what `export` wrote, to a weights file. Nothing in a file is run."""

import logging
import re
import tarfile
import warnings
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PosixPath
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.interchange.class_file import read_classes
from alexnet_cupy.interchange.exporting import Metadata
from alexnet_cupy.models.reading import first_problem, read_model
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.models.shapes import declared_arrays
from alexnet_cupy.models.weights import Weights, mean_to_subtract

log = logging.getLogger(__name__)

IMAGENET = Path(__file__).with_name("imagenet_classes.txt")
"""ILSVRC-2012's classes by wnid, which is the order of Caffe's outputs and of torchvision's."""

_TORCHVISION_LAYERS = {
    "features.0": "conv1",
    "features.3": "conv2",
    "features.6": "conv3",
    "features.8": "conv4",
    "features.10": "conv5",
    "classifier.1": "fc6",
    "classifier.4": "fc7",
    "classifier.6": "fc8",
}
# DataParallel, torch.compile and Lightning each put a word of their own in the names.
_WRAPPERS = re.compile(r"\b(module|_orig_mod|model)\.")

MAX_FILE_BYTES = 10_000_000_000

Tensors = dict[str, NDArray[Any]]


def import_weights(path: Path, class_file: Path | None, preprocessing: str | None = None) -> WeightsFile:
    if class_file and str(class_file) == "imagenet" and not class_file.is_file():
        class_file = IMAGENET
    named = read_classes(class_file) if class_file else None
    require_file(path)
    file = (_from_onnx if path.suffix.lower() == ".onnx" else _from_tensors)(path, preprocessing)
    outputs = f"{len(file.classes):,} outputs. Give one line for each output, in their order."
    if len(file.classes) == 1:
        log.info("Its one logit makes two classes. The second has the logit's sigmoid as its probability.")
        file, outputs = _with_two_classes(file), "one logit. Give two lines: the class for low values, then for high."
    if named is None:
        return file
    if len(named) != len(file.classes):
        raise AlexNetError(f"{class_file} names {len(named):,} classes, but {path} has {outputs}")
    return replace(file, classes=[key for key, _ in named], class_names=[name for _, name in named])


def _with_two_classes(file: WeightsFile) -> WeightsFile:
    """The softmax of (0, z) is (1 - sigmoid(z), sigmoid(z))."""
    *_, last = file.weights
    doubled = {name: np.concatenate([np.zeros_like(array), array]) for name, array in file.weights[last].items()}
    return replace(file, classes=["0", "1"], class_names=["0", "1"], weights=file.weights | {last: doubled})


def _from_onnx(path: Path, preprocessing: str | None) -> WeightsFile:
    from alexnet_cupy.interchange.onnx_file import read_onnx  # slow to import

    try:
        return read_onnx(path, preprocessing)
    except ValueError as error:
        cause = first_problem(error) if isinstance(error, ValidationError) else error
        raise AlexNetError(f"{path} cannot be imported: {cause}. docs/interchange.md lists what can.") from error
    except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise AlexNetError(f"{path} is not a valid ONNX graph ({error!r}). Download or export it again.") from error


def _from_tensors(path: Path, preprocessing: str | None) -> WeightsFile:
    tensors, metadata = read_tensors(path)
    is_exported = metadata.get("producer") == "alexnet-cupy"
    if preprocessing and (is_exported or preprocessing != "torchvision"):
        raise AlexNetError(f"How {path} wants its pixels is known already. Leave out --preprocessing.")
    try:
        return _exported(tensors, metadata) if is_exported else _torchvision(tensors)
    except ValueError as error:
        cause = first_problem(error) if isinstance(error, ValidationError) else error
        raise AlexNetError(f"{path} is not torchvision's AlexNet or a file of `export`: {cause}. Check it.") from error


def _torchvision(tensors: Tensors) -> WeightsFile:
    """Its layouts are the weights file's own, so only the names change."""
    tensors, model = {_WRAPPERS.sub("", name): array for name, array in tensors.items()}, read_model("torchvision")
    numbers = [str(number) for number in range(np.size(tensors.get("classifier.6.bias", 1)))]
    weights = _layers(tensors, model, len(numbers), list(_TORCHVISION_LAYERS))
    size = model.input.size
    return WeightsFile(model, numbers, numbers, mean_to_subtract(model.input, np.empty((size, size, 3), "f")), weights)


def _exported(tensors: Tensors, metadata: dict[str, str]) -> WeightsFile:
    header = Metadata.model_validate(metadata)
    model, count, size = header.model, len(header.classes), header.model.input.size
    weights = _layers(tensors, model, count, list(declared_arrays(model, count)))
    mean = _floats(tensors, "mean", (size, size, 3))
    return header.applied_to(WeightsFile(model, [], [], mean, weights))


def _layers(tensors: Tensors, model: ModelSpec, classes: int, their_names: Sequence[str]) -> Weights:
    if not classes:
        raise ValueError("it has no outputs")
    weights = {
        layer: {name: _floats(tensors, f"{theirs}.{name}", spec.shape) for name, spec in specs.items()}
        for (layer, specs), theirs in zip(declared_arrays(model, classes).items(), their_names, strict=True)
    }
    if strays := [name for name in tensors if "." in name and name.rpartition(".")[0] not in their_names]:
        raise ValueError(f"it also has {strays[0]}")
    return weights


def _floats(tensors: Tensors, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    if name not in tensors:
        raise ValueError(f"it has no {name}")
    if tensors[name].shape != shape:
        raise ValueError(f"{name} has shape {tensors[name].shape}, not {shape}")
    if tensors[name].dtype.kind in "biuc" or not np.isfinite(values := np.asarray(tensors[name], np.float32)).all():
        raise ValueError(f"{name} holds values that are not finite floating-point numbers")
    return values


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
