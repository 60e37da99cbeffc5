"""A network's weights on the host, in the layout of the weights file, and where they start."""

from math import sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.models.schema import InputSpec, ModelSpec, WeightedSpec
from alexnet_cupy.models.shapes import weighted_layers


class LayerArrays(NamedTuple):
    weight: NDArray[Any]
    bias: NDArray[Any]


Weights = dict[str, LayerArrays]
"""By layer name. Momentum and gradients take the same form."""


def initial_weights(model: ModelSpec, classes: int, seed: int) -> Weights:
    """Section 5: small Gaussian weights. Biases of 1 give the ReLUs positive inputs, and so gradients."""
    weights = {}
    for number, layer in enumerate(weighted_layers(model, classes)):
        spec = layer.spec
        assert isinstance(spec, WeightedSpec)
        weight = np.random.default_rng([seed, number]).standard_normal(layer.weight_shape, np.float32)
        weight *= sqrt(2 / layer.fan_in) if spec.weight_std == "he" else spec.weight_std
        weights[layer.name] = LayerArrays(weight, np.full(layer.bias_shape, spec.bias, np.float32))
    return weights


def mean_to_subtract(input: InputSpec, mean_image: NDArray[np.float32]) -> NDArray[np.float32]:
    """The (size, size, 3) image that this model subtracts, given the training set's mean."""
    if input.mean == "image":
        return mean_image
    colour = mean_image.mean(axis=(0, 1), dtype=np.float64) if input.mean == "channels" else input.mean
    return np.full(mean_image.shape, colour, np.float32)
