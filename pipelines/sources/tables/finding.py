"""The files near the images that may be tables about them. Their content decides whether they are."""

import os
import re
from collections.abc import Iterable

from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.names import is_annotations, plain_split, words
from alexnet_cupy.pipelines.sources.tree import Folder

_TABLES = r"(?!(skipped|copies)\.csv).*\.([ct]sv|jsonl|ndjson)|metadata\.parquet"
_TABLE_FOLDERS = r"meta|metadata|annotations?|labels?|splits?|lists?|csvs?|.*\.csv"
_MOST_LISTS = 60  # more than that are one for each image


def find_tables(folders: Iterable[Folder], apart_from: File | None) -> list[File]:
    places = [place for f in folders for place in (f, *(inner for inner in f.folders if _holds_tables(inner)))]
    found = {_identity(file): file for place in places for file in (*place.files_named(_TABLES), *_lists(place))}
    return [file for identity, file in found.items() if not (apart_from and identity == _identity(apart_from))]


def is_metadata(table: File) -> bool:
    """Hugging Face's and Roboflow's, which by convention count before any folder's name."""
    return table.stem in ("metadata", "_classes")


def _holds_tables(folder: Folder) -> bool:
    return re.fullmatch(_TABLE_FOLDERS, folder.name, re.IGNORECASE) is not None


def _lists(folder: Folder) -> list[File]:
    """Such as `labels.txt`, `TrainImages.txt` and `val_list.txt`."""
    names = ((file, " ".join(w for w in words(file.stem) if w != "list")) for file in folder.files_named(r".*\.txt"))
    lists = [file for file, name in names if plain_split(name) or is_annotations(name) or name == "trainval"]
    return lists if len(lists) <= _MOST_LISTS else []


def _identity(file: File) -> tuple[str, ...]:
    """The same, however the path is spelt."""
    return (os.path.abspath(file.folder), file.name)  # noqa: PTH100 (Path's own keeps "..")
