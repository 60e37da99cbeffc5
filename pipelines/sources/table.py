"""The table with a row for each image, and the flags that settle what is in doubt."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from alexnet_cupy.pipelines.sources.names import in_class_order
from alexnet_cupy.pipelines.sources.stores import File
from alexnet_cupy.pipelines.sources.tree import Folder


class Flags(NamedTuple):
    labels: Path | None = None
    file_column: str | None = None
    label_column: str | None = None
    class_depth: int | None = None
    group_by: str | None = None
    val_fraction: float | None = None

    @property
    def label_file(self) -> Path | None:
        return None if self.labels == Path("folders") else self.labels

    @property
    def by_folders(self) -> bool:
        return bool(self.labels or self.class_depth) and not self.label_file


@dataclass(slots=True, eq=False)
class Row:
    file: File
    split: str | None
    label: str | None  # empty if it is marked as having none
    group: str | None = None
    # The label file that gave each cell. Without one, the reason is where the image lies.
    split_from: File | None = None
    label_from: File | None = None
    group_from: File | None = None


@dataclass
class ImageTable:
    layout: str
    rows: list[Row] = field(default_factory=list)
    root: str = ""
    ways: dict[str, list[Folder]] = field(default_factory=dict)  # from each split's folder down to its classes
    doubt: str | None = None  # why the class folders have two readings
    unused: list[str] = field(default_factory=list)  # folders and archives
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    readable_names: dict[str, str] = field(default_factory=dict)
    is_split: bool = False  # whether the training images have a place of their own
    is_published: bool = False  # if so, its own splits lose no image
    image_size: int | None = None  # if all its images are small and of one size

    def rows_in(self, split: str) -> list[Row]:
        return [row for row in self.rows if row.split == split]

    def classes(self) -> list[str]:
        return in_class_order(row.label for row in self.rows if row.label and row.split == "train")
