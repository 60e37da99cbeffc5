"""`--init` and `--freeze`: starting from trained weights, as section 6 does with its sixth-convolution nets."""

import gc
import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.backends.interface import Device
from alexnet_cupy.batch import Augmentations, PixelBatch
from alexnet_cupy.checkpoint.state import Settings
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.models.schema import BatchNormSpec, ModelSpec, NamedSpec, WeightedSpec
from alexnet_cupy.models.shapes import declared_arrays, weighted_layers
from alexnet_cupy.models.weights import Arrays, by_full_name
from alexnet_cupy.network.network import Network
from alexnet_cupy.text import class_order

LR_DIVISOR = 10
"""A learning rate that suits random weights would undo trained ones. The paper's authors fine-tuned at a tenth."""
TUNING_STEP, LEARNING_STEP = 0.4, 2.0
"""The most that one mistaken image should move its own logits: if the net knows the classes, and if it does not."""
SAMPLE_IMAGES = 16


def frozen_layers(model: ModelSpec, last: str | None) -> list[str]:
    *hidden, output = (layer.name for layer in weighted_layers(model, classes=1))
    if last is not None and last not in hidden:
        cause = f"Freezing {last} leaves nothing to train" if last == output else f"{model.name} has no layer {last}"
        raise AlexNetError(f"{cause}. Choose from: {', '.join(hidden) or 'none'}.")
    if last is None:
        return []
    # A batch normalisation goes with the weighted layer before it.
    names, first_to_learn = list(declared_arrays(model, classes=1)), [*hidden, output][hidden.index(last) + 1]
    return names[: names.index(first_to_learn)]


def with_preprocessing_of(pretrained: WeightsFile, model: ModelSpec) -> ModelSpec:
    """Copies the pretrained mean and scale if the first layer will be copied, since it needs the same inputs."""
    ours, theirs = (weighted_layers(spec, len(pretrained.classes))[0] for spec in (model, pretrained.model))
    is_alike = (ours.name, ours.arrays["weight"].shape) == (theirs.name, theirs.arrays["weight"].shape)
    if not is_alike or (ours.has_bias and not theirs.has_bias):
        return model
    preprocessing = pretrained.model.input.model_dump(include={"mean", "scale"})
    return model.model_copy(update={"input": model.input.model_copy(update=preprocessing)})


def take_layers(
    fresh: WeightsFile, pretrained: WeightsFile, origin: Path, frozen: Sequence[str]
) -> tuple[WeightsFile, bool]:
    """Copies the pretrained layers whose name and shape match. The last layer must also have the same classes.

    Returns the new weights, and whether every layer was copied.
    """
    offered, last = dict(pretrained.weights), list(pretrained.weights)[-1]
    for name in offered.keys() & fresh.weights.keys():
        if "bias" not in fresh.weights[name]:  # batch normalisation cancels it
            offered[name] = {part: array for part, array in offered[name].items() if part != "bias"}
    outputs = offered.pop(last)
    if order := class_order(pretrained.classes, fresh.classes):
        offered[last] = {name: array[order] for name, array in outputs.items()}
    taken = {name: offered[name] for name, own in fresh.weights.items() if _fits(offered.get(name, {}), own)}
    reasons = _unsuited(fresh, pretrained, taken)
    taken = {name: arrays for name, arrays in taken.items() if name not in reasons}
    if not taken:
        raise AlexNetError(
            f"No layer of {origin} ({pretrained.model.name}) has the name and shape of one in {fresh.model.name}. "
            "Leave out --model to keep the file's own."
        )

    log.info("Took %s from %s.", ", ".join(taken), origin)
    for name in fresh.weights:
        if name == list(fresh.weights)[-1] and not order:
            log.info("%s starts fresh, for the data's %s classes.", name, f"{len(fresh.classes):,}")
        elif name not in taken:
            level = logging.WARNING if name in frozen else logging.INFO
            reason = reasons.get(name, "the file has no layer of that name and shape")
            log.log(level, "%s starts fresh: %s.", name, reason)
    if frozen:
        log.info("Frozen: %s.", ", ".join(frozen))

    mean = fresh.mean
    if next(iter(fresh.weights)) in taken:
        colour = pretrained.mean.mean(axis=(0, 1), dtype=np.float64)
        mean = pretrained.mean if pretrained.mean.shape == mean.shape else np.full(mean.shape, colour, np.float32)
    start = replace(fresh, weights=fresh.weights | taken, mean=mean)
    start = start.having_learnt(pretrained.digests, pretrained.spectra)
    return start, taken.keys() == fresh.weights.keys()


def trial_step(
    file: WeightsFile, batch: PixelBatch, devices: Sequence[Device], frozen: Sequence[str], lr: float
) -> Network:
    """Returns a new network after one training step, so that its gradient and its velocity can be read."""
    network = Network(file.model, len(file.classes), file.mean, devices, len(batch.labels), frozen=frozen)
    network.assign(file.weights)
    network.train(batch, step=0, lr=lr)
    network.collect(everything=True)
    return network


def safe_lr(
    start: WeightsFile,
    frozen: Sequence[str],
    squares: NDArray[np.uint8],
    settings: Settings,
    knows_classes: bool,
    gpu_id: int | None,
) -> float:
    """Returns the usual learning rate, or less if the features are so large that one image would move its logits far.

    An update along one image's gradient g moves its logits by about lr |g|^2. That is shared over the batch,
    and momentum repeats it. |g| is measured in fp32 and the result has one digit, so that all devices agree.
    """
    model, classes, count = start.model, len(start.classes), len(squares)
    devices = choose_devices([] if gpu_id is None else [gpu_id], gpu_id is None, "fp32", as_guest=True)
    arbitrary_labels = np.arange(count, dtype=np.int32) % classes  # mostly wrong, and so their gradients do not add up
    views = Augmentations.central(count, model.input.size, model.input.crop)
    network = trial_step(start, PixelBatch(arbitrary_labels, views, squares), devices, frozen, lr=0)
    squared = count * sum(float(np.vdot(part, part)) for part in by_full_name(network.read("gradient")).values())
    del network
    gc.collect()  # a network has reference cycles, and the run needs its memory
    step = TUNING_STEP if knows_classes else LEARNING_STEP
    usual, most = settings.lr, step * settings.images_at(0) * (1 - model.training.momentum)
    if not most < usual * squared < np.inf:
        return usual
    lowered = f"{most / squared:.1g}"
    log.info("The learning rate is %s, not %g, since the net's features are large.", lowered, usual)
    return float(lowered)


def _unsuited(fresh: WeightsFile, pretrained: WeightsFile, taken: Collection[str]) -> dict[str, str]:
    """Returns, with the reason, the layers that batch normalisation has tied to a neighbour that is not copied."""
    theirs = {spec.name: spec for spec in pretrained.model.layers if isinstance(spec, NamedSpec)}
    reasons, is_as_it_was = {}, True
    for spec in fresh.model.layers:
        if isinstance(spec, WeightedSpec):
            is_as_it_was = spec.name in taken and spec.activation == theirs[spec.name].activation
            if "bias" in fresh.weights[spec.name] and list(pretrained.weights.get(spec.name, ())) == ["weight"]:
                reasons[spec.name] = "the file's works only with the batch normalisation after it"
        elif isinstance(spec, BatchNormSpec) and spec.name in taken and not is_as_it_was:
            reasons[spec.name] = "the file's measured another layer's output"
    return reasons


def _fits(offered: Arrays, own: Arrays) -> bool:
    return offered.keys() == own.keys() and all(offered[name].shape == array.shape for name, array in own.items())
