"""Lists a source as a tree of folders, in which an archive is one more folder. Nothing is unpacked."""

import errno
import os
import re
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from pathlib import Path
from stat import S_ISDIR, S_ISLNK, S_ISREG
from typing import NamedTuple

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.images import looks_like_image
from alexnet_cupy.pipelines.sources.stores import SUFFIX, File, Store, can_open, open_store

# A file with one of these is meant to be a photo, so it is reported if it cannot be read.
IMAGE_EXTENSIONS = re.compile(r"jpe?g|jpe|jfif|png|webp|gif|bmp|tiff?|avif|p[bgnp]m|jp2|hei[cf]|jxl")
_OTHER_EXTENSIONS = re.compile(r"txt|[ct]sv|xml|jsonl?|cls|md|db|ini|mat|h5|parquet|tar|t?gz|bz2|xz|zip")
_HIDDEN = re.compile(r"\..*|__MACOSX|@eaDir|\$RECYCLE\.BIN|System Volume Information|lost\+found", re.DOTALL)
_MAX_DEPTH = 64  # an archive's deeper members count as lying at this depth
# These errors concern only one entry. Any other may mean a failing disk, and stops the listing.
_ENTRY_ERRORS = (errno.ELOOP, errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EPERM, errno.ENAMETOOLONG)


class ScanCallbacks(NamedTuple):
    on_listing: Callable[[str], None] = lambda path: None
    on_fault: Callable[[str, str], None] = lambda path, reason: None
    """Called when an entry that may have held photos is left out."""


class Listing(NamedTuple):
    folders: dict[str, "Folder"]
    files: list[File]


class Folder:
    """A folder or an archive. It is listed on first use, without its hidden files and folders."""

    def __init__(self, path: str, list_contents: Callable[[], Listing], is_archive: bool = False) -> None:
        self.path, self.is_archive = path, is_archive
        self.name = SUFFIX.sub("", Path(path).name) if is_archive else Path(path).name
        self._list_contents = list_contents

    def __str__(self) -> str:
        return self.path

    @cached_property
    def _listing(self) -> Listing:
        return self._list_contents()

    @property
    def files(self) -> list[File]:
        return self._listing.files

    @cached_property
    def folders(self) -> list["Folder"]:
        by_name: dict[str, Folder] = {}
        for _, folder in sorted(self._listing.folders.items()):  # "x" comes before "x.tar"
            # Of an archive and its unpacked folder, the folder wins, because it may have been edited since.
            # ImageNet's archives win, because unpacking them may have stopped half-way.
            if folder.name not in by_name or re.match(r"ILSVRC|n\d{8}$", folder.name):
                by_name[folder.name] = folder
        return list(by_name.values())

    def folder(self, pattern: str) -> "Folder | None":
        """Returns the first subfolder whose whole name matches, in any letter case."""
        return next((f for f in self.folders if re.fullmatch(pattern, f.name, re.IGNORECASE)), None)

    def files_named(self, pattern: str) -> list[File]:
        matches = re.compile(pattern, re.IGNORECASE).fullmatch
        return sorted((file for file in self.files if matches(file.name)), key=str)

    @cached_property
    def images(self) -> list[File]:
        return [file for file in self.files if _is_image(file)]

    @cached_property
    def is_ours(self) -> bool:
        """True of a run folder or a prepared set."""
        return any(file.name in ("last.h5", "best.h5", "index.h5", "train-00000.h5") for file in self.files)

    def walk(self, may_open: Callable[["Folder"], bool] = lambda archive: False) -> Iterator["Folder"]:
        """Yields this folder and its subfolders at any depth. By default it enters no further archive."""
        stack = [self]  # no recursion: folders may lie deeper than Python's stack
        while stack:
            yield (folder := stack.pop())
            stack += [inner for inner in reversed(folder.folders) if not inner.is_archive or may_open(inner)]

    def all_images(self) -> Iterator[File]:
        return (image for folder in self.walk() for image in folder.images)

    def without(self, folders: Collection["Folder"]) -> "Folder":
        rest = {folder.name: folder for folder in self.folders if folder not in folders}
        return Folder(self.path, lambda: Listing(rest, self.files), self.is_archive)

    def forget(self) -> None:
        """Frees the listing's memory."""
        for name in ("_listing", "folders", "images"):
            vars(self).pop(name, None)


