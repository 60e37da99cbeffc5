"""`alexnet-cupy compare`"""

from pathlib import Path

import click

from alexnet_cupy.cli.options import PATH, output_option
from alexnet_cupy.cli.terminal import say_table
from alexnet_cupy.console.notes import note
from alexnet_cupy.files.outputs import PICTURES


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
    from alexnet_cupy.pipelines.jobs.compare import read_runs, table

    found = read_runs(runs)
    say_table(table(found))
    save_picture(draw_comparison([(run.name, run.set_name, run.history) for run in found]), out)
    note(f"{out}: the curves. Validation errors are for the centre crop.")
