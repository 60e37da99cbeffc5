"""`show batch`: photos beside the crops, mirrors and lighting that training draws for them (section 4.1)."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from matplotlib.patches import Rectangle
from numpy.typing import NDArray

from alexnet_cupy.backends.cpu.augment import augment
from alexnet_cupy.batch import Augmentations
from alexnet_cupy.checkpoint.state import Settings
from alexnet_cupy.figures.drawing import FAINT, MARGIN, SMALL, TOP, Slide, caption
from alexnet_cupy.inference.metrics import are_uneven
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.pipelines.dataset.split import Split, require_fit
from alexnet_cupy.pipelines.feeds.plan import TrainingPlan

PHOTOS, SHOWINGS = 3, 6
SIDE, PITCH, ROW = 250, 264, 314

MAX_EPOCHS = 50
"""With --balance, a photo of a common class may be drawn only now and then."""


class Showing(NamedTuple):
    epoch: int
    is_past_the_end: bool
    """The run gets that far only if it is given more epochs."""
    view: Augmentations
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


def first_photos(model: ModelSpec, settings: Settings | None, split: Split) -> list[Augmented]:
    """As the run with these settings draws them; without any, as `train` does by default."""
    require_fit(model, split)
    recipe, seed = settings or model.training, settings.seed if settings else 0
    labels = split.labels if (settings.balance if settings else are_uneven(split.labels)) else None
    plan = TrainingPlan(model, len(split), recipe.batch_size, seed, split.eigenvalues, split.eigenvectors, labels)
    photos = []
    for row in list(dict.fromkeys(next(plan.draws()).rows.tolist()))[:PHOTOS]:
        photo, drawn = split.image(row), islice(plan.showings(row, MAX_EPOCHS), SHOWINGS)
        showings = [
            Showing(epoch, epoch > recipe.epochs, view, _as_shown(photo, view, model.input.crop))
            for epoch, view in drawn
        ]
        photos.append(Augmented(split.short_names[split.labels[row]], photo, showings))
    return photos


def _as_shown(photo: NDArray[np.uint8], view: Augmentations, crop: int) -> NDArray[np.uint8]:
    place, pixels = np.stack([[0], view.top, view.left, view.mirror], axis=1), np.empty((1, crop, crop, 3), np.float32)
    augment(photo[None], place, view.lighting, np.zeros(photo.shape, np.float32), (1, 1, 1), 1, pixels)
    return np.asarray(pixels[0].round().clip(0, 255), np.uint8)
