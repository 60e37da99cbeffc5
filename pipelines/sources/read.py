"""Reads a source correctly or refuses it. No image is decoded, so that a mistake shows before the long work starts."""

import re
from pathlib import Path

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources import folders, imagenet, packed_sets, settle
from alexnet_cupy.pipelines.sources.folders import with_photos
from alexnet_cupy.pipelines.sources.label_files import Rows, find_label_files, read_rows, unread_format
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, SPLIT_TITLES, WNID, is_unlikely_class
from alexnet_cupy.pipelines.sources.proposals import LabelReader, Proposals, are_companions, split_of_file
from alexnet_cupy.pipelines.sources.stores import File
from alexnet_cupy.pipelines.sources.table import Flags, ImageTable, Row
from alexnet_cupy.pipelines.sources.tree import Folder, Listener, open_folder
from alexnet_cupy.text import some

_WAY_OUT = "Put each class's images in a folder of its own, or give --labels a table of file names and classes."
_PIXELS = re.compile(rb"(\d+(\.\d+)?[ ,;\t]){60}")
FEW_IMAGES, FEW_FRACTION = 5, 0.01


def read_source(path: Path, flags: Flags, only_to_score: bool = False, listener: Listener | None = None) -> ImageTable:
    """Every row of the result has a split and a class."""
    if flags.val_fraction is not None and not 0 < flags.val_fraction < 1:
        raise AlexNetError(f"--val-fraction is {flags.val_fraction}. Give a number between 0 and 1, such as 0.1.")
    named, beside = imagenet.open_labels(flags.label_file) if flags.label_file else (None, [])
    table, way = _scan(open_folder(imagenet.top_of_kaggles_tree(path), listener), beside, flags, only_to_score)
    table.root, way = way[0].path, way + [folder for own in table.ways.values() for folder in own]
    nearby = imagenet.Nearby(beside + way)

    files = _evidence(table, named, way, nearby, flags) if table.ways else []
    require_flags_used(table, files, named, flags)
    settle.labels(table, files, flags, nearby)
    settle.splits(table, files, flags)
    settle.groups(table, files, flags)
    validate(table, files, flags)
    if any(re.fullmatch(WNID, key) for key in table.classes()):
        table.readable_names |= nearby.readable_names()
    return table


def _scan(top: Folder, beside: list[Folder], flags: Flags, only_to_score: bool) -> tuple[ImageTable, list[Folder]]:
    """The rows, from the first folder that is more than a wrapper, as most archives have. Also the way there."""
    way = [top]
    while True:
        root, nearby = way[-1], imagenet.Nearby(beside + way)
        table = imagenet.read_official(root, nearby, flags) or imagenet.read_kaggle_or_tiny(root, flags)
        table = table or packed_sets.read_cifar(root) or packed_sets.read_idx(root)
        if table := table or packed_sets.read_parquet(root, nearby) or packed_sets.read_webdataset(root, nearby):
            table.is_published = table.is_split = True
            table.rows = [row for row in table.rows if not (flags.val_fraction and row.split == "val")]
            return table, way
        if splits := folders.split_folders(root, flags):
            table = folders.read_folders("class folders", splits, flags, top)
            table.is_split = splits["train"].path != root.path
            return table, way
        inner = [f for f in root.folders if f.is_archive or f.folders or (f.files and not f.is_ours)]
        if len(inner := packed_sets.one_of([f for f in inner if not folders.is_devkit(f)])) > 1:
            inner = folders.with_photos(root)
        if (val := root.folder(SPLIT_NAMES["val"])) and inner == [val] and not only_to_score:
            raise AlexNetError(f"{root} holds {val.name} but no train folder. Add one, or give {val} itself.")
        if len(inner) != 1:
            return folders.read_folders("class folders", {"train": top}, flags), way
        way += inner


