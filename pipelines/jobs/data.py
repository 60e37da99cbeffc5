"""Opens a command's images for a trained network: a prepared set, photos in class folders, or loose photos."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.console import progress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.deep_samples import SampleRanges
from alexnet_cupy.files.images import NO_DIGESTS, Digests, UnreadableImageError, opened
from alexnet_cupy.inference.classifier import Classifier, Pixels
from alexnet_cupy.pipelines.dataset.decoding import DEFAULT_THREADS, in_order
from alexnet_cupy.pipelines.dataset.manifest import read_manifest
from alexnet_cupy.pipelines.dataset.photos import PhotoFolder, Photos, is_photos
from alexnet_cupy.pipelines.dataset.split import ScaledSplit, Split, open_split
from alexnet_cupy.pipelines.sources.tree import ScanCallbacks, open_folder

log = logging.getLogger(__name__)

Images = Split | Photos
OnError = Callable[[AlexNetError], None]

WHOLE = "all"
"""The split's name when photos have no splits, and so are all scored."""


class AllSeenError(AlexNetError):
    """No image is left on which to measure an error."""


def as_prepared(data: Path, size: int) -> AbstractContextManager[Path]:
    """Gives the folder of a prepared set. Photos are prepared into a temporary one."""
    return PhotoFolder(data).prepared(size) if is_photos(data) else nullcontext(data)


def open_set(data: Path, split: str, ranges: SampleRanges, scaled_to: int | None = None) -> Split:
    """Opens a prepared split for a net that scales images of more than 8 bits by these ranges."""
    stored = read_manifest(data).sample_ranges
    if any(stored[kind] != ranges[kind] for kind in stored.keys() & ranges.keys()):
        raise AlexNetError(
            f"The images of more than 8 bits in {data} were scaled otherwise than those that the net learnt from. "
            "Give --data the photos themselves."
        )
    return ScaledSplit(data, split, scaled_to) if scaled_to else open_split(data, split)


def open_set_for(net: Classifier, data: Path, split: str) -> Split:
    return open_set(data, split, net.header.sample_ranges, net.model.input.size if net.fit == "whole" else None)


def open_to_search(data: Path, splits: Sequence[str], net: Classifier) -> list[Images]:
    if is_photos(data):
        photos = PhotoFolder(data)
        return [photos.split(split, net.model.input, net.header.sample_ranges) for split in splits]
    return [open_set_for(net, data, split) for split in splits]


def open_to_score(data: Path, split: str | None, nets: Sequence[Classifier]) -> "Batches":
    """Opens the requested split, by default "val". For photos that have none, the default is "test", or else all.

    Photos that any of the nets has learnt from are left out, unless the training split is requested.
    """
    ranges = nets[0].header.sample_ranges
    if any(net.header.sample_ranges != ranges for net in nets):
        raise AlexNetError("These nets scale images of more than 8 bits differently. Score each by itself.")
    if len(sizes := sorted({net.model.input.size for net in nets})) > 1:
        raise AlexNetError(f"These nets take images of {sizes[0]} and {sizes[-1]} pixels. Score each by itself.")
    images: Images
    if is_photos(data):
        images, split = _photos_to_score(data, split, nets)
    else:
        split = split or "val"
        images = open_set_for(nets[0], data, split)
    learnt = NO_DIGESTS if split == "train" else np.unique(np.concatenate([net.header.digests for net in nets]))
    return Batches(images, nets[0].batch_size, "Scoring", learnt=learnt, split=split)


def _photos_to_score(data: Path, split: str | None, nets: Sequence[Classifier]) -> tuple[Photos, str]:
    spec, ranges = nets[0].model.input, nets[0].header.sample_ranges
    photos = PhotoFolder(data, only_to_score=split is None)
    source, fingerprint = photos.source, None
    name = split or next((name for name in ("val", "test") if name in source.splits), WHOLE)
    if split and split not in source.splits:
        raise AlexNetError(f"{data} has no split '{split}'. Choose from: {', '.join(source.splits)}.")
    if source.held_out and name != "test":  # the very photos that `train` holds out
        with photos.prepared(nets[0].header.model.input.size) as folder:
            images, fingerprint = photos.split(name, spec, ranges, folder), read_manifest(folder).fingerprint
    else:
        images = photos.split("train" if name == WHOLE else name, spec, ranges)
    may_be_seen = name == WHOLE or (name == "val" and source.held_out)
    without_digests = [net.header for net in nets if not net.header.digests.size]
    if may_be_seen and any(header.trained_on not in (None, fingerprint) for header in without_digests):
        hint = " If they were trained on it, --split val scores what they held out." if name == WHOLE else ""
        message = "The weights do not record the photos that they learnt from, so any of those in %s are scored too.%s"
        log.warning(message, data, hint)
    return images, name


