"""Looking inside a trained network: its feature maps, saliency maps and Grad-CAM, all for the centre crop."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import map_coordinates
from scipy.special import softmax

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.inference.classifier import Classifier, Floats, Pixels
from alexnet_cupy.models.shapes import Stage, stages_of


class Probe(Classifier):
    """A classifier whose layers are not fused, so each keeps its output. Its backward pass reaches the pixels."""

    _network_options: ClassVar[dict[str, Any]] = {"learning": False, "fused": False, "input_gradient": True}

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_of(self.model, len(self.classes))

    @property
    def convolutions(self) -> list[Stage]:
        """The layers that have weights and whose feature maps are larger than 1 x 1."""
        return [stage for stage in self.stages if stage.has_weights and stage.shape.units > stage.shape.channels]

    def stage_called(self, name: str) -> Stage:
        named = {stage.name: stage for stage in self.stages if stage.has_weights}
        if name not in named:
            choices = ", ".join(named)
            raise AlexNetError(f"{self.model.name} has no layer with weights called {name}. Choose from: {choices}.")
        return named[name]

    def centre_crop(self, square: Pixels) -> Pixels:
        """Returns the part of a square that the network sees. The square may be zoomed."""
        zoom, (corner, _, _) = len(square) // self.model.input.size, self.crops[0]
        inside = slice(corner * zoom, (corner + self.model.input.crop) * zoom)
        return square[inside, inside]

    def maps(self, squares: Pixels, stages: Sequence[Stage]) -> list[Floats]:
        """Returns each stage's feature maps as (images, channels, height, width)."""
        batches = [
            [self._network.read_maps(stage.number)[:count, : stage.shape.channels] for stage in stages]
            for count in self._forward(squares, self.crops[:1])
        ]
        return [np.concatenate(parts, dtype=np.float32) for parts in zip(*batches, strict=True)]

    def saliency(self, squares: Pixels) -> Floats:
        """Returns the gradient of the top logit with respect to each pixel (Simonyan et al., 2013)."""
        gradients = [self._network.read_input_gradient()[: len(labels)] for labels, _ in self._backward(squares, None)]
        return np.asarray(np.concatenate(gradients) * self.model.input.channel_scales, np.float32)

    def grad_cam(self, squares: Pixels, stage: Stage, target: int | None = None) -> Iterator[tuple[int, float, Floats]]:
        """Yields each image's class, its probability and its heat map (Selvaraju et al., 2017).

        The heat map is the positive part of the sum of the feature maps, each weighted by its mean gradient. It is
        (crop, crop) and scaled to a maximum of 1, unless it is all 0.
        """
        for labels, probabilities in self._backward(squares, target):
            maps, gradients = (self._network.read_maps(stage.number, what) for what in ("value", "gradient"))
            evidence = np.maximum(np.einsum("nc,ncyx->nyx", gradients.mean(axis=(2, 3)), maps), 0)
            for label, by_class, cells in zip(labels.tolist(), probabilities, evidence, strict=False):
                yield label, float(by_class[label]), self._upsample(cells / (cells.max() or 1), stage)

    def _backward(self, squares: Pixels, target: int | None) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Backpropagates the target class's logit, or the top one. Yields each batch's classes and its softmax."""
        for count in self._forward(squares, self.crops[:1]):
            logits = self._network.read_logits()[:count]
            labels = logits.argmax(axis=1) if target is None else np.full(count, target)
            self._network.backpropagate(labels[:, None] == np.arange(len(self.classes)))
            yield labels, softmax(logits, axis=1)

    def _upsample(self, cells: NDArray[Any], stage: Stage) -> Floats:
        """Puts each cell at the middle of its receptive field. Stretching the map would push the cells outwards."""
        field, pixels = stage.field, np.arange(self.model.input.crop)
        y, x = ((pixels - start - (field.size - 1) / 2) / field.stride for start in (field.top, field.left))
        return np.asarray(map_coordinates(cells, np.meshgrid(y, x, indexing="ij"), order=1, mode="nearest"), np.float32)
