"""`alexnet-cupy compare`"""

from pathlib import Path

import click

from alexnet_cupy.cli.options import PATH, PICTURES, output_option
from alexnet_cupy.cli.terminal import note, say_table


@click.command()
@click.argument("runs", nargs=-1, required=True, type=PATH, metavar="RUN...")
@output_option("--out", PICTURES, "The picture to write.", default="compare.png")
def compare(runs: tuple[Path, ...], out: Path) -> None:
    """Plot several runs' curves together, and tabulate their errors.

    \b
    Example:
      alexnet-cupy compare run no-lrn no-dropout
    """
    from alexnet_cupy.figures.comparison import draw_comparison
    from alexnet_cupy.figures.saving import save_picture
    from alexnet_cupy.training.run_folder import read_history

    histories = {str(run): read_history(run) for run in runs}
    rows = [("run", "epochs", "last train top-1", "last val top-1", "best epoch", "val top-1", "val top-5")]
    for name, history in histories.items():
        last, best = history[-1], min(reversed(history), key=lambda epoch: epoch.val_top1_error)
        errors = (last.train_top1_error, last.val_top1_error, best.val_top1_error, best.val_top5_error)
        train, val, top1, top5 = (f"{error:.1%}" for error in errors)
        rows.append((name, str(last.epoch), train, val, str(best.epoch), top1, top5))
    say_table(rows)
    save_picture(draw_comparison(histories), out)
    note(f"{out}: the curves. Validation errors are for the centre crop.")
