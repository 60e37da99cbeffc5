"""Turns a source of photos into a prepared set. `write_set` has the steps, in order."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.checkpoint.state import OF_PHOTOS
from alexnet_cupy.console import ShowProgress, log, progress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.deep_samples import describe_range
from alexnet_cupy.files.locking import FolderLock, locked_folder
from alexnet_cupy.files.outputs import Row, is_ours, require_replaceable, write_csv
from alexnet_cupy.files.preprocessing import Preprocessing
from alexnet_cupy.pipelines.dataset import duplicates
from alexnet_cupy.pipelines.dataset.manifest import INDEX_NAME, Manifest, read_manifest
from alexnet_cupy.pipelines.dataset.offers import offering_layouts
from alexnet_cupy.pipelines.dataset.packing import Encoding, Packer, Part, cut_into_parts, looks_of, remove_stale_shards
from alexnet_cupy.pipelines.dataset.raw import RAW_SPLITS, require_room, write_raw
from alexnet_cupy.pipelines.dataset.splitting import Source, into_splits
from alexnet_cupy.pipelines.dataset.workers import default_workers
from alexnet_cupy.pipelines.sources.read import read_source
from alexnet_cupy.pipelines.sources.table import Flags
from alexnet_cupy.pipelines.sources.tree import ScanCallbacks
from alexnet_cupy.text import some

MIN_SIZE, DEFAULT_SIZE, MAX_SIZE = 8, 256, 1024
# JPEG would change the pixels of so small an image by about 5 levels.
MAX_LOSSLESS_SIZE = 32
# Exact pixels take five times the disk space of JPEGs. Of more photos than this holds, only validation gets them.
MAX_EXACT_BYTES = 8e9
# More unreadable files than both of these mean a damaged source, not a few odd photos.
TOLERATED_FILES, TOLERATED_FRACTION = 5, 0.01
CLASSES_SHOWN = 10

Announce = Callable[[str], None]
"""Tells the user what was understood or decided. The `prepare` command prints these lines on standard output."""
Check = Callable[[], None]
"""Is called often, and may raise to stop the work."""


def prepare(
    photos: Path,
    out: Path,
    size: int | None = None,
    flags: Flags = Flags(),
    *,
    raw: bool = False,
    workers: int | None = None,
    announce: Announce = lambda line: None,
) -> None:
    """Makes the set in `out`, or finishes it. A finished set from the same source is left as it is."""
    require_size(DEFAULT_SIZE if size is None else size)
    with offering_layouts(photos, flags):
        source = open_source(photos, flags, announce)
        size = size or min(max(source.table.image_size or DEFAULT_SIZE, MIN_SIZE), MAX_SIZE)
        write_set(source, out, Preprocessing(size), announce, is_temporary=False, raw=raw, workers=workers)


def require_size(size: int) -> None:
    if not MIN_SIZE <= size <= MAX_SIZE:
        raise AlexNetError(f"Cannot prepare images of size {size}. Choose from {MIN_SIZE} to {MAX_SIZE}.")


def open_source(
    photos: Path, flags: Flags, announce: Announce, only_to_score: bool = False, on_progress: Check = lambda: None
) -> Source:
    """Lists the photos, and gives each a class and a split. No photo is decoded yet."""
    left_out = SkippedFiles()
    with checked_progress(on_progress) as show_progress:
        callbacks = ScanCallbacks(lambda path: show_progress(0, None, path), left_out.add)
        source = into_splits(read_source(photos, flags, only_to_score, callbacks), flags, only_to_score)
    for line in (f"Layout: {source.table.layout}.", *source.table.remarks):
        announce(line)
    for warning in source.table.warnings:
        log.warning("%s", warning)
    return replace(source, left_out=left_out)


def write_set(
    source: Source,
    out: Path,
    preprocessing: Preprocessing,
    announce: Announce,
    on_progress: Check = lambda: None,
    in_threads: bool = False,
    *,
    is_temporary: bool = True,
    raw: bool = False,
    workers: int | None = None,
) -> None:
    """Writes the shards, and then the index. A temporary set is for one net, whose sample ranges it takes."""
    size, count = preprocessing.size, sum(map(len, source.splits.values()))
    is_exact = is_temporary and preprocessing.is_exact
    is_lossless = size <= MAX_LOSSLESS_SIZE or (is_exact and 3 * size**2 * count <= MAX_EXACT_BYTES)
    exact = list(source.splits) if is_lossless else ["val"] * is_exact
    parts, lists = cut_into_parts(source, out, size, exact), _Lists(None if is_temporary else out, source)
    flags = ["--group-by none"] if source.search == "exact" else []
    listing = digest_of([source.classes, source.class_names, [part.made_from for part in parts], *flags])
    with _writing_to(out, on_progress) as (lock, show_progress):
        # 1. Refuse what cannot succeed, before any of the work.
        finished = read_manifest(out) if (out / INDEX_NAME).exists() else None
        if finished and finished.made_from != _made_from(listing, finished.redrawn):
            raise AlexNetError(
                f"{out} already holds a set made from other files or settings, or by a release that read them "
                "otherwise. It can still be trained on. For a new one, delete it or choose another folder with --out."
            )
        raw_images = {part.path: len(part.samples) for part in parts if part.split in RAW_SPLITS}
        raw_bytes = require_room(out, raw_images, size, announce) if raw else 0

        # 2. Choose the encoding. A finished set can only lack shards, which are made again as they were.
        packer = Packer(size, workers or default_workers(), in_threads, show_progress)
        if finished:
            source = source.resplit(set(finished.redrawn) or source.held_out, set(finished.dropped))
            parts = cut_into_parts(source, out, size)
            preprocessing, is_lossless = replace(preprocessing, ranges=finished.sample_ranges), finished.is_lossless
        elif not is_temporary:
            preprocessing = replace(preprocessing, ranges=packer.find_sample_ranges(source))
        if not is_temporary:
            for kind, span in preprocessing.ranges.items():
                announce(describe_range(kind, span))
        encoding = Encoding(preprocessing, is_lossless)

        # 3. Pack the photos into shards.
        reused = packer.pack(parts, encoding, bool(finished), raw_bytes)
        lists.write_skipped(parts)

        if not finished:
            # 4. Keep related photos in one split. They can be found only now that every photo has been decoded.
            remove_stale_shards(parts, out)  # this also refuses another program's file where a shard may be written
            skipped = {id(sample) for part in parts for sample, _ in part.skipped}
            is_readable = [id(sample) not in skipped for sample in source.samples()]
            separated = duplicates.separate(source, is_readable, looks_of(parts), announce)
            lists.write_duplicates(separated)
            final = separated.source
            sums = packer.sum_training_colours(parts, final.splits["train"], encoding)
            if final.splits != source.splits:
                old_parts, parts = parts, cut_into_parts(final, out, size, exact)
                packer.repack(old_parts, parts)
                remove_stale_shards(parts, out)
                lists.write_skipped(parts)  # unreadable files may have changed their split too
            if is_exact and not is_lossless:  # only now is it known which photos validate
                parts = cut_into_parts(final, out, size, exact)
                packer.pack([part for part in parts if part.split in exact], Encoding(preprocessing, True), False, 0)

            # 5. Write the index, which makes the folder a set.
            redrawn = [] if final.held_out == source.held_out else sorted(final.held_out)
            Manifest(
                source.stored_classes,
                source.class_names,
                sums.mean_image(),
                *sums.principal_components(),
                *_identify(parts, is_exact),
                made_from=_made_from(listing, redrawn),
                redrawn=redrawn,
                dropped=sorted(final.dropped),
                is_lossless=is_lossless,
                sample_ranges=preprocessing.ranges,
                is_benchmark=final.is_benchmark,
                groups=separated.groups,
            ).write(out, lock)
        elif reused < sum(len(part.samples) for part in parts):
            shards, fingerprint = _identify(parts, is_exact)
            groups = finished.groups if fingerprint == finished.fingerprint else {}
            replace(finished, shards=shards, fingerprint=fingerprint, groups=groups).write(out, lock)

        if raw:
            write_raw(out, workers or default_workers(), show_progress)

    if reused:
        log.info("Kept the work of an earlier run on %s files.", f"{reused:,}")
    if lists.skipped:
        log.info("Skipped %s unreadable file(s); %s, with the reasons.", f"{lists.skipped:,}", lists.where_skipped)
    counts = ", ".join(f"{count:,} {split}" for split, count in _count_images(parts).items())
    classes = f"{len(source.classes):,} class{'es' * (len(source.classes) > 1)}"
    announce(f"Prepared {'' if is_temporary else f'{out}: '}{counts} images of {size}x{size} in {classes}.")
    announce(_describe_classes(source.class_names, parts))


def add_raw(out: Path, workers: int | None, announce: Announce) -> None:
    """Adds the raw pixels to a finished set. Its source is not needed."""
    read_manifest(out)  # locking would make a folder that is missing
    with _writing_to(out) as (_, show_progress):
        write_raw(out, workers or default_workers(), show_progress, announce)


def fingerprint_of_photos(source: Source, runs: list[tuple[str, NDArray[Any], NDArray[Any]]]) -> str:
    """Hashes runs of (split, digests, labels). The result is the same for every net, and however they are cut."""
    rows = [[split, int(digest), int(label)] for split, *run in runs for digest, label in zip(*run, strict=True)]
    return OF_PHOTOS + digest_of([source.classes, [row for row in rows if row[0] != "test"]])


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _made_from(listing: str, redrawn: list[int]) -> str:
    return digest_of([listing, redrawn]) if redrawn else listing


def _identify(parts: list[Part], is_exact: bool) -> tuple[dict[str, list[str]], str]:
    """Returns the digests of each split's shards, and the fingerprint of the whole set."""
    source = parts[0].source
    shards = {split: [part.shard for part in parts if part.split == split] for split in source.splits}
    contents = {split: hashlib.sha256(b"".join(shard.table() for shard in shards[split])) for split in shards}
    fingerprint = digest_of([parts[0].size, source.classes, {split: contents[split].hexdigest() for split in shards}])
    if is_exact:
        runs = [(part.split, part.shard.column("digests"), part.shard.labels) for part in parts]
        fingerprint = fingerprint_of_photos(source, runs)
    return {split: [shard.digest() for shard in shards[split]] for split in shards}, fingerprint


