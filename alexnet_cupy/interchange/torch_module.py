"""`Model.to_torch`: a weights file as a PyTorch module. Importing this file imports PyTorch."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.models.schema import BatchNormSpec, DropoutSpec, LrnSpec, NamedSpec, PoolSpec
from alexnet_cupy.models.shapes import ShapedLayer, layers_by_stage, unused_name

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}
_NAMES = {"gain": "weight", "mean": "running_mean", "variance": "running_var"}


def build_module(file: WeightsFile) -> nn.Sequential:
    """The first child does the preprocessing, so that `module[:3]` is a net too."""
    module, is_flat = nn.Sequential(), False
    for stage, layers in layers_by_stage(file.model, len(file.classes)):
        parts = module._modules[stage.name] = nn.Sequential()  # `add_module` would refuse a name such as "train"
        if len(module) == 1:
            mean = torch.tensor(file.preprocessing.centre_crop(file.mean).transpose(2, 0, 1))
            parts.preprocess = Scale(torch.tensor(file.model.input.channel_scales).reshape(3, 1, 1), mean)
        for layer in layers:
            if layer.spec.type not in ("dropout", "batch_norm") and is_flat != (layer.spec.type == "dense"):
                is_flat = not is_flat
                parts.reshape = nn.Flatten() if is_flat else nn.Unflatten(1, (-1, 1, 1))
            for name, part in _parts(layer, file, is_flat):
                parts.add_module(unused_name(name, dict(parts.named_children())), part)
        if stage.is_dense and not is_flat:  # LRN or pooling after a dense layer
            parts.flatten, is_flat = nn.Flatten(), True
    return module.eval()


def _parts(layer: ShapedLayer, file: WeightsFile, is_flat: bool) -> Iterator[tuple[str, nn.Module]]:
    """Yields a layer's modules, named after its type and its activation. On "meta" they draw no random numbers."""
    spec, (size, stride), (top, bottom, left, right) = layer.spec, layer.window[:2], layer.overhang
    even = min(layer.overhang) if spec.type == "conv" else 0
    if any(padding := (left - even, right - even, top - even, bottom - even)):  # a repeated edge changes no maximum
        yield "pad", (nn.ReplicationPad2d if spec.type == "max_pool" else nn.ZeroPad2d)(padding)
    inputs, outputs = layer.input.channels, layer.output.channels
    if isinstance(spec, DropoutSpec):
        module = nn.Dropout(spec.probability)
    elif isinstance(spec, LrnSpec):
        module = ColumnLrn(spec, file.model.columns if spec.reads == "own" else 1)
    elif isinstance(spec, PoolSpec):
        module = (nn.MaxPool2d if spec.type == "max_pool" else nn.AvgPool2d)(size, stride)
    elif isinstance(spec, BatchNormSpec):
        module = (nn.BatchNorm1d if is_flat else nn.BatchNorm2d)(outputs, spec.epsilon, spec.averaging_rate)
    elif spec.type == "dense":
        module = nn.Linear(layer.fan_in, outputs, layer.has_bias, device="meta")
    elif spec.type == "conv":
        module = nn.Conv2d(inputs, outputs, size, stride, even, 1, layer.groups, layer.has_bias, device="meta")
    else:
        module = LocallyConnected(layer)
    yield spec.type, module
    if isinstance(spec, DropoutSpec) and spec.rescale == "test":  # PyTorch's has rescaled in training instead
        yield "scale", Scale(torch.tensor(1 - spec.probability))
    elif spec.type == "average_pool" and any(padding):  # which must not count
        yield "scale", Scale(1 / module(nn.functional.pad(torch.ones(1, *layer.input[:2]), padding)))
    elif isinstance(spec, NamedSpec):
        arrays = {_NAMES.get(name, name): torch.tensor(array) for name, array in file.weights[spec.name].items()}
        module.load_state_dict(module.state_dict() | arrays, assign=True)
        if spec.activation != "none":
            yield spec.activation, _ACTIVATIONS[spec.activation]()


class Scale(nn.Module):
    def __init__(self, factor: Tensor, mean: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("factor", factor.float())
        self.register_buffer("mean", torch.zeros(()) if mean is None else mean)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) * self.factor


class ColumnLrn(nn.Module):
    """Normalises each column by itself. PyTorch divides alpha by n, and the paper does not."""

    def __init__(self, spec: LrnSpec, columns: int) -> None:
        super().__init__()
        self.columns, self.constants = columns, (spec.n, spec.alpha * spec.n, spec.beta, spec.k)

    def forward(self, x: Tensor) -> Tensor:
        apart = x.unflatten(1, (self.columns, -1)).flatten(0, 1)
        return nn.functional.local_response_norm(apart, *self.constants).reshape_as(x)


class LocallyConnected(nn.Module):
    def __init__(self, layer: ShapedLayer) -> None:
        super().__init__()
        self.size, self.stride, self.groups = layer.window.size, layer.window.stride, layer.groups
        self.weight, self.bias = (nn.Parameter(torch.empty(own.shape, device="meta")) for own in layer.arrays.values())

    def forward(self, x: Tensor) -> Tensor:
        patches = nn.functional.unfold(x, self.size, stride=self.stride).unflatten(1, (self.groups, -1))
        filters = self.weight.flatten(3).flatten(0, 1).unflatten(1, (self.groups, -1))
        products = torch.einsum("ngip,pgfi->ngfp", patches, filters).flatten(1, 2)
        return products.unflatten(2, self.bias.shape[:2]) + self.bias.permute(2, 0, 1)
