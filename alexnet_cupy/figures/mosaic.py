"""Many small pictures as one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.models.geometry import ceil_div


def mosaic(tiles: NDArray[Any], across: int, gap: int, fill: int = 0) -> NDArray[Any]:
    """(tile, y, x, colour) as one picture, with `fill` between the tiles."""
    across = min(across, len(tiles))
    down = ceil_div(len(tiles), across)
    framed = np.pad(tiles, ((0, down * across - len(tiles)), (0, gap), (0, gap), (0, 0)), constant_values=fill)
    _, height, width, colours = framed.shape
    grid = framed.reshape(down, across, height, width, colours).transpose(0, 2, 1, 3, 4)
    return grid.reshape(down * height, across * width, colours)[: down * height - gap, : across * width - gap]


def resized(tiles: NDArray[Any], side: int) -> NDArray[Any]:
    """Each pixel takes its nearest, so that a small map's units stay sharp."""
    y, x = ((2 * np.arange(side) + 1) * length // (2 * side) for length in tiles.shape[1:3])
    return np.asarray(tiles[:, y][:, :, x])


def best_across(tiles: int, width: float, height: float) -> int:
    """How many squares to put in a row, for them to be largest in that box."""
    return max(range(1, tiles + 1), key=lambda across: min(width / across, height / ceil_div(tiles, across)))
