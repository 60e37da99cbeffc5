"""Which image a cell means: it may lack the extension, or have the folders of another machine."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote

from alexnet_cupy.files.text import composed
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.names import is_annotations, plain_split
from alexnet_cupy.pipelines.sources.nearby import WNID


class Match(NamedTuple):
    images: list[File]
    """If they lie in several folders, the cell does not say which it means."""
    depth: int
    """How many of the cell's last folders are theirs."""


class ImageIndex:
    def __init__(self, images: Iterable[File]) -> None:
        self._by_name: defaultdict[str, list[File]] = defaultdict(list)
        self._by_folders: dict[str, dict[tuple[str, ...], list[File]]] = {}
        for image in images:
            for name in {_bare(image.name), _bare(image.stem)}:
                self._by_name[name].append(image)

    def __contains__(self, cell: str) -> bool:
        return _bare(self._unquoted(cell)) in self._by_name

    def find(self, cell: str) -> Match:
        cell = self._unquoted(cell)
        images, folders = self._by_name.get(name := _bare(cell), []), folders_of(cell)
        endings = self._endings(name, images)
        depth = next((n for n in range(min(len(folders), _DEEPEST), 0, -1) if folders[-n:] in endings), 0)
        images = endings[folders[-depth:]] if depth else images
        if 1 < len(images) <= _MOST_TO_RANK:
            ranks = [_rank(image, re.split(r"[/\\]", cell)[-1]) for image in images]
            images = [image for image, rank in zip(images, ranks, strict=True) if rank == min(ranks)]
        return Match(images, depth)

    def _unquoted(self, cell: str) -> str:
        """Labelling tools give addresses, such as `/data/local-files/?d=my%20cat.jpg`."""
        if ("%" not in cell and "?" not in cell) or _bare(cell) in self._by_name:
            return cell
        return unquote(cell.replace("?d=", "").partition("?")[0])

    def _endings(self, name: str, images: list[File]) -> dict[tuple[str, ...], list[File]]:
        if name in self._by_folders:
            return self._by_folders[name]
        endings = defaultdict(list)
        for image in images:
            folders = folders_of(str(image))
            for depth in range(1, min(len(folders), _DEEPEST) + 1):
                endings[folders[-depth:]].append(image)
        if len(images) > 1:
            self._by_folders[name] = endings
        return endings


_DEEPEST, _MOST_TO_RANK = 6, 8


def folders_of(path: str) -> tuple[str, ...]:
    return tuple(composed(path).casefold().replace("\\", "/").split("/")[:-1])


def plain(cell: str) -> str:
    """One spelling: a number without padding, a wnid without Kaggle's boxes, accents composed."""
    if number := re.fullmatch(r"(\d{1,18})(\.0+([eE]\+0+)?)?", cell):
        return str(int(number[1]))
    if boxes := re.fullmatch(rf"({WNID})(\s+(\1|\d+))*", cell):
        return boxes[1]
    return composed(cell)


def _bare(name: str) -> str:
    """A file name without its folder, however a file system or a spreadsheet spells it."""
    return plain(name.rpartition("/")[2].rpartition("\\")[2]).casefold()


def _rank(image: File, name: str) -> tuple[bool, bool, int]:
    """Of images named alike, the likeliest is spelt the same, is no mask or test image, and lies highest."""
    folders = folders_of(str(image))
    is_aside = is_annotations(folders[-1]) or plain_split(folders[-1]) not in (None, "train")
    return name not in (image.name, image.stem), is_aside, len(folders)
