"""Turns any kind of batch into the input maps of every device. Both columns see the whole image.

A batch's address changes from step to step, so this is the only part of a step that is not replayed.
Transfers run on the feed streams, while the previous step is still computing.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from alexnet_cupy.backends.interface import Array, Device, Stream
from alexnet_cupy.backends.peer_copy import Channel, PeerCopy
from alexnet_cupy.batch import Batch, CachedBatch, CropBatch, PixelBatch
from alexnet_cupy.layers.base import WHOLE_BATCH, Maps
from alexnet_cupy.models.geometry import Shape
from alexnet_cupy.models.schema import InputSpec
from alexnet_cupy.network.overlap import StreamWait
from alexnet_cupy.network.step_params import StepQueue


class InputStage:
    def __init__(
        self, steps: StepQueue, peer_copy: PeerCopy | None, spec: InputSpec, mean: NDArray[Any], has_gradient: bool
    ) -> None:
        self._devices = devices = list(steps.params)
        self._steps, self._peer_copy = steps, peer_copy
        self.device, self.spec, self.batch_size = devices[0], spec, steps.batch_size
        self._photos_shape = (self.batch_size, spec.size, spec.size, 3)
        self.images = [Maps.new(d, self.batch_size, Shape(spec.crop, spec.crop, 3), has_gradient) for d in devices]
        for maps in self.images:
            maps.fuses_im2col = True
        self._means = [device.empty(mean.shape, np.float32) for device in devices]
        for device, array in zip(devices, self._means, strict=True):
            device.upload(mean, array)
        self._caches: list[Array] = []
        self._crops_ready = StreamWait(self.device.feed, self.device.main)
        self._crop_transfers: list[_Transfer] = []
        # These are allocated on first use, because a run needs only one kind of batch.
        self._pinned_slots: dict[np.dtype[Any], NDArray[Any]] = {}
        self._pixel_transfers: dict[np.dtype[Any], list[_Transfer]] = {}

    def can_cache(self, count: int) -> bool:
        """Returns whether that many decoded images fit in half of every device's free memory."""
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
        """Returns an endless cycle of buffers for a data loader that runs at most `batches_ahead` batches ahead.

        A buffer is reused only after the step that read it has been collected.
        """
        return cycle(self.device.pinned((self._steps.slots + batches_ahead, *self._photos_shape), np.uint8))

    def drain(self) -> None:
        self._steps.collect(everything=True)

    def load(self, batch: Batch, places: slice = WHOLE_BATCH.images) -> None:
        """Queues the transfer and the augmentation. The batch must be kept alive until the step has finished."""
        transfers: list[_Transfer] = []
        if isinstance(batch, CachedBatch):
            sources = self._caches
        elif isinstance(batch, CropBatch):  # the first device reads DALI's tensor, and a second device is sent a copy
            crops = self.device.feed.borrow(batch.crops)
            if self._peer_copy and not self._crop_transfers:
                shape, staged = self.images[1].value.shape, self._peer_copy.staged
                self._crop_transfers = [_Transfer(self.device.feed, self._devices[1], shape, crops.dtype, staged)]
            self._crops_ready()
            transfers = self._crop_transfers
            sources = [crops, *(transfer.start(crops) for transfer in transfers)]
        else:
            transfers, pinned = self._transfers_for(batch.pixels), self._pin(batch)
            sources = [transfer.start(pinned) for transfer in transfers]

        for pixels, mean, images in zip(sources, self._means, self.images, strict=True):
            params = self._steps.params[images.device]
            inputs = (pixels, params.views, params.lighting, mean, self.spec.channel_scales, len(batch.labels))
            images.device.main.augment(*inputs, images.value[places], images.patches)
        for transfer in transfers:
            transfer.consumed.record()

    def _pin(self, batch: PixelBatch) -> NDArray[Any]:
        pixels = batch.pixels
        if batch.is_pinned:
            return pixels
        if pixels.dtype not in self._pinned_slots:
            shape = (self._steps.slots, self.batch_size, *pixels.shape[1:])
            self._pinned_slots[pixels.dtype] = self.device.pinned(shape, pixels.dtype)
        pinned = self._pinned_slots[pixels.dtype][self._steps.next_slot, : len(pixels)]
        pinned[...] = pixels
        return pinned

    def _transfers_for(self, pixels: NDArray[Any]) -> list["_Transfer"]:
        shape, dtype = (self.batch_size, *pixels.shape[1:]), pixels.dtype
        if dtype not in self._pixel_transfers:
            self._pixel_transfers[dtype] = [_Transfer(d.feed, d, shape, dtype, staged=False) for d in self._devices]
        return self._pixel_transfers[dtype]


class _Transfer:
    """Copies each batch through a feed stream into one buffer on a device, once the previous batch has been read."""

    def __init__(self, feed: Stream, device: Device, shape: Sequence[int], dtype: DTypeLike, staged: bool) -> None:
        self._feed, self._buffer = feed, device.empty(shape, dtype)
        self._channel = Channel(feed, device.main, self._buffer, staged)
        self.consumed = device.main.event()
        self.consumed.record()

    def start(self, images: Array) -> Array:
        self._feed.wait(self.consumed)
        self._channel.send(images)
        self._channel.receive()
        return self._buffer
