"""A cuBLAS product takes as long as the best of the tilings that the library could choose, in whole waves."""

from functools import cache

import numpy as np

from benchmarks.estimate.cards import Card
from benchmarks.estimate.timing import Timing, soft_maximum
from tests.gpusim.records import Product

OPERAND_BYTES = 2
SPLIT_TIME = 2.0  # to add up the pieces of a sum that was split along k
RAGGED_COST = 1.25  # of rows that do not start on a 32-byte sector


def product_time(product: Product, card: Card, read_bytes: float) -> Timing:
    """`read_bytes` is the part of the operands that is not in L2 already. Arrays have one value per tiling."""
    m, n, k, count = product.m, product.n, product.k, product.count
    tile_m, tile_n, splits = _tilings(card.is_turing, may_split=count == 1)
    across, down = np.ceil(m / tile_m), np.ceil(n / tile_n)
    blocks, written = across * down * count * splits, m * n * count * product.c_itemsize

    area = np.maximum(tile_m * tile_n, 48 * (tile_m + tile_n))  # shared memory feeds a small tile too slowly
    main_loop = 2 * area * np.ceil(k / splits / 32) * 32 * card.multiprocessors / card.tensor_flops
    ending = card.tile_time * tile_m * tile_n / 128**2 * product.c_itemsize / 2
    tensor = np.ceil(blocks / card.multiprocessors) * (main_loop + ending)

    a_bytes, b_bytes = (
        OPERAND_BYTES * count * k * length * (RAGGED_COST if (pitch | stride) % 16 else 1)
        for length, pitch, stride in zip((m, n), product.pitches, product.strides, strict=True)
    )
    fetched_a, fetched_b = a_bytes * down, b_bytes * across
    # On Hopper, two neighbouring blocks can share the fetches of one operand.
    shared = np.maximum(fetched_a * (down > 1), fetched_b * (across > 1)) / 2 if card.architecture >= 90 else 0
    partial_sums = (splits > 1) * splits * m * n * count * 8
    # The published shapes never stream from L2, as overlapping batches do. So each byte also passes once, slowly.
    l2 = np.maximum(
        (fetched_a + fetched_b - shared + written + partial_sums) / card.product_l2_rate,
        (a_bytes + b_bytes + written) / card.l2_rate,
    )
    dram = read_bytes * _rereading(product, card, across * down) / card.product_read_rate
    dram += written / card.product_write_rate

    body = soft_maximum([tensor, np.maximum(l2, dram)], card.product_sharpness) + SPLIT_TIME * (splits > 1)
    best = body.argmin()
    return Timing(
        card.product_launch_time,
        float(body[best]),
        fill=min(1, blocks[best] / card.multiprocessors),
        limits={"tensor": float(tensor[best]), "l2": float(l2[best]), "dram": float(dram[best])},
        remark=f"{count} x ({m} by {n}, {k} deep), in tiles of {tile_m[best]} by {tile_n[best]}",
    )


@cache
def _tilings(is_turing: bool, may_split: bool):
    if is_turing:
        shapes = {(64, 64), (128, 64), (128, 128), (256, 128), (256, 64)}
    else:
        shapes = {(a, b) for a in (64, 128, 192, 256, 320) for b in range(32, 257, 16) if a * b <= 192 * 208}
    shapes |= {(b, a) for a, b in shapes}
    return np.array(
        [(*shape, splits) for shape in sorted(shapes) for splits in ((1, 2, 4, 8) if may_split else (1,))]
    ).T


def _rereading(product: Product, card: Card, tiles):
    """Overlapping batches share their reads only while these stay in L2: on a T4, within one wave."""
    span, step = product.n if product.b_is_transposed else product.k, product.strides[1]
    if not 0 < step < span or OPERAND_BYTES * product.n * product.k <= card.l2_bytes / 2:
        return np.ones_like(tiles)
    overlap, together = span / step - 1, np.clip(2 * card.multiprocessors / tiles, 1, product.count)
    return (1 + overlap / together) / (1 + overlap / product.count)
