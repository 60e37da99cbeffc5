"""Image retrieval (section 6.1): an index of the last hidden layer, and an autoencoder's binary codes for it.

Features go through a tanh layer whose outputs are rounded to -1 or 1, and a linear layer restores them from
those bits. The backward pass ignores the rounding.
"""

import shutil
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import cos, pi
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Device, ResponseRule
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files import hdf5
from alexnet_cupy.files.atomic import make_room_for
from alexnet_cupy.inference.metrics import places_of_smallest
from alexnet_cupy.layers.base import Maps
from alexnet_cupy.layers.dense import Dense
from alexnet_cupy.models.geometry import Shape, Window
from alexnet_cupy.models.schema import Activation, TrainingSpec
from alexnet_cupy.network.sgd import LossScale, Sgd

FEATURES_KIND = "feature index"
BLOCK_VALUES = 1 << 23
CHUNK_VALUES = 1 << 16
"""The unit of HDF5's checksums, and so the least that can be read."""

Found = tuple[NDArray[np.int64], NDArray[Any]]
"""(queries, neighbours): their rows, and their distances, the nearest first."""
Rows = tuple[Sequence[int], NDArray[np.float32]]
"""Some images' places in their split, and their features."""

STEPS, BATCH_SIZE = 1500, 128
RATE = 0.3
RECIPE = TrainingSpec(momentum=0.9, weight_decay=0)

CODES_KIND = "code index"


