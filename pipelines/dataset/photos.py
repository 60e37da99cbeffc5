"""Lets `--data` be photos. They are read in place, or, for training, prepared into a private temporary set.

A set that was kept would outlive the photos, and could not be sure that they are unchanged.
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

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.deep_samples import SampleRanges
from alexnet_cupy.files.download import cache_folder
from alexnet_cupy.files.images import Square, UnreadableImageError
from alexnet_cupy.files.locking import LOCK_NAME
from alexnet_cupy.models.schema import InputSpec
from alexnet_cupy.pipelines.dataset import prepare
from alexnet_cupy.pipelines.dataset.decoding import DEFAULT_THREADS, read_ahead
from alexnet_cupy.pipelines.dataset.manifest import INDEX_NAME, find_shards, read_manifest
from alexnet_cupy.pipelines.dataset.packing import read_photo
from alexnet_cupy.pipelines.dataset.splitting import Source
from alexnet_cupy.pipelines.sources.stores import SUFFIX, Content, File, Store
from alexnet_cupy.pipelines.sources.table import Flags
from alexnet_cupy.text import short_names

log = logging.getLogger(__name__)

PHOTOS_AT_ONCE = 32


def is_photos(data: Path) -> bool:
    """Returns whether `data` is a folder or an archive of photos. `open_split` opens or refuses anything else."""
    if not data.is_dir():
        return data.is_file() and SUFFIX.search(data.name) is not None
    is_set = os.path.lexists(data / INDEX_NAME) or find_shards(data)
    return not is_set and any(not entry.name.startswith(".") for entry in data.iterdir())


class PhotoFolder:
    """A source that needs none of `prepare`'s flags."""

    def __init__(self, path: Path, only_to_score: bool = False, on_progress: Callable[[], None] = lambda: None) -> None:
        """`into_splits` explains `only_to_score`. `on_progress` is called often, and may raise to stop the work."""
        self.path, self._on_progress = path, on_progress
        _remove_unused_sets()
        try:
            self.source = prepare.open_source(path, Flags(), log.info, only_to_score, on_progress)
        except AlexNetError as error:
            if " --" not in str(error):
                raise
            advice = "Such flags are `prepare`'s: run it first, and give its set as --data."
            raise AlexNetError(f"{error} {advice}") from error

    @contextmanager
    def prepared(
        self, size: int, ranges: SampleRanges | None = None, in_threads: bool = False, job: int | None = None
    ) -> Iterator[Path]:
        """Yields a temporary set, as `prepare` would make it but for a net's `ranges`. A `job`'s processes share it."""
        prepare.require_size(size)
        key = [os.uname().nodename, job or os.urandom(8).hex(), str(self.path.resolve()), size]
        with _private_folder(prepare.digest_of(key)[:16]) as folder:
            with _one_at_a_time(folder, self._on_progress):
                if not (folder / INDEX_NAME).exists():
                    log.info("Preparing %s at %d pixels, for as long as this command runs.", self.path, size)
                    prepare.write_set(
                        self.source,
                        folder,
                        size,
                        log.info,
                        in_threads=in_threads,
                        net_ranges=ranges,
                        is_temporary=True,
                        on_progress=self._on_progress,
                    )
            yield folder

    def split(self, name: str, spec: InputSpec, ranges: SampleRanges, as_in: Path | None = None) -> "Photos":
        """Returns a split's photos. Duplicates can change the splits, so `as_in` may name a prepared set to follow."""
        _remove_sets_of_earlier_releases()
        source = prepare.split_as(self.source, read_manifest(as_in)) if as_in else self.source
        return Photos(self.path, source, name, spec, ranges)


