"""The commands about finished runs: `compare` and `report`."""

from pathlib import Path
from typing import Any

import click

from alexnet_cupy.cli.options import PATH, Command, config_option, data_option, device_options, output_option
from alexnet_cupy.cli.terminal import say, say_table
from alexnet_cupy.console import note
from alexnet_cupy.files.outputs import PICTURES
from alexnet_cupy.text import in_units


@click.command(cls=Command)
@click.argument("runs", nargs=-1, required=True, type=PATH, metavar="RUN...")
@output_option("--out", PICTURES, "The picture to write.", default="compare.png")
@output_option("--csv", [".csv"], "Also write the table, with a row for each run.")
@config_option("data", default=None, help="Photos to score the runs on.  [default: their own validation photos]")
@device_options
def compare(runs: tuple[Path, ...], out: Path, csv: Path | None, data: Path | None, **on: Any) -> None:
    """Plot several runs' curves together, tabulate their errors, and say whether one is clearly the best.

    The table has the settings that differ, and runs that differ only by seed get a mean and a standard deviation.
    If the recorded errors cannot tell, the runs are scored again, and compared photo by photo.

    alexnet-cupy compare run no-lrn no-dropout
    """
    from alexnet_cupy.figures.curves import draw_comparison
    from alexnet_cupy.figures.drawing import caption, save_picture
    from alexnet_cupy.pipelines.jobs.compare import about_errors, about_known_run, read_runs, score_again
    from alexnet_cupy.pipelines.jobs.verdict import needs_photos, verdict
    from alexnet_cupy.pipelines.views.sweep import Sweep

    found = read_runs(runs, require_epochs=True)
    if data or needs_photos(found):
        score_again(found, data, **on)
    say_table((sweep := Sweep(found)).table())
    if means := sweep.over_seeds():
        say("")
        say_table(means, text_fields=0)
    if csv:
        sweep.write(csv)
    say(verdict(found))
    names = [caption(run.name, 40) + (f" (set {run.set_name})" if run.set_name else "") for run in found]
    known_run = about_known_run(found)
    save_picture(draw_comparison([run.curve for run in found], names, bool(known_run)), out)
    note(f"{out}: the curves. {about_errors(found)} {known_run}".rstrip())


@click.command(cls=Command)
@click.argument("runs", nargs=-1, type=PATH, metavar="[RUN]...")
@data_option
@output_option("--out", [".html", ".htm"], "The page to write.", default="report.html")
@device_options
def report(
    runs: tuple[Path, ...], data: Path | None, out: Path, gpus: list[int], cpu: bool, batch_size: int | None
) -> None:
    """Write one HTML page about some runs, by default `run`. It needs no other file.

    It says whether one run is clearly the best, and holds the curves, the errors by class, the filters and how they
    developed, the views of `show`, and the settings that differ.

    alexnet-cupy report
    alexnet-cupy report run no-lrn --data photos --out lrn.html
    """
    from alexnet_cupy.backends.devices import choose_test_devices
    from alexnet_cupy.pipelines.jobs.compare import read_runs
    from alexnet_cupy.pipelines.views.page import write_page
    from alexnet_cupy.pipelines.views.report import gather_chapters

    found = read_runs(runs or [Path("run")], require_epochs=False)
    write_page(out, gather_chapters(found, data, choose_test_devices(gpus, cpu), batch_size))
    say(f"{out}: {in_units(out.stat().st_size)}. Open it in a browser.")
