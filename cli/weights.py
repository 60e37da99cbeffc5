"""The commands that describe and convert files: `info`, `import` and `export`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from alexnet_cupy.cli.options import PATH, output_option, weights_option
from alexnet_cupy.cli.terminal import say, say_table
from alexnet_cupy.console import note
from alexnet_cupy.errors import AlexNetError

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
    from alexnet_cupy.interchange.pretrained import PRETRAINED, locate
    from alexnet_cupy.models.reading import PRESETS, read_model

    if path is None:
        say_table([(name, str(file)) for name, file in PRESETS.items()], text_fields=2)
    elif path in PRESETS or path.lower().endswith(".toml"):
        _describe_model(read_model(path), IMAGENET_CLASSES)
    elif in_run := [file for name in ("last.h5", "best.h5") if (file := Path(path, name)).exists()]:
        _describe_weights(in_run[0])
    elif Path(path).is_dir():
        _describe_set(Path(path))
    elif Path(path).exists() or path in PRETRAINED:
        _describe_weights(locate(Path(path)))
    else:
        raise AlexNetError(f"There is no file, folder or preset called {path}. The presets are {', '.join(PRESETS)}.")


def _describe_set(folder: Path) -> None:
    import numpy as np

    from alexnet_cupy.pipelines.dataset.split import open_split, split_names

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
            f"run: {run.epochs} epochs of {run.train_images:,} images, batch {run.batch_size}, lr {run.lr:g} "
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


@click.command("import")
@click.argument("file", type=PATH)
@output_option("--out", [".h5"], "The weights file to write. It must not exist.", required=True)
@click.option("--classes", type=PATH, metavar="FILE", help="The outputs' names: a line for each, JSON, or imagenet.")
@click.option(
    "--preprocessing",
    type=click.Choice(["caffe", "torchvision"]),
    help="How an ONNX graph wants its pixels, unless `export` wrote it.",
)
def import_(file: Path, out: Path, classes: Path | None, preprocessing: str | None) -> None:
    """Make a weights file of an ONNX graph, or of torchvision's AlexNet.

    FILE ends in .onnx, .safetensors or, where PyTorch is installed, .pth. The published ImageNet weights need no
    import: give any command --weights caffe or --weights torchvision.

    \b
    Example:
      alexnet-cupy import caffenet-12.onnx --preprocessing caffe --classes imagenet --out caffenet.h5
      alexnet-cupy import checkpoint.pth --classes imagenet --out mine.h5
    """
    from alexnet_cupy.checkpoint.weights_file import write_weights
    from alexnet_cupy.interchange.importing import import_weights

    if out.exists():
        raise AlexNetError(f"{out} exists, and may hold trained weights. Delete it, or choose another --out.")
    imported = import_weights(file, classes, preprocessing)
    write_weights(out, imported)
    say(f"{out}: {imported.model.name}, with {len(imported.classes):,} classes.")
    if not classes and imported.class_names == [str(number) for number in range(len(imported.classes))]:
        hint = " If they are ImageNet's, give --classes imagenet." * (len(imported.classes) == 1000)
        note(f"The classes are only numbered. --classes names them, which `eval` needs.{hint}")


@click.command()
@weights_option
@output_option("--out", [".onnx", ".safetensors"], "Its ending chooses the format.", default="model.onnx")
def export(weights: Path | None, out: Path) -> None:
    """Write a network as ONNX or safetensors.

    The ONNX graph takes float32 (N, 3, crop, crop) RGB centre crops on 0..255, and returns probabilities.

    \b
    Example:
      alexnet-cupy export --weights run/best.h5 --out model.onnx
    """
    from alexnet_cupy.checkpoint.weights_file import default_weights_path, read_weights
    from alexnet_cupy.interchange.exporting import export_weights
    from alexnet_cupy.interchange.pretrained import locate

    weights = weights or default_weights_path()
    file = read_weights(locate(weights))
    export_weights(file, out)
    size, crop = file.model.input.size, file.model.input.crop
    say(f"{out}: {weights}, for the central {crop}x{crop} of {size}x{size} images, in {len(file.classes):,} classes.")
