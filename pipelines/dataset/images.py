"""`Images`: rows of images as a net sees them. A prepared `Split` and a user's `Files` are its two forms."""

import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.console import progress
from alexnet_cupy.errors import AlexNetError, UnreadableImageError
from alexnet_cupy.files.images import NO_SPECTRA, Digests, Spectra
from alexnet_cupy.files.preprocessing import Pixels, Preprocessing, Square, on_one_scale
from alexnet_cupy.inference.estimates import Outcomes
from alexnet_cupy.limits import CORES
from alexnet_cupy.pipelines.dataset.colours import ColourSums
from alexnet_cupy.pipelines.dataset.related import BENCHMARK_OVERLAP, Looks, find_related, with_subjects
from alexnet_cupy.pipelines.dataset.similarity import SIGNATURE, Numbers, Signatures, signature
from alexnet_cupy.pipelines.dataset.spectra import are_among, spectra_of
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
    subjects: NDArray[np.uint64]
    fingerprint: str
    is_benchmark = False
    settled_groups: Numbers | None = None
    """Known if the splits were drawn with all photos in view."""
    has_relative_in_training: NDArray[np.bool_] | bool = False
    """True only where the splits could not be drawn otherwise."""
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
        """What tells whether two images are related."""
        deque(self.each_signed("Looking at the photos"), maxlen=0)
        return self.signatures

    @cached_property
    def digests(self) -> Digests:
        return self.signatures["digest"]

    @cached_property
    def groups(self) -> Numbers:
        return groups_of(self)

    @property
    def is_signed(self) -> bool:
        """Whether the groups can be had without another pass."""
        return self.settled_groups is not None or "signatures" in vars(self)

    def spectra(self) -> Spectra:
        return spectra_of(self.signatures["thumbnail"])

    def identities(self) -> NDArray[np.uint64]:
        """Returns the digests. A set that has none numbers its images instead."""
        first = np.uint64(zlib.crc32(f"{self.fingerprint} {self.name}".encode()) << 32) if 0 in self.digests else 0
        return np.where(self.digests, self.digests, first + np.arange(len(self), dtype=np.uint64))

    def read(self, row: int, preprocessing: Preprocessing | None = None) -> Pixels:
        return self.fetch(row, preprocessing or self.preprocessing)().pixels

    def picture(self, row: int) -> Pixels:
        return self.preprocessing.picture(self.read(row))

    def each_signed(self, title: str) -> Iterator[tuple[int, Square]]:
        """As `each`, for all rows. It keeps their signatures, which saves a pass."""
        signatures = np.zeros(len(self), SIGNATURE)
        for row, square in self.each(range(len(self)), title):
            signatures[row] = signature(square)
            yield row, square
        vars(self).setdefault("signatures", signatures)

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
            "It needs two or more: a folder for each, a table of labels, or file names for `prepare --layout`."
        )


def groups_of(*splits: Images) -> Numbers:
    """Returns a number that related images share, for the splits' rows end to end."""
    if len(settled := [split.settled_groups for split in splits if split.settled_groups is not None]) == len(splits):
        return np.concatenate(settled)
    signatures, labels, subjects = (
        np.concatenate([getattr(split, name) for split in splits]) for name in ("signatures", "labels", "subjects")
    )
    groups, rows = np.arange(len(labels)), np.flatnonzero(signatures["is_read"])
    paths = [path for split in splits for path in split.paths]
    groups[rows] = rows[find_related(Looks.of(signatures[rows], labels[rows], [paths[row] for row in rows])).groups]
    return with_subjects(groups, subjects)


def unseen(images: Images, nets: Sequence[WeightsFile]) -> NDArray[np.bool_]:
    """Returns whether each photo is unrelated to all that the nets have learnt from, and so can measure an error."""
    is_seen = np.zeros(len(images), np.bool_)
    spectra = images.spectra() if any(net.spectra.size for net in nets) else NO_SPECTRA
    for net in nets:
        if net.digests.size:
            is_seen |= np.isin(images.digests, net.digests)
        if net.spectra.size:
            is_seen |= are_among(spectra, net.spectra) | images.has_relative_in_training
    if is_seen.mean() <= BENCHMARK_OVERLAP * images.is_benchmark:
        return np.ones_like(is_seen)
    return ~np.isin(images.groups, images.groups[is_seen])


@dataclass
class Batches:
    """One pass over the images."""

    images: Images
    batch_size: int
    title: str
    wanted: Sequence[int] | None = None
    """The rows to read, by default all."""
    rows: list[int] = field(default_factory=list, init=False)
    """The rows yielded so far."""

    def __iter__(self) -> Iterator[tuple[list[int], Pixels]]:
        """Yields each batch's rows and squares."""
        squares = ((row, square.pixels) for row, square in self._squares())
        while batch := dict(islice(squares, self.batch_size)):
            self.rows += batch
            yield list(batch), np.stack(list(batch.values()))

    def _squares(self) -> Iterator[tuple[int, Square]]:
        return self.images.each(range(len(self.images)) if self.wanted is None else self.wanted, self.title)


class Scoring(Batches):
    """The pass that measures an error. It leaves out the photos that these nets have learnt from, and relatives."""

    def __init__(self, images: Images, batch_size: int, nets: Sequence[WeightsFile]) -> None:
        is_new = unseen(images, nets)
        super().__init__(images, batch_size, "Scoring", np.flatnonzero(is_new).tolist())
        self.seen = int(np.sum(~is_new))

    def _squares(self) -> Iterator[tuple[int, Square]]:
        squares = super()._squares() if self.seen or self.images.is_signed else self.images.each_signed(self.title)
        if not (first := next(squares, None)):
            raise AlexNetError(
                f"The net has learnt from all {self.seen:,} of these photos, or from their copies, so they cannot "
                "measure its error. Give --data other photos. `eval --split train` scores those that it learnt from."
            )
        return chain([first], squares)

    def outcomes(self, predictions: NDArray[Any], classes: int) -> Outcomes:
        """Takes a net's best predictions for the rows that were yielded."""
        images, rows = self.images, self.rows
        return Outcomes(images.labels[rows], predictions, classes, images.groups[rows], images.identities()[rows])

    def describe(self, noun: str) -> str:
        if self.images.name != WHOLE:
            return f"{len(self.rows):,} {self.images.name} {noun}"
        return f"{'' if self.seen else 'all '}{len(self.rows):,} {noun}"

    def describe_seen(self) -> str:
        return f"Left out {self.seen:,} more, which the net has learnt from or which are related to those."
