"""Class folders as the first release read them, only so that `prepare` knows the sets that it finished."""

from pathlib import Path

from alexnet_cupy.files.paths import is_same_place
from alexnet_cupy.pipelines.sources.folders.splits import exact_folder
from alexnet_cupy.pipelines.sources.label_list import find_val_labels
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES
from alexnet_cupy.pipelines.sources.nearby import is_devkit
from alexnet_cupy.pipelines.sources.source import Hints, Sample, Source, by_name, in_class_order
from alexnet_cupy.pipelines.sources.tables.labeller import label_images
from alexnet_cupy.pipelines.sources.tree import Folder


def read(root: Folder, hints: Hints, ignore: Path | None) -> Source:
    train, val, test = (exact_folder(root, split) for split in SPLIT_NAMES)
    if not (train and (train.folders or val or test)):
        inner = [f for f in root.folders if not is_devkit(f) and not (ignore and is_same_place(f.path, ignore))]
        if len(inner) != 1:
            return Source("class folders with no split", {"train": _in_folders(root)})
        hints.nearby.folders.append(inner[0])
        return read(inner[0], hints, ignore)

    source = Source("class folders", {"train": _in_folders(train)})
    if hints.wants_val and (held_out := val or test):
        classes = set() if hints.labels else set(source.classes)
        samples = [sample for sample in _in_folders(held_out) if sample.key in classes]
        rest = [*held_out.images(), *(file for file, key in _in_folders(held_out) if key not in classes)]
        nearby = hints.nearby.with_folders([held_out])
        if rest and (table := hints.labels or find_val_labels(nearby, rest)):
            samples += label_images(rest, table, source.classes, nearby)
        source.splits["val"] = by_name(samples)
    if val and test and set(source.classes) & {folder.name for folder in test.folders}:
        source.splits["test"] = by_name(_in_folders(test))
    return source


def _in_folders(split: Folder) -> list[Sample]:
    folders = {folder.name: folder for folder in split.folders if not is_devkit(folder)}
    own = ([Sample(file, key) for file in folders[key].all_images()] for key in in_class_order(folders))
    return [sample for samples in own for sample in by_name(samples)]
