"""From an image file to the RGB square that the network sees. `prepare` and `predict` share this."""

import io
import warnings
from os import PathLike
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from alexnet_cupy.errors import AlexNetError

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 256 << 20
TOO_LONG = f"it is larger than {MAX_FILE_BYTES >> 20} MiB"

# Pillow knows more, but some of those (EPS) run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")

_TURN_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TOO_LARGE = f"it has more than {MAX_PIXELS:,} pixels"


class UnreadableImageError(AlexNetError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.reason}. Replace it or leave it out."


def decode(source: str | PathLike[str] | bytes | Image.Image) -> Image.Image:
    """The picture that a viewer shows: upright, 8-bit RGB, on white where it is transparent."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow remarks on bad metadata in good photos
            if isinstance(source, Image.Image):
                return _as_shown(source)
            with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as stream:
                return _as_shown(_open(stream))
    except MemoryError:
        raise
    except Exception as error:  # on damaged files Pillow's parsers raise nearly anything
        name = "the image" if isinstance(source, bytes | Image.Image) else str(source)
        raise UnreadableImageError(name, _reason(error)) from error


def central_square(image: Image.Image, size: int) -> Image.Image:
    """Scale the shorter side to `size` and keep the middle: in one step, or a long strip would grow huge."""
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return image.resize((size, size), Image.Resampling.BILINEAR, box=(left, top, left + side, top + side))


def looks_like_image(start: bytes) -> bool:
    """Whether a file that starts with these bytes (16 are enough) claims a format that `decode` reads."""
    Image.init()
    tests = (Image.OPEN[name][1] for name in _FORMATS if name in Image.OPEN)
    return any(accepts and accepts(start) for accepts in tests)


def _open(stream: BinaryIO) -> Image.Image:
    if not stream.seekable():  # Pillow would read a pipe to its end
        stream = io.BytesIO(stream.read(MAX_FILE_BYTES + 1))
    if stream.seek(0, io.SEEK_END) > MAX_FILE_BYTES:
        raise ValueError(TOO_LONG)
    stream.seek(0)
    Image.init()
    return Image.open(stream, formats=[name for name in _FORMATS if name in Image.OPEN])


def _as_shown(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(_TOO_LARGE)
    if 0 in image.size:
        raise ValueError("it has no pixels")
    image.load()
    turn = _turn_upright(image)
    image = _to_rgb(image)
    if turn is not None:
        image = image.transpose(turn)
        image.info = {}  # or decoding the result would turn it again
    return image


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also rewrites the metadata, and fails on photos where that is damaged.
    try:
        return _TURN_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion clips to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def _reason(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "it is not an image in a known format (JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF)"
    if isinstance(error, Image.DecompressionBombError):
        return _TOO_LARGE
    return getattr(error, "strerror", None) or " ".join(str(error).split()) or type(error).__name__
