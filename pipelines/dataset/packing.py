"""Cutting a source into shards, and writing those that an earlier run has not."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.console import ShowProgress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files import hdf5
from alexnet_cupy.files.deep_samples import SampleRanges, common_ranges
from alexnet_cupy.pipelines.dataset import shard
from alexnet_cupy.pipelines.dataset.convert import (
    ColourSums,
    Converted,
    Encoding,
    Job,
    Workers,
    colours,
    convert,
    in_order,
    survey,
)
from alexnet_cupy.pipelines.dataset.records import RecordFile, Records
from alexnet_cupy.pipelines.dataset.similarity import SIDE
from alexnet_cupy.pipelines.dataset.splitting import Sample, Source
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES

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
    source: Source

    @cached_property
    def made_from(self) -> str:
        """Changes when a file or a label does, but not when the source is moved or mounted elsewhere."""
        rows = [(f.name, f.size, f.modified, f.position, self.label_of[key]) for f, key in self.samples]
        return hashlib.sha256(ascii((self.split, self.size, rows)).encode()).hexdigest()


class Packed(NamedTuple):
    table: shard.Table
    position: int
    """Of the images in the file."""
    reasons: list[str]
    """Why each of the part's samples was skipped. Empty if it was not."""


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def cut_into_parts(source: Source, out: Path, size: int) -> list[Part]:
    label_of = {key: label for label, key in enumerate(source.classes)}
    # A shard is gathered in memory, so larger images come fewer to a shard.
    count = min(IMAGES_PER_SHARD, IMAGES_PER_SHARD * 256**2 // size**2)
    return [
        Part(split, out / shard.file_name(split, number), samples[first : first + count], size, label_of, source)
        for split, samples in source.splits.items()
        for number, first in enumerate(range(0, len(samples), count))
    ]


def _is_packed(part: Part, encoding: Encoding | None) -> bool:
    """Without an `encoding`, any will do."""
    made_from, encoded = _origin(part.path) if part.path.exists() else ("", "")
    return made_from == part.made_from and (not encoding or encoded == json.dumps(encoding))


def remove_stale_shards(parts: list[Part], out: Path) -> None:
    """Those left by an unfinished run on a larger source."""
    wanted = {part.path for part in parts}
    for split in SPLIT_NAMES:
        for path in set(out.glob(shard.name_pattern(split))) - wanted:
            if _origin(path)[0]:
                path.unlink()


def _origin(path: Path) -> tuple[str, str]:
    """This refuses a file that is not a shard, so that such a file is never replaced or removed."""
    try:
        with hdf5.read(path, shard.KIND) as file:
            return hdf5.read_text(file, "made_from"), hdf5.read_text(file, "encoding")
    except hdf5.DamagedFileError as error:
        raise AlexNetError(f"{path} is damaged or is not a shard. Remove it and run the command again.") from error


def survey_ranges(source: Source, workers: Workers, show_progress: ShowProgress) -> SampleRanges:
    """One scale for all images of more than 8 bits. No JPEG is such, nor are those that come as arrays."""
    samples = [s for own in source.splits.values() for s in own if s.file.extension not in ("jpg", "jpeg")]

    def extremes() -> Iterator[SampleRanges]:
        jobs = _jobs(samples, Encoding(0, False, {}), sum_colours=False)
        with closing(in_order(survey, jobs, workers._replace(are_threads=True))) as runs:
            for number, run in enumerate(runs):
                show_progress(0, None, f"looking at bit depths: {number * IMAGES_PER_JOB:,} of {len(samples):,}")
                yield from run

    return common_ranges(extremes()) if samples and not source.table.image_size else {}


def pack_the_rest(
    parts: list[Part], encoding: Encoding, workers: Workers, show_progress: ShowProgress, is_finished: bool
) -> int:
    """Write the shards that are not there yet. Returns how many files the others had dealt with."""
    remaining = [part for part in parts if not _is_packed(part, None if is_finished else encoding)]
    total, due = (sum(len(part.samples) for part in own) for own in (parts, remaining))
    jobs = (job for part in remaining for job in _jobs(part.samples, encoding, part.split == "train"))
    done = total - due
    workers = workers._replace(number=min(workers.number, due // IMAGES_WORTH_A_WORKER))
    with closing(in_order(convert, jobs, workers)) as runs:
        for part in remaining:
            whole = Converted([], ColourSums.zero(part.size) if part.split == "train" else None, [], [])
            while len(whole.results) < len(part.samples):
                run = next(runs)
                whole.results += run.results
                whole.thumbnails += run.thumbnails
                whole.digests += run.digests
                if whole.sums and run.sums:
                    whole.sums.add(run.sums)
                show_progress(done := done + len(run.results), total, part.split)
            write(part, whole, encoding)
    return total - due


def sum_colours(samples: list[Sample], encoding: Encoding, workers: Workers) -> ColourSums:
    sums = ColourSums.zero(encoding.size)
    with closing(in_order(colours, _jobs(samples, encoding, True), workers._replace(are_threads=True))) as runs:
        for run in runs:
            sums.add(run)
    return sums


def _jobs(samples: list[Sample], encoding: Encoding, sum_colours: bool) -> Iterable[Job]:
    for first in range(0, len(samples), IMAGES_PER_JOB):
        yield Job([sample.file.fetch() for sample in samples[first : first + IMAGES_PER_JOB]], encoding, sum_colours)


def write(part: Part, converted: Converted, encoding: Encoding | None) -> None:
    """With an `encoding`, the shard also holds what lets a later run finish the set without decoding it again."""
    results, sums = converted.results, converted.sums
    kept = [sample for sample, result in zip(part.samples, results, strict=True) if isinstance(result, bytes)]
    with hdf5.create(part.path, shard.KIND) as file:
        shard.write(
            file,
            jpegs=[result for result in results if isinstance(result, bytes)],
            labels=[part.label_of[sample.key] for sample in kept],
            names=[sample.file.name for sample in kept],
            paths=[part.source.path_of(sample.file) for sample in kept],
        )
        hdf5.write_array(file, "digests", np.array(converted.digests, np.uint64))
        if subject_of := part.source.subject_of:
            hdf5.write_array(file, "subjects", np.array([subject_of.get(sample.file, 0) for sample in kept], np.uint64))
        file.attrs["made_from"] = hdf5.encode_text(part.made_from)
        reasons = [result[:100] if isinstance(result, str) else "" for result in results]
        hdf5.write_array(file, "resume/skip_reasons", hdf5.encode_text(reasons))
        if encoding:
            file.attrs["encoding"] = hdf5.encode_text(json.dumps(encoding))
            hdf5.write_array(
                file, "resume/thumbnails", np.array(converted.thumbnails, np.uint8).reshape(-1, SIDE, SIDE, 3)
            )
        if sums:
            hdf5.write_array(file, "resume/pixel_sums", sums.pixels)
            hdf5.write_array(file, "resume/channel_products", sums.products)


def read_packed(part: Part) -> Packed:
    with hdf5.read(part.path, shard.KIND) as file:
        table, reasons = shard.read_table(file), hdf5.read_texts(file, "resume/skip_reasons", len(part.samples))
        return Packed(table, shard.jpegs_position(file, table), reasons)


def read_digests(part: Part) -> list[int]:
    with hdf5.read(part.path, shard.KIND) as file:
        return list(shard.read_column(file, "digests").tolist())


def read_sums(part: Part) -> ColourSums:
    with hdf5.read(part.path, shard.KIND) as file:
        return ColourSums(
            len(file["labels"]),
            hdf5.dataset(file, "resume/pixel_sums", (part.size, part.size, 3), "i")[()],
            hdf5.dataset(file, "resume/channel_products", (3, 3), "i")[()],
        )


def read_thumbnails(part: Part) -> NDArray[np.uint8]:
    with hdf5.read(part.path, shard.KIND) as file:
        return np.asarray(hdf5.dataset(file, "resume/thumbnails", (len(file["labels"]), SIDE, SIDE, 3), "u")[()])


def training_colours(
    packed: Source, dealt: Source, parts: list[Part], encoding: Encoding, workers: Workers
) -> ColourSums:
    """Those of `dealt`, from the `parts` of `packed`. Only the images that came or went are decoded again."""
    sums = ColourSums.zero(encoding.size)
    for part in parts:
        if part.split == "train":
            sums.add(read_sums(part))
    before, after = packed.splits["train"], dealt.splits["train"]
    for change, samples, others in ((sums.add, after, before), (sums.remove, before, after)):
        staying = set(map(id, others))
        change(sum_colours([sample for sample in samples if id(sample) not in staying], encoding, workers))
    return sums


def repack(old: list[Part], new: list[Part], show_progress: ShowProgress) -> None:
    """The new shards are written aside, since each draws on several of the old."""
    files, reasons, digests = [], [], []
    for part in old:
        table, position, own = read_packed(part)
        files.append(RecordFile(part.path, position + table.offsets, table.crc32))
        reasons += own
        digests += read_digests(part)
    place_of = {id(sample): place for place, sample in enumerate(sample for part in old for sample in part.samples)}
    records, numbers = Records(files), np.cumsum([not reason for reason in reasons]) - 1
    unchanged = {(part.path, part.made_from) for part in old}
    changed = [part for part in new if (part.path, part.made_from) not in unchanged]
    (aside := old[0].path.with_name(".repacking")).mkdir(exist_ok=True)
    try:
        for done, part in enumerate(changed):
            show_progress(0, None, f"keeping copies on one side: shard {done + 1} of {len(changed)}")
            places = [place_of[id(sample)] for sample in part.samples]
            results = [reasons[place] or records.read(numbers[place]) for place in places]
            kept = [digests[numbers[place]] for place in places if not reasons[place]]
            write(replace(part, path=aside / part.path.name), Converted(results, None, [], kept), None)
        for part in changed:
            (aside / part.path.name).replace(part.path)
    finally:
        shutil.rmtree(aside, ignore_errors=True)
