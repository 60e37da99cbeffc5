"""Looking inside a trained network: its maps on the way forward, and their gradients on the way back."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import map_coordinates
from scipy.special import softmax

from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.inference.classifier import Classifier
from alexnet_cupy.models.shapes import Stage, stages_of
from alexnet_cupy.network.network import Network


class Focus(NamedTuple):
    label: int
    probability: float
    heat: NDArray[np.float32]
    """(crop, crop), from 0 to 1; or all 0, if no place speaks for the class."""


class Probe(Classifier):
    """Every layer keeps its own maps here, and the backward pass runs down to the pixels. It sees the centre crop."""

    def _build(self, file: WeightsFile, **options: Any) -> Network:
        self.stages = stages_of(file.model, len(file.classes))
        return super()._build(file, fused=False, input_gradient=True, **options)

    def stage_called(self, name: str) -> Stage:
        named = [stage for stage in self.stages if stage.has_weights]
        for stage in named:
            if stage.name == name:
                return stage
        choices = ", ".join(stage.name for stage in named)
        raise AlexNetError(f"{self.model.name} has no layer with weights called {name}. Choose from: {choices}.")

    @property
    def convolutions(self) -> list[Stage]:
        """Those whose maps still have places, for a picture to point at."""
        return [stage for stage in self.stages if stage.has_weights and stage.shape.units > stage.shape.channels]

    def centre(self, square: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """The crop that the network sees, of a square that may be enlarged."""
        enlarged, (corner, _, _) = len(square) // self.model.input.size, self.crop_places(1)[0]
        own = slice(corner * enlarged, (corner + self.model.input.crop) * enlarged)
        return square[own, own]

    def maps(self, squares: NDArray[np.uint8], stages: Sequence[Stage]) -> list[NDArray[np.float32]]:
        """For each stage, (images, channels, height, width)."""
        batches = [
            [self._network.read_maps(stage.number)[:count, : stage.shape.channels] for stage in stages]
            for count in self._passes(squares, self.crop_places(1))
        ]
        return [np.concatenate(own, dtype=np.float32) for own in zip(*batches, strict=True)]

    def saliency(self, squares: NDArray[np.uint8]) -> NDArray[np.float32]:
        """How the top logit changes with each pixel (Simonyan et al., 2013)."""
        by_input = [self._network.read_input_gradient()[: len(labels)] for labels, _ in self._traces(squares, None)]
        return np.asarray(np.concatenate(by_input) * self.model.input.channel_scales, np.float32)

    def focus(self, squares: NDArray[np.uint8], stage: Stage, label: int | None = None) -> list[Focus]:
        """Grad-CAM (Selvaraju et al., 2017): the stage's maps, each weighted by the mean of the logit's gradient by it.

        Where that sum is positive, the image speaks for the class.
        """
        found = []
        for labels, probabilities in self._traces(squares, label):
            maps, gradients = (self._network.read_maps(stage.number, what) for what in ("value", "gradient"))
            evidence = np.maximum(np.einsum("nc,ncyx->nyx", gradients.mean(axis=(2, 3)), maps), 0)
            for own, shares, cells in zip(labels.tolist(), probabilities, evidence, strict=False):
                found.append(Focus(own, float(shares[own]), self._over_the_crop(cells / (cells.max() or 1), stage)))
        return found

    def _traces(self, squares: NDArray[np.uint8], label: int | None) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Run each batch forward, then back from one logit: by default the top one. Yield those and the softmax."""
        for count in self._passes(squares, self.crop_places(1)):
            logits = self._network.read_logits()[:count]
            labels = logits.argmax(axis=1) if label is None else np.full(count, label)
            self._network.trace_back(labels[:, None] == np.arange(len(self.classes)))
            yield labels, softmax(logits, axis=1)

    def _over_the_crop(self, cells: NDArray[Any], stage: Stage) -> NDArray[np.float32]:
        """Each cell goes to the middle of its receptive field. Stretching the map would push them outwards."""
        field, pixels = stage.field, np.arange(self.model.input.crop)
        y, x = ((pixels - start - (field.size - 1) / 2) / field.stride for start in (field.top, field.left))
        return np.asarray(map_coordinates(cells, np.meshgrid(y, x, indexing="ij"), order=1, mode="nearest"), np.float32)
