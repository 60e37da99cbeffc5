"""The commands that look inside a network: `show` and `dump-filters`."""

import re
from pathlib import Path
from typing import Any

import click

from alexnet_cupy.cli import options
from alexnet_cupy.cli.options import PHOTO, Command, default_picture, net_options, output_option
from alexnet_cupy.cli.terminal import BadFiles, say, say_table
from alexnet_cupy.console import note
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.outputs import PICTURES
from alexnet_cupy.text import find_class


@click.group()
def show() -> None:
    """Look inside a net. Each view is one picture, made for a slide.

    \b
    Example:
      alexnet-cupy show maps cat.jpg --weights caffe
      alexnet-cupy show units conv2
      alexnet-cupy show mistakes --split train
    """


show.command_class = Command


@show.command()
@click.argument("photo", type=PHOTO)
@click.option("--layer", metavar="NAME", help="Draw all of this layer's maps instead.")
@output_option("--out", PICTURES, "The picture to write.  [default: maps.png, or maps-LAYER.png]")
@net_options(batch=1)
def maps(photo: Path, layer: str | None, out: Path | None, **flags: Any) -> None:
    """Follow a photo through every layer, with the columns apart.

    alexnet-cupy show maps cat.jpg --weights caffe
    alexnet-cupy show maps cat.jpg --layer conv1
    """
    from alexnet_cupy.inference.probe import Probe
    from alexnet_cupy.pipelines.jobs.data import open_images, open_net
    from alexnet_cupy.pipelines.views.maps import Activations

    probe = open_net(Probe, **flags)
    if len(images := open_images([photo], probe.preprocessing)) > 1:
        raise AlexNetError(f"{photo} holds {len(images):,} images. Give one photo.")
    ((_, square),) = images.each([0], "Reading")
    activations = Activations(probe, photo.name, square.pixels)
    slide = activations.draw_network() if layer is None else activations.draw_layer(layer)
    out = out or default_picture("maps" if layer is None else f"maps-{layer}")
    slide.save(out)
    say(f"{out}: {photo} in {layer or 'every layer'}. The prediction is {activations.predictions[0][0]}.")


def _ranges(context: click.Context, option: click.Parameter, text: str | None) -> list[range]:
    parts = [re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part) for part in (text or "0").split(",")]
    ranges = [range(int(part[1]), int(part[2] or part[1]) + 1) if part else range(0) for part in parts]
    if not all(ranges):
        raise click.BadParameter(f"{text!r} is not a list of units, such as 0-15,40.")
    return ranges if text else []


@show.command()
@click.argument("layer")
@click.option(
    "--units",
    callback=_ranges,
    metavar="LIST",
    help="Such as 0-15,40.  [default: all; of more than 96, 32 evenly spaced]",
)
@options.data_option
@output_option("--out", PICTURES, "The picture to write.  [default: units-LAYER.png]")
@net_options()
def units(layer: str, units: list[range], data: Path | None, out: Path | None, **flags: Any) -> None:
    """Find the patches of the training photos that activate each unit most.

    alexnet-cupy show units conv2
    alexnet-cupy show units conv5 --units 0-15 --weights caffe --data photos
    """
    from alexnet_cupy.inference.probe import Probe
    from alexnet_cupy.pipelines.jobs.data import open_net, open_splits
    from alexnet_cupy.pipelines.views.units import choose_units, find_top_patches

    probe = open_net(Probe, **flags)
    stage = probe.stage_called(layer)
    chosen, out = choose_units(stage, units), out or default_picture(f"units-{layer}")
    (images,) = open_splits(probe, data, "train")
    (patches,) = find_top_patches(probe, images, {stage: chosen})
    patches.draw().save(out)
    say(f"{out}: {patches.describe()}, on {patches.photos:,} photos.")
    if not units and len(chosen) < stage.shape.channels:
        note("--units chooses others.")


