"""From an image file to the RGB square that the network sees. `prepare` and `predict` share this."""

import io
import re
import warnings
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageChops, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files import jpeg_repair
from alexnet_cupy.files.deep_samples import to_8_bits

MAX_PIXELS, MAX_JPEG_PIXELS = 80_000_000, 250_000_000
MAX_FILE_BYTES = 256 << 20
TOO_LONG = f"it is larger than {MAX_FILE_BYTES >> 20} MiB"

# Pillow knows more, but some of those (EPS) run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_HEIF = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.DOTALL)

_TURN_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_UNKNOWN_RANGE = "alexnet-cupy: unknown range"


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
                return _as_shown(_read(stream))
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
    return bool(_HEIF.match(start)) or any(accepts and accepts(start) for accepts in tests)


def has_unknown_range(image: Image.Image) -> bool:
    """Whether `decode` met deep samples that fill little of their range, or have no usual one."""
    return _UNKNOWN_RANGE in image.info


def _read(stream: BinaryIO) -> Image.Image:
    if not stream.seekable():  # Pillow would read a pipe to its end
        stream = io.BytesIO(stream.read(MAX_FILE_BYTES + 1))
    if stream.seek(0, io.SEEK_END) > MAX_FILE_BYTES:
        raise ValueError(TOO_LONG)
    stream.seek(0)
    start = stream.read(16)
    stream.seek(0)
    if start.startswith(jpeg_repair.START):
        return jpeg_repair.load_whole(stream.read(), _load_jpeg)
    Image.init()
    try:
        return Image.open(stream, formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        stream.seek(0)
        if _HEIF.match(start):
            from pillow_heif import HeifImageFile  # not registered, which would change Pillow for our caller too

            return HeifImageFile(stream)  # type: ignore[no-untyped-call]
        if start.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
            return _load_deep_tiff(stream)
        raise


def _load_jpeg(data: bytes) -> Image.Image:
    """JPEG can be decoded at a half, a quarter or an eighth, and so takes little memory however large it is."""
    image = JpegImageFile(io.BytesIO(data))  # `Image.open` has a lower limit of its own
    _require_size(*image.size, MAX_JPEG_PIXELS)
    if image.width * image.height > MAX_PIXELS:
        image.draft(None, (image.width // 4, image.height // 4))
    image.load()
    return image


def _load_deep_tiff(stream: BinaryIO) -> Image.Image:
    """Pillow has no mode for colour in floats, nor for doubles."""
    from tifffile import PHOTOMETRIC, TiffFile

    with TiffFile(stream, name="image") as file:
        page = file.pages.first
        _require_size(page.imagewidth, page.imagelength, MAX_PIXELS)
        is_picture = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) and page.imagedepth == 1
        if not is_picture or page.samplesperpixel not in (1, 3, 4) or page.bitspersample < 16:
            raise ValueError("it is a TIFF of something other than grey or RGB")
        if page.nbytes > MAX_FILE_BYTES:
            raise ValueError(f"its samples take more than {MAX_FILE_BYTES >> 20} MiB")
        samples = page.asarray()
        planes = np.moveaxis(samples, page.axes.index("S"), -1)[..., :3] if "S" in page.axes else samples
    return _from_deep(planes)


def _require_size(width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise ValueError(_too_large(limit))
    if not (width and height):
        raise ValueError("it has no pixels")


def _as_shown(image: Image.Image) -> Image.Image:
    _require_size(*image.size, MAX_JPEG_PIXELS if image.format in ("JPEG", "MPO") else MAX_PIXELS)
    is_16_bit_colour = image.mode.startswith("RGB") and re.search(";16[BLN]", str(getattr(image, "tile", "")))
    image.load()
    turn = _turn_upright(image)
    if image.mode.startswith(("I", "F")):  # which Pillow's own conversion clips
        image = _from_deep_grey(image)
    elif is_16_bit_colour:  # of which Pillow keeps the high bytes
        colours = _from_deep(np.asarray(image)[..., :3].astype(np.uint16) << 8)
        if image.has_transparency_data:
            colours.putalpha(image.convert("RGBA").getchannel("A"))
        image = colours
    is_unknown = has_unknown_range(image)
    image = _to_rgb(image)
    if turn is not None:
        image = image.transpose(turn)
        image.info = {}  # or decoding the result would turn it again
    if is_unknown:
        image.info[_UNKNOWN_RANGE] = True
    return image


def _from_deep_grey(image: Image.Image) -> Image.Image:
    samples, tags = np.asarray(image), getattr(image, "tag_v2", {})
    is_unsigned = tags and samples.dtype == np.int32 and tags.get(ExifTags.Base.SampleFormat, (1,)) == (1,)
    grey = _from_deep(samples.view(np.uint32) if is_unsigned else samples)
    is_white_zero = tags.get(ExifTags.Base.PhotometricInterpretation) == 0  # as in X-rays
    return ImageChops.invert(grey) if is_white_zero else grey


def _from_deep(samples: NDArray[Any]) -> Image.Image:
    pixels, is_unknown = to_8_bits(samples)
    image = Image.fromarray(pixels)
    image.info = {_UNKNOWN_RANGE: True} if is_unknown else {}
    return image


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also rewrites the metadata, and fails on photos where that is damaged.
    try:
        return _TURN_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def _too_large(limit: int) -> str:
    return f"it has more than {limit:,} pixels"


def _reason(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "it is not an image in a known format (JPEG, HEIC, PNG, WebP, GIF, BMP, TIFF, AVIF)"
    if isinstance(error, Image.DecompressionBombError):
        return _too_large(MAX_PIXELS)
    return getattr(error, "strerror", None) or " ".join(str(error).split()) or type(error).__name__