def _evidence(
    table: ImageTable, named: File | None, way: list[Folder], near: imagenet.Nearby, flags: Flags
) -> list[Proposals]:
    """From every label file, each parsed once."""
    found = [] if table.is_published else find_label_files(way, named)
    ranks = {file: int(bool(named and are_companions(file, named))) for file in found}
    images = {split: [row.file for row in table.rows_in(split)] for split in ("val", "test")}
    splits, classes = list(table.ways), table.classes()
    if table.is_split and classes and all(re.fullmatch(WNID, key) for key in classes):
        # ImageNet's folders are its classes, and its lists of training images would take a gigabyte.
        lacking = [split for split in images if not all(row.label for row in table.rows_in(split))]
        known = [near.label_file(split, images[split]) for split in lacking if not (named and split == "val")]
        ranks = dict.fromkeys(filter(None, known), 2) or {file: 0 for file in found if split_of_file(file) != "train"}
        table.is_published, splits = True, splits if named and not lacking else lacking
    ranks |= {named: 2} if named else {}

    # CUB's files name an image by its number in images.txt, and mark a training image with 1.
    lines = [line.split(maxsplit=1) for file in near.files(r"images\.txt") for line in file.text().splitlines()]
    path_of = {line[0]: line[1].strip() for line in lines if len(line) == 2 and "." not in line[0]}

    def read(file: File) -> Rows:
        if (rows := read_rows(file)) and all(row[0] in path_of for row in rows):
            return [["file", "is_train"]] * (file.stem == "train_test_split") + [[path_of[r[0]], *r[1:]] for r in rows]
        own = (split_of_file(file) == "test" and images["test"]) or images["val"]
        return imagenet.with_image_names(rows, file, own, near) if ranks[file] == 2 else rows

    reader = LabelReader(table, splits if ranks else [], flags, list(ranks))
    in_order = sorted(ranks, key=lambda file: (split_of_file(file) in ("val", "test"), -ranks[file]))
    return [reader.read(file, ranks[file], read) for file in in_order if splits]


def require_flags_used(table: ImageTable, files: list[Proposals], named: File | None, flags: Flags) -> None:
    meant = [own for own in files if not named or own.file == named]
    if (named or flags.file_column or flags.label_column) and not any(own.labels for own in meant):
        if named and flags.val_fraction:
            error = f"{named} labels no training image, and --val-fraction replaces the validation ones. Give one."
        elif named:
            error = f"{named} does not name the images in {table.root}. Check that file, or leave out --labels."
        else:
            error = f"No table in {table.root} labels its images by those columns. Name one with --labels."
        raise _doubt(meant) or AlexNetError(error)
    if flags.group_by not in (None, "none") and not any(own.groups for own in files):
        raise AlexNetError(f"No table that names the images has a column '{flags.group_by}'. Check --group-by.")


def validate(table: ImageTable, files: list[Proposals], flags: Flags) -> None:
    """Leaves only the rows that have a split and a class."""
    if not (classes := set(table.classes())):
        raise (_doubt(files) if table.rows else None) or AlexNetError(_why_no_classes(table, flags))
    if table.doubt:
        raise AlexNetError(table.doubt)
    table.unused += [way[0].path for split, way in table.ways.items() if not table.rows_in(split)]
    _leave_out(table, [row for row in table.rows if row.label == ""], "which are marked as having no label")
    for split in ("val", "test"):
        _check_held_out(table, split, classes, _doubt(files))

    rest = [row for row in table.rows if not (row.split and row.label)]
    kept = [row for row in table.rows if row.split and row.label] if rest else []
    tables = {row.file.folder: row.label_from for row in kept if row.label_from and row.split == "train"}
    if missing := [row for row in rest if row.file.folder in tables]:
        raise _doubt(files) or _no_label(missing, tables[missing[0].file.folder], len(missing) + len(kept))
    names = {row.file.name for row in kept if row.label_from}
    strays = [row for row in rest if not tables or row.file.name not in names]  # the others are thumbnails
    is_few = len(strays) <= max(min(FEW_IMAGES, len(kept) / 4), FEW_FRACTION * len(kept))
    if not (is_few or flags.labels or flags.class_depth):
        raise AlexNetError(
            f"{len(strays):,} images in {_places(strays)} are in no class or split. If that folder is a class, give "
            f"--class-depth 1. To go on without them, give --labels {next(iter(tables.values()), 'folders')}."
        )
    _leave_out(table, rest, "which are in no class")
    if unused := [path for path in table.unused if not any(str(own.file).startswith(f"{path}/") for own in files)]:
        table.remarks.append(f"Left out {some(sorted(unused), 10)}.")


