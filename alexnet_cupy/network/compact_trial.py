"""Tries the compact convolution on the card before trusting it.

It gives cuBLAS a batch stride of 0 for the weights, and batches that overlap. Both are common practice, but
the manual promises neither.
"""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.comparison import relative_error
from alexnet_cupy.backends.interface import Array, RefusedProductError
from alexnet_cupy.layers.base import Maps
from alexnet_cupy.layers.convolution import CompactConvolution, Convolution

log = logging.getLogger(__name__)

TOLERANCE = 0.05
"""Far above the rounding of any precision. A misread stride is wrong by about 1."""


def compact_form_works(compact: CompactConvolution) -> bool:
    """Compare the layer itself, on a batch of one image repeated, with plain im2col on that image alone."""
    device, input, groups = compact.device, compact.input, compact.layout.groups
    single = Maps.new(device, 1, input.shape, input.gradient is not None)
    filters, layout = compact.product.shape.channels, replace(compact.layout, compact=False)
    plain = Convolution(compact.name, single, layout, filters, compact.rule, bool(compact.parameters))

    random, size = np.random.default_rng(0), layout.window.size
    image = random.standard_normal(input.shape, np.float32)
    weights = random.standard_normal((filters, input.shape.channels // groups, size, size), np.float32) / 32
    dz = random.standard_normal((groups, 1, *compact.product.shape[:2], filters // groups), np.float32)
    dz /= input.images  # the weight gradient grows with the batch, and must stay within fp16
    expected = _products(plain, image, weights, dz)
    with suppress(RefusedProductError):
        found = _products(compact, image, weights, dz)
        if all(relative_error(a, b) <= TOLERANCE for a, b in zip(found, expected, strict=True)):
            return True
    log.warning(
        "On %s the compact form of %s disagrees with plain im2col, so it will use that, which is slower.",
        device.name,
        compact.name,
    )
    return False


def _products(layer: Convolution, image: NDArray[Any], weights: NDArray[Any], dz: NDArray[Any]) -> list[NDArray[Any]]:
    """The first and last images' results of each of the layer's products, and the mean weight gradient."""
    device, input = layer.device, layer.input

    def repeat(values: NDArray[Any], array: Array) -> None:
        device.upload(np.broadcast_to(values.astype(array.dtype), array.shape), array)

    repeat(image, input.value)
    layer.weight.assign(layer.from_file({"weight": weights})["weight"])
    layer.im2col(device.main)
    layer.multiply(device.main)
    results = [device.download(layer.product.value[end]) for end in (0, -1)]
    if layer.product.gradient is not None:
        repeat(np.pad(dz, [(0, 0)] * 3 + [(layer.margin,) * 2, (0, 0)]), layer.product.gradient)
    if layer.parameters:
        layer.weight_gradient(device.main)
        results.append(layer.to_file({"weight": layer.weight.read_gradient()})["weight"] / input.images)
    if input.gradient is not None:
        layer.input_gradient(device.main)
        layer.col2im(device.main)
        results += [device.download(input.gradient[end]) for end in (0, -1)]
    return results
