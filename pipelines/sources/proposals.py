"""Reads the label files, and records the labels, splits and groups that each proposes. `settle.py` then decides."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import unquote

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources import columns, label_files
from alexnet_cupy.pipelines.sources.columns import Column
from alexnet_cupy.pipelines.sources.imagenet import Nearby, with_image_names
from alexnet_cupy.pipelines.sources.label_files import Cells, is_named_for_labels, is_named_for_splits, split_of_file
from alexnet_cupy.pipelines.sources.names import WNID, folded, means_no_label, plain, words
from alexnet_cupy.pipelines.sources.stores import File
from alexnet_cupy.pipelines.sources.table import Flags, ImageTable, Row
from alexnet_cupy.text import composed

# A label file's priority. --labels or a published data set names it, or it is such a file's companion, or neither.
NAMED, COMPANION, FOUND = 2, 1, 0
_PREDICTIONS = r"\b(submission|sub|predictions|preds|output|(test|val) results?)\b"
_MAX_FOLDERS_COMPARED, _MAX_NAMESAKES_RANKED = 6, 8
_RowsByEnding = defaultdict[tuple[str, ...], list[Row]]  # by the last 0, 1, 2... folders of their paths
_Match = tuple[int, list[Row]]  # how many of a path's last folders match, and the images that it may mean


@dataclass(eq=False)
class Proposal:
    """What one label file says about the images."""

    file: File
    priority: int
    labels: dict[Row, tuple[str, ...]] = field(default_factory=dict)
    splits: dict[Row, set[str]] = field(default_factory=dict)
    groups: dict[Row, str] = field(default_factory=dict)
    errors: dict[str, AlexNetError] = field(default_factory=dict)  # why it has no "labels", "splits" or "groups"
    columns_used: str = ""
    group_column: str = ""
    claims_labels: bool = False  # whether a header or the file's name says that it has labels
    is_inferred: bool = False  # whether the label column was chosen only because there is no other
    highest_number: int = 0
    lines_without_image: int = 0

    @cached_property
    def has_folds(self) -> bool:
        """True if most of the images that it holds out are in another of its splits too."""
        held_out = [splits for splits in self.splits.values() if splits != {"train"}]
        return 2 * sum(len(splits) > 1 for splits in held_out) > len(held_out)

    @contextmanager
    def recording_error(self, about: str) -> Iterator[None]:
        """Keeps a refusal for later. It matters only if nothing else gives what the file lacks."""
        try:
            yield
        except AlexNetError as error:
            self.errors[about] = error


def read_proposals(
    table: ImageTable, named: File | None, found: list[File], nearby: Nearby, flags: Flags
) -> list[Proposal]:
    """Parses each label file once. `named` is the file given as --labels, and the others were `found` nearby."""
    priorities = {file: COMPANION if named and label_files.are_companions(file, named) else FOUND for file in found}
    splits, classes = list(table.chains), table.classes()
    if table.is_split and classes and all(re.fullmatch(WNID, key) for key in classes):
        # ImageNet's folders are its classes, and reading its lists of training images would take a gigabyte.
        table.is_published = True
        unlabelled = [split for split in ("val", "test") if not all(row.label for row in table.rows_in(split))]
        published = [nearby.label_file(s, table.files_in(s)) for s in unlabelled if not (named and s == "val")]
        held_out_lists = [file for file in found if split_of_file(file) != "train"]
        priorities = dict.fromkeys(filter(None, published), NAMED) or dict.fromkeys(held_out_lists, FOUND)
        if unlabelled or not named:
            splits = unlabelled
    if named:
        priorities[named] = NAMED

    reader = _ProposalReader(table, splits if priorities else [], list(priorities), nearby, flags)
    # Training's files come first, because their labels help to find the label column of the others.
    files = sorted(priorities, key=lambda file: (split_of_file(file) in ("val", "test"), -priorities[file]))
    return [reader.read(file, priorities[file]) for file in files] if splits else []


class _ProposalReader:
    def __init__(self, table: ImageTable, splits: list[str], files: list[File], nearby: Nearby, flags: Flags) -> None:
        """The label `files` can name only the images of these `splits`."""
        self._table, self._files, self._nearby, self._flags = table, files, nearby, flags
        self._split_folders = {split: chain[0] for split, chain in table.chains.items()}
        self._indexes = {split: _ImageIndex(rows) for split in splits if (rows := table.rows_in(split))}
        self._classes, self._training_headers = set(table.classes()), set[str]()

    @cached_property
    def _cub_paths(self) -> dict[str, str]:
        texts = (file.text() for file in self._nearby.files(r"images\.txt"))
        return {key: path.strip() for text in texts for key, path in re.findall(r"(\S+)[ \t]+(.+)", text)}

    def read(self, file: File, priority: int) -> Proposal:
        """A file that cannot be read gives a proposal that holds only the error."""
        proposal = Proposal(file, priority)
        try:
            if all_columns := columns.cut_into_columns(self._read_cells(proposal), self._is_image):
                self._read_table(proposal, all_columns)
            elif is_named_for_splits(file):
                message = f"{file} does not name the images. Give a table of their file names."
                proposal.errors["splits"] = AlexNetError(message)
        except AlexNetError as error:
            errors = {"labels": error, "splits": error} if is_named_for_splits(file) else {"labels": error}
            proposal = Proposal(file, priority, errors=errors, claims_labels=proposal.claims_labels)
            proposal.claims_labels |= is_named_for_labels(file) and file.extension != "json"  # it may list the classes
        return proposal

    def _read_cells(self, proposal: Proposal) -> Cells:
        """Adds the images' names to the published files that refer to an image by a number."""
        file = proposal.file
        cells = label_files.read_cells(file)
        if cells and not any("." in line[0] for line in cells) and all(line[0] in self._cub_paths for line in cells):
            # CUB-200 numbers its images in images.txt, and marks a training image with 1.
            header = [["file", "is_train"]] if file.stem == "train_test_split" else []
            return header + [[self._cub_paths[number], *rest] for number, *rest in cells]
        if proposal.priority != NAMED:
            return cells
        test_images = self._table.files_in("test") if split_of_file(file) == "test" else []
        return with_image_names(cells, file, test_images or self._table.files_in("val"), self._nearby)

    def _read_table(self, proposal: Proposal, all_columns: list[Column]) -> None:
        """Finds the column of file names, and skips the tables that only seem to be about the images."""
        file, is_named = proposal.file, proposal.priority == NAMED
        if any(column.is_called("guess") for column in all_columns):  # `predict` and `eval` write this header
            if not is_named:
                return
            if not self._flags.label_column:
                raise AlexNetError(f"{file} holds a net's predictions, not labels. Give --labels another file.")
        names = columns.file_column(file, all_columns, self._is_image, self._flags.file_column)
        is_expected = proposal.priority != FOUND or split_of_file(file) or is_named_for_splits(file)
        is_short = 2 * len(names.cells) <= sum(index.size for index in self._indexes.values())
        if not is_expected and is_short and all(map(str.isdecimal, names.cells)):
            return  # a list of numbered classes seems to name the first few of some numbered images
        title = " ".join(words(file.stem))
        if not is_named and re.search(_PREDICTIONS, title):
            if "submission" in title:  # Kaggle's sample submission lists the images that need no label
                matches = self._match_lines(proposal, names, ["test"] * len(names.cells))
                proposal.labels = {row: () for _, rows in matches for row in rows}
            return
        others = [column for column in all_columns if column is not names]
        if is_named and not others:
            raise AlexNetError(f"{file} names images but no classes. Give --labels a CSV of file names and classes.")
        self._read_columns(proposal, names, others)

    def _read_columns(self, proposal: Proposal, names: Column, others: list[Column]) -> None:
        """Finds the columns of splits, labels and subjects, and records each line's values for its images."""
        file, file_split = proposal.file, split_of_file(proposal.file)
        proposal.claims_labels = any(column.is_called(f"(?!category){columns.LABEL}") for column in others)
        splits, labels, subjects = None, None, None
        with proposal.recording_error("splits"):
            splits = columns.split_column(file, others)
            if is_named_for_splits(file) and not (splits or file_split or "trainval" in "".join(words(file.stem))):
                raise AlexNetError(f"No column of {file} says train, val or test. Add one.")
        with proposal.recording_error("labels"):
            labels = columns.label_column(file, others, self._classes, self._flags.label_column) if others else None
        with proposal.recording_error("groups"):
            rest = [column for column in others if not labels or column is not labels.column]
            subjects = columns.subject_column(file, rest, self._flags.group_by)
        if labels and labels.is_inferred and not file_split and "splits" in proposal.errors:
            labels = None  # that column may be the splits that could not be read
        has_companion = any(label_files.are_companions(file, other) for other in self._files)
        gives_splits = splits or is_named_for_splits(file) or has_companion

        line_splits = [split or file_split for split in splits or [None] * len(names.cells)]
        best_depth: dict[Row, int] = {}
        for line, (depth, rows) in enumerate(self._match_lines(proposal, names, line_splits)):
            line_labels = labels.by_line[line] if labels else ()
            numbers = [int(label) for label in line_labels if label.isdecimal() and len(label) < 19]
            proposal.highest_number = max([proposal.highest_number, *numbers])
            if line_labels and not rows and line_splits[line] != "test":
                proposal.lines_without_image += 1
            for row in _in_one_folder(rows, line_labels, names.cells[line], file):
                if depth < best_depth.get(row, 0):
                    continue  # another line fits this image better, so this line is about a namesake
                earlier = proposal.labels.get(row, ()) if depth == best_depth.get(row) else ()
                best_depth[row] = depth
                if labels:
                    proposal.labels[row] = tuple(dict.fromkeys(earlier + line_labels))
                if gives_splits and (split := line_splits[line]):
                    proposal.splits.setdefault(row, set()).add(split)
                if subjects and not means_no_label(subjects.cells[line]):
                    proposal.groups[row], proposal.group_column = folded(subjects.cells[line]), str(subjects)
        if labels:
            proposal.columns_used = f"files in column {names}, classes in {labels.description}"
            proposal.is_inferred = labels.is_inferred
            self._drop_false_labels(proposal, (labels.column and labels.column.header) or "")

    def _drop_false_labels(self, proposal: Proposal, header: str) -> None:
        """A table with no training images may hold other facts about the images, one dummy label, or predictions."""
        file = proposal.file
        splits = {s for row in proposal.labels if row.split == "train" for s in proposal.splits.get(row, {"train"})}
        if "train" in splits:
            self._training_headers.add(header)
            self._classes = self._classes or {label for labels in proposal.labels.values() for label in labels}
        elif proposal.priority != NAMED and not self._flags.label_column:
            is_other_fact = proposal.is_inferred and header and header not in self._training_headers
            is_test = "test" in splits or all(row.split == "test" for row in proposal.labels)
            is_dummy = len(set(proposal.labels.values())) == 1
            is_inside = "test" in self._split_folders and file.folder.startswith(self._split_folders["test"].path)
            is_expected = splits or split_of_file(file) or is_named_for_labels(file) or is_inside
            if is_other_fact or (is_test and (is_dummy or not is_expected)):
                proposal.labels = {}

    def _match_lines(self, proposal: Proposal, names: Column, line_splits: list[str | None]) -> Iterator[_Match]:
        """Yields each line's images. Splits may use the same file names, so a line applies to only one split."""
        folders, indexes = self._split_folders, self._indexes
        matches = {cell: self._find(cell) for cell in set(names.cells)}
        hits = Counter(split for found in matches.values() for split, (_, rows) in found.items() if len(rows) == 1)
        # The intersection over union of the table's lines and a split's images.
        overlap = {s: hits[s] / (len(names.cells) + index.size - hits[s]) for s, index in indexes.items()}
        covered = {s for s in indexes if overlap[s] == max(overlap.values()) or 2 * hits[s] > indexes[s].size}
        split_called = {folder.name.casefold(): split for split, folder in folders.items()}
        around_file = [s for s, folder in folders.items() if f"{proposal.file.folder}/".startswith(f"{folder.path}/")]
        for cell, line_split in zip(names.cells, line_splits, strict=True):
            found = matches[cell]
            in_path = [split_called[name] for name in _folders_of(cell) if name in split_called]
            stated = [split for split in (*in_path[-1:], line_split, *around_file[-1:]) if split in folders]
            likely = stated[:1] or [split for split, (depth, _) in found.items() if split in covered or depth]
            if proposal.priority == NAMED and likely == ["train"] and "train" not in found:
                likely = ["val"]  # the image may have been moved there
            best = max((s for s in found if s in likely), key=lambda s: (found[s][0], overlap[s]), default=None)
            yield found[best] if best else (0, [])

    def _find(self, cell: str) -> dict[str, _Match]:
        path = self._image_path(cell)
        matches = {split: index.find(path) for split, index in self._indexes.items()}
        return {split: (depth, rows) for split, (depth, rows) in matches.items() if rows}

    def _is_image(self, cell: str) -> bool:
        return bool(self._image_path(cell))

    def _image_path(self, cell: str) -> str:
        """Returns "" if the cell names no image. Labelling tools write URLs: `/data/local-files/?d=my%20cat.jpg`."""
        paths = [cell]
        if "%" in cell or "?" in cell:
            paths.append(unquote(cell.replace("?d=", "").partition("?")[0]))
        return next((path for path in paths for index in self._indexes.values() if _bare(path) in index.by_name), "")


