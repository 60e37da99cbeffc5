"""The code index: a few bytes for each training image, searched in memory by Hamming distance."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.files import hdf5
from alexnet_cupy.inference.retrieval.autoencoder import Encoder
from alexnet_cupy.inference.retrieval.features import Found, read_skipped, smallest

KIND = "code index"


@dataclass(frozen=True)
class CodeIndex:
    encoder: Encoder
    codes: NDArray[np.uint8]
    skipped: Sequence[int] = ()

    def nearest(self, queries: NDArray[np.float32], count: int) -> Found:
        """By the number of bits that differ."""
        word = np.dtype(f"u{np.gcd(8, self.codes.shape[1])}")
        words, found = self.codes.view(word).T, []
        for query in self.encoder(queries).view(word):
            distances = np.zeros(len(self.codes), np.uint16)
            for own, theirs in zip(query, words, strict=True):
                distances += np.bitwise_count(own ^ theirs)
            found.append(smallest([distances[None]], count))
        rows, distances = map(np.concatenate, zip(*found, strict=True))
        return rows, distances


def write_codes(path: Path, made_from: str, index: CodeIndex) -> None:
    with hdf5.create(path, KIND) as file:
        file.attrs["made_from"] = hdf5.encode_text(made_from)
        hdf5.write_array(file, "encoder/weight", index.encoder.weight)
        hdf5.write_array(file, "encoder/bias", index.encoder.bias)
        hdf5.write_array(file, "codes", index.codes)
        hdf5.write_array(file, "skipped", np.array(index.skipped, np.int64))


def read_codes(path: Path, made_from: str, shape: tuple[int, int], bits: int) -> CodeIndex | None:
    """None if they were made from something else. `shape` is the split's images, and the features of each."""
    images, width = shape
    with hdf5.read(path, KIND) as file:
        if hdf5.read_text(file, "made_from") != made_from:
            return None
        weight = hdf5.dataset(file, "encoder/weight", (bits, width), "f")[()]
        bias = hdf5.dataset(file, "encoder/bias", (bits,), "f")[()]
        skipped = read_skipped(file)
        codes = hdf5.dataset(file, "codes", (images - len(skipped), bits // 8), "u")[()]
        return CodeIndex(Encoder(weight, bias), codes.astype(np.uint8), skipped)
