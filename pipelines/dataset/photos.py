"""`--data` on photos: they are read where they are, or for training, prepared into a private temporary copy.

A copy that was kept would outlive the photos, and could not be sure that they are unchanged.
"""

import fcntl
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from alexnet_cupy.console import ShowProgress, progress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.deep_samples import SampleRanges
from alexnet_cupy.files.download import cache_folder
from alexnet_cupy.files.images import Square, UnreadableImageError, read_square
from alexnet_cupy.files.locking import LOCK_NAME
from alexnet_cupy.models.schema import InputSpec
from alexnet_cupy.pipelines.dataset import manifest, shard
from alexnet_cupy.pipelines.dataset.accounting import Ledger, are_too_many
from alexnet_cupy.pipelines.dataset.convert import UNREADABLE, bytes_of, reason_of
from alexnet_cupy.pipelines.dataset.decoding import DEFAULT_THREADS, read_ahead
from alexnet_cupy.pipelines.dataset.packing import digest_of
from alexnet_cupy.pipelines.dataset.prepare import dealt_as, introduce, make_set, require_size
from alexnet_cupy.pipelines.dataset.splitting import Source, into_splits
from alexnet_cupy.pipelines.sources.read import read_source
from alexnet_cupy.pipelines.sources.stores import SUFFIX, Content, File, Store
from alexnet_cupy.pipelines.sources.table import Flags
from alexnet_cupy.pipelines.sources.tree import Listener
from alexnet_cupy.text import short_names

_USERS = ".users"
"""Each process that uses a copy holds this file in it."""

log = logging.getLogger(__name__)

PHOTOS_AT_ONCE = 32


@contextmanager
def private_folder(name: str) -> Iterator[Path]:
    """Processes that give the same name share it, and the last of them removes it."""
    home = cache_folder("copies")
    with ExitStack() as stack:
        stack.callback(remove_unused_copies)
        try:
            home.mkdir(0o700, parents=True, exist_ok=True)
            home.chmod(0o700)
            remove_unused_copies()
            with FileLock(home / LOCK_NAME):
                (home / name).mkdir(0o700, exist_ok=True)
                stack.enter_context(_holding(home / name, fcntl.LOCK_SH))
        except OSError as error:
            raise AlexNetError(
                f"Cannot write to the cache in {home}: {error.strerror}. Set XDG_CACHE_HOME, or run `prepare` yourself."
            ) from error
        yield home / name
    remove_lasting_copies()  # not before: a run that cannot continue on the photos may still need its old one


@contextmanager
def one_at_a_time(folder: Path, show_progress: ShowProgress) -> Iterator[None]:
    lock = FileLock(folder / ".turn")
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.2)
        except Timeout:
            show_progress(0, None, "waiting for another replica to prepare the photos")
    try:
        yield
    finally:
        lock.release()


def remove_unused_copies() -> None:
    """Also those of commands that were killed."""
    if (home := cache_folder("copies")).exists():
        with suppress(OSError), FileLock(home / LOCK_NAME):
            for folder in filter(Path.is_dir, home.iterdir()):
                with suppress(OSError), _holding(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(folder)


def remove_lasting_copies() -> None:
    """Earlier releases kept their copies for good, where anyone could read them."""
    shutil.rmtree(cache_folder("sets"), ignore_errors=True)


@contextmanager
def _holding(folder: Path, kind: int) -> Iterator[None]:
    descriptor = os.open(folder / _USERS, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)


def is_photos(data: Path) -> bool:
    """Whatever else it is, `open_split` opens it or says why not."""
    if not data.is_dir():
        return data.is_file() and SUFFIX.search(data.name) is not None
    is_set = os.path.lexists(data / manifest.FILE_NAME) or any(data.glob(shard.name_pattern("*")))
    return not is_set and any(not entry.name.startswith(".") for entry in data.iterdir())


class PhotoFolder:
    """Any source that needs no flag. `only_to_score` is as in `into_splits`."""

    def __init__(self, path: Path, only_to_score: bool = False, on_progress: Callable[[], None] = lambda: None) -> None:
        """`on_progress` is called often, and may raise to stop the work."""
        self.path, self._on_progress, self._ledger = path, on_progress, Ledger(None)
        remove_unused_copies()
        with self._progress() as show_progress:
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
    def _progress(self) -> Iterator[ShowProgress]:
        def show_or_stop(done: int, total: int | None, status: str) -> None:
            self._on_progress()
            show(done, total, status)

        with progress("Preparing") as show:
            yield show_or_stop

    @contextmanager
    def prepared(
        self, size: int, ranges: SampleRanges | None = None, in_threads: bool = False, job: int | None = None
    ) -> Iterator[Path]:
        """The set that `prepare` would make. The processes of one `job` share it. `ranges` are as in `make_set`."""
        require_size(size)
        name = digest_of([os.uname().nodename, job or os.urandom(8).hex(), str(self.path.resolve()), size])[:16]
        with private_folder(name) as folder:
            with self._progress() as show, one_at_a_time(folder, show):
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
        remove_lasting_copies()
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
