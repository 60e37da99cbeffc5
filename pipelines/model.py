"""The Python interface to a trained network."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from io import IOBase
from itertools import islice, repeat
from numbers import Integral
from os import PathLike
from pathlib import Path
from threading import Lock
from typing import Any, Literal, NoReturn, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights, write_weights
from alexnet_cupy.config import Fit, StrPath
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.deep_samples import Span
from alexnet_cupy.files.outputs import is_ours
from alexnet_cupy.files.preprocessing import Pixels, Square, on_one_scale
from alexnet_cupy.guest import delaying_forks
from alexnet_cupy.inference.classifier import Classifier, Floats, require_crops
from alexnet_cupy.inference.probe import FeatureExtractor, Probe
from alexnet_cupy.inference.surgery import lesioned, untrained
from alexnet_cupy.interchange.pretrained import locate
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.models.shapes import hidden_units, stage_called, stages_of
from alexnet_cupy.pipelines.dataset.photos import Files
from alexnet_cupy.pipelines.jobs.data import open_images
from alexnet_cupy.text import find_class

_Photo = str | PathLike[str] | Image.Image | NDArray[Any]
_Photos = Iterable[_Photo] | _Photo
_Class = int | str

FAINTEST = 3
"""Floats that stay within this of 0 are on 0..1, or have been normalised. On 0..255 they would be all but black."""
OVERSHOOT = 32
"""Floats may leave 0..255 by this much, as after a gradient step or a sharpening filter."""


@delaying_forks()
def load(path: StrPath, device: Literal["cpu"] | int | None = None, sample_range: Span | None = None) -> "Model":
    """Loads a weights file on "cpu" or on the GPU with this id. The default is a GPU if there is one.

    The names "caffe" and "torchvision" stand for ImageNet's published weights, which are downloaded once.
    `sample_range` gives the values of black and white in images of more than 8 bits, in place of the net's own.
    """
    if not isinstance(path, str | PathLike):
        raise AlexNetError(f"The path is a {type(path).__name__}. Give the path of one weights file.")
    if not (device is None or device == "cpu" or isinstance(device, int)):
        raise AlexNetError(f'There is no device {device!r}. Give "cpu", or a GPU\'s id, such as 0.')
    devices = choose_devices([device] if isinstance(device, int) else [], device == "cpu", "fp32", as_guest=True)
    return Model(Classifier(read_weights(locate(Path(path))).seeing(None, sample_range), devices))


class Model:
    """What `load` and `train` return. Images are paths, PIL images, or (height, width, 3) arrays on 0..255.

    With `fit="crop"` the net sees the centre crop of an image's central square, as in the paper. With `fit="whole"`
    it sees all of the image, scaled to its input, or left as it is if it has that size. The default is the net's own.
    """

    def __init__(self, classifier: Classifier) -> None:
        self._classifier, self._lock = classifier, Lock()
        self._extractor: FeatureExtractor | None = None
        self._probe: Probe | None = None
        self._stages = stages_of(classifier.model, len(classifier.classes))
        self.classes: list[str] = list(classifier.classes)
        """The class keys, such as folder names, in the order of `predict`'s probabilities."""
        self.class_names: list[str] = list(classifier.class_names)
        """The readable names of the classes, in the same order."""
        self.layer_names: list[str] = [stage.name for stage in self._stages if stage.has_weights]
        """The layers that have weights, in order."""
        self.output_names: list[str] = [stage.name for stage in self._stages]
        """Those, and the LRN and pooling layers between them. `activations` takes these names."""

    def __reduce__(self) -> NoReturn:
        raise AlexNetError("A model cannot be pickled or copied. Call `load` in each process, after `save` if need be.")

    def predict(self, images: _Photos, crops: int = 1, fit: Fit | None = None) -> Floats:
        """Returns (images, classes) probabilities, for one crop or, as in the paper, averaged over 10 crops."""
        require_crops(crops, fit)
        net, shape = self._classifier.with_fit(fit), [len(self.classes)]
        return self._in_batches(net, images, lambda batch: [net.probabilities(batch, int(crops))], shape)[0]

    def features(self, images: _Photos, fit: Fit | None = None) -> Floats:
        """Returns the last hidden layer's activations as (images, units), before dropout."""
        net = self._classifier.with_fit(fit)
        return self._in_batches(net, images, lambda batch: [net.features(batch)], [hidden_units(net.model)])[0]

    @overload
    def activations(self, images: _Photos, layer: str, fit: Fit | None = None) -> Floats: ...
    @overload
    def activations(
        self, images: _Photos, layer: list[str] | tuple[str, ...], fit: Fit | None = None
    ) -> dict[str, Floats]: ...
    def activations(self, images: _Photos, layer: Any, fit: Fit | None = None) -> Floats | dict[str, Floats]:
        """Returns (images, channels, height, width), or (images, units) if dense. A list of names gives a dict.

        A layer with weights includes its nonlinearity. The last layer's activations are the logits.
        """
        names, net = list(_as_many(layer)), self._get_extractor().with_fit(fit)
        stages = [stage_called(name, self._stages) for name in names]
        arrays = self._in_batches(net, images, lambda batch: net.maps(batch, stages), *(s.axes for s in stages))
        return arrays[0] if isinstance(layer, str) else dict(zip(names, arrays, strict=True))

    def saliency(
        self, images: _Photos, target: _Class | Iterable[_Class] | None = None, fit: Fit | None = None
    ) -> Floats:
        """Returns a logit's gradient with respect to the 0..255 pixels that the net sees: (images, crop, crop, 3).

        `target` is a class's index or key, or one for each image. By default it is each image's top class.
        """
        net, crop = self._get_probe().with_fit(fit), self._classifier.model.input.crop
        labels: Iterator[int] | None = None
        if isinstance(target, Iterable) and _is_many(target):
            images = images if isinstance(images, np.ndarray) else list(_as_many(images))
            photos = _as_photos(images)
            count = sum(len(open_images([each], net.preprocessing)) if isinstance(each, Path) else 1 for each in photos)
            if len(targets := list(map(self._label, target))) != count:
                raise AlexNetError(f"There are {count} images and {len(targets)} targets. Give one for each.")
            labels = iter(targets)
        elif target is not None:
            labels = repeat(self._label(target))

        def compute(batch: Pixels) -> list[Floats]:
            return [net.saliency(batch, None if labels is None else list(islice(labels, len(batch))))]

        return self._in_batches(net, images, compute, [crop, crop, 3])[0]

    def without_units(self, units: Mapping[str, Iterable[int]]) -> "Model":
        """Returns a new model in which these units output 0, as in `{"conv5": [3, 17]}`. This one is not changed."""
        if not isinstance(units, Mapping):
            raise AlexNetError(f'The units are a {type(units).__name__}. Give a dict, such as {{"conv5": [3, 17]}}.')
        return self._changed(lambda net: lesioned(net.as_file(), units))

    def untrained(self, seed: int = 0) -> "Model":
        """Returns a new model with the same layers and preprocessing, and the random weights that `train` draws."""
        return self._changed(lambda net: untrained(net.header, seed))

    @delaying_forks()
    def to_torch(self) -> Any:
        """Returns a copy as an `nn.Module`, on the CPU and in eval mode: (N, 3, crop, crop) RGB on 0..255 to logits.

        Its children are `output_names`. Within one, `conv1.conv` is before the nonlinearity, and `conv1.relu` after it.
        """
        try:
            from alexnet_cupy.interchange.torch_module import build_module
        except ImportError as error:
            raise AlexNetError("to_torch needs torch, which cannot be imported. Run: pip install torch") from error
        with self._lock:
            return build_module(self._classifier.as_file())

    @delaying_forks()
    def save(self, path: StrPath) -> None:
        """Writes a weights file. It has the net and its classes, but no record of a run, and replaces no run's file."""
        if (path := Path(path)).suffix.lower() != ".h5":
            raise AlexNetError(f"{path} does not end in .h5. For other formats, save it and run `alexnet-cupy export`.")
        if path.exists() and path.stat().st_size:
            if not is_ours(path):
                raise AlexNetError(f"{path} exists, and is no weights file. Move it, or choose another name.")
            if read_weights(path, with_weights=False).trained_on:
                raise AlexNetError(f"{path} is the result of `train` or `adapt`. Choose another name.")
        with self._lock:
            file = self._classifier.as_file()
        write_weights(path, replace(file, step=0, settings=None, state=None, adaptation=None))

    @delaying_forks()
    def _changed(self, change: Callable[[Classifier], WeightsFile]) -> "Model":
        gc.collect()  # a network has reference cycles, so a loop over lesions would fill the memory with old ones
        with self._lock:
            net = self._classifier
            model = Model(Classifier(change(net), net.devices, net.batch_size))
        model._lock = self._lock  # they share the devices' streams and scratch memory
        return model

    def _get_extractor(self) -> FeatureExtractor:
        """Another copy of the network, built on first use. `cached_property` has a lock that a fork could inherit."""
        with delaying_forks(), self._lock:
            net = self._classifier
            self._extractor = self._extractor or FeatureExtractor(net.as_file(), net.devices, min(net.batch_size, 32))
            return self._extractor

    def _get_probe(self) -> Probe:
        """Likewise. Its batch is small, since the backward pass takes as long for one image as for a full batch."""
        with delaying_forks(), self._lock:
            net = self._classifier
            self._probe = self._probe or Probe(net.as_file(), net.devices, ceil_div(net.batch_size, 4))
            return self._probe

    def _label(self, target: object) -> int:
        if isinstance(target, str):
            return find_class(target, self.classes, self.class_names)
        if isinstance(target, bool) or not isinstance(target, Integral) or not 0 <= int(target) < len(self.classes):
            raise AlexNetError(
                f"There is no class {target}. Give a key, or an index from 0 to {len(self.classes) - 1}."
            )
        return int(target)

    def _in_batches(
        self, net: Classifier, images: _Photos, compute: Callable[[Pixels], list[Floats]], *shapes: Iterable[int]
    ) -> list[Floats]:
        """`compute` returns several arrays for a batch. `shapes` has their shapes for one image."""
        squares, results = _squares(images, net), [[np.empty((0, *shape), np.float32)] for shape in shapes]
        while batch := list(islice(squares, net.batch_size)):
            with delaying_forks(), self._lock:
                for parts, part in zip(results, compute(np.stack(batch)), strict=True):
                    parts.append(part.reshape(-1, *parts[0].shape[1:]))
        return [np.concatenate(results.pop(0)) for _ in shapes]


