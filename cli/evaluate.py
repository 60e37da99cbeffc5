"""`alexnet-cupy eval`"""

import json
from pathlib import Path

import click

from alexnet_cupy.cli.options import DeviceCommand, data_option, device_options, ensemble_options, output_option
from alexnet_cupy.cli.terminal import say
from alexnet_cupy.console.bars import fetching, preparing, progress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.paths import is_same_place


@click.command("eval", cls=DeviceCommand)
@ensemble_options
@data_option
@click.option("--split", metavar="NAME", help="train, val or test.  [default: val; of photos with no splits, all]")
@output_option("--per-class", [".csv"], "Write each class's errors here, as CSV.")
@output_option("--predictions", [".csv"], "Write each image's five best guesses here, as CSV.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@device_options
def evaluate(
    weights: tuple[Path, ...],
    crops: int,
    data: Path,
    split: str | None,
    per_class: Path | None,
    predictions: Path | None,
    as_json: bool,
    gpus: list[int],
    cpu: bool,
    batch_size: int | None,
) -> None:
    """Measure the top-1 and top-5 error, as in the paper's tables.

    Photos that the net has learnt from are left out, except with --split train.

    \b
    Example:
      alexnet-cupy eval --crops 10
      alexnet-cupy eval --data heldout --predictions guesses.csv
      alexnet-cupy eval --weights a/best.h5 --weights b/best.h5 --per-class errors.csv
    """
    from alexnet_cupy.backends.choice import choose_test_devices
    from alexnet_cupy.batch import has_top5
    from alexnet_cupy.checkpoint.weights_file import default_weights_path
    from alexnet_cupy.inference.class_balance import are_uneven
    from alexnet_cupy.inference.classifier import Ensemble
    from alexnet_cupy.interchange.published import locate
    from alexnet_cupy.pipelines.jobs.data import batches_to_score, open_to_score
    from alexnet_cupy.pipelines.jobs.evaluate import score_split

    if per_class and predictions and is_same_place(per_class, predictions):
        raise AlexNetError(f"--per-class and --predictions would both write {per_class}. Give two names.")
    paths = weights or (default_weights_path(),)
    ensemble = Ensemble([locate(path, fetching) for path in paths], choose_test_devices(gpus, cpu), batch_size)
    images, split = open_to_score(data, split, ensemble.members, preparing)
    with progress("Scoring") as show:
        evaluation = score_split(ensemble, batches := batches_to_score(images, split, ensemble, show), crops)

    top1, top5 = evaluation.scorecard.error(1), evaluation.scorecard.error(5)
    is_uneven = are_uneven(evaluation.scorecard.labels)
    if as_json:
        by_class = {"mean_class_error": evaluation.scorecard.mean_class_error} if is_uneven else {}
        protocol = {"split": split, "crops": crops, "weights": list(map(str, paths))}
        counts = {"images": len(batches.rows), "seen": batches.seen}
        click.echo(json.dumps({**counts, "top1_error": top1, "top5_error": top5, **by_class, **protocol}))
    else:
        nets = f"the mean of {len(paths)} nets" if len(paths) > 1 else str(paths[0])
        view = "the centre crop" if crops == 1 else "ten crops"
        if crops > 1 and not any(member.model.training.mirrors for member in ensemble.members):
            view = "five crops, since mirrors would mislead it"
        errors = f"top-1 error {top1:.2%}" + (f", top-5 error {top5:.2%}" if has_top5(len(ensemble.classes)) else "")
        say(f"{errors}: {nets}, {view}, {batches.describe(split, 'images')} of {data}")
        if batches.seen:
            say(batches.describe_seen())
        if is_uneven:
            say(evaluation.describe_classes())
    if per_class:
        evaluation.write_class_errors(per_class)
    if predictions:
        evaluation.write_predictions(predictions)
