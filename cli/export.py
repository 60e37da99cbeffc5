"""`alexnet-cupy export`"""

from pathlib import Path

import click

from alexnet_cupy.cli.options import output_option, weights_option
from alexnet_cupy.cli.terminal import say
from alexnet_cupy.console.bars import fetching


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
    from alexnet_cupy.interchange.published import locate

    file = read_weights(locate(weights := weights or default_weights_path(), fetching))
    export_weights(file, out)
    size, crop = file.model.input.size, file.model.input.crop
    say(f"{out}: {weights}, for the central {crop}x{crop} of {size}x{size} images, in {len(file.classes):,} classes.")