def _is_many(things: Any) -> bool:
    """A path and a file can be iterated too, but are one thing."""
    return np.iterable(things) and not isinstance(things, str | bytes | IOBase)


def _as_many(things: Any) -> Any:
    return things if _is_many(things) else [things]


def _squares(images: _Photos, net: Classifier) -> Iterator[Pixels]:
    def read() -> Iterator[Square]:
        delaying = delaying_forks()  # a decoder may be importing a module, or seeking in an archive
        for photo in _as_photos(images):
            if isinstance(photo, Path):  # which may be a folder or an archive
                files = delaying(open_images)([photo], net.preprocessing)
                yield from map(delaying(partial(_square_at, files)), range(len(files)))
            else:
                yield delaying(net.preprocessing.read)(photo)

    return (square.pixels for _, square in on_one_scale(enumerate(read()), "images[{}]".format))


def _square_at(files: Files, row: int) -> Square:
    return files.fetch(row, files.preprocessing)()


def _as_photos(images: Any) -> Iterator[Path | Image.Image | Floats]:
    """An array of images is checked as a whole, so that a dark image in it is not taken to be on 0..1."""
    for item in [images] if isinstance(images, np.ndarray) and images.ndim != 1 else _as_many(images):
        if isinstance(item, np.ndarray) and item.dtype.kind == "f" and item.size:
            _require_0_to_255(item)
        yield from map(_as_photo, item if isinstance(item, np.ndarray) and item.ndim == 4 else [item])


