"""The photos that `predict` and `neighbours` are given: files and folders, with no `prepare`."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.images import UnreadableImageError, opened
from alexnet_cupy.files.text import composed, storable
from alexnet_cupy.inference.classifier import Classifier
from alexnet_cupy.pipelines.feeds.pillow_feed import DEFAULT_THREADS
from alexnet_cupy.pipelines.sources.tree import Listener, open_folder

Report = Callable[[AlexNetError], None]


@dataclass(frozen=True)
class Photos:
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
) -> Iterator[Photos]:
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
                yield Photos(readable, [np.stack(own) for own in zip(*squares, strict=True)])


def label_from_path(path: Path, classes: Sequence[str]) -> int | None:
    """Known if the photo lies in its class's folder, or else is named like ImageNet's n01440764_18.JPEG."""
    wnid = re.match(r"n\d{8}(?=_)", path.name)
    keys = (storable(path.absolute().parent.name), wnid and wnid[0])
    spelt = [composed(key) for key in classes]
    return next((spelt.index(composed(key)) for key in keys if key and composed(key) in spelt), None)
