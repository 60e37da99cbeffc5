"""Turns a batch into the input maps of every device. Both columns see the whole image.

Each image comes from one device, which has it in its cache or has just decoded it. Only its crop crosses, as bytes:

    GPU 0    decoded or cached --crop--+--> [crops of GPU 0, crops of GPU 1] --augment--> input maps
                                       X
    GPU 1    decoded or cached --crop--+--> [crops of GPU 0, crops of GPU 1] --augment--> input maps

If every device's cache holds the whole batch, nothing is gathered, and `augment` reads the cache.
A batch's addresses change from step to step, so this is the only part of a step that is not replayed.
"""

from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from alexnet_cupy.backends.interface import Array, Device
from alexnet_cupy.backends.peer_copy import PeerCopy
from alexnet_cupy.batch import Batch, PixelBatch, Share, SharedBatch
from alexnet_cupy.layers.base import WHOLE_BATCH, Maps
from alexnet_cupy.models.geometry import Shape
from alexnet_cupy.models.schema import InputSpec
from alexnet_cupy.network.overlap import StreamWait
from alexnet_cupy.network.step_params import StepQueue


class InputStage:
    def __init__(
        self, steps: StepQueue, peer_copy: PeerCopy | None, spec: InputSpec, mean: NDArray[Any], has_gradient: bool
    ) -> None:
        self.devices = devices = list(steps.params)
        self._steps, self._peer_copy = steps, peer_copy
        self.spec, self.batch_size, self.steps_ahead = spec, steps.batch_size, steps.slots
        self.images = [Maps.new(d, self.batch_size, Shape(spec.crop, spec.crop, 3), has_gradient) for d in devices]
        for maps in self.images:
            maps.fuses_im2col = True
        self._means = [device.empty(mean.shape, np.float32) for device in devices]
        for device, array in zip(devices, self._means, strict=True):
            device.upload(mean, array)

        self._pinned_windows = devices[0].pinned((steps.slots, self.batch_size, 3), np.int32)
        self._windows = [device.empty((self.batch_size, 3), np.int32) for device in devices]
        self._ready = [StreamWait(device.feed, device.main) for device in devices]
        self.exchanged = [device.main.event() for device in devices]
        """On two devices, a step records these after its last exchange."""
        for event in self.exchanged:
            event.record()
        # Floats and `PixelBatch`es get their buffers on first use, because training needs neither.
        self._buffers = {np.dtype(np.uint8): self._two_buffers(np.uint8)}
        self._pinned_crops: dict[np.dtype[Any], NDArray[Any]] = {}

    def drain(self) -> None:
        self._steps.collect(everything=True)

    def load(self, batch: Batch, places: slice = WHOLE_BATCH.images) -> None:
        """Queues the transfers and the augmentation. The batch must be kept alive until the step has finished."""
        batch = self._cropped_on_host(batch) if isinstance(batch, PixelBatch) else batch
        for device, share in zip(self.devices, batch.shares, strict=True):
            if len(share.photos):
                device.feed.copy(share.photos, share.cache[-len(share.photos) :])
        is_gathered = any(share.count for share in batch.shares)
        sources = self._gather(batch) if is_gathered else [share.cache for share in batch.shares]

        scales, count = self.spec.channel_scales, len(batch.labels)
        for number, (images, share) in enumerate(zip(self.images, batch.shares, strict=True)):
            if share.count or len(share.photos):
                self._ready[number]()
            if is_gathered:
                self._delay_next_batch(number)
            params = self._steps.params[images.device]
            inputs = (sources[number], params.views, params.lighting, self._means[number], scales, count)
            images.device.main.augment(*inputs, images.value[places], images.patches)

    def _gather(self, batch: SharedBatch) -> list[Array]:
        """Queues the work that gives every device all the crops, on the feed streams. Returns each device's copy."""
        first_crops = batch.shares[0].crops
        buffers = next(self._buffers[first_crops.dtype if len(first_crops) else np.dtype(np.uint8)])
        start, channels = 0, []
        for number, (device, share) in enumerate(zip(self.devices, batch.shares, strict=True)):
            own, decoded = buffers.crops[number][start : start + share.count], len(share.crops)
            if decoded:
                device.feed.copy(share.crops, own[:decoded])
            if cached := len(share.windows):
                pinned = self._pinned_windows[self._steps.next_slot, start : start + cached]
                pinned[...] = share.windows
                device.feed.copy(pinned, windows := self._windows[number][:cached])
                device.feed.crop(share.cache, windows, own[decoded:])
            if batch.is_divided and share.count:
                channels.append(buffers.channels[number])
                channels[-1].send(own, start)
                start += share.count
        for channel in channels:
            channel.receive()
        return buffers.crops

    def _delay_next_batch(self, number: int) -> None:
        """Makes the next batch wait for the previous step, which has read the buffer that it will overwrite.

        Two devices wait only for that step's last exchange. The link is then idle until this step's first one, so
        the next batch's crops cross without delaying either step.
        """
        if not self._peer_copy:
            self.exchanged[number].record()
        self.devices[number].feed.wait(self.exchanged[number])

    def _cropped_on_host(self, batch: PixelBatch) -> SharedBatch:
        dtype, crop = batch.pixels.dtype, self.spec.crop
        if dtype not in self._pinned_crops:
            shape = (self._steps.slots, self.batch_size, crop, crop, 3)
            self._pinned_crops[dtype] = self.devices[0].pinned(shape, dtype)
        if dtype not in self._buffers:
            self._buffers[dtype] = self._two_buffers(dtype)
        crops = self._pinned_crops[dtype][self._steps.next_slot, : len(batch.labels)]
        for photo, (top, left), target in zip(batch.pixels, batch.views.corners.tolist(), crops, strict=True):
            target[...] = photo[top : top + crop, left : left + crop]
        return SharedBatch(batch.labels, batch.views, batch.rows, [Share(crops=crops)] * len(self.devices))

    def _two_buffers(self, dtype: DTypeLike) -> Iterator["_CropBuffers"]:
        """They take turns, so that one is filled while the other is waiting to be read."""
        shape = self.images[0].value.shape
        return cycle([_CropBuffers(self.devices, self._peer_copy, shape, dtype) for _ in range(2)])


class _CropBuffers:
    """Room for a batch of crops on each device, and a channel from each device into the other's."""

    def __init__(
        self, devices: Sequence[Device], peer_copy: PeerCopy | None, shape: Sequence[int], dtype: DTypeLike
    ) -> None:
        self.crops = [device.empty(shape, dtype) for device in devices]
        ends = zip(devices, reversed(devices), reversed(self.crops), strict=True)
        self.channels = [peer_copy.channel(own.feed, other.main, inbox) for own, other, inbox in ends if peer_copy]