class _ImageIndex:
    """Finds one split's images by a path, which may lack its extension or have the folders of another machine."""

    def __init__(self, rows: list[Row]) -> None:
        self.size, self.by_name = len(rows), defaultdict[str, list[Row]](list)
        for row in rows:
            for name in {_bare(row.file.name), _bare(row.file.stem)}:
                self.by_name[name].append(row)
        self._folders = {folder: _folders_of(f"{folder}/") for folder in {row.file.folder for row in rows}}
        self._parents = {folders[-1] for folders in self._folders.values()}
        self._common_names: dict[str, _RowsByEnding] = {}  # a cache: every class may have a 0.jpg

    def find(self, path: str) -> _Match:
        name, folders = _bare(path), _folders_of(path)[-_MAX_FOLDERS_COMPARED:]
        by_ending = self._common_names.get(name) or self._group_by_ending(name)
        ending = next((folders[start:] for start in range(len(folders)) if folders[start:] in by_ending), ())
        if folders and not ending and folders[-1] in self._parents:
            return 0, []  # the path's folder is here, but the image is not in it
        rows = by_ending[ending]
        if 1 < len(rows) <= _MAX_NAMESAKES_RANKED:  # prefer the exact spelling, then the shortest path
            spelt = re.split(r"[/\\]", path)[-1]
            costs = [(spelt not in (row.file.name, row.file.stem), len(self._folders[row.file.folder])) for row in rows]
            rows = [row for row, cost in zip(rows, costs, strict=True) if cost == min(costs)]
        return len(ending), rows

    def _group_by_ending(self, name: str) -> _RowsByEnding:
        by_ending: _RowsByEnding = defaultdict(list)
        for row in self.by_name.get(name, ()):
            folders = self._folders[row.file.folder][-_MAX_FOLDERS_COMPARED:]
            for start in range(len(folders) + 1):
                by_ending[folders[start:]].append(row)
        if len(by_ending[()]) > _MAX_NAMESAKES_RANKED:
            self._common_names[name] = by_ending
        return by_ending


def _in_one_folder(rows: list[Row], labels: tuple[str, ...], cell: str, file: File) -> list[Row]:
    """If a cell fits images in several folders, the line's label must single out one class folder."""
    if len({row.file.folder for row in rows}) < 2:
        return rows
    in_class = [row for row in rows if folded(row.label or "") in map(folded, labels)]
    if len(in_class) != 1:
        raise AlexNetError(
            f"'{cell}' in {file} could be {rows[0].file} or {rows[-1].file}. Put the folders in the table too."
        )
    return in_class


def _folders_of(path: str) -> tuple[str, ...]:
    return tuple(composed(path).casefold().replace("\\", "/").split("/")[:-1])


def _bare(path: str) -> str:
    """Returns the file name alone, in one spelling for all file systems and spreadsheets."""
    return plain(path.rpartition("/")[2].rpartition("\\")[2]).casefold()
