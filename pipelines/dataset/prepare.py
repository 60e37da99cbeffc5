"""From a source of photos to a prepared set."""

import hashlib
import logging
import shutil
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.filesize import decimal

from alexnet_cupy.backends.cpu.cores import CORES
from alexnet_cupy.console import ShowProgress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.deep_samples import SampleRanges
from alexnet_cupy.files.locking import FolderLock, locked_folder
from alexnet_cupy.pipelines.dataset import duplicates, manifest, packing, raw
from alexnet_cupy.pipelines.dataset.accounting import Ledger, Summary
from alexnet_cupy.pipelines.dataset.convert import Encoding, Workers
from alexnet_cupy.pipelines.dataset.decoding import decoder, in_chunks, read_ahead
from alexnet_cupy.pipelines.dataset.packing import Part, cut_into_parts, digest_of, repack, training_colours
from alexnet_cupy.pipelines.dataset.raw import SPLITS as RAW_SPLITS
from alexnet_cupy.pipelines.dataset.split import Split, open_split
from alexnet_cupy.pipelines.dataset.splitting import Source, into_splits
from alexnet_cupy.pipelines.sources.read import read_source
from alexnet_cupy.pipelines.sources.table import Flags
from alexnet_cupy.pipelines.sources.tree import Listener

log = logging.getLogger(__name__)

MIN_SIZE, DEFAULT_SIZE, MAX_SIZE = 8, 256, 1024
MAX_LOSSLESS_SIZE = 32
"""JPEG would change so small an image by some 5 levels."""

CHUNK_BYTES = 32 << 20


def prepare(
    source: Path,
    out: Path,
    size: int | None = None,
    *,
    raw: bool = False,
    workers: int | None = None,
    show_progress: ShowProgress = lambda done, total, status: None,
    announce: Callable[[str], None] = lambda line: None,
    **flags: Any,
) -> Summary:
    """Make the set in `out`, or finish it. A finished set from the same source is left as it is."""
    require_size(DEFAULT_SIZE if size is None else size)
    ledger = Ledger(out)
    listener = Listener(lambda path: show_progress(0, None, path), ledger.leave_out)
    found = into_splits(read_source(source, given := Flags(**flags), listener=listener), given)
    introduce(found, announce)
    size = size or min(max(found.table.image_size or DEFAULT_SIZE, MIN_SIZE), MAX_SIZE)
    return make_set(found, out, size, ledger, raw=raw, workers=workers, show_progress=show_progress, announce=announce)


def require_size(size: int) -> None:
    if not MIN_SIZE <= size <= MAX_SIZE:
        raise AlexNetError(f"Cannot prepare images of size {size}. Choose from {MIN_SIZE} to {MAX_SIZE}.")


def introduce(source: Source, announce: Callable[[str], None]) -> None:
    for line in (f"Layout: {source.table.layout}.", *source.table.remarks):
        announce(line)
    for warning in source.table.warnings:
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
    ranges: SampleRanges | None = None,
    show_progress: ShowProgress,
    announce: Callable[[str], None] = lambda line: None,
) -> Summary:
    """`ranges` are those of a net that is to be tested on the set."""
    parts, pool = cut_into_parts(source, out, size), Workers(workers or CORES, in_threads)
    flags = [] if source.joins_near_copies else ["--group-by none"]
    listing = digest_of([source.classes, source.class_names, [part.made_from for part in parts], *flags])
    with _writing_to(out) as lock:
        show_progress = _while_in_place(lock, show_progress)
        index = manifest.read_manifest(out) if (out / manifest.FILE_NAME).exists() else None
        if index and index.made_from != _made_from(listing, index.redrawn):
            raise AlexNetError(
                f"{out} already holds a set made from other files or settings, or by a release that read them "
                "otherwise. It can still be trained on. For a new one, delete it or choose another folder with --out."
            )
        if raw:  # before any of the work
            announce(require_room(out, {p.path: len(p.samples) for p in parts if p.split in RAW_SPLITS}, size))

        if index:  # only a lost shard is left to make
            parts = cut_into_parts(dealt_as(source, index), out, size)
            encoding = Encoding(size, index.is_lossless, index.sample_ranges)
        else:
            found = packing.survey_ranges(source, pool, show_progress)
            found |= {kind: own for kind, own in (ranges or {}).items() if kind in found}
            encoding = Encoding(size, size <= MAX_LOSSLESS_SIZE, found)
        for kind, (black, white) in encoding.sample_ranges.items():
            announce(f"In all {kind} samples of more than 8 bits, {black:g} is black and {white:g} is white.")
        reused = packing.pack_the_rest(parts, encoding, pool, show_progress, is_finished=bool(index))
        ledger.settle(parts)

        if not index:
            made, parts = _finish(source, parts, encoding, listing, pool, ledger, show_progress, announce)
            ledger.settle(parts)
            made.write(out, lock)
        elif reused < sum(len(part.samples) for part in parts):
            replace(index, **_identity(source, parts)).write(out, lock)
        if raw:
            unpack(out, workers or CORES, show_progress, announce=lambda line: None)
    counts = [(name, ledger.labels[label]) for label, name in enumerate(source.class_names)]
    return Summary(source.table.layout, size, dict(ledger.images), counts, ledger.skipped, ledger.where, reused)


