"""`alexnet-cupy predict`"""

import json
from pathlib import Path

import click

from alexnet_cupy.cli.options import (
    PICTURES,
    DeviceCommand,
    device_options,
    ensemble_options,
    images_argument,
    output_option,
)
from alexnet_cupy.cli.terminal import BadFiles, say
from alexnet_cupy.console.bars import fetching
from alexnet_cupy.console.notes import note


@click.command(cls=DeviceCommand)
@images_argument
@ensemble_options
@click.option("--top", type=click.IntRange(1), default=5, metavar="N", help="Classes to list for each photo.")
@output_option("--figure", PICTURES, "Draw the first 32 photos above their five bars, as in Figure 4.")
@output_option("--csv", [".csv"], "Write each photo's guesses here too, as CSV.")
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
    from alexnet_cupy.pipelines.jobs.loose_photos import find_photos, label_from_path, read_photos, write_guesses

    files = [locate(path, fetching) for path in weights] or [default_weights_path()]
    ensemble = Ensemble(files, choose_test_devices(gpus, cpu), batch_size)
    keys, names, bad_files = ensemble.classes, ensemble.class_names, BadFiles()
    results, verdicts = [], list[Verdict]()
    paths = find_photos(images, bad_files.report)
    for photos in read_photos(paths, ensemble.members, bad_files.report, ensemble.batch_size):
        best = best_guesses(ensemble.probabilities(photos.squares, crops), max(top, BARS))
        for path, square, guesses, probabilities in zip(photos.paths, photos.squares[0], *best, strict=True):
            listed = list(zip(guesses[:top], probabilities[:top].tolist(), strict=True))
            if as_json or csv:
                ranking = [{"class": keys[guess], "name": names[guess], "probability": p} for guess, p in listed]
                results.append({"file": str(path), "predictions": ranking})
            if not as_json:
                say(str(path))
                for guess, probability in listed:
                    say(f"  {probability:6.1%}  {names[guess]}")
            if len(verdicts) < MAX_PHOTOS:
                verdicts.append(Verdict(square, label_from_path(path, keys), guesses, probabilities))

    if as_json:
        click.echo(json.dumps(results))
    if csv and results:
        write_guesses(csv, results)
    if figure and verdicts:
        save_picture(draw_verdicts(verdicts, ensemble.members[0].short_names), figure)
        note(f"{figure}: the first {len(verdicts)} photo(s).")
    bad_files.exit_if_any()
