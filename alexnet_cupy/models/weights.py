"""A network's weights on the host, in the layout of the weights file, and their initial values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.models.schema import InputSpec, ModelSpec
from alexnet_cupy.models.shapes import declared_arrays

Arrays = dict[str, NDArray[Any]]
Weights = dict[str, Arrays]
"""Indexed like `weights["conv1"]["bias"]`. Momentum and gradients have the same form, without the buffers."""


def by_full_name(weights: Weights, separator: str = ".") -> Arrays:
    return {f"{layer}{separator}{name}": array for layer in weights for name, array in weights[layer].items()}


def initial_weights(model: ModelSpec, classes: int, seed: int) -> Weights:
    """Returns small Gaussian weights, as in section 5. Biases of 1 give the ReLUs positive inputs, and so gradients."""
    weights: Weights = {}
    for number, (layer, specs) in enumerate(declared_arrays(model, classes).items()):
        random, weights[layer] = np.random.default_rng([seed, number]), {}
        for name, spec in specs.items():
            if spec.deviation:
                weights[layer][name] = random.standard_normal(spec.shape, np.float32) * spec.deviation
            else:
                weights[layer][name] = np.full(spec.shape, spec.constant, np.float32)
    return weights


def mean_to_subtract(input: InputSpec, mean_image: NDArray[np.float32]) -> NDArray[np.float32]:
    """Returns the (size, size, 3) image that this model subtracts, given the training set's mean image."""
    if input.mean == "image":
        return mean_image
    colour = mean_image.mean(axis=(0, 1), dtype=np.float64) if input.mean == "channels" else input.mean
    return np.full(mean_image.shape, colour, np.float32)
