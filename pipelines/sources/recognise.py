"""Telling which layout a folder has, and checking what comes of reading it."""

import re
from pathlib import Path

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.paths import is_same_place
from alexnet_cupy.pipelines.sources import cifar, class_checks, ilsvrc, kaggle, parquet, tiny_imagenet, webdataset
from alexnet_cupy.pipelines.sources.archives import SUFFIX
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.folders import as_released
from alexnet_cupy.pipelines.sources.folders import layouts as folder_layouts
from alexnet_cupy.pipelines.sources.folders.classes import with_pictures
from alexnet_cupy.pipelines.sources.folders.left_out import remarks_on_the_rest
from alexnet_cupy.pipelines.sources.hold_out import DEFAULT_FRACTION, hold_out
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES
from alexnet_cupy.pipelines.sources.nearby import WNID, Nearby, is_devkit
from alexnet_cupy.pipelines.sources.source import ColumnFlags, Hints, Source, in_reading_order
from alexnet_cupy.pipelines.sources.tree import Folder, Listener, file_at, open_folder

# The most particular first. Each returns None for a folder that is not of its kind.
_LAYOUTS = (
    ilsvrc.read,
    kaggle.read,
    tiny_imagenet.read,
    cifar.read,
    parquet.read,
    webdataset.read,
    folder_layouts.read,
)


def read_source(
    path: Path,
    labels: Path | None = None,
    val_fraction: float | None = None,
    columns: ColumnFlags | None = None,
    *,
    only_to_score: bool = False,
    ignore: Path | None = None,
    listener: Listener | None = None,
) -> Source:
    """List and label every image, decoding none, so that a mistake shows before the long work starts.

    A source that is `only_to_score` and has no splits stays whole, as "train".
    """
    root, hints = _open(path, labels, val_fraction, columns or ColumnFlags(), listener)
    source = _read_layout(root, hints._replace(only_to_score=only_to_score), ignore)
    _require_flags_used(source, hints, path)
    class_checks.merge_spellings(source)
    source.remarks += remarks_on_the_rest(root, source)
    stays_whole = only_to_score and not source.is_split
    source.warnings += [] if stays_whole else class_checks.doubts(source)
    return _finish(source, root, hints, None if stays_whole else val_fraction or DEFAULT_FRACTION)


def read_as_released(path: Path, labels: Path | None, val_fraction: float | None, ignore: Path) -> Source:
    root, hints = _open(path, labels, val_fraction, ColumnFlags(), None)
    return _finish(as_released.read(root, hints, ignore), root, hints, val_fraction or DEFAULT_FRACTION)


def _open(
    path: Path, labels: Path | None, val_fraction: float | None, columns: ColumnFlags, listener: Listener | None
) -> tuple[Folder, Hints]:
    if val_fraction is not None and not 0 < val_fraction < 1:
        raise AlexNetError(f"--val-fraction is {val_fraction}. Give a number between 0 and 1, such as 0.1.")
    root = open_folder(kaggle.top_of_tree(path), listener)
    label_file, beside_labels = _open_labels(labels) if labels else (None, [])
    return root, Hints(Nearby([*beside_labels, root]), label_file, columns, wants_val=val_fraction is None)


def _open_labels(path: Path) -> tuple[File, list[Folder]]:
    """The label file, given as itself or as a devkit, and where to look for what explains it."""
    if not (path.is_dir() or SUFFIX.search(path.name) or path.name == "meta.mat"):
        return file_at(path), [open_folder(path.parent)]
    devkit = open_folder(path.parent if path.name == "meta.mat" else path)
    places = [devkit, *(folder for folder in devkit.folders if folder.name == "data")]
    if file := Nearby(places).file(r".*validation_ground_truth\.txt"):
        return file, places
    raise AlexNetError(f"{path} is not a devkit with validation labels. Give --labels the label file itself.")


def _read_layout(top: Folder, hints: Hints, ignore: Path | None) -> Source:
    root = top
    while True:
        for read in _LAYOUTS:
            if source := read(root, hints):
                return source
        inner = [f for f in root.folders if not is_devkit(f) and not (ignore and is_same_place(f.path, ignore))]
        if len(inner := cifar.one_of(inner)) > 1:
            inner = with_pictures(root)
        if len(inner) != 1 or root.folder(SPLIT_NAMES["val"]):
            return folder_layouts.read_unsplit(top, hints)
        root = inner[0]  # a wrapper, as most archives have
        hints.nearby.folders.append(root)


def _require_flags_used(source: Source, hints: Hints, path: Path) -> None:
    if hints.labels and hints.labels not in source.tables:
        if not hints.wants_val:
            raise AlexNetError(
                f"{hints.labels} does not label the training images, so --labels and --val-fraction are two ways "
                "to get a validation split. Give one."
            )
        whose = "no validation folder" if "val" not in source.splits else "no images"
        raise AlexNetError(f"{path} has {whose} for {hints.labels} to label. Check that file, or leave out --labels.")
    if any(hints.columns) and not source.tables:
        raise AlexNetError(f"No table in {path} labels its images by those columns. Name one with --labels.")


def _finish(source: Source, root: Folder, hints: Hints, fraction: float | None) -> Source:
    source.root = root.path
    if any(re.fullmatch(WNID, key) for key in source.classes):
        source.readable_names |= hints.nearby.readable_names()
    class_checks.require_known_classes(source)
    if fraction and "val" not in source.splits:
        source.pool = source.splits["train"]
        source = source.holding_out(hold_out(source.pool, fraction))
        source.remarks.append(f"Validation takes {fraction:.3g} of each training class.")
    source.splits = {split: in_reading_order(source.splits[split]) for split in SPLIT_NAMES if split in source.splits}
    return source
