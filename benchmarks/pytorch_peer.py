"""The fastest PyTorch forms of a model that we know: forward, backward and update, on random data.

    python -m benchmarks.pytorch_peer FORM [--model alexnet] [--batch-size 128]

Prints images per second as JSON. Its inputs are finished crops that already lie on the device, so it does a
little less than the product's step, which also augments.
"""

import argparse
import json
import time
from statistics import median

import torch
from torch import nn
from torch.nn import functional as F

from alexnet_cupy.checks.speed import CLASSES
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.models.shapes import shape_layers
from benchmarks.peer_forms import BF16_CPU_FORMS, FP32_CPU_FORMS
from benchmarks.runner import cpu_seconds


class Lrn(nn.Module):
    """`nn.LocalResponseNorm` pools a padded five-dimensional copy, and is much slower than either way here."""

    def __init__(self, spec, channels: int, columns: int, by_matmul: bool) -> None:
        super().__init__()
        self.spec, self.columns, self.by_matmul = spec, columns, by_matmul
        channel = torch.arange(channels)
        column = channel // (channels // columns)
        near = ((channel[:, None] - channel).abs() <= spec.n // 2) & (column[:, None] == column)
        self.register_buffer("band", near.float())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        spec, a = self.spec, x.permute(0, 2, 3, 1)
        if self.by_matmul:
            sums = (a * a) @ self.band
        else:
            squares = F.pad((a * a).unflatten(3, (self.columns, -1)), (spec.n // 2,) * 2)
            width = squares.shape[4] - spec.n + 1
            sums = sum(squares[..., i : i + width] for i in range(spec.n)).flatten(3)
        with torch.autocast(x.device.type, enabled=False):  # it would widen the power to fp32
            return (a * (spec.k + spec.alpha * sums) ** -spec.beta).permute(0, 3, 1, 2)


class FlattenChannelsLast(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def build(model, lrn_by_matmul: bool) -> nn.Sequential:
    """The first layer's padding is left to the caller, who pads the input once."""
    modules: list[nn.Module] = []
    for number, layer in enumerate(shape_layers(model, CLASSES)):
        spec = layer.spec
        if spec.type == "conv":
            padding = spec.edges[0] if number else 0
            shape = (layer.input.channels, spec.filters, spec.kernel, spec.stride, padding)
            modules.append(nn.Conv2d(*shape, groups=layer.groups, bias=layer.has_bias))
        elif spec.type == "dense":
            if not any(isinstance(module, nn.Linear) for module in modules):
                modules.append(FlattenChannelsLast())
            modules.append(nn.Linear(layer.fan_in, layer.output.channels))
        elif spec.type == "lrn":
            modules.append(Lrn(spec, layer.input.channels, model.columns if spec.reads == "own" else 1, lrn_by_matmul))
        elif spec.type == "batch_norm" and layer.window.positions > 1:
            modules.append(nn.BatchNorm2d(layer.input.channels))
        elif spec.type == "max_pool":
            modules.append(nn.MaxPool2d(spec.kernel, spec.stride, spec.edges[0], ceil_mode=spec.rounding == "ceil"))
        elif spec.type == "average_pool":
            modules.append(nn.AvgPool2d(spec.kernel, spec.stride, spec.edges[0], count_include_pad=False))
        elif spec.type == "dropout":
            modules.append(nn.Dropout(spec.probability))
        else:
            raise SystemExit(f"The peer has no {spec.type} layer.")
        if getattr(spec, "activation", "none") != "none":
            modules.append({"relu": nn.ReLU(inplace=True), "tanh": nn.Tanh(), "sigmoid": nn.Sigmoid()}[spec.activation])
    return nn.Sequential(*modules)


def images_per_second(form: str, model, batch_size: int, on_gpu: bool) -> float:
    device = torch.device("cuda" if on_gpu else "cpu")
    layout = torch.contiguous_format if form == "eager-contiguous" else torch.channels_last
    has_bf16 = torch.cuda.get_device_capability() >= (8, 0) if on_gpu else form.endswith("bf16")
    dtype = torch.bfloat16 if has_bf16 else torch.float16 if on_gpu else torch.float32
    is_narrow = dtype != torch.float32
    torch.backends.cudnn.benchmark = True

    net = build(model, "matmul-lrn" in form).to(device, memory_format=layout)
    optimizer = torch.optim.SGD(net.parameters(), 1e-4, momentum=0.9, weight_decay=5e-4, fused=True)
    side = model.input.crop + sum(model.layers[0].edges[:2])
    images = torch.randn(batch_size, 3, side, side, device=device, dtype=dtype).contiguous(memory_format=layout)
    labels = torch.randint(CLASSES, (batch_size,), device=device)

    def loss() -> torch.Tensor:
        with torch.autocast(device.type, dtype if is_narrow else None, enabled=is_narrow):
            return F.cross_entropy(net(images), labels)

    forward = torch.compile(loss, mode="reduce-overhead" if on_gpu else None) if "compiled" in form else loss

    def seconds(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            forward().backward()
            optimizer.step()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    if not on_gpu:
        return batch_size / cpu_seconds(lambda: seconds(1))
    seconds(50)
    return batch_size / median(seconds(50) for _ in range(5))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("form", choices=FP32_CPU_FORMS + BF16_CPU_FORMS)
    parser.add_argument("--model", default="alexnet")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--gpu", action="store_true")
    flags = parser.parse_args()
    print(json.dumps(images_per_second(flags.form, read_model(flags.model), flags.batch_size, flags.gpu)))
