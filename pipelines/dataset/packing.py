"""Packs photos into shards.

`Packer.pack` hands the photos to the workers, `convert` turns each one into a square JPEG, and `write_shard` stores
the JPEGs.
"""

import hashlib
import io
import json
import shutil
import zlib
from collections import deque
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from alexnet_cupy.console import ShowProgress
from alexnet_cupy.errors import AlexNetError, UnreadableImageError
from alexnet_cupy.files import hdf5
from alexnet_cupy.files.deep_samples import SampleRanges, common_ranges
from alexnet_cupy.files.images import deep_extremes
from alexnet_cupy.files.preprocessing import Preprocessing
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.pipelines.dataset.colours import ColourSums
from alexnet_cupy.pipelines.dataset.manifest import find_shards, shard_path
from alexnet_cupy.pipelines.dataset.records import RecordReader
from alexnet_cupy.pipelines.dataset.related import Looks
from alexnet_cupy.pipelines.dataset.similarity import SIDE, Numbers, Thumbnails, perceptual_hashes, thumbnail
from alexnet_cupy.pipelines.dataset.split import SHARD_KIND, Shard, open_shard
from alexnet_cupy.pipelines.dataset.splitting import Sample, Source
from alexnet_cupy.pipelines.dataset.workers import ctrl_c_deferred, worker_pool
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES
from alexnet_cupy.pipelines.sources.stores import Content, read_content
from alexnet_cupy.text import in_units

IMAGES_PER_SHARD = 8192
IMAGES_PER_JOB = 32
IMAGES_TO_MEASURE = 128
BYTES_PER_ROW = 200  # an image's names, label and checksums
# Starting a process takes about as long as converting this many photos.
IMAGES_WORTH_A_WORKER = 100
# Jobs are handed out this far ahead, so that the workers stay busy while a shard is being written.
MAX_BYTES_AHEAD = 128 << 20

Result = TypeVar("Result")


class Encoding(NamedTuple):
    preprocessing: Preprocessing
    is_lossless: bool

    def __str__(self) -> str:
        return json.dumps([self.preprocessing.size, self.is_lossless, self.preprocessing.ranges])


class Converted(NamedTuple):
    jpeg: bytes
    digest: int
    thumbnail: Thumbnails


@dataclass
class Part:
    """The samples that go into one shard. The workers have no influence on which samples these are."""

    source: Source
    split: str
    samples: list[Sample]
    path: Path
    size: int

    @cached_property
    def made_from(self) -> str:
        """A hash that changes when a file or a label does, but not when the source is moved or mounted elsewhere."""
        rows = [(f.name, f.size, f.modified, f.position, self.source.label_of[key]) for f, key in self.samples]
        return hashlib.sha256(ascii((self.split, self.size, rows)).encode()).hexdigest()

    @cached_property
    def shard(self) -> Shard:
        """The shard, once it has been written."""
        return open_shard(self.path, len(self.source.classes))

    @cached_property
    def skipped(self) -> list[tuple[Sample, str]]:
        """The samples that are not in the shard, each with the reason."""
        with hdf5.read(self.path, SHARD_KIND) as file:
            reasons = hdf5.read_texts(file, "resume/skip_reasons", len(self.samples))
        return [(sample, reason) for sample, reason in zip(self.samples, reasons, strict=True) if reason]

    def kept(self) -> list[Sample]:
        """Returns the sample of each image in the shard."""
        skipped = {id(sample) for sample, _ in self.skipped}
        return [sample for sample in self.samples if id(sample) not in skipped]

    def colour_sums(self) -> ColourSums:
        pixels = self.shard.array("resume/pixel_sums", (self.size, self.size, 3), "i")
        return ColourSums(len(self.shard), pixels, self.shard.array("resume/channel_products", (3, 3), "i"))