def _require_0_to_255(samples: NDArray[Any]) -> None:
    low, high = samples.min(), samples.max()
    found = f"An image is a {samples.dtype} array from {low:.4g} to {high:.4g}"
    if 0 < max(high, -low) <= FAINTEST:
        raise AlexNetError(f"{found}, which looks like 0..1 or normalised. Give it on 0..255: multiply 0..1 by 255.")
    if not -OVERSHOOT <= low <= high <= 255 + OVERSHOOT:
        raise AlexNetError(f"{found}. Give it on 0..255, and subtract no mean: the model does that.")


def _as_photo(image: Any) -> Path | Image.Image | Floats:
    if isinstance(image, str | PathLike | Image.Image):
        return image if isinstance(image, Image.Image) else Path(image)
    if isinstance(image, np.ndarray) and image.ndim in (2, 3) and image.size:
        samples = np.atleast_3d(image)
        if image.dtype == np.uint8 and samples.shape[2] in (1, 3, 4):
            return Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
        if image.dtype.kind == "f" and samples.shape[2] in (1, 3):
            return np.broadcast_to(samples.astype(np.float32, copy=False), (*samples.shape[:2], 3))
    kind = f"a {image.dtype} array of shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
    raise AlexNetError(f"An image is {kind}. Give paths, PIL images, or uint8 or float arrays of (height, width, 3).")
