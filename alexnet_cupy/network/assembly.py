"""Builds a model's layers on one device, or one column on each of two devices (section 3.2)."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import ActivationRule, Array, Device, UnsupportedMatmulError, relative_error
from alexnet_cupy.backends.patches import PatchLayout
from alexnet_cupy.backends.peer_copy import PeerCopy
from alexnet_cupy.console import log
from alexnet_cupy.layers.activation import FusedActivation, WeightedLayer
from alexnet_cupy.layers.base import Layer, Maps
from alexnet_cupy.layers.batch_norm import BatchNorm
from alexnet_cupy.layers.convolution import Convolution, LocallyConnected, RowWiseConvolution
from alexnet_cupy.layers.dense import Dense
from alexnet_cupy.layers.dropout import Dropout
from alexnet_cupy.layers.exchange import ColumnSlice, Exchange
from alexnet_cupy.models.geometry import Window
from alexnet_cupy.models.schema import (
    BatchNormSpec,
    DenseSpec,
    DropoutSpec,
    LrnSpec,
    ModelSpec,
    NamedSpec,
    PoolSpec,
    WeightedSpec,
)
from alexnet_cupy.models.shapes import ShapedLayer, shape_layers
from alexnet_cupy.network.step_params import StepParams

TOLERANCE = 0.05
"""For testing row-wise im2col. Rounding errors are far smaller, and a misread stride gives an error of about 1."""


class BuildOptions(NamedTuple):
    trainable: Collection[str]
    row_wise: bool
    winograd: bool
    fused: bool
    seed: int
    first_image: int


def assemble(
    model: ModelSpec,
    classes: int,
    maps: Sequence[Maps],
    params: Mapping[Device, StepParams],
    peer_copy: PeerCopy | None,
    options: BuildOptions,
) -> tuple[list[Layer], list[Sequence[Maps]]]:
    """Returns the layers in forward order, alternating between the devices, and the outputs of every pass.

    `maps` holds each device's input. Each pass has one output per device, and the last pass's output is the logits.
    """
    layers: list[Layer] = []
    outputs: list[Sequence[Maps]] = []
    shaped, columns, dropouts = shape_layers(model, classes), model.columns // len(maps), 0
    for together in _passes(shaped, is_split=peer_copy is not None) if options.fused else [[layer] for layer in shaped]:
        head, is_last = together[0], together[0] is shaped[-1]
        if peer_copy and layers and head.reads_both_columns:
            layers.append(exchange := Exchange(maps, peer_copy, both_read=not is_last))
            maps = exchange.outputs
        if not options.fused:
            for input in maps:
                input.fuses_im2col = input.fuses_col2im = False

        rule = _activation_rule(together, columns)
        built: Sequence[WeightedLayer | BatchNorm | Dropout | FusedActivation | ColumnSlice]
        if isinstance(head.spec, WeightedSpec):
            activation = rule if head.has_bias else None
            built = [_weighted(head, input, len(maps), activation, options, is_last) for input in maps]
        elif isinstance(head.spec, BatchNormSpec):
            group, learning = model.images_together, head.name in options.trainable
            built = [BatchNorm(head.spec, x, group, params[x.device].count, rule, learning) for x in maps]
        elif isinstance(head.spec, DropoutSpec):
            seed, first = options.seed, options.first_image
            built = [
                Dropout(head.spec, input, params[input.device].step, seed, dropouts, share, len(maps), first)
                for share, input in enumerate(maps)
            ]
            dropouts += 1
        else:
            built = [FusedActivation(head.name, rule, input) for input in maps]
            if peer_copy and head.reads_both_columns:
                layers += built
                built = [ColumnSlice(layer.output, column) for column, layer in enumerate(built)]
        layers += built
        outputs.append(maps := [layer.output for layer in built])
    return layers, outputs


def _passes(layers: Sequence[ShapedLayer], is_split: bool) -> list[list[ShapedLayer]]:
    """Groups the layers that can be fused into one pass: a product or batch norm, then LRN, then pooling."""
    before_pooling = ("conv", "batch_norm", "lrn")
    may_follow = {"lrn": ("conv", "dense", "batch_norm"), "max_pool": before_pooling, "average_pool": before_pooling}
    passes: list[list[ShapedLayer]] = []
    for layer in layers:
        needs_exchange = is_split and layer.reads_both_columns
        if passes and passes[-1][-1].spec.type in may_follow.get(layer.spec.type, ()) and not needs_exchange:
            passes[-1].append(layer)
        else:
            passes.append([layer])
    return passes


def _activation_rule(together: Sequence[ShapedLayer], columns: int) -> ActivationRule:
    head = together[0]
    height, width = (1, 1) if head.spec.type == "local" else head.output[:2]
    rule = ActivationRule(Window(1, 1, 0, 0, height, width))
    for layer in together:
        if isinstance(layer.spec, NamedSpec):
            rule = replace(rule, activation=layer.spec.activation)
        elif isinstance(layer.spec, LrnSpec):
            rule = replace(rule, lrn=layer.spec, columns=columns if layer.spec.reads == "own" else 1)
        elif isinstance(layer.spec, PoolSpec):
            rule = replace(rule, pool=layer.spec.type, window=layer.window)
    return rule


def _weighted(
    layer: ShapedLayer, input: Maps, devices: int, rule: ActivationRule | None, options: BuildOptions, is_last: bool
) -> WeightedLayer:
    outputs, learning = layer.output.channels // devices, layer.name in options.trainable
    if isinstance(layer.spec, DenseSpec):
        return Dense(layer.name, input, outputs, rule, learning, is_last)
    plain = PatchLayout(input.shape, layer.window, groups=max(layer.groups // devices, 1), row_wise=False)
    if layer.spec.type == "local":
        return LocallyConnected(layer.name, input, plain, outputs, rule, learning)
    if input.device.gpu_id is None and options.row_wise and options.winograd:
        from alexnet_cupy.layers.winograd import WinogradConvolution  # a GPU run does not import Numba

        if WinogradConvolution.suits(plain, outputs):
            return WinogradConvolution(layer.name, input, plain, outputs, rule, learning)
    if options.row_wise and RowWiseConvolution.suits(plain, input):
        convolution = RowWiseConvolution(layer.name, input, replace(plain, row_wise=True), outputs, rule, learning)
        if input.device.gpu_id is None or row_wise_works(convolution):
            return convolution
    return Convolution(layer.name, input, plain, outputs, rule, learning)


def row_wise_works(row_wise: RowWiseConvolution) -> bool:
    """Tests a row-wise convolution on its GPU, by comparing a batch of identical images with plain im2col on one.

    Row-wise im2col gives cuBLAS overlapping matrices, and a batch stride of 0 for the weights. Both are common
    practice, but the cuBLAS manual guarantees neither.
    """
    device, input, groups = row_wise.device, row_wise.input, row_wise.layout.groups
    single = Maps.new(device, 1, input.shape, input.gradient is not None)
    filters, layout = row_wise.product.shape.channels, replace(row_wise.layout, row_wise=False)
    plain = Convolution(row_wise.name, single, layout, filters, rule=None, learning=bool(row_wise.parameters))

    random, size = np.random.default_rng(0), layout.window.size
    image = random.standard_normal(input.shape, np.float32)
    weights = random.standard_normal((filters, input.shape.channels // groups, size, size), np.float32) / 32
    dz = random.standard_normal((groups, 1, *row_wise.product.shape[:2], filters // groups), np.float32)
    dz /= input.images  # the weight gradient grows with the batch, and must stay within fp16
    expected = _products(plain, image, weights, dz)
    with suppress(UnsupportedMatmulError):
        found = _products(row_wise, image, weights, dz)
        if all(relative_error(a, b) <= TOLERANCE for a, b in zip(found, expected, strict=True)):
            return True
    log.warning(
        f"On {device.name} the row-wise im2col of {row_wise.name} disagrees with plain im2col, so it will use the "
        "plain one, which is slower."
    )
    return False


def _products(layer: Convolution, image: NDArray[Any], weights: NDArray[Any], dz: NDArray[Any]) -> list[NDArray[Any]]:
    """Returns the output and the input gradient of the first and last images, and the mean weight gradient."""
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
