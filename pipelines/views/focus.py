"""`show focus`: Grad-CAM, laid over the photos."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray
from PIL import Image

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.figures.drawing import FAINT, LARGE, MARGIN, SMALL, TOP, WIDTH, Slide, caption, letters_in
from alexnet_cupy.files.images import Photo, opened
from alexnet_cupy.inference.probe import Probe
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.models.shapes import Stage
from alexnet_cupy.text import composed, some, storable

CAPTIONS = 84

SHARP_PIXELS = 640
"""A small net's own input would be a blur on a slide."""


@dataclass(frozen=True)
class Look:
    name: str
    photo: NDArray[np.uint8]
    """The crop that the net saw, at any size."""
    heat: NDArray[np.float32]
    class_name: str
    probability: float

    def overlay(self) -> NDArray[np.uint8]:
        """On a grey photo, so that every colour is the heat's."""
        heat = Image.fromarray(self.heat).resize(self.photo.shape[:2], Image.Resampling.BILINEAR)
        colours = np.asarray(colormaps["turbo"](np.asarray(heat), bytes=True))[..., :3]
        return np.asarray(0.5 * self.photo.mean(axis=2, keepdims=True) + 0.5 * colours, np.uint8)


def draw_focus(looks: Sequence[Look], model: str, layer: str, is_asked: bool) -> Slide:
    """Each photo stands beside its overlay. `is_asked` says that the class is the user's choice, not the net's."""
    across = next((across for most, across in ((1, 1), (4, 2), (9, 3)) if len(looks) <= most), 4)
    down, pitch = ceil_div(len(looks), across), (WIDTH - 2 * MARGIN + 24) // across
    side = min((pitch - 28) // 2, 820)
    what = f"'{caption(looks[0].class_name, 30)}'" if is_asked else "its guess"
    slide = Slide(
        f"Where {caption(model, 60)} looks for {what}",
        f"Grad-CAM at {layer}, on the centre crop. Red speaks most for the class, and dark blue not at all.",
        TOP + down * (side + CAPTIONS),
    )
    for place, look in enumerate(looks):
        x, y = MARGIN + place % across * pitch, TOP + place // across * (side + CAPTIONS)
        slide.picture(look.photo, x, y, side)
        slide.picture(look.overlay(), x + side + 4, y, side)
        name = caption(look.class_name, letters_in(2 * side, LARGE) - 8)
        slide.text(x, y + side + 8, f"{name}  {look.probability:.0%}", weight="bold")
        slide.text(x, y + side + 40, caption(look.name, letters_in(2 * side, SMALL)), SMALL, color=FAINT)
        if not look.heat.any():
            slide.text(x + 1.5 * side, y + side / 2, "no place\nspeaks for it", ha="center", va="center", color="white")
    return slide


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
