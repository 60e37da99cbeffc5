"""Reads a source rightly or refuses it. No image is decoded, so that a mistake shows before the long work starts."""

import re
from collections import defaultdict
from pathlib import Path

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources import batches, imagenet, shards
from alexnet_cupy.pipelines.sources.archives import SUFFIX
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.folders import is_devkit, read_folders, split_folders, with_photos
from alexnet_cupy.pipelines.sources.hold_out import DEFAULT_FRACTION, hold_out
from alexnet_cupy.pipelines.sources.imagenet import Nearby
from alexnet_cupy.pipelines.sources.label_files import Rows, find_label_files, read_rows
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, WNID
from alexnet_cupy.pipelines.sources.proposals import LabelReader, Proposals, are_companions, split_of_file
from alexnet_cupy.pipelines.sources.settle import settle_groups, settle_labels, settle_splits, training_classes
from alexnet_cupy.pipelines.sources.source import Flags, ImageTable, Row, Sample, Source
from alexnet_cupy.pipelines.sources.tree import Folder, Listener, file_at, open_folder
from alexnet_cupy.pipelines.sources.validate import validate


def read_source(path: Path, flags: Flags, *, only_to_score: bool = False, listener: Listener | None = None) -> Source:
    """A source that is `only_to_score` gives up no validation images if it has test images, or no splits at all."""
    if flags.val_fraction is not None and not 0 < flags.val_fraction < 1:
        raise AlexNetError(f"--val-fraction is {flags.val_fraction}. Give a number between 0 and 1, such as 0.1.")
    top = open_folder(imagenet.top_of_kaggles_tree(path), listener)
    named, beside = _open_labels(flags.label_file) if flags.label_file else (None, [])
    table, way = _scan(top, beside, flags, only_to_score)
    way += [folder for own in table.ways.values() for folder in own]
    nearby = Nearby(beside + way)

    files = _evidence(table, named, way, nearby, flags) if table.ways else []
    _require_flags_used(path, named, table, files, flags)
    settle_labels(table, files, flags, nearby)
    settle_splits(table, files, flags)
    settle_groups(table, files, flags)
    validate(table, files, flags)

    if any(re.fullmatch(WNID, key) for key in training_classes(table.rows)):
        table.readable_names |= nearby.readable_names()
    return _with_validation(table, top.path, flags, only_to_score)


def _open_labels(path: Path) -> tuple[File, list[Folder]]:
    """The label file, given as itself or as a devkit, and where to look for what explains it."""
    if not (path.is_dir() or SUFFIX.search(path.name) or path.name == "meta.mat"):
        return file_at(path), [open_folder(path.parent)]
    devkit = open_folder(path.parent if path.name == "meta.mat" else path)
    places = [devkit, *(folder for folder in devkit.folders if folder.name == "data")]
    if file := next(Nearby(places).files(r".*validation_ground_truth\.txt"), None):
        return file, places
    raise AlexNetError(f"{path} is not a devkit with validation labels. Give --labels the label file itself.")


def _scan(top: Folder, beside: list[Folder], flags: Flags, only_to_score: bool) -> tuple[ImageTable, list[Folder]]:
    """The rows, from the first folder that is more than a wrapper, as most archives have. Also the way there."""
    way = [top]
    while True:
        root, nearby = way[-1], Nearby(beside + way)
        if table := (
            imagenet.read_official(root, nearby, flags)
            or imagenet.read_kaggle_or_tiny(root, flags)
            or batches.read_cifar(root)
            or batches.read_idx(root.folder("raw") or root if root.folder("processed") else root)
            or shards.read_parquet(root, nearby)
            or shards.read_webdataset(root, nearby)
        ):
            table.is_published = table.is_split = True
            table.rows = [row for row in table.rows if not (flags.val_fraction and row.is_in("val"))]
            return table, way
        if splits := split_folders(root, flags):
            table = read_folders("class folders", splits, flags, top)
            table.is_split = splits["train"].path != root.path
            return table, way
        inner = [
            f for f in root.folders if not is_devkit(f) and (f.is_archive or f.folders or (f.files and not f.is_ours))
        ]
        if len(inner := batches.one_of(inner)) > 1:
            inner = with_photos(root)
        if (val := root.folder(SPLIT_NAMES["val"])) and inner == [val] and not only_to_score:
            raise AlexNetError(f"{root} holds {val.name} but no train folder. Add one, or give {val} itself.")
        if len(inner) != 1:
            return read_folders("class folders", {"train": top}, flags), way
        way += inner


