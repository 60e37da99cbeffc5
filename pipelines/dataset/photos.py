"""Reads a user's photos in place: loose `Files`, or a `PhotoFolder` with classes and splits."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError, UnreadableImageError
from alexnet_cupy.files.deep_samples import common_ranges, describe_range, is_far_outside, range_advice
from alexnet_cupy.files.preprocessing import Preprocessing, Square
from alexnet_cupy.pipelines.dataset import duplicates, prepare
from alexnet_cupy.pipelines.dataset.images import DEFAULT_THREADS, Images, OnError
from alexnet_cupy.pipelines.dataset.manifest import INDEX_NAME, find_shards
from alexnet_cupy.pipelines.dataset.offers import offering_layouts
from alexnet_cupy.pipelines.dataset.packing import Packer
from alexnet_cupy.pipelines.dataset.related import Looks
from alexnet_cupy.pipelines.dataset.splitting import Sample
from alexnet_cupy.pipelines.dataset.temporary import one_at_a_time, private_folder, remove_unused_sets
from alexnet_cupy.pipelines.sources.stores import SUFFIX, Content, File, Store, read_content
from alexnet_cupy.pipelines.sources.table import Flags

KEPT_BYTES = 1 << 29
"""Squares are kept up to this size in all, so that a second pass over the photos need not decode them again."""
NEARLY_BLACK = 16
"""Photos that all use less than this part of a net's range must have another, as must those a third below it."""

Fetch = Callable[[], Content]


def is_set(path: Path) -> bool:
    return os.path.lexists(path / INDEX_NAME)


def is_photos(data: Path) -> bool:
    """Returns whether `data` is a folder or an archive of photos. `open_split` opens or refuses anything else."""
    if not data.is_dir():
        return data.is_file() and SUFFIX.search(data.name) is not None
    return not (is_set(data) or find_shards(data)) and any(not entry.name.startswith(".") for entry in data.iterdir())


class Files(Images):
    def __init__(self, files: Sequence[tuple[str, Fetch]], preprocessing: Preprocessing, on_error: OnError) -> None:
        self._files, self.preprocessing, self.on_error = files, preprocessing, on_error
        self.paths = [path for path, _ in files]

    def fetch(self, row: int, preprocessing: Preprocessing) -> Callable[[], Square]:
        path, fetch = self._files[row]
        content = fetch()

        def decode() -> Square:
            try:
                return preprocessing.read(read_content(content))
            except UnreadableImageError as error:
                error.name = path
                raise

        return decode


class Photos(Files):
    """Some of a `PhotoFolder`'s files, with their labels. Those that cannot be read are left out, if they are few."""

    def __init__(self, photos: "PhotoFolder", name: str, samples: list[Sample], preprocessing: Preprocessing) -> None:
        super().__init__([(str(file), file.fetch) for file, _ in samples], preprocessing, self._leave_out)
        source, self._photos, self._samples, self._unreadable = photos.source, photos, samples, set[str]()
        self.folder, self.name, self.is_benchmark = photos.path, name, source.table.is_published
        self.classes, self.class_names = source.stored_classes, source.class_names
        self.labels = np.array([source.label_of[key] for _, key in samples], np.int32)
        self.subjects = np.array([source.subject_of.get(file, 0) for file, _ in samples], np.uint64)
        self.names, self.paths = [file.name for file, _ in samples], [source.path_of(file) for file, _ in samples]

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        """A hash that changes whenever a file is edited or swapped, or its permissions change."""
        rows = [(path, *_identity(file)) for path, (file, _) in zip(self.paths, self._samples, strict=True)]
        return prepare.digest_of([self.preprocessing.size, self.preprocessing.ranges, rows])

    def fetch(self, row: int, preprocessing: Preprocessing) -> Callable[[], Square]:
        kept, key = self._photos.kept, (self._samples[row].file, preprocessing.size, preprocessing.fit)
        if key in kept:
            return lambda: kept[key]
        decode = super().fetch(row, preprocessing)
        return (lambda: kept.setdefault(key, decode())) if len(kept) < self._photos.room else decode

    def _leave_out(self, error: AlexNetError) -> None:
        assert isinstance(error, UnreadableImageError)
        self._photos.skipped.add(error.name, error.reason)
        self._unreadable.add(error.name)
        if prepare.are_too_many(count := len(self._unreadable), len(self)) or count == len(self):
            raise AlexNetError(
                f"At least {count:,} of the {len(self):,} files in {self.folder} are unreadable, too many to go on. "
                f"{error}"
            )


