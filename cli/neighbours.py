"""`alexnet-cupy neighbours`"""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from alexnet_cupy.cli.options import (
    DeviceCommand,
    data_option,
    device_options,
    images_argument,
    output_option,
    weights_option,
)
from alexnet_cupy.cli.terminal import BadFiles, say
from alexnet_cupy.console.bars import fetching, preparing, progress
from alexnet_cupy.console.notes import note
from alexnet_cupy.files.outputs import PICTURES

if TYPE_CHECKING:
    from alexnet_cupy.pipelines.jobs.data import Images

QUERIES_PER_SEARCH = 256
"""Each search reads the whole index, so it is shared by many photos."""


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
    from alexnet_cupy.backends.choice import choose_test_devices
    from alexnet_cupy.checkpoint.weights_file import default_weights_path, read_weights
    from alexnet_cupy.figures.figure4 import MAX_NEIGHBOURS, MAX_PHOTOS, Titled, draw_neighbours
    from alexnet_cupy.figures.saving import save_picture
    from alexnet_cupy.inference.classifier import Classifier
    from alexnet_cupy.interchange.published import locate
    from alexnet_cupy.pipelines.jobs.data import open_to_search
    from alexnet_cupy.pipelines.jobs.loose_photos import find_photos, read_photos
    from alexnet_cupy.pipelines.jobs.neighbours import Indexer
    from alexnet_cupy.pipelines.prepared.split import require_fit

    bad_files, weights = BadFiles(), locate(weights or default_weights_path(), fetching)
    file, devices = read_weights(weights), choose_test_devices(gpus, cpu)
    classifier = Classifier(file, devices, batch_size)
    require_fit(file.model, split := open_to_search(data, "train", classifier, preparing))
    held_out = open_to_search(data, "val", classifier, preparing) if codes else None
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