def open_folder(path: Path, callbacks: ScanCallbacks | None = None) -> Folder:
    """Returns the folder or archive at `path`."""
    callbacks = callbacks or ScanCallbacks()
    if path.is_dir():
        return Folder(path.as_posix(), partial(_list_directory, path, callbacks, is_root=True))
    if not path.exists():
        raise AlexNetError(f"There is no folder {path}. Check the path.")
    if not SUFFIX.search(path.name):
        raise AlexNetError(f"{path} is not a folder, a tar or a zip. Give the folder that holds the images.")
    return Folder(path.as_posix(), partial(_list_archive, file_at(path), callbacks), is_archive=True)


def file_at(path: Path) -> File:
    if not path.is_file():
        raise AlexNetError(f"There is no file {path}. Check the path.")
    status, folder = path.stat(), path.parent.as_posix()
    return File(Store(folder), folder, path.name, status.st_size, status.st_mtime_ns)


def _is_image(file: File) -> bool:
    if IMAGE_EXTENSIONS.fullmatch(file.extension):
        return True
    try:
        return not _OTHER_EXTENSIONS.fullmatch(file.extension) and looks_like_image(file.start())
    except AlexNetError:
        return False


def _add_file(listing: Listing, file: File, callbacks: ScanCallbacks) -> None:
    if can_open(file):
        listing.folders[file.name] = Folder(str(file), partial(_list_archive, file, callbacks), is_archive=True)
    else:
        listing.files.append(file)


def _list_directory(path: Path, callbacks: ScanCallbacks, is_root: bool = False) -> Listing:
    callbacks.on_listing(str(path))
    listing, store = Listing({}, []), Store(path.as_posix())
    try:
        with os.scandir(path) as entries:
            for entry in entries:
                try:
                    _add_entry(listing, entry, store, callbacks)
                except OSError as error:
                    _leave_out(f"{store.path}/{entry.name}", error, callbacks)
    except OSError as error:
        _leave_out(store.path, error, None if is_root else callbacks)
    return listing


def _add_entry(listing: Listing, entry: os.DirEntry[str], store: Store, callbacks: ScanCallbacks) -> None:
    if _HIDDEN.fullmatch(entry.name):
        return
    try:
        status = entry.stat()
    except OSError:
        extension = entry.name.rpartition(".")[2].lower()
        if not (IMAGE_EXTENSIONS.fullmatch(extension) or _OTHER_EXTENSIONS.fullmatch(extension)):
            raise
        status = entry.stat(follow_symlinks=False)  # a broken link that is named as a file is reported when read
    if S_ISDIR(status.st_mode):
        inner = Path(entry.path)
        is_junction = bool(getattr(entry.stat(follow_symlinks=False), "st_reparse_tag", None))  # Windows's other link
        above = inner.parents if entry.is_symlink() or is_junction else ()
        if not any(parent.resolve().is_relative_to(inner.resolve()) for parent in above):  # or it leads in a circle
            listing.folders[entry.name] = Folder(inner.as_posix(), partial(_list_directory, inner, callbacks))
    elif S_ISREG(status.st_mode) or S_ISLNK(status.st_mode):
        _add_file(listing, File(store, store.path, entry.name, status.st_size, status.st_mtime_ns), callbacks)


def _leave_out(path: str, error: OSError, callbacks: ScanCallbacks | None) -> None:
    if not callbacks or error.errno not in _ENTRY_ERRORS:
        raise AlexNetError(f"Cannot list {path}: {error.strerror}. Check the folder.") from error
    callbacks.on_fault(path, os.strerror(error.errno))


def _list_archive(archive: File, callbacks: ScanCallbacks) -> Listing:
    callbacks.on_listing(str(archive))
    listings: dict[tuple[str, ...], tuple[str, Listing]] = {(): (str(archive), Listing({}, []))}
    store = open_store(archive)
    for member, size, position in store.members():
        parts = tuple(part for part in member.split("/") if part not in ("", ".", ".."))
        if parts and not any(map(_HIDDEN.fullmatch, parts)):
            path, listing = _listing_at(parts[:-1][:_MAX_DEPTH], listings)
            _add_file(listing, File(store, path, parts[-1], size, archive.modified, position), callbacks)
    return listings[()][1]


def _listing_at(parts: tuple[str, ...], listings: dict[tuple[str, ...], tuple[str, Listing]]) -> tuple[str, Listing]:
    """As an inner function it would refer to itself, and so keep the archive open until garbage is collected."""
    if parts not in listings:
        parent_path, parent = _listing_at(parts[:-1], listings)
        path, listing = listings[parts] = f"{parent_path}/{parts[-1]}", Listing({}, [])
        parent.folders[parts[-1]] = Folder(path, lambda: listing)
    return listings[parts]
