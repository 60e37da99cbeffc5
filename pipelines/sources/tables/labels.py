"""What tables say of some images. Whatever is in doubt is refused, but only once the labels are needed."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.nearby import Nearby
from alexnet_cupy.pipelines.sources.source import Sample
from alexnet_cupy.pipelines.sources.tables.image_index import plain

_NO_CLASS = re.compile(r"-?\d*\.\d+(e-?\d+)?|[\[{].*[:,].*[\]}]")  # a measurement, or boxes


@dataclass
class Labels:
    images: list[File]
    """Those that were asked about."""
    keys: dict[File, str] = field(default_factory=dict)
    splits: dict[File, dict[str, File]] = field(default_factory=dict)
    """The splits that an image is put in, each with the table that says so."""
    tables: dict[File, str] = field(default_factory=dict)
    """Those that gave labels, each with the columns that were read."""
    rows: set[tuple[File, int]] = field(default_factory=set)
    rows_without_image: int = 0
    highest_number: int = 0
    names_any: bool = False
    is_called_label: bool = False
    is_by_default: bool = False
    """Whether the column was taken only for being the table's one other."""
    doubt: AlexNetError | None = None
    """Why a table gave no labels, or not all."""
    conflict: AlexNetError | None = None

    @property
    def is_complete(self) -> bool:
        return len(self.keys) == len(self.images) > 0 and not self.conflict

    def fault(self, images: Collection[File]) -> AlexNetError | None:
        if self.conflict or not (missing := [image for image in images if image not in self.keys]):
            return self.conflict
        return self.doubt or AlexNetError(
            f"{next(iter(self.tables), 'The table')} has no label for {len(missing):,} of {len(images):,} images, "
            f"such as {missing[0]}. Label those, remove them, or give the right file with --labels."
        )

    def training_samples(self, folder_names: Collection[str], is_column_named: bool) -> list[Sample]:
        """Test images may lie among the rest without labels, and a folder may have no part in the table."""
        used = {image.folder for image in self.keys}
        due = [i for i in self.images if i.folder in used and (i in self.keys or "test" not in self.splits.get(i, ()))]
        if fault := self.fault(due):
            raise fault
        values = set(self.keys.values())
        odd = [value for value in values if _NO_CLASS.fullmatch(value)]
        if 2 * len(odd) > len(values) and not is_column_named:
            raise AlexNetError(
                f"{next(iter(self.tables))} gives labels such as '{min(odd)[:50]}', which are not classes. "
                "Name the column with --label-column."
            )
        key_of = {plain(name): name for name in folder_names}
        return [Sample(image, key_of.get(self.keys[image], self.keys[image])) for image in due]

    def held_out_samples(self, classes: list[str], nearby: Nearby, numbering: dict[str, str]) -> list[Sample]:
        """`numbering` is the class of each number, if the training images have shown that."""
        if fault := self.fault(self.images):
            raise fault
        key_of = {plain(key): key for key in classes}
        mostly_numbers = sum(map(str.isdecimal, self.keys.values())) > len(self.keys) / 2
        if mostly_numbers and numbering:
            key_of = numbering
        elif mostly_numbers and not any(map(str.isdecimal, classes)):
            key_of = {str(number): key for number, key in enumerate(self._numbered(classes, nearby))}
        return [Sample(image, key_of.get(self.keys[image], self.keys[image])) for image in self.images]

    def _numbered(self, classes: list[str], nearby: Nearby) -> list[str]:
        """The classes that numbers from 0 stand for. One class more or fewer would shift them all."""
        listed, highest = nearby.class_list(), self.highest_number
        if highest < len(listed) and (highest >= len(classes) or listed == classes):
            return listed
        if highest == len(classes) - 1:
            return classes
        raise AlexNetError(
            f"The class numbers in {next(iter(self.tables))} go up to {highest}, but the {len(classes):,} training "
            f"classes would be 0 to {len(classes) - 1}. "
            "Put the list of all wnids beside it as synsets.txt, or label by name."
        )
