"""Reads a prepared set: a split, and the shards that hold its images."""

import hashlib
import io
import os
import struct
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files import hdf5
from alexnet_cupy.files.images import Digests, Spectra
from alexnet_cupy.files.preprocessing import Preprocessing, Square
from alexnet_cupy.pipelines.dataset.images import Images
from alexnet_cupy.pipelines.dataset.manifest import read_manifest, shard_path
from alexnet_cupy.pipelines.dataset.records import RecordFile, RecordReader, Records, position_in_file
from alexnet_cupy.pipelines.dataset.similarity import SIDE, SIGNATURE, Signatures, Thumbnails, thumbnail
from alexnet_cupy.pipelines.dataset.spectra import spectra_of

SHARD_KIND = "prepared shard"
_REMEDY = "Copy it again, or delete it and run the same `alexnet-cupy prepare` again."

Corners = NDArray[np.int32] | None


def open_split(folder: str | os.PathLike[str], split: str) -> "Split":
    """Opens one split ("train", "val" or "test") of the set that `alexnet-cupy prepare` wrote to `folder`."""
    return Split(Path(folder), split)


def split_names(folder: str | os.PathLike[str]) -> list[str]:
    return list(read_manifest(Path(folder)).shards)


class Split(Images):
    """Labelled square images. The public part is `len()`, `classes`, `names`, `labels` and `image`."""

    def __init__(self, folder: Path, split: str) -> None:
        manifest = read_manifest(folder)
        if split not in manifest.shards:
            raise AlexNetError(f"{folder} has no split '{split}'. Choose from: {', '.join(manifest.shards)}.")
        self.folder, self.classes, self.class_names = folder, manifest.classes, manifest.class_names
        self.mean, self.eigenvalues, self.eigenvectors = manifest.mean, manifest.eigenvalues, manifest.eigenvectors
        self.name, self.size = split, len(manifest.mean)
        self.fingerprint, self.sample_ranges = manifest.fingerprint, manifest.sample_ranges
        self.preprocessing = Preprocessing(self.size)

        self.shards = [
            _open_listed_shard(shard_path(folder.absolute(), split, number), digest, len(self.classes))
            for number, digest in enumerate(manifest.shards[split])
        ]
        if not any(map(len, self.shards)):
            raise AlexNetError(f"The split '{split}' of {folder} has no images. Prepare the set again.")
        self.labels: NDArray[np.int32] = np.concatenate([shard.labels for shard in self.shards], dtype=np.int32)
        self.is_benchmark, self.settled_groups = manifest.is_benchmark, manifest.groups.get(split)
        if self.settled_groups is not None and len(self.settled_groups) != len(self):
            raise hdf5.DamagedFileError(f"The index of {folder} does not fit its shards. {_REMEDY}")
        if self.settled_groups is not None and split != "train" and not self.is_benchmark:
            self.has_relative_in_training = np.isin(self.settled_groups, manifest.groups.get("train", []))
        self._reader = RecordReader(self.shards, partial(_find_wrong_header, self.size))

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def names(self) -> list[str]:  # type: ignore[override]
        """The images' file names in the source. They are read on first use, since training never needs them."""
        return [name for shard in self.shards for name in shard.names()]

    @cached_property
    def paths(self) -> list[str]:  # type: ignore[override]
        """The images' paths within the source, or their names if the set stores no paths."""
        return [path for shard in self.shards for path in shard.names("paths")]

    @cached_property
    def subjects(self) -> NDArray[np.uint64]:  # type: ignore[override]
        return np.concatenate([shard.column("subjects") for shard in self.shards])

    @cached_property
    def digests(self) -> Digests:
        """The hash of each image's original photo, or 0 where it is not known."""
        return np.concatenate([shard.column("digests") for shard in self.shards])

    @cached_property
    def signatures(self) -> Signatures:
        signatures = np.ones(len(self), SIGNATURE)
        signatures["digest"], signatures["thumbnail"] = self.digests, np.concatenate(list(self._thumbnails()))
        signatures["checksum"] = np.concatenate([shard.crc32 for shard in self.shards])
        return signatures

    def spectra(self) -> Spectra:
        return np.concatenate(list(map(spectra_of, self._thumbnails())))

    def _thumbnails(self) -> Iterator[Thumbnails]:
        """Yields a shard's at a time. Some older shards hold none, and are decoded."""
        as_stored, end = copy(self), 0
        as_stored.preprocessing = Preprocessing(self.size)
        for shard in self.shards:
            rows = range(end, end + len(shard))
            end = rows.stop
            if shard.has("resume/thumbnails"):
                yield shard.thumbnails()
            elif rows:
                yield np.array([thumbnail(square.pixels) for _, square in as_stored.each(rows, "Looking at the set")])

    def colours(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        return self.eigenvalues, self.eigenvectors

    def as_seen_with(self, preprocessing: Preprocessing, may_stretch: bool = False) -> Self:
        """Refuses a net that would see the photos otherwise. With `may_stretch`, "whole" is all of a stored square."""
        ranges, size, fit = preprocessing.ranges, preprocessing.size, preprocessing.fit
        if any(span != ranges.get(kind, span) for kind, span in self.sample_ranges.items()):
            raise AlexNetError(
                f"The images of more than 8 bits in {self.folder} were scaled otherwise than those that the net "
                "learnt from. Give the photos themselves."
            )
        if fit != "crop" and not (may_stretch and fit == "whole"):
            raise AlexNetError(
                f"The net takes whole photos, but {self.folder} holds their central squares. "
                f"Give the photos themselves{', or --fit crop' * (fit == 'whole')}."
            )
        if fit == "crop" and size != self.size:
            raise AlexNetError(
                f"The net takes {size}-pixel images, but {self.folder} holds {self.size}-pixel ones. "
                f"Run prepare with --size {size} and another --out, or choose another model."
            )
        self.preprocessing = replace(preprocessing, ranges=self.sample_ranges | ranges)
        return self

    def fetch(self, row: int, preprocessing: Preprocessing) -> Callable[[], Square]:
        digest = int(self.digests[row])
        if preprocessing.size == self.size and preprocessing.fit == "crop":
            return lambda: Square(self.image(row), digest)
        return lambda: preprocessing.read(self.jpeg(row))._replace(digest=digest)

    def image(self, i: int) -> NDArray[np.uint8]:
        """Returns image `i` as (size, size, 3) RGB."""
        try:
            with Image.open(io.BytesIO(self.jpeg(i)), formats=["JPEG", "PNG"]) as image:
                if image.size == self.mean.shape[:2] and image.mode == "RGB":
                    return np.array(image)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise self._reader.damage(i, "does not decode") from error
        raise self._reader.damage(i, "has the wrong shape")

    def jpeg(self, i: int) -> bytes:
        """Returns image `i` as it is stored, after checking it. Any number of threads may call this at once."""
        if not -len(self) <= i < len(self):
            raise IndexError(f"There is no image {i} among {len(self)}.")
        return self._reader.read(i)

    def jpegs(self, rows: NDArray[np.int64], threads: Executor) -> Callable[[], Records]:
        """Starts reading many stored images, for training. Each is checked only the first time that it is read."""
        return self._reader.fetch(rows, threads)


class ReadPixels(Protocol):
    def __call__(self, rows: NDArray[np.int64], images: NDArray[np.uint8], corners: Corners = None) -> None:
        """Writes these rows of a split into `images`: whole, or the crop at each top and left in `corners`."""


def windows(images: NDArray[np.uint8], corners: Corners) -> list[tuple[slice, slice]]:
    """Returns the part of a photo that goes into each of `images`."""
    side, starts = images.shape[1], [(0, 0)] * len(images) if corners is None else corners.tolist()
    return [(slice(top, top + side), slice(left, left + side)) for top, left in starts]


def decoder(split: Split, threads: Executor) -> ReadPixels:
    def decode_one(row: int, window: tuple[slice, slice], image: NDArray[np.uint8]) -> None:
        image[...] = split.image(row)[window]

    def decode(rows: NDArray[np.int64], images: NDArray[np.uint8], corners: Corners = None) -> None:
        list(threads.map(decode_one, rows.tolist(), windows(images, corners), images))

    return decode


@dataclass
class Shard(RecordFile):
    """One file of a prepared set: JPEGs or PNGs, end to end, and their labels. `write_shard` writes it."""

    labels: NDArray[np.int64]

    def table(self) -> bytes:
        """Returns each image's length, checksum and label, which identify it whichever shard it is in."""
        return np.stack([np.diff(self.offsets), self.crc32, self.labels], axis=1).astype("<i8").tobytes()

    def digest(self) -> str:
        return hashlib.sha256(self.table()).hexdigest()

    def array(self, name: str, shape: tuple[int, ...], kind: str) -> NDArray[Any]:
        with hdf5.read(self.path, SHARD_KIND) as file:
            return np.asarray(hdf5.dataset(file, name, shape, kind)[()])

    def has(self, name: str) -> bool:
        with hdf5.read(self.path, SHARD_KIND) as file:
            return name in file

    def thumbnails(self) -> Thumbnails:
        return self.array("resume/thumbnails", (len(self), SIDE, SIDE, 3), "u")

    def names(self, kind: str = "names") -> list[str]:
        with hdf5.read(self.path, SHARD_KIND) as file:
            return hdf5.read_texts(file, kind if kind in file else "names", len(self))

    def column(self, name: str) -> NDArray[np.uint64]:
        """Returns the `digests` or the `subjects`. 0 stands for a value that is not known or not stored."""
        with hdf5.read(self.path, SHARD_KIND) as file:
            values = hdf5.dataset(file, name, (len(self),), "u")[()] if name in file else np.zeros(len(self))
        return np.asarray(values, np.uint64)

    def damage(self, number: int, row: int, symptom: str) -> AlexNetError:
        with suppress(AlexNetError):  # the names may be damaged too
            symptom = f"({self.names()[row]}) {symptom}"
        return hdf5.DamagedFileError(f"{self.path} is damaged: image {number} {symptom}. {_REMEDY}")


def open_shard(path: Path, class_count: int) -> Shard:
    def integers(name: str, count: int | None) -> NDArray[np.int64]:
        return np.asarray(hdf5.dataset(file, name, (count,), "iu")[()], np.int64)

    with hdf5.read(path, SHARD_KIND) as file:
        labels = integers("labels", None)
        offsets, checksums = integers("offsets", len(labels) + 1), integers("crc32", len(labels))
        if offsets[0] != 0 or offsets.min() < 0 or (np.diff(offsets) <= 0).any():
            raise ValueError("its offsets do not rise from zero")
        position = position_in_file(file, "jpegs", (int(offsets[-1]),))
        if ((labels < 0) | (labels >= class_count)).any():
            raise ValueError("a label is not one of the classes")
    return Shard(path, position + offsets, checksums, labels)


def _open_listed_shard(path: Path, digest: str, class_count: int) -> Shard:
    """Opens a shard, and checks that it is the one that the index lists."""
    if not path.exists():
        raise AlexNetError(f"{path} is missing. Copy it again, or run the same `alexnet-cupy prepare` again.")
    if (shard := open_shard(path, class_count)).digest() != digest:
        raise AlexNetError(f"{path} does not belong to this prepared set. {_REMEDY}")
    return shard


def _find_wrong_header(size: int, data: bytes) -> str | None:
    """Returns what is wrong, unless the header is that of an 8-bit RGB image of this size."""
    if data.startswith(b"\x89PNG"):
        header = struct.pack(">4sIIBB", b"IHDR", size, size, 8, 2)
        return None if data[12:26] == header else f"is not a {size}x{size} RGB PNG"
    header = struct.pack(">HHBHHB", 0xFFC0, 17, 8, size, size, 3)
    return None if header in data else f"is not a {size}x{size} baseline RGB JPEG"
