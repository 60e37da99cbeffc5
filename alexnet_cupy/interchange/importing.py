"""`import`: makes a weights file of an ONNX graph, torchvision's AlexNet or an exported file. It runs no code in them.

The readers below raise a ValueError that says what they cannot read, and `_read_file` words the refusal.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.outputs import SIGNATURE
from alexnet_cupy.interchange.class_file import read_classes
from alexnet_cupy.interchange.exporting import Metadata, build_graph
from alexnet_cupy.interchange.onnx_chain import Chain, read_chain, require_few_fields
from alexnet_cupy.interchange.onnx_layers import read_layers
from alexnet_cupy.interchange.state_dict import Tensors, find_layers, read_pytorch
from alexnet_cupy.models.reading import first_problem, read_model
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.models.shapes import declared_arrays
from alexnet_cupy.models.weights import Weights, by_full_name, mean_to_subtract
from alexnet_cupy.published import IMAGENET

CAFFE_MEAN = (122.7, 116.7, 104.0)
"""Red, green and blue. Caffe's nets take them in the opposite order, on 0..255."""

MAX_FILE_BYTES, MAX_HEADER_BYTES = 10_000_000_000, 20_000_000


def import_weights(path: Path, class_file: Path | None, preprocessing: str | None = None) -> WeightsFile:
    if class_file and str(class_file) == "imagenet" and not class_file.is_file():
        class_file = IMAGENET
    named = read_classes(class_file) if class_file else None
    file = _read_file(path, preprocessing)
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
    """Adds a logit of 0 in front, since the softmax of (0, z) is (1 - sigmoid(z), sigmoid(z))."""
    *_, last = file.weights
    doubled = {name: np.concatenate([np.zeros_like(array), array]) for name, array in file.weights[last].items()}
    return replace(file, classes=["0", "1"], class_names=["0", "1"], weights=file.weights | {last: doubled})


