"""What each label file proposes for the images that it names. Nothing is decided here."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar
from urllib.parse import unquote

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.text import composed
from alexnet_cupy.pipelines.sources import columns as column_of
from alexnet_cupy.pipelines.sources.columns import Column
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.label_files import Rows, is_named_for_labels, is_named_for_splits
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, folded, means_no_label, plain, split_name, words
from alexnet_cupy.pipelines.sources.source import Flags, ImageTable, Row

_GUESSES = "submission|sub|predictions|preds|guesses|output|results?"
_DEEPEST, _MOST_TO_RANK = 6, 8
T = TypeVar("T")


@dataclass(eq=False)
class Proposals:
    """Of one file, by the numbers of the images' rows."""

    file: File
    rank: int
    """2 if a flag or a published name vouches for it, 1 if it goes with such a file, and otherwise 0."""
    labels: dict[int, tuple[str, ...]] = field(default_factory=dict)
    splits: dict[int, set[str]] = field(default_factory=dict)
    groups: dict[int, str] = field(default_factory=dict)
    columns: str = ""
    group_column: str = ""
    is_guessed: bool = False
    highest_number: int = 0
    rows_without_image: int = 0
    doubts: dict[str, AlexNetError] = field(default_factory=dict)
    """Why it proposes no "labels", "splits" or "groups", though it might have."""
    claims_labels: bool = False


class ImageIndex:
    """Which of a split's images a cell means. It may lack the extension, or have the folders of another machine."""

    def __init__(self, rows: list[Row], numbers: list[int]) -> None:
        self._rows, self.size, self.by_name = rows, len(numbers), defaultdict[str, list[int]](list)
        for number in numbers:
            for name in {_bare(rows[number].file.name), _bare(rows[number].file.stem)}:
                self.by_name[name].append(number)
        self._folders = {folder: _folders_of(f"{folder}/") for folder in {rows[n].file.folder for n in numbers}}
        self._parents, self._endings = {own[-1] for own in self._folders.values()}, dict[str, _Endings]()

    def find(self, cell: str) -> tuple[int, list[int]]:
        """How many of the cell's last folders are theirs, and the images."""
        name, folders = _bare(cell), _folders_of(cell)[-_DEEPEST:]
        if (endings := self._endings.get(name)) is None:
            endings = defaultdict(list)
            for number in self.by_name.get(name, ()):
                own = self._folders[self._rows[number].file.folder][-_DEEPEST:]
                for start in range(len(own) + 1):
                    endings[own[start:]].append(number)
            self._endings |= {name: endings} if len(endings[()]) > _MOST_TO_RANK else {}
        ending = next(folders[start:] for start in range(len(folders) + 1) if folders[start:] in endings)
        numbers = [] if folders and not ending and folders[-1] in self._parents else endings[ending]
        if 1 < len(numbers) <= _MOST_TO_RANK:  # the likeliest is spelt the same, and lies highest
            files, spelt = [self._rows[number].file for number in numbers], re.split(r"[/\\]", cell)[-1]
            ranks = [(spelt not in (file.name, file.stem), len(self._folders[file.folder])) for file in files]
            numbers = [number for number, rank in zip(numbers, ranks, strict=True) if rank == min(ranks)]
        return len(ending), numbers


_Endings = defaultdict[tuple[str, ...], list[int]]


