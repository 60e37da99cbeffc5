"""New networks from a trained one: with some units lesioned, with random weights, or cut short for a linear probe."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral

import numpy as np

from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.models.geometry import Shape, ceil_div
from alexnet_cupy.models.reading import validate_model
from alexnet_cupy.models.schema import PoolSpec
from alexnet_cupy.models.shapes import declared_arrays, slide, stage_called, stages_of
from alexnet_cupy.models.weights import initial_weights

PROBE_FEATURES = 10_000
"""Layers are compared at about pool5's size, as by Zhang et al. (2017), or the widest would win by its width."""
MAX_POOL = 15
SIGMOID_OFF = -1000.0
"""The sigmoid of 0 is a half, and of this it is exactly 0."""


def lesioned(file: WeightsFile, units: Mapping[str, Iterable[int]]) -> WeightsFile:
    """Returns the net in which these units output 0 for every image. In a convolution, a unit is a whole map."""
    stages, weights = stages_of(file.model, len(file.classes)), dict(file.weights)
    for name, given in units.items():
        stage, chosen = stage_called(name, stages), list(given) if np.iterable(given) else [given]
        if not stage.layer.arrays:
            source = next(other for other in reversed(stages) if other.layer.arrays and other.number < stage.number)
            raise AlexNetError(f"{name} has no units of its own. Silence those of {source.name}, which it reads.")
        for unit in chosen:
            if isinstance(unit, bool) or not isinstance(unit, Integral) or not 0 <= int(unit) < stage.shape.channels:
                raise AlexNetError(f"{name} has no unit {unit}. Give integers from 0 to {stage.shape.channels - 1}.")
        last = getattr(file.model.layers[stage.number], "name", name)  # its batch normalisation, if it has one
        arrays = weights[last] = dict(weights[last])
        for part, spec in declared_arrays(file.model, len(file.classes))[last].items():
            if spec.learns:
                arrays[part] = arrays[part].copy()
                value = SIGMOID_OFF if (part, stage.activation) == ("bias", "sigmoid") else 0
                np.moveaxis(arrays[part], spec.column_axis, 0)[chosen] = value
    name = file.model.name.removesuffix(" with a lesion")[:150] + " with a lesion"
    return replace(file, model=file.model.model_copy(update={"name": name}), weights=weights)


def untrained(file: WeightsFile, seed: int) -> WeightsFile:
    """Returns the net as `train --seed` would begin it, but with its own preprocessing. It has learnt from no photo."""
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= seed < 2**32:
        raise AlexNetError(f"The seed is {seed!r}. Give an integer from 0 to {2**32 - 1}.")
    name = "untrained " + file.model.name.removeprefix("untrained ").removesuffix(" with a lesion")[:150]
    model, weights = file.model.model_copy(update={"name": name}), initial_weights(file.model, len(file.classes), seed)
    twin = WeightsFile(model, file.classes, file.class_names, file.mean, weights)
    return replace(twin, sample_ranges=file.sample_ranges, given_range=file.given_range)


def cut_after(file: WeightsFile, name: str) -> WeightsFile:
    """Returns the net up to this layer, then average pooling if the layer is large, then a last layer of zeros."""
    model, (*hidden, last) = file.model, stages_of(file.model, len(file.classes))
    if name == last.name:
        raise AlexNetError(f"{name} is the layer that is replaced. Choose from: {', '.join(s.name for s in hidden)}.")
    stage = stage_called(name, hidden)
    layers, maps = list(model.layers[: stage.number + 1]), stage.shape
    if (following := model.layers[stage.number + 1]).type == "dropout":
        layers.append(following)
    while maps.units > max(PROBE_FEATURES, maps.channels):
        layers.append(pool := _pooling(maps))
        window = slide(pool, maps)
        maps = Shape(window.out_height, window.out_width, maps.channels)

    table = {"name": f"{model.name[:150]} up to {name}", "layers": [*layers, model.layers[-1]]}
    model = validate_model(dict(model) | table, "--layer")
    declared = declared_arrays(model, classes=1)
    zeros = {part: np.zeros(spec.shape, np.float32) for part, spec in declared.pop(last.name).items()}
    weights = {layer: file.weights[layer] for layer in declared} | {last.name: zeros}
    return replace(file, model=model, classes=[""], class_names=[""], weights=weights)


def _pooling(maps: Shape) -> PoolSpec:
    """Returns the smallest tiles that leave few enough features. The tiles overhang equally on all sides."""
    side = max(maps[:2])
    fitting = (k for k in range(2, MAX_POOL) if ceil_div(side, k) ** 2 * maps.channels <= PROBE_FEATURES)
    kernel = next(fitting, min(side, MAX_POOL))
    rows, columns = -maps.height % kernel, -maps.width % kernel
    padding = (rows // 2, rows - rows // 2, columns // 2, columns - columns // 2)
    return PoolSpec(type="average_pool", kernel=kernel, stride=kernel, padding=padding)
