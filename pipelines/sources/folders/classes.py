"""A folder for each class, and the way to them through the folders that only wrap them."""

import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from weakref import WeakKeyDictionary

from alexnet_cupy.files.text import composed
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.names import is_annotations, is_container, is_unlikely_class
from alexnet_cupy.pipelines.sources.nearby import is_devkit
from alexnet_cupy.pipelines.sources.source import Sample, by_name, in_class_order
from alexnet_cupy.pipelines.sources.tree import Folder

_OUR_FILES = re.compile(r"(last|best|index|train-00000)\.h5")
_known: WeakKeyDictionary[Folder, bool] = WeakKeyDictionary()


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
        inner = [inner for inner in reversed(folder.folders) if not inner.is_archive]
        masks = [f for f in inner if is_annotations(f.name) and any(are_masks_of(f, other) for other in inner)]
        waiting += [f for f in inner if f not in masks]


def are_masks_of(annotations: Folder, folder: Folder) -> bool:
    """`photos` and `labels` may be two classes, so there the files' names must show it."""
    if not is_container(folder.name) or folder.name.lower() == "train":
        return False
    stems = {image.stem for image in folder.images()}
    return is_unlikely_class(folder.name) or any(mask.stem in stems for mask in annotations.all_images())


def with_pictures(folder: Folder) -> list[Folder]:
    return [inner for inner in folder.folders if not is_devkit(inner) and has_pictures(inner)]


def has_pictures(folder: Folder) -> bool:
    """It is asked of each folder on a way that may be long, so what a search learns is kept."""
    path = [(folder, iter(folder.folders))] if folder not in _known else []
    while path:
        current, rest = path[-1]
        if _known.get(current) or (current.images() and not is_ours(current)):
            _known.update((above, True) for above, _ in path)
            break
        if inner := next((f for f in rest if not f.is_archive and _known.get(f, True)), None):
            path.append((inner, iter(inner.folders)))
        else:
            _known[path.pop()[0]] = False
    return _known[folder]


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
