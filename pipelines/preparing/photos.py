"""`--data` on photos: they are read where they lie, or for training, prepared into a private copy."""

import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.deep_samples import SampleRanges
from alexnet_cupy.files.images import Square, UnreadableImageError, read_square
from alexnet_cupy.models.class_lists import short_names
from alexnet_cupy.models.schema import InputSpec
from alexnet_cupy.pipelines.feeds.pillow_feed import DEFAULT_THREADS
from alexnet_cupy.pipelines.feeds.read_ahead import read_ahead
from alexnet_cupy.pipelines.prepared import manifest, shard
from alexnet_cupy.pipelines.preparing import cache
from alexnet_cupy.pipelines.preparing.accounting import Ledger, are_too_many
from alexnet_cupy.pipelines.preparing.convert import UNREADABLE, bytes_of, reason_of
from alexnet_cupy.pipelines.preparing.packing import digest_of
from alexnet_cupy.pipelines.preparing.prepare import dealt_as, introduce, make_set, require_size
from alexnet_cupy.pipelines.preparing.splitting import Source, into_splits
from alexnet_cupy.pipelines.sources.files import SUFFIX, Content, File, Store
from alexnet_cupy.pipelines.sources.read import read_source
from alexnet_cupy.pipelines.sources.table import Flags
from alexnet_cupy.pipelines.sources.tree import Listener
from alexnet_cupy.progress import Progress, ShowProgress

log = logging.getLogger(__name__)

PHOTOS_AT_ONCE = 32


def is_photos(data: Path) -> bool:
    """Whatever else it is, `open_split` opens it or says why not."""
    if not data.is_dir():
        return data.is_file() and SUFFIX.search(data.name) is not None
    is_set = os.path.lexists(data / manifest.FILE_NAME) or any(data.glob(shard.name_pattern("*")))
    return not is_set and any(not entry.name.startswith(".") for entry in data.iterdir())


class PhotoFolder:
    """Any source that needs no flag. `only_to_score` is as in `into_splits`."""

    def __init__(self, path: Path, progress: Progress, only_to_score: bool = False) -> None:
        self.path, self._progress, self._ledger = path, progress, Ledger(None)
        cache.remove_unused_copies()
        with progress() as show_progress:
            listener = Listener(lambda path: show_progress(0, None, path), self._ledger.leave_out)
            try:
                self.source = into_splits(read_source(path, Flags(), only_to_score, listener), Flags(), only_to_score)
            except AlexNetError as error:
                if " --" not in str(error):
                    raise
                advice = "Such flags are `prepare`'s: run it first, and give its set as --data."
                raise AlexNetError(f"{error} {advice}") from error
        introduce(self.source, log.info)

    @contextmanager
    def prepared(
        self, size: int, ranges: SampleRanges | None = None, in_threads: bool = False, job: int | None = None
    ) -> Iterator[Path]:
        """The set that `prepare` would make. The processes of one `job` share it. `ranges` are as in `make_set`."""
        require_size(size)
        name = digest_of([os.uname().nodename, job or os.urandom(8).hex(), str(self.path.resolve()), size])[:16]
        with cache.private_folder(name) as folder:
            with self._progress() as show, cache.one_at_a_time(folder, show):
                if not (folder / manifest.FILE_NAME).exists():
                    self._prepare(folder, size, ranges, in_threads, show)
            yield folder

    def _prepare(self, out: Path, size: int, ranges: SampleRanges | None, in_threads: bool, show: ShowProgress) -> None:
        log.info("Preparing %s at %d pixels, for as long as this command runs.", self.path, size)
        summary = make_set(
            self.source,
            out,
            size,
            self._ledger,
            in_threads=in_threads,
            ranges=ranges,
            show_progress=show,
            announce=log.info,
        )
        for line in (*summary.notes(), f"Prepared {summary.describe_images()}.", summary.describe_classes()):
            log.info("%s", line)

    def split(self, name: str, spec: InputSpec, ranges: SampleRanges, as_in: Path | None = None) -> "Photos":
        """Copies can change which photos are held out. They are known once the photos are prepared, `as_in` a set."""
        cache.remove_lasting_copies()
        source = dealt_as(self.source, manifest.read_manifest(as_in)) if as_in else self.source
        return Photos(self.path, source, name, spec, ranges)


class Photos:
    """Like a prepared `Split`, but each image is decoded from its photo, exactly as `predict` does it."""

    def __init__(self, folder: Path, source: Source, split: str, spec: InputSpec, ranges: SampleRanges) -> None:
        self.folder, self.size, self.resize, self.sample_ranges = folder, spec.size, spec.resize, ranges
        self.classes, self.class_names = source.stored_classes, source.class_names
        self.short_names = short_names(self.classes, self.class_names)
        label_of = {key: label for label, key in enumerate(source.classes)}
        self.labels = np.array([label_of[sample.key] for sample in source.splits[split]], np.int32)
        self._files = [sample.file for sample in source.splits[split]]
        self.names, self.paths = [file.name for file in self._files], list(map(source.path_of, self._files))
        self._ledger = Ledger(None)

    def __len__(self) -> int:
        return len(self._files)

    @cached_property
    def fingerprint(self) -> str:
        """Any edit, swap or change of permission moves a file's inode or its time of change."""
        rows = [(path, *_identity(file)) for path, file in zip(self.paths, self._files, strict=True)]
        return digest_of([self.size, self.sample_ranges, rows])

    def image(self, row: int) -> NDArray[np.uint8]:
        if isinstance(square := self._decode(self._files[row].fetch()), str):
            raise UnreadableImageError(str(self._files[row]), square)
        return np.asarray(square.image)

    def each(self, rows: Sequence[int]) -> Iterator[tuple[int, NDArray[np.uint8], int]]:
        """The row, the square and the digest of each that can be read."""
        unreadable = 0
        with (
            ThreadPoolExecutor(DEFAULT_THREADS, "alexnet-decode") as threads,
            closing(read_ahead(self._runs(rows, threads))) as runs,
        ):
            for row, square in zip(rows, (square for run in runs for square in run), strict=True):
                if not isinstance(square, str):
                    yield row, np.asarray(square.image), square.digest
                    continue
                self._ledger.leave_out(str(self._files[row]), square)
                if are_too_many(unreadable := unreadable + 1, len(self)) or unreadable == len(self):
                    raise AlexNetError(
                        f"At least {unreadable:,} of the {len(self):,} files in {self.folder} are unreadable, too many "
                        "to go on. Repair or remove them: `prepare` lists them all."
                    )
        if unreadable:
            log.info("Skipped %s unreadable file(s).", f"{unreadable:,}")

    def _runs(self, rows: Sequence[int], threads: ThreadPoolExecutor) -> Iterator[list[Square | str]]:
        """The files are fetched in order, which a compressed archive needs."""
        for first in range(0, len(rows), PHOTOS_AT_ONCE):
            contents = (self._files[row].fetch() for row in rows[first : first + PHOTOS_AT_ONCE])
            yield list(threads.map(self._decode, contents))

    def _decode(self, content: Content) -> Square | str:
        """Or the reason why not."""
        try:
            return read_square(bytes_of(content), self.size, self.sample_ranges, self.resize == "squash")
        except UNREADABLE as error:
            return reason_of(error)


def _identity(file: File) -> tuple[int, ...]:
    own = file.size, file.modified, file.position
    with suppress(OSError):
        status = Path(str(file) if type(file.store) is Store else file.store.path).stat()
        return *own, status.st_ino, status.st_ctime_ns
    return own
