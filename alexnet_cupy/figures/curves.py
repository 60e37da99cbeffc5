"""`curves.png`: the loss, the errors and the rate, by epoch."""

from collections.abc import Sequence
from pathlib import Path

from alexnet_cupy.checkpoint.state import Epoch
from alexnet_cupy.files.text import printable

_PANELS = {
    "loss": [("train_loss", "training", "C0-"), ("val_loss", "validation", "C1-")],
    "error": [
        ("train_top1_error", "training, top-1", "C0-"),
        ("val_top1_error", "validation, top-1", "C1-"),
        ("train_top5_error", "training, top-5", "C0--"),
        ("val_top5_error", "validation, top-5", "C1--"),
    ],
    "learning rate": [("lr", "rate", "C2-")],
}


def draw_curves(history: Sequence[Epoch], title: str, path: Path) -> None:
    # Slow to import, and not pyplot, whose global state is unsafe on the writer's thread.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(12, 3.8), dpi=100)
    figure.subplots_adjust(left=0.05, right=0.99, bottom=0.14, top=0.84, wspace=0.25)
    title = printable(title)
    figure.suptitle(title if history else f"{title}: no epoch has finished yet", parse_math=False)
    epochs = [epoch.epoch for epoch in history]
    loss, error, rate = panels = figure.subplots(1, 3)
    for axes, (name, lines) in zip(panels, _PANELS.items(), strict=True):
        for field, label, style in lines:
            values = [getattr(epoch, field) for epoch in history]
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
    figure.savefig(path, format="png")
