"""`show maps`: Figure 2, filled with one photo's feature maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray
from scipy.special import softmax

from alexnet_cupy.figures.drawing import (
    FAINT,
    MARGIN,
    SMALL,
    TOP,
    WIDTH,
    Slide,
    best_across,
    caption,
    letters_in,
    mosaic,
    resized,
)
from alexnet_cupy.inference.metrics import top_predictions
from alexnet_cupy.inference.probe import Probe
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.models.shapes import Stage

PHOTO, BARS, HEIGHT, BETWEEN_COLUMNS = 200, 240, 1080, 56
_SHORT_NAMES = {"lrn": "LRN", "max_pool": "pool", "average_pool": "average"}


class Seen(NamedTuple):
    stage: Stage
    maps: NDArray[np.float32]
    """(channels, height, width)."""


@dataclass(frozen=True)
class Journey:
    name: str
    model: str
    columns: int
    crop: NDArray[np.uint8]
    stages: Sequence[Seen]
    predictions: Sequence[tuple[str, float]]
    class_names: Sequence[str] = ()
    """Where the one stage is the last layer, whose units they are."""


def draw_journey(journey: Journey) -> Slide:
    *hidden, last = journey.stages
    columns, left = journey.columns, MARGIN + PHOTO + 50
    pitch = min(max((WIDTH - left - BARS - MARGIN) // max(len(hidden), 1), 100), 220)
    bars_left, side, top = left + len(hidden) * pitch, pitch - 12, TOP + 70
    tiles_down = round((HEIGHT - top - MARGIN - (columns - 1) * BETWEEN_COLUMNS) / columns / (side + 4))
    band = tiles_down * (side + 4) - 4
    bottom = top + columns * band + (columns - 1) * BETWEEN_COLUMNS
    middle, tops = (top + bottom) / 2, [top + column * (band + BETWEEN_COLUMNS) for column in range(columns)]
    slide = Slide(
        f"{caption(journey.name, 40)} on its way through {caption(journey.model, 60)}",
        "Each layer's most varied maps, each on its own scale; LRN and pooling show the same ones again."
        + " An arrow marks a hidden layer that reads both columns." * (columns == 2),
        bottom + MARGIN,
        max(WIDTH, bars_left + BARS + MARGIN),
    )
    _show_photo(slide, journey, middle - PHOTO / 2, PHOTO)
    for column, y in enumerate(tops if columns == 2 else []):
        slide.column_label(column, left - 38, y + band / 2)

    chosen: list[NDArray[np.int64]] = []
    for place, (stage, maps) in enumerate(hidden):
        x, halves = left + place * pitch, np.split(maps, columns)
        _name_stage(slide, stage, x + side / 2, pitch)
        if stage.has_weights:
            chosen = [_most_varied(half)[:tiles_down] for half in halves]
        for y, half, own in zip(tops, halves, chosen, strict=True):
            if half[0].size == 1:
                units = _shade(half, np.abs(maps).max(), maps.min() < 0)
                slide.picture(mosaic(units, best_across(len(half), side, band), 0, 255), x, y, side, band)
            else:
                tiles = _shade(half[own], np.abs(half[own]).max(axis=(1, 2), keepdims=True), maps.min() < 0)
                slide.picture(strip := mosaic(resized(tiles, side), 1, 4, 255), x, y + (band - len(strip)) // 2)
        if columns == 2 and place and stage.layer.reads_both_columns:
            arrow = {"arrowstyle": "<|-|>", "linewidth": 2.5, "color": "C0", "mutation_scale": 20}
            slide.canvas.annotate("", (x + side / 2, middle - 26), (x + side / 2, middle + 26), arrowprops=arrow)

    _name_stage(slide, last.stage, bars_left + BARS / 2, BARS)
    _show_guesses(slide, journey.predictions, bars_left + 8, middle - 30 * len(journey.predictions), BARS - 8)
    return slide


def draw_layer(journey: Journey) -> Slide:
    """All the maps of its one stage."""
    ((stage, maps),) = journey.stages
    columns = 1 if journey.class_names else journey.columns
    left, count = MARGIN + 260 + 110, len(maps) // columns
    width, room = WIDTH - left - MARGIN, (HEIGHT - TOP - MARGIN - 30) // columns
    across = best_across(count, width, room)
    down = ceil_div(count, across)
    pitch = max(min(width // across, room // down), 1)
    gap, peak = min(pitch // 10, 4), np.percentile(np.abs(maps), 99.5) or np.abs(maps).max()
    what = "units" if maps[0].size == 1 else f"{stage.shape.height}x{stage.shape.width} maps"
    scale = f"blue at -{peak:.3g} to red at {peak:.3g}" if maps.min() < 0 else f"black at 0 to yellow at {peak:.3g}"
    slide = Slide(
        f"All {len(maps):,} {what} of {stage.name}, for {caption(journey.name, 36)}",
        f"In {caption(journey.model, 60)}, on one scale: from {scale}. A row's number is its first unit's.",
        max(TOP + columns * (down * pitch + 30), TOP + 660),
    )
    _show_photo(slide, journey, TOP, 260)
    _show_guesses(slide, journey.predictions, MARGIN, TOP + 330, 260)
    for column, half in enumerate(np.split(maps, columns)):
        top = TOP + column * (down * pitch + 30)
        slide.picture(mosaic(resized(_shade(half, peak, maps.min() < 0), pitch - gap), across, gap, 255), left, top)
        for row in range(0, down, ceil_div(30, pitch)):
            first = str(column * count + row * across)
            slide.text(left - 8, top + (row + 0.5) * pitch, first, SMALL, ha="right", va="center", color=FAINT)
        for place, value in enumerate(half.ravel() if half[0].size == 1 and pitch >= 120 else ()):
            x, y = left + (place % across + 0.5) * pitch, top + (place // across + 0.5) * pitch
            name = (
                f"{caption(journey.class_names[place], letters_in(pitch - 20, SMALL))}\n" if journey.class_names else ""
            )
            slide.text(x, y, f"{name}{value:.2f}", SMALL, "center", ha="center", backgroundcolor="white")
        if columns == 2:
            slide.column_label(column, left - 92, top + down * pitch / 2)
    return slide


def _most_varied(maps: NDArray[np.float32]) -> NDArray[np.int64]:
    """Away from the edge, since some units answer to nothing but the padding."""
    inside = maps[:, 1:-1, 1:-1] if min(maps.shape[1:]) > 4 else maps
    return np.argsort(-inside.std(axis=(1, 2)), kind="stable")


def _shade(maps: NDArray[np.float32], peak: NDArray[np.float32], is_signed: bool) -> NDArray[np.uint8]:
    levels = maps / np.where(peak > 0, peak, 1)
    colours = (
        colormaps["RdBu_r"]((levels + 1) / 2, bytes=True) if is_signed else colormaps["inferno"](levels, bytes=True)
    )
    return np.asarray(colours)[..., :3]


def _name_stage(slide: Slide, stage: Stage, middle: float, width: float) -> None:
    name = _SHORT_NAMES.get(stage.layer.spec.type, stage.name)
    weight = "bold" if stage.has_weights else "normal"
    slide.text(middle, TOP + 5, caption(name, letters_in(width, 22)), 22, ha="center", weight=weight)
    slide.text(middle, TOP + 38, str(stage.shape), 16, ha="center", color=FAINT)


def _show_photo(slide: Slide, journey: Journey, top: float, side: int) -> None:
    slide.picture(journey.crop, MARGIN, top, side)
    shape = f"the centre crop, {len(journey.crop)}x{len(journey.crop)}"
    slide.text(MARGIN + side / 2, top + side + 10, shape, 16, ha="center", color=FAINT)


def _show_guesses(slide: Slide, predictions: Sequence[tuple[str, float]], x: float, top: float, width: float) -> None:
    for rank, (name, probability) in enumerate(predictions):
        y = top + 60 * rank
        slide.text(x, y, caption(name, letters_in(width - 44, SMALL)), SMALL)
        slide.text(x + width, y, f"{probability:.0%}", SMALL, ha="right")
        slide.canvas.barh([y + 35] * 2, [width, width * probability], 18, x, color=["#e6e6e6", "C0"])


def follow(probe: Probe, name: str, square: NDArray[np.uint8], layer: str | None = None) -> Journey:
    stages = probe.stages if layer is None else [probe.stage_called(layer)]
    *maps, logits = probe.maps(square[None], [*stages, probe.stages[-1]])
    (labels,), (probabilities,) = top_predictions(softmax(logits.reshape(1, -1), axis=1), 5)
    predictions = [(probe.short_names[label], float(share)) for label, share in zip(labels, probabilities, strict=True)]
    seen = [Seen(stage, own[0]) for stage, own in zip(stages, maps, strict=True)]
    class_names = probe.short_names if stages == probe.stages[-1:] else []
    return Journey(name, probe.title, probe.model.columns, probe.centre(square), seen, predictions, class_names)