@show.command()
@click.argument("photos", nargs=-1, required=True, type=PHOTO, metavar="PHOTO...")
@click.option("--class", "target", metavar="NAME", help="The class to explain.  [default: the prediction]")
@click.option("--layer", metavar="NAME", help="An earlier one is finer, but vaguer.  [default: the last convolution]")
@output_option("--out", PICTURES, "The picture to write.", default="focus.png")
@net_options(batch=1)
def focus(photos: tuple[Path, ...], target: str | None, layer: str | None, out: Path, **flags: Any) -> None:
    """Show where the net looks, by Grad-CAM, in up to 32 photos.

    A file that cannot be read is reported, the rest are drawn, and the status is 1.

    alexnet-cupy show focus cat.jpg holiday/
    alexnet-cupy show focus pets.jpg --class tabby --weights caffe
    """
    from alexnet_cupy.inference.probe import Probe
    from alexnet_cupy.pipelines.jobs.data import open_net
    from alexnet_cupy.pipelines.views.focus import choose_stage, draw_grad_cams, explain

    probe, bad_files = open_net(Probe, **flags), BadFiles()
    stage = choose_stage(probe, layer)
    label = None if target is None else find_class(target, probe.classes, probe.class_names)
    if cams := explain(probe, photos, stage, label, bad_files.report):
        draw_grad_cams(cams, probe, stage.name, label is not None).save(out)
        say(f"{out}: Grad-CAM at {stage.name} for {target or 'the prediction'}, in {len(cams)} photo(s).")
    bad_files.exit_if_any()


@show.command()
@options.weights_option
@options.config_option("model", help="Before there is a run: a preset or a TOML file.")
@options.data_option
@output_option("--out", PICTURES, "The picture to write.", default="batch.png")
def batch(weights: Path | None, model: str | None, data: Path | None, out: Path) -> None:
    """Put photos beside the crops, mirrors and lighting that training draws.

    alexnet-cupy show batch
    alexnet-cupy show batch --model mini --data photos
    """
    from alexnet_cupy.checkpoint.run_folder import DEFAULT_DATA
    from alexnet_cupy.checkpoint.weights_file import read_weights
    from alexnet_cupy.files.preprocessing import Preprocessing
    from alexnet_cupy.interchange.pretrained import default_data, locate
    from alexnet_cupy.models.reading import read_model
    from alexnet_cupy.pipelines.jobs.data import open_as_trained
    from alexnet_cupy.pipelines.views.augmentation import draw_batch

    if weights and model:
        raise AlexNetError("--weights and --model both say what is trained. Give one of them.")
    if not (weights or model or Path("run").exists()):
        raise AlexNetError("There is no run here yet. Give --model, such as mini, or --weights.")
    file = None if model else read_weights(locate(weights), with_weights=False)
    spec, settings = (file.model, file.settings) if file else (read_model(str(model)), None)
    preprocessing = Preprocessing.of(spec.input, file.sample_ranges if file else {})
    split, _ = open_as_trained(data or (DEFAULT_DATA if model else default_data(weights)), preprocessing)
    draw_batch(spec, settings, split, file.title if file else spec.name).save(out)
    is_the_runs = settings and settings.data == split.fingerprint
    say(f"{out}: what {'the run draws' if is_the_runs else 'a new run would draw'} for its first photos.")


