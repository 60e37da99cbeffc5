"""Image retrieval (section 6.1): an index of the last hidden layer, and an autoencoder's binary codes for it.

The autoencoder has a tanh layer whose outputs are rounded to -1 or 1, and a linear layer that restores the features
from those bits. The backward pass ignores the rounding (a straight-through estimator).
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import cos, pi
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import ActivationRule, Device
from alexnet_cupy.console import progress
from alexnet_cupy.files import hdf5
from alexnet_cupy.files.atomic import require_room
from alexnet_cupy.inference.classifier import Floats
from alexnet_cupy.inference.metrics import argsort_smallest
from alexnet_cupy.layers.base import Maps
from alexnet_cupy.layers.dense import Dense
from alexnet_cupy.models.geometry import Shape, Window
from alexnet_cupy.models.schema import Activation, TrainingSpec
from alexnet_cupy.network.sgd import LossScale, Sgd

FEATURES_KIND, CODES_KIND = "feature index", "code index"
BLOCK_VALUES = 1 << 23
CHUNK_VALUES = 1 << 16
"""The unit of HDF5's checksums, and so the least that can be read."""

STEPS, BATCH_SIZE, LEARNING_RATE = 1500, 128, 0.3
RECIPE = TrainingSpec(momentum=0.9, weight_decay=0)

Neighbours = tuple[NDArray[np.int64], NDArray[Any]]
"""Rows of the index and their distances, each as (queries, neighbours) with the nearest first."""
FeatureBatch = tuple[Sequence[int], Floats]
"""Some images' rows in their split, and their features."""


