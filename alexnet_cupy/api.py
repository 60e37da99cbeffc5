"""The Python interface to a trained network."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from io import IOBase
from itertools import islice
from os import PathLike
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from PIL import Image

from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.images import Photo
from alexnet_cupy.inference.classifier import Classifier, Floats, Pixels
from alexnet_cupy.interchange.pretrained import locate
from alexnet_cupy.models.shapes import hidden_units, weighted_layers

if TYPE_CHECKING:
    from alexnet_cupy.inference.probe import Probe

_Photo = str | PathLike[str] | Image.Image | Pixels
_Compute = Callable[[Pixels], Floats]


def load(path: str | PathLike[str], device: Literal["cpu"] | int | None = None) -> "Model":
    """Loads a weights file on "cpu" or on the GPU with this id. The default is a GPU if there is one.

    The names "caffe" and "torchvision" stand for ImageNet's published weights, which are downloaded once.
    """
    if not isinstance(path, str | PathLike):
        raise AlexNetError(f"The path is a {type(path).__name__}. Give the path of one weights file.")
    if not (device is None or device == "cpu" or isinstance(device, int)):
        raise AlexNetError(f'There is no device {device!r}. Give "cpu", or a GPU\'s id, such as 0.')
    devices = choose_devices([device] if isinstance(device, int) else [], device == "cpu", "fp32", as_guest=True)
    return Model(Classifier(read_weights(locate(Path(path))), devices))


class Model:
    """What `load` and `train` return. Images are paths, PIL images or uint8 (height, width, 3) arrays, of any size."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier, self._lock = classifier, Lock()
        self.classes: list[str] = list(classifier.classes)
        """The class keys, such as folder names, in the order of `predict`'s probabilities."""
        self.class_names: list[str] = list(classifier.class_names)
        """The readable names of the classes, in the same order."""
        self.layer_names: list[str] = [layer.name for layer in weighted_layers(classifier.model, len(self.classes))]
        """The layers that have weights, in order. `activations` takes these names."""

    def predict(self, images: Iterable[_Photo] | _Photo, crops: int = 1) -> Floats:
        """Returns (images, classes) probabilities, for the centre crop or, as in the paper, averaged over 10 crops."""
        if crops not in (1, 10):
            raise AlexNetError(f"crops is {crops!r}. Give 1 or 10.")
        probabilities = partial(self._classifier.probabilities, crop_count=int(crops))
        return self._in_batches(images, probabilities, len(self.classes))

    def features(self, images: Iterable[_Photo] | _Photo) -> Floats:
        """Returns the last hidden layer's activations as (images, units), before dropout, for the centre crop."""
        return self._in_batches(images, self._classifier.features, hidden_units(self._classifier.model))

    def activations(self, images: Iterable[_Photo] | _Photo, layer: str) -> Floats:
        """Returns (images, channels, height, width), or (images, units) for a dense layer, for the centre crop.

        The activations are taken after the nonlinearity, and before LRN and pooling. The last layer's are the logits.
        """
        stage = self._probe.stage_called(layer)
        height, width, channels = stage.shape
        shape = (channels,) if stage.is_dense else (channels, height, width)
        return self._in_batches(images, lambda batch: self._probe.maps(batch, [stage])[0].reshape(-1, *shape), *shape)

    def saliency(self, images: Iterable[_Photo] | _Photo) -> Floats:
        """Returns the top logit's gradient with respect to the centre crop's 0..255 pixels: (images, crop, crop, 3)."""
        crop = self._classifier.model.input.crop
        return self._in_batches(images, self._probe.saliency, crop, crop, 3)

    @cached_property
    def _probe(self) -> "Probe":
        """A second copy of the network, built only when `activations` or `saliency` is first called."""
        from alexnet_cupy.inference.probe import Probe  # SciPy is slow to import

        with self._lock:
            return Probe(self._classifier.as_file(), self._classifier.devices, min(self._classifier.batch_size, 32))

    def _in_batches(self, images: Iterable[_Photo] | _Photo, compute: _Compute, *shape: int) -> Floats:
        squares = (self._classifier.square(_as_photo(image)) for image in _as_many(images))
        results = [np.empty((0, *shape), np.float32)]
        while batch := list(islice(squares, self._classifier.batch_size)):
            with self._lock:
                results.append(compute(np.stack(batch)))
        return np.concatenate(results)


def _as_many(images: Any) -> Any:
    """A path, a file and most arrays can be iterated too, but are one image."""
    if isinstance(images, np.ndarray):
        is_many = images.ndim not in (0, 2, 3)
    else:
        is_many = np.iterable(images) and not isinstance(images, str | bytes | IOBase)
    return images if is_many else [images]


def _as_photo(image: _Photo) -> Photo:
    if isinstance(image, str | PathLike | Image.Image):
        return image
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim > 1:
        if image.shape[2:] in ((), (3,), (4,)):
            return Image.fromarray(image)
        if image.shape[2:] == (1,):
            return Image.fromarray(image[..., 0])
    kind = f"a {image.dtype} array of shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
    raise AlexNetError(f"An image is {kind}. Give paths, PIL images or uint8 arrays of (height, width, 3).")
