"""`show units`: the image patches that activate each unit most, as in Zeiler and Fergus (2014)."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
from PIL import Image

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.figures.drawing import FAINT, MARGIN, SMALL, TOP, WIDTH, Slide, caption, letters_in, mosaic
from alexnet_cupy.files.preprocessing import Pixels
from alexnet_cupy.inference.classifier import Floats
from alexnet_cupy.inference.probe import Probe
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.models.shapes import ReceptiveField, Stage
from alexnet_cupy.pipelines.dataset.images import Batches, Images

PATCHES, GREY = 9, 128
FRAME = 150  # a white patch would vanish on the white slide
LABEL, BETWEEN_COLUMNS = 28, 24
UNITS_OF_A_WIDE_LAYER, MAX_UNITS = 32, 512


def choose_units(stage: Stage, requested: Sequence[range] = (), all_up_to: int = 96) -> list[int]:
    """Returns the requested units. The default is all of them or, in a wide layer, a few evenly spaced ones."""
    channels = stage.shape.channels
    if not requested:
        count = channels if channels <= all_up_to else UNITS_OF_A_WIDE_LAYER
        return [place * channels // count for place in range(count)]
    if (last := max(span[-1] for span in requested)) >= channels:
        raise AlexNetError(f"{stage.name} has no unit {last}. Choose from 0 to {channels - 1}.")
    if len(units := set().union(*requested)) > MAX_UNITS:
        raise AlexNetError(f"That is {len(units):,} units, and one picture holds {MAX_UNITS}. Choose fewer.")
    return sorted(units)


class TopPatches:
    """Keeps each unit's nine strongest activations, with their photos and positions. A photo counts once for a unit."""

    def __init__(self, probe: Probe, images: Images, stage: Stage, units: Sequence[int]) -> None:
        self._probe, self._images, self.stage, self.units = probe, images, stage, list(units)
        self.activations = np.empty((0, len(units)), np.float32)
        self.rows = self.positions = np.empty((0, len(units)), np.int64)
        self.photos = 0

    def update(self, maps: Floats, rows: Sequence[int]) -> None:
        flat = maps[:, self.units].reshape(len(maps), len(self.units), -1)
        activations = np.concatenate([self.activations, flat.max(axis=2)])
        positions = np.concatenate([self.positions, flat.argmax(axis=2)])
        all_rows = np.concatenate([self.rows, np.broadcast_to(np.array(rows)[:, None], flat.shape[:2])])
        best = np.argsort(-activations, axis=0, kind="stable")[:PATCHES]
        self.activations = np.take_along_axis(activations, best, 0)
        self.rows, self.positions = np.take_along_axis(all_rows, best, 0), np.take_along_axis(positions, best, 0)
        self.photos += len(rows)

    def patches(self) -> list[list[Pixels]]:
        """Returns each unit's patches, the strongest first. A ReLU that few photos activate has fewer than nine."""
        stage, cut = self.stage, {}
        for row, square in self._images.each(np.unique(self.rows).tolist(), "Cutting patches"):
            for rank, unit in np.argwhere(self.rows == row).tolist():
                if self.activations[rank, unit] > 0 or stage.activation != "relu":
                    y, x = divmod(self.positions[rank, unit], stage.shape.width)
                    cut[rank, unit] = _patch(self._probe.preprocessing.centre_crop(square.pixels), stage.field, y, x)
        return [[cut[rank, unit] for rank in range(PATCHES) if (rank, unit) in cut] for unit in range(len(self.units))]

    def describe(self) -> str:
        shown, channels = len(self.units), self.stage.shape.channels
        which = f"the {channels}" if shown == channels else f"{shown} of the {channels:,}"
        return f"{which} units of {self.stage.name}"

    def draw(self) -> Slide:
        probe, stage, patches = self._probe, self.stage, dict(zip(self.units, self.patches(), strict=True))
        is_last = stage == probe.stages[-1]
        count = 1 if is_last else probe.model.columns
        by_column = groupby(self.units, lambda unit: count * unit // stage.shape.channels)
        columns, left = {column: list(units) for column, units in by_column}, MARGIN + 40 * (count == 2)
        across = next((across for most, across in ((10, 5), (32, 8), (48, 12)) if len(self.units) <= most), 16)
        pitch = (WIDTH - MARGIN - left + 8) // across
        side = (pitch - 8 - 4) // 3
        heights = [ceil_div(len(units), across) * (pitch + LABEL) for units in columns.values()]

        field = f"Its receptive field is {stage.field.size} pixels wide; grey is outside that or the crop."
        has_blanks = any(0 < len(found) < PATCHES for found in patches.values())
        slide = Slide(
            f"What activates {self.describe()} in {caption(probe.header.title, 60)}",
            f"A unit's strongest position in each of its top nine photos, out of {self.photos:,}. "
            + ("It sees the whole crop." if stage.is_dense else field)
            + " A blank means that no further photo activates it." * has_blanks,
            TOP + sum(heights) + (len(columns) - 1) * BETWEEN_COLUMNS + MARGIN // 2,
        )
        top = TOP
        for (column, units), height in zip(columns.items(), heights, strict=True):
            if count == 2:
                slide.column_label(column, MARGIN, top + height / 2)
            for place, unit in enumerate(units):
                x, y = left + place % across * pitch, top + place // across * (pitch + LABEL)
                name = probe.short_names[unit] if is_last else str(unit)
                slide.text(x, y + 4, caption(name, letters_in(pitch, SMALL)), SMALL)
                slide.picture(_block(patches[unit], side), x, y + LABEL)
                if not patches[unit]:
                    middle = x + pitch / 2 - 4, y + LABEL + pitch / 2
                    slide.text(*middle, "never\nfires", ha="center", va="center", color=FAINT)
            top += height + BETWEEN_COLUMNS
        return slide


def find_top_patches(probe: Probe, images: Images, units: dict[Stage, list[int]], every: int = 1) -> list[TopPatches]:
    """Searches every n-th photo for these units of each stage, in one pass."""
    layers = [TopPatches(probe, images, stage, chosen) for stage, chosen in units.items()]
    for rows, squares in Batches(images, probe.batch_size, "Extracting features", range(0, len(images), every)):
        for layer, maps in zip(layers, probe.maps(squares, list(units)), strict=True):
            layer.update(maps, rows)
    return layers


def _patch(crop: Pixels, field: ReceptiveField, y: int, x: int) -> Pixels:
    """Cuts out a receptive field, grey outside the crop. If the field is larger, returns the crop, grey outside it."""
    (top, left), size = field.corner(y, x), field.size
    inside = np.s_[max(top, 0) : top + size, max(left, 0) : left + size]
    patch, visible = np.full((min(size, len(crop)),) * 2 + (3,), GREY, np.uint8), crop[inside]
    if size >= len(crop):
        patch[inside] = visible
    else:
        patch[max(-top, 0) :, max(-left, 0) :][: len(visible), : visible.shape[1]] = visible
    return patch


def _block(patches: Sequence[Pixels], side: int) -> Pixels:
    tiles = np.full((PATCHES, side, side, 3), 240, np.uint8)
    for tile, patch in zip(tiles, patches, strict=False):
        sampling = Image.Resampling.NEAREST if 3 * len(patch) <= side else Image.Resampling.LANCZOS
        tile[...] = np.asarray(Image.fromarray(patch).resize((side, side), sampling))
    return np.pad(mosaic(tiles, 3, 1, FRAME), ((1, 1), (1, 1), (0, 0)), constant_values=FRAME)
