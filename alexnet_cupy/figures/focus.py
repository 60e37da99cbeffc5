"""`show focus`: Grad-CAM, laid over the photos."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray
from PIL import Image

from alexnet_cupy.figures.saving import caption
from alexnet_cupy.figures.slide import FAINT, LARGE, MARGIN, SMALL, TOP, WIDTH, Slide, letters_in
from alexnet_cupy.models.geometry import ceil_div

CAPTIONS = 84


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
