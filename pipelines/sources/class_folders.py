"""A folder for each class, and the way to them through the folders that only wrap them."""

import re
from collections.abc import Collection, Iterator
from itertools import chain, islice

from alexnet_cupy.files.text import composed
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.names import is_annotations, is_container
from alexnet_cupy.pipelines.sources.nearby import is_devkit
from alexnet_cupy.pipelines.sources.source import Sample, by_name, in_class_order
from alexnet_cupy.pipelines.sources.tree import Folder

_OUR_FILES = re.compile(r"(last|best|index|train-00000)\.h5")


def in_class_folders(split: Folder) -> list[Sample]:
    folders = {folder.name: folder for folder in with_pictures(split)}
    return [
        sample
        for key in in_class_order(folders)
        for sample in by_name([Sample(file, key) for file in pictures(folders[key])])
    ]


def pictures(folder: Folder) -> Iterator[File]:
    """At any depth, without the masks that lie beside a folder of images, and without a run's curves."""
    waiting = [folder]
    while waiting:
        if (images := (folder := waiting.pop()).images()) and not is_ours(folder):
            yield from images
        has_originals = any(is_container(inner.name) for inner in folder.folders)
        waiting += [
            inner
            for inner in reversed(folder.folders)
            if not (inner.is_archive or (has_originals and is_annotations(inner.name)))
        ]


def with_pictures(folder: Folder) -> list[Folder]:
    return [inner for inner in folder.folders if not is_devkit(inner) and next(pictures(inner), None)]


def is_ours(folder: Folder) -> bool:
    """A run or a prepared set."""
    return any(_OUR_FILES.fullmatch(file.name) for file in folder.files)


def is_flat(folder: Folder) -> bool:
    """Whether it has images of its own, and its subfolders have no more than that."""
    loose = len(folder.images())
    nested = chain.from_iterable(map(pictures, folder.folders))
    return loose > 0 and next(islice(nested, loose, None), None) is None


def way_in(folder: Folder, classes: Collection[str] = ()) -> list[Folder]:
    """From `folder` down to that which holds the classes, or else the images."""
    way, known = [folder], set(map(composed, classes))
    while len(inner := with_pictures(folder) or [f for f in folder.folders if not is_devkit(f)]) == 1:
        [only] = inner
        if composed(only.name) in known or is_ours(only):
            break
        is_wrapper = is_container(only.name) or only.name == folder.name or only.name.startswith("ILSVRC")
        if len(with_pictures(only)) < 2 and (is_flat(folder) or (is_flat(only) and not is_wrapper)):
            break
        way.append(folder := only)
    return way
