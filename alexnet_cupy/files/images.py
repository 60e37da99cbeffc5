"""Decodes an image file into the picture that a viewer shows."""

import gzip
import hashlib
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageChops, ImageCms, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from alexnet_cupy.errors import AlexNetError, UnreadableImageError, one_line
from alexnet_cupy.files import jpeg
from alexnet_cupy.files.deep_samples import SampleRanges, extremes
from alexnet_cupy.guest import warnings_hidden

_ICC_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
_SRGB_TOLERANCE = 2  # the many sRGB profiles differ by this many levels
_NEARLY_WHITE = 250

MAX_PIXELS, MAX_JPEG_PIXELS = 80_000_000, 250_000_000
MAX_FILE_BYTES = 256 << 20
TOO_LONG = f"it is larger than {MAX_FILE_BYTES >> 20} MiB"
_TOO_LARGE = "it has more than {:,} pixels"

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


class Opened(NamedTuple):
    header: Image.Image  # for the metadata
    pixels: Image.Image | NDArray[Any]  # an array if the samples have more than 8 bits


Photo = bytes | Image.Image
Digests = NDArray[np.uint64]
NO_DIGESTS: Digests = np.empty(0, np.uint64)
Spectra = NDArray[np.uint8]
SPECTRUM_BYTES = 28
NO_SPECTRA: Spectra = np.empty((0, SPECTRUM_BYTES), np.uint8)


def digest_pixels(image: Image.Image) -> int:
    """Hashes a thumbnail, which is fast. Weights files store these digests, so the rule must never change."""
    small = image.reduce(max(min(image.size) // 64, 1)).convert("RGB")
    return int.from_bytes(hashlib.sha256(b"%dx%d" % image.size + small.tobytes()).digest()[:8], "little")


def decode(
    photo: Photo,
    scale: Callable[[NDArray[Any]], NDArray[np.uint8]],
    resize: Callable[[Image.Image], Image.Image],
    may_be_blank: bool = False,
) -> Image.Image:
    """Returns the picture that a viewer shows: upright, 8-bit sRGB, on white where it is transparent.

    `scale` reduces samples of more than 8 bits. `resize` comes before the colour profile, which on all of a phone's
    pixels would cost more than decoding them.
    """
    with _opened(photo) as (header, pixels):
        if isinstance(pixels, np.ndarray):
            pixels = _from_deep(header, pixels, scale(_colours(pixels)))
        pixels.load()  # a TIFF turns itself upright here
        image, turn = _opaque(pixels, may_be_blank), _turn_upright(header)
        profile = header.info.get("icc_profile")
        image = image.convert("RGB") if image.mode == "CMYK" and not profile else image
        return _to_srgb(resize(image if turn is None else image.transpose(turn)), profile)


def deep_extremes(data: bytes) -> SampleRanges:
    """Returns the extremes of an image of more than 8 bits. Other images are not decoded, and give nothing."""
    if data.startswith(jpeg.START):
        return {}
    with _opened(data) as (_, pixels):
        return extremes(_colours(pixels)) if isinstance(pixels, np.ndarray) else {}


def looks_like_image(start: bytes) -> bool:
    """True if a file that starts with these bytes (16 are enough) claims a format that `decode` reads."""
    Image.init()
    tests = (Image.OPEN[name][1] for name in _FORMATS if name in Image.OPEN)
    return bool(_HEIF.match(start)) or any(accepts and accepts(start) for accepts in tests)


@contextmanager
def _opened(photo: Photo) -> Iterator[Opened]:
    """An error in the block is blamed on the photo."""
    try:
        with warnings_hidden():  # Pillow remarks on bad metadata in good photos
            yield _with_all_bits(photo) if isinstance(photo, Image.Image) else _read(photo)
    except (MemoryError, UnreadableImageError):
        raise
    except ImportError as error:
        remedy = "If pip has just changed it, restart Python or the notebook; otherwise install it again."
        raise AlexNetError(f"A library for images is broken ({one_line(error)}). {remedy}") from error
    except Exception as error:  # on damaged files Pillow's parsers raise nearly anything
        raise UnreadableImageError(_reason(error)) from error


def _read(data: bytes) -> Opened:
    if data.startswith(b"\x1f\x8b"):  # a few of ILSVRC-2010's images are gzipped
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_BYTES + 1)
    if not 0 < len(data) <= MAX_FILE_BYTES:
        raise ValueError(TOO_LONG if data else "it is empty")
    if data.startswith(jpeg.START):
        return _read_jpeg(data)
    Image.init()
    try:
        return _with_all_bits(Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN]))
    except UnidentifiedImageError:
        if _HEIF.match(data):
            from pillow_heif import HeifImageFile  # not registered, which would change Pillow for our caller too

            return _with_all_bits(HeifImageFile(io.BytesIO(data)))  # type: ignore[no-untyped-call]
        if data.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):  # colour in floats, or doubles
            return Opened(Image.new("RGB", (1, 1)), _tiff_samples(io.BytesIO(data)))
        raise


