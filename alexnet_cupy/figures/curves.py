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
    "learning rate": [("lr", "rate", "C2-")],
}

_COMPARED = {
    "train_loss": "training loss",
    "train_top1_error": "training error, top-1",
    "val_top1_error": "validation error, top-1",
}


def draw_curves(run: WeightsFile) -> Figure:
    assert run.settings and run.state
    figure = Figure(figsize=(12, 3.8), dpi=100)  # not pyplot, whose global state is unsafe on the writer's thread
    figure.subplots_adjust(left=0.05, right=0.99, bottom=0.14, top=0.84, wspace=0.25)
    history = run.state.history
    title = ", ".join(caption(phrase, 40) for phrase in (run.model.name, *run.settings.departures))
    figure.suptitle(title if history else f"{title}: no epoch has finished yet")
    epochs = [epoch.epoch for epoch in history]
    loss, error, rate = panels = figure.subplots(1, 3)
    for axes, (name, lines) in zip(panels, _PANELS.items(), strict=True):
        for field, label, style in lines:
            values = [getattr(epoch, field) for epoch in history]
            is_missing = "class" in field and all(value is None for value in values)
            if not is_missing and ("top5" not in field or has_top5(len(run.classes))):
                axes.plot(epochs, values, style, label=label, marker="." if len(history) <= 30 else "")
        axes.set(title=name, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    loss.legend()
    error.legend(fontsize="small")
    error.set_ylim(0, 1)
    error.yaxis.set_major_formatter(PercentFormatter(1))
    if any(epoch.lr for epoch in history):
        rate.set_yscale("log")
    return figure


def draw_comparison(runs: Sequence[tuple[str, str, Sequence[Epoch]]]) -> Figure:
    """Each run is its name, its prepared set's if they differ, and its epochs."""
    figure = Figure(figsize=(13, 3.8), dpi=100, layout="constrained")
    for axes, (field, title) in zip(figure.subplots(1, 3), _COMPARED.items(), strict=True):
        for number, (_, _, history) in enumerate(runs):
            epochs, values = [epoch.epoch for epoch in history], [getattr(epoch, field) for epoch in history]
            style = ("-", "--", ":", "-.")[number // 10 % 4]  # there are ten colours
            axes.plot(epochs, values, linestyle=style, marker="." if len(history) <= 30 else "")
        _label(axes, title, field)
    names = [caption(name, 40) + (f" (set {data})" if data else "") for name, data, _ in runs]
    figure.legend(axes.lines, names, loc="outside right upper", ncols=1 + len(runs) // 17, fontsize="small")
    return figure


def mark_of(number: int) -> tuple[str, str, str]:
    """A run's colour, and for grey print its marker: as matplotlib names it, and as a letter."""
    shape = (number + number // 10) % 5
    return to_hex(f"C{number}"), "os^Dv"[shape], "●■▲◆▼"[shape]


def draw_panel(histories: Sequence[Sequence[Epoch]], title: str, solid: str, dashed: str | None = None) -> Figure:
    """One quantity of every run, at a size that a phone can show. The page that holds it has the legend."""
    figure = Figure(figsize=(4, 3), dpi=180, layout="constrained")
    axes = figure.subplots()
    for number, history in enumerate(histories):
        epochs, (colour, marker, _) = [epoch.epoch for epoch in history], mark_of(number)
        plot = partial(axes.plot, epochs, color=colour, marker=marker, markevery=1 + len(history) // 12, markersize=4)
        plot([getattr(epoch, solid) for epoch in history])
        if dashed:
            plot([getattr(epoch, dashed) for epoch in history], linestyle="--", linewidth=1, fillstyle="none")
    if solid == "lr" and any(epoch.lr for history in histories for epoch in history):
        axes.set_yscale("log")
    _label(axes, title, solid)
    return figure


def _label(axes: Axes, title: str, field: str) -> None:
    axes.set(title=title, xlabel="epoch")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    if field.endswith("error"):
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
