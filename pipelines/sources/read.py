"""Turns a source into a table with a row for each image, or refuses it. `read_source` lists the steps.

No image is decoded, so a mistake shows before the long work starts.
To add a data format, write a function that fills the rows, and list it in `_FORMAT_READERS`.
"""

import re
from pathlib import Path

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources import folders, imagenet, packed_sets, settle
from alexnet_cupy.pipelines.sources.label_files import find_label_files, unsupported_format
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, SPLIT_TITLES, WNID, is_unlikely_class
from alexnet_cupy.pipelines.sources.proposals import Proposal, read_proposals
from alexnet_cupy.pipelines.sources.stores import File
from alexnet_cupy.pipelines.sources.table import Flags, ImageTable, Row
from alexnet_cupy.pipelines.sources.tree import Folder, ScanCallbacks, open_folder
from alexnet_cupy.text import some

# Each takes (root, nearby, flags) and returns the table, or None if `root` is not in its format. The first table wins.
_FORMAT_READERS = (
    imagenet.read_official,
    imagenet.read_kaggle_or_tiny,
    packed_sets.read_cifar,
    packed_sets.read_idx,
    packed_sets.read_parquet,
    packed_sets.read_webdataset,
)
_REMEDY = "Put each class's images in a folder of its own, or give --labels a table of file names and classes."
_PIXELS = re.compile(rb"(\d+(\.\d+)?[ ,;\t]){60}")
_FEW_IMAGES, _FEW_FRACTION = 5, 0.01


def read_source(
    path: Path, flags: Flags, only_to_score: bool = False, callbacks: ScanCallbacks | None = None
) -> ImageTable:
    """Returns a table in which every row has a split and a class."""
    if flags.val_fraction is not None and not 0 < flags.val_fraction < 1:
        raise AlexNetError(f"--val-fraction is {flags.val_fraction}. Give a number between 0 and 1, such as 0.1.")
    named, near_labels = imagenet.open_labels(flags.label_file) if flags.label_file else (None, [])
    top = open_folder(imagenet.top_of_kaggles_tree(path), callbacks)
    table, chain = _scan(top, near_labels, flags, only_to_score)
    table.root = top.path
    places = chain + [folder for split_chain in table.chains.values() for folder in split_chain]
    nearby = imagenet.Nearby(near_labels + places)

    found = [] if table.is_published else find_label_files(places, named)
    proposals = read_proposals(table, named, found, nearby, flags) if table.chains else []
    _require_flags_used(table, proposals, named, flags)
    settle.labels(table, proposals, flags, nearby)
    settle.splits(table, proposals, flags)
    settle.groups(table, proposals, flags)
    _validate(table, proposals, flags)
    if any(re.fullmatch(WNID, key) for key in table.classes()):
        table.readable_names |= nearby.readable_names()
    return table


def _scan(top: Folder, near_labels: list[Folder], flags: Flags, only_to_score: bool) -> tuple[ImageTable, list[Folder]]:
    """Descends through wrapper folders, which most archives have. Returns the rows and the chain of folders visited."""
    chain = [top]
    while True:
        root, nearby = chain[-1], imagenet.Nearby(near_labels + chain)
        for read_format in _FORMAT_READERS:
            if table := read_format(root, nearby, flags):
                table.is_published = table.is_split = True
                table.rows = [row for row in table.rows if not (flags.val_fraction and row.split == "val")]
                return table, chain
        if splits := folders.split_folders(root, flags):
            table = folders.read_folders("class folders", splits, flags, top)
            table.is_split = splits["train"].path != root.path
            return table, chain
        inner = [f for f in root.folders if f.is_archive or f.folders or (f.files and not f.is_ours)]
        inner = packed_sets.without_cifar_archive([f for f in inner if not folders.is_devkit(f)])
        if len(inner) > 1:
            inner = folders.with_photos(root)
        if (val := root.folder(SPLIT_NAMES["val"])) and inner == [val] and not only_to_score:
            raise AlexNetError(f"{root} holds {val.name} but no train folder. Add one, or give {val} itself.")
        if len(inner) != 1:
            return folders.read_folders("class folders", {"train": top}, flags), chain
        chain += inner


def _require_flags_used(table: ImageTable, proposals: list[Proposal], named: File | None, flags: Flags) -> None:
    flagged = [p for p in proposals if not named or p.file == named]
    if (named or flags.file_column or flags.label_column) and not any(p.labels for p in flagged):
        if named and flags.val_fraction:
            error = f"{named} labels no training image, and --val-fraction replaces the validation ones. Give one."
        elif named:
            error = f"{named} does not name the images in {table.root}. Check that file, or leave out --labels."
        else:
            error = f"No table in {table.root} labels its images by those columns. Name one with --labels."
        raise _label_error(flagged) or AlexNetError(error)
    if flags.group_by not in (None, "none") and not any(p.groups for p in proposals):
        raise AlexNetError(f"No table that names the images has a column '{flags.group_by}'. Check --group-by.")


