"""The commands that learn: `train` and `adapt`."""

from pathlib import Path
from signal import SIGINT
from typing import TYPE_CHECKING, Any

import click

from alexnet_cupy.cli.options import PATH, Command, config_option, net_options, train_options, weights_flag
from alexnet_cupy.cli.terminal import say, say_table
from alexnet_cupy.config import TrainConfig
from alexnet_cupy.console import note
from alexnet_cupy.system import quote
from alexnet_cupy.training.signals import FROM_THE_START, Interruption

if TYPE_CHECKING:
    from alexnet_cupy.inference.estimates import Outcomes
    from alexnet_cupy.pipelines.jobs.train import Outcome


@click.command(cls=Command)
@train_options
def train(**flags: Any) -> None:
    """Train a network, or continue the run in the run folder.

    The batch size, epochs, learning rate, schedule and warm-up default to the model's own; for alexnet, 128, 90,
    0.01, steps and none. With --init the learning rate follows a cosine, and starts at a tenth of the model's or less.
    You can stop it at any time: the same command continues.

    alexnet-cupy train --gpus 0 1
    alexnet-cupy train --model mini --without lrn --run no-lrn
    alexnet-cupy train --init caffe --freeze conv5 --epochs 10 --run tuned
    alexnet-cupy train --gpus 0 1 2 3 --batch-size 256 --lr 0.02 --warmup 2
    """
    try:
        with Interruption().by(FROM_THE_START) as interruption:  # before the imports, which take a second
            from alexnet_cupy.pipelines.jobs.train import Caller, train

            signal = train(TrainConfig(**flags), Caller(interruption, _report)).signal
    except KeyboardInterrupt:
        note("Stopped by SIGINT.")
        signal = SIGINT
    if signal:
        raise SystemExit(128 + signal)


def _report(outcome: "Outcome") -> None:
    if outcome.signal:
        note(f"Stopped by {outcome.signal.name}, and saved. The same command continues.")
    for line in outcome.summary:
        say(line)
    if outcome.is_finished:
        _suggest_next(outcome.run, "eval", "--crops 10")


def _suggest_next(run: Path, command: str, words: str) -> None:
    weights = "" if run == Path("run") else f" --weights {quote(str(run / 'best.h5'))}"
    note(f"Next: `alexnet-cupy {command}{weights} {words}`, or `alexnet-cupy report {quote(str(run))}`.")


@click.command(cls=Command)
@config_option("data")
@weights_flag(default="caffe", help="The net to build on: a file, a run, caffe or torchvision.")
@click.option(
    "--layer", metavar="NAME", help="Fit to this layer's output, such as conv3.  [default: the last hidden one]"
)
@click.option("--run", type=PATH, default="run", metavar="DIR", help="Where best.h5 goes.")
@net_options(False, help="The centre crop, or the whole image.  [default: the better, for photos far from square]")
def adapt(run: Path, **flags: Any) -> None:
    """Make a classifier of your photos in a minute, from a net that knows ImageNet.

    Only a new last layer is fitted, in one pass over the photos. Thirty of each class are a good start. There is
    nothing to tune, and rare classes count as much as common ones. The other commands find the result in run/best.h5.

    alexnet-cupy adapt --data photos
    alexnet-cupy adapt --data photos --layer conv3 --run conv3
    """
    from alexnet_cupy.pipelines.jobs.adapt import adapt

    result = adapt(run=run, **flags)
    for line in result.summary(run):
        say(line)
    outcomes = result.outcomes
    rows = [_row(name, outcomes.among(outcomes.labels == n)) for n, name in enumerate(result.file.class_names)]
    say_table([("class", "photos", "wrong", "error", "95% interval"), *rows])
    _suggest_next(run, "predict", "PHOTO")


def _row(name: str, outcomes: "Outcomes") -> tuple[str, ...]:
    if not (photos := len(outcomes.photos)):
        return name, "0", "-", "-", "-"
    estimate = outcomes.errors.by_image
    return name, f"{photos:,}", f"{estimate.error * photos:,.0f}", estimate.percent, estimate.span