def _count_images(parts: list[Part]) -> dict[str, int]:
    return {split: sum(len(part.shard) for part in parts if part.split == split) for split in parts[0].source.splits}


def _describe_classes(names: list[str], parts: list[Part]) -> str:
    """Returns a line with the sizes of the classes, which reveals a folder that was mistaken for a class."""
    sizes = np.bincount(np.concatenate([part.shard.labels for part in parts]), minlength=len(names))
    counted = [f"{name[:40]} ({size:,})" for name, size in zip(names, sizes, strict=True)]
    smallest, largest = counted[sizes.argmin()], counted[sizes.argmax()]
    spread = f"is {smallest}, and the largest {largest}" if smallest != largest else "is as large as the largest"
    return f"Classes: {some(counted, CLASSES_SHOWN)}. The smallest {spread}."


@contextmanager
def checked_progress(check: Check) -> Iterator[ShowProgress]:
    def show_and_check(done: int, total: int | None, status: str) -> None:
        show(done, total, status)
        check()

    with progress("Preparing") as show:
        yield show_and_check


@contextmanager
def _writing_to(out: Path, on_progress: Check = lambda: None) -> Iterator[tuple[FolderLock, ShowProgress]]:
    """Locks the folder. Progress is shown before each shard is written, and stops the work if the folder has moved."""

    def check() -> None:
        on_progress()
        if (now := lock.locate()) != out:  # the shards' paths may belong to another set by now
            raise AlexNetError(f"{out} was moved while this command ran. Run it again with --out {now}.")

    taken, unusable = f"Another `prepare` is writing to {out}. Wait", f"Cannot write to {out}"
    with locked_folder(out, "--out", if_taken=taken, if_unusable=unusable) as lock, checked_progress(check) as show:
        yield lock, show


