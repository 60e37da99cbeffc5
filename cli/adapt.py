"""`alexnet-cupy adapt`"""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from alexnet_cupy.cli.options import PATH, DeviceCommand, data_option, device_options
from alexnet_cupy.cli.terminal import say, say_table
from alexnet_cupy.console.bars import fetching, preparing, progress

if TYPE_CHECKING:
    from alexnet_cupy.pipelines.jobs.adapt import Adapted

ROUGH_BELOW = 100
"""Validation photos. With as many, the error is good to about ten points."""


@click.command(cls=DeviceCommand)
@data_option
@click.option(
    "--weights",
    type=PATH,
    default="caffe",
    metavar="FILE|NAME",
    help="The net to build on: a file, caffe or torchvision.",
)
@click.option("--run", type=PATH, default="run", metavar="DIR", help="Where best.h5 goes.")
@device_options
def adapt(data: Path, weights: Path, run: Path, gpus: list[int], cpu: bool, batch_size: int | None) -> None:
    """Make a classifier of your photos in a minute, from a net that knows ImageNet.

    Only a new last layer is fitted, in one pass over the photos. Thirty of each class are a good start. There is
    nothing to tune, and rare classes count as much as common ones. The other commands find the result in run/best.h5.

    \b
    Example:
      alexnet-cupy adapt --data photos
    """
    from alexnet_cupy.backends.choice import choose_test_devices
    from alexnet_cupy.batch import with_top5
    from alexnet_cupy.inference.class_balance import are_uneven
    from alexnet_cupy.pipelines.jobs.adapt import Displays, adapt

    displays = Displays(fetching, preparing, partial(progress, "Looking"))
    result = adapt(weights, data, run, choose_test_devices(gpus, cpu), batch_size, displays)
    card, names, (low, high) = result.scorecard, result.class_names, result.interval
    errors = f"{card.error(1):.1%}{with_top5(card.error(5), len(names))}"
    say(f"{run / 'best.h5'}: cross-validation error {errors} on {len(card.labels):,} photos, with the centre crop.")
    say(f"Each was scored by a fit without it. The true error may be {low:.0%} to {high:.0%} (a 95% interval).")
    if ROUGH_BELOW <= (count := result.is_validation.sum()) < len(card.labels):
        held_out = result.among(result.is_validation).scorecard
        say(f"On the {count:,} validation photos alone it is {held_out.error(1):.1%}.")
    if are_uneven(card.labels):
        say(f"The classes are uneven. The mean error per class is {card.mean_class_error:.1%}.")
    rows = [_row(name, result.among(card.labels == label)) for label, name in enumerate(names)]
    say_table([("class", "photos", "wrong", "error", "95% interval"), *rows])


def _row(name: str, result: "Adapted") -> tuple[str, ...]:
    if not (photos := len(result.groups)):
        return name, "0", "-", "-", "-"
    error, (low, high) = result.scorecard.error(1), result.interval
    return name, f"{photos:,}", f"{error * photos:,.0f}", f"{error:.1%}", f"{low:.0%} to {high:.0%}"
