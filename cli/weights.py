"""The commands that describe and convert files: `info`, `import` and `export`."""

from pathlib import Path

import click

from alexnet_cupy.cli.options import PATH, Command, config_option, output_option, weights_option
from alexnet_cupy.cli.terminal import say, say_table
from alexnet_cupy.config import Fit
from alexnet_cupy.console import note
from alexnet_cupy.errors import AlexNetError


@click.command(cls=Command)
@click.argument("path", required=False)
def info(path: str | None) -> None:
    """Describe a prepared set, a weights file, a run or a model.

    Without PATH, list the presets.

    alexnet-cupy info alexnet
    alexnet-cupy info prepared
    alexnet-cupy info run/best.h5
    """
    from alexnet_cupy.pipelines.jobs.info import describe

    lines, table = describe(path)
    for line in lines:
        say(line)
    say_table(table, text_fields=2)


@click.command("import", Command)
@click.argument("file", type=PATH)
@output_option("--out", [".h5"], "The weights file to write. It must not exist.", required=True)
@click.option("--classes", type=PATH, metavar="FILE", help="The outputs' names: a line for each, JSON, or imagenet.")
@click.option(
    "--preprocessing",
    type=click.Choice(["caffe", "torchvision", "0..1"]),
    help="How an ONNX graph wants its pixels, unless `export` wrote it.",
)
def import_(file: Path, out: Path, classes: Path | None, preprocessing: str | None) -> None:
    """Make a weights file of an ONNX graph, or of torchvision's AlexNet.

    FILE ends in .onnx, .safetensors or, where PyTorch is installed, .pth. The published ImageNet weights need no
    import: give any command --weights caffe or --weights torchvision.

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


@click.command(cls=Command)
@weights_option
@output_option("--out", [".onnx", ".safetensors"], "Its ending chooses the format.", default="model.onnx")
@config_option("fit")
def export(weights: Path | None, out: Path, fit: Fit | None) -> None:
    """Write a network as ONNX or safetensors.

    The ONNX graph takes float32 (N, 3, crop, crop) RGB images on 0..255, and returns probabilities.

    alexnet-cupy export --weights run/best.h5 --out model.onnx
    """
    from alexnet_cupy.checkpoint.weights_file import read_weights
    from alexnet_cupy.interchange.exporting import export_weights
    from alexnet_cupy.interchange.pretrained import file_or_name, locate

    weights = file_or_name(weights)
    file = read_weights(locate(weights)).seeing(fit)
    export_weights(file, out)
    size, crop = file.model.input.size, file.model.input.crop
    view = f"the central {crop}x{crop} of {size}x{size} images"
    view = f"the whole image scaled to {crop}x{crop}" if file.preprocessing.fit == "whole" else view
    say(f"{out}: {weights}, for {view}, in {len(file.classes):,} classes.")
