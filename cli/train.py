"""`alexnet-cupy train`"""

from functools import partial
from signal import SIGINT
from typing import TYPE_CHECKING, Any

import click

from alexnet_cupy.cli.options import (
    PATH,
    DeviceCommand,
    complete_model,
    data_option,
    device_options,
    feed_options,
    finite,
    precision_option,
)
from alexnet_cupy.cli.terminal import say
from alexnet_cupy.console.bars import preparing, progress
from alexnet_cupy.console.notes import note
from alexnet_cupy.training.signals import FROM_THE_START, Interruption

if TYPE_CHECKING:
    from alexnet_cupy.pipelines.jobs.train import Outcome


@click.command(cls=DeviceCommand)
@data_option
@click.option("--run", type=PATH, default="run", metavar="DIR", help="Where the weights and curves go.")
@click.option(
    "--model",
    metavar="NAME|FILE",
    shell_complete=complete_model,
    help="A preset (see `info`) or a TOML file.  [default: alexnet, or that of --init]",
)
@click.option("--init", type=PATH, metavar="FILE|NAME", help="Start from these weights: a file, caffe or torchvision.")
@click.option("--freeze", metavar="LAYER", help="Hold this layer, and all before it, as they are.")
@device_options
@click.option(
    "--gpus-per-replica",
    type=click.IntRange(1, 2),
    metavar="1|2",
    help="More GPUs than this make replicas.  [default: the model's columns]",
)
@click.option("--epochs", type=click.IntRange(1, 1_000_000), metavar="N", help="The schedule is stretched to fit.")
@click.option("--lr", type=click.FloatRange(0, min_open=True), callback=finite, metavar="X", help="Learning rate.")
@click.option("--schedule", type=click.Choice(["steps", "plateau", "cosine", "constant"]), help="How the rate falls.")
@click.option("--warmup", type=click.IntRange(0), metavar="N", help="Epochs over which the rate climbs.")
@click.option(
    "--balance/--no-balance",
    default=None,
    help="Show the classes equally often, and judge by the mean error per class.  [default: if they are uneven]",
)
@click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), default=0, metavar="N", help="For weights, order, crops and dropout."
)
@click.option(
    "--steps", type=click.IntRange(0), metavar="N", help="Save and stop at this step, leaving the schedule as it is."
)
@click.option(
    "--without",
    type=click.Choice(["lrn", "overlap", "dropout", "lighting", "crops", "mirrors"]),
    multiple=True,
    help="Leave out one of the paper's ideas. May be repeated.",
)
@click.option(
    "--activation",
    type=click.Choice(["relu", "tanh", "sigmoid"]),
    help="Replace the model's nonlinearity. cifar-figure1 shows ReLU's advantage; mini, where tanh seldom saturates, "
    "does not.",
)
@click.option("--tensorboard", is_flag=True, help="Also log to RUN/tensorboard.")
@precision_option
@feed_options
@click.option("--no-cache", is_flag=True, help="Stream the images, even if they would all fit on the device.")
def train(no_cache: bool, **flags: Any) -> None:
    """Train a network, or continue the run in the run folder.

    The batch size, epochs, rate, schedule and warm-up default to the model's own; for alexnet, 128, 90, 0.01, steps
    and none. With --init the rate falls along a cosine, from a tenth of that, or less if the features are large.

    Stop it at any time: the same command continues.

    \b
    Example:
      alexnet-cupy train --gpus 0 1
      alexnet-cupy train --model mini --without lrn --run no-lrn
      alexnet-cupy train --init caffe --freeze conv5 --epochs 10 --run tuned
      alexnet-cupy train --gpus 0 1 2 3 --batch-size 256 --lr 0.02 --warmup 2
    """
    try:
        with Interruption().by(FROM_THE_START) as interruption:  # before the imports, which take a second
            signal = _train(no_cache, flags, interruption).signal
    except KeyboardInterrupt:
        note("Stopped by SIGINT.")
        signal = SIGINT
    if signal:
        raise SystemExit(128 + signal)


def _train(no_cache: bool, flags: dict[str, Any], interruption: Interruption) -> "Outcome":
    from alexnet_cupy.pipelines.feeds.choice import FeedOptions
    from alexnet_cupy.pipelines.jobs.starting_point import Request
    from alexnet_cupy.pipelines.jobs.train import Caller, train
    from alexnet_cupy.replicas.placement import Placement

    placement = Placement(*(flags.pop(name) for name in Placement._fields))
    feed = FeedOptions(flags.pop("loader"), flags.pop("workers"), flags.pop("hw_decoder_load"), may_cache=not no_cache)
    return train(Request(**flags), placement, feed, Caller(preparing, partial(progress, "Step"), _report, interruption))


def _report(outcome: "Outcome") -> None:
    if outcome.signal:
        note(f"Stopped by {outcome.signal.name}, and saved. The same command continues.")
    for line in outcome.describe():
        say(line)