def each_image(images: Images, rows: Sequence[int]) -> Iterator[tuple[int, Pixels, int]]:
    """Yields the row, the square and the digest of each image that can be read."""
    if isinstance(images, Photos):
        return images.each(rows)
    squares = (square for batch in in_order(images, 64, rows) for square in batch)
    return zip(rows, squares, images.digests[rows].tolist(), strict=True)


def is_seen(digests: Digests | np.uint64, learnt: Digests) -> NDArray[np.bool_]:
    """Returns whether each photo is among those that a net has `learnt` from, whose digests are sorted."""
    return np.asarray(learnt.searchsorted(digests, "left") < learnt.searchsorted(digests, "right"))


@dataclass
class Batches:
    """One pass over the images, with a progress bar. Images that a net has `learnt` from are left out."""

    images: Images
    batch_size: int
    title: str
    every: int = 1
    """Only every n-th image is read."""
    learnt: Digests = field(default_factory=lambda: NO_DIGESTS)
    split: str = WHOLE
    rows: list[int] = field(default_factory=list)
    """The rows yielded so far."""
    seen: int = 0
    """The number of images left out so far."""

    def __iter__(self) -> Iterator[tuple[list[int], Pixels]]:
        """Yields each batch's rows and squares."""
        unseen = self._unseen()
        while batch := list(islice(unseen, self.batch_size)):
            rows = [row for row, _ in batch]
            self.rows += rows
            yield rows, np.stack([square for _, square in batch])
        if self.seen and not self.rows:
            raise AllSeenError(
                f"The net has learnt from all {self.seen:,} of these photos, so they cannot measure its error. "
                "Give --data other photos. `eval --split train` scores those that it learnt from."
            )

    def _unseen(self) -> Iterator[tuple[int, Pixels]]:
        wanted = range(0, len(self.images), self.every)
        with progress(self.title) as show:
            for done, (row, square, digest) in enumerate(each_image(self.images, wanted), 1):
                if is_seen(np.uint64(digest), self.learnt):
                    self.seen += 1
                else:
                    yield row, square
                show(done, len(wanted), "")

    def describe(self, noun: str) -> str:
        if self.split != WHOLE:
            return f"{len(self.rows):,} {self.split} {noun}"
        return f"{'' if self.seen else 'all '}{len(self.rows):,} {noun}"

    def describe_seen(self) -> str:
        return f"Left out {self.seen:,} more, which the net has learnt from."


def find_photos(places: Sequence[Path], on_error: OnError) -> list[Path]:
    """Returns the files as given, with each folder replaced by its images at any depth, sorted by name."""
    found, callbacks = [], ScanCallbacks(on_fault=lambda path, reason: on_error(UnreadableImageError(path, reason)))
    for place in places:
        try:
            is_folder = os.path.isdir(place)  # noqa: PTH112 (Path's own raises on a name that is too long)
            paths = sorted(Path(str(f)) for f in open_folder(place, callbacks).all_images()) if is_folder else [place]
            if not paths:
                raise AlexNetError(f"There are no images in {place}. Check the path.")
            found += paths
        except AlexNetError as error:
            on_error(error)
    return found


def read_photos(
    paths: Sequence[Path], nets: Sequence[Classifier], on_error: OnError, batch_size: int
) -> Iterator[tuple[list[Path], list[Pixels]]]:
    """Yields a batch of readable paths, and their squares at each net's size. Other files go to `on_error`."""

    def read(path: Path) -> list[Pixels]:
        with opened(path) as photo:
            return [net.square(photo) for net in nets]

    with ThreadPoolExecutor(DEFAULT_THREADS, "alexnet-decode") as threads:
        for start in range(0, len(paths), batch_size):
            readable, squares = [], []
            for path, reading in [(path, threads.submit(read, path)) for path in paths[start : start + batch_size]]:
                try:
                    squares.append(reading.result())
                    readable.append(path)
                except AlexNetError as error:
                    on_error(error)
            if readable:
                yield readable, [np.stack(for_net) for for_net in zip(*squares, strict=True)]
