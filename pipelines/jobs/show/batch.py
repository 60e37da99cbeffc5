"""`show batch`: training's own plan and its own augmentation, without the mean being subtracted."""

from itertools import islice

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.cpu.inputs import augment
from alexnet_cupy.batch import Views
from alexnet_cupy.checkpoint.state import Settings
from alexnet_cupy.figures.batch import PHOTOS, SHOWINGS, Augmented, Showing
from alexnet_cupy.inference.class_balance import are_uneven
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.pipelines.feeds.plan import TrainingPlan
from alexnet_cupy.pipelines.prepared.split import Split, require_fit

MAX_EPOCHS = 50
"""With --balance, a photo of a common class may be drawn only now and then."""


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


def _as_shown(photo: NDArray[np.uint8], view: Views, crop: int) -> NDArray[np.uint8]:
    place, pixels = np.stack([[0], view.top, view.left, view.mirror], axis=1), np.empty((1, crop, crop, 3), np.float32)
    augment(photo[None], place, view.lighting, np.zeros(photo.shape, np.float32), (1, 1, 1), 1, pixels)
    return np.asarray(pixels[0].round().clip(0, 255), np.uint8)
