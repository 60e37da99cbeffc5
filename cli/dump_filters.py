"""`alexnet-cupy dump-filters`"""

from pathlib import Path

import click

from alexnet_cupy.cli.options import default_picture, output_option, weights_option
from alexnet_cupy.cli.terminal import say
from alexnet_cupy.console.bars import fetching
from alexnet_cupy.files.outputs import PICTURES


@click.command("dump-filters")
@click.argument("layer")
@weights_option
@output_option("--out", PICTURES, "The picture to write.  [default: LAYER.png]")
def dump_filters(layer: str, weights: Path | None, out: Path | None) -> None:
    """Draw a convolution's filters, as in the paper's Figure 3.

    The first column's filters are above the second's. The first layer is in colour. In the others each filter
    is a block of grey tiles, one for each input channel.

    \b
    Example:
      alexnet-cupy dump-filters conv1
      alexnet-cupy dump-filters conv1 --weights caffe
    """
    from alexnet_cupy.checkpoint.weights_file import default_weights_path, read_weights
    from alexnet_cupy.figures.filters import colour_shares, draw_filters
    from alexnet_cupy.figures.saving import save_picture
    from alexnet_cupy.interchange.published import locate

    weights, out = weights or default_weights_path(), out or default_picture(layer)
    file = read_weights(locate(weights, fetching))
    save_picture(draw_filters(file, layer), out)
    when = f", at step {file.step:,}" if file.settings else ""
    say(f"{out}: the {len(file.weights[layer]['weight'])} filters of {layer} in {weights}{when}.")
    if layer == next(iter(file.weights)):
        shares = colour_shares(file.weights[layer]["weight"], file.model.columns)
        by_column = ", ".join(f"{share:.0%} in column {column}" for column, share in enumerate(shares))
        say(f"Colour's share of their energy: {by_column}. Grey filters have 0%, and random ones 67%.")
