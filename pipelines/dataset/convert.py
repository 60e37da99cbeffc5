"""Turning source images into the set's JPEGs, on many workers but in order, and summing their colours."""

import gzip
import io
import multiprocessing
import os
import signal
import threading
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from threadpoolctl import threadpool_limits

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.deep_samples import SampleRanges
from alexnet_cupy.files.images import MAX_FILE_BYTES, Square, UnreadableImageError, deep_extremes, read_square
from alexnet_cupy.pipelines.dataset.similarity import thumbnail
from alexnet_cupy.pipelines.sources.stores import Content, Extent

# Jobs are handed out this far ahead, so that the workers stay busy while a shard is being written.
MAX_BYTES_AHEAD = 128 << 20

UNREADABLE = (UnreadableImageError, OSError, EOFError, zlib.error)
Result = TypeVar("Result")


@dataclass
class ColourSums:
    count: int
    pixels: NDArray[Any]
    """(size, size, 3): the sum of the images."""
    products: NDArray[np.int64]
    """(3, 3): the sum over all pixels of each channel times each channel."""

    @classmethod
    def zero(cls, size: int, at_most: int = 2**55) -> Self:
        """For at most a few images, the sums are narrower, and so faster to add to and to send."""
        dtype = np.uint16 if 255 * at_most < 2**16 else np.int64
        return cls(0, np.zeros((size, size, 3), dtype), np.zeros((3, 3), np.int64))

    def add_image(self, image: NDArray[np.uint8]) -> None:
        self.count += 1
        self.pixels += image
        # A row's sum is exact in float32 up to 2**24. BLAS's matmul is slower here.
        planes = image.transpose(2, 0, 1).astype(np.float32 if len(image) * 255**2 < 2**24 else np.float64, order="C")
        self.products += np.vecdot(planes[:, None], planes).astype(np.int64).sum(axis=-1)

    def add(self, other: "ColourSums") -> None:
        self.count += other.count
        self.pixels += other.pixels
        self.products += other.products

    def remove(self, other: "ColourSums") -> None:
        self.add(ColourSums(-other.count, -other.pixels, -other.products))

    def mean_image(self) -> NDArray[np.float32]:
        return np.asarray(self.pixels / self.count, np.float32)

    def principal_components(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Eigenvalues, largest first, and eigenvectors (`[:, i]`), each with its largest entry positive."""
        pixel_count = self.count * len(self.pixels) ** 2
        mean = self.pixels.sum(axis=(0, 1)) / pixel_count
        values, vectors = np.linalg.eigh(self.products / pixel_count - np.outer(mean, mean))
        values, vectors = values[::-1].clip(min=0), vectors[:, ::-1].astype(np.float32)
        vectors *= np.sign(vectors[np.abs(vectors).argmax(axis=0), range(3)])
        return values.astype(np.float32), vectors


class Encoding(NamedTuple):
    size: int
    is_lossless: bool
    sample_ranges: SampleRanges


class Job(NamedTuple):
    contents: list[Content]
    encoding: Encoding
    sum_colours: bool

    def bytes_held(self) -> int:
        """Roughly, from when it is handed out until its result is taken."""
        given = sum(len(content) for content in self.contents if isinstance(content, bytes))
        return given + len(self.contents) * max(self.encoding.size, 256) ** 2


@dataclass
class Converted:
    results: list[bytes | str]
    """For each image its JPEG, or the reason why there is none."""
    sums: ColourSums | None
    thumbnails: list[NDArray[np.uint8]]
    digests: list[int]
    """Like the thumbnails, of those that have a JPEG."""


class Workers(NamedTuple):
    number: int
    are_threads: bool = False
    """For work inside someone else's script, which each new process would run again from its top."""


def in_order(work: Callable[[Job], Result], jobs: Iterable[Job], workers: Workers) -> Generator[Result, None, None]:
    if workers.number <= 1:
        yield from map(work, jobs)
    elif workers.are_threads:
        # Each decoding hides Pillow's warnings, and threads may put the filters back in the wrong order.
        with warnings.catch_warnings(), threadpool_limits(1):
            yield from _hand_out(work, jobs, ThreadPoolExecutor(workers.number, "alexnet-convert"), workers.number)
    else:
        # Spawned, because forking is unsafe in a process that may hold threads or CUDA.
        pool = ProcessPoolExecutor(workers.number, multiprocessing.get_context("spawn"), _start_worker)
        yield from _hand_out(work, jobs, pool, workers.number)


def _hand_out(work: Callable[[Job], Result], jobs: Iterable[Job], pool: Executor, workers: int) -> Iterator[Result]:
    ahead: deque[tuple[Future[Result], int]] = deque()
    try:
        for job in jobs:
            with _ctrl_c_put_off():
                ahead.append((pool.submit(work, job), job.bytes_held()))
            while len(ahead) > workers and sum(n for _, n in ahead) > MAX_BYTES_AHEAD:
                yield ahead.popleft()[0].result()
        while ahead:
            yield ahead.popleft()[0].result()
    except BrokenProcessPool as error:
        raise AlexNetError(
            "A worker process died, perhaps for lack of memory. Run the command again with fewer --workers."
        ) from error
    finally:
        with _ctrl_c_put_off():  # a second one, in here, would leave the workers waiting for ever
            pool.shutdown(cancel_futures=True)


@contextmanager
def _ctrl_c_put_off() -> Iterator[None]:
    """It is the parent's to handle, and not while a worker is half started. One started here never hears it."""
    heard: list[int] = []
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGINT, lambda number, _: heard.append(number))
            stack.callback(signal.signal, signal.SIGINT, before)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # which a new process inherits
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield
    if heard:
        signal.raise_signal(signal.SIGINT)


