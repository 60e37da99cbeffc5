"""`neighbours`: finds the training images nearest to some photos, in an index that is kept for later searches."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.figures import MAX_PHOTOS
from alexnet_cupy.figures.drawing import caption, save_photos
from alexnet_cupy.files.preprocessing import Pixels
from alexnet_cupy.inference import retrieval
from alexnet_cupy.inference.classifier import Classifier, Floats
from alexnet_cupy.inference.retrieval import CodeIndex, FeatureIndex, train_encoder
from alexnet_cupy.interchange.pretrained import locate
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.models.shapes import hidden_units
from alexnet_cupy.models.weights import by_full_name
from alexnet_cupy.pipelines.dataset.images import Batches, OnError
from alexnet_cupy.pipelines.jobs.data import open_images, open_splits

SAMPLE_VALUES = 1 << 26
"""The autoencoder learns from this much of the index: 16,384 of AlexNet's vectors."""
TRIAL_QUERIES, TRIAL_NEIGHBOURS, SHORTLIST = 200, 10, 100
MAX_NEIGHBOURS = 12
QUERIES_PER_SEARCH = 256
"""Each search reads the whole index, so many photos share one."""

_Titled = tuple[Pixels, str]


class NeighbourSearch:
    """Searches the features exactly or, if `bits` is given, an autoencoder's binary codes of that length."""

    def __init__(self, net: Classifier, data: Path | None, index: Path | None, bits: int | None) -> None:
        if bits and bits % 8:
            raise AlexNetError(f"--codes {bits} is not a multiple of 8.")
        split, *self._validation = open_splits(net, data, "train", *["val"] * bool(bits))
        self._net, file = net, net.as_file().seeing("whole" if net.preprocessing.fit == "whole" else "crop")
        self._split, self._bits, self._shape = split, bits, (len(split), hidden_units(file.model))
        self._path = index or locate(net.weights).with_suffix(".features.h5")
        digest = hashlib.sha256(f"{split.fingerprint} {_hashed_text(file.model)}".encode())
        for array in (file.mean, *by_full_name(file.weights).values()):
            digest.update(np.ascontiguousarray(array).data)
        self._made_from = digest.hexdigest()

    def find(
        self, places: Sequence[Path], top: int, figure: Path | None, on_error: OnError
    ) -> Iterator[dict[str, Any]]:
        """Yields each photo's result, as `--json` prints it."""
        # The photos are read first, so that a mistyped name is reported before the indexing.
        queries = open_images(places, self._net.preprocessing, on_error)
        batches = iter(Batches(queries, QUERIES_PER_SEARCH, "Searching"))
        if (first := next(batches, None)) is None:
            return
        split = self._split
        index = self._code_index(self._bits) if self._bits else self._feature_index()
        if skipped := index.skipped:
            log.info(f"{len(skipped):,} unreadable file(s) are not searched, such as {split.paths[skipped[0]]}.")

        drawn, split_rows = list[list[_Titled]](), np.delete(np.arange(len(split)), list(skipped))
        for numbers, squares in chain([first], batches):
            found, distances = index.nearest(self._net.features(squares), top)
            for number, square, rows, apart in zip(numbers, squares, split_rows[found], distances, strict=True):
                path = queries.paths[number]
                yield {"file": path, "neighbours": list(map(self._describe, rows.tolist(), apart.tolist()))}
                if figure and len(drawn) < MAX_PHOTOS:
                    nearest = [(split.picture(n), split.short_names[split.labels[n]]) for n in rows[:MAX_NEIGHBOURS]]
                    drawn.append([(queries.preprocessing.picture(square), Path(path).name), *nearest])
        if figure:
            save_photos(_draw_neighbours(drawn), len(drawn), figure, on_error)

    def _describe(self, row: int, distance: float) -> dict[str, str | float]:
        split, label = self._split, self._split.labels[row]
        key, name = split.classes[label], split.class_names[label]
        return {"index": row, "file": split.names[row], "class": key, "name": name, "distance": distance}

    def _feature_index(self) -> FeatureIndex:
        """Opens the index, or makes it. A file of another kind is refused on opening, and so is never replaced."""
        path, shape = self._path, self._shape
        if path.exists():
            if (index := FeatureIndex(path, shape)).made_from == self._made_from:
                return index
            del index  # which closes it, so that Windows lets it be replaced
        log.info("Indexing %s training images into %s, which later searches will use.", f"{shape[0]:,}", path)
        batches = Batches(self._split, self._net.batch_size, "Indexing")
        retrieval.write_features(path, self._made_from, shape, ((r, self._net.features(s)) for r, s in batches))
        if (index := FeatureIndex(path, shape)).made_from != self._made_from:
            raise AlexNetError(f"A search with other weights or data has just replaced {path}. Choose another --index.")
        return index

    def _code_index(self, bits: int) -> CodeIndex:
        path = self._path.with_suffix(f".{bits}-bit.h5")
        if path.exists() and (earlier := retrieval.read_codes(path, self._made_from, self._shape, bits)):
            return earlier
        images, width = (exact := self._feature_index()).shape
        log.info("Training an autoencoder for the %d-bit codes in %s.", bits, path)
        sample = exact.rows(_sample_rows(images, max(1, SAMPLE_VALUES // width)))
        encoder = train_encoder(sample, bits, self._net.devices[0])
        index = CodeIndex(encoder, np.concatenate([encoder(block) for block in exact.blocks()]), exact.skipped)
        retrieval.write_codes(path, self._made_from, index)

        (validation,) = self._validation
        ((_, queries),) = Batches(validation, TRIAL_QUERIES, "Comparing", _sample_rows(len(validation), TRIAL_QUERIES))
        log.info("%s", _compare_searches(exact, index, self._net.features(queries)))
        return index


def _hashed_text(model: ModelSpec) -> str:
    """Returns the model as the stored indexes hashed it. Newer keys count only if they differ from their defaults."""
    changed = model.training.model_dump(exclude_defaults=True).keys()
    training = {"warmup", "label_smoothing", "batch_norm_group", "mirrors"} - changed
    layers = {n: {"reads"} for n, layer in enumerate(model.layers) if layer.type == "lrn" and layer.reads == "own"}
    return model.model_dump_json(exclude={"training": training, "layers": layers})


def _draw_neighbours(rows: Sequence[Sequence[_Titled]]) -> Figure:
    """Draws the right of Figure 4. Each row is a query and then its neighbours."""
    across, down = len(rows[0]), len(rows)
    figure = Figure(figsize=(1.4 * across + 0.2, 1.6 * down), dpi=100)
    width = 1.4 / figure.get_figwidth()
    for row, images in enumerate(rows):
        for place, (square, title) in enumerate(images):
            left = 1 - (across - place) * width if place else 0  # the spare width sets the query apart
            axes = figure.add_axes((left + 0.02 * width, 1 - (row + 0.98) / down, 0.96 * width, 0.84 / down))
            axes.imshow(square)
            axes.set_title(caption(title, 20), size=8, pad=3)
            axes.set_axis_off()
    return figure


def _compare_searches(exact: FeatureIndex, codes: CodeIndex, queries: Floats) -> str:
    truth, found = exact.nearest(queries, TRIAL_NEIGHBOURS)[0], codes.nearest(queries, SHORTLIST)[0]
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
        f"{codes.codes.shape[1]:,} bytes an image against {2 * exact.shape[1]:,}, and {milliseconds(codes):,.1f} ms "
        f"a search against {milliseconds(exact):,.1f}."
    )


def _sample_rows(total: int, most: int) -> list[int]:
    return sorted(np.random.default_rng(0).choice(total, min(total, most), replace=False).tolist())
