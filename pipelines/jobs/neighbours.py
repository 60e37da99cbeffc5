"""`neighbours`: makes the indexes of a training set, unless those on disk are of the same weights and data."""

import hashlib
import logging
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.console import ShowProgress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.inference import retrieval
from alexnet_cupy.inference.classifier import Classifier
from alexnet_cupy.inference.retrieval import CodeIndex, FeatureIndex, train_encoder
from alexnet_cupy.models.shapes import hidden_units
from alexnet_cupy.models.weights import by_full_name
from alexnet_cupy.pipelines.jobs.data import Batches, Images, each_image

log = logging.getLogger(__name__)

SAMPLE_VALUES = 1 << 26
"""The autoencoder learns from this much of the index: 16,384 of AlexNet's vectors."""
TRIAL_QUERIES, TRIAL_NEIGHBOURS, SHORTLIST = 200, 10, 100
SPOT_CHECKS = 64


class Indexer:
    def __init__(
        self, file: WeightsFile, classifier: Classifier, split: Images, path: Path, show: ShowProgress
    ) -> None:
        self._classifier, self._split, self._show = classifier, split, show
        self._path, self._shape = path, (len(split), hidden_units(file.model))
        digest = hashlib.sha256(f"{split.fingerprint} {file.model.model_dump_json()}".encode())
        for array in (file.mean, *by_full_name(file.weights).values()):
            digest.update(array.data)
        self._made_from = digest.hexdigest()

    def features(self) -> FeatureIndex:
        """A file of another kind is refused on opening, and so never replaced."""
        path, shape = self._path, self._shape
        if path.exists() and self._is_current(index := FeatureIndex(path, shape)):
            return index
        log.info("Indexing %s training images into %s, which later searches will use.", f"{shape[0]:,}", path)
        batches = Batches(self._split, self._classifier.batch_size, self._show)
        retrieval.write_features(path, self._made_from, shape, ((r, self._classifier.features(s)) for r, s in batches))
        if (index := FeatureIndex(path, shape)).made_from != self._made_from:
            raise AlexNetError(f"A search with other weights or data has just replaced {path}. Choose another --index.")
        return index

    def codes(self, bits: int, device: Device, held_out: Images) -> CodeIndex:
        path = self._path.with_suffix(f".{bits}-bit.h5")
        if path.exists() and (earlier := retrieval.read_codes(path, self._made_from, self._shape, bits)):
            return earlier
        images, width = (exact := self.features()).shape
        log.info("Training an autoencoder for the %d-bit codes in %s.", bits, path)
        sample = exact.rows(_some_rows(images, max(1, SAMPLE_VALUES // width)))
        encoder = train_encoder(sample, bits, device, lambda step, steps: self._show(step, steps, "steps"))
        index = CodeIndex(encoder, np.concatenate([encoder(block) for block in exact.blocks()]), exact.skipped)
        retrieval.write_codes(path, self._made_from, index)

        squares = np.stack([own for _, own, _ in each_image(held_out, _some_rows(len(held_out), TRIAL_QUERIES))])
        log.info("%s", _compare_searches(exact, index, self._classifier.features(squares)))
        return index

    def places(self, index: FeatureIndex | CodeIndex) -> NDArray[np.int64]:
        """Where each of its rows stands in the split."""
        return np.delete(np.arange(len(self._split)), list(index.skipped))

    def _is_current(self, index: FeatureIndex) -> bool:
        """In early releases, two writers could leave rows of zeros, which pass HDF5's checksum."""
        if index.made_from != self._made_from:
            return False
        rows = _some_rows(index.shape[0], SPOT_CHECKS)
        blank = list(map(self._split.image, self.places(index)[rows][~index.rows(rows).any(axis=1)]))
        return not blank or bool(np.abs(self._classifier.features(np.stack(blank))).max() < 1e-3)


def _compare_searches(exact: FeatureIndex, short: CodeIndex, queries: NDArray[np.float32]) -> str:
    truth, found = exact.nearest(queries, TRIAL_NEIGHBOURS)[0], short.nearest(queries, SHORTLIST)[0]
    strict, lenient = (
        (truth[:, :, None] == found[:, None, :count]).any(axis=2).mean() for count in (TRIAL_NEIGHBOURS, SHORTLIST)
    )

    def milliseconds(index: FeatureIndex | CodeIndex) -> float:
        start = time.perf_counter()
        index.nearest(queries[:1], TRIAL_NEIGHBOURS)
        return 1000 * (time.perf_counter() - start)

    return (
        f"Of the exact {truth.shape[1]} nearest to each of {len(truth)} validation images, the codes put {strict:.0%} "
        f"in their first {truth.shape[1]} and {lenient:.0%} in their first {found.shape[1]}. They take "
        f"{short.codes.shape[1]:,} bytes an image against {2 * exact.shape[1]:,}, and {milliseconds(short):,.1f} ms "
        f"a search against {milliseconds(exact):,.1f}."
    )


def _some_rows(total: int, most: int) -> list[int]:
    return sorted(np.random.default_rng(0).choice(total, min(total, most), replace=False).tolist())
