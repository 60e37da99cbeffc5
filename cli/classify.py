"""The commands that use a trained network: `eval`, `predict` and `neighbours`."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from alexnet_cupy.cli.options import (
    DeviceCommand,
    data_option,
    device_options,
    ensemble_options,
    images_argument,
    output_option,
    weights_option,
)
from alexnet_cupy.cli.terminal import BadFiles, say
from alexnet_cupy.console import note, progress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.locking import is_same_place
from alexnet_cupy.files.outputs import PICTURES, Row, growing_csv

if TYPE_CHECKING:
    from alexnet_cupy.pipelines.jobs.data import Images

QUERIES_PER_SEARCH = 256
"""Each search reads the whole index, so it is shared by many photos."""


@click.command("eval", cls=DeviceCommand)
@ensemble_options
@data_option
@click.option("--split", metavar="NAME", help="train, val or test.  [default: val; of photos with no splits, all]")
@output_option("--per-class", [".csv"], "Write each class's errors here, as CSV.")
@output_option("--predictions", [".csv"], "Write each image's five best predictions here, as CSV.")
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
    from alexnet_cupy.backends.devices import choose_test_devices
    from alexnet_cupy.batch import has_top5
    from alexnet_cupy.checkpoint.weights_file import default_weights_path
    from alexnet_cupy.inference.classifier import Ensemble
    from alexnet_cupy.inference.metrics import are_uneven
    from alexnet_cupy.interchange.pretrained import locate
    from alexnet_cupy.pipelines.jobs.data import batches_to_score, open_to_score
    from alexnet_cupy.pipelines.jobs.evaluate import score_split

    if per_class and predictions and is_same_place(per_class, predictions):
        raise AlexNetError(f"--per-class and --predictions would both write {per_class}. Give two names.")
    paths = weights or (default_weights_path(),)
    ensemble = Ensemble([locate(path) for path in paths], choose_test_devices(gpus, cpu), batch_size)
    images, split = open_to_score(data, split, ensemble.members)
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


@click.command(cls=DeviceCommand)
@images_argument
@ensemble_options
@click.option("--top", type=click.IntRange(1), default=5, metavar="N", help="Classes to list for each photo.")
@output_option("--figure", PICTURES, "Draw the first 32 photos above their five bars, as in Figure 4.")
@output_option("--csv", [".csv"], "Write each photo's predictions here too, as CSV, while it works.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
@device_options
def predict(
    images: tuple[Path, ...],
    weights: tuple[Path, ...],
    crops: int,
    top: int,
    figure: Path | None,
    csv: Path | None,
    as_json: bool,
    gpus: list[int],
    cpu: bool,
    batch_size: int | None,
) -> None:
    """Classify photos, given as files or folders.

    A file that cannot be read is reported, the rest are classified, and the status is 1.

    \b
    Example:
      alexnet-cupy predict cat.jpg --weights caffe
      alexnet-cupy predict cat.jpg holiday/ --figure guesses.png
    """
    from alexnet_cupy.backends.devices import choose_test_devices
    from alexnet_cupy.checkpoint.weights_file import default_weights_path
    from alexnet_cupy.figures.drawing import save_picture
    from alexnet_cupy.figures.figure4 import BARS, MAX_PHOTOS, Verdict, draw_verdicts
    from alexnet_cupy.inference.classifier import Ensemble
    from alexnet_cupy.inference.metrics import top_predictions
    from alexnet_cupy.interchange.pretrained import locate
    from alexnet_cupy.pipelines.jobs.data import find_photos, label_from_path, read_photos

    files = [locate(path) for path in weights] or [default_weights_path()]
    ensemble = Ensemble(files, choose_test_devices(gpus, cpu), batch_size)
    keys, names, bad_files = ensemble.classes, ensemble.class_names, BadFiles()
    results, verdicts, done = [], list[Verdict](), 0
    paths, ranks = find_photos(images, bad_files.report), range(1, min(top, len(keys)) + 1)
    header = ["file", *(f"{what}{rank}" for rank in ranks for what in ("guess", "name", "probability"))]
    with progress("Classifying") as show, growing_csv(csv, header) if csv else nullcontext() as add_rows:
        for photos in read_photos(paths, ensemble.members, bad_files.report, ensemble.batch_size):
            best = top_predictions(ensemble.probabilities(photos.squares, crops), max(top, BARS))
            ranked = []
            for path, square, predictions, probabilities in zip(photos.paths, photos.squares[0], *best, strict=True):
                listed = zip(predictions[:top], probabilities[:top].tolist(), strict=True)
                ranking = [{"class": keys[guess], "name": names[guess], "probability": p} for guess, p in listed]
                ranked.append({"file": str(path), "predictions": ranking})
                if len(verdicts) < MAX_PHOTOS:
                    verdicts.append(Verdict(square, label_from_path(path, keys), predictions, probabilities))
            if add_rows:
                add_rows(map(_as_row, ranked))
            if as_json:
                results += ranked
            else:
                _print(ranked)
            show(done := done + len(ranked), len(paths), "")

    if as_json:
        click.echo(json.dumps(results))
    if figure and verdicts:
        save_picture(draw_verdicts(verdicts, ensemble.members[0].short_names), figure)
        note(f"{figure}: the first {len(verdicts)} photo(s).")
    bad_files.exit_if_any()


def _as_row(result: dict[str, Any]) -> Row:
    predictions = ((guess["class"], guess["name"], round(guess["probability"], 6)) for guess in result["predictions"])
    return [result["file"], *(cell for guess in predictions for cell in guess)]


def _print(results: list[dict[str, Any]]) -> None:
    for result in results:
        say(result["file"])
        for guess in result["predictions"]:
            say(f"  {guess['probability']:6.1%}  {guess['name']}")


def _whole_bytes(context: click.Context, option: click.Parameter, bits: int | None) -> int | None:
    if bits and bits % 8:
        raise click.BadParameter(f"{bits} is not a multiple of 8.")
    return bits


@click.command(cls=DeviceCommand)
@images_argument
@weights_option
@data_option
@click.option("--top", type=click.IntRange(1, 1000), default=6, metavar="N", help="Neighbours of each photo.")
@click.option(
    "--codes",
    type=click.IntRange(8, 4096),
    callback=_whole_bytes,
    metavar="BITS",
    help="Search an autoencoder's binary codes of this length instead, such as 256.",
)
@output_option("--index", [".h5"], "Where the features are kept.  [default: beside the weights]")
@output_option("--figure", PICTURES, "Draw the first 32 photos beside their neighbours, as in Figure 4.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
@device_options
def neighbours(
    images: tuple[Path, ...],
    weights: Path | None,
    data: Path,
    top: int,
    codes: int | None,
    index: Path | None,
    figure: Path | None,
    as_json: bool,
    gpus: list[int],
    cpu: bool,
    batch_size: int | None,
) -> None:
    """Find the training images that look most like some photos.

    Likeness is nearness in the last hidden layer. The first search indexes the training set.

    \b
    Example:
      alexnet-cupy neighbours cat.jpg --figure alike.png
    """
    from alexnet_cupy.backends.devices import choose_test_devices
    from alexnet_cupy.checkpoint.weights_file import default_weights_path, read_weights
    from alexnet_cupy.figures.drawing import save_picture
    from alexnet_cupy.figures.figure4 import MAX_NEIGHBOURS, MAX_PHOTOS, Titled, draw_neighbours
    from alexnet_cupy.inference.classifier import Classifier
    from alexnet_cupy.interchange.pretrained import locate
    from alexnet_cupy.pipelines.dataset.split import require_fit
    from alexnet_cupy.pipelines.jobs.data import find_photos, open_to_search, read_photos
    from alexnet_cupy.pipelines.jobs.neighbours import Indexer

    bad_files, weights = BadFiles(), locate(weights or default_weights_path())
    file, devices = read_weights(weights), choose_test_devices(gpus, cpu)
    classifier = Classifier(file, devices, batch_size)
    require_fit(file.model, split := open_to_search(data, "train", classifier))
    held_out = open_to_search(data, "val", classifier) if codes else None
    # The photos are read first, so that a mistyped name is heard of before the indexing and not after it.
    paths = find_photos(images, bad_files.report)
    batches = read_photos(paths, [classifier], bad_files.report, QUERIES_PER_SEARCH)
    if (photos := next(batches, None)) is None:
        if as_json:
            click.echo("[]")
        raise SystemExit(1)

    with progress("Indexing") as show:
        indexer = Indexer(file, classifier, split, index or weights.with_suffix(".features.h5"), show)
        search = indexer.codes(codes, devices[0], held_out) if codes and held_out else indexer.features()
    if search.skipped:
        note(f"{len(search.skipped):,} unreadable file(s) are not searched, such as {split.paths[search.skipped[0]]}.")

    results, places = [], indexer.places(search)
    pictures: list[list[Titled]] = []
    while photos:
        found, apart = search.nearest(classifier.features(photos.squares[0]), top)
        for path, square, rows, distances in zip(photos.paths, photos.squares[0], places[found], apart, strict=True):
            near = [_describe(split, row, distance) for row, distance in zip(rows, distances.tolist(), strict=True)]
            if as_json:
                results.append({"file": str(path), "neighbours": near})
            else:
                say(str(path))
                for image in near:
                    say(f"  {image['distance']:8.4g}  {image['file']}  {image['name']}")
            if figure and len(pictures) < MAX_PHOTOS:
                shown = [(split.image(row), split.short_names[split.labels[row]]) for row in rows[:MAX_NEIGHBOURS]]
                pictures.append([(square, path.name), *shown])
        photos = next(batches, None)

    if as_json:
        click.echo(json.dumps(results))
    if figure:
        save_picture(draw_neighbours(pictures), figure)
        note(f"{figure}: the first {len(pictures)} photo(s).")
    bad_files.exit_if_any()


def _describe(split: "Images", row: int, distance: float) -> dict[str, str | float]:
    label = split.labels[row]
    key, name = split.classes[label], split.class_names[label]
    return {"index": int(row), "file": split.names[row], "class": key, "name": name, "distance": distance}
