"""Reads ImageNet as it is published: the official archives, Kaggle's tree, Tiny ImageNet, and their label files."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources.folders import is_devkit, read_folders
from alexnet_cupy.pipelines.sources.label_files import Cells
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, WNID, plain
from alexnet_cupy.pipelines.sources.stores import SUFFIX, File, reporting_damage
from alexnet_cupy.pipelines.sources.table import Flags, ImageTable
from alexnet_cupy.pipelines.sources.tree import Folder, file_at, open_folder

_KAGGLE = ("ILSVRC", "Data", "CLS-LOC")
_NUMBERED_IMAGE = r"(ILSVRC\d{4})_(?:val|test)_(\d{8})"
_CLASS_LISTS = r"(LOC_synset_mapping|synset_words|synsets|imagenet_lsvrc_2015_synsets|wnids)\.txt"
_NAME_LISTS = r"(LOC_synset_mapping|synset_words|words|imagenet_metadata)\.txt"


class Devkit(NamedTuple):
    meta: File
    edition: str  # such as "ILSVRC2012"
    wnids: dict[int, str]  # by the devkit's own numbers, which start at 1 and are not in the order of the wnids
    names: dict[str, str]


@dataclass
class Nearby:
    """Finds the label files, class lists and devkits in the folders around the images."""

    folders: list[Folder]

    def files(self, *patterns: str) -> Iterator[File]:
        places = [place for folder in self.folders for place in _with_devkits(folder)]
        return (file for pattern in patterns for place in places for file in place.files_named(pattern))

    @cached_property
    def devkits(self) -> list[Devkit]:
        return [_read_devkit(meta) for meta in self.files(r"meta\.mat")]

    def class_list(self) -> list[str]:
        """Returns the sorted wnids of the whole data set, or nothing if no file lists them."""
        if file := next(self.files(_CLASS_LISTS), None):
            return sorted(_read_synsets(file))
        return sorted(self.devkits[0].names) if len({devkit.edition for devkit in self.devkits}) == 1 else []

    def readable_names(self) -> dict[str, str]:
        lists = [*map(_read_synsets, self.files(_NAME_LISTS)), *(devkit.names for devkit in self.devkits)]
        return {wnid: name for names in lists for wnid, name in names.items() if name}

    def label_file(self, split: str, images: Sequence[File]) -> File | None:
        if split == "test":
            return next(self.files(r"ILSVRC2010_test_ground_truth\.txt"), None)
        lists = (rf"{_edition(images)}_validation_ground_truth\.txt", r"imagenet_2012_validation_synset_labels\.txt")
        return next(self.files(r"LOC_val_solution\.csv", *lists, r"val_annotations\.txt", r"val\.txt"), None)


def read_official(root: Folder, nearby: Nearby, flags: Flags) -> ImageTable | None:
    """Reads the ILSVRC archives, whether packed, half-unpacked or unpacked."""
    for edition in ("ILSVRC2012", "ILSVRC2010"):
        official = {split: _official(root, edition, split) for split in SPLIT_NAMES}
        if official["train"] or official["val"]:
            break
    else:
        return None
    if official["val"] and not (flags.label_file or nearby.label_file("val", list(official["val"].all_images()))):
        official["val"] = root.folder(SPLIT_NAMES["val"]) or official["val"]  # once sorted, it needs no labels
    splits = {split: found for split in official if (found := official[split] or root.folder(SPLIT_NAMES[split]))}
    if "train" not in splits:
        raise AlexNetError(f"{root} has {edition}'s validation images but no training archive. Put it there.")
    if "val" not in splits and not flags.val_fraction:
        raise AlexNetError(f"{root} has no validation archive of {edition}. Put it there, or give --val-fraction 0.04.")
    test = None if edition == "ILSVRC2010" and nearby.label_file("test", ()) else splits.pop("test", None)
    table = read_folders(f"the official {edition} archives", splits, flags)
    if test:
        table.remarks.append(f"Left out {test}: {edition}_test_ground_truth.txt is not beside it.")
    # Some of 2010's images are blanks, and the real ones came later in an archive of their own.
    if edition == "ILSVRC2010" and (patch := root.folder("patch[-_]images")):
        better = {file.name: file for file in patch.all_images()}
        for row in table.rows:
            row.file = better.get(row.file.name, row.file)
        table.remarks.append(f"Images in {patch} replace those of the same name.")
    return table


def read_kaggle_or_tiny(root: Folder, nearby: Nearby, flags: Flags) -> ImageTable | None:
    """Reads the training and validation images. Neither data set has labels for its test images."""
    inner: Folder | None = root
    for step in _KAGGLE:
        inner = inner and inner.folder(step)
    splits = {split: folder for split in ("train", "val") if (folder := (inner or root).folder(split))}
    if "train" in splits and (inner or ("val" in splits and splits["val"].files_named(r"val_annotations\.txt"))):
        return read_folders("Kaggle's ImageNet tree" if inner else "Tiny ImageNet", splits, flags)
    return None


def open_labels(path: Path) -> tuple[File, list[Folder]]:
    """Returns the label file that --labels names, directly or as a devkit, and the folders around it."""
    if not (path.is_dir() or SUFFIX.search(path.name) or path.name == "meta.mat"):
        return file_at(path), [open_folder(path.parent)]
    devkit = open_folder(path.parent if path.name == "meta.mat" else path)
    places = [devkit, *(folder for folder in devkit.folders if folder.name == "data")]
    if file := next(Nearby(places).files(r".*validation_ground_truth\.txt"), None):
        return file, places
    raise AlexNetError(f"{path} is not a devkit with validation labels. Give --labels the label file itself.")


def top_of_kaggles_tree(path: Path) -> Path:
    """If `path` is an inner folder of Kaggle's tree, returns the top, where the label files are."""
    full = path.absolute()
    for depth in range(1, len(_KAGGLE) + 1):
        if full.parts[-depth:] == _KAGGLE[:depth] and full.parents[depth - 1].joinpath(*_KAGGLE).is_dir():
            return full.parents[depth - 1]
    return path