class LabelReader:
    def __init__(self, table: ImageTable, numbers: list[int], flags: Flags, files: list[File]) -> None:
        """Only the rows with these `numbers` can be named."""
        self._table, self._flags, self._files, rows = table, flags, files, table.rows
        own = {split: [number for number in numbers if rows[number].is_in(split)] for split in SPLIT_NAMES}
        self._indexes = {split: ImageIndex(rows, own[split]) for split in own if own[split]}
        self._classes = {row.label.value for row in rows if row.label and row.label.value and row.is_in("train")}
        self._training_columns: set[str] = set()

    def __contains__(self, cell: str) -> bool:
        return any(_bare(own) in index.by_name for own in {cell, _unquoted(cell)} for index in self._indexes.values())

    def read(self, file: File, rank: int, read_rows: Callable[[File], Rows]) -> Proposals:
        """Those for training come first, since their labels help to find the others' column."""
        own = Proposals(file, rank)
        try:
            if not (columns := column_of.cut_into_columns(read_rows(file), self)):
                error = AlexNetError(f"{file} does not name the images. Give a table of their file names.")
                own.doubts = dict.fromkeys(["labels"] * (rank == 2) + ["splits"] * is_named_for_splits(file), error)
            elif not any(column.is_called("guess") for column in columns) or (rank == 2 and self._flags.label_column):
                self._read(own, columns)
            elif rank == 2:
                raise AlexNetError(f"{file} holds a net's predictions, not labels. Give --labels another file.")
        except AlexNetError as error:
            own.claims_labels |= is_named_for_labels(file) and file.extension != "json"
            own.doubts = dict.fromkeys(["labels"] + ["splits"] * is_named_for_splits(file), error)
        return own

    def _read(self, own: Proposals, columns: list[Column]) -> None:
        file, flags, rows = own.file, self._flags, self._table.rows
        names = column_of.file_column(file, columns, self, flags.file_column)
        images, named = sum(index.size for index in self._indexes.values()), split_of_file(file)
        if not (own.rank or named) and 2 * len(names.cells) <= images and all(map(str.isdecimal, names.cells)):
            return  # a list of numbered classes seems to name the first few of some numbered images
        others = [column for column in columns if column is not names]
        is_guesses = own.rank < 2 and any(re.fullmatch(_GUESSES, word) for word in words(file.stem))
        own.claims_labels = not is_guesses and any(c.is_called(f"(?!category){column_of.LABEL}") for c in others)

        def attempt(what: str, find: Callable[[], T]) -> T | None:
            try:
                return find()
            except AlexNetError as error:
                own.doubts[what] = error
                return None

        splits, found = attempt("splits", lambda: column_of.split_column(file, others)), None
        if own.rank == 2 and not others:
            raise AlexNetError(f"{file} names images but no classes. Give --labels a CSV of file names and classes.")
        if others and not is_guesses:
            found = attempt("labels", lambda: column_of.label_column(file, others, self._classes, flags.label_column))
        others = [column for column in others if not found or column is not found.column]
        subjects = attempt("groups", lambda: column_of.subject_column(file, others, flags.group_by))
        if is_named_for_splits(file) and not (splits or named or "trainval" in file.stem):
            own.doubts.setdefault("splits", AlexNetError(f"No column of {file} says train, val or test. Add one."))
        names_split = is_named_for_splits(file) or any(are_companions(file, other) for other in self._files)

        depths: dict[int, int] = {}
        row_splits = [split or named for split in splits or [None] * len(names.cells)]
        for line, (depth, numbers) in enumerate(self._matches(own, names, row_splits)):
            labels = found.labels[line] if found else ()
            own.highest_number = max([own.highest_number, *(int(n) for n in labels if n.isdecimal() and len(n) < 19)])
            own.rows_without_image += bool(labels) and not numbers and row_splits[line] != "test"
            if len(numbers) > 1 and any(rows[n].file.folder != rows[numbers[0]].file.folder for n in numbers):
                either, fits = f"{rows[numbers[0]].file} or {rows[numbers[-1]].file}", set(map(folded, labels))
                numbers = [n for n in numbers if (label := rows[n].label) and folded(label.value) in fits]
                if len(numbers) != 1:
                    raise AlexNetError(
                        f"'{names.cells[line]}' in {file} could be {either}. Put the folders in the table too."
                    )
            for number in (n for n in numbers if depth >= depths.get(n, 0)):  # or it is about a namesake elsewhere
                earlier, depths[number] = own.labels.get(number, ()) if depths.get(number) == depth else (), depth
                if found or is_guesses:
                    own.labels[number] = tuple(dict.fromkeys(earlier + labels))
                if (split := row_splits[line]) and not is_guesses and (splits or names_split):
                    own.splits.setdefault(number, set()).add(split)
                if subjects and not means_no_label(subjects.cells[line]):
                    own.groups[number], own.group_column = folded(subjects.cells[line]), str(subjects)
        if found:
            own.columns, own.is_guessed = f"files in column {names}, classes in {found.description}", found.is_guessed
            self._keep_what_are_labels(own, found.description if found.column and found.column.header else "")

    def _matches(self, own: Proposals, names: Column, splits: list[str | None]) -> Iterator[tuple[int, list[int]]]:
        """Splits may name their images alike, so a row serves one: that which it speaks of, or else the best fit."""
        folders = self._table.split_folders
        split_called = {folder.name.casefold(): split for split, folder in folders.items()}
        inside = [split for split, folder in folders.items() if f"{own.file.folder}/".startswith(f"{folder.path}/")]

        @cache
        def find(cell: str) -> dict[str, tuple[int, list[int]]]:
            name = cell if any(_bare(cell) in index.by_name for index in self._indexes.values()) else _unquoted(cell)
            return {split: match for split, index in self._indexes.items() if (match := index.find(name))[1]}

        hits = Counter(
            split for cell in set(names.cells) for split, (_, found) in find(cell).items() if len(found) == 1
        )
        fit = {split: hits[split] / (len(names.cells) + own.size - hits[split]) for split, own in self._indexes.items()}
        best = max(fit, key=fit.__getitem__)
        is_about = {split for split, index in self._indexes.items() if split == best or 2 * hits[split] > index.size}
        for cell, split in zip(names.cells, splits, strict=True):
            in_path = [split_called[name] for name in _folders_of(cell) if name in split_called]
            homes = [home for home in (*in_path[-1:], split, *inside[-1:]) if home in folders and home in self._indexes]
            found = find(cell)
            likely = homes[:1] or [other for other in found if other in is_about or found[other][0]]
            if own.rank == 2 and likely == ["train"] and "train" not in found:
                likely = ["val"]  # the image may have been moved there
            chosen = max(
                (own for own in likely if own in found), key=lambda own: (found[own][0], fit[own]), default=None
            )
            yield found[chosen] if chosen else (0, [])

    def _keep_what_are_labels(self, own: Proposals, header: str) -> None:
        """A table of held-out images alone may have other facts about them, one dummy label, or somebody's guesses."""
        rows, test = self._table.rows, self._table.split_folders.get("test")
        splits = {split for n in own.labels for split in own.splits.get(n, {"train"}) if rows[n].is_in("train")}
        if "train" in splits:
            self._training_columns.add(header)
            self._classes = self._classes or {label for labels in own.labels.values() for label in labels}
        elif own.rank < 2 and not self._flags.label_column:
            is_test = "test" in splits or all(rows[number].is_in("test") for number in own.labels)
            is_meant = (
                split_of_file(own.file) or is_named_for_labels(own.file) or (test and test.path in own.file.folder)
            )
            is_dummy = len(set(own.labels.values())) == 1 and len(self._classes) > 1
            is_other_fact = own.is_guessed and header and header not in self._training_columns
            if is_other_fact or (is_test and (is_dummy or not (is_meant or splits))):
                own.labels = {}


def split_of_file(file: File) -> str | None:
    named = split_name(re.sub("list", " ", file.stem))
    return named.split if named and named.split in SPLIT_NAMES else None


def are_companions(first: File, second: File) -> bool:
    """As `breed_train.csv` and `breed_val.csv`."""
    one, other = split_name(first.stem), split_name(second.stem)
    return bool(one and other and one.rest == other.rest and one.split != other.split)


def _folders_of(path: str) -> tuple[str, ...]:
    return tuple(composed(path).casefold().replace("\\", "/").split("/")[:-1])


def _bare(name: str) -> str:
    """A file name without its folder, however a file system or a spreadsheet spells it."""
    return plain(name.rpartition("/")[2].rpartition("\\")[2]).casefold()


def _unquoted(cell: str) -> str:
    """Labelling tools give addresses, such as `/data/local-files/?d=my%20cat.jpg`."""
    return unquote(cell.replace("?d=", "").partition("?")[0])
