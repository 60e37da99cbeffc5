"""The DALI data loader: on each GPU nvJPEG decodes and DALI crops, and CuPy reads the results where they lie."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from nvidia import dali

from alexnet_cupy.backends.interface import Array, Device, synchronize
from alexnet_cupy.batch import SharedBatch
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.dataset.records import Records
from alexnet_cupy.pipelines.dataset.split import Split, decoder, windows
from alexnet_cupy.pipelines.feeds.cache import Request, Route

_FAILURES = RuntimeError, ValueError, MemoryError  # what DALI's C++ exceptions become


class DaliError(AlexNetError):
    pass


class Jpegs(NamedTuple):
    """The two inputs of `define_graph`."""

    wait_for_files: Callable[[], Records]
    corners: NDArray[np.int32]


def define_graph(crop: int, on_gpu: bool, decoder_load: float) -> tuple[Any, Any]:
    """Adds the decoder and section 4.1's crop to the current pipeline. Returns the whole photos and the crops.

    Both are bytes, like the cache's images. The network's `augment` does the rest, in one way for all of them.
    """
    fn = dali.fn
    jpegs, corners = (fn.external_source(name=name, no_copy=True) for name in ("jpegs", "corners"))
    # Several pipelines run at once, so none may pin its threads to cores, or reserve 16 MB twice for each thread.
    modest = {"affine": False, "device_memory_padding": 1 << 20, "host_memory_padding": 1 << 20}
    options = {"device": "mixed", "hw_decoder_load": decoder_load, **modest} if on_gpu else {}
    photos = fn.decoders.image(jpegs, output_type=dali.types.RGB, **options)
    return photos, fn.slice(photos, start=corners, shape=(crop, crop), axes=(0, 1))


class Decoder:
    """One device's pipeline. It decodes from one to `most` images at a time, on DALI's threads."""

    def __init__(self, device: Device, crop: int, most: int, threads: int, decoder_load: float) -> None:
        self.device, self.crop, self.most = device, crop, most
        self._stream = None if device.gpu_id is None else device.feed
        self._inputs: object = None
        with _naming_failure():
            # Only the dynamic executor leaves an output alone for as long as it is referenced.
            self._pipeline = dali.Pipeline(
                batch_size=most, num_threads=threads, device_id=device.gpu_id, exec_dynamic=True, prefetch_queue_depth=1
            )
            with self._pipeline:
                self._pipeline.set_outputs(*define_graph(crop, device.gpu_id is not None, decoder_load))

    def start(self, jpegs: Jpegs) -> None:
        if files := jpegs.wait_for_files():
            encoded = dali.tensors.TensorListCPU(list(map(dali.tensors.TensorCPU, files)), contiguous=False)
            corners = dali.tensors.TensorListCPU(jpegs.corners)
            with _naming_failure():
                self._pipeline.feed_input("jpegs", encoded)
                self._pipeline.feed_input("corners", corners)
                self._pipeline.schedule_run()
            self._inputs = files, jpegs, encoded, corners  # DALI reads them later, on another thread

    def finish(self) -> tuple[Array, Array, object]:
        """Returns the photos and the crops, which only the feed stream may read, and what must outlive that."""
        inputs, self._inputs = self._inputs, None
        if not inputs:
            return (), (), None
        with _naming_failure():
            outputs = self._pipeline.share_outputs(self._stream)
            self._pipeline.release_outputs()
            photos, crops = (self.device.feed.borrow(output.as_tensor()) for output in outputs)
        return photos, crops, (outputs, inputs)

    def decode(self, jpegs: Jpegs) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """Returns the photos and the crops on the host."""
        self.start(jpegs)
        photos, crops, _alive = self.finish()
        synchronize(self.device.feed)
        return self.device.download(photos), self.device.download(crops)

    def close(self) -> None:
        """Waits until DALI has read its last input."""
        if self._inputs:
            with suppress(*_FAILURES):
                self._pipeline.share_outputs()  # with no stream, this blocks the host


def read_jpegs(split: Split, requests: Sequence[Request], threads: Executor) -> Jpegs:
    rows = np.concatenate([rows for request in requests for rows in (request.kept, request.passing)])
    corners = [corners for each in requests for corners in (np.zeros((len(each.kept), 2), np.int32), each.corners)]
    return Jpegs(split.jpegs(rows, threads), np.concatenate(corners))


def batches(
    split: Split, coming: Iterator[Route], decoders: Sequence[Decoder], steps: int, threads: Executor
) -> Generator[SharedBatch, None, None]:
    """Yields one group's batches while DALI decodes the next group, and the files of the third are read.

    A group is `steps` batches, since one may need too few images to keep a decoder busy. This has no thread of its
    own, because passing the GIL to and fro at each of CUDA's calls would cost more than all the work.
    """

    def read_group() -> tuple[list[Route], list[Jpegs]]:
        routes = list(islice(coming, steps))
        by_device = zip(*(route.requests for route in routes), strict=True)
        return routes, [read_jpegs(split, requests, threads) for requests in by_device]

    decoding: list[Route] = []
    reading, jpegs = read_group()
    while True:
        outputs = []
        for own, inputs in zip(decoders, cycle(jpegs)):
            outputs.append(own.finish())
            own.start(inputs)
        routes, decoding = decoding, reading
        reading, jpegs = read_group()
        starts = [0] * len(decoders)
        for route in routes:
            decoded = []
            for number, (photos, crops, _) in enumerate(outputs):
                kept, passing, _ = route.requests[number % len(route.requests)]
                first, middle = starts[number], starts[number] + len(kept)
                starts[number] = middle + len(passing)
                decoded.append((photos[first:middle], crops[middle : starts[number]]))
            yield route.complete(decoded, keep_alive=outputs)


def grey_levels_apart(decoders: Sequence[Decoder], split: Split, usual: int, threads: Executor) -> float:
    """Returns the worst image's mean absolute difference from Pillow's, over batches of three sizes.

    The `usual` size comes first, since DALI turns `decoder_load` into a fixed number of images at its first batch.
    """
    crop, rows = decoders[0].crop, np.arange(min(decoders[0].most, len(split)))
    corners = np.random.default_rng(0).integers(0, split.size - crop + 1, (len(rows), 2), np.int32)
    photos, crops = (np.empty((len(rows), side, side, 3), np.uint8) for side in (split.size, crop))
    decoder(split, threads)(rows, photos)
    for photo, window, target in zip(photos, windows(crops, corners), crops, strict=True):
        target[...] = photo[window]

    worst = 0.0
    for own in decoders:
        for part in (slice(usual), slice(None), slice(-3, None)):
            decoded = own.decode(read_jpegs(split, [Request(rows[:0], rows[part], corners[part])], threads))
            for found, expected in zip(decoded, (photos[part], crops[part]), strict=True):
                if (found.shape, found.dtype) != (expected.shape, expected.dtype):
                    return np.inf
                differences = np.maximum(found, expected) - np.minimum(found, expected)
                worst = max(worst, float(differences.mean(axis=(1, 2, 3)).max()))
    return worst


@contextmanager
def _naming_failure() -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        cause = " ".join(str(error).partition("Stacktrace")[0].split())[-300:]
        raise DaliError(f"DALI failed ({cause}). Run `alexnet-cupy check`, or use --loader pillow.") from error
