"""`alexnet-cupy demo`"""

from pathlib import Path
from typing import Any

import click

from alexnet_cupy.cli.dump_filters import dump_filters
from alexnet_cupy.cli.options import DeviceCommand, device_options
from alexnet_cupy.cli.prepare import prepare
from alexnet_cupy.cli.terminal import note, say
from alexnet_cupy.cli.train import train

FOLDER = Path("demo")
SIZE, TRAIN_PER_CLASS, VAL_PER_CLASS, EPOCHS, RATE = 64, 400, 50, 15, 0.01


@click.command(cls=DeviceCommand)
@device_options
@click.pass_context
def demo(context: click.Context, /, **devices: Any) -> None:
    """Draw some pictures, train `mini` on them and show its filters.

    Everything goes into ./demo. It takes about two minutes on two cores.

    \b
    Example:
      alexnet-cupy demo
    """
    from alexnet_cupy.pipelines.preparing.synthetic import FIGURES, draw_photos

    photos, data, run, picture = (FOLDER / name for name in ("synthetic", "prepared", "run", "conv1.png"))
    say(f"The demo's pictures are synthetic, drawn into {photos}: {', '.join(FIGURES)}.")
    draw_photos(photos, SIZE, TRAIN_PER_CLASS, VAL_PER_CLASS)

    note(f"$ alexnet-cupy prepare --imagenet {photos} --out {data} --size {SIZE}")
    context.invoke(prepare, imagenet=photos, out=data, size=SIZE)
    note(f"$ alexnet-cupy train --data {data} --run {run} --model mini --epochs {EPOCHS} --lr {RATE}")
    context.invoke(train, data=data, run=run, model="mini", epochs=EPOCHS, lr=RATE, without=(), **devices)
    note(f"$ alexnet-cupy dump-filters conv1 --weights {run / 'best.h5'} --out {picture}")
    context.invoke(dump_filters, layer="conv1", weights=run / "best.h5", out=picture)
    say(f"Look at {picture} and {run / 'curves.png'}.")
