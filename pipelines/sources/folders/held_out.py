"""A validation or test folder. Only one that is plainly called `val` must have labels; any other may be left out."""

import re

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.text import composed
from alexnet_cupy.pipelines.sources.folders.classes import in_class_folders, way_in
from alexnet_cupy.pipelines.sources.folders.reading import Reading
from alexnet_cupy.pipelines.sources.label_list import find_val_labels
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES
from alexnet_cupy.pipelines.sources.nearby import Nearby
from alexnet_cupy.pipelines.sources.source import Sample, by_name
from alexnet_cupy.pipelines.sources.tables.finding import speaks_of_labels
from alexnet_cupy.pipelines.sources.tables.labeller import Question, split_of_table
from alexnet_cupy.pipelines.sources.tables.labels import Labels
from alexnet_cupy.pipelines.sources.tree import Folder


def read_held_out(reading: Reading, split: str, as_split: str) -> None:
    source, top = reading.source, reading.folders[split]
    is_required = split == "val" and re.fullmatch(f"{SPLIT_NAMES['val']}|ILSVRC.*", top.name, re.IGNORECASE) is not None
    way, known = way_in(top, source.classes), set(map(composed, source.classes))
    in_folders = in_class_folders(way[-1])
    samples = [sample for sample in in_folders if composed(sample.key) in known]
    strangers = [sample for sample in in_folders if composed(sample.key) not in known]
    unlabelled = sorted([*way[-1].images(), *(sample.file for sample in strangers)], key=str)
    nearby = reading.hints.nearby.with_folders(way)
    everything = Question([*unlabelled, *(sample.file for sample in samples)], split, source.classes, nearby)
    if is_required and not everything.images:
        raise AlexNetError(f"{top} holds no images. Fill it, or validate with --val-fraction 0.1.")

    labels = _from_named_table(reading, everything, bool(unlabelled), as_split)
    if is_named := bool(labels.keys):
        samples = []
    elif unlabelled:
        labels = _from_tables_nearby(reading, everything._replace(images=unlabelled), way, as_split)

    if labels.keys and (is_required or is_named or labels.is_complete):
        reading.use(labels, as_split)
        _require_one_numbering(reading, labels, nearby)
        samples += labels.held_out_samples(source.classes, nearby, reading.numbering)
    elif strangers and (samples or is_required) and (as_split == "test" or not way[-1].images()):
        samples += strangers  # to be refused, as classes that training lacks
    elif unlabelled and (is_required or (samples and as_split == "val")):
        raise labels.doubt or AlexNetError(
            f"{len(unlabelled):,} image(s) in {top} have no labels. Put the devkit or a label file "
            "beside the folder, name one with --labels, or validate with --val-fraction 0.1 instead."
        )
    if samples:
        source.splits[as_split] = by_name(samples)
    else:
        _leave_out(reading, top, labels, strangers)


def _from_named_table(reading: Reading, question: Question, needs_labels: bool, as_split: str) -> Labels:
    if not (table := reading.hints.labels):
        return Labels([])
    question, is_unused = question._replace(trusted=table), table not in reading.source.tables
    labels = reading.labeller.read([table], question)
    is_for_test = "test" in reading.folders and split_of_table(table) == "test"
    if not labels.keys and needs_labels and as_split == "val" and not is_for_test:
        # The images may have been moved here from the split that the table speaks of.
        moved = reading.labeller.read([table], question._replace(split=None))
        labels = moved if is_unused or (moved.is_complete and question.split == "val") else labels
    is_surely_meant = labels.names_any or (needs_labels and question.split == "val" and not is_for_test)
    if labels.doubt and not labels.keys and is_unused and is_surely_meant:
        raise labels.doubt
    return labels if is_unused or needs_labels or labels.is_complete else Labels([])


def _from_tables_nearby(reading: Reading, question: Question, way: list[Folder], as_split: str) -> Labels:
    labels = Labels([])
    if as_split == "val" and (usual := find_val_labels(reading.hints.nearby.with_folders(way), question.images)):
        labels = reading.labeller.read([usual], question._replace(split=None, trusted=usual))
    if labels.keys:
        return labels
    tables, inside = reading.tables_near(way), {folder.path for folder in way}
    if question.split == "test":  # any other table of test images may well be somebody's guesses
        tables = [
            table
            for table in tables
            if split_of_table(table)
            or speaks_of_labels(table)
            or table.folder in inside
            or table in reading.source.tables
        ]
    found = reading.labeller.read(tables, question)
    return labels if labels.doubt and not found.keys else found


def _require_one_numbering(reading: Reading, labels: Labels, nearby: Nearby) -> None:
    """Numbers count the sorted classes, unless the training images show otherwise."""
    if reading.numbering or not all(map(str.isdecimal, labels.keys.values())):
        return
    for file in nearby.files(r"(classes|class_?names|labels|categories)\.(txt|names)"):
        listed, classes = [line.strip() for line in file.text().splitlines() if line.strip()], reading.source.classes
        if listed != classes and sorted(listed) == sorted(classes):
            raise AlexNetError(
                f"The numbers in {next(iter(labels.tables))} may count the classes as they sort, or as {file} lists "
                "them. Label by name; or if it is as they sort, move that list away."
            )


def _leave_out(reading: Reading, folder: Folder, labels: Labels, strangers: list[Sample]) -> None:
    reason = "none of training's classes" if len({sample.key for sample in strangers}) > 1 else "no labels"
    reading.source.explained.add(folder.path)
    reading.source.remarks.append(f"Left out {folder}, which has {reason}.")
    if labels.keys or labels.doubt:
        reading.source.warnings.append(str(labels.fault(labels.images)))
