"""From a source of photos to a prepared set."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from alexnet_cupy.backends.cpu.cores import CORES
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.locking import FolderLock, locked_folder
from alexnet_cupy.files.text import some
from alexnet_cupy.pipelines.prepared import manifest
from alexnet_cupy.pipelines.prepared.raw import SPLITS as RAW_SPLITS
from alexnet_cupy.pipelines.preparing import copies
from alexnet_cupy.pipelines.preparing.accounting import Ledger
from alexnet_cupy.pipelines.preparing.colour import ColourSums
from alexnet_cupy.pipelines.preparing.convert import Workers
from alexnet_cupy.pipelines.preparing.packer import Packer
from alexnet_cupy.pipelines.preparing.packing import (
    Part,
    cut_into_parts,
    digest_of,
    read_packed,
    remove_stale_shards,
)
from alexnet_cupy.pipelines.preparing.summary import Summary
from alexnet_cupy.pipelines.preparing.unpacking import require_room, unpack
from alexnet_cupy.pipelines.sources.recognise import read_as_released, read_source
from alexnet_cupy.pipelines.sources.source import ColumnFlags, Source
from alexnet_cupy.pipelines.sources.tree import Listener
from alexnet_cupy.progress import ShowProgress

log = logging.getLogger(__name__)

MIN_SIZE, DEFAULT_SIZE, MAX_SIZE = 8, 256, 1024


class _OtherSetError(AlexNetError):
    """The folder holds a finished set that the source, as it was read, does not give."""


def prepare(
    source: Path,
    out: Path,
    size: int | None = None,
    *,
    labels: Path | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    val_fraction: float | None = None,
    raw: bool = False,
    workers: int | None = None,
    show_progress: ShowProgress = lambda done, total, status: None,
    announce: Callable[[str], None] = lambda line: None,
) -> Summary:
    """Make the set in `out`, or finish it. A finished set from the same source is left as it is."""
    require_size(DEFAULT_SIZE if size is None else size)
    ledger, columns = Ledger(), ColumnFlags(file_column, label_column)
    listener = Listener(lambda path: show_progress(0, None, path), ledger.leave_out)
    make = partial(make_set, raw=raw, workers=workers, show_progress=show_progress, announce=announce)
    found: Source | None = None
    try:
        found = read_source(source, labels, val_fraction, columns, ignore=out, listener=listener)
        introduce(found, announce)
        return make(found, out, size or found.image_size or DEFAULT_SIZE, ledger)
    except AlexNetError as error:
        is_read_otherwise = (not found or isinstance(error, _OtherSetError)) and not any(columns)
        with suppress(AlexNetError):
            if is_read_otherwise and not manifest.read_manifest(out).knows_tables:
                earlier = read_as_released(source, labels, val_fraction, out)
                summary = make(earlier, out, size or DEFAULT_SIZE, ledger)
                log.warning(
                    "%s stays as an earlier release made it, with the classes %s. This release reads %s otherwise: "
                    "choose another --out to see how.",
                    *(out, some(earlier.classes), source),
                )
                return summary
        raise


def require_size(size: int) -> None:
    if not MIN_SIZE <= size <= MAX_SIZE:
        raise AlexNetError(f"Cannot prepare images of size {size}. Choose from {MIN_SIZE} to {MAX_SIZE}.")


def introduce(source: Source, announce: Callable[[str], None]) -> None:
    for line in (f"Layout: {source.layout}.", *source.remarks):
        announce(line)
    for warning in source.warnings:
        log.warning("%s", warning)


def make_set(
    source: Source,
    out: Path,
    size: int,
    ledger: Ledger,
    *,
    raw: bool = False,
    workers: int | None = None,
    in_threads: bool = False,
    show_progress: ShowProgress,
    announce: Callable[[str], None] = lambda line: None,
) -> Summary:
    parts = cut_into_parts(source, out, size)
    listing = digest_of([source.classes, source.class_names, [part.made_from for part in parts]])
    with _writing_to(out) as lock:
        show_progress = _while_in_place(lock, show_progress)
        finished = manifest.read_manifest(out) if (out / manifest.FILE_NAME).exists() else None
        if finished and finished.made_from != _made_from(listing, finished.redrawn):
            raise _OtherSetError(
                f"{out} already holds a set made from other files or settings. "
                "Delete it, or choose another folder with --out."
            )
        if raw:  # before any of the work
            announce(require_room(out, {p.path: len(p.samples) for p in parts if p.split in RAW_SPLITS}, size))

        packer = Packer(source, parts, Workers(workers or CORES, in_threads), show_progress)
        if source.pool and not finished:
            packer.pack_keeping_copies_together()
        else:
            packer.pack(set(finished.redrawn if finished else ()) or source.held_out)
        ledger.settle(packer.parts, out)
        copies.report(packer.identical, out, may_write=not finished)
        if packer.has_written or not finished:
            remove_stale_shards(packer.parts, out)
            made = _make_manifest(source, packer.parts, _made_from(listing, packer.redrawn), packer.redrawn)
            replace(made, knows_tables=not finished or finished.knows_tables).write(out, lock)
        if raw:
            unpack(out, workers or CORES, show_progress, announce=lambda line: None)
    counts = [(name, ledger.labels[label]) for label, name in enumerate(source.class_names)]
    return Summary(source.layout, size, dict(ledger.images), counts, ledger.skipped, packer.reused)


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


def _made_from(listing: str, redrawn: list[int]) -> str:
    return digest_of([listing, redrawn]) if redrawn else listing


def _make_manifest(source: Source, parts: list[Part], made_from: str, redrawn: list[int]) -> manifest.Manifest:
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
        fingerprint=digest_of(identity),
        made_from=made_from,
        redrawn=redrawn,
    )
