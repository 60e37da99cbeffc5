"""`show focus`: which class to explain, at which layer, for which photos."""

from collections.abc import Sequence
from difflib import get_close_matches

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.figures.focus import Look
from alexnet_cupy.files.images import Photo, opened
from alexnet_cupy.files.text import composed, some, storable
from alexnet_cupy.inference.probe import Probe
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.models.stages import Stage

SHARP_PIXELS = 640
"""A small net's own input would be a blur on a slide."""


def look_at(probe: Probe, name: str, photo: Photo, stage: Stage, label: int | None) -> Look:
    with opened(photo) as read:
        square, sharp = probe.square(read), probe.square(read, enlarged=ceil_div(SHARP_PIXELS, probe.model.input.size))
    (focus,) = probe.focus(square[None], stage, label)
    return Look(name, probe.centre(sharp), focus.heat, probe.short_names[focus.label], focus.probability)


def focus_stage(probe: Probe, name: str | None) -> Stage:
    """By default the last convolution, which knows most about the class and still something about the place."""
    if not probe.convolutions:
        raise AlexNetError(f"{probe.model.name} has no maps, so it has no place to look at. Choose another model.")
    stage = probe.convolutions[-1] if name is None else probe.stage_called(name)
    if stage not in probe.convolutions:
        choices = ", ".join(own.name for own in probe.convolutions)
        raise AlexNetError(f"{name} has no maps, so it has no place to look at. Choose from: {choices}.")
    return stage


def find_class(wish: str, keys: Sequence[str], names: Sequence[str]) -> int:
    """By its key, its name or one of its synonyms, in any case."""
    if storable(wish) in keys:
        return keys.index(storable(wish))
    spellings = [{_plain(own) for own in (key, name, *name.split(", "))} for key, name in zip(keys, names, strict=True)]
    labels = [label for label, own in enumerate(spellings) if _plain(wish) in own]
    if len(labels) > 1:
        choices = some(f"{keys[label]} ({names[label]})" for label in labels)
        raise AlexNetError(f"Several classes are called '{wish}'. Give one's key: {choices}.")
    if not labels:
        known = sorted(set().union(*spellings))
        near = [own for own in known if _plain(wish) in own.split()] or get_close_matches(_plain(wish), known)
        remedy = f"The nearest are: {some(near)}" if near else f"It has: {some(names, 10)}"
        raise AlexNetError(f"The net has no class '{wish}'. {remedy}.")
    return labels[0]


def _plain(name: str) -> str:
    return composed(storable(name)).casefold()
