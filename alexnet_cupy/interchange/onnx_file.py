"""`import` of an ONNX file: its layers, and what the graph does not say about its input and its classes."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.interchange.exporting import Metadata, build_graph
from alexnet_cupy.interchange.onnx_layers import Chain, read_chain, read_layers
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.models.shapes import declared_arrays
from alexnet_cupy.models.weights import by_full_name, mean_to_subtract

CAFFE_MEAN = (122.7, 116.7, 104.0)
"""Red, green and blue. Caffe's nets take them in the opposite order, on 0..255."""


def read_onnx(path: Path, preprocessing: str | None) -> WeightsFile:
    """Raises a ValueError that says what cannot be read."""
    try:
        proto = onnx.load(path, "protobuf")
        if not proto.graph.node:
            raise DecodeError("it has no graph")
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise AlexNetError(
            f"{path} is damaged, is not ONNX, or lacks its file of weights ({error}). Download or export it again."
        ) from error
    chain = read_chain(proto.graph)
    if _does_its_own_preprocessing(chain) == bool(preprocessing):
        raise AlexNetError(
            f"{path} was written by `export`, and prepares its own pixels. Leave out --preprocessing."
            if preprocessing
            else f"{path} does not say how it wants its pixels. Give --preprocessing caffe (BGR on 0..255, less the "
            "mean) or --preprocessing torchvision (RGB on 0..1, normalised)."
        )
    file = _as_weights(chain, path.stem[:200], preprocessing)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    if metadata.get("producer") != "alexnet-cupy" or preprocessing:
        return file
    header = Metadata.model_validate(metadata)
    if len(header.classes) != len(file.classes):
        return file
    file = header.applied_to(file)
    whole_mean = next((tensor for tensor in proto.graph.initializer if tensor.name == "mean"), None)
    with suppress(ValueError):  # then the graph has been edited since, and it is the graph that counts
        return _as_exported(file, header.model, whole_mean and onnx.numpy_helper.to_array(whole_mean))
    return file


def _does_its_own_preprocessing(chain: Chain) -> bool:
    """As `export`'s graphs do. Another's arithmetic would not tell which pixels it starts from."""
    if chain.input_name != "images" or [link.operator for link in chain.links[:2]] != ["Sub", "Mul"]:
        return False
    return [np.asarray(link.operand(0)).shape for link in chain.links[:2]] == [tuple(chain.input_shape[1:]), (3, 1, 1)]


def _as_weights(chain: Chain, name: str, preprocessing: str | None) -> WeightsFile:
    shape = chain.input_shape
    if len(shape) != 4 or shape[1] != 3 or shape[2] != shape[3] or shape[2] < 1:
        shown = ", ".join(str(side or "any") for side in shape)
        raise ValueError(f"its input is ({shown}), not (images, 3, side, side) with a fixed side")
    crop = shape[2]
    # Nets of the paper's size see 224 or 227 pixels of 256. Others get the same margin.
    size = 256 if 224 <= crop <= 227 else crop + 2 * round(crop / 14)
    table, weights = read_layers(chain.links if preprocessing else chain.links[2:], crop)

    mean = np.empty((size, size, 3), np.float32)
    if preprocessing == "caffe":
        pixels: dict[str, Any] = {"mean": CAFFE_MEAN}
        first = next(iter(weights.values()))
        by_colour = first["weight"].reshape(len(first["weight"]), 3, -1)
        first["weight"] = by_colour[:, ::-1].reshape(first["weight"].shape).copy()
    elif preprocessing:
        pixels = read_model(preprocessing).input.model_dump(include={"mean", "scale"})
    else:
        crop_mean, scale = (np.asarray(link.operand(0), np.float32) for link in chain.links[:2])
        mean, pixels = _widened(crop_mean, size), {"scale": scale.ravel().tolist()}
    model = ModelSpec.model_validate({"name": name, "input": {"size": size, "crop": crop, **pixels}, **table})
    numbers = [str(number) for number in range(len(list(weights.values())[-1]["weight"]))]
    declared_arrays(model, len(numbers))  # which checks its size
    return WeightsFile(model, numbers, numbers, mean_to_subtract(model.input, mean), weights)


def _as_exported(file: WeightsFile, model: ModelSpec, mean: NDArray[Any] | None) -> WeightsFile:
    """With the names, the recipe and the margins of the model in the metadata, if that gives the same graph."""
    declared = declared_arrays(model, len(file.classes))
    weights = dict(zip(declared, file.weights.values(), strict=True))
    shapes = {f"{layer}.{name}": spec.shape for layer, specs in declared.items() for name, spec in specs.items()}
    if mean is None or shapes != {name: array.shape for name, array in by_full_name(weights).items()}:
        raise ValueError
    exported = replace(file, model=model, mean=_widened(mean, model.input.size), weights=weights)
    again = _as_weights(read_chain(build_graph(exported)), file.model.name, None)
    if again.model != file.model or not np.array_equal(again.mean, file.mean):
        raise ValueError
    return exported


def _widened(mean: NDArray[Any], size: int) -> NDArray[np.float32]:
    """From (3, side, side). The first release's graphs hold only the centre crop's mean, so its edge is repeated."""
    if not np.isfinite(mean).all():
        raise ValueError("its mean holds values that are not finite")
    before = (size - mean.shape[1]) // 2
    margins = (before, size - mean.shape[1] - before)
    return np.pad(mean.transpose(1, 2, 0).astype(np.float32), (margins, margins, (0, 0)), "edge")
