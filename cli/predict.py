"""`alexnet-cupy predict`"""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from alexnet_cupy.cli.options import (
    DeviceCommand,
    device_options,
    ensemble_options,
    images_argument,
    output_option,
)
from alexnet_cupy.cli.terminal import BadFiles, say
from alexnet_cupy.console.bars import fetching, progress
from alexnet_cupy.console.notes import note
from alexnet_cupy.files.outputs import PICTURES
from alexnet_cupy.files.text import Row, growing_csv


@click.command(cls=DeviceCommand)
@images_argument
@ensemble_options
@click.option("--top", type=click.IntRange(1), default=5, metavar="N", help="Classes to list for each photo.")
@output_option("--figure", PICTURES, "Draw the first 32 photos above their five bars, as in Figure 4.")
@output_option("--csv", [".csv"], "Write each photo's guesses here too, as CSV, while it works.")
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
    from alexnet_cupy.backends.choice import choose_test_devices
    from alexnet_cupy.checkpoint.weights_file import default_weights_path
    from alexnet_cupy.figures.figure4 import BARS, MAX_PHOTOS, Verdict, draw_verdicts
    from alexnet_cupy.figures.saving import save_picture
    from alexnet_cupy.inference.classifier import Ensemble
    from alexnet_cupy.inference.scoring import best_guesses
    from alexnet_cupy.interchange.published import locate
    from alexnet_cupy.pipelines.jobs.loose_photos import find_photos, label_from_path, read_photos

    files = [locate(path, fetching) for path in weights] or [default_weights_path()]
    ensemble = Ensemble(files, choose_test_devices(gpus, cpu), batch_size)
    keys, names, bad_files = ensemble.classes, ensemble.class_names, BadFiles()
    results, verdicts, done = [], list[Verdict](), 0
    paths, ranks = find_photos(images, bad_files.report), range(1, min(top, len(keys)) + 1)
    header = ["file", *(f"{what}{rank}" for rank in ranks for what in ("guess", "name", "probability"))]
    with progress("Classifying") as show, growing_csv(csv, header) if csv else nullcontext() as add_rows:
        for photos in read_photos(paths, ensemble.members, bad_files.report, ensemble.batch_size):
            best = best_guesses(ensemble.probabilities(photos.squares, crops), max(top, BARS))
            ranked = []
            for path, square, guesses, probabilities in zip(photos.paths, photos.squares[0], *best, strict=True):
                listed = zip(guesses[:top], probabilities[:top].tolist(), strict=True)
                ranking = [{"class": keys[guess], "name": names[guess], "probability": p} for guess, p in listed]
                ranked.append({"file": str(path), "predictions": ranking})
                if len(verdicts) < MAX_PHOTOS:
                    verdicts.append(Verdict(square, label_from_path(path, keys), guesses, probabilities))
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
    guesses = ((guess["class"], guess["name"], round(guess["probability"], 6)) for guess in result["predictions"])
    return [result["file"], *(cell for guess in guesses for cell in guess)]


def _print(results: list[dict[str, Any]]) -> None:
    for result in results:
        say(result["file"])
        for guess in result["predictions"]:
            say(f"  {guess['probability']:6.1%}  {guess['name']}")
