"""Do DALI's crops show what the plan asked for? Pillow and NumPy are the judges."""

from concurrent.futures import Executor

import numpy as np

from alexnet_cupy.backends.cpu.inputs import augment
from alexnet_cupy.backends.interface import Device
from alexnet_cupy.batch import CropBatch
from alexnet_cupy.pipelines.feeds.pillow_feed import decoder
from alexnet_cupy.pipelines.feeds.plan import Draw
from alexnet_cupy.pipelines.prepared.split import Split

MAX_GREY_LEVELS = 3.0
"""Decoders round differently, by about one level. A wrong crop, mirror or channel order is off by tens."""


def grey_levels_apart(
    batch: CropBatch, draw: Draw, split: Split, crop: int, device: Device, threads: Executor
) -> float:
    """The mean absolute difference in the worst image; infinite for a NaN or a wrong shape."""
    crops, ready = device.feed.borrow(batch.crops), device.feed.event()
    ready.record()
    ready.synchronize()
    found = device.download(crops)

    images, views = len(draw.rows), draw.views
    decoder(split, threads)(draw.rows, photos := np.empty((images, split.size, split.size, 3), np.uint8))
    expected, no_mean = np.empty((images, crop, crop, 3), np.float32), np.zeros(photos.shape[1:], np.float32)
    places = np.stack([np.arange(images), views.top, views.left, views.mirror], axis=1)
    augment(photos, places, views.lighting, no_mean, (1, 1, 1), images, expected)
    if found.shape != expected.shape or not np.isfinite(found).all():
        return np.inf
    return float(np.abs(found - expected).mean(axis=(1, 2, 3)).max())
