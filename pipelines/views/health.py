"""`show health`: whether each layer's units respond, and how far a training step moves its weights."""

import gc
from collections.abc import Iterator, Sequence
from math import nan
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.batch import Augmentations, PixelBatch
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights
from alexnet_cupy.console import progress
from alexnet_cupy.figures.drawing import caption
from alexnet_cupy.files.preprocessing import Pixels
from alexnet_cupy.inference.classifier import Floats
from alexnet_cupy.inference.metrics import Labels
from alexnet_cupy.inference.probe import FeatureExtractor
from alexnet_cupy.pipelines.dataset.images import Images
from alexnet_cupy.pipelines.jobs.evaluate import data_classes_first
from alexnet_cupy.text import some
from alexnet_cupy.training.fine_tuning import frozen_layers, trial_step

PHOTOS, MAX_BATCH, FLAT_SLOPE, NEARLY_ALL = 512, 128, 0.05, 0.9
TITLES = ("dead or saturated", "activations", "gradient", "update / weights")
METHOD = "Sizes are root mean squares. The gradient and the update are those of one step, without momentum."


class Health(NamedTuple):
    title: str
    epoch: str
    lr: float
    layers: dict[str, tuple[float, float, float, float]]
    """Each layer's figures, in the order of `TITLES`. A frozen layer's last two are NaN."""

    @property
    def dead(self) -> str:
        return some(name for name, (share, *_) in self.layers.items() if share > NEARLY_ALL)

    @property
    def verdict(self) -> str:
        if self.dead:
            return f"Nearly all units of {self.dead} are dead or saturated. Unless they began so, lower --lr."
        most = max((update for *_, update in self.layers.values() if update >= 0), default=0)
        return f"No layer is dead. The largest update is {most:.0e}; about 1e-02 is usual until the rate falls."


def examine(files: Sequence[Path], images: Images, devices: Sequence[Device]) -> list[Health]:
    """Shows each of a run's files the centre crops of the same photos, chosen at random."""
    rows, history = np.random.default_rng(0).permutation(len(images))[:PHOTOS], list[Health]()
    squares = np.stack([square.pixels for _, square in images.each(rows.tolist(), "Reading")])
    outputs = np.array(data_classes_first(read_weights(files[-1], with_weights=False).classes, images.classes))
    with progress("Examining") as show:
        for path in files:
            show(len(history), len(files), "")
            gc.collect()  # a network has reference cycles
            history.append(measure(read_weights(path), squares, outputs[images.labels[rows]], devices))
    return history


def measure(file: WeightsFile, squares: Pixels, labels: Labels, devices: Sequence[Device]) -> Health:
    """Takes one real training step. With no momentum yet, the velocity that it leaves is its update."""
    model, settings, recipe = file.model, file.settings, file.model.training
    responses = list(_responses(FeatureExtractor(file, devices), squares))
    gc.collect()
    lr = file.state.schedule.at(max(file.step - 1, 0), recipe) if file.state else recipe.learning_rate
    batch = min((settings or recipe).batch_size, len(squares), MAX_BATCH)
    frozen = frozen_layers(model, settings.freeze if settings else None)
    views = Augmentations.central(batch, model.input.size, model.input.crop)
    network = trial_step(file, PixelBatch(labels[:batch], views, squares[:batch]), devices[: model.columns], frozen, lr)
    layers = {}
    for name, stuck, size in responses:
        parts = file.weights, network.read("gradient", name), network.read("velocity", name)
        weights, gradient, update = (nan if name in frozen else _size(part[name]["weight"]) for part in parts)
        layers[name] = stuck, size, gradient, update / (weights or nan)
    return Health(file.title, f"{round(file.step / settings.steps_per_epoch, 2):g}" if settings else "-", lr, layers)


def _responses(net: FeatureExtractor, squares: Pixels) -> Iterator[tuple[str, float, float]]:
    """Yields each layer's name, its share of dead or saturated units, and its size. A feature map is one unit."""
    stages = [stage for stage in net.stages if stage.has_weights]
    sums = [np.zeros((2, stage.shape.channels)) for stage in stages]
    for start in range(0, len(squares), net.batch_size):
        for total, y in zip(sums, net.maps(squares[start : start + net.batch_size], stages), strict=True):
            total += y.sum(axis=(0, 2, 3), dtype=float), np.einsum("ncyx,ncyx->c", y, y, dtype=float)
    for stage, total in zip(stages, sums, strict=True):
        mean, square = total / (len(squares) * stage.shape.height * stage.shape.width)
        # As shares of the steepest, tanh's slope is 1 - y^2, and the sigmoid's is 4 y (1 - y).
        is_stuck = {"relu": square == 0, "tanh": 1 - square < FLAT_SLOPE, "sigmoid": 4 * (mean - square) < FLAT_SLOPE}
        yield stage.name, float(np.mean(is_stuck.get(stage.activation, False))), float(np.sqrt(square.mean()))


def _size(values: Floats) -> float:
    return float(np.sqrt(np.einsum("i,i", values.ravel(), values.ravel(), dtype=float) / values.size))


def health_table(history: Sequence[Health]) -> list[Sequence[str]]:
    rows: list[Sequence[str]] = [("layer", "epoch", "lr", *TITLES)]
    for health in history:
        for name, (share, *sizes) in health.layers.items():
            cells = ("-" if np.isnan(size) else f"{size:.1e}" if size else "0" for size in sizes)
            rows.append((name, health.epoch, f"{health.lr:.2g}", f"{share:.1%}", *cells))
    return rows


def draw_health(history: Sequence[Health]) -> Figure:
    """Draws a panel for each figure, with the layers across and a line for each epoch."""
    figure = Figure(figsize=(12.8, 3.6), dpi=150, layout="constrained")
    figure.suptitle(f"The health of {caption(history[-1].title, 60)}", weight="bold")
    panels = np.array([list(health.layers.values()) for health in history]).transpose(2, 0, 1)
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(history)))[::-1]
    for axes, title, values in zip(figure.subplots(1, 4), TITLES, panels, strict=True):
        for health, by_layer, colour in zip(history, values, colours, strict=True):
            axes.plot(list(health.layers), by_layer, "o-", color=colour, label=health.epoch, clip_on=False)
        axes.tick_params("x", labelrotation=90)
        axes.set(title=title, ylim=(0, 1))
        axes.grid(alpha=0.3)
        if title == TITLES[0]:
            axes.yaxis.set_major_formatter("{x:.0%}")
        elif (powers := 10 ** np.floor(np.log10(values[np.isfinite(values) & (values > 0)]))).size:
            axes.set_yscale("symlog", linthresh=powers.min())  # logarithmic, but with room for exactly 0
            axes.set_ylim(0 if 0 in values else powers.min(), 10 * powers.max())
    if history[1:]:
        figure.legend(handles=axes.lines[:: -1 - len(history) // 12][::-1], title="epoch", loc="outside right center")
    return figure
