"""`info`: describes a prepared set, a weights file, a run or a model."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from alexnet_cupy.checkpoint.run_folder import RunFolder
from alexnet_cupy.checkpoint.state import file_name
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.deep_samples import describe_range
from alexnet_cupy.inference.estimates import Errors, recorded_errors
from alexnet_cupy.interchange.pretrained import PRETRAINED, locate
from alexnet_cupy.models.reading import PRESETS, read_model
from alexnet_cupy.models.schema import DropoutSpec, LrnSpec, ModelSpec, NamedSpec, PoolSpec, SlidingSpec
from alexnet_cupy.models.shapes import ShapedLayer, shape_layers, stages_of
from alexnet_cupy.pipelines.dataset.split import open_split, split_names
from alexnet_cupy.published import IMAGENET_CLASSES

Description = tuple[list[str], list[Sequence[str]]]
"""Lines of text, and the table that follows them."""


def describe(name: str | None) -> Description:
    if name is None:
        return [], [(preset, str(file)) for preset, file in PRESETS.items()]
    if name in PRESETS or name.lower().endswith(".toml"):
        return _describe_model(read_model(name), IMAGENET_CLASSES)
    if (path := Path(name)).is_dir() and not RunFolder(path).files():
        return list(_describe_set(path)), []
    if not (path.exists() or name in PRETRAINED):
        raise AlexNetError(f"There is no file, folder or preset called {name}. The presets are {', '.join(PRESETS)}.")
    file, newest = read_weights(weights := locate(path)), RunFolder(path).progress()
    lines, table = _describe_model(file.model, len(file.classes))
    about = [f"{weights}: weights at step {file.step:,}", *_describe_training(file, recorded_errors(file, weights))]
    if newest and newest.settings:
        about.insert(1, f"the run has reached step {newest.step:,} of {newest.settings.total_steps:,}")
    return [*about, *(describe_range(*each) for each in file.sample_ranges.items()), *lines], table


def _describe_set(folder: Path) -> Iterator[str]:
    splits = {name: open_split(folder, name) for name in split_names(folder)}
    train = splits["train"]
    yield f"{folder}: a prepared set of {train.size}x{train.size} images in {len(train.classes):,} classes"
    for name, split in splits.items():
        counts = np.bincount(split.labels, minlength=len(split.classes))
        yield f"{name}: {len(split):,} images, {counts.min():,} to {counts.max():,} per class"
    yield _describe_classes(train.class_names)
    yield "mean colour: " + " ".join(f"{value:.1f}" for value in train.mean.mean(axis=(0, 1), dtype=float))
    yield "deviations along the colours' principal components: " + " ".join(f"{v**0.5:.1f}" for v in train.eigenvalues)


def _describe_training(file: WeightsFile, errors: Errors | None) -> Iterator[str]:
    if run := file.settings:
        recipe = f"{run.epochs} epochs of {run.train_images:,} images, batch {run.batch_size}, lr {run.lr:g}"
        where = f"on {run.devices} in {run.precision}"
        yield ", ".join([f"run: {recipe} ({run.schedule})", f"seed {run.seed}", where, *run.departures])
    if made := file.adaptation:
        yield f"adapted from the pretrained {file_name(made.origin)} to {made.train_images:,} images"
    if errors:
        kind = f"validation error after epoch {len(file.state.history)}" if file.state else "cross-validation error"
        yield " ".join([f"{kind}: {errors.by_image}.", *errors.others()])
    yield _describe_classes(file.class_names)


def _describe_classes(names: list[str], shown: int = 10) -> str:
    return "classes: " + "; ".join(names[:shown]) + (f"; and {len(names) - shown:,} more" if names[shown:] else "")


def _describe_model(model: ModelSpec, classes: int) -> Description:
    layers, size, crop = shape_layers(model, classes), model.input.size, model.input.crop
    columns = "two columns" if model.columns == 2 else "one column"
    view = f"{crop}x{crop} " + ("whole images" if model.input.resize == "whole" else f"crops of {size}x{size} images")
    heading = f"{model.name}: {columns}, {view}, {classes:,} classes" + ", no mirrors" * (not model.training.mirrors)
    names = {stage.number: stage.name for stage in stages_of(model, classes) if not stage.layer.arrays}
    rows = [
        (names.get(number, layer.name), _settings(layer), str(layer.output), layer.parameters, layer.multiply_adds)
        for number, layer in enumerate(layers)
    ]
    rows.append(("total", "", "", sum(row[3] for row in rows), sum(row[4] for row in rows)))
    cells = [(*row[:3], *(f"{count:,}" if count else "" for count in row[3:])) for row in rows]
    return [heading, ""], [("layer", "", "output", "parameters", "multiply-adds"), *cells]


def _settings(layer: ShapedLayer) -> str:
    spec, parts = layer.spec, list[str]()
    if isinstance(spec, LrnSpec | PoolSpec):
        parts.append(spec.type)
    if isinstance(spec, SlidingSpec):
        parts.append(f"{spec.kernel}x{spec.kernel}/{spec.stride}")
    if spec.type == "local":
        parts.append("unshared")
    if spec.type == "batch_norm":
        parts.append("by batch")
    if layer.groups > 1:
        parts.append("own column")
    if isinstance(spec, NamedSpec) and spec.activation != "none":
        parts.append(spec.activation)
    if isinstance(spec, LrnSpec):
        parts.append(f"k {spec.k:g}, n {spec.n}, alpha {spec.alpha:g}" + ", both columns" * (spec.reads == "all"))
    if isinstance(spec, DropoutSpec):
        parts.append(f"{spec.probability:g}")
    return ", ".join(parts)
