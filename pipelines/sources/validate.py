"""Every image is used, or is left out by a rule and counted. Otherwise the source is refused."""

import re
from collections.abc import Iterator

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.text import some
from alexnet_cupy.pipelines.sources.folders import with_photos
from alexnet_cupy.pipelines.sources.label_files import unread_format
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, SPLIT_TITLES, is_unlikely_class
from alexnet_cupy.pipelines.sources.proposals import Proposals
from alexnet_cupy.pipelines.sources.settle import training_classes
from alexnet_cupy.pipelines.sources.source import UNLABELLED, Flags, ImageTable, Row

_WAY_OUT = "Put each class's images in a folder of its own, or give --labels a table of file names and classes."
_PIXELS = re.compile(rb"(\d+(\.\d+)?[ ,;\t]){200}")
FEW_IMAGES, FEW_FRACTION = 5, 0.01


def validate(table: ImageTable, files: list[Proposals], flags: Flags) -> None:
    """Leaves only the rows that have a split and a class."""
    doubt = next(
        (own.doubts["labels"] for own in sorted(files, key=lambda own: -own.rank) if "labels" in own.doubts), None
    )
    if not (classes := set(training_classes(table.rows))):
        raise doubt if doubt and table.rows else AlexNetError(_why_no_classes(table, flags))
    if table.doubt:
        raise AlexNetError(table.doubt)
    _leave_out(table, [row for row in table.rows if row.label == UNLABELLED], "which are marked as having no label")
    for split in ("val", "test"):
        _check_held_out(table, split, classes, doubt)

    kept, rest = [row for row in table.rows if row.split and row.label], _without_class(table.rows)
    tables = {row.file.folder: row.label.reason for row in kept if row.label and row.label.reason} if rest else {}
    if missing := [row for row in rest if row.file.folder in tables]:
        raise doubt or _no_label(missing, tables[missing[0].file.folder], len(missing) + len(kept))
    # Thumbnails beside the images of a table, or the whole set once more in some folder.
    names = {(row.file.name, None if tables else row.file.size) for row in kept} if rest else set()
    strays = [row for row in rest if (row.file.name, None if tables else row.file.size) not in names]
    if len(strays) > max(min(FEW_IMAGES, len(kept) / 4), FEW_FRACTION * len(kept)) and not (
        flags.labels or flags.class_depth
    ):
        raise AlexNetError(
            f"{len(strays):,} images in {_places(strays)} are in no class or in no split. Move them, or give the folder "
            f"that holds the classes. To go on without them, give --labels {next(iter(tables.values()), 'folders')}."
        )
    _leave_out(table, rest, "which are in no class")
    if unused := [path for path in table.unused if not any(f"{own.file}".startswith(f"{path}/") for own in files)]:
        table.remarks.append(f"Left out {some(sorted(unused), 10)}.")


def _without_class(rows: list[Row]) -> list[Row]:
    return [row for row in rows if not (row.split and row.label)]


def _check_held_out(table: ImageTable, split: str, classes: set[str], doubt: AlexNetError | None) -> None:
    """Only a folder that is plainly called `val` must have labels. Any other may be left out."""
    rows, folder = [row for row in table.rows if row.is_in(split)], table.split_folders.get(split)
    is_required = (
        split == "val" and folder and re.fullmatch(f"{SPLIT_NAMES['val']}|ILSVRC.*", folder.name, re.IGNORECASE)
    )
    if is_required and not rows:
        raise AlexNetError(f"{folder} holds no images. Fill it, or validate with --val-fraction 0.1.")
    unlabelled = _without_class(rows)
    strangers = [(row.file, row.label.value) for row in rows if row.label and row.label.value not in classes]
    if len(unlabelled) + len(strangers) == len(rows) and not is_required:
        why = "none of training's classes" if len({key for _, key in strangers}) > 1 else "no labels"
        _leave_out(table, rows, f"which have {why}")
    elif unlabelled and split == "val":
        if file := next((row.label.reason for row in rows if row.label and row.label.reason), None):
            raise doubt or _no_label(unlabelled, file, len(rows))
        raise doubt or AlexNetError(
            f"{len(unlabelled):,} image(s) in {folder or _places(unlabelled)} have no labels. Put the devkit or a label file "
            "beside the folder, name one with --labels, or validate with --val-fraction 0.1 instead."
        )
    elif strangers:
        raise AlexNetError(
            f"{len(strangers):,} {SPLIT_TITLES[split]} image(s) are in classes that training lacks, such as {strangers[0][0]} "
            f"in '{strangers[0][1][:50]}'. Add those classes to training, correct the labels or remove the images."
        )
    else:
        _leave_out(table, unlabelled, "which have no labels")


def _leave_out(table: ImageTable, rows: list[Row], why: str) -> None:
    if rows:
        gone = set(map(id, rows))
        table.rows = [row for row in table.rows if id(row) not in gone]
        table.remarks.append(f"Left out {len(rows):,} image(s) in {_places(rows)}, {why}.")


def _places(rows: list[Row]) -> str:
    return some(sorted({row.file.folder for row in rows}), 3)


def _no_label(rows: list[Row], file: object, total: int) -> AlexNetError:
    return AlexNetError(
        f"{file} has no label for {len(rows):,} of {total:,} images, such as {min(str(row.file) for row in rows)}. "
        "Label those, remove them, or give the right file with --labels."
    )


def _why_no_classes(table: ImageTable, flags: Flags) -> str:
    if "train" not in table.ways:
        return f"The {table.layout} have no training images. Add them."
    parent, images = table.ways["train"][-1], sum(row.is_in("train") for row in table.rows)
    if flags.class_depth and images:
        return f"No folder with images lies {flags.class_depth} level(s) below {parent}. Give a lower --class-depth."
    if parts := [folder.name for folder in with_photos(parent) if is_unlikely_class(folder.name)]:
        return f"The folders in {parent} ({some(parts)}) are a data set's parts, not classes. {_WAY_OUT}"
    if images:
        return f"{parent} holds {images:,} images but no class folders. {_WAY_OUT}"
    return next(_unread_files(table), f"{parent} holds no images. {_WAY_OUT}")


def _unread_files(table: ImageTable) -> Iterator[str]:
    for file in (file for place in table.ways["train"] for folder in place.walk() for file in folder.files):
        is_pixels = file.extension in ("csv", "tsv") and _PIXELS.search(file.start(1 << 16))
        if kind := "a table of pixels" if is_pixels else unread_format(file):
            yield f"{file} is {kind}, which is not read. Save its images as PNG files, in a folder for each class."
