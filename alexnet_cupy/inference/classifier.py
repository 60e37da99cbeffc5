"""A trained network at test time (section 4.1), alone or in an ensemble (section 6)."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.batch import Augmentations, PixelBatch
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.config import Fit
from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.preprocessing import Pixels
from alexnet_cupy.network.network import Network
from alexnet_cupy.text import class_order, describe_difference, short_names

# On a CPU, a larger batch would only take more memory.
CPU_BATCH_SIZE, GPU_BATCH_SIZE = 16, 128

Floats = NDArray[np.float32]
Crop = tuple[int, int, bool]
"""A crop's top and left, and whether it is mirrored."""


def ten_crops(size: int, crop: int) -> list[Crop]:
    """Returns the centre crop and the four corner crops, each followed by its mirror image."""
    far, middle = size - crop, (size - crop) // 2
    corners = [(middle, middle), (0, 0), (0, far), (far, 0), (far, far)]
    return [(top, left, mirror) for top, left in corners for mirror in (False, True)]


def require_crops(count: int, fit: Fit | None) -> None:
    if count not in (1, 10):
        raise AlexNetError(f"crops is {count!r}. Give 1 or 10.")
    if count == 10 and fit == "whole":
        raise AlexNetError("Ten crops are parts of an image, and this fit is the whole of it. Give one or the other.")


class Classifier:
    _network_options: ClassVar[dict[str, Any]] = {"learning": False}
    weights = Path()
    """The file or the name that a command was given for it."""

    def __init__(self, file: WeightsFile, devices: Sequence[Device], batch_size: int | None = None) -> None:
        self.header, self.model, self.preprocessing = file.header(), file.model, file.preprocessing
        self.classes, self.class_names = file.classes, file.class_names
        self.short_names = short_names(file.classes, file.class_names)
        self.batch_size = batch_size or (CPU_BATCH_SIZE if devices[0].gpu_id is None else GPU_BATCH_SIZE)
        self.devices = devices[: file.model.columns]  # an ensemble may mix nets of one column and of two
        self.crops = ten_crops(file.model.input.size, file.model.input.crop)
        self._network = Network(
            file.model, len(file.classes), file.mean, self.devices, self.batch_size, **self._network_options
        )
        self._network.assign(file.weights)

    def as_file(self) -> WeightsFile:
        return replace(self.header, weights=self._network.read())

    def with_fit(self, fit: Fit | None) -> Self:
        """Returns the same network, for squares that are made in another way."""
        fitted = copy(self)
        fitted.preprocessing = self.header.seeing(fit).preprocessing
        return fitted

    def probabilities(self, squares: Pixels, crop_count: int) -> Floats:
        """Returns the softmax averaged over 1 or 10 crops. A net trained without mirror images is shown none."""
        crops = [crop for crop in self.crops[:crop_count] if self.model.training.mirrors or not crop[2]]
        loss = self._network.loss
        by_crop = self._outputs(lambda: loss.device.download(loss.probabilities), squares, crops)
        return np.asarray(by_crop.reshape(len(squares), len(crops), -1).mean(axis=1))

    def logits(self, squares: Pixels) -> Floats:
        """Returns the logits of the centre crop."""
        return self._outputs(self._network.read_logits, squares, self.crops[:1])

    def features(self, squares: Pixels) -> Floats:
        """Returns the last hidden layer's activations for the centre crop."""
        return self._outputs(self._network.read_hidden, squares, self.crops[:1])

    def last_inputs(self, squares: Pixels, crops: Sequence[Crop]) -> Floats:
        """Returns the last layer's input as (images, crops, units)."""
        return self._outputs(self._network.read_last_input, squares, crops).reshape(len(squares), len(crops), -1)

    def _outputs(self, read: Callable[[], NDArray[Any]], squares: Pixels, crops: Sequence[Crop]) -> Floats:
        return np.concatenate([read()[:count] for count in self._forward(squares, crops)], dtype=np.float32)

    def _forward(self, squares: Pixels, crops: Sequence[Crop]) -> Iterator[int]:
        """Runs the forward pass on one batch of crops at a time, and yields the batch's length."""
        total = len(squares) * len(crops)
        for start in range(0, total, self.batch_size):
            rows, crop_numbers = np.divmod(np.arange(start, min(start + self.batch_size, total)), len(crops))
            top, left, mirror = np.array(crops, np.int32)[crop_numbers].T
            views = Augmentations(top, left, mirror == 1, np.zeros((len(rows), 3), np.float32))
            self._network.infer(PixelBatch(np.zeros(len(rows), np.int32), views, squares[rows]))
            self._network.collect(everything=True)
            yield len(rows)


class Ensemble:
    """One or more networks whose probabilities are averaged. The classes are in the first network's order."""

    def __init__(self, members: Sequence[Classifier]) -> None:
        first, path_by_seed = members[0], dict[int, Path]()
        self.members, self.classes, self.class_names = members, first.classes, first.class_names
        self.batch_size, self._orders = first.batch_size, list[NDArray[np.int64]]()
        for path, file in ((member.weights, member.header) for member in members):
            if (order := class_order(file.classes, self.classes)) is None:
                difference = describe_difference(self.classes, file.classes)
                raise AlexNetError(
                    f"{first.weights} and {path} have different classes ({difference}), "
                    "so they cannot be averaged. Give weights that were trained on the same classes."
                )
            if file.settings and (seed := file.settings.seed) in path_by_seed:
                log.warning(
                    f"{path_by_seed[seed]} and {path} were both trained with seed {seed}, so they will tend to make "
                    "the same mistakes. Train each member with a different --seed."
                )
            elif file.settings:
                path_by_seed[seed] = path
            self._orders.append(np.array(order))

    def probabilities(self, squares: Sequence[Pixels], crop_count: int) -> Floats:
        """Returns (members, images, classes). `squares` holds the images as each member sees them."""
        by_member = [
            member.probabilities(images, crop_count).take(order, axis=1)
            for member, images, order in zip(self.members, squares, self._orders, strict=True)
        ]
        return np.stack(by_member)
