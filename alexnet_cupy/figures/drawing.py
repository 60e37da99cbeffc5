"""What all pictures share: fonts, captions, mosaics, the layout of a slide, and saving."""

import logging
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text
from numpy.typing import NDArray
from PIL import ExifTags, Image

from alexnet_cupy.files.atomic import replacing
from alexnet_cupy.files.locking import FolderLock
from alexnet_cupy.files.outputs import SIGNATURE
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

WIDTH, MARGIN, TOP = 1920, 30, 130
"""The title and its explanation stand above `TOP`."""
LARGE, SMALL = 24, 19
FAINT = "#555555"
POINTS_PER_PIXEL = 0.72


def find_letters(figure: Figure) -> bool:
    """Give each text the installed fonts that it needs. False if none has some letter, which becomes its number."""
    found_all = True
    for text in figure.findobj(Text):
        if (words := text.get_text()).isascii():
            continue
        families = list(text.get_fontfamily())
        own = [_letters_of(font_manager.findfont(font_manager.FontProperties(family=[name]))) for name in families]
        for letter in dict.fromkeys(words.replace("\n", "")):
            if not any(ord(letter) in letters for letters in own):
                if family := _family_with(letter):
                    families += [family] * (family not in families)
                    text.set_fontweight("normal")  # it may have no bold
                else:
                    words = words.replace(letter, letter.encode("unicode_escape").decode())
                    found_all = False
        text.set(text=words, fontfamily=families)
    return found_all


@cache
def _family_with(letter: str) -> str | None:
    for path in _installed():
        if ord(letter) in _letters_of(path):
            if all(font.fname != path for font in font_manager.fontManager.ttflist):
                font_manager.fontManager.addfont(path)
            return next(font.name for font in font_manager.fontManager.ttflist if font.fname == path)
    return None


@cache
def _installed() -> list[str]:
    """As they are today, which matplotlib's stored list may not be. Plain sans faces come first."""
    paths = [path for path in font_manager.findSystemFonts() if "lastresort" not in path.lower()]
    return sorted(paths, key=lambda path: ("sans" not in path.lower(), "regular" not in path.lower(), path))


@cache
def _letters_of(path: str) -> frozenset[int]:
    with suppress(OSError, RuntimeError):
        if (font := FT2Font(path)).scalable:  # colour emoji are not
            return frozenset(font.get_charmap())
    return frozenset()


def save_picture(
    picture: "Image.Image | Figure", path: Path, lock: FolderLock | None = None, warn: bool = True
) -> None:
    """In the format that the name's ending asks for."""
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = SIGNATURE
    with replacing(path, lock) as draft:
        if not write_picture(picture, draft, path.suffix.lower(), exif=exif.tobytes()) and warn:
            log.warning("The font lacks some letters in %s, as do all installed ones. Add one, such as Noto.", path)


def write_picture(picture: "Image.Image | Figure", stream: BinaryIO, ending: str, **options: Any) -> bool:
    """The options are Pillow's. False if no font has some letter."""
    if isinstance(picture, Image.Image):
        picture.save(stream, Image.registered_extensions()[ending], **options)
        return True

    has_letters = find_letters(picture)
    picture.savefig(stream, format=ending[1:], pil_kwargs=options)
    return has_letters


def caption(name: str, letters: int) -> str:
    """Safe from matplotlib, which takes what stands between dollar signs for a formula.

    It is shortened in the middle, since names that begin alike differ at the end.
    """
    if len(name := printable(name)) > letters:
        name = f"{name[: letters // 2]}…{name[len(name) - (letters - 1) // 2 :]}"
    return name.replace("$", r"\$")


def mosaic(tiles: NDArray[Any], across: int, gap: int, fill: int = 0) -> NDArray[Any]:
    """(tile, y, x, colour) as one picture, with `fill` between the tiles."""
    across = min(across, len(tiles))
    down = ceil_div(len(tiles), across)
    framed = np.pad(tiles, ((0, down * across - len(tiles)), (0, gap), (0, gap), (0, 0)), constant_values=fill)
    _, height, width, colours = framed.shape
    grid = framed.reshape(down, across, height, width, colours).transpose(0, 2, 1, 3, 4)
    return grid.reshape(down * height, across * width, colours)[: down * height - gap, : across * width - gap]


def resized(tiles: NDArray[Any], side: int) -> NDArray[Any]:
    """Each pixel takes its nearest, so that a small map's units stay sharp."""
    y, x = ((2 * np.arange(side) + 1) * length // (2 * side) for length in tiles.shape[1:3])
    return np.asarray(tiles[:, y][:, :, x])


def best_across(tiles: int, width: float, height: float) -> int:
    """How many squares to put in a row, for them to be largest in that box."""
    return max(range(1, tiles + 1), key=lambda across: min(width / across, height / ceil_div(tiles, across)))


class Slide:
    def __init__(self, title: str, explanation: str, height: float, width: float = WIDTH) -> None:
        """Users' names in any text must have gone through `caption`."""
        self.figure, self._width, self._height = Figure((width / 100, height / 100), dpi=100), width, height
        self.canvas = self.figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0), autoscale_on=False)
        self.canvas.set_axis_off()
        self.text(MARGIN, 24, title, min(38, (width - 2 * MARGIN) / (0.64 * len(title) or 1)), weight="bold")
        self.text(MARGIN, 78, explanation, min(22, (width - 2 * MARGIN) / (0.53 * len(explanation) or 1)), color=FAINT)
        self.explanation = explanation

    def without_heading(self) -> Figure:
        """For a page that gives it as text. The slide must have no chart."""
        self.canvas.set_ylim(top=TOP - 4)
        self.figure.set_figheight((self._height - TOP + 4) / 100)
        return self.figure

    def text(self, x: float, y: float, words: str, size: float = LARGE, va: str = "top", **style: Any) -> None:
        self.canvas.text(x, y, words, size=size * POINTS_PER_PIXEL, va=va, **style)

    def picture(self, pixels: NDArray[Any], x: float, y: float, width: float = 0, height: float = 0) -> None:
        """At its own size, or at a width that keeps its shape, or stretched."""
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