def _evidence(
    table: ImageTable, named: File | None, way: list[Folder], nearby: Nearby, flags: Flags
) -> list[Proposals]:
    rows, classes = table.rows, training_classes(table.rows)
    numbers, ranks = list(range(len(rows))), dict[File, int]()
    lacking = {split: [row.file for row in rows if row.is_in(split) and not row.label] for split in ("val", "test")}
    if not table.is_published:
        ranks = {file: int(bool(named and are_companions(file, named))) for file in find_label_files(way, named)}
    if table.is_split and classes and all(re.fullmatch(WNID, key) for key in classes):
        # ImageNet's folders are its classes, and its lists of training images would take a gigabyte.
        table.is_published, ranks = True, {file: 0 for file in ranks if split_of_file(file) != "train"}
        numbers = numbers if named else [number for number, row in enumerate(rows) if not row.label]
        known = [
            nearby.label_file(split, own) for split, own in lacking.items() if own and not (named and split == "val")
        ]
        ranks = dict.fromkeys(filter(None, known), 2) or ranks
    ranks |= {named: 2} if named else {}
    if not (ranks and numbers):
        return []

    # CUB's files name an image by its number in images.txt.
    lists = [read_rows(file) for file in nearby.files(r"images\.txt") if any(f.folder == file.folder for f in ranks)]
    path_of = {row[0]: row[1] for own in lists for row in own if len(row) == 2 and "." in row[1] and "." not in row[0]}

    def read(file: File) -> Rows:
        own = read_rows(file)
        if own and all(row[0] in path_of for row in own):
            return [["file", "is_train"]] * (file.stem == "train_test_split") + [[path_of[r[0]], *r[1:]] for r in own]
        split = "test" if split_of_file(file) == "test" and lacking["test"] else "val"
        images = [row.file for row in rows if row.is_in(split)] if ranks[file] == 2 else []
        return imagenet.with_image_names(own, file, images, nearby)

    reader = LabelReader(table, numbers, flags, list(ranks))
    in_order = sorted(ranks, key=lambda file: (split_of_file(file) in ("val", "test"), -ranks[file]))
    return [reader.read(file, ranks[file], read) for file in in_order]


def _require_flags_used(
    path: Path, named: File | None, table: ImageTable, files: list[Proposals], flags: Flags
) -> None:
    own = next((own for own in files if own.file == named), None)
    if (
        own
        and "labels" in own.doubts
        and (own.claims_labels or own.splits or "name the images" not in str(own.doubts["labels"]))
    ):
        raise own.doubts["labels"]
    if named and not (own and own.labels):
        if flags.val_fraction and own:
            raise AlexNetError(
                f"{named} does not label the training images, so --labels and --val-fraction are two ways "
                "to get a validation split. Give one."
            )
        whose = "no images" if any(row.is_in("val") for row in table.rows) else "no validation folder or other images"
        raise AlexNetError(f"{named} does not name the images: {path} has {whose} for it to label. Check that file.")
    if (flags.file_column or flags.label_column) and not any(own.labels for own in files):
        doubt = next((own.doubts["labels"] for own in files if "labels" in own.doubts), None)
        raise doubt or AlexNetError(f"No table in {path} labels its images by those columns. Name one with --labels.")


def _with_validation(table: ImageTable, root: str, flags: Flags, only_to_score: bool) -> Source:
    """Fingerprints, and so runs, depend on this order. It is the same whether images were held flat or sorted."""
    rows, table.rows = table.rows, []
    rank = {key: number for number, key in enumerate(training_classes(rows))}
    splits = {split: own for split in SPLIT_NAMES if (own := [row for row in rows if row.is_in(split)])}
    for split, own in splits.items() if table.ways else ():
        own.sort(key=lambda row: (rank[_key(row)] if split == "train" else 0, row.file.name, row.file.folder))
    held = {row.group.value for row in rows if row.group and not row.is_in("train")}
    if shared := sum(row.group is not None and row.group.value in held for row in splits["train"]):
        said = f"{shared:,} training image(s) show a subject that is also in validation or test"
        if flags.group_by:
            splits["train"] = [row for row in splits["train"] if not (row.group and row.group.value in held)]
            if lost := rank.keys() - set(map(_key, splits["train"])):
                raise AlexNetError(
                    f"{said}, among them all of '{min(lost)}'. Correct the splits, or give --group-by none."
                )
            table.remarks.append(f"{said}, and are dropped.")
        else:
            table.warnings.append(f"{said}. The splits stay as you gave them, unless you give --group-by that column.")
    groups = defaultdict(list)
    for place, row in enumerate(splits["train"]):
        if row.group:
            groups[row.group.value].append(place)

    samples = {split: [Sample(row.file, _key(row)) for row in own] for split, own in splits.items()}
    source = Source(table, root, samples, samples["train"], list(groups.values()))
    if len(rank) == 1 and not only_to_score:
        table.warnings.append(f"There is a single class, '{next(iter(rank))}'. `train` needs two or more.")
    if not (table.is_split or len(splits) > 1):
        table.layout += " with no split"
    if "val" in splits or (only_to_score and ("test" in splits or not table.is_split)):
        return source.dealt(set(), set())
    source.val_fraction = flags.val_fraction or DEFAULT_FRACTION
    if not (held_out := hold_out(source.pool, source.val_fraction, source.groups)):
        what = "a subject to spare for validation. Add some, or give --group-by none"
        raise AlexNetError(
            f"No class has {what if groups else 'an image to spare for validation. Give each at least two'}."
        )
    table.remarks.append(f"Validation takes {source.val_fraction:.3g} of each training class.")
    return source.dealt(held_out, set())


def _key(row: Row) -> str:
    assert row.label
    return row.label.value