def _validate(table: ImageTable, proposals: list[Proposal], flags: Flags) -> None:
    """Accounts for every image. One that lacks a split or a class is left out with a remark, or refused."""
    classes, label_error = set(table.classes()), _label_error(proposals)
    if not classes:
        raise (label_error if table.rows else None) or AlexNetError(_why_no_classes(table, flags))
    if table.ambiguity:
        raise AlexNetError(table.ambiguity)
    table.unused += [chain[0].path for split, chain in table.chains.items() if not table.rows_in(split)]
    _leave_out(table, [row for row in table.rows if row.label == ""], "which are marked as having no label")
    for split in ("val", "test"):
        _check_held_out(table, split, classes, label_error)

    unplaced = [row for row in table.rows if not (row.split and row.label)]
    kept = [row for row in table.rows if row.split and row.label] if unplaced else []
    label_file_of = {row.file.folder: row.label_from for row in kept if row.label_from and row.split == "train"}
    if missing := [row for row in unplaced if row.file.folder in label_file_of]:
        file = label_file_of[missing[0].file.folder]
        raise label_error or _missing_labels_error(missing, file, len(missing) + len(kept))
    names = {row.file.name for row in kept if row.label_from}
    strays = [row for row in unplaced if not label_file_of or row.file.name not in names]  # the others are thumbnails
    is_few = len(strays) <= max(min(_FEW_IMAGES, len(kept) / 4), _FEW_FRACTION * len(kept))
    if not (is_few or flags.labels or flags.class_depth):
        raise AlexNetError(
            f"{len(strays):,} images in {_places(strays)} are in no class or split. If that folder is a class, give "
            f"--class-depth 1. To go on without them, give --labels {next(iter(label_file_of.values()), 'folders')}."
        )
    _leave_out(table, unplaced, "which are in no class")
    if unused := [path for path in table.unused if not any(str(p.file).startswith(f"{path}/") for p in proposals)]:
        table.remarks.append(f"Left out {some(sorted(unused), 10)}.")


def _label_error(proposals: list[Proposal]) -> AlexNetError | None:
    """Returns why a label file could not be read, which is the best explanation of a missing label."""
    by_priority = sorted(proposals, key=lambda p: -p.priority)
    return next((p.errors["labels"] for p in by_priority if "labels" in p.errors), None)


def _check_held_out(table: ImageTable, split: str, classes: set[str], label_error: AlexNetError | None) -> None:
    """Checks a validation or test split's labels. Only a folder that is plainly called `val` must have them."""
    rows, folder = table.rows_in(split), table.chains[split][0] if split in table.chains else None
    is_required = split == "val" and folder and re.fullmatch(f"{SPLIT_NAMES[split]}|ilsvrc.*", folder.name.lower())
    if is_required and not rows:
        raise AlexNetError(f"{folder} holds no images. Fill it, or validate with --val-fraction 0.1.")
    unlabelled = [row for row in rows if not row.label]
    unknown = [row for row in rows if row.label and row.label not in classes]
    if not (table.is_split or any(row.label_from for row in table.rows)) and len(unlabelled) == len(rows):
        return  # `_validate` counts them as stray images
    if len(unlabelled) + len(unknown) == len(rows) and not is_required:
        has_classes = len({row.label for row in unknown}) > 1
        _leave_out(table, rows, "which have none of training's classes" if has_classes else "which have no labels")
    elif unlabelled and split == "val":
        if file := next((row.label_from for row in rows if row.label_from), None):
            raise label_error or _missing_labels_error(unlabelled, file, len(rows))
        raise label_error or AlexNetError(
            f"{len(unlabelled):,} image(s) in {_places(unlabelled)} have no labels. Put the devkit or a label file "
            "beside the folder, name one with --labels, or validate with --val-fraction 0.1 instead."
        )
    elif unknown:
        raise AlexNetError(
            f"{len(unknown):,} {SPLIT_TITLES[split]} image(s) are in classes that training lacks, such as "
            f"{unknown[0].file} in '{unknown[0].label!s:.50}'. Add those classes to training, or correct these."
        )
    else:
        _leave_out(table, unlabelled, "which have no labels")


def _leave_out(table: ImageTable, rows: list[Row], why: str) -> None:
    if gone := set(rows):
        table.rows = [row for row in table.rows if row not in gone]
        table.remarks.append(f"Left out {len(rows):,} image(s) in {_places(rows)}, {why}.")


def _places(rows: list[Row]) -> str:
    return some(sorted({row.file.folder for row in rows}), 3)


def _missing_labels_error(rows: list[Row], file: File, total: int) -> AlexNetError:
    return AlexNetError(
        f"{file} has no label for {len(rows):,} of {total:,} images, such as {rows[0].file}. "
        "Label those, remove them, or give the right file with --labels."
    )


def _why_no_classes(table: ImageTable, flags: Flags) -> str:
    if not (chain := table.chains.get("train")):
        return f"The {table.layout} have no training images. Add them."
    if flags.class_depth and table.rows:
        return f"No folder with images lies {flags.class_depth} level(s) below {chain[-1]}. Give a lower --class-depth."
    if parts := [folder.name for folder in folders.with_photos(chain[-1]) if is_unlikely_class(folder.name)]:
        return f"The folders in {chain[-1]} ({some(parts)}) are a data set's parts, not classes. {_REMEDY}"
    if images := len(table.rows_in("train")):
        as_class = f" If {chain[0].name} is itself a class, give --class-depth 1." if table.is_split else ""
        return f"{chain[-1]} holds {images:,} images but no class folders. {_REMEDY}{as_class}"
    for file in (file for place in chain for folder in place.walk() for file in folder.files):
        is_pixels = file.extension in ("csv", "tsv") and _PIXELS.search(file.start(1 << 16))
        if kind := "a table of pixels" if is_pixels else unsupported_format(file):
            return f"{file} is {kind}, which is not read. Save its images as PNG files, in a folder for each class."
    return f"{chain[-1]} holds no images. {_REMEDY}"
