"""The source as a tree of folders, in which an archive is one more folder. Nothing is ever unpacked."""

import os
import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.images import looks_like_image
from alexnet_cupy.pipelines.sources import archives
from alexnet_cupy.pipelines.sources.files import File, Store

# A file with one of these is meant to be a photo, so it is reported if it cannot be read.
_IMAGE_EXTENSIONS = re.compile(r"jpe?g|jpe|jfif|png|webp|gif|bmp|tiff?|avif|p[bgnp]m|jp2|hei[cf]|jxl")
_OTHER_EXTENSIONS = re.compile(r"txt|[ct]sv|xml|json|cls|md|db|ini|mat|h5|parquet|tar|t?gz|bz2|xz|zip")

OnListing = Callable[[str], None]


class _Listing(NamedTuple):
    folders: dict[str, "Folder"]
    files: list[File]


class Folder:
    """Listed on first use, without hidden files and folders."""

    def __init__(self, path: str, list_contents: Callable[[], _Listing], is_archive: bool = False) -> None:
        self.path, self.is_archive = path, is_archive
        self.name = archives.SUFFIX.sub("", Path(path).name) if is_archive else Path(path).name
        self._list_contents = list_contents

    def __str__(self) -> str:
        return self.path

    @cached_property
    def _listing(self) -> _Listing:
        return self._list_contents()

    @property
    def files(self) -> list[File]:
        return self._listing.files

    @cached_property
    def folders(self) -> list["Folder"]:
        by_name: dict[str, Folder] = {}
        for _, folder in sorted(self._listing.folders.items()):  # "x" comes before "x.tar"
            # Where there are both: unpacking ImageNet may have stopped half-way, so its archives win,
            # but any other folder may have been edited since.
            if folder.name not in by_name or re.match(r"ILSVRC|n\d{8}$", folder.name):
                by_name[folder.name] = folder
        return list(by_name.values())

    def folder(self, pattern: str) -> "Folder | None":
        """The first subfolder whose whole name matches, in any letter case."""
        return next((f for f in self.folders if re.fullmatch(pattern, f.name, re.IGNORECASE)), None)

    def files_named(self, pattern: str) -> list[File]:
        matches = re.compile(pattern, re.IGNORECASE).fullmatch
        return sorted((file for file in self.files if matches(file.name)), key=str)

    def images(self) -> list[File]:
        return [file for file in self.files if _is_image(file)]

    def all_images(self) -> Iterator[File]:
        """The images at any depth, apart from those in further archives."""
        yield from self.images()
        for folder in self.folders:
            if not folder.is_archive:
                yield from folder.all_images()

    def forget(self) -> None:
        """Free the listing's memory."""
        vars(self).pop("_listing", None)
        vars(self).pop("folders", None)


def open_folder(path: Path, on_listing: OnListing = lambda path: None) -> Folder:
    """The folder or archive at `path`."""
    if path.is_dir():
        return Folder(str(path), partial(_list_directory, path, on_listing))
    if not path.exists():
        raise AlexNetError(f"There is no folder {path}. Check the path.")
    if not archives.SUFFIX.search(path.name):
        raise AlexNetError(f"{path} is not a folder, a tar or a zip. Give the folder that holds the images.")
    return _archive_folder(file_at(path), on_listing)


def file_at(path: Path) -> File:
    if not path.is_file():
        raise AlexNetError(f"There is no file {path}. Check the path.")
    status = path.stat()
    return File(Store(str(path.parent)), str(path.parent), path.name, status.st_size, status.st_mtime_ns)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")


def _is_image(file: File) -> bool:
    extension = file.extension
    if _IMAGE_EXTENSIONS.fullmatch(extension):
        return True
    try:
        return not _OTHER_EXTENSIONS.fullmatch(extension) and looks_like_image(file.start())
    except AlexNetError:
        return False


def _archive_folder(file: File, on_listing: OnListing) -> Folder:
    return Folder(str(file), partial(_list_archive, file, on_listing), is_archive=True)


def _add_file(listing: _Listing, file: File, on_listing: OnListing) -> None:
    if archives.can_open(file):
        listing.folders[file.name] = _archive_folder(file, on_listing)
    else:
        listing.files.append(file)


def _list_directory(path: Path, on_listing: OnListing) -> _Listing:
    on_listing(str(path))
    listing, store = _Listing({}, []), Store(str(path))
    try:
        with os.scandir(path) as entries:
            for entry in entries:
                if _is_hidden(entry.name):
                    continue
                if entry.is_dir():
                    inner = path / entry.name
                    if not (entry.is_symlink() and _leads_back(inner)):
                        listing.folders[entry.name] = open_folder(inner, on_listing)
                elif entry.is_file() or not Path(entry).exists():  # a broken link is reported when read
                    status = entry.stat(follow_symlinks=entry.is_file())
                    file = File(store, store.path, entry.name, status.st_size, status.st_mtime_ns)
                    _add_file(listing, file, on_listing)
    except OSError as error:
        raise AlexNetError(f"Cannot list {path}: {error.strerror}. Check the folder.") from error
    return listing


def _leads_back(link: Path) -> bool:
    target = link.resolve()
    return any(parent.resolve().is_relative_to(target) for parent in link.parents)


def _list_archive(archive: File, on_listing: OnListing) -> _Listing:
    on_listing(str(archive))
    listings: dict[tuple[str, ...], tuple[str, _Listing]] = {(): (str(archive), _Listing({}, []))}

    def listing_at(parts: tuple[str, ...]) -> tuple[str, _Listing]:
        if parts not in listings:
            parent_path, parent = listing_at(parts[:-1])
            path, listing = listings[parts] = f"{parent_path}{os.sep}{parts[-1]}", _Listing({}, [])
            parent.folders[parts[-1]] = Folder(path, lambda: listing)
        return listings[parts]

    store = archives.open_store(archive)
    for member in store.members():
        parts = tuple(part for part in member.path.split("/") if part not in ("", ".", ".."))
        if 0 < len(parts) <= archives.MAX_DEPTH and not any(map(_is_hidden, parts)):
            path, listing = listing_at(parts[:-1])
            file = File(store, path, parts[-1], member.size, archive.modified, member.position)
            _add_file(listing, file, on_listing)
    return listings[()][1]
