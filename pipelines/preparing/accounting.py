"""Counting the images that were kept, and listing the files that were not."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.text import Row, write_listing
from alexnet_cupy.pipelines.preparing.packing import Part, read_packed

log = logging.getLogger(__name__)

REPORT_NAME = "skipped.csv"
# More unreadable files than both of these mean a damaged source, not a few odd photos.
TOLERATED_FILES, TOLERATED_FRACTION = 5, 0.01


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
