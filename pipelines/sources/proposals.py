"""What each label file proposes for the images that it names. Nothing is decided here."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import unquote

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources import columns as column_of
from alexnet_cupy.pipelines.sources.columns import Column
from alexnet_cupy.pipelines.sources.label_files import Rows, is_named_for_labels, is_named_for_splits
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, folded, means_no_label, plain, split_name, words
from alexnet_cupy.pipelines.sources.stores import File
from alexnet_cupy.pipelines.sources.table import Flags, ImageTable, Row
from alexnet_cupy.text import composed

_GUESSES = r"\b(submission|sub|predictions|preds|predictions|output|(test|val) results?)\b"
_Endings = defaultdict[tuple[str, ...], list[Row]]
_Match = tuple[int, list[Row]]  # how many of a cell's last folders are theirs, and the images
_DEEPEST, _MOST_TO_RANK = 6, 8


@dataclass(eq=False)
class Proposals:
    """Of one file."""

    file: File
    rank: int  # 2 if a flag or a published name vouches for it, 1 if it goes with such a file, and otherwise 0
    labels: dict[Row, tuple[str, ...]] = field(default_factory=dict)
    splits: dict[Row, set[str]] = field(default_factory=dict)
    groups: dict[Row, str] = field(default_factory=dict)
    doubts: dict[str, AlexNetError] = field(default_factory=dict)  # why it has no "labels", "splits" or "groups"
    columns: str = ""
    group_column: str = ""
    claims_labels: bool = False  # by a header, or by its name
    is_guessed: bool = False  # whether no header speaks for the labels' column
    highest_number: int = 0
    rows_without_image: int = 0

    @contextmanager
    def doubting(self, what: str) -> Iterator[None]:
        try:
            yield
        except AlexNetError as error:
            self.doubts[what] = error


class ImageIndex:
    """Which of a split's images a cell means. It may lack the extension, or have the folders of another machine."""

    def __init__(self, rows: list[Row]) -> None:
        self.size, self.by_name = len(rows), defaultdict[str, list[Row]](list)
        for row in rows:
            for name in {_bare(row.file.name), _bare(row.file.stem)}:
                self.by_name[name].append(row)
        self._folders = {folder: _folders_of(f"{folder}/") for folder in {row.file.folder for row in rows}}
        self._parents, self._endings = {own[-1] for own in self._folders.values()}, dict[str, _Endings]()

    def find(self, cell: str) -> _Match:
        name, folders = _bare(cell), _folders_of(cell)[-_DEEPEST:]
        if (endings := self._endings.get(name)) is None:
            endings = defaultdict(list)
            for row in self.by_name.get(name, ()):
                own = self._folders[row.file.folder][-_DEEPEST:]
                for start in range(len(own) + 1):
                    endings[own[start:]].append(row)
            self._endings |= {name: endings} if len(endings[()]) > _MOST_TO_RANK else {}
        ending = next((folders[start:] for start in range(len(folders)) if folders[start:] in endings), ())
        rows = [] if folders and not ending and folders[-1] in self._parents else endings[ending]
        if 1 < len(rows) <= _MOST_TO_RANK:  # the likeliest is spelt the same, and lies highest
            spelt = re.split(r"[/\\]", cell)[-1]
            ranks = [(spelt not in (row.file.name, row.file.stem), len(self._folders[row.file.folder])) for row in rows]
            rows = [row for row, rank in zip(rows, ranks, strict=True) if rank == min(ranks)]
        return len(ending), rows


