"""From a source of photos to a prepared set."""

import hashlib
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from alexnet_cupy.backends.cpu.cores import CORES
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.locking import FolderLock, locked_folder
from alexnet_cupy.files.text import write_csv
from alexnet_cupy.pipelines.prepared import manifest
from alexnet_cupy.pipelines.prepared.raw import SPLITS as RAW_SPLITS
from alexnet_cupy.pipelines.preparing.colour import ColourSums
from alexnet_cupy.pipelines.preparing.packing import (
    Part,
    cut_into_parts,
    is_packed,
    pack,
    read_packed,
    remove_stale_shards,
)
from alexnet_cupy.pipelines.preparing.unpacking import require_room, unpack
from alexnet_cupy.pipelines.sources.recognise import read_source
from alexnet_cupy.pipelines.sources.source import Source
from alexnet_cupy.pipelines.sources.tree import Listener
from alexnet_cupy.progress import ShowProgress

log = logging.getLogger(__name__)

MIN_SIZE, MAX_SIZE = 8, 1024
REPORT_NAME = "skipped.csv"
# More unreadable files than both of these mean a damaged source, not a few odd photos.
TOLERATED_FILES, TOLERATED_FRACTION = 5, 0.01


@dataclass(frozen=True)
class Summary:
    layout: str
    classes: int
    images: dict[str, int]
    """For each split."""
    skipped: int
    reused: int
    """How many source files an earlier run had already dealt with."""


def prepare(
    source: Path,
    out: Path,
    size: int = 256,
    *,
    labels: Path | None = None,
    val_fraction: float | None = None,
    raw: bool = False,
    workers: int | None = None,
    show_progress: ShowProgress = lambda done, total, status: None,
    announce: Callable[[str], None] = lambda line: None,
) -> Summary:
    """Make the set in `out`, or finish it. A finished set from the same source is left as it is."""
    if not MIN_SIZE <= size <= MAX_SIZE:
        raise AlexNetError(f"Cannot prepare images of size {size}. Choose from {MIN_SIZE} to {MAX_SIZE}.")
    left_out: dict[str, str] = {}

    def leave_out(path: str, reason: str) -> None:
        if len(left_out) < TOLERATED_FILES:  # at once, since it may explain a refusal
            log.warning("Left out %s: %s.", path, reason)
        left_out[path] = reason

    listener = Listener(lambda path: show_progress(0, None, path), leave_out)
    found = read_source(source, labels, val_fraction, ignore=out, listener=listener)
    for line in (f"Layout: {found.layout}.", *found.remarks):
        announce(line)
    parts = cut_into_parts(found, out, size)
    made_from = _digest([found.classes, found.class_names, [part.made_from for part in parts]])

    with _writing_to(out) as lock:
        show_progress = _while_in_place(lock, show_progress)
        finished = (out / manifest.FILE_NAME).exists()
        if finished and manifest.read_manifest(out).made_from != made_from:
            raise AlexNetError(
                f"{out} already holds a set made from other files or settings. "
                "Delete it, or choose another folder with --out."
            )
        if raw:  # before any of the work
            announce(require_room(out, {p.path: len(p.samples) for p in parts if p.split in RAW_SPLITS}, size))
        remaining = [part for part in parts if not is_packed(part)]
        total = sum(len(part.samples) for part in parts)
        done = reused = total - sum(len(part.samples) for part in remaining)

        def advance(count: int, split: str) -> None:
            nonlocal done
            done += count
            show_progress(done, total, split)

        pack(remaining, workers or CORES, advance)
        images, skipped = _account_for_files(parts, left_out, out)
        if remaining or not finished:
            remove_stale_shards(parts, out)
            _make_manifest(found, parts, made_from).write(out, lock)
        if raw:
            unpack(out, workers or CORES, show_progress, announce=lambda line: None)
    return Summary(found.layout, len(found.classes), images, skipped, reused)


def add_raw(out: Path, workers: int | None, show_progress: ShowProgress, announce: Callable[[str], None]) -> None:
    """To a finished set, whose source is not needed."""
    manifest.read_manifest(out)  # locking would make a folder that is missing
    with _writing_to(out) as lock:
        unpack(out, workers or CORES, _while_in_place(lock, show_progress), announce)


def _while_in_place(lock: FolderLock, show_progress: ShowProgress) -> ShowProgress:
    """Shards go by their paths, and progress is shown before each. After a move, the paths may be another set's."""
    out = lock.locate()

    def show(done: int, total: int | None, status: str) -> None:
        show_progress(done, total, status)
        if (now := lock.locate()) != out:
            raise AlexNetError(f"{out} was moved while this command ran. Run it again with --out {now}.")

    return show


def _writing_to(out: Path) -> AbstractContextManager[FolderLock]:
    return locked_folder(
        out, "--out", if_taken=f"Another `prepare` is writing to {out}. Wait", if_unusable=f"Cannot write to {out}"
    )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _account_for_files(parts: list[Part], left_out: dict[str, str], out: Path) -> tuple[dict[str, int], int]:
    """Count the images kept and the files skipped, list the latter, and refuse to go on if they are many."""
    images: Counter[str] = Counter()
    rows, incomplete = [], []
    for part in parts:
        table, _, skipped = read_packed(part)
        images[part.split] += len(table.labels)
        rows += [(part.split, sample.key, str(sample.file), reason) for sample, reason in skipped]
        if skipped:
            incomplete.append(part)
    _write_report(out / REPORT_NAME, rows + [("", "", *entry) for entry in sorted(left_out.items())])

    total = images.total() + len(rows)
    if len(rows) > max(TOLERATED_FILES, TOLERATED_FRACTION * total) or not all(images.values()):
        for part in incomplete:  # the next run must try these files again, even if they look unchanged
            part.path.unlink()
        raise AlexNetError(
            f"{len(rows):,} of {total:,} files ({len(rows) / total:.1%}) are unreadable, too many to finish "
            f"the set; {out / REPORT_NAME} says why. Repair or remove them and run the command again."
        )
    return dict(images), len(rows) + len(left_out)


def _write_report(path: Path, rows: list[tuple[str, str, str, str]]) -> None:
    if not rows:
        path.unlink(missing_ok=True)
        return
    write_csv(path, ["split", "class", "file", "reason"], rows)


def _make_manifest(source: Source, parts: list[Part], made_from: str) -> manifest.Manifest:
    classes, size = source.classes, parts[0].size
    sums = ColourSums.zero(size)
    shards: defaultdict[str, list[str]] = defaultdict(list)
    contents = {split: hashlib.sha256() for split in source.splits}
    for part in parts:
        packed = read_packed(part)
        shards[part.split].append(packed.table.digest())
        contents[part.split].update(packed.table.rows())
        if packed.sums:
            sums.add(packed.sums)
    identity = [size, classes, {split: digest.hexdigest() for split, digest in contents.items()}]
    eigenvalues, eigenvectors = sums.principal_components()
    return manifest.Manifest(
        classes=source.stored_classes,
        class_names=source.class_names,
        mean=sums.mean_image(),
        eigenvalues=eigenvalues,
        eigenvectors=eigenvectors,
        shards=shards,
        fingerprint=_digest(identity),
        made_from=made_from,
    )
