"""Decides which shapes get a specialised kernel, and how it is tiled. A result of None means the general kernel.

The rules depend only on shapes and types, never on timings or the GPU, so that runs are reproducible.
"""

from itertools import product
from math import gcd

from alexnet_cupy.backends.cuda.launcher import THREADS
from alexnet_cupy.backends.interface import ActivationRule
from alexnet_cupy.backends.patches import PatchLayout
from alexnet_cupy.models.geometry import Shape, ceil_div, round_up

TILE_BYTES = 32 << 10
"""The shared memory of one tile. At this size, even a T4 fits two blocks on a multiprocessor."""
MAX_BAND = 4
WARP = 32


def augment_band(layout: PatchLayout, itemsize: int) -> dict[str, int] | None:
    """Returns the constants of `augment_im2col`. A block makes as many output rows as fit in the tile."""
    window = layout.window
    if not layout.row_wise:
        return None
    for band in range(MAX_BAND, 0, -1):
        # With an odd number of words from one x to the next, a warp's stores fall on different banks.
        per_word = 4 // itemsize
        pitch = (ceil_div(3 * window.span(band), per_word) | 1) * per_word
        if layout.input.width * pitch * itemsize <= TILE_BYTES:
            return {"BAND": band, "PITCH": pitch, "PACK": gcd(per_word, window.stride, layout.strip)}
    return None


def activation_writes_patches(layout: PatchLayout) -> bool:
    return layout.row_wise and layout.window.stride == 1


def activation_tile(rule: ActivationRule, input: Shape, pack: int) -> dict[str, int] | None:
    """Returns the constants of `fused_activation_tiled`, for the tile size that needs the fewest loop iterations."""
    window = rule.window
    overhangs = window.span(window.out_height) > input.height or window.span(window.out_width) > input.width
    is_the_papers = rule.activation == "relu" and rule.lrn and rule.pool == "max_pool" and window.size > window.stride
    if not is_the_papers or pack != 8 or window.top or window.left or overhangs:
        return None
    packs = max(count for count in range(1, 9) if input.channels // pack % count == 0)
    lanes, max_pixels = THREADS // packs, TILE_BYTES // (4 * pack * packs)

    def pixels(tile: tuple[int, int]) -> int:
        return window.span(tile[0]) * window.span(tile[1])

    def cost(tile: tuple[int, int]) -> int:
        tiles = ceil_div(window.out_height, tile[0]) * ceil_div(window.out_width, tile[1])
        return tiles * (round_up(pixels(tile), lanes) + round_up(tile[0] * tile[1], lanes))

    sizes = product(range(1, window.out_height + 1), range(1, window.out_width + 1))
    if not (tiles := [tile for tile in sizes if pixels(tile) <= max_pixels]):
        return None
    down, across = min(tiles, key=cost)
    return {"WINDOWS_DOWN": down, "WINDOWS_ACROSS": across, "BLOCK_PACKS": packs, "LANES": lanes}


def backward_quads(rule: ActivationRule, channels: int, pack: int) -> dict[str, int] | None:
    """Returns the constants of the quad backward kernel. A block holds whole pixels; a warp, whole columns."""
    window, packs = rule.window, channels // pack
    if (rule.pool, window.size, window.stride, window.top, window.left) != ("max_pool", 3, 2, 0, 0):
        return None
    if rule.lrn and rule.lrn.n // 2 > pack:  # a thread can only get its halo from the adjacent thread
        return None
    together = packs // rule.columns if rule.lrn else 1
    warp_threads = WARP // together * together
    lanes = THREADS // WARP * warp_threads // packs
    return {"BLOCK_PACKS": packs, "LANES": lanes, "WARP_THREADS": warp_threads} if lanes else None
