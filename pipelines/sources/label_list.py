"""Giving a flat folder's images their classes from a label file. Whatever is in doubt is refused.

A table names each image (Kaggle, Caffe, Tiny ImageNet, any CSV). A list has one label a line, for
ILSVRC's numbered images (TensorFlow, the devkit).
"""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence, Set
from itertools import dropwhile
from statistics import mode

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.nearby import WNID, Nearby
from alexnet_cupy.pipelines.sources.source import Sample

_NUMBERED_IMAGE = r"(ILSVRC\d{4})_(?:val|test)_(\d{8})"


def find_val_labels(nearby: Nearby, images: Sequence[File]) -> File | None:
    return nearby.file(
        r"LOC_val_solution\.csv",
        rf"{_edition(images)}_validation_ground_truth\.txt",
        r"imagenet_2012_validation_synset_labels\.txt",
        r"val_annotations\.txt",
        r"val\.txt",
    )


def label_images(images: Sequence[File], file: File, classes: list[str], nearby: Nearby) -> list[Sample]:
    rows = _read_rows(file)
    if sum(len(row) > 1 for row in rows) > len(rows) / 2:
        keys = _from_table(images, rows, classes, nearby, file)
    else:
        keys = _from_list(images, [row[0] for row in rows], nearby, file)
    if missing := [image for image in images if image not in keys]:
        raise AlexNetError(
            f"{file} has no label for {len(missing):,} of {len(images):,} images, such as {missing[0]}. "
            "Give the right file with --labels, or remove those images."
        )
    return [Sample(image, keys[image]) for image in images]


def _read_rows(file: File) -> list[list[str]]:
    """The cells of each line, without empty rows and trailing empty cells."""
    lines = [line.strip(" ") for line in file.text().splitlines() if line.strip()]
    delimiter = next((d for d in "\t;," if sum(d in line for line in lines) > len(lines) / 2), None)
    if delimiter is None:
        return [_split_at_spaces(line.strip()) for line in lines]
    try:
        table = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = [[cell.strip() for cell in row] for row in table]
    except csv.Error as error:
        raise AlexNetError(f"{file} is not a label file ({error}). Give another with --labels.") from error
    for row in rows:
        while row and not row[-1]:
            row.pop()
    return [row for row in rows if row]


def _split_at_spaces(line: str) -> list[str]:
    # File names and class names may hold spaces themselves, so cut after the extension if there is one.
    cells = re.fullmatch(r"(.+?\.[a-zA-Z]{3,4})\s+(.+)", line)
    return [cell.strip('"') for cell in (cells.groups() if cells else line.split(maxsplit=1))]


def _from_table(
    images: Sequence[File], rows: list[list[str]], classes: list[str], nearby: Nearby, file: File
) -> dict[File, str]:
    named: defaultdict[str, list[File]] = defaultdict(list)
    for image in images:
        for name in {_bare(image.name), _bare(image.stem)}:
            named[name].append(image)
    pairs = _names_and_labels(rows, named.keys())

    labels: dict[File, str] = {}
    for name, label in pairs:  # titles and headers name no image, and so drop out
        for image in named.get(name, []):
            if labels.setdefault(image, label) != label:
                raise AlexNetError(f"{file} gives {image.name} two labels, '{labels[image]}' and '{label}'. Keep one.")

    key_of = {_plain(key): key for key in classes}
    mostly_numbers = sum(map(str.isdecimal, labels.values())) > len(labels) / 2
    if mostly_numbers and not any(map(str.isdecimal, classes)):
        highest = max(int(label) for _, label in pairs if label.isdecimal())
        key_of = {str(i): key for i, key in enumerate(_numbered_classes(highest, classes, nearby, file))}
    return {image: key_of.get(label, label) for image, label in labels.items()}


def _names_and_labels(rows: list[list[str]], names: Set[str]) -> list[tuple[str, str]]:
    """The column that names the images, and the one after it or, if it is the last, the one before."""
    name = max(range(3), key=lambda column: len(names & {_bare(r[column]) for r in rows if column < len(r)}))
    label = name + 1 if name + 1 < mode(map(len, rows)) else name - 1
    return [(_bare(r[name]), _plain(r[label])) for r in rows if len(r) > max(name, label) and r[label]]


def _numbered_classes(highest: int, classes: list[str], nearby: Nearby, file: File) -> list[str]:
    """The classes that numbers from 0 stand for. One class more or fewer would shift them all."""
    listed = nearby.class_list()
    if highest < len(listed) and (highest >= len(classes) or listed == classes):
        return listed
    if highest == len(classes) - 1:
        return classes
    raise AlexNetError(
        f"The class numbers in {file} go up to {highest}, but the {len(classes):,} training classes would be "
        f"0 to {len(classes) - 1}. Put the list of all wnids beside it as synsets.txt, or label by name."
    )


def _from_list(images: Sequence[File], lines: list[str], nearby: Nearby, file: File) -> dict[File, str]:
    labels = list(dropwhile(lambda line: not re.fullmatch(rf"{WNID}|\d+", line), map(_plain, lines)))
    numbers = {image: int(match[2]) for image in images if (match := re.match(_NUMBERED_IMAGE, image.stem))}
    if not (labels and numbers):
        raise AlexNetError(f"{file} does not name the images. Give --labels a CSV of file names and classes.")
    if "_test_" in file.name and "_test_" not in next(iter(numbers)).name:
        raise AlexNetError(f"{file} labels the test images, not these. Give another file with --labels.")
    pattern = r"\d+" if labels[0].isdecimal() else WNID
    if odd := next((label for label in labels if not re.fullmatch(pattern, label)), None):
        raise AlexNetError(f"{file} has the line '{odd[:50]}' among its labels. Correct it.")
    if len(set(labels)) == len(labels) > len(images):
        raise AlexNetError(f"{file} lists classes, not the images' labels. Give another file with --labels.")
    if labels[0].isdecimal():
        labels = _through_devkit(labels, _edition(images), nearby, file)
    return {image: labels[number - 1] for image, number in numbers.items() if 0 < number <= len(labels)}


def _through_devkit(numbers: list[str], edition: str, nearby: Nearby, file: File) -> list[str]:
    """Bare numbers could count anything, so only those that come with a devkit are taken for its own."""
    for devkit in nearby.devkits:
        belongs = re.match(f"{edition}_.*ground_truth", file.name) or file.folder == devkit.meta.folder
        if belongs and devkit.edition == edition and all(int(number) in devkit.wnids for number in numbers):
            return [devkit.wnids[int(number)] for number in numbers]
    raise AlexNetError(
        f"{file} holds bare numbers, and no {edition} devkit says which classes they mean. "
        "Put that devkit beside the images, or give another file with --labels."
    )


def _edition(images: Sequence[File]) -> str:
    matches = (re.match(_NUMBERED_IMAGE, image.stem) for image in images)
    return next((match[1] for match in matches if match), "ILSVRC")


def _bare(name: str) -> str:
    """A file name without its folder, however a file system or a spreadsheet spells it."""
    return _plain(re.split(r"[/\\]", name)[-1]).casefold()


def _plain(cell: str) -> str:
    """One spelling for a label: a wnid without Kaggle's boxes, a number without padding, accents composed."""
    if number := re.fullmatch(r"(\d{1,18})(\.0+)?", cell):
        return str(int(number[1]))
    if boxes := re.fullmatch(rf"({WNID})(\s+(\1|\d+))*", cell):
        return boxes[1]
    return unicodedata.normalize("NFC", cell)
