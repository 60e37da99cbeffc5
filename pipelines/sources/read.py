"""Reads a source rightly or refuses it. No image is decoded, so that a mistake shows before the long work starts."""

import re
from pathlib import Path

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources import batches, folders, imagenet, settle, shards
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.label_files import Rows, find_label_files, read_rows
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, WNID
from alexnet_cupy.pipelines.sources.proposals import LabelReader, Proposals, are_companions, split_of_file
from alexnet_cupy.pipelines.sources.table import Flags, ImageTable
from alexnet_cupy.pipelines.sources.tree import Folder, Listener, open_folder
from alexnet_cupy.pipelines.sources.validate import require_flags_used, validate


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
        table = table or batches.read_cifar(root) or batches.read_idx(root)
        if table := table or shards.read_parquet(root, nearby) or shards.read_webdataset(root, nearby):
            table.is_published = table.is_split = True
            table.rows = [row for row in table.rows if not (flags.val_fraction and row.split == "val")]
            return table, way
        if splits := folders.split_folders(root, flags):
            table = folders.read_folders("class folders", splits, flags, top)
            table.is_split = splits["train"].path != root.path
            return table, way
        inner = [f for f in root.folders if f.is_archive or f.folders or (f.files and not f.is_ours)]
        if len(inner := batches.one_of([f for f in inner if not folders.is_devkit(f)])) > 1:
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
