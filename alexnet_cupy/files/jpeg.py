"""Decodes a JPEG only if it has all its pixels. Most decoders silently invent whatever is missing."""

import io
import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

START, _END = b"\xff\xd8\xff", b"\xff\xd9"
_PROGRESSIVE_FRAME, _SCAN, _FIRST_METADATA = 0xC2, 0xDA, 0xE0
_BETWEEN_SCANS = (_SCAN, 0xC4, 0xDB, 0xDD)  # and Huffman tables, quantisation tables, the restart interval
_LONGEST_TABLES = 1200
# Among compressed pixels, FF is followed by 00 or by a restart number.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_DAMAGE = re.compile("Corrupt JPEG data|Premature end|Inconsistent progression")
_HOLE, _MOST_PADDING = bytes(512), 16
_RESTART_INTERVAL, _RESTARTS = b"\xff\xdd\0\4", [f"d{number}" for number in range(8)]
_SEAM = 1.75  # times the step between the rows beside it. About 2% of whole photos have such an edge.
# The noise has every restart number, since a file may be cut just where one is due.
_NOISE = b"".join(bytes(range(40, 250, 7)) + bytes([0xFF, 0xD0 + number]) for number in range(8)) + b"noise"


class _Repaired(NamedTuple):
    whole: bytes  # the file, with an end marker
    bare: bytes  # the same, without the metadata and the quirks at which a strict decoder would stop
    has_end: bool
    has_every_scan: bool


def load_whole(header: JpegImageFile, data: bytes, size: tuple[int, int]) -> Image.Image:
    """Decodes at the smallest scale that gives at least `size`. Raises OSError if pixels are missing."""
    repaired = _repair(data) if header.info.get("progressive") else None
    if repaired and not repaired.has_every_scan:
        raise OSError("image file is truncated")
    if header.mode != "CMYK":
        with suppress(ValueError):
            return _decode_strictly(data, header.mode, size)
    repaired = repaired or _repair(data)
    try:
        _decode_strictly(repaired.bare, header.mode, size)
    except ValueError as error:
        if _DAMAGE.search(str(error)) and not _has_only_spare_bytes(repaired, str(error), size):
            raise OSError("image file is truncated or damaged") from error
    return _decode_leniently(repaired.whole, size)


def _has_only_spare_bytes(repaired: _Repaired, complaint: str, size: tuple[int, int]) -> bool:
    """Some cameras add padding or omit the end marker. If no pixel is missing, appending noise changes nothing."""
    spare = re.search(r"(\d+) extraneous bytes before marker 0x(..)", complaint)
    if not spare or _HOLE in repaired.bare:
        return False
    image = _decode_leniently(repaired.whole, size)
    is_after_the_pixels = spare[2] == "d9" or (spare[2] in _RESTARTS and _RESTART_INTERVAL not in repaired.bare)
    if repaired.has_end and int(spare[1]) > _MOST_PADDING and (not is_after_the_pixels or _has_seam(image)):
        return False
    return image.tobytes() == _decode_leniently(repaired.whole[:-2] + _NOISE + _END, size).tobytes()


def _has_seam(image: Image.Image) -> bool:
    """Damage also leaves bytes over, as the decoder loses its place. Then a row of blocks does not fit the next."""
    pixels = np.asarray(image)[:, :: image.width // 512 + 1].astype(np.int16)
    steps = np.abs(pixels[1:] - pixels[:-1]).sum(axis=tuple(range(1, pixels.ndim))) / pixels[0].size
    edges = np.arange(7, len(steps) - 1, 8)
    return bool(np.any(steps[edges] > _SEAM * (np.maximum(steps[edges - 1], steps[edges + 1]) + 2)))


def _decode_leniently(data: bytes, size: tuple[int, int]) -> Image.Image:
    """Decodes with Pillow, which reads every kind of JPEG."""
    image = JpegImageFile(io.BytesIO(data))
    image.draft(None, size)
    image.load()
    return image


def _decode_strictly(data: bytes, mode: str, size: tuple[int, int]) -> Image.Image:
    space = "GRAY" if mode == "L" else mode
    pixels = simplejpeg.decode_jpeg(data, space, min_width=size[0], min_height=size[1], strict=True)
    return Image.fromarray(pixels[..., 0] if mode == "L" else pixels)


def _repair(data: bytes) -> _Repaired:
    """Walks the marker segments to find the end of the image, and to count the scans of a progressive JPEG."""
    segments, position, end = [data[:2]], 2, len(data)
    is_progressive, in_scan, has_scan, coefficients_due = False, False, False, 0
    while marker := _MARKER.search(data, position):
        kind, length = marker[0][1], int.from_bytes(data[marker.end() : marker.end() + 2])
        is_table = kind in _BETWEEN_SCANS and length <= _LONGEST_TABLES
        if has_scan and not (is_table or (kind >= _FIRST_METADATA and coefficients_due > 0)):
            end = marker.start()
            break
        segments.append(data[position : marker.start()] * in_scan)
        position, in_scan = marker.end() + length, kind == _SCAN
        segment, header = data[marker.start() : position], data[marker.end() + 2 : position].ljust(6, b"\0")
        if kind == _PROGRESSIVE_FRAME:
            is_progressive, coefficients_due = True, 64 * header[5]
        elif in_scan:
            has_scan, colours, (first, last, bits) = True, header[0], header[-3:]
            coefficients_due -= colours * (last - first + 1) * (bits % 16 == 0)
            segment = segment if is_progressive else segment[:-3] + b"\0\x3f\0"  # Samsung's are wrong, and unused
        segments.append(segment * (kind < _FIRST_METADATA))
    # An unfinished download may be padded with zeros, which would decode. Two may be the picture's own.
    stop = len(data[: min(end, len(data[:end].rstrip(b"\0")) + 2)].rstrip(b"\xff"))
    bare = b"".join(segments) + data[position:stop] * in_scan + _END
    return _Repaired(data[:stop] + _END, bare, data.startswith(_END, end), coefficients_due <= 0)