def write_features(path: Path, made_from: str, shape: tuple[int, int], batches: Iterable[Rows]) -> None:
    """float16 halves the file. Its three digits hardly change who is nearest. An image in no batch was unreadable."""
    images, width = shape
    make_room_for(path)
    if (size := 2 * images * width) > shutil.disk_usage(path.parent).free:
        raise AlexNetError(f"{path} needs {size / 1e6:,.1f} MB, and its disk has less free. Choose another --index.")
    with hdf5.create(path, FEATURES_KIND) as file:
        file.attrs["made_from"] = hdf5.encode_text(made_from)
        chunks = (min(images, max(1, CHUNK_VALUES // width)), width)
        features, start = file.create_dataset("features", shape, np.float16, chunks=chunks, fletcher32=True), 0
        largest, is_skipped = np.finfo(np.float16).max, np.ones(images, np.bool_)
        for places, batch in batches:
            is_skipped[places] = False
            features[start : start + len(batch)] = batch.clip(-largest, largest).astype(np.float16)
            start += len(batch)
        features.resize(start, axis=0)
        hdf5.write_array(file, "skipped", np.flatnonzero(is_skipped))


def read_skipped(file: h5py.File) -> list[int]:
    return hdf5.dataset(file, "skipped", (None,), "i")[()].tolist() if "skipped" in file else []


class FeatureIndex:
    def __init__(self, path: Path, shape: tuple[int, int]) -> None:
        self.path = path
        # Held open, since a search with other weights may put its own index at the path meanwhile.
        self._stream = hdf5.open_stream(path, FEATURES_KIND)
        weakref.finalize(self, self._stream.close)
        with hdf5.read(path, FEATURES_KIND, self._stream) as file:
            self.made_from, self.skipped = hdf5.read_text(file, "made_from"), read_skipped(file)
        self.shape = shape[0] - len(self.skipped), shape[1]

    def blocks(self) -> Iterator[NDArray[np.float32]]:
        (images, width), rows = self.shape, max(1, BLOCK_VALUES // self.shape[1])
        with hdf5.read(self.path, FEATURES_KIND, self._stream) as file:
            features = hdf5.dataset(file, "features", (images, width), "f")
            for start in range(0, images, rows):
                yield features[start : start + rows].astype(np.float32)

    def rows(self, rows: Iterable[int]) -> NDArray[np.float32]:
        with hdf5.read(self.path, FEATURES_KIND, self._stream) as file:
            features: h5py.Dataset = hdf5.dataset(file, "features", self.shape, "f")
            return np.array([features[row] for row in rows], np.float32)

    def nearest(self, queries: NDArray[np.float32], count: int) -> Found:
        """By Euclidean distance, exactly."""
        # |x - q|^2 = |x|^2 - 2 x.q + |q|^2, and the last term is the same for every x.
        scores = (np.einsum("ij,ij->i", block, block) - 2 * queries @ block.T for block in self.blocks())
        rows, _ = smallest(scores, count)
        # That difference of large numbers is too coarse for near-duplicates, so the winners are measured again.
        distances = np.array([np.linalg.norm(self.rows(own) - q, axis=1) for own, q in zip(rows, queries, strict=True)])
        order = np.argsort(distances, axis=1, kind="stable")
        return np.take_along_axis(rows, order, axis=1), np.take_along_axis(distances, order, axis=1)


def smallest(blocks: Iterable[NDArray[Any]], count: int) -> Found:
    """Each row's smallest values and their places, over blocks that stand side by side. The first of equals wins."""
    kept: list[Found] = []
    start = 0
    for block in blocks:
        places = np.broadcast_to(np.arange(start, start := start + block.shape[1]), block.shape)
        places, values = (np.concatenate(parts, axis=1) for parts in zip(*kept, (places, block), strict=True))
        order = places_of_smallest(values, count)
        kept = [(np.take_along_axis(places, order, axis=1), np.take_along_axis(values, order, axis=1))]
    return kept[0]


@dataclass(frozen=True)
class Encoder:
    weight: NDArray[np.float32]
    bias: NDArray[np.float32]

    def __call__(self, features: NDArray[np.float32]) -> NDArray[np.uint8]:
        """Eight bits to a byte."""
        return np.packbits(features @ self.weight.T + self.bias > 0, axis=1)


def train_encoder(sample: NDArray[np.float32], bits: int, device: Device, show: Callable[[int, int], None]) -> Encoder:
    """`device` computes in fp32."""
    centre = sample.mean(axis=0)
    # With vectors of about unit length, one rate suits the features of any network.
    length = float(np.sqrt(sample.var(axis=0).sum())) or 1.0
    random = np.random.default_rng(0)
    autoencoder = _Autoencoder(device, sample.shape[1], bits, random)
    for step in range(STEPS):
        batch = (sample[random.integers(len(sample), size=BATCH_SIZE)] - centre) / length
        autoencoder.learn(batch, RATE * (1 + cos(pi * step / STEPS)) / 2)
        show(step + 1, STEPS)
    weight = autoencoder.encoder.weight.read() / length
    return Encoder(weight, autoencoder.encoder.arrays["bias"].read() - weight @ centre)


class _Autoencoder:
    """The layers run on the device. The rounding and the loss, which no classifier needs, run on the host."""

    def __init__(self, device: Device, width: int, bits: int, random: np.random.Generator) -> None:
        def dense(name: str, input: Maps, units: int, activation: Activation) -> Dense:
            rule = ResponseRule(Window(1, 1, 0, 0, 1, 1), activation)
            return Dense(name, input, units, rule, learning=True, is_last=False)

        self.device = device
        self.encoder = dense("encoder", Maps.new(device, BATCH_SIZE, Shape(1, 1, width), False), bits, "tanh")
        self.decoder = dense("decoder", self.encoder.output, width, "none")
        self.encoder.weight.assign(random.standard_normal((bits, width)))
        self._sgd, self._scale = Sgd([self.encoder, self.decoder], RECIPE, {}), LossScale([device], None)
        self._rate = device.zeros((1,), np.float64)

    def learn(self, batch: NDArray[np.float32], rate: float) -> None:
        device, encoder, decoder = self.device, self.encoder, self.decoder
        bits = encoder.units
        device.upload(np.array([rate]), self._rate)
        device.upload(batch, encoder.input.value)
        encoder.forward(training=True)
        # Codes of unit length too, whatever the number of bits.
        device.upload(np.where(device.download(encoder.output.value) > 0, 1, -1) / bits**0.5, decoder.input.value)
        decoder.forward(training=True)
        error = device.download(decoder.output.value).reshape(batch.shape) - batch
        device.upload(error / BATCH_SIZE, decoder.output.gradient)

        for layer in (decoder, encoder):
            layer.backward()
            layer.weight_gradient(device.main)
            self._sgd.update(device.main, layer, self._rate, self._scale)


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
    with hdf5.create(path, CODES_KIND) as file:
        file.attrs["made_from"] = hdf5.encode_text(made_from)
        hdf5.write_array(file, "encoder/weight", index.encoder.weight)
        hdf5.write_array(file, "encoder/bias", index.encoder.bias)
        hdf5.write_array(file, "codes", index.codes)
        hdf5.write_array(file, "skipped", np.array(index.skipped, np.int64))


def read_codes(path: Path, made_from: str, shape: tuple[int, int], bits: int) -> CodeIndex | None:
    """None if they were made from something else. `shape` is the split's images, and the features of each."""
    images, width = shape
    with hdf5.read(path, CODES_KIND) as file:
        if hdf5.read_text(file, "made_from") != made_from:
            return None
        weight = hdf5.dataset(file, "encoder/weight", (bits, width), "f")[()]
        bias = hdf5.dataset(file, "encoder/bias", (bits,), "f")[()]
        skipped = read_skipped(file)
        codes = hdf5.dataset(file, "codes", (images - len(skipped), bits // 8), "u")[()]
        return CodeIndex(Encoder(weight, bias), codes.astype(np.uint8), skipped)
