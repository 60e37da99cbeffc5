"""Opens a command's images for a network: a prepared set, a folder of classes, or loose photos."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.console import ShowProgress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.deep_samples import SampleRanges
from alexnet_cupy.files.images import NO_DIGESTS, Digests, UnreadableImageError, opened
from alexnet_cupy.inference.classifier import Classifier, Ensemble
from alexnet_cupy.pipelines.dataset.decoding import DEFAULT_THREADS, in_order
from alexnet_cupy.pipelines.dataset.manifest import read_manifest
from alexnet_cupy.pipelines.dataset.photos import PhotoFolder, Photos, is_photos
from alexnet_cupy.pipelines.dataset.split import Split, open_split
from alexnet_cupy.pipelines.sources.tree import Listener, open_folder
from alexnet_cupy.text import composed, storable

log = logging.getLogger(__name__)

Images = Split | Photos

WHOLE = "all"
"""What the split is called when photos that have none are all scored."""

Report = Callable[[AlexNetError], None]


class AllSeenError(AlexNetError):
    """No image is left on which to measure an error."""


@contextmanager
def as_prepared(data: Path, size: int) -> Iterator[Path]:
    """The folder of a prepared set."""
    if is_photos(data):
        with PhotoFolder(data).prepared(size) as folder:
            yield folder
    else:
        yield data


def open_set(data: Path, split: str, ranges: SampleRanges) -> Split:
    """For a net that scales images of more than 8 bits by these ranges."""
    own = read_manifest(data).sample_ranges
    if any(own[kind] != ranges[kind] for kind in own.keys() & ranges.keys()):
        raise AlexNetError(
            f"The images of more than 8 bits in {data} were scaled otherwise than those that the net learnt from. "
            "Give --data the photos themselves."
        )
    return open_split(data, split)


def open_to_search(data: Path, split: str, net: Classifier) -> Images:
    if is_photos(data):
        return PhotoFolder(data).split(split, net.model.input, net.sample_ranges)
    return open_set(data, split, net.sample_ranges)


def open_to_score(data: Path, split: str | None, nets: Sequence[Classifier]) -> tuple[Images, str]:
    """Also the split's name. Unless one is asked for, it is "val". Of photos that have none it is "test", or all."""
    spec, ranges = nets[0].model.input, nets[0].sample_ranges
    if any(net.sample_ranges != ranges for net in nets):
        raise AlexNetError("These nets scale images of more than 8 bits differently. Score each by itself.")
    if not is_photos(data):
        return open_set(data, split or "val", ranges), split or "val"

    photos = PhotoFolder(data, only_to_score=split is None)
    source, fingerprint = photos.source, None
    name = split or next((own for own in ("val", "test") if own in source.splits), WHOLE)
    if split and split not in source.splits:
        raise AlexNetError(f"{data} has no split '{split}'. Choose from: {', '.join(source.splits)}.")
    if source.held_out and name != "test":  # the very photos that `train` holds out
        with photos.prepared(spec.size) as folder:
            images, fingerprint = photos.split(name, spec, ranges, folder), read_manifest(folder).fingerprint
    else:
        images = photos.split("train" if name == WHOLE else name, spec, ranges)
    may_be_seen = name == WHOLE or (name == "val" and source.held_out)
    if may_be_seen and any(net.trained_on not in (None, fingerprint) and not net.digests.size for net in nets):
        log.warning(
            "The weights do not record the photos that they learnt from, so any of those in %s are scored too.%s",
            *(data, " If they were trained on it, --split val scores what they held out." * (name == WHOLE)),
        )
    return images, name


def each_image(images: Images, rows: Sequence[int]) -> Iterator[tuple[int, NDArray[np.uint8], int]]:
    """The row, the square and the digest of each that can be read."""
    if isinstance(images, Photos):
        return images.each(rows)
    squares = (square for batch in in_order(images, 64, rows) for square in batch)
    return zip(rows, squares, images.digests[rows].tolist(), strict=True)


