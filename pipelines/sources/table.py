"""The table with a row for each image, and the flags of `prepare` that settle an ambiguous source."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from alexnet_cupy.pipelines.sources.names import in_class_order
from alexnet_cupy.pipelines.sources.stores import File
from alexnet_cupy.pipelines.sources.tree import Folder
from alexnet_cupy.text import some


class Flags(NamedTuple):
    labels: Path | None = None
    file_column: str | None = None
    label_column: str | None = None
    class_depth: int | None = None
    group_by: str | None = None
    val_fraction: float | None = None
    layout: str | None = None

    @property
    def label_file(self) -> Path | None:
        return None if self.labels == Path("folders") else self.labels

    @property
    def by_folders(self) -> bool:
        has_class = "{class" in (self.layout or "") and not (self.file_column or self.label_column)
        return bool(self.labels or self.class_depth or has_class) and not self.label_file


@dataclass(slots=True, eq=False)
class Row:
    file: File
    split: str | None
    label: str | None  # "" if the image is marked as having no label
    group: str | None = None
    # The label file that gave the value, or None if a folder gave it.
    label_from: File | None = None
    group_from: File | None = None


@dataclass
class ImageTable:
    layout: str
    rows: list[Row] = field(default_factory=list)
    root: str = ""
    # For each split, the chain of folders from the split's folder down to the parent of its classes. Shards have none.
    chains: dict[str, list[Folder]] = field(default_factory=dict)
    ambiguity: str | None = None  # why the class folders may not be the classes
    unused: list[str] = field(default_factory=list)  # the folders and archives that were not read
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    readable_names: dict[str, str] = field(default_factory=dict)
    is_split: bool = False  # whether the training images have a folder or files of their own
    is_by_tables: bool = False  # whether tables give the classes, and not the paths
    is_published: bool = False  # if so, a few duplicates may stay in two splits
    image_size: int | None = None  # set if all images are small and have one size, as in CIFAR

    def rows_in(self, split: str) -> list[Row]:
        return [row for row in self.rows if row.split == split]

    def files_in(self, split: str) -> list[File]:
        return [row.file for row in self.rows_in(split)]

    def classes(self) -> list[str]:
        return in_class_order(row.label for row in self.rows if row.label and row.split == "train")

    def leave_out(self, rows: list[Row], why: str) -> None:
        if gone := set(rows):
            self.rows = [row for row in self.rows if row not in gone]
            self.remarks.append(f"Left out {len(rows):,} image(s) in {places(rows)}, {why}.")


def places(rows: list[Row]) -> str:
    return some(sorted({row.file.folder for row in rows}), 3)