def cut_into_parts(source: Source, out: Path, size: int, exact: Container[str] = ()) -> list[Part]:
    # A shard is gathered in memory, so it holds fewer images if they are large, or are in a split of `exact` pixels.
    length = {split: IMAGES_PER_SHARD * (96 if split in exact else 256) ** 2 // size**2 for split in source.splits}
    return [
        Part(source, split, run, shard_path(out, split, number), size)
        for split, samples in source.splits.items()
        for number, run in enumerate(_runs(samples, min(IMAGES_PER_SHARD, length[split])))
    ]


def looks_of(parts: list[Part]) -> Looks:
    """Reads a shard's thumbnails at a time, since all of them would fill the memory."""
    shards, kept = [part.shard for part in parts], [sample for part in parts for sample in part.kept()]
    return Looks(
        np.concatenate([perceptual_hashes(shard.thumbnails()) for shard in shards]),
        np.concatenate([np.diff(shard.offsets) << 32 | shard.crc32 for shard in shards]),
        np.concatenate([shard.labels for shard in shards]),
        partial(_thumbnails_of, shards),
        lambda row: parts[0].source.path_of(kept[row].file),
    )


def _thumbnails_of(shards: list[Shard], rows: Numbers) -> Thumbnails:
    found, start = np.empty((len(rows), SIDE, SIDE, 3), np.uint8), 0
    for shard in shards:
        if (is_here := (start <= rows) & (rows < start + len(shard))).any():
            found[is_here] = shard.thumbnails()[rows[is_here] - start]
        start += len(shard)
    return found


@dataclass
class Packer:
    """The steps of `prepare` that read photos or write shards."""

    size: int
    workers: int
    in_threads: bool
    """Threads are for use inside someone else's script, which each new process would run again from the top."""
    show_progress: ShowProgress

    def find_sample_ranges(self, source: Source) -> SampleRanges:
        """Returns one scale for all images of more than 8 bits. JPEGs and sets of small arrays never have more."""
        if source.table.image_size:
            return {}
        samples = [s for split in source.splits.values() for s in split if s.file.extension not in ("jpg", "jpeg")]
        extremes: list[SampleRanges] = []
        with closing(self._map(_find_extremes, _runs(samples, IMAGES_PER_JOB), self.workers, True)) as results:
            for number, found in enumerate(results):
                self.show_progress(0, None, f"looking at bit depths: {number * IMAGES_PER_JOB:,} of {len(samples):,}")
                extremes += filter(None, found)
        return common_ranges(extremes)

    def pack(self, parts: list[Part], encoding: Encoding, is_finished: bool, raw_bytes: int) -> int:
        """Writes the shards that an earlier run has not. Returns the number of files that the earlier run covered.

        It first makes sure that the disk has room for them, beside `raw_bytes`.
        """

        def is_written(part: Part) -> bool:
            made_from, stored_encoding = _origin(part.path) if part.path.exists() else ("", "")
            return made_from == part.made_from and (is_finished or stored_encoding == str(encoding))

        if missing := [part for part in parts if not is_written(part)]:
            self._require_room(missing, encoding, raw_bytes)
        total = sum(len(part.samples) for part in parts)
        done = reused = total - sum(len(part.samples) for part in missing)
        jobs = (job for part in missing for job in _runs(part.samples, IMAGES_PER_JOB))
        workers = min(self.workers, (total - reused) // IMAGES_WORTH_A_WORKER)
        with closing(self._map(partial(convert, encoding), jobs, workers, self.in_threads)) as results:
            for part in missing:
                images: list[Converted | str] = []
                sums = ColourSums.zero(self.size)
                while len(images) < len(part.samples):
                    job_images, job_sums = next(results)
                    images += job_images
                    sums.add(job_sums)
                    done += len(job_images)
                    self.show_progress(done, total, part.split)
                write_shard(part, images, encoding, sums if part.split == "train" else None)
        return reused

    def _require_room(self, parts: list[Part], encoding: Encoding, raw_bytes: int) -> None:
        """JPEGs differ tenfold in size. So unless there is room even for their pixels, a few are made and measured."""
        out, samples = parts[0].path.parent, [sample for part in parts for sample in part.samples]
        free = shutil.disk_usage(out).free + sum(part.path.stat().st_size for part in parts if part.path.exists())
        tables = len(samples) * (SIDE**2 * 3 + BYTES_PER_ROW) + len(parts) * ColourSums.zero(self.size).pixels.nbytes
        if raw_bytes + tables + len(samples) * (self.size**2 * 3 + 1000) < free:
            return
        tried = samples[:: ceil_div(len(samples), IMAGES_TO_MEASURE)]
        jobs = self._map(partial(convert, encoding), _runs(tried, 1), self.workers, True)
        size = sum(len(image.jpeg) for (image,), _ in jobs if isinstance(image, Converted))
        if (needed := raw_bytes + tables + size * len(samples) // len(tried)) > free:
            raise AlexNetError(
                f"The prepared images need about {in_units(needed)}, and the disk of {out} has {in_units(free)} free. "
                f"Make room{', or leave out --raw' * bool(raw_bytes)}."
            )

    def sum_training_colours(self, parts: list[Part], training: list[Sample], encoding: Encoding) -> ColourSums:
        """Sums the colours of `training`. Only images that have joined or left it since packing are decoded again."""
        sums, packed = ColourSums.zero(self.size), []
        for part in parts:
            if part.split == "train":
                sums.add(part.colour_sums())
                packed += part.samples
        for update, samples, others in ((sums.add, training, packed), (sums.subtract, packed, training)):
            unmoved = set(map(id, others))
            jobs = _runs([sample for sample in samples if id(sample) not in unmoved], IMAGES_PER_JOB)
            with closing(self._map(partial(convert, encoding), jobs, self.workers, True)) as results:
                for _, job_sums in results:
                    update(job_sums)
        return sums

    def repack(self, old: list[Part], new: list[Part]) -> None:
        """Moves the JPEGs into the `new` shards. These are written aside first, since each needs several old ones."""
        jpegs = RecordReader([part.shard for part in old])
        digests = np.concatenate([part.shard.column("digests") for part in old]).tolist()
        row_of = {id(sample): row for row, sample in enumerate(sample for part in old for sample in part.kept())}
        reason_of = {id(sample): reason for part in old for sample, reason in part.skipped}

        def stored(samples: list[Sample]) -> list[Converted | str]:
            rows = [row_of[id(sample)] for sample in samples if id(sample) in row_of]
            thumbnails = _thumbnails_of([part.shard for part in old], np.array(rows, np.int64))
            kept = (Converted(jpegs.read(row), digests[row], own) for row, own in zip(rows, thumbnails, strict=True))
            return [reason_of.get(id(sample)) or next(kept) for sample in samples]

        unchanged = {(part.path, part.made_from) for part in old}
        changed = [part for part in new if (part.path, part.made_from) not in unchanged]
        aside = old[0].path.with_name(".repacking")
        aside.mkdir(exist_ok=True)
        try:
            for number, part in enumerate(changed, 1):
                self.show_progress(0, None, f"keeping related photos in one split: shard {number} of {len(changed)}")
                write_shard(replace(part, path=aside / part.path.name), stored(part.samples))
            for part in changed:
                (aside / part.path.name).replace(part.path)
        finally:
            shutil.rmtree(aside, ignore_errors=True)

    def _map(
        self, work: Callable[[list[Content]], Result], jobs: Iterable[list[Sample]], workers: int, in_threads: bool
    ) -> Generator[Result, None, None]:
        """Yields the result of `work` on the files of each job, in the order of the jobs."""
        fetched = ([sample.file.fetch() for sample in job] for job in jobs)
        if workers <= 1:
            yield from map(work, fetched)
            return
        ahead: deque[tuple[Future[Result], int]] = deque()
        with worker_pool(workers, in_threads) as pool:
            for contents in fetched:
                bytes_in = sum(len(content) for content in contents if isinstance(content, bytes))
                bytes_out = len(contents) * max(self.size, 256) ** 2  # a rough estimate
                with ctrl_c_deferred():
                    ahead.append((pool.submit(work, contents), bytes_in + bytes_out))
                while len(ahead) > workers and sum(held for _, held in ahead) > MAX_BYTES_AHEAD:
                    yield ahead.popleft()[0].result()
            while ahead:
                yield ahead.popleft()[0].result()


def convert(encoding: Encoding, contents: list[Content]) -> tuple[list[Converted | str], ColourSums]:
    """Returns each photo as it will be stored, or the reason why it is unreadable, and the sums of their colours."""
    images: list[Converted | str] = []
    sums = ColourSums.zero(encoding.preprocessing.size, len(contents))
    for content in contents:
        try:
            pixels, digest, *_ = encoding.preprocessing.read(read_content(content))
        except UnreadableImageError as error:
            images.append(error.reason)
            continue
        stream = io.BytesIO()
        if encoding.is_lossless:  # and uncompressed, so that the fingerprint does not depend on zlib's version
            Image.fromarray(pixels).save(stream, "PNG", compress_level=0)
        else:
            Image.fromarray(pixels).save(stream, "JPEG", quality=90, subsampling="4:4:4")
        images.append(Converted(stream.getvalue(), digest, thumbnail(pixels)))
        sums.add_image(pixels)
    return images, sums


def write_shard(
    part: Part, images: list[Converted | str], encoding: Encoding | None = None, sums: ColourSums | None = None
) -> None:
    """With an `encoding` and `sums`, the shard also holds what a later run needs to finish the set without decoding."""
    source, kept = part.source, [image for image in images if isinstance(image, Converted)]
    samples = [sample for sample, image in zip(part.samples, images, strict=True) if isinstance(image, Converted)]
    offsets = np.cumsum([0, *(len(image.jpeg) for image in kept)], dtype=np.int64)
    with hdf5.create(part.path, SHARD_KIND) as file:
        store = partial(hdf5.write_array, file)
        store("offsets", offsets)
        store("crc32", np.array([zlib.crc32(image.jpeg) for image in kept], np.uint32))
        store("labels", np.array([source.label_of[sample.key] for sample in samples], np.int32))
        store("names", hdf5.encode_text([sample.file.name for sample in samples]))
        store("paths", hdf5.encode_text([source.path_of(sample.file) for sample in samples]))
        jpegs = file.create_dataset("jpegs", (offsets[-1],), np.uint8)
        for first in range(0, len(kept), 256):  # joining them all would double the memory
            run = np.frombuffer(b"".join(image.jpeg for image in kept[first : first + 256]), np.uint8)
            jpegs[offsets[first] : offsets[first] + len(run)] = run
        store("digests", np.array([image.digest for image in kept], np.uint64))
        if source.subject_of:
            store("subjects", np.array([source.subject_of.get(sample.file, 0) for sample in samples], np.uint64))

        file.attrs["made_from"] = hdf5.encode_text(part.made_from)
        reasons = [image[:100] if isinstance(image, str) else "" for image in images]
        store("resume/skip_reasons", hdf5.encode_text(reasons))
        store("resume/thumbnails", np.array([image.thumbnail for image in kept], np.uint8).reshape(-1, SIDE, SIDE, 3))
        if encoding:
            file.attrs["encoding"] = hdf5.encode_text(str(encoding))
        if sums:
            store("resume/pixel_sums", sums.pixels)
            store("resume/channel_products", sums.products)


def remove_stale_shards(parts: list[Part], out: Path) -> None:
    """Removes the shards that are not among `parts`, such as those of an unfinished run on a larger source."""
    for split in SPLIT_NAMES:
        for path in find_shards(out, split) - {part.path for part in parts}:
            if _origin(path)[0]:
                path.unlink()


def _origin(path: Path) -> tuple[str, str]:
    """Returns a shard's `made_from` and encoding. Any other file is refused, so it is never replaced or removed."""
    try:
        with hdf5.read(path, SHARD_KIND) as file:
            return hdf5.read_text(file, "made_from"), hdf5.read_text(file, "encoding")
    except hdf5.DamagedFileError as error:
        raise AlexNetError(f"{path} is damaged or is not a shard. Remove it and run the command again.") from error


def _runs(samples: list[Sample], length: int) -> Iterator[list[Sample]]:
    return (samples[first : first + length] for first in range(0, len(samples), length))


def _find_extremes(contents: list[Content]) -> list[SampleRanges]:
    """Returns the darkest and the brightest value of each image that has more than 8 bits."""
    found = []
    for content in contents:
        with suppress(UnreadableImageError):  # `convert` will report it
            found.append(deep_extremes(read_content(content)))
    return found
