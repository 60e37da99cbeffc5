"""How a net sees a photo (section 2). Every command and method gets its pixels from `Preprocessing.read`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files import deep_samples
from alexnet_cupy.files.deep_samples import SampleRanges, Span
from alexnet_cupy.files.images import Photo, decode, digest_pixels
from alexnet_cupy.models.schema import InputSpec

Pixels = NDArray[Any]
"""On 0..255: uint8, or float32 if the user gave floats."""


class Square(NamedTuple):
    """A photo at the size of the training images. The network's crops are taken from it."""

    pixels: Pixels
    digest: int = 0
    """Of the whole photo's pixels, whatever its name and metadata, and the square's size and fit."""
    aspect: float = 1
    """The photo's longer side over its shorter one."""
    own_ranges: SampleRanges | None = None
    """The photo's own scale, if it has more than 8 bits and the net has no scale for it."""


@dataclass(frozen=True)
class Preprocessing:
    """It belongs to a net, whose weights file stores it."""

    size: int
    fit: Literal["crop", "whole", "squash"] = "crop"
    """A "crop" keeps the central square, and "squash" stretches the photo over the square. "whole" stretches it over
    the centre crop alone and repeats its edges around that, so that the other crops are shifts of it."""
    ranges: SampleRanges = field(default_factory=dict)
    crop: int = 0
    is_given: bool = False
    """True if the user gave the ranges. They then hold for every file, however much of it they clip."""
    is_exact: bool = True
    """False for a run that began on JPEGs of its photos, which also kept any that are clipped or blank."""

    @staticmethod
    def of(spec: InputSpec, ranges: SampleRanges, given: Span | None = None) -> "Preprocessing":
        if given is not None:
            if not (np.shape(given) == (2,) and -1e30 < given[0] < given[1] < 1e30):
                raise AlexNetError(f"The sample range is {given}. Give black and then white, such as 0 and 4095.")
            ranges = dict.fromkeys(("integer", "float"), (float(given[0]), float(given[1])))
        fit: Literal["crop", "whole", "squash"] = "crop" if spec.resize == "shorter-side" else spec.resize
        return Preprocessing(spec.size, fit, ranges, spec.crop, given is not None)

    def read(self, photo: Photo | NDArray[np.float32]) -> Square:
        if isinstance(photo, np.ndarray):  # Pillow's images of floats have only one channel
            channels = map(Image.fromarray, photo.transpose(2, 0, 1))
            return Square(self._padded(np.dstack([np.asarray(self._resized(channel)) for channel in channels])))
        facts: dict[str, Any] = {}

        def scale(samples: NDArray[Any]) -> NDArray[np.uint8]:
            if deep_samples.kind_of(samples) not in self.ranges:
                facts["own_ranges"] = deep_samples.own_range(samples)
            elif self.is_exact and not self.is_given:
                deep_samples.require_within(samples, self.ranges)
            return deep_samples.to_8_bits(samples, self.ranges | facts.get("own_ranges", {}))

        def resize(image: Image.Image) -> Image.Image:
            facts.update(digest=digest_pixels(image), aspect=max(image.size) / min(image.size))
            return self._resized(image)

        pixels = np.asarray(decode(photo, scale, resize, may_be_blank=not self.is_exact))
        return Square(self._padded(pixels), **facts)

    def picture(self, square: Pixels) -> Pixels:
        """Returns a square as people are shown it, without the repeated edges."""
        return self.centre_crop(square) if self.fit == "whole" else square

    def centre_crop(self, square: Pixels) -> Pixels:
        corner = (self.size - self.crop) // 2
        return square[corner : corner + self.crop, corner : corner + self.crop]

    @property
    def view(self) -> str:
        """What the network sees of a photo, in words."""
        return "the whole image" if self.fit == "whole" else "the centre crop"

    def _resized(self, image: Image.Image) -> Image.Image:
        side = self.crop if self.fit == "whole" else self.size
        if self.fit != "crop":
            return image.resize((side, side), Image.Resampling.BILINEAR)
        short = min(image.size)  # scaling and cropping are one step, or a long strip would grow huge
        left, top = (image.width - short) // 2, (image.height - short) // 2
        return image.resize((side, side), Image.Resampling.BILINEAR, box=(left, top, left + short, top + short))

    def _padded(self, pixels: Pixels) -> Pixels:
        margin = self.size - len(pixels)
        sides = (margin // 2, margin - margin // 2)
        return np.pad(pixels, (sides, sides, (0, 0)), "edge") if margin else pixels


def on_one_scale(squares: Iterator[tuple[int, Square]], name_of: Callable[[int], str]) -> Iterator[tuple[int, Square]]:
    """Passes numbered squares on, unless their own scales differ.

    A dim photo of 16 bits looks just like a bright one of 12. With their own scales both would be bright, and with
    a shared scale a photo's pixels would depend on its company.
    """
    firsts: dict[str, tuple[int, Span]] = {}
    for number, square in squares:
        for kind, span in (square.own_ranges or {}).items():
            if kind not in firsts:
                log.info("%s", deep_samples.describe_range(kind, span))
            first, expected = firsts.setdefault(kind, (number, span))
            if span != expected:
                spans = np.array([expected, span, *((rest.own_ranges or {}).get(kind, span) for _, rest in squares)])
                raise AlexNetError(
                    f"{name_of(first)} and {name_of(number)} have more than 8 bits and differ in their range, and the "
                    f"net has no scale for them. {deep_samples.range_advice((spans.min(), spans.max()))}"
                )
        yield number, square
