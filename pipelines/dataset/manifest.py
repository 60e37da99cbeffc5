"""Writes and reads `index.h5`, which describes a prepared set. It is written last, so only a finished set has it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files import hdf5
from alexnet_cupy.files.deep_samples import SampleRanges, parse_ranges
from alexnet_cupy.files.locking import FolderLock

INDEX_NAME = "index.h5"
KIND = "prepared set"


@dataclass(frozen=True)
class Manifest:
    classes: list[str]
    class_names: list[str]
    mean: NDArray[np.float32]
    eigenvalues: NDArray[np.float32]
    eigenvectors: NDArray[np.float32]
    shards: dict[str, list[str]]
    """The digests of each split's shards."""
    fingerprint: str
    made_from: str
    """A digest of the source's listing and the settings, by which `prepare` recognises its earlier work."""
    redrawn: list[int]
    """The indices in `Source.pool` that were held out for validation. Empty unless duplicates changed the draw."""
    dropped: list[int]
    """The indices in `Source.pool` that were dropped as duplicates of validation or test images."""
    is_lossless: bool
    sample_ranges: SampleRanges
    is_benchmark: bool
    groups: dict[str, NDArray[np.int64]]
    """For each split, a number that related images share. Older sets have none."""

    def write(self, folder: Path, lock: FolderLock) -> None:
        with hdf5.create(folder / INDEX_NAME, KIND, lock) as file:
            file.attrs["size"] = len(self.mean)
            file.attrs["fingerprint"] = hdf5.encode_text(self.fingerprint)
            file.attrs["made_from"] = hdf5.encode_text(self.made_from)
            file.attrs["lossless"] = int(self.is_lossless)
            file.attrs["benchmark"] = int(self.is_benchmark)
            file.attrs["sample_ranges"] = hdf5.encode_text(json.dumps(self.sample_ranges))
            hdf5.write_array(file, "classes", hdf5.encode_text(self.classes))
            hdf5.write_array(file, "class_names", hdf5.encode_text(self.class_names))
            hdf5.write_array(file, "mean", self.mean)
            hdf5.write_array(file, "eigenvalues", self.eigenvalues)
            hdf5.write_array(file, "eigenvectors", self.eigenvectors)
            hdf5.write_array(file, "splits", hdf5.encode_text(list(self.shards)))
            for split, digests in self.shards.items():
                hdf5.write_array(file, f"shards/{split}", hdf5.encode_text(digests))
            for split, groups in self.groups.items():
                hdf5.write_array(file, f"groups/{split}", groups)
            for name, indices in (("resume/redrawn", self.redrawn), ("resume/dropped", self.dropped)):
                if indices:
                    hdf5.write_array(file, name, np.array(indices, np.int64))


def read_manifest(folder: Path) -> Manifest:
    if not (folder / INDEX_NAME).exists():
        raise AlexNetError(_why_no_manifest(folder))
    with hdf5.read(folder / INDEX_NAME, KIND) as file:
        size = int(file.attrs["size"])
        classes, splits = hdf5.read_texts(file, "classes"), hdf5.read_texts(file, "splits")
        if size < 1 or len(set(classes)) < len(classes):
            raise ValueError("its image size or its classes make no sense")
        if not all(re.fullmatch("[a-z0-9_]+", split) for split in splits):  # they become file names
            raise ValueError("a split has an odd name")
        return Manifest(
            classes=classes,
            class_names=hdf5.read_texts(file, "class_names", len(classes)),
            mean=_floats(file, "mean", (size, size, 3), 0, 255),
            eigenvalues=_floats(file, "eigenvalues", (3,), 0, 255**2),
            eigenvectors=_floats(file, "eigenvectors", (3, 3), -1, 1),
            shards={split: hdf5.read_texts(file, f"shards/{split}") for split in splits},
            fingerprint=hdf5.read_text(file, "fingerprint"),
            made_from=hdf5.read_text(file, "made_from"),
            redrawn=_integers(file, "resume/redrawn").tolist(),
            dropped=_integers(file, "resume/dropped").tolist(),
            is_lossless=bool(file.attrs.get("lossless", False)),
            sample_ranges=parse_ranges(hdf5.read_text(file, "sample_ranges")),
            is_benchmark=bool(file.attrs.get("benchmark", True)),  # other sets had their duplicates dropped
            groups={name: _integers(file, f"groups/{name}") for name in splits if f"groups/{name}" in file},
        )


def shard_path(folder: Path, split: str, number: int) -> Path:
    return folder / f"{split}-{number:05}.h5"


def find_shards(folder: Path, split: str = "*") -> set[Path]:
    return set(folder.glob(f"{split}-{'[0-9]' * 5}.h5"))


def _integers(file: h5py.File, name: str) -> NDArray[np.int64]:
    return np.asarray(hdf5.dataset(file, name, (None,), "i")[()] if name in file else [], np.int64)


def _floats(file: h5py.File, name: str, shape: tuple[int, ...], low: int, high: int) -> NDArray[np.float32]:
    values = hdf5.dataset(file, name, shape, "f")[()]
    if not ((low <= values) & (values <= high)).all():
        raise ValueError(f"{name} has values outside {low}..{high}")
    return np.asarray(values, np.float32)


def _why_no_manifest(folder: Path) -> str:
    if folder.is_file():
        return f"{folder} is a file, and a prepared set is a folder. Give --data photos in folders, or such a set."
    if find_shards(folder):
        return f"The prepared set in {folder} is unfinished. Run the same `alexnet-cupy prepare` again."
    return f"There is no prepared set in {folder}. Give --data your photos, or run `alexnet-cupy prepare` first."
