"""The commands that use a trained network: `eval`, `predict`, `features` and `neighbours`."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from alexnet_cupy.cli import options
from alexnet_cupy.cli.options import Command, EnsembleCommand, default_picture, net_options, output_option
from alexnet_cupy.cli.terminal import BadFiles, say
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.outputs import PICTURES, is_same_place
from alexnet_cupy.text import some

Paths = tuple[Path, ...]


@click.command("eval", cls=EnsembleCommand)
@options.ensemble_options
@options.data_option
@options.split_option
@output_option("--per-class", [".csv"], "Write each class's errors here, as CSV.")
@output_option("--predictions", [".csv"], "Write each image's five best predictions here, as CSV.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def evaluate(
    data: Path | None, split: str | None, per_class: Path | None, predictions: Path | None, as_json: bool, **flags: Any
) -> None:
    """Measure the top-1 and top-5 error, as in the paper's tables.

    Photos that the net has learnt from are left out, except with --split train.

    alexnet-cupy eval --crops 10
    alexnet-cupy eval --data heldout --predictions predictions.csv
    alexnet-cupy eval --weights seed-* --per-class errors.csv
    """
    from alexnet_cupy.pipelines.jobs.data import open_ensemble, open_to_score
    from alexnet_cupy.pipelines.jobs.evaluate import score_split

    if per_class and predictions and is_same_place(per_class, predictions):
        raise AlexNetError(f"--per-class and --predictions would both write {per_class}. Give two names.")
    ensemble = open_ensemble(**flags)
    evaluation = score_split(ensemble, open_to_score(data, split, ensemble.members), flags["crops"])
    if as_json:
        click.echo(json.dumps(evaluation.summary()))
    else:
        for line in evaluation.describe():
            say(line)
    if per_class:
        evaluation.write_class_errors(per_class)
    if predictions:
        evaluation.write_predictions(predictions)


@click.command(cls=EnsembleCommand)
@options.images_argument
@options.ensemble_options
@click.option("--top", type=click.IntRange(1), default=5, metavar="N", help="Classes to list for each photo.")
@output_option("--figure", PICTURES, "Draw the first 32 photos above their five bars, as in Figure 4.")
@output_option("--csv", [".csv"], "Write each photo's predictions here too, as CSV, while it works.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
def predict(images: Paths, top: int, figure: Path | None, csv: Path | None, as_json: bool, **flags: Any) -> None:
    """Classify photos, given as files, folders or archives.

    A file that cannot be read is reported, the rest are classified, and the status is 1.

    alexnet-cupy predict cat.jpg --weights caffe
    alexnet-cupy predict cat.jpg holiday/ --figure predictions.png
    """
    from alexnet_cupy.pipelines.jobs.data import open_ensemble, open_images
    from alexnet_cupy.pipelines.jobs.predict import predict

    bad_files, ensemble = BadFiles(), open_ensemble(**flags)
    photos = open_images(images, ensemble.members[0].preprocessing, bad_files.report)
    results = predict(ensemble, photos, flags["crops"], top, csv, figure)
    _print(results, as_json, "predictions", "  {probability:6.1%}  {name}")
    bad_files.exit_if_any()


def _print(results: Iterable[dict[str, Any]], as_json: bool, key: str, line: str) -> None:
    """Prints one JSON array, or else each file's name and a `line` for each entry under `key`."""
    if as_json:
        click.echo(json.dumps(list(results)))
        return
    for result in results:
        say(result["file"])
        for entry in result[key]:
            say(line.format_map(entry))


@click.command(cls=Command)
@options.images_argument
@click.option("--layers", metavar="LIST", help="Such as conv1,pool5,fc7.  [default: every layer]")
@click.option("--pool", type=click.IntRange(1), metavar="N", help="Average each larger map down to N x N.")
@click.option("--rdm", is_flag=True, help="Add each layer's dissimilarity matrix, and draw them beside the file.")
@click.option("--split", metavar="NAME", help="Of a prepared set, only train, val or test.  [default: each]")
@output_option("--out", [".h5"], "The file to write.", default="features.h5")
@net_options(default="whole", help="The centre crop, or the whole image scaled to the net's input.")
def features(
    images: Paths, layers: str | None, pool: int | None, rdm: bool, split: str | None, out: Path, **flags: Any
) -> None:
    """Write any layers' activations for some images, as HDF5.

    Give files, folders, archives or a prepared set. The rows are in the order given, with each folder's images sorted
    by path and numbers by value. The dataset `files` names them. A file that cannot be read is reported and has no
    row, and the status is 1.

    alexnet-cupy features stimuli --weights caffe --rdm
    alexnet-cupy features prepared --layers pool5,fc7 --pool 1
    """
    from alexnet_cupy.inference.probe import FeatureExtractor
    from alexnet_cupy.pipelines.jobs.data import open_images, open_net
    from alexnet_cupy.pipelines.jobs.features import write_features

    if missing := some(str(place) for place in images if not os.path.lexists(place)):
        raise AlexNetError(f"There is no {missing}. Check the path. Several --layers take commas, not spaces.")
    bad_files, figure = BadFiles(), default_picture(out.with_suffix("")) if rdm else None
    net = open_net(FeatureExtractor, **flags)
    stimuli = open_images(images, net.preprocessing, bad_files.report, split)
    for line in write_features(out, net, stimuli, layers, pool, figure):
        say(line)
    if figure:
        say(f"{figure}: each layer's dissimilarity matrix.")
    bad_files.exit_if_any()


@click.command(cls=Command)
@options.images_argument
@options.data_option
@click.option("--top", type=click.IntRange(1, 1000), default=6, metavar="N", help="Neighbours of each photo.")
@click.option("--codes", type=click.IntRange(8, 4096), metavar="BITS", help="Search binary codes instead, such as 256.")
@output_option("--index", [".h5"], "Where the features are kept.  [default: beside the weights]")
@output_option("--figure", PICTURES, "Draw the first 32 photos beside their neighbours, as in Figure 4.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
@net_options()
def neighbours(images: Paths, top: int, figure: Path | None, as_json: bool, **flags: Any) -> None:
    """Find the training images that look most like some photos.

    The distance is measured in the last hidden layer. The first search indexes the training set. With --codes, an
    autoencoder compresses that index.

    alexnet-cupy neighbours cat.jpg --figure alike.png
    """
    from alexnet_cupy.inference.classifier import Classifier
    from alexnet_cupy.pipelines.jobs.data import open_net
    from alexnet_cupy.pipelines.jobs.neighbours import NeighbourSearch

    bad_files, where = BadFiles(), [flags.pop(name) for name in ("data", "index", "codes")]
    results = NeighbourSearch(open_net(Classifier, **flags), *where).find(images, top, figure, bad_files.report)
    _print(results, as_json, "neighbours", "  {distance:8.4g}  {file}  {name}")
    bad_files.exit_if_any()
