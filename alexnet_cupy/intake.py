"""Turns any kind of batch into the input maps of every device. Both columns see the whole image.

The batch's address changes from step to step, so this is the one part of a step that is not replayed.
Transfers run on the feed streams, while the step before is still computing.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Array, Device
from alexnet_cupy.batch import Batch, CachedBatch, CropBatch
from alexnet_cupy.controls import Controls
from alexnet_cupy.geometry import Shape
from alexnet_cupy.layers.base import Maps
from alexnet_cupy.link import Link
from alexnet_cupy.models.schema import InputSpec


class Intake:
    def __init__(
        self,
        devices: Sequence[Device],
        link: Link | None,
        controls: Sequence[Controls],
        spec: InputSpec,
        mean: NDArray[np.float32],
        slots: int,
    ) -> None:
        self._devices, self._link, self._controls, self._spec, self._slots = (devices, link, controls, spec, slots)
        batch_size = len(controls[0].labels)
        self.images = [Maps.new(d, batch_size, Shape(spec.crop, spec.crop, 3), learning=False) for d in devices]
        self._means = [device.empty(mean.shape, np.float32) for device in devices]
        for device, array in zip(devices, self._means, strict=True):
            device.upload(mean, array)
        self._caches: list[Array] = []
        # A run uses one kind of batch, so the way for each is built when its first batch comes.
        self._upload: _PixelUpload | None = None
        self._hand_off: _CropHandOff | None = None

    def cache(self, count: int, chunks: Iterable[NDArray[np.uint8]]) -> bool:
        """Keep `count` decoded images on every device, if they fit easily. Only then is `chunks` read."""
        shape = (count, self._spec.size, self._spec.size, 3)
        sharing = len(self._devices) // len({device.gpu_id for device in self._devices})
        if any(np.prod(shape) * sharing > device.free_bytes() // 2 for device in self._devices):
            return False
        self._caches = [device.empty(shape, np.uint8) for device in self._devices]
        start = 0
        for chunk in chunks:
            for device, cache in zip(self._devices, self._caches, strict=True):
                device.upload(chunk, cache[start : start + len(chunk)])
            start += len(chunk)
        return True

    def load(self, batch: Batch, slot: int) -> object:
        """Queue the work. The result must be kept alive until the step has finished."""
        if isinstance(batch, CropBatch):
            crops = self._devices[0].feed.borrow(batch.crops)
            self._hand_off = self._hand_off or _CropHandOff(self.images, self._link, crops.dtype)
            self._hand_off.load(crops)
            return batch.crops, crops
        if isinstance(batch, CachedBatch):
            self._augment(self._caches, len(batch.labels))
        else:
            self._upload = self._upload or _PixelUpload(self.images, self._spec.size, self._slots)
            self._augment(self._upload.start(batch.pixels, slot), len(batch.labels))
            self._upload.release()
        return None

    def _augment(self, pixels: Sequence[Array], count: int) -> None:
        for source, controls, mean, images in zip(pixels, self._controls, self._means, self.images, strict=True):
            images.device.main.augment(
                source, controls.views, controls.lighting, mean, self._spec.channel_scales, count, images.value
            )


class _PixelUpload:
    """Host pixels go through pinned memory to each device."""

    def __init__(self, images: Sequence[Maps], size: int, slots: int) -> None:
        self._devices, shape = [maps.device for maps in images], (images[0].images, size, size, 3)
        self._pinned = self._devices[0].pinned((slots, *shape), np.uint8)
        self._pixels = [device.empty(shape, np.uint8) for device in self._devices]
        self._arrived = [device.feed.event() for device in self._devices]
        self._consumed = [device.main.event() for device in self._devices]
        self.release()

    def start(self, pixels: NDArray[np.uint8], slot: int) -> Sequence[Array]:
        pinned = self._pinned[slot, : len(pixels)]
        pinned[...] = pixels
        for number, device in enumerate(self._devices):
            device.feed.wait(self._consumed[number])
            device.feed.copy(pinned, self._pixels[number][: len(pixels)])
            self._arrived[number].record()
            device.main.wait(self._arrived[number])
        return self._pixels

    def release(self) -> None:
        for event in self._consumed:
            event.record()


class _CropHandOff:
    """The first device reads the feed's own tensor; the second is sent a copy."""

    def __init__(self, images: Sequence[Maps], link: Link | None, dtype: np.dtype[Any]) -> None:
        self._images, first = images, images[0].device
        self._ready = first.feed.event()
        if link:
            second = images[1].device
            self._inbox = second.empty(images[1].value.shape, dtype)
            self._channel = link.channel(first.feed, second.main, self._inbox)
            self._consumed = second.main.event()
            self._consumed.record()

    def load(self, crops: Array) -> None:
        first, *others = self._images
        self._ready.record()
        first.device.main.wait(self._ready)
        first.device.main.convert(crops, first.value)
        for second in others:
            first.device.feed.wait(self._consumed)
            self._channel.send(crops)
            self._channel.receive()
            second.device.main.convert(self._inbox[: len(crops)], second.value)
            self._consumed.record()