class LabelReader:
    def __init__(self, table: ImageTable, splits: list[str], flags: Flags, files: list[File]) -> None:
        """Only the images of these `splits` can be named."""
        self._flags, self._files, self._folders = flags, files, {split: way[0] for split, way in table.ways.items()}
        self._indexes = {split: ImageIndex(rows) for split in splits if (rows := table.rows_in(split))}
        self._classes, self._training_columns = set(table.classes()), set[str]()

    def read(self, file: File, rank: int, read_rows: Callable[[File], Rows]) -> Proposals:
        """Those for training come first, since their labels help to find the others' column."""
        own = Proposals(file, rank)
        try:
            columns = column_of.cut_into_columns(read_rows(file), lambda cell: bool(self._name_in(cell)))
            is_our_guesses = any(column.is_called("guess") for column in columns)
            if not columns:
                error = AlexNetError(f"{file} does not name the images. Give a table of their file names.")
                own.doubts = {"splits": error} if is_named_for_splits(file) else {}
            elif not is_our_guesses or (rank == 2 and self._flags.label_column):
                self._read(own, columns)
            elif rank == 2:
                raise AlexNetError(f"{file} holds a net's predictions, not labels. Give --labels another file.")
        except AlexNetError as error:
            doubts = dict.fromkeys(["labels"] + ["splits"] * is_named_for_splits(file), error)
            own = Proposals(file, rank, doubts=doubts, claims_labels=own.claims_labels)
            own.claims_labels |= is_named_for_labels(file) and file.extension != "json"  # which may list the classes
        return own

    def _name_in(self, cell: str) -> str:
        """Labelling tools give addresses, such as `/data/local-files/?d=my%20cat.jpg`."""
        forms = (cell, unquote(cell.replace("?d=", "").partition("?")[0])) if "%" in cell or "?" in cell else (cell,)
        return next((own for own in forms for index in self._indexes.values() if _bare(own) in index.by_name), "")

    def _read(self, own: Proposals, columns: list[Column]) -> None:
        file, flags, title = own.file, self._flags, " ".join(words(own.file.stem))
        names = column_of.file_column(file, columns, lambda cell: bool(self._name_in(cell)), flags.file_column)
        images, named = sum(index.size for index in self._indexes.values()), split_of_file(file)
        is_meant = own.rank or named or is_named_for_splits(file)
        if not is_meant and 2 * len(names.cells) <= images and all(map(str.isdecimal, names.cells)):
            return  # a list of numbered classes seems to name the first few of some numbered images
        if own.rank < 2 and re.search(_GUESSES, title):
            matches = self._matches(own, names, ["test"] * len(names.cells)) if "submission" in title else ()
            own.labels = {row: () for _, rows in matches for row in rows}  # those need none
            return
        if not (others := [column for column in columns if column is not names]) and own.rank == 2:
            raise AlexNetError(f"{file} names images but no classes. Give --labels a CSV of file names and classes.")
        own.claims_labels = any(column.is_called(f"(?!category){column_of.LABEL}") for column in others)
        splits, found, subjects = None, None, None
        with own.doubting("splits"):
            splits = column_of.split_column(file, others)
            if is_named_for_splits(file) and not (splits or named or "trainval" in title.replace(" ", "")):
                raise AlexNetError(f"No column of {file} says train, val or test. Add one.")
        with own.doubting("labels"):
            found = column_of.label_column(file, others, self._classes, flags.label_column) if others else None
        with own.doubting("groups"):
            rest = [column for column in others if not found or column is not found.column]
            subjects = column_of.subject_column(file, rest, flags.group_by)
        found = None if found and found.is_guessed and not named and "splits" in own.doubts else found
        gives_splits = splits or is_named_for_splits(file) or any(are_companions(file, f) for f in self._files)

        depths, row_splits = dict[Row, int](), [split or named for split in splits or [None] * len(names.cells)]
        for line, (depth, rows) in enumerate(self._matches(own, names, row_splits)):
            labels = found.labels[line] if found else ()
            own.highest_number = max([own.highest_number, *(int(n) for n in labels if n.isdecimal() and len(n) < 19)])
            own.rows_without_image += bool(labels) and not rows and row_splits[line] != "test"
            if len({row.file.folder for row in rows}) > 1:  # then its class may tell them apart
                either = f"'{names.cells[line]}' in {file} could be {rows[0].file} or {rows[-1].file}"
                if len(rows := [row for row in rows if folded(row.label or "") in map(folded, labels)]) != 1:
                    raise AlexNetError(f"{either}. Put the folders in the table too.")
            for row in (row for row in rows if depth >= depths.get(row, 0)):  # or it is about a namesake elsewhere
                earlier, depths[row] = own.labels.get(row, ()) if depths.get(row) == depth else (), depth
                if found:
                    own.labels[row] = tuple(dict.fromkeys(earlier + labels))
                if gives_splits and (split := row_splits[line]):
                    own.splits.setdefault(row, set()).add(split)
                if subjects and not means_no_label(subjects.cells[line]):
                    own.groups[row], own.group_column = folded(subjects.cells[line]), str(subjects)
        if found:
            own.columns, own.is_guessed = f"files in column {names}, classes in {found.description}", found.is_guessed
            self._keep_what_are_labels(own, (found.column and found.column.header) or "")

    def _matches(self, own: Proposals, names: Column, splits: list[str | None]) -> Iterator[_Match]:
        """Splits may name their images alike, so a row serves one: that which it speaks of, or else the best fit."""
        folders, indexes = self._folders, self._indexes
        split_called = {folder.name.casefold(): split for split, folder in folders.items()}
        inside = [split for split, folder in folders.items() if f"{own.file.folder}/".startswith(f"{folder.path}/")]
        paths = {cell: self._name_in(cell) for cell in set(names.cells)}
        found = {cell: {s: hit for s in indexes if (hit := indexes[s].find(path))[1]} for cell, path in paths.items()}
        hits = Counter(split for each in found.values() for split, (_, rows) in each.items() if len(rows) == 1)
        fit = {split: hits[split] / (len(names.cells) + index.size - hits[split]) for split, index in indexes.items()}
        is_about = {split: fit[split] == max(fit.values()) or 2 * hits[split] > indexes[split].size for split in fit}
        for cell, split in zip(names.cells, splits, strict=True):
            in_path, each = [split_called[name] for name in _folders_of(cell) if name in split_called], found[cell]
            homes = [home for home in (*in_path[-1:], split, *inside[-1:]) if home in folders]
            likely = homes[:1] or [other for other, (depth, _) in each.items() if is_about[other] or depth]
            if own.rank == 2 and likely == ["train"] and "train" not in each:
                likely = ["val"]  # the image may have been moved there
            chosen = max((s for s in each if s in likely), key=lambda s: (each[s][0], fit[s]), default=None)
            yield each[chosen] if chosen else (0, [])

    def _keep_what_are_labels(self, own: Proposals, header: str) -> None:
        """A table of held-out images alone may hold other facts about them, one dummy label, or predictions."""
        test = self._folders.get("test")
        splits = {split for row in own.labels for split in own.splits.get(row, {"train"}) if row.split == "train"}
        if "train" in splits:
            self._training_columns.add(header)
            self._classes = self._classes or {label for labels in own.labels.values() for label in labels}
        elif own.rank < 2 and not self._flags.label_column:
            is_test = "test" in splits or all(row.split == "test" for row in own.labels)
            is_meant = splits or split_of_file(own.file) or is_named_for_labels(own.file)
            is_inside, is_dummy = test and own.file.folder.startswith(test.path), len(set(own.labels.values())) == 1
            is_other_fact = own.is_guessed and header and header not in self._training_columns
            if is_other_fact or (is_test and (is_dummy or not (is_meant or is_inside))):
                own.labels = {}


def split_of_file(file: File) -> str | None:
    named = split_name(re.sub("list", " ", file.stem))
    return named.split if named and named.split in SPLIT_NAMES and "partition" not in named.rest else None


def are_companions(first: File, second: File) -> bool:
    """As `breed_train.csv` and `breed_val.csv`."""
    one, other = split_name(first.stem), split_name(second.stem)
    return bool(one and other and one.rest == other.rest and one.split != other.split)


def _folders_of(path: str) -> tuple[str, ...]:
    return tuple(composed(path).casefold().replace("\\", "/").split("/")[:-1])


def _bare(name: str) -> str:
    """A file name without its folder, however a file system or a spreadsheet spells it."""
    return plain(name.rpartition("/")[2].rpartition("\\")[2]).casefold()
