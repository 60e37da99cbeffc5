"""`Images`: rows of images as a net sees them. A prepared `Split` and a user's `Files` are its two forms."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice, pairwise, starmap
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.cpu.cores import CORES
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.console import progress
from alexnet_cupy.errors import AlexNetError, UnreadableImageError
from alexnet_cupy.files.images import Digests
from alexnet_cupy.files.preprocessing import Pixels, Preprocessing, Square, on_one_scale
from alexnet_cupy.pipelines.dataset.colours import ColourSums
from alexnet_cupy.pipelines.dataset.similarity import SIGNATURE, Signatures, signature
from alexnet_cupy.text import short_names

IMAGES_AT_ONCE, BATCHES_AHEAD = 16, 4
DEFAULT_THREADS = min(CORES, 16)  # for each of two data loaders; more would only wait for the GPU or the GIL
WHOLE = "all"
"""The split's name when photos have no splits."""

Item = TypeVar("Item")
OnError = Callable[[AlexNetError], None]


def stop(error: AlexNetError) -> None:
    raise error


class Images:
    preprocessing: Preprocessing
    folder: Path
    name = WHOLE
    names: list[str]
    paths: list[str]
    classes: list[str]
    class_names: list[str]
    labels: NDArray[np.int32]
    digests: Digests
    subjects: NDArray[np.uint64]
    fingerprint: str
    on_error: OnError = staticmethod(stop)
    """Is given each unreadable image's error."""
    reads_ahead = True
    """False if there is a pipe among the files, which may keep its reader waiting."""

    def __len__(self) -> int:
        return len(self.paths)

    def fetch(self, row: int, preprocessing: Preprocessing) -> Callable[[], Square]:
        """Does what must be done in the order of the rows. Returns the decoding, which any thread may do."""
        raise NotImplementedError

    def colours(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Returns the eigenvalues and the eigenvectors of the pixels' covariance."""
        sums = ColourSums.zero(self.preprocessing.size)
        for _, square in self.each(range(len(self)), "Measuring the colours"):
            sums.add_image(square.pixels)
        return sums.principal_components()

    @cached_property
    def short_names(self) -> list[str]:
        return short_names(self.classes, self.class_names)

    @cached_property
    def signatures(self) -> Signatures:
        """What tells whether two images are related, for those that can be read."""
        return np.fromiter(starmap(signature, self.each(range(len(self)), "Looking at the photos")), SIGNATURE)

    def read(self, row: int, preprocessing: Preprocessing | None = None) -> Pixels:
        return self.fetch(row, preprocessing or self.preprocessing)().pixels

    def picture(self, row: int) -> Pixels:
        return self.preprocessing.picture(self.read(row))

    def each(self, rows: Sequence[int], title: str) -> Iterator[tuple[int, Square]]:
        """Yields the row and the square of each image that can be read, with a progress bar."""

        def runs() -> Generator[list[Future[Square]], None, None]:
            for first, end in pairwise(range(0, len(rows) + IMAGES_AT_ONCE, IMAGES_AT_ONCE)):
                yield [threads.submit(self.fetch(row, self.preprocessing)) for row in rows[first:end]]

        def readable() -> Iterator[tuple[int, Square]]:
            for done, (row, decoding) in enumerate(zip(rows, chain.from_iterable(ahead), strict=True), 1):
                try:
                    yield row, decoding.result()
                except UnreadableImageError as error:
                    self.on_error(error)
                show(done, len(rows), "")

        with (
            progress(title) as show,
            ThreadPoolExecutor(DEFAULT_THREADS, "alexnet-decode") as threads,
            closing(read_ahead(runs()) if self.reads_ahead else runs()) as ahead,
        ):
            yield from on_one_scale(readable(), lambda row: self.paths[row])


def read_ahead(items: Iterator[Item]) -> Generator[Item, None, None]:
    """Prefetches the items on another thread, whose errors are raised here in their turn. Close it after use."""
    thread = ThreadPoolExecutor(1, "alexnet-feed")
    try:
        coming = deque(thread.submit(next, items, None) for _ in range(BATCHES_AHEAD))
        while (item := coming.popleft().result()) is not None:
            coming.append(thread.submit(next, items, None))
            yield item
    finally:
        thread.shutdown(cancel_futures=True)


def require_classes(images: Images) -> None:
    if len(images.classes) < 2:
        raise AlexNetError(
            f"--data has a single class, '{images.classes[0]}', so there is nothing to learn. "
            "It needs two or more: a folder for each, or a table of labels."
        )


def unseen(digests: Digests | np.uint64, nets: Sequence[WeightsFile]) -> NDArray[np.bool_]:
    """Returns whether each photo is new to all the nets. Only those can measure an error."""
    found = [net.digests.searchsorted(digests, "left") < net.digests.searchsorted(digests, "right") for net in nets]
    return np.asarray(~np.any(found, axis=0))


@dataclass
class Batches:
    """One pass over the images, without those that the nets have learnt from."""

    images: Images
    batch_size: int
    title: str
    wanted: Sequence[int] | None = None
    """The rows to read, by default all."""
    nets: Sequence[WeightsFile] = ()
    rows: list[int] = field(default_factory=list)
    """The rows yielded so far."""
    seen: int = 0
    """The number of images left out so far."""

    def __iter__(self) -> Iterator[tuple[list[int], Pixels]]:
        """Yields each batch's rows and squares."""
        kept = self._unseen()
        while batch := dict(islice(kept, self.batch_size)):
            self.rows += batch
            yield list(batch), np.stack(list(batch.values()))
        if self.seen and not self.rows:
            raise AlexNetError(
                f"The net has learnt from all {self.seen:,} of these photos, so they cannot measure its error. "
                "Give --data other photos. `eval --split train` scores those that it learnt from."
            )

    def _unseen(self) -> Iterator[tuple[int, Pixels]]:
        wanted = range(len(self.images)) if self.wanted is None else self.wanted
        for row, square in self.images.each(wanted, self.title):
            if unseen(np.uint64(square.digest), self.nets):
                yield row, square.pixels
            else:
                self.seen += 1

    def describe(self, noun: str) -> str:
        if self.images.name != WHOLE:
            return f"{len(self.rows):,} {self.images.name} {noun}"
        return f"{'' if self.seen else 'all '}{len(self.rows):,} {noun}"

    def describe_seen(self) -> str:
        return f"Left out {self.seen:,} more, which the net has learnt from."
