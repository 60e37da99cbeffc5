"""`alexnet-cupy prepare`"""

from pathlib import Path
from typing import Any

import click

from alexnet_cupy.cli.options import PATH, Command
from alexnet_cupy.cli.terminal import say


@click.command(cls=Command)
@click.option("--imagenet", type=PATH, metavar="DIR", help="ImageNet as downloaded, or your own photos.")
@click.option(
    "--download",
    type=click.Choice(["imagenette", "cifar10"]),
    help="Fetch ten of ImageNet's classes, or CIFAR-10, instead.",
)
@click.option("--out", type=PATH, metavar="DIR", default="prepared", help="Where to write the set.")
@click.option(
    "--size", type=int, help="Side of the stored squares, in pixels.  [default: 256; CIFAR's and MNIST's own]"
)
@click.option("--layout", metavar="PATTERN", help='What the images\' paths mean, such as "{group}/{class}/*".')
@click.option(
    "--labels", type=PATH, metavar="FILE", help="A table of file names and classes, or `folders` if those count."
)
@click.option("--file-column", metavar="NAME", help="The table's column of files: its header, or its number from 1.")
@click.option("--label-column", metavar="NAME", help="Its column of classes, likewise.")
@click.option(
    "--class-depth", type=click.IntRange(1, 64), metavar="N", help="The classes are the folders N levels down."
)
@click.option(
    "--group-by",
    metavar="COLUMN",
    help="Rows with one value here stay in one split. `none` relates only exact duplicates.",
)
@click.option(
    "--val-fraction",
    type=float,
    metavar="F",
    help="Validate on this part of each training class.  [default: 0.1 if there is no validation split]",
)
@click.option(
    "--raw", is_flag=True, help="Also store the decoded pixels, for a GPU that outruns the decoder. Alone, add them."
)
@click.option(
    "--workers",
    type=click.IntRange(1),
    metavar="N",
    help="Processes. The set is the same.  [default: one per core, if memory allows]",
)
def prepare(
    imagenet: Path | None, download: str | None, out: Path, size: int | None, raw: bool, workers: int | None, **how: Any
) -> None:
    """Resize and pack photos for training.

    Archives are read in place. If the layout is not clear, it offers some. In --layout, * matches within one
    name, ** any folders, {class}, {split} and {group} within one name, and {class/} one or more folders.
    A name after " !" is left out. If the command is interrupted, run it again and it continues.

    alexnet-cupy prepare --imagenet /data
    alexnet-cupy prepare --imagenet photos --labels labels.csv --size 64
    alexnet-cupy prepare --imagenet photos --layout "{class}/*"
    alexnet-cupy prepare --download imagenette
    alexnet-cupy prepare --raw
    """
    from alexnet_cupy.pipelines.dataset import examples, prepare
    from alexnet_cupy.pipelines.sources.table import Flags

    flags = Flags(**how)
    if raw and imagenet is None and download is None:
        if given := [name for name, value in {"size": size, **flags._asdict()}.items() if value is not None]:
            flag = given[0].replace("_", "-")
            raise click.UsageError(f"--{flag} needs --imagenet or --download: a set is not changed.")
        prepare.add_raw(out, workers, announce=say)
        say(f"{out} has its raw pixels, which `train` will use.")
    elif (imagenet is None) == (download is None):
        raise click.UsageError("Give either --imagenet DIR or --download NAME.")
    else:
        photos = imagenet or examples.download(str(download))
        prepare.prepare(photos, out, size, flags, raw=raw, workers=workers, announce=say)
