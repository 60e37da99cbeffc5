"""The files near the images that may be tables about them. Their content decides whether they are."""

import os
import re
from collections.abc import Iterable

from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.names import is_annotations, split_name, words
from alexnet_cupy.pipelines.sources.tree import Folder

_TABLES = r"(?!(skipped|copies)\.csv).*\.([ct]sv|jsonl|ndjson)|metadata\.parquet"
_TABLE_FOLDERS = "meta|metadata|annotations?|labels?|truth|groundtruth|splits?|lists?|csvs?"
_MOST_LISTS = 60  # more than that are one for each image


def find_tables(folders: Iterable[Folder], apart_from: File | None) -> list[File]:
    places = [place for f in folders for place in (f, *(inner for inner in f.folders if _holds_tables(inner)))]
    found = {_identity(file): file for place in places for file in (*place.files_named(_TABLES), *_lists(place))}
    return [file for identity, file in found.items() if not (apart_from and identity == _identity(apart_from))]


def is_metadata(table: File) -> bool:
    """Hugging Face's and Roboflow's, which by convention count before any folder's name."""
    return table.stem in ("metadata", "_classes")


def are_companions(first: File, second: File) -> bool:
    """As `breed_train.csv` and `breed_val.csv`."""
    one, other = split_name(first.stem), split_name(second.stem)
    return bool(one and other and one.rest == other.rest and one.split != other.split)


def speaks_of_labels(table: File) -> bool:
    return any(re.fullmatch("labels?|annotations?|metadata|solutions?|answers|truth|gt", w) for w in words(table.stem))


def _holds_tables(folder: Folder) -> bool:
    return re.fullmatch(_TABLE_FOLDERS, ["", *words(folder.name)][-1]) is not None


def _lists(folder: Folder) -> list[File]:
    """Such as `labels.txt`, `TrainImages.txt` and `clipart_test.txt`."""
    texts = folder.files_named(r".*\.txt")
    lists = [file for file in texts if split_name(file.stem) or is_annotations(file.stem) or file.stem == "trainval"]
    return lists if len(lists) <= _MOST_LISTS else []


def _identity(file: File) -> tuple[str, ...]:
    """The same, however the path is spelt."""
    return (os.path.abspath(file.folder), file.name)  # noqa: PTH100 (Path's own keeps "..")
