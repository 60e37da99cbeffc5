"""A trained network at test time (section 4.1), alone or in an ensemble (section 6)."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.batch import Augmentations, PixelBatch
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.images import Photo, read_square
from alexnet_cupy.network.network import Network
from alexnet_cupy.text import class_order, describe_difference, short_names

log = logging.getLogger(__name__)

# A short batch costs as much as a full one, which on a CPU would make one photo slow.
CPU_BATCH_SIZE, GPU_BATCH_SIZE = 16, 128

Place = tuple[int, int, bool]
"""A crop's top and left, and whether it is mirrored."""


class Classifier:
    def __init__(self, file: WeightsFile, devices: Sequence[Device], batch_size: int | None = None) -> None:
        self.model, self.classes, self.class_names = file.model, file.classes, file.class_names
        self.title, self.short_names = file.title, short_names(file.classes, file.class_names)
        self.seed = file.settings.seed if file.settings else None
        self.trained_on, self.digests, self.sample_ranges = file.trained_on, file.digests, file.sample_ranges
        self.batch_size = batch_size or (CPU_BATCH_SIZE if devices[0].gpu_id is None else GPU_BATCH_SIZE)
        self.devices = devices[: file.model.columns]  # an ensemble may mix nets of one column and of two
        self._header = file.header()
        self._network = self._build(file)
        self._network.assign(file.weights)

    def _build(self, file: WeightsFile, **options: Any) -> Network:
        classes = len(file.classes)
        return Network(file.model, classes, file.mean, self.devices, self.batch_size, learning=False, **options)

    def as_file(self) -> WeightsFile:
        return replace(self._header, weights=self._network.read())

    def square(self, photo: Photo, enlarged: int = 1) -> NDArray[np.uint8]:
        """The photo at the size of the images that the network was trained on, or at a multiple of it."""
        spec = self.model.input
        return np.asarray(read_square(photo, spec.size * enlarged, self.sample_ranges, spec.resize == "squash").image)

    def probabilities(self, squares: NDArray[np.uint8], crops: int) -> NDArray[np.float32]:
        """The mean of the softmax's outputs over each image's crops."""
        loss, places = self._network.loss, self.crop_places(crops)
        outputs = [loss.device.download(loss.probabilities)[:count] for count in self._passes(squares, places)]
        return np.asarray(np.concatenate(outputs).reshape(len(squares), len(places), -1).mean(axis=1), np.float32)

    def logits(self, squares: NDArray[np.uint8]) -> NDArray[np.float32]:
        """For the centre crop."""
        outputs = [self._network.read_logits()[:count] for count in self._passes(squares, self.crop_places(1))]
        return np.concatenate(outputs, dtype=np.float32)

    def features(self, squares: NDArray[np.uint8]) -> NDArray[np.float32]:
        """The last hidden layer's response to the centre crop."""
        outputs = [self._network.read_hidden()[:count] for count in self._passes(squares, self.crop_places(1))]
        return np.concatenate(outputs, dtype=np.float32)

    def last_inputs(self, squares: NDArray[np.uint8], places: Sequence[Place]) -> NDArray[np.float32]:
        """(images, places, units): what the last layer is given for each of these crops."""
        outputs = [self._network.read_last_input()[:count] for count in self._passes(squares, places)]
        return np.concatenate(outputs, dtype=np.float32).reshape(len(squares), len(places), -1)

    def crop_places(self, crops: int) -> list[Place]:
        """A net that tells left from right is shown no mirror image."""
        places = crop_places(self.model.input.size, self.model.input.crop, crops)
        return [place for place in places if self.model.training.mirrors or not place[2]]

    def _passes(self, squares: NDArray[np.uint8], places: Sequence[Place]) -> Iterator[int]:
        """Run each batch of crops in turn, and yield its length."""
        crops = len(places)
        for start in range(0, len(squares) * crops, self.batch_size):
            rows, turns = np.divmod(np.arange(start, min(start + self.batch_size, len(squares) * crops)), crops)
            top, left, mirror = np.array(places, np.int32)[turns].T
            views = Augmentations(top, left, mirror == 1, np.zeros((len(rows), 3), np.float32))
            self._network.infer(PixelBatch(np.zeros(len(rows), np.int32), views, squares[rows]))
            self._network.collect(everything=True)
            yield len(rows)


def crop_places(size: int, crop: int, crops: int) -> list[Place]:
    """Of the centre crop; or of the centre, the four corners and the mirror image of each."""
    far, middle = size - crop, (size - crop) // 2
    if crops == 1:
        return [(middle, middle, False)]
    corners = [(middle, middle), (0, 0), (0, far), (far, 0), (far, far)]
    return [(top, left, mirror) for top, left in corners for mirror in (False, True)]


class Ensemble:
    """One network or several, whose probabilities are averaged. The classes are in the first one's order."""

    def __init__(self, paths: Sequence[Path], devices: Sequence[Device], batch_size: int | None) -> None:
        self.members: list[Classifier] = []
        self._orders: list[NDArray[np.int64]] = []
        for path in paths:
            file = read_weights(path)
            classes = self.members[0].classes if self.members else file.classes
            if (order := class_order(file.classes, classes)) is None:
                raise AlexNetError(
                    f"{paths[0]} and {path} have different classes ({describe_difference(classes, file.classes)}), "
                    "so they cannot be averaged. Give weights that were trained on the same classes."
                )
            self.members.append(Classifier(file, devices, batch_size))
            self._orders.append(np.array(order))
        self.classes, self.class_names = self.members[0].classes, self.members[0].class_names
        self.batch_size = self.members[0].batch_size
        self.digests = np.unique(np.concatenate([member.digests for member in self.members]))
        self._warn_of_shared_seeds(paths)

    def probabilities(self, squares: Sequence[NDArray[np.uint8]], crops: int) -> NDArray[np.float32]:
        """`squares` holds the images once for each member, at its own size."""
        members = zip(self.members, squares, self._orders, strict=True)
        return np.asarray(np.mean([m.probabilities(own, crops).take(order, 1) for m, own, order in members], axis=0))

    def _warn_of_shared_seeds(self, paths: Sequence[Path]) -> None:
        seeds = [member.seed for member in self.members]
        for number, seed in enumerate(seeds):
            if seed is not None and seed in seeds[:number]:
                log.warning(
                    "%s and %s were both trained with seed %d, so they will tend to make the same mistakes. "
                    "Train each member with a --seed of its own.",
                    paths[seeds.index(seed)],
                    paths[number],
                    seed,
                )