def _doubt(files: list[Proposals]) -> AlexNetError | None:
    """A table that could not be read is the best explanation of a missing label."""
    return next((own.doubts["labels"] for own in sorted(files, key=lambda f: -f.rank) if "labels" in own.doubts), None)


def _check_held_out(table: ImageTable, split: str, classes: set[str], doubt: AlexNetError | None) -> None:
    """Only a folder that is plainly called `val` must have labels. Any other may be left out."""
    rows, folder = table.rows_in(split), table.ways[split][0] if split in table.ways else None
    is_required = split == "val" and folder and re.fullmatch(f"{SPLIT_NAMES[split]}|ilsvrc.*", folder.name.lower())
    if is_required and not rows:
        raise AlexNetError(f"{folder} holds no images. Fill it, or validate with --val-fraction 0.1.")
    unlabelled = [row for row in rows if not row.label]
    strangers = [row for row in rows if row.label and row.label not in classes]
    if not (table.is_split or any(row.label_from for row in table.rows)) and len(unlabelled) == len(rows):
        return  # among class folders they are strays
    if len(unlabelled) + len(strangers) == len(rows) and not is_required:
        has_classes = len({row.label for row in strangers}) > 1
        _leave_out(table, rows, "which have none of training's classes" if has_classes else "which have no labels")
    elif unlabelled and split == "val":
        if file := next((row.label_from for row in rows if row.label_from), None):
            raise doubt or _no_label(unlabelled, file, len(rows))
        raise doubt or AlexNetError(
            f"{len(unlabelled):,} image(s) in {_places(unlabelled)} have no labels. Put the devkit or a label file "
            "beside the folder, name one with --labels, or validate with --val-fraction 0.1 instead."
        )
    elif strangers:
        raise AlexNetError(
            f"{len(strangers):,} {SPLIT_TITLES[split]} image(s) are in classes that training lacks, such as "
            f"{strangers[0].file} in '{strangers[0].label!s:.50}'. Add those classes to training, or correct these."
        )
    else:
        _leave_out(table, unlabelled, "which have no labels")


def _leave_out(table: ImageTable, rows: list[Row], why: str) -> None:
    if gone := set(rows):
        table.rows = [row for row in table.rows if row not in gone]
        table.remarks.append(f"Left out {len(rows):,} image(s) in {_places(rows)}, {why}.")


def _places(rows: list[Row]) -> str:
    return some(sorted({row.file.folder for row in rows}), 3)


def _no_label(rows: list[Row], file: File, total: int) -> AlexNetError:
    return AlexNetError(
        f"{file} has no label for {len(rows):,} of {total:,} images, such as {rows[0].file}. "
        "Label those, remove them, or give the right file with --labels."
    )


def _why_no_classes(table: ImageTable, flags: Flags) -> str:
    if not (way := table.ways.get("train")):
        return f"The {table.layout} have no training images. Add them."
    if flags.class_depth and table.rows:
        return f"No folder with images lies {flags.class_depth} level(s) below {way[-1]}. Give a lower --class-depth."
    if parts := [folder.name for folder in with_photos(way[-1]) if is_unlikely_class(folder.name)]:
        return f"The folders in {way[-1]} ({some(parts)}) are a data set's parts, not classes. {_WAY_OUT}"
    if images := len(table.rows_in("train")):
        as_class = f" If {way[0].name} is itself a class, give --class-depth 1." * table.is_split
        return f"{way[-1]} holds {images:,} images but no class folders. {_WAY_OUT}{as_class}"
    for file in (file for place in way for folder in place.walk() for file in folder.files):
        is_pixels = file.extension in ("csv", "tsv") and _PIXELS.search(file.start(1 << 16))
        if kind := "a table of pixels" if is_pixels else unread_format(file):
            return f"{file} is {kind}, which is not read. Save its images as PNG files, in a folder for each class."
    return f"{way[-1]} holds no images. {_WAY_OUT}"
