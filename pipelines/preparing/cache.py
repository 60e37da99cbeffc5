"""What `--data` names: a prepared set, or photos that are prepared once into the user's cache.

The cache has a folder for each source and size. In it, a set is named after the source's listing, so changed photos
get a new one, and a command that is reading the old one keeps it.
"""

import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.deep_samples import SampleRanges
from alexnet_cupy.files.locking import LOCK_NAME
from alexnet_cupy.files.user_cache import cache_folder
from alexnet_cupy.pipelines.prepared import manifest, shard
from alexnet_cupy.pipelines.prepared.split import open_split, split_names
from alexnet_cupy.pipelines.preparing.accounting import Ledger
from alexnet_cupy.pipelines.preparing.packing import cut_into_parts, digest_of
from alexnet_cupy.pipelines.preparing.prepare import introduce, make_set, require_size
from alexnet_cupy.pipelines.preparing.splitting import Source, into_splits
from alexnet_cupy.pipelines.sources.files import SUFFIX
from alexnet_cupy.pipelines.sources.read import read_source
from alexnet_cupy.pipelines.sources.table import Flags
from alexnet_cupy.pipelines.sources.tree import Listener
from alexnet_cupy.progress import Progress, ShowProgress

log = logging.getLogger(__name__)


def is_photos(data: Path) -> bool:
    """Whatever else it is, `open_split` opens it or says why not."""
    if not data.is_dir():
        return data.is_file() and SUFFIX.search(data.name) is not None
    is_set = os.path.lexists(data / manifest.FILE_NAME) or any(data.glob(shard.name_pattern("*")))
    return not is_set and any(not entry.name.startswith(".") for entry in data.iterdir())


@contextmanager
def as_prepared(
    data: Path,
    size: int,
    progress: Progress,
    only_to_score: bool = False,
    in_threads: bool = False,
    ranges: SampleRanges | None = None,
) -> Iterator[Path]:
    """The folder of the prepared set. `only_to_score` is as in `into_splits`, and `ranges` as in `make_set`."""
    if not is_photos(data):
        own = manifest.read_manifest(data).sample_ranges if ranges else {}
        if ranges and any(own[kind] != ranges[kind] for kind in own.keys() & ranges.keys()):
            raise AlexNetError(
                f"The images of more than 8 bits in {data} were scaled otherwise than those that the net learnt from. "
                "Give --data the photos themselves."
            )
        yield data
        return
    require_size(size)
    with ExitStack() as while_in_use:
        with progress() as show_progress:
            ledger = Ledger()
            listener = Listener(lambda path: show_progress(0, None, path), ledger.leave_out)
            source = _read(data, only_to_score, listener)
            out = _home(data, size, "val" not in source.splits, ranges) / _name(source, size)
            with _one_at_a_time(out.parent, data, show_progress):
                if not _opens(out):
                    log.info("Preparing %s at %d pixels, once, in %s.", data, size, out)
                    introduce(source, log.info)
                    summary = make_set(
                        source,
                        out,
                        size,
                        ledger,
                        in_threads=in_threads,
                        ranges=ranges,
                        show_progress=show_progress,
                        announce=log.info,
                    )
                    for line in (
                        *summary.notes(out),
                        f"Prepared {summary.describe_images()}.",
                        summary.describe_classes(),
                    ):
                        log.info("%s", line)
                while_in_use.enter_context(_holding(out, fcntl.LOCK_SH))
                _remove_stale_sets(out)
        yield out


def was_trained_on(data: Path, size: int, fingerprint: str) -> bool:
    """Whether the cache's training set of these photos has this fingerprint."""
    with suppress(AlexNetError):
        indexes = _home(data, size, is_whole=False).glob(f"*/{manifest.FILE_NAME}")
        return any(manifest.read_manifest(index.parent).fingerprint == fingerprint for index in indexes)
    return False


def _read(data: Path, only_to_score: bool, listener: Listener) -> Source:
    try:
        return into_splits(read_source(data, Flags(), only_to_score, listener), Flags(), only_to_score)
    except AlexNetError as error:
        if " --" not in str(error):
            raise
        raise AlexNetError(f"{error} Such flags are `prepare`'s: run it first, and give its set as --data.") from error


def _home(data: Path, size: int, is_whole: bool, ranges: SampleRanges | None = None) -> Path:
    return cache_folder("sets") / digest_of([str(data.resolve()), size, is_whole, ranges or {}])[:16]


def _name(source: Source, size: int) -> str:
    parts = cut_into_parts(source, Path(), size)
    listing = [(part.made_from, digest_of(part.paths())) for part in parts]
    return digest_of([source.classes, source.class_names, listing])[:16]


@contextmanager
def _one_at_a_time(home: Path, data: Path, show_progress: ShowProgress) -> Iterator[None]:
    lock = FileLock(home / LOCK_NAME)
    try:
        home.mkdir(parents=True, exist_ok=True)
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.2)
            except Timeout:
                show_progress(0, None, f"waiting for another command to prepare {data}")
    except OSError as error:
        raise AlexNetError(
            f"Cannot write to the cache in {home}: {error.strerror}. Set XDG_CACHE_HOME, or run `prepare` yourself."
        ) from error
    try:
        yield
    finally:
        lock.release()


def _opens(out: Path) -> bool:
    """An unfinished set is kept, to be continued. A damaged one is removed."""
    if not (out / manifest.FILE_NAME).exists():
        return False
    try:
        return all(open_split(out, name) for name in split_names(out))
    except AlexNetError:
        shutil.rmtree(out)
        return False


@contextmanager
def _holding(folder: Path, kind: int) -> Iterator[None]:
    descriptor = os.open(folder / ".readers", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)


def _remove_stale_sets(current: Path) -> None:
    for folder in current.parent.iterdir():
        if folder.is_dir() and folder != current:
            with suppress(OSError), _holding(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(folder)
