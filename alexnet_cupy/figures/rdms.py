"""Each layer's dissimilarity matrix, side by side."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import PurePath

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray

from alexnet_cupy.figures.drawing import FAINT, MARGIN, SMALL, TOP, WIDTH, Slide, caption
from alexnet_cupy.models.geometry import ceil_div

LABELS, GAP, HEADING, LARGEST = 200, 24, 36, 800
LINE = 17


def draw_rdms(rdms: Mapping[str, NDArray[np.float32]], files: Sequence[str], title: str) -> Slide:
    """Each matrix has its own scale. It leaves out the diagonal and the extremes, which would take most colours."""
    across = min(len(rdms), 5 if len(rdms) > 12 else 4)
    side = min((WIDTH - 2 * MARGIN - LABELS + GAP) // across - GAP, LARGEST)
    slide = Slide(
        title,
        "One less the Pearson correlation of two images' activations. Dark blue is alike, and yellow is unlike. "
        "Each scale spans the middle 96% of the pairs.",
        TOP + ceil_div(len(rdms), across) * (HEADING + side + GAP),
    )
    for place, (name, rdm) in enumerate(rdms.items()):
        x, y = MARGIN + LABELS + place % across * (side + GAP), TOP + place // across * (HEADING + side + GAP) + HEADING
        pairs = rdm[np.isfinite(rdm) & ~np.eye(len(rdm), dtype=np.bool_)]
        low, high = np.percentile(pairs, [2, 98]) if pairs.size else (0, 0)
        low = 0 if low == high else low  # or a single pair would be drawn as alike
        scale = f"{low:#.3g} to {high:#.3g}" if pairs.size else "no correlations"
        slide.picture(np.asarray(colormaps["viridis"]((rdm - low) / (high - low or 1), bytes=True)), x, y, side)
        slide.text(x, y - 8, caption(name, 12), va="baseline", weight="bold")
        slide.text(x + side, y - 8, scale, SMALL, "baseline", ha="right", color=FAINT)
        if place % across == 0:
            _label_rows(slide, files, x, y, side)
    return slide


def _label_rows(slide: Slide, files: Sequence[str], x: float, top: float, side: float) -> None:
    """Names the rows by their folders, or by their files if there is only one folder. A name needs room for a line."""
    names = [PurePath(file).parent.name for file in files]
    if len(set(names)) == 1:
        names = [PurePath(file).stem for file in files]
    y, free = top, -np.inf
    for name, rows in groupby(names):
        height = len(list(rows)) * side / len(files)
        if (middle := y + height / 2) >= free:
            slide.text(x - 14, middle, caption(name, 20), 15, "center", ha="right")
            slide.canvas.plot([x - 6] * 2, [middle - 0.45 * height, middle + 0.45 * height], color=FAINT)
            free = middle + LINE
        y += height
