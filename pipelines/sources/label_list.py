"""ILSVRC's label files, and those among them that are lists: one label a line, for its numbered images."""

import re
from collections.abc import Sequence
from itertools import dropwhile

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.nearby import WNID, Nearby
from alexnet_cupy.pipelines.sources.tables.image_index import plain

_NUMBERED_IMAGE = r"(ILSVRC\d{4})_(?:val|test)_(\d{8})"


def find_val_labels(nearby: Nearby, images: Sequence[File]) -> File | None:
    return nearby.file(
        r"LOC_val_solution\.csv",
        rf"{_edition(images)}_validation_ground_truth\.txt",
        r"imagenet_2012_validation_synset_labels\.txt",
        r"val_annotations\.txt",
        r"val\.txt",
    )


def is_list(rows: list[list[str]], images: Sequence[File]) -> bool:
    return sum(len(row) > 1 for row in rows) <= len(rows) / 2 and _edition(images) != "ILSVRC"


def read(images: Sequence[File], lines: list[str], nearby: Nearby, file: File) -> dict[File, str]:
    labels = list(dropwhile(lambda line: not re.fullmatch(rf"{WNID}|\d+", line), map(plain, lines)))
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
