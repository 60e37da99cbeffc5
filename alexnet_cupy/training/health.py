"""Notices when training goes wrong: a loss that explodes or never falls, or a batch that suits no batch norm."""

from collections import deque
from collections.abc import Collection
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.process_group import ProcessGroup
from alexnet_cupy.batch import Scores
from alexnet_cupy.checkpoint.state import Settings
from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.models.geometry import round_up
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.models.shapes import shape_layers
from alexnet_cupy.system import quote

RECENT_STEPS = 100
FEW_IMAGES = 32
"""Among fewer images than this, one confident mistake could look like divergence."""
MAX_WEIGHTS_PER_PHOTO = 10_000
"""With more, a net that starts from random weights learns little. The paper has 50."""


class DivergenceError(AlexNetError):
    """Its message gives only the symptom. The trainer adds the remedy."""


class LossMonitor:
    def __init__(self, labels: NDArray[np.int32], smoothing: float = 0, run: Path | None = None) -> None:
        """`labels` has each class as often as training shows it."""
        counts = np.bincount(labels)
        shares = counts[counts > 0] / len(labels)
        shares = (1 - smoothing) * shares + smoothing / len(shares)
        # The loss of a network that ignores the image: ln(classes), if they are balanced.
        self._chance = float(-(shares * np.log(shares)).sum())
        # A healthy AlexNet also stays there for a while, and for longer with more classes.
        self._grace_steps = 2 * RECENT_STEPS + 2 * len(shares)
        self._recent: deque[float] = deque(maxlen=RECENT_STEPS)
        self._has_warned = False
        self._weights = f" --weights {quote(str(run))}" if run and run != Path("run") else ""

    @property
    def smoothed(self) -> float:
        return fmean(list(self._recent)[-20:])

    def has_diverged(self, scores: Scores, first_loss: float) -> bool:
        """Whether the loss is not finite, or far above both chance and the first loss. Weights seldom recover."""
        return not scores.loss / max(scores.images, FEW_IMAGES) < 10 * (max(self._chance, first_loss) + 1)

    def add(self, step: int, loss: float) -> None:
        """Records a step's loss, and warns once if it stays at chance."""
        self._recent.append(loss)
        is_due = step >= self._grace_steps and len(self._recent) == RECENT_STEPS and not self._has_warned
        if is_due and fmean(self._recent) > 0.99 * self._chance:
            self._has_warned = True
            log.warning(
                f"After {step:,} steps the loss is {fmean(self._recent):.2f}, no better than guessing "
                f"({self._chance:.2f}). Run `alexnet-cupy show health{self._weights}`. If layers are dead, try a tenth "
                "of --lr in a new --run; if the updates are tiny, ten times. Or the weights start too small, as "
                "alexnet-paper's do, or the labels are wrong."
            )


def require_sound_groups(model: ModelSpec, settings: Settings, frozen: Collection[str]) -> None:
    """Refuses batch norm groups of one image after a dense layer, where an image gives one value per channel."""
    norms = [layer for layer in shape_layers(model, classes=1) if layer.spec.type == "batch_norm"]
    name = next((layer.name for layer in norms if layer.window.positions == 1 and layer.name not in frozen), None)
    if name is None:
        return
    group = model.images_together
    in_first, in_last = (settings.images_at(step) % group or group for step in (0, settings.steps_per_epoch - 1))
    if in_first == 1:
        raise AlexNetError(
            f"{name} would normalise one image of every batch by itself, which always gives 0. Make --batch-size a "
            f"multiple of the model's batch_norm_group, which is {group} and must be more than 1."
        )
    if 2 in (in_first, in_last):
        log.warning(
            f"{name} will sometimes normalise a group of only two images, whose gradient can be many times too large. "
            "Change --batch-size, or the model's batch_norm_group, so that no group is left with two."
        )


def warn_of_too_few_photos(model: ModelSpec, classes: int, photos: int) -> None:
    if (weights := sum(layer.parameters for layer in shape_layers(model, classes))) > MAX_WEIGHTS_PER_PHOTO * photos:
        log.warning(
            f"{photos:,} photos are too few to teach {weights:,} random weights much. `alexnet-cupy adapt`, with this "
            "--data and another --run, builds on a net that knows ImageNet, and needs only thirty of each class."
        )


def warn_of_idle_replicas(model: ModelSpec, batch_size: int, world: ProcessGroup) -> None:
    group = model.images_together
    if group > 1 and len(world.places(batch_size, group)) * (world.size - 1) >= batch_size:
        log.warning(
            f"Batch normalisation keeps groups of {group} images together, which leaves a replica with none. "
            f"Raise --batch-size to {round_up(batch_size, group * world.size)}, or lower the model's batch_norm_group."
        )
