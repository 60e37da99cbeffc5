"""Counting the images that were kept, and listing the files that were not."""

import logging
from collections import Counter
from pathlib import Path

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.text import write_csv
from alexnet_cupy.pipelines.preparing.packing import Part, read_packed

log = logging.getLogger(__name__)

REPORT_NAME = "skipped.csv"
# More unreadable files than both of these mean a damaged source, not a few odd photos.
TOLERATED_FILES, TOLERATED_FRACTION = 5, 0.01


class Ledger:
    def __init__(self) -> None:
        self._left_out: dict[str, str] = {}
        self.images: Counter[str] = Counter()
        """In each split."""
        self.labels: Counter[int] = Counter()
        """Of all splits together."""
        self.skipped = 0

    def leave_out(self, path: str, reason: str) -> None:
        """An entry that could not be listed."""
        if len(self._left_out) < TOLERATED_FILES and path not in self._left_out:  # at once: it may explain a refusal
            log.warning("Left out %s: %s.", path, reason)
        self._left_out[path] = reason

    def settle(self, parts: list[Part], out: Path) -> None:
        """Refuses to go on if many files were skipped."""
        rows, incomplete, self.images, self.labels = [], [], Counter(), Counter()
        for part in parts:
            table, _, reasons = read_packed(part)
            self.images[part.split] += len(table.labels)
            self.labels.update(table.labels.tolist())
            skipped = [pair for pair in zip(part.samples, reasons, strict=True) if pair[1]]
            rows += [(part.split, sample.key, str(sample.file), reason) for sample, reason in skipped]
            incomplete += [part] if skipped else []
        self.skipped = len(rows) + len(self._left_out)
        if self.skipped:
            entries = [("", "", *entry) for entry in sorted(self._left_out.items())]
            write_csv(out / REPORT_NAME, ["split", "class", "file", "reason"], rows + entries)
        else:
            (out / REPORT_NAME).unlink(missing_ok=True)

        total = self.images.total() + len(rows)
        if len(rows) > max(TOLERATED_FILES, TOLERATED_FRACTION * total) or not all(self.images.values()):
            for part in incomplete:  # the next run must try these files again, even if they look unchanged
                part.path.unlink()
            [(reason, _)] = Counter(row[-1] for row in rows).most_common(1)
            raise AlexNetError(
                f"{len(rows):,} of {total:,} files ({len(rows) / total:.1%}) are unreadable, too many to finish the "
                f"set. Most often, {reason}; {out / REPORT_NAME} lists them. Repair or remove them, and run it again."
            )
