"""`show units`: what excites each unit most, as in Zeiler and Fergus (2014)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from alexnet_cupy.figures.mosaic import mosaic
from alexnet_cupy.figures.saving import caption
from alexnet_cupy.figures.slide import FAINT, MARGIN, SMALL, TOP, WIDTH, Slide, letters_in
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.models.stages import Stage

PATCHES, GREY = 9, 128
LABEL, BETWEEN_COLUMNS = 28, 24


class Unit(NamedTuple):
    name: str
    column: int | None
    patches: Sequence[NDArray[np.uint8]]
    """The most exciting first. A unit that few photos excite has fewer than nine."""


@dataclass(frozen=True)
class Favourites:
    model: str
    stage: Stage
    units: Sequence[Unit]
    photos: int

    @property
    def which(self) -> str:
        shown, channels = len(self.units), self.stage.shape.channels
        return f"the {channels}" if shown == channels else f"{shown} of the {channels:,}"


def draw_units(favourites: Favourites) -> Slide:
    model, stage, units = favourites.model, favourites.stage, favourites.units
    columns = [(column, list(own)) for column, own in groupby(units, lambda unit: unit.column)]
    left = MARGIN + 40 * (columns[0][0] is not None)
    across = next((across for most, across in ((10, 5), (32, 8), (48, 12)) if len(units) <= most), 16)
    pitch = (WIDTH - MARGIN - left + 8) // across
    side = (pitch - 8 - 2) // 3
    heights = [ceil_div(len(own), across) * (pitch + LABEL) for _, own in columns]

    field = f"Its receptive field is {stage.field.size} pixels wide; grey is outside that or the crop."
    slide = Slide(
        f"What excites {favourites.which} units of {stage.name} in {caption(model, 60)}",
        f"A unit's strongest place in each of its nine best photos, out of {favourites.photos:,}. "
        + ("It sees the whole crop." if stage.is_dense else field)
        + " A blank means that no further photo excites it." * any(0 < len(unit.patches) < PATCHES for unit in units),
        TOP + sum(heights) + (len(columns) - 1) * BETWEEN_COLUMNS + MARGIN // 2,
    )
    top = TOP
    for (column, own), height in zip(columns, heights, strict=True):
        if column is not None:
            slide.column_label(column, MARGIN, top + height / 2)
        for place, unit in enumerate(own):
            x, y = left + place % across * pitch, top + place // across * (pitch + LABEL)
            slide.text(x, y + 4, caption(unit.name, letters_in(pitch, SMALL)), SMALL)
            slide.picture(_block(unit.patches, side), x, y + LABEL)
            if not unit.patches:
                slide.text(
                    x + pitch / 2 - 4, y + LABEL + pitch / 2, "never\nfires", ha="center", va="center", color=FAINT
                )
        top += height + BETWEEN_COLUMNS
    return slide


def _block(patches: Sequence[NDArray[np.uint8]], side: int) -> NDArray[np.uint8]:
    tiles = np.full((PATCHES, side, side, 3), 240, np.uint8)
    for tile, patch in zip(tiles, patches, strict=False):
        sampling = Image.Resampling.NEAREST if 3 * len(patch) <= side else Image.Resampling.LANCZOS
        tile[...] = np.asarray(Image.fromarray(patch).resize((side, side), sampling))
    return mosaic(tiles, 3, 1, 255)