@show.command()
@options.data_option
@options.split_option
@click.option("--top", type=click.IntRange(1), default=12, metavar="N", help="Photos to list. The first 12 are drawn.")
@output_option("--out", PICTURES, "The picture to write.", default="mistakes.png")
@net_options()
def mistakes(data: Path | None, split: str | None, top: int, out: Path, **flags: Any) -> None:
    """Draw the confusion matrix, and the wrong predictions with the highest loss.

    Those are listed too, with their paths, since they are often wrongly labelled.

    alexnet-cupy show mistakes
    alexnet-cupy show mistakes --data photos --split train --top 50
    """
    from alexnet_cupy.inference.classifier import Classifier
    from alexnet_cupy.inference.estimates import recorded_errors
    from alexnet_cupy.pipelines.dataset.photos import Photos
    from alexnet_cupy.pipelines.jobs.data import open_net, open_to_score
    from alexnet_cupy.pipelines.views.mistakes import draw_mistakes, find_mistakes

    net = open_net(Classifier, **flags)
    batches = open_to_score(data, split, [net])
    found = find_mistakes(net, batches, top)
    folder, which = batches.images.folder if isinstance(batches.images, Photos) else Path(), batches.describe("photos")
    rows = [(str(folder / worst.path), worst.label, worst.prediction, f"{worst.loss:.2f}") for worst in found.worst]
    say_table([("photo", "label", "prediction", "loss"), *rows], text_fields=3)
    draw_mistakes(found, net.header.title, which).save(out)
    error = found.outcomes.errors.or_as_recorded(recorded_errors(net.header, net.weights)).by_image
    note(f"{out}: the error is {error.percent} on {which} (95% interval {error.span}), with {net.preprocessing.view}.")
    if batches.seen:
        note(f"{batches.describe_seen()} --split train searches those.")


@show.command()
@options.weights_flag(help="A run, for its kept epochs and its last; or one file or name.  [default: run]")
@options.data_option
@output_option("--out", PICTURES, "The picture to write.", default="health.png")
@options.config_option("gpus")
@options.config_option("cpu")
def health(weights: Path | None, data: Path | None, out: Path, gpus: list[int], cpu: bool) -> None:
    """Count each layer's dead or saturated units, and measure its activations, gradient and update.

    alexnet-cupy show health --weights run
    """
    from alexnet_cupy.backends.devices import choose_test_devices
    from alexnet_cupy.checkpoint.run_folder import RunFolder
    from alexnet_cupy.checkpoint.weights_file import read_weights
    from alexnet_cupy.figures.drawing import save_picture
    from alexnet_cupy.interchange.pretrained import default_data, file_or_name, locate
    from alexnet_cupy.pipelines.jobs.data import open_as_trained
    from alexnet_cupy.pipelines.views.health import METHOD, PHOTOS, draw_health, examine, health_table

    files = [locate(weights)] if (file := file_or_name(weights)) == weights else RunFolder(file.parent).timeline()
    preprocessing = read_weights(files[-1], with_weights=False).preprocessing
    images, _ = open_as_trained(data or default_data(weights), preprocessing)
    say_table(health_table(history := examine(files, images, choose_test_devices(gpus, cpu))))
    say(f"{files[-1]}: {history[-1].verdict}")
    save_picture(draw_health(history), out)
    note(f"{out}: the same figures, from {min(len(images), PHOTOS)} training photos. {METHOD}")


@click.command("dump-filters", Command)
@click.argument("layer")
@options.weights_option
@output_option("--out", PICTURES, "The picture to write.  [default: LAYER.png]")
def dump_filters(layer: str, weights: Path | None, out: Path | None) -> None:
    """Draw a convolution's filters, as in the paper's Figure 3.

    The first column's filters are above the second's. The first layer is in colour. In the others each filter
    is a block of grey tiles, one for each input channel.

    alexnet-cupy dump-filters conv1
    alexnet-cupy dump-filters conv1 --weights caffe
    """
    from alexnet_cupy.checkpoint.weights_file import read_weights
    from alexnet_cupy.figures.drawing import save_picture
    from alexnet_cupy.figures.filters import colour_shares, draw_filters
    from alexnet_cupy.interchange.pretrained import file_or_name, locate

    weights, out = file_or_name(weights), out or default_picture(layer)
    file = read_weights(locate(weights))
    save_picture(draw_filters(file, layer), out)
    say(f"{out}: the {len(file.weights[layer]['weight'])} filters of {layer} in {file.called(weights)}.")
    if layer == next(iter(file.weights)):
        shares = colour_shares(file.weights[layer]["weight"], file.model.columns)
        by_column = ", ".join(f"{share:.0%} in column {column}" for column, share in enumerate(shares))
        say(f"Colour's share of their energy: {by_column}. Grey filters have 0%, and random ones 67%.")