def write_features(path: Path, made_from: str, shape: tuple[int, int], batches: Iterable[FeatureBatch]) -> None:
    """Writes float16, which halves the file and hardly changes the results. An image in no batch is marked skipped."""
    images, width = shape
    require_room(path, 2 * images * width, "Choose another --index.")
    with hdf5.create(path, FEATURES_KIND) as file:
        file.attrs["made_from"] = hdf5.encode_text(made_from)
        chunks = (min(images, max(1, CHUNK_VALUES // width)), width)
        features, start = file.create_dataset("features", shape, np.float16, chunks=chunks, fletcher32=True), 0
        largest, is_skipped = np.finfo(np.float16).max, np.ones(images, np.bool_)
        for rows, batch in batches:
            is_skipped[rows] = False
            features[start : start + len(batch)] = batch.clip(-largest, largest).astype(np.float16)
            start += len(batch)
        features.resize(start, axis=0)
        hdf5.write_array(file, "skipped", np.flatnonzero(is_skipped))


def _read_skipped(file: h5py.File) -> list[int]:
    return hdf5.dataset(file, "skipped", (None,), "i")[()].tolist() if "skipped" in file else []


class FeatureIndex:
    def __init__(self, path: Path, shape: tuple[int, int]) -> None:
        self.path = path
        # Held open, since a search with other weights may put its own index at the path meanwhile.
        self._stream = hdf5.open_stream(path, FEATURES_KIND)
        weakref.finalize(self, self._stream.close)
        with hdf5.read(path, FEATURES_KIND, self._stream) as file:
            self.made_from, self.skipped = hdf5.read_text(file, "made_from"), _read_skipped(file)
        self.shape = shape[0] - len(self.skipped), shape[1]

    def blocks(self) -> Iterator[Floats]:
        (images, width), rows = self.shape, max(1, BLOCK_VALUES // self.shape[1])
        with hdf5.read(self.path, FEATURES_KIND, self._stream) as file:
            features = hdf5.dataset(file, "features", (images, width), "f")
            for start in range(0, images, rows):
                yield features[start : start + rows].astype(np.float32)

    def rows(self, rows: Iterable[int]) -> Floats:
        with hdf5.read(self.path, FEATURES_KIND, self._stream) as file:
            features: h5py.Dataset = hdf5.dataset(file, "features", self.shape, "f")
            return np.array([features[row] for row in rows], np.float32)

    def nearest(self, queries: Floats, count: int) -> Neighbours:
        """Searches exactly, by Euclidean distance."""
        # |x - q|^2 = |x|^2 - 2 x.q + |q|^2, and the last term is the same for every x.
        scores = (np.einsum("ij,ij->i", block, block) - 2 * queries @ block.T for block in self.blocks())
        rows, _ = _smallest(scores, count)
        # That difference of large numbers is too coarse for near-duplicates, so the winners are measured again.
        distances = np.array([np.linalg.norm(self.rows(r) - q, axis=1) for r, q in zip(rows, queries, strict=True)])
        order = np.argsort(distances, axis=1, kind="stable")
        return np.take_along_axis(rows, order, axis=1), np.take_along_axis(distances, order, axis=1)


def _smallest(blocks: Iterable[NDArray[Any]], count: int) -> Neighbours:
    """Returns the columns and the values of each row's smallest entries, over blocks that stand side by side."""
    kept: list[Neighbours] = []
    start = 0
    for block in blocks:
        columns = np.broadcast_to(np.arange(start, start + block.shape[1]), block.shape)
        start += block.shape[1]
        columns, values = (np.concatenate(parts, axis=1) for parts in zip(*kept, (columns, block), strict=True))
        order = argsort_smallest(values, count)
        kept = [(np.take_along_axis(columns, order, axis=1), np.take_along_axis(values, order, axis=1))]
    return kept[0]


@dataclass(frozen=True)
class Encoder:
    weight: Floats
    bias: Floats

    def __call__(self, features: Floats) -> NDArray[np.uint8]:
        """Returns the binary codes, packed eight bits to a byte."""
        return np.packbits(features @ self.weight.T + self.bias > 0, axis=1)


def train_encoder(sample: Floats, bits: int, device: Device) -> Encoder:
    """Trains the autoencoder. Its layers run on `device`, in fp32. The rounding and the loss run on the host."""

    def dense(name: str, input: Maps, units: int, activation: Activation) -> Dense:
        rule = ActivationRule(Window(1, 1, 0, 0, 1, 1), activation)
        return Dense(name, input, units, rule, learning=True, is_last=False)

    width, random = sample.shape[1], np.random.default_rng(0)
    encoder = dense("encoder", Maps.new(device, BATCH_SIZE, Shape(1, 1, width), False), bits, "tanh")
    decoder = dense("decoder", encoder.output, width, "none")
    encoder.weight.assign(random.standard_normal((bits, width)))
    sgd, loss_scale, lr = Sgd([encoder, decoder], RECIPE, {}), LossScale([device], None), device.zeros((1,), np.float64)

    # With features and codes of about unit length, one learning rate suits any network and any number of bits.
    centre, length = sample.mean(axis=0), float(np.sqrt(sample.var(axis=0).sum())) or 1.0
    with progress("Training the autoencoder") as show:
        for step in range(STEPS):
            batch = (sample[random.integers(len(sample), size=BATCH_SIZE)] - centre) / length
            device.upload(np.array([LEARNING_RATE * (1 + cos(pi * step / STEPS)) / 2]), lr)
            device.upload(batch, encoder.input.value)
            encoder.forward(training=True)
            device.upload(np.where(device.download(encoder.output.value) > 0, 1, -1) / bits**0.5, decoder.input.value)
            decoder.forward(training=True)
            error = device.download(decoder.output.value).reshape(batch.shape) - batch
            device.upload(error / BATCH_SIZE, decoder.output.gradient)
            for layer in (decoder, encoder):
                layer.backward()
                layer.weight_gradient(device.main)
                sgd.update(device.main, layer, lr, loss_scale)
            show(step + 1, STEPS, "steps")
    weight = encoder.weight.read() / length
    return Encoder(weight, encoder.arrays["bias"].read() - weight @ centre)


@dataclass(frozen=True)
class CodeIndex:
    encoder: Encoder
    codes: NDArray[np.uint8]
    skipped: Sequence[int] = ()

    def nearest(self, queries: Floats, count: int) -> Neighbours:
        """Searches by Hamming distance: the number of bits that differ."""
        word = np.dtype(f"u{np.gcd(8, self.codes.shape[1])}")
        words, found = self.codes.view(word).T, []
        for query in self.encoder(queries).view(word):
            distances = np.zeros(len(self.codes), np.uint16)
            for query_word, index_words in zip(query, words, strict=True):
                distances += np.bitwise_count(query_word ^ index_words)
            found.append(_smallest([distances[None]], count))
        rows, distances = map(np.concatenate, zip(*found, strict=True))
        return rows, distances


def write_codes(path: Path, made_from: str, index: CodeIndex) -> None:
    with hdf5.create(path, CODES_KIND) as file:
        file.attrs["made_from"] = hdf5.encode_text(made_from)
        hdf5.write_array(file, "encoder/weight", index.encoder.weight)
        hdf5.write_array(file, "encoder/bias", index.encoder.bias)
        hdf5.write_array(file, "codes", index.codes)
        hdf5.write_array(file, "skipped", np.array(index.skipped, np.int64))


def read_codes(path: Path, made_from: str, shape: tuple[int, int], bits: int) -> CodeIndex | None:
    """Returns None if the codes are of other weights or data. `shape` is (images in the split, features)."""
    images, width = shape
    with hdf5.read(path, CODES_KIND) as file:
        if hdf5.read_text(file, "made_from") != made_from:
            return None
        weight = hdf5.dataset(file, "encoder/weight", (bits, width), "f")[()]
        bias = hdf5.dataset(file, "encoder/bias", (bits,), "f")[()]
        skipped = _read_skipped(file)
        codes = hdf5.dataset(file, "codes", (images - len(skipped), bits // 8), "u")[()]
        return CodeIndex(Encoder(weight, bias), codes.astype(np.uint8), skipped)
