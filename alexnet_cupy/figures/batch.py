"""`show batch`: photos beside what training makes of them (section 4.1)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.patches import Rectangle
from numpy.typing import NDArray

from alexnet_cupy.batch import Views
from alexnet_cupy.figures.saving import caption
from alexnet_cupy.figures.slide import FAINT, MARGIN, SMALL, TOP, Slide

PHOTOS, SHOWINGS = 3, 6
SIDE, PITCH, ROW = 250, 264, 314


class Showing(NamedTuple):
    epoch: int
    is_past_the_end: bool
    """The run gets that far only if it is given more epochs."""
    view: Views
    pixels: NDArray[np.uint8]


class Augmented(NamedTuple):
    class_name: str
    photo: NDArray[np.uint8]
    showings: Sequence[Showing]


def draw_batch(rows: Sequence[Augmented], model: str) -> Slide:
    size, crop = len(rows[0].photo), len(rows[0].showings[0].pixels)
    is_short = any(showing.is_past_the_end for row in rows for showing in row.showings)
    slide = Slide(
        f"What training shows {caption(model, 60)}",
        f"The first batch's first photos, at {size} pixels, and each {crop}-pixel crop drawn of them. "
        + "The light is added to red, green and blue. " * bool(rows[0].showings[0].view.lighting.any())
        + "The run ends before the epochs in brackets." * is_short,
        TOP + len(rows) * ROW + 8,
    )
    zoom = SIDE / size
    for place, row in enumerate(rows):
        top, side = TOP + place * ROW, crop * zoom
        slide.picture(row.photo, MARGIN, top, SIDE)
        slide.text(MARGIN, top + SIDE + 8, caption(row.class_name, 18), 22, weight="bold")
        for turn, (epoch, is_past_the_end, view, pixels) in enumerate(row.showings):
            x, colour = MARGIN + 40 + (turn + 1) * PITCH, f"C{turn}"
            corner = (MARGIN + view.left[0] * zoom, top + view.top[0] * zoom)
            slide.canvas.add_patch(Rectangle(corner, side, side, linewidth=1.5, fill=False, color=colour))
            slide.picture(pixels, x, top, side)
            slide.canvas.add_patch(Rectangle((x, top), side, side, linewidth=3, fill=False, color=colour))
            when = f"(epoch {epoch})" if is_past_the_end else f"epoch {epoch}"
            slide.text(x, top + side + 10, when + ", mirrored" * bool(view.mirror[0]), SMALL)
            light = " ".join(f"{round(shift):+d}" for shift in view.lighting[0].tolist())
            slide.text(
                x, top + side + 35, f"light {light}" if view.lighting.any() else "same light", SMALL, color=FAINT
            )
    return slide
