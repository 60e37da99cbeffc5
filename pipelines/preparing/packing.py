"""Cutting a source into shards, and making those that an earlier run has not."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files import hdf5
from alexnet_cupy.pipelines.prepared import shard
from alexnet_cupy.pipelines.preparing.colour import ColourSums
from alexnet_cupy.pipelines.preparing.convert import Converted, Job, Workers, convert_in_order
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES
from alexnet_cupy.pipelines.sources.source import Sample, Source
from alexnet_cupy.progress import ShowProgress

IMAGES_PER_SHARD = 8192
IMAGES_PER_JOB = 32
# Starting a process takes about as long as converting this many photos.
IMAGES_WORTH_A_WORKER = 100


@dataclass
class Part:
    """The samples that go into one shard. Which they are never depends on the workers."""

    split: str
    path: Path
    samples: list[Sample]
    size: int
    label_of: dict[str, int]
    path_of: Callable[[File], str]

    @cached_property
    def made_from(self) -> str:
        """Changes when a file or a label does, but not when the source is moved or mounted elsewhere."""
        rows = [(f.name, f.size, f.modified, f.position, self.label_of[key]) for f, key in self.samples]
        return hashlib.sha256(ascii((self.split, self.size, rows)).encode()).hexdigest()

    def paths(self) -> list[str]:
        return [self.path_of(sample.file) for sample in self.samples]

    def runs(self) -> Iterator[list[Sample]]:
        for first in range(0, len(self.samples), IMAGES_PER_JOB):
            yield self.samples[first : first + IMAGES_PER_JOB]


class Packed(NamedTuple):
    table: shard.Table
    sums: ColourSums | None
    skipped: list[tuple[Sample, str]]
    unknown_ranges: int


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def cut_into_parts(source: Source, out: Path, size: int) -> list[Part]:
    label_of = {key: label for label, key in enumerate(source.classes)}
    # A shard is gathered in memory, so larger images come fewer to a shard.
    count = min(IMAGES_PER_SHARD, IMAGES_PER_SHARD * 256**2 // size**2)
    return [
        Part(
            split, out / shard.file_name(split, number), samples[first : first + count], size, label_of, source.path_of
        )
        for split, samples in source.splits.items()
        for number, first in enumerate(range(0, len(samples), count))
    ]


def _is_packed(part: Part) -> bool:
    return part.path.exists() and _made_from(part.path) == part.made_from


def remove_stale_shards(parts: list[Part], out: Path) -> None:
    """Those left by an unfinished run on a larger source."""
    wanted = {part.path for part in parts}
    for split in SPLIT_NAMES:
        for path in set(out.glob(shard.name_pattern(split))) - wanted:
            if _made_from(path):
                path.unlink()


def _made_from(path: Path) -> str:
    """This refuses a file that is not a shard, so that such a file is never replaced or removed."""
    try:
        with hdf5.read(path, shard.KIND) as file:
            return hdf5.read_text(file, "made_from")
    except hdf5.DamagedFileError as error:
        raise AlexNetError(f"{path} is damaged or is not a shard. Remove it and run the command again.") from error


def pack_the_rest(parts: list[Part], workers: Workers, show_progress: ShowProgress) -> int:
    """Write the shards that are not there yet. Returns how many files the others had dealt with."""
    remaining, total = [part for part in parts if not _is_packed(part)], sum(len(part.samples) for part in parts)
    done = reused = total - sum(len(part.samples) for part in remaining)

    def advance(count: int, split: str) -> None:
        nonlocal done
        show_progress(done := done + count, total, split)

    _pack(remaining, workers, advance)
    return reused


def _pack(parts: list[Part], workers: Workers, advance: Callable[[int, str], None]) -> None:
    jobs = (
        Job([sample.file.fetch() for sample in run], part.size, sum_colours=part.split == "train")
        for part in parts
        for run in part.runs()
    )
    needed = sum(len(part.samples) for part in parts) // IMAGES_WORTH_A_WORKER
    workers = workers._replace(number=min(workers.number, needed))
    with closing(convert_in_order(jobs, workers)) as converted:
        for part in parts:
            _write(part, _gather(part, converted, advance))


def _gather(part: Part, converted: Iterator[Converted], advance: Callable[[int, str], None]) -> Converted:
    whole = Converted([], ColourSums.zero(part.size) if part.split == "train" else None)
    while len(whole.results) < len(part.samples):
        run = next(converted)
        whole.results.extend(run.results)
        whole.unknown_ranges += run.unknown_ranges
        if whole.sums and run.sums:
            whole.sums.add(run.sums)
        advance(len(run.results), part.split)
    return whole


def _write(part: Part, converted: Converted) -> None:
    results, sums = converted.results, converted.sums
    kept = [sample for sample, result in zip(part.samples, results, strict=True) if isinstance(result, bytes)]
    with hdf5.create(part.path, shard.KIND) as file:
        shard.write(
            file,
            jpegs=[result for result in results if isinstance(result, bytes)],
            labels=[part.label_of[sample.key] for sample in kept],
            names=[sample.file.name for sample in kept],
            paths=[part.path_of(sample.file) for sample in kept],
        )
        # The rest lets a later run finish the set without decoding these images again.
        file.attrs["made_from"] = hdf5.encode_text(part.made_from)
        reasons = [result[:100] if isinstance(result, str) else "" for result in results]
        hdf5.write_array(file, "resume/skip_reasons", hdf5.encode_text(reasons))
        if converted.unknown_ranges:
            file["resume"].attrs["unknown_ranges"] = converted.unknown_ranges
        if sums:
            hdf5.write_array(file, "resume/pixel_sums", sums.pixels)
            hdf5.write_array(file, "resume/channel_products", sums.products)


def read_packed(part: Part) -> Packed:
    with hdf5.read(part.path, shard.KIND) as file:
        table, sums = shard.read_table(file), None
        if part.split == "train":
            sums = ColourSums(
                len(table.labels),
                hdf5.dataset(file, "resume/pixel_sums", (part.size, part.size, 3), "i")[()],
                hdf5.dataset(file, "resume/channel_products", (3, 3), "i")[()],
            )
        reasons = hdf5.read_texts(file, "resume/skip_reasons", len(part.samples))
        unknown_ranges = int(file["resume"].attrs.get("unknown_ranges", 0))
    return Packed(table, sums, [pair for pair in zip(part.samples, reasons, strict=True) if pair[1]], unknown_ranges)
