"""`alexnet-cupy info`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from alexnet_cupy.cli.terminal import say, say_table
from alexnet_cupy.console.bars import fetching

if TYPE_CHECKING:
    from alexnet_cupy.models.schema import ModelSpec
    from alexnet_cupy.models.shapes import ShapedLayer

IMAGENET_CLASSES = 1000


@click.command()
@click.argument("path", required=False)
def info(path: str | None) -> None:
    """Describe a prepared set, a weights file, a run or a model.

    Without PATH, list the presets.

    \b
    Example:
      alexnet-cupy info alexnet
      alexnet-cupy info prepared
      alexnet-cupy info run/best.h5
    """
    from alexnet_cupy.errors import AlexNetError
    from alexnet_cupy.interchange.published import PUBLISHED, locate
    from alexnet_cupy.models.reading import PRESETS, read_model

    if path is None:
        say_table([(name, str(file)) for name, file in PRESETS.items()], text_fields=2)
    elif path in PRESETS or path.lower().endswith(".toml"):
        _describe_model(read_model(path), IMAGENET_CLASSES)
    elif (Path(path) / "last.h5").exists():
        _describe_weights(Path(path) / "last.h5")
    elif (Path(path) / "best.h5").exists():
        _describe_weights(Path(path) / "best.h5")
    elif Path(path).is_dir():
        _describe_set(Path(path))
    elif Path(path).exists() or path in PUBLISHED:
        _describe_weights(locate(Path(path), fetching))
    else:
        raise AlexNetError(f"There is no file, folder or preset called {path}. The presets are {', '.join(PRESETS)}.")


def _describe_set(folder: Path) -> None:
    import numpy as np

    from alexnet_cupy.pipelines.prepared.split import open_split, split_names

    splits = {name: open_split(folder, name) for name in split_names(folder)}
    train = splits["train"]
    say(f"{folder}: a prepared set of {train.size}x{train.size} images in {len(train.classes):,} classes")
    for name, split in splits.items():
        counts = np.bincount(split.labels, minlength=len(split.classes))
        say(f"{name}: {len(split):,} images, {counts.min():,} to {counts.max():,} per class")
    say(f"classes: {_some(train.class_names)}")
    say("mean colour: " + " ".join(f"{value:.1f}" for value in train.mean.mean(axis=(0, 1), dtype=float)))
    say("deviations along the colours' principal components: " + " ".join(f"{v**0.5:.1f}" for v in train.eigenvalues))


def _describe_weights(path: Path) -> None:
    from alexnet_cupy.batch import with_top5
    from alexnet_cupy.checkpoint.state import file_name
    from alexnet_cupy.checkpoint.weights_file import read_weights

    file = read_weights(path)
    say(f"{path}: weights at step {file.step:,}")
    if run := file.settings:
        say(
            f"run: {run.epochs} epochs of {run.train_images:,} images, batch {run.batch_size}, rate {run.lr:g} "
            f"({run.schedule}), seed {run.seed}, on {run.devices} in {run.precision}"
            + "".join(f", {phrase}" for phrase in run.departures)
        )
    if made := file.adaptation:
        error = f"validation error {made.val_top1_error:.1%}"
        say(f"adapted from {file_name(made.origin)} to {made.train_images:,} images; {error}")
    if file.state and file.state.history:
        last = file.state.history[-1]
        errors = f"{last.val_top1_error:.1%}{with_top5(last.val_top5_error, len(file.classes))}"
        say(f"validation error after epoch {last.epoch}: {errors}")
    say(f"classes: {_some(file.class_names)}")
    _describe_model(file.model, len(file.classes))


def _describe_model(model: "ModelSpec", classes: int) -> None:
    from alexnet_cupy.models.shapes import shape_layers

    layers, size, crop = shape_layers(model, classes), model.input.size, model.input.crop
    columns = "two columns" if model.columns == 2 else "one column"
    say(f"{model.name}: {columns}, {crop}x{crop} crops of {size}x{size} images, {classes:,} classes")
    rows = [
        (layer.name, _settings(layer), str(layer.output), layer.parameters, layer.multiply_adds) for layer in layers
    ]
    rows.append(("total", "", "", sum(row[3] for row in rows), sum(row[4] for row in rows)))
    cells = [(*row[:3], *(f"{count:,}" if count else "" for count in row[3:])) for row in rows]
    say("")
    say_table([("layer", "", "output", "parameters", "multiply-adds"), *cells], text_fields=2)


def _settings(layer: "ShapedLayer") -> str:
    from alexnet_cupy.models.schema import DropoutSpec, LrnSpec, NamedSpec, SlidingSpec

    spec, parts = layer.spec, []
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


def _some(names: list[str], shown: int = 10) -> str:
    return "; ".join(names[:shown]) + (f"; and {len(names) - shown:,} more" if len(names) > shown else "")
