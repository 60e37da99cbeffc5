"""Counting the images that were kept, listing the files that were not, and summing up the set."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.outputs import Row, write_listing
from alexnet_cupy.pipelines.dataset.packing import Part, read_packed
from alexnet_cupy.text import some

log = logging.getLogger(__name__)

REPORT_NAME = "skipped.csv"
# More unreadable files than both of these mean a damaged source, not a few odd photos.
TOLERATED_FILES, TOLERATED_FRACTION = 5, 0.01

CLASSES_SHOWN = 10


def are_too_many(unreadable: int, total: int) -> bool:
    return unreadable > max(TOLERATED_FILES, TOLERATED_FRACTION * total)


class Ledger:
    def __init__(self, folder: Path | None) -> None:
        """The lists go into `folder`. A set that will not last has none, and names the first few files instead."""
        self._folder, self._named = folder, set[str]()
        self._left_out: dict[str, str] = {}
        self.images: Counter[str] = Counter()
        """In each split."""
        self.labels: Counter[int] = Counter()
        """Of all splits together."""
        self.skipped, self.where = 0, ""

    def leave_out(self, path: str, reason: str) -> None:
        self._name(path, reason)  # at once: it may explain a refusal
        self._left_out[path] = reason

    def _name(self, path: str, reason: str) -> None:
        if len(self._named) < TOLERATED_FILES and path not in self._named:
            self._named.add(path)
            log.warning("Left out %s: %s.", path, reason)

    def write_list(self, name: str, header: list[str], rows: Sequence[Row]) -> str:
        """Returns the words that tell the user where it is."""
        if self._folder:
            write_listing(self._folder / name, header, rows)
        return f"{self._folder / name} lists them" if self._folder else "`prepare` would list them"

    def settle(self, parts: list[Part]) -> None:
        """Refuses to go on if many files were skipped."""
        rows, incomplete, self.images, self.labels = [], [], Counter(), Counter()
        for part in parts:
            table, _, reasons = read_packed(part)
            self.images[part.split] += len(table.labels)
            self.labels.update(table.labels.tolist())
            skipped = [pair for pair in zip(part.samples, reasons, strict=True) if pair[1]]
            rows += [(part.split, sample.key, str(sample.file), reason) for sample, reason in skipped]
            incomplete += [part] if skipped else []
        entries = [("", "", *entry) for entry in sorted(self._left_out.items())]
        self.skipped = len(rows) + len(entries)
        self.where = self.write_list(REPORT_NAME, ["split", "class", "file", "reason"], rows + entries)
        for *_, path, reason in [] if self._folder else rows:
            self._name(path, reason)

        total = self.images.total() + len(rows)
        if are_too_many(len(rows), total) or not all(self.images.values()):
            for part in incomplete:  # the next run must try these files again, even if they look unchanged
                part.path.unlink()
            [(reason, _)] = Counter(row[-1] for row in rows).most_common(1)
            raise AlexNetError(
                f"{len(rows):,} of {total:,} files ({len(rows) / total:.1%}) are unreadable, too many to finish the "
                f"set. Most often, {reason}; {self.where}. Repair or remove them, and run it again."
            )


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