def are_too_many(unreadable: int, total: int) -> bool:
    return unreadable > max(TOLERATED_FILES, TOLERATED_FRACTION * total)


class SkippedFiles(dict[str, str]):
    """The reason why each path was left out. The first few are named at once, since they may explain a refusal."""

    def add(self, path: str, reason: str) -> None:
        if len(self) < TOLERATED_FILES and path not in self:
            log.warning("Left out %s: %s.", path, reason)
        self[path] = reason


class _Lists:
    """Writes `skipped.csv` and `copies.csv` into a folder. Without a folder, it names the first few skipped files."""

    def __init__(self, folder: Path | None, source: Source) -> None:
        self._folder, self._left_out, self._named = folder, source.left_out, SkippedFiles(source.left_out)
        self.skipped, self.where_skipped = 0, ""

    def write_skipped(self, parts: list[Part]) -> None:
        """Also refuses to go on if many files are unreadable, or if all the files of a split are."""
        unreadable = [(part.split, key, str(file), reason) for part in parts for (file, key), reason in part.skipped]
        rows = unreadable + [("", "", path, reason) for path, reason in sorted(self._left_out.items())]
        self.skipped = len(rows)
        self.where_skipped = self._write("skipped.csv", ["split", "class", "file", "reason"], rows)
        if not self._folder:
            for _, _, path, reason in unreadable:
                self._named.add(path, reason)

        count, total = len(unreadable), sum(len(part.samples) for part in parts)
        if are_too_many(count, total) or not all(_count_images(parts).values()):
            for part in parts:
                if part.skipped:  # the next run must try these files again, even if they look unchanged
                    part.path.unlink()
            [(reason, _)] = Counter(row[-1] for row in unreadable).most_common(1)
            raise AlexNetError(
                f"{count:,} of {total:,} files ({count / total:.1%}) are unreadable, too many to finish the set. "
                f"Most often, {reason}; {self.where_skipped}. Repair or remove them, and run it again."
            )

    def write_duplicates(self, separated: duplicates.Separated) -> None:
        groups = separated.straddling
        rows = [(n, split, key, str(file)) for n, group in enumerate(groups, 1) for split, (file, key) in group]
        where = self._write("copies.csv", ["image", "split", "class", "file"], rows)
        for leak in separated.describe_leaks():
            log.warning("%s; %s.", leak, where)

    def _write(self, name: str, header: list[str], rows: Sequence[Row]) -> str:
        """With no rows, it removes an earlier list. Returns the words that tell the user where the list is."""
        if not self._folder:
            return "`prepare` would list them"
        if rows:
            require_replaceable(self._folder / name, "--out")
            write_csv(self._folder / name, header, rows)
        elif is_ours(self._folder / name):
            (self._folder / name).unlink()
        return f"{self._folder / name} lists them"
