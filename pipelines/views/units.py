"""`show units`: the patches that excite each unit most, as in Zeiler and Fergus (2014)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from alexnet_cupy.console import ShowProgress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.figures.drawing import FAINT, MARGIN, SMALL, TOP, WIDTH, Slide, caption, letters_in, mosaic
from alexnet_cupy.inference.probe import Probe
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.models.shapes import ReceptiveField, Stage
from alexnet_cupy.pipelines.dataset.split import require_fit
from alexnet_cupy.pipelines.jobs.data import Batches, Images, each_image

PATCHES, GREY = 9, 128
LABEL, BETWEEN_COLUMNS = 28, 24

OF_A_WIDER_LAYER, MAX_UNITS = 32, 512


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


class Leaderboard:
    """For each unit, its strongest responses, the photos' rows, and the places in their maps. A photo counts once."""

    def __init__(self, stage: Stage, units: Sequence[int]) -> None:
        self.stage, self.units = stage, list(units)
        self.responses = np.empty((0, len(units)), np.float32)
        self.rows = self.places = np.empty((0, len(units)), np.int64)

    def enter(self, maps: NDArray[np.float32], rows: Sequence[int]) -> None:
        flat = maps[:, self.units].reshape(len(maps), len(self.units), -1)
        responses = np.concatenate([self.responses, flat.max(axis=2)])
        places = np.concatenate([self.places, flat.argmax(axis=2)])
        owners = np.concatenate([self.rows, np.broadcast_to(np.array(rows)[:, None], flat.shape[:2])])
        best = np.argsort(-responses, axis=0, kind="stable")[:PATCHES]
        self.responses = np.take_along_axis(responses, best, 0)
        self.rows, self.places = np.take_along_axis(owners, best, 0), np.take_along_axis(places, best, 0)


def choose_units(stage: Stage, wish: Sequence[range] = (), all_up_to: int = 96) -> list[int]:
    """Of a wide layer, by default, as many as a slide has room for, evenly spaced."""
    channels = stage.shape.channels
    if not wish:
        count = channels if channels <= all_up_to else OF_A_WIDER_LAYER
        return [place * channels // count for place in range(count)]
    if (last := max(own[-1] for own in wish)) >= channels:
        raise AlexNetError(f"{stage.name} has no unit {last}. Choose from 0 to {channels - 1}.")
    if len(units := set().union(*wish)) > MAX_UNITS:
        raise AlexNetError(f"That is {len(units):,} units, and one picture holds {MAX_UNITS}. Choose fewer.")
    return sorted(units)


def find_favourites(
    probe: Probe, split: Images, boards: Sequence[Leaderboard], show_progress: ShowProgress, every: int = 1
) -> list[Favourites]:
    """Among every photo, or every n-th."""
    require_fit(probe.model, split)
    for rows, squares in (batches := Batches(split, probe.batch_size, show_progress, range(0, len(split), every))):
        for board, maps in zip(boards, probe.maps(squares, [board.stage for board in boards]), strict=True):
            board.enter(maps, rows)
    return [Favourites(probe.title, own.stage, _cut_out(probe, split, own), len(batches.rows)) for own in boards]


def _cut_out(probe: Probe, split: Images, board: Leaderboard) -> list[Unit]:
    stage, units, cut = board.stage, [], {}
    for row, square, _ in each_image(split, np.unique(board.rows).tolist()):
        for rank, unit in np.argwhere(board.rows == row).tolist():
            if board.responses[rank, unit] > 0 or stage.activation != "relu":
                y, x = divmod(board.places[rank, unit], stage.shape.width)
                cut[rank, unit] = _patch(probe.centre(square), stage.field, y, x)
    is_last = stage == probe.stages[-1]
    for unit, number in enumerate(board.units):
        patches = [cut[rank, unit] for rank in range(PATCHES) if (rank, unit) in cut]
        column = None if is_last or probe.model.columns == 1 else 2 * number // stage.shape.channels
        units.append(Unit(probe.short_names[number] if is_last else str(number), column, patches))
    return units


def _patch(crop: NDArray[np.uint8], field: ReceptiveField, y: int, x: int) -> NDArray[np.uint8]:
    """The field, grey where it leaves the crop; or if it is the larger, the crop, grey where it leaves the field."""
    (top, left), size = field.corner(y, x), field.size
    inside = np.s_[max(top, 0) : top + size, max(left, 0) : left + size]
    patch, seen = np.full((min(size, len(crop)),) * 2 + (3,), GREY, np.uint8), crop[inside]
    if size >= len(crop):
        patch[inside] = seen
    else:
        patch[max(-top, 0) :, max(-left, 0) :][: len(seen), : seen.shape[1]] = seen
    return patch
