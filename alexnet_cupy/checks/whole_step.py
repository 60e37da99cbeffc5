"""Compares a whole step, replayed from its CUDA graphs, with the CPU's, and compares two devices with one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.cpu.device import CpuDevice
from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.backends.interface import Device, Precision, relative_error
from alexnet_cupy.checks.findings import Finding
from alexnet_cupy.checks.speed import bench_network, random_batch
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.models.shapes import shape_layers
from alexnet_cupy.models.weights import Arrays, by_full_name
from alexnet_cupy.network.network import Network

# The limits for the logits and for each layer's update. Updates agree less, because a rounding error that changes a
# ReLU's sign or a window's argmax redirects that unit's whole gradient. A real fault gives an error of 0.7 or more.
_LIMITS = {"fp32": (1e-4, 2e-2), "tf32": (5e-3, 0.25), "fp16": (5e-3, 0.25), "bf16": (4e-2, 0.5)}


@dataclass(frozen=True)
class _StepResult:
    logits: NDArray[Any]
    updates: Arrays
    staged: bool

    def against(self, expected: "_StepResult", part: str, precision: Precision) -> Finding:
        logits = relative_error(self.logits, expected.logits)
        updates = max(relative_error(self.updates[name], expected.updates[name]) for name in self.updates)
        findings = [Finding.within(part, logits, _LIMITS[precision][0], "logits")]
        findings.append(Finding.within(part, updates, _LIMITS[precision][1], "updates"))
        status = min(finding.status for finding in findings)  # "failed" sorts first
        return Finding(status, part, "; ".join(finding.detail for finding in findings))


def without_idle_biases(model: ModelSpec) -> ModelSpec:
    """Returns the model with a tanh on every linear layer whose bias a later batch normalisation may cancel.

    The gradient of a cancelled bias is only rounding error, on which no two devices agree.
    """
    layers = list(model.layers)
    for place, layer in enumerate(shape_layers(model, classes=1)):
        is_linear = "bias" in layer.arrays and getattr(layer.spec, "activation", None) == "none"
        if is_linear and any(later.type == "batch_norm" for later in layers[place + 1 :]):
            layers[place] = layer.spec.model_copy(update={"activation": "tanh"})
    return model.model_copy(update={"layers": tuple(layers)})


def trial_network(model: ModelSpec, classes: int, devices: Sequence[Device], batch_size: int) -> Network:
    network = bench_network(model, devices, batch_size, classes)
    network.loss_scale.assign(256, 0)  # low enough that the one step is not skipped
    return network


def check_steps(
    model: ModelSpec, classes: int, gpu_ids: Sequence[int], precision: Precision, batch_size: int
) -> Iterator[Finding]:
    def step_on(devices: Sequence[Device]) -> _StepResult:
        network = trial_network(model, classes, devices, batch_size)
        network.train(random_batch(model, classes, batch_size), step=0, lr=0.01)
        network.collect(everything=True)
        logits = np.asarray(devices[0].download(network.loss.logits.value))
        return _StepResult(
            logits, by_full_name(network.read("velocity")), bool(network.peer_copy and network.peer_copy.staged)
        )

    cpu, one = step_on([CpuDevice()]), step_on(choose_devices(gpu_ids[:1], precision="fp32"))
    yield one.against(cpu, "whole step in fp32", "fp32")
    if precision != "fp32":
        narrow = step_on(choose_devices(gpu_ids, precision=precision))
        yield narrow.against(cpu, f"whole step in {precision}", precision)

    part = "two-device exchange"
    if len(gpu_ids) == 1:
        yield Finding("skipped", part, "one device was chosen" if model.columns == 2 else "the model has one column")
        return
    two = step_on(choose_devices(gpu_ids, precision="fp32"))
    finding = two.against(one, part, "fp32")
    route = "within one GPU" if len(set(gpu_ids)) == 1 else "through the host" if two.staged else "GPU to GPU"
    yield finding._replace(detail=f"{route}; {finding.detail}")
