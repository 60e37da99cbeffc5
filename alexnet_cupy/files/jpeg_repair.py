"""JPEGs that have all their pixels but no end marker. Some phones leave it out, or put data of their own there."""

import re
from collections.abc import Callable

from PIL import Image

START, _END = b"\xff\xd8\xff", b"\xff\xd9"
_PROGRESSIVE_FRAME, _SCAN = 0xC2, 0xDA
_BETWEEN_SCANS = (_SCAN, 0xC4, 0xDB, 0xDD)  # and Huffman tables, quantisation tables, the restart interval
_LONGEST_TABLES = 1200
# Among compressed pixels, FF is followed by 00 or by a restart number.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
# It has every restart number, since a file may be cut just where one is due.
_NOISE = b"".join(bytes(range(40, 250, 7)) + bytes([0xFF, 0xD0 + number]) for number in range(8)) + b"noise"


def load_whole(data: bytes, load: Callable[[bytes], Image.Image]) -> Image.Image:
    """Given a marker, the decoder makes up whatever is missing. So without one, noise there must change nothing."""
    if data.endswith(_END):
        try:
            return load(data)
        except OSError:  # the marker may be that of a second picture, among the phone's data
            pass
    end, has_every_scan = _follow_scans(data)
    if data.startswith(_END, end):
        return load(data)
    # An unfinished download may be padded with zeros, which would decode. Two may be the picture's own.
    pixels = data[: min(end, len(data[:end].rstrip(b"\0")) + 2)].rstrip(b"\xff")
    image = load(pixels + _END)
    if not has_every_scan or image.tobytes() != load(pixels + _NOISE + _END).tobytes():
        raise OSError("image file is truncated")
    return image


def _follow_scans(data: bytes) -> tuple[int, bool]:
    """Where the compressed pixels end, and whether a progressive file has come to each coefficient's last bit."""
    position, has_scan, coefficients_due = 2, False, 0
    while marker := _MARKER.search(data, position):
        kind, length = marker[0][1], int.from_bytes(data[marker.end() : marker.end() + 2])
        if has_scan and (kind not in _BETWEEN_SCANS or length > _LONGEST_TABLES):
            return marker.start(), coefficients_due <= 0
        position = marker.end() + length
        header = data[marker.end() + 2 : position].ljust(6, b"\0")
        if kind == _PROGRESSIVE_FRAME:
            coefficients_due = 64 * header[5]
        elif kind == _SCAN:
            has_scan, colours, (first, last, bits) = True, header[0], header[-3:]
            coefficients_due -= colours * (last - first + 1) * (bits % 16 == 0)
    return len(data), coefficients_due <= 0
