"""Turns a source into a table with a row for each image, or refuses it. `read_tree` lists the steps.

No image is decoded, so a mistake shows before the long work starts.
To add a data format, write a function that fills the rows, and list it in `_FORMAT_READERS`.
"""

import re
from pathlib import Path

from alexnet_cupy.errors import AlexNetError, LayoutError
from alexnet_cupy.pipelines.sources import folders, imagenet, packed_sets, settle
from alexnet_cupy.pipelines.sources.label_files import find_label_files, unsupported_format
from alexnet_cupy.pipelines.sources.layout import read_layout
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, SPLIT_TITLES, WNID, is_unlikely_class
from alexnet_cupy.pipelines.sources.proposals import Proposal, read_proposals
from alexnet_cupy.pipelines.sources.stores import PACKED, File
from alexnet_cupy.pipelines.sources.table import Flags, ImageTable, Row, places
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
    if flags.val_fraction is not None and not 0 < flags.val_fraction < 1:
        raise AlexNetError(f"--val-fraction is {flags.val_fraction}. Give a number between 0 and 1, such as 0.1.")
    if flags.layout is not None and flags.class_depth:
        raise AlexNetError("--layout already says where the classes are. Leave out --class-depth.")
    top = open_folder(path if flags.layout else imagenet.top_of_kaggles_tree(path), callbacks)
    return read_tree(top, flags, only_to_score)


def read_tree(top: Folder, flags: Flags, only_to_score: bool = False) -> ImageTable:
    """Returns a table in which every row has a split and a class."""
    named, near_labels = imagenet.open_labels(flags.label_file) if flags.label_file else (None, [])
    table, chain = _scan(top, near_labels, flags, only_to_score) if flags.layout is None else read_layout(top, flags)
    table.root = top.path
    around = chain + [folder for split_chain in table.chains.values() for folder in split_chain]
    nearby = imagenet.Nearby(near_labels + around)
    try:
        found = [] if table.is_published else find_label_files(around, named, table)
        proposals = read_proposals(table, named, found, nearby, flags) if table.chains else []
        _require_flags_used(table, proposals, named, flags)
        settle.labels(table, proposals, flags, nearby)
        if not table.classes():
            raise (_label_error(proposals) if table.rows else None) or AlexNetError(_why_no_classes(table, flags))
        if table.ambiguity:
            raise AlexNetError(table.ambiguity)
    except AlexNetError as error:
        if table.rows and table.chains and (table.ambiguity or not table.classes()):
            raise LayoutError(str(error)) from error
        raise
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
            raise LayoutError(f"{root} holds {val.name} but no train folder.")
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
    table.unused += [chain[0].path for split, chain in table.chains.items() if not table.rows_in(split)]
    table.leave_out([row for row in table.rows if row.label == ""], "which are marked as having no label")
    for split in ("val", "test"):
        _check_held_out(table, split, classes, label_error)

    unplaced = [row for row in table.rows if not (row.split and row.label)]
    kept = [row for row in table.rows if row.split and row.label] if unplaced else []
    label_file_of = {row.file.folder: row.label_from for row in kept if row.label_from and row.split == "train"}
    missing = [row for row in unplaced if row.file.folder in label_file_of]
    if not _are_few(missing, kept):
        raise label_error or _missing_labels_error(missing, label_file_of[missing[0].file.folder], len(kept))
    names = {row.file.name for row in kept if row.label_from}
    strays = [row for row in unplaced if not label_file_of or row.file.name not in names]  # the others are thumbnails
    if not (_are_few(strays, kept) or flags.labels or flags.class_depth):
        labels = next(iter(label_file_of.values()), "folders")
        advice = f" To go on without them, give --labels {labels}." * (len(classes) > 1 and not flags.layout)
        raise LayoutError(f"{len(strays):,} images in {places(strays)} are in no class or split.{advice}")
    table.leave_out(unplaced, "which no table labels" if missing else "which are in no class")
    if unused := [path for path in table.unused if not any(str(p.file).startswith(f"{path}/") for p in proposals)]:
        table.remarks.append(f"Left out {some(sorted(unused), 10)}.")


def _are_few(rows: list[Row], kept: list[Row]) -> bool:
    return len(rows) <= max(min(_FEW_IMAGES, len(kept) / 4), _FEW_FRACTION * len(kept))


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
    labelled, file = [row for row in rows if row.label], next((row.label_from for row in rows if row.label_from), None)
    unknown = [row for row in rows if row.label and row.label not in classes]
    if not (table.is_split or any(row.label_from for row in table.rows)) and len(unlabelled) == len(rows):
        return  # `_validate` counts them as stray images
    if len(unlabelled) + len(unknown) == len(rows) and not is_required:
        has_classes = len({row.label for row in unknown}) > 1
        table.leave_out(rows, "which have none of training's classes" if has_classes else "which have no labels")
    elif unlabelled and split == "val" and (table.is_published or not _are_few(unlabelled, labelled)):
        if file:
            raise label_error or _missing_labels_error(unlabelled, file, len(labelled))
        raise label_error or AlexNetError(
            f"{len(unlabelled):,} image(s) in {places(unlabelled)} have no labels. Put the devkit or a label file "
            "beside the folder, name one with --labels, or validate with --val-fraction 0.1 instead."
        )
    elif unknown:
        raise (AlexNetError if table.is_published else LayoutError)(
            f"{len(unknown):,} {SPLIT_TITLES[split]} image(s) are in classes that training lacks, such as "
            f"{unknown[0].file} in '{unknown[0].label!s:.50}'. Add those classes to training, or correct these."
        )
    else:
        table.leave_out(unlabelled, "which have no labels")


def _missing_labels_error(rows: list[Row], file: File, labelled: int) -> AlexNetError:
    return AlexNetError(
        f"{file} has no label for {len(rows):,} of {len(rows) + labelled:,} images, such as {rows[0].file}. "
        "Label those, remove them, or give the right file with --labels."
    )


def _why_no_classes(table: ImageTable, flags: Flags) -> str:
    if not (chain := table.chains.get("train")):
        return f"The {table.layout} have no training images. Add them."
    if flags.layout:
        return "The layout has no {class}, and no table labels its images. Add one, or give --labels."
    if parts := [folder.name for folder in folders.with_photos(chain[-1]) if is_unlikely_class(folder.name)]:
        return f"The folders in {chain[-1]} ({some(parts)}) are a data set's parts, not classes. {_REMEDY}"
    if images := len(table.rows_in("train")):
        ending = " at that depth." if flags.class_depth else f". {_REMEDY}"
        return f"{chain[-1]} holds {images:,} images but no class folders{ending}"
    for file in (file for place in chain for folder in place.walk() for file in folder.files):
        if re.fullmatch(PACKED, file.name, re.IGNORECASE):
            return f"{file} cannot be read in place. Unpack it first, and give the folder."
        is_pixels = file.extension in ("csv", "tsv") and _PIXELS.search(file.start(1 << 16))
        if kind := "a table of pixels" if is_pixels else unsupported_format(file):
            return f"{file} is {kind}, which is not read. Save its images as PNG files, in a folder for each class."
    return f"{chain[-1]} holds no images. {_REMEDY}"
