"""The label files, class lists and devkits that lie beside the images."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from alexnet_cupy.pipelines.sources.devkit import Devkit, read_devkit
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.tree import Folder

WNID = r"n\d{8}"

_CLASS_LISTS = r"(LOC_synset_mapping|synset_words|synsets|imagenet_lsvrc_2015_synsets|wnids)\.txt"
_NAME_LISTS = r"(LOC_synset_mapping|synset_words|words|imagenet_metadata)\.txt"


class Nearby:
    def __init__(self, folders: Iterable[Folder]) -> None:
        """Search these folders, in this order, and the devkits in them."""
        self.folders = list(folders)

    def with_folders(self, more: Iterable[Folder]) -> "Nearby":
        return Nearby([*self.folders, *more])

    def files(self, pattern: str) -> Iterator[File]:
        for folder in self.folders:
            for place in _with_devkits(folder):
                yield from place.files_named(pattern)

    def file(self, *patterns: str) -> File | None:
        return next((file for pattern in patterns for file in self.files(pattern)), None)

    @cached_property
    def devkits(self) -> list[Devkit]:
        return [read_devkit(meta) for meta in self.files(r"meta\.mat")]

    def class_list(self) -> list[str]:
        """The wnids of the whole data set, sorted, or nothing if no file lists them."""
        if file := self.file(_CLASS_LISTS):
            return sorted(_read_synsets(file))
        editions = {devkit.edition: devkit for devkit in self.devkits}
        return sorted(self.devkits[0].names) if len(editions) == 1 else []

    def readable_names(self) -> dict[str, str]:
        lists = [*map(_read_synsets, self.files(_NAME_LISTS)), *(devkit.names for devkit in self.devkits)]
        return {wnid: name for names in lists for wnid, name in names.items() if name}


def is_devkit(folder: Folder) -> bool:
    return "devkit" in folder.name.lower()


def _with_devkits(folder: Folder) -> Iterator[Folder]:
    yield folder
    if is_devkit(folder) and (data := folder.folder("data")):
        yield data
    for inner in filter(is_devkit, folder.folders):
        yield from _with_devkits(inner)


def _read_synsets(file: File) -> dict[str, str]:
    """Lines of a wnid and, optionally, its name."""
    lines = (re.match(rf"\W*({WNID})[\s:,;\"]*(.*)", line) for line in file.text().splitlines())
    return {line[1]: line[2].rstrip('\t ,;"') for line in lines if line}