def _start_worker() -> None:
    threadpool_limits(1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Otherwise the workers of a killed command would wait for jobs for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def survey(job: Job) -> list[SampleRanges]:
    """The extremes of each image that has more than 8 bits."""
    found = []
    for content in job.contents:
        with suppress(*UNREADABLE):  # `convert` will report it
            found.append(deep_extremes(bytes_of(content)))
    return found


def convert(job: Job) -> Converted:
    sums = ColourSums.zero(job.encoding.size, len(job.contents)) if job.sum_colours else None
    converted = Converted([], sums, [], [])
    for content in job.contents:
        try:
            square, digest = _square(content, job.encoding)
        except UNREADABLE as error:
            converted.results.append(reason_of(error))
        else:
            converted.results.append(_encode(square, job.encoding.is_lossless))
            converted.thumbnails.append(thumbnail(square))
            converted.digests.append(digest)
            if converted.sums:
                converted.sums.add_image(np.asarray(square))
    return converted


def colours(job: Job) -> ColourSums:
    sums = ColourSums.zero(job.encoding.size, len(job.contents))
    for content in job.contents:
        with suppress(*UNREADABLE):
            sums.add_image(np.asarray(_square(content, job.encoding).image))
    return sums


def _square(content: Content, encoding: Encoding) -> Square:
    return read_square(bytes_of(content), encoding.size, encoding.sample_ranges)


def reason_of(error: Exception) -> str:
    return getattr(error, "reason", None) or getattr(error, "strerror", None) or str(error)


def bytes_of(content: Content) -> bytes:
    if isinstance(content, OSError):
        raise content
    data = content.read() if isinstance(content, Extent) else content
    if not data:
        raise OSError("it is empty")
    if data.startswith(b"\x1f\x8b"):  # a few of ILSVRC-2010's images are gzipped
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_BYTES)
    return data


def _encode(square: Image.Image, is_lossless: bool) -> bytes:
    stream = io.BytesIO()
    if is_lossless:
        square.save(stream, "PNG", compress_level=0)  # so that the fingerprint does not depend on zlib's version
    else:
        square.save(stream, "JPEG", quality=90, subsampling="4:4:4")
    return stream.getvalue()
