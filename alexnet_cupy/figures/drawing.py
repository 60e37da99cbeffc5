"""What all pictures share: fonts, captions, mosaics, the layout of a slide, and saving."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.typing import NDArray
from PIL import ExifTags, Image

from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.atomic import replacing
from alexnet_cupy.files.locking import FolderLock
from alexnet_cupy.files.outputs import SIGNATURE
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.text import printable

WIDTH, MARGIN, TOP = 1920, 30, 130
"""The title and its explanation stand above `TOP`."""
LARGE, SMALL = 24, 19
FAINT = "#555555"
POINTS_PER_PIXEL = 0.72


def save_picture(picture: Image.Image | Figure, path: Path, lock: FolderLock | None = None, warn: bool = True) -> None:
    """Writes the picture in the format that the file's extension names."""
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = SIGNATURE
    with replacing(path, lock) as stream:
        if not write_picture(picture, stream, path.suffix.lower(), exif=exif.tobytes()) and warn:
            log.warning("The font lacks some letters in %s. Add one that has them to matplotlibrc's font.family.", path)


def write_picture(picture: Image.Image | Figure, stream: BinaryIO, extension: str, **options: Any) -> bool:
    """Passes the options to Pillow. Returns False if some letter is in no font, and so is written as its code."""
    if isinstance(picture, Image.Image):
        picture.save(stream, Image.registered_extensions()[extension], **options)
        return True
    has_letters = [_escape_missing_letters(text) for text in picture.findobj(Text) if not text.get_text().isascii()]
    picture.savefig(stream, format=extension[1:], pil_kwargs=options)
    return all(has_letters)


def _escape_missing_letters(text: Text) -> bool:
    """Writes a letter that the fonts lack as its code, since matplotlib's boxes would make names look alike."""
    missing, style = set(text.get_text()) - {"\n"}, text.get_fontproperties().copy()
    for family in text.get_fontfamily():
        style.set_family(family)
        font = font_manager.get_font(font_manager.findfont(style))
        missing = {letter for letter in missing if not font.get_char_index(ord(letter))}
    text.set_text(text.get_text().translate({ord(letter): ascii(letter)[1:-1] for letter in missing}))
    return not missing


def caption(name: str, letters: int) -> str:
    """Shortens a name, and escapes its dollar signs, which matplotlib would read as a formula.

    Whole words go from the middle, since names that begin alike differ at the end. A word is cut only if little
    would be left otherwise.
    """
    if len(name := printable(name)) > letters:
        words = re.findall(r"[^ _/-]*[ _/-]|.+", name)
        while len(words) > 1 and len("".join(words)) >= letters:
            del words[gap := (len(words) - 1) // 2]
        if letters // 4 < len("".join(words)) < letters:
            name = f"{''.join(words[:gap])}…{''.join(words[gap:])}"
        else:
            name = f"{name[: letters // 2]}…{name[len(name) - (letters - 1) // 2 :]}"
    return name.replace("$", r"\$")


def mosaic(tiles: NDArray[Any], across: int, gap: int, fill: int = 0) -> NDArray[Any]:
    """Returns (tile, y, x, colour) tiles as one picture, with `fill` between them."""
    across = min(across, len(tiles))
    down = ceil_div(len(tiles), across)
    framed = np.pad(tiles, ((0, down * across - len(tiles)), (0, gap), (0, gap), (0, 0)), constant_values=fill)
    _, height, width, colours = framed.shape
    grid = framed.reshape(down, across, height, width, colours).transpose(0, 2, 1, 3, 4)
    return grid.reshape(down * height, across * width, colours)[: down * height - gap, : across * width - gap]


class Slide:
    """A figure with a title and an explanation, laid out in pixels. Pass users' names through `caption` first."""

    def __init__(self, title: str, explanation: str, height: float, width: float = WIDTH) -> None:
        self.figure, self._width, self._height = Figure((width / 100, height / 100), dpi=100), width, height
        self.canvas = self.figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0), autoscale_on=False)
        self.canvas.set_axis_off()
        self.text(MARGIN, 24, title, min(38, (width - 2 * MARGIN) / (0.64 * len(title) or 1)), weight="bold")
        self.text(MARGIN, 78, explanation, min(22, (width - 2 * MARGIN) / (0.53 * len(explanation) or 1)), color=FAINT)
        self.explanation = explanation

    def save(self, path: Path) -> None:
        save_picture(self.figure, path)

    def without_heading(self) -> Figure:
        """Cuts off the title and the explanation, for a page that has them as text. The slide must have no chart."""
        self.canvas.set_ylim(top=TOP - 4)
        self.figure.set_figheight((self._height - TOP + 4) / 100)
        return self.figure

    def text(self, x: float, y: float, words: str, size: float = LARGE, va: str = "top", **style: Any) -> None:
        self.canvas.text(x, y, words, size=size * POINTS_PER_PIXEL, va=va, **style)

    def picture(self, pixels: NDArray[Any], x: float, y: float, width: float = 0, height: float = 0) -> None:
        """Draws pixels at their own size by default. A width alone keeps the aspect ratio."""
        width = width or pixels.shape[1]
        height = height or width * len(pixels) / pixels.shape[1]
        sampling = "nearest" if width >= pixels.shape[1] else "antialiased"
        self.canvas.imshow(pixels, extent=(x, x + width, y + height, y), aspect="auto", interpolation=sampling)

    def column_label(self, column: int, x: float, middle: float) -> None:
        self.text(x, middle, f"column {column}", LARGE, rotation=90, va="center", color=FAINT)

    def chart(self, x: float, y: float, width: float, height: float) -> Axes:
        box = (x / self._width, 1 - (y + height) / self._height, width / self._width, height / self._height)
        axes = self.figure.add_axes(box)
        axes.tick_params(labelsize=SMALL * POINTS_PER_PIXEL)
        return axes


def letters_in(width: float, size: float) -> int:
    return max(int(width / (0.58 * size)), 4)


def save_photos(figure: Figure, photos: int, path: Path, on_error: Callable[[AlexNetError], None]) -> None:
    """Saves a figure of a command's first photos. A failure is not raised, so that the results are still printed."""
    try:
        save_picture(figure, path)
        log.info("%s: the first %d photo(s).", path, photos)
    except AlexNetError as error:
        on_error(error)
