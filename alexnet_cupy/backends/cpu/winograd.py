"""The transforms of Winograd's convolution, which `layers/winograd.py` explains.

A tile is the square of pixels under one position of a window. `tiles` holds the transformed ones as (row in the tile,
column in the tile, the tile's number, channel), and numbers them by image, y and x.

A loop gets the matrix as tuples. Their lengths are part of their type, so the compiler unrolls the sums over them.
"""

from typing import Any

import numpy as np

from alexnet_cupy.backends.cpu.compiler import compiled, unsigned
from alexnet_cupy.backends.cpu.cores import in_pieces
from alexnet_cupy.backends.interface import Array
from alexnet_cupy.models.geometry import Window

Rows = tuple[tuple[Any, ...], ...]


class Transform:
    def __init__(self, matrix: Array, window: Window) -> None:
        self._rows, self._columns = tuple(map(tuple, matrix)), tuple(map(tuple, matrix.T))
        self._window, self._values = window, len(matrix) ** 2 * window.positions

    def to_tiles(self, maps: Array, tiles: Array) -> None:
        """Each tile d becomes T d T^T, where T is the matrix. Pixels outside the map count as zero."""

        def transform(piece: slice) -> None:
            _to_tiles(piece.start, piece.stop, self._rows, self._window, maps, tiles)

        in_pieces(transform, len(maps), self._values * maps.shape[3])

    def from_tiles(self, tiles: Array, maps: Array) -> None:
        """The adjoint: each tile m becomes T^T m T, and a pixel is the sum over the tiles that cover it."""

        def transform(piece: slice) -> None:
            _from_tiles(piece.start, piece.stop, self._columns, self._window, tiles, maps)

        in_pieces(transform, len(maps), self._values * maps.shape[3])


@compiled
def _to_tiles(first: int, last: int, rows: Rows, window: Window, maps: Array, tiles: Array) -> None:
    (_, height, width, channels), zero = maps.shape, maps.dtype.type(0)
    padded = _scratch(window, maps)
    line = np.empty(padded.shape[1], maps.dtype)
    for image in range(first, last):
        for y in range(height):
            for x in range(width):
                for c in range(channels):
                    padded[window.top + y, unsigned((window.left + x) * channels + c)] = maps[image, y, x, c]
        for tile_y in range(window.out_height):
            top, first_tile = tile_y * window.stride, (image * window.out_height + tile_y) * window.out_width
            for i, down in enumerate(rows):
                for v in range(len(line)):  # row i of T d, for a whole row of tiles at once
                    total = zero
                    for k in range(len(down)):
                        total += down[k] * padded[unsigned(top + k), v]
                    line[v] = total
                for j, across in enumerate(rows):
                    for tile_x in range(window.out_width):
                        left = tile_x * window.stride
                        for c in range(channels):  # that row, times column j of T^T
                            total = zero
                            for k in range(len(across)):
                                total += across[k] * line[unsigned((left + k) * channels + c)]
                            tiles[i, j, first_tile + tile_x, c] = total


@compiled
def _from_tiles(first: int, last: int, columns: Rows, window: Window, tiles: Array, maps: Array) -> None:
    (_, height, width, channels), zero = maps.shape, maps.dtype.type(0)
    padded = _scratch(window, maps)
    lines = np.empty((len(tiles), padded.shape[1]), maps.dtype)
    for image in range(first, last):
        padded.ravel()[:] = 0
        for tile_y in range(window.out_height):
            top, first_tile = tile_y * window.stride, (image * window.out_height + tile_y) * window.out_width
            lines.ravel()[:] = 0
            for i in range(len(tiles)):
                for tile_x in range(window.out_width):
                    for x, across in enumerate(columns):
                        start = (tile_x * window.stride + x) * channels
                        for c in range(channels):  # m T, added up along the row of tiles
                            total = zero
                            for j in range(len(across)):
                                total += across[j] * tiles[i, j, first_tile + tile_x, c]
                            lines[i, unsigned(start + c)] += total
            for y, down in enumerate(columns):
                for v in range(lines.shape[1]):  # T^T times that
                    total = zero
                    for i in range(len(down)):
                        total += down[i] * lines[i, v]
                    padded[top + y, v] += total
        for y in range(height):
            for x in range(width):
                for c in range(channels):
                    maps[image, y, x, c] = padded[window.top + y, unsigned((window.left + x) * channels + c)]


@compiled
def _scratch(window: Window, maps: Array) -> Array:
    """Returns zeros for one map and the padding that its tiles reach, as (height, width x channels)."""
    height = (window.out_height - 1) * window.stride + window.size
    width = (window.out_width - 1) * window.stride + window.size
    return np.zeros((height, width * maps.shape[3]), maps.dtype)
