"""Several runs' curves on the same axes, as in Figure 1."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from alexnet_cupy.checkpoint.state import Epoch
from alexnet_cupy.figures.saving import caption

_PANELS = {
    "train_loss": "training loss",
    "train_top1_error": "training error, top-1",
    "val_top1_error": "validation error, top-1",
}


def draw_comparison(runs: Sequence[tuple[str, str, Sequence[Epoch]]]) -> Figure:
    """Each run is its name, its prepared set's if they differ, and its epochs."""
    figure = Figure(figsize=(13, 3.8), dpi=100, layout="constrained")
    for axes, (field, title) in zip(figure.subplots(1, 3), _PANELS.items(), strict=True):
        for number, (_, _, history) in enumerate(runs):
            epochs, values = [epoch.epoch for epoch in history], [getattr(epoch, field) for epoch in history]
            style = ("-", "--", ":", "-.")[number // 10 % 4]  # there are ten colours
            axes.plot(epochs, values, linestyle=style, marker="." if len(history) <= 30 else "")
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        if field.endswith("error"):
            axes.set_ylim(bottom=0)
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    names = [caption(name, 40) + (f" (set {data})" if data else "") for name, data, _ in runs]
    figure.legend(axes.lines, names, loc="outside right upper", ncols=1 + len(runs) // 17, fontsize="small")
    return figure
