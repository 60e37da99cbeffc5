"""Learning curves: one run's `curves.png`, and several runs on the same axes, as in Figure 1."""

from collections.abc import Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from alexnet_cupy.batch import has_top5
from alexnet_cupy.checkpoint.state import Epoch
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.figures.drawing import caption

_PANELS = {
    "loss": [("train_loss", "training", "C0-"), ("val_loss", "validation", "C1-")],
    "error": [
        ("train_top1_error", "training, top-1", "C0-"),
        ("val_top1_error", "validation, top-1", "C1-"),
        ("train_top5_error", "training, top-5", "C0--"),
        ("val_top5_error", "validation, top-5", "C1--"),
        ("val_mean_class_error", "validation, mean per class", "C3-"),
    ],
    "learning rate": [("lr", "learning rate", "C2-")],
}

_COMPARED = {
    "train_loss": "training loss",
    "train_top1_error": "training error, top-1",
    "val_top1_error": "validation error, top-1",
}


def draw_curves(run: WeightsFile) -> Figure:
    figure = Figure(figsize=(12, 3.8), dpi=100)  # not pyplot, whose global state is unsafe on the writer's thread
    figure.subplots_adjust(left=0.05, right=0.99, bottom=0.14, top=0.84, wspace=0.25)
    history = run.run_state.history
    title = ", ".join(caption(phrase, 40) for phrase in (run.model.name, *run.run_settings.departures))
    figure.suptitle(title if history else f"{title}: no epoch has finished yet")
    epochs = [epoch.epoch for epoch in history]
    loss, error, _ = panels = figure.subplots(1, 3)
    for axes, (name, lines) in zip(panels, _PANELS.items(), strict=True):
        for field, label, style in lines:
            values = [getattr(epoch, field) for epoch in history]
            is_missing = "class" in field and all(value is None for value in values)
            if not is_missing and ("top5" not in field or has_top5(len(run.classes))):
                axes.plot(epochs, values, style, label=label, marker="." if len(history) <= 30 else "")
        _finish(axes, name)
    loss.legend()
    error.legend(fontsize="small")
    error.set_ylim(0, 1)
    return figure


def draw_comparison(histories: Sequence[Sequence[Epoch]], names: Sequence[str]) -> Figure:
    """Draws several runs on the same axes. The names must have gone through `caption`."""
    figure = Figure(figsize=(13, 3.8), dpi=100, layout="constrained")
    for axes, (field, title) in zip(figure.subplots(1, 3), _COMPARED.items(), strict=True):
        for number, history in enumerate(histories):
            epochs, values = [epoch.epoch for epoch in history], [getattr(epoch, field) for epoch in history]
            style = ("-", "--", ":", "-.")[number // 10 % 4]  # there are ten colours
            axes.plot(epochs, values, linestyle=style, marker="." if len(history) <= 30 else "")
        _finish(axes, title)
    figure.legend(axes.lines, names, loc="outside right upper", ncols=1 + len(names) // 17, fontsize="small")
    return figure


def run_marker(number: int) -> tuple[str, str, str]:
    """Returns a run's colour and, for printing in grey, its marker: as matplotlib names it and as a character."""
    shape = (number + number // 10) % 5
    return to_hex(f"C{number}"), "os^Dv"[shape], "●■▲◆▼"[shape]


def draw_panel(histories: Sequence[Sequence[Epoch]], title: str, solid: str, dashed: str | None = None) -> Figure:
    """Draws one quantity of every run for the report, at a size that a phone can show. The page has the legend."""
    figure = Figure(figsize=(4, 3), dpi=180, layout="constrained")
    axes = figure.subplots()
    for number, history in enumerate(histories):
        epochs, (colour, marker, _) = [epoch.epoch for epoch in history], run_marker(number)
        plot = partial(axes.plot, epochs, color=colour, marker=marker, markevery=1 + len(history) // 12, markersize=4)
        plot([getattr(epoch, solid) for epoch in history])
        if dashed:
            plot([getattr(epoch, dashed) for epoch in history], linestyle="--", linewidth=1, fillstyle="none")
    _finish(axes, title)
    return figure


def _finish(axes: Axes, title: str) -> None:
    """Labels a panel, and chooses the scale that suits the quantity in its title."""
    axes.set(title=title, xlabel="epoch")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    if "error" in title:
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    if title == "learning rate" and axes.dataLim.ymax > 0:
        axes.set_yscale("log")
