"""`alexnet-cupy report`"""

from functools import partial
from pathlib import Path

import click

from alexnet_cupy.cli.options import PATH, DeviceCommand, device_options, output_option
from alexnet_cupy.cli.terminal import say
from alexnet_cupy.console.bars import preparing, progress


@click.command(cls=DeviceCommand)
@click.argument("runs", nargs=-1, required=True, type=PATH, metavar="RUN...")
@click.option(
    "--data",
    type=PATH,
    metavar="DIR",
    help="The set or the photos that they learnt from.  [default: prepared, if it fits]",
)
@output_option("--out", [".html", ".htm"], "The page to write.", default="report.html")
@device_options
def report(
    runs: tuple[Path, ...], data: Path | None, out: Path, gpus: list[int], cpu: bool, batch_size: int | None
) -> None:
    """Write one HTML page about some runs, which needs no other file.

    It holds the settings that differ, the curves, the errors by class, the filters and how they developed, and the
    views of `show`.

    \b
    Example:
      alexnet-cupy report run
      alexnet-cupy report run no-lrn --data photos --out lrn.html
    """
    from alexnet_cupy.backends.choice import choose_test_devices
    from alexnet_cupy.pipelines.jobs.compare import of_any_kind, read_runs
    from alexnet_cupy.pipelines.jobs.report.chapters import Reporter
    from alexnet_cupy.pipelines.jobs.report.page import write_page

    found = read_runs(runs, of_any_kind)
    reporter = Reporter(data, choose_test_devices(gpus, cpu), batch_size, preparing, partial(progress, "Looking"))
    write_page(out, reporter.chapters(found))
    say(f"{out}: {out.stat().st_size / 1e6:.1f} MB. Open it in a browser.")