def _read_file(path: Path, preprocessing: str | None) -> WeightsFile:
    if not path.is_file():
        raise AlexNetError(f"There is no file {path}. Check the path.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise AlexNetError(f"{path} is larger than {MAX_FILE_BYTES / 1e9:.0f} GB, so it is no AlexNet. Check the path.")
    is_onnx = path.suffix.lower() == ".onnx"
    try:
        return _read_onnx(path, preprocessing) if is_onnx else _read_tensors(path, preprocessing)
    except ValueError as error:
        cause = first_problem(error) if isinstance(error, ValidationError) else error
        if is_onnx:
            raise AlexNetError(f"{path} cannot be imported: {cause}. docs/interchange.md lists what can.") from error
        raise AlexNetError(f"{path} is not torchvision's AlexNet or a file of `export`: {cause}. Check it.") from error
    except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
        kind = "ONNX graph" if is_onnx else "file of tensors"
        raise AlexNetError(f"{path} is not a valid {kind} ({error!r}). Download or export it again.") from error


def _read_onnx(path: Path, preprocessing: str | None) -> WeightsFile:
    require_few_fields(path.read_bytes())
    try:
        proto = onnx.load(path, "protobuf")
        if not proto.graph.node:
            raise DecodeError("it has no graph")
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise AlexNetError(
            f"{path} is damaged, is not ONNX, or lacks its file of weights ({error}). Download or export it again."
        ) from error
    chain = read_chain(proto.graph)
    if _has_preprocessing(chain) == bool(preprocessing):
        raise AlexNetError(
            f"{path} was written by `export`, and prepares its own pixels. Leave out --preprocessing."
            if preprocessing
            else f"{path} does not say how it wants its pixels. Give --preprocessing caffe (BGR on 0..255, less the "
            "mean), torchvision (RGB on 0..1, normalised) or 0..1 (RGB, only divided by 255)."
        )
    file = _from_chain(chain, path.stem[:200], preprocessing)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    if metadata.get("producer") != SIGNATURE or preprocessing:
        return file
    header = Metadata.model_validate(metadata)
    if len(header.classes) != len(file.classes):
        return file
    file = header.applied_to(file)
    whole_mean = next((tensor for tensor in proto.graph.initializer if tensor.name == "mean"), None)
    with suppress(ValueError):  # then the graph has been edited since, and it is the graph that counts
        return _with_exported_model(file, header.model, whole_mean and onnx.numpy_helper.to_array(whole_mean))
    return file


def _has_preprocessing(chain: Chain) -> bool:
    """Recognises `export`'s preprocessing. Other tools' arithmetic would not tell which range the pixels have."""
    if chain.input_name != "images" or [op.type for op in chain.operators[:2]] != ["Sub", "Mul"]:
        return False
    return [np.asarray(op.operand(0)).shape for op in chain.operators[:2]] == [tuple(chain.input_shape[1:]), (3, 1, 1)]


def _from_chain(chain: Chain, name: str, preprocessing: str | None) -> WeightsFile:
    shape = chain.input_shape
    crop = shape[2] if len(shape) == 4 else 0
    if crop < 1 or shape[1:] not in ([3, crop, crop], [crop, crop, 3]):
        shown = ", ".join(str(side or "any") for side in shape)
        raise ValueError(f"its input is ({shown}), not (images, 3, side, side) or channels last, with a fixed side")
    # Nets of the paper's size see 224 or 227 pixels of 256. Others get the same margin.
    size = 256 if 224 <= crop <= 227 else crop + 2 * round(crop / 14)
    table, weights = read_layers(chain.operators if preprocessing else chain.operators[2:], crop, shape[1] != 3)

    mean = np.empty((size, size, 3), np.float32)
    if preprocessing == "caffe":
        pixels: dict[str, Any] = {"mean": CAFFE_MEAN}
        first = next(iter(weights.values()))
        by_colour = first["weight"].reshape(len(first["weight"]), 3, -1)
        first["weight"] = by_colour[:, ::-1].reshape(first["weight"].shape).copy()
    elif preprocessing == "0..1":
        pixels = {"mean": (0.0, 0.0, 0.0), "scale": 1 / 255}
    elif preprocessing:
        pixels = read_model(preprocessing).input.model_dump(include={"mean", "scale"})
    else:
        crop_mean, scale = (np.asarray(op.operand(0), np.float32) for op in chain.operators[:2])
        mean, pixels = _widened(crop_mean, size), {"scale": scale.ravel().tolist()}
    model = ModelSpec.model_validate({"name": name, "input": {"size": size, "crop": crop, **pixels}, **table})
    numbers = [str(number) for number in range(len(list(weights.values())[-1]["weight"]))]
    declared_arrays(model, len(numbers))  # which checks its size
    return WeightsFile(model, numbers, numbers, mean_to_subtract(model.input, mean), weights)


def _with_exported_model(file: WeightsFile, model: ModelSpec, mean: NDArray[Any] | None) -> WeightsFile:
    """Restores the metadata's model, with its names and recipe. Raises a ValueError if its graph would differ."""
    declared = declared_arrays(model, len(file.classes))
    weights = dict(zip(declared, file.weights.values(), strict=True))
    shapes = {f"{layer}.{name}": spec.shape for layer, specs in declared.items() for name, spec in specs.items()}
    if mean is None or shapes != {name: array.shape for name, array in by_full_name(weights).items()}:
        raise ValueError
    exported = replace(file, model=model, mean=_widened(mean, model.input.size), weights=weights)
    again = _from_chain(read_chain(build_graph(exported)), file.model.name, None)
    if again.model != file.model or not np.array_equal(again.mean, file.mean):
        raise ValueError
    return exported


def _widened(mean: NDArray[Any], size: int) -> NDArray[np.float32]:
    """Pads a (3, side, side) mean to `size` with its edge. The first release's graphs hold only the crop's mean."""
    if not np.isfinite(mean).all():
        raise ValueError("its mean holds values that are not finite")
    before = (size - mean.shape[1]) // 2
    margins = (before, size - mean.shape[1] - before)
    return np.pad(mean.transpose(1, 2, 0).astype(np.float32), (margins, margins, (0, 0)), "edge")


def _read_tensors(path: Path, preprocessing: str | None) -> WeightsFile:
    if path.suffix.lower() == ".safetensors":
        tensors, metadata = _read_safetensors(path)
    elif path.suffix.lower() in (".pth", ".pt", ".bin", ".ckpt", ".tar"):
        tensors, metadata = read_pytorch(path), {}
    else:
        raise AlexNetError(f"{path} does not end in .onnx, .safetensors or .pth. Give the weights in one of those.")
    is_exported = metadata.get("producer") == SIGNATURE
    if preprocessing and (is_exported or preprocessing != "torchvision"):
        raise AlexNetError(f"How {path} wants its pixels is known already. Leave out --preprocessing.")
    return _from_exported(tensors, metadata) if is_exported else _from_torchvision(tensors)


def _from_torchvision(tensors: Tensors) -> WeightsFile:
    """The arrays' layouts are already those of a weights file."""
    model = read_model("torchvision")
    names = find_layers(tensors, model)
    *_, last = names.values()
    weights = _layers(tensors, model, classes := len(tensors[last["weight"]]), lambda layer, part: names[layer][part])
    numbers, size = [str(number) for number in range(classes)], model.input.size
    return WeightsFile(model, numbers, numbers, mean_to_subtract(model.input, np.empty((size, size, 3), "f")), weights)


def _from_exported(tensors: Tensors, metadata: dict[str, str]) -> WeightsFile:
    header = Metadata.model_validate(metadata)
    model, count, size = header.model, len(header.classes), header.model.input.size
    weights = _layers(tensors, model, count, "{}.{}".format)
    if strays := tensors.keys() - by_full_name(weights).keys() - {"mean"}:
        raise ValueError(f"it also has {min(strays)}")
    mean = _floats(tensors, "mean", (size, size, 3))
    return header.applied_to(WeightsFile(model, [], [], mean, weights))


def _layers(tensors: Tensors, model: ModelSpec, classes: int, name_of: Callable[[str, str], str]) -> Weights:
    if not classes:
        raise ValueError("it has no outputs")
    return {
        layer: {part: _floats(tensors, name_of(layer, part), spec.shape) for part, spec in specs.items()}
        for layer, specs in declared_arrays(model, classes).items()
    }


def _floats(tensors: Tensors, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    if name not in tensors:
        raise ValueError(f"it has no {name}")
    if tensors[name].shape != shape:
        raise ValueError(f"{name} has shape {tensors[name].shape}, not {shape}")
    if tensors[name].dtype.kind in "biuc" or not np.isfinite(values := np.asarray(tensors[name], np.float32)).all():
        raise ValueError(f"{name} holds values that are not finite floating-point numbers")
    return values


def _read_safetensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    with path.open("rb") as stream:
        if MAX_HEADER_BYTES < int.from_bytes(stream.read(8), "little") < path.stat().st_size:
            raise ValueError(f"its list of tensors is longer than {MAX_HEADER_BYTES / 1e6:.0f} MB")
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (SafetensorError, TypeError, AttributeError) as error:
        raise AlexNetError(f"{path} is damaged or is not safetensors ({error}). Download it again.") from error