def with_image_names(rows: Cells, file: File, images: Sequence[File], nearby: Nearby) -> Cells:
    """Adds file names to a bare list, whose line N labels image number N. Other tables are returned unchanged."""
    numbers = {image.name: int(match[2]) for image in images if (match := re.match(_NUMBERED_IMAGE, image.stem))}
    labels = list(dropwhile(lambda line: not re.fullmatch(rf"{WNID}|\d+", line), (plain(row[0]) for row in rows)))
    if not (labels and numbers) or 2 * sum(len(row) > 1 for row in rows) > len(rows):
        return rows
    if "_test_" in file.name and "_test_" not in next(iter(numbers)):
        raise AlexNetError(f"{file} labels the test images, not these. Give another file with --labels.")
    pattern = r"\d+" if labels[0].isdecimal() else WNID
    if odd := next((label for label in labels if not re.fullmatch(pattern, label)), None):
        raise AlexNetError(f"{file} has the line '{odd[:50]}' among its labels. Correct it.")
    if len(set(labels)) == len(labels) > len(images):
        raise AlexNetError(f"{file} lists classes, not the images' labels. Give another file with --labels.")
    if labels[0].isdecimal():
        labels = _through_devkit(labels, _edition(images), nearby, file)
    return [[name, labels[number - 1]] for name, number in numbers.items() if 0 < number <= len(labels)]


def _official(root: Folder, edition: str, split: str) -> Folder | None:
    # Unpacking scripts begin by moving each archive into train/ or val/.
    places = filter(None, (root, root.folder(SPLIT_NAMES[split])))
    return next(filter(None, (place.folder(f"{edition}_(img|images)_{split}") for place in places)), None)


def _through_devkit(numbers: list[str], edition: str, nearby: Nearby, file: File) -> list[str]:
    """Maps a devkit's class numbers to wnids. Numbers that do not come with a devkit could mean anything."""
    for devkit in nearby.devkits:
        belongs = re.match(f"{edition}_.*ground_truth", file.name) or file.folder == devkit.meta.folder
        if belongs and devkit.edition == edition and all(int(number) in devkit.wnids for number in numbers):
            return [devkit.wnids[int(number)] for number in numbers]
    raise AlexNetError(
        f"{file} holds bare numbers, and no {edition} devkit says which classes they mean. "
        "Put that devkit beside the images, or give another file with --labels."
    )


def _edition(images: Sequence[File]) -> str:
    return next((match[1] for image in images if (match := re.match(_NUMBERED_IMAGE, image.stem))), "ILSVRC")


def _with_devkits(folder: Folder) -> Iterator[Folder]:
    yield folder
    if is_devkit(folder) and (data := folder.folder("data")):
        yield data
    for inner in filter(is_devkit, folder.folders):
        yield from _with_devkits(inner)


def _read_synsets(file: File) -> dict[str, str]:
    """Parses lines that hold a wnid and, optionally, its name."""
    lines = (re.match(rf"\W*({WNID})[\s:,;\"]*(.*)", line) for line in file.text().splitlines())
    return {line[1]: line[2].rstrip('\t ,;"') for line in lines if line}


def _read_devkit(meta: File) -> Devkit:
    from scipy.io import loadmat  # slow to import, and few sources need it

    with reporting_damage(meta, "damaged or is not a devkit's", (Exception,)):  # SciPy raises many kinds
        synsets = loadmat(io.BytesIO(meta.read()), squeeze_me=True, variable_names=["synsets"])["synsets"]
        [number] = (field for field in synsets.dtype.names if field.endswith("_ID"))
        leaves = [row for row in synsets if row["num_children"] == 0]
        wnids = {int(row[number]): str(row["WNID"]) for row in leaves}
        names = {str(row["WNID"]): str(row["words"]) for row in leaves}
    return Devkit(meta, number.removesuffix("_ID"), wnids, names)
