"""The training images. Their folders are their classes, unless those cannot be, or the user names a table."""

from collections import defaultdict

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources import structure
from alexnet_cupy.pipelines.sources.class_folders import in_class_folders, way_in
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.reading import Reading
from alexnet_cupy.pipelines.sources.source import Sample, by_name, in_class_order
from alexnet_cupy.pipelines.sources.tables.finding import is_metadata
from alexnet_cupy.pipelines.sources.tables.labeller import Question
from alexnet_cupy.pipelines.sources.tables.labels import Labels
from alexnet_cupy.pipelines.sources.tree import Folder

CLASS_FOLDERS, TABLE = "class folders", "images labelled by a table"
# Beside class folders, a larger table than this is about something else, and not worth reading.
_TABLE_BYTES, _TABLE_BYTES_AN_IMAGE = 1 << 20, 300


def read_training(reading: Reading) -> None:
    way = way_in(reading.folders["train"])
    samples, is_doubtful = in_class_folders(way[-1]), structure.may_be_structure(way[-1])
    images = [*way[-1].images(), *(sample.file for sample in samples)]
    labels = named = _from_named_table(reading, images, is_doubtful)
    if not named.keys:
        labels = reading.labeller.read(_tables(reading, way, len(images), is_doubtful), Question(images, "train"))

    mixed = _folder_of_mixed_labels(samples, labels)
    labels_loose_ones = any(image in labels.keys for image in way[-1].images())
    is_asked_for = named.keys or any(reading.hints.columns)
    is_needed = (is_doubtful or any(map(is_metadata, labels.tables))) and (mixed or labels_loose_ones)
    if labels.keys and (is_needed or is_asked_for) and not _only_numbers_the_folders(samples, labels):
        samples = _from_table(reading, labels, samples)
    else:
        _check_folders(reading, way[-1], named.doubt or labels.doubt)
        if labels.is_complete:
            reading.labeller.spend(labels)
            reading.source.tables += labels.tables
        if mixed and 2 * len(labels.keys) > len(images):
            reading.source.warnings.append(
                f"The classes are the folders, but {next(iter(labels.tables))} gives the images in '{mixed}' "
                "several labels. To use those instead, give that file to --labels."
            )
    reading.source.splits["train"] = samples
    _divide(reading, labels)


def _from_named_table(reading: Reading, images: list[File], is_doubtful: bool) -> Labels:
    """It may be meant for another split, which names its images alike. Then it does not label all of these."""
    table, must_label_all = reading.hints.labels, not is_doubtful and len(reading.folders) > 1
    if not table or (must_label_all and len(reading.labeller.rows_of(table)) < len(images)):
        return Labels(images)
    labels = reading.labeller.read([table], Question(images, "train", is_trusted=True))
    if labels.doubt and labels.names_any and len(reading.folders) == 1:
        raise labels.doubt
    return Labels(images) if must_label_all and len(labels.keys) < len(images) else labels


def _tables(reading: Reading, way: list[Folder], images: int, is_doubtful: bool) -> list[File]:
    tables = reading.tables_near(way)
    if is_doubtful or any(reading.hints.columns):
        return tables
    # Beside class folders a table can only contradict them or divide them, and a list only divide them.
    tables = [table for table in tables if table.size < _TABLE_BYTES + _TABLE_BYTES_AN_IMAGE * images]
    return [table for table in tables if table.extension != "txt" or len(reading.folders) == 1]


def _from_table(reading: Reading, labels: Labels, in_folders: list[Sample]) -> list[Sample]:
    """In the order that class folders would give."""
    source, members = reading.source, defaultdict[str, list[Sample]](list)
    for sample in labels.training_samples({sample.key for sample in in_folders}):
        members[sample.key].append(sample)
    reading.use(labels, "train")
    source.layout = TABLE if source.layout == CLASS_FOLDERS else source.layout
    if tests := sum(image not in labels.keys for image in labels.splits):
        source.remarks.append(f"Left out {tests:,} test image(s), which have no labels.")
    if labels.rows_without_image and len(reading.folders) == 1:
        source.warnings.append(f"{labels.rows_without_image:,} row(s) of the table name no image that is here.")
    return [sample for key in in_class_order(members) for sample in by_name(members[key])]


def _check_folders(reading: Reading, parent: Folder, doubt: AlexNetError | None) -> None:
    try:
        structure.require_classes(parent)
    except AlexNetError as error:
        raise doubt or error from None  # a table that could not be read is the better explanation
    reading.source.warnings += structure.doubts(parent)


def _divide(reading: Reading, labels: Labels) -> None:
    """Tables and lists may say which of the images are for validation or for testing."""
    source, said = reading.source, labels.splits
    if not (source.layout == TABLE or any("train" in splits for splits in said.values())):
        return
    if twice := next((image for image, splits in said.items() if len(splits) > 1), None):
        tables = " and ".join(map(str, list(said[twice].values())[:2]))
        source.warnings.append(f"{twice} is in two splits ({tables}), so the lists' splits are not used.")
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


def _only_numbers_the_folders(samples: list[Sample], labels: Labels) -> bool:
    """Then their names say more."""
    pairs = {(key, labels.keys.get(file, "")) for file, key in samples}
    keys, numbers = {key for key, _ in pairs}, {number for _, number in pairs}
    return len(pairs) == len(keys) == len(numbers) > 1 and all(map(str.isdecimal, numbers))
