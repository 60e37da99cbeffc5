"""An experiment's figure: every run's curves, and for each claim the values that it compares."""

from collections.abc import Callable, Sequence
from textwrap import fill

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from experiments.claims import COLOUR_GAP, Finding, Side
from experiments.runs import Run

_Curve = Callable[[Run], list[float]]


def draw(findings: Sequence[Finding]) -> Figure:
    sides = list({side.label: side for found in findings for side in (found.lower, found.higher)}.values())
    colours = {side.label: f"C{number}" for number, side in enumerate(sides)}
    widths = [3, 3] + [2] * len(findings)
    figure = Figure(figsize=(1.4 * sum(widths), 4), dpi=100, layout="constrained")
    training, validation, *panels = figure.subplots(1, len(widths), width_ratios=widths)
    if findings[0].claim.quantity is COLOUR_GAP:
        _draw_curves(training, lambda run: run.colour_gaps()[1:], COLOUR_GAP.name, sides, colours)
    else:
        _draw_curves(training, _percent("train_top1_error"), "training error in each epoch, %", sides, colours)
    _draw_curves(validation, _percent("val_top1_error"), "validation error, %", sides, colours)
    training.legend()
    for axes, found in zip(panels, findings, strict=True):
        _draw_pairs(axes, found, colours)
    return figure


def _percent(metric: str) -> _Curve:
    return lambda run: [100 * error for error in run.curve(metric)]


def _draw_curves(axes: Axes, curve: _Curve, title: str, sides: Sequence[Side], colours: dict[str, str]) -> None:
    # Sides that score the same runs in different ways have one set of curves.
    trained = {side.runs[0]: side for side in sides if side.runs}.values()
    for side in trained:
        for number, run in enumerate(side.runs):
            values, label = curve(run), None if number else side.label
            axes.plot(range(1, len(values) + 1), values, color=colours[side.label], linewidth=0.9, label=label)
    axes.set(title=title, xlabel="epoch", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.grid(alpha=0.3)


def _draw_pairs(axes: Axes, found: Finding, colours: dict[str, str]) -> None:
    """A line joins the two runs of a seed. If the claim holds, it rises."""
    sides = found.lower, found.higher
    axes.plot([side.values for side in sides], color="0.7", linewidth=1, zorder=1)
    for place, side in enumerate(sides):
        axes.scatter([place] * len(side.values), side.values, color=colours[side.label])
    axes.set_xticks([0, 1], [side.label for side in sides])
    axes.set(xlim=(-0.5, 1.5), ylabel=found.claim.quantity.name, xlabel=f"{found.effect}\n{found.verdict}")
    axes.set_title(fill(found.claim.statement.replace("`", ""), 26), fontsize="medium")
    axes.grid(alpha=0.3, axis="y")
