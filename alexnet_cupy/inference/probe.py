"""Looking inside a trained network: its feature maps, saliency maps and Grad-CAM, all for one crop."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.cpu.cores import in_pieces
from alexnet_cupy.files.preprocessing import Pixels
from alexnet_cupy.inference.classifier import Classifier, Floats
from alexnet_cupy.models.shapes import Stage, stage_called, stages_of


class FeatureExtractor(Classifier):
    """A classifier whose layers are not fused, so each keeps its output."""

    _network_options: ClassVar[dict[str, Any]] = {"learning": False, "fused": False}

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_of(self.model, len(self.classes))

    def stage_called(self, name: str) -> Stage:
        return stage_called(name, self.stages)

    def maps(self, squares: Pixels, stages: Sequence[Stage]) -> list[Floats]:
        """Returns each stage's feature maps as (images, channels, height, width), from one pass."""
        results = [np.empty((len(squares), stage.shape.channels, *stage.shape[:2]), np.float32) for stage in stages]
        for number, count in enumerate(self._forward(squares, self.crops[:1])):
            for stage, result in zip(stages, results, strict=True):
                maps = self._network.read_maps(stage.number)[:count, : stage.shape.channels]
                _copy(maps, result[number * self.batch_size :])
        return results


def _copy(source: NDArray[Any], target: Floats) -> None:
    """The network has channels last, and transposing is slow enough to share out over the cores."""
    in_pieces(lambda images: np.copyto(target[images], source[images]), len(source), source[0].size)


class Probe(FeatureExtractor):
    """Its backward pass reaches the pixels. It avoids Winograd, whose rounding shows as noise on flat maps."""

    _network_options: ClassVar[dict[str, Any]] = FeatureExtractor._network_options | {
        "input_gradient": True,
        "winograd": False,
    }

    @property
    def convolutions(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.has_weights and stage.has_maps]

    def saliency(self, squares: Pixels, targets: Sequence[int] | None = None) -> Floats:
        """Returns the gradient of each image's target logit with respect to its pixels (Simonyan et al., 2013)."""
        passes = self._backward(squares, targets)
        gradients = [self._network.read_input_gradient()[: len(labels)] for labels, _ in passes]
        return np.asarray(np.concatenate(gradients) * self.model.input.channel_scales, np.float32)

    def grad_cam(self, squares: Pixels, stage: Stage, target: int | None = None) -> Iterator[tuple[int, float, Floats]]:
        """Yields each image's class, its probability and its heat map (Selvaraju et al., 2017).

        The heat map is the positive part of the sum of the feature maps, each weighted by its mean gradient. It is
        (crop, crop) and scaled to a maximum of 1, unless it is all 0.
        """
        for labels, probabilities in self._backward(squares, None if target is None else [target] * len(squares)):
            maps, gradients = (self._network.read_maps(stage.number, what) for what in ("value", "gradient"))
            evidence = np.maximum(np.einsum("nc,ncyx->nyx", gradients.mean(axis=(2, 3)), maps), 0)
            for label, by_class, cells in zip(labels.tolist(), probabilities, evidence, strict=False):
                yield label, float(by_class[label]), self._upsample(cells / (cells.max() or 1), stage)

    def _backward(self, squares: Pixels, targets: Sequence[int] | None) -> Iterator[tuple[NDArray[Any], Floats]]:
        """Backpropagates each image's target logit, or its top one. Yields each batch's classes and its softmax."""
        loss = self._network.loss
        for number, count in enumerate(self._forward(squares, self.crops[:1])):
            top = self._network.read_logits()[:count].argmax(axis=1)
            labels = top if targets is None else np.array(targets[number * self.batch_size :][:count])
            self._network.backpropagate(labels[:, None] == np.arange(len(self.classes)))
            yield labels, loss.device.download(loss.probabilities)

    def _upsample(self, cells: NDArray[Any], stage: Stage) -> Floats:
        """Puts each cell at the middle of its receptive field. Stretching the map would push the cells outwards."""
        from scipy.ndimage import map_coordinates  # slow to import

        field, pixels = stage.field, np.arange(self.model.input.crop)
        y, x = ((pixels - start - (field.size - 1) / 2) / field.stride for start in (field.top, field.left))
        return np.asarray(map_coordinates(cells, np.meshgrid(y, x, indexing="ij"), order=1, mode="nearest"), np.float32)
