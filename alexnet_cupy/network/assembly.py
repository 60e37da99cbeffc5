"""Builds a model's layers on one device, or one column on each of two (section 3.2)."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from alexnet_cupy.backends.interface import Device, ResponseRule
from alexnet_cupy.backends.link import Link
from alexnet_cupy.backends.patches import PatchLayout
from alexnet_cupy.layers.base import Layer, Maps
from alexnet_cupy.layers.convolution import CompactConvolution, Convolution
from alexnet_cupy.layers.dense import Dense
from alexnet_cupy.layers.dropout import Dropout
from alexnet_cupy.layers.exchange import Exchange
from alexnet_cupy.layers.local import LocallyConnected
from alexnet_cupy.layers.response import Response
from alexnet_cupy.layers.weighted import WeightedLayer
from alexnet_cupy.models.geometry import Window
from alexnet_cupy.models.schema import DenseSpec, DropoutSpec, LrnSpec, ModelSpec, PoolSpec, WeightedSpec
from alexnet_cupy.models.shapes import ShapedLayer, shape_layers
from alexnet_cupy.network.compact_trial import compact_form_works
from alexnet_cupy.network.controls import Controls


def assemble(
    model: ModelSpec,
    classes: int,
    images: Sequence[Maps],
    controls: Mapping[Device, Controls],
    link: Link | None,
    *,
    seed: int,
    first_image: int,
    learners: Collection[str],
    compact: bool,
) -> tuple[list[Layer], Maps]:
    """The layers in the order of the forward pass, the devices' turns interleaved, and the logits."""
    layers: list[Layer] = []
    maps, dropouts = list(images), 0
    passes = _passes(shape_layers(model, classes))
    for fused in passes:
        head, is_last = fused[0], fused is passes[-1]
        if link and layers and isinstance(head.spec, WeightedSpec) and head.groups == 1:
            exchange = Exchange(maps, 1 if is_last else 2, link)
            layers.append(exchange)
            maps = exchange.outputs

        rule = _response_rule(fused, columns=model.columns // len(images))
        built: Sequence[WeightedLayer | Dropout | Response]
        if isinstance(head.spec, WeightedSpec):
            learning = head.name in learners
            built = [_weighted(head, input, len(maps), rule, learning, compact, is_last) for input in maps]
        elif isinstance(head.spec, DropoutSpec):
            built = [
                Dropout(head.spec, input, controls[input.device].step, seed, dropouts, number, len(maps), first_image)
                for number, input in enumerate(maps)
            ]
            dropouts += 1
        else:
            built = [Response(head.name, rule, input) for input in maps]
        layers += built
        maps = [layer.output for layer in built]
    return layers, maps[0]


def _passes(layers: Sequence[ShapedLayer]) -> list[list[ShapedLayer]]:
    """Group what one `Response` can do together: weights, then normalisation, then pooling."""
    may_follow = {"lrn": ("conv", "dense"), "max_pool": ("conv", "lrn"), "average_pool": ("conv", "lrn")}
    passes: list[list[ShapedLayer]] = []
    for layer in layers:
        if passes and passes[-1][-1].spec.type in may_follow.get(layer.spec.type, ()):
            passes[-1].append(layer)
        else:
            passes.append([layer])
    return passes


def _response_rule(fused: Sequence[ShapedLayer], columns: int) -> ResponseRule:
    head = fused[0]
    height, width = (1, 1) if head.spec.type == "local" else head.output[:2]
    rule = ResponseRule(Window(1, 1, 0, 0, height, width))
    for layer in fused:
        if isinstance(layer.spec, WeightedSpec):
            rule = replace(rule, activation=layer.spec.activation)
        elif isinstance(layer.spec, LrnSpec):
            rule = replace(rule, lrn=layer.spec, columns=columns)
        elif isinstance(layer.spec, PoolSpec):
            rule = replace(rule, pool=layer.spec.type, window=layer.window)
    return rule


def _weighted(
    layer: ShapedLayer, input: Maps, devices: int, rule: ResponseRule, learning: bool, compact: bool, is_last: bool
) -> WeightedLayer:
    outputs = layer.output.channels // devices
    if isinstance(layer.spec, DenseSpec):
        return Dense(layer.name, input, outputs, rule, learning, is_last)
    plain = PatchLayout(input.shape, layer.window, groups=max(layer.groups // devices, 1), compact=False)
    if layer.spec.type == "local":
        return LocallyConnected(layer.name, input, plain, outputs, rule, learning)
    if compact and CompactConvolution.suits(plain, input):
        convolution = CompactConvolution(layer.name, input, replace(plain, compact=True), outputs, rule, learning)
        if input.device.gpu_id is None or compact_form_works(convolution):
            return convolution
    return Convolution(layer.name, input, plain, outputs, rule, learning)
