"""`curves.png`: the loss, the errors and the rate, by epoch."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from alexnet_cupy.batch import has_top5
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.figures.saving import caption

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
