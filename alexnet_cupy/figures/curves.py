"""Learning curves: one run's `curves.png`, and several runs on the same axes, as in Figure 1."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from alexnet_cupy.batch import has_top5
from alexnet_cupy.checkpoint.state import Adaptation, Epoch
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.figures.drawing import caption
from alexnet_cupy.published import KNOWN_ERRORS, KNOWN_LOSSES, TRAIN_IMAGES, has_known_run

Curve = Sequence[Epoch] | Adaptation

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
    epochs, with_known_run = [epoch.epoch for epoch in history], has_known_run(run)
    loss, error, _ = panels = figure.subplots(1, 3)
    for axes, (name, lines) in zip(panels, _PANELS.items(), strict=True):
        for field, label, style in lines:
            values = [getattr(epoch, field) for epoch in history]
            is_missing = "class" in field and all(value is None for value in values)
            if not is_missing and ("top5" not in field or has_top5(len(run.classes))):
                axes.plot(epochs, values, style, label=label, marker="." if len(history) <= 30 else "")
        if with_known_run:
            _plot_known_run(axes, [field for field, _, _ in lines], len(history))
        _finish(axes, name)
    loss.legend()
    error.legend(fontsize="small")
    error.set_ylim(0, 1)
    return figure


def draw_comparison(curves: Sequence[Curve], names: Sequence[str], with_known_run: bool) -> Figure:
    """Draws several runs on the same axes. The names must have gone through `caption`."""
    figure = Figure(figsize=(13, 3.8), dpi=100, layout="constrained")
    for axes, (field, title) in zip(figure.subplots(1, 3), _COMPARED.items(), strict=True):
        _plot_runs(axes, curves, with_known_run, title, field)
    figure.legend(
        axes.lines[: len(names)], names, loc="outside right upper", ncols=1 + len(names) // 17, fontsize="small"
    )
    return figure


def run_marker(number: int) -> tuple[str, str, str]:
    """Returns a run's colour and, for printing in grey, its marker: as matplotlib names it and as a character."""
    shape = (number + number // 10) % 5
    return to_hex(f"C{number}"), "os^Dv"[shape], "●■▲◆▼"[shape]


def draw_panel(curves: Sequence[Curve], with_known_run: bool, title: str, *fields: str) -> Figure:
    """Draws one quantity of every run for the report, at a size that a phone can show. The page has the legend."""
    figure = Figure(figsize=(4, 3), dpi=180, layout="constrained")
    _plot_runs(figure.subplots(), curves, with_known_run, title, *fields)
    return figure


def _plot_runs(axes: Axes, curves: Sequence[Curve], with_known_run: bool, title: str, *fields: str) -> None:
    """The first field is solid, and a second dashed."""
    styles: list[dict[str, Any]] = [{}, {"linestyle": "--", "linewidth": 1, "fillstyle": "none"}]
    for number, curve in enumerate(curves):
        colour, marker, _ = run_marker(number)
        for field, style in zip(fields, styles, strict=False):
            if not isinstance(curve, Adaptation):
                points = [epoch.epoch for epoch in curve], [getattr(epoch, field) for epoch in curve]
                axes.plot(*points, color=colour, marker=marker, markevery=1 + len(curve) // 12, markersize=4, **style)
            elif field == "val_top1_error":
                axes.axhline(curve.val_top1_error, color=colour, linestyle=":", linewidth=2)
    if with_known_run and _plot_known_run(axes, fields, max(len(c) for c in curves if not isinstance(c, Adaptation))):
        axes.legend(fontsize="small")
    _finish(axes, title)


def _plot_known_run(axes: Axes, fields: Sequence[str], epochs: int) -> bool:
    """Stops at its first point past the user's last epoch. Returns False if none of these fields is known."""
    if "val_top1_error" in fields:
        points, label = list[tuple[float, float]](KNOWN_ERRORS.items()), "known run: validation, top-1"
    elif "train_loss" in fields:
        points, label = [(seen / TRAIN_IMAGES, loss) for seen, loss in KNOWN_LOSSES.items()], "known run: training"
    else:
        return False
    shown = points[: 1 + sum(epoch <= epochs for epoch, _ in points)]
    axes.plot(*zip(*shown, strict=True), "x-.", color="dimgrey", linewidth=1, label=label)
    return True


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