class Batches:
    """One pass over the images, or over some `rows`. Those that a net has `learnt` from are left out."""

    def __init__(
        self,
        images: Images,
        batch_size: int,
        show_progress: ShowProgress,
        rows: Sequence[int] | None = None,
        learnt: Digests = NO_DIGESTS,
    ) -> None:
        self.images, self._batch_size, self._show, self._learnt = images, batch_size, show_progress, learnt
        self._wanted = range(len(images)) if rows is None else rows
        self.rows: list[int] = []
        """Of the images given so far."""
        self.seen = 0
        """How many were left out."""

    def __iter__(self) -> Iterator[tuple[list[int], NDArray[np.uint8]]]:
        """Each batch's rows and squares."""
        unseen = self._unseen()
        while batch := list(islice(unseen, self._batch_size)):
            self.rows += (rows := [row for row, _ in batch])
            yield rows, np.stack([square for _, square in batch])
        if self.seen and not self.rows:
            raise AllSeenError(
                f"The net has learnt from all {self.seen:,} of these photos, so they cannot measure its error. "
                "Give --data other photos. `eval --split train` scores those that it learnt from."
            )

    def _unseen(self) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        for done, (row, square, digest) in enumerate(each_image(self.images, self._wanted), 1):
            place = self._learnt.searchsorted(np.uint64(digest))
            if place < len(self._learnt) and self._learnt[place] == digest:
                self.seen += 1
            else:
                yield row, square
            self._show(done, len(self._wanted), "")

    def describe(self, split: str, noun: str) -> str:
        which = f"{len(self.rows):,}" if split == WHOLE else f"{len(self.rows):,} {split}"
        return f"{'all ' * (split == WHOLE and not self.seen)}{which} {noun}"

    def describe_seen(self) -> str:
        return f"Left out {self.seen:,} more, which the net has learnt from."


def batches_to_score(images: Images, split: str, net: Classifier | Ensemble, show_progress: ShowProgress) -> Batches:
    """An error is measured on photos that the net has not learnt from, unless the training split is asked for."""
    return Batches(images, net.batch_size, show_progress, learnt=NO_DIGESTS if split == "train" else net.digests)


@dataclass(frozen=True)
class PhotoBatch:
    paths: list[Path]
    squares: list[NDArray[np.uint8]]
    """For each classifier, all the photos at its size."""


def find_photos(places: Sequence[Path], report: Report) -> list[Path]:
    """Files as they are given; a folder's images, at any depth, by name."""

    def leave_out(path: str, reason: str) -> None:
        report(UnreadableImageError(path, reason))

    found, listener = [], Listener(on_fault=leave_out)
    for place in places:
        try:
            is_folder = os.path.isdir(place)  # noqa: PTH112 (Path's own raises on a name that is too long)
            paths = sorted(Path(str(f)) for f in open_folder(place, listener).all_images()) if is_folder else [place]
            if not paths:
                raise AlexNetError(f"There are no images in {place}. Check the path.")
            found += paths
        except AlexNetError as error:
            report(error)
    return found


def read_photos(
    paths: Sequence[Path], classifiers: Sequence[Classifier], report: Report, batch_size: int
) -> Iterator[PhotoBatch]:
    """A batch at a time. An unreadable file is reported and left out."""

    def read(path: Path) -> list[NDArray[np.uint8]]:
        with opened(path) as photo:
            return [classifier.square(photo) for classifier in classifiers]

    with ThreadPoolExecutor(DEFAULT_THREADS, "alexnet-decode") as threads:
        for start in range(0, len(paths), batch_size):
            readable, squares = [], []
            for path, reading in [(path, threads.submit(read, path)) for path in paths[start : start + batch_size]]:
                try:
                    squares.append(reading.result())
                    readable.append(path)
                except AlexNetError as error:
                    report(error)
            if readable:
                yield PhotoBatch(readable, [np.stack(own) for own in zip(*squares, strict=True)])


def label_from_path(path: Path, classes: Sequence[str]) -> int | None:
    """Known if the photo lies in its class's folder, or else is named like ImageNet's n01440764_18.JPEG."""
    wnid = re.match(r"n\d{8}(?=_)", path.name)
    keys = (storable(path.absolute().parent.name), wnid and wnid[0])
    spelt = [composed(key) for key in classes]
    return next((spelt.index(composed(key)) for key in keys if key and composed(key) in spelt), None)
