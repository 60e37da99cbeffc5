"""The cache of decoded images: how large it is, and which device each image of a batch comes from.

An image is decoded when it is first needed, and is kept if there is room. So the cache fills as the first epoch goes
by. Two GPUs hold different images, unless each has room for them all.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Array, Device
from alexnet_cupy.batch import Share, SharedBatch
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.pipelines.feeds.plan import BatchPlan

GPU_SHARE, HOST_SHARE = 0.95, 0.5
"""Of the free memory. The host's is also needed by other programs, and to keep the set's files in memory."""
SPARE_BYTES = 256 << 20
"""For the kernels that the driver has yet to load."""


class Request(NamedTuple):
    """The rows of a split that one device must decode for a batch."""

    kept: NDArray[np.int64]
    """These are wanted whole, for the cache."""
    passing: NDArray[np.int64]
    corners: NDArray[np.int32]
    """Of the passing images only the crops are wanted. These are their tops and lefts."""


class Route(NamedTuple):
    """A batch that lacks only its decoded images."""

    batch: SharedBatch
    requests: list[Request]
    """One for each device if the batch is divided. Otherwise one, which every device needs."""

    def complete(self, decoded: Sequence[tuple[Array, Array]], keep_alive: object = None) -> SharedBatch:
        """`decoded` holds each device's whole photos and crops."""
        for share, (photos, crops) in zip(self.batch.shares, decoded, strict=True):
            share.photos, share.crops = photos, crops
        self.batch.keep_alive = keep_alive
        return self.batch


class ImageCache:
    """Holds images of one split. The network must be given every batch that is routed, in the same order."""

    def __init__(self, labels: NDArray[np.int32], arrays: Sequence[Array], is_divided: bool) -> None:
        """`arrays` has each device's room. If the cache is not divided, they all get the same images."""
        self._labels, self._arrays, self.is_divided = labels, arrays, is_divided
        self._sizes = [len(array) for array in (arrays if is_divided else arrays[:1])]
        self.capacity, self._filled = sum(self._sizes), [0] * len(self._sizes)
        self._holders = np.full(len(labels), -1, np.int8)
        self._places = np.zeros(len(labels), np.int32)

    def route(self, plan: BatchPlan) -> Route:
        kept = self._keep(plan.rows)
        holders, places, corners = self._holders[plan.rows], self._places[plan.rows], plan.views.corners
        missing, count = np.flatnonzero(holders < 0), len(kept)
        windows = np.column_stack([places, corners])
        is_gathered = self.is_divided or len(missing) > 0

        requests, cuts, order = [], [], []
        for number in range(count):
            passing, cached = missing[number::count], np.flatnonzero((holders == number) & is_gathered)
            requests.append(Request(kept[number], plan.rows[passing], corners[passing]))
            cuts.append(windows[cached])
            order += [passing, cached]
        if is_gathered:
            places[np.concatenate(order)] = np.arange(len(places))
        shares = [
            Share(array[: self._filled[number % count]], windows=cuts[number % count])
            for number, array in enumerate(self._arrays)
        ]
        return Route(SharedBatch(self._labels[plan.rows], plan.views, places, shares, self.is_divided), requests)

    def _keep(self, rows: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        """Gives a place to each of these rows that has none, while there is room. Returns each holder's new rows."""
        rooms = [size - filled for size, filled in zip(self._sizes, self._filled, strict=True)]
        if not any(rooms):
            return [rows[:0]] * len(rooms)
        new, kept = np.unique(rows[self._holders[rows] < 0]), []  # a balanced batch may show an image twice
        for number, count in enumerate(_divide(len(new), rooms)):
            kept.append(new[:count])
            self._holders[kept[-1]], self._places[kept[-1]] = number, self._filled[number] + np.arange(count)
            self._filled[number] += count
            new = new[count:]
        return kept


def usable_bytes(free: int, uses_host_memory: bool, loader_bytes: int) -> int:
    """Returns how much of a device's free memory the cache may take, if the data loader needs `loader_bytes`."""
    return max(int(free * HOST_SHARE if uses_host_memory else free * GPU_SHARE - SPARE_BYTES) - loader_bytes, 0)


def cache_sizes(images: Sequence[int], rooms: Sequence[int]) -> tuple[list[list[int]], bool]:
    """Returns how many images of each split each device holds, and whether the devices hold different ones.

    The last split is served first. That is validation, whose quick steps would wait longest for a decoder.
    """
    if sum(images) <= min(rooms):
        return [[count] * len(rooms) for count in images], False
    sizes: list[list[int]] = []
    for count in reversed(images):
        sizes.insert(0, _divide(count, rooms))
        rooms = [room - size for room, size in zip(rooms, sizes[0], strict=True)]
    return sizes, len(rooms) > 1


def allocate_caches(
    devices: Sequence[Device], budgets: Sequence[int], size: int, images: Sequence[int]
) -> tuple[list[list[Array]], bool]:
    """Like `cache_sizes`, but returns arrays. If a device refuses its budget of bytes, it tries with less."""
    rooms = [budget // (size * size * 3) for budget in budgets]
    while True:
        sizes, is_divided = cache_sizes(images, rooms)
        with suppress(AlexNetError, MemoryError):
            return [
                [device.empty((count, size, size, 3), np.uint8) for device, count in zip(devices, counts, strict=True)]
                for counts in sizes
            ], is_divided
        rooms = [sum(counts) * 3 // 4 for counts in zip(*sizes, strict=True)]


def _divide(count: int, rooms: Sequence[int]) -> list[int]:
    """Divides `count` as evenly as the rooms allow. What fits in none is left out."""
    parts = [0] * len(rooms)
    for done, number in enumerate(sorted(range(len(rooms)), key=rooms.__getitem__)):
        parts[number] = min(rooms[number], ceil_div(count - sum(parts), len(rooms) - done))
    return parts
