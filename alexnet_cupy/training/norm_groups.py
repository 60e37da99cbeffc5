"""Batch sizes that do not suit batch normalisation's groups of images."""

import logging
from collections.abc import Collection

from alexnet_cupy.backends.team import Team
from alexnet_cupy.checkpoint.state import Settings
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.models.geometry import round_up
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.models.shapes import shape_layers

log = logging.getLogger(__name__)


def require_sound_groups(model: ModelSpec, settings: Settings, frozen: Collection[str]) -> None:
    """After a dense layer, a group has only one value of a channel for each image."""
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
            "%s will sometimes normalise a group of only two images, whose gradient can be many times too large. "
            "Change --batch-size, or the model's batch_norm_group, so that no group is left with two.",
            name,
        )


def warn_of_idle_replicas(model: ModelSpec, batch_size: int, team: Team) -> None:
    group = model.images_together
    if group > 1 and len(team.places(batch_size, group)) * (team.size - 1) >= batch_size:
        log.warning(
            "Batch normalisation keeps groups of %d images together, which leaves a replica with none. "
            "Raise --batch-size to %d, or lower the model's batch_norm_group.",
            group,
            round_up(batch_size, group * team.size),
        )
