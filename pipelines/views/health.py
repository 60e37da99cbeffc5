"""`show health`: whether each layer's units respond, and how far a training step moves its weights."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from math import nan
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.batch import Augmentations, PixelBatch
from alexnet_cupy.checkpoint.run_folder import RunFolder
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights
from alexnet_cupy.console import progress
from alexnet_cupy.figures.drawing import caption
from alexnet_cupy.files.preprocessing import Pixels
from alexnet_cupy.inference.metrics import Labels
from alexnet_cupy.inference.probe import FeatureExtractor
from alexnet_cupy.interchange.pretrained import file_or_name, locate
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.models.shapes import Stage
from alexnet_cupy.network.network import Network
from alexnet_cupy.pipelines.dataset.images import Batches, Images
from alexnet_cupy.pipelines.jobs.evaluate import data_classes_first
from alexnet_cupy.text import some
from alexnet_cupy.training.fine_tuning import frozen_layers

PHOTOS, MAX_BATCH = 512, 128
FLAT_SLOPE = 0.05
"""A tanh or a sigmoid is saturated if its mean slope is below this share of its steepest."""
NEARLY_ALL = 0.9
TITLES = ("dead or saturated", "activations", "gradient", "update / weights")


class LayerHealth(NamedTuple):
    name: str
    units: int
    stuck: int
    """The dead or saturated units. In a convolution, a unit is a whole feature map."""
    activations: float
    """The root mean square, as is the next. The last two are of the weights without the bias, and NaN if frozen."""
    gradient: float
    update: float

    @property
    def figures(self) -> tuple[float, ...]:
        return self.stuck / self.units, self.activations, self.gradient, self.update


@dataclass(frozen=True)
class Health:
    title: str
    epoch: str
    lr: float
    photos: int
    batch: int
    layers: list[LayerHealth]

    @property
    def dead(self) -> list[LayerHealth]:
        return [layer for layer in self.layers if layer.stuck > NEARLY_ALL * layer.units]

    @property
    def verdict(self) -> str:
        if not self.dead:
            return "No layer is dead. Until the learning rate falls, updates of 1e-4 to 1e-2 of the weights are usual."
        lost = some(f"{layer.stuck:,} of {layer.name}'s {layer.units:,}" for layer in self.dead)
        return f"The net has died: {lost} units are dead or saturated. The usual cause is too high a learning rate."

    @property
    def method(self) -> str:
        return (
            f"Sizes are root mean squares. The activations are those of {self.photos:,} training photos. The gradient "
            f"and the update are those of one step on {self.batch}, without momentum, at the learning rate shown."
        )


def files_to_examine(weights: Path | None) -> list[Path]:
    """A run stands for its kept epochs and its newest weights: its best ones would hide that it has died since."""
    if (file := file_or_name(weights)) == weights:
        return [locate(weights)]
    run = RunFolder(file.parent)
    newest = read_weights(last := run.newest_first()[0], with_weights=False)
    steps = newest.settings.steps_per_epoch if newest.settings else 0
    return [*(run.epoch_file(epoch) for epoch in run.kept_epochs() if epoch * steps < newest.step), last]


def examine(files: Sequence[Path], images: Images, devices: Sequence[Device]) -> list[Health]:
    """Shows all the files, which must be of one run, the centre crops of the same photos."""
    rows = np.sort(np.random.default_rng(0).permutation(len(images))[:PHOTOS])
    ((read, squares),) = Batches(images, PHOTOS, "Reading", rows.tolist())
    order = np.random.default_rng(0).permutation(len(read))  # or a batch would be of one class
    outputs = np.array(data_classes_first(read_weights(files[-1], with_weights=False).classes, images.classes))
    squares, labels = squares[order], outputs[images.labels[read]][order].astype(np.int32)
    history: list[Health] = []
    with progress("Examining") as show:
        for path in files:
            show(len(history), len(files), "")
            gc.collect()  # a network has reference cycles
            history.append(measure(read_weights(path), squares, labels, devices))
    return history


def measure(file: WeightsFile, squares: Pixels, labels: Labels, devices: Sequence[Device]) -> Health:
    model, settings, recipe = file.model, file.settings, file.model.training
    net = FeatureExtractor(file, devices)
    stages = [stage for stage in net.stages if stage.has_weights]
    responses = _responses(net, stages, squares)

    # One real training step, with dropout. With no momentum yet, the velocity that it leaves is its update.
    lr = file.state.schedule.at(max(file.step - 1, 0), recipe) if file.state else recipe.learning_rate
    batch = min((settings or recipe).batch_size, len(squares), MAX_BATCH)
    frozen = frozen_layers(model, settings.freeze if settings else None)
    network = Network(model, len(file.classes), file.mean, net.devices, batch, frozen=frozen)
    network.assign(file.weights)
    views = Augmentations.central(batch, model.input.size, model.input.crop)
    network.train(PixelBatch(labels[:batch], views, squares[:batch]), step=0, lr=lr)
    network.collect(everything=True)

    layers = []
    for stage, (stuck, size) in zip(stages, responses, strict=True):
        name, weights = stage.name, _size(file.weights[stage.name]["weight"]) or nan
        gradient, update = (
            nan if name in frozen else _size(part[name]["weight"])
            for part in (network.read("gradient", name), network.read("velocity", name))
        )
        layers.append(LayerHealth(name, stage.shape.channels, stuck, size, gradient, update / weights))
    epoch = f"{round(file.step / settings.steps_per_epoch, 2):g}" if settings else "-"
    return Health(file.title, epoch, lr, len(squares), batch, layers)


def _responses(net: FeatureExtractor, stages: Sequence[Stage], squares: Pixels) -> list[tuple[int, float]]:
    """Returns each stage's number of dead or saturated units, and the size of its activations."""
    sums = [np.zeros((2, stage.shape.channels)) for stage in stages]
    for start in range(0, len(squares), net.batch_size):
        for total, maps in zip(sums, net.maps(squares[start : start + net.batch_size], stages), strict=True):
            total += maps.sum(axis=(0, 2, 3), dtype=float), np.einsum("ncyx,ncyx->c", maps, maps, dtype=float)
    responses = []
    for stage, total in zip(stages, sums, strict=True):
        mean, square = total / (len(squares) * stage.shape.height * stage.shape.width)
        is_stuck = {
            "relu": square == 0,
            "tanh": 1 - square < FLAT_SLOPE,  # its slope is 1 - y^2
            "sigmoid": 4 * (mean - square) < FLAT_SLOPE,  # y (1 - y), which is at most a quarter
        }.get(stage.activation, False)
        responses.append((int(np.sum(is_stuck)), float(np.sqrt(square.mean()))))
    return responses


