"""Identical images. In two splits they flatter the validation error, and in two classes one label is wrong."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files import hdf5
from alexnet_cupy.files.text import write_csv
from alexnet_cupy.pipelines.prepared import shard
from alexnet_cupy.pipelines.preparing.packing import Part, read_packed
from alexnet_cupy.pipelines.sources.names import SPLIT_TITLES
from alexnet_cupy.pipelines.sources.source import Sample
from alexnet_cupy.progress import ShowProgress

log = logging.getLogger(__name__)

REPORT_NAME = "copies.csv"


class Copy(NamedTuple):
    split: str
    sample: Sample


def identical_files(samples: Sequence[Sample], show_progress: ShowProgress) -> list[list[int]]:
    """Groups of places in `samples`. Only files of the same length are read."""
    places = _repeated(np.array([sample.file.size for sample in samples], np.int64))
    if samples[0].file.store.sequential:
        places.sort(key=lambda place: (samples[place].file.store.path, samples[place].file.position))

    def read(place: int) -> bytes:
        with suppress(AlexNetError):  # it will be reported when it is packed
            return samples[place].file.read()
        return b""

    return _groups(places, read, show_progress)


def identical_images(parts: Sequence[Part]) -> list[list[Copy]]:
    """Those that were stored alike, whatever their files' format or metadata."""
    samples: list[Sample] = []
    tables = []
    for part in parts:
        packed = read_packed(part)
        skipped = {sample for sample, _ in packed.skipped}
        samples += [sample for sample in part.samples if sample not in skipped] if skipped else part.samples
        tables.append(packed.table)
    places = _repeated(np.concatenate([np.diff(table.offsets) << 32 | table.crc32 for table in tables]))
    firsts = np.cumsum([0, *(len(table.labels) for table in tables)])
    jpegs = _stored_jpegs(parts, tables, firsts, np.array(places, np.int64))
    splits = [part.split for part, table in zip(parts, tables, strict=True) for _ in table.labels]
    groups = _groups(places, lambda _: next(jpegs), lambda *_: None)
    return [[Copy(splits[place], samples[place]) for place in group] for group in groups]


def report(groups: list[list[Copy]], out: Path, may_write: bool) -> None:
    """Copies within one class and one split do no harm."""
    groups = [group for group in groups if len({(copy.split, copy.sample.key) for copy in group}) > 1]
    path = out / REPORT_NAME
    if may_write and groups:
        rows = ((n, split, key, str(file)) for n, group in enumerate(groups, 1) for split, (file, key) in group)
        write_csv(path, ["image", "split", "class", "file"], rows)
    elif may_write:
        path.unlink(missing_ok=True)
    for warning in _warnings(groups):
        log.warning("%s%s", warning, f"; {path} lists them." if path.exists() else ".")


def _warnings(groups: list[list[Copy]]) -> Iterator[str]:
    for later, earlier in (("val", "train"), ("test", "train"), ("test", "val")):
        leaks = twins = 0
        for group in groups:
            if keys := {copy.sample.key for copy in group if copy.split == earlier}:
                leaks += sum(copy.split == later for copy in group)
                twins += sum(copy.split == later and keys != {copy.sample.key} for copy in group)
        if leaks:
            others = f", {twins:,} of them under another class" if twins else ""
            yield f"{leaks:,} {SPLIT_TITLES[later]} image(s) have identical copies in {SPLIT_TITLES[earlier]}{others}"
    places = ({(copy.split, copy.sample.key) for copy in group} for group in groups)
    if twins := sum(len({split for split, _ in own}) < len(own) for own in places):
        yield f"{twins:,} image(s) have identical copies in two classes of one split"


def _repeated(values: NDArray[np.int64]) -> list[int]:
    _, numbers, counts = np.unique(values, return_inverse=True, return_counts=True)
    return list(np.flatnonzero(counts[numbers] > 1).tolist())


def _groups(places: list[int], read: Callable[[int], bytes], show_progress: ShowProgress) -> list[list[int]]:
    first_with: dict[bytes, int] = {}
    later: defaultdict[int, list[int]] = defaultdict(list)
    for done, place in enumerate(places):
        if (data := read(place)) and (first := first_with.setdefault(hashlib.sha256(data).digest(), place)) != place:
            later[first].append(place)
        if done % 64 == 0:
            show_progress(0, None, f"looking for copies: {done:,} of {len(places):,}")
    return [[first, *rest] for first, rest in later.items()]


def _stored_jpegs(
    parts: Sequence[Part], tables: list[shard.Table], firsts: NDArray[np.int64], places: NDArray[np.int64]
) -> Iterator[bytes]:
    for part, table, (first, end) in zip(parts, tables, pairwise(firsts), strict=True):
        with hdf5.open_stream(part.path, shard.KIND) as stream, hdf5.read(part.path, shard.KIND, stream) as file:
            offsets = (shard.jpegs_position(file, table) + table.offsets).tolist()
            for row in (places[(first <= places) & (places < end)] - first).tolist():
                yield os.pread(stream.fileno(), offsets[row + 1] - offsets[row], offsets[row])
