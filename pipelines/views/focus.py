"""`show focus`: Grad-CAM heat maps, laid over the photos."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray
from PIL import Image

from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.figures import MAX_PHOTOS
from alexnet_cupy.figures.drawing import FAINT, LARGE, MARGIN, SMALL, TOP, WIDTH, Slide, caption, letters_in
from alexnet_cupy.files.outputs import is_ours
from alexnet_cupy.files.preprocessing import Pixels
from alexnet_cupy.inference.probe import Probe
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.models.shapes import Stage
from alexnet_cupy.pipelines.dataset.images import Images, OnError
from alexnet_cupy.pipelines.jobs.data import open_images

CAPTIONS = 84
SHARP_PIXELS = 640
"""Photos are drawn at least this large, since a small net's input would be a blur on a slide."""


class GradCam:
    """One photo's heat map, for the target class or else for the net's prediction."""

    def __init__(
        self, probe: Probe, name: str, images: Images, row: int, square: Pixels, stage: Stage, target: int | None = None
    ) -> None:
        usual, zoom = probe.preprocessing, ceil_div(SHARP_PIXELS, probe.model.input.size)
        sharp = replace(usual, size=zoom * usual.size, crop=zoom * usual.crop)
        ((label, self.probability, self.heat),) = probe.grad_cam(square[None], stage, target)
        self.name, self.class_name = name, probe.short_names[label]
        self.photo = sharp.centre_crop(images.read(row, sharp))

    def overlay(self) -> NDArray[np.uint8]:
        """Blends the heat map with a grey copy of the photo, so that all colour comes from the heat map."""
        heat = Image.fromarray(self.heat).resize(self.photo.shape[:2], Image.Resampling.BILINEAR)
        colours = np.asarray(colormaps["turbo"](np.asarray(heat), bytes=True))[..., :3]
        return np.asarray(0.5 * self.photo.mean(axis=2, keepdims=True) + 0.5 * colours, np.uint8)


def explain(probe: Probe, places: Sequence[Path], stage: Stage, target: int | None, on_error: OnError) -> list[GradCam]:
    """Returns the heat maps of as many of the photos as one slide holds."""
    images = open_images(places, probe.preprocessing, on_error)
    paths = list(map(Path, images.paths))
    wanted = (row for row, path in enumerate(paths) if path in places or not is_ours(path))  # as in `show focus .`
    rows = list(islice(wanted, MAX_PHOTOS))
    if next(wanted, None):
        log.info("Only the first %d of %s photos are drawn.", MAX_PHOTOS, f"{len(paths):,}")
    squares = images.each(rows, "Explaining")
    return [GradCam(probe, paths[row].name, images, row, square.pixels, stage, target) for row, square in squares]


def draw_grad_cams(cams: Sequence[GradCam], probe: Probe, layer: str, has_target: bool) -> Slide:
    """Draws each photo beside its overlay."""
    across = next((across for most, across in ((1, 1), (4, 2), (9, 3)) if len(cams) <= most), 4)
    down, pitch = ceil_div(len(cams), across), (WIDTH - 2 * MARGIN + 24) // across
    side = min((pitch - 28) // 2, 820)
    what = f"'{caption(cams[0].class_name, 30)}'" if has_target else "its prediction"
    slide = Slide(
        f"Where {caption(probe.header.title, 60)} looks for {what}",
        f"Grad-CAM at {layer}, on {probe.preprocessing.view}. "
        "Red is the strongest evidence for the class, and dark blue is none.",
        TOP + down * (side + CAPTIONS),
    )
    for place, cam in enumerate(cams):
        x, y = MARGIN + place % across * pitch, TOP + place // across * (side + CAPTIONS)
        slide.picture(cam.photo, x, y, side)
        slide.picture(cam.overlay(), x + side + 4, y, side)
        name = caption(cam.class_name, letters_in(2 * side, LARGE) - 8)
        slide.text(x, y + side + 8, f"{name}  {cam.probability:.0%}", weight="bold")
        slide.text(x, y + side + 40, caption(cam.name, letters_in(2 * side, SMALL)), SMALL, color=FAINT)
        if not cam.heat.any():
            slide.text(x + 1.5 * side, y + side / 2, "no evidence\nfor it", ha="center", va="center", color="white")
    return slide


def choose_stage(probe: Probe, name: str | None) -> Stage:
    """The default is the last convolution, which knows most about the class and still something about the position."""
    if not probe.convolutions:
        raise AlexNetError(f"{probe.model.name} has no maps, which Grad-CAM needs. Choose another model.")
    stage = probe.convolutions[-1] if name is None else probe.stage_called(name)
    if not stage.has_maps:
        choices = ", ".join(other.name for other in probe.stages if other.has_maps)
        raise AlexNetError(f"{name} has no maps, which Grad-CAM needs. Choose from: {choices}.")
    return stage