def dealt_as(source: Source, index: manifest.Manifest) -> Source:
    """With the images in the splits that they ended in, once their copies were known."""
    return source.dealt(set(index.redrawn) or source.held_out, set(index.dropped))


def _finish(
    source: Source,
    parts: list[Part],
    encoding: Encoding,
    listing: str,
    workers: Workers,
    ledger: Ledger,
    show_progress: ShowProgress,
    announce: Callable[[str], None],
) -> tuple[manifest.Manifest, list[Part]]:
    """Now that every image is packed, its copies are known and can be moved to one side."""
    out = parts[0].path.parent
    packing.remove_stale_shards(parts, out)  # this refuses a stranger's file where a shard may come to lie
    held_out, dropped = duplicates.keep_on_one_side(source, parts, ledger, announce)
    dealt = source.dealt(held_out, dropped)
    sums = training_colours(source, dealt, parts, encoding, workers)
    if dealt.splits != source.splits:
        repack(parts, parts := cut_into_parts(dealt, out, encoding.size), show_progress)
        packing.remove_stale_shards(parts, out)
    redrawn = [] if held_out == source.held_out else sorted(held_out)
    made = manifest.Manifest(
        source.stored_classes,
        source.class_names,
        sums.mean_image(),
        *sums.principal_components(),
        **_identity(source, parts),
        made_from=_made_from(listing, redrawn),
        redrawn=redrawn,
        dropped=sorted(dropped),
        is_lossless=encoding.is_lossless,
        sample_ranges=encoding.sample_ranges,
    )
    return made, parts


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


def _identity(source: Source, parts: list[Part]) -> dict[str, Any]:
    """The index's `shards` and `fingerprint`."""
    shards: defaultdict[str, list[str]] = defaultdict(list)
    contents = {split: hashlib.sha256() for split in source.splits}
    for part in parts:
        table = packing.read_packed(part).table
        shards[part.split].append(table.digest())
        contents[part.split].update(table.rows())
    digests = {split: digest.hexdigest() for split, digest in contents.items()}
    return {"shards": shards, "fingerprint": digest_of([parts[0].size, source.classes, digests])}


def require_room(out: Path, images_by_shard: Mapping[Path, int], size: int) -> str:
    """Returns a line that says how much the raw pixels take."""
    image_bytes, free = size * size * 3, shutil.disk_usage(out).free
    missing = sum(images for path, images in images_by_shard.items() if not raw.raw_path(path).exists())
    if (needed := missing * image_bytes) > free:
        raise AlexNetError(
            f"The raw pixels need {decimal(needed)}, and the disk of {out} has {decimal(free)} free. "
            "Make room, or leave out --raw."
        )
    return f"The raw pixels take {decimal(sum(images_by_shard.values()) * image_bytes)}; {decimal(free)} are free."


def unpack(out: Path, workers: int, show_progress: ShowProgress, announce: Callable[[str], None]) -> None:
    """The caller holds the folder's lock."""
    splits = [open_split(out, name) for name in raw.SPLITS]
    images = {shard.path: len(shard.table.labels) for split in splits for shard in split.shards}
    announce(require_room(out, images, splits[0].size))
    done, total = 0, sum(images.values())

    def decoded(split: Split, rows: range) -> Generator[NDArray[np.uint8], None, None]:
        chunk = max(CHUNK_BYTES // (split.size**2 * 3), 1)
        with closing(read_ahead(in_chunks(decoder(split, threads), rows, split.size, chunk))) as chunks:
            for number, pixels in enumerate(chunks):
                show_progress(done + number * chunk + len(pixels), total, "raw pixels")
                yield pixels

    with ThreadPoolExecutor(workers, "alexnet-decode") as threads:
        for split in splits:
            for number, shard in enumerate(split.shards):
                if raw.raw_path(shard.path).exists():
                    raw.open_raw(shard, split.size)  # a file that is not ours is refused, never replaced
                else:
                    with closing(decoded(split, split.rows_of(number))) as chunks:
                        raw.write_raw(shard, split.size, chunks)
                done += images[shard.path]
