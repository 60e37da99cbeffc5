"""`alexnet-cupy demo`"""

from pathlib import Path

import click

from alexnet_cupy.cli.options import Command, device_options
from alexnet_cupy.cli.prepare import prepare
from alexnet_cupy.cli.runs import report
from alexnet_cupy.cli.show import dump_filters
from alexnet_cupy.cli.terminal import say
from alexnet_cupy.cli.train import train
from alexnet_cupy.console import note
from alexnet_cupy.files.outputs import require_replaceable

FOLDER = Path("demo")
SIZE, TRAIN_PER_CLASS, VAL_PER_CLASS = 64, 400, 50
RECIPE = {"epochs": 3, "lr": 0.01, "schedule": "cosine", "batch_size": 32}


@click.command(cls=Command)
@device_options
@click.pass_context
def demo(context: click.Context, /, gpus: list[int], cpu: bool, batch_size: int | None) -> None:
    """Draw some pictures, train `mini` on them, and report on it.

    Everything goes into ./demo. It takes under a minute on two cores.

    alexnet-cupy demo
    """
    from alexnet_cupy.pipelines.dataset.examples import FIGURES, draw_photos

    names = ("synthetic", "prepared", "run", "conv1.png", "report.html")
    photos, data, run, picture, page = (FOLDER / name for name in names)
    for out in (picture, page):
        require_replaceable(out, "demo")
    say(f"The demo's pictures are synthetic, drawn into {photos}: {', '.join(FIGURES)}.")
    draw_photos(photos, SIZE, TRAIN_PER_CLASS, VAL_PER_CLASS)

    note(f"$ alexnet-cupy prepare --imagenet {photos} --out {data} --size {SIZE}")
    context.invoke(prepare, imagenet=photos, out=data, size=SIZE)
    recipe = RECIPE | ({"batch_size": batch_size} if batch_size else {})
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in recipe.items())
    note(f"$ alexnet-cupy train --data {data} --run {run} --model mini {flags}")
    context.invoke(train, data=data, run=run, model="mini", gpus=gpus, cpu=cpu, **recipe)
    note(f"$ alexnet-cupy dump-filters conv1 --weights {run / 'best.h5'} --out {picture}")
    context.invoke(dump_filters, layer="conv1", weights=run / "best.h5", out=picture)
    note(f"$ alexnet-cupy report {run} --data {data} --out {page}")
    context.invoke(report, runs=(run,), data=data, out=page, gpus=gpus[:1], cpu=cpu)
