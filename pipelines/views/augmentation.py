"""`show batch`: photos beside the crops, mirrors and lighting that training draws for them (section 4.1)."""

from itertools import chain, islice

import numpy as np
from matplotlib.patches import Rectangle

from alexnet_cupy.checkpoint.state import Settings
from alexnet_cupy.figures.drawing import FAINT, MARGIN, SMALL, TOP, Slide, caption
from alexnet_cupy.inference.metrics import are_uneven
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.pipelines.dataset.images import Images
from alexnet_cupy.pipelines.feeds.plan import TrainingPlan

PHOTOS, DRAWS = 3, 6
SIDE, PITCH, ROW = 250, 264, 314

MAX_EPOCHS = 50
"""With --balance, a photo of a common class may be drawn only now and then."""


def draw_batch(model: ModelSpec, settings: Settings | None, split: Images, title: str) -> Slide:
    """Uses the random draws of the run with these settings or, without settings, those of `train`'s defaults."""
    recipe, seed = settings or model.training, settings.seed if settings else 0
    labels = split.labels if (settings.balance if settings else are_uneven(split.labels)) else None
    plan = TrainingPlan(model, len(split), recipe.batch_size, seed, *split.colours(), labels)
    rows = list(dict.fromkeys(next(plan.batch_plans()).rows.tolist()))[:PHOTOS]
    draws = [list(islice(plan.showings(row, MAX_EPOCHS), DRAWS)) for row in rows]

    size, crop = model.input.size, model.input.crop
    slide = Slide(
        f"What training shows {caption(title, 60)}",
        f"The first batch's first photos, at {size} pixels, and each {crop}-pixel crop drawn of them. "
        + "The light is added to red, green and blue. " * bool(draws[0][0][1].lighting.any())
        + "The run ends before the epochs in brackets." * any(epoch > recipe.epochs for epoch, _ in chain(*draws)),
        TOP + len(rows) * ROW + 8,
    )
    zoom = SIDE / size
    for place, row in enumerate(rows):
        photo, top, side = split.read(row), TOP + place * ROW, crop * zoom
        slide.picture(photo, MARGIN, top, SIDE)
        slide.text(MARGIN, top + SIDE + 8, caption(split.short_names[split.labels[row]], 18), 22, weight="bold")
        for number, (epoch, view) in enumerate(draws[place]):
            x, colour = MARGIN + 40 + (number + 1) * PITCH, f"C{number}"
            corner = (MARGIN + view.left[0] * zoom, top + view.top[0] * zoom)
            slide.canvas.add_patch(Rectangle(corner, side, side, linewidth=1.5, fill=False, color=colour))
            slide.picture(view.apply(photo[None], crop)[0].round().clip(0, 255).astype(np.uint8), x, top, side)
            slide.canvas.add_patch(Rectangle((x, top), side, side, linewidth=3, fill=False, color=colour))
            when = f"(epoch {epoch})" if epoch > recipe.epochs else f"epoch {epoch}"
            slide.text(x, top + side + 10, when + ", mirrored" * bool(view.mirror[0]), SMALL)
            shifts = " ".join(f"{round(shift):+d}" for shift in view.lighting[0].tolist())
            light = f"light {shifts}" if view.lighting.any() else "same light"
            slide.text(x, top + side + 35, light, SMALL, color=FAINT)
    return slide
