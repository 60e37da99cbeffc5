"""A titled picture that is laid out in pixels, with letters large enough for a lecture hall."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

WIDTH, MARGIN, TOP = 1920, 30, 130
"""The title and its explanation stand above `TOP`."""
LARGE, SMALL = 24, 19
FAINT = "#555555"
POINTS_PER_PIXEL = 0.72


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
