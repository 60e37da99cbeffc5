"""Turns any kind of batch into the input maps of every device. Both columns see the whole image.

The batch's address changes from step to step, so this is the one part of a step that is not replayed.
Transfers run on the feed streams, while the step before is still computing.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Array, Device
from alexnet_cupy.backends.peer_copy import PeerCopy
from alexnet_cupy.batch import Batch, CachedBatch, CropBatch, PixelBatch
from alexnet_cupy.layers.base import Maps
from alexnet_cupy.models.geometry import Shape
from alexnet_cupy.models.schema import InputSpec
from alexnet_cupy.network.overlap import HandOver
from alexnet_cupy.network.step_params import InFlight, StepParams


class InputStage:
    def __init__(
        self,
        controls: Mapping[Device, StepParams],
        link: PeerCopy | None,
        spec: InputSpec,
        mean: NDArray[np.float32],
        in_flight: InFlight,
        has_gradient: bool,
    ) -> None:
        self._devices = devices = list(controls)
        self._controls, self._link, self._in_flight = controls.values(), link, in_flight
        self.device, self.spec, self.batch_size = devices[0], spec, len(controls[devices[0]].labels)
        self._photos_shape = (self.batch_size, spec.size, spec.size, 3)
        self.images = [Maps.new(d, self.batch_size, Shape(spec.crop, spec.crop, 3), has_gradient) for d in devices]
        for maps in self.images:
            maps.writer_does_im2col = True
        self._means = [device.empty(mean.shape, np.float32) for device in devices]
        for device, array in zip(devices, self._means, strict=True):
            device.upload(mean, array)
        self._caches: list[Array] = []
        # A run uses one kind of batch, so the way for each is built when its first batch comes.
        self._upload: _PixelUpload | None = None
        self._hand_off: _CropHandOff | None = None

    def can_cache(self, count: int) -> bool:
        """Whether that many decoded images fit easily on every device."""
        sharing = len(self._devices) // len({device.gpu_id for device in self._devices})
        return all(count * self.spec.size**2 * 3 * sharing <= device.free_bytes() // 2 for device in self._devices)

    def cache(self, count: int, chunks: Iterable[NDArray[np.uint8]]) -> None:
        self._caches = [device.empty((count, *self._photos_shape[1:]), np.uint8) for device in self._devices]
        start = 0
        for chunk in chunks:
            for device, cache in zip(self._devices, self._caches, strict=True):
                device.upload(chunk, cache[start : start + len(chunk)])
            start += len(chunk)

    def pinned_buffers(self, batches_ahead: int) -> Iterator[NDArray[np.uint8]]:
        """For a feed to fill in turn, at most that far ahead of the batch being queued.

        A buffer comes round again only when the step that read it has been collected.
        """
        return cycle(self.device.pinned((self._in_flight.slots + batches_ahead, *self._photos_shape), np.uint8))

    def drain(self) -> None:
        self._in_flight.collect(everything=True)

    def load(self, batch: Batch) -> None:
        """Queue the work. The batch must be kept alive until the step has finished."""
        count = len(batch.labels)
        if isinstance(batch, CachedBatch):
            self._augment(self._caches, count)
        elif isinstance(batch, CropBatch):
            crops = self.device.feed.borrow(batch.crops)
            self._hand_off = self._hand_off or _CropHandOff(self.images, self._link, crops.dtype)
            self._augment(self._hand_off.start(crops), count)
            self._hand_off.release()
        else:
            self._upload = self._upload or _PixelUpload(self._devices, self._photos_shape)
            self._augment(self._upload.start(self._pin(batch)), count)
            self._upload.release()

    def _pin(self, batch: PixelBatch) -> NDArray[np.uint8]:
        if batch.is_pinned:
            return batch.pixels
        pinned = self._pinned_slots[self._in_flight.next_slot, : len(batch.pixels)]
        pinned[...] = batch.pixels
        return pinned

    @cached_property
    def _pinned_slots(self) -> NDArray[np.uint8]:
        return self.device.pinned((self._in_flight.slots, *self._photos_shape), np.uint8)

    def _augment(self, pixels: Sequence[Array], count: int) -> None:
        for own, controls, mean, images in zip(pixels, self._controls, self._means, self.images, strict=True):
            inputs = (own, controls.views, controls.lighting, mean, self.spec.channel_scales, count)
            images.device.main.augment(*inputs, images.value, images.patches)


class _PixelUpload:
    """Pinned pixels go to each device."""

    def __init__(self, devices: Sequence[Device], shape: Sequence[int]) -> None:
        self._devices = devices
        self._pixels = [device.empty(shape, np.uint8) for device in devices]
        self._arrived = [HandOver(device.feed, device.main) for device in devices]
        self._consumed = [device.main.event() for device in devices]
        self.release()

    def start(self, pinned: NDArray[np.uint8]) -> Sequence[Array]:
        for number, device in enumerate(self._devices):
            device.feed.wait(self._consumed[number])
            device.feed.copy(pinned, self._pixels[number][: len(pinned)])
            self._arrived[number]()
        return self._pixels

    def release(self) -> None:
        for event in self._consumed:
            event.record()


class _CropHandOff:
    """The first device reads the feed's own tensor; the second is sent a copy."""

    def __init__(self, images: Sequence[Maps], link: PeerCopy | None, dtype: np.dtype[Any]) -> None:
        self._first, self._is_shared = images[0].device, link is not None
        self._ready = HandOver(self._first.feed, self._first.main)
        if link:
            second = images[1].device
            self._inbox = second.empty(images[1].value.shape, dtype)
            self._channel = link.channel(self._first.feed, second.main, self._inbox)
            self._consumed = second.main.event()
        self.release()

    def start(self, crops: Array) -> Sequence[Array]:
        self._ready()
        if not self._is_shared:
            return [crops]
        self._first.feed.wait(self._consumed)
        self._channel.send(crops)
        self._channel.receive()
        return [crops, self._inbox]

    def release(self) -> None:
        if self._is_shared:
            self._consumed.record()