def _read_jpeg(data: bytes) -> Opened:
    """JPEG can be decoded at a half, a quarter or an eighth, and so takes little memory however large it is."""
    header = JpegImageFile(io.BytesIO(data))  # `Image.open` has a lower limit of its own
    _require_size(*header.size, MAX_JPEG_PIXELS)
    divisor = 4 if header.width * header.height > MAX_PIXELS else 1
    return Opened(header, jpeg.load_whole(header, data, (header.width // divisor, header.height // divisor)))


def _with_all_bits(image: Image.Image) -> Opened:
    """Keeps samples of more than 8 bits. Pillow would clip such grey, and keep only the high bytes of colour."""
    _require_size(*image.size, MAX_JPEG_PIXELS if image.format in ("JPEG", "MPO") else MAX_PIXELS)
    tags, tile, stream = getattr(image, "tag_v2", {}), getattr(image, "tile", None), getattr(image, "fp", None)
    if image.mode.startswith(("I", "F")):
        samples = np.asarray(image)
        is_unsigned = tags and samples.dtype == np.int32 and tags.get(ExifTags.Base.SampleFormat, (1,)) == (1,)
        return Opened(image, samples.view(np.uint32) if is_unsigned else samples)
    if not (image.mode.startswith("RGB") and tile and stream):
        return Opened(image, image)
    stream.seek(0)
    if max(tags.get(ExifTags.Base.BitsPerSample, [8])) > 8:
        return Opened(image, _tiff_samples(stream))
    if image.format == "PNG" and ";16" in tile[0].args:
        from imagecodecs import png_decode  # few sets need it

        return Opened(image, png_decode(stream.read()))
    if tile[0].codec_name == "ppm" and tile[0].args[-1] == 65535:
        samples = np.frombuffer(stream.read(), ">u2", image.height * image.width * 3, tile[0].offset)
        return Opened(image, samples.reshape(image.height, image.width, 3))
    return Opened(image, image)


def _tiff_samples(stream: IO[bytes]) -> NDArray[Any]:
    from tifffile import PHOTOMETRIC, TiffFile

    with TiffFile(stream, name="image") as file:
        page = file.pages.first
        _require_size(page.imagewidth, page.imagelength, MAX_PIXELS)
        is_picture = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) and page.imagedepth == 1
        if not is_picture or page.samplesperpixel not in (1, 3, 4) or page.bitspersample < 16:
            raise ValueError(f"it is a TIFF with {page.samplesperpixel} band(s) of something other than grey or RGB")
        if page.nbytes > 2 * MAX_FILE_BYTES:
            raise ValueError(f"its samples take more than {MAX_FILE_BYTES >> 19} MiB")
        samples = page.asarray()
        return np.moveaxis(samples, page.axes.index("S"), -1) if "S" in page.axes else samples


def _require_size(width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise ValueError(_TOO_LARGE.format(limit))
    if not (width and height):
        raise ValueError("it has no pixels")


def _colours(samples: NDArray[Any]) -> NDArray[Any]:
    """Drops the alpha channel."""
    return samples if samples.ndim == 2 else samples[..., :3] if samples.shape[2] > 2 else samples[..., 0]


def _from_deep(header: Image.Image, samples: NDArray[Any], levels: NDArray[np.uint8]) -> Image.Image:
    image = Image.fromarray(levels)
    if getattr(header, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:  # 0 is white, as in X-rays
        return ImageChops.invert(image)
    if header.mode == "RGBA":
        alpha = samples[..., -1]  # of as many bits as the camera had
        image.putalpha(Image.fromarray((alpha >> max(int(alpha.max()).bit_length() - 8, 0)).astype(np.uint8)))
    return image


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also rewrites the metadata, and fails on photos where that is damaged.
    try:
        return _TURN_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return None


def _opaque(image: Image.Image, may_be_blank: bool) -> Image.Image:
    """Puts a transparent image on white. The result is RGB, CMYK or grey, the modes that a profile can be for."""
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
        if not may_be_blank and np.min(image.getextrema()) >= _NEARLY_WHITE and np.asarray(layer)[..., 3].min() < 255:
            reason = "it is blank once its transparent parts are made white"
            raise UnreadableImageError(reason, remedy="Save it on a background, with no transparency.")
    return image if image.mode == mode else image.convert(mode)


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Applies an ICC profile. As in a viewer, a profile that is damaged or is for other channels is ignored."""
    if profile and _ICC_MODES.get(profile[16:20]) == image.mode and (transform := _srgb_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=32)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    colours = Image.fromarray(np.mgrid[:256:51, :256:51, :256:51].reshape(3, 1, -1).T.astype(np.uint8)).convert(mode)
    change = np.asarray(transform.apply(colours), int) - np.asarray(colours.convert("RGB"))
    return transform if np.abs(change).max() > _SRGB_TOLERANCE else None


def _reason(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "it is not an image in a known format (JPEG, HEIC, PNG, WebP, GIF, BMP, TIFF, AVIF)"
    if isinstance(error, Image.DecompressionBombError):
        return _TOO_LARGE.format(MAX_PIXELS)
    return getattr(error, "strerror", None) or " ".join(str(error).split()) or type(error).__name__