class PhotoFolder:
    """A source that needs none of `prepare`'s flags."""

    def __init__(self, path: Path, only_to_score: bool = False, on_progress: prepare.Check = lambda: None) -> None:
        """`into_splits` explains `only_to_score`."""
        self.path, self.on_progress, self.skipped = path, on_progress, prepare.SkippedFiles()
        self.kept, self.room = dict[object, Square](), 0  # `keep` makes room
        remove_unused_sets()
        with self._advising():
            self.source = prepare.open_source(path, Flags(), log.info, only_to_score, on_progress)

    @contextmanager
    def _advising(self) -> Iterator[None]:
        try:
            with offering_layouts(self.path, Flags()):
                yield
        except AlexNetError as error:
            if not any(f" --{flag.replace('_', '-')}" in str(error) for flag in Flags._fields):
                raise
            advice = "Such flags are `prepare`'s: run it first, and give its set as --data."
            raise AlexNetError(f"{error} {advice}") from error

    def scaled(self, preprocessing: Preprocessing) -> Preprocessing:
        """Refuses photos of more than 8 bits that do not fit a net's scale. If it has none, it takes theirs."""
        with prepare.checked_progress(self.on_progress) as show_progress:
            found = Packer(preprocessing.size, DEFAULT_THREADS, True, show_progress).find_sample_ranges(self.source)
        ranges = found | preprocessing.ranges
        for kind, (low, high) in found.items():
            black, white = span = ranges[kind]
            is_brighter = is_far_outside((low, high), common_ranges([{kind: span}])[kind])  # both rounded up
            is_darker = NEARLY_BLACK * (high - low) <= white - black or 3 * (black - low) > high - low
            if (is_brighter or is_darker) and not preprocessing.is_given:
                raise AlexNetError(
                    f"The images in {self.path} have values from {low:g} to {high:g}, and the net's range is "
                    f"{black:g} to {white:g}. {range_advice((low, high), span)}"
                )
            log.info("%s", describe_range(kind, span))
        return replace(preprocessing, ranges=ranges)

    @contextmanager
    def prepared(self, preprocessing: Preprocessing, as_guest: bool = False, job: int = 0) -> Iterator[Path]:
        """Yields a temporary set for training, which reads each photo many times. A `job`'s processes share it."""
        prepare.require_size(size := preprocessing.size)
        key = [socket.gethostname(), job or os.urandom(8).hex(), str(self.path.resolve()), size]
        with private_folder(prepare.digest_of(key)[:16]) as out:
            with one_at_a_time(out, self.on_progress), self._advising():
                if not is_set(out):
                    log.info("Preparing %s at %d pixels, for as long as this command runs.", self.path, size)
                    prepare.write_set(self.source, out, preprocessing, log.info, self.on_progress, as_guest)
            yield out

    def keep(self, preprocessing: Preprocessing) -> None:
        """Keeps the squares that are read from now on, since a second pass follows."""
        self.room = KEPT_BYTES // (3 * preprocessing.size**2)

    def listed(self, name: str, preprocessing: Preprocessing) -> Photos:
        """Returns a split as the listing has it. Duplicates may still move some of its photos."""
        return Photos(self, name, self.source.splits[name], preprocessing)

    def settled(self, preprocessing: Preprocessing) -> dict[str, Photos]:
        """Returns the readable photos in the splits that `train` gives them. That takes a look at every one."""
        samples = self.source.samples()
        everything = Photos(self, "", samples, preprocessing)
        self.keep(preprocessing)
        is_read = everything.signatures["is_read"]
        signatures, rows = everything.signatures[is_read], np.flatnonzero(is_read).tolist()
        place_of = {id(samples[row]): place for place, row in enumerate(rows)}
        looks = Looks.of(signatures, everything.labels[rows], [everything.paths[row] for row in rows])
        with self._advising():
            separated = duplicates.separate(self.source, is_read.tolist(), looks, log.info)
        source = separated.source
        for leak in separated.describe_leaks():
            log.warning("%s; `prepare` would list them.", leak)

        splits = {}
        for name, split in source.splits.items():
            if not (split := [sample for sample in split if id(sample) in place_of]):
                raise AlexNetError(f"No {name} image in {self.path} can be read. Repair or remove them.")
            images = splits[name] = Photos(self, name, split, preprocessing)
            images.signatures = signatures[[place_of[id(sample)] for sample in split]]
            images.settled_groups, images.is_benchmark = separated.groups[name], source.is_benchmark
        contents = [(name, images.digests, images.labels) for name, images in splits.items()]
        splits["train"].fingerprint = splits["val"].fingerprint = prepare.fingerprint_of_photos(source, contents)
        return splits


def _identity(file: File) -> tuple[int, ...]:
    listed = file.size, file.modified, file.position
    with suppress(OSError):
        status = Path(str(file) if type(file.store) is Store else file.store.path).stat()
        return *listed, status.st_ino, status.st_ctime_ns
    return listed
