"""What a set came to."""

from collections.abc import Iterator
from dataclasses import dataclass

from alexnet_cupy.files.text import some

CLASSES_SHOWN = 10


@dataclass(frozen=True)
class Summary:
    layout: str
    size: int
    images: dict[str, int]
    """For each split."""
    classes: list[tuple[str, int]]
    """Each one's readable name, and its images in all splits together."""
    skipped: int
    where_listed: str
    reused: int
    """How many source files an earlier run had already dealt with."""

    def notes(self) -> Iterator[str]:
        if self.reused:
            yield f"Kept the work of an earlier run on {self.reused:,} files."
        if self.skipped:
            yield f"Skipped {self.skipped:,} unreadable file(s); {self.where_listed}, with the reasons."

    def describe_images(self) -> str:
        counts = ", ".join(f"{count:,} {split}" for split, count in self.images.items())
        classes = f"{len(self.classes):,} class{'es' * (len(self.classes) > 1)}"
        counts = counts if len(self.images) > 1 else counts.removesuffix(" train")
        return f"{counts} images of {self.size}x{self.size} in {classes}"

    def describe_classes(self) -> str:
        """A folder that was mistaken for a class shows here."""
        counted = [f"{name[:40]} ({count:,})" for name, count in self.classes]
        sizes = [count for _, count in self.classes]
        smallest, largest = (counted[sizes.index(size)] for size in (min(sizes), max(sizes)))
        spread = f"is {smallest}, and the largest {largest}" if smallest != largest else "is as large as the largest"
        return f"Classes: {some(counted, CLASSES_SHOWN)}. The smallest {spread}."