def _size(values: NDArray[np.float32]) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=float))))


def health_table(history: Sequence[Health]) -> list[Sequence[str]]:
    rows: list[Sequence[str]] = [("layer", "epoch", "lr", *TITLES)]
    for health in history:
        for layer in health.layers:
            stuck = f"{layer.stuck:,} of {layer.units:,} {layer.stuck / layer.units:6.1%}"
            sizes = ("-" if np.isnan(size) else f"{size:.1e}" if size else "0" for size in layer.figures[1:])
            rows.append((layer.name, health.epoch, f"{health.lr:.2g}", stuck, *sizes))
    return rows


def draw_health(history: Sequence[Health]) -> Figure:
    """Draws a panel for each figure, with the layers across and a line for each epoch."""
    figure = Figure(figsize=(12.8, 3.6), dpi=150, layout="constrained")
    figure.suptitle(f"The health of {caption(history[-1].title, 60)}", weight="bold")
    names = [layer.name for layer in history[-1].layers]
    panels = np.array([[layer.figures for layer in health.layers] for health in history]).transpose(2, 0, 1)
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(history)))[::-1]
    for axes, title, values in zip(figure.subplots(1, 4), TITLES, panels, strict=True):
        for health, by_layer, colour in zip(history, values, colours, strict=True):
            axes.plot(by_layer, "o-", color=colour, markersize=4, label=f"epoch {health.epoch}", clip_on=False)
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_title(title)
        axes.grid(alpha=0.3)
        if title == TITLES[0]:
            axes.set_ylim(0, 1)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        elif (sizes := values[np.isfinite(values) & (values > 0)]).size:  # logarithmic, but with room for exactly 0
            least, most = 10 ** np.floor(np.log10(sizes.min())), 10 ** np.floor(np.log10(sizes.max()) + 1)
            axes.set_yscale("symlog", linthresh=least)
            axes.set_ylim(0 if 0 in values else least, most)
    if history[-1].epoch != "-":
        figure.legend(handles=axes.lines[:: -ceil_div(len(history), 12)][::-1], loc="outside right center")
    return figure
