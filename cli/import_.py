"""`alexnet-cupy import`"""

from pathlib import Path

import click

from alexnet_cupy.cli.options import PATH, output_option
from alexnet_cupy.cli.terminal import note, say
from alexnet_cupy.errors import AlexNetError


@click.command("import")
@click.argument("file", type=PATH)
@output_option("--out", [".h5"], "The weights file to write. It must not exist.", required=True)
@click.option("--classes", type=PATH, metavar="FILE", help="The outputs' names: a line for each, or JSON.")
def import_(file: Path, out: Path, classes: Path | None) -> None:
    """Make a weights file of torchvision's AlexNet.

    FILE is a .safetensors file or, where PyTorch is installed, a .pth file.

    \b
    Example:
      alexnet-cupy import alexnet-owt-7be5be79.pth --classes LOC_synset_mapping.txt --out imagenet.h5
    """
    from alexnet_cupy.checkpoint.weights_file import write_weights
    from alexnet_cupy.interchange.importing import import_weights

    if out.exists():
        raise AlexNetError(f"{out} exists, and may hold trained weights. Delete it, or choose another --out.")
    imported = import_weights(file, classes)
    write_weights(out, imported)
    say(f"{out}: {imported.model.name}, with {len(imported.classes):,} classes.")
    if not classes and imported.model.name == "torchvision" and imported.classes[0] == "0":
        note("The classes are only numbered. --classes names them, which `eval` needs.")
