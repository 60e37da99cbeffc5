"""Reads a source's tables for one split after another. Splits may name their images alike, so a row serves only one."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources import label_list
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, split_name, words
from alexnet_cupy.pipelines.sources.nearby import Nearby
from alexnet_cupy.pipelines.sources.source import ColumnFlags, Sample
from alexnet_cupy.pipelines.sources.tables.columns import Column, cut_into_columns, file_column
from alexnet_cupy.pipelines.sources.tables.image_index import ImageIndex, folders_of
from alexnet_cupy.pipelines.sources.tables.label_columns import LabelColumn, label_column, split_column
from alexnet_cupy.pipelines.sources.tables.labels import Labels
from alexnet_cupy.pipelines.sources.tables.rows import read_rows


class Question(NamedTuple):
    images: list[File]
    split: str | None
    """That of the folder they lie in. With None, a row that is meant for another split will do."""
    classes: Sequence[str] = ()
    nearby: Nearby | None = None
    """Where a devkit may be, if they are held out."""
    trusted: File | None = None
    """The table that is known to be a label file, by a flag or by its name."""


class _Row(NamedTuple):
    number: int
    name: str
    labels: tuple[str, ...]
    split: str | None


class Labeller:
    def __init__(self, flags: ColumnFlags, folders: Mapping[str, str]) -> None:
        """`folders` gives the name of each split's folder."""
        self._flags, self._folders = flags, folders
        self._split_of_folder = {name.casefold(): split for split, name in folders.items()}
        self._spent: set[tuple[File, int]] = set()
        self._label_headers: set[str] = set()
        self.rows_of = cache(read_rows)

    def spend(self, labels: Labels) -> None:
        self._spent |= labels.rows

    def read(self, tables: Sequence[File], question: Question) -> Labels:
        labels, depths = Labels(question.images), dict[File, int]()
        index = ImageIndex(question.images if tables else ())
        for table in sorted(tables, key=lambda table: split_of_table(table) in ("val", "test")):
            if split_of_table(table) in self._folders.keys() - {question.split} and table != question.trusted:
                continue
            try:
                self._read_table(table, index, question, labels, depths)
            except AlexNetError as error:
                labels.doubt = labels.doubt or error
        return labels

    def _read_table(
        self, table: File, index: ImageIndex, question: Question, labels: Labels, depths: dict[File, int]
    ) -> None:
        cells = self.rows_of(table)
        if table == question.trusted and question.nearby and label_list.is_list(cells, question.images):
            labels.names_any = True
            labels.keys = label_list.read(question.images, [row[0] for row in cells], question.nearby, table)
            labels.tables[table] = ""
            return
        if not (columns := cut_into_columns(cells, index)):
            if table == question.trusted:
                raise AlexNetError(f"{table} does not name the images. Give --labels a CSV of file names and classes.")
            return
        labels.names_any = True
        files = file_column(table, columns, index, self._flags.file)
        if table != question.trusted and _is_chance(table, files.cells, len(question.images)):
            return
        others = [column for column in columns if column is not files]
        found: LabelColumn | None = None
        try:
            found = self._label_column(table, others, question)
        except AlexNetError as error:
            if table == question.trusted or split_of_table(table) != "test":
                labels.doubt = labels.doubt or error
        (splits, split_of), own_split = split_column(others) or (None, {}), split_of_table(table)
        if found and not labels.keys:
            labels.is_called_label, labels.is_by_default = found.is_called_label, bool(found.bare_header)
        description = f": files in column {files}, classes in {found.description}" if found else ""
        for number, name in enumerate(files.cells):
            split = (split_of[splits.cells[number]] if splits else None) or own_split
            row = _Row(number, name, found.labels[number] if found else (), split)
            if self._is_for(row, question.split) and (table, number) not in self._spent:
                _apply(table, row, index, labels, depths, description)

    def _label_column(self, table: File, columns: list[Column], question: Question) -> LabelColumn | None:
        is_trusted = table == question.trusted or self._flags.label
        if not columns and table != question.trusted:
            return None  # a bare list of a split's images
        if not columns:
            raise AlexNetError(f"{table} names images but no classes. Give --labels a CSV of file names and classes.")
        if _is_submission(table) and table != question.trusted:
            return None
        found = label_column(table, columns, question.classes, self._flags.label)
        is_held_out = question.split != "train" or split_of_table(table) in ("val", "test")
        if found.bare_header and not is_held_out:
            self._label_headers.add(found.bare_header)
        if is_trusted or not is_held_out:
            return found
        # A competition's test table has other facts about each image, or one dummy label for all.
        is_dummy = (split_of_table(table) or question.split) == "test" and len(set(found.labels)) == 1
        return None if is_dummy or found.bare_header not in (None, *self._label_headers) else found

    def _is_for(self, row: _Row, split: str | None) -> bool:
        """Its path says where the image lies. Failing that, an image lies in its split's folder, if there is one."""
        in_path = (self._split_of_folder.get(name) for name in reversed(folders_of(row.name)))
        place = next(filter(None, in_path), row.split if row.split in self._folders else None)
        return split is None or place in (None, split)


def label_images(images: list[File], table: File, classes: list[str], nearby: Nearby) -> list[Sample]:
    """Held-out images, from one file that is known to label them."""
    labels = Labeller(ColumnFlags(), {}).read([table], Question(images, None, classes, nearby, trusted=table))
    return labels.held_out_samples(classes, nearby, {})


def _apply(table: File, row: _Row, index: ImageIndex, labels: Labels, depths: dict[File, int], how: str) -> None:
    labels.highest_number = max([labels.highest_number, *(int(n) for n in row.labels if n.isdecimal() and len(n) < 19)])
    images, depth = index.find(row.name)
    if not images:
        labels.rows_without_image += bool(row.labels) and row.split != "test"
    elif any(image.folder != images[0].folder for image in images):
        labels.doubt = labels.doubt or AlexNetError(
            f"'{row.name}' in {table} could be {images[0]} or {images[-1]}. Put the folders in the table too."
        )
        return
    for image in images:
        if row.split:
            labels.splits.setdefault(image, {})[row.split] = table
        if not row.labels or depth < depths.get(image, 0):  # that row is about an image of the same name elsewhere
            continue
        earlier = labels.keys.get(image) if depth == depths.get(image) else None
        labels.keys[image], depths[image] = row.labels[0], depth
        labels.rows.add((table, row.number))
        labels.tables.setdefault(table, how)
        if len(own := list(dict.fromkeys(filter(None, (earlier, *row.labels))))) > 1 and not labels.conflict:
            tables = " and ".join(map(str, labels.tables))
            way_out = "Keep one" if len(labels.tables) == 1 else "Name the right table with --labels"
            labels.conflict = AlexNetError(
                f"{tables}: {image.name} has two labels, '{own[0]}' and '{own[1]}'. {way_out}."
            )


def split_of_table(table: File) -> str | None:
    if _is_submission(table):
        return "test"
    named = split_name(table.stem)
    return named.split if named and named.split in SPLIT_NAMES else None


def _is_submission(table: File) -> bool:
    return any(word in ("submission", "sub", "predictions", "preds", "guesses", "output") for word in words(table.stem))


def _is_chance(table: File, names: Sequence[str], images: int) -> bool:
    """A list of numbered classes seems to name the first few of some numbered images."""
    return not split_of_table(table) and 2 * len(names) <= images and all(map(str.isdecimal, names))