class Photos:
    """Like a prepared `Split`, but each image is decoded from its photo, exactly as `predict` does it."""

    def __init__(self, folder: Path, source: Source, split: str, spec: InputSpec, ranges: SampleRanges) -> None:
        self.folder, self.size, self.sample_ranges = folder, spec.size, ranges
        self.resize: str = spec.resize
        self.classes, self.class_names = source.stored_classes, source.class_names
        self.short_names = short_names(self.classes, self.class_names)
        self.labels = np.array([source.label_of[sample.key] for sample in source.splits[split]], np.int32)
        self._files = [sample.file for sample in source.splits[split]]
        self.names, self.paths = [file.name for file in self._files], list(map(source.path_of, self._files))
        self._skipped = prepare.SkippedFiles()

    def __len__(self) -> int:
        return len(self._files)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes whenever a file is edited or swapped, or its permissions change."""
        rows = [(path, *_identity(file)) for path, file in zip(self.paths, self._files, strict=True)]
        return prepare.digest_of([self.size, self.sample_ranges, rows])

    def image(self, row: int) -> NDArray[np.uint8]:
        if isinstance(square := self._decode(self._files[row].fetch()), str):
            raise UnreadableImageError(str(self._files[row]), square)
        return np.asarray(square.image)

    def each(self, rows: Sequence[int]) -> Iterator[tuple[int, NDArray[np.uint8], int]]:
        """Yields the row, the square and the digest of each photo that can be read."""
        unreadable = 0
        with (
            ThreadPoolExecutor(DEFAULT_THREADS, "alexnet-decode") as threads,
            closing(read_ahead(self._runs(rows, threads))) as runs,
        ):
            for row, square in zip(rows, (square for run in runs for square in run), strict=True):
                if not isinstance(square, str):
                    yield row, np.asarray(square.image), square.digest
                    continue
                self._skipped.add(str(self._files[row]), square)
                unreadable += 1
                if prepare.are_too_many(unreadable, len(self)) or unreadable == len(self):
                    raise AlexNetError(
                        f"At least {unreadable:,} of the {len(self):,} files in {self.folder} are unreadable, too many "
                        "to go on. Repair or remove them: `prepare` lists them all."
                    )
        if unreadable:
            log.info("Skipped %s unreadable file(s).", f"{unreadable:,}")

    def _runs(self, rows: Sequence[int], threads: ThreadPoolExecutor) -> Iterator[list[Square | str]]:
        """Decodes the files on threads, but fetches them in order, which a compressed archive needs."""
        for first in range(0, len(rows), PHOTOS_AT_ONCE):
            contents = (self._files[row].fetch() for row in rows[first : first + PHOTOS_AT_ONCE])
            yield list(threads.map(self._decode, contents))

    def _decode(self, content: Content) -> Square | str:
        return read_photo(content, self.size, self.sample_ranges, self.resize == "squash")


def _identity(file: File) -> tuple[int, ...]:
    listed = file.size, file.modified, file.position
    with suppress(OSError):
        status = Path(str(file) if type(file.store) is Store else file.store.path).stat()
        return *listed, status.st_ino, status.st_ctime_ns
    return listed


@contextmanager
def _private_folder(name: str) -> Iterator[Path]:
    """Yields a folder in the cache. Processes that give the same name share it, and the last of them removes it."""
    home = cache_folder("copies")
    with ExitStack() as stack:
        stack.callback(_remove_unused_sets)
        try:
            home.mkdir(0o700, parents=True, exist_ok=True)
            home.chmod(0o700)
            _remove_unused_sets()
            with FileLock(home / LOCK_NAME):
                (home / name).mkdir(0o700, exist_ok=True)
                stack.enter_context(_users_lock(home / name, fcntl.LOCK_SH))
        except OSError as error:
            raise AlexNetError(
                f"Cannot write to the cache in {home}: {error.strerror}. Set XDG_CACHE_HOME, or run `prepare` yourself."
            ) from error
        yield home / name
    _remove_sets_of_earlier_releases()  # not before: a run that cannot continue on the photos may still need its set


@contextmanager
def _one_at_a_time(folder: Path, on_progress: Callable[[], None]) -> Iterator[None]:
    lock = FileLock(folder / ".turn")
    with prepare.checked_progress(on_progress) as show_progress:
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.2)
            except Timeout:
                show_progress(0, None, "waiting for another replica to prepare the photos")
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _users_lock(folder: Path, kind: int) -> Iterator[None]:
    """Each process that uses a temporary set holds this lock shared. Removing the set needs it exclusively."""
    with (folder / ".users").open("a+b") as stream:
        fcntl.flock(stream, kind)
        yield


def _remove_unused_sets() -> None:
    """Removes the temporary sets that no process uses, including those of commands that were killed."""
    if (home := cache_folder("copies")).exists():
        with suppress(OSError), FileLock(home / LOCK_NAME):
            for folder in filter(Path.is_dir, home.iterdir()):
                with suppress(OSError), _users_lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(folder)


def _remove_sets_of_earlier_releases() -> None:
    """Earlier releases kept their sets for good, where anyone could read them."""
    shutil.rmtree(cache_folder("sets"), ignore_errors=True)
