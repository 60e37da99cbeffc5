"""Telling which layout a folder has, and checking what comes of reading it."""

from pathlib import Path

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.paths import is_same_place
from alexnet_cupy.pipelines.sources import class_folders, ilsvrc, kaggle, parquet, tiny_imagenet, webdataset
from alexnet_cupy.pipelines.sources.archives import SUFFIX
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.hold_out import DEFAULT_FRACTION, hold_out
from alexnet_cupy.pipelines.sources.nearby import Nearby, is_devkit
from alexnet_cupy.pipelines.sources.source import SPLIT_NAMES, Hints, Source
from alexnet_cupy.pipelines.sources.tree import Folder, Listener, file_at, open_folder

# The most particular first. Each returns None for a folder that is not of its kind.
_LAYOUTS = (ilsvrc.read, kaggle.read, tiny_imagenet.read, parquet.read, webdataset.read, class_folders.read)


def read_source(
    path: Path,
    labels: Path | None = None,
    val_fraction: float | None = None,
    *,
    ignore: Path | None = None,
    listener: Listener | None = None,
) -> Source:
    """List and label every image, decoding none, so that a mistake shows before the long work starts."""
    if val_fraction is not None and not 0 < val_fraction < 1:
        raise AlexNetError(f"--val-fraction is {val_fraction}. Give a number between 0 and 1, such as 0.1.")
    if val_fraction and labels:
        raise AlexNetError("--labels and --val-fraction are two ways to get a validation split. Give one.")
    root = open_folder(kaggle.top_of_tree(path), listener)
    label_file, beside_labels = _open_labels(labels) if labels else (None, [])
    hints = Hints(Nearby([*beside_labels, root]), label_file, wants_val=val_fraction is None)
    source = _read_layout(root, hints, ignore)
    source.readable_names |= hints.nearby.readable_names()

    if source.labelled_by:
        source.remarks.append(f"Validation labels come from {source.labelled_by}.")
    elif labels:
        raise AlexNetError(f"{path} has no validation folder for {labels} to label. Leave out --labels.")
    if "val" not in source.splits:
        fraction = val_fraction or DEFAULT_FRACTION
        source.splits["train"], source.splits["val"] = hold_out(source.splits["train"], fraction)
        source.remarks.append(f"Validation takes {fraction:.3g} of each training class.")
    source.splits = {split: source.splits[split] for split in SPLIT_NAMES if split in source.splits}
    _check_classes(source)
    for samples in source.splits.values():
        if samples[0].file.store.sequential:
            samples.sort(key=lambda sample: sample.file.position)
            samples.sort(key=lambda sample: sample.file.store.path)
    return source


def _read_layout(root: Folder, hints: Hints, ignore: Path | None) -> Source:
    while True:
        for read in _LAYOUTS:
            if source := read(root, hints):
                return source
        inner = [f for f in root.folders if not is_devkit(f) and not (ignore and is_same_place(f.path, ignore))]
        if len(inner) != 1 or root.folder(SPLIT_NAMES["val"]):
            return class_folders.read_bare(root)
        root = inner[0]  # a wrapper, as most archives have
        hints.nearby.folders.append(root)


def _open_labels(path: Path) -> tuple[File, list[Folder]]:
    """The label file, given as itself or as a devkit, and where to look for what explains it."""
    if not (path.is_dir() or SUFFIX.search(path.name) or path.name == "meta.mat"):
        return file_at(path), [open_folder(path.parent)]
    devkit = open_folder(path.parent if path.name == "meta.mat" else path)
    places = [devkit, *(folder for folder in devkit.folders if folder.name == "data")]
    if file := Nearby(places).file(r".*validation_ground_truth\.txt"):
        return file, places
    raise AlexNetError(f"{path} is not a devkit with validation labels. Give --labels the label file itself.")


def _check_classes(source: Source) -> None:
    known = set(source.classes)
    for split, samples in source.splits.items():
        if not samples:
            raise AlexNetError(f"The source's {split} split has no images. Fill it or remove it.")
        if strangers := [sample for sample in samples if sample.key not in known]:
            file, key = strangers[0]
            raise AlexNetError(
                f"{len(strangers):,} {split} image(s) are in classes that training lacks, such as {file} in "
                f"'{key[:50]}'. Add those classes to training, correct the labels or remove the images."
            )
