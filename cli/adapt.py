"""`alexnet-cupy adapt`"""

from functools import partial
from pathlib import Path

import click

from alexnet_cupy.cli.options import PATH, DeviceCommand, data_option, device_options
from alexnet_cupy.cli.terminal import say
from alexnet_cupy.console.bars import fetching, preparing, progress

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
    from scipy.stats import binomtest

    from alexnet_cupy.backends.choice import choose_test_devices
    from alexnet_cupy.batch import with_top5
    from alexnet_cupy.inference.class_balance import are_uneven
    from alexnet_cupy.pipelines.jobs.adapt import Displays, adapt

    displays = Displays(fetching, preparing, partial(progress, "Looking"))
    result = adapt(weights, data, run, choose_test_devices(gpus, cpu), batch_size, displays)
    errors = f"{result.scorecard.error(1):.1%}{with_top5(result.scorecard.error(5), len(result.classes))}"
    say(f"{run / 'best.h5'}: validation error {errors} on {len(result.split):,} photos, with the centre crop.")
    if (photos := len(result.split)) < ROUGH_BELOW:
        low, high = binomtest(round(result.scorecard.error(1) * photos), photos).proportion_ci()
        say(f"So few photos measure it roughly: the true error may be {low:.0%} to {high:.0%} (a 95% interval).")
    if are_uneven(result.split.labels):
        say(f"The classes are uneven: {result.describe_classes()}.")
