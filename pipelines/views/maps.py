"""`show maps`: Figure 2, filled with one photo's feature maps."""

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray
from scipy.special import softmax

from alexnet_cupy.figures.drawing import FAINT, MARGIN, SMALL, TOP, WIDTH, Slide, caption, letters_in, mosaic
from alexnet_cupy.files.preprocessing import Pixels
from alexnet_cupy.inference.classifier import Floats
from alexnet_cupy.inference.metrics import top_predictions
from alexnet_cupy.inference.probe import Probe
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.models.shapes import Stage

PHOTO, BARS, HEIGHT, BETWEEN_COLUMNS = 200, 240, 1080, 56


class Activations:
    """One photo's feature maps in every layer, and the net's top five predictions for it."""

    def __init__(self, probe: Probe, name: str, square: Pixels) -> None:
        self._probe, self._name, self._crop = probe, name, probe.preprocessing.centre_crop(square)
        self._model = caption(probe.header.title, 60)
        self.maps = [maps[0] for maps in probe.maps(square[None], probe.stages)]
        """For each stage, (channels, height, width)."""
        (labels,), (probabilities,) = top_predictions(softmax(self.maps[-1].reshape(1, -1), axis=1), 5)
        self.predictions = [
            (probe.short_names[label], float(p)) for label, p in zip(labels, probabilities, strict=True)
        ]

    def draw_network(self) -> Slide:
        """Draws a few feature maps of every layer, from left to right."""
        *hidden, last = self._probe.stages
        columns, left = self._probe.model.columns, MARGIN + PHOTO + 50
        pitch = min(max((WIDTH - left - BARS - MARGIN) // max(len(hidden), 1), 100), 220)
        bars_left, side, top = left + len(hidden) * pitch, pitch - 12, TOP + 70
        tiles_down = round((HEIGHT - top - MARGIN - (columns - 1) * BETWEEN_COLUMNS) / columns / (side + 4))
        band = tiles_down * (side + 4) - 4
        bottom = top + columns * band + (columns - 1) * BETWEEN_COLUMNS
        middle, tops = (top + bottom) / 2, [top + column * (band + BETWEEN_COLUMNS) for column in range(columns)]
        types = {layer.type.rpartition("_")[2] for layer in self._probe.model.layers}
        repeats = [word for kind, word in (("lrn", "LRN"), ("pool", "pooling")) if kind in types]
        slide = Slide(
            f"{caption(self._name, 40)} on its way through {self._model}",
            "Each layer's most varied maps, each on its own scale"
            + (f"; after {' or '.join(repeats)}, the same ones again." if repeats else ".")
            + " An arrow marks a hidden layer that reads both columns." * (columns == 2),
            bottom + MARGIN,
            max(WIDTH, bars_left + BARS + MARGIN),
        )
        self._draw_photo(slide, middle - PHOTO / 2, PHOTO)
        for column, y in enumerate(tops if columns == 2 else []):
            slide.column_label(column, left - 38, y + band / 2)

        chosen: list[NDArray[np.int64]] = []
        for place, (stage, maps) in enumerate(zip(hidden, self.maps[:-1], strict=True)):
            x, halves, is_signed = left + place * pitch, np.split(maps, columns), maps.min() < 0
            _label_stage(slide, stage, x + side / 2, pitch)
            if stage.has_weights:
                chosen = [_most_varied(half)[:tiles_down] for half in halves]
            for y, half, channels in zip(tops, halves, chosen, strict=True):
                if half[0].size == 1:
                    units = _coloured(half, np.abs(maps).max(), is_signed)
                    slide.picture(mosaic(units, _best_across(len(half), side, band), 0, 255), x, y, side, band)
                else:
                    tiles = _coloured(half[channels], np.abs(half[channels]).max(axis=(1, 2), keepdims=True), is_signed)
                    strip = mosaic(_resized(tiles, side), 1, 4, 255)
                    slide.picture(strip, x, y + (band - len(strip)) // 2)
            if columns == 2 and place and stage.layer.reads_both_columns:
                arrow = {"arrowstyle": "<|-|>", "linewidth": 2.5, "color": "C0", "mutation_scale": 20}
                slide.canvas.annotate("", (x + side / 2, middle - 26), (x + side / 2, middle + 26), arrowprops=arrow)

        _label_stage(slide, last, bars_left + BARS / 2, BARS)
        self._draw_predictions(slide, bars_left + 8, middle - 30 * len(self.predictions), BARS - 8)
        return slide

    def draw_layer(self, layer: str) -> Slide:
        """Draws all the feature maps of one layer. The last layer's units are labelled with their classes."""
        probe, stage = self._probe, self._probe.stage_called(layer)
        maps, is_last = self.maps[probe.stages.index(stage)], stage == probe.stages[-1]
        columns, is_signed = 1 if is_last else probe.model.columns, maps.min() < 0
        left, count = MARGIN + 260 + 110, len(maps) // columns
        width, room = WIDTH - left - MARGIN, (HEIGHT - TOP - MARGIN - 30) // columns
        across = _best_across(count, width, room)
        down = ceil_div(count, across)
        pitch = max(min(width // across, room // down), 1)
        gap, peak = min(pitch // 10, 4), np.percentile(np.abs(maps), 99.5) or np.abs(maps).max()
        what = "units" if maps[0].size == 1 else f"{stage.shape.height}x{stage.shape.width} maps"
        scale = f"blue at -{peak:.3g} to red at {peak:.3g}" if is_signed else f"black at 0 to yellow at {peak:.3g}"
        slide = Slide(
            f"All {len(maps):,} {what} of {stage.name}, for {caption(self._name, 36)}",
            f"In {self._model}, on one scale: from {scale}. A row's number is its first unit's.",
            max(TOP + columns * (down * pitch + 30), TOP + 660),
        )
        self._draw_photo(slide, TOP, 260)
        self._draw_predictions(slide, MARGIN, TOP + 330, 260)
        for column, half in enumerate(np.split(maps, columns)):
            top = TOP + column * (down * pitch + 30)
            slide.picture(mosaic(_resized(_coloured(half, peak, is_signed), pitch - gap), across, gap, 255), left, top)
            for row in range(0, down, ceil_div(30, pitch)):
                first = str(column * count + row * across)
                slide.text(left - 8, top + (row + 0.5) * pitch, first, SMALL, ha="right", va="center", color=FAINT)
            for unit, value in enumerate(half.ravel() if half[0].size == 1 and pitch >= 120 else ()):
                x, y = left + (unit % across + 0.5) * pitch, top + (unit // across + 0.5) * pitch
                name = f"{caption(probe.short_names[unit], letters_in(pitch - 20, SMALL))}\n" if is_last else ""
                slide.text(x, y, f"{name}{value:.2f}", SMALL, "center", ha="center", backgroundcolor="white")
            if columns == 2:
                slide.column_label(column, left - 92, top + down * pitch / 2)
        return slide

    def _draw_photo(self, slide: Slide, top: float, side: int) -> None:
        slide.picture(self._crop, MARGIN, top, side)
        shape = f"{self._probe.preprocessing.view},\n{len(self._crop)}x{len(self._crop)}"
        slide.text(MARGIN + side / 2, top + side + 10, shape, SMALL, ha="center", color=FAINT)

    def _draw_predictions(self, slide: Slide, x: float, top: float, width: float) -> None:
        for rank, (name, probability) in enumerate(self.predictions):
            y = top + 60 * rank
            slide.text(x, y, caption(name, letters_in(width - 44, SMALL)), SMALL)
            slide.text(x + width, y, f"{probability:.0%}", SMALL, ha="right")
            slide.canvas.barh([y + 35] * 2, [width, width * probability], 18, x, color=["#e6e6e6", "C0"])


def _label_stage(slide: Slide, stage: Stage, middle: float, width: float) -> None:
    weight = "bold" if stage.has_weights else "normal"
    slide.text(middle, TOP + 5, caption(stage.name, letters_in(width, 22)), 22, ha="center", weight=weight)
    slide.text(
        middle, TOP + 38, shape := str(stage.shape), min(SMALL, 1.5 * width / len(shape)), ha="center", color=FAINT
    )


def _most_varied(maps: Floats) -> NDArray[np.int64]:
    """Sorts the channels by their variance away from the edge, since some respond to nothing but the padding."""
    inside = maps[:, 1:-1, 1:-1] if min(maps.shape[1:]) > 4 else maps
    return np.argsort(-inside.std(axis=(1, 2)), kind="stable")


def _coloured(maps: Floats, peak: Floats, is_signed: bool) -> Pixels:
    levels = maps / np.where(peak > 0, peak, 1)
    colormap, levels = ("RdBu_r", (levels + 1) / 2) if is_signed else ("inferno", levels)
    return np.asarray(colormaps[colormap](levels, bytes=True))[..., :3]


def _resized(tiles: Pixels, side: int) -> Pixels:
    """Resizes by the nearest neighbour, so that a small map's units stay sharp."""
    y, x = ((2 * np.arange(side) + 1) * length // (2 * side) for length in tiles.shape[1:3])
    return np.asarray(tiles[:, y][:, :, x])


def _best_across(tiles: int, width: float, height: float) -> int:
    """Returns the number of square tiles in a row that makes them largest within the box."""
    return max(range(1, tiles + 1), key=lambda across: min(width / across, height / ceil_div(tiles, across)))
