"""The training images. Their folders are their classes, unless those cannot be, or the user names a table."""

from collections import defaultdict

from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.folders import structure
from alexnet_cupy.pipelines.sources.folders.classes import in_class_folders, way_in
from alexnet_cupy.pipelines.sources.folders.reading import Reading
from alexnet_cupy.pipelines.sources.source import Sample, by_name, in_class_order
from alexnet_cupy.pipelines.sources.tables.finding import are_companions, is_metadata
from alexnet_cupy.pipelines.sources.tables.labeller import Question
from alexnet_cupy.pipelines.sources.tables.labels import Labels
from alexnet_cupy.pipelines.sources.tree import Folder

CLASS_FOLDERS, TABLE = "class folders", "images labelled by a table"
# Beside class folders, a larger table than this is about something else, and not worth reading.
_TABLE_BYTES, _TABLE_BYTES_AN_IMAGE = 1 << 20, 300
_MOST_IMAGES_TO_COMPARE = 200_000  # Caffe's list of ImageNet's training images would take a gigabyte


def read_training(reading: Reading) -> None:
    way = way_in(reading.folders["train"])
    parent, samples = way[-1], in_class_folders(way[-1])
    images, is_doubtful = [*parent.images(), *(sample.file for sample in samples)], structure.may_be_structure(parent)
    labels = named = _from_named_table(reading, way, images, is_doubtful)
    if not named.keys:
        labels = reading.labeller.read(_tables(reading, way, len(images), is_doubtful), Question(images, "train"))

    reading.numbering = _numbers_of_the_folders(samples, labels)
    is_asked_for = labels.keys and (named.keys or any(reading.hints.columns))
    if not reading.numbering and (is_asked_for or _overrules_folders(labels, parent, samples, is_doubtful)):
        samples = _from_table(reading, labels, samples)
    else:
        if refusal := structure.why_not_classes(parent):
            raise named.doubt or labels.doubt or refusal  # a table that could not be read is the better explanation
        _keep_folders(reading, labels, parent, samples)
    reading.source.splits["train"] = samples
    _divide(reading, labels)


def _from_named_table(reading: Reading, way: list[Folder], images: list[File], is_doubtful: bool) -> Labels:
    """It may be meant for another split, which names its images alike. Then it does not label all of these."""
    table, must_label_all = reading.hints.labels, not is_doubtful and len(reading.folders) > 1
    if not table or (must_label_all and len(reading.labeller.rows_of(table)) < len(images)):
        return Labels(images)
    companions = [other for other in reading.tables_near(way) if are_companions(table, other)]
    labels = reading.labeller.read([table, *companions], Question(images, "train", trusted=table))
    if table not in labels.tables and labels.doubt and labels.names_any and len(reading.folders) == 1:
        raise labels.doubt
    if table not in labels.tables or (must_label_all and len(labels.keys) < len(images)):
        return Labels(images, doubt=labels.doubt)
    return labels


def _tables(reading: Reading, way: list[Folder], images: int, is_doubtful: bool) -> list[File]:
    tables = reading.tables_near(way)
    if is_doubtful or any(reading.hints.columns):
        return tables
    if images > _MOST_IMAGES_TO_COMPARE and len(reading.folders) > 1:
        return []
    return [table for table in tables if table.size < _TABLE_BYTES + _TABLE_BYTES_AN_IMAGE * images]


def _overrules_folders(labels: Labels, parent: Folder, samples: list[Sample], is_doubtful: bool) -> bool:
    """A table that was merely found needs to show that the folders are not the classes."""
    if is_doubtful and any(image in labels.keys for image in parent.images()):
        return True
    if not _folder_of_mixed_labels(samples, labels):
        return False
    if labels.is_by_default:
        return len({sample.key for sample in samples}) < 2 or structure.why_not_classes(parent) is not None
    return is_doubtful or (labels.is_called_label and any(map(is_metadata, labels.tables)))


def _keep_folders(reading: Reading, labels: Labels, parent: Folder, samples: list[Sample]) -> None:
    reading.source.warnings += structure.doubts(parent)
    if labels.is_complete:  # so that its rows label no other split's images of the same names
        reading.labeller.spend(labels)
        reading.source.tables += labels.tables
    mixed = _folder_of_mixed_labels(samples, labels)
    if mixed and 2 * len(labels.keys) > len(samples):
        reading.source.warnings.append(
            f"The classes are the folders, but {next(iter(labels.tables))} gives the images in '{mixed}' "
            "several labels. To use those instead, give that file to --labels."
        )


def _from_table(reading: Reading, labels: Labels, in_folders: list[Sample]) -> list[Sample]:
    """In the order that class folders would give."""
    source, members = reading.source, defaultdict[str, list[Sample]](list)
    for sample in labels.training_samples({sample.key for sample in in_folders}, bool(reading.hints.columns.label)):
        members[sample.key].append(sample)
    reading.use(labels, "train")
    source.layout = TABLE if source.layout == CLASS_FOLDERS else source.layout
    if tests := sum(image not in labels.keys for image in labels.splits):
        source.remarks.append(f"Left out {tests:,} test image(s), which have no labels.")
    if labels.is_by_default and not reading.hints.labels:
        source.warnings.append("No header says which column has the classes, so the table's only other was taken.")
    if labels.rows_without_image and len(reading.folders) == 1:
        source.warnings.append(f"{labels.rows_without_image:,} row(s) of the table name no image that is here.")
    return [sample for key in in_class_order(members) for sample in by_name(members[key])]


def _divide(reading: Reading, labels: Labels) -> None:
    """Tables and lists may say which of the images are for validation or for testing."""
    source, said = reading.source, labels.splits
    if not (source.layout == TABLE or any("train" in splits for splits in said.values())):
        return
    if twice := next((image for image, splits in said.items() if len(splits) > 1), None):
        tables = " and ".join(map(str, list(said[twice].values())[:2]))
        source.warnings.append(f"{twice} is in two splits ({tables}), so the lists' splits are not used.")
        return
    samples = source.splits["train"]
    kept = {key for file, key in samples if not said.get(file, {}).keys() & {"val", "test"}}
    if source.layout != TABLE and (lost := {key for _, key in samples} - kept):
        source.warnings.append(f"The lists leave '{min(lost)}' no training images, so their splits are not used.")
        return
    for split in ("val", "test") if reading.hints.wants_val else ("test",):
        own = [sample for sample in source.splits["train"] if split in said.get(sample.file, ())]
        if split not in reading.folders and 0 < len(own) < len(source.splits["train"]):
            source.splits["train"] = [s for s in source.splits["train"] if split not in said.get(s.file, ())]
            source.splits[split] = by_name(own)
            source.tables.append(table := said[own[0].file][split])
            source.remarks.append(f"{table} sets {len(own):,} images apart from training.")


def _folder_of_mixed_labels(samples: list[Sample], labels: Labels) -> str | None:
    """If there is one, the table and the folders cannot both be right."""
    seen: dict[str, str] = {}
    labelled = ((key, labels.keys[file]) for file, key in samples if file in labels.keys) if labels.keys else ()
    return next((key for key, label in labelled if seen.setdefault(key, label) != label), None)


def _numbers_of_the_folders(samples: list[Sample], labels: Labels) -> dict[str, str]:
    """If the table only has a number for each folder, whose name says more."""
    pairs = {(labels.keys.get(file, ""), key) for file, key in samples} if labels.keys else set()
    is_one_to_one = len(pairs) == len(dict(pairs)) == len({key for _, key in pairs}) > 1
    return dict(pairs) if is_one_to_one and all(number.isdecimal() for number, _ in pairs) else {}
